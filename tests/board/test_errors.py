"""A refused form keeps its input, and a fault is named without its secrets."""

import html
import re
from contextlib import closing

import pytest
from starlette.testclient import TestClient

from skiplock import Unique
from skiplock.board import Board, Token, allow_everyone
from skiplock.monitor import Monitor, Operator
from tests.board import test_http
from tests.board.test_durable import form_of
from tests.monitor.durable_jobs import awaiting_approval
from tests.support.board_data import HTML, SECRET, TOKEN

pytestmark = pytest.mark.only("sqlite")
open_board = test_http.open_board


def error_of(page):
    return html.unescape(re.search('id="error"[^>]*>(.*?)</p>', page.text)[1])


def way_back(page):
    return re.search('href="([^"]*)">Go back', page.text)[1]


def test_a_refused_form_comes_back_with_its_input_and_a_way_back(jobs, open_board):
    handle, client = awaiting_approval(jobs), open_board(jobs)
    signal = form_of(client.get(f"/jobs/{handle.id}").text, "signal")
    limit = {"name": "default", "do": "limit", "concurrency": HTML, "per": 60}
    pause = {"name": "gone", "do": "pause", "key": HTML, "seconds": 300}
    for path, form, kept in [
        ("/do/queue", limit, ['value="60" selected', 'name="name" value="default"']),
        ("/do/limiter", pause, ['value="300" selected', 'name="name" value="gone"']),
        ("/do/signal", signal | {"value": HTML}, [f'name="slot" value="{signal["slot"][0]}"']),
        ("/enqueue", {"queue": "q", "data": HTML, "delay": 7}, ['min="0" value="7"']),
    ]:
        refused = client.post(path, data=form | {"back": "/queues"})
        assert (refused.is_client_error, way_back(refused)) == (True, "/ops/queues")
        [again] = re.findall(f'(?s)action="/ops{path}".*?</form>', refused.text)
        assert all(each in again for each in [html.escape(HTML), *kept]), path
        assert HTML not in refused.text
        assert "data-live" not in refused.text  # A refresh would ask for the form's address.
    filtered = client.get("/jobs?header=tenant&queue=q&finished_after=2030-01-31T08:00")
    assert filtered.status_code == 400
    for kept in ('"header" value="tenant"', '"queue" value="q"', 'value="2030-01-31T08:00"'):
        assert kept in filtered.text


@pytest.mark.parametrize("option", ["unique", "group"])
def test_an_error_in_a_key_function_is_named_on_the_enqueue_form(jobs, open_board, option):
    def key_of(card):
        return {}[card]

    @jobs.task(secret=["card"], **{option: Unique(key=key_of) if option == "unique" else key_of})
    def charge(card: str): ...

    form = {"task": charge.name, "data": f'{{"card": "{SECRET}"}}'}
    refused = open_board(jobs).post("/enqueue", data=form)
    assert (refused.status_code, jobs.where().count()) == (400, 0)
    assert "raised KeyError: '[hidden]', in key_of (test_errors.py, line" in error_of(refused)
    assert f"{SECRET}&#34;}}</textarea>" in refused.text


def test_an_unexpected_error_is_named_and_logged_without_its_secrets(
    jobs, open_board, monkeypatch, caplog
):
    def broken(*args):
        raise RuntimeError(f"{HTML} at postgresql://app:{SECRET}@db with pin={SECRET}")

    jobs.send("q", 1)
    client = open_board(secret=["pin"])
    monkeypatch.setattr(Monitor, "activity", broken)
    monkeypatch.setattr(Operator, "override_queue", broken)
    form = {"name": "q", "do": "limit", "rate": 17}
    page, action = client.get("/activity"), client.post("/do/queue", data=form)
    for each in (page, action):
        assert each.status_code == 500
        assert error_of(each).startswith(f"RuntimeError: {HTML} at postgresql://app:[hidden]@db")
        assert not re.search(f"{SECRET}|<img src=x", each.text)
        assert "content-security-policy" in each.headers
    assert 'href="/ops/activity">Try again' in page.text
    assert 'name="rate" value="17"' in action.text
    assert (caplog.text.count("in broken"), SECRET in caplog.text) == (2, False)


def test_a_missing_static_file_is_not_found_on_a_board_that_is_not_mounted(jobs):
    with closing(Board(jobs, authorize=allow_everyone)) as board:
        client = TestClient(board)
        statuses = [client.get(f"/static/{name}").status_code for name in ("board.js", "no.js", "")]
        assert statuses == [200, 404, 404]
        assert client.post("/static/board.js").status_code == 405


def test_only_a_board_with_a_token_signs_out_and_not_for_another_site(jobs, open_board):
    assert "Sign out" not in open_board().get("/").text
    client = open_board(authorize=Token(TOKEN), read_only=True)
    assert "Sign out" in client.post("/sign-in", data={"token": TOKEN}).text
    assert client.post("/sign-out", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 200
    assert client.post("/sign-out").status_code == 401
