"""What the tests do in a browser."""

from playwright.sync_api import expect

from skiplock.board import changes
from tests.support.board_data import TOKEN

# So that a page refreshes sooner.
HASTE = "{ const later = setTimeout; setTimeout = (run, ms) => later(run, Math.min(ms, 200)) }"


class _LongChange:
    ended_at = error = None

    def __str__(self):
        return "Retrying: 1 job so far."


def start_long_change(monkeypatch):
    monkeypatch.setattr(changes.Changes, "long", lambda self: [_LongChange()])


def button(page, name):
    return page.get_by_role("button", name=name, exact=True).first


def press(page, name, said):
    button(page, name).click()
    expect(page.locator(".sheet")).to_contain_text(said)


def sign_in(page, token=TOKEN):
    page.get_by_label("Token").fill(token)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def refreshed(page):
    """Wait until a refresh that began after now has been applied, which is when the next begins."""
    for _ in range(2):
        page.wait_for_event("request", lambda request: "skiplock-live" in request.headers)
