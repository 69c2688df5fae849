"""The board in a Flask application, and under a forking WSGI server."""

import asyncio
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from io import BytesIO
from wsgiref.validate import validator

import httpx2
import pytest
from flask import Flask, session
from starlette.responses import RedirectResponse, StreamingResponse
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.test import Client, EnvironBuilder, run_wsgi_app

from skiplock import UsageError
from skiplock.board import Board, Token, allow_everyone, board
from tests.board.test_http import PAGES
from tests.support.board_data import TOKEN
from tests.support.servers import free_port
from tests.support.waiting import until

pytestmark = pytest.mark.only("sqlite")

PAUSE = {"name": "q", "do": "pause"}


@pytest.fixture
def app():
    app = Flask(__name__)
    app.secret_key = "for tests"
    return app


@pytest.fixture
def mount(app, jobs, monkeypatch):
    monkeypatch.setattr(board, "PAGE_TIMEOUT", 30)
    jobs.send("q", 1)
    with ExitStack() as stack:

        def make(authorize=allow_everyone, at="/ops", **options):
            mounted = stack.enter_context(closing(Board(jobs, authorize=authorize, **options)))
            app.wsgi_app = DispatcherMiddleware(app.wsgi_app, {at: mounted.wsgi})
            return app.test_client()

        yield make


def test_every_page_and_file_is_served_under_the_prefix(mount):
    client = mount()
    for path in ("", *PAGES, "/jobs/1"):
        response = client.get(f"/ops{path}")
        assert (response.status_code, response.headers["Cache-Control"]) == (200, "no-store"), path
    links = set(re.findall(r'(?:href|src|action)="(/[^"]*)"', response.text))
    assert all(link.startswith("/ops/") for link in links)
    caching = [client.get(link).headers["Cache-Control"] for link in links if "/static/" in link]
    assert caching == ["private, max-age=31536000"] * 3
    assert client.get("/ops/static/board.js?v=other").headers["Cache-Control"] == "no-store"
    assert client.get("/ops/nothing").status_code == 404
    assert client.get("/ops/static/../board.py").status_code == 404
    assert client.delete("/ops/do/queue").status_code == 405


def test_it_follows_the_wsgi_specification(jobs):
    with closing(Board(jobs, authorize=Token(TOKEN))) as mounted:
        client = Client(validator(mounted.wsgi))
        head = client.head("/", "http://localhost/é", buffered=True)
        assert (head.status, head.data) == ("401 Unauthorized", b"")
        done = client.post("/sign-in", "http://localhost/é", data={"token": TOKEN}, buffered=True)
        assert done.location == "/%C3%A9/"


def test_a_token_guards_it_and_other_sites_are_refused(mount, jobs):
    client = mount(Token(TOKEN))
    assert client.get("/ops/").status_code == 401
    assert client.post("/ops/do/queue", data=PAUSE).status_code == 401
    assert client.post("/ops/sign-in", data={"token": "wrong"}).status_code == 401
    assert client.get("/ops/", headers={"Authorization": f"Bearer {TOKEN}"}).status_code == 200
    client.post("/ops/sign-in", data={"token": TOKEN})
    for headers in ({"Origin": "http://other.test"}, {"Sec-Fetch-Site": "cross-site"}):
        assert client.post("/ops/do/queue", data=PAUSE, headers=headers).status_code == 403
    assert not jobs.queue("q").settings().paused

    ours = {"Origin": "http://localhost"}
    done = client.post("/ops/do/queue", data=PAUSE, headers=ours, follow_redirects=True)
    assert ("Paused q." in done.text, jobs.queue("q").settings().paused) == (True, True)
    client.post("/ops/sign-out")
    assert client.get("/ops/").status_code == 401


@pytest.mark.parametrize("is_async", [False, True])
def test_authorize_can_use_flasks_session(app, mount, jobs, is_async):
    def authorize(request):
        with app.request_context(request.scope["wsgi_environ"]):
            request.scope["user"] = session.get("email")
            return session.get("access", RedirectResponse("/login"))

    async def suspending(request):
        await asyncio.sleep(0.001)
        return authorize(request)

    client = mount(suspending if is_async else authorize)
    assert client.get("/ops/").location == "/login"
    for access, statuses in {False: (403, 403), "read": (200, 403), True: (200, 303)}.items():
        assert not jobs.queue("q").settings().paused
        with client.session_transaction() as stored:
            stored.update(access=access, email="ann@example.com")
        answers = client.get("/ops/"), client.post("/ops/do/queue", data=PAUSE)
        assert tuple(each.status_code for each in answers) == statuses
    assert "ann@example.com (board, from 127.0.0.1)" in client.get("/ops/activity").text


@pytest.mark.parametrize("verdict", ["yes", StreamingResponse(iter([b"no"]))])
def test_a_verdict_that_cannot_be_used_is_an_error(mount, verdict):
    with pytest.raises(UsageError, match=type(verdict).__name__):
        mount(lambda request: verdict).get("/ops/")


def test_a_form_is_used_only_if_it_is_whole_and_not_too_large(app, mount, jobs, monkeypatch):
    def post(body, **given):
        environ = EnvironBuilder("/ops/do/queue", method="POST").get_environ()
        environ |= {"wsgi.input": BytesIO(body)} | given
        return int(run_wsgi_app(app, environ, buffered=True)[1][:3])

    mount()
    monkeypatch.setattr(board, "LARGEST_FORM", 100)
    form = b"name=q&do=pause"
    assert post(form, CONTENT_LENGTH="30") == 400
    assert post(form + b"&" * 200, CONTENT_LENGTH="215") == 400
    assert not jobs.queue("q").settings().paused
    assert post(form, CONTENT_LENGTH="", **{"wsgi.input_terminated": True}) == 303  # Chunked.


SERVED = """
from skiplock import Skiplock
from skiplock.board import Board, Token

jobs = Skiplock({url!r})
jobs.send("q", 1)  # The parent has a connection when it forks.
application = Board(jobs, authorize=Token({token!r})).wsgi
"""


@pytest.mark.slow
@pytest.mark.only("sqlite", "postgresql")
@pytest.mark.parametrize("worker_class", ["sync", "gthread", "gevent"])
def test_it_works_in_the_processes_that_gunicorn_forks(jobs, url, tmp_path, worker_class):
    (tmp_path / "served.py").write_text(SERVED.format(url=url, token=TOKEN))
    address = f"127.0.0.1:{free_port()}"
    command = f"-m gunicorn --preload -w 2 -k {worker_class} -b {address} served"
    environment = os.environ | {"HOME": str(tmp_path)}  # Gunicorn puts a socket there.
    with (
        subprocess.Popen(
            [sys.executable, *command.split()], cwd=tmp_path, env=environment
        ) as server,
        httpx2.Client(
            base_url=f"http://{address}",
            headers={"Authorization": f"Bearer {TOKEN}"},
            transport=httpx2.HTTPTransport(retries=8),
            timeout=20,
        ) as client,
        ThreadPoolExecutor(8) as pool,
    ):
        try:
            pages = PAGES * 2
            statuses = pool.map(lambda path: client.get(path).status_code, pages)
            assert set(statuses) <= {200, 202}
            assert client.post("/do/queue", data=PAUSE).status_code == 303
            until(lambda: "Paused q." in client.get("/activity").text)
        finally:
            client.close()
            server.terminate()
    assert (server.returncode, jobs.queue("q").settings().paused) == (0, True)
