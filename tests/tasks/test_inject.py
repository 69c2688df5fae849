"""`Inject` and middleware: what a handler is given, and what runs around it."""

import asyncio
import threading
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Annotated

import pytest
from fastapi import Depends, Request

from skiplock import (
    Inject,
    InvalidOption,
    InvalidPayload,
    Job,
    JobFailed,
    Retry,
    Transaction,
    current_job,
    events,
)
from tests.cli.test_main import skiplock, write
from tests.support.waiting import until

ONCE = Retry(attempts=1)


def plain(log):
    log.append("open")
    return "it"


async def awaited(log):
    await asyncio.sleep(0)
    return plain(log)


def generator(log):
    try:
        yield plain(log)
    except ValueError as error:
        log.append(f"saw {error}")
    else:
        log.append("close")


async def async_generator(log):
    task = asyncio.current_task()
    with contextmanager(generator)(log) as it:
        yield it
    assert asyncio.current_task() is task  # As anyio's cancel scopes demand.


CLOSING = [generator, async_generator, contextmanager(generator)]
CLOSING.append(asynccontextmanager(async_generator))


@pytest.fixture(params=["plain def", "async def"])
def declare(request, jobs):
    """Declare a task that passes its one service to `body`."""

    def declare(injection, body, **options):
        def blocking(n: int = 0, service=injection):
            return body(service)

        async def on_loop(n: int = 0, service=injection):
            return body(service)

        return jobs.task(blocking if request.param == "plain def" else on_loop, **options)

    return declare


def run(jobs, task, count=1):
    handles = jobs.enqueue_many([task.prepare()] * count)
    jobs.worker(concurrency=1).run(until_idle=True)
    return handles


@pytest.mark.slow_except("sqlite")
@pytest.mark.parametrize("provider", [plain, awaited, *CLOSING])
@pytest.mark.parametrize("scope", ["job", "worker"])
def test_a_service_lasts_for_its_scope(jobs, declare, provider, scope):
    log = []
    run(jobs, declare(Inject(partial(provider, log), scope=scope), log.append), 2)
    close = ["close"] * (provider in CLOSING)
    assert log == (["open", "it", *close] * 2 if scope == "job" else ["open", "it", "it", *close])


@pytest.mark.slow_except("sqlite")
@pytest.mark.parametrize("provider", CLOSING)
def test_a_provider_sees_the_handlers_error_and_cannot_hide_it(jobs, declare, provider):
    log = []
    [handle] = run(jobs, declare(Inject(partial(provider, log)), int, retry=ONCE))
    assert log == ["open", "saw invalid literal for int() with base 10: 'it'"]
    assert handle.get().errors[0].type == "ValueError"


@pytest.mark.slow_except("sqlite")
@pytest.mark.parametrize("when", ["opening", "closing"])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_provider_that_raises_fails_the_attempt(jobs, declare, when, is_async):
    def provider():
        if when == "closing":
            yield "it"
        raise SystemExit(when)

    async def async_provider():
        for each in provider():
            yield each

    [handle] = run(jobs, declare(Inject(async_provider if is_async else provider), len, retry=ONCE))
    with pytest.raises(JobFailed, match=f"SystemExit: {when}"):
        handle.result(0)


def test_a_committed_job_stays_complete_if_its_service_will_not_close(jobs):
    def provider():
        yield
        raise OSError("late")

    @jobs.task
    def charge(db=Transaction(), it=Inject(provider)) -> int:
        return 7

    errors = []
    jobs.on(events.Error, errors.append)
    assert run(jobs, charge)[0].result(0) == 7
    assert [str(error.exception) for error in errors] == ["late"]


def test_providers_nest_are_shared_within_a_job_and_close_in_reverse(jobs, declare):
    log = []

    async def pool():
        yield "pool"
        log.append("pool closed")

    def client(pool=Inject(pool, scope="worker")):
        yield f"client on {pool}"
        log.append("client closed")

    def session():
        return [current_job().id]

    class Repository:
        def __init__(self, session: Annotated[list, Depends(session)], size=3):
            self.session = session

    def service(
        repository: Annotated[Repository, Depends()],
        session=Depends(session),
        client=Inject(client, scope="worker"),
    ):
        return [client, repository.session is session, *session]

    handles = run(jobs, declare(Inject(service), list), 2)
    assert [each.result(0) for each in handles] == [["client on pool", True, h.id] for h in handles]
    assert log == ["client closed", "pool closed"]


def test_a_worker_that_cannot_make_a_service_does_not_start(jobs):
    log = []

    first = partial(generator, log)

    def broken(before=Inject(first, scope="worker")):
        raise OSError("no key")

    @jobs.task(queue="mail")
    def send(mailer=Inject(broken, scope="worker")): ...

    handle = send.enqueue()
    jobs.worker(except_queues=["mail"]).run(until_idle=True)
    with pytest.raises(OSError, match="no key"):
        jobs.worker().run(until_idle=True)
    assert (log, handle.get().state, handle.get().errors) == (["open", "close"], "ready", [])


def test_a_service_that_is_first_needed_later_is_made_once_and_tried_again(jobs, declare):
    calls = []

    async def slow():
        calls.append(1)
        await asyncio.sleep(0.02)
        if len(calls) == 1:
            raise OSError

    task = declare(Inject(slow, scope="worker"), bool, retry=Retry(attempts=2, delay=0))
    jobs.enqueue_many([task.using(queue="other").prepare()] * 20)
    (worker := jobs.worker(queues=["other"])).run(until_idle=True)
    assert (len(calls), worker.counts["completed"]) == (2, 20)


