"""`skiplock enqueue`."""

import json
import signal
import subprocess
import threading
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from skiplock import Sink
from skiplock.cli.admin import arguments
from skiplock.client.client import Client
from tests.cli import test_admin as test_cli_admin
from tests.cli.test_main import COMMAND, environment
from tests.support.proxy import Proxy

pytestmark = pytest.mark.only("sqlite")
run = test_cli_admin.run

ROWS = [{"name": "Zoë 😀\u2028", "n": 2**70}, {"name": "b", "n": 0.1}]
TEXT = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
NUMBERED = "".join(f'{{"n": {n}}}\n\n' for n in range(7))


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr("skiplock.cli.admin.enqueue.BATCH", 2)


@pytest.fixture
def batches(monkeypatch):
    """The rows of each write. A sink writes whatever has gathered, so their sizes vary."""
    write, seen = Client.write, []

    def recorded(self, new, connection):
        seen.append([json.loads(job.payload) for job in new])
        return write(self, new, connection)

    monkeypatch.setattr(Client, "write", recorded)
    return seen


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def stored(jobs):
    return [job.data for job in jobs.where()]


def test_a_job_takes_its_place_from_its_task_and_its_options_from_the_command(jobs, run):
    jobs.task(lambda to: to, name="welcome", queue="mail", priority=3)
    jobs.worker().run(until_idle=True)
    ran = run("enqueue welcome --delay 1h30m --expires 5m --group g --header a=b=c", '{"to": 7}')
    assert ran.stdout == "Enqueued job 1 in mail.\n"
    job = jobs.get(1)
    assert (job.data, job.priority, job.group, job.headers) == ({"to": 7}, 3, "g", {"a": "b=c"})
    assert round((job.run_at - job.created_at).total_seconds()) == 5400
    assert round((job.expires_at - job.run_at).total_seconds()) == 300
    assert "Did you mean 'welcome'" in run("enqueue welcom", status=1).stderr


def test_data_goes_to_a_queue_and_a_duplicate_is_called_one(jobs, run):
    command = "enqueue -q events 42 --at 2100-01-01T09:00+01:00 --unique-key k --json"
    assert run(command).json == {"id": 1, "pgmq": None, "queue": "events", "created": True}
    assert run(command).json["created"] is False
    job = jobs.get(1)
    assert (job.task, job.data, job.run_at) == (None, 42, datetime(2100, 1, 1, 8, tzinfo=UTC))


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("90s", 90), ("5m", 300), ("1.5h", 5400), ("1d 2 hours", 93600), ("250ms", 0.25)],
)
def test_a_duration_is_read_as_people_type_it(text, seconds):
    assert arguments.duration(text) == seconds


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("", "Name a task"),
        ("-q a", "Give the job's JSON"),
        ("t --delay 5M", "expected a duration"),
        ("t --delay 1h30", "expected a duration"),
        ("t --at 2030-01-31T08:00", "has no time zone. Write 2030-01-31T08:00:00Z"),
        ("t --at 2030-01-31T08:00Z --delay 0", "not both"),
        ("t {} -f -", "not both"),
        ("t -f - --unique-key k", "every line a duplicate"),
        ("t -f nowhere.jsonl", "No such file"),
    ],
)
def test_a_misuse_is_explained(jobs, run, command, words):
    assert words in run(f"enqueue {command}", status=2).stderr
    assert not stored(jobs)


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", "\r").encode(),
        f"\n  \n{TEXT}".rstrip("\n").encode(),
        b"".join(f"{row}\n".encode("utf-8-sig") for row in TEXT.split("\n")),
    ],
    ids=["bom", "powershell", "cr", "blanks", "joined"],
)
def test_a_file_is_read_however_it_was_saved(jobs, run, tmp_path, saved):
    (path := tmp_path / "jobs.jsonl").write_bytes(saved)
    assert run("enqueue -q a --file", str(path)).stdout == "Enqueued 2 jobs in a.\n"
    assert stored(jobs) == ROWS


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        (json.dumps(ROWS), "line 1: this is a JSON array"),
        (json.dumps(ROWS, indent=2), "line 1: this is a JSON array"),
        (json.dumps(ROWS[0], indent=2), "line 1: its JSON does not end there"),
        (TEXT + "\n{'n': 1}", "line 4: it is not JSON at character 2: expecting property name"),
        (TEXT + '{"n": 1,}', "nothing follows the comma"),
        (TEXT + "# done", "JSON has no comments"),
        (TEXT + '{"n": NaN}', "line 3: JSON has no NaN"),
        (TEXT + '{"n": 0.12345678901234567890}', "would become 0.12345678901234568"),
        (TEXT + '{"n": 1e-400}', "would become 0.0"),
        (TEXT + '{"n": 1e400}', "line 3: Number out of range"),
        (TEXT + "[" * 500_000, "line 3: it is nested too deeply"),
        (TEXT.encode() + '"é"'.encode("latin-1"), "line 3: it is not UTF-8"),
        (TEXT.encode("utf-16")[:-1], "the text breaks off"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else "bytes",
)
@pytest.mark.usefixtures("small_batches")
def test_a_bad_row_is_named_and_nothing_is_enqueued(jobs, run, saved, words):
    [error] = run("enqueue -q a -f -", input=saved, status=1).stderr.splitlines()
    assert words in error
    assert error.endswith("Nothing was enqueued.")
    assert not stored(jobs)


