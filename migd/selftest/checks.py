"""What migd assumes of the driver. Each check tries one assumption, and gives what it saw if that holds."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from migd.core.errors import DriverError
from migd.core.model import Compute, Instance, Profile, bits
from migd.core.placement import fill, place
from migd.core.planner import Step, Target
from migd.gpu import grants
from migd.selftest import client, users
from migd.selftest.card import RESET, GpuUnderTest
from migd.selftest.report import Contradicted, Inapplicable
from migd.state.pool import Job

_PLACEMENT_CALLS = ("GpuInstanceGetComputeInstancePossiblePlacements", "GpuInstanceCreateComputeInstanceWithPlacement")


def the_mode_switches(card: GpuUnderTest) -> str:
    was_on = bool(card.gpu.mode)
    card.become(Target(not was_on, {}))
    card.become(Target(was_on, {}))
    resets = sum(call.name == RESET for call in card.calls)
    if resets and not card.gpu.needs_reset:
        raise Contradicted("this GPU is later than Ampere, and it needed a reset")
    return f"it was switched twice, with {resets} runs of `{RESET}`"


def every_placement_works(card: GpuUnderTest) -> str:
    instances = [_whole(profile, start) for profile in _profiles(card) for start in profile.starts]
    _build_each(card, [(instance,) for instance in instances])
    return f"{len(instances)} placements of {len(card.gpu.profiles)} profiles were made and read back"


def the_counts_hold(card: GpuUnderTest) -> str:
    profiles, layouts = _profiles(card), []
    for profile in profiles:
        if not (layout := place({profile: (profile.slices,) * profile.max_count}, profiles)):
            raise Contradicted(f"{profile.max_count} x {profile.name} do not fit the driver's own placements")
        layouts.append(layout)
    _build_each(card, layouts)
    for profile, layout in zip(profiles, layouts, strict=True):
        taken = sum(bits(instance.start, profile.size) for instance in layout)
        if free := [start for start in profile.starts if not bits(start, profile.size) & taken]:
            card.build(layout)
            if not card.refusal(Step("create", Instance(profile, free[0]))):
                raise Contradicted(f"more than {profile.max_count} x {profile.name} could be made")
    return "the GPU was filled with each profile in turn"


def an_empty_instance_is_listed(card: GpuUnderTest) -> str:
    profile = _profiles(card)[0]
    card.build([Instance(profile, profile.starts[0])])
    return f"an empty {profile.name} was read back"


def instances_divide(card: GpuUnderTest) -> str:
    layouts: list[tuple[Instance, ...]] = []
    for profile in _divisible(card):
        for kind in profile.computes[:-1]:
            divisions: list[tuple[Compute, ...]] = [(Compute(kind.slices, start),) for start in kind.starts]
            if full := fill(profile, profile.starts[0], (kind.slices,) * kind.max_count, None, frozenset()):
                divisions.append(full.computes)
            layouts += [(Instance(profile, profile.starts[0], division),) for division in dict.fromkeys(divisions)]
    _build_each(card, layouts)
    return f"{len(layouts)} divisions were made and read back"


def the_placement_calls_work(card: GpuUnderTest) -> str:
    calls = [call for call in card.calls if call.name in _PLACEMENT_CALLS]
    if not calls:
        raise Inapplicable("no instance was divided")
    if failed := sorted({f"{call.answer} from nvml{call.name}" for call in calls if call.answer != "SUCCESS"}):
        raise Contradicted(f"{', '.join(failed)}; migd uses the plain call instead")
    return f"all {len(calls)} calls succeeded"


def slots_are_aligned_from_hopper_on(card: GpuUnderTest) -> str:
    """Two 3c fill eight aligned slots. Where they take three slots each, one is left between them."""
    profile = next((profile for profile in _profiles(card) if profile.slices == 7), None)
    if not profile:
        raise Inapplicable("the GPU has no 7g profile")
    card.build([Instance(profile, 0, (Compute(3, 0), Compute(3, 4)))])
    refusal = card.refusal(Step("create", card.gpu.instances[0], Compute(1, 3)))
    seen = f"a 1c beside two 3c was {f'refused with {refusal}' if refusal else 'made'}"
    is_ampere = card.gpu.needs_reset
    if bool(refusal) == is_ampere:
        raise Contradicted(seen)
    return seen


def a_job_is_listed(card: GpuUnderTest) -> str:
    held = _build_smallest(card)
    with client.holding(card, held) as pid:
        listed = [(job.instance, job.compute) for job in card.read().processes if job.pid == pid]
    if (held.id, held.computes[0].id) not in listed:
        raise Contradicted(f"it is listed with the ids {listed}" if listed else "its process id is not listed")
    return "it is listed with the ids of both"


def neighbours_change_beside_a_job(card: GpuUnderTest) -> str:
    held = _build_smallest(card)
    taken = bits(held.start, held.profile.size)
    beside = [
        _whole(profile, start)
        for profile in card.gpu.profiles
        for start in profile.starts
        if profile.plain and not bits(start, profile.size) & taken
    ]
    if not beside:
        raise Inapplicable("the GPU holds only one instance")
    with client.holding(card, held):
        card.build([held, beside[-1]])
        card.build([held])
    if card.gpu.instances[0].computes != held.computes:
        raise Contradicted("the job's own MIG device changed")
    return f"a {beside[-1].profile.name} was made and destroyed"


def a_held_instance_is_in_use(card: GpuUnderTest) -> str:
    held = _build_smallest(card)
    with client.holding(card, held):
        refusal = card.refusal(Step("destroy", held, held.computes[0]))
    if refusal != "IN_USE":
        raise Contradicted(f"the driver answered {refusal or 'SUCCESS'}")
    card.build([])
    return "it was refused while the job ran, and worked afterwards"


def instances_outlive_the_client(card: GpuUnderTest) -> str:
    made = _build_smallest(card)
    card.driver.release()
    if [(instance.place, instance.computes) for instance in card.read().instances] != [(made.place, made.computes)]:
        raise Contradicted("the instance was gone or had changed")
    return "the instance was there for a new client"


def uuids_repeat(card: GpuUnderTest) -> str:
    profiles = _profiles(card)
    layout = place({profiles[0]: (profiles[0].slices,) * profiles[0].max_count}, profiles) or ()
    rounds = []
    for _ in range(2):
        card.build([])
        card.build(layout)
        rounds.append([compute.uuid for instance in card.gpu.instances for compute in instance.computes])
    if not all(rounds[0]):
        raise Contradicted("a compute instance has no MIG device")
    repeated = sum(first == second for first, second in zip(*rounds, strict=True))
    seen = f"{repeated} of {len(layout)} came back the same"
    if repeated < len(layout):
        raise Contradicted(seen)
    return seen


def a_new_session_reads_slices_of_one_profile(card: GpuUnderTest) -> str:
    """The library keeps some of what it knows for each GPU instance apart, and for each session."""
    made = _build_two(card)
    card.driver.release()
    found = next(gpu for gpu in card.driver.observe() if gpu.address == card.gpu.address)
    if found.fault or found.instances != made:
        raise Contradicted(found.fault or "they do not read back as they were made")
    return f"2 x {made[0].profile.name} were made, and read as `migd status` reads them"


def a_user_gets_a_lease(card: GpuUnderTest) -> str:
    first, second = _build_two(card)
    with ExitStack() as stack:
        try:
            stack.enter_context(client.holding(card, first))
            expected, seen = second, "it passed over a slice that runs a job, and got the other"
        except client.NoClient:
            expected, seen = first, "it got a slice; no job could be started on the other"
        given = users.lease(card, first.profile.name)
    if given != expected.computes[0].uuid:
        raise Contradicted("it was given a slice that runs a job" if expected is second else "it got another slice")
    return seen


def a_pool_job_is_released(card: GpuUnderTest) -> str:
    with _pool_job(card) as job:
        if not ((seen := card.read()).instances or seen.pooled):
            raise Contradicted("root does not see the job's slice")
    if card.read().instances:
        raise Contradicted("the slice is still there")
    if any(card.host.path(name).exists() for name in job.grants):
        raise Contradicted("the slice's device files are still there")
    _build_smallest(card)
    return "both went, and a new slice could be made in its place"


def a_given_file_stays_given(card: GpuUnderTest) -> str:
    if not card.host.find_program("nvidia-modprobe"):
        raise Inapplicable("nvidia-modprobe is not installed")
    with _pool_job(card) as job:
        for name, access in job.grants.items():
            card.host.run(["nvidia-modprobe", "-f", access], client.START_TIMEOUT)
            if not grants.is_given(card.host, name, job.uid):
                raise Contradicted("nvidia-modprobe changed the file's owner or mode")
    return "nvidia-modprobe left both files as they were"


def cuda_runs_confined(card: GpuUnderTest) -> str:
    if card.host.simulated:
        raise Inapplicable("a simulated node confines nobody")
    with client.holding(card, _build_smallest(card)):
        pass  # so a failure below is the confinement's
    try:
        with _pool_job(card, runs_cuda=True):
            return "it opened its context as the user nobody"
    except client.NoClient as error:
        raise Contradicted(str(error)) from None


CHECKS: dict[str, Callable[[GpuUnderTest], str]] = {
    "A new MIG mode reads back, and only Ampere needs a reset for it": the_mode_switches,
    "Every profile can be made at each placement that the driver lists": every_placement_works,
    "A GPU holds as many instances of a profile as its count says": the_counts_hold,
    "A GPU instance with no compute instance is listed": an_empty_instance_is_listed,
    "Every size of compute instance can be made at each of its placements": instances_divide,
    "The driver has the calls that place compute instances": the_placement_calls_work,
    "Compute instances lie on aligned slots from Hopper on, and not before": slots_are_aligned_from_hopper_on,
    "A job is listed with its GPU instance and its compute instance": a_job_is_listed,
    "Instances can be made and destroyed beside one that runs a job": neighbours_change_beside_a_job,
    "Destroying an instance that runs a job is refused as in use": a_held_instance_is_in_use,
    "Instances outlive the client that made them": instances_outlive_the_client,
    "The same layout, made in the same order, has the same UUIDs": uuids_repeat,
    "Several slices of one profile can be made, and read in a new session": a_new_session_reads_slices_of_one_profile,
    "A user can tell a free slice from a busy one, and lease it": a_user_gets_a_lease,
    "When a pool's job ends, its slice can be destroyed": a_pool_job_is_released,
    "With `DeviceFileModify: 0`, a slice's device files keep their owner and mode": a_given_file_stays_given,
    "A CUDA job runs under a pool's device filter, with device files of mode 0400": cuda_runs_confined,
}


def profiles_in_full(card: GpuUnderTest) -> list[Profile]:
    """The driver tells how a profile divides only while an instance of it exists."""
    found = []
    for profile in _profiles(card):
        card.build([Instance(profile, profile.starts[0])])
        found.append(card.gpu.instances[0].profile)
    return found


def _profiles(card: GpuUnderTest) -> tuple[Profile, ...]:
    """As the driver lists them with MIG on, smallest first. This also clears what the last check left."""
    try:
        card.build([])
    except DriverError as error:
        raise Inapplicable(f"the GPU could not be emptied with MIG on: {error}") from None
    return card.gpu.profiles


def _divisible(card: GpuUnderTest) -> list[Profile]:
    """One profile of each size, with the driver's own compute profiles."""
    by_size = {profile.slices: profile for profile in reversed(_profiles(card)) if profile.slices > 1}
    found = []
    for profile in by_size.values():
        card.build([Instance(profile, profile.starts[0])])
        found.append(card.gpu.instances[0].profile)
    return found


