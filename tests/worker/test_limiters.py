"""Limiters under a worker: every way in which a job can be made passes them."""

import asyncio
import threading
import time
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal

import pytest

from skiplock import (
    Batch,
    InvalidOption,
    Job,
    Rate,
    Retry,
    Router,
    Skiplock,
    Snooze,
    Transaction,
    UsageError,
    codecs,
)
from skiplock.worker.execution.transactions import Transactions
from tests.support.waiting import until

HOUR = 3600


@dataclass
class Doc:
    tenant: int
    words: int = 1


def drain(jobs, **options):
    jobs.worker(**options).run(until_idle=True)


def used(limiter):
    return {each.key: each.used for each in limiter.stats().keys}


def test_three_tasks_in_two_queues_reach_their_limits_and_no_job_is_claimed_twice(jobs):
    vendor = jobs.limiter("vendor", concurrency=3)
    customer = jobs.limiter("customer", concurrency=2).use(key=lambda name: name)
    running, most = Counter(), Counter()

    async def call(name: str) -> None:
        running.update(["vendor", name])
        most.update(running - most)
        await asyncio.sleep(0.02)
        running.subtract(["vendor", name])

    tasks = [
        jobs.task(call, name=f"task{n}", queue=queue, limiters=[vendor, customer])
        for n, queue in enumerate("qqr")
    ]
    jobs.enqueue_many(task.prepare(name) for name in "aaabb" for task in tasks)
    worker = jobs.worker()
    worker.run(until_idle=True)
    assert (most["vendor"], most["a"], worker.counts) == (3, 2, {"completed": 15})


def test_after_a_pause_from_a_handler_no_job_starts_until_it_ends(jobs):
    vendor = jobs.limiter("vendor", concurrency=1)
    starts = []

    @jobs.task(limiters=[vendor])
    async def ask() -> None:
        starts.append(time.monotonic())
        if len(starts) == 1:
            await vendor.apause(0.4)
            raise Snooze(0)

    jobs.enqueue_many([ask.prepare()] * 5)
    drain(jobs)
    assert (len(starts), starts[1] - starts[0] >= 0.4) == (6, True)


def test_a_worker_goes_on_when_its_queues_pause_ends(jobs):
    task = jobs.task(lambda: time.monotonic(), name="work")
    with jobs.worker(lease=1):
        began = time.monotonic()
        jobs.queue("default").pause(0.4)
        assert task.enqueue().result(30) - began >= 0.4


def test_a_worker_until_idle_waits_for_a_rate_but_not_for_an_endless_pause(jobs):
    customer = jobs.limiter("customer", rate=Rate(1, per=0.2))
    task = jobs.task(lambda name: None, name="work", limiters=[customer.use(key=lambda name: name)])
    customer.pause(key="b")
    handles = jobs.enqueue_many(map(task.prepare, "aab"))
    drain(jobs)
    assert [each.get().state for each in handles] == ["completed", "completed", "blocked"]


def test_a_slot_that_another_worker_frees_is_taken(jobs):
    vendor = jobs.limiter("vendor", concurrency=1)
    task = jobs.task(lambda: 1, name="work", limiters=[vendor])
    jobs.send("other", 0, limiters=[vendor])
    [claim] = jobs.queue("other").fetch()
    with jobs.worker(poll_interval=300):
        handle = task.enqueue()
        until(lambda: handle.get().state == "blocked")
        claim.complete()
        assert handle.result(30) == 1


