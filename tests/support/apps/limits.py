"""An app with every kind of limit. Its tasks keep a record that is independent of the store."""

import asyncio
import json
import os
import time

from skiplock import Rate, Retry, Skiplock, current_job

jobs = Skiplock()
jobs.queue("capped", concurrency=8)
jobs.queue("grouped", group_concurrency={"*": 2, "vip": 5})
jobs.queue("ordered", ordered=True)
jobs.queue("fair", fair=True, concurrency=6)
jobs.queue("rated", rate=Rate(40, per=1))
jobs.queue("group_rated", group_rate=Rate(5, per=1))

_record = os.open(os.environ["RECORD"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def note(*fields):
    os.write(_record, f"{json.dumps(fields)}\n".encode())


@jobs.task(retry=Retry(attempts=3, delay=0.02))
async def work(key: int, seconds: float, failures: int, gated: bool) -> None:
    job = current_job()
    run = key, os.getpid(), job.started_at.timestamp()
    note("start", *run, time.monotonic())
    try:
        while gated and not os.path.exists(f"{os.environ['RECORD']}.{key}"):
            await asyncio.sleep(0.01)
        await asyncio.sleep(seconds)
        if job.attempt <= failures:
            raise ValueError("as planned")
    finally:
        note("end", *run, time.monotonic())


@jobs.task(retention=0)
async def tick() -> None:
    job = current_job()
    note(job.schedule, job.tick.timestamp(), job.id)
