"""What the asyncio tasks that a handler starts can do to its job, and to the worker."""

import asyncio
import sys

import anyio
import pytest

from skiplock import Cancel, Fail, Retry, RetryAfter, Snooze
from skiplock.middleware import CircuitBreaker
from skiplock.model.outcome import deciding
from tests.support.waiting import until

pytestmark = pytest.mark.only("sqlite")

ERRORS = {
    "fail": Fail("the card is closed"),
    "cancel": Cancel(),
    "snooze": Snooze(3600),
    "retry after": RetryAfter(3600, "too many requests"),
    "key": KeyError("sku"),
    "connection": ConnectionError("the supplier is down"),
}


async def in_group(step):
    async with asyncio.TaskGroup() as group:
        group.create_task(step)


async def in_nested_groups(step):
    await in_group(in_group(step))


async def in_anyio_group(step):
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: step)


async def gathered(step):
    await asyncio.gather(step)


async def awaited(step):
    await step


WAYS = {each.__name__: each for each in (in_group, in_nested_groups, in_anyio_group, gathered)}


def test_an_exception_means_the_same_from_inside_a_task_group(jobs):
    async def step(error):
        raise ERRORS[error]

    @jobs.task(retry=Retry(attempts=3, delay=120, jitter=0))
    async def work(way: str, error: str) -> None:
        await WAYS.get(way, awaited)(step(error))

    def ending(job):
        waits = round((job.run_at - job.created_at).total_seconds() / 60)
        return job.state, waits, [(e.type, e.message, e.fingerprint) for e in job.errors]

    handles = {way: [work.enqueue(way, error) for error in ERRORS] for way in ("awaited", *WAYS)}
    jobs.worker().run(until_idle=True)
    usual, *others = ([ending(each.get()) for each in found] for found in handles.values())
    assert [each[:2] for each in usual[:4]] == [
        ("failed", 0),
        ("cancelled", 0),
        ("scheduled", 60),
        ("scheduled", 60),
    ]
    assert others == [usual] * len(WAYS)
    assert "ExceptionGroup" in handles["in_group"][-1].get().errors[0].traceback


@pytest.mark.parametrize(
    ("members", "winner"),
    [
        ([Snooze(1), Snooze(5), Snooze(2)], 1),
        ([Snooze(1), KeyError(), ValueError()], 1),
        ([KeyError(), RetryAfter(1), RetryAfter(5)], 2),
        ([RetryAfter(1), Cancel()], 1),
        ([Cancel(), Fail(), KeyError()], 1),
    ],
)
def test_the_most_final_member_of_a_group_decides(kind, members, winner):
    assert deciding(ExceptionGroup("", members)) is members[winner]


def test_a_breaker_counts_the_error_inside_a_group(jobs):
    calls = []

    async def step():
        raise ConnectionError

    @jobs.task(retry=Retry(attempts=1), middleware=[CircuitBreaker(1, on=ConnectionError)])
    async def work() -> None:
        calls.append(1)
        await in_group(step())

    jobs.enqueue_many([work.prepare(), work.prepare()])
    with jobs.worker(concurrency=1) as worker:
        until(lambda: worker.counts.total() >= 2)
    assert calls == [1]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt])
def test_an_exit_in_a_subtask_fails_its_job_alone(jobs, way, error):
    async def tool():
        await asyncio.sleep(0)
        raise error(0)

    @jobs.task(retry=Retry(attempts=1))
    async def culprit() -> None:
        await WAYS[way](tool())

    @jobs.task(retry=Retry(attempts=1))
    async def bystander() -> None:
        while (await failing.aget()).state != "failed":
            await asyncio.sleep(0.005)

    other, failing = bystander.enqueue(), culprit.enqueue()

    async def host():
        async with jobs.worker():
            await other.aresult(10)

    asyncio.run(host())
    [stored] = failing.get().errors
    assert (stored.type, error.__name__ in stored.message) == ("TaskExited", True)


def test_the_applications_task_factory_and_its_own_exits_are_left_as_they_were(jobs):
    made = []

    def factory(loop, coroutine, **options):
        made.append(coroutine.__name__)
        return asyncio.Task(coroutine, loop=loop, **options)

    async def step(): ...

    async def leave():
        sys.exit(3)

    @jobs.task
    async def work() -> None:
        await gathered(step())
        asyncio.create_task(step()).cancel()  # Must not warn that it was never awaited.

    async def host():
        loop = asyncio.get_running_loop()
        loop.set_task_factory(factory)
        async with jobs.worker():
            async with jobs.worker():
                pass
            await (await work.aenqueue()).aresult(10)
        assert loop.get_task_factory() is factory
        async with jobs.worker():
            await asyncio.create_task(leave())

    with pytest.raises(SystemExit, match="3"):
        asyncio.run(host())
    assert made.count("step") == 2