@pytest.mark.parametrize("db", [None, Transaction()])
def test_a_handler_does_not_begin_after_its_provider_used_up_the_time(jobs, db):
    def slow():
        until(lambda: current_job().cancelled)

    began = []
    task = jobs.task(lambda it=Inject(slow), db=db: began.append(1), name="a", timeout=0.01)
    [handle] = run(jobs, task.using(retry=ONCE))
    assert (began, handle.get().errors[0].type) == ([], "JobTimeout")


def test_a_lasting_service_that_dies_is_made_again_with_those_that_need_it(jobs):
    doomed, errors = [], []

    async def connection():
        async with asyncio.TaskGroup() as group:
            doomed.append(group)
            yield len(doomed)

    async def die():
        raise OSError

    @jobs.task
    async def use(it=Inject(lambda n=Inject(connection, scope="worker"): n, scope="worker")):
        if it == 1:
            doomed[0].create_task(die())
        return it

    jobs.on(events.Error, errors.append)
    with jobs.worker():
        assert use.enqueue().result(10) == 1
        until(lambda: errors)
        assert use.enqueue().result(10) == 2


def test_work_that_outlasts_the_event_loop_stands(jobs):
    release, provider = threading.Event(), partial(async_generator, [])

    @jobs.task
    def linger(it=Inject(provider)) -> None:
        current_job().worker.stop(hurry=True)
        release.wait(30)

    handle = linger.enqueue()
    jobs.worker().run()
    release.set()
    until(lambda: handle.get().state != "running")
    assert handle.get().state == "completed"


def test_a_replacement_may_wrap_the_provider_that_it_replaces(jobs, declare):
    def real():
        return "real"

    jobs.overrides[real] = lambda inner=Inject(real): f"around {inner}"
    assert run(jobs, declare(Inject(real), str))[0].result(0) == "around real"


def test_a_service_is_no_part_of_the_call_wherever_it_stands(jobs):
    @jobs.task(unique=True)
    def odd(a: int, first=Inject(list), /, b: int = 2, *rest: int, last=Inject(dict)) -> str:
        return repr((a, first, b, rest, last))

    @jobs.handler("batches", batch_size=5)
    def receive(batch: list[Job[int]], it=Inject(set)) -> str:
        return repr(it)

    handle, sent = odd.enqueue(1, b=3), jobs.send("batches", 1)
    jobs.worker().run(until_idle=True)
    assert (handle.get().data, handle.result(0)) == ({"a": 1, "b": 3}, "(1, [], 3, (), {})")
    assert sent.result(0) == "set()"
    with pytest.raises(InvalidPayload):
        odd.enqueue(1, last={})


def test_middleware_runs_around_services_where_the_handler_does(jobs, declare):
    log, variable = [], ContextVar("variable")

    @jobs.middleware
    def outer():
        variable.set(threading.get_ident())
        yield log.append(f"before {current_job().attempt}")
        log.append("after")

    lock = threading.Lock()
    jobs.middleware(lambda: lock)

    def body(service):
        log.append((lock.locked(), variable.get() == threading.get_ident()))

    run(jobs, declare(Inject(partial(generator, log)), body))
    assert log == ["before 1", "open", (True, True), "close", "after"]


@pytest.mark.slow_except("sqlite")
def test_services_work_in_a_child_process(url, tmp_path):
    app = """
        import os
        from skiplock import Inject, Skiplock
        jobs = Skiplock()

        async def lasting():
            print("made")
            yield os.getpid()

        async def brief():
            yield "brief"
            print("closed")

        @jobs.task(executor="process")
        def work(pid=Inject(lasting, scope="worker"), word=Inject(brief)):
            print(pid == os.getpid(), word)

        if not jobs.where().count():
            jobs.enqueue_many([work.prepare()] * 2)
    """
    write(tmp_path, {"shop.py": app})
    done = skiplock(tmp_path, "worker", "shop", "--until-idle", "-c1", SKIPLOCK_URL=url)
    assert done.stdout.splitlines() == ["made", *["True brief", "closed"] * 2]


def needs_request(request: Request): ...


@pytest.mark.slow_except("sqlite")
@pytest.mark.parametrize(
    ("injection", "message"),
    [
        (Inject(needs_request), "needs_request: a job has no `request`"),
        (Inject(lambda db=Transaction(): db), "only the handler itself"),
        (Inject(lambda it=Inject(list): it, scope="worker"), "scope='worker'"),
    ],
)
def test_a_provider_that_cannot_work_stops_the_worker_from_starting(jobs, injection, message):
    jobs.task(lambda it=injection: None, name="task")
    with pytest.raises(InvalidOption, match=message):
        jobs.worker().run(until_idle=True)


def test_mistakes_are_named_where_they_are_made(jobs):
    for mistake, message in [
        (lambda: Inject([]), "without parentheses"),
        (lambda: Inject(list, scope="request"), "'job' or 'worker'"),
        (lambda: jobs.task(lambda it=Depends(list): None, name="a"), r"Inject\(provider\)"),
        (lambda: jobs.middleware(awaited), "a generator"),
    ]:
        with pytest.raises(InvalidOption, match=message):
            mistake()
    with pytest.raises(AttributeError, match="pass it a value"):
        jobs.task(lambda it=Inject(list): it.append(1), name="b")()
