"""A confirmed change touches only the jobs that were counted, on the board and at the prompt."""

import random
import re

import pytest

from skiplock import Retry
from skiplock.board import tickets
from skiplock.cli.admin import changes
from skiplock.store import bulk
from skiplock.store.queries import idlist, preview
from skiplock.store.queries.idlist import IdList
from tests.board import test_http as test_board
from tests.board.test_http import answer_to
from tests.cli import test_admin as test_cli_admin

pytestmark = pytest.mark.pgmq("q", "dead")

open_board, run = test_board.open_board, test_cli_admin.run


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(bulk, "PAGE", 2)
    monkeypatch.setattr(preview, "PAGE", 2)
    monkeypatch.setattr(preview, "IDS_PER_READ", 4)
    monkeypatch.setattr(idlist, "IDS_PER_BLOCK", 3)


@pytest.fixture
def jobs(jobs):
    """Every job of the queue "q" fails, once a worker runs it."""
    # With an option, so that a command without the app's code learns of a pgmq queue.
    jobs.queue("q", retry=Retry(attempts=1))
    jobs.handler("q")(lambda job: 1 / 0)
    jobs.connect()
    return jobs


@pytest.fixture
def on_board(open_board):
    def confirm(change, meanwhile, **filter):
        asked = open_board().post("/do/jobs", data={"change": change, "all": 1, **filter})
        meanwhile()
        # Another board shares no memory with the one that asked.
        done = open_board().post("/do/jobs", data=answer_to(asked))
        said = re.search(r'role="status">(.*?)<', done.text)[1]
        return int(re.search(r"<h1>\D*(\d+) job", asked.text)[1]), said

    return confirm


@pytest.fixture
def at_prompt(run, monkeypatch):
    def confirm(change, meanwhile, **filter):
        asked = []
        monkeypatch.setattr(changes, "_confirm", lambda _, n: (asked.append(n), meanwhile()))
        ran = run(f"jobs {change}", *(f"--{name}={value}" for name, value in filter.items()))
        return *asked, ran.stdout.strip()

    return confirm


@pytest.fixture(params=["on_board", "at_prompt"])
def confirm(request, kind):
    """Ask, let something happen, and say yes. Return the number asked about, and what was said."""
    return request.getfixturevalue(request.param)


def send(jobs, count, **options):
    return [jobs.send("q", n, **options) for n in range(count)]


def fail_ready(jobs):
    jobs.worker(queues=["q"]).run(until_idle=True)


def ids(found):
    return [each.id for each in found]


def only(jobs, handles):
    return jobs.where(queue="q", ids=ids(handles))


def test_older_jobs_that_enter_the_filter_are_not_deleted(jobs, confirm):
    older = send(jobs, 5, delay=500)
    send(jobs, 7)
    due = only(jobs, older)
    assert confirm("delete", lambda: due.update(delay=0), state="ready") == (7, "Deleted 7 jobs.")
    assert ids(jobs.where(state="ready")) == ids(jobs.where()) == ids(older)


def test_jobs_that_take_the_place_of_the_counted_ones_are_not_cancelled(jobs, confirm):
    others, counted = send(jobs, 2, delay=500), send(jobs, 3)

    def swap():
        only(jobs, others).update(delay=0)
        only(jobs, counted[:2]).update(delay=500)

    assert confirm("cancel", swap, state="ready") == (3, "Cancelled 1 job.")
    assert ids(jobs.where(state="cancelled")) == ids(counted[2:])


@pytest.mark.only("postgresql", "mysql")  # SQLite has one writer, so its ids commit in order.
def test_a_lower_id_that_is_committed_after_the_count_is_left(jobs, sql, confirm):
    send(jobs, 1)
    connection = sql.connect()
    late = jobs.send("q", "late", connection=connection)
    send(jobs, 2)
    assert confirm("delete", connection.commit, queue="q") == (3, "Deleted 3 jobs.")
    assert ids(jobs.where()) == [late.id]


def test_a_search_is_applied_to_the_counted_jobs_alone(jobs, confirm):
    older = jobs.send("q", "needle", delay=500)
    jobs.enqueue_many(jobs.prepare("q", word) for word in ["needle", "hay"] * 5)
    said = confirm("delete", lambda: older.update(delay=0), state="ready", search="needle")
    assert said == (5, "Deleted 5 jobs.")
    assert [job.data for job in jobs.where()] == ["needle"] + ["hay"] * 5