@pytest.mark.parametrize("how", ["by name", "from elsewhere", "sql", "moved", "older", "published"])
def test_a_job_is_counted_once_however_it_was_stored(jobs, make_app, sql, table, how):
    jobs.queue("q", rate=Rate(2 if how in ("sql", "older") else 1, per=HOUR))
    tokens = jobs.limiter("tokens", rate=Rate(10, per=HOUR))
    if how == "published":
        use = tokens.use(key=lambda doc: doc.tenant, cost=lambda doc: doc.words)

        @jobs.handler("q", limiters=[use])
        def index(job: Job[Doc]) -> None: ...

        jobs.queue("q").subscribe("docs")
        jobs.publish("docs", {"tenant": 7, "words": 3})
    else:
        use = tokens.use(key=lambda doc: doc.tenant, cost=lambda doc, more: doc.words + more)

        @jobs.task(queue="q", limiters=[use])
        def index(doc: Doc, more: int = 2) -> None: ...

    jobs.stats()
    data, elsewhere = {"doc": {"tenant": 7}}, make_app()
    if how == "sql":
        payload = '{"doc": {"tenant": 7}}'
        sql(f"INSERT INTO {table('job')} (queue, task, payload) VALUES ('q', 'index', '{payload}')")
    elif how == "moved":
        index.using(queue="moved").enqueue(Doc(7))
    elif how == "older":
        elsewhere.task(lambda doc: None, name="index", queue="q").enqueue({"tenant": 7})
    elif how != "published":
        (jobs if how == "by name" else elsewhere).send("q", data, task="index")
    tokens.pause(key=7)
    drain(jobs)
    assert [job.state for job in jobs.where().find()] == ["blocked"]
    tokens.resume()
    drain(jobs)
    assert ([job.state for job in jobs.where().find()], used(tokens)) == (["completed"], {"7": 3})


def test_a_batch_counts_each_of_its_jobs(jobs):
    vendor = jobs.limiter("vendor", concurrency=3)
    sizes = []

    @jobs.handler("q", batch_size=10, limiters=[vendor])
    def work(batch: list[Job[int]]) -> None:
        sizes.append(len(batch))

    jobs.enqueue_many(jobs.prepare("q", number) for number in range(7))
    drain(jobs)
    assert sizes == [3, 3, 1]


def test_retries_and_scheduled_jobs_are_counted(jobs):
    vendor = jobs.limiter("vendor", rate=Rate(5, per=HOUR))

    @jobs.task(limiters=[vendor.use(cost=2)], retry=Retry(9, delay=0))
    def flaky() -> None:
        raise OSError

    jobs.schedule("often", 1, flaky.prepare(), overlap="skip")
    with jobs.worker():
        [job] = until(lambda: jobs.where(state="blocked").find())
    assert (len(job.errors), used(vendor)) == (2, {None: 4})


def test_groups_keys_and_costs_can_come_from_a_parents_output(jobs):
    jobs.queue("q", group_rate=Rate(1, per=HOUR), rate=Rate(3, per=HOUR))
    tokens = jobs.limiter("tokens", rate=Rate(100, per=HOUR))
    calls = jobs.limiter("calls", rate=Rate(100, per=HOUR))
    use = tokens.use(key=lambda doc: doc.tenant, cost=lambda doc: doc.words)

    @jobs.task(codec=codecs.Encrypted(keys=[b"k" * 32]))
    def load(tenant: int) -> Doc:
        return Doc(tenant, 10 * tenant)

    @jobs.task(queue="q", group=lambda doc: doc.tenant, limiters=[use, calls])
    def summarise(doc: Doc) -> int:
        return doc.words

    steps = [summarise.prepare(load.prepare(tenant).output) for tenant in (1, 2)]
    steps.append(summarise.using(group="own").prepare(load.prepare(3).output))
    workflow = jobs.enqueue_workflow(Batch(steps))
    drain(jobs)
    assert workflow.result(0) == [10, 20, 30]
    assert [job.group for job in jobs.where(queue="q").find()] == ["1", "2", "own"]
    assert (used(tokens), used(calls)) == ({"1": 10, "2": 20, "3": 30}, {None: 3})


@pytest.mark.only("postgresql")
@pytest.mark.parametrize("source", [None, "pgmq"])
def test_a_group_from_a_parents_output_needs_no_limits(jobs, source):
    jobs.queue("q", **{"source": source} if source else {})
    load = jobs.task(lambda: 7, name="load")
    bill = jobs.task(lambda tenant: 1, name="bill", queue="q", group=lambda tenant: tenant)
    workflow = jobs.enqueue_workflow(bill.prepare(load.prepare().output))
    with jobs.worker():
        assert workflow.result(30) == 1
    assert [job.group for job in jobs.where(queue="q").find()] == ["7"]


def test_a_job_that_continues_as_a_workflow_pays_once(jobs):
    vendor = jobs.limiter("vendor", rate=Rate(1, per=HOUR))
    child = jobs.task(lambda: 5, name="child")
    handle = jobs.task(lambda: child.prepare().output, name="parent", limiters=[vendor]).enqueue()
    drain(jobs)
    assert handle.result(0) == 5


