"""What follows a failed attempt, whose options decide that, and how long ended jobs are kept."""

import asyncio
import threading
import time
from collections import Counter
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from psycopg_pool import ConnectionPool

from skiplock import (
    Fail,
    Inject,
    InvalidOption,
    JobFailed,
    JobNotFound,
    Policy,
    Retry,
    RetryAfter,
    Snooze,
    Transaction,
    current_job,
)
from tests.support.waiting import until

pytestmark = pytest.mark.pgmq

DAY = 86_400


@pytest.mark.parametrize(
    ("retry", "waits"),
    [
        (Retry(jitter=0), [1, 2, 4, 8, 3600]),
        (Retry(delay=5, factor=3, max_delay=60, jitter=0), [5, 15, 45, 60, 60]),
        (Retry(delay=7, factor=1, jitter=0), [7, 7, 7, 7, 7]),
        (Retry(delay=0, factor=1000), [0, 0, 0, 0, 0]),
        (Retry(delay=timedelta(days=1), jitter=0), [DAY, 2 * DAY, 4 * DAY, 8 * DAY, 100 * DAY]),
    ],
)
def test_waits_grow_up_to_the_cap(retry, waits):
    assert [retry.wait(failures) for failures in (1, 2, 3, 4, 10_000)] == waits


@pytest.mark.parametrize(("failures", "low", "high"), [(1, 75, 125), (10_000, 750, 1000)])
def test_jitter_spreads_waits_even_at_the_cap(failures, low, high):
    waits = [Retry(delay=100, max_delay=1000, jitter=0.25).wait(failures) for _ in range(1000)]
    tenth = (high - low) / 10
    assert low <= min(waits) < low + tenth
    assert high - tenth < max(waits) <= high


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(
    retry=st.builds(
        Retry, delay=st.floats(0, 1e9), factor=st.floats(1, 1000), jitter=st.floats(0, 1)
    ),
    failures=st.integers(1, 200) | st.integers(1, 10**9),
)
def test_no_wait_overflows_or_leaves_its_bounds(retry, failures):
    assert retry.delay * (1 - retry.jitter) <= retry.wait(failures) <= retry.max_delay


def test_the_tiniest_delay_does_not_overflow_on_its_way_to_the_cap():
    retry = Retry(delay=5e-324, factor=1000)
    assert all(retry.wait(failures) <= 3600 for failures in range(1, 200))


def test_each_attempt_waits_longer_and_keeps_its_error(jobs):
    starts = {3: [], 99: []}

    @jobs.task(retry=Retry(3, delay=0.05, jitter=0))
    def flaky(works_at: int) -> list[str]:
        job = current_job()
        starts[works_at].append(time.monotonic())
        if job.attempt < works_at:
            raise LookupError(f"attempt {job.attempt}") from OSError("the root cause")
        return [error.message for error in job.errors]

    recovers, hopeless = flaky.enqueue(3), flaky.enqueue(99)
    with jobs.worker():
        assert recovers.result(30) == ["attempt 1", "attempt 2"]
        with pytest.raises(JobFailed, match="LookupError: attempt 3") as failure:
            hopeless.result(30)

    for first, second, third in starts.values():
        assert second - first >= 0.049
        assert third - second >= 0.099
    assert (recovers.get().attempt, len(recovers.get().errors)) == (3, 2)
    job = failure.value.job
    assert (job.state, job.attempt) == ("failed", 3)
    assert [(error.attempt, str(error)) for error in job.errors] == [
        (n, f"LookupError: attempt {n}") for n in (1, 2, 3)
    ]
    assert job.created_at <= job.errors[0].at < job.errors[1].at < job.errors[2].at
    for error in job.errors:
        assert "in flaky\n    raise LookupError(" in error.traceback
        assert "OSError: the root cause" in error.traceback


@pytest.mark.slow
def test_the_error_history_keeps_the_first_and_the_latest(jobs):
    @jobs.task
    async def fails(padding: int) -> None:
        raise ValueError("\0" * padding)

    many = fails.using(retry=Retry(105, delay=0)).enqueue(0)
    large = fails.using(retry=Retry(8, delay=0)).enqueue(50_000)
    jobs.worker().run(until_idle=True)
    assert many.get().attempt == 105
    assert [error.attempt for error in many.get().errors] == [1, *range(7, 106)]
    first, *latest = [error.attempt for error in large.get().errors]
    assert 0 < len(latest) < 7
    assert (first, latest) == (1, list(range(9 - len(latest), 9)))


