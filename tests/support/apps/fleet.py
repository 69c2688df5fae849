"""The app that worker processes run. Its tasks keep a record that is independent of the store."""

import asyncio
import atexit
import ctypes
import logging
import os
import re
import resource
import signal
import subprocess
import sys
import time
from contextlib import closing

from skiplock import Fail, Retry, Transaction, current_job
from tests.support.on_pgmq import app_of_process

jobs = app_of_process()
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


def wait_for(key, gate, event="start"):
    note(event, key)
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
async def crash(key: int, after: float = 0) -> None:
    note("start", key)
    if after:
        await asyncio.sleep(after)
    os._exit(1)


def keep_gil(key: int, seconds: float, times: int = 1) -> int:
    note("start", key)
    for _ in range(times):
        ctypes.PyDLL(None).usleep(int(seconds * 1e6))  # As C code does, but using no CPU.
    note("end", key)
    return os.getpid()


jobs.task(keep_gil)


@jobs.task
async def async_keep_gil(key: int, seconds: float) -> int:
    await asyncio.sleep(0.01)
    return keep_gil(key, seconds)


@jobs.task
def hangs_once(key: int) -> int:
    note("start", key)
    if current_job().attempt == 1:
        time.sleep(1000)
    return os.getpid()


@jobs.task
def hangs_once_in_transaction(key: int, db=Transaction()) -> int:
    return hangs_once(key)


@jobs.task
async def blocks_the_loop_once(key: int) -> int:
    return hangs_once(key)


@jobs.task
def long_query(key: int, seconds: float) -> None:
    from tests.support.servers import execute

    note("start", key)
    execute(os.environ["SKIPLOCK_URL"], f"SELECT pg_sleep({seconds})")
    note("end", key)


@jobs.task(executor="process")
def in_child(key: int, gate: str = "gate") -> int:
    return wait_for(key, gate)


@jobs.task(executor="process")
def tidy_child(key: int, hangs: bool = False) -> None:
    try:
        note("start", key)
        time.sleep(600)
    finally:
        time.sleep(0.05)
        logging.getLogger("shop").warning("tidied after a %s", current_job().interruption)
        note("end", key)
        time.sleep(600 * hangs)


@jobs.task(executor="process")
async def atidy_child(key: int, hangs: bool = False) -> None:
    try:
        note("start", key)
        await asyncio.sleep(600)
    finally:
        await asyncio.sleep(0.05)
        logging.getLogger("shop").warning("tidied after a %s", current_job().interruption)
        note("end", key)
        await asyncio.sleep(600 * hangs)


@jobs.task(executor="process")
def chatty_child(key: int) -> None:
    try:
        note("start", key)
        while True:
            logging.getLogger("shop").warning("still here")
    finally:
        note("end", key)


@jobs.task(executor="process")
def crash_child(key: int) -> None:
    note("start", key)
    os.kill(os.getpid(), signal.SIGKILL)


@jobs.task(executor="process")
def hog_child(key: int) -> None:
    note("start", key)
    note("grandchild", subprocess.Popen(["sleep", "100"]).pid)
    re.match(r"(a+)+b", "a" * 100)  # Never returns, and never lets another thread run.


@jobs.task(executor="process")
async def ledger_in_child(key: int, db=Transaction()) -> str:
    await db.execute("INSERT INTO ledger (entry) VALUES (%s)", [key])
    await quick.using(connection=db).aenqueue(key)
    logging.getLogger("shop").warning("hello from %s", current_job().worker.name)
    if key < 0:
        raise Fail("no such order")
    return "written"


@jobs.task(retry=Retry(attempts=10, delay=0.05))
def ledger(key: int, db=Transaction()) -> None:
    db.execute("INSERT INTO ledger (entry) VALUES (%s)", [key])
    note("start", key)
    time.sleep(0.004)


@jobs.task(retry=Retry(attempts=10, delay=0.05))
async def async_ledger(key: int, db=Transaction()) -> None:
    await db.execute("INSERT INTO ledger (entry) VALUES (%s)", [key])
    note("start", key)


