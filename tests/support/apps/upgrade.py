"""One program for every release. A test calls its functions through `releases.AppProcess`.

It may use only what the first release has. Statistics and logs have no public reader, so those
come from internal modules. A job is named by its queue and its id.
"""

import io
import json
import logging
import os
import pickle
import sys
import threading
import time
import traceback
from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from urllib.parse import unquote, urlsplit

import skiplock
from skiplock import Batch, Job, Rate, Retry, Skiplock, Unique, current_job, events
from skiplock.codecs import Compressed, Encrypted, MessagePack, Raw
from skiplock.monitor import Monitor
from tests.support.waiting import until

try:
    from skiplock.store.metrics import queue_counts, rollups
except ImportError:  # Where release 0.1.0 has them.
    from skiplock import census as queue_counts
    from skiplock.store import tallies as rollups

URL = os.environ["SKIPLOCK_URL"]
FOLDER = Path(os.environ["FOLDER"])
WITH_PGMQ = bool(os.environ["WITH_PGMQ"])
FAR = datetime(2090, 1, 1, tzinfo=UTC)
KEYS = ["ab" * 32]
ONCE, AFTER_AN_HOUR = Retry(attempts=1), Retry(attempts=3, delay=3600)

log = logging.getLogger("shop")
log.setLevel(logging.INFO)

jobs = Skiplock(URL)
errors = []
jobs.on(events.Error, lambda event: errors.append(event.message))
running_worker = ExitStack()
workers = []

# Each of these gets jobs in every state, and has a queue for its dead letters.
QUEUES = ["default", "messages"] if WITH_PGMQ else ["default"]
for name in ("messages", "messages_dead") if WITH_PGMQ else ():
    jobs.queue(name, source="pgmq")


def note(event, label):
    job = current_job()
    with (FOLDER / "record").open("a") as record:
        line = [event, label, os.getpid(), job.idempotency_key, dict(job.headers)]
        record.write(json.dumps(line) + "\n")


@jobs.task
def work(label: str, waits_for: str = "", fails_until: str = "", seconds: float = 0) -> str:
    """`waits_for` and `fails_until` name gates, which the test opens."""
    note("start", label)
    try:
        time.sleep(seconds)
        until(lambda: (FOLDER / waits_for).exists(), timeout=100)
        if not (FOLDER / fails_until).exists():
            raise ValueError(f"{label} is broken")
        return label.upper()
    finally:
        note("end", label)


def export(label: str) -> int:
    job = current_job()
    if checkpoint := job.load_checkpoint(int):
        return checkpoint
    log.info("exported %d rows", 40)
    job.save_checkpoint(40)
    job.progress(40, 100, "writing")
    raise OSError("the disk is full")


plain_export = jobs.task(export, retry=AFTER_AN_HOUR)
secret_export = jobs.task(
    export, name="secret_export", retry=AFTER_AN_HOUR, codec=Encrypted(keys=KEYS)
)


@jobs.task(codec=Encrypted(keys=KEYS))
def secret(label: str) -> str:
    note("start", label)
    return label.upper()


@dataclass
class Order:
    total: Decimal
    placed: datetime
    scan: bytes
    notes: str


# Long enough to be compressed.
ORDER = Order(Decimal("19.90"), FAR, b"\x00\xff", "größer 🙂 " * 50)
CODECS = {
    "json": None,
    "msgpack": MessagePack(),
    "zlib": Compressed(),
    "aes": Encrypted(keys=KEYS),
    "layers": Encrypted(Compressed(MessagePack()), keys=KEYS),
}


def double(order: Order) -> Decimal:
    assert order == ORDER
    return order.total * 2


doublers = {
    name: jobs.task(double, name=f"double_{name}", **{"codec": codec} if codec else {})
    for name, codec in CODECS.items()
}


@jobs.handler("scans", codec=Raw())
def reverse(job: Job[bytes]) -> bytes:
    return job.data[::-1]


@jobs.handler("audit")
def audit(job: Job[dict[str, int]]) -> str:
    return f"{job.topic} {job.data['id']}"


@jobs.task
def join(parts: list[str]) -> str:
    return "+".join(parts)


@jobs.task
def spread(labels: list[str]) -> str:
    steps = [work.using(queue="paused").prepare(label) for label in labels]
    return join.prepare([step.output for step in steps]).output


# What tests call


def migrate():
    return jobs.migrate()


def destroy():
    jobs.destroy()


def declare(queue, **options):
    jobs.queue(queue, **options)


