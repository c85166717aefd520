"""What AutoDetect=nvml changes: the types that Slurm expects, and the layouts on which slurmd can start."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from migd.consumers.slurm import gres, slurmd
from migd.consumers.slurm.controller import Controller
from migd.consumers.slurm.drain import SlurmRecord
from migd.consumers.slurm.parse import conf_setting
from migd.core.errors import MigdError
from migd.core.model import name_gpus
from migd.core.planner import Plan
from migd.gpu.machine import Machine
from migd.state import store

# Both are from the history of Slurm's gpu_nvml.c.
TAKES_THE_DRIVERS_NAMES = (23, 2, 6)
SURVIVES_AN_EMPTY_GPU = (24, 11)


class Detection(NamedTuple):
    """How this node's devices are named to Slurm.

    The types follow from Slurm's version. `slurmd -G` could not tell those of a plan, and it would open the GPUs.
    """

    short: bool  # MIGD_SLURM_SHORT_TYPES
    version: str  # Slurm's; empty unless slurmd asks NVML itself

    def counts(self, gpus: gres.Gpus) -> gres.Counts:
        return gres.counts(gpus, self.short, self._by_memory)

    def counts_after(self, plan: Plan) -> gres.Counts:
        return gres.counts_after(plan, self.short, self._by_memory)

    def lines(self, gpus: gres.Gpus, cores: Mapping[str, str]) -> str:
        return gres.render(gpus, self.short, cores, self._by_memory)

    def agrees(self, configured: gres.Counts, gpus: gres.Gpus) -> bool:
        detected = gres.counts(gpus, by_memory=self._by_memory) if self.version else None
        return gres.agrees(configured, self.counts(gpus), detected)

    @property
    def dies_on_an_empty_gpu(self) -> bool:
        return self._is_before(SURVIVES_AN_EMPTY_GPU)

    def fatal_to_slurmd(self, empty: Sequence[int]) -> str:
        """Why slurmd could not start while these GPUs have MIG on and no slices, if that is so."""
        if not empty or not self.dies_on_an_empty_gpu:
            return ""
        return (
            f"with AutoDetect=nvml, slurmd {self.version} dies at its start if MIG is on and there are no slices on "
            f"{name_gpus(empty)}; use a layout that makes slices there or turns MIG off"
        )

    @property
    def _by_memory(self) -> bool:
        return self._is_before(TAKES_THE_DRIVERS_NAMES)

    def _is_before(self, release: tuple[int, ...]) -> bool:
        numbers = tuple(int(number) for number in self.version.split(".") if number.isdecimal())
        return bool(numbers) and numbers < release


def find_detection(machine: Machine) -> Detection:
    """Where it cannot be read now, as on a configless node whose slurmd is stopped, it is as it was last seen."""
    host, short = machine.host, machine.settings.slurm_short_types
    daemon = slurmd.find(host, machine.systemd)
    if daemon.is_known_offline(host) or (daemon.process and daemon.conf(host)):
        controller = Controller(host, daemon, machine.settings.hook_timeout)
        lines = [line for line in daemon.read(host, "gres.conf") if "autodetect" in line]
        with suppress(MigdError):
            name = controller.name if any("nodename" in line for line in lines) else ""
            method = conf_setting(lines, "autodetect", name).lower()
            # `full`, from 26.05 on, tries NVML among others.
            return Detection(short, controller.version() if "nvml" in method or "full" in method else "")
    return Detection(short, store.load(host, SlurmRecord).detector)
