"""The durable functions, which follow a script, and the tasks that they call.

Each call is given the total so far, so a wrong result changes every later one.
"""

import asyncio
import time
from contextlib import contextmanager, suppress

from skiplock import Fail, Retry, Router, SignalTimeout, StepFailed, Transaction, current_job
from skiplock.model.coroutines import finish_now
from tests.soak.durable.scripts import STEPS, Script, updates
from tests.soak.plans import value
from tests.soak.recording import ENTRY, PERSISTENT, record, recorded

router = Router()
# Its value is the key that it is sent with, and a serial number.
message = router.signal("message", tuple[int, int])


def claim():
    return current_job()._record.claim


@contextmanager
def recorded_attempt(key, fails_once):
    attempt = current_job().attempt
    record.note("attempt", key, f"{claim()} {attempt}")
    with recorded(key):
        yield
        if fails_once and attempt == 1:
            raise ValueError("first attempt")


@router.task(retry=PERSISTENT)
def compute(key: int, total: int, seconds: float, fails_once: bool) -> int:
    with recorded_attempt(key, fails_once):
        time.sleep(seconds)
    return value(key, [total])


@router.task(retry=PERSISTENT)
async def compute_async(key: int, total: int, seconds: float, fails_once: bool) -> int:
    with recorded_attempt(key, fails_once):
        await asyncio.sleep(seconds)
    return value(key, [total])


@router.task(retry=PERSISTENT)
def book(key: int, total: int, seconds: float, fails_once: bool, db=Transaction()) -> int:
    with recorded_attempt(key, fails_once):
        db.execute(ENTRY.format(key))
        time.sleep(seconds)
    return value(key, [total])


@router.task(retry=PERSISTENT)
async def book_async(
    key: int, total: int, seconds: float, fails_once: bool, db=Transaction()
) -> int:
    with recorded_attempt(key, fails_once):
        await db.execute(ENTRY.format(key))
        await asyncio.sleep(seconds)
    return value(key, [total])


@router.task(retry=PERSISTENT)
def relay(key: int, total: int, seconds: float, fails_once: bool, db=Transaction()) -> int:
    """Its signal commits with its record, and its function then receives that signal."""
    with recorded_attempt(key, fails_once):
        db.execute(ENTRY.format(key))
        message.send(key, (key, 1))
        time.sleep(seconds)
    return value(key, [total])


@router.task(retry=PERSISTENT)
def doomed(key: int, total: int, seconds: float, fails_once: bool, db=Transaction()) -> int:
    with recorded_attempt(key, False):
        db.execute(ENTRY.format(key))
        raise Fail("after its write")


TASKS = {task.name: task for task in (compute, compute_async, book, book_async, relay, doomed)}


def arguments(action, total):
    return action.key, total, action.seconds, bool(action.retry_after)


class Performance:
    """One run of a script. In a plain function, its coroutines never suspend."""

    def __init__(self, *, is_async):
        self._is_async = is_async
        self._job = current_job()

    async def run(self, script):
        with recorded(script.key):
            total = await self._sequence(script.actions, script.key)
            if script.ending == "wait":
                record.mark(script.key)
                await self._call(message, "receive", script.key)
            if script.ending != "return":
                raise Fail(f"with {total}")
        return total

    async def _call(self, owner, method, *args, **kwargs):
        if self._is_async:
            return await getattr(owner, f"a{method}")(*args, **kwargs)
        return getattr(owner, method)(*args, **kwargs)

    async def _sequence(self, actions, total):
        for action in actions:
            perform = self._step if action.kind in STEPS else getattr(self, f"_{action.kind}")
            total = await perform(action, total)
        return total

    async def _step(self, action, total):
        task = TASKS[action.kind]
        if action.retry_after:
            task = task.using(retry=Retry(1000, delay=action.retry_after, max_delay=2))
        with suppress(StepFailed):
            total = await self._call(task, "step", *arguments(action, total))
        record.note("returned", action.key, claim())
        if action.kind == "relay":
            await self._receive_one(action.key, 0)
        return total

    async def _sleep(self, action, total):
        record.note("sleeping", action.key)
        await self._call(self._job, "sleep", action.seconds)
        record.note("woke", action.key)
        return total

    async def _receive(self, action, total):
        record.mark(action.key)
        places = range(len(action.moments))
        return value(action.key, [total, *[await self._receive_one(action.key, n) for n in places]])

    async def _receive_one(self, key, place, timeout=None):
        sent_to, serial = await self._call(message, "receive", key, timeout=timeout)
        record.note("received", key, f"{place} {sent_to} {serial}")
        return serial

    async def _time_out(self, action, total):
        """A signal is sent once the wait has timed out, and no replay may receive it."""
        with suppress(SignalTimeout):
            await self._receive_one(action.key, 0, action.seconds)
        record.mark(action.key)
        return total

    async def _join(self, action, total):
        calls = [TASKS[job.kind].prepare(*arguments(job, total)) for job in action.jobs]
        return value(action.key, await self._call(self._job, "join", calls))

    async def _gather(self, action, total):
        branches = (self._sequence(branch, total) for branch in action.branches)
        return value(action.key, await asyncio.gather(*branches))

    async def _emit(self, action, total):
        for update in updates(action, total):
            self._job.emit(update)
        return total

    async def _on_failure(self, action, total):
        self._job.on_failure(book.prepare(*arguments(action.jobs[0], total)))
        return total


@router.task(durable=True)
async def durable_async(key: int, script: Script) -> int:
    return await Performance(is_async=True).run(script)


def durable_plain(key: int, script: Script) -> int:
    return finish_now(Performance(is_async=False).run(script))


router.task(durable_plain, durable=True)
router.task(durable_plain, name="durable_in_child", durable=True, executor="process")
