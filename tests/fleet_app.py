"""The app that worker processes run. Its tasks keep a record that is independent of the store."""

import asyncio
import os
import time

from skiplock import Retry, Skiplock, current_job

jobs = Skiplock()
_record = os.open(os.environ["RECORD"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def note(event, key):
    os.write(_record, f"{event} {key} {os.getpid()} {time.monotonic()}\n".encode())


def is_open(gate):
    return os.path.exists(f"{os.environ['RECORD']}.{gate}")


@jobs.task
async def quick(key: int) -> int:
    note("start", key)
    return os.getpid()


@jobs.task
async def nap(key: int, seconds: float) -> int:
    note("start", key)
    await asyncio.sleep(seconds)
    note("end", key)
    return os.getpid()


@jobs.task
async def gated(key: int, gate: str = "gate") -> int:
    note("start", key)
    try:
        while not is_open(gate):
            await asyncio.sleep(0.01)
    except asyncio.CancelledError:
        note("cancelled", key)
        raise
    note("end", key)
    return os.getpid()


def wait_for(key, gate):
    note("start", key)
    while not is_open(gate):
        time.sleep(0.01)
    note("end", key)
    return os.getpid()


@jobs.task
def gated_thread(key: int, gate: str = "gate") -> int:
    return wait_for(key, gate)


@jobs.task
async def block_loop(key: int, gate: str = "gate") -> int:
    return wait_for(key, gate)


@jobs.task(retry=Retry(attempts=3, delay=0))
async def fails_once(key: int) -> None:
    note("start", key)
    if current_job().attempt == 1:
        raise ValueError("first attempt")


@jobs.task
async def crash(key: int) -> None:
    note("start", key)
    os._exit(1)
