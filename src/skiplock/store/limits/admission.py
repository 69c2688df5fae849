"""Admission: claiming from a queue that has limits, or whose jobs have limiters.

Each admission locks the queue's row and the rows of the limiters that it meets, so only one at a
time takes from any gate. Running jobs are counted from the job table, so a slot lasts exactly as
long as its claim, and settling has nothing to release.
"""

import math
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects import galera
from skiplock.model.limits import Limits, Window
from skiplock.model.record import Record
from skiplock.store import queues, records
from skiplock.store.claim import claim, take
from skiplock.store.limits import candidates, groups, parking
from skiplock.store.limits.candidates import CandidateReader
from skiplock.store.limits.gates import Gate, Gates
from skiplock.store.limits.limiter_gates import LimiterBusy, LimiterGates
from skiplock.store.limits.selection import Choice, JobSelector
from skiplock.store.limits.waiting import Waiting
from skiplock.store.queues import StoredSettings

# How many extra jobs to read on each try, when locked jobs leave an admission with too few.
_SPARE_COUNTS = (0, 32, 512, 5_000)
# How many jobs a fair queue starts while it has not yet read the groups of all ready jobs.
FAIR_CLAIM_SIZE = 8
# Jobs that lack keys take no slot, so this many are claimed whatever was asked for.
MOST_PENDING = 1_000
_BUSY_PAUSE_SECONDS = 0.004


class Request(NamedTuple):
    """What a caller asks of one admission. The first five are as for `claim`."""

    worker: int
    queue: str
    count: int  # type: ignore[assignment]
    size: int
    positions: Mapping[int, int] = {}
    # How many more ready jobs than `count` to read.
    look: int = 0
    # How many jobs the caller can start at once. See `AHEAD_SECONDS`.
    at_once: float = math.inf
    # The caller's declarations of the queue and of limiters. Their limits apply as well.
    own: str | None = None
    own_limiters: Mapping[str, str | None] = {}
    # As the last admission said.
    is_contended: bool = False
    # Whether the caller will only derive a job's keys, and then hand the job back.
    lacks_keys: Callable[[Record], bool] = lambda job: False


class Admitted(NamedTuple):
    records: Sequence[Record] = ()
    # Seconds until another admission may claim more, unless a job arrives or ends sooner.
    again_in: float = math.inf
    parked: int = 0
    # Whether the next job is under a rate, and waits until the caller can start it at once.
    needs_slot: bool = False
    # Whether jobs wait for a limiter's slot, which a job of any queue may free.
    awaits_limiter: bool = False
    # Whether any of the jobs is under a rate.
    has_rate: bool = False
    # The limits of the limiters that were met.
    limiters: Mapping[str, Limits] = {}
    # How many more ready jobs than it wants the next admission should read.
    lookahead: int = 0
    # Whether ready jobs were left to wait for the slots of their groups or keys.
    is_contended: bool = False


async def admit(db: StoreConnection, request: Request) -> Admitted:
    """Claim as `claim` does, as far as the limits allow."""
    d, queue = db.dialect, request.queue
    async with db.transaction():
        # The lock is not waited for: a frozen worker would then block this worker's other queues
        # too.
        rows = await db.execute(
            f"""SELECT declared, overrides, {d.paused}, limited, admitted, {d.epoch(d.now)}
                FROM {d.queue} AS j WHERE name = :queue {d.skip_locked}""",
            {"queue": queue},
        )
        if not rows:
            return Admitted(again_in=0 if await queues.create(db, queue) else _busy_pause())
        declared, overrides, paused, was_limited, stored_window, now = rows[0]
        if paused:
            return Admitted()
        limits = StoredSettings(declared, overrides).with_own(request.own).limits()
        is_capped = limits.concurrency or limits.ordered or any(limits.group_concurrency.values())
        running = await candidates.running(db, queue) if is_capped else Counter()
        slots = (limits.concurrency or math.inf) - running.total()
        window = msgspec.json.decode(stored_window or "[]", type=Window)
        gate = Gate.of(slots, limits.rate, window, now)
        admission = _Admission(db, request, limits, running, now, gate)
        try:
            admitted = await admission.run(has_groups=bool(limits.by_group or was_limited))
        except LimiterBusy:
            return Admitted(again_in=_busy_pause())
        # It stays limited while it has parked jobs, which only admissions find.
        is_limited = limits.any or admission.has_groups
        is_limited = is_limited or bool(was_limited and await groups.exist(db, queue))
        if (gate.taken and gate.rate) or is_limited != bool(was_limited):
            await db.execute(
                f"UPDATE {d.queue} SET admitted = :window, limited = :limited WHERE name = :queue",
                {
                    "queue": queue,
                    "window": msgspec.json.encode(gate.recorded(await admission.after())).decode(),
                    "limited": is_limited,
                },
            )
        if admitted.records or admission.has_written:
            await galera.hold_queue(db, queue)
    if opens_at := gate.opens_at(1, now):
        return admitted._replace(again_in=opens_at - now or math.inf, needs_slot=False)
    return admitted


def _busy_pause() -> float:
    # Varied, since two admissions may each hold a limiter that the other needs.
    return _BUSY_PAUSE_SECONDS * random.uniform(0.5, 1.25)


