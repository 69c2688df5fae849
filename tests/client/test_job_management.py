"""Finding jobs and acting on them, dead letters, deadlines, topics and fetching by hand."""

import asyncio
import inspect
import time
from datetime import UTC, datetime, timedelta

import pytest

from skiplock import (
    Claim,
    ClaimLost,
    DatabaseError,
    Fail,
    Handle,
    InvalidOption,
    Job,
    JobFailed,
    JobNotFound,
    Original,
    Queue,
    QueueStats,
    Retry,
    Schedules,
    Selection,
    Sink,
    Skiplock,
    UsageError,
    Workflow,
)
from skiplock.store import bulk, endings, maintenance, subscriptions
from tests.support.waiting import until


@pytest.fixture
def one_of_each(jobs):
    """A job in each state, in the queue "q", with that state as its data."""
    queue = jobs.queue("q", group_concurrency=1)
    for state in ("completed", "failed", "running"):
        jobs.send("q", state, group="g")
        if state == "running":
            jobs.send("q", "blocked", group="g")
        [claim] = queue.fetch(5)
        if state != "running":
            claim.complete() if state == "completed" else claim.fail(Fail("why"))
    jobs.send("q", "cancelled").cancel()
    jobs.send("q", "scheduled", delay=3600)
    jobs.send("q", "ready")
    jobs.send("other", "bystander")
    return queue


def data(selection):
    return [job.data for job in selection]


def test_a_filter_finds_and_counts_jobs_in_every_state(jobs, one_of_each):
    everything = list(one_of_each.where())
    assert [job.state for job in everything] == data(everything)
    assert one_of_each.where().count() == len(everything) == 7
    for job in everything:
        assert data(one_of_each.where(state=job.state)) == [job.state]
    assert data(jobs.where(state=["waiting", "failed"], group="g")) == ["failed", "blocked"]
    assert jobs.where(ids=[everything[0].id, everything[-1].id, 999]).count() == 2
    assert jobs.where(ids=[]).count() == jobs.where(state=[]).count() == 0
    assert jobs.where(task="nothing").count() == 0
    hour = timedelta(hours=1)
    now = datetime.now(UTC)
    assert jobs.where(created_after=now - hour, created_before=now + hour).count() == 8
    assert jobs.where(created_before=now - hour).count() == 0
    assert jobs.where(created_after=now + hour).count() == 0


def test_pages_cover_both_tables_once_in_either_direction(jobs):
    ids = [handle.id for handle in jobs.enqueue_many(jobs.prepare("q", n) for n in range(250))]
    jobs.where(ids=ids[::3]).cancel()
    assert [job.id for job in jobs.where()] == ids
    assert [job.id for job in jobs.where().find(7, after=ids[9])] == ids[10:17]
    assert [job.id for job in jobs.where().find(3, after=ids[9], newest_first=True)] == ids[8:5:-1]

    some = jobs.where(ids=ids[5:], state="ready")
    assert [job.id for job in some] == [each for each in ids[5:] if each not in ids[::3]]
    assert [job.id for job in some.find(2, after=ids[10], newest_first=True)] == [ids[8], ids[7]]

    async def collect():
        return [job.id async for job in jobs.where()]

    assert asyncio.run(collect()) == ids


def test_a_filter_looks_inside_data_and_passes_over_what_is_not_json(jobs, sql, table):
    sql(f"INSERT INTO {table('job')} (queue, payload) VALUES ('q', 'not json')")
    jobs.enqueue_many(jobs.prepare("q", {"n": n, "user": {"id": n % 150}}) for n in range(450))
    wanted = jobs.where(data={"user": {"id": 1}})
    assert [each["n"] for each in data(wanted)] == [1, 151, 301]
    jobs.send("q", {"tags": ["a", "b"]})
    assert jobs.where(data={"tags": ["b"]}).delete() == 1
    assert jobs.where(data={"n": True}).count() == 0
    assert (wanted.count(), wanted.delete(), jobs.where().count()) == (3, 3, 448)


def test_each_action_takes_only_the_states_that_it_applies_to(jobs, one_of_each):
    everything = one_of_each.where()
    assert everything.update(priority=2) == 3
    assert [job.data for job in everything if job.priority] == ["blocked", "scheduled", "ready"]
    assert everything.retry() == 1
    assert data(one_of_each.where(state="cancelled")) == ["cancelled"]
    assert one_of_each.where(state="cancelled").retry() == 1
    assert data(one_of_each.where(state="ready")) == ["failed", "blocked", "cancelled", "ready"]
    assert everything.cancel() == 6
    assert one_of_each.where(state="cancelled").count() == 5
    assert everything.delete() == 6
    assert data(jobs.where()) == ["running", "bystander"]


