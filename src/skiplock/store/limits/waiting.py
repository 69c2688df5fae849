"""Deciding where each group waits after an admission, with no I/O and no clock."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from skiplock.model.record import Record
from skiplock.store.limits.gates import RESERVED_SECONDS, Gate, GateRefusal, kind_of
from skiplock.store.limits.groups import LINE, OPEN, RESTING, Group, GroupRow, new_line
from skiplock.store.limits.selection import Choice, Entry, GroupKey, JobSelector

# This many groups that wait for one gate form a line.
CROWD = 8
# Seconds between checks of a group that waits for somebody to act, which also wakes it.
LONGEST_REST = 60


class GroupChanges(NamedTuple):
    write: list[GroupRow]
    delete: list[GroupRow]
    # Whether any of them does more than send a group that waits for a slot to the back.
    is_progress: bool


class Waiting:
    """Turns what an admission did into the rows of its groups."""

    def __init__(self, queue: str, selector: JobSelector, now: float) -> None:
        """`now` is a time after the jobs were claimed."""
        self._queue, self._selector, self._now = queue, selector, now
        # Turns matter only when some group was passed over.
        entries = selector.entries.values()
        is_short = selector.limits.fair and not all(each.taken or each.refusal for each in entries)
        self._takes_turns = is_short or selector.more_groups or selector.skips_groups
        refused = [entry.refusal for entry in selector.entries.values() if entry.refusal]
        self._crowds = Counter([refusal.gate for refusal in refused])
        self._lines = {digest: entry.group for digest, entry in selector.lines.items()}
        self._line_of: dict[tuple[Gate, float], Group] = {}
        # For each line that has groups in it: when the first of them may be able to go on.
        self._joined: dict[str, float] = {}

    def changes(self, started: Mapping[GroupKey, Record], parked: Sequence[Choice]) -> GroupChanges:
        """In a strict order, `started` has the job that was claimed from each group."""
        entries = self._selector.entries
        new_lanes: dict[GroupKey, set[int]] = {}
        for _, key, rank in parked:
            new_lanes.setdefault(key, set()).add(rank)
        rows = []
        has_state = self._selector.limits.ordered or self._selector.limits.group_rate
        for key, entry in entries.items():
            if not (has_state or entry.group.stored or key in new_lanes):
                continue
            self._update(entry, started.get(key), new_lanes.get(key))
            rows.append((entry.group.stored, self._row(entry)))
        rows += [(line.stored, self._line_row(line)) for line in self._lines.values()]
        changed = [(stored, row) for stored, row in rows if row != stored]
        return GroupChanges(
            [row for _, row in changed if row],
            [stored for stored, row in changed if stored and not row],
            any(not self._only_yields(stored, row) for stored, row in changed),
        )

    def _only_yields(self, stored: GroupRow | None, row: GroupRow | None) -> bool:
        if not (stored and row and stored.resting and stored.resting == row.resting):
            return False
        return row.due_at <= self._selector.now

    def _update(self, entry: Entry, started: Record | None, new_lanes: set[int] | None) -> None:
        group, now = entry.group, self._now
        if entry.emptied:
            chosen = self._selector.chosen
            group.lanes -= {lane for lane in entry.emptied if chosen.issuperset(entry.parked[lane])}
        if new_lanes:
            group.lanes |= new_lanes
        if not group.limiters:
            gate = self._selector.gates.of_groups.get(group.name)
            group.admitted = gate.recorded(now) if gate and gate.rate else ()
        # A job that expired before its first start is about to fail, and does not block its group.
        if started and (entry.holding or not started.overdue):
            entry.holding, group.holder = "running", started.id
        if not entry.holding:
            group.holder = 0
        is_away = entry.holding == "away" or (entry.refusal and math.isinf(entry.refusal.until))
        group.away_since = (group.away_since or now) if is_away else 0

    def _row(self, entry: Entry) -> GroupRow | None:
        group, stored, refusal, now = entry.group, entry.group.stored, entry.refusal, self._now
        if entry.holding == "away" or (entry.holding and not group.lanes):
            if stored and stored.resting and stored.due_at > now:
                row = group.row(RESTING, stored.due_at)
                if row == stored or not (group.away_since or stored.away_since or group.admitted):
                    return row
            # The group is checked at once when its job is ready again, or is changed through the
            # API. This timer covers any other way in which the job can go. Rounding to whole
            # seconds lets one admission check several groups.
            away_for = now - group.away_since if group.away_since else 20
            return group.row(RESTING, math.ceil(now + min(max(away_for / 4, 0.5), LONGEST_REST)))
        if not group.lanes:
            if not group.admitted:
                return None
            rate = self._selector.gates.of_groups[group.name].rate
            # Rounded, so that most writes leave the row's index entry alone.
            per = rate.per if rate else 1
            return group.row(RESTING, (group.admitted[-1][0] // per + 2) * per + 0.001)
        if line := self._line_for(entry):
            until = refusal.until if refusal else 0
            self._joined[line] = min(self._joined.get(line, math.inf), until)
            return group.row(OPEN, self._place_in_line(entry), line)
        # A group that waits only for a slot of its own keeps its turn.
        if refusal and (
            refusal.until > self._selector.now or refusal.gate.limiter or group.limiters
        ):
            due_at = self._due_at(group, refusal.until, bool(entry.taken))
            # Its next job may go without a wake-up, and the one after may need less.
            if refusal.gate.limiter and (self._selector.limits.ordered or refusal.cost > 1):
                due_at = min(due_at, now + LONGEST_REST)
            return group.row(RESTING, due_at)
        # A group that is due will be read again as it is, which saves a write.
        is_due = stored and stored.resting and stored.due_at <= self._selector.now
        if group.limiters and is_due and not self._takes_turns:
            return group.row(RESTING, self._due_at(group, 0, bool(entry.taken)))
        return group.row(OPEN, now if entry.taken and self._takes_turns else min(group.turn, now))

    def _due_at(self, group: Group, until: float, was_served: bool) -> float:
        """A group that waits for a slot stays due, and its time says since when it has waited."""
        began, stored = self._selector.now, group.stored
        if until > began:
            return began + LONGEST_REST if math.isinf(until) else until
        if not (stored and stored.resting and 0 < stored.due_at <= began):
            return began
        is_stale = was_served and began - stored.due_at > RESERVED_SECONDS / 2
        return began if is_stale or self._selector.more_groups else stored.due_at

    def _line_for(self, entry: Entry) -> str | None:
        """The digest of the line that a group is to wait in, if any."""
        group, refusal = entry.group, entry.refusal
        if refusal is None:
            return group.line if group.line in self._lines else None
        if not (refusal.gate.limiter or group.limiters):
            return None  # The gate is its own.
        # The group that room is kept for has to be read as soon as there is enough.
        if (own := refusal.gate.own) and own.group == group.digest:
            return None
        is_crowded = self._crowds[refusal.gate] >= CROWD
        if not (is_crowded or group.line or self._selector.lines):
            return None
        line = self._line_at(refusal)
        if is_crowded or line.digest in self._lines:
            return self._lines.setdefault(line.digest, line).digest
        return group.line if line.digest == group.line else None

    def _line_at(self, refusal: GateRefusal) -> Group:
        gate, cost = refusal.gate, refusal.gate.least(refusal.cost)
        if not (line := self._line_of.get((gate, cost))):
            name, limiters = ("", kind_of(((gate, cost),))) if gate.limiter else (gate.key, "")
            line = new_line(self._queue, name, limiters, self._now)
            self._line_of[gate, cost] = line
        return line

    def _place_in_line(self, entry: Entry) -> float:
        """Its turn in a fair queue. Otherwise the id of its next job, as far as that is known."""
        group, chosen = entry.group, self._selector.chosen
        if self._selector.limits.fair:
            return self._now if entry.taken else min(group.turn, self._now)
        rank = min(group.lanes)
        ids = entry.parked.get(rank)
        if ids is None and group.stored and group.stored.lanes != "[]":
            return group.turn if group.line else 0
        ids = [*(ids or ()), *(job_id for its_rank, job_id in entry.ready if its_rank == rank)]
        return min([job_id for job_id in ids if job_id not in chosen], default=0)

    def _line_row(self, line: Group) -> GroupRow | None:
        entry, until = self._selector.lines.get(line.digest), self._joined.get(line.digest)
        if until is None and entry and entry.emptied:
            return None
        if not until:  # None of its groups was refused.
            until = entry.refusal.until if entry and entry.refusal else 0
        line.away_since = (line.away_since or self._now) if math.isinf(until) else 0
        was_served = bool(entry and any(gate.taken for gate, _ in entry.demands))
        return line.row(LINE, self._due_at(line, until, was_served))
