"""A fleet's past with something for every page of the board."""

import logging
import socket
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import uvicorn

from skiplock import Fail, Retry, current_job
from skiplock.store import workers
from skiplock.store.claim import claim
from tests.support.waiting import until

TOKEN = "a-token-of-enough-length"
HTML = "<img src=x onerror=alert(1)>"
SECRET = "4242-s3cret-4242"
# A name has no spaces, but may have anything else that a page or a URL could trip over.
ODD = "<b>&\"'/../%41?#ü"

log = logging.getLogger("scene")
log.setLevel(logging.INFO)


def set_scene(jobs):
    """Queues, tasks, errors, logs, results and names all carry markup."""
    jobs.queue("pay", dead_letter="dead")
    scene = SimpleNamespace(mended=False)

    @jobs.task(name=ODD, queue=ODD, secret=["card"], retry=Retry(attempts=1))
    def work(note: str, card: str = SECRET, fail: bool = False) -> str:
        log.warning("%s with %s", note, card)
        current_job().progress(1, 2, f"{note} {card}")
        if fail and not scene.mended:
            raise Fail(f"{note} declined {card}")
        return f"{note} {card}"

    marked = work.using(group=HTML, headers={HTML: HTML, "Authorization": SECRET})
    scene.work = work
    scene.done = marked.enqueue(HTML, SECRET)
    scene.failed = jobs.enqueue_many(marked.prepare(HTML, SECRET, True) for _ in range(3))
    scene.lettered = work.using(queue="pay").enqueue(HTML, SECRET, True)
    scene.later = work.using(delay=3600).enqueue("later", SECRET)
    first = work.prepare("first", SECRET, True)
    scene.workflow = jobs.enqueue_workflow(work.prepare("last", SECRET).after(first), name=HTML)
    jobs.schedules.set(ODD, "0 8 1 1 *", work.prepare("tick", SECRET))
    jobs.worker(name=ODD).run(until_idle=True)
    scene.idle = jobs.enqueue_many(jobs.prepare("idle", {"n": n}) for n in range(60))
    return scene


@contextmanager
def troubled_fleet(old, jobs):
    """A worker of `jobs`, and much that needs attention. `old` is the release before it."""
    old.queue("mail", concurrency=3)
    old.connect()
    run, once = jobs._database.run, Retry(attempts=1)
    jobs.queue("ledger", ordered=True, retry=once)
    for name in ("cards", "refunds"):
        jobs.queue(name, dead_letter="letters", retry=once)
    for name in ("mail", "ledger", "cards", "refunds"):
        jobs.handler(name)(lambda job: 1 / job.data)
    jobs.handler("reports")(lambda job: None)
    jobs.schedule("digest", 60 * 3600, jobs.prepare("reports", 0))
    fleet = SimpleNamespace(rescued=jobs.send("cards", 1, headers={"tenant": "acme"}))
    run(workers.beat, 7, "bob", 0.05, "{}", "")
    run(claim, 7, "cards", 1, 10**6, {})
    fleet.holders = [jobs.send("ledger", 0, group=group) for group in ("north", "south")]
    fleet.lettered = [jobs.send(name, 0) for name in ("cards", "cards", "refunds")]
    for group in ("north", "south"):
        jobs.send("ledger", 1, group=group)
    served = ["mail", "ledger", "cards", "refunds"]
    with jobs.worker(name="ann", queues=served, lease=2) as fleet.worker:
        fleet.rescued.result(30)
        until(lambda: jobs.where(state="failed", queue="ledger").count() == 2)
        until(lambda: jobs.where(queue="letters").count() == 3)
        yield fleet


@contextmanager
def serving(app, **options):
    """Serve an ASGI application on loopback, and yield its address."""
    config = uvicorn.Config(app, log_config=None, lifespan="off", ws="none", **options)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            yield f"http{'s' * config.is_ssl}://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
