"""An app whose tasks run in child processes, under a codec and middleware."""

import logging
import os
from contextvars import ContextVar

from skiplock import Skiplock, current_job
from skiplock.codecs import Encrypted, MessagePack
from skiplock.middleware import Filter, LogContext

keys = os.environ.get("JOB_KEYS")
jobs = Skiplock(codec=Encrypted(MessagePack(), keys=keys) if keys else None)
entered = ContextVar("entered", default=())


@jobs.middleware
def note_process():
    entered.set((os.getpid(),))
    yield


async def is_wanted(job):
    return job.data["text"] != "unwanted"


@jobs.task(executor="process")
def echo(text: str) -> str:
    return text


@jobs.task(executor="process", middleware=[LogContext(), Filter(is_wanted)])
def surrounded(text: str) -> dict:
    record = logging.makeLogRecord({})
    return {"pid": os.getpid(), "entered": list(entered.get()), "logged": record.skiplock_id}


@jobs.task(executor="process")
def steer(actions: list[str]) -> dict:
    worker = current_job().worker
    paused = [worker.paused]
    for action in actions:
        getattr(worker, action)()
        paused.append(worker.paused)
    return {"name": worker.name, "paused": paused, "counts": dict(worker.counts)}
