"""What each recorded fault excuses, on the worker that it struck and at that time. No I/O.

A fault that lasts is recorded at its start and at its end. A GIL hold and a hung thread are not
among the faults here, since neither may cost another job its claim.
"""

import math
from itertools import pairwise
from typing import NamedTuple

from tests.soak.queues import CAPPED
from tests.soak.workers import LONGEST_STOP

FATAL = {"kill", "stop", "poison"}
# Other workers reach the database meanwhile, and may rescue the jobs.
CUT_OFF = {"blackout", "full"}
LOSES_CLAIMS = {*FATAL, *CUT_OFF, "freeze"}
# No job may be rescued, but the worker cannot know that, so it interrupts its capped jobs.
UNCONFIRMED = {"outage", "full pooler"}

KEEP_THE_GIL = ("keeps_gil", "keeps_gil_briefly")
# In leases: how soon after a stall a worker must have stopped a job whose lease has run out.
AFTER_A_STALL = 0.5


class Stall(NamedTuple):
    """A handler kept the GIL or, if not, blocked the event loop."""

    pid: int
    start: float
    end: float
    keeps_gil: bool


class Excuses:
    def __init__(self, upsets, exits, stories, lease):
        self._upsets = upsets
        self._deaths = [event for event in upsets if event.detail in FATAL] + exits
        self._lease = lease
        self._stalls = [
            Stall(start.pid, start.at, self._end_of(story, start), story.task in KEEP_THE_GIL)
            for story in stories.values()
            if story.task in (*KEEP_THE_GIL, "blocks_loop")
            for start in story.named("start")
        ]

    def _end_of(self, story, start):
        ends = story.named("end") + story.named("raise")
        later = [event.at for event in ends if event.pid == start.pid and event.at >= start.at]
        return min(later, default=self.death(start.pid, start.at))

    def _between(self, pid, since, until):
        """The faults that struck this worker, or with None any worker."""
        struck = (event for event in self._upsets if pid in (None, event.key))
        return {event.detail for event in struck if since <= event.at <= until}

    def for_a_lost_claim(self, start, until):
        """The faults that may have cost this start its claim, up to then."""
        pid = int(start.detail) if start.name == "start" else None
        return self._between(pid, start.at - self._lease, until) & LOSES_CLAIMS

    def death(self, pid, alive_at):
        """When a run that noted no end is taken to have ended: at the first sign of its death."""
        signs = [event.at for event in self._deaths if event.key == pid]
        return min((at for at in signs if at > alive_at - LONGEST_STOP), default=math.inf)

    def could_not_stop(self, run, *, on_loop):
        """Whether the worker was unable to interrupt this run before others could rescue it."""
        if "freeze" in self._between(run.pid, run.admitted, run.end):
            return True
        # A stall alone costs no claim, and a worker that is only cut off stops the run in time.
        is_stalled = any(
            stall.pid == run.pid
            and (stall.keeps_gil or on_loop)
            and run.admitted <= stall.end
            and stall.start <= run.end <= stall.end + AFTER_A_STALL * self._lease
            for stall in self._stalls
        )
        faults = self._between(run.pid, run.admitted - self._lease, run.end)
        return is_stalled and bool(faults & CUT_OFF)

    def was_stalled(self, event):
        """Whether a handler held up this process's event loop at that time, or just before."""
        return any(
            stall.pid == event.pid
            and stall.start <= event.at <= stall.end + AFTER_A_STALL * self._lease
            for stall in self._stalls
        )

    def for_a_slow_stop(self, event):
        """Whether a handler kept the GIL while this worker had been told to stop."""
        return any(
            stall.pid == event.key
            and stall.keeps_gil
            and stall.start <= event.at <= stall.end + LONGEST_STOP
            for stall in self._stalls
        )

    def repeats(self, story):
        """For each start that the job did not ask for, yield whether a fault explains it."""
        raised = [event for event in story.named("raise") if event.detail != "CancelledError"]
        asked = raised + story.named("retry") + story.named("timed_out")[:1]
        for first, second in pairwise(story.named("start")):
            if not any(first.at <= event.at <= second.at for event in asked):
                yield (
                    bool(self.for_a_lost_claim(first, second.at))
                    or self._was_interrupted(story, first, second.at)
                    or self._was_frozen_as_it_began(second, first.at)
                )

    def _was_frozen_as_it_began(self, start, other_began):
        """Such a run notes its start at the thaw, after the start of the copy that was rescued."""
        pid, just_before = int(start.detail), max(other_began, start.at - self._lease / 10)
        return "freeze" in self._between(pid, just_before, start.at)

    def _was_interrupted(self, story, start, until):
        """Whether its worker stopped this capped run while it could not confirm its lease."""
        return story.base_task in CAPPED and any(
            event.pid == start.pid
            and start.at <= event.at <= until
            and self._between(start.pid, start.at - self._lease, event.at) & UNCONFIRMED
            for event in story.named("raise")
        )
