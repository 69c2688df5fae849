"""The board over HTTP: who gets in, what they can do, and what it costs."""

import html
import re
import signal
import subprocess
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import count

import httpx2
import pytest
from starlette.applications import Starlette
from starlette.responses import RedirectResponse
from starlette.routing import Mount
from starlette.testclient import TestClient

from skiplock import Diagram, InvalidOption, Rate, Retry, UsageError
from skiplock.board import Board, Token, allow_everyone, board, changes, graph
from skiplock.monitor import memo
from skiplock.store import bulk
from skiplock.store.metrics import queue_counts
from tests.cli.test_main import COMMAND, assert_one_line, environment, skiplock
from tests.monitor.overdue import overdue_job
from tests.support.board_data import ODD, SECRET, set_scene
from tests.support.waiting import until

sqlite = pytest.mark.only("sqlite")
TOKEN = "a token of enough length"
PAGES = "queues limiters jobs failures dead-letters workers schedules workflows activity enqueue"
PAGES += " metrics"
PAGES = ["/", *(f"/{name}" for name in PAGES.split())]


@pytest.fixture
def open_board(jobs, make_app, monkeypatch):
    """Mounted, with none of the app's code, and patient with a busy machine."""
    monkeypatch.setattr(board, "PAGE_TIMEOUT", 30)
    monkeypatch.setattr(changes, "REPLY_TIMEOUT", 30)
    with ExitStack() as stack:

        def make(app=None, **options):
            mounted = Board(app or make_app(), **{"authorize": allow_everyone} | options)
            stack.callback(mounted.close)
            site = Starlette(routes=[Mount("/ops", mounted)])
            return stack.enter_context(TestClient(site, "http://testserver/ops"))

        yield make


def answer_to(question):
    """What a browser would send from the form of a confirmation page."""
    form = defaultdict(list)
    for name, value in re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', question.text):
        form[name].append(html.unescape(value))
    return dict(form)


@sqlite
def test_an_overdue_job_is_marked_on_its_page_its_worker_and_the_overview(jobs, open_board):
    client = open_board()
    with overdue_job(jobs, name="<b>ann") as handle:
        pages = f"/jobs/{handle.id}", "/workers", "/"
        job, workers, overview = (client.get(page).text for page in pages)
    assert 'reason bad">It is overdue: past its timeout' in job
    assert "on the worker &lt;b&gt;ann." in job
    assert "1 job running past the timeout" in workers
    assert '<span class="tag bad">overdue</span>' in workers
    assert "1 overdue job, still running" in overview


def test_every_link_leads_to_a_page_with_no_secret_and_no_markup(jobs, open_board, caplog):
    scene, client = set_scene(jobs), open_board()
    assert SECRET not in " ".join(r.getMessage() for r in caplog.records if r.name == "skiplock")
    left, seen, escaped = [f"/ops{page}" for page in PAGES], set(), set()
    while left:
        response = client.get(f"http://testserver{(link := left.pop())}")
        assert response.status_code in (200, 202), link
        for text in ("s3cret", "<img src=x", "<b>&") if "metrics" not in link else ():
            assert text not in response.text, link
        if "&lt;img src=x onerror=alert(1)&gt;" in response.text:
            escaped.add(link)
        for found in re.findall(r'(?:href|src)="([^"#]+)"', response.text):
            found = found.replace("&amp;", "&")
            assert found.startswith("/ops/"), found
            # One of each shape, but each of the first jobs.
            shape = re.sub(r"(?<==)[^&]*|\d\d+", "", found)
            if shape not in seen:
                seen.add(shape)
                left.append(found)
    for page in (f"jobs/{scene.done.id}", f"jobs/{scene.failed[0].id}", "failures", "workflows"):
        assert f"/ops/{page}" in escaped
    assert "[hidden]" in client.get(f"/jobs/{scene.done.id}").text
    assert "No jobs match" in client.get("/jobs", params={"search": SECRET}).text


@sqlite
def test_a_board_must_be_told_who_may_use_it(jobs, open_board):
    for authorize in (None, True, Token):
        with pytest.raises(InvalidOption, match="say who may use it"):
            Board(jobs, authorize=authorize)
    with pytest.raises(InvalidOption, match="16 characters"):
        Token("short")
    verdicts = {"admin": True, "viewer": "read", "new": RedirectResponse("/login"), "odd": "yes"}
    for name in verdicts:
        jobs.send(name, 1, delay=3600)
    client = open_board(authorize=lambda request: verdicts.get(request.headers.get("who")))

    def statuses(who):
        options = {"headers": {"who": who}, "follow_redirects": False}
        pause = client.post("/do/queue", data={"name": who, "do": "pause"}, **options)
        return {client.get(page, **options).status_code for page in PAGES}, pause.status_code

    assert statuses("stranger") == ({403}, 403)
    assert statuses("new") == ({307}, 307)
    assert statuses("viewer") == ({200}, 403)
    assert statuses("admin") == ({200}, 303)
    with pytest.raises(UsageError, match="got a str"):
        statuses("odd")
    assert [each.name for each in jobs.stats() if each.paused] == ["admin"]


