"""Steps: what runs, what is replayed, and how a step fails."""

import asyncio
import threading
import time
from dataclasses import dataclass
from decimal import Decimal

import pytest

from skiplock import (
    AsyncConnection,
    Connection,
    Fail,
    Inject,
    InvalidOption,
    JobFailed,
    Rate,
    Retry,
    Snooze,
    StepFailed,
    Transaction,
    UsageError,
    current_job,
)
from skiplock.worker.reporting import record_buffer
from tests.support.waiting import until

AT_ONCE = Retry(3, delay=0)


@dataclass
class Receipt:
    customer: str
    total: Decimal


def test_a_replay_returns_typed_results_and_runs_no_step_again(jobs, style, drain):
    ran, seen = [], []

    @jobs.task
    def charge(customer: str, bank: str = Inject(lambda: "bank")) -> Receipt:
        ran.append((customer, bank, current_job().idempotency_key))
        return Receipt(customer, Decimal("1.50"))

    @jobs.task
    async def mail(receipt: Receipt) -> None:
        ran.append(("mail", receipt.customer, current_job().idempotency_key))

    @style.durable(retry=AT_ONCE)
    async def fulfil() -> list[Receipt]:
        job = current_job()
        seen.append((job.now(), job.uuid(), job.uuid()))
        receipts = [await style.step(charge, customer) for customer in "aba"]
        await style.step(mail, receipts[1])
        if job.attempt < 3:
            raise OSError("crash")
        return receipts

    handle = fulfil.enqueue()
    drain()
    assert handle.result(0) == [Receipt(name, Decimal("1.50")) for name in "aba"]
    assert [each[:2] for each in ran] == [
        ("a", "bank"),
        ("b", "bank"),
        ("a", "bank"),
        ("mail", "b"),
    ]
    assert len({each[2] for each in ran} | {handle.get().idempotency_key}) == 5
    assert seen == [seen[0]] * 3
    assert seen[0][1] != seen[0][2]


def test_a_step_is_stored_before_it_returns_and_a_uuid_before_the_next_step_starts(
    jobs, style, drain, sql, table
):
    def stored():
        return sorted(title for (title,) in sql(f"SELECT title FROM {table('job_record')}"))

    @jobs.task
    def look() -> list[str]:
        return stored()

    @style.durable
    async def function() -> list[list[str]]:
        current_job().uuid()
        return [await style.step(look), stored()]

    handle = function.enqueue()
    drain()
    assert handle.result(0) == [["uuid"], ["step look", "uuid"]]


def test_a_step_has_its_own_attempts_and_one_idempotency_key(jobs, style):
    attempts = []

    @jobs.task(retry=Retry(3, delay=0.01))
    def flaky() -> int:
        attempts.append((current_job().attempt, current_job().idempotency_key))
        if len(attempts) == 1:
            raise Snooze(0)
        if len(attempts) < 4:
            raise OSError("not yet")
        return 7

    @style.durable(retry=Retry(1))
    async def function() -> int:
        return await style.step(flaky)

    with jobs.worker():
        assert function.enqueue().result(10) == 7
    assert [attempt for attempt, _ in attempts] == [1, 1, 2, 3]
    assert len({key for _, key in attempts}) == 1


def test_a_long_backoff_parks_the_job_and_a_replay_keeps_the_count(jobs, style, drain):
    attempts = []

    @jobs.task(retry=Retry(2, delay=3600))
    def down() -> None:
        attempts.append(current_job().attempt)
        raise OSError("down")

    @style.durable
    async def function() -> None:
        await style.step(down)

    handle = function.enqueue()
    assert drain() == {"retried": 1}
    assert (handle.get().state, handle.get().attempt) == ("scheduled", 1)
    handle.update(delay=0)
    drain()
    assert (handle.get().state, attempts) == ("scheduled", [1])
    jobs._database.dialect.set_ahead(7200)
    drain()
    assert attempts == [1, 2]
    assert str(handle.get().errors[-1]) == "StepFailed: step down failed: OSError: down"


