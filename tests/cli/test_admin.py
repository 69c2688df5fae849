"""`skiplock jobs`, `queues`, `schedules`, `workers` and `top`."""

import json
import logging
import os
import pty
import re
import select
import shutil
import subprocess
import sys
import termios
import threading
from contextlib import contextmanager
from datetime import datetime

import pytest
from click.shell_completion import ShellComplete
from click.testing import CliRunner

from skiplock import Rate, Retry, current_job
from skiplock.cli import main
from skiplock.cli.admin.table import Column, table
from tests.cli.test_main import COMMAND, environment
from tests.monitor.overdue import overdue_job
from tests.support.board_data import troubled_fleet
from tests.support.waiting import until

pytestmark = pytest.mark.only("sqlite")

HOSTILE = "\x1b]0;title\x07\x9b2J[bold]x[/nope]\u202e"


@pytest.fixture
def run(url, jobs):
    """Run a command in this process, at 80 columns, and check its exit status."""

    def run(command, *more, status=0, input=None, **variables):
        unset = dict.fromkeys(["NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"])
        variables = unset | {"SKIPLOCK_URL": url, "COLUMNS": "80"} | variables
        arguments = [*command.split(), *more]
        ran = CliRunner().invoke(main, arguments, input, variables, catch_exceptions=False)
        assert ran.exit_code == status, ran.output
        ran.json = json.loads(ran.stdout) if "--json" in arguments else None
        return ran

    return run


@pytest.fixture
def troubled(jobs, caplog):
    """Jobs 1 and 2 have failed alike, 3 otherwise, and 4 has completed. The last will retry."""
    caplog.set_level(logging.INFO, "shop")

    @jobs.task(name="shop.billing.tasks.charge_the_card", retry=Retry(attempts=1), secret=["pin"])
    def charge(order: int, pin: str = "s3cr3t"):
        logging.getLogger("shop").info("trying %s", pin)
        current_job().progress(1, 4, "calling")
        if order < 3:
            raise ValueError(f"order {order} was refused with {pin}")
        if order == 3:
            raise KeyError(order)
        return {"receipt": order}

    jobs.enqueue_many(charge.prepare(order, "s3cr3t") for order in range(1, 5))
    retrying = charge.using(retry=Retry(attempts=2, delay=500)).enqueue(0, "s3cr3t")
    jobs.worker(concurrency=1).run(until_idle=True)
    return retrying.id


@contextmanager
def on_terminal(url, *arguments):
    """Yield the process, the terminal, and a function that reads until some text has come."""
    ours, theirs = pty.openpty()
    variables = environment(SKIPLOCK_URL=url, TERM="xterm", COLUMNS="80", LINES="24")
    ends = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    code = "import skiplock.cli as cli, skiplock.monitor.memo as memo; memo.FRESH = 0; cli.main()"
    process = subprocess.Popen([sys.executable, "-c", code, *arguments], env=variables, **ends)
    unread = b""

    def expect(text):
        nonlocal unread
        while text.encode() not in unread:
            assert select.select([ours], [], [], 30)[0], unread
            unread += os.read(ours, 2**16)
        unread = unread.partition(text.encode())[2]

    try:
        yield process, ours, expect
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def ids(ran):
    return [job["id"] for job in ran.json]


def test_help_imports_neither_rich_nor_the_monitor():
    code = """import sys, skiplock.cli
skiplock.cli.main(["--help"], standalone_mode=False)
sys.exit("rich" in sys.modules or "skiplock.monitor" in sys.modules)"""
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ran.returncode == 0
    assert "Watch queues" in ran.stdout


@pytest.mark.only("postgresql", "mysql", "sqlite")
def test_failures_are_found_understood_and_retried_by_their_fingerprint(jobs, run, troubled):
    groups = {(g["state"], g["jobs"]): g for g in run("jobs failures --json").json}
    assert groups.keys() == {("failed", 2), ("failed", 1), ("scheduled", 1)}
    fingerprint = groups["failed", 2]["fingerprint"]
    assert fingerprint in run("jobs failures").stdout
    assert ids(run("jobs --json --error", fingerprint)) == [troubled, 2, 1]
    shown = run("jobs show 2").stdout
    for words in ('"order": 2', "Traceback", "Attempt 1 failed", "shop: trying", fingerprint):
        assert words in shown
    assert run("jobs retry --error", fingerprint).stdout == "Retried 2 jobs.\n"
    assert "Attempt 1 failed. The next is due in" in run(f"jobs show {troubled}").stdout
    assert run(f"jobs run-now {troubled} --json").json == {"changed": 1, "unchanged": []}
    assert [job.id for job in jobs.where(state="ready")] == [1, 2, troubled]


