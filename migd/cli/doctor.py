"""`migd doctor`: what would get in migd's way, each with its remedy."""

import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from migd.cli import doctor_units, output
from migd.cli.context import Context
from migd.cli.listing import profile_facts
from migd.consumers import unitgraph, unitwatch
from migd.consumers.protocol import Finding, Level
from migd.core import blockers, catalogue
from migd.core.blockers import Impact, Inspection
from migd.core.errors import BadInput, ClusterOutage, DriverError, MigdError, RebootNeeded
from migd.core.labels import DISPLAY_MODE
from migd.core.model import Fault, Gpu, devices, name_gpus
from migd.core.slices import slice_unit
from migd.core.verdict import ConditionKind
from migd.gpu import cards, holders, inventory
from migd.gpu.holders import DRM
from migd.gpu.machine import Machine
from migd.run import pool
from migd.run.consumers import guards, managed
from migd.site.inputs import Inputs, hooks_path
from migd.site.slurm import NO_ROLL_UNDER_SLURM, under_slurm
from migd.slices import toolkit
from migd.slices.names import services_without_a_name
from migd.state import names as stored_names
from migd.state.faults import Unread
from migd.status.assess import absent_cards, facts_of_the_node, plan_of, ways_out
from migd.status.conditions import faults
from migd.status.metrics import out_of_reach
from migd.system import locks, sysfs, systemd
from migd.system.host import search_path

MOST_HOLDERS_SHOWN = 10
_DRIVER_REMEDIES = {
    "LIBRARY_NOT_FOUND": "install the NVIDIA driver with its libraries",
    "DRIVER_NOT_LOADED": "run `modprobe nvidia`, and see `dmesg` if that fails",
    "NO_PERMISSION": "run migd on the host, outside any container, with the capability CAP_SYS_ADMIN",
}
_FAULT_REMEDIES = {
    Fault.LOST: (Level.FAIL, "see `dmesg` for an Xid, then reboot; MIGD_IGNORE_GPUS retires a card"),
    Fault.UNREADABLE: (Level.FAIL, "see `dmesg`; `migd switch all-disabled` tries to clear the GPU, as a reboot does"),
    Fault.OUT_OF_REACH: (Level.WARN, "run this on the host itself, outside any job"),
}


def doctor(context: Context) -> int:
    host = context.host
    inputs = Inputs(host, if_no_daemon=os.environ)
    checks: dict[str, Callable[[Machine, Sequence[Gpu]], Iterator[Finding]]] = {
        "reset": _resets,
        "cards": partial(_cards, inputs),
        "holders": _holders,
        "config": partial(_config, inputs),
        "hooks": partial(_hooks, inputs),
        "status": partial(_conditions, inputs),
        "names": _names,
        "pool": pool.diagnose,
        "cdi": _cdi,
        "unit": doctor_units.own_unit,
        "order": doctor_units.unordered,
        "rival": doctor_units.rival_units,
        "scheduler": _schedulers,
    }
    with Machine(host, inputs.daemon_settings) as machine:
        version, gpus, findings = _driver(machine)
        reports = [_report(gpu) for gpu in gpus]
        for name, check in checks.items():
            try:
                findings += check(machine, gpus)
            except MigdError as error:
                findings.append(Finding(name, Level.FAIL, str(error), "mend that, and run `migd doctor` again"))
    findings += [
        *_other_drivers(machine),
        *_modes([gpu for gpu in gpus if not gpu.ignored]),
        *_empty_gpus(machine, [gpu for gpu in gpus if not gpu.ignored]),
        *_unused_sms([gpu for gpu in gpus if not gpu.ignored]),
        *_catalogue(reports),
        _mig_manager(machine),
    ]
    healthy = all(finding.level is not Level.FAIL for finding in findings)
    if context.options.json:
        listed = [finding._asdict() | {"level": finding.level.value} for finding in findings]
        output.emit(host, {"ok": healthy, "findings": listed, "driver_version": version, "gpus": reports})
    else:
        _show(findings)
    return int(not healthy)


def _show(findings: Sequence[Finding]) -> None:
    colours = {Level.OK: "green", Level.WARN: "yellow", Level.FAIL: "red"}
    for finding in findings:
        output.say(finding.text, f"{finding.level.value:5}{finding.check:9} ", colours[finding.level])
        if finding.remedy:
            output.say(finding.remedy, f"{'':15}remedy: ")


