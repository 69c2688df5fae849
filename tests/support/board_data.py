"""A fleet's past with something for every page of the board."""

import logging
from types import SimpleNamespace

from skiplock import Fail, Retry, current_job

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