def test_a_retry_keeps_the_id_and_errors_and_gives_every_attempt_again(jobs):
    @jobs.task(retry=Retry(2, delay=0))
    async def flaky() -> int:
        runs.append(1)
        return 1 // (len(runs) > 3)

    runs = []
    handle = flaky.enqueue()
    with jobs.worker():
        with pytest.raises(JobFailed):
            handle.result(30)
        assert jobs.where(task="flaky").retry() == 1
        assert handle.result(30) == 1
    assert [error.attempt for error in handle.get().errors] == [1, 2, 1]


def test_an_action_goes_page_by_page_and_joins_the_callers_transaction(jobs, sql, monkeypatch):
    monkeypatch.setattr(bulk, "PAGE", 7)
    jobs.enqueue_many(jobs.prepare("q", n) for n in range(30))
    connection = sql.connect()
    assert jobs.where(queue="q").cancel(connection=connection) == 30
    assert jobs.where(state="cancelled").retry(connection=connection) == 30
    assert jobs.where(queue="q").delete(connection=connection) == 30
    connection.rollback()
    assert jobs.where(state="ready").count() == 30


@pytest.mark.parametrize(
    ("filter", "words"),
    [
        ({"queue": None}, "queue must be"),
        ({"status": "failed"}, "Did you mean 'state'"),
        ({"state": "done"}, "'completed'"),
        ({"data": {}}, "data is empty, so it would match every mapping"),
        ({"data": {"order": {}}}, r"data\['order'\] is empty"),
        ({"data": {"n": 1, "tags": ()}}, r"data\['tags'\] is empty, so it would match every list"),
        ({"data": {"lines": [{"id": 1}, {}]}}, r"data\['lines'\]\[1\] is empty"),
        ({"ids": "12"}, "a list of job ids"),
        ({"unique": "k"}, "a queue and a task"),
        ({"created_after": datetime(2030, 1, 1)}, "time zone"),  # noqa: DTZ001
    ],
)
def test_a_doubtful_filter_is_refused_and_never_widened(filter, words):
    with pytest.raises(InvalidOption, match=words):
        Skiplock("sqlite:///unused.db").where(**filter)


def test_statistics_count_each_state(jobs, one_of_each):
    time.sleep(0.01)
    one_of_each.pause()
    stats = one_of_each.stats()
    assert stats == QueueStats("q", True, 1, 1, 1, 1, 1, 0, stats.oldest_wait, backlog=2)
    assert 0.01 <= stats.oldest_wait < 60
    assert [(each.name, each.waiting) for each in jobs.stats()] == [("other", 1), ("q", 3)]
    assert jobs.queue("unknown").stats() == QueueStats("unknown")


def test_a_queue_can_be_purged_and_then_deleted_once_nothing_runs(jobs, make_app, one_of_each):
    one_of_each.subscribe("news")
    jobs.schedules.set("s", 60, jobs.prepare("q", 1))
    assert one_of_each.purge() == 3
    with pytest.raises(UsageError, match="1 running job"):
        one_of_each.delete()
    [running] = one_of_each.where(state="running")
    jobs.claim(f"{running.id}.1").complete()
    assert one_of_each.delete() == 4
    assert data(jobs.where()) == ["bystander"]
    assert (jobs.publish("news", 1), jobs.schedules.all()) == ([], [])
    assert not one_of_each.settings().limits.any
    assert [each.name for each in make_app().stats()] == ["other"]
    assert jobs.stats()[1] == QueueStats("q")  # This app still declares it.


