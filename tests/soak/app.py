"""The app that the soak's workers run. Producers give each task a key, and how long to work."""

import asyncio
import ctypes
import os
import threading
import time
from contextlib import ExitStack, closing, contextmanager

import msgspec

from skiplock import Fail, Job, Retry, Snooze, Transaction, current_job
from tests.soak import plans
from tests.soak.checkpoints import HALFWAY, PARTS
from tests.soak.durable import tasks as durable_tasks
from tests.soak.limits import LIMITERS
from tests.soak.queues import LIMITS, SHARING
from tests.soak.recording import ENTRY, PERSISTENT, WORKER, record, recorded
from tests.support.on_pgmq import app_of_process
from tests.support.servers import connect

jobs = app_of_process()
jobs.include(durable_tasks.router)


async def nap(key: int, seconds: float) -> None:
    with recorded(key):
        await asyncio.sleep(seconds)


def sleep(key: int, seconds: float) -> None:
    with recorded(key):
        time.sleep(seconds)


def write(key: int, seconds: float, db=Transaction()) -> None:
    with recorded(key):
        db.execute(ENTRY.format(key))
        time.sleep(seconds)


jobs.task(nap, name="quick")
jobs.task(nap, name="long")
jobs.task(nap, name="pooled", queue="pooled")
jobs.task(nap, name="once", retry=Retry(attempts=1))
jobs.task(sleep, name="plain")
jobs.task(sleep, name="long_plain")
jobs.task(sleep, name="once_plain", retry=Retry(attempts=1))
jobs.task(sleep, name="in_child", executor="process")
jobs.task(write, name="ledger", retry=PERSISTENT)
jobs.task(write, name="ledger_in_child", retry=PERSISTENT, executor="process")


@jobs.task
async def blocks_loop(key: int, seconds: float) -> None:
    sleep(key, seconds)


@jobs.task
async def flaky(key: int, seconds: float) -> None:
    with recorded(key):
        if current_job().attempt == 1:
            raise ValueError("first attempt")


@jobs.task
async def snoozes(key: int, seconds: float) -> None:
    with recorded(key):
        if time.time() < current_job().created_at.timestamp() + seconds:
            raise Snooze(seconds / 2)


async def batch(members: list[Job[dict[str, float]]]) -> None:
    with ExitStack() as stack:
        for job in members:
            stack.enter_context(recorded(int(job.data["key"])))
        await asyncio.sleep(members[0].data["seconds"])


jobs.handler("batch", batch_size=20)(batch)
jobs.handler("pgmq_batch", batch_size=20)(batch)


def keep_gil(key: int, seconds: float) -> None:
    with recorded(key):
        # Unlike CDLL, this does not release the GIL. A signal ends the call early.
        ctypes.PyDLL(None).usleep(round(seconds * 1e6))


jobs.task(keep_gil, name="keeps_gil")
jobs.task(keep_gil, name="keeps_gil_briefly")


@jobs.task(retry=Retry(delay=0.1))
def hangs(key: int, seconds: float) -> None:
    """Its first attempt never returns."""
    if is_retry := current_job().attempt > 1:
        record.note("timed_out", key)
    with recorded(key):
        if not is_retry:
            threading.Event().wait()


@jobs.task
def poison(key: int, seconds: float) -> None:
    record.note("start", key, WORKER)
    record.note("upset", os.getpid(), "poison")
    os._exit(70)


@jobs.task(retry=PERSISTENT)
async def ledger_async(key: int, seconds: float, db=Transaction()) -> None:
    with recorded(key):
        await db.execute(ENTRY.format(key))
        await asyncio.sleep(seconds)
        if key % 4 == 0 and current_job().attempt == 1:
            raise ValueError("after its write")


@jobs.task(retry=PERSISTENT)
def ledger_doomed(key: int, seconds: float, db=Transaction()) -> None:
    with recorded(key):
        db.execute(ENTRY.format(key))
        raise Fail("after its write")


@jobs.task(retry=PERSISTENT)
def ledger_by_hand(key: int, seconds: float) -> None:
    with ExitStack() as stack:
        # The end is noted first, because the commit is what completes the job.
        with recorded(key):
            time.sleep(seconds)
            connection = stack.enter_context(closing(connect(os.environ["SKIPLOCK_URL"])))
            connection.cursor().execute(ENTRY.format(key))
            current_job().complete(connection=connection)
        connection.commit()
    time.sleep(seconds / 4)  # A death here must not bring the job back.