@pytest.mark.usefixtures("troubled")
def test_everything_fits_80_columns_and_has_no_secret(run):
    for command in ("jobs", "jobs failures", "queues", "top"):
        assert max(map(len, run(command).stdout.splitlines())) <= 80
    for command in ("jobs", "jobs failures", "jobs show 1"):
        for text in (run(command, COLUMNS="200").stdout, run(f"{command} --json").stdout):
            assert "s3cr3t" not in text
            assert "[hidden]" in text
    done = run("jobs show 4 --json").json
    assert (done["result"], done["why"]) == ({"receipt": 4}, None)
    assert done["progress"] == {"done": 1, "total": 4, "message": "calling"}
    assert [each["text"] for each in done["logs"]] == ["trying [hidden]"]


def test_a_narrow_table_cuts_and_drops_anything_but_an_id():
    columns = [
        Column("ID", lambda row: 10**17, right=True),
        Column("TASK", lambda row: "shop.tasks.welcome", least=8, keep_end=True),
        Column("EXTRA", lambda row: "extra", otherwise="dropped"),
        Column("ERROR", lambda row: "語" * 20, least=10, otherwise="under"),
    ]

    def lines(width):
        return [each.plain for each in table(columns, [None], width)][1:]

    assert lines(100) == [f"{10**17}  shop.tasks.welcome  extra  {'語' * 20}"]
    assert lines(35) == [f"{10**17}  …welcome  extra", f"  {'語' * 16}…"]
    assert lines(11) == [f"{10**17}  …welcome", "  語語語語…"]


@pytest.mark.parametrize("colour", [None, "1"])
def test_a_jobs_text_stays_text(jobs, run, sql, caplog, colour):
    caplog.set_level(logging.INFO, "shop")

    @jobs.task(retry=Retry(attempts=1))
    def work(text: str):
        logging.getLogger("shop").info(text)
        raise ValueError(text)

    work.using(headers={"h": HOSTILE}).enqueue(HOSTILE)
    jobs.worker().run(until_idle=True)
    sql("INSERT INTO skiplock_job (queue, task, payload) VALUES (?, ?, '1')", [HOSTILE, HOSTILE])
    commands = "jobs", "jobs show 1", "jobs show 2", "jobs failures", "queues", "top", "jobs --json"
    for command in commands:
        text = run(command, FORCE_COLOR=colour, COLUMNS="300").stdout
        assert "[bold]x[/nope]" in text
        assert not any(part in text for part in ("\x1b]", "\x07", "\x9b", "\u202e"))


def test_a_list_goes_through_pages_up_to_its_limit(jobs, run, monkeypatch):
    monkeypatch.setattr("skiplock.cli.admin.jobs.PAGE", 7)
    jobs.enqueue_many(jobs.prepare("ab"[n % 2], n) for n in range(40))
    ran = run("jobs list -q a -n 15 --json")
    assert ids(ran) == list(range(39, 9, -2))
    assert "There are more" in ran.stderr
    assert not run("jobs -q a -n 20").stderr
    assert ids(run("jobs -n 0 -s ready -q b --json")) == list(range(40, 0, -2))
    assert run("jobs --created-before 1h --json").json == []
    assert len(run("jobs --created-after 1h --json").json) == 40


