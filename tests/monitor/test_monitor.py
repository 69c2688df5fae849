"""What the board and the command line are told of a fleet."""

import logging
import random
import threading
from contextlib import closing
from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from skiplock import (
    Batch,
    Fail,
    InvalidOption,
    InvalidPayload,
    Rate,
    Retry,
    UsageError,
    codecs,
    current_job,
    events,
)
from skiplock.model.histogram import EDGES, JobMetrics, quantile
from skiplock.model.job_log import MOST_LINES
from skiplock.monitor import Monitor, Operator, Pending, Query
from skiplock.monitor.memo import Memo
from skiplock.store import progress
from skiplock.store.metrics import queue_counts
from skiplock.store.queries import pagination
from skiplock.store.source import STORE
from tests.monitor.overdue import overdue_job
from tests.support.waiting import until

log = logging.getLogger("shop")
ONCE = Retry(attempts=1)


@pytest.fixture(autouse=True)
def _logging(caplog):
    caplog.set_level(logging.DEBUG, "shop")


def drain(jobs, **options):
    jobs.worker(**options).run(until_idle=True)


def every(monitor, query, **options):
    ids, cursor = [], None
    while True:
        page = monitor.page(query, cursor, **options)
        ids += [(job.source, job.id) for job in page.jobs]
        if not (cursor := page.cursor):
            return ids


def test_outcomes_and_times_of_every_worker_add_up_at_each_resolution(jobs, monitor, monkeypatch):
    @jobs.task(queue="émail", retry=Retry(attempts=2, delay=0))
    def send(n: int):
        if n % 5 == 0:
            raise ValueError(n)

    for _ in range(2):
        jobs.enqueue_many(send.prepare(n) for n in range(10))
        drain(jobs)
    monkeypatch.setattr("skiplock.monitor.series._written_until", lambda now: int(now) + 5)
    for period in ("10m", "1h", "24h", "7d"):
        total = sum((point.metrics for point in monitor.series(period, "émail")), JobMetrics())
        assert (total.completed, total.retried, total.failed) == (16, 4, 4)
        assert sum(total.waits) == sum(total.runs) == 24
    assert not any(point.metrics.completed for point in monitor.series("1h", "other"))


@pytest.mark.only("sqlite")
def test_at_full_speed_every_job_is_in_each_histogram_once(jobs):
    @jobs.task(name="quick")
    async def quick(): ...

    due = quick.using(at=datetime.now(UTC) - timedelta(seconds=400))
    jobs.enqueue_many(due.prepare() for _ in range(5001))
    (worker := jobs.worker()).run(until_idle=True)
    tally = worker.metrics()["default", "quick"]
    assert tally.completed == sum(tally.runs) == tally.waits[EDGES.index(1000)] == 5001
    assert 400 < tally.wait_sum / 5001 < 1000


def test_a_quantile_falls_in_the_bin_of_the_true_one():
    rng = random.Random(1)
    for _ in range(50):
        seconds = sorted(rng.lognormvariate(rng.uniform(-4, 3), 1) for _ in range(200))
        tally = JobMetrics()
        tally.time(seconds, seconds[:1])
        assert sum(tally.waits) == 200
        edges = [edge for edge in EDGES if edge >= seconds[189]]
        assert edges[0] / 3.7 <= quantile(tally.waits, 0.95) <= edges[0]
    assert quantile(JobMetrics().runs, 0.5) is None


