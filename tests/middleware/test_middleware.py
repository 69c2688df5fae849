"""What runs around a handler, the middleware that comes with Skiplock, and `on_enqueue`."""

import asyncio
import logging
import threading
import time
from collections import Counter
from contextlib import asynccontextmanager, contextmanager, nullcontext
from contextvars import ContextVar
from itertools import pairwise

import pytest

from skiplock import (
    Cancel,
    Fail,
    Inject,
    InvalidOption,
    Job,
    JobCancelled,
    Retry,
    Router,
    Skiplock,
    Snooze,
    Transaction,
    Unique,
    UsageError,
    current_job,
    current_jobs,
    events,
)
from skiplock.middleware import CircuitBreaker, Filter, LogContext, RateLimit
from skiplock.testing import Kit
from tests.support.waiting import until

ONCE = Retry(1)
NO_RETRY_YET = Retry(2, delay=3600, max_delay=3600)
HOUR = 3600


@pytest.fixture(params=["def", "async def"])
def styled(request):
    """Makes a handler of either kind from a function of a job."""

    def make(function):
        async def on_loop(job):
            await asyncio.sleep(0)
            return function(job)

        return on_loop if request.param == "async def" else lambda job: function(job)

    return make


def drain(app, **options):
    worker = app.worker(**options)
    worker.run(until_idle=True)
    return Counter({word: n for word, n in worker.counts.items() if word != "handed back"})


def send_all(jobs, queue, values, **options):
    return jobs.enqueue_many(jobs.prepare(queue, value, **options) for value in values)


def ending(handle):
    job = handle.get()
    return job.state, *(error.type for error in job.errors)


def layer(trail, name, form):
    """Middleware that notes its entry and its exit, in one of the four forms that it may take."""

    def plain():
        trail.append(name)
        yield
        trail.append(f"/{name}")

    async def on_loop():
        trail.append(name)
        yield
        trail.append(f"/{name}")

    return [plain, on_loop, lambda: contextmanager(plain)(), asynccontextmanager(on_loop)][form]


@pytest.mark.pgmq("mail")
def test_a_job_runs_inside_the_apps_the_queues_the_routers_and_the_tasks(jobs):
    trail = []
    order = ["app 1", "app 2", "queue 1", "queue 2", "router", "task 1", "task 2", "service"]
    made = [layer(trail, name, place % 4) for place, name in enumerate(order)]
    router = Router(middleware=made[4:5], queue="mail")

    @router.task(middleware=made[5:7])
    def on_thread(service=Inject(made[7])) -> None:
        trail.append("handler")

    @router.task(middleware=made[5:7])
    async def on_loop(service=Inject(made[7])) -> None:
        trail.append("handler")

    elsewhere = jobs.task(lambda: trail.append("handler"), name="elsewhere")
    jobs.include(router)
    jobs.queue("mail", middleware=made[2:4])
    assert [jobs.middleware(each) for each in made[:2]] == made[:2]

    with jobs.worker():
        for task, names in [
            (on_thread, order),
            (on_loop, order),
            (on_loop.using(queue="default"), order[:2] + order[4:]),
            (elsewhere, order[:2]),
            (elsewhere.using(queue="mail"), order[:4]),
        ]:
            task.enqueue().result(30)
            assert trail == [*names, "handler", *(f"/{name}" for name in reversed(names))]
            trail.clear()


def test_middleware_wraps_a_batch_once_and_takes_services(jobs, styled):
    trail = []

    def note(prefix=Inject(lambda: "batch")):
        trail.append((prefix, [job.data for job in current_jobs()]))
        yield

    own = [note, layer(trail, "async", 1)]
    jobs.handler("numbers", batch_size=9, middleware=own)(styled(lambda b: trail.append(len(b))))
    send_all(jobs, "numbers", range(3))
    drain(jobs)
    assert trail == [("batch", [0, 1, 2]), "async", 3, "/async"]