@pytest.mark.usefixtures("troubled")
def test_each_id_that_is_left_is_named_with_the_reason(jobs, run):
    ran = run("jobs retry 1 1 4 99 --json", status=1)
    assert ran.json["changed"] == 1
    assert [each["id"] for each in ran.json["unchanged"]] == [4, 99]
    assert "Job 4 is completed. Only a failed or cancelled job" in ran.stderr
    assert "There is no job 99" in ran.stderr
    assert "does not match the filter" in run("jobs retry 2 -q other", status=1).stderr
    assert "There is no job 99" in run("jobs show 99", status=1).stderr
    assert run("jobs cancel 5").stdout == "Cancelled 1 job.\n"


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["delete", "--yes"], 2, "ids, a filter, or --all"),
        (["delete", "--yes", "--search", ""], 2, "expected some text"),
        (["delete", "--yes", "--workflow", "0"], 2, "workflow must be"),
        (["delete", "--yes", "--error", "ValueError"], 2, "16 hex digits"),
        (["delete", "--yes", "--created-before", "2030"], 2, "how long ago"),
        (["delete", "--yes", "--all", "1"], 2, "not both"),
        (["delete", "1"], 1, "would delete 1 job, and there is no terminal"),
        (["cancel", "--all"], 1, "would cancel 2 jobs"),
    ],
)
def test_nothing_is_destroyed_by_a_slip(jobs, run, arguments, status, words):
    jobs.enqueue_many(jobs.prepare("a", n) for n in range(2))
    assert words in run("jobs", *arguments, status=status, input="y\n").stderr
    assert jobs.where(state="ready").count() == 2


def test_a_yes_on_the_terminal_is_for_the_jobs_that_were_counted(jobs, url):
    jobs.enqueue_many(jobs.prepare("a", n) for n in range(3))
    with on_terminal(url, "jobs", "delete", "-q", "a") as (process, terminal, expect):
        expect("Delete 3 jobs? [y/N]")
        late = jobs.send("a", 3)
        os.write(terminal, b"y\n")
        expect("Deleted 3 jobs.")
        assert process.wait(30) == 0
    assert [job.id for job in jobs.where()] == [late.id]


def test_a_job_with_a_dead_letter_comes_back_by_redrive(jobs, run):
    jobs.task(lambda: 1 / 0, name="t", retry=Retry(attempts=1), dead_letter="dead").enqueue()
    jobs.worker().run(until_idle=True)
    assert "comes back by `redrive`" in run("jobs retry 1", status=1).stderr
    assert "comes back by `redrive`" in run("jobs retry --all").stderr
    [group] = run("jobs failures --json").json
    assert run("jobs redrive --to other --error", group["fingerprint"]).stdout == "Redrove 1 job.\n"
    assert (jobs.get(1).queue, jobs.get(1).state) == ("other", "ready")


@pytest.mark.only("postgresql")
def test_a_pgmq_message_is_named_with_its_queue(jobs, run):
    jobs.queue("events", source="pgmq")
    jobs.send("events", "message")
    jobs.send("own", "job")
    assert "1:events" in run("jobs").stdout
    assert "events, job 1:events: 1 job waiting" in run("queues").stdout
    assert run("jobs show 1:events --json").json["data"] == "message"
    run("jobs delete 1:events --yes")
    assert [job["data"] for job in run("jobs --json").json] == ["job"]


def test_a_queue_is_paused_and_says_that_this_is_why_it_waits(jobs, run):
    jobs.send("email", 1)
    assert "Did you mean 'email'" in run("queues pause emial", status=1).stderr
    run("queues pause email")
    assert re.search(
        "email, job 1: 1 job waiting.* The queue email is paused", run("queues").stdout
    )
    [queue] = run("queues --json").json
    assert (queue["paused"], queue["ready"], queue["why"]["kind"]) == (True, 1, "stuck")
    run("queues resume email")
    run("queues pause new --force")
    assert {each.name: each.paused for each in jobs.stats()} == {"email": False, "new": True}


def test_limits_are_overridden_lifted_and_cleared(jobs, run):
    queue = jobs.queue("email", concurrency=5, group_concurrency=2)
    declared = queue.settings().limits
    run("queues limit email --rate 100/5m --concurrency none")
    ran = run("queues limit email --group-concurrency 9 --group vip/* --json")
    assert ran.json["overridden"] == ["concurrency", "group_concurrency", "rate"]
    limits = queue.settings().limits
    assert (limits.concurrency, limits.rate) == (None, Rate(100, per=300))
    assert (limits.slots("vip/a"), limits.slots("b")) == (9, 2)
    assert "rate 100 per 5 min (override)" in run("queues limit email").stdout
    assert "expected a rate" in run("queues limit email --rate 10", status=2).stderr
    assert "override" not in run("queues limit email --clear").stdout
    assert queue.settings().limits == declared


