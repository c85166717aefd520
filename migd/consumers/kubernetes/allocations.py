"""Which pods are in the way of a change: by the devices that kubelet gave them, and by their processes."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence

from migd.consumers.kubernetes import kubelet, offers
from migd.consumers.kubernetes.kubelet import Kubelet
from migd.consumers.kubernetes.objects import SWITCHES, Pod, is_gpu_resource
from migd.consumers.kubernetes.podresources import Grant, Listing
from migd.core import blockers
from migd.core.blockers import Allocation, Impact
from migd.core.errors import ClusterOutage
from migd.core.model import Holder
from migd.system import log, procfs
from migd.system.host import Host

_DRA_DRIVER = "gpu.nvidia.com"
_OWN_MOUNT = re.compile(r"/pods/([0-9a-f-]+)/(?:etc-hosts /etc/hosts|containers/\S+ /dev/termination-log) ")


def given_devices(host: Host, pods: Sequence[Pod]) -> tuple[Allocation, ...]:
    """Raises ClusterOutage if kubelet does not answer."""
    running = kubelet.find(host)
    names = running.pod_names() | {pod.uid: str(pod) for pod in pods}
    listing = running.listing()
    # Before 1.34, kubelet goes on listing a pod that has finished.
    finished = {str(pod) for pod in pods if pod.finished}
    grants = [*listing.grants, *_of_init_containers(running, listing, names)]
    found = _allocations(grant for grant in grants if grant.pod not in finished)

    # A claim names its device in the driver's own way, and not by UUID. So it holds up any change.
    claimants = {pod for pod, driver in listing.claims if _DRA_DRIVER in driver} - finished
    return found + tuple(Allocation(f"pod {pod} (a DRA claim)") for pod in sorted(claimants))


def given_devices_without_api(host: Host) -> tuple[Allocation, ...]:
    """A site that has not asked for more may well stop kubelet for a change, so its checkpoint has to do then."""
    try:
        return given_devices(host, ())
    except ClusterOutage:
        if os.geteuid() != 0 and not host.simulated:
            log.warning("only root can ask kubelet which devices its pods have")
            return ()
    stopped = kubelet.find(host)
    names = stopped.pod_names()
    return _allocations(_named(grant, names) for grant in stopped.checkpoint())


def _of_init_containers(running: Kubelet, listing: Listing, names: Mapping[str, str]) -> list[Grant]:
    """kubelet's service leaves init containers out, though their devices stay the pod's for all its life."""
    listed_ids = {device_id for grant in listing.grants for device_id in grant.ids}
    found = []
    for stored in running.checkpoint():
        grant = _named(stored, names)
        if stored.pod in names:
            counts = grant.pod in listing.containers and grant.container not in listing.containers[grant.pod]
        else:
            counts = not grant.ids <= listed_ids
        if counts:
            found.append(grant)
    return found


def _named(grant: Grant, names: Mapping[str, str]) -> Grant:
    return grant._replace(pod=names.get(grant.pod, f"with the UID {grant.pod}"))


def _allocations(grants: Iterable[Grant]) -> tuple[Allocation, ...]:
    found = []
    for grant in grants:
        if devices := offers.uuids(grant.ids):
            found.append(Allocation(f"pod {grant.pod}", devices))
        elif grant.ids and is_gpu_resource(grant.resource):
            found.append(Allocation(f"pod {grant.pod}"))  # another plugin's ids, which could mean any device
    return tuple(dict.fromkeys(found))


def processes(host: Host, impact: Impact, pods: Sequence[Pod]) -> tuple[frozenset[int], tuple[Allocation, ...]]:
    """Of the pods' processes on the GPUs: those that need not be named, and the pods to name in their place."""
    settled, named = set(), []
    for holder in impact.holders:
        if not holder.pid or not (pod := _pod_of(host, holder, pods)):
            continue
        if pod.ends_with(SWITCHES) and holder.job:
            # Such as the MPS server, which would take its clients down with it, on any GPU.
            named.append(Allocation(f"pod {pod} (it computes, and the pause of the operands would end it)"))
        elif pod.ends_with(SWITCHES):
            settled.add(holder.pid)
        elif blockers.in_the_way(holder, impact.changes, impact.resets):
            why = " (a device plugin that no label can pause)" if pod.is_plain_plugin else ""
            named.append(Allocation(f"pod {pod}{why}", _devices_of(holder, impact)))
            settled.add(holder.pid)
    return frozenset(settled), tuple(named)


def _pod_of(host: Host, holder: Holder, pods: Sequence[Pod]) -> Pod | None:
    """A cgroup's name mostly holds the pod's UID. Without cgroups for each pod, it holds only the container's id."""
    group = holder.cgroup.replace("_", "-")
    for pod in pods:
        if any(mark in group for mark in (pod.uid, *pod.container_ids)):
            return pod
    # The API learns a container's id a moment after its start. kubelet's mounts are there from the first.
    mounted = _OWN_MOUNT.search(procfs.text(host, holder.pid or 0, "mountinfo"))
    return next((pod for pod in pods if mounted and pod.uid == mounted[1]), None)


def _devices_of(holder: Holder, impact: Impact) -> frozenset[str] | None:
    if holder.gpu is None:
        return None
    gpu = impact.gpus[holder.gpu]
    computes = [
        compute for instance in gpu.instances if instance.id == holder.instance for compute in instance.computes
    ]
    return frozenset([compute.uuid for compute in computes if holder.compute in (None, compute.id)] or [gpu.uuid])