@sqlite
def test_a_read_only_board_offers_no_change_makes_none_and_writes_nothing(jobs, open_board, store):
    scene, client = set_scene(jobs), open_board(read_only=True)
    counted = store(queue_counts.latest)
    for page in (*PAGES, f"/jobs/{scene.failed[0].id}", "/workflows/1", "/queue?name=idle"):
        assert 'method="post"' not in client.get(page).text.replace(
            'method="post" action="/ops/do/jobs" class="card jobs"', ""
        )
    for path in ("/do/jobs", "/do/queue", "/do/schedule", "/do/workflow", "/enqueue"):
        assert client.post(path, data={"change": "delete", "all": 1}).status_code == 403
    assert store(queue_counts.latest) == counted


@sqlite
def test_a_token_is_asked_for_and_no_other_site_can_act(jobs, open_board):
    jobs.send("q", 1)
    client = open_board(authorize=Token(TOKEN))
    assert {client.get(page).status_code for page in (*PAGES, "/nothing")} == {401}
    assert client.get("/", headers={"Authorization": "Bearer é".encode()}).status_code == 401
    assert client.get("/metrics", headers={"Authorization": f"Bearer {TOKEN}"}).status_code == 200
    assert client.post("/sign-in", data={"token": TOKEN[:-1]}).status_code == 401
    for back in ("//elsewhere.example", "/\\elsewhere.example", "https://elsewhere.example"):
        entered = client.post(
            "/sign-in", data={"token": TOKEN, "back": back}, follow_redirects=False
        )
        assert entered.headers["location"] == "/ops/"
    assert "HttpOnly" in (cookie := entered.headers["set-cookie"])
    assert TOKEN not in cookie
    assert "frame-ancestors 'none'" in client.get("/").headers["content-security-policy"]

    pause = {"name": "q", "do": "pause"}
    for headers in (
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Origin": "http://testserver:81"},
        {"Origin": "null"},
    ):
        assert client.post("/do/queue", data=pause, headers=headers).status_code == 403
    assert client.get("/do/queue", params=pause).status_code == 404
    assert not jobs.queue("q").settings().paused
    client.post("/do/queue", data=pause, headers={"Origin": "http://testserver"})
    assert jobs.queue("q").settings().paused


@sqlite
def test_a_mistake_is_explained_and_changes_nothing(jobs, open_board, make_app, tmp_path):
    scene, client = set_scene(jobs), open_board()
    before = jobs.where().count()
    for path, words in {
        "/jobs/99999": "There is no job 99999",
        f"/jobs/{2**70}": "whole number",
        "/jobs?state=stuck": "state must be",
        "/jobs?workflow=x": "whole number",
        "/jobs?created_after=yesterday": "a time such as",
        "/jobs?cursor=%00": "cursor",
        "/jobs?queue=a%00b": "printable",
        "/jobs/1?pgmq=nope": "a pgmq queue",
        "/workflows/9": "There is no workflow 9",
        "/?period=1y": "period must be",
        "/queue": "The name is missing",
    }.items():
        response = client.get(path)
        assert (response.status_code in (400, 404), words in response.text) == (True, True), path
    for path, form, words in [
        ("/do/jobs", {"change": "delete"}, "No job is selected"),
        ("/do/queue", {"name": "idle", "do": "limit", "rate": "0"}, "from 1 to"),
        ("/do/schedule", {"name": "nope", "do": "run"}, "no schedule"),
        ("/enqueue", {"task": ODD, "data": "{'note': 1}"}, "{&#39;note&#39;: 1}</textarea>"),
        ("/enqueue", {"queue": "q", "data": "x" * 13_000_000}, "more than"),
    ]:
        response = client.post(path, data=form)
        assert (response.status_code in (400, 404), words in response.text) == (True, True), form
    assert jobs.where().count() == before
    assert client.get("/find", params={"text": f"#{scene.done.id}"}).url.path == "/ops/jobs/1"
    absent = open_board(make_app(f"sqlite:///{tmp_path}/absent.db")).get("/")
    assert (absent.status_code, "There is no file" in absent.text) == (503, True)
    assert not list(tmp_path.iterdir())