class _Admission:
    """What an admission does while it holds its queue's lock. `gate` is that of the queue."""

    def __init__(
        self,
        db: StoreConnection,
        request: Request,
        limits: Limits,
        running: Counter[str],
        now: float,
        gate: Gate,
    ) -> None:
        self._db, self._request, self._queue = db, request, request.queue
        self._limits, self._running, self._now, self._gate = limits, running, now, gate
        self._limiters = LimiterGates(db, request.queue, request.own_limiters, now)
        self._count = int(min(request.count, gate.room, request.at_once + gate.ahead))
        self._after = 0.0
        self.has_written = self.has_groups = False

    async def after(self) -> float:
        """A time after the claim. To be safe, a rate is checked before, and recorded after."""
        self._after = self._after or await records.now(self._db)
        return self._after

    async def run(self, *, has_groups: bool) -> Admitted:
        db, request, count = self._db, self._request, self._count
        if count <= 0:
            return Admitted(again_in=0, needs_slot=True)
        for spare in _SPARE_COUNTS:
            gates = Gates(self._limits, self._running, self._now)
            selector = JobSelector(self._limits, gates, self._now, request.at_once)
            found = CandidateReader(db, self._queue, selector, self._limiters, count, spare)
            if has_groups:
                await found.read_groups(self._running)
            if await self._is_plain(selector):
                selector.choose(0, ())
                asked = request.worker, self._queue, count, request.size, request.positions
                claimed = await claim(db, *asked, admitted=True)
                return await self._finish(selector, [], [], claimed)
            await found.read_jobs(request.look)
            if pending := await self._lock_pending(selector):
                return Admitted(await take(db, request.worker, pending), 0)
            admit, park, is_enough = await self._choose(selector)
            if is_enough:
                break
        claimed = await take(db, request.worker, [each[0] for each in admit]) if admit else []
        return await self._finish(selector, admit, park, claimed)

    async def _is_plain(self, selector: JobSelector) -> bool:
        """Whether the next jobs pass no gate but the queue's, so that none has to be looked at."""
        may_unpark = any(entry.room >= 1 for entry in selector.entries.values())
        if may_unpark or self._limits.by_group or self._request.is_contended:
            return False
        count = self._count + self._request.look
        return not await candidates.any_with_limiters(self._db, self._queue, count)

    async def _lock_pending(self, selector: JobSelector) -> list[int]:
        """Lock ready jobs that lack keys. They pass no gate, since they will not start."""
        pending = selector.pending[:MOST_PENDING]
        locked = await parking.lock(self._db, self._queue, selector, pending)
        ids = [job_id for job_id, _, _ in pending if job_id not in locked]
        return ids[: parking.count_within([selector.sizes[id] for id in ids], self._request.size)]

    async def _choose(self, selector: JobSelector) -> tuple[list[Choice], list[Choice], bool]:
        """Lock the jobs to admit and to park, and say whether locked jobs have left enough."""
        db, size = self._db, self._request.size
        takes_turns = selector.more_ready and self._limits.fair
        wanted = min(self._count, FAIR_CLAIM_SIZE) if takes_turns else self._count
        admit, park = selector.choose(wanted, ())
        if locked := await parking.lock(db, self._queue, selector, admit + park):
            locked = await parking.lock(db, self._queue, selector, selector.seen())
            admit, park = selector.choose(wanted, locked)
        sizes = selector.sizes
        is_enough = not locked or len(admit) == wanted or not selector.may_have_more()
        if (fitting := parking.count_within([sizes[each[0]] for each in admit], size)) < len(admit):
            admit, _ = selector.choose(fitting, locked)
        return admit, park, is_enough

    def _refund(self, selector: JobSelector, job: Record) -> None:
        """A job that will not start uses no rate. Only the caller's code shows which those are."""
        gates, used = selector.gates, selector.used.get(job.id)
        of_group = gates.of_group(candidates.group_name(job.group), ())
        for gate, cost in ((self._gate, 1), *of_group, *(gates.of_job(used) if used else ())):
            gate.spent = max(0, gate.spent - cost)

    async def _finish(
        self, selector: JobSelector, admit: list[Choice], park: list[Choice], claimed: list[Record]
    ) -> Admitted:
        """Store what was done. `claimed` has the jobs of `admit`, or those of a plain claim."""
        db, queue, gates = self._db, self._queue, selector.gates
        self._gate.taken = self._gate.spent = len(claimed)
        if self._gate.rate or gates.has_rate:
            for job in filter(self._request.lacks_keys, claimed):
                self._refund(selector, job)
        await parking.park(db, selector, park)
        released = await parking.release(db, selector.misplaced)
        met = (self._gate, *gates.of_groups.values(), *gates.of_limiters.values())
        has_rate = any(gate.rate and gate.taken for gate in met)
        now = await self.after() if has_rate else self._now
        pairs = zip(admit, claimed, strict=False) if self._limits.ordered else ()
        started = {choice[1]: record for choice, record in pairs}
        write, delete, is_progress = Waiting(queue, selector, now).changes(started, park)
        await groups.save(db, queue, write, delete)
        await self._limiters.save(gates, now)
        self.has_written = bool(park or released or write or delete)
        self.has_groups = bool(write) or len(delete) < selector.count_stored()

        has_moved = claimed or park or is_progress or selector.kept > self._request.look
        has_more = released or selector.needs_slot or len(claimed) > len(admit)
        again_in = 0.0
        if not (has_more or (has_moved and selector.may_have_more())):
            due_at = await groups.next_due(db, queue, self._now)
            again_in = math.inf if due_at is None else max(due_at - now, 0.001)
        return Admitted(
            claimed,
            again_in,
            parked=len(park),
            needs_slot=selector.needs_slot,
            awaits_limiter=selector.awaits_limiter(),
            has_rate=has_rate,
            limiters=self._limiters.limits,
            # While most of what is read has to be parked, more is read each time.
            lookahead=selector.kept + 4 * len(park) * (len(park) > 2 * len(claimed)),
            is_contended=bool(selector.kept),
        )