def test_one_count_serves_all_workers_and_old_roll_ups_go(jobs, store, sql, table):
    sql(f"INSERT INTO {table('tally')} (span, began, queue) VALUES (5, 1000, 'old')")
    jobs.enqueue_many(jobs.prepare("a", n) for n in range(3))
    jobs.send("a", 0, delay=100)
    assert [store(queue_counts.claim_turn) for _ in range(2)] == [True, False]
    store(queue_counts.save, store(queue_counts.take))
    [stats] = store(queue_counts.latest).queues
    assert (stats.name, stats.ready, stats.scheduled) == ("a", 3, 1)
    assert list(store(queue_counts.backlogs, 60, 0, "a").values()) == [3]
    assert not sql(f"SELECT 1 FROM {table('tally')}")
    store(queue_counts.save, slow := msgspec.structs.replace(store(queue_counts.latest), took=1))
    assert not store(queue_counts.claim_turn)
    assert store(queue_counts.latest) == slow


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [0, 5])
def test_paging_finds_what_where_finds(jobs, monitor, seconds):
    rng = random.Random(2)

    @jobs.task(retry=ONCE)
    def work(n: int, word: str):
        if n % 3 == 0:
            raise ValueError(n)

    def some(**options):
        return jobs.enqueue_many(
            work.using(queue=rng.choice("ab"), priority=rng.randrange(3), **options).prepare(
                n, "Needle" if n % 11 == 0 else "hay"
            )
            for n in range(45)
        )

    some()
    some(failed_retention=1000)
    drain(jobs)
    jobs.where(ids=[each.id for each in some(delay=500)][::4]).cancel()
    some()
    for state in (None, "ready", "scheduled", "waiting", "failed", "cancelled", "completed"):
        for queue, search in ((None, None), ("a", None), (None, "nEEDle")):
            given = {"state": state, "queue": queue, "data": search and {"word": "Needle"}}
            wanted = list(jobs.where(**{k: v for k, v in given.items() if v}))
            query = Query(state=state, queue=queue, search=search)
            found = [id for _, id in every(monitor, query, count=7, seconds=seconds, newest=True)]
            if state in ("ready", "scheduled"):
                head = monitor.page(query, count=4, seconds=5)
                wanted.sort(key=lambda job: (job.queue, -job.priority, job.id))
                assert (head.cursor, head.goes_on) == (None, len(wanted) > 4) or len(wanted) == 4
                assert state != "ready" or [j.id for j in head.jobs] == [j.id for j in wanted[:4]]
            wanted.sort(key=lambda job: -job.id)
            assert found == [job.id for job in wanted], query


@pytest.mark.only("sqlite")
def test_a_match_beyond_the_head_of_a_line_is_found_while_the_line_moves(
    jobs, monitor, monkeypatch
):
    monkeypatch.setattr(pagination, "DEEPEST", 30)
    handles = jobs.enqueue_many(jobs.prepare("a", f"n{n}.") for n in range(3000))
    query, cursor, found = Query(state="ready", search="n200."), None, []
    for leaving in handles:
        page = monitor.page(query, cursor, seconds=0)
        found += page.jobs
        leaving.cancel()
        if not (cursor := page.cursor):
            break
    assert [job.id for job in found] == [handles[200].id]
    assert not monitor.page(Query(search="é"), seconds=60).jobs
    with pytest.raises(InvalidOption, match="cursor"):
        monitor.page(Query(), "x")


@pytest.mark.only("postgresql")
def test_pgmq_queues_are_found_without_the_code_and_their_ids_kept_apart(
    jobs, monitor, sql, monkeypatch
):
    monkeypatch.setattr("skiplock.monitor.view.LOOK_EVERY", 0.1)
    jobs.queue("events", source="pgmq")
    for n in range(5):
        jobs.send("events", {"message": n})
        jobs.send("own", {"job": n})
    both = [(place, id) for id in range(5, 0, -1) for place in (None, "events")]
    assert every(monitor, Query(), count=3) == both
    assert monitor.job(1, "events").job.data.json == {"message": 0}
    assert monitor.job(1).job.data.json == {"job": 0}
    assert monitor.where(Query(ids=(1, 2), source="events")).delete() == 2
    counts = [
        (q.stats.name, q.is_external, q.stats.ready)
        for q in monitor.queues(monitor.queue_counts(None))
    ]
    assert counts == [("events", True, 3), ("own", False, 5)]
    sql("SELECT pgmq.drop_queue('events')")
    until(lambda: len(monitor.where(Query()).places()) == 1)
    assert monitor.where(Query()).cancel() == 5


@pytest.mark.pgmq
def test_failures_are_grouped_by_their_line_and_retried_as_a_group(jobs, monitor):
    @jobs.task(retry=ONCE)
    def work(n: int):
        if n < 3:
            raise ValueError(f"order {n} für ü")
        raise ValueError("another matter")

    jobs.enqueue_many(work.prepare(n) for n in range(5))
    work.using(retry=Retry(attempts=2, delay=500)).enqueue(0)
    jobs.queue("default", timeout=60)
    drain(jobs)
    groups = {(f.group.state, f.group.jobs): f for f in monitor.failures(timeout=None).groups}
    assert groups.keys() == {("failed", 3), ("failed", 2), ("scheduled", 1)}
    first = groups["failed", 3]
    assert first.error.message == "order 2 für ü"
    assert first.error.fingerprint == groups["scheduled", 1].group.fingerprint
    assert jobs.where(state="failed", error=first.group.fingerprint).retry() == 3
    assert jobs.where(state="failed").count() == 2