def test_a_filter_is_changed_only_once_confirmed_and_as_it_was_counted(jobs, open_board):
    client = open_board()
    jobs.enqueue_many(jobs.prepare(queue, {"n": f"n{n % 2}"}) for queue in "ab" for n in range(10))
    form = {"change": "delete", "all": 1, "queue": "a", "search": "N1", "back": "/queues"}
    asked = client.post("/do/jobs", data=form)
    assert "Delete 5 jobs?" in asked.text
    assert jobs.where().count() == 20
    jobs.send("a", {"n": "n1"})
    done = client.post("/do/jobs", data=answer_to(asked))
    assert (done.url.path, "Deleted 5 jobs." in done.text) == ("/ops/queues", True)
    assert Counter((job.queue, job.data["n"]) for job in jobs.where(queue="a")) == {
        ("a", "n0"): 5,
        ("a", "n1"): 1,
    }


@sqlite
def test_a_group_of_failures_is_changed_alone_and_without_those_that_failed_since(jobs, open_board):
    @jobs.task(retry=Retry(attempts=1))
    def work():
        raise ValueError

    work.enqueue()
    lettered = work.using(dead_letter="dead").enqueue()
    later = work.using(delay=500).enqueue()
    jobs.worker().run(until_idle=True)
    client = open_board()
    [fields] = re.findall(r'action="/ops/do/jobs".*?</form>', client.get("/failures").text, re.S)
    form = dict(re.findall(r'name="(\w+)" value="([^"]*)"', html.unescape(fields)))
    asked = client.post("/do/jobs", data=form | {"change": "delete"})
    assert "Delete 1 job?" in asked.text
    later.update(delay=0)
    jobs.worker().run(until_idle=True)
    client.post("/do/jobs", data=answer_to(asked))
    assert [job.id for job in jobs.where(state="failed")] == [lettered.id, later.id]


@sqlite
def test_a_long_change_goes_on_behind_the_pages(jobs, open_board, monkeypatch):
    client, gate, scan = open_board(), threading.Semaphore(1), bulk.scan

    async def held(*args):
        assert gate.acquire(timeout=30)
        return await scan(*args)

    monkeypatch.setattr(bulk, "scan", held)
    monkeypatch.setattr(changes, "REPLY_TIMEOUT", 0)
    jobs.enqueue_many(jobs.prepare("a", n) for n in range(1500))
    asked = client.post("/do/jobs", data={"change": "cancel", "all": 1})
    client.post("/do/jobs", data=answer_to(asked))
    until(lambda: "Cancelling: 1,000 jobs so far" in client.get("/workers").text)
    gate.release()
    until(lambda: "Cancelled 1,500 jobs." in client.get("/workers").text)


@sqlite
def test_limits_are_overridden_lifted_and_cleared(jobs, open_board):
    jobs.queue("q", concurrency=5, group_concurrency=2)
    jobs.connect()
    client, limits = open_board(), lambda: jobs.queue("q").settings().limits
    form = {"name": "q", "do": "limit", "concurrency": "none", "rate": 30, "per": 60}
    page = client.post("/do/queue", data=form | {"back": "/queue?name=q"})
    assert (limits().concurrency, limits().rate, limits().slots("g")) == (None, Rate(30, 60), 2)
    assert "30 per 60 s" in page.text
    client.post("/do/queue", data={"name": "q", "do": "clear"})
    assert (limits().concurrency, limits().rate) == (5, None)


@pytest.mark.only("postgresql")
def test_a_message_and_a_job_with_one_id_are_told_apart(jobs, open_board):
    jobs.queue("events", source="pgmq")
    job, client = jobs.send("own", "job"), open_board()
    page = client.post("/enqueue", data={"queue": "events", "data": '"message"'})
    assert (page.url.path, page.url.query) == (f"/ops/jobs/{job.id}", b"pgmq=events")
    client.post("/do/jobs", data={"change": "cancel", "job": f"{job.id}:events"})
    assert (jobs.get(job.id, queue="events").state, job.get().state) == ("cancelled", "ready")


@pytest.mark.slow
def test_twenty_tabs_read_as_much_as_one_and_no_list_reads_a_large_payload(
    jobs, open_board, monkeypatch
):
    monkeypatch.setattr(memo, "FRESH", 600)
    jobs.send("q", "x" * 1_000_000)
    client, fetched = open_board(), []
    driver = type(jobs._database.run(_itself))
    monkeypatch.setattr(
        driver, "execute", lambda db, sql, params=None: _noted(fetched, db.run(sql, params or {}))
    )
    paths = ["/", "/jobs", "/failures", "/jobs?state=ready"]
    for path in paths:
        client.get(path)
    until(lambda: not [each for each in threading.enumerate() if each.name == "skiplock monitor"])
    once = list(fetched)
    with ThreadPoolExecutor(20) as tabs:
        assert {each.status_code for each in tabs.map(client.get, paths * 20)} == {200}
    assert fetched == once
    assert 0 < max(once) < 10_000


