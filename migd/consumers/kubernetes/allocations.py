"""Which pods are in the way of a change: by the devices that kubelet gave them, and by their processes."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from migd.consumers.kubernetes import kubelet, offers
from migd.consumers.kubernetes.kubelet import Kubelet
from migd.consumers.kubernetes.objects import CLAIMANT_SWITCHES, SWITCHES, Pod, is_gpu_resource
from migd.consumers.kubernetes.podresources import Grant, Listing
from migd.core import blockers
from migd.core.blockers import Allocation, Impact
from migd.core.errors import ClusterOutage
from migd.core.model import Holder
from migd.state.node import has_begun, load_last_good
from migd.system import log, procfs
from migd.system.host import Host

DriversOf = Callable[[str, str], set[str] | None]  # of the claim with this namespace and name

_DRA_DRIVER = "gpu.nvidia.com"
_OWN_MOUNT = re.compile(r"/pods/([0-9a-f-]+)/(?:etc-hosts /etc/hosts|containers/\S+ /dev/termination-log) ")


def given_devices(
    host: Host, impact: Impact, pods: Sequence[Pod], drivers_of: DriversOf | None
) -> tuple[Allocation, ...]:
    """`drivers_of` asks the API, if migd may. Raises ClusterOutage if kubelet does not answer."""
    running = kubelet.find(host)
    names = running.pod_names() | {pod.uid: str(pod) for pod in pods}
    listing = running.listing()
    # Before 1.34, kubelet goes on listing a pod that has finished.
    finished = {str(pod) for pod in pods if pod.finished}
    grants = [*listing.grants, *_of_init_containers(running, listing, names)]
    found = _allocations(grant for grant in grants if grant.pod not in finished)

    if not _may_take_a_claimed_device(host, impact):
        return found

    # kubelet lists no claim that only an init container uses, and before 1.34 none at all.
    no_jobs = finished | {str(pod) for pod in pods if pod.ends_with(CLAIMANT_SWITCHES)}
    claimants = {pod for pod, driver in listing.claims if _DRA_DRIVER in driver} - no_jobs
    if not drivers_of:
        return found + _claims(claimants | _prepared_claimants(running, names))
    unseen = [pod for pod in pods if str(pod) not in claimants | no_jobs]
    return found + _claims(claimants | {str(pod) for pod in unseen if _may_claim_a_gpu(pod, drivers_of)})


def given_devices_without_api(host: Host, impact: Impact) -> tuple[Allocation, ...]:
    """A site that has not asked for more may well stop kubelet for a change, so its checkpoints have to do then."""
    try:
        return given_devices(host, impact, (), None)
    except ClusterOutage:
        if os.geteuid() != 0 and not host.simulated:
            log.warning("only root can ask kubelet which devices its pods have")
            return ()
    stopped = kubelet.find(host)
    names = stopped.pod_names()
    grants = (_named(grant, names) for grant in stopped.checkpoint())
    claimants = _prepared_claimants(stopped, names) if _may_take_a_claimed_device(host, impact) else ()
    return _allocations(grants) + _claims(claimants)


def _may_take_a_claimed_device(host: Host, impact: Impact) -> bool:
    """After a boot or a reload of the driver, a pod waits for its slice, so migd must not wait for that pod."""
    last = {} if has_begun(host) else load_last_good(host).devices
    had_slices = {uuid for uuid, gpu in last.items() if gpu.enabled}  # from Hopper on, they come back with MIG off
    return bool(set(impact.devices) - had_slices)


def _may_claim_a_gpu(pod: Pod, drivers_of: DriversOf) -> bool:
    """A claim that cannot be read counts, since not knowing is not idle."""
    answers = (drivers_of(pod.namespace, claim) for claim in pod.claims)
    return any(drivers is None or _DRA_DRIVER in drivers for drivers in answers)


def _prepared_claimants(running: Kubelet, names: Mapping[str, str]) -> set[str]:
    return {_name_of(uid, names) for uid, driver in running.prepared_claims() if driver == _DRA_DRIVER}


def _claims(claimants: Iterable[str]) -> tuple[Allocation, ...]:
    """A claim names its device in the driver's own way, and not by UUID. So it holds up any change that takes one."""
    return tuple(Allocation(f"pod {pod} (a DRA claim)") for pod in sorted(claimants))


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
    return grant._replace(pod=_name_of(grant.pod, names))


def _name_of(uid: str, names: Mapping[str, str]) -> str:
    return names.get(uid, f"with the UID {uid}")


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
