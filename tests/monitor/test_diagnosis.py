"""The causes that the overview, a job's page, the commands and the doctor all give."""

import threading
from contextlib import contextmanager

import pydantic
import pytest

from skiplock import Rate, Retry, UsageError
from skiplock.monitor import Operator, memo
from skiplock.monitor.diagnosis import queues, schedules
from skiplock.monitor.diagnosis.concern import Cause
from skiplock.monitor.doctor import examine, fleet
from skiplock.monitor.words import period
from skiplock.store import records
from skiplock.store.metrics import queue_counts
from skiplock.store.metrics.queue_counts import QueueCounts
from skiplock.store.metrics.statistics import QueueStats
from tests.support.waiting import until

sqlite = pytest.mark.only("sqlite")
ONCE = Retry(attempts=1)


@pytest.fixture
def concern(monitor, monkeypatch):
    """Wait for a concern, and check that the doctor reports it too."""
    monkeypatch.setattr(memo, "FRESH", 0)
    monkeypatch.setattr(memo, "FRESH_FACTOR", 0)

    def wait_for(cause, subject="q"):
        def find():
            return [e for e in monitor.concerns(None) if (e.cause, e.subject) == (cause, subject)]

        [found] = until(find)
        last = found.text.rpartition(". ")[2]
        assert any(last in each.found for each in examine(monitor, 60)), found
        return found

    return wait_for


@pytest.fixture
def no_long_wait(monkeypatch):
    for module in (queues, schedules):
        monkeypatch.setattr(module, "LONG_WAIT", 0)


@contextmanager
def busy_worker(jobs, count, **options):
    """A worker whose handlers for the queue q do not return."""
    release = threading.Event()
    jobs.handler("q")(lambda job: release.wait(60))
    handles = [jobs.send("q", n, group="a") for n in range(count)]
    with jobs.worker(lease=2, **options):
        try:
            until(lambda: any(each.running for each in jobs.workers()))
            yield handles
        finally:
            release.set()


@pytest.mark.parametrize(
    ("limits", "slots", "cause", "text"),
    [
        ({"concurrency": 1}, 4, "limit", "The queue is at its limit of 1 running at a time."),
        ({"group_concurrency": 1}, 4, "limit", "The group is at its limit of 1 running at a time."),
        ({"rate": Rate(1, 3600)}, 4, "limit", "The queue starts only 1 per 60 min."),
        ({"rate": Rate(1000)}, 1, "slots", "The queue's workers are busy: 1 of 1 slots are taken."),
    ],
)
def test_a_queue_and_its_job_give_the_same_cause(
    jobs, monitor, concern, no_long_wait, limits, slots, cause, text
):
    jobs.queue("q", **limits)
    with busy_worker(jobs, 3, concurrency=slots) as handles:
        found = concern(cause)
        assert (found.severity, found.job) == ("notice", handles[1].id)
        assert found.text.startswith("2 jobs waiting")
        assert found.text.endswith(text)
        assert monitor.job(handles[1].id).reason.text == text


@sqlite
def test_a_short_wait_under_a_limit_is_no_concern(jobs, monitor):
    jobs.queue("q", concurrency=1)
    with busy_worker(jobs, 2):
        assert monitor.concerns(None) == []


def test_a_failed_job_that_holds_up_its_group_is_a_problem_at_once(jobs, concern):
    jobs.queue("q", ordered=True, retry=ONCE)
    jobs.handler("q")(lambda job: 1 / job.data)
    failed = jobs.send("q", 0, group="a")
    jobs.send("q", 1, group="a")
    with jobs.worker():
        until(jobs.queue("q").blocked_groups)
        found = concern("order")
    assert (found.severity, found.job) == ("problem", failed.id)
    assert f"job {failed.id} has failed" in found.text


@sqlite
def test_paused_workers_are_a_warning_with_or_without_a_backlog(jobs, concern):
    jobs.handler("q")(lambda job: None)
    with jobs.worker(name="ann", lease=2) as worker:
        worker.pause()
        assert concern("workers_paused", None)[:4:3] == ("warning", "1 of 1 worker paused: ann.")
        jobs.send("q", 1)
        assert "Every worker that serves q is paused" in concern("workers_paused").text


