"""The pages in Chromium, the commands and the doctor all give one cause, and a true one."""

import re
import threading

import pytest
from playwright.sync_api import expect

from skiplock import Rate, Retry
from skiplock.monitor.diagnosis import queues
from skiplock.store import records
from skiplock.store.metrics import queue_counts
from skiplock.store.metrics.queue_counts import QueueCounts
from skiplock.store.metrics.statistics import QueueStats
from tests.board.browsing import HASTE, press
from tests.cli import test_admin
from tests.monitor.overdue import overdue_job
from tests.monitor.test_diagnosis import busy_worker, enqueue_failures_on_two_lines
from tests.support.waiting import until

pytestmark = pytest.mark.slow

run = test_admin.run
sqlite = pytest.mark.only("sqlite")
ONCE = Retry(attempts=1)


@pytest.fixture
def scene(jobs):
    """These tests start from an empty database."""


@pytest.fixture
def everywhere(page, run, apart):
    """Checks that a queue's concern is shown in each place, and as the reason of a given job."""
    page.add_init_script(HASTE)

    def printed(command, status=0):
        return " ".join(apart(lambda: run(command, status=status)).stdout.split())

    def check(text, *, job=None, queue="q", is_problem=False):
        for path in ("/", f"/queue?name={queue}"):
            page.goto(path)
            expect(page.locator(".concern", has_text=text).first).to_be_visible()
        assert text in printed("queues")
        assert text in printed("doctor", int(is_problem))
        if job:
            page.goto(f"/jobs/{job.id}")
            expect(page.locator(".reason")).to_contain_text(text)
            assert text in printed(f"jobs show {job.id}")

    return check


@sqlite
@pytest.mark.parametrize(
    ("limits", "slots", "text"),
    [
        ({"concurrency": 1}, 4, "The queue is at its limit of 1 running at a time."),
        ({"rate": Rate(1, 3600)}, 4, "The queue starts only 1 per 60 min."),
        ({"rate": Rate(1000)}, 1, "The queue's workers are busy: 1 of 1 slots are taken."),
    ],
    ids=["concurrency", "rate", "slots"],
)
def test_a_queue_says_which_limit_holds_it(jobs, everywhere, monkeypatch, limits, slots, text):
    monkeypatch.setattr(queues, "LONG_WAIT", 0)
    jobs.queue("q", **limits)
    with busy_worker(jobs, 3, concurrency=slots) as handles:
        everywhere(text, job=handles[1])


@sqlite
def test_a_failed_job_that_holds_up_its_group_is_shown_at_once(jobs, everywhere):
    jobs.queue("q", ordered=True, retry=ONCE)
    jobs.handler("q")(lambda job: 1 / job.data)
    failed, held = (jobs.send("q", n, group="a") for n in (0, 1))
    with jobs.worker():
        until(jobs.queue("q").blocked_groups)
        everywhere(f"in order, and job {failed.id} has failed.", job=held, is_problem=True)


@sqlite
def test_paused_workers_are_shown_at_once(jobs, everywhere):
    jobs.handler("q")(lambda job: None)
    with jobs.worker(lease=2) as worker:
        worker.pause()
        until(lambda: jobs.workers()[0].paused)
        everywhere("Every worker that serves q is paused", job=jobs.send("q", 1))


@sqlite
def test_an_overdue_job_is_shown_at_once(jobs, everywhere):
    with overdue_job(jobs):
        everywhere("1 overdue job, still running past the timeout", queue="default")


@sqlite
def test_a_wave_of_retries_and_jobs_that_expired_unserved_are_shown_at_once(jobs, everywhere):
    jobs.queue("q", retry=Retry(delay=3600))
    jobs.handler("q")(lambda job: 1 / 0)
    jobs.handler("unserved")(lambda job: None)
    jobs.enqueue_many(jobs.prepare("q", n) for n in range(queues.LEAST_RETRIES))
    jobs.send("unserved", 0, expires=0.01)
    with jobs.worker(queues=["q"], lease=2):
        everywhere("10 jobs waiting for a retry.")
        everywhere("1 job expired while waiting", queue="unserved")


@sqlite
def test_an_unknown_task_and_an_undeclared_queue_are_named(jobs, everywhere):
    jobs.task(name="send_receipt", queue="email")(lambda: None)
    with jobs.worker():
        jobs.send("emial", {}, task="send_receipt", delay=3600)
        everywhere("which no code declares. Did you mean 'email'?", queue="emial")
        misspelt = jobs.send("email", {}, task="send_reciept")
        text = "No code declares the task send_reciept. Did you mean 'send_receipt'?"
        everywhere(text, job=misspelt, queue="email", is_problem=True)


@sqlite
def test_a_declaration_that_left_the_code_is_marked_and_forgotten(jobs, make_app, page, everywhere):
    (old := make_app()).queue("q", concurrency=1)
    old.connect()
    jobs.handler("q")(lambda job: None)
    with jobs.worker():
        everywhere("No running worker declares these options, which still apply: concurrency 1.")
        expect(page.locator("dd .tag")).to_have_text("no running worker declares this")
        press(page, "Forget the declaration", "Forget the declaration of q?")
        press(page, "Forget the declaration", "The defaults, with no limit.")
    assert not jobs.queue("q").settings().limits.any