def test_with_the_code_each_row_is_checked_against_the_annotations(jobs, run, monkeypatch):
    @jobs.task(name="pay", unique=True)
    def pay(amount: Decimal, weight: float = 0): ...

    monkeypatch.setattr("skiplock.cli.connecting.load_jobs", lambda name: jobs)
    exact = '{"amount": 0.12345678901234567890, "weight": 0.10000000000000001}\n'
    rows = exact + '{}\n{"amount": 1, "weight": 9007199254740993}\n'
    missing, rounded = run("enqueue pay --app x -f -", input=rows, status=1).stderr.splitlines()
    assert missing.startswith("Error: line 2:")
    assert "`amount`" in missing
    assert "line 3: the number 9007199254740993 would become" in rounded
    assert run("enqueue pay --app x -f - --dry-run --json", input=exact).json["checked"] == 1
    assert not stored(jobs)
    ran = run("enqueue pay --app x -f -", input=exact * 3)
    assert ran.stdout == "Enqueued 1 job in default. Left out 2 duplicates.\n"
    assert stored(jobs) == [{"amount": "0.12345678901234567890", "weight": 0.1}]


@pytest.mark.only("postgresql")
def test_a_row_that_pgmq_cannot_hold_is_found_before_any_is_written(jobs, run):
    jobs.queue("events", source="pgmq")
    jobs.connect()
    assert "line 2:" in run("enqueue -q events -f -", input='1\n"\\u0000"', status=1).stderr
    assert run("enqueue -q events 1").stdout == "Enqueued job 1:events in events.\n"


@pytest.mark.usefixtures("small_batches")
def test_after_a_refusal_midway_it_goes_on_from_the_line_that_it_named(jobs, run, sql, batches):
    sql("""CREATE TRIGGER refuse BEFORE INSERT ON skiplock_job WHEN NEW.payload = '{"n":5}'
           BEGIN SELECT RAISE(ABORT, 'no room'); END""")
    ran = run("enqueue -q a -f - --json", input=NUMBERED, status=1)
    done = batches[-1][0]["n"]
    assert done == len(stored(jobs)) in (4, 5)
    resume = 2 * done  # A blank line follows each row.
    outcome = ran.json["enqueued"], ran.json["next_line"], ran.json["uncertain_to"]
    assert outcome == (done, resume, None)
    error, *advice = ran.stderr.splitlines()
    assert "no room" in error
    assert "sink" not in error
    assert advice == [
        f"Everything up to line {resume - 1} is enqueued.",
        f"To go on, run this again with --from-line {resume}.",
    ]
    sql("DROP TRIGGER refuse")
    run(f"enqueue -q a -f - --from-line {resume}", input=NUMBERED)
    assert stored(jobs) == [{"n": n} for n in range(7)]