def due_in(job):
    """Seconds from the start of the job's last attempt to its next."""
    assert job.state == "scheduled"
    return (job.run_at - job.started_at).total_seconds()


def test_snoozing_spends_no_attempt_and_does_not_lengthen_the_back_off(jobs):
    runs = Counter()

    @jobs.task(retry=Retry(2, delay=1000, jitter=0))
    async def dozes(times: int, delay: float) -> None:
        runs[times] += 1
        if runs[times] <= times:
            raise Snooze(delay)
        raise ValueError("awake")

    often = dozes.enqueue(30, 0)
    long = dozes.using(retry=Retry(1)).enqueue(1, 3 * DAY)
    jobs.worker().run(until_idle=True)
    assert runs == {30: 31, 1: 1}
    assert [(error.attempt, error.message) for error in often.get().errors] == [(1, "awake")]
    assert 1000 <= due_in(often.get()) < 1060
    assert (long.get().attempt, long.get().errors) == (1, [])
    assert 3 * DAY <= due_in(long.get()) < 3 * DAY + 60


def test_a_handler_chooses_its_delay_or_fails_for_good(jobs):
    class Declined(Fail):
        pass

    errors = {
        "later": RetryAfter(timedelta(days=2), "rate limited"),
        "at once": RetryAfter(0),
        "never": Fail("no such card"),
        "subclass": Declined(),
    }

    @jobs.task(retry=Retry(3, delay=500, max_delay=600))
    def charge(how: str) -> None:
        raise errors[how]

    handles = [charge.enqueue(how) for how in errors]
    jobs.worker().run(until_idle=True)
    later, at_once, never, subclass = (each.get() for each in handles)
    assert 2 * DAY <= due_in(later) < 2 * DAY + 60
    assert (later.attempt, str(later.errors[0])) == (2, "RetryAfter: rate limited")
    assert (at_once.state, len(at_once.errors)) == ("failed", 3)
    assert (never.state, list(map(str, never.errors))) == ("failed", ["Fail: no such card"])
    assert (subclass.state, len(subclass.errors)) == ("failed", 1)


def test_a_timeout_retries_or_fails_as_configured(jobs):
    options = {"timeout": 0.05, "retry": Retry(2, delay=0)}

    @jobs.task(**options)
    async def hangs() -> None:
        await asyncio.Event().wait()

    @jobs.task(**options)
    def polls() -> str:
        until(lambda: current_job().cancelled)
        return "too late"

    @jobs.task(**options)
    async def swallows() -> str:
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            return "too late"

    @jobs.task(on_timeout="fail", retry=Retry(2, delay=0))
    async def raises_its_own() -> None:
        raise TimeoutError

    handles = {
        (task.name, attempts): task.using(on_timeout=on_timeout).enqueue()
        for task in (hangs, polls, swallows)
        for on_timeout, attempts in (("retry", 2), ("fail", 1))
    }
    own = raises_its_own.enqueue()
    jobs.worker().run(until_idle=True)
    for (name, attempts), handle in handles.items():
        job = handle.get()
        assert (job.state, job.result) == ("failed", None)
        assert (
            list(map(str, job.errors))
            == ["JobTimeout: It ran past its timeout of 0.05 s."] * attempts
        )
        assert name == "swallows" or f"in {name}" in job.errors[0].traceback
    assert [error.type for error in own.get().errors] == ["TimeoutError"] * 2


@pytest.mark.parametrize("then", ["returns", "raises", "obeys"])
def test_a_plain_def_past_its_timeout_is_retried_only_if_it_does_not_finish(jobs, caplog, then):
    release = threading.Event()

    @jobs.task(timeout=0.05, retry=Retry(2, delay=0))
    def blocks() -> int:
        release.wait(30)
        if current_job().attempt == 1 and then == "raises":
            raise OSError
        return 0 if then == "obeys" and current_job().cancelled else current_job().attempt

    bystander = jobs.task(lambda: None, name="bystander")
    handle = blocks.enqueue()
    with jobs.worker():
        until(lambda: "past its timeout" in caplog.text)
        bystander.enqueue().result(30)
        job = handle.get()
        release.set()
        assert (job.state, job.attempt) == ("running", 1)
        assert handle.result(30) == (1 if then == "returns" else 2)
    assert [error.type for error in handle.get().errors] == ["JobTimeout"] * (then != "returns")