def test_a_dead_letter_keeps_its_origin_and_errors_and_is_redriven_once(jobs):
    jobs.queue("billing", dead_letter="billing/dead")
    broken, runs = [True], []

    @jobs.task(queue="billing", retry=Retry(2, delay=0))
    async def charge(order: int) -> None:
        runs.append(order)
        if broken:
            raise OSError("declined 🙂")

    first = charge.using(group="g", priority=2, headers={"a": "b"}, timeout=7).enqueue(1)
    charge.enqueue(2)
    jobs.worker().run(until_idle=True)
    dead = jobs.queue("billing/dead")
    [letter] = dead.where(data={"order": 1})
    assert letter.original == Original("billing", first.id, "charge")
    assert (letter.state, letter.task, letter.group, letter.priority) == ("ready", None, "g", 2)
    assert [error.message for error in letter.errors] == ["declined 🙂"] * 2
    assert (first.get().state, first.get().dead_letter) == ("failed", "billing/dead")

    broken.clear()
    assert jobs.where(queue="billing").retry() == dead.where(failed_in="elsewhere").redrive() == 0
    assert dead.where(failed_in="billing", task="other").redrive() == 0
    assert dead.where(failed_in="billing", task="charge", group="g").redrive() == 1
    jobs.worker().run(until_idle=True)
    job = first.get()
    assert (job.state, job.task, job.headers, job.original) == (
        "completed",
        "charge",
        {"a": "b"},
        None,
    )
    assert (sorted(runs), dead.stats().waiting) == ([1, 1, 1, 2, 2], 1)
    assert dead.where().redrive(to="slow") == 1
    assert [job.task for job in jobs.where(queue="slow")] == ["charge"]


def test_a_cancelled_job_sends_no_dead_letter(jobs):
    handle = jobs.send("q", 1, dead_letter="dead")
    [claim] = jobs.queue("q").fetch()
    handle.cancel()
    claim.fail(Fail())
    assert [(job.state, job.dead_letter) for job in jobs.where()] == [("cancelled", None)]


def test_a_worker_that_lacks_a_task_does_not_end_its_jobs_by_other_rules(jobs, make_app):
    @jobs.task(queue="q", retry=Retry(1), dead_letter="dead")
    def once() -> None: ...

    fetched = once.enqueue()
    jobs.queue("q").fetch(lease=0.01)
    expired = once.using(expires=1e-6).enqueue()
    stranger = make_app()
    stranger.handler("other")(lambda job: None)
    with stranger.worker(lease=1):
        until(lambda: fetched.get().dead_letter)
    assert expired.get().state == "ready"
    jobs.worker().run(until_idle=True)
    assert expired.get().dead_letter == "dead"


@pytest.mark.only("postgresql", "mysql")
def test_a_filter_on_data_holds_for_the_job_as_it_is_locked(jobs, monkeypatch):
    handle = jobs.send("q", {"order": 1})
    scan = bulk.scan

    async def scan_then_replace(*args):
        found = await scan(*args)
        handle.replace(jobs.prepare("q", {"order": 2}))
        return found

    monkeypatch.setattr(bulk, "scan", scan_then_replace)
    assert jobs.where(data={"order": 1}).cancel() == 0


@pytest.mark.only("mysql")
def test_an_open_edit_under_repeatable_read_holds_up_no_other_job(jobs, sql):
    waiting, ended = jobs.send("q", 1), jobs.send("q", 2)
    ended.cancel()
    connection = sql.connect()
    connection.cursor().execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    assert not ended.update(priority=1, connection=connection)
    assert jobs.where(ids=[waiting.id, ended.id]).delete(connection=connection) == 2
    assert jobs.send("other", 3).cancel()


def test_a_circle_of_dead_letter_queues_ends(jobs):
    seen = []

    async def refuse(job: Job) -> None:
        seen.append((job.queue, job.original and job.original.queue))
        raise Fail()

    for name, following in ("ab", "bc", "cb"):
        jobs.handler(name, dead_letter=following)(refuse)
    jobs.send("a", 1)
    jobs.worker().run(until_idle=True)
    assert seen == [("a", None), ("b", "a"), ("c", "a")]


def test_a_job_that_waits_past_its_deadline_fails_without_running(jobs, store):
    jobs.queue("q", dead_letter="dead")

    @jobs.task(queue="q", expires=1e-3)
    async def late() -> None:
        raise AssertionError

    swept = jobs.send("q", 1, delay=3600, expires=datetime.now(UTC))
    delayed = jobs.send("q", 2, delay=3600, expires=1e-3)
    time.sleep(0.005)
    store(maintenance.promote)
    assert store(endings.expire, [], ["q"], lambda *_: {}) == {"q": 1}
    claimed, in_time = late.enqueue(), late.using(expires=3600, retry=Retry(1)).enqueue()
    time.sleep(0.005)
    jobs.worker().run(until_idle=True)
    kinds = [each.get().errors[-1].type for each in (swept, claimed, in_time)]
    assert kinds == ["Expired", "Expired", "AssertionError"]
    assert (delayed.get().state, jobs.queue("dead").stats().ready) == ("scheduled", 3)