@pytest.mark.parametrize("form", ["plain", "async"])
def test_middleware_can_change_an_error_but_not_save_the_attempt(jobs, styled, form):
    reached, caught = [], []

    def plain():
        job = current_job()
        if job.data == "raise first":
            raise KeyError
        if job.data == "succeed first":
            job.succeed("cached")
        if job.data == "fail first":
            job.fail(Fail())
        try:
            yield
        except OSError:
            caught.append(job.data)
            if job.data != "swallow":
                raise {"fail": Fail(), "snooze": Snooze(HOUR)}[job.data] from None

    async def on_loop():
        with contextmanager(plain)():
            yield

    def receive(job):
        reached.append(job.data)
        raise OSError

    own = [plain if form == "plain" else on_loop]
    jobs.handler("work", middleware=own, retry=NO_RETRY_YET)(styled(receive))
    expected = {
        "swallow": ("scheduled", "OSError"),
        "fail": ("failed", "Fail"),
        "snooze": ("scheduled",),
        "raise first": ("scheduled", "KeyError"),
        "fail first": ("failed", "Fail"),
        "succeed first": ("completed",),
    }
    handles = send_all(jobs, "work", expected)
    drain(jobs)
    assert dict(zip(expected, map(ending, handles), strict=True)) == expected
    assert sorted(reached) == sorted(caught) == ["fail", "snooze", "swallow"]
    assert handles[-1].result(0) == "cached"


def test_context_variables_reach_the_handler_from_where_it_runs_and_no_other_job(jobs):
    marks = ContextVar("marks", default="")

    @jobs.middleware
    def plain():
        marks.set(marks.get() + "plain")
        yield

    @jobs.middleware
    async def on_loop():
        marks.set(marks.get() + " async")
        yield

    @jobs.task
    async def read() -> str:
        return marks.get()

    on_thread = jobs.task(lambda: marks.get(), name="on_thread")
    handles = jobs.enqueue_many(each.prepare() for each in (read, read, on_thread, on_thread))
    drain(jobs, concurrency=1)
    assert [each.result(0) for each in handles] == ["plain async"] * 2 + ["plain"] * 2


def test_a_job_that_times_out_in_middleware_does_not_reach_its_handler(jobs):
    reached = []

    def dawdle():
        until(lambda: current_job().cancelled)
        yield

    async def hang():
        await asyncio.Event().wait()
        yield

    @jobs.task(middleware=[hang], timeout=0.05, retry=ONCE)
    async def on_loop() -> None:
        reached.append(1)

    @jobs.task(middleware=[dawdle], timeout=0.05, retry=ONCE)
    def on_thread() -> None:
        reached.append(1)

    handles = [on_loop.enqueue(), on_thread.enqueue()]
    drain(jobs)
    assert (list(map(ending, handles)), reached) == ([("failed", "JobTimeout")] * 2, [])


@pytest.mark.parametrize("why", ["stop", "timeout"])
def test_middleware_does_not_take_a_transaction_that_was_rolled_back_for_a_success(
    make_app, kind, why
):
    # Only one transaction can be open: SQLite has one write lock, and the others one connection.
    jobs = make_app() if kind == "sqlite" else make_app(pool_size=1)
    entered, succeeded, go_on = [], [], threading.Event()

    def remember():
        entered.append(job_id := current_job().id)
        try:
            yield
        except Exception as error:
            current_job().fail(error)
            raise
        succeeded.append(job_id)

    @jobs.task(middleware=[remember], timeout=0.1 if why == "timeout" else 30, retry=NO_RETRY_YET)
    def charge(db=Transaction()) -> None:
        assert go_on.wait(20)

    handles = [charge.enqueue(), charge.enqueue()]
    with jobs.worker() as worker:
        until(lambda: len(entered) == 2)  # One has its transaction, and the other waits for it.
        if why == "stop":
            worker.stop()
        time.sleep(0.5)
        go_on.set()
    completed = [handle.id for handle in handles if handle.get().state == "completed"]
    assert succeeded == completed
    assert len(completed) < 2
    if why == "stop":  # The one that never started is charged nothing.
        assert [handle.get().errors for handle in handles] == [[], []]