async def _itself(db):
    return db


async def _noted(fetched, rows):
    fetched.append(len(repr(rows)))
    return rows


def test_a_large_workflow_is_drawn_with_like_steps_together():
    wide = [(n, "page", "failed" if n == 7 else "completed") for n in range(1, 1001)]
    long = [(n, "fold", "blocked") for n in range(1001, 2001)]
    edges = [(n, 1001, True) for n in range(1, 1001)] + [
        (n, n + 1, True) for n in range(1001, 2000)
    ]
    drawing = graph.draw(Diagram(wide + long, edges))
    assert [(b.title, len(b.ids), b.state) for b in drawing.boxes] == [
        ("page", 1000, "failed"),
        ("fold", 1000, "blocked"),
    ]
    assert (len(drawing.edges), drawing.left_out) == (1, 0)
    unlike = graph.draw(Diagram([(n, f"t{n}", "ready") for n in range(300)], []))
    assert (len(unlike.boxes), unlike.left_out) == (graph.MOST_BOXES, 300 - graph.MOST_BOXES)


@pytest.mark.parametrize("parent_of", [lambda n: n - 1, lambda n: 0], ids=["long", "wide"])
def test_a_graph_that_is_cut_keeps_its_failed_steps_and_their_parents(parent_of):
    steps = [(n, f"t{n}", "failed" if n in (450, 999) else "completed") for n in range(1000)]
    drawing = graph.draw(Diagram(steps, [(parent_of(n), n, True) for n in range(1, 1000)]))
    assert {box.ids[0] for box in drawing.boxes} >= {450, 999, parent_of(450), parent_of(999)}
    assert (drawing.first_failed.ids, drawing.left_out) == ([450], 1000 - graph.MOST_BOXES)


@pytest.mark.slow
def test_the_demo_serves_a_lively_board_on_loopback_and_tidies_up(tmp_path):
    with subprocess.Popen(
        [COMMAND, "demo", "--board"],
        env=environment(TMPDIR=str(tmp_path)),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as demo:
        try:
            link = next(line.strip() for line in demo.stdout if "http:" in line)
            address, port, token = re.fullmatch(
                r"(http://127.0.0.1:(\d+))/#token=(.+)", link
            ).groups()
            with closing(httpx2.Client(base_url=address, trust_env=False, timeout=30)) as client:
                assert client.get("/").status_code == 401
                client.headers["Authorization"] = f"Bearer {token}"
                # A new address each time, or the first answer would be given again for a while.
                paths = (f"/jobs?state=completed&task=charge&n={n}" for n in count())
                until(lambda: "card=&#34;[hidden]" in client.get(next(paths)).text)
            taken = skiplock(tmp_path, "board", "--url", "sqlite:///x.db", "--port", port)
            assert_one_line(taken, "Address already in use")
        finally:
            demo.send_signal(signal.SIGTERM)
        assert (demo.wait(30), demo.stderr.read()) == (0, "")
    assert not list(tmp_path.iterdir())


@sqlite
def test_a_limiter_is_shown_paused_and_resumed_and_its_keys_stay_text(jobs, open_board):
    vendor, key = jobs.limiter("vendor", concurrency=1, rate=Rate(8, per=3600)), ' <b>"a"'
    job = [jobs.send("q", n, limiters=[vendor.use(key=key, cost=2)]) for n in range(2)][-1]
    jobs.queue("q").fetch(2)
    client, form = open_board(), {"name": "vendor", "back": "/limiter?name=vendor"}

    def act(do, **more):
        return client.post("/do/limiter", data=form | {"do": do} | more)

    assert "concurrency 1 · rate 8 per 60 min" in client.get("/limiters").text
    page = act("pause", key=key, seconds="300")
    assert [(each.key, each.paused) for each in vendor.stats().keys] == [(key, True)]
    assert re.search(", resumes <time[^>]*>in 5 min", page.text)
    assert answer_to(page)["key"] == [key]
    for text in (page.text, client.get(f"/jobs/{job.id}").text):
        assert "&lt;b&gt;&#34;a&#34;" in text
        assert key not in text
    assert "This limiter is paused" in act("pause", key="", seconds="").text
    assert "The limiter vendor is paused until resumed." in client.get("/").text
    assert act("pause", seconds="-1").status_code == 400

    viewer = open_board(read_only=True)
    assert "/do/limiter" not in viewer.get(form["back"]).text
    assert viewer.post("/do/limiter", data=form | {"do": "resume"}).status_code == 403
    jobs.queue("q").pause(300)
    act("resume")
    assert [each.paused for each in (vendor.stats(), *vendor.stats().keys)] == [False, False]
    assert re.search(", resumes <time[^>]*>in 5 min", client.get("/queue?name=q").text)
