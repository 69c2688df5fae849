"""What the pages say of a fleet in trouble, and what they ask before a change."""

import html
import json
import re

import pytest

from skiplock.model.histogram import JobMetrics
from skiplock.monitor import Monitor, memo
from skiplock.store import activity, records, workers
from skiplock.store.activity import ActivityEntry
from skiplock.store.metrics import queue_counts, rollups
from skiplock.store.metrics.queue_counts import QueueCounts
from skiplock.store.metrics.statistics import QueueStats
from tests.board import test_http
from tests.board.test_http import answer_to
from tests.support.board_data import HTML, troubled_fleet

sqlite = pytest.mark.only("sqlite")
open_board = test_http.open_board


@pytest.fixture(autouse=True)
def whole_answers(monkeypatch):
    """On a busy machine, a page would otherwise come before its counts and concerns."""
    monkeypatch.setattr(memo, "FRESH", 0)
    monkeypatch.setattr(memo, "FRESH_FACTOR", 0)
    monkeypatch.setattr(Monitor, "shared", lambda self, key, read, timeout=None: read())


@pytest.fixture
def trouble(jobs, make_app):
    with troubled_fleet(make_app(), jobs) as fleet:
        yield fleet


def text_of(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", "", page.text)).split())


def listed(page):
    return [int(each) for each in re.findall(r'class="id">#(\d+)', page.text)]


@sqlite
def test_each_page_gives_the_diagnosis_once(jobs, open_board, trouble):
    client, (north, south) = open_board(), trouble.holders
    cause = f"The group runs in order, and job {north.id} has failed."
    overview, queue = client.get("/"), client.get("/queue?name=ledger")
    assert [text_of(each).count(cause) for each in (overview, queue)] == [1, 1]
    assert [queue.text.count(f'href="/ops/jobs/{each.id}"') for each in (north, south)] == [1, 1]
    assert "Other groups that wait behind a failed job: south." in text_of(queue)
    late = "Its jobs do not run. No running worker serves the queue reports."
    assert f"Schedule digest: {late}" in text_of(overview)
    schedules = text_of(client.get("/schedules"))
    assert all(each in schedules for each in (late, "every 60 h"))
    assert f"{jobs.schedules.get('digest').next_tick:%d %b %Y}" in schedules

    jobs.queue("mail").pause()
    jobs.send("mail", 1)
    paused = client.get("/queue?name=mail")
    assert text_of(paused).count("is paused") == 1
    assert "Open queue" not in paused.text


@sqlite
def test_a_rescue_is_on_the_jobs_page_and_in_the_activity_log(open_board, trouble):
    client, id = open_board(), trouble.rescued.id
    assert "Rescued from worker bob, which was found dead." in text_of(client.get(f"/jobs/{id}"))
    log = client.get("/activity")
    assert "worker bob: died" in text_of(log)
    assert f'href="/ops/jobs/{id}"' in log.text


@sqlite
def test_dead_letters_are_redriven_by_origin_and_deleted_ones_are_not_offered(
    jobs, open_board, trouble
):
    client, (card, _, refund) = open_board(), trouble.lettered
    trouble.worker.stop()
    assert "From cards2From refunds1" in text_of(client.get("/dead-letters"))
    assert "Redrive it from there" in client.get(f"/jobs/{refund.id}").text
    [letter] = listed(client.get("/dead-letters?failed_in=refunds"))
    asked = client.post("/do/jobs", data={"change": "delete", "job": letter})
    page = client.get("/dead-letters?failed_in=cards")
    form = re.search('(?s)<form[^>]*class="buttons">.*?Redrive all from cards', page.text)[0]
    fields = dict(re.findall(r'name="(\w+)" value="([^"]*)"', html.unescape(form)))
    redriven = client.post("/do/jobs", data=answer_to(client.post("/do/jobs", data=fields)))
    assert "Redrove 2 jobs." in redriven.text
    assert [each.id for each in jobs.where(queue="letters")] == [letter]
    client.post("/do/jobs", data=answer_to(asked))
    assert "has since been deleted or handled" in client.get(f"/jobs/{refund.id}").text
    assert "No letters left" in client.get("/failures?queue=refunds").text

    fingerprint = card.get().errors[-1].fingerprint
    asked = client.get("/confirm", params={"change": "delete", "all": 1, "error": fingerprint})
    assert "ErrorZeroDivisionError: division by zero" in text_of(asked)


@sqlite
def test_forgetting_a_declaration_asks_first(jobs, open_board, trouble):
    client = open_board()
    assert "Forget the declaration" not in client.get("/queue?name=ledger").text
    assert "Forget the declaration" in client.get("/queue?name=mail").text
    asked = client.post("/do/queue", data={"name": "mail", "do": "forget"})
    assert re.search(r"Forget the declaration of mail\?.*concurrency3", text_of(asked))
    assert jobs.queue("mail").settings().limits.concurrency == 3
    client.post("/do/queue", data=answer_to(asked) | {"back": "/queues"})
    assert jobs.queue("mail").settings().limits.concurrency is None


@sqlite
def test_stopping_a_worker_and_cancelling_a_workflow_ask_first(jobs, open_board, store):
    client, workflow = open_board(), jobs.enqueue_workflow(jobs.prepare("q", 1), name=HTML)
    store(workers.beat, id := workers.new_id(), HTML, 60, "{}", "")

    def done():
        return store(workers.last_heartbeats)[1][id].command, workflow.get().state

    stop = client.post("/do/worker", data={"worker": id, "do": "stop"})
    cancel = client.post("/do/workflow", data={"id": workflow.id, "do": "cancel"})
    assert all(HTML in text_of(each) and HTML not in each.text for each in (stop, cancel))
    assert done() == (None, "running")
    assert "<button class" not in open_board(read_only=True).get(stop.url).text
    client.post("/do/worker", data=answer_to(stop))
    client.post("/do/workflow", data=answer_to(cancel))
    assert done() == ("stop", "cancelled")
    assert "It has already ended." in client.get(cancel.url).text
    for path in ("workflow?id=9", "worker?worker=9", "declaration?name=no"):
        assert client.get(f"/confirm/{path}").status_code == 404


@sqlite
def test_an_unknown_queue_or_limiter_is_not_found_and_cannot_be_paused(jobs, open_board):
    jobs.send("email", 1, limiters=[jobs.limiter("vendor", concurrency=1).use()])
    client = open_board()
    for kind, typo, meant in [("queue", "emial", "email"), ("limiter", "vendro", "vendor")]:
        pause = client.post(f"/do/{kind}", data={"name": typo, "do": "pause"})
        for each in (pause, client.get(f"/{kind}?name={typo}")):
            assert (each.status_code, f"Did you mean '{meant}'?" in text_of(each)) == (404, True)


@sqlite
def test_a_number_finds_both_the_job_with_that_id_and_the_jobs_that_mention_it(jobs, open_board):
    first = jobs.send("q", {"order": 500})
    mention, client = jobs.send("q", {"order": first.id}), open_board()
    both = client.get("/find", params={"text": first.id})
    assert (f"Open job {first.id}" in both.text, listed(both)) == (True, [mention.id])
    text_only = client.get("/find", params={"text": 500})
    assert ("Open job" in text_only.text, listed(text_only)) == (False, [first.id])
    for odd in ("000", "#0", "9" * 30, "#", "٣"):
        assert "No jobs match" in client.get("/find", params={"text": odd}).text


@sqlite
def test_jobs_are_filtered_by_header_and_by_when_they_ended(jobs, open_board):
    ended, waiting = (jobs.send("q", 1, headers={"tenant": name}) for name in ("acme", "zed"))
    ended.cancel()
    client = open_board()
    assert listed(client.get("/jobs?header=tenant%3Dzed")) == [waiting.id]
    page = client.get("/jobs?finished_after=2020-01-01T09:00%2B01:00")
    assert listed(page) == [ended.id]
    assert 'name="finished_after" value="2020-01-01T08:00"' in page.text
    assert listed(client.get("/jobs?finished_before=2020-01-01")) == []


@sqlite
def test_the_activity_log_names_the_user_and_has_pages(jobs, open_board, store, sql, table):
    def authorize(request):
        request.scope["user"] = HTML
        return True

    for n in range(1, 61):
        store(activity.write, ActivityEntry("ana", f"entry {n}.", "Done.", id=n))
    sql(f"UPDATE {table('activity')} SET written_at = written_at - 100 + id")
    jobs.send("q", 1)
    client = open_board(authorize=authorize)
    first = client.post("/do/queue", data={"name": "q", "do": "pause", "back": "/activity"})
    assert f"{HTML} (board, from testclient): pause the queue q" in text_of(first)
    assert HTML not in first.text
    second = client.get(re.search('href="/ops([^"]*)">Next page', first.text)[1])
    entries = re.findall(r"entry (\d+)\.", first.text + second.text)
    assert entries == [str(n) for n in range(60, 0, -1)]
    assert "Later pages do not refresh." in second.text


@pytest.mark.slow_except("sqlite")
def test_a_week_of_charts_has_every_job_and_keeps_a_short_peak(jobs, open_board, store):
    now = store(records.now)
    # Every two hours for nine days, which is longer than the chart and than the roll-ups' life.
    for at in (moments := [now - 1000 - 7200 * n for n in reversed(range(108))]):
        store(rollups.add, at, {"a": JobMetrics(completed=60), "b": JobMetrics(completed=40)})
        store(queue_counts.save, QueueCounts(at, 0, [QueueStats("a", backlog=5)]))
        if at == moments[-3]:
            for backlog in (852, 0):
                store(queue_counts.save, QueueCounts(at, 0, [QueueStats("a", backlog=backlog)]))
    jobs.send("a", 1, delay=3600)
    client = open_board()
    for path, each, hours in [
        ("/?period=7d", 100, 168),
        ("/queue?name=a&period=7d", 60, 168),
        ("/?period=24h", 100, 24),
    ]:
        page = client.get(path)
        readings = json.loads(html.unescape(re.search('data-readings="([^"]*)', page.text)[1]))
        within = sum(at >= readings[0][0] for at in moments)
        assert hours - 2.5 < (now - readings[0][0]) / 3600 <= hours
        assert f"Throughput{within * each:,} completed" in text_of(page)
        assert "Backlog852 at the peak" in text_of(page)
        assert len(page.text) < 60_000