def test_a_worker_expires_jobs_of_a_paused_queue_but_no_running_one(jobs):
    jobs.handler("q")(lambda job: None)
    running = jobs.send("q", 1, expires=0.5)
    [claim] = jobs.queue("q").fetch()
    jobs.queue("q").pause()
    waiting = jobs.send("q", 2, expires=0.5)
    with jobs.worker(lease=1), pytest.raises(JobFailed, match="still waiting"):
        waiting.result(30)
    claim.complete()
    assert running.get().state == "completed"


@pytest.mark.parametrize(
    ("pattern", "yes", "no"),
    [
        ("order.paid", ["order.paid"], ["order", "order.paid.late", "orderXpaid"]),
        ("order.*", ["order.paid"], ["order", "order.paid.late"]),
        ("order.**", ["order", "order.paid.late"], ["orders.paid"]),
        ("**.paid.*", ["paid.late", "a.b.paid.late"], ["a.paid"]),
    ],
)
def test_wildcards_stand_for_whole_words(pattern, yes, no):
    assert [topic for topic in yes + no if subscriptions.matches(pattern, topic)] == yes


def test_what_is_published_reaches_each_subscribed_queue_once(jobs):
    for name, pattern in [("a", "order.*"), ("a", "**"), ("b", "order.paid"), ("c", "user.*")] * 2:
        jobs.queue(name).subscribe(pattern)
    handles = jobs.publish("order.paid", {"id": 1}, unique=True, priority=2)
    assert [(job.queue, job.topic, job.priority) for job in jobs.where()] == [
        ("a", "order.paid", 2),
        ("b", "order.paid", 2),
    ]
    assert jobs.publish("order.paid", {"id": 1}, unique=True) == handles
    assert [each.created for each in jobs.publish("order.sent", {"id": 1}, unique=True)] == [True]
    jobs.queue("a").unsubscribe("**")
    assert (jobs.queue("a").subscriptions(), jobs.publish("other", 1)) == (["order.*"], [])


def test_a_publish_reaches_every_queue_or_none(jobs, kind, sql, table):
    for name in "abc":
        jobs.queue(name).subscribe("news")
    connection = sql.connect()
    assert len(jobs.publish("news", 1, connection=connection)) == 3
    connection.rollback()
    if kind == "sqlite":
        sql(f"""CREATE TRIGGER refuse BEFORE INSERT ON {table("job")} WHEN NEW.queue = 'c'
                BEGIN SELECT RAISE(ABORT, 'refused'); END""")
    else:
        sql(f"ALTER TABLE {table('job')} ADD CONSTRAINT refused CHECK (queue <> 'c')")
    with pytest.raises(DatabaseError, match="refused"):
        jobs.publish("news", 1)
    assert jobs.where().count() == 0


def test_a_lease_that_runs_out_spends_an_attempt_and_fences_its_holder(jobs):
    queue = jobs.queue("q", retry=Retry(2, delay=0))
    handle = jobs.send("q", 1)
    [stale] = queue.fetch(lease=0.01)
    [fresh] = until(lambda: queue.fetch())
    assert (fresh.job.attempt, fresh.job.errors[0].type) == (2, "Interrupted")
    for act in (stale.complete, stale.touch, stale.release, lambda: stale.fail(Fail())):
        with pytest.raises(ClaimLost):
            act()
    with pytest.raises(ClaimLost):
        jobs.complete_many([fresh, stale])
    with pytest.raises(ClaimLost):
        jobs.claim(stale.token)
    jobs.claim(fresh.token).complete({"ok": True})
    assert handle.result() == {"ok": True}
    with pytest.raises(ClaimLost):
        fresh.complete()


def test_a_touch_keeps_one_job_from_a_workers_upkeep_and_reports_a_cancel(jobs):
    jobs.handler("other")(lambda job: None)
    kept, dropped = jobs.enqueue_many([jobs.prepare("q", 1, retry=Retry(1))] * 2)
    claim, _ = jobs.queue("q").fetch(2, lease=0.2)
    claim.touch(3600)
    with jobs.worker(lease=1), pytest.raises(JobFailed, match="lease ran out"):
        dropped.result(30)
    assert kept.cancel()
    assert not claim.cancelled
    claim.touch()
    assert claim.cancelled
    claim.release()
    assert kept.get().state == "cancelled"


