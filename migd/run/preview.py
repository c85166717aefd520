"""What a goal would take, found out with no lock: for a preview, and for waiting until a GPU is free."""

import time
from typing import NamedTuple

from migd.core.errors import Busy
from migd.gpu.machine import Machine
from migd.run import drain
from migd.run.consumers import Consumers
from migd.run.goal import Goal
from migd.run.survey import Survey, Surveyor, declare_need
from migd.state.journal import Journal


class Preview(NamedTuple):
    whole: Survey
    free: Survey | None  # the part that a run would change now
    busy: Busy | None  # or why it would change nothing
    consumers: Consumers


def preview(machine: Machine, goal: Goal, draining: bool) -> Preview:
    """A run would call the site's hooks, and hold the lock against commands."""
    journal = Journal(machine.host)
    consumers = Consumers(machine, goal, journal)
    surveyor = Surveyor(machine, goal, journal, consumers)
    read_at = time.monotonic()
    whole = surveyor.plan(surveyor.read_gpus())
    if draining and whole.impact:
        drain.join(machine, goal, consumers, whole.impact)
    whole = surveyor.inspect(whole)
    if draining and whole.blockers:
        declare_need(machine.host, goal.request.owner, whole, read_at=read_at)
    try:
        return Preview(whole, surveyor.free_part(whole), None, consumers)
    except Busy as busy:
        return Preview(whole, None, busy, consumers)
