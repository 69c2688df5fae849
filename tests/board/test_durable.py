"""Durable jobs on the board: their pages, signals, divergences and refused retries."""

import logging
import re
from types import SimpleNamespace

import pytest

from tests.board import test_http
from tests.monitor.durable_jobs import (
    CARD,
    CODE,
    TICKET,
    awaiting_approval,
    diverged,
    drain,
    undone,
)

pytestmark = pytest.mark.only("sqlite")
open_board = test_http.open_board


def form_of(page, action):
    return test_http.answer_to(
        SimpleNamespace(text=re.search(f'(?s)/do/{action}".*?</form>', page)[0])
    )


def test_a_jobs_page_shows_its_calls_and_sends_its_signal(jobs, open_board, caplog):
    caplog.set_level(logging.INFO, "skiplock.board")
    handle, client, viewer = awaiting_approval(jobs), open_board(jobs), open_board(read_only=True)
    page = client.get(f"/jobs/{handle.id}").text
    assert not re.search(f"{CARD}|{TICKET}|hunter22|<img src=x|cannot check", page)
    for text in ("step charge", "2 attempts", "declined &lt;img", "/ops/workflows/", "Emitted"):
        assert text in page
    assert 'class="concern' not in client.get("/").text.replace('class="concerns', "")
    assert "/do/signal" not in viewer.get(f"/jobs/{handle.id}").text

    form = form_of(page, "signal") | {"value": f'{{"ok": true, "code": "{CODE}"}}'}
    assert viewer.post("/do/signal", data=form).status_code == 403
    elsewhere = {"Sec-Fetch-Site": "cross-site"}
    assert client.post("/do/signal", data=form, headers=elsewhere).status_code == 403
    for change, error in [
        ({"value": "{}"}, "missing required field"),
        ({"claim": 99}, "has run again since"),
        ({"slot": 1}, "is not parked for a signal"),
    ]:
        refused = client.post("/do/signal", data=form | change)
        assert (refused.status_code, error in refused.text) == (400, True)
    page = client.post("/do/signal", data=form).text
    assert "has been sent" in page
    assert "/do/signal" not in page
    logged = [each.getMessage() for each in caplog.records if each.name == "skiplock.board"]
    assert logged == [f"Sent the signal approved for job {handle.id}."]
    drain(jobs)
    assert handle.result(0) is True


def test_a_divergence_is_on_the_overview_and_is_resolved_from_its_page(jobs, open_board):
    handle, client = diverged(jobs), open_board()
    overview, page = client.get("/").text, client.get(f"/jobs/{handle.id}").text
    assert f'concern bad" href="/ops/jobs/{handle.id}"' in overview
    assert "has no worker" not in overview
    assert re.search("(?s)Recorded arguments.*at&#34;: 0.*New arguments.*at&#34;: [1-9]", page)
    assert not re.search(f"{CARD}|<img src=x", page)
    form = form_of(page, "divergence")
    assert client.post("/do/divergence", data=form | {"use": "both"}).status_code == 400
    resolved = client.post("/do/divergence", data=form | {"use": "recorded"})
    assert "goes on with the recorded call" in resolved.text
    drain(jobs)
    assert handle.result(0) == 0


def test_a_retry_of_undone_work_is_refused_with_the_reason(jobs, open_board):
    (workflow, step, saga, plain), client = undone(jobs), open_board()
    page = client.get(f"/jobs/{saga.id}").text
    assert re.search(r'href="/ops/workflows/\d+">See them', page)
    assert 'value="retry"' not in page

    def retry(*handles):
        return client.post("/do/jobs", data={"change": "retry", "job": [e.id for e in handles]})

    assert "has had its on_failure calls run" in retry(saga).text
    assert "run `skiplock jobs retry --force`" in retry(step).text
    refused = client.post("/do/workflow", data={"id": workflow.id, "do": "retry"})
    assert refused.status_code == 400
    assert f"run `skiplock workflows retry {workflow.id} --force`" in refused.text
    assert "This leaves out 2 jobs" in client.get("/confirm?change=retry&all=1").text
    assert "Retried 1 job. Left out 2 jobs whose work" in retry(step, saga, plain).text