def test_a_caught_failure_is_the_same_live_and_replayed_and_retry_repeats_only_the_uncaught(
    jobs, style, drain
):
    ran, caught = [], []

    @jobs.task
    def book(hotel: str) -> str:
        ran.append(hotel)
        if hotel == "first" or ran.count("second") == 1:
            raise Fail(f"{hotel} is full")
        return hotel

    @style.durable
    async def trip() -> str:
        try:
            return await style.step(book, "first")
        except StepFailed as failure:
            caught.append((str(failure), failure.error, failure.__notes__))
        return await style.step(book, "second")

    handle = trip.enqueue()
    drain()
    with pytest.raises(JobFailed, match="step book failed: Fail: second is full") as failed:
        handle.result(0)
    assert len(failed.value.job.errors) == 1
    assert "in book" in failed.value.job.errors[0].traceback
    assert jobs.where(ids=[handle.id]).retry() == 1
    drain()
    assert (handle.result(0), ran) == ("second", ["first", "second", "second"])
    assert caught[0] == caught[1]
    assert caught[0][1].message == "first is full"


def test_a_steps_writes_commit_with_its_record_or_not_at_all(jobs, style, drain, sql):
    sql("CREATE TABLE ledger (entry INT)")

    @jobs.task
    def audit(entry: int) -> None: ...

    @jobs.task(retry=AT_ONCE)
    def book(entry: int, db: Connection = Transaction()) -> int:
        db.execute(f"INSERT INTO ledger VALUES ({entry})")
        audit.enqueue(entry)
        current_job().emit(entry)
        if current_job().attempt == 1:
            raise OSError("roll back")
        return entry

    @jobs.task
    async def abook(entry: int, db: AsyncConnection = Transaction()) -> int:
        await db.execute(f"INSERT INTO ledger VALUES ({entry})")
        return entry

    @style.durable(retry=AT_ONCE)
    async def function() -> int:
        total = await style.step(book, 1) + await style.step(abook, 2)
        if current_job().attempt == 1:
            raise OSError("crash")
        return total

    handle = function.enqueue()
    drain()
    assert handle.result(0) == 3
    assert sql("SELECT entry FROM ledger ORDER BY entry") == [(1,), (2,)]
    assert jobs.where(task="audit").count() == 1


@pytest.mark.only("postgresql", "mysql")
@pytest.mark.parametrize("transactional", [False, True])
def test_a_step_cannot_be_recorded_once_its_claim_is_lost(
    jobs, style, drain, sql, table, transactional
):
    sql("CREATE TABLE ledger (entry INT)")
    runs = []

    def lose_claim():
        runs.append(len(runs))
        if len(runs) == 1:
            sql(f"UPDATE {table('job')} SET state = 'ready', worker = 0")
        return runs[-1]

    @jobs.task
    def plain() -> int:
        return lose_claim()

    @jobs.task
    def book(db: Connection = Transaction()) -> int:
        db.execute(f"INSERT INTO ledger VALUES ({len(runs)})")
        return lose_claim()

    @style.durable
    async def function() -> int:
        try:
            return await style.step(book if transactional else plain)
        except Exception:
            return -1

    handle = function.enqueue()
    drain()
    assert handle.result(0) == 1
    assert sql("SELECT entry FROM ledger") == [(1,)] * transactional


def test_a_step_with_one_attempt_does_not_start_again_after_a_stop(jobs, drain):
    starts = []

    @jobs.task(retry=Retry(1))
    async def pay() -> None:
        starts.append(1)
        await asyncio.sleep(30)

    @jobs.task(durable=True)
    async def function() -> None:
        await pay.astep()

    handle = function.enqueue()
    with jobs.worker(grace=0):
        until(lambda: starts)
    assert handle.get().state == "ready"
    drain()
    assert "step pay failed: Interrupted" in handle.get().errors[-1].message
    assert starts == [1]


