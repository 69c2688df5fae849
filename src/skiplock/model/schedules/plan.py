"""What a schedule does, and which of its ticks fire. No I/O and no clock."""

from functools import lru_cache
from typing import Literal

import msgspec

from skiplock.errors import InvalidOption
from skiplock.model.record import NewJob, Origin
from skiplock.model.schedules import Timing
from skiplock.model.workflows.graph import Graph

# A tick that no worker reaches within this many seconds counts as missed.
ON_TIME = 5
MOST_CAUGHT_UP = 1_000
# More than twice as far as a tick moves when its rule is read in UTC instead of another zone.
NEARBY_SECONDS = 3 * 86400


class Plan(msgspec.Struct, frozen=True):
    when: str | float
    tz: str
    job: NewJob
    missed: Literal["skip", "latest", "all"]
    catch_up: int
    overlap: Literal["allow", "skip"]
    # With this, `job` only names the queue and the task.
    graph: Graph | None = None

    @property
    def timing(self) -> Timing:
        return _timing(self.when, self.tz, stored=True)

    def dump(self) -> str:
        return msgspec.json.encode(self).decode()

    @staticmethod
    def load(stored: str) -> "Plan":
        return msgspec.json.decode(stored, type=Plan)

    def ticks(self, first: float, now: float) -> list[float]:
        """The ticks to fire at `now`, where `first` is the earliest tick not yet handled."""
        timing, before = self.timing, first - 0.001
        missed_until = max(before, now - ON_TIME)
        ticks = timing.last(missed_until, now, ON_TIME + 1)
        if self.missed == "all":
            ticks = timing.last(before, missed_until, self.catch_up) + ticks
        elif self.missed == "latest" and not ticks:
            ticks = timing.last(before, missed_until, 1)
        return ticks[-1:] if self.overlap == "skip" else ticks

    def first_tick(self, old: tuple[str | float, str] | None, after: float) -> float | None:
        """The next tick, when this replaces the `old` (when, tz), which has fired up to `after`."""
        if old and (local := self._same_rule_in_zone(*old)):
            # The user changed nothing, but each tick moves, perhaps from one side of `after` to
            # the other. So continue from halfway between the last old tick and the next.
            earliest, latest = after - NEARBY_SECONDS, after + NEARBY_SECONDS
            [last] = local.last(earliest, after, 1) or [earliest]
            after = (last + min(local.next_after(after) or latest, latest)) / 2
        return self.timing.next_after(after)

    def _same_rule_in_zone(self, when: str | float, tz: str) -> Timing | None:
        """The old timing, if it is this rule with a DTSTART in UTC as 0.1.0 stored it."""
        try:
            if tz != self.tz and Timing(when, tz) == self.timing:
                return Timing(when, tz, stored=True)
        except InvalidOption:  # Such as a zone that this machine lacks.
            pass
        return None

    def job_for(self, name: str, tick: float) -> NewJob:
        return msgspec.structs.replace(self.job, origin=Origin(name, tick, self.tz).dump())


_timing = lru_cache(maxsize=4096)(Timing)