@pytest.mark.pgmq
def test_an_overdue_job_names_its_worker_also_once_it_is_hung(jobs, monitor, kind):
    with overdue_job(jobs) as handle:
        until(lambda: [each.running for each in jobs.workers()] == [0])
        reason = monitor.job(handle.id, "default" if hasattr(kind, "queues") else None).reason
        [queue] = monitor.queues(monitor.queue_counts(None))
    assert reason.kind == "overdue"
    assert reason.text == "It is overdue: past its timeout, and still running on the worker ann."
    assert queue.overdue == 1


@pytest.mark.only("postgresql")
def test_a_message_with_the_id_of_an_overdue_job_is_not_overdue(jobs, monitor):
    release = threading.Event()
    jobs.queue("events", source="pgmq")
    message = jobs.task(lambda: release.wait(60), name="read", queue="events").enqueue()
    with overdue_job(jobs) as handle:
        try:
            until(lambda: [len(each.jobs) for each in jobs.workers()] == [2])
            assert message.id == handle.id
            assert monitor.job(message.id, "events").reason.kind == "running"
            assert monitor.job(handle.id).reason.kind == "overdue"
        finally:
            release.set()


@pytest.mark.only("sqlite")
def test_a_job_that_waits_for_a_slot_is_told_of_overdue_jobs(jobs, monitor):
    email = jobs.task(lambda: None, name="email", queue="email")
    with overdue_job(jobs, concurrency=1, lease=3):
        # Keep this heartbeat, since the overdue job gives up its slot a lease later.
        deployment = monitor.deployment()
    monitor.deployment = lambda: deployment
    assert monitor.job(email.enqueue().id).reason.text == (
        "The queue's workers are busy: 1 of 1 slots are taken. "
        "They have 1 overdue job, running past the timeout."
    )


def test_a_waiting_job_says_why(jobs, monitor):
    release = threading.Event()
    jobs.queue("capped", concurrency=1)
    jobs.queue("tenants", group_concurrency=1)
    jobs.queue("rated", rate=Rate(1, per=3600))
    jobs.queue("ordered", ordered=True)

    @jobs.task(retry=ONCE)
    def work(how: str = ""):
        if how == "fail":
            raise Fail
        if how == "hold":
            release.wait(60)

    def why(handle):
        monitor.outdate()
        return monitor.job(handle.id).reason

    def second(queue, how):
        placed = work.using(queue=queue, group="g")
        return placed.enqueue(how), placed.enqueue()

    assert why(work.enqueue())[:2] == ("stuck", "No worker is running.")
    assert why(work.using(delay=7200).enqueue()).text == "It is due in 2 h."
    jobs.queue("paused").pause()
    assert why(work.using(queue="paused").enqueue()).text == "The queue paused is paused."
    held, capped = second("capped", "hold")
    failed, ordered = second("ordered", "fail")
    child = work.prepare().after(work.using(delay=500).prepare())
    expected = {
        capped: "queue is at its limit of 1",
        held: "The worker w1 has it",
        second("tenants", "hold")[1]: "The group is at its limit of 1",
        second("rated", "")[1]: "only 1 per 60 min",
        ordered: f"job {failed.id} has failed",
        jobs.send("default", {}, task="gone"): "No code declares the task gone",
        jobs.send("nobody", {}): "No running worker serves the queue nobody",
        jobs.enqueue_workflow(child).handle(child): "other steps",
    }
    with jobs.worker(name="w1", lease=1):
        try:
            for handle, words in expected.items():
                until(lambda: words in why(handle).text)  # noqa: B023
            until(lambda: held.id in [job.id for job in jobs.workers()[0].jobs])
            assert why(ordered)[:3:2] == ("stuck", failed.id)
            assert why(failed) is None
        finally:
            release.set()


@pytest.mark.pgmq
def test_a_log_is_seen_while_it_runs_and_kept_for_each_attempt(jobs, monitor, kind):
    release = threading.Event()

    @jobs.task(retry=Retry(attempts=2, delay=0))
    def work():
        log.debug("too fine")
        if not release.is_set():
            log.info("first %s \0 😀", "try")
            release.wait(60)
            raise ValueError
        for n in range(MOST_LINES + 5):
            log.warning("line %d", n)

    def pages():
        return monitor.job(handle.id, "default" if hasattr(kind, "queues") else None).job.logs

    jobs.queue("default", timeout=60)
    handle = work.enqueue()
    with jobs.worker():
        try:
            [live] = until(pages)
        finally:
            release.set()
        handle.result(30)
    assert [(line.level, line.logger, line.text) for line in live.lines] == [
        ("INFO", "shop", "first try \0 😀")
    ]
    first, last = pages()  # A worker that stops writes what is left.
    assert (first, last.attempt, last.dropped, last.lines[0].text) == (live, 2, 5, "line 5")