def test_none_lifts_the_timeout_of_the_queue(jobs):
    jobs.queue("default", timeout=0.01, on_timeout="fail")

    @jobs.task
    async def waits_for(other: int) -> None:
        while (await jobs.aget(other, queue="default")).state != "failed":
            await asyncio.sleep(0.01)

    # Its own id, so only the timeout can end it.
    timed = waits_for.using(delay=0.1).enqueue(1)
    lifted = waits_for.using(timeout=None).enqueue(timed.id)
    assert timed.id == 1
    with jobs.worker():
        lifted.result(30)
    assert timed.get().errors[0].type == "JobTimeout"


def fail():
    raise ValueError


def tries(count):
    return Retry(count, delay=0)


@pytest.mark.own_tables
def test_a_job_overrides_its_task_which_overrides_the_operator_who_overrides_the_queue(jobs):
    jobs.queue("declared", retry=tries(2))
    jobs.queue("overridden", retry=tries(2)).override(retry=tries(4))
    # Setting one option must leave the others to be inherited.
    inherits = jobs.task(fail, name="inherits", queue="declared", timeout=60)
    decides = jobs.task(fail, name="decides", queue="overridden", retry=tries(5))
    handles = [
        inherits.using(retention=60).enqueue(),
        inherits.using(queue="overridden").enqueue(),
        decides.enqueue(),
        jobs.send("overridden", {}, task="decides"),
        decides.using(retry=tries(6)).enqueue(),
        jobs.send("overridden", {}, task="decides", retry=tries(1)),
    ]
    jobs.worker().run(until_idle=True)
    assert [len(each.get().errors) for each in handles] == [2, 4, 5, 5, 6, 1]


@pytest.mark.own_tables
def test_queue_defaults_are_stored_for_other_apps_and_overrides_outlive_restarts(jobs, make_app):
    assert jobs.queue("undeclared").settings().policy == Policy(
        Retry(3, delay=1, factor=2), timeout=900, retention=7 * DAY, failed_retention=None
    )
    jobs.queue("email", retry=tries(4), timeout=timedelta(minutes=1), retention=None)
    handle = jobs.send("email", {}, task="fail")

    other = make_app()
    other.task(fail, queue="email")
    other.worker().run(until_idle=True)
    assert len(handle.get().errors) == 4
    assert other.queue("email").settings().policy == Policy(tries(4), timeout=60, retention=None)

    other.queue("email").override(timeout=5)
    other.queue("email").override(on_timeout="fail")
    restarted = make_app().queue("email", retry=tries(7), timeout=90)
    assert restarted.settings().policy == Policy(tries(7), timeout=5, on_timeout="fail")
    restarted.clear_overrides()
    assert other.queue("email").settings().policy == Policy(tries(7), timeout=90)


@pytest.mark.own_tables
def test_stored_options_that_make_no_sense_fail_only_their_job(jobs, sql, table):
    task = jobs.task(lambda: 1, name="one")
    stored = ["{", '{"timeout": "soon"}', '{"retry": {"tries": 2}}', '{"retry": {"attempts": 0}}']
    *bad, good = jobs.enqueue_many([task.prepare()] * (len(stored) + 1))
    for handle, options in zip(bad, stored, strict=True):
        sql(f"UPDATE {table('job')} SET options = %s WHERE id = %s", [options, handle.id])
    jobs.worker().run(until_idle=True)
    assert good.result(0) == 1
    for handle in bad:
        with pytest.raises(JobFailed, match="InvalidOption"):
            handle.result(0)


@pytest.mark.own_tables
def test_ended_jobs_are_kept_for_their_retention_and_failed_ones_until_deleted(jobs, sql, table):
    @jobs.task
    async def ends(well: bool) -> None:
        if not well:
            raise Fail

    def remaining():
        return {job_id for (job_id,) in sql(f"SELECT id FROM {table('history')}")}

    kept = [
        ends.enqueue(True),
        ends.using(retention=None, failed_retention=0).enqueue(True),
        ends.using(retention=0).enqueue(False),
        ends.using(retention=0.01).enqueue(False),
    ]
    unkept = [ends.using(retention=0).enqueue(True), ends.using(failed_retention=0).enqueue(False)]
    waiting = ends.using(retention=0.01, delay=DAY).enqueue(True)
    jobs.worker().run(until_idle=True)
    assert remaining() == {each.id for each in kept}
    for handle in unkept:
        with pytest.raises(JobNotFound, match="retention"):
            handle.result(0)

    ends.using(retention=0.01).enqueue(True)
    ends.using(failed_retention=0.01).enqueue(False)
    ends.using(retention=0.01, delay=DAY).enqueue(True).cancel()
    with jobs.worker(lease=1) as worker:
        until(lambda: worker.counts["completed"] and worker.counts["failed"])
        until(lambda: remaining() == {each.id for each in kept})
    assert waiting.get().state == "scheduled"
    assert len(sql(f"SELECT id FROM {table('history')} WHERE expires_at IS NULL")) == 3


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    ("error", "attempts"),
    [
        (ConnectionResetError(), 3),
        (KeyError(), 1),
        (RetryAfter(0), 3),
        (ExceptionGroup("all", [ConnectionError(), ExceptionGroup("", [TimeoutError()])]), 3),
        (ExceptionGroup("some", [ConnectionError(), KeyError()]), 1),
    ],
    ids=repr,
)
def test_only_the_exceptions_in_on_are_retried(jobs, error, attempts):
    @jobs.task(retry=Retry(delay=0, on=(ConnectionError, TimeoutError)))
    def call() -> None:
        raise error

    handles = call.enqueue(), call.using(retry=Retry(attempts=6, delay=0)).enqueue()
    jobs.worker().run(until_idle=True)
    assert [len(each.get().errors) for each in handles] == [attempts, 6 if attempts > 1 else 1]
    assert {each.get().state for each in handles} == {"failed"}