@pytest.mark.parametrize(
    ("data", "error", "attempts"),
    [
        ({"cost": -1}, "InvalidOption", 1),
        ({"cost": 11}, "InvalidOption", 1),
        ({"cost": "x"}, "InvalidPayload", 1),
        ({"cost": 0}, "ZeroDivisionError", 2),
    ],
)
@pytest.mark.only("sqlite")
def test_a_job_whose_cost_cannot_be_derived_fails_and_never_runs(
    jobs, make_app, data, error, attempts
):
    tokens = jobs.limiter("tokens", rate=Rate(10, per=HOUR))
    ran = threading.Event()

    @jobs.task(limiters=[tokens.use(cost=lambda cost: cost * cost / cost)], retry=Retry(2, delay=0))
    def work(cost: int) -> None:
        ran.set()

    handle = make_app().send("default", data, task="work")
    drain(jobs)
    job = handle.get()
    assert (job.state, [each.type for each in job.errors]) == ("failed", [error] * attempts)
    assert not ran.is_set()


@pytest.mark.only("sqlite")
def test_a_router_a_task_and_a_job_each_add_limiters(jobs):
    router, unused = Router(), Router()
    vendor = unused.limiter("vendor", rate=Rate(99, per=HOUR))
    tokens, extra = (router.limiter(name, rate=Rate(99, per=HOUR)) for name in ("tokens", "extra"))
    inner = Router(limiters=[vendor, tokens])
    task = inner.task(lambda: None, name="work", limiters=[tokens.use(cost=5)])
    with pytest.raises(UsageError, match="not in an app"):
        tokens.pause(1)
    router.include(inner)
    jobs.include(router)
    task.enqueue()
    task.using(limiters=[extra, tokens.use(cost=Decimal("0.5"))]).enqueue()
    drain(jobs)
    found = {each.name: each.used for each in jobs.limiter_stats()}
    assert found == {"extra": 1, "tokens": 5.5, "vendor": 2}


def test_during_a_deploy_the_stricter_declaration_holds(jobs, make_app):
    old, new = (
        jobs.limiter("vendor", concurrency=1),
        (app := make_app()).limiter("vendor", concurrency=5),
    )
    jobs.task(lambda: None, name="work", limiters=[old])
    app.task(lambda: None, name="work", limiters=[new])
    with jobs.worker(lease=1) as first, app.worker(lease=1):
        until(lambda: len(jobs.workers()) == 2)
        assert make_app().limiter("vendor").stats().concurrency == {"*": 1}
        first.stop()
        until(lambda: make_app().limiter("vendor").stats().concurrency == {"*": 5})


@pytest.fixture
def app():
    return Skiplock("postgresql://localhost/unused")


async def async_key(text):
    return text


@pytest.mark.parametrize(
    ("declare", "words"),
    [
        (lambda app, _: app.limiter("x", rate=10), "limiter 'x': rate must be a Rate"),
        (lambda app, _: app.limiter("x", concurrency=0), "concurrency must be a whole number"),
        (lambda app, _: app.limiter("x", cost=1), r"goes in a limiter's use\("),
        (lambda app, _: app.limiter("a b", concurrency=1), "without spaces"),
        (lambda app, _: app.limiter("llm", concurrency=2), "already declared"),
        (lambda app, llm: app.queue("q", limiters=[llm]), "goes on a task"),
        (lambda app, llm: app.task(len, limiters=llm), "must be a list"),
        (lambda app, _: app.task(len, limiters=["llm"]), r"from jobs.limiter\("),
        (lambda _, llm: llm.use(cost=-1), "from zero up"),
        (lambda _, llm: llm.use(cost=101), "could never start"),
        (lambda _, llm: llm.use(key=1.5), "key must be a string"),
        (lambda _, llm: llm.pause(-1), "duration must be"),
        (lambda _, llm: llm.override(ordered=True), "unknown option"),
        (lambda app, _: app.task(lambda text: 0, name="t", group=async_key), "plain function"),
        (
            lambda app, llm: app.task(
                lambda text: 0, name="t", limiters=[llm.use(cost=lambda txt: 1)]
            ),
            r"task 't': the cost for 'llm': .*\(text\), and this one takes `txt`",
        ),
        (
            lambda app, llm: app.handler("q", limiters=[llm.use(key=lambda a, b: a)])(
                lambda job: 0
            ),
            "the key for 'llm': .*one argument",
        ),
        (
            lambda app, llm: app.task(lambda: 0, name="t", queue="pg", limiters=[llm]),
            "pgmq queue, which does not support limiters",
        ),
        (lambda app, llm: app.send("pg", 1, limiters=[llm]), "does not support limiters"),
    ],
)
def test_a_mistake_is_an_error_where_it_is_made(app, declare, words):
    app.queue("pg", source="pgmq")
    app._database.remote_tasks.current = lambda: lambda queue, task: None
    with pytest.raises(InvalidOption, match=words):
        declare(app, app.limiter("llm", rate=Rate(100)))


