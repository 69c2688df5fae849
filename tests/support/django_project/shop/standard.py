"""Tasks of django.tasks."""

import asyncio
import logging
import os

from django.db import connection, transaction

from shop.api import task
from shop.models import Note
from skiplock import Rate, Retry, Unique, current_job
from skiplock.integrations.django import jobs, options, prepare


class Declined(Exception):
    pass


@task
def add(a, b=0):
    return {"sum": a + b, 1: (a, b)}


@task
def sums(count):
    return [prepare(add, n, 1).output for n in range(count)]


@task
async def acount():
    return await Note.objects.acount()


tokens = jobs.limiter("tokens", rate=Rate(10, per=3600))


@task
@options(limiters=[tokens.use(key=lambda customer: customer, cost=lambda words: words)])
def summarise(customer, words=4):
    return words


@task(priority=5)
def write(text):
    Note.objects.create(text=text)


@task(takes_context=True, queue_name="billing")
@options(retry=Retry(attempts=3, delay=60, jitter=0), group=lambda customer: customer)
def charge(context, customer, succeed_on=1):
    if context.attempt < succeed_on:
        raise Declined(f"attempt {context.attempt}")
    return [context.attempt, context.task_result.id, context.task_result.status]


@task
@options(timeout=0.05, on_timeout="fail")
async def hang():
    await asyncio.sleep(60)


@task
@options(unique=True)
def single(a, b=2):
    pass


@task
@options(unique=Unique.debounce(10, max_wait=60, key=lambda page: page))
def index(page, text):
    return text


@task
@options(retry=Retry(attempts=1))
def sign_in(user, password):
    logging.getLogger("shop").warning("trying %s", password)
    raise Declined(f"{password} is wrong")


@task
@options(durable=True)
def sleep_between(first, second):
    from shop.tasks import note

    note.step(first)
    current_job().sleep(3600)
    return current_job().join(prepare(add, second, 1))["sum"]


@task
def unstorable():
    return object()


@task
@options(ignore_result=True)
def ignored():
    return object()


@task
def too_large():
    return "x" * 5_000_000


@task
def not_a_number():
    return float("nan")


@task
def exactly_once(text):
    with transaction.atomic():
        Note.objects.create(text=text)
        current_job().complete("done", connection=connection)


@task
@options(executor="process")
def in_a_child():
    return os.getpid()


jobs.schedule("morning", "0 8 * * *", prepare(write, "morning"), tz="Asia/Bangkok")
