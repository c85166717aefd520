"""GPUs, slices and holders as migd stores them and tells others of them. The fields are those of the JSON output."""

from dataclasses import KW_ONLY

from migd.core.frozen import frozen
from migd.core.model import Holder


@frozen
class SeenHolder:
    gpu: int | None
    pid: int | None
    command: str
    user: str
    unit: str
    job: bool
    text: str
    owner: str = ""  # the user, or else the container or the service
    since: float | None = None
    until: float | None = None  # when a job in a pool will be ended

    @classmethod
    def of(cls, holder: Holder) -> "SeenHolder":
        text, owner = holder.describe(), holder.alias or holder.user
        return cls(
            holder.gpu, holder.pid, holder.command, holder.user, holder.unit, holder.job, text, owner, holder.since
        )


@frozen
class SeenSlice:
    """A MIG device, or with no UUID, a GPU instance that has none."""

    _: KW_ONLY
    name: str | None = None
    profile: str
    start: int
    size: int
    memory_mib: int
    uuid: str | None
    gpu_instance: int | None
    compute_instance: int | None
    files: list[str]  # the capabilities of its GPU instance and its compute instance
    users: list[SeenHolder] | None  # None: unknown
    lease: SeenHolder | None = None  # leases come and go without migd, so this is filled in only for `status`

    @property
    def place(self) -> str:
        return f"{self.profile} at slice {self.start}"


@frozen
class SeenGpu:
    _: KW_ONLY
    index: int
    address: str
    uuid: str
    name: str
    minor: int | None
    memory_mib: int
    numa_node: int | None
    mig: bool | None
    mig_pending: bool | None
    lost: str | None
    ignored: bool = False
    users: list[SeenHolder] | None
    slices: list[SeenSlice]
    lease: SeenHolder | None = None  # of the whole GPU, as for a slice
    display_mode: bool = False
    pool: bool = False
    unreadable: str | None = None  # why it could not be read, if it is not lost

    @property
    def fault(self) -> str:
        return self.lost or self.unreadable or ""

    @property
    def devices(self) -> dict[str, SeenSlice]:
        """The slices that a program can use, by UUID."""
        return {slice_.uuid: slice_ for slice_ in self.slices if slice_.uuid}

    def device_files(self, slice_: SeenSlice | None = None) -> list[str]:
        """All that a program must open to use a slice, or the whole GPU. Empty unless the driver tells them all."""
        if self.minor is None or (slice_ and len(slice_.files) != 2):
            return []
        return [f"/dev/nvidia{self.minor}", *(slice_.files if slice_ else ())]
