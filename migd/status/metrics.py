"""Keeping the metrics file true. One that nobody can keep true is removed."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from migd.core.entries import is_listed
from migd.core.settings import Settings
from migd.core.verdict import State, Verdict
from migd.formats import metrics
from migd.gpu import cards
from migd.state import pool, store
from migd.state.node import Counters, DaemonInfo, Seen, running_daemon
from migd.system import files, log, procfs
from migd.system.host import Host

LAST_PATH = f"{store.STATE}/metrics-path"  # one line, so that the packages' scripts can read it too


@dataclass
class LastWritten(store.Record):
    """What the metrics last said of the verdict, for those who renew the other figures. No verdict rests on it."""

    PATHS = (f"{store.RUNTIME}/metrics.json",)
    state: State = State.PENDING
    in_place: bool = False
    needs_gpus: bool = False
    conditions: list[str] = field(default_factory=list)


def write_metrics(
    host: Host, daemons: Settings, verdict_now: Callable[[], Verdict], callers: Settings | None = None
) -> None:
    """To the daemon's file, and to the caller's if its environment names another."""
    own = host.setting_path(callers, "metrics_file") if callers and callers.metrics_file else None
    if not (path := _daemons_path(host, daemons)) and not own:
        return
    verdict = verdict_now()
    in_place = verdict.ready and verdict.layout.state is not State.FALLBACK
    needs_gpus = verdict.layout.state not in (State.UNSELECTED, State.NO_GPU)
    said = LastWritten(verdict.state, in_place, needs_gpus, sorted({each.kind.value for each in verdict.conditions}))
    store.save(host, said)
    if path:
        _write(path, _text(host, daemons, said), out_of_reach(host, daemons))
    if own and own != path:
        _write(own, _text(host, daemons, said))


def write_metrics_again(host: Host, daemons: Settings) -> None:
    """For a change that is no part of the verdict. A daemon that has stopped has left its own last word."""
    said = store.load(host, LastWritten) if daemons.metrics_file else LastWritten()
    if said != LastWritten() and running_daemon(host) and (path := _daemons_path(host, daemons)):
        _write(path, _text(host, daemons, said), out_of_reach(host, daemons))


def _write(path: Path, text: str, trouble: str = "") -> None:
    # On a full disk, removing the old file makes room for the new one.
    for _ in range(0 if trouble else 2):
        try:
            return files.write(path, text.encode(errors="replace"), durable=False)
        except OSError as error:
            trouble = f"cannot write the metrics to {path}: {error.strerror}"
        with suppress(OSError):
            files.remove(path)
    log.warning(trouble)
    with suppress(OSError):
        files.remove(path)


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
    """The note of the last one serves to remove a file that the settings no longer name."""
    note = host.path(LAST_PATH)
    last = Path(text) if (text := files.text_if_any(note)) else None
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


def _text(host: Host, settings: Settings, said: LastWritten) -> str:
    counters, seen = store.load(host, Counters), store.load(host, Seen)
    index_of = {gpu.uuid: gpu.index for gpu in seen.gpus}
    ignored = [is_listed(gpu, settings.ignore_gpus) for gpu in cards.absent(host, None)]
    figures = metrics.MetricValues(
        in_place=said.in_place,
        needs_gpus=said.needs_gpus,
        conditions=said.conditions,
        absent=ignored.count(False),
        absent_and_ignored=ignored.count(True),
        failures=counters.failures,
        failed_looks=counters.failed_looks,
        last_look=seen.time,
        last_apply=counters.last_apply,
        last_seconds=counters.last_seconds,
        heartbeat=store.load(host, DaemonInfo).heartbeat,
        pool_jobs=[
            (index_of[uuid], job.place.profile) for job in pool.jobs(host) for uuid in job.gpus if uuid in index_of
        ],
        pool_waiting=len(pool.waiters(host)),
    )
    return metrics.render(settings.selected_config, said.state, seen.gpus, figures)