def test_a_stopping_worker_hands_the_job_back_between_steps(jobs, style, drain):
    ran = []

    @jobs.task
    def work(n: int) -> None:
        ran.append(n)
        if n == 0:
            current_job().worker.stop()
            until(lambda: current_job()._execution.parent.function.services.is_stopping())

    @style.durable(retry=Retry(1))
    async def function() -> None:
        for n in range(3):
            await style.step(work, n)

    handle = function.enqueue()
    drain()
    assert (handle.get().state, ran) == ("ready", [0])
    drain()
    assert (handle.get().state, ran) == ("completed", [0, 1, 2])


def test_each_step_has_its_own_timeout_and_the_jobs_does_not_count_steps(jobs, style):
    reasons = []

    @jobs.task(timeout=0.05, retry=Retry(2, delay=0))
    async def hang() -> None:
        try:
            await asyncio.sleep(30)
        finally:
            reasons.append(current_job().interruption)

    @jobs.task(timeout=0.05, on_timeout="fail")
    def spin() -> None:
        until(lambda: current_job().cancelled)

    @jobs.task
    def slow() -> None:
        time.sleep(0.7)

    @style.durable(timeout=0.5, retry=Retry(1))
    async def function() -> list[str]:
        errors = []
        for task in (hang, spin):
            try:
                await style.step(task)
            except StepFailed as failure:
                errors.append(f"{failure.error.type} {failure.error.attempt}")
        await style.step(slow)
        return errors

    with jobs.worker():
        assert function.enqueue().result(20) == ["JobTimeout 2", "JobTimeout 1"]
    assert reasons == ["timeout"] * 2


def test_a_functions_own_code_has_the_jobs_timeout(jobs):
    @jobs.task(durable=True, timeout=0.05, retry=Retry(1))
    async def function() -> None:
        await asyncio.sleep(30)

    with jobs.worker(), pytest.raises(JobFailed, match="JobTimeout"):
        function.enqueue().result(10)


def test_gathered_steps_run_at_once_and_those_still_running_are_recorded_before_a_retry(
    jobs, drain
):
    ran, together = [], threading.Barrier(3)

    @jobs.task
    def fetch(n: int) -> int:
        together.wait(10)
        time.sleep(0.05 * n)
        ran.append(n)
        return n * n

    async def crash_once():
        if current_job().attempt == 1:
            await asyncio.sleep(0.01)
            raise OSError("crash")

    @jobs.task(durable=True, retry=AT_ONCE)
    async def function() -> list[int | None]:
        return await asyncio.gather(*map(fetch.astep, range(3)), crash_once())

    handle = function.enqueue()
    drain()
    assert (handle.result(0), sorted(ran)) == ([0, 1, 4, None], [0, 1, 2])


def test_a_cancel_reaches_the_running_step_and_no_later_step_starts(jobs, style):
    seen = []

    @jobs.task
    def work(n: int) -> None:
        seen.append(n)
        seen.append(until(lambda: current_job().interruption))

    @style.durable
    async def function() -> None:
        for n in range(2):
            await style.step(work, n)

    with jobs.worker(lease=2):
        handle = function.enqueue()
        until(lambda: seen)
        handle.cancel()
        until(lambda: handle.get().state == "cancelled")
    assert seen == [0, "cancel"]


@pytest.mark.only("sqlite")
def test_a_job_fails_at_its_limit_of_records_and_can_continue_afresh(jobs, drain, monkeypatch):
    monkeypatch.setattr(record_buffer, "MOST_RECORDS", 5)

    @jobs.task
    def work(n: int) -> None: ...

    @jobs.task(durable=True)
    def loop(start: int, chunk: int) -> int:
        for n in range(start, end := min(start + chunk, 12)):
            work.step(n)
        return end if end == 12 else loop.prepare(end, chunk).output

    whole, chunked = loop.enqueue(0, 12), loop.enqueue(0, 4)
    drain()
    assert chunked.result(0) == 12
    [error] = whole.get().errors
    assert "has 5 records" in error.message


