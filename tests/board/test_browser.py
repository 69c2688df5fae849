"""The board in Chromium, as an operator uses it."""

import threading
from urllib.parse import quote

import pytest
from playwright.sync_api import expect
from starlette.responses import HTMLResponse

from skiplock import Retry, current_job
from skiplock.store.queries import pagination
from tests.board.browsing import HASTE, press, refreshed, start_long_change
from tests.support.board_data import HTML, ODD, TOKEN, log, serving, troubled_fleet
from tests.support.waiting import until

pytestmark = pytest.mark.slow

sqlite = pytest.mark.only("sqlite")
PAGES = "", "queues", "jobs", "failures", "dead-letters", "workflows", "schedules", "workers"


def test_an_operator_finds_what_is_stuck_and_mends_it(jobs, scene, page):
    assert TOKEN not in page.url
    expect(page.locator(".concern", has_text="idle: 60 jobs")).to_contain_text("No worker")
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


@sqlite
def test_a_question_keeps_its_count_while_the_page_refreshes(jobs, page, monkeypatch):
    # Every page refreshes while another change is under way.
    start_long_change(monkeypatch)
    monkeypatch.setattr("skiplock.board.board.PAGE_TIMEOUT", 0)  # The page comes before its count.
    page.add_init_script(HASTE)
    page.goto("/confirm?change=delete&all=1&queue=idle")
    expect(page.locator("h1")).to_have_text("Delete 60 jobs?")
    late = jobs.send("idle", "late")
    with page.expect_response(lambda response: "Delete 61 jobs?" in response.text()):
        pass
    refreshed(page)
    assert page.locator("h1").inner_text() == "Delete 60 jobs?"
    page.get_by_role("button", name="Delete").click()
    until(lambda: [job.id for job in jobs.where(queue="idle")] == [late.id])


@sqlite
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
    for path in (*PAGES, "limiters", "activity", *details):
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


@sqlite
def test_a_phone_shows_ticks_blocked_jobs_and_every_page_of_the_menu(make_app, jobs, page):
    page.set_viewport_size({"width": 340, "height": 700})
    with troubled_fleet(make_app(), make_app()):
        page.goto("/schedules")
        digest = page.locator("tbody tr", has_text="digest")
        tick = f"{jobs.schedules.get('digest').next_tick:%d %b %Y %H:%M}"
        for text in ("every 60 h", tick, "Last: never", "No running worker serves"):
            expect(digest).to_contain_text(text, use_inner_text=True)
        page.goto("/queues")
        page.locator("tbody tr", has_text="ledger").get_by_role("link", name="2 blocked").click()
        expect(page.locator("a.row")).to_have_count(2)
        for path in ("/", "/activity", "/queue?name=mail", "/dead-letters?queue=letters"):
            page.goto(path)
            expect(page.locator("h1")).to_be_visible()
            for each in page.locator(".side nav a, main a:visible, main .tag:visible").all():
                box = each.bounding_box()
                assert 0 <= box["x"] <= box["x"] + box["width"] <= 340, each.inner_text()
        for link in page.locator(".side nav a").all():
            assert link.evaluate("link => link.scrollWidth <= link.clientWidth")


@sqlite
def test_a_worker_is_paused_resumed_and_after_a_question_stopped(jobs, page):
    with jobs.worker(name="ann", queues=["none"], lease=2) as worker:
        page.goto("/workers")
        press(page, "Pause ann", "Asked 1 worker to pause.")
        until(lambda: worker.paused)
        page.mouse.move(0, 0)
        press(page, "Resume ann", "Asked 1 worker to resume.")
        until(lambda: not worker.paused)
        press(page, "Stop ann", "Stop the worker ann?")
        press(page, "Stop the worker", "Asked 1 worker to stop.")
        assert worker.wait(30)
    page.keyboard.type("ga")
    expect(page.locator("tbody tr")).to_contain_text(["stop ann", "resume ann", "pause ann"])


@sqlite
@pytest.mark.parametrize("size", [(1280, 720), (340, 700)])
def test_a_large_graph_opens_at_its_failed_step(make_app, page, apart, size):
    jobs, step = make_app(), None
    for n in range(230):
        task = jobs.task(name=f"t{n}", queue="long", retry=Retry(attempts=1))
        call = task(lambda n: 1 / (n - 220)).prepare(n)
        step = call.after(step) if step else call
    workflow = jobs.enqueue_workflow(step)
    apart(lambda: jobs.worker().run(until_idle=True))
    page.set_viewport_size(dict(zip(("width", "height"), size, strict=True)))
    page.add_init_script(HASTE)
    page.goto(f"/workflows/{workflow.id}")
    expect(page.locator(".step.failed")).to_contain_text("t220")
    expect(page.locator(".step.failed")).to_be_in_viewport(ratio=0.9)
    page.locator(".graph").evaluate("graph => graph.scrollTo(0, 0)")
    refreshed(page)
    expect(page.locator(".step.failed")).not_to_be_in_viewport()