def test_a_schedule_is_listed_paused_and_run(jobs, run):
    jobs.schedules.set("digest", "0 8 1 1 *", jobs.prepare("a", 1), tz="Asia/Tokyo")
    assert "-01-01 08:00 JST" in run("schedules").stdout
    run("schedules pause digest")
    [listed] = run("schedules --json").json
    assert listed["paused"]
    assert [tick[4:] for tick in listed["upcoming"]] == ["-01-01T08:00:00+09:00"] * 5
    assert jobs.get(run("schedules run-now digest --json").json["id"]).schedule == "digest"
    run("schedules resume digest")
    assert not jobs.schedules.get("digest").paused
    assert "no schedule 'other'" in run("schedules run-now other", status=1).stderr


def test_an_overdue_job_is_shown_with_its_queue_and_its_worker(jobs, run):
    with overdue_job(jobs, name="ann[bold]x") as handle:
        commands = f"jobs show {handle.id}", "queues", "workers", "top"
        shown, queues, workers, top = (run(each, COLUMNS="200").output for each in commands)
        job, [queue], [worker] = (run(each, "--json").json for each in commands[:3])
    why = "It is overdue: past its timeout, and still running on the worker ann"
    assert why in shown
    assert all(f"default, job {handle.id}: 1 overdue job" in each for each in (queues, top))
    assert "  1 overdue  " in workers
    assert f"1 overdue job, running past the timeout: {handle.id}." in workers
    assert all("ann[bold]x" in each for each in (shown, queues, workers))
    assert job["why"]["kind"] == queue["why"]["kind"] == "overdue"
    assert (queue["overdue"], worker["overdue"], worker["jobs"][0]["overdue"]) == (1, 1, True)


def test_a_worker_is_listed_with_its_longest_job(jobs, run):
    release = threading.Event()
    jobs.task(lambda: release.wait(60), name="hold").enqueue()
    assert run("workers --json").json == []
    with jobs.worker(name="w1", concurrency=4, lease=2):
        try:
            until(lambda: any(each.jobs for each in jobs.workers()))
            assert run("workers --json").json[0]["jobs"][0]["task"] == "hold"
            for command in ("workers", "top"):
                [row] = [each for each in run(command).stdout.splitlines() if each[:3] == "w1 "]
                assert " 1/4 " in row
                assert " 1 for " in row
            assert "Cancel it first" in run("jobs delete 1 -y", status=1).stderr
        finally:
            release.set()


@pytest.mark.parametrize("command", ["jobs", "jobs retry 1", "schedules", "top", "enqueue t"])
def test_missing_tables_are_one_line(run, command):
    [error] = run(command, "--schema", "other", status=1).stderr.splitlines()
    assert "are missing or out of date" in error