@pytest.mark.only("postgresql")
@pytest.mark.usefixtures("small_batches")
def test_lines_whose_answer_was_lost_are_called_uncertain(jobs, run, url, batches):
    with Proxy(url) as proxy:
        proxy.lose_reply(b"marked")
        rows = NUMBERED.replace("2", '"marked"')
        ran = run("enqueue -q a -f - --url", proxy.url, input=rows, status=1)
    *answered, lost = batches
    before, sent = sum(map(len, answered)), sum(map(len, batches))
    assert {"n": "marked"} in lost
    assert f"Lines {2 * before} to {2 * sent - 1} got no answer" in ran.stderr
    assert f"has them, run this again with --from-line {2 * sent}." in ran.stderr
    assert f"If not, run this again with --from-line {2 * before}." in ran.stderr
    assert len(stored(jobs)) == sent


@pytest.mark.parametrize("row", [0, 2, 4])
@pytest.mark.usefixtures("small_batches")
def test_ctrl_c_lets_the_batch_in_flight_land_and_counts_it(jobs, run, monkeypatch, row):
    write, stop, stopped, in_flight = Client.write, Sink._stop, threading.Event(), []

    def interrupted(self, new, connection):
        if row in (numbers := [json.loads(job.payload)["n"] for job in new]):
            in_flight.extend(numbers)
            press_ctrl_c()
            stopped.wait(30)
        return write(self, new, connection)

    with monkeypatch.context() as patch:
        patch.setattr(Client, "write", interrupted)
        patch.setattr(Sink, "_stop", lambda *args: (stop(*args), stopped.set()))
        ran = run("enqueue -q a -f - --json", input=NUMBERED, status=1)
    assert ran.json["enqueued"] == len(stored(jobs)) == in_flight[-1] + 1 < 7
    assert ran.json["uncertain_to"] is None
    assert ran.stderr.startswith("Error: Interrupted.\n")
    run(f"enqueue -q a -f - --from-line {ran.json['next_line']}", input=NUMBERED)
    assert stored(jobs) == [{"n": n} for n in range(7)]


@pytest.mark.usefixtures("small_batches")
def test_a_second_ctrl_c_leaves_only_the_batch_in_flight_in_doubt(jobs, run, monkeypatch):
    flush, leaving, released, writes = Sink.flush, threading.Event(), threading.Event(), []

    def stuck(self, new, connection):
        writes.append((threading.current_thread(), len(new)))
        press_ctrl_c()
        leaving.wait(30)
        released.wait(0.2)  # A signal that comes just before a thread blocks does not wake it.
        press_ctrl_c()
        released.wait(30)
        return list(range(1, len(new) + 1))

    def flushing(self):
        if not self._open:
            leaving.set()
        flush(self)

    monkeypatch.setattr(Client, "write", stuck)
    monkeypatch.setattr(Sink, "flush", flushing)
    outcome = run("enqueue -q a -f - --json", input=NUMBERED, status=1).json
    released.set()
    writes[0][0].join()
    [(_, sent)] = writes
    assert (outcome["enqueued"], outcome["next_line"]) == (0, 1)
    assert outcome["uncertain_to"] == 2 * sent - 1


def test_a_pipe_is_read_when_asked_for_and_never_ignored(jobs, url):
    def piped(*options):
        command = [COMMAND, "enqueue", "greet", "--url", url, *options]
        variables = environment(LC_ALL="C")
        return subprocess.run(command, input=TEXT.encode(), capture_output=True, env=variables)

    assert b"--file - to read standard input" in piped().stderr
    assert piped("-f", "-").stderr == b""
    assert stored(jobs) == ROWS
