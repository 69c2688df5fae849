"""In Chromium, a search finds and a change touches only what was meant, and leaves a trace."""

from datetime import timedelta

import pytest
from playwright.sync_api import expect

from skiplock import Retry
from tests.board.browsing import button, press
from tests.support.board_data import troubled_fleet

pytestmark = pytest.mark.slow

sqlite = pytest.mark.only("sqlite")


@pytest.fixture
def scene(jobs):
    """These tests start from an empty database."""


@pytest.fixture
def trouble(jobs, make_app):
    with troubled_fleet(make_app(), jobs) as fleet:
        fleet.worker.stop()
        assert fleet.worker.wait(30)
        yield fleet


def search(page, text):
    page.get_by_label("Find a job").fill(text)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def expect_listed(page, *handles):
    expect(page.locator("a.row .id")).to_have_text([f"#{each.id}" for each in handles])


@sqlite
def test_a_number_offers_both_meanings_and_copied_text_finds_its_job(jobs, page):
    first = jobs.send("q", {"order": 50, "to": "Zoë Lee"})
    mention = jobs.send("q", {"order": first.id})
    search(page, str(first.id))
    expect_listed(page, mention)
    page.get_by_text(f"Open job {first.id}").click()
    expect(page.locator("h1 .id")).to_have_text(f"#{first.id}")
    as_on_its_page = page.locator("main pre").inner_text().splitlines()[1]
    page.goto("/jobs")
    for copied in (page.locator("tbody code").last.inner_text(), "order=50", as_on_its_page):
        search(page, copied)
        expect_listed(page, first)


@sqlite
def test_the_filter_form_finds_jobs_by_header_and_by_when_they_ended(jobs, page):
    ended, waiting = (jobs.send("q", 1, headers={"tenant": name}) for name in ("acme", "zed"))
    ended.cancel()
    earlier = f"{ended.get().finished_at - timedelta(minutes=1):%Y-%m-%dT%H:%M}"
    for label, value, found in [
        ("Header", "tenant=zed", [waiting]),
        ("Ended from", earlier, [ended]),
        ("Ended before", earlier, []),
    ]:
        page.goto("/jobs")
        page.get_by_text("More filters").click()
        page.get_by_label(label).fill(value)
        with page.expect_navigation():
            button(page, "Filter").click()
        expect(page.get_by_label(label)).to_have_value(value)
        expect_listed(page, *found)


@sqlite
def test_queues_that_share_their_dead_letters_are_redriven_apart(jobs, page, trouble):
    page.goto("/dead-letters")
    page.get_by_role("link", name="From cards").click()
    press(page, "Redrive all from cards", "Redrive 2 jobs?")
    press(page, "Redrive", "Redrove 2 jobs.")
    assert [each.original.queue for each in jobs.where(queue="letters")] == ["refunds"]


@sqlite
def test_a_deleted_letter_is_not_offered(page, trouble):
    page.goto(failed := f"/jobs/{trouble.lettered[-1].id}")
    page.get_by_text("Redrive it from there").click()
    press(page, "Delete", "Delete 1 job?")
    press(page, "Delete", "Deleted 1 job.")
    page.goto(failed)
    expect(page.locator("main .notice")).to_contain_text("has since been deleted or handled")
    page.get_by_role("link", name="Failures").click()
    expect(page.locator("tbody tr", has_text="refunds")).to_contain_text("No letters left")


@sqlite
def test_a_misspelt_queue_is_not_found_and_has_nothing_to_press(jobs, page):
    jobs.send("email", 1)
    assert page.goto("/queue?name=emial").status == 404
    expect(page.locator("#error")).to_have_text("There is no queue 'emial'. Did you mean 'email'?")
    expect(page.locator("main button")).to_have_count(0)


@sqlite
def test_the_activity_log_has_each_change_and_leads_to_a_rescued_job(page, trouble):
    north, south = trouble.holders
    page.goto("/queue?name=ledger")
    press(page, "Pause ledger", "Paused ledger")
    page.get_by_label("Running at a time").fill("4")
    press(page, "Apply", "ledger now has concurrency 4.")
    page.goto(f"/jobs/{north.id}")
    press(page, "Retry", "Retried 1 job.")
    page.goto(f"/jobs/{south.id}")
    press(page, "Delete", "Delete 1 job?")
    press(page, "Delete", "Deleted 1 job.")

    page.get_by_role("link", name="Activity").click()
    changes = [
        f"delete jobs: ids {south.id}",
        f"retry jobs: ids {north.id}",
        "override the queue ledger",
        "pause the queue ledger",
    ]
    entries = page.locator("tbody tr")
    expect(entries).to_contain_text([f"(board, from 127.0.0.1): {each}" for each in changes])
    expect(entries.filter(has_text="worker bob: died")).to_be_visible()
    entries.get_by_role("link", name=f"#{trouble.rescued.id}").click()
    expect(page.locator("#attempts")).to_contain_text("Rescued from worker bob")


@sqlite
def test_a_group_of_dead_letters_is_reviewed_and_redriven_without_other_errors(jobs, page, apart):
    jobs.queue("q", dead_letter="dead", retry=Retry(attempts=1))
    jobs.handler("q")(lambda job: 1 / job.data)
    for data in (0, 0, "text"):
        jobs.send("q", data)
    apart(lambda: jobs.worker().run(until_idle=True))
    page.goto("/failures")
    page.locator("tbody tr", has_text="ZeroDivisionError").get_by_text("Review").click()
    expect(page.locator("a.row")).to_have_count(2)
    press(page, "Redrive all from q with this error", "Redrive 2 jobs?")
    expect(page.locator("dl")).to_contain_text("ZeroDivisionError: division by zero")
    press(page, "Redrive", "Redrove 2 jobs.")
    page.get_by_label("Remove the filter by error").click()
    expect(page.locator("tbody tr")).to_contain_text(["TypeError"])


@sqlite
def test_an_emptied_queue_of_letters_is_not_replaced_by_another(jobs, page, apart):
    for name in "ab":
        jobs.queue(name, dead_letter=f"{name}-dead", retry=Retry(attempts=1))
        jobs.handler(name)(lambda job: 1 / 0)
        jobs.send(name, 0)
    apart(lambda: jobs.worker().run(until_idle=True))
    page.goto("/dead-letters?queue=b-dead")
    press(page, "Redrive all", "Redrive 1 job?")
    press(page, "Redrive", "No dead letters in b-dead")
    expect(page.locator("main button")).to_have_count(0)
    page.get_by_role("link", name="a-dead").click()
    expect(page.locator("a.row")).to_have_count(1)


@sqlite
def test_selected_jobs_that_a_change_leaves_are_reported_with_the_rule(jobs, page, trouble):
    def retry(*handles, said):
        page.goto("/jobs?state=failed")
        for each in handles:
            page.get_by_label(f"Select job {each.id}", exact=True).check()
        press(page, "Retry", said)

    retry(trouble.lettered[0], said="No job was changed.")
    expect(page.locator("#error")).to_contain_text("has a dead letter needs a redrive")
    expect(page.locator(".notice.good")).to_have_count(0)
    retry(*trouble.lettered, trouble.holders[0], said="Retried 1 job. Left 3 selected jobs")
