"""The simulated node's state, kept in a file, and the kernel files that show it.

A node may have these traits besides those that `create` gives it:

    "manual_reset"  true: on Ampere a new mode always waits for `nvidia-smi -r`
    "needs_root"    true: anybody else sees only the MIG devices and the processes on each, as with the real driver
    "persistenced"  the processes that act as nvidia-persistenced
    "resets_in_vm"  true: although its GPUs are passed through, `nvidia-smi -r` can reset them
    "bridged"       true: its GPUs share NVLinks with no switch, and can only be reset together
    "barred"        the device files that a filter keeps from every caller, such as ["/dev/nvidia0"]
    "release"       the second number of the driver's version
    "answers"       {function: error} for NVML functions that always fail, such as {"DeviceGetMigMode": "UNKNOWN"}
    "quirks"        a list of any of QUIRKS

And a card, through `Node.alter`:

    "bound_to"        another driver that has it, such as "vfio-pci"
    "excluded"        true: it is in NVreg_ExcludedGpus
    "withheld"        true: migd runs in a container that was not given this card
    "unlisted"        true: it failed to start, and NVML does not even count it
    "display_mode"    true: a workstation card that offers no MIG
    "answers"         as for the node, for the calls on this card alone
    "unplaced"        the names of the profiles whose placements the driver refuses to tell
    "unified_memory"  true: it has no memory of its own, and its profiles are named `0gb`
"""

import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from migd.core import catalogue
from migd.core.errors import MigdError
from migd.system import files, process

VERSION = 1
QUIRKS = {
    "empty-slot": "the MIG devices have the last indexes, and an empty index answers INVALID_ARGUMENT",
    "low-counts": "each profile claims half the instances that really fit",
    "last-fit": "left to itself, the driver puts a compute instance in the last free place, not the first",
    "fresh-uuids": "a MIG device gets a new UUID each time that it is made",
    "counts-barred": "a GPU that the caller may not open is counted, and NOT_FOUND by its index",
}
_CAPABILITIES = "proc/driver/nvidia/capabilities"
NodeState = dict[str, Any]
CardState = dict[str, Any]


def model_of(card: CardState) -> catalogue.Model:
    return catalogue.models()[card["model"]]


def has_quirk(state: NodeState, name: str) -> bool:
    assert name in QUIRKS
    return name in state.get("quirks", ())


def listed(state: NodeState) -> list[int]:
    """The cards that NVML counts, by their position on the bus."""
    absent = ("bound_to", "excluded", "withheld", "unlisted")
    return [number for number, card in enumerate(state["cards"]) if not any(map(card.get, absent))]


def cap_minor(card: CardState, instance: int, compute: int | None = None) -> int:
    return int(3 + 135 * card["minor"] + 9 * instance + (0 if compute is None else 1 + compute))


def jobs(card: CardState) -> list[dict[str, Any]]:
    return [job for job in card["jobs"] if process.alive(job["process"])]


def persistenced_runs(state: NodeState) -> bool:
    """The trait "persistenced" lists the processes that act as nvidia-persistenced."""
    return any(map(process.alive, state.get("persistenced", ())))