def test_a_log_goes_with_its_job(jobs, store, sql, table):
    @jobs.task(retry=Retry(delay=0))
    async def work():
        log.info("hello")
        if current_job().attempt == 1:
            raise ValueError

    kept, deleted, _ = work.enqueue(), work.enqueue(), work.using(retention=0).enqueue()
    drain(jobs)
    work.enqueue()
    drain(jobs, capture_logs=None)
    jobs.where(ids=[deleted.id]).delete()
    assert len(sql(f"SELECT job FROM {table('log')}")) == 2
    sql(f"UPDATE {table('log')} SET check_at = 0")
    store(progress.prune, {"": STORE}, "log")
    assert [int(key.split()[0]) for (key,) in sql(f"SELECT job FROM {table('log')}")] == [kept.id]


def logged(monitor, handle):
    return [[line.text for line in page.lines] for page in monitor.job(handle.id).job.logs]


def test_the_last_log_is_stored_with_the_ending_and_outlives_a_retry(jobs, monitor, sql, table):
    @jobs.task(retry=Retry(attempts=1))
    def work(n: int):
        log.info("job %d é😀\0" if n % 2 else "job %d", n)
        if n:
            raise ValueError

    handles = jobs.enqueue_many(map(work.prepare, range(4)))
    drain(jobs)
    lines = ["job 0", "job 1 é😀\0", "job 2", "job 3 é😀\0"]
    assert [logged(monitor, each) for each in handles] == [[[line]] for line in lines]
    assert jobs.where(state="failed").retry() == 3
    assert logged(monitor, handles[1]) == [[lines[1]]]
    drain(jobs)
    assert logged(monitor, handles[3]) == [[lines[3]]] * 2


def test_the_log_of_a_lost_claim_is_kept(jobs, monitor, sql, table):
    @jobs.task
    def work():
        log.info("taken over")
        sql(f"UPDATE {table('job')} SET claim = 2, state = 'blocked', worker = 0")

    handle = work.enqueue()
    drain(jobs)
    assert logged(monitor, handle) == [["taken over"]]


@pytest.mark.only("postgresql")
def test_a_log_that_the_database_refuses_does_not_fail_its_job(jobs, sql, table):
    sql(f"ALTER TABLE {table('history')} ALTER log TYPE varchar(1)")

    @jobs.task
    def work(n: int) -> int:
        log.info("hello")
        return n

    handles = jobs.enqueue_many(map(work.prepare, range(3)))
    drain(jobs)
    assert [each.result(0) for each in handles] == [0, 1, 2]


@pytest.mark.only("sqlite")
def test_a_call_is_made_with_the_code_or_from_what_workers_said_of_it(jobs, monitor):
    @jobs.task(name="plain", queue="mail", priority=3, expires=60)
    def plain(to: str): ...

    @jobs.task(queue="vault", codec=codecs.Encrypted(keys=[b"k" * 32]))
    def sealed(): ...

    @jobs.task(name="keyed", unique=True)
    def keyed(n: int): ...

    drain(jobs)
    [handle] = monitor.jobs.enqueue_many([monitor.maker("plain", None)('{"to": "a"}')])
    assert (handle.get().queue, handle.get().priority) == ("mail", 3)
    assert handle.get().expires_at
    with pytest.raises(InvalidPayload, match="takes to, and not 'ot'"):
        monitor.maker("plain", None)('{"ot": "a"}')
    with pytest.raises(InvalidPayload, match="'to' is missing"):
        monitor.maker("plain", None)("{}")
    with pytest.raises(InvalidOption, match="take their codec"):
        monitor.maker("plain", "vault")
    with pytest.raises(InvalidOption, match="Did you mean 'plain'"):
        monitor.maker("plan", None)
    with pytest.raises(InvalidOption, match="takes its unique from"):
        monitor.maker("keyed", None)
    with pytest.raises(InvalidOption, match="takes its unique from"):
        monitor.maker("keyed", None, unique=True)
    with closing(Monitor(jobs)) as mounted:
        with pytest.raises(InvalidPayload, match="int"):
            mounted.maker("keyed", None)('{"n": "x"}')
        mounted.jobs.enqueue_many([mounted.maker("keyed", None)('{"n": 1}')])
    assert not keyed.enqueue(1).created


