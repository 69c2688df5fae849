"""The board as a page of Django's admin, in a browser."""

import pytest
from playwright.sync_api import expect

from tests.board.browsing import HASTE, button, press, refreshed
from tests.support import admin_site
from tests.support.servers import free_port

pytestmark = pytest.mark.slow

site = admin_site.site

SUBJECT = "button => subjectOf(button.form)"


@pytest.mark.only("sqlite")
def test_staff_sign_in_change_a_queue_and_go_back_to_the_admin(browser, site):
    site.set_up("tasks.echo.enqueue('a')")
    address, faults = f"127.0.0.1:{free_port()}", []
    with (
        site.serving("manage.py", "runserver", address, "--noreload"),
        browser.new_page(base_url=f"http://{address}") as page,
    ):
        site.wait_for_log("Quit the server")
        page.add_init_script(HASTE)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on(
            "response", lambda r: "/jobs/" in r.url and r.status >= 400 and faults.append(r.url)
        )
        page.goto("/admin/")
        page.get_by_label("Username").fill("ann")
        page.get_by_label("Password").fill("secret")
        button(page, "Log in").click()
        page.get_by_role("link", name="Board", exact=True).click()
        # DEBUG is off and nothing was collected, and the board still has its style sheet.
        expect(page.locator(".side")).to_have_css("position", "fixed")

        page.get_by_role("link", name="Queues", exact=True).click()
        # Each refresh brings another CSRF token, which does not make it another form.
        subject = button(page, "Pause office").evaluate(SUBJECT)
        refreshed(page)
        assert button(page, "Pause office").evaluate(SUBJECT) == subject
        press(page, "Pause office", "Paused office.")
        page.get_by_role("link", name="Activity").click()
        expect(page.locator("main")).to_contain_text("ann (board")

        page.get_by_role("link", name="Admin", exact=True).click()
        page.get_by_role("heading", name="Site administration").wait_for()

        page.goto("/admin/jobs/queues")
        page.context.clear_cookies()
        page.wait_for_url("**/admin/login/?next=/admin/jobs/queues")
    assert not faults
