"""GPUs and holders as the plain data that JSON output, the stored state and the consumers share."""

from collections.abc import Sequence
from typing import Any

from migd.core.model import Gpu, Holder
from migd.core.slices import spots_of
from migd.gpu import caps, holders
from migd.state import names as stored_names
from migd.system import sysfs
from migd.system.host import Host


def holder(each: Holder) -> dict[str, Any]:
    return {
        "gpu": each.gpu,
        "pid": each.pid,
        "command": each.command,
        "user": each.user,
        "unit": each.unit,
        "job": each.job,
        "text": each.describe(),
    }


def node(host: Host, gpus: Sequence[Gpu], table: dict[caps.Key, int] | None = None) -> list[dict[str, Any]]:
    minors = caps.minors(host) if table is None else table
    jobs = holders.jobs(host, gpus)
    known = stored_names.by_slice(host)
    name_of = {uuid: known.get((spot, uuid)) for gpu in gpus for spot, uuid in spots_of(gpu).items()}

    def files(gpu: Gpu, instance: int | None, compute: int | None) -> list[str]:
        keys = [(gpu.minor, instance, None), (gpu.minor, instance, compute)]
        return [caps.node(minors[key]) for key in keys if key in minors]

    def users(gpu: Gpu, instance: int | None, compute: int | None) -> list[dict[str, Any]]:
        return [holder(job) for job in jobs if (job.gpu, job.instance, job.compute) == (gpu.index, instance, compute)]

    def slices(gpu: Gpu) -> list[dict[str, Any]]:
        return [
            {
                "name": name_of[compute.uuid] if compute else None,
                "profile": instance.profile.device_name(compute.slices) if compute else instance.profile.name,
                "start": instance.start,
                "size": instance.profile.size,
                "memory_mib": instance.profile.memory_mib,
                "uuid": compute.uuid if compute else None,
                "gpu_instance": instance.id,
                "compute_instance": compute.id if compute else None,
                "files": files(gpu, instance.id, compute.id) if compute else [],
                "users": users(gpu, instance.id, compute.id) if compute else [],
            }
            for instance in sorted(gpu.instances, key=lambda each: each.start)
            for compute in instance.computes or [None]
        ]

    return [
        {
            "index": gpu.index,
            "address": gpu.address,
            "uuid": gpu.uuid,
            "name": gpu.name,
            "minor": gpu.minor,
            "memory_mib": gpu.memory_mib,
            "numa_node": sysfs.numa_node(host, gpu.address),
            "mig": None if gpu.lost else gpu.mode,
            "mig_pending": None if gpu.lost else gpu.pending,
            "lost": gpu.lost or None,
            "ignored": gpu.ignored,
            "users": users(gpu, None, None),
            "slices": slices(gpu),
        }
        for gpu in gpus
    ]