def test_a_schedule_can_be_run_now(jobs):
    before = jobs.schedules.set("digest", "0 8 1 1 *", jobs.prepare("a", 1), overlap="skip")
    job, after = jobs.schedules.run_now("digest").get(), jobs.schedules.get("digest")
    assert (job.schedule, job.id) == ("digest", after.last_job)
    assert (after.next_tick, after.last_tick) == (before.next_tick, None)
    with pytest.raises(UsageError, match="has not ended"):
        jobs.schedules.run_now("digest")


def test_running_a_schedule_now_gives_its_workflow_or_its_twin(jobs):
    jobs.handler("a")(lambda job: job.data)
    batch = Batch([jobs.prepare("a", n) for n in (1, 2)], on_failure=jobs.prepare("a", 0))
    jobs.schedules.set("both", "0 8 1 1 *", batch)
    jobs.schedules.set("keyed", "0 8 1 1 *", jobs.prepare("a", 3, unique="k"))
    workflow, first, twin = map(jobs.schedules.run_now, ["both", "keyed", "keyed"])
    assert (twin, twin.created) == (first, False)
    with closing(Monitor(jobs)) as monitor:
        assert "none was added" in Operator(monitor, "ana").run_schedule("keyed")[0]
    drain(jobs)
    assert workflow.result(0) == [1, 2]
    [skipped] = workflow.steps().find(1, newest_first=True)
    with closing(Monitor(jobs)) as monitor:
        assert "It was skipped" in monitor.job(skipped.id).reason.text


def test_a_slow_read_is_shared_and_the_last_answer_serves_meanwhile():
    memo, reads, gate = Memo(), [], threading.Semaphore(0)

    def read():
        reads.append(gate.acquire(timeout=30))
        return len(reads)

    for _ in range(20):
        with pytest.raises(Pending):
            memo.get("key", read, 0)
    gate.release()
    assert memo.get("key", read, None) == 1
    memo._readings["key"].stale_at = 0
    assert memo.get("key", read, 0) == 1
    memo.outdate()
    with pytest.raises(Pending):
        memo.get("key", read, 0)
    gate.release(2)
    until(lambda: memo.get("key", read, None) == 3)


@pytest.mark.only("postgresql", "mysql")
def test_no_outcome_waits_for_a_log(jobs, sql, kind, table):
    @jobs.task(retry=Retry(delay=0))
    def work():
        log.info("hello")
        if current_job().attempt == 1:  # This attempt's log needs a row of its own.
            raise ValueError

    locker = sql.connect()
    with jobs.worker(lease=60):
        locker.cursor().execute(f"LOCK TABLE {table('log')} {'WRITE' * (kind == 'mysql')}")
        try:
            for _ in range(3):
                assert work.enqueue().result(20) is None
        finally:
            locker.close()


@pytest.mark.only("postgresql", "sqlite")
def test_times_that_no_datetime_holds_break_no_list_and_no_chart(jobs, monitor, sql, table, kind):
    @jobs.task(name="work")
    def work(): ...

    for at in ("'-infinity'", "'infinity'") if kind == "postgresql" else (-1e300, 1.8e12):
        sql(
            f"INSERT INTO {table('job')} (queue, task, payload, run_at) "
            f"VALUES ('q', 'work', '{{}}', {at})"
        )
    assert len(monitor.page(Query()).jobs) == 2
    drain(jobs)
    assert [monitor.job(id).job.state for id in (1, 2)] == ["completed", "scheduled"]
    assert len(monitor.series("1h")) == 60
    assert sql(f"SELECT COUNT(wait_sum) FROM {table('tally')}")[0][0] == 4


def test_a_worker_warns_of_a_queue_that_is_behind_but_not_of_steps_that_wait(jobs, monkeypatch):
    monkeypatch.setattr("skiplock.worker.reporting.metrics.SHORTEST", 0.05)
    monkeypatch.setattr("skiplock.worker.reporting.metrics.SPREAD", 0.1)
    jobs.task(lambda: None, name="unrelated")
    heard, past = [], datetime.now(UTC) - timedelta(minutes=6)
    jobs.on(events.Warning, heard.append)
    step = jobs.prepare("a-step", 1, at=past)
    jobs.enqueue_workflow(step.after(jobs.prepare("a-step", 2, delay=500)))
    jobs.send("late", 1, at=past)
    with jobs.worker():
        until(lambda: heard)
    assert [each.message[:42] for each in heard] == ["The queue 'late' is behind: 1 job(s) wait,"]