@sqlite
def test_a_late_schedule_is_shown_at_once(jobs, page, run, apart, sql, table):
    jobs.handler("q")(lambda job: None)
    jobs.schedules.set("report", 3600, jobs.prepare("q", 0))
    sql(f"UPDATE {table('schedule')} SET next_tick = next_tick - 4 * 3600")
    late = re.compile(r"Its tick is [\d.]+ h late\. No worker is running\.")
    page.goto("/")
    page.locator(".concern.bad", has_text=late).click()
    expect(page.locator("tbody tr", has_text="report")).to_contain_text(late)
    for command, status in (("schedules", 0), ("queues", 0), ("doctor", 1)):
        assert late.search(apart(lambda: run(command, status=status)).stdout)  # noqa: B023


@sqlite
def test_steps_that_wait_for_parents_and_dead_letters_are_not_shown_as_backlog(jobs, page, apart):
    jobs.queue("q", dead_letter="dead", retry=ONCE)
    jobs.handler("q")(lambda job: 1 / 0)
    jobs.handler("empty")(lambda job: None)
    jobs.send("q", 0)
    apart(lambda: jobs.worker().run(until_idle=True))
    jobs.enqueue_workflow(jobs.prepare("q", 2).after(jobs.prepare("q", 1, delay=3600)))
    page.goto("/")
    expect(page.locator(".concern", has_text="1 dead letter waiting")).to_be_visible()
    expect(page.locator("tbody th > a")).to_have_text(["dead", "empty", "q"])
    expect(page.locator("main")).not_to_contain_text(re.compile(r"\d jobs? waiting|no worker"))


@sqlite
def test_errors_of_one_library_from_two_lines_are_deleted_apart(jobs, page, apart):
    kept, *_ = enqueue_failures_on_two_lines(jobs)
    apart(lambda: jobs.worker().run(until_idle=True))
    page.goto("/failures")
    expect(page.locator("tbody tr")).to_have_count(2)
    page.locator("tbody tr", has_text="valid integer").get_by_text("Delete").click()
    expect(page.locator("h1")).to_have_text("Delete 3 jobs?")
    expect(page.locator("dl")).to_contain_text("ValidationError: 1 validation error for Order")
    press(page, "Delete", "Deleted 3 jobs.")
    assert [job.id for job in jobs.where()] == [kept.id]


@sqlite
def test_a_running_thread_is_asked_to_stop_and_not_said_to_be_cancelled(jobs, page):
    started, release = threading.Event(), threading.Event()
    jobs.handler("q")(lambda job: started.set() or release.wait(60))
    handle = jobs.send("q", 1)
    page.add_init_script(HASTE)
    with jobs.worker():
        try:
            assert started.wait(30)
            page.goto(f"/jobs/{handle.id}")
            press(page, "Cancel", "It has been asked to stop.")
            expect(page.locator(".said")).to_have_text(re.compile("^Asked 1 running job to stop."))
        finally:
            release.set()
        page.mouse.move(0, 0)
        expect(page.locator(".heading .state")).to_have_text("completed")


@sqlite
def test_a_retry_of_a_step_with_a_dead_letter_is_refused_in_red(jobs, page, apart):
    jobs.queue("q", dead_letter="dead", retry=ONCE)
    jobs.handler("q")(lambda job: 1 / 0)
    workflow = jobs.enqueue_workflow(jobs.prepare("q", 0))
    apart(lambda: jobs.worker().run(until_idle=True))
    page.goto(f"/workflows/{workflow.id}")
    press(page, "Retry what failed", "No step was retried.")
    expect(page.locator(".notice.bad:visible")).to_contain_text("needs a redrive, from dead")
    expect(page.locator(".notice.good")).to_have_count(0)
    page.get_by_role("link", name="Go back").click()
    expect(page.locator(".step.failed")).to_be_visible()


@sqlite
def test_the_long_charts_show_the_peak_of_a_backlog_that_drained_at_once(jobs, page, store):
    at = store(records.now) - 7200
    for backlog in (0, 852, 0):
        store(queue_counts.save, QueueCounts(at, 0, [QueueStats("q", backlog=backlog)]))
    for period in ("24h", "7d"):
        with page.expect_navigation():
            page.get_by_role("link", name=period).click()
        chart = page.locator("figure", has_text="Backlog")
        expect(chart).to_contain_text("852 at the peak")
        # The line is drawn in a box that is 100 high, and the axis ends at 1,000.
        height = chart.locator("path.line").evaluate("line => line.getBBox().height")
        assert height == pytest.approx(85.2, abs=0.1)


@sqlite
def test_only_the_edge_that_a_continuation_does_not_need_is_dashed(jobs, page, apart):
    @jobs.task(queue="elsewhere")
    def part(n: int) -> int: ...

    @jobs.task
    def whole():
        return [part.prepare(1).output, part.prepare(2).output_or_none]

    handle = whole.enqueue()
    apart(lambda: jobs.worker(queues=["default"]).run(until_idle=True))
    page.goto(f"/workflows/{handle.get().workflow}")
    is_solid = "edges => edges.map(edge => getComputedStyle(edge).strokeDasharray == 'none')"
    assert page.locator(".edge").evaluate_all(is_solid) == [True, False]
