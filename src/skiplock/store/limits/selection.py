"""Choosing the jobs of one admission, with no I/O and no clock."""

import math
from collections.abc import Collection, Iterable, Mapping
from types import MappingProxyType
from typing import Literal

import msgspec

from skiplock.model.limiters import KeysAndCosts
from skiplock.model.limits import Limits
from skiplock.store.limits.gates import (
    LAST_PLACE,
    Demands,
    GateRefusal,
    Gates,
    Place,
    may_claim_ahead,
)
from skiplock.store.limits.groups import Group

MANY_LANES = 100
# In a backlog, a job that waits only for a slot stays ready if its group has few such jobs, since
# to read it a few more times costs less than to park it. These bound such jobs.
MOST_KEPT = 500
MOST_KEPT_OF_GROUP = 6

# A group's name and limiters.
GroupKey = tuple[str, str]
# A job's id, group and rank. In a strict order every rank is 0.
Choice = tuple[int, GroupKey, int]

# The state of the job that last started in an ordered group, if that job still holds its place.
# "away" means that it cannot start now: it has failed, say, or waits for a retry.
Holding = Literal["running", "waiting", "away"]


class Entry(msgspec.Struct, eq=False, gc=False):
    """One group or line, as this admission sees it."""

    group: Group
    # What each of its jobs needs at least.
    demands: Demands
    # How many more of its jobs may start at most.
    room: float = math.inf
    # Why its next job may not start, once jobs have been chosen.
    refusal: GateRefusal | None = None
    taken: int = 0
    holding: Holding | None = None
    # In a strict order: the id of a job that is due but not ready yet. No later job may pass it.
    barrier: float = math.inf
    ready: list[Place] = []
    # The first jobs of the lanes that were read, and the lanes that were read to their ends.
    parked: Mapping[int, list[int]] = MappingProxyType({})
    emptied: frozenset[int] = frozenset()

    @property
    def is_resting(self) -> bool:
        return bool(self.group.stored and self.group.stored.resting)

    def has_more(self) -> bool:
        """Whether it may have jobs besides those that were chosen."""
        lanes = self.group.lanes
        if len(self.emptied) < len(lanes):
            return True
        return len(self.ready) + (sum(map(len, self.parked.values())) if lanes else 0) > self.taken