def _schedulers(machine: Machine, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    for consumer in (*managed(machine), *guards(machine)):
        try:
            yield from consumer.diagnose(gpus)
        except MigdError as error:
            yield Finding(consumer.name, Level.FAIL, str(error), "mend that, and run `migd doctor` again")


def _driver(machine: Machine) -> tuple[str | None, tuple[Gpu, ...], list[Finding]]:
    try:
        with locks.gpus_lock(machine.host, machine.settings.lock_timeout, changing=False):
            version, gpus = machine.driver.version(), machine.observe()
    except MigdError as error:
        return None, (), [Finding("driver", Level.FAIL, str(error), _remedy_for(error))]
    capable = sum(gpu.mode is not None and not gpu.fault for gpu in gpus)
    text = f"version {version}; {output.plural(len(gpus), 'GPU')}, {capable} with MIG"
    found = [
        Finding("driver", Level.OK, text)
        if capable
        else Finding("driver", Level.WARN, text, "MIG needs a GPU that has it")
    ]
    release = tuple(map(int, re.findall(r"[0-9]+", version)[:2]))
    if release and release < (535,):
        found.append(Finding("driver", Level.WARN, "migd is written for R535 and later", "upgrade the driver"))
    elif release and release < (535, 104):
        text = "drivers before 535.104 can list processes that do not exist, and a change then waits for them"
        found.append(Finding("driver", Level.WARN, text, "upgrade the driver"))
    if (displays := [gpu.index for gpu in gpus if gpu.display_mode]) and not capable:
        cause, _, remedy = DISPLAY_MODE.partition("; ")
        found[0] = Finding("driver", Level.WARN, f"{text}; {name_gpus(displays)} {cause}", remedy)
    for gpu in (gpu for gpu in gpus if not gpu.ignored):
        if gpu.fault_kind:
            level, remedy = _FAULT_REMEDIES[gpu.fault_kind]
            found.append(Finding("driver", level, f"{gpu}: {gpu.fault}", remedy))
        elif gpu.jobs_unknown:
            text = f"{gpu}: its jobs cannot be listed, so whoever has it open counts as one: {gpu.jobs_unknown}"
            found.append(Finding("driver", Level.WARN, text, "see `dmesg`"))
    return version, gpus, found


def _remedy_for(error: MigdError) -> str:
    code = error.code if isinstance(error, DriverError) else ""
    if isinstance(error, RebootNeeded):
        return "reboot"
    if code == "NO_PERMISSION" and os.geteuid() != 0:
        return "run this as root"
    return _DRIVER_REMEDIES.get(code, "see `dmesg`")


def _cards(inputs: Inputs, machine: Machine, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    host = machine.host
    gone = absent_cards(host, machine.settings, gpus or None)
    for gpu in gone:
        if not gpu.ignored:
            remedy = f"see `dmesg` and `lspci`; then {ways_out(inputs.selection, [gpu])}"
            yield Finding("cards", Level.FAIL, cards.describe_absence(gpu), remedy)
    for text in cards.doubts(host, gpus, machine.settings.ignore_gpus) if gpus else ():
        yield Finding("cards", Level.WARN, text, "correct it; `migd status` shows each GPU's address")
    if ignored := [gpu.address for gpu in (*gpus, *gone) if gpu.ignored]:
        yield Finding("cards", Level.OK, f"ignored, as MIGD_IGNORE_GPUS says: {', '.join(ignored)}")


def _conditions(inputs: Inputs, machine: Machine, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    """Those that no other check finds afresh."""
    host, selection = machine.host, inputs.selection
    units = unitwatch.current(host, machine.systemd, machine.settings.unit_timeout)
    for fault in faults(host, selection, facts_of_the_node(host, selection), (), units, Unread()):
        if fault.kind not in (ConditionKind.MISTAKE, ConditionKind.RIVAL, ConditionKind.ABSENT):
            yield Finding("status", Level.FAIL, fault.text, fault.remedy)


def _resets(machine: Machine, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    host, needing = machine.host, [gpu for gpu in gpus if gpu.needs_reset]
    trouble = []
    if passed := [gpu.index for gpu in needing if gpu.passthrough]:
        text = f"{name_gpus(passed)}: passed through to a VM, where a mode change may need a reboot"
        trouble.append((text, "reboot when migd exits 4, or set MIGD_ALLOW_REBOOT=yes"))
    tool = host.container_smi(machine.settings.driver_root) or shutil.which("nvidia-smi", path=search_path())
    if not host.simulated and not tool:
        trouble.append(("nvidia-smi is missing, and only it can reset a GPU", "install the driver's utilities"))
    if holders.drm_may_hold(host) and not machine.settings.unload_drm:
        text = f"the module {DRM} is loaded with modeset, which blocks a reset on drivers before R595"
        trouble.append((text, "if a change of mode is refused, unload it, or set MIGD_UNLOAD_DRM=yes"))
    if sysfs.has_nvswitch(host) and not holders.fabric_manager_runs(host):
        text = "the fabric manager is not running, so all linked GPUs would be reset together"
        trouble.append((text, "systemctl start nvidia-fabricmanager"))
    if needing and trouble:
        yield from (Finding("reset", Level.WARN, *words) for words in trouble)
    elif gpus:
        yield Finding("reset", Level.OK, "nothing known blocks a reset" if needing else "no GPU here needs one for MIG")


def _holders(machine: Machine, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    host, named = machine.host, stored_names.uuids(machine.host)
    names = [*machine.settings.stop_units, *machine.settings.reset_stop_units, *map(slice_unit, named)]
    listed = unitgraph.going_down(host, machine.systemd, machine.systemd.expand(names)) if machine.systemd else ()
    using = Impact(tuple(gpus), (), (), tuple(holders.find(host, gpus)))
    staying = blockers.staying(using, Inspection(displaced=named, stops=listed))
    found = [holder for holder in staying if not blockers.is_persistenced(holder)]
    processes = {holder.pid: holder for holder in reversed(found)}
    for holder in list(reversed(processes.values()))[:MOST_HOLDERS_SHOWN]:
        stop = f"add {holder.unit} to MIGD_STOP_UNITS" if holder.unit.endswith(".service") else "end it before a change"
        yield Finding("holders", Level.WARN, holder.describe(), "a change waits for this job" if holder.job else stop)
    if len(processes) > MOST_HOLDERS_SHOWN:
        yield Finding("holders", Level.WARN, f"and {len(processes) - MOST_HOLDERS_SHOWN} more", "see `migd status`")
    if gpus and not machine.host.simulated and os.geteuid() != 0:
        yield Finding("holders", Level.WARN, "other users' open files are hidden", "run this as root")
    elif gpus and not found:
        yield Finding("holders", Level.OK, "nothing holds a GPU that migd could not stop")


def _modes(gpus: Sequence[Gpu]) -> Iterator[Finding]:
    if pending := [gpu.index for gpu in gpus if gpu.mode != gpu.pending]:
        text = f"{name_gpus(pending)}: the MIG mode will change at the next reset or reboot"
        yield Finding("mode", Level.WARN, text, "`migd apply` finishes or withdraws it; else reboot")
    elif gpus:
        yield Finding("mode", Level.OK, "no change of mode is pending")


def _other_drivers(machine: Machine) -> Iterator[Finding]:
    for address, driver in sysfs.foreign(machine.host).items():
        text = f"the card at {address} is bound to {driver}, so migd cannot reach it"
        yield Finding("driver", Level.WARN, text, "bind it to nvidia if it is to be partitioned")


def _empty_gpus(machine: Machine, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    empty = [gpu.index for gpu in gpus if gpu.mode and not (gpu.fault or gpu.is_pool or devices(gpu.instances))]
    if empty:
        text = f"{name_gpus(empty)}: MIG is on with no instances, so CUDA finds no device there"
        if machine.settings.mode_only:
            yield Finding("mode", Level.WARN, text, "check the program that is to make the instances")
        else:
            yield Finding("mode", Level.WARN, text, "`migd switch` to a label with instances, or to all-disabled")


def _unused_sms(gpus: Sequence[Gpu]) -> Iterator[Finding]:
    for gpu in gpus:
        short = [
            f"the {instance.profile.device_name(compute.slices)} at slice {instance.start} "
            f"has {compute.sm} of its {compute.best_sm} SMs"
            for instance in gpu.instances
            for compute in instance.computes
            if compute.sm < compute.best_sm
        ]
        if short:
            text = f"{gpu}: {', '.join(short)}, as nvidia-mig-parted makes such a slice"
            yield Finding("slices", Level.WARN, text, "a selected layout gets them all at the next boot")


def _cdi(machine: Machine, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    if gpus:
        yield from toolkit.diagnose(machine.host, inventory.describe(machine.host, gpus))
    if machine.settings.cdi and (stored_names.published(machine.host) or any(gpu.is_pool for gpu in gpus)):
        yield from toolkit.diagnose_docker(machine.host)


def _names(machine: Machine, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    for text in services_without_a_name(machine):
        yield Finding("names", Level.WARN, text, "correct the name in the layout, or remove the service")


def _hooks(inputs: Inputs, machine: Machine, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    path = hooks_path(machine.host, machine.settings)
    with suppress(BadInput):  # the check of the config reports that
        hooks = [hook for listed in inputs.hooks(machine.settings).values() for hook in listed]
        has_webhook = any(re.search(r"(?i)webhook|https?://", repr(hook)) for hook in hooks)
        if has_webhook and path.stat().st_mode & 0o004:
            text = f"anybody can read {path}, and a webhook's address is often its password"
            yield Finding("config", Level.WARN, text, f"chmod 600 {path}")


def _config(inputs: Inputs, machine: Machine, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    host, settings = machine.host, machine.settings
    for text in (*settings.overridden, *settings.warnings):
        yield Finding("config", Level.WARN, text, "correct that; `systemctl cat migd` shows the environment")
    if trouble := out_of_reach(host, settings):
        yield Finding("config", Level.FAIL, "the daemon cannot write its metrics", trouble)
    if settings.rolling and under_slurm(host, settings):
        yield Finding("config", Level.FAIL, NO_ROLL_UNDER_SLURM, "remove MIGD_ROLLING")
    selection = inputs.selection
    if selection.problem:
        raise selection.problem
    if not selection.layout:
        inputs.labels(settings)  # a selection has read these already
        inputs.hooks(settings)
        yield Finding("config", Level.WARN, "nothing is selected", "`migd list`, then `migd switch LABEL`")
    elif plan := plan_of(host, selection, gpus or None):
        yield from (Finding("config", Level.WARN, warning, "check that this is meant") for warning in plan.warnings)
        for consumer in (*managed(machine), *guards(machine)):
            with suppress(ClusterOutage):  # the scheduler's own check reports that
                consumer.vet(plan)
        if plan.changes:
            yield Finding(
                "config", Level.WARN, f"{selection.label} fits, but is not in place", "`migd status` says why"
            )
        else:
            yield Finding("config", Level.OK, f"{selection.label} fits, and is in place")


def _mig_manager(machine: Machine) -> Finding:
    if systemd.mig_manager_enabled(machine.host):
        remedy = "`migd import --write`, then `systemctl disable` and `systemctl mask` that service"
        return Finding("rival", Level.FAIL, f"{systemd.MIG_MANAGER} is enabled, so the daemon changes nothing", remedy)
    return Finding("rival", Level.OK, f"{systemd.MIG_MANAGER} is not enabled")


def _report(gpu: Gpu) -> dict[str, Any]:
    """What the driver says of one GPU, and where the catalogue says otherwise."""
    model = catalogue.by_pci_id(gpu.pci_id, gpu.memory_mib)
    live = {profile.enum: profile_facts(profile, gpu.profiles) for profile in gpu.profiles if gpu.profiles_live}
    known = (
        {profile.enum: profile_facts(profile, model.profiles) for profile in model.profiles} if model and live else {}
    )
    differences = []
    for enum in sorted(live.keys() | known.keys()):
        ours, theirs = known.get(enum, {}), live.get(enum, {})
        differences += [
            {"profile": (theirs or ours)["name"], "field": key, "driver": theirs.get(key), "catalogue": ours.get(key)}
            for key in (theirs if ours and theirs else ["name"])
            if ours.get(key) != theirs.get(key)
        ]
    return {
        "index": gpu.index,
        "name": gpu.name,
        "pci_id": f"0x{gpu.pci_id:08X}",
        "subsystem": f"0x{gpu.subsystem:08X}",
        "memory_mib": gpu.memory_mib,
        "mig": gpu.mode,
        "catalogue_model": model and model.key,
        "profiles": list(live.values()),
        "compute_profiles": {i.profile.name: [kind._asdict() for kind in i.profile.computes] for i in gpu.instances},
        "differences": differences,
    }


def _catalogue(reports: Sequence[dict[str, Any]]) -> Iterator[Finding]:
    if differing := [report["index"] for report in reports if report["differences"]]:
        text = f"{name_gpus(differing)}: the driver's profiles differ from the catalogue's, and the driver's count"
        yield Finding("catalogue", Level.WARN, text, "send us the output of `migd doctor --json`")
    elif any(report["profiles"] for report in reports):
        yield Finding("catalogue", Level.OK, "the driver's profiles match the catalogue")
