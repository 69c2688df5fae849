"""Stored schedules. A row advances in the same transaction that stores the jobs of its ticks.

A schedule that is declared in code is fired only by workers whose code declares it. So no release
has to delete another release's schedules, and a schedule that is removed from the code stops when
the last old worker stops.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Protocol

import msgspec

from skiplock.db.connection import Params, StoreConnection, decoded
from skiplock.db.dialects.dialect import listed
from skiplock.errors import InvalidOption, UsageError
from skiplock.model.record import NewJob, Origin, Record
from skiplock.model.schedules.plan import Plan
from skiplock.store import manifests, records, workers
from skiplock.store.lists import column_types, write_rows
from skiplock.store.workflows import create
from skiplock.store.workflows import read as workflows

AT_ONCE = 100
# Seconds after its first unfired tick for which a schedule that no code declares is kept.
DORMANT_FOR = 30 * 86400


class JobStore(Protocol):
    """Where the jobs of each queue go."""

    async def put(
        self, db: StoreConnection, jobs: Sequence[NewJob], notification: str | None
    ) -> list[int]: ...

    async def live_job(self, db: StoreConnection, queue: str, job_id: int) -> Record | None: ...


class ScheduleRow(msgspec.Struct):
    name: str
    queue: str
    plan: str
    # The worker whose code declared the schedule, or 0 if it was set at run time.
    declared_by: int = 0
    paused: int = 0
    next_tick: float | None = None
    last_tick: float | None = None
    last_job: int | None = None


_COLUMNS = column_types(ScheduleRow)


async def _select(db: StoreConnection, rest: str, params: Params) -> list[ScheduleRow]:
    raw = db.dialect.raw
    columns = [
        raw(f"j.{name}") if kind == "text" else f"j.{name}" for name, kind in _COLUMNS.items()
    ]
    rows = await db.execute(f"SELECT {', '.join(columns)} {rest}", params)
    return [ScheduleRow(decoded(a), decoded(b), decoded(c), *rest) for a, b, c, *rest in rows]


async def read(db: StoreConnection, names: Collection[str], lock: str = "") -> list[ScheduleRow]:
    d = db.dialect
    rest = f"FROM {d.by_keys(d.schedule, 'name')} {lock}"
    return await _select(db, rest, {"keys": d.pack(sorted(names))})


async def read_all(db: StoreConnection, queue: str | None) -> list[ScheduleRow]:
    only = "" if queue is None else "WHERE queue = :queue"
    return await _select(
        db, f"FROM {db.dialect.schedule} AS j {only} ORDER BY j.name", {"queue": queue}
    )


async def _write(db: StoreConnection, rows: Sequence[ScheduleRow]) -> None:
    d = db.dialect
    upsert = d.upsert(d.schedule, "name", listed(_COLUMNS), d.rows(_COLUMNS))
    await write_rows(db, upsert, rows, lambda row: len(row.plan))


async def save(
    db: StoreConnection, sources: JobStore, name: str, plan: Plan, declared_by: int = 0
) -> ScheduleRow:
    """Add a schedule or change it. It stays paused if it was, and no tick is lost or repeated."""
    d = db.dialect
    async with db.transaction():
        # Writing the row locks it, whether or not it existed.
        await db.execute(
            f"""INSERT INTO {d.schedule} (name, queue, plan, declared_by, paused)
                VALUES ({d.text(":name")}, '', '', 0, 0)
                {d.on_duplicate("name", f"name = {d.text(':name')}")}""",
            {"name": d.pack_text(name)},
        )
        [row] = await read(db, [name], d.lock)
        if not declared_by:
            await _refuse_if_declared(db, row)
        now = await records.now(db)
        old = _timing_of(row)
        if old != (plan.when, plan.tz):
            if old and row.next_tick is not None and row.next_tick <= now:
                # Ticks that are due by the old timing fire first, with the new code's call.
                row.plan = msgspec.structs.replace(plan, when=old[0], tz=old[1]).dump()
                await _write(db, [row])
                await fire(db, sources, [name], lambda name, error: None)
                [row] = await read(db, [name])
            after = max(now, row.last_tick or 0)
            row.next_tick = None if row.paused else plan.first_tick(old, after)
        row.queue, row.plan, row.declared_by = plan.job.queue, plan.dump(), declared_by
        await _write(db, [row])
    return row


def _timing_of(row: ScheduleRow) -> tuple[str | float, str] | None:
    with suppress(msgspec.DecodeError):
        stored = Plan.load(row.plan)
        return stored.when, stored.tz
    return None


async def _refuse_if_declared(db: StoreConnection, row: ScheduleRow) -> None:
    if await _is_alive(db, row.declared_by):
        raise UsageError(
            f"The schedule {row.name!r} is declared in the code of a running worker, which would "
            "store it again. Change that code, or pause the schedule."
        )


async def _is_alive(db: StoreConnection, worker: int) -> bool:
    d = db.dialect
    select = f"SELECT 1 FROM {d.worker} WHERE id = :id AND seen_at > {d.after('-lease')}"
    return bool(worker and await db.execute(select, {"id": worker}))


async def declare(
    db: StoreConnection, sources: JobStore, worker: int, plans: Mapping[str, Plan], *, newest: bool
) -> None:
    """Store the schedules that a worker's code declares.

    The `newest` worker wins. Other workers take over only from a worker that has stopped. So after
    a deploy or a rollback, a schedule follows the release that is still running.
    """
    stored = {row.name: row for row in await read(db, plans)}
    declarers = {row.declared_by for row in stored.values()}
    alive = {each: await _is_alive(db, each) for each in declarers}
    for name, plan in plans.items():
        row = stored.get(name)
        if row is None or not alive[row.declared_by] or (newest and row.plan != plan.dump()):
            await save(db, sources, name, plan, worker)


async def set_paused(db: StoreConnection, name: str, paused: bool) -> bool:
    """Return whether the schedule exists. Ticks that pass while it is paused are not missed."""
    async with db.transaction():
        rows = await read(db, [name], db.dialect.lock)
        for row in rows:
            if row.paused != paused:
                after = max(await records.now(db), row.last_tick or 0)
                row.paused = int(paused)
                row.next_tick = None if paused else Plan.load(row.plan).timing.next_after(after)
                await _write(db, rows)
    return bool(rows)


async def remove(db: StoreConnection, name: str) -> bool:
    d = db.dialect
    async with db.transaction():
        rows = await read(db, [name], d.lock)
        for row in rows:
            await _refuse_if_declared(db, row)
            await db.execute(d.delete_by_keys(d.schedule, "name"), {"keys": d.pack([name])})
    return bool(rows)


async def forget_dormant(db: StoreConnection, declared: Collection[str]) -> None:
    d = db.dialect
    old = f"declared_by <> 0 AND next_tick < {d.epoch(d.now)} - {DORMANT_FOR}"
    for (name,) in await db.execute(f"SELECT name FROM {d.schedule} WHERE {old}"):
        if name not in declared:
            delete = f"DELETE FROM {d.schedule} WHERE name = :name AND {old}"
            await db.execute(delete, {"name": name})


async def upcoming(
    db: StoreConnection, declared: Collection[str], broken: Collection[str]
) -> list[tuple[str, float]]:
    """The next schedules that this worker may fire, each with the seconds until it is due."""
    d = db.dialect
    rows = await db.execute(
        f"""SELECT name, next_tick - {d.epoch(d.now)}
            FROM {d.schedule} AS j {d.using("schedule_due")}
            WHERE next_tick < {d.epoch(d.now)} + 2 AND NOT {d.among("j.name", ":broken")}
              AND (declared_by = 0 OR {d.among("j.name", ":declared")})
            ORDER BY next_tick LIMIT {AT_ONCE}""",
        {"declared": d.pack(list(declared)), "broken": d.pack(list(broken))},
    )
    return [(name, wait) for name, wait in rows]


async def _still_runs(db: StoreConnection, sources: JobStore, row: ScheduleRow, plan: Plan) -> bool:
    if plan.graph:
        return await workflows.is_running(db, row.last_job or 0)
    last = await sources.live_job(db, row.queue, row.last_job) if row.last_job else None
    # If the schedule has moved to another source, the id may belong to an unrelated job.
    return last is not None and Origin.load(last.origin).schedule == row.name


async def is_held(db: StoreConnection, sources: JobStore, row: ScheduleRow, plan: Plan) -> bool:
    """Whether the last tick's job still waits, because the workers that can run it are all gone.

    Ticks then count as missed, as they do when no worker runs at all. Otherwise their jobs would
    pile up, and later run all at once.
    """
    if plan.missed == "all" or not await _still_runs(db, sources, row, plan):
        return False
    if any(row.queue in worker.queues for worker in await workers.alive(db)):
        return False
    # With no handler, the queue may be read by `fetch` or by another program.
    return row.queue in (await manifests.read_fleet(db)).task_queues


async def _start_graph(
    db: StoreConnection, row: ScheduleRow, plan: Plan, tick: float
) -> create.CreatedWorkflow:
    assert plan.graph
    named = msgspec.structs.replace(plan.graph, name=row.name)
    started = await create.start(db, named, None, Origin(row.name, tick, plan.tz))
    row.last_job = started.ids[-1]
    return started


async def run_now(
    db: StoreConnection, sources: JobStore, name: str
) -> tuple[NewJob, int] | create.CreatedWorkflow | None:
    """Store a schedule's job or workflow now, without changing its ticks."""
    async with db.transaction():
        for row in await read(db, [name], db.dialect.lock):
            plan, now = Plan.load(row.plan), await records.now(db)
            if plan.overlap == "skip" and await _still_runs(db, sources, row, plan):
                raise UsageError(
                    f"The schedule {name!r} has overlap='skip', and its last run has not ended."
                )
            made: tuple[NewJob, int] | create.CreatedWorkflow
            if plan.graph:
                made = await _start_graph(db, row, plan, now)
            else:
                [job_id] = await sources.put(db, [job := plan.job_for(name, now)], None)
                made, row.last_job = (job, job_id), int(job_id)
            await _write(db, [row])
            return made
    return None


