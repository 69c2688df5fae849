"""Chromium, signed in to a board. The fast tier loads this too, and may lack Playwright."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from skiplock.board import Board, Token
from skiplock.monitor import memo
from tests.support.board_data import TOKEN, serving, set_scene


@pytest.fixture
def apart():
    """Calls a function on another thread, since Playwright runs an event loop on this one."""
    with ThreadPoolExecutor() as pool:
        yield lambda *call: pool.submit(*call).result()


@pytest.fixture
def scene(jobs, apart):
    return apart(set_scene, jobs)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    expect.set_options(timeout=30_000)
    with sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as browser:
        yield browser


@pytest.fixture
def open_page(browser, scene, make_app, monkeypatch):
    """Opens a tab on a board that has none of the app's code. Any script error fails the test."""
    monkeypatch.setattr(memo, "FRESH", 0)
    monkeypatch.setattr(memo, "FRESH_FACTOR", 0)
    monkeypatch.setattr("skiplock.board.board.PAGE_TIMEOUT", 30)
    monkeypatch.setattr("skiplock.board.changes.REPLY_TIMEOUT", 30)
    # The tabs close first, so that the server has no request to wait for.
    with ExitStack() as stack:
        board = stack.enter_context(closing(Board(make_app(), authorize=Token(TOKEN))))
        address, faults = stack.enter_context(serving(board)), []

        def make(**options):
            page = stack.enter_context(browser.new_page(base_url=address, **options))
            page.on("pageerror", lambda error: faults.append(error))
            page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
            page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
            page.on("request", lambda r: "//127.0.0.1:" in r.url or faults.append(r.url))
            return page

        yield make
        assert not faults


@pytest.fixture
def page(open_page):
    page = open_page()
    page.goto(f"/#token={TOKEN}")
    page.get_by_role("heading", name="Overview").wait_for()
    return page