def test_a_wave_of_retries_and_expired_jobs_are_warnings(jobs, concern):
    jobs.queue("q", retry=Retry(delay=3600))
    jobs.handler("q")(lambda job: 1 / 0)
    jobs.handler("unserved")(lambda job: None)
    for n in range(queues.LEAST_RETRIES):
        jobs.send("q", n)
    jobs.send("q", 0, delay=3600)
    jobs.send("unserved", 0, expires=0.01)
    with jobs.worker(queues=["q"], lease=2):
        assert concern("retries").text.startswith("10 jobs waiting for a retry.")
        assert concern("expired", "unserved").text == (
            "1 job expired while waiting, in the last 10 min. "
            "No running worker serves the queue unserved."
        )


def test_an_unknown_task_or_queue_is_not_reported_as_a_missing_worker(jobs, monitor, concern):
    jobs.task(name="send_receipt", queue="email")(lambda: None)
    with jobs.worker(queues=["email"]):
        misspelt = [jobs.send(queue, {}, task="send_reciept") for queue in ("email", "q")]
        text = "No code declares the task send_reciept. Did you mean 'send_receipt'?"
        assert concern("unknown_task", "email").text == f"1 job set aside. {text}"
        assert concern("unknown_task").severity == "problem"
        assert [monitor.job(each.id).reason.text for each in misspelt] == [text, text]
        jobs.send("emial", {}, task="send_receipt", delay=3600)
        found = concern("undeclared_queue", "emial")
    assert found.severity == "warning"
    assert found.text.endswith("which no code declares. Did you mean 'email'?")


def test_steps_that_wait_for_parents_and_dead_letters_are_no_backlog(jobs, monitor):
    jobs.queue("q", dead_letter="dead", retry=ONCE)
    jobs.handler("q")(lambda job: 1 / 0)
    jobs.task(name="idle", queue="empty")(lambda: None)
    jobs.send("q", 0)
    jobs.worker().run(until_idle=True)
    jobs.enqueue_workflow(jobs.prepare("steps", 2).after(jobs.prepare("steps", 1, delay=3600)))
    stats = {each.name: each for each in jobs.stats()}
    assert (stats["dead"].ready, stats["steps"].blocked) == (1, 1)
    assert stats["empty"] == QueueStats("empty")
    assert not any(each.backlog for each in stats.values())
    assert {e.cause for e in monitor.concerns(None) if e.subject == "dead"} == {"dead_letters"}
    assert "empty" in [each.stats.name for each in monitor.queues(QueueCounts())]


def test_a_declaration_that_left_the_code_is_marked_and_can_be_cleared(make_app, monitor, concern):
    old, new, operator = make_app(), make_app(), Operator(monitor, "ana")
    old.queue("q", retention=0, concurrency=1)
    old.handler("q")(lambda job: 42)
    new.handler("q")(lambda job: 42)
    with old.worker():
        assert monitor.concerns(None) == []
        with pytest.raises(UsageError, match="A running worker declares"):
            operator.clear_declaration("q")
    new.queue("q").override(timeout=7)
    with new.worker():
        found = concern("stale_declaration")
        assert "concurrency 1" in found.text
        assert "retention 0 ms" in found.text
        operator.clear_declaration("q")
    settings = new.queue("q").settings()
    assert (settings.limits.any, settings.policy.timeout) == (False, 7)
    with new.worker():
        assert new.send("q", 0).result(30) == 42