@pytest.mark.only("sqlite")
def test_on_leaves_timeouts_to_on_timeout_and_holds_for_steps(jobs):
    retry, tries = Retry(attempts=2, delay=0, on=ConnectionError), []

    @jobs.task(retry=retry, timeout=0.01)
    async def slow() -> None:
        await asyncio.sleep(60)

    @jobs.task(retry=retry, queue="steps")
    def step() -> None:
        tries.append(1)
        raise KeyError

    handle = slow.enqueue()
    jobs.worker().run(until_idle=True)
    assert [each.type for each in handle.get().errors] == ["JobTimeout"] * 2
    jobs.task(lambda: step.step(), name="durable", durable=True).enqueue()
    jobs.worker().run(until_idle=True)
    assert tries == [1]


@pytest.mark.only("sqlite")
def test_on_is_refused_wherever_it_would_have_to_be_stored(jobs):
    retry = Retry(on=ConnectionError)
    task = jobs.task(lambda: None, name="call", retry=retry)
    handle = task.enqueue()
    for give in (task.using, handle.update, jobs.queue("default").override):
        with pytest.raises(InvalidOption, match=r"Give Retry\(on=...\) to the task"):
            give(retry=retry)
    with pytest.raises(InvalidOption, match="cannot hold the classes"):
        jobs.queue("other", retry=retry)
    with pytest.raises(InvalidOption, match="an exception class, or a tuple"):
        Retry(on="ConnectionError")
    assert retry == Retry(on=[ConnectionError]) != Retry()
    [claim] = jobs.queue("default").fetch()  # This stores the task's options with the job.
    claim.fail(ConnectionError())
    assert handle.get().state == "scheduled"


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    ("raised", "recorded"),
    [
        (lambda: RetryAfter(60), ("ConnectionError", "503")),
        (Fail, ("ConnectionError", "503")),
        (lambda: RetryAfter(60, "busy"), ("RetryAfter", "busy")),
    ],
)
@pytest.mark.parametrize("is_explicit", [True, False])
def test_a_bare_retry_after_or_fail_records_its_cause(jobs, raised, recorded, is_explicit):
    @jobs.task
    def call() -> None:
        try:
            raise ConnectionError("503")
        except ConnectionError as error:
            if is_explicit:
                raise raised() from error
            raise raised()  # noqa: B904

    handle = call.enqueue()
    jobs.worker().run(until_idle=True)
    [error] = handle.get().errors
    assert (error.type, error.message) == recorded
    assert handle.get().state == ("failed" if raised is Fail else "scheduled")


@pytest.mark.only("postgresql")
def test_on_does_not_judge_a_failure_before_the_handler_or_at_its_commit(jobs, url, sql):
    sql("CREATE TABLE ledger (entry integer UNIQUE DEFERRABLE INITIALLY DEFERRED)")

    def service():
        if current_job().attempt == 1:
            raise OSError

    pool = ConnectionPool(url, min_size=1, open=False)

    @jobs.task(retry=Retry(delay=0, on=KeyError))
    def book(_=Inject(service), db=Transaction(pool)) -> None:
        for _ in range(4 - current_job().attempt):
            db.execute("INSERT INTO ledger VALUES (1)")

    handle = book.enqueue()
    with pool:
        jobs.worker().run(until_idle=True)
    assert [each.type for each in handle.get().errors] == ["OSError", "UniqueViolation"]
    assert sql("SELECT entry FROM ledger") == [(1,)]
