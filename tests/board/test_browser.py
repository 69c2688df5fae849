"""The board in Chromium, as an operator uses it."""

import os
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from urllib.parse import quote

import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright
from starlette.responses import HTMLResponse

from skiplock import current_job
from skiplock.board import Board, Token, changes
from skiplock.monitor import memo
from skiplock.store.queries import pagination
from tests.support.board_data import HTML, ODD, log, set_scene
from tests.support.waiting import until

pytestmark = pytest.mark.slow

TOKEN = "a-token-of-enough-length"
PAGES = "", "queues", "jobs", "failures", "dead-letters", "workflows", "schedules", "workers"
# So that a page refreshes sooner.
HASTE = "{ const later = setTimeout; setTimeout = (run, ms) => later(run, Math.min(ms, 200)) }"

expect.set_options(timeout=30_000)


@contextmanager
def serving(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def scene(jobs):
    with ThreadPoolExecutor() as apart:  # Playwright keeps an event loop running on this thread.
        return apart.submit(set_scene, jobs).result()


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    with sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as browser:
        yield browser


@pytest.fixture
def page(browser, scene, make_app, monkeypatch):
    """Signed in to a board that has none of the app's code. Any script error fails the test."""
    monkeypatch.setattr(memo, "FRESH", 0)
    with ExitStack() as stack:
        board = stack.enter_context(closing(Board(make_app(), authorize=Token(TOKEN))))
        address = stack.enter_context(serving(board))
        page = stack.enter_context(browser.new_page(base_url=address))
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on("request", lambda r: "//127.0.0.1:" in r.url or faults.append(r.url))
        page.goto(f"/#token={TOKEN}")
        expect(page.locator("h1")).to_have_text("Overview")
        yield page
        assert not faults


def press(page, name, said):
    page.get_by_role("button", name=name, exact=True).first.click()
    expect(page.locator(".sheet")).to_contain_text(said)


def test_an_operator_finds_what_is_stuck_and_mends_it(jobs, scene, page):
    assert TOKEN not in page.url
    expect(page.locator(".concern.stuck")).to_contain_text("idle has no worker, and 60 jobs")
    page.goto(f"/jobs/{scene.idle[0].id}")
    expect(page.locator(".reason")).to_have_text("No worker is running. Open its queue →")
    page.get_by_text("Open its queue").click()
    press(page, "Pause idle", "Paused idle")
    assert jobs.queue("idle").settings().paused

    page.get_by_role("link", name="Failures").click()
    group = page.locator("tbody tr", has_text=f"{ODD} in {ODD}")
    group.get_by_role("link", name="Fail").click()
    expect(page.locator("#attempts pre")).to_contain_text("declined [hidden]")
    page.goto(f"/jobs/{scene.failed[0].id}")
    expect(page.locator(".log")).to_contain_text(f"{HTML} with [hidden]")
    page.get_by_role("link", name="Failures").click()
    group.get_by_role("button", name="Retry").click()
    expect(page.locator("h1")).to_have_text("Retry 4 jobs?")
    press(page, "Retry", "Retried 4 jobs.")

    page.get_by_role("link", name="Dead letters", exact=True).click()
    page.get_by_label("Select every job on this page").check()
    press(page, "Redrive", "Redrove 1 job.")
    page.get_by_role("link", name="Schedules").click()
    press(page, f"Run {ODD} now", "Enqueued job")
    page.goto(f"/jobs/{scene.later.id}")
    press(page, "Run now", "Brought forward 1 job.")
    page.goto("/enqueue")
    page.get_by_label("Task").fill(ODD)
    expect(page.get_by_label("Arguments")).to_have_value('{\n  "note": null\n}')
    page.get_by_label("Arguments").fill('{"note": "by hand"}')
    page.get_by_role("button", name="Enqueue").dblclick()
    expect(page.locator("main pre")).to_contain_text("by hand")

    scene.mended, release = True, threading.Event()

    @jobs.task(name="slow")
    def slow():
        release.wait(60)
        log.info("second line")
        current_job().progress(3, 4, "nearly")
        ended.wait(60)

    page.add_init_script(HASTE)
    ended, handle = threading.Event(), slow.enqueue()
    with jobs.worker(name="night-1"):
        try:
            page.goto(f"/jobs/{handle.id}")
            release.set()
            # With no reload: the page keeps itself up to date.
            expect(page.locator(".log")).to_contain_text("second line")
            expect(page.locator("#progress")).to_contain_text("3 of 4 · nearly")
            page.get_by_role("link", name="Workers").click()
            expect(page.locator(".workers")).to_contain_text(f"slow #{handle.id}")
        finally:
            release.set()
            ended.set()
        for each in (*scene.failed, scene.lettered, scene.later, scene.workflow):
            each.result(30)
    assert jobs.where(data={"note": "by hand"}).count() == 1
    page.goto(f"/workflows/{scene.workflow.id}")
    expect(page.locator(".step.completed")).to_have_count(2)


@pytest.mark.only("sqlite")
def test_a_question_keeps_its_count_while_the_page_refreshes(jobs, page, monkeypatch):
    # Every page refreshes while another change is under way.
    monkeypatch.setattr(
        changes.Changes, "long", lambda self: [changes.BulkChange("retry", [], None, list)]
    )
    monkeypatch.setattr("skiplock.board.board.PAGE_TIMEOUT", 0)  # The page comes before its count.
    page.add_init_script(HASTE)
    page.goto("/confirm?change=delete&all=1&queue=idle")
    expect(page.locator("h1")).to_have_text("Delete 60 jobs?")
    late = jobs.send("idle", "late")
    with page.expect_response(lambda response: "Delete 61 jobs?" in response.text()):
        pass
    with page.expect_request("**/confirm?*"):  # The next refresh, so that one has been applied.
        pass
    assert page.locator("h1").inner_text() == "Delete 60 jobs?"
    page.get_by_role("button", name="Delete").click()
    until(lambda: [job.id for job in jobs.where(queue="idle")] == [late.id])


@pytest.mark.only("sqlite")
def test_it_works_by_keyboard_on_a_phone_and_in_the_dark(jobs, scene, page, monkeypatch):
    monkeypatch.setattr(pagination._Budget, "goes_on", lambda pace: False)
    jobs.enqueue_many(jobs.prepare("hay", n) for n in range(250))
    page.keyboard.type("/LATER\n")
    expect(page.locator(".more")).to_have_text("No more jobs match.")
    expect(page.locator("a.row")).to_have_text(f"{ODD} #{scene.later.id}")
    page.keyboard.type("jx")
    expect(page.locator(".picked")).to_have_text("1 selected")
    page.get_by_role("button", name="Delete").press("Enter")
    expect(page.locator("h1")).to_have_text("Delete 1 job?")
    page.get_by_role("button", name="Delete").press("Enter")
    expect(page.locator(".said")).to_have_text("Deleted 1 job.")
    page.wait_for_load_state()
    page.keyboard.type("gs")
    expect(page.locator("h1")).to_have_text("Schedules")

    page.get_by_role("button", name="light and dark").click()
    page.set_viewport_size({"width": 340, "height": 700})
    details = "jobs/2", "workflows/1", f"queue?name={quote(ODD, safe='')}", "enqueue"
    for path in (*PAGES, "limiters", *details):
        page.goto(f"/{path}")
        expect(page.locator("h1")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 340, path
    expect(page.locator("body")).to_have_css("background-color", "rgb(13, 15, 20)")

    # Another port is another origin, but the same site, so the browser does send the cookie.
    target = page.evaluate("location.origin")
    form = f'<form method=post action="{target}/do/queue"><input name=name value=hay>'
    with serving(HTMLResponse(f"{form}<button name=do value=pause>Win</button></form>")) as other:
        page.goto(other)
        page.get_by_text("Win").click()
        expect(page.locator("main")).to_contain_text("came from another site")
    assert not jobs.queue("hay").settings().paused
