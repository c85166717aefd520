"""A stand-in for systemd on the system bus. Every job finishes at once, and no real process is touched."""

import fcntl
import fnmatch
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from migd.core.errors import MigdError
from migd.sim.node import Node
from migd.system import files
from migd.system.bus import CallRefused

NodeState = dict[str, Any]

# A unit is described as in a unit file. systemd derives each of these properties from the one that it maps to.
_REVERSE = {
    "RequiredBy": "Requires",
    "WantedBy": "Wants",
    "BoundBy": "BindsTo",
    "ConsistsOf": "PartOf",
    "RequisiteOf": "Requisite",
    "UpheldBy": "Upholds",
    "PropagatesStopTo": "StopPropagatedFrom",
    "TriggeredBy": "Triggers",
    "Before": "After",
    "ConflictedBy": "Conflicts",
}
_STOPS_WITH = ("Requires", "BindsTo", "PartOf", "Requisite", "StopPropagatedFrom")
_DEFAULTS = {
    "KillMode": "control-group",
    "Type": "simple",
    "FragmentPath": "",
    "NRestarts": 0,
    "Result": "success",
    "StopWhenUnneeded": False,
    "Transient": False,
    "UnitFileState": "enabled",
}


class Manager:
    """The state has `units` by name, a `log` of what happened to them, and the processes that stops have `ended`.

    Beside its settings a unit has a `state`, its `pids` with the main one first, and perhaps a `fault`: "start" if
    it fails to, "stop" if it never does, "upheld" if it is back at once, or
    "crash" if whoever stops it dies at that moment.
    """

    def __init__(self, node: Node) -> None:
        self._node = node
        self.file = node.root / "systemd.json"

    def create(self) -> None:
        state: NodeState = {"units": {}, "log": [], "ended": [], "away": False, "system": "running"}
        files.write(self.file, json.dumps(state).encode(), durable=False)
        files.write(self._node.root / "proc/self/mountinfo", b"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n", durable=False)

    def read(self) -> NodeState:
        state: NodeState = json.loads(self.file.read_bytes())
        return state

    @contextmanager
    def edit(self) -> Iterator[NodeState]:
        with open(self._node.root / "systemd.lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            state = self.read()
            yield state
            files.write(self.file, json.dumps(state).encode(), durable=False)

    def close(self) -> None:
        pass

    def call(self, service: str, path: str, interface: str, member: str, signature: str, *body: Any) -> Any:
        state = self.read()
        if state["away"]:
            raise MigdError("systemd runs, but the system bus cannot be reached: it is away")
        if member == "ListUnitsByNames":
            return [_row(name, state["units"].get(name)) for name in body[0]]
        if member == "ListUnitsByPatterns":
            return [_row(name, state["units"][name]) for name in fnmatch.filter(state["units"], body[1][0])]
        if member == "Get":
            return state["system"] if body[1] == "SystemState" else _property(state["units"], path, body[1])
        with self.edit() as state:
            self._act(state, member, *body)
        if member == "StopUnit" and state["units"][body[0]].get("fault") == "crash":
            os._exit(1)
        return None

    def _act(self, state: NodeState, member: str, name: Any, mode: str = "") -> None:
        if member == "Reboot":
            state["log"].append("reboot")
        elif name not in state["units"]:
            raise CallRefused(f"Unit {name} not found.")
        elif member == "StartUnit" and state["units"][name].get("load") == "masked":
            raise CallRefused(f"Unit {name} is masked.")
        elif member == "StopUnit":
            self._stop(state, name, alone=mode == "ignore-dependencies")
        elif member == "ResetFailedUnit":
            unit = state["units"][name]
            unit.update(state="inactive" if unit["state"] == "failed" else unit["state"], NRestarts=0)
        elif member == "StartUnit":
            self._start(state, name, alone=mode == "ignore-requirements")
        elif member == "RestartUnit" or (member == "TryRestartUnit" and state["units"][name]["state"] == "active"):
            for stopped in self._stop(state, name) or [name]:
                self._start(state, stopped, alone=False)

    def _stop(self, state: NodeState, name: str, alone: bool = False) -> list[str]:
        """Gives the units that went down."""
        units = state["units"]
        unit = units[name]
        if unit.get("fault") == "stop":
            unit["job"] = "stop"
        if unit["state"] != "active" or unit.get("fault") in ("stop", "upheld"):
            return []
        unit["state"] = "inactive"
        state["log"].append(f"stop {name}")
        for pid in unit["pids"][:1] if unit.get("KillMode") == "process" else unit["pids"]:
            self._end(state, pid)
        stopped = [name]
        for other, settings in units.items():
            depends = any(name in settings.get(relation, ()) for relation in (("BindsTo",) if alone else _STOPS_WITH))
            if depends or (settings.get("StopWhenUnneeded") and not _is_needed(units, other)):
                stopped += self._stop(state, other)
        return stopped

    def _start(self, state: NodeState, name: str, alone: bool, seen: frozenset[str] = frozenset()) -> None:
        unit = state["units"][name]
        unit.pop("job", None)
        for relation in () if alone else ("Requires", "BindsTo", "Wants"):
            for other in set(unit.get(relation, ())) - seen:
                self._start(state, other, alone, seen | {name})
        if unit["state"] != "active":
            enter(unit, "failed" if unit.get("fault") == "start" else "active")
            state["log"].append(f"start {name}")

    def _end(self, state: NodeState, pid: int) -> None:
        """The process leaves the simulated node, and lets go of its GPUs."""
        state["ended"].append(pid)
        shutil.rmtree(self._node.root / f"proc/{pid}", ignore_errors=True)
        with self._node.edit() as node:
            for key in ("clients", "persistenced"):
                node[key] = [client for client in node.get(key, ()) if not client.startswith(f"{pid}:")]
            for card in node["cards"]:
                card["jobs"] = [job for job in card["jobs"] if not job["process"].startswith(f"{pid}:")]


def enter(unit: NodeState, state: str) -> None:
    event = "ActiveEnter" if state == "active" else "InactiveEnter"
    unit.update({"state": state, f"{event}TimestampMonotonic": int(time.monotonic() * 1e6)})


def cgroup_of(name: str) -> str:
    return f"/system.slice/{name}"


def _row(name: str, unit: NodeState | None) -> list[object]:
    load, active = (unit.get("load", "loaded"), unit["state"]) if unit else ("not-found", "inactive")
    job = unit.get("job", "") if unit else ""
    return [
        name,
        "",
        load,
        active,
        (unit or {}).get("substate", ""),
        "",
        name,
        0,
        job,
        "/",
    ]  # its name serves as its object path


def _property(units: NodeState, name: str, key: str) -> object:
    unit = units.get(name, {})
    if key in _REVERSE:
        return [other for other, settings in units.items() if name in settings.get(_REVERSE[key], ())]
    if key == "ControlGroup":
        return cgroup_of(name)
    if key == "MainPID":
        return next(iter(unit.get("pids", ())), 0)
    if key.endswith("TimestampMonotonic"):
        return unit.get(key, 0)
    if key == "ExecStart":
        return [["", unit.get(key, "").split()]]
    return unit.get(key, _DEFAULTS.get(key, []))


def _is_needed(units: NodeState, name: str) -> bool:
    active = [unit for unit in units.values() if unit["state"] == "active"]
    return any(name in unit.get(relation, ()) for unit in active for relation in ("Requires", "Wants", "BindsTo"))
