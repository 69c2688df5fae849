"""What a filter reaches when it is repeated, blank, or silent about cancelled jobs."""

import asyncio
import html
import re

import pytest

from skiplock import InvalidOption, Retry
from tests.board import test_http as test_board
from tests.board.test_http import answer_to
from tests.cli import test_admin as test_cli_admin

pytestmark = pytest.mark.pgmq("a", "b", "c")

open_board, run = test_board.open_board, test_cli_admin.run


def listed(page):
    return sorted(re.findall(r'<code class="line">"(\w+)"', html.unescape(page.text)))


@pytest.fixture
def ended(jobs):
    """A failed job and a cancelled one, whose handle this is."""
    jobs.send("a", "failed")
    jobs.queue("a", retry=Retry(attempts=1))
    jobs.handler("a")(lambda job: 1 / 0)
    jobs.worker().run(until_idle=True)
    cancelled = jobs.send("a", "cancelled")
    cancelled.cancel()
    return cancelled


def ready(jobs):
    return sorted(job.data for job in jobs.where(state="ready"))


def test_retry_takes_a_cancelled_job_only_if_state_or_ids_name_it(jobs, ended):
    assert (jobs.where(queue="a").retry(), ready(jobs)) == (1, ["failed"])
    assert asyncio.run(jobs.where().aretry()) == 0
    for named in ({"ids": [ended.id]}, {"state": "cancelled"}, {"state": ["failed", "cancelled"]}):
        assert jobs.where(queue="a", **named).retry() == 1
        assert ended.cancel()


def test_the_retry_command_takes_a_cancelled_job_only_if_it_is_named(jobs, ended, run):
    assert (run("jobs retry -q a").stdout, ready(jobs)) == ("Retried 1 job.\n", ["failed"])
    assert "--state cancelled" in run("jobs retry --all").stderr
    [job] = run("jobs -s cancelled --json").json
    for named in ("--state=cancelled", f"{job['id']}{':a' if job['pgmq'] else ''}"):
        assert run("jobs retry", named).stdout == "Retried 1 job.\n"
        assert ended.cancel()


def test_the_board_retries_a_cancelled_job_only_if_it_is_named(jobs, ended, open_board):
    client, form = open_board(), {"change": "retry", "all": 1}
    asked = client.post("/do/jobs", data=form)
    assert "Retry 1 job?" in asked.text
    client.post("/do/jobs", data=answer_to(asked))
    assert ready(jobs) == ["failed"]
    assert "Retry 1 job?" in client.post("/do/jobs", data=form | {"state": "cancelled"}).text
    [link] = re.findall(r'class="row" href="/ops([^"]+)"', client.get("/jobs?state=cancelled").text)
    page = client.get(link)
    assert 'value="retry"' in page.text
    client.post("/do/jobs", data=answer_to(page) | {"change": "retry"})
    assert ready(jobs) == ["cancelled", "failed"]


def test_an_empty_filter_deletes_nothing(jobs, run, open_board):
    jobs.send("a", {"order": {"id": 1}, "tags": ["x"]})
    for data in ({}, {"order": {}}, {"tags": []}):
        with pytest.raises(InvalidOption, match="is empty, so it would match every"):
            jobs.where(data=data).delete()
    client = open_board()
    names = "state queue task group error search schedule workflow failed_in created_before"
    for name in names.split():
        for blank in ("", " \t"):
            option = f"--{name.replace('_', '-')}"
            assert option in run("jobs delete -y", option, blank, status=2).stderr
            refused = client.post("/do/jobs", data={"change": "delete", "all": 1, name: blank})
            assert f"The filter by {name} is blank" in refused.text
    for command in ("jobs failures -q", "schedules -q", "jobs redrive --all --to"):
        assert "expected some text" in run(command, "", status=2).stderr
    assert jobs.where().count() == 1