def _whole(profile: Profile, start: int) -> Instance:
    return Instance(profile, start, (Compute(profile.slices, 0),))


def _build_smallest(card: GpuUnderTest) -> Instance:
    profile = _profiles(card)[0]
    card.build([_whole(profile, profile.starts[0])])
    return card.gpu.instances[0]


def _build_two(card: GpuUnderTest) -> tuple[Instance, ...]:
    profiles = _profiles(card)
    if not (layout := place({profiles[0]: (profiles[0].slices,) * 2}, profiles)):
        raise Inapplicable("the GPU holds only one instance")
    card.build(layout)
    return card.gpu.instances


def _pool_job(card: GpuUnderTest, runs_cuda: bool = False) -> AbstractContextManager[Job]:
    if not card.host.simulated and not card.host.system_bus():
        raise Inapplicable("there is no systemd")
    _profiles(card)
    return users.pool_job(card, runs_cuda)


def _build_each(card: GpuUnderTest, layouts: list[tuple[Instance, ...]]) -> None:
    """One failure does not end the round, since the report should name them all."""
    failures = []
    for layout in layouts:
        try:
            card.build(layout)
        except DriverError as error:
            failures.append(str(error))
    if failures:
        raise Contradicted(f"{len(failures)} of {len(layouts)} failed: {'; '.join(dict.fromkeys(failures))}")
