"""After a mistake or a fault, the browser has a way to go on."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

from skiplock import DatabaseBusy, Retry, Unique
from skiplock.board import Board, allow_everyone
from skiplock.monitor import Monitor
from skiplock.store.queries import pagination
from tests.board.browsing import button, press, sign_in
from tests.support.board_data import ODD, TOKEN, serving

pytestmark = pytest.mark.slow

sqlite = pytest.mark.only("sqlite")


@sqlite
def test_signing_in_after_a_wrong_token_and_signing_out(open_page):
    page = open_page()
    page.goto("/queues")
    sign_in(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("not this board's token")
    sign_in(page)
    expect(page.locator("h1")).to_have_text("Queues")
    button(page, "Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.goto("/queues").status == 401

    page.goto("/#token=an-earlier-token")
    expect(page.get_by_role("alert")).to_be_visible()
    page.goto(page.url)  # This address is the one that the form was sent to.
    sign_in(page)
    expect(page.locator("h1")).to_have_text("Overview")
    button(page, "Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    page.goto(f"/sign-in#token={TOKEN}")
    expect(page.locator("h1")).to_have_text("Overview")


@sqlite
@pytest.mark.parametrize("fault", ["database", "network"])
def test_a_search_that_is_interrupted_says_so_and_goes_on(jobs, scene, page, monkeypatch, fault):
    monkeypatch.setattr(pagination._Budget, "goes_on", lambda pace: False)
    jobs.enqueue_many(jobs.prepare("hay", n) for n in range(250))
    newest, read = jobs.send("hay", "later"), Monitor.page

    def busy(self, query, cursor=None, **options):
        if cursor:
            raise DatabaseBusy("The <b>table</b> is locked.")
        return read(self, query, cursor, **options)

    with monkeypatch.context() as patch:
        if fault == "database":
            patch.setattr(Monitor, "page", busy)
        else:
            page.route("**/*cursor=*", lambda route: route.abort())
        page.goto("/jobs?search=later")
        cause = "The <b>table</b> is locked." if fault == "database" else "does not answer"
        expect(page.locator(".more")).to_contain_text(cause)
    page.unroute_all()
    page.get_by_role("link", name="Try again").click()
    expect(page.locator(".more")).to_have_text("No more jobs match.")
    expect(page.locator("a.row")).to_have_text([f"hay #{newest.id}", f"{ODD} #{scene.later.id}"])


@sqlite
def test_without_scripts_a_form_is_corrected_and_a_question_is_answered(jobs, scene, open_page):
    page = open_page(java_script_enabled=False)
    page.goto("/queue?name=idle")
    sign_in(page)
    page.get_by_label("Running at a time").fill("4")
    page.get_by_label("Starts").fill("0")
    page.locator("[name=per]").select_option("minute")
    press(page, "Apply", "count must be a whole number from 1")
    page.get_by_label("Starts").fill("30")
    press(page, "Apply", "idle now has concurrency 4, rate 30 per 60 s.")
    expect(page.locator("h1")).to_have_text("Queues idle")

    workflow = jobs.enqueue_workflow(jobs.prepare("idle", 1))
    page.goto(f"/workflows/{workflow.id}")
    press(page, "Cancel", f"Cancel workflow {workflow.id}?")
    page.get_by_role("link", name="Go back").click()
    expect(page.locator(".heading .state")).to_have_text("running")
    press(page, "Cancel", f"Cancel workflow {workflow.id}?")
    press(page, "Cancel the workflow", f"Cancelled workflow {workflow.id}.")
    expect(page.locator(".heading .state")).to_have_text("cancelled")


@sqlite
def test_an_error_in_a_unique_function_is_named_and_the_form_can_be_corrected(jobs, browser):
    @jobs.task(name="ship", unique=Unique(key=lambda order: order["id"]))
    def ship(order: dict): ...

    with (
        closing(Board(jobs, authorize=allow_everyone)) as board,
        serving(board) as address,
        browser.new_page(base_url=address) as page,
    ):
        assert page.goto("/static/missing.js").status == 404
        page.goto("/enqueue")
        page.get_by_label("Task").fill("ship")
        page.get_by_label("Arguments").fill(typed := '{"order": {"di": 7}}')
        press(page, "Enqueue", "The application's code raised KeyError: 'id'")
        expect(page.get_by_label("Arguments")).to_have_value(typed)
        expect(page.get_by_role("link", name="Go back")).to_have_attribute("href", "/jobs")
        page.get_by_label("Arguments").fill(typed.replace("di", "id"))
        press(page, "Enqueue", "Enqueued job 1 in default.")


@sqlite
def test_a_step_that_cannot_be_retried_or_deleted_says_why(jobs, page, apart):
    jobs.queue("q", retry=Retry(attempts=1))
    jobs.handler("q")(lambda job: 1 / job.data)
    done = jobs.prepare("q", 1)
    skipped = jobs.prepare("q", 2).after(jobs.prepare("q", 0).after(done))
    workflow = jobs.enqueue_workflow(skipped)
    apart(lambda: jobs.worker(queues=["q"]).run(until_idle=True))
    page.goto(f"/jobs/{workflow.handle(done).id}")
    press(page, "Delete", "nor a step whose workflow may need its result")
    page.goto(f"/jobs/{workflow.handle(skipped).id}")
    expect(page.locator("main button")).to_have_text(["Delete"])
    page.get_by_text("Open its workflow").click()
    press(page, "Retry what failed", "Brought back 2 steps.")