def test_a_schedule_whose_queue_has_no_worker_is_late_and_piles_up_no_jobs(
    jobs, store, sql, table, monitor, concern
):
    ticks = []
    jobs.handler("q")(lambda job: ticks.append(job.tick))
    jobs.handler("other")(lambda job: None)
    jobs.schedule("report", 3600, jobs.prepare("q", 0))
    jobs.schedule("every-tick", 3600, jobs.prepare("q", 1), missed="all")
    jobs.schedule("fetched", 3600, jobs.prepare("by-hand", 2))

    def tick_again():
        sql(f"UPDATE {table('schedule')} SET next_tick = next_tick - 3600")
        jobs.worker(queues=["other"]).run(until_idle=True)

    for _ in range(4):
        tick_again()
    made = {each.name: jobs.where(schedule=each.name).count() for each in jobs.schedules.all()}
    assert made == {"report": 1, "every-tick": 3, "fetched": 3}
    with jobs.worker(queues=["other"]):
        for name in ("report", "every-tick"):
            assert concern("schedule", name).text.endswith("No running worker serves the queue q.")
    lateness = monitor.schedule_lateness()
    assert lateness["report"] > 3600 > lateness["fetched"] == 0
    jobs.worker().run(until_idle=True)
    assert jobs.where(schedule="report", state="completed").count() == 2


def test_a_worker_that_has_just_started_is_not_said_to_have_died(jobs, monitor):
    before = monitor.deployment()
    monitor.deployment = lambda: before
    with busy_worker(jobs, 1, name="ann") as [handle]:
        assert monitor.job(handle.id).reason.text == "The worker ann has it."


@pytest.mark.parametrize("state", ["running", "blocked"])
def test_a_job_that_moves_on_while_it_is_read_is_given_no_false_cause(
    jobs, monitor, sql, table, state
):
    handle, find = jobs.send("q", 1), monitor._find
    had = "worker = 7" if state == "running" else "waits_for = 'parents'"
    sql(f"UPDATE {table('job')} SET state = '{state}', {had}")

    def find_and_move_on(*args):
        found = find(*args)
        sql(f"UPDATE {table('job')} SET state = 'ready', worker = 0, waits_for = NULL")
        return found

    monitor._find = find_and_move_on
    status = monitor.job(handle.id)
    assert (status.job.state, status.reason.text) == (state, "Its state has just changed.")


@sqlite
def test_the_doctor_has_a_check_for_every_cause():
    reported = [cause for causes in fleet.CAUSES.values() for cause in causes]
    assert sorted(reported) == sorted(Cause.__args__)


def enqueue_failures_on_two_lines(jobs):
    """The first job fails on one line, and the other three on another."""

    class Order(pydantic.BaseModel):
        id: int

    @jobs.task(retry=ONCE)
    def parse(kind: int):
        if kind:
            Order.model_validate({"id": f"no {kind}"})
        Order.model_validate({})

    return jobs.enqueue_many(map(parse.prepare, range(4)))


@sqlite
def test_failures_are_grouped_by_the_applications_own_line(jobs, monitor):
    enqueue_failures_on_two_lines(jobs)
    jobs.worker().run(until_idle=True)
    assert sorted(each.group.jobs for each in monitor.failures(None, None).groups) == [1, 3]


def test_a_chart_keeps_the_peak_of_a_backlog_that_drained_within_one_point(monitor, store):
    now = store(records.now) // 7200 * 7200
    for later, (a, b) in enumerate([(852, 1), (100, 300), (0, 0)]):
        counted = [QueueStats("a", backlog=a), QueueStats("b", backlog=b)]
        store(queue_counts.save, QueueCounts(now + later, 0, counted))
    peaks = [store(queue_counts.backlogs, 7200, int(now), name) for name in (None, "a", "b")]
    assert peaks == [{now: 853}, {now: 852}, {now: 300}]


def test_a_chosen_duration_is_not_rounded():
    shown = map(period, [60 * 3600, 2 * 86400, 90, 150, 5400, 0.25])
    assert list(shown) == ["60 h", "2 days", "90 s", "150 s", "90 min", "250 ms"]


@sqlite
def test_the_edges_that_a_continuation_needs_are_not_drawn_as_optional(jobs):
    @jobs.task(queue="elsewhere")
    def part(n: int) -> int: ...

    @jobs.task
    def whole():
        return [part.prepare(1).output, part.prepare(2).output_or_none]

    handle = whole.enqueue()
    jobs.worker(queues=["default"]).run(until_idle=True)
    edges = jobs.workflow(handle.get().workflow).diagram().edges
    assert [(child, needed) for _, child, needed in edges] == [
        (handle.id, True),
        (handle.id, False),
    ]