def test_a_fetched_job_completes_with_the_callers_transaction(jobs, sql):
    handle = jobs.send("q", 1, retention=0)
    [claim] = jobs.queue("q").fetch()
    claim.complete(connection=(connection := sql.connect()))
    connection.rollback()
    assert handle.get().state == "running"
    claim.complete(connection=connection)
    connection.commit()
    with pytest.raises(JobNotFound):
        handle.get()


def test_every_blocking_call_has_an_async_twin():
    no_io = {"handle", "handler", "include", "migration_sql", "of", "prepare", "queue", "schedule"}
    no_io |= {
        "exclude",
        "middleware",
        "propagate",
        "off",
        "limiter",
        "signal",
        "on",
        "on_enqueue",
        "sink",
        "workflow",
        "task",
        "watch",
        "where",
        "worker",
    }
    for kind in (Skiplock, Claim, Handle, Queue, Schedules, Selection):
        names = {name for name in dir(kind) if name[0] != "_" and callable(getattr(kind, name))}
        twins = {name for name in names if inspect.iscoroutinefunction(getattr(kind, name))}
        assert {f"a{name}" for name in names - twins - no_io} == twins


@pytest.mark.slow
def test_a_million_expired_rows_go_in_small_steps_and_nothing_else_does(jobs, kind, sql, table):
    jobs.handler("other")(lambda job: None)
    waiting, failed = jobs.send("q", 1, delay=3600), jobs.send("q", 2)
    jobs.queue("q").fetch()[0].fail(Fail())
    # The other two get fewer, since the same code prunes them.
    digits = {"postgresql": 6, "mysql": 4, "sqlite": 4}[kind]
    ten = " UNION ALL ".join(f"SELECT {n} AS n" for n in range(10))
    sql(f"""INSERT INTO {table("history")} (id, queue, payload, state, claim, failures, priority,
                                            created_at, run_at, finished_at, expires_at)
            SELECT -({" + ".join(f"{10**n} * d{n}.n" for n in range(digits))}), 'q', '1',
                   'completed', 1, 0, 0, created_at, created_at, created_at, created_at
            FROM {table("job")}, {", ".join(f"({ten}) AS d{n}" for n in range(digits))}""")
    if kind == "postgresql":
        [(name,)] = sql("SELECT current_database()")
        sql(f'ALTER DATABASE "{name}" SET statement_timeout = 1000')
    assert sql(f"SELECT COUNT(*) FROM {table('history')}")[0][0] == 10**digits + 1
    with jobs.worker():
        until(
            lambda: (
                time.sleep(0.2)
                or not sql(f"SELECT 1 FROM {table('history')} WHERE id <= 0 LIMIT 1")
            ),
            100,
        )
    assert [job.id for job in jobs.where()] == [waiting.id, failed.id]


@pytest.mark.only("sqlite")
def test_every_async_twin_takes_what_its_blocking_form_takes_and_works(jobs):
    for kind in (Skiplock, Queue, Handle, Claim, Selection, Schedules, Workflow, Sink):
        for name, twin in vars(kind).items():
            if inspect.iscoroutinefunction(twin) and name[0] == "a":
                blocking = inspect.signature(getattr(kind, name[1:]))
                assert [*inspect.signature(twin).parameters] == [*blocking.parameters], name

    async def use():
        assert await jobs.amigrate() == 0
        queue, handle = jobs.queue("q"), await jobs.asend("q", 1)
        await queue.aoverride(concurrency=5)
        await queue.apause()
        assert ((await queue.asettings()).limits.concurrency, await queue.afetch()) == (5, [])
        await queue.aresume()
        await queue.aclear_overrides()
        assert await handle.aupdate(priority=2, retry=Retry(attempts=3, delay=0))
        for end in (lambda claim: claim.arelease(), lambda claim: claim.afail(ValueError())):
            [claim] = await queue.afetch()
            await claim.atouch()
            await end(await jobs.aclaim(claim.token))
        assert [(each.ready, each.paused) for each in await jobs.astats()] == [(1, False)]
        await jobs.acomplete_many(await queue.afetch())
        job = await handle.aget()
        assert (job.state, job.priority, job.attempt) == ("completed", 2, 2)
        workflow = await jobs.aenqueue_workflow(jobs.prepare("q", 1))
        assert await jobs.aworkflows() == [workflow]
        await jobs.schedules.aset("s", 60, jobs.prepare("q", 2))
        assert (await jobs.schedules.arun_now("s")).created
        await jobs.adestroy()
        assert await jobs.amigrate() == 2

    asyncio.run(use())
