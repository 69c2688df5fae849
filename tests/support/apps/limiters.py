"""Four tasks in two queues that share two limiters, and keep a record that is not the store's."""

import asyncio
import json
import os
import time

from skiplock import Rate, Skiplock, current_job

jobs = Skiplock()
vendor = jobs.limiter("vendor", rate=Rate(100, per=1)).use(cost=lambda cost: cost)
customer = jobs.limiter("customer", concurrency={"*": 2, "vip": 4}).use(key=lambda name: name)

_record = os.open(os.environ["RECORD"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def note_start(key):
    line = key, os.getpid(), current_job().started_at.timestamp(), time.monotonic()
    os.write(_record, f"{json.dumps(line)}\n".encode())


async def nap(key: int, name: str, cost: float, seconds: float, gated: bool) -> None:
    note_start(key)
    while gated and not os.path.exists(f"{os.environ['RECORD']}.{key}"):
        await asyncio.sleep(0.01)
    await asyncio.sleep(seconds)


def sleep(key: int, name: str, cost: float, seconds: float, gated: bool) -> None:
    note_start(key)
    time.sleep(seconds)


jobs.task(nap, name="summarise", queue="first", limiters=[vendor, customer])
jobs.task(nap, name="embed", queue="first", limiters=[vendor])
jobs.task(sleep, name="translate", queue="second", limiters=[vendor, customer])
jobs.task(nap, name="export", queue="second", limiters=[customer])
