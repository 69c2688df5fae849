"""Nothing moves under the pointer, and a page that is held still says so."""

import pytest
from playwright.sync_api import expect

from tests.board.browsing import HASTE, button, press, refreshed, sign_in, start_long_change
from tests.support.board_data import ODD

pytestmark = pytest.mark.slow

sqlite = pytest.mark.only("sqlite")


def point_at(page, control):
    """Return the control's place, once the page takes clicks."""
    control.hover()
    return control.bounding_box()


def click(page, count):
    page.mouse.down(click_count=count)
    page.mouse.up(click_count=count)


def paused(jobs):
    return [each.name for each in jobs.stats() if each.paused]


@sqlite
def test_the_second_click_of_a_slow_double_click_does_nothing_on_the_next_page(jobs, page):
    page.goto("/queues")
    before = point_at(page, button(page, "Pause idle"))
    click(page, 1)
    expect(page.locator(".said")).to_contain_text("Paused idle")
    assert point_at(page, button(page, "Resume idle"))["y"] == before["y"]
    page.evaluate("addEventListener('submit', event => window.sent = !event.preventDefault())")
    click(page, 2)
    assert not page.evaluate("window.sent")
    click(page, 1)
    assert page.evaluate("window.sent")
    assert paused(jobs) == ["idle"]


@sqlite
@pytest.mark.parametrize("script", [True, False])
def test_a_new_page_takes_no_click_at_first(jobs, open_page, script):
    """A double tap, or a browser without scripts, gives no count of clicks."""
    page = open_page(java_script_enabled=script)
    page.goto("/queues")
    sign_in(page)
    point_at(page, button(page, "Pause idle"))
    # Stop the clock of animations, so that the second click is in time on any machine.
    devtools = page.context.new_cdp_session(page)
    devtools.send("Animation.enable")
    devtools.send("Animation.setPlaybackRate", {"playbackRate": 0})
    with page.expect_navigation():
        click(page, 1)
    expect(button(page, "Resume idle")).to_be_visible()
    click(page, 1)
    devtools.send("Animation.setPlaybackRate", {"playbackRate": 1})
    press(page, "Pause pay", "Paused pay")
    assert paused(jobs) == ["idle", "pay"]


@sqlite
def test_a_double_click_on_retry_does_not_cancel_the_workflow(scene, page):
    page.goto(f"/workflows/{scene.workflow.id}")
    point_at(page, button(page, "Retry what failed"))
    click(page, 1)
    expect(page.locator(".said")).to_contain_text("Brought back")
    point_at(page, button(page, "Cancel"))
    click(page, 2)
    refreshed(page)
    expect(page.locator(".heading .state")).to_have_text("running")


@sqlite
def test_no_notice_moves_the_page(page, monkeypatch):
    page.add_init_script(HASTE)
    page.goto("/schedules")
    place = page.locator("table").bounding_box
    before = place()["y"]
    press(page, f"Pause {ODD}", "Paused")
    start_long_change(monkeypatch)
    # The pointer holds the list, but not the notices.
    expect(page.locator("#news")).to_have_text("Retrying: 1 job so far.")
    ticks = iter(range(0, 10**9, 60))
    monkeypatch.setattr("skiplock.board.board.monotonic", lambda: next(ticks))
    expect(page.locator("#news")).to_contain_text("The database is slow")
    page.context.set_offline(True)
    expect(page.locator("#offline")).to_be_visible()
    assert place()["y"] == before
    page.get_by_label("Dismiss").click()
    expect(page.locator(".said")).to_be_hidden()


@sqlite
def test_an_action_far_down_a_page_leaves_its_row_in_place(jobs, page):
    jobs.enqueue_many(jobs.prepare(f"q{n:02}", n) for n in range(60))
    page.goto("/queues")
    before = point_at(page, button(page, "Pause q40"))
    press(page, "Pause q40", "Paused q40")
    page.wait_for_load_state()
    assert button(page, "Resume q40").bounding_box()["y"] == pytest.approx(before["y"], abs=1)


@sqlite
@pytest.mark.parametrize("appears", [True, False])
def test_a_concern_that_comes_or_goes_waits_for_the_pointer_to_leave(jobs, page, appears):
    jobs.queue("calm").override(concurrency=1)
    jobs.send("calm", 1, delay=3600 * appears)
    page.add_init_script(HASTE)
    page.goto("/queue?name=calm")
    concern = page.locator(".concern", has_text="1 job waiting")
    expect(page.get_by_text("Looking for problems")).to_have_count(0)
    expect(concern).to_have_count(int(not appears))
    before = point_at(page, apply := button(page, "Apply"))
    jobs.where(queue="calm", state=["ready", "scheduled"]).update(delay=3600 * (not appears))
    expect(page.locator("#held")).to_contain_text("held still while you are on a link or a button")
    refreshed(page)
    assert apply.bounding_box() == before
    expect(concern).to_have_count(int(not appears))
    page.mouse.move(0, 0)
    expect(concern).to_have_count(int(appears))
    expect(page.locator("#held")).to_be_hidden()


@sqlite
def test_a_page_updates_around_a_button_but_does_not_change_what_it_does(jobs, page):
    page.add_init_script(HASTE)
    page.goto("/queue?name=idle")
    point_at(page, button(page, "Pause idle"))
    jobs.send("idle", 61)
    expect(page.locator(".tiles strong").first).to_have_text("61")
    jobs.queue("idle").pause()
    expect(page.locator("#held")).to_be_visible()
    expect(button(page, "Pause idle")).to_be_visible()
    page.mouse.move(0, 0)
    expect(button(page, "Resume idle")).to_be_visible()


@sqlite
def test_a_list_that_is_held_still_says_why(jobs, page):
    page.add_init_script(HASTE)
    page.goto("/jobs?queue=idle")
    held, first = page.locator("#held"), page.locator("a.row").first
    for hold, release, why in [
        (first.hover, lambda: page.mouse.move(0, 0), "on a link or a button"),
        (
            lambda: (page.locator("[name=job]").first.check(), page.mouse.move(0, 0)),
            lambda: (page.locator("[name=job]").first.uncheck(), page.mouse.move(0, 0)),
            "jobs are selected",
        ),
        (page.locator("h1").select_text, lambda: page.evaluate("getSelection().empty()"), "text"),
        (button(page, "Live").click, button(page, "Paused").click, "paused"),
    ]:
        hold()
        expect(held).to_contain_text(why)
        shown, new = first.inner_text(), jobs.send("idle", 0)
        if "selected" in why or "link" in why:  # The rest of the page is still refreshed.
            refreshed(page)
        assert first.inner_text() == shown
        release()
        expect(first).to_contain_text(f"#{new.id}")
        expect(held).to_be_hidden()
    page.get_by_role("link", name="Next page").click()
    expect(page.locator("#still")).to_contain_text("Later pages do not refresh. Read at")
    page.goto("/jobs?search=idle")
    expect(page.locator("#still")).to_contain_text("Search results do not refresh.")