async def fire(
    db: StoreConnection,
    sources: JobStore,
    names: Collection[str],
    on_broken: Callable[[str, Exception], None],
    on_held: Callable[[str], None] | None = None,
    on_keyed: Callable[[str], None] | None = None,
) -> tuple[int, list[NewJob]]:
    """Fire the ticks that are due. Return how many schedules advanced, and the jobs they made.

    A call with a unique key may have to wait for the key's lock, so its schedule is passed to
    `on_keyed`, if that is given. Likewise, a schedule that `is_held` is passed to `on_held`.
    """
    async with db.transaction():
        rows = await read(db, names, db.dialect.skip_locked)
        now = await records.now(db)
        rows = [row for row in rows if row.next_tick is not None and row.next_tick <= now]
        moved: list[ScheduleRow] = []
        made: list[tuple[ScheduleRow, NewJob]] = []
        roots: list[NewJob] = []
        for row in rows:
            try:
                plan = Plan.load(row.plan)
                ticks = plan.ticks(row.next_tick or 0, now)
            except (msgspec.DecodeError, InvalidOption) as error:
                on_broken(row.name, error)  # Such as a time zone that this machine lacks.
                continue
            if on_held and await is_held(db, sources, row, plan):
                on_held(row.name)
                continue
            if plan.job.unique_key and on_keyed:
                on_keyed(row.name)
                continue
            if ticks and not (plan.overlap == "skip" and await _still_runs(db, sources, row, plan)):
                if plan.graph:
                    for tick in ticks:
                        await _start_graph(db, row, plan, tick)
                    roots += [step.job for step in plan.graph.steps if not step.parents]
                else:
                    made += [(row, plan.job_for(row.name, tick)) for tick in ticks]
                row.last_tick = ticks[-1]
            row.next_tick = plan.timing.next_after(now)
            moved.append(row)
        jobs = [job for _, job in made]
        ids = await sources.put(db, jobs, None) if jobs else []
        for (row, _), job_id in zip(made, ids, strict=True):
            row.last_job = int(job_id)
        await _write(db, moved)
    return len(moved), jobs + roots
