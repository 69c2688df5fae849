import os
import sys

from django.conf import settings
from django.db import connection

from shop.models import Note
from skiplock import Inject, Retry, Transaction, current_job
from skiplock.integrations.django import jobs

jobs.queue("billing", group_concurrency=1)
backends = []


def get_greeting():
    return "Hello"


@jobs.task
def note(text: str, greeting: str = Inject(get_greeting)) -> int:
    Note.objects.create(text=f"{greeting} {text}")
    return Note.objects.count()


@jobs.task
async def anote(text: str) -> int:
    await Note.objects.acreate(text=text)
    await note.aenqueue(text)
    return await Note.objects.acount()


@jobs.task(retry=Retry(attempts=2, delay=60))
def once(text: str, db=Transaction()) -> None:
    Note.objects.create(text=text)
    note.enqueue(text)
    if current_job().attempt == 1:
        raise ValueError("the first attempt")


@jobs.task(retry=Retry(attempts=2, delay=60))
async def aonce(text: str, db=Transaction()) -> None:
    await Note.objects.acreate(text=text)
    await note.aenqueue(text)
    if current_job().attempt == 1:
        raise ValueError("the first attempt")


@jobs.task(retry=Retry(delay=60))
def insert(id: int) -> None:
    Note.objects.create(id=id)


@jobs.task(retry=Retry(delay=60))
async def ainsert(id: int) -> None:
    await Note.objects.acreate(id=id)


@jobs.task(executor="process")
def in_a_child() -> int:
    Note.objects.create(text="child")
    return os.getpid()


@jobs.task
def wait_for_input() -> None:
    print("began", flush=True)
    sys.stdin.readline()
    Note.objects.create(text="waited")


@jobs.task
def keep_connection() -> None:
    Note.objects.count()
    backends.append(connection.connection)


@jobs.task
async def akeep_connection() -> None:
    from asgiref.sync import sync_to_async

    await sync_to_async(keep_connection)()


@jobs.task(retry=Retry(attempts=1))
def break_connection() -> None:
    Note.objects.count()
    connection.connection.close()
    Note.objects.count()


if settings.TASKS_API:
    from shop import standard  # noqa: F401
