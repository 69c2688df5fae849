"""Jobs that leave state on their connection, and report what state they found."""

import asyncio
import threading
from contextlib import suppress
from contextvars import ContextVar

from asgiref.sync import sync_to_async
from django.db import DatabaseError, connection, transaction
from django.db.backends.signals import connection_created
from django.dispatch import receiver

from shop.models import Note
from skiplock import Job, Transaction, UsageError, current_job
from skiplock.integrations.django import jobs

# How to set and read a variable, and how to read the session's id.
SET, GET, SESSION = {
    "postgresql": (
        "SET shop.{} = '{}'",
        "SELECT current_setting('shop.{}', true)",
        "SELECT pg_backend_pid()",
    ),
    "mysql": ("SET @{} = '{}'", "SELECT @{}", "SELECT connection_id()"),
    "sqlite": ("CREATE TEMP VIEW {} AS SELECT '{}'", "SELECT * FROM {}", "SELECT 1"),
}[connection.vendor]
findings, set_up_by = [], []
tenant = ContextVar("tenant", default=None)


def run(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0] if cursor.description else None


def read(sql):
    try:
        return run(sql) or None
    except DatabaseError:
        return None


@receiver(connection_created)
def set_up(connection, **_):
    with suppress(UsageError):
        set_up_by.append(current_job().task)
    connection.cursor().execute(SET.format("project", "set up"))
    if tenant.get():
        connection.cursor().execute(SET.format("tenant", tenant.get()))


def inspect():
    state = [read(GET.format("project")), read(GET.format("job")), read("SELECT 1 FROM scratch")]
    state += [connection.get_autocommit(), connection.in_atomic_block, Note.objects.count()]
    if connection.vendor == "postgresql":
        assert (run("SHOW search_path"), run("SHOW TIME ZONE")) == ('"$user", public', "UTC")
    if connection.vendor == "mysql":
        assert run("SELECT @from_options") == 1
    findings.append([state, run(SESSION)])


def leave(how):
    inspect()
    run(SET.format("job", "left"))
    run("CREATE TEMPORARY TABLE scratch AS SELECT 1 AS n")
    if connection.vendor == "postgresql":
        run("SET search_path = public; SET TIME ZONE 'Asia/Tokyo'")
    if how in ("atomic", "autocommit", "begin"):
        {
            "atomic": transaction.atomic().__enter__,
            "autocommit": lambda: transaction.set_autocommit(False),
            "begin": lambda: run("BEGIN"),
        }[how]()
        if (how, connection.vendor) != ("autocommit", "sqlite"):
            Note.objects.create(text="never committed")
    if how == "close":
        connection.close()
    if how == "sever":
        connection.connection.close()


@jobs.task
def plain(how: str) -> None:
    leave(how)


@jobs.task
async def asynchronous(how: str) -> None:
    await sync_to_async(leave)(how)


@jobs.task
def with_own_loop(how: str) -> None:
    asyncio.run(asynchronous(how))


@jobs.task(durable=True)
async def in_a_step(how: str) -> None:
    await plain.astep(how)


@jobs.handler("batches", batch_size=1)
def batch(batch: list[Job[str]]) -> None:
    leave(batch[0].data)


@jobs.task
def idle() -> None:
    pass


def setting_up():
    run(SET.format("middleware", "kept"))
    yield


@jobs.task(middleware=[setting_up])
def atomic(db=Transaction()) -> str | None:
    return run(GET.format("middleware"))


@jobs.task
def as_tenant(name: str | None) -> str | None:
    found = read(GET.format("tenant"))
    tenant.set(name)
    return found


@jobs.task
async def query_threads() -> list[str]:
    return [await sync_to_async(lambda: threading.current_thread().name)() for _ in range(3)]


@jobs.task
async def cancelled_twice() -> None:
    """As by its timeout and then by a stop, while a slow query keeps its thread."""
    for delay in (0.2, 0.4):
        asyncio.get_running_loop().call_later(delay, asyncio.current_task().cancel)
    await sync_to_async(run)("SELECT pg_sleep(1)")