class Node:
    def __init__(self, root: Path, devices: Path | None = None) -> None:
        """`devices` is a folder of real device files, which the simulator uses in place of its own plain ones."""
        self.root, self._has_real_devices = root, devices is not None
        self._devices = str(devices or root / "dev")
        self.file = root / "node.json"

    def create(self, spec: str, **traits: object) -> None:
        models = catalogue.parse_models(spec) if spec else []
        cards = [
            {
                "model": model.key,
                "address": (address := catalogue.made_up_address(index)),
                "uuid": f"GPU-{uuid.uuid5(uuid.NAMESPACE_URL, f'{model.key}@{address}')}",
                "pci_id": model.pci_ids[0],
                "minor": len(models) - 1 - index,  # as on real nodes, not the index
                "mode": False,
                "pending": False,
                "lost": False,
                "resets": 0,
                "instances": [],
                "jobs": [],
            }
            for index, model in enumerate(models)
        ]
        state: NodeState = {"version": VERSION, "driver": 580, "loaded": True, "passthrough": False, "nvswitch": False}
        state |= {"cards": cards, "clients": [], "faults": [], "changes": []} | traits
        self.publish(state)
        files.write(self.file, json.dumps(state).encode(), durable=False)

    def read(self) -> NodeState:
        try:
            state: NodeState = json.loads(self.file.read_bytes())
            if state["version"] != VERSION:
                raise ValueError("it is from another version")
        except (ValueError, KeyError, TypeError) as error:
            raise MigdError(f"cannot use {self.file} ({error}); remove {self.root} to start afresh") from None
        return state

    @contextmanager
    def edit(self) -> Iterator[NodeState]:
        with open(self.root / "node.lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            state = self.read()
            try:
                yield state
            finally:
                del state["changes"][:-1000]
                files.write(self.file, json.dumps(state).encode(), durable=False)

    def alter(self, number: int, **traits: object) -> None:
        """Give a card traits that the kernel's files show too."""
        with self.edit() as state:
            state["cards"][number].update(traits)
            self._publish_card(state, number)

    def reset(self, card: CardState) -> None:
        card.update(mode=card["pending"], instances=[], resets=card["resets"] + 1)
        self._hide_capabilities(card)

    def show_capability(self, card: CardState, instance: int, compute: int | None) -> None:
        """The kernel's access file has the same lines. Here the one that migd writes comes first, as a write does."""
        minor, access = cap_minor(card, instance, compute), self._access_file(card, instance, compute)
        access.parent.mkdir(parents=True, exist_ok=True)
        access.write_text(f"DeviceFileModify: 1\nDeviceFileMinor: {minor}\nDeviceFileMode: 292\n")
        if not self._has_real_devices:
            with suppress(FileExistsError):
                (self.root / f"dev/nvidia-caps/nvidia-cap{minor}").touch(exist_ok=False)

    def hide_capability(self, card: CardState, instance: int, compute: int | None) -> None:
        """Its device file stays, as on a real node."""
        shutil.rmtree(self._access_file(card, instance, compute).parent, ignore_errors=True)

    def _hide_capabilities(self, card: CardState) -> None:
        shutil.rmtree(self.root / f"{_CAPABILITIES}/gpu{card['minor']}", ignore_errors=True)

    def _access_file(self, card: CardState, instance: int, compute: int | None) -> Path:
        inner = "" if compute is None else f"ci{compute}/"
        return self.root / f"{_CAPABILITIES}/gpu{card['minor']}/mig/gi{instance}/{inner}access"

    def may_open(self, state: NodeState, name: str) -> bool | None:
        """Whether the caller can open this file of /dev. None if there is none."""
        path = f"{self._devices}/{name}"
        if f"/dev/{name}" in state.get("barred", ()):
            return False
        return os.access(path, os.R_OK) or (False if os.path.lexists(path) else None)

    def may_enter(self, state: NodeState, card: CardState, instance: int, compute: int | None = None) -> bool:
        """Root too needs an instance's device file. The library has a missing one made, unless that is forbidden."""
        answer = self.may_open(state, f"nvidia-caps/nvidia-cap{cap_minor(card, instance, compute)}")
        if answer is None:
            return "DeviceFileModify: 0" not in files.kernel_text(self._access_file(card, instance, compute))
        return answer

    def in_use(self, state: NodeState, card: CardState, by_other_than: int = 0) -> bool:
        """Whether anything would block a reset."""
        clients = [client for client in state["clients"] if not client.startswith(f"{by_other_than}:")]
        return self._drm_holds_the_gpus(state) or bool(jobs(card)) or any(map(process.alive, clients))

    def _drm_holds_the_gpus(self, state: NodeState) -> bool:
        """Without modeset the module never opens a GPU, and from R595 on its reference is not counted."""
        module = self.root / "sys/module/nvidia_drm"
        modeset = files.kernel_text(module / "parameters/modeset")
        return module.exists() and modeset != "N" and state["driver"] < 595

    def load_driver(self, loaded: bool = True) -> None:
        """Unload the driver and perhaps load it again. Ampere remembers the mode; later GPUs do not."""
        with self.edit() as state:
            for card in state["cards"]:
                card["pending"] = card["pending"] and model_of(card).architecture == "ampere"
                card["mode"] = card["mode"] and card["pending"]
                card.update(instances=[], jobs=[])
                self._hide_capabilities(card)
            state.update(loaded=loaded, clients=[])
            self.publish(state)

    def reboot(self) -> None:
        with self.edit() as state:
            for card in state["cards"]:
                self.reset(card)
        shutil.rmtree(self.root / "run", ignore_errors=True)
        self.load_driver()

    def publish(self, state: NodeState) -> None:
        """Write what the kernel would show under /sys, /proc and /dev."""
        shown: dict[str, str] = {}
        for number in range(len(state["cards"])):
            self._publish_card(state, number)
        if state["nvswitch"]:
            switch = "sys/bus/pci/devices/0000:ff:00.0"
            shown |= {f"{switch}/vendor": "0x10de", f"{switch}/class": "0x068000"}
        shown["proc/driver/nvidia-caps/mig-minors"] = "config 1\nmonitor 2\n" + "\n".join(
            f"gpu{card['minor']}/gi{gi}{'' if ci is None else f'/ci{ci}'}/access {cap_minor(card, gi, ci)}"
            for card in state["cards"]
            for gi in range(15)
            for ci in (None, *range(8))
        )
        self._write(shown)
        for folder in ("sys/bus/pci/devices", "sys/module", "dev/nvidia-caps", "etc/migd"):
            (self.root / folder).mkdir(parents=True, exist_ok=True)
        # The old folder is kept, so that its inode number is not given to the new one.
        module = self.root / "sys/module/nvidia"
        if module.exists():
            module.rename(module.with_name(f".unloaded-{os.urandom(4).hex()}"))
        if state["loaded"]:
            module.mkdir()

    def _publish_card(self, state: NodeState, number: int) -> None:
        card = state["cards"][number]
        pci = f"sys/bus/pci/devices/{card['address']}"
        information, device = f"proc/driver/nvidia/gpus/{card['address']}/information", f"dev/nvidia{card['minor']}"
        excluded = "Yes" if card.get("excluded") else "No"
        self._write(
            {
                f"{pci}/vendor": "0x10de",
                f"{pci}/device": f"{card['pci_id'] >> 16:#06x}",
                f"{pci}/class": "0x030200",
                f"{pci}/numa_node": str(2 * number // len(state["cards"])),
                information: f"GPU UUID: {card['uuid']}\nDevice Minor: {card['minor']}\nGPU Excluded: {excluded}",
                device: "",
            }
        )
        if card.get("bound_to"):
            (self.root / information).unlink()
        if card.get("bound_to") or card.get("withheld"):
            (self.root / device).unlink()
        link = self.root / pci / "driver"
        link.unlink(missing_ok=True)
        if card.get("bound_to") or state["loaded"]:
            link.symlink_to(f"../../drivers/{card.get('bound_to') or 'nvidia'}")

    def _write(self, shown: dict[str, str]) -> None:
        for name, text in shown.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(f"{text}\n")