def test_repeated_filters_add_up_and_different_ones_narrow(jobs, run, open_board):
    for queue in "abc":
        # With an option, so that a command without the app's code learns of a pgmq queue.
        jobs.queue(queue, timeout=60)
        jobs.send(queue, f"{queue}_now", group=f"g{queue}")
        jobs.send(queue, f"{queue}_later", delay=500)
    jobs.send("c", "c_gone").cancel()
    client = open_board()
    for given, expected in {
        "queue=a&queue=b": "a_later a_now b_later b_now",
        "queue=a&queue=c&state=ready": "a_now c_now",
        "queue=a&queue=a&state=ready": "a_now",
        "state=scheduled&state=cancelled&queue=c": "c_gone c_later",
        "group=ga&group=gc": "a_now c_now",
        "search=A_NOW&search=gone": "a_now c_gone",
    }.items():
        found = run("jobs --json", *(f"--{each}" for each in given.split("&"))).json
        assert sorted(job["data"] for job in found) == expected.split(), given
        assert listed(client.get(f"/jobs?{given}")) == expected.split(), given

    page = client.get("/jobs?queue=a&queue=b&task=")
    assert "/ops/jobs?queue=a&amp;queue=b&amp;state=ready" in page.text
    asked = client.post("/do/jobs", data=answer_to(page) | {"change": "run_now", "all": 1})
    assert "<dd>a or b</dd>" in asked.text
    assert "Brought forward 2 jobs." in client.post("/do/jobs", data=answer_to(asked)).text
    assert run("jobs cancel -q a -q b --yes").stdout == "Cancelled 4 jobs.\n"
    assert [job.data for job in jobs.where(state="waiting")] == ["c_now", "c_later"]


@pytest.mark.own_tables
def test_tasks_errors_schedules_workflows_and_failures_add_up(jobs, run, open_board):
    failing = {"a": lambda: 1 / 0, "b": lambda: [][0], "c": lambda: {}[0]}
    flows = []
    for name, function in failing.items():
        task = jobs.task(function, name=name, queue=name, retry=Retry(attempts=1))
        jobs.schedules.set(name, "0 8 1 1 *", task.using(dead_letter=f"{name}/dead").prepare())
        jobs.schedules.run_now(name)
        flows.append(jobs.enqueue_workflow(task.prepare()))
    flows[1].cancel()
    jobs.worker().run(until_idle=True)

    def queues(command):
        return sorted({each["queue"] for each in run(f"{command} --json").json})

    errors = {each["queue"]: each["fingerprint"] for each in run("jobs failures --json").json}
    for command in (
        "jobs -t a -t c",
        "jobs -s failed --schedule a --schedule c",
        f"jobs -s failed --error {errors['a']} --error {errors['c']}",
        f"jobs --workflow {flows[0].id} --workflow {flows[2].id}",
        "jobs failures -q a -q c",
        "schedules -q a -q c",
    ):
        assert queues(command) == ["a", "c"], command
    assert queues("jobs --failed-in a --failed-in c") == ["a/dead", "c/dead"]
    assert queues("jobs --failed-in a --failed-in c -t b -t c") == ["c/dead"]

    client = open_board()
    page = client.get("/failures?queue=a&queue=c").text
    assert [name in page for name in ("ZeroDiv", "IndexError", "KeyError")] == [True, False, True]
    page = client.get("/workflows?state=failed&state=cancelled").text
    assert len(set(re.findall(r"/ops/workflows/\d+", page))) == 3
    page = client.get("/dead-letters?queue=a/dead&queue=c/dead").text
    assert page.count('name="job"') == 2


def test_a_repeat_that_cannot_add_up_is_refused(jobs, run, open_board):
    jobs.send("a", "kept")
    for command, option in {
        "jobs delete -y --created-before 1w --created-before=0s": "--created-before",
        "jobs -n 1 --limit 2": "--limit",
        "jobs redrive --all --to a --to b": "--to",
        "queues limit a --rate 1/s --rate 2/s": "--rate",
        "enqueue -q a -q b 1": "--queue",
        "workers --schema a --schema b": "--schema",
    }.items():
        assert f"{option} takes one value, and got 2" in run(command, status=2).stderr
    client = open_board()
    for path in ("/jobs?created_after=2030-01-01&created_after=2031-01-01", "/queue?name=a&name=b"):
        assert "takes one value, and got 2" in client.get(path).text
    form = {"change": ["retry", "delete"], "all": 1}
    assert "change takes one value" in client.post("/do/jobs", data=form).text
    assert ready(jobs) == ["kept"]
