"""Choosing the jobs of one admission, with no I/O and no clock."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal

import msgspec

from skiplock.model.limits import Limits
from skiplock.model.record import Record
from skiplock.store.limits.groups import Group, GroupRow

# A job's place in its group: (rank, id). In a strict order every rank is 0.
Place = tuple[int, int]
# A job's id, group and rank.
Choice = tuple[int, str, int]
_LAST = (math.inf, 0)

# The state of the job that last started in an ordered group, if that job still holds its place.
# "away" means that it cannot start now: it has failed, say, or waits for a retry.
Holding = Literal["running", "waiting", "away"]


class Entry(msgspec.Struct, gc=False):
    """One group, as this admission sees it."""

    group: Group
    # How many more of its jobs may start.
    room: float
    holding: Holding | None = None
    # In a strict order: the id of a job that is due but not ready yet. No later job may pass it.
    barrier: float = math.inf
    ready: list[Place] = []
    # The first jobs of the lanes that were read, and the lanes that were read to their ends.
    parked: dict[int, list[int]] = {}
    emptied: set[int] = msgspec.field(default_factory=set)


class JobSelector:
    def __init__(self, limits: Limits, running: Mapping[str, int], now: float) -> None:
        self.limits = limits
        self.running = running
        self.now = now
        self.entries: dict[str, Entry] = {}
        # In a strict order, a job with a higher id must wait: an older ready job may not have been
        # read.
        self.horizon = math.inf
        # Whether there are ready jobs, or groups that are open or due, beyond those that were read.
        self.more_ready = self.more_groups = False

    def add(self, groups: Iterable[Group]) -> None:
        limits, running = self.limits, self.running
        for group in groups:
            room = limits.slots(group.name) - running.get(group.name, 0)
            if limits.group_rate and (rate := limits.group_rate.of(group.name)):
                room = min(room, rate.room(group.admitted, self.now))
            self.entries[group.name] = Entry(group, room)

    def lanes_to_read(self, count: int) -> tuple[list[tuple[Entry, int]], int]:
        """The lanes that `count` jobs could come from, and how many jobs to read from each."""
        with_jobs = [entry for entry in self.entries.values() if entry.group.lanes]
        entries = [entry for entry in with_jobs if entry.room > 0 and not entry.holding]
        entries.sort(key=lambda entry: (min(entry.group.lanes), entry.group.turn))
        del entries[count:]
        if not entries:
            return [], 0
        share = int(min(max(entry.room for entry in entries), math.ceil(count / len(entries))))
        # In a strict order, lanes of other ranks are left only from before the order was set.
        most = None if self.limits.ordered else share
        lanes = [(entry, rank) for entry in entries for rank in sorted(entry.group.lanes)[:most]]
        # One extra job shows whether the lane has more.
        return lanes, share + 1

    def seen(self) -> list[Choice]:
        """Every job that could be chosen."""
        jobs = []
        for name, entry in self.entries.items():
            jobs += [(job_id, name, rank) for rank, job_id in entry.ready]
            jobs += [(job_id, name, rank) for rank, ids in entry.parked.items() for job_id in ids]
            jobs += [(entry.group.holder, name, 0)] * (entry.holding == "waiting")
        return jobs

    def may_have_more(self) -> bool:
        return (
            self.more_ready
            or self.more_groups
            or any(
                entry.room > 0
                and entry.holding in (None, "waiting")
                and (entry.group.lanes or entry.ready)
                for entry in self.entries.values()
            )
        )

    def choose(self, count: int, locked: Collection[int]) -> tuple[list[Choice], list[Choice]]:
        """The jobs to admit, in order, and the ready jobs to park."""
        fair = self.limits.fair
        turns = [
            (rank, taken, entry.group.turn, job_id, name) if fair else (rank, 0, 0, job_id, name)
            for name, entry in self.entries.items()
            for taken, (rank, job_id) in enumerate(self._startable(entry, locked))
        ]
        admit = [(job_id, name, rank) for rank, _, _, job_id, name in sorted(turns)[:count]]
        chosen = {job_id for job_id, _, _ in admit}
        park = []
        for name, entry in self.entries.items():
            if not (left := [place for place in entry.ready if place[1] not in chosen]):
                continue
            # A job that only waits for a free worker stays ready, which saves a write.
            full = entry.room <= len(entry.ready) - len(left)
            unsure = left[-1][1] > min(self.horizon, entry.barrier)
            if fair or full or unsure or entry.group.lanes or entry.holding:
                park += [(job_id, name, rank) for rank, job_id in left if job_id not in locked]
        return admit, park

    def _startable(self, entry: Entry, locked: Collection[int]) -> list[Place]:
        """The jobs of a group that may start now, in order."""
        group, ordered = entry.group, self.limits.ordered
        if entry.room <= 0:
            return []
        if entry.holding:
            may_start = entry.holding == "waiting" and group.holder not in locked
            return [(0, group.holder)] if may_start else []
        places = entry.ready
        if group.lanes:
            # Nothing may pass a job that is in a lane but has not been read.
            end: tuple[float, int] = _LAST
            for lane in group.lanes:
                rank, ids = 0 if ordered else lane, entry.parked.get(lane, [])
                places = places + [(rank, job_id) for job_id in ids]
                if lane not in entry.emptied:
                    end = min(end, (rank, ids[-1] if ids else 0))
            places = [place for place in places if place < end]
        if ordered:
            first = min(places, default=None)
            sure = first and first[1] <= min(self.horizon, entry.barrier)
            return [first] if first and sure and first[1] not in locked else []
        if locked:
            places = [place for place in places if place[1] not in locked]
        return sorted(places)[: int(min(entry.room, len(places)))]

    def note(
        self, started: Mapping[str, Sequence[Record]], parked: Sequence[Choice], now: float
    ) -> tuple[list[GroupRow], list[GroupRow]]:
        """Record what was done at `now`, and return the rows to write and the rows to delete."""
        limits = self.limits
        for name, entry in self.entries.items():
            group, ids = entry.group, [record.id for record in started.get(name, ())]
            if entry.emptied:
                group.lanes -= {
                    lane for lane in entry.emptied if set(entry.parked[lane]) <= set(ids)
                }
            if ids:
                entry.room -= len(ids)
                group.turn = now
                if limits.group_rate and (rate := limits.group_rate.of(name)):
                    group.admitted = rate.record(group.admitted, len(ids), now)
                # A job that expired before its first start is about to fail, and does not block its
                # group.
                if limits.ordered and (entry.holding or not started[name][0].overdue):
                    entry.holding, group.holder = "running", ids[0]
            if not entry.holding:
                group.holder = 0
            group.away_since = (group.away_since or now) if entry.holding == "away" else 0
        for _, name, rank in parked:
            self.entries[name].group.lanes.add(rank)
        write, delete = [], []
        for entry in self.entries.values():
            stored, row = entry.group.stored, self._row(entry, now)
            if row is None and stored:
                delete.append(stored)
            elif row and row != stored:
                write.append(row)
        return write, delete

    def _row(self, entry: Entry, now: float) -> GroupRow | None:
        group = entry.group
        rate = self.limits.group_rate.of(group.name) if group.admitted else None
        group.admitted = rate.recent(group.admitted, now) if rate else []
        stored = group.stored
        if entry.holding == "away" or (entry.holding and not group.lanes):
            if stored and stored.due_at > now and stored == group.row(stored.due_at):
                return stored
            # The group is checked at once when its job is ready again, or is changed through the
            # API. This timer covers any other way in which the job can go. Rounding to whole
            # seconds lets one admission check several groups.
            away_for = now - group.away_since if group.away_since else 20
            return group.row(math.ceil(now + min(max(away_for / 4, 0.5), 60)))
        if group.lanes and rate and rate.room(group.admitted, now) <= 0:
            return group.row(rate.opens_at(group.admitted))
        if group.lanes:
            group.turn = min(group.turn, now)
            return group.row(None)
        if rate and group.admitted:
            return group.row(group.admitted[-1][0] + rate.per + 0.001)
        return None
