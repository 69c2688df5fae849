"""A durable function that runs in a child process."""

import asyncio
import os

from skiplock import Retry, Transaction, current_job
from tests.support.apps.fleet import jobs, note
from tests.support.waiting import until

go = jobs.signal("go", int)


@jobs.task
def double(key: int) -> int:
    note("start", key)
    return 2 * key


@jobs.task
async def add(key: int, amount: int) -> int:
    note("start", key)
    return key + amount


@jobs.task
def book(key: int, db=Transaction()) -> None:
    db.execute(f"INSERT INTO ledger VALUES ({key})")


@jobs.task(durable=True, executor="process", retry=Retry(2, delay=0))
def in_child_durably(key: int) -> list[int]:
    job = current_job()
    note("run", key)
    doubled = double.step(1)
    job.emit(doubled)
    book.step(key)
    if job.attempt == 1:
        os._exit(1)
    job.sleep(0.01)
    return [doubled, add.step(2, go.receive(key)), job.join(double.prepare(3))]


@jobs.task(durable=True, executor="process")
def hangs_in_a_step(key: int) -> None:
    hang.step(key)


@jobs.task(timeout=0.2, retry=Retry(1))
def hang(key: int) -> None:
    note("start", key)
    while not current_job().cancelled:
        os.sched_yield()
    note("end", key)
    raise OSError("stopped")


@jobs.task(retry=Retry(1))
def pay(key: int) -> None:
    note("start", key)
    if key == 0:
        current_job().worker.stop()
        until(current_job()._execution.worker.is_stopping)


@jobs.task(durable=True, executor="process")
def pays_twice(key: int) -> None:
    pay.step(0)
    pay.step(1)


@jobs.task
def count_records(key: int, db=Transaction()) -> int:
    return db.execute("SELECT COUNT(*) FROM skiplock_job_record")[0][0]


@jobs.task(durable=True, executor="process")
def makes_a_uuid(key: int) -> int:
    current_job().uuid()
    return count_records.step(key)


@jobs.task
async def reserve(n: int, db=Transaction()) -> int:
    await db.execute("SELECT 1")
    return n


@jobs.task(durable=True, executor="process")
async def reserves_in_branches(key: int) -> int:
    async def branch(first):
        return sum([await reserve.astep(first + n) for n in range(5)])

    return sum(await asyncio.gather(*map(branch, (0, 5, 10, 15))))