def park_under_limiters(count):
    """Only on the current release. Each job has its own key, and all wait for a paused limiter."""
    vendor, customer = (jobs.limiter(name, concurrency=1) for name in ("vendor", "customer"))
    vendor.pause()
    uses = [[vendor, customer.use(key=n)] for n in range(count)]
    made = [enqueue(f"limited {n}", options={"limiters": each}) for n, each in enumerate(uses)]
    assert not jobs.queue("default").fetch()
    assert jobs.where(state="blocked").count() == count
    return made


def start_worker(**options):
    # A short lease, since a worker rescues jobs only once it has run for that long.
    workers.append(jobs.worker(lease=2, poll_interval=0.05, **options))
    running_worker.enter_context(workers[-1])
    until(lambda: workers[-1].ready)


def pause_worker():
    workers[-1].pause()


def stop_worker():
    running_worker.close()


def drain():
    jobs.worker(poll_interval=0.05).run(until_idle=True)


def reported_errors():
    return errors


def enqueue(label, queue="default", options=None, **arguments):
    return queue, work.using(queue=queue, **options or {}).enqueue(label, **arguments).id


def enqueue_in_transaction(label, first):
    """As a web request does: in a transaction of its own, after the statements in `first`."""
    with closing(connect()) as connection:
        for statement in first:
            connection.cursor().execute(statement)
        handle = work.using(connection=connection).enqueue(label)
        connection.commit()
    return "default", handle.id


def connect():
    # Not `tests.support.servers.connect`, which imports modules that an earlier release lacks.
    # Each driver is imported only when it is needed, so that a process starts sooner.
    parts = urlsplit(URL)
    if parts.scheme == "sqlite":
        import sqlite3

        return sqlite3.connect(parts.path[1:])
    if parts.scheme == "mysql":
        import pymysql

        who = {"user": unquote(parts.username), "password": unquote(parts.password or "")}
        return pymysql.connect(host=parts.hostname, port=parts.port, database=parts.path[1:], **who)
    import psycopg

    return psycopg.connect(URL)


def handle_of(job):
    return jobs.handle(job[1], queue=job[0])


def state(job):
    return handle_of(job).get().state


def result(job):
    return handle_of(job).result(30)


def wait_for_errors(job):
    until(lambda: (now := handle_of(job).get()).errors and now.state != "running")


def make_due(job):
    assert handle_of(job).update(delay=0)


def retry(job):
    assert jobs.where(queue=job[0], ids=[job[1]]).retry() == 1


def redrive(queue):
    return jobs.where(queue=f"{queue}_dead").redrive()


def stats_at_first_use():
    """A closed app stores its declarations again, as a process that has just started does."""
    jobs.close()
    return {each.name: each.waiting + each.running for each in jobs.stats()}


def stored_concurrency(queue):
    return jobs.queue(queue).settings().limits.concurrency


class Traffic(threading.Thread):
    """Enqueues jobs, one after another, until it is stopped."""

    def __init__(self):
        super().__init__(daemon=True)
        self.stopped = threading.Event()
        self.sent = []
        self.longest = 0

    def run(self):
        for n in count():
            began = time.monotonic()
            try:
                self.sent.append(work.enqueue(f"traffic {n}"))
            except Exception as error:
                errors.append(repr(error))
            self.longest = max(self.longest, time.monotonic() - began)
            if self.stopped.wait(0.01):
                return


traffic = Traffic()


def start_traffic():
    traffic.start()


def stop_traffic():
    """Return the results of its jobs, and the seconds of the longest enqueue."""
    traffic.stopped.set()
    traffic.join()
    return [handle.result(30) for handle in traffic.sent], traffic.longest


# One of everything. Each function that stores jobs returns them by name.


def declare_everything():
    jobs.queue("ranked", concurrency=1, rate=Rate(100, per=1), timeout=60, retry=Retry(attempts=7))
    jobs.queue("groups", group_concurrency={"*": 1, "pro/*": 5})
    jobs.schedule("declared/cron", "0 8 29 2 *", work.prepare("declared cron"), tz="Asia/Bangkok")
    jobs.schedule("declared/interval", timedelta(days=3650), work.prepare("declared interval"))
    rule = "DTSTART:20900101T090000\nRRULE:FREQ=MONTHLY;BYDAY=-1FR"
    jobs.schedule("declared/rrule", rule, work.prepare("declared rrule"), tz="Europe/Paris")


def declare_late_task():
    @jobs.task
    def late(n: int) -> int:
        return n + 1