@jobs.task(retry=Retry(attempts=10, delay=0.05))
def ledger_by_hand(key: int) -> None:
    from tests.support.servers import connect  # Its drivers would slow the start of every worker.

    with closing(connect(os.environ["SKIPLOCK_URL"])) as connection:
        connection.cursor().execute(f"INSERT INTO ledger (entry) VALUES ({key})")
        note("start", key)
        current_job().complete(connection=connection)
        connection.commit()
    time.sleep(0.05)  # The moment at which other queues write the row twice.


@jobs.task
async def at_barrier(key: int) -> int:
    await asyncio.sleep(-time.monotonic() % 0.02)
    note("parent", key)
    return key


@jobs.task
def join(key: int, parents: list[int], db=Transaction()) -> None:
    note("start", key)
    db.execute("INSERT INTO ledger (entry) VALUES (%s)", [sum(parents) // 2])


def node_value(key, given, broken):
    note("start", key)
    if broken and not is_open("mended"):
        raise Fail
    return key + sum(each or 0 for each in given) % 1_000


@jobs.task
async def node(key: int, given: list[int | None], broken: bool) -> int:
    await asyncio.sleep(0.01)
    return node_value(key, given, broken)


@jobs.task
def ledger_node(key: int, given: list[int | None], broken: bool, db=Transaction()) -> int:
    db.execute("INSERT INTO ledger (entry) VALUES (%s)", [key])
    return node_value(key, given, broken)


@jobs.task
def continuing_node(key: int, given: list[int | None], broken: bool) -> int:
    return ledger_node.prepare(key, given, broken).after(node.prepare(-1, [], False)).output


def resumes(key: int) -> int:
    job = current_job()
    job.save_checkpoint(count := (job.load_checkpoint(int) or 0) + 1)
    job.progress(count)
    wait_for(key, "gate")
    return count


jobs.task(resumes)
jobs.task(resumes, name="resumes_in_child", executor="process")


@jobs.task
def hoard(key: int) -> None:
    note("start", key)
    _hoard.append(b"x" * 50_000_000)


_hoard = []

if os.environ.get("RELEASE") == "2":

    @jobs.task(aliases=["old_name"])
    async def new_name(key: int) -> int:
        note("start", key)
        return os.getpid()


class Unpicklable(Exception):
    def __init__(self, *, status):
        super().__init__(status)


@jobs.task(executor="process")
def logs_in_child(key: int) -> None:
    note("start", key)
    logging.getLogger("shop").warning("odd", extra={"error": Unpicklable(status=500)})
    time.sleep(0.1)


@jobs.task(executor="process")
def forks_and_dies(key: int) -> None:
    if not os.fork():
        note("grandchild", os.getpid())
        time.sleep(100)
    wait_for(key, "gate")
    os._exit(3)


def connect_slowly():
    from sqlalchemy import NullPool, create_engine

    if os.environ.get("SLOW_START"):
        wait_for(-1, "prepared", "preparing")
    # Past any proxy, as the application's own pool may be.
    url = os.environ.get("SLOW_START") or os.environ["SKIPLOCK_URL"]
    url = url.replace("postgresql:", "postgresql+psycopg:")
    return create_engine(url, poolclass=NullPool)


def slow_to_connect(key: int, db=Transaction(connect_slowly)) -> int:
    # A read by the worker would make a SERIALIZABLE handler conflict with its neighbours.
    locks = "SELECT 1 FROM pg_locks WHERE pid = pg_backend_pid() AND relation = to_regclass(%s)"
    assert not db.exec_driver_sql(locks, ("skiplock.job",)).all()
    return wait_for(key, "gate")


jobs.task(slow_to_connect)
jobs.task(slow_to_connect, name="slow_to_connect_in_child", executor="process")


@jobs.task
def stops_its_worker_writing(key: int) -> int:
    first = not is_open("gate")
    note("start", key)
    if first:
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        time.sleep(100)
    return os.getpid()


@jobs.task
def starves_its_worker(key: int) -> int:
    from skiplock.db.drivers.sqlite import _writers

    [writer] = _writers.values()
    with writer:  # As if other processes won the file's lock every time.
        return wait_for(key, "gate")


if os.environ.get("SLOW_IMPORT") and sys.argv[0] == "-c":  # In a child.
    wait_for(-1, "prepared", "preparing")

if os.environ.get("SLOW_EXIT"):
    atexit.register(wait_for, -1, "exit")
