"""Durable functions, their steps and a signal."""

import asyncio
from contextlib import suppress
from datetime import timedelta

from asgiref.sync import sync_to_async
from django.db import connection, transaction

from shop import tasks
from shop.models import Note
from skiplock import Retry, StepFailed, Transaction, current_job
from skiplock.integrations.django import jobs

approved = jobs.signal("approved", str)


def fail_at_first(text):
    if text.endswith("!") and current_job().attempt == 1:
        Note.objects.create(id=Note.objects.latest("id").id)


@jobs.task(retry=Retry(attempts=2, delay=0))
def book(text: str, db=Transaction()) -> str:
    Note.objects.create(text=text)
    fail_at_first(text)
    return text


@jobs.task(retry=Retry(attempts=2, delay=0))
async def abook(text: str, db=Transaction()) -> str:
    await Note.objects.acreate(text=text)
    await sync_to_async(fail_at_first)(text)
    return text


@jobs.task(durable=True)
def fulfil(order: int) -> str:
    job = current_job()
    job.on_failure(book.prepare("undone"))
    job.emit(book.step("plain"))
    abook.step("async")
    verdict = approved.receive(order, timeout=timedelta(days=3))
    job.sleep(timedelta(days=1))
    return job.join(book.prepare(verdict))


@jobs.task(durable=True)
async def afulfil(order: int) -> str:
    job = current_job()
    job.on_failure(book.prepare("undone"))
    job.emit(await book.astep("plain"))
    await abook.astep("async")
    verdict = await approved.areceive(order, timeout=timedelta(days=3))
    await job.asleep(timedelta(days=1))
    return await job.ajoin(book.prepare(verdict))


@jobs.task(durable=True)
async def book_together(texts: list[str]) -> None:
    steps = [book.astep(text) for text in texts] + [abook.astep(text) for text in texts]
    await asyncio.gather(*steps)


@jobs.task(durable=True, retry=Retry(attempts=2, delay=60))
def fail_between_steps(taken: int) -> None:
    for task in (tasks.insert, tasks.ainsert):
        with suppress(StepFailed):
            task.using(retry=Retry(attempts=1)).step(taken)
    tasks.keep_connection.step()
    if current_job().attempt == 1:
        Note.objects.create(id=taken)


@jobs.task(durable=True)
def call_in_atomic(waits: bool) -> None:
    with transaction.atomic():
        Note.objects.create(text="outside")
        current_job().sleep(0.1) if waits else book.step("inside")


@jobs.task(durable=True)
def copy_each() -> None:
    for note in Note.objects.iterator(chunk_size=1):
        book.step(note.text)
        tasks.keep_connection.using(key=note.id).step()


@jobs.task(durable=True)
def step_on_the_loop() -> None:
    tasks.akeep_connection.step()


@jobs.task(durable=True)
async def step_on_a_thread() -> None:
    await tasks.keep_connection.astep()


@jobs.task(retry=Retry(attempts=2, delay=0))
def lose_connection() -> None:
    Note.objects.count()
    if current_job().attempt == 1:
        connection.connection.close()
        Note.objects.count()


@jobs.task(retry=Retry(attempts=2, delay=0))
async def alose_connection() -> None:
    await sync_to_async(lose_connection)()


@jobs.task(durable=True)
def reconnect() -> None:
    lose_connection.step()


@jobs.task(durable=True)
async def areconnect() -> None:
    await alose_connection.astep()
