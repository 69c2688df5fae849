"""Enqueues from async code that must be refused once a value is propagated."""

import asyncio

import pytest
from django.utils import translation

from shop.tasks import jobs, note
from skiplock import UsageError

jobs.propagate("language", translation.get_language, translation.override)


async def block_the_loop():
    with pytest.raises(UsageError, match="Await its async version"):
        note.using(connection=False).enqueue("refused")
    async with jobs.sink() as sink:
        with pytest.raises(UsageError, match="Await its async version"):
            sink.push(note.prepare("refused"))


async def push_as_the_sink_closes():
    loop, hook_has_run = asyncio.get_running_loop(), asyncio.Event()
    jobs.on_enqueue(lambda call: loop.call_soon_threadsafe(hook_has_run.set) and None)
    async with jobs.sink() as sink:
        pushing = asyncio.create_task(sink.apush(note.prepare("refused")))
        await hook_has_run.wait()
    with pytest.raises(UsageError, match="Push inside"):
        await pushing