class JobSelector:
    def __init__(self, limits: Limits, gates: Gates, now: float, at_once: float) -> None:
        """`at_once` is how many jobs the worker has free slots for."""
        self.limits, self.gates, self.now, self.at_once = limits, gates, now, at_once
        self.entries: dict[GroupKey, Entry] = {}
        self.lines: dict[str, Entry] = {}
        # The `limiters` column of each job that was read and has one.
        self.limiters: dict[int, str] = {}
        # The same, decoded. Jobs whose keys are pending are left out.
        self.used: dict[int, KeysAndCosts] = {}
        # The sizes of the jobs that this transaction has locked.
        self.sizes: dict[int, int] = {}
        # Ready jobs that lack keys, and parked jobs that now belong in another group's lanes.
        self.pending: list[Choice] = []
        self.misplaced: list[int] = []
        # In a strict order, a job with a higher id must wait: an older ready job may not have been
        # read.
        self.horizon = math.inf
        # Whether there are ready jobs, or groups that are open or due, beyond those that were read.
        self.more_ready = self.more_groups = False
        # Whether some groups had no lanes read, so that groups must take turns.
        self.skips_groups = False
        # Whether the choice stopped at a job under a rate, for lack of a free slot in the worker.
        self.needs_slot = False
        self.chosen: set[int] = set()
        self._has_chosen = False
        # How many refused jobs were left ready. See `MOST_KEPT`.
        self.kept = 0

    def add(self, groups: Iterable[Group]) -> None:
        """Under a group rate, a group with no limiters must come before the others of its name."""
        gates, entries = self.gates, self.entries
        for group in groups:
            if (key := (group.name, group.limiters)) not in entries:
                demands = gates.of_group(group.name, group.admitted)
                if group.limiters:
                    demands += gates.of_job(group.used)
                entries[key] = self._entry(group, demands)

    def add_line(self, line: Group) -> Entry:
        gates = self.gates
        demands = gates.of_job(line.used) if line.limiters else gates.of_group(line.name, ())
        entry = self.lines[line.digest] = self._entry(line, demands)
        return entry

    def _entry(self, group: Group, demands: Demands) -> Entry:
        room = math.inf
        for gate, cost in demands:
            if gate.paused_until or (cost and cost > gate.budget):
                return Entry(group, demands, 0)
            if gate.slots < room:
                room = gate.slots
            if gate.budget < room and not gate.limiter:
                room = gate.budget
        return Entry(group, demands, room)

    def kind_of(self, job_id: int) -> str:
        """The `limiters` of the group that a job waits in."""
        used = self.used.get(job_id)
        return self.gates.kind(used) if used and not self.limits.ordered else ""

    def lanes_to_read(self, count: int, groups: int) -> tuple[list[tuple[Entry, int]], int]:
        """The lanes that `count` jobs could come from, and how many jobs to read from each."""
        with_jobs = [entry for entry in self.entries.values() if entry.group.lanes]
        entries = [entry for entry in with_jobs if entry.room >= 1 and not entry.holding]
        # In a strict order, only its next job shows whether a resting group must go on waiting.
        resting = [each for each in entries if each.is_resting] if self.limits.ordered else []
        entries = [each for each in entries if not each.is_resting] if resting else entries
        if len(entries) > groups:
            self.skips_groups = True
            reserving = {gate.own.group for gate in self.gates.of_limiters.values() if gate.own}
            entries.sort(
                key=lambda e: (e.group.digest not in reserving, min(e.group.lanes), e.group.turn)
            )
            del entries[groups:]
        if not (entries := entries + resting):
            return [], 0
        share = int(min(max([entry.room for entry in entries]), math.ceil(count / len(entries))))
        # In a strict order, lanes of other ranks are left only from before the order was set.
        most = None if self.limits.ordered else share
        lanes = [(entry, rank) for entry in entries for rank in sorted(entry.group.lanes)[:most]]
        # One extra job shows whether a lane has more. With many lanes, the next read can show it.
        return lanes, share + (len(lanes) < MANY_LANES)

    def count_stored(self) -> int:
        """How many of the groups and lines that were read have a row."""
        return sum(
            [bool(each.group.stored) for each in (*self.entries.values(), *self.lines.values())]
        )

    def seen(self) -> list[Choice]:
        """Every job that could be chosen."""
        jobs = []
        for key, entry in self.entries.items():
            jobs += [(job_id, key, rank) for rank, job_id in entry.ready]
            jobs += [(job_id, key, rank) for rank, ids in entry.parked.items() for job_id in ids]
            jobs += [(entry.group.holder, key, 0)] * (entry.holding == "waiting")
        return jobs

    def may_have_more(self) -> bool:
        return (
            self.more_ready
            or self.more_groups
            or any(
                not entry.refusal and entry.holding in (None, "waiting") and entry.has_more()
                for entry in (*self.entries.values(), *self.lines.values())
            )
        )

    def awaits_limiter(self) -> bool:
        """Whether any group or line waits for a slot of a limiter."""
        refusals = (each.refusal for each in (*self.entries.values(), *self.lines.values()))
        return any(each and each.gate.limiter and each.until <= self.now for each in refusals)

    def choose(self, count: int, locked: Collection[int]) -> tuple[list[Choice], list[Choice]]:
        """The jobs to admit, in order, and the ready jobs to park. This undoes the last choice."""
        if self._has_chosen:
            self.gates.reset()
            for entry in self.entries.values():
                entry.refusal, entry.taken = None, 0
        self._has_chosen = True
        admit = self._admit(count, {*locked, *self.misplaced})
        self._refuse_the_rest()
        self.chosen = {job_id for job_id, _, _ in admit}
        return admit, self._to_park(locked, min(2 * count, MOST_KEPT))

    def _to_park(self, locked: Collection[int], most_kept: int) -> list[Choice]:
        park, fair, chosen, self.kept = [], self.limits.fair, self.chosen, 0
        may_keep = most_kept if self.more_ready and not fair else 0
        for key, entry in self.entries.items():
            if not entry.ready or (
                len(entry.ready) == entry.taken and not (entry.parked or entry.holding)
            ):
                continue
            if not (left := [place for place in entry.ready if place[1] not in chosen]):
                continue
            must_park = entry.group.lanes or left[-1][1] > min(self.horizon, entry.barrier)
            is_brief = entry.refusal and entry.refusal.until <= self.now
            if is_brief and not must_park and len(left) <= min(MOST_KEPT_OF_GROUP, may_keep):
                self.kept, may_keep = self.kept + len(left), may_keep - len(left)
            # A job that only waits for a free worker stays ready, which saves a write.
            elif must_park or fair or entry.refusal or entry.holding:
                park += [(job_id, key, rank) for rank, job_id in left if job_id not in locked]
        return park

    def _admit(self, count: int, locked: Collection[int]) -> list[Choice]:
        fair, gates, entries, used = self.limits.fair, self.gates, self.entries, self.used
        turns = [
            (rank, taken, entry.group.turn, job_id, key) if fair else (rank, 0, 0, job_id, key)
            for key, entry in entries.items()
            if entry.room >= 1
            for taken, (rank, job_id) in enumerate(self._startable(entry, locked))
        ]
        turns.sort()
        admit: list[Choice] = []
        self.needs_slot, by_group = False, self.limits.by_group
        for rank, _, _, job_id, key in turns:
            if len(admit) == count:
                break
            if (entry := entries[key]).refusal:
                continue
            demands, digest = entry.demands, entry.group.digest
            if job_id in used:
                demands = gates.of_job(used[job_id])
                if by_group:
                    demands = gates.of_group(key[0], ()) + demands
            if refusal := gates.refusal(demands, digest, (rank, job_id)):
                entry.refusal = refusal
                gates.reserve(refusal, digest, (rank, job_id), self._waited(entry))
                continue
            if gates.has_rate and len(admit) >= self.at_once and not may_claim_ahead(demands):
                self.needs_slot = True
                break
            gates.take(demands, digest)
            entry.taken += 1
            admit.append((job_id, key, rank))
        return admit

    def _refuse_the_rest(self) -> None:
        """Find the groups and lines whose gates have no room left for any of their jobs."""
        unrefused = [
            entry
            for entry in self.entries.values()
            if not entry.refusal and (entry.group.lanes or len(entry.ready) > entry.taken)
        ]
        for entry in (*unrefused, *self.lines.values()):
            if entry.demands and entry.has_more():
                group = entry.group
                rank = min(group.lanes) if group.lanes else entry.ready[0][0]
                entry.refusal = refusal = self.gates.refusal(entry.demands, group.digest, (rank, 0))
                if refusal and refusal.gate.limiter:
                    # With one limiter, its job's age is enough for it to be first in its own queue.
                    has_several = sum([bool(gate.limiter) for gate, _ in entry.demands]) > 1
                    place = (rank, 0) if has_several else LAST_PLACE
                    self.gates.reserve(refusal, group.digest, place, self._waited(entry))

    def _waited(self, entry: Entry) -> float:
        return 0 if entry.taken or entry.group.line else self.now - entry.group.turn

    def _startable(self, entry: Entry, locked: Collection[int]) -> list[Place]:
        """The jobs of a group that may be next to start, in order."""
        group, ordered = entry.group, self.limits.ordered
        if entry.holding:
            may_start = entry.holding == "waiting" and group.holder not in locked
            return [(0, group.holder)] if may_start else []
        places = entry.ready
        if len(places) == 1 and not (group.lanes or locked or ordered):
            return places
        if len(group.lanes) == 1 and not places:
            places = [
                (0 if ordered else lane, id) for lane, ids in entry.parked.items() for id in ids
            ]
        elif group.lanes:
            # Nothing may pass a job that is in a lane but has not been read.
            end = LAST_PLACE
            for lane in group.lanes:
                rank, ids = 0 if ordered else lane, entry.parked.get(lane, [])
                places = places + [(rank, job_id) for job_id in ids]
                if lane not in entry.emptied:
                    end = min(end, (rank, ids[-1] if ids else 0))
            places = [place for place in places if place <= end]
        if ordered:
            first = min(places, default=None)
            sure = first and first[1] <= min(self.horizon, entry.barrier)
            return [first] if first and sure and first[1] not in locked else []
        if locked:
            places = [place for place in places if place[1] not in locked]
        return sorted(places)[: int(min(entry.room, len(places)))]
