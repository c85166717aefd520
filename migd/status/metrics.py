"""Keeping the metrics file true. One that nobody can keep true is removed."""

from contextlib import suppress
from pathlib import Path

from migd.core.entries import is_listed
from migd.core.settings import Settings
from migd.core.verdict import State, Verdict
from migd.formats import metrics
from migd.gpu import cards
from migd.state import pool, store
from migd.state.node import Counters, DaemonInfo, Seen, StoredVerdict, running_daemon
from migd.system import files, log, procfs
from migd.system.host import Host

LAST_PATH = f"{store.STATE}/metrics-path"  # one line, so that the packages' scripts can read it too


def write_metrics(host: Host, daemons: Settings, verdict: Verdict, callers: Settings | None = None) -> None:
    """To the daemon's file, and to the caller's if its environment names another."""
    paths = [_daemons_path(host, daemons)]
    if callers and callers.metrics_file:
        paths.append(host.setting_path(callers, "metrics_file"))
    for path in dict.fromkeys(filter(None, paths)):
        trouble = out_of_reach(host, daemons) if path == paths[0] else ""
        if not trouble:
            try:
                files.write(path, _text(host, daemons, verdict).encode(errors="replace"), durable=False)
                continue
            except OSError as error:
                trouble = f"cannot write the metrics to {path}: {error.strerror}"
        log.warning(trouble)
        with suppress(OSError):
            files.remove(path)


def write_metrics_again(host: Host, daemons: Settings) -> None:
    """For a change that is no part of the verdict. A daemon that has stopped has left its own last word."""
    stored = store.load(host, StoredVerdict)
    may_have_file = daemons.metrics_file or daemons.blank or daemons.problems
    if may_have_file and stored.state in [state.value for state in State] and running_daemon(host):
        write_metrics(host, daemons, Verdict(State(stored.state), "", stored.in_place, trouble=stored.trouble))


def out_of_reach(host: Host, settings: Settings) -> str:
    """Why the daemon cannot write its metrics, if its sandbox is in the way. A command's own would soon be stale."""
    daemon = running_daemon(host) if settings.metrics_file else None
    folder = host.setting_path(settings, "metrics_file").parent
    if not daemon or procfs.may_write(host, daemon.process.partition(":")[0], folder):
        return ""
    return (
        f"the daemon's sandbox keeps it from writing the metrics to {folder}; if that folder is new, run "
        "`systemctl restart migd`, and else add it to ReadWritePaths= with `systemctl edit migd`"
        + (", and likewise for migd-pool" if pool.exists(host) else "")
    )


def _daemons_path(host: Host, settings: Settings) -> Path | None:
    """A conf that is emptied or unreadable does not say where the file is, and the file must tell of that."""
    note = host.path(LAST_PATH)
    last = Path(text) if (text := files.text_if_any(note)) else None
    if not settings.metrics_file and (settings.blank or settings.problems):
        return last
    path = host.setting_path(settings, "metrics_file").absolute() if settings.metrics_file else None
    if path != last:
        with suppress(OSError):
            if last:
                files.remove(last)
        with suppress(OSError):
            if path:
                files.write(note, f"{path}\n".encode())
            else:
                files.remove(note)
    return path


def _text(host: Host, settings: Settings, verdict: Verdict) -> str:
    counters, seen = store.load(host, Counters), store.load(host, Seen)
    index_of = {gpu.uuid: gpu.index for gpu in seen.gpus}
    ignored = [is_listed(gpu, settings.ignore_gpus) for gpu in cards.absent(host, None)]
    figures = metrics.MetricValues(
        absent=ignored.count(False),
        absent_and_ignored=ignored.count(True),
        failures=counters.failures,
        failed_looks=counters.failed_looks,
        last_look=seen.time,
        last_apply=counters.last_apply,
        last_seconds=counters.last_seconds,
        heartbeat=store.load(host, DaemonInfo).heartbeat,
        pool_jobs=[(index_of[job.gpu], job.place.profile) for job in pool.jobs(host) if job.gpu in index_of],
        pool_waiting=len(pool.waiters(host)),
    )
    return metrics.render(settings.selected_config, verdict, seen.gpus, figures)