@pytest.mark.only("sqlite")
def test_mistakes_in_a_durable_function_name_their_remedy(jobs, drain):
    jobs.queue("rated", rate=Rate(1))
    vendor, signal = jobs.limiter("vendor", concurrency=1), jobs.signal("go")

    def noop() -> None: ...

    plain = jobs.task(noop)
    limited = jobs.task(noop, name="limited", limiters=[vendor])
    rated = jobs.task(noop, name="rated", queue="rated")
    nested = jobs.task(noop, name="nested", durable=True)
    apart = jobs.task(name="apart")(lambda: plain.step())

    def on_another_thread():
        import contextvars
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(1) as pool:
            pool.submit(contextvars.copy_context().run, plain.step).result()

    mistakes = {
        "its limiters admit only jobs": limited.step,
        "the limits of the queue 'rated'": rated.step,
        "durable itself": nested.step,
        "a step cannot have delay": plain.using(delay=1).step,
        "already used the key": lambda: [plain.using(key="a").step() for _ in range(2)],
        "enqueue this job again at each replay": plain.enqueue,
        "enqueue these jobs again": lambda: jobs.enqueue_many([plain.prepare()]),
        "enqueue this workflow again": lambda: jobs.enqueue_workflow(plain.prepare()),
        "send this signal again": lambda: signal.send(1, None),
        "call step\\(\\) instead of astep": lambda: plain.astep().send(None),
        "only on its own thread": on_another_thread,
        "does not work inside a step": apart.using(retry=Retry(1)).step,
    }

    @jobs.task(durable=True)
    def function() -> int:
        for message, mistake in mistakes.items():
            with pytest.raises((InvalidOption, UsageError, StepFailed), match=message):
                mistake()
        return len(mistakes)

    handle = function.enqueue()
    drain()
    assert handle.result(0) == 12
    with pytest.raises(UsageError, match="durable=True"):
        plain.step()
    with pytest.raises(InvalidOption, match="key is only for step"):
        plain.using(key="a").enqueue()


@pytest.mark.only("sqlite")
def test_what_cannot_be_durable_is_refused_at_its_declaration(jobs):
    def with_transaction(db: Connection = Transaction()) -> None: ...

    with pytest.raises(InvalidOption, match="Give the Transaction to one of its steps"):
        jobs.task(with_transaction, durable=True)
    with pytest.raises(InvalidOption, match="drop dead_letter"):
        jobs.task(lambda: None, name="a", durable=True, dead_letter="dead")
    with pytest.raises(InvalidOption, match="only a task can be durable"):
        jobs.handler("mail", batch_size=10, durable=True)(lambda batch: None)


@pytest.mark.only("postgresql")
def test_a_pgmq_queue_refuses_a_durable_task(jobs):
    jobs.queue("external", source="pgmq")
    with pytest.raises(InvalidOption, match="does not support durable"):
        jobs.task(lambda: None, name="a", queue="external", durable=True)


@pytest.mark.only("sqlite")
def test_a_retry_does_not_repeat_the_failure_that_was_being_handled(jobs, drain):
    ran, broken = [], {"card", "mail"}

    @jobs.task
    def do(what: str) -> None:
        if what in broken:
            raise Fail(what)
        ran.append(what)

    @jobs.task(durable=True)
    def function() -> None:
        try:
            do.step("card")
        except StepFailed:
            do.step("bank")
            do.step("mail")

    handle = function.enqueue()
    drain()
    broken.clear()
    jobs.where(ids=[handle.id]).retry()
    drain()
    assert ran == ["bank", "mail"]


@pytest.mark.only("sqlite")
def test_no_step_starts_while_the_claim_is_in_doubt(jobs, drain):
    in_doubt = []

    @jobs.task
    def work() -> None:
        in_doubt.append(current_job()._execution.in_doubt())

    @jobs.task(durable=True)
    def function() -> None:
        current_job()._execution.lease.until = 0
        work.step()

    function.enqueue()
    drain(lease=1)
    assert in_doubt == [False]


@pytest.mark.only("sqlite")
def test_a_join_that_would_wait_for_its_own_job_fails(jobs, drain):
    jobs.queue("default", ordered=True)
    other = jobs.task(name="other", group="customer")(lambda: None)

    @jobs.task(durable=True, group="customer")
    def function() -> None:
        current_job().join(other.prepare())

    handle = function.enqueue()
    drain()
    assert "its own group" in handle.get().errors[0].message