def test_a_closed_pipe_is_no_error_to_print(jobs, url):
    jobs.send("a", 1)
    reading, writing = os.pipe()
    os.close(reading)
    ran = subprocess.run([COMMAND, "jobs", "--url", url], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (ran.returncode, ran.stderr) == (1, b"")


def test_top_outlasts_an_outage_and_gives_the_terminal_back(jobs, url, sql):
    jobs.send("before", 1)
    with on_terminal(url, "top", "-i", "0.1") as (process, terminal, expect):
        expect("before, job 1: ")
        assert not termios.tcgetattr(terminal)[3] & termios.ECHO
        sql("ALTER TABLE skiplock_worker RENAME TO away")
        expect(" old. ")
        sql("ALTER TABLE away RENAME TO skiplock_worker")
        jobs.send("after", 2)
        expect("after, job 2: ")
        os.write(terminal, b"q")
        expect("\x1b[?1049l")
        assert process.wait(30) == 0
        assert termios.tcgetattr(terminal)[3] & termios.ECHO


def test_a_limiter_is_listed_paused_and_resumed(jobs, run):
    vendor = jobs.limiter("vendor", concurrency=4, rate=Rate(10, per=3600))
    job = jobs.send("q", 1, limiters=[vendor.use(key="[bold]x", cost=2.5)])
    jobs.queue("q").fetch()
    assert run("limiters").stdout.split("\n")[1].split()[:5] == ["vendor", "1", "2.5", "25%", "1"]
    assert 'Limiter      vendor, key "[bold]x", cost 2.5' in run(f"jobs show {job.id}").stdout
    shown = run(f"jobs show {job.id} --json").json
    assert shown["limiters"] == [{"limiter": "vendor", "key": "[bold]x", "cost": 2.5}]

    assert "Did you mean 'vendor'?" in run("limiters pause vendr", status=1).stderr
    run("limiters pause vendor --for 0", status=2)
    run("limiters pause vendor --key", "", status=2)
    assert (
        "of the limiter vendor for 10 min." in run("limiters pause vendor --for 10m --key a").stdout
    )
    assert "stays, for another 10 min." in run("limiters pause vendor --for 1m --key a").stdout
    assert "\x1b" not in run("limiters pause vendor --key", HOSTILE).stdout
    keys = run("limiters show vendor").stdout
    assert ("[bold]x " in keys, "for another 10 min" in keys, "\x1b" in keys) == (True, True, False)
    run("limiters pause vendor")
    assert "still paused until resumed" in run("limiters resume vendor --key a").stdout
    [listed] = run("limiters --json").json
    assert (listed["paused"], listed["utilization"], listed["key_count"]) == (True, 0.25, 2)
    assert listed["rate"] == {"*": {"count": 10, "per": 3600}}
    assert not run("limiters resume vendor --json").json["paused"]
    assert [each.paused for each in (vendor.stats(), *vendor.stats().keys)] == [False, False]


def test_a_queue_is_paused_for_a_time_and_the_doctor_does_not_warn_of_it(jobs, run):
    jobs.send("email", 1)
    until = run("queues pause email --for 5m --json").json["paused_until"]
    assert datetime.fromisoformat(until) == jobs.queue("email").settings().paused_until
    assert run("queues --json").json[0]["paused_until"] == until
    jobs.handler("email")(lambda job: None)
    with jobs.worker():
        checks = {each["check"]: each for each in run("doctor --json").json["checks"]}
    assert (checks["queues"]["status"], checks["paused"]["status"]) == ("ok", "ok")
    assert "The queue email is paused for another 5 min." in checks["paused"]["found"]


def test_changes_are_listed_with_the_user_who_made_them(jobs, run):
    jobs.queue("email", concurrency=1)
    jobs.send("email", 1, headers={"tenant": "acme"})
    assert "has been changed" in run("activity").stderr
    assert "skiplock queues forget email" in run("queues limit email --clear").stderr
    run("queues forget email", SUDO_USER="ana")
    assert not jobs.queue("email").settings().limits.any
    run("jobs cancel --header tenant=acme --yes", SUDO_USER="bo")
    assert run("jobs list --finished-after 1m --json").json[0]["state"] == "cancelled"
    entries = {each["actor"].partition("@")[0]: each for each in run("activity --json").json}
    assert entries["ana"]["action"] == "forget the declaration of the queue email"
    assert (entries["bo"]["action"], entries["bo"]["outcome"]) == (
        "cancel jobs: header tenant=acme",
        "Cancelled 1 job.",
    )
    assert "Cancelled 1 job." in run("activity").stdout


def test_workers_are_paused_resumed_and_stopped_by_name_or_all_at_once(jobs, run):
    jobs.handler("q")(lambda job: None)
    with jobs.worker(name="ann", lease=2) as worker:
        assert "or give --all" in run("workers pause", status=2).stderr
        assert "Asked 1 worker to pause." in run("workers pause ann").stdout
        until(lambda: worker.paused)
        assert "Asked 1 worker to resume." in run("workers resume ann").stdout
        until(lambda: not worker.paused)
        assert run("workers stop --all --json").json["workers"][0]["name"] == "ann"
        assert worker.wait(30)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("wor", ["worker", "workers", "workflows"]),
        ("jobs re", ["redrive", "resolve", "retry"]),
        ("workers ", ["list", "pause", "resume", "stop"]),
        ("jobs --fini", ["--finished-after", "--finished-before"]),
        ("queues pause email --fo", ["--for", "--force"]),
        ("jobs retry --state f", ["failed"]),
    ],
)
def test_the_shell_completes_subcommands_options_and_choices(typed, offered):
    *words, incomplete = typed.split(" ")
    found = ShellComplete(main, {}, "skiplock", "").get_completions(words, incomplete)
    assert sorted(each.value for each in found) == offered


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("bash"), reason="bash is not installed")
def test_bash_completes_a_subcommand():
    script = """eval "$(_SKIPLOCK_COMPLETE=bash_source "$0")"
COMP_WORDS=(skiplock workers re) COMP_CWORD=2
_skiplock_completion "$0"
echo "${COMPREPLY[@]}" """
    ran = subprocess.run(["bash", "-c", script, COMMAND], capture_output=True, text=True)
    assert ran.stdout == "resume\n"