@jobs.task(retry=Retry(delay=0.1))
async def resumes(key: int, seconds: float) -> None:
    job = current_job()
    with recorded(key):
        done = job.load_checkpoint(int) or 0
        record.note("loaded", key, f"{job.started_at.timestamp()} {job.attempt} {done}")
        while done < (HALFWAY if job.attempt == 1 else PARTS):
            await asyncio.sleep(seconds / PARTS)
            record.note("saved", key, done := done + 1)
            job.save_checkpoint(done)
        if job.attempt == 1:
            raise ValueError("first attempt")


@contextmanager
def recorded_step(key, broken=False):
    record.note("admitted", key, current_job().started_at.timestamp())
    with recorded(key):
        yield
        if broken and not record.is_marked(key):
            raise Fail("until it is retried")


@jobs.task
async def step(key: int, given: list[int | None], seconds: float, broken: bool) -> int:
    with recorded_step(key, broken):
        await asyncio.sleep(seconds)
    return plans.value(key, given)


@jobs.task
def step_plain(key: int, given: list[int | None], seconds: float, broken: bool) -> int:
    with recorded_step(key, broken):
        time.sleep(seconds)
    return plans.value(key, given)


@jobs.task(retry=PERSISTENT)
def ledger_step(
    key: int, given: list[int | None], seconds: float, broken: bool, db=Transaction()
) -> int:
    with recorded_step(key, broken):
        db.execute(ENTRY.format(key))
        time.sleep(seconds)
    return plans.value(key, given)


@jobs.task(retry=PERSISTENT)
def ledger_step_by_hand(key: int, given: list[int | None], seconds: float, broken: bool) -> int:
    url, result = os.environ["SKIPLOCK_URL"], plans.value(key, given)
    with ExitStack() as stack:
        with recorded_step(key, broken):
            time.sleep(seconds)
            connection = stack.enter_context(closing(connect(url)))
            if not url.startswith("sqlite"):  # So that its ending is left as news.
                connection.cursor().execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            connection.cursor().execute(ENTRY.format(key))
        current_job().complete(result, connection=connection)
        connection.commit()
    return result


def continue_as(key, given, continuation):
    steps = msgspec.json.decode(continuation, type=list[plans.Step])
    return plans.prepare(jobs, steps, [plans.value(key, given)])[steps[-1].key].output


@jobs.task
async def step_continues(key: int, given: list[int | None], continuation: str) -> int:
    with recorded_step(key):
        return continue_as(key, given, continuation)


@jobs.task(retry=PERSISTENT)
def ledger_step_continues(
    key: int, given: list[int | None], continuation: str, db=Transaction()
) -> int:
    with recorded_step(key):
        db.execute(ENTRY.format(key))
        return continue_as(key, given, continuation)


@contextmanager
def recorded_run(key):
    job = current_job()
    # This tells one run of a job from another, even if they overlap in one process.
    admitted = job.started_at.timestamp()
    with recorded(key):
        record.note("enter", key, admitted)
        try:
            yield
        finally:
            record.note("leave", key, admitted)
        if key % 8 == 0 and job.attempt == 1:
            raise ValueError("first attempt")


async def limited(key: int, seconds: float) -> None:
    with recorded_run(key):
        await asyncio.sleep(seconds)


def limited_plain(key: int, seconds: float) -> None:
    with recorded_run(key):
        record.mark(key)  # So that a fault can strike the worker that runs it.
        # It ignores `job.cancelled`, so only an exception in its thread stops it.
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            time.sleep(0.05)


for queue, limits in LIMITS.items():
    jobs.queue(queue, **limits)
    jobs.task(limited, name=queue, queue=queue, retry=Retry(delay=0.1))
    jobs.task(limited_plain, name=f"{queue}_plain", queue=queue, retry=Retry(delay=0.1))
jobs.task(limited, name="unique", retry=Retry(delay=0.1))


async def shared(key: int, seconds: float, customer: str, cost: float) -> None:
    await limited(key, seconds)


def shared_plain(key: int, seconds: float, customer: str, cost: float) -> None:
    limited_plain(key, seconds)


uses = [
    jobs.limiter("vendor", **LIMITERS["vendor"]).use(cost=lambda cost: cost),
    jobs.limiter("customer", **LIMITERS["customer"]).use(key=lambda customer: customer),
]
for queue, limits in SHARING.items():
    jobs.queue(queue, **limits)
    options = {"queue": queue, "retry": Retry(delay=0.1), "limiters": uses}
    jobs.task(shared, name=queue, **options)
    jobs.task(shared_plain, name=f"{queue}_plain", **options)


@jobs.task
async def tick() -> None:
    """No producer gives it a key, so it takes minus its time."""
    await nap(-round(current_job().tick.timestamp()), 0)


jobs.schedule("tick", 1, tick.prepare(), missed="all", catch_up=1000)