def store_worked_jobs():
    """What a worker leaves behind. Also returns the ids of workflows."""
    stored = {}
    for queue in QUEUES:
        for name, options in {
            "retrying": {"retry": AFTER_AN_HOUR},
            "failed": {"retry": ONCE},
            "lettered": {"retry": ONCE, "dead_letter": f"{queue}_dead"},
        }.items():
            label = f"{queue} {name}"
            stored[label] = enqueue(label, queue, options, fails_until="mended")
        stored[f"{queue} completed"] = enqueue(f"{queue} completed", queue)
        stored[f"{queue} cancelled"] = enqueue(f"{queue} cancelled", queue)
        assert handle_of(stored[f"{queue} cancelled"]).cancel()
        stored[f"{queue} export"] = queue, plain_export.using(queue=queue).enqueue("plain").id
    stored["secret export"] = "default", secret_export.enqueue("secret").id
    stored["unknown task"] = "default", jobs.send("default", {"n": 1}, task="late").id
    stored |= store_each_codec("completed")

    jobs.queue("paused").pause()
    now, later = work.prepare, work.using(queue="paused").prepare
    callbacks = {"on_success": now("batch success"), "on_failure": now("batch failure")}
    workflows = {
        "half done": join.prepare([now("half a").output, later("half b").output]),
        "batch": Batch([now("batch a"), later("batch b")], **callbacks),
    }
    ids = {name: jobs.enqueue_workflow(each, name=name).id for name, each in workflows.items()}
    stored["continuation"] = "default", spread.enqueue(["part a", "part b"]).id
    drain()

    for queue in QUEUES:
        [letter] = jobs.where(queue=f"{queue}_dead")
        stored[f"{queue} letter"] = letter.queue, letter.id
    return stored, ids


def store_each_codec(suffix):
    stored = {f"raw {suffix}": ("scans", jobs.send("scans", b"abc").id)}
    for queue in QUEUES:
        for name, task in doublers.items():
            stored[f"{queue} {name} {suffix}"] = queue, task.using(queue=queue).enqueue(ORDER).id
    return stored


def store_jobs_that_hang():
    stored = {
        f"{queue} killed": enqueue(f"{queue} killed", queue, waits_for="mended") for queue in QUEUES
    }
    for label in ("group head", "group parked"):
        stored[label] = enqueue(label, "groups", {"group": "acme"}, waits_for="mended")
    return stored


def store_waiting_jobs():
    """Call it when no worker runs. Also returns a claim's token and a workflow's id."""
    stored = {"fetched": ("by_hand", jobs.send("by_hand", {"frame": 7}).id)}
    [claim] = jobs.queue("by_hand").fetch(lease=600)

    # A step that ends under REPEATABLE READ leaves the rest to a worker.
    first = jobs.prepare("by_hand", {"frame": 8})
    workflow = jobs.enqueue_workflow(join.prepare([first.output]), name="pending")
    [step] = jobs.queue("by_hand").fetch()
    with closing(connect()) as connection:
        if not URL.startswith("sqlite"):
            connection.cursor().execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        step.complete("BY HAND", connection=connection)
        connection.commit()

    for queue in QUEUES:
        options = {"headers": {"trace": "ü-1"}, "expires": FAR, "group": "acme"}
        stored[f"{queue} ready"] = enqueue(f"{queue} ready", queue, options)
        stored[f"{queue} delayed"] = enqueue(f"{queue} delayed", queue, {"at": FAR})
        stored[f"{queue} overdue"] = enqueue(f"{queue} overdue", queue, {"expires": 0.001})
    for priority in (-3, 9, 5):
        label = f"priority {priority}"
        stored[label] = enqueue(label, "ranked", {"priority": priority})
    stored |= store_each_codec("waiting")

    jobs.queue("ranked").override(timeout=300)
    jobs.queue("audit").subscribe("order.**")
    stored["published"] = "audit", publish("order.paid", 7)[1]

    unique_secret = secret.using(unique=True).prepare("tick secret")
    for name, when, call in [
        ("cron", "* * * * * *", work.prepare("tick cron")),
        ("interval", 1, work.prepare("tick interval")),
        ("rrule", "FREQ=SECONDLY", work.prepare("tick rrule")),
        ("secret", 1, unique_secret),
        ("workflow", 1, work.prepare("tick workflow").after(work.prepare("before tick"))),
    ]:
        jobs.schedules.set(f"set/{name}", when, call, overlap="skip")
        jobs.schedules.pause(f"set/{name}")

    # A worker would store the queues' counts too, but only after some seconds.
    jobs._database.run(queue_counts.save, jobs._database.run(queue_counts.take))
    return stored, claim.token, workflow.id