def test_a_running_thread_is_asked_to_stop_and_not_said_to_be_cancelled(jobs, run):
    release = threading.Event()
    handle = jobs.task(lambda: release.wait(60), name="hold").enqueue()
    with jobs.worker(lease=2):
        try:
            until(lambda: any(each.jobs for each in jobs.workers()))
            assert run("jobs cancel 1").stdout.startswith("Asked 1 running job to stop.")
            assert run("jobs cancel 1 --json").json["asked_to_stop"] == 1
        finally:
            release.set()
        assert handle.result(30) is True


def test_a_dead_worker_is_listed_and_its_rescued_job_says_so(jobs, make_app, run):
    with troubled_fleet(make_app(), jobs) as fleet:
        id = fleet.rescued.id
    log = run("activity", COLUMNS="200").stdout
    assert re.search("worker bob +died", log)
    assert f"Rescued 1 job that the worker had claimed. Ids: {id}." in log
    assert "Rescued from worker bob" in run(f"jobs show {id}").stdout
    assert [each["actor"] for each in run(f"jobs show {id} --json").json["rescues"]] == [
        "worker bob"
    ]


def test_dead_letters_are_redriven_by_origin_and_a_deleted_one_is_not_offered(jobs, make_app, run):
    with troubled_fleet(make_app(), jobs) as fleet:
        failed = fleet.lettered[-1].id
    assert run("jobs redrive --failed-in cards").stdout == "Redrove 2 jobs.\n"
    [letter] = ids(run("jobs --dead-letters --json"))
    assert f"in letters: job {letter}" in run(f"jobs show {failed}").stdout
    run(f"jobs delete {letter} --yes")
    assert "in letters: deleted or handled" in run(f"jobs show {failed}").stdout
    assert "its dead letter was deleted" in run(f"jobs retry {failed}", status=1).stderr


@pytest.mark.only("postgresql", "mysql", "sqlite")
def test_failures_offer_no_deleted_letters_and_no_jobs_of_other_queues(jobs, run):
    jobs.queue("a", dead_letter="dead", retry=Retry(attempts=1))
    jobs.queue("b", retry=Retry(attempts=1))
    for name in "ab":
        jobs.handler(name)(lambda job: 1 / job.data)
        jobs.enqueue_many(jobs.prepare(name, data) for data in (0, "text"))
    jobs.worker().run(until_idle=True)
    assert "jobs redrive --failed-in a --error" in run("jobs failures -q a").stderr
    assert "jobs retry --queue b --error" in run("jobs failures -q b").stderr
    assert "No job of c has failed" in run("jobs failures -q c").stderr
    run("jobs delete -q dead --search TypeError --yes")
    listed = run("jobs failures -q a", COLUMNS="300").stdout
    assert re.search(" no letter .*TypeError", listed)
    assert re.search(" dead .*ZeroDivisionError", listed)
    run("jobs delete -q dead --yes")
    assert "redrive" not in run("jobs failures").stderr


def test_a_filter_that_matches_nothing_is_not_blamed_on_the_state_of_jobs(jobs, run):
    jobs.send("email", 1)
    assert run("jobs delete -q emial --yes").stderr == "No job matches.\n"
    assert "Only a failed or cancelled job" in run("jobs retry -q email").stderr