def test_a_named_job_that_was_not_counted_is_left(jobs, run, monkeypatch):
    _, later = jobs.send("q", "counted"), jobs.send("q", "later", delay=500)
    names = [f"{job['id']}:q" if job["pgmq"] else str(job["id"]) for job in run("jobs --json").json]
    asked = []
    monkeypatch.setattr(changes, "_confirm", lambda _, n: (asked.append(n), later.update(delay=0)))
    assert "is ready. It changed meanwhile." in run("jobs delete -s ready", *names, status=1).stderr
    assert (asked, ids(jobs.where())) == ([1], [later.id])


def test_retry_run_now_and_redrive_keep_to_the_counted_jobs(jobs, on_board):
    older, counted = send(jobs, 2, delay=500), send(jobs, 3)
    fail_ready(jobs)

    def fail_older():
        only(jobs, older).update(delay=0)
        fail_ready(jobs)

    assert on_board("retry", fail_older) == (3, "Retried 3 jobs.")
    assert ids(jobs.where(state="failed")) == ids(older)

    def postpone_older():
        only(jobs, older).retry()
        only(jobs, older).update(delay=500)

    only(jobs, counted).update(delay=500)
    assert on_board("run_now", postpone_older) == (3, "Brought forward 3 jobs.")
    assert ids(jobs.where(state="scheduled")) == ids(older)

    jobs.queue("dead", timeout=60)
    jobs.queue("q").override(dead_letter="dead")
    fail_ready(jobs)
    assert on_board("redrive", fail_older) == (3, "Redrove 3 jobs.")
    assert sorted(letter.original.id for letter in jobs.where(queue="dead")) == ids(older)


@pytest.mark.own_tables
def test_the_number_asked_about_leaves_out_what_the_change_passes_over(jobs, on_board):
    @jobs.task(retry=Retry(attempts=1))
    def step(works: bool):
        assert works

    done, failed, skipped = step.prepare(True), step.prepare(False), step.prepare(True)
    jobs.enqueue_workflow(skipped.after(failed.after(done)))
    step.enqueue(True)
    step.using(dead_letter="dead").enqueue(False)
    jobs.worker().run(until_idle=True)
    assert on_board("delete", list, state="completed") == (1, "Deleted 1 job.")
    assert on_board("retry", list, state=["failed", "cancelled"]) == (1, "Retried 1 job.")


def test_ids_that_do_not_fit_the_form_must_be_the_same_or_it_asks_again(
    jobs, open_board, monkeypatch
):
    monkeypatch.setattr(tickets, "MOST_LISTED_BYTES", len(IdList([1, 2, 3]).blocks[0]))
    client, sent = open_board(), send(jobs, 9)
    sent[5].update(delay=500)
    asked = client.post("/do/jobs", data={"change": "delete", "all": 1, "state": "ready"})
    assert "Delete 8 jobs?" in asked.text
    sent[5].update(delay=0)
    sent[6].update(delay=500)
    again = client.post("/do/jobs", data=answer_to(asked))
    assert "Nothing was changed" in again.text
    assert "Delete 8 jobs?" in again.text
    assert jobs.where().count() == 9
    # Neither a listed job that has left nor a newer job is a reason to ask again.
    sent[0].update(delay=500)
    [newer] = send(jobs, 1)
    assert "Deleted 7 jobs." in client.post("/do/jobs", data=answer_to(again)).text
    assert ids(jobs.where()) == ids([sent[0], sent[6], newer])


def test_no_answer_without_a_whole_count_changes_anything(jobs, open_board):
    send(jobs, 4)
    client, form = open_board(), {"change": "delete", "all": 1}
    asked = client.post("/do/jobs", data=form | {"confirmed": 1})
    assert "Delete 4 jobs?" in asked.text
    [ticket] = answer_to(asked)["counted"]
    for damaged in ("1", "é", ticket[:-8]):
        assert (
            "list of jobs is damaged"
            in client.post("/do/jobs", data=form | {"counted": damaged}).text
        )
    assert jobs.where().count() == 4


def test_a_list_of_ids_is_small_and_gives_each_id_back(monkeypatch):
    monkeypatch.undo()
    assert sum(map(len, IdList(range(1, 200_001)).blocks)) < 1_000
    chosen = sorted(random.Random(0).sample(range(2**40, 2**40 + 2_500_000), 25_000))
    listed = IdList.of_blocks(IdList(chosen).blocks)
    assert sum(map(len, listed.blocks)) < 2 * len(chosen)
    assert [each for page in listed.pages() for each in page] == chosen
    assert (len(listed), listed.last) == (25_000, chosen[-1])
    assert listed.page(chosen[9_999], 2) == chosen[10_000:10_002]
    assert (chosen[0] in listed, chosen[0] - 1 in listed, chosen[-1] + 1 in listed) == (
        True,
        False,
        False,
    )
    with pytest.raises(ValueError, match="do not rise"):
        IdList.of_blocks(listed.blocks[::-1])
