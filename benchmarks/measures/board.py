"""The board's pages over five million jobs, and what open tabs cost."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

from benchmarks.environments import Failed
from skiplock import Skiplock
from skiplock.model.histogram import JobMetrics
from skiplock.store.metrics import rollups

TOKEN = "the token of the benchmark"
QUEUES = 20
# What a page says while some of it is still being read.
UNFINISHED = "Counting the", "Still counting", "Looking for problems", "data-pending"


def _numbers(kind, count):
    if kind == "postgresql":
        return f"generate_series(1, {count}) AS numbers(n)"
    if kind == "mysql":
        return f"(SELECT seq AS n FROM seq_1_to_{count}) AS numbers"
    rising = f"SELECT 1 UNION ALL SELECT n + 1 FROM up WHERE n < {count}"
    return f"(WITH RECURSIVE up(n) AS ({rising}) SELECT n FROM up) AS numbers"


def _fill(trial, jobs):
    """The oldest of each kind are far from the newest ids, where a list begins."""
    database, d = trial.database, jobs._database.dialect

    def text(*parts):
        return f"CONCAT({', '.join(parts)})" if d.kind == "mysql" else " || ".join(parts)

    def insert(table, count, **values):
        values = {
            "queue": text("'queue'", f"(n % {QUEUES})"),
            "task": text("'task'", "(n % 7)"),
            "payload": text("""'{"order":'""", "n", f"""',"note":"{"x" * 80}"}}'"""),
        } | values
        database.execute(
            f"""INSERT INTO {table} ({", ".join(values)})
                SELECT {", ".join(values.values())} FROM {_numbers(d.kind, count)}"""
        )

    error = {"attempt": 1, "at": "2030-01-01T00:00:00Z", "type": "ValueError", "message": "no"}
    error |= {"traceback": "File shop.py, line 7, in charge. " * 45, "fingerprint": "0" * 15}
    errors = text(f"'{json.dumps([error], separators=(',', ':'))[:-3]}'", "(n % 9)", """'"}]'""")
    ended = dict.fromkeys(("created_at", "run_at", "started_at", "finished_at"), d.now)
    ended |= {"claim": "1", "failures": "0", "priority": "0"}
    kept, last = {"expires_at": d.after("86400")}, 0
    for state, count, more in [
        ("failed", 100_000, {"errors": errors}),
        ("cancelled", 20_000, kept),
        ("completed", 2_880_000, kept),
    ]:
        count = trial.scaled(count)
        insert(d.history, count, id=f"n + {last}", state=f"'{state}'", **ended | more)
        last += count
    database.execute(
        {
            "postgresql": f"ALTER TABLE {d.job} ALTER id RESTART {last + 1}",
            "mysql": f"ALTER TABLE {d.job} AUTO_INCREMENT = {last + 1}",
            "sqlite": f"INSERT INTO sqlite_sequence VALUES ('{d.job}', {last})",
        }[d.kind]
    )
    letter = """'{"queues":["queue1"],"id":1}'"""
    insert(
        d.job, trial.scaled(10_000), state="'ready'", queue="'dead'", origin=letter, errors=errors
    )
    insert(d.job, trial.scaled(1_000), state="'running'", worker="1", claim="1")
    insert(d.job, trial.scaled(10_000), run_at=d.after("3600"), errors=errors)
    insert(d.job, trial.scaled(400_000), run_at=d.after("86400"))
    insert(d.job, trial.scaled(1_579_000), state="'ready'")
    steps = [jobs.prepare("queue1", n) for n in range(trial.scaled(10_000))]
    jobs.enqueue_workflow(jobs.prepare("queue2", 0).after(*steps))
    large = [jobs.send("queue1", {"blob": os.urandom(500_000).hex()}) for _ in range(60)]
    for n in range(200):
        jobs.schedules.set(f"schedule{n}", f"{n % 60} 8 * * *", jobs.prepare("queue1", n))
    tally = JobMetrics(completed=5000, failed=3)
    tally.time([0.02, 2], [0.1, 0.4])
    for at in (time.time() - span * n for span in rollups.SPANS for n in range(120)):
        jobs._database.run(rollups.add, at, {f"queue{n}": tally for n in range(QUEUES)})
    database.settle()
    return {
        "Overview": "/",
        "Overview, 7 days": "/?period=7d",
        "Queues": "/queues",
        "A queue": "/queue?name=queue3",
        "Jobs, newest of 1 MB each": "/jobs",
        **{
            f"Jobs, {state}": f"/jobs?state={state}"
            for state in ("ready", "running", "scheduled", "blocked", "cancelled", "completed")
        },
        "Jobs, failed in one queue": "/jobs?state=failed&queue=queue3",
        "Jobs, of a task that has none": "/jobs?task=absent",
        "Jobs, a search with no match": "/jobs?search=absent",
        "Jobs, a search of the ready": "/jobs?state=ready&search=absent",
        "Jobs, a search of the failed": "/jobs?state=failed&search=absent",
        "A failed job": "/jobs/1",
        "A waiting job of 1 MB": f"/jobs/{large[0].id}",
        "Failures": "/failures",
        "Dead letters": "/dead-letters",
        "Workers": "/workers",
        "Schedules": "/schedules",
        "Workflows": "/workflows",
        "A workflow of 10,000 steps": "/workflows/1",
        "Enqueue": "/enqueue",
        "Confirming a retry of all": "/confirm?change=retry&all=1",
    }


def _get(port, path):
    """Milliseconds, and whether the page was complete."""
    began = time.perf_counter()
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", path, headers={"Authorization": f"Bearer {TOKEN}"})
        response = connection.getresponse()
        html = response.read().decode()
    if response.status >= 400:
        raise Failed(f"{path} answered {response.status}")
    return 1000 * (time.perf_counter() - began), not any(each in html for each in UNFINISHED)


def _tabs(port, count, seconds):
    """The share of a core that the board and the database take between them."""

    def busy():
        user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
        return (user + nice + system) / os.sysconf("SC_CLK_TCK") - time.process_time()

    def tab(n):
        time.sleep(2 * n / count)
        while time.monotonic() < until:
            _get(port, "/")
            time.sleep(2)

    before, until = busy(), (began := time.monotonic()) + seconds
    with ThreadPoolExecutor(count) as tabs:
        list(tabs.map(tab, range(count)))
    return 100 * (busy() - before) / (time.monotonic() - began)


def board(trial, visits=3):
    with closing(Skiplock(trial.database.url)) as jobs:
        jobs.migrate()
        pages = _fill(trial, jobs)
    command = [sys.executable, "-m", "skiplock", "board", "--port", "0"]
    variables = {"SKIPLOCK_URL": trial.database.url, "SKIPLOCK_BOARD_TOKEN": TOKEN}
    server = subprocess.Popen(
        command, env=os.environ | variables, stdout=subprocess.PIPE, text=True
    )
    trial.enter_context(server)
    trial.callback(server.terminate)
    port = next(int(line.split(":")[-1].strip("/\n")) for line in server.stdout if "http:" in line)
    _get(port, "/static/icon.svg")

    times, complete = {name: [] for name in pages}, {}
    for _ in range(visits):
        for name, path in pages.items():
            began = time.perf_counter()
            took, whole = _get(port, path)
            times[name].append(took)
            while not whole:
                time.sleep(0.1)
                took, whole = _get(port, path)
            complete.setdefault(name, 1000 * (time.perf_counter() - began))
        time.sleep(2)  # Until what was read is stale, so that each visit reads again.
    seconds = max(4, trial.scaled(40))
    return {
        "slowest_ms": max(map(max, times.values())),
        "one_tab": _tabs(port, 1, seconds),
        "twenty_tabs": _tabs(port, 20, seconds),
        "timeline": [
            {"page": n, "p50": median(each), "slowest_ms": max(each), "complete_ms": complete[n]}
            for n, each in times.items()
        ],
    }