@pytest.mark.parametrize("db", [None, Transaction()], ids=["alone", "in a transaction"])
def test_the_time_of_middleware_is_on_the_clock_that_the_timeout_reads(jobs, db):
    jobs.on(events.Completed, (completed := []).append)

    async def dawdle():
        await asyncio.sleep(0.2)
        yield

    @jobs.task(middleware=[dawdle])
    async def quick(db=db) -> None:
        pass

    quick.enqueue()
    drain(jobs)
    assert completed[0].took > 0.19


@pytest.mark.slow_except("sqlite")
def test_middleware_runs_in_the_child_process(jobs, fleet):
    texts = [{"text": "wanted"}, {"text": "unwanted"}]
    wanted, unwanted = send_all(jobs, "default", texts, task="surrounded")
    process = fleet.worker("--concurrency", 1, app="tests.support.apps.child_processes")
    seen = wanted.result(30)
    assert seen["entered"] == [seen["pid"]] != [process.pid]
    assert seen["logged"] == wanted.id
    with pytest.raises(JobCancelled):
        unwanted.result(30)


def test_wrong_middleware_is_refused_before_any_job_runs(jobs):
    for mistake, why in [
        (lambda: jobs.middleware("trace"), "middleware"),
        (lambda: jobs.queue("mail", middleware=nullcontext), "middleware"),
        (lambda: Filter(True), "Filter"),
        (lambda: RateLimit(0), "count"),
        (lambda: CircuitBreaker(failures=0), "failures"),
        (lambda: CircuitBreaker(on=OSError()), "exception class"),
    ]:
        with pytest.raises(InvalidOption, match=why):
            mistake()
    handle = jobs.task(lambda: None, name="nothing", middleware=[lambda job: None]).enqueue()
    with pytest.raises(InvalidOption, match="`job`"):
        drain(jobs)
    assert ending(handle) == ("ready",)


@pytest.mark.parametrize("counter", [RateLimit(1), CircuitBreaker()], ids=["rate", "breaker"])
def test_middleware_that_counts_is_refused_for_a_child_process(jobs, counter, monkeypatch):
    monkeypatch.setitem(globals(), "importable", jobs)
    jobs.task(lambda: None, name="apart", executor="process")
    jobs.middleware(counter)
    with pytest.raises(UsageError, match=f"{type(counter).__name__} cannot keep one count"):
        drain(jobs)


@pytest.mark.parametrize("batch_size", [None, 3])
def test_filters_cancel_what_either_of_them_does_not_want(jobs, styled, batch_size):
    reached = []

    async def is_small(job):
        return job.data < 6

    def receive(given):
        reached.append([job.data for job in (given if batch_size else [given])])

    own = [Filter(lambda job: job.data % 2 == 0), Filter(is_small)]
    jobs.handler("numbers", batch_size=batch_size, middleware=own)(styled(receive))
    handles = send_all(jobs, "numbers", range(9))
    assert drain(jobs) == {"completed": 3, "cancelled": 6}
    assert sorted(reached) == ([[0, 2], [4]] if batch_size else [[0], [2], [4]])
    assert [n for n, each in enumerate(handles) if ending(each) == ("completed",)] == [0, 2, 4]


def test_a_filter_that_forgets_to_return_cancels_nothing(jobs):
    jobs.handler("work", middleware=[Filter(lambda job: None)], retry=NO_RETRY_YET)(lambda job: 1)
    handle = jobs.send("work", None)
    drain(jobs)
    assert ending(handle) == ("scheduled", "InvalidOption")