def publish(topic, id):
    [handle] = jobs.publish(topic, {"id": id})
    return "audit", handle.id


def take_keys(label, *, encrypted):
    """Enqueue under each kind of unique key. Return each job, and whether it is new."""
    task, taken = secret if encrypted else work, {}
    for name, unique in {
        "plain": "k1",
        "throttle": Unique.throttle(3600, key="k2"),
        "debounce": Unique.debounce(3600, max_wait=7200, key="k3"),
    }.items():
        handle = task.using(unique=unique).enqueue(f"{label} {name}")
        taken[name] = ("default", handle.id), handle.created
    handle = task.using(unique=True).enqueue("by arguments")
    return taken | {"arguments": (("default", handle.id), handle.created)}


JOB_FIELDS = """queue task state priority group data result attempt created_at run_at
    expires_at started_at finished_at schedule topic workflow dead_letter"""
STATS_FIELDS = "paused", "scheduled", "blocked", "ready", "running", "failed", "dead_letters"
SCHEDULE_FIELDS = "when tz queue task missed overlap declared paused next_tick last_tick"


def fields(value, names):
    return {name: getattr(value, name) for name in names.split()}


def read_jobs(stored):
    found = {}
    with closing(Monitor(jobs)) as monitor:
        for name, (queue, id) in stored.items():
            job = jobs.get(id, queue=queue)
            pages = monitor.job(id, queue if queue.startswith("messages") else None).job.logs
            found[name] = fields(job, JOB_FIELDS) | {
                "headers": dict(job.headers),
                "errors": [(error.attempt, error.type, error.message) for error in job.errors],
                "original": job.original and (job.original.queue, job.original.id),
                "progress": (job.progress.done, job.progress.total, job.progress.message),
                "logs": [line.text for page in pages for line in page.lines],
            }
    return found


def read_the_rest():
    settings = jobs.queue("ranked").settings()
    return {
        "ranked": (
            settings.limits.concurrency,
            settings.limits.rate.count,
            settings.policy.retry.attempts,
            settings.policy.timeout,
        ),
        "subscriptions": jobs.queue("audit").subscriptions(),
        "schedules": {each.name: fields(each, SCHEDULE_FIELDS) for each in jobs.schedules.all()},
        "workflows": {each.id: workflow_status(each.id) for each in jobs.workflows()},
        # A killed worker's message shows again by itself, so that queue's counts may change.
        "stats": {
            each.name: counts
            for each in jobs.stats()
            if each.name != "messages"
            if any((counts := {name: getattr(each, name) for name in STATS_FIELDS}).values())
        },
        "charted": {
            each.name: each.waiting for each in jobs._database.run(queue_counts.latest).queues
        },
    }


def outcomes_so_far(queue):
    """The statistics that the board charts: completed, failed and retried."""
    totals = jobs._database.run(rollups.by_queue, rollups.SHORTEST, 0, int(FAR.timestamp()))
    return totals[queue].completed, totals[queue].failed, totals[queue].retried


def workflow_status(id):
    status = jobs.workflow(id).get()
    return status.state, {state: n for state, n in status.counts.items() if n}


def workflow_result(id):
    return jobs.workflow(id).result(30)


def complete_by_hand(token):
    jobs.claim(token).complete("RENDERED")


def resume_everything():
    jobs.queue("paused").resume()
    for each in jobs.schedules.all():
        if each.declared:
            jobs.schedules.run_now(each.name)
        else:
            jobs.schedules.resume(each.name)


class ThisReleasesUnpickler(pickle.Unpickler):
    """Finds a public class by its name, because its module may differ between releases."""

    def find_class(self, module, name):
        is_public = module.startswith("skiplock.") and name in skiplock.__all__
        return super().find_class("skiplock" if is_public else module, name)


def serve(pipe):
    while True:
        try:
            name, args, kwargs = ThisReleasesUnpickler(io.BytesIO(pipe.recv_bytes())).load()
        except EOFError:  # The tests have gone, and no worker may outlive them.
            os._exit(0)
        try:
            answer = None, globals()[name](*args, **kwargs)
        except Exception:
            answer = traceback.format_exc(), None
        pipe.send((skiplock.__file__, *answer))


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    serve(Connection(int(sys.argv[1])))
