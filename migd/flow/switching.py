"""When a switch, a set or an undo may not replace the selection."""

from migd.core.errors import BadInput, MigdError, quote, refuse
from migd.core.settings import CONF, ENVIRONMENT, Settings
from migd.edges import conf, kubestore
from migd.edges.host import Host
from migd.flow import inputs, recall


def require_conf_decides(host: Host, daemons: Settings, label: str) -> None:
    """A label that is saved in the conf must be the one that the daemon then finds and keeps."""
    refuse(daemons.problems)
    if daemons.origins.get("selected_config") == ENVIRONMENT:
        raise BadInput(
            f"the daemon's environment selects {quote(daemons.selected_config)} and overrides {CONF}; "
            "remove that with `systemctl edit migd`, and restart the daemon"
        )
    if (selecting := kubestore.node_label(host, daemons)).value:
        # A label's value cannot hold `+`, and built-in labels take either.
        value = label.replace("+", ".") or "LABEL"
        raise BadInput(
            f"the node label {selecting.key} selects {quote(selecting.value)} and outranks {CONF}; run\n"
            f"kubectl label node {selecting.node} {selecting.key}={value} --overwrite"
        )
    inputs.require_daemon_sees(host, [*conf.expand(conf.config_paths(host, daemons)), conf.hooks_path(host, daemons)])


def require_no_newer_choice(host: Host, daemons: Settings, label: str, began: float, selected_then: str) -> None:
    """For a switch that has waited since `began`. Of two that wait, the later one wins."""
    selected, last = daemons.selected_config, recall.last_switch(host)
    if daemons.blank or selected.lower() == label.lower():
        return
    # If an earlier switch got through meanwhile, only an edit since then counts.
    expected = last.label if last.ended > began else selected_then
    if last.began > began or selected != expected:
        newer = quote(selected) if selected else "nothing"
        raise MigdError(f"{newer} was selected while this switch waited, so it gives way")
