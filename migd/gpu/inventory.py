"""From a reading of the driver to the GPUs as migd stores them and tells others of them."""

from collections.abc import Sequence

from migd.core.model import Compute, Gpu, Instance
from migd.core.seen import SeenGpu, SeenHolder, SeenSlice
from migd.core.slices import positions_of
from migd.gpu import caps, holders
from migd.state import names as stored_names
from migd.system import sysfs
from migd.system.host import Host


def describe(host: Host, gpus: Sequence[Gpu], table: dict[caps.CapabilityKey, int] | None = None) -> list[SeenGpu]:
    minors = caps.minors(host) if table is None else table
    jobs = holders.jobs(host, gpus)
    known = stored_names.by_slice(host)
    name_of = {uuid: known.get((position, uuid)) for gpu in gpus for position, uuid in positions_of(gpu).items()}

    def users(gpu: Gpu, instance: int | None, compute: int | None) -> list[SeenHolder] | None:
        if gpu.jobs_unknown:
            return None
        here = (gpu.index, instance, compute)
        return [SeenHolder.of(job) for job in jobs if (job.gpu, job.instance, job.compute) == here]

    def slice_of(gpu: Gpu, instance: Instance, compute: Compute | None) -> SeenSlice:
        keys = [(gpu.minor, instance.id, None), (gpu.minor, instance.id, compute.id)] if compute else []
        return SeenSlice(
            name=name_of[compute.uuid] if compute else None,
            profile=instance.profile.device_name(compute.slices) if compute else instance.profile.name,
            start=instance.start,
            size=instance.profile.size,
            memory_mib=instance.profile.memory_mib,
            uuid=compute.uuid if compute else None,
            gpu_instance=instance.id,
            compute_instance=compute.id if compute else None,
            files=[caps.node(minors[key]) for key in keys if key in minors],
            users=users(gpu, instance.id, compute.id) if compute else [],
        )

    return [
        SeenGpu(
            index=gpu.index,
            address=gpu.address,
            uuid=gpu.uuid,
            name=gpu.name,
            minor=gpu.minor,
            memory_mib=gpu.memory_mib,
            numa_node=sysfs.numa_node(host, gpu.address),
            mig=None if gpu.fault else gpu.mode,
            mig_pending=None if gpu.fault else gpu.pending,
            lost=gpu.fault if gpu.is_lost else None,
            unreadable=gpu.fault if gpu.fault and not gpu.is_lost else None,
            ignored=gpu.ignored,
            pool=gpu.is_pool,
            display_mode=gpu.display_mode,
            users=users(gpu, None, None),
            slices=[
                slice_of(gpu, instance, compute)
                for instance in sorted(gpu.instances, key=lambda instance: instance.start)
                for compute in instance.computes or [None]
            ],
        )
        for gpu in gpus
    ]