@pytest.mark.pgmq("entries")
def test_a_filtered_batch_commits_the_rest_in_its_transaction(jobs, sql):
    sql("CREATE TABLE ledger (entry INTEGER)")
    committed = []

    def outside():
        yield
        committed.extend(entry for (entry,) in sql("SELECT entry FROM ledger ORDER BY entry"))

    own = [outside, Filter(lambda job: job.data % 2 == 0)]

    @jobs.handler("entries", batch_size=9, middleware=own, retry=Retry(2, delay=0))
    def book(batch: list[Job[int]], db=Transaction()) -> None:
        for job in batch:
            db.execute("INSERT INTO ledger VALUES (%s)", [job.data])
        if batch[0].attempt == 1:
            raise OSError

    handles = send_all(jobs, "entries", [0, 1, "not a number", 2])
    drain(jobs, concurrency=1)
    assert committed[-2:] == [0, 2]
    assert sql("SELECT COUNT(*) FROM ledger") == [(2,)]
    assert list(map(ending, handles)) == [
        ("completed", "OSError"),
        ("cancelled",),
        ("failed", "InvalidPayload"),
        ("completed", "OSError"),
    ]


@pytest.mark.slow_except("sqlite")
def test_a_rate_limit_spaces_calls_and_a_wait_costs_no_attempt_or_timeout(jobs, styled):
    starts = []
    options = {"middleware": [RateLimit(2, per=0.3)], "retry": ONCE, "timeout": 0.5}
    jobs.handler("calls", **options)(styled(lambda job: starts.append(time.monotonic())))
    send_all(jobs, "calls", range(7))
    began = time.monotonic()
    counts = drain(jobs)
    assert (counts["completed"], counts["failed"]) == (7, 0)
    assert all(at - began >= n // 2 * 0.3 for n, at in enumerate(sorted(starts)))


@pytest.mark.pgmq("limited")
def test_a_queue_past_its_rate_is_left_ready_for_others_without_churn(jobs):
    jobs.queue("limited", middleware=[RateLimit(2, per=HOUR)])
    limited = jobs.task(lambda: None, name="limited", queue="limited", retry=ONCE)
    free = jobs.task(lambda: None, name="free")
    jobs.enqueue_many(limited.prepare() for _ in range(10))
    for done in (2, 4):  # Each worker has a count of its own.
        with jobs.worker(concurrency=4) as worker:
            until(lambda: worker.counts["snoozed"] and worker.counts["completed"] == 2)
            for _ in range(8):
                free.enqueue().result(30)
        assert worker.counts["snoozed"] <= 20
        left = [(job.state, job.errors) for job in jobs.where(queue="limited", state="waiting")]
        assert left == [("ready", [])] * (10 - done)


def test_tasks_share_a_rate_limit_and_the_queues_other_tasks_go_on(jobs):
    shared = [RateLimit(3, per=HOUR)]
    tasks = [jobs.task(lambda: None, name=name, middleware=shared, retry=ONCE) for name in "ab"]
    free = jobs.task(lambda: None, name="free")
    jobs.enqueue_many(each.prepare() for each in tasks * 4 + [free] * 4)
    assert drain(jobs, concurrency=1) == {"completed": 3 + 4, "snoozed": 5}
    assert [(j.state, j.errors) for j in jobs.where(state="waiting")] == [("scheduled", [])] * 5


def test_a_backlog_whose_turns_are_near_does_not_starve_the_queues_other_tasks(jobs):
    ran = []

    @jobs.task(middleware=[RateLimit(10, per=0.5)])
    async def limited() -> None:
        ran.append("limited")

    free = jobs.task(lambda: ran.append("free"), name="free")
    jobs.enqueue_many([limited.prepare()] * 100 + [free.prepare()])
    with jobs.worker(concurrency=8):
        until(lambda: "free" in ran or len(ran) >= 60)
    assert "free" in ran[:60]


def test_a_task_is_snoozed_until_its_turn(jobs):
    limited = jobs.task(lambda: None, name="limited", middleware=[RateLimit(1, per=HOUR)])
    jobs.task(lambda: None, name="free")
    jobs.enqueue_many([limited.prepare(), limited.prepare()])
    drain(jobs)
    [held] = jobs.where(state="scheduled")
    assert HOUR - 60 < (held.run_at - held.created_at).total_seconds() < HOUR + 60


def test_a_batch_is_one_call_of_a_rate_limit(jobs):
    jobs.handler("numbers", batch_size=5, middleware=[RateLimit(2, per=HOUR)])(lambda batch: None)
    send_all(jobs, "numbers", range(15))
    with jobs.worker() as worker:
        until(lambda: worker.counts.total() >= 15)
    assert worker.counts["completed"] == 10


def test_a_stop_does_not_fail_a_job_of_one_attempt_that_waits_for_its_turn(jobs):
    def stop_at_second():
        if current_job().data == 1:
            current_job().worker.stop(hurry=True)
        yield

    @jobs.handler("calls", middleware=[stop_at_second, RateLimit(1, per=0.95)], retry=ONCE)
    async def call(job) -> None:
        pass

    _, second = send_all(jobs, "calls", range(2))
    jobs.worker(concurrency=1).run()
    assert ending(second) in [("ready",), ("completed",)]  # On a slow machine, its turn may come.


def calls_made(jobs, breaker, steps, **options):
    """Run a job for each step in turn, and return how many of them reached the handler."""
    reached = []

    @jobs.task(middleware=[breaker], retry=NO_RETRY_YET, **options)
    async def call(place: int) -> None:
        reached.append(place)
        if isinstance(step := steps[place], BaseException):
            raise step
        if step and (waiting := step()):
            await waiting

    jobs.task(lambda: None, name="other")
    jobs.enqueue_many(call.prepare(place) for place in range(len(steps)))
    drain(jobs, concurrency=1)
    assert not any(job.errors for job in jobs.where() if job.data["place"] not in reached)
    return len(reached)


class Declined(Fail):
    pass


@pytest.mark.slow_except("sqlite")
@pytest.mark.parametrize(
    ("on", "steps", "made"),
    [
        (Exception, [OSError(), None, OSError(), OSError(), None], 4),
        (Exception, [Fail(), Cancel(), Snooze(HOUR), Fail(), None], 5),
        (Exception, [OSError(), Fail(), OSError(), None], 3),
        (OSError, [KeyError(), KeyError(), ConnectionError(), OSError(), None], 4),
        ((OSError, Fail), [Fail(), OSError(), None], 2),
        (Fail, [Declined(), Declined(), None], 2),
        (Exception, [lambda: current_job().fail(OSError())] * 2 + [None], 2),
    ],
    ids=["in a row", "verdicts", "between", "on", "named", "named parent", "fail()"],
)
def test_a_breaker_opens_after_failures_of_its_kinds_in_a_row(jobs, on, steps, made):
    assert calls_made(jobs, CircuitBreaker(2, HOUR, on), steps) == made


def test_a_breaker_counts_timeouts_whatever_it_is_on(jobs):
    steps = [lambda: asyncio.Event().wait()] * 2 + [None]
    assert calls_made(jobs, CircuitBreaker(2, HOUR, KeyError), steps, timeout=0.2) == 2


def test_a_breaker_counts_the_timeout_of_a_thread_that_has_not_returned(jobs):
    gate, timed_out, reached = threading.Event(), threading.Event(), []

    @jobs.task(middleware=[CircuitBreaker(1, HOUR)], retry=NO_RETRY_YET)
    def call(hangs: bool) -> None:
        reached.append(hangs)
        if hangs:
            until(lambda: current_job().cancelled)
            timed_out.set()
            gate.wait(30)

    with jobs.worker() as worker:
        call.using(timeout=0.2).enqueue(True)
        assert timed_out.wait(30)
        call.enqueue(False)
        until(lambda: worker.counts["completed"] or worker.counts["snoozed"])
        gate.set()
    assert reached == [True]


@pytest.mark.pgmq("calls")
def test_an_open_breaker_leaves_its_queue_ready_and_other_queues_go_on(jobs):
    @jobs.handler("calls", middleware=[CircuitBreaker(3, HOUR)], retry=NO_RETRY_YET)
    def call(job) -> None:
        raise OSError

    free = jobs.task(lambda: None, name="free")
    send_all(jobs, "calls", range(10))
    with jobs.worker(concurrency=1) as worker:
        until(lambda: worker.counts["snoozed"])
        for _ in range(8):
            free.enqueue().result(30)
    assert worker.counts["retried"] == 3
    assert worker.counts["snoozed"] <= 14
    assert [job.errors for job in jobs.where(queue="calls", state="ready")] == [[]] * 7


def test_a_breaker_tries_one_call_after_each_recovery_and_closes_when_one_succeeds(jobs, caplog):
    caplog.set_level(logging.INFO, "skiplock")
    trail, together = [], asyncio.Barrier(4)

    @jobs.handler("calls", middleware=[CircuitBreaker(1, 0.15)], retry=NO_RETRY_YET)
    async def call(job) -> None:
        trail.append(time.monotonic())
        if (number := len(trail)) > 3:
            await asyncio.wait_for(together.wait(), 30)
            return
        await asyncio.sleep(0.05)
        assert len(trail) == number
        if number < 3:
            raise OSError

    first = jobs.send("calls", None)
    with jobs.worker() as worker:
        until(lambda: first.get().errors)
        send_all(jobs, "calls", range(6))
        until(lambda: worker.counts["completed"] + worker.counts["retried"] == 7)
    assert [e.type for job in jobs.where() for e in job.errors] == ["OSError"] * 2
    assert all(later - earlier >= 0.15 for earlier, later in pairwise(trail[:3]))
    assert (caplog.text.count("is open for 0.15 s"), caplog.text.count("has closed")) == (2, 1)


def test_a_success_that_began_before_a_breaker_opened_does_not_close_it(jobs):
    began, gate, reached = threading.Event(), threading.Event(), []

    @jobs.handler("calls", middleware=[CircuitBreaker(1, HOUR)], retry=ONCE)
    def call(job: Job[str]) -> None:
        reached.append(job.data)
        if job.data == "bad":
            began.wait(30)
            raise OSError
        began.set()
        gate.wait(30)

    slow, _ = send_all(jobs, "calls", ["slow", "bad"])
    with jobs.worker() as worker:
        until(lambda: worker.counts["failed"])
        gate.set()
        slow.result(30)
        jobs.send("calls", "late")
        until(lambda: worker.counts.total() >= 3)
    assert "late" not in reached


def test_jobs_that_are_held_back_do_not_count_towards_max_jobs(jobs):
    """A worker that retired for them would be replaced by one with a new count."""
    limited = jobs.task(lambda: None, name="limited", middleware=[RateLimit(1, per=HOUR)])
    free = jobs.task(lambda: None, name="free")
    jobs.enqueue_many(limited.prepare() for _ in range(10))
    with jobs.worker(max_jobs=5) as worker:
        until(lambda: worker.counts.total() >= 5)
        assert not worker.wait(0.35)
        free.enqueue().result(30)


def test_log_records_carry_the_job_that_made_them(jobs, styled, caplog):
    logger = logging.getLogger("shop")
    jobs.middleware(LogContext(trace="traceparent"))
    jobs.handler("single", retry=Retry(2, delay=0))(
        styled(lambda job: logger.warning("%s", job.data) or 1 / (job.attempt - 1))
    )
    jobs.handler("batch", batch_size=5)(styled(lambda batch: logger.warning("batch")))
    traced = jobs.send("single", "traced", task="label", headers={"traceparent": "00-ab"})
    bare = jobs.send("single", "bare")
    jobs.send("batch", None, headers={"traceparent": "00-cd"})
    drain(jobs)
    logger.warning("outside")

    fields = ("id", "task", "queue", "attempt", "trace")
    assert {
        (record.getMessage(), *(getattr(record, f"skiplock_{field}") for field in fields))
        for record in caplog.records
        if record.name == "shop"
    } == {
        *(("traced", traced.id, "label", "single", attempt, "00-ab") for attempt in (1, 2)),
        *(("bare", bare.id, None, "single", attempt, None) for attempt in (1, 2)),
        ("batch", None, None, "batch", None, None),
        ("outside", None, None, None, None, None),
    }


@pytest.mark.pgmq("mail")
def test_on_enqueue_runs_in_the_callers_context_for_each_way_of_storing(jobs):
    request = ContextVar("request")
    jobs.on_enqueue(lambda call: {"request": request.get()})
    echo = jobs.task(lambda way: None, name="echo")
    jobs.queue("mail").subscribe("news")

    def data(way):
        request.set(way)
        return {"way": way}

    async def store_async():
        await echo.aenqueue(**data("aenqueue"))
        await jobs.asend("mail", data("asend"))
        await jobs.aenqueue_many([echo.prepare(**data("aenqueue_many"))])
        await jobs.apublish("news", data("apublish"))
        await (await echo.aenqueue("draft")).areplace(echo.prepare(**data("areplace")))
        async with jobs.sink() as sink:
            await sink.apush(echo.prepare(**data("apush")))

    asyncio.run(store_async())
    echo.enqueue(**data("enqueue"))
    jobs.send("mail", data("send"))
    jobs.enqueue_many([echo.prepare(**data("enqueue_many"))])
    jobs.publish("news", data("publish"))
    echo.enqueue("draft").replace(echo.prepare(**data("replace")))
    with jobs.sink() as sink:
        sink.push(echo.prepare(**data("first push")))
        sink.push(echo.prepare(**data("second push")))
    found = list(jobs.where())
    assert len(found) == 13
    assert [job.headers for job in found] == [{"request": job.data["way"]} for job in found]


def test_a_hook_sees_the_call_whose_own_headers_win_and_which_it_leaves_unchanged(jobs):
    seen = []
    jobs.on_enqueue(lambda call: seen.append((call.queue, call.task, call.topic, call.headers)))
    jobs.on_enqueue(lambda call: {"a": "hook", "b": str(len(seen))})
    jobs.queue("mail").subscribe("news")
    call = jobs.prepare("work", 1, task="label", headers={"a": "own"})
    handles = jobs.enqueue_many([call, call]) + jobs.publish("news", 1)
    assert seen == [("work", "label", None, {"a": "own"})] * 2 + [("", None, "news", {})]
    handles += [jobs.send("work", 1, unique=Unique("key", replace=True)) for _ in range(2)][1:]
    assert [tuple(each.get().headers.values()) for each in handles] == [
        ("own", "1"),
        ("own", "2"),
        ("hook", "3"),
        ("hook", "5"),
    ]


def test_nothing_is_stored_when_a_hook_raises_or_returns_what_is_not_headers(jobs):
    answers = {"good": None, "list": ["a"], "number": {"a": 1}, "huge": {"a": "x" * 17_000}}
    jobs.on_enqueue(lambda call: answers[call.queue])
    for queue in ("unknown", "list", "number", "huge"):
        with pytest.raises(InvalidOption if queue in answers else KeyError):
            jobs.enqueue_many([jobs.prepare("good", 1), jobs.prepare(queue, 1)])
    assert jobs.where().count() == 0
    with pytest.raises(InvalidOption, match="a plain function"):
        jobs.on_enqueue(asyncio.sleep)


def test_no_hook_runs_for_a_schedule(url):
    app, seen = Skiplock(url), []
    app.on_enqueue(seen.append)
    call = app.task(lambda: None, name="tick").prepare()
    app.schedule("declared", HOUR, call)
    with Kit(app, url=url) as kit:
        app.schedules.set("set", HOUR, call)
        assert kit.run_for(HOUR)["completed"] >= 2
    assert seen == []