@pytest.mark.parametrize(
    "cost", [-1, float("nan"), float("inf"), Decimal("NaN"), "1", None, True, 100.5]
)
@pytest.mark.parametrize("by_name", [False, True])
def test_a_bad_cost_is_refused_at_the_enqueue(app, cost, by_name):
    llm = app.limiter("llm", rate=Rate(100))
    task = app.task(lambda: None, name="work", limiters=[llm.use(cost=lambda: cost)])
    with pytest.raises(InvalidOption, match=r"task 'work': .*cost.*'llm'"):
        app.send("default", {}, task="work") if by_name else task.enqueue()


def test_a_function_that_is_not_the_tasks_own_cannot_read_an_output(app):
    load, bill = app.task(lambda: 1, name="load"), app.task(lambda doc: 1, name="bill")
    for group in (lambda doc: doc, lambda doc: doc.tenant, lambda doc: doc + 1):
        with pytest.raises(InvalidOption, match="Declare the function on the task"):
            bill.using(group=group).prepare(load.prepare().output)


def test_a_job_that_lacks_its_keys_keeps_its_place_in_a_strict_order(jobs, make_app):
    jobs.queue("q", ordered=True)
    vendor, costs, ran = jobs.limiter("vendor", concurrency=5), [None, 1, 1, 1], []

    @jobs.task(queue="q", limiters=[vendor.use(cost=lambda: +costs.pop(0))], retry=Retry(delay=0.2))
    def work(number: int) -> None:
        ran.append(number)

    jobs.stats()
    handles = [make_app().send("q", {"number": number}, task="work") for number in range(2)]
    with jobs.worker():
        handles[0].result(30), handles[1].result(30)
    assert (ran, len(handles[0].get().errors)) == ([0, 1], 1)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_pause_from_a_handler_outlasts_the_rollback_of_its_transaction(jobs, is_async):
    vendor = jobs.limiter("vendor", concurrency=1)

    def ask(db=Transaction()) -> None:
        vendor.pause(HOUR)
        jobs.queue("other").pause(HOUR)
        raise Snooze(HOUR)

    async def aask(db=Transaction()) -> None:
        await vendor.apause(HOUR)
        await jobs.queue("other").apause(HOUR)
        raise Snooze(HOUR)

    handle = jobs.task(aask if is_async else ask, limiters=[vendor]).enqueue()
    drain(jobs)
    assert (handle.get().errors, handle.get().state) == ([], "scheduled")
    assert (vendor.stats().paused, jobs.queue("other").settings().paused) == (True, True)


def test_a_pause_holds_jobs_that_were_waiting_for_a_connection(make_app, monkeypatch):
    async def write_slowly(*args, write=Transactions._write_afterwards):
        time.sleep(0.1)  # On SQLite the pause is written after the job's transaction.
        await write(*args)

    monkeypatch.setattr(Transactions, "_write_afterwards", write_slowly)
    jobs, release, started = make_app(pool_size=1), threading.Event(), []
    jobs.migrate()
    vendor = jobs.limiter("vendor", concurrency=9)

    @jobs.task(limiters=[vendor])
    def call(n: int, db=Transaction()):
        started.append(n)
        vendor.pause()
        release.wait(60)

    handles = jobs.enqueue_many(map(call.prepare, range(4)))
    with jobs.worker():
        until(lambda: started)
        time.sleep(1)  # For as long as a claimed job may take to start.
        release.set()
        until(lambda: jobs.where(state="running").count() == 0)
        assert len(started) == 1
        until(lambda: vendor.resume() or jobs.where(state="completed").count() == 4)
    assert [each.get().attempt for each in handles] == [1] * 4
