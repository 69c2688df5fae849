"""How much to claim, and when to poll. These are decisions only, with no I/O and no clock.

A worker claims ahead only what it is likely to finish within the horizon, judged by how fast its
recent jobs ended. So it claims thousands of quick jobs, and no slow job that has no slot.
"""

import math

HORIZON = 0.1
MOST_AHEAD = 10_000
MOST_ROWS = 2_000
# While jobs wait for their groups' slots, small claims end sooner, and so fewer jobs are parked.
MOST_CONTENDED = 280
MOST_BYTES = 16 * 1024 * 1024


class Prefetch:
    """Counts the executions that ended within about the last horizon."""

    def __init__(self) -> None:
        self._recent = 0.0
        self._counted_at = 0.0
        self._quickest_claim = math.inf

    def claim_took(self, seconds: float) -> None:
        self._quickest_claim = min(self._quickest_claim, seconds)

    @property
    def horizon(self) -> float:
        # A distant database needs a longer horizon, to cover the round trips.
        return HORIZON + min(4 * self._quickest_claim, 0.2)

    def ended(self, executions: int, now: float) -> None:
        self._recent = self._decayed(now) + executions
        self._counted_at = now

    def ahead(self, now: float) -> int:
        return min(int(self._decayed(now)), MOST_AHEAD)

    def _decayed(self, now: float) -> float:
        return self._recent * math.exp(min(self._counted_at - now, 0) / self.horizon)


def allowance(share: int, duration: float, horizon: float) -> int:
    """How many executions a queue may hold: its share of the slots, and what those start soon."""
    return share + int(min(share * horizon / max(duration, 1e-9), MOST_AHEAD))


class Due:
    """When a queue is next polled."""

    def __init__(self) -> None:
        self.at = 0.0
        self._throttled_since = -math.inf

    def wake(self, now: float, *, throttled: bool = False) -> None:
        self.at = min(self.at, now)
        if throttled:
            self._throttled_since = now

    def looked(self, now: float, *, again_at: float = math.inf) -> None:
        # After a throttled notification, more jobs come unannounced. So look often at first.
        since = now - self._throttled_since
        self.at = min(again_at, now + max(0.005, since / 4) if since < 1 else math.inf)
