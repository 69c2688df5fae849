"""A caller's context reaches its jobs, and no other job."""

import threading
from contextlib import contextmanager
from contextvars import ContextVar
from uuid import UUID

import pytest

from skiplock import InvalidOption, InvalidPayload, Job, Unique, current_job

tenant = ContextVar("tenant", default=None)
local = threading.local()


@contextmanager
def acting_as(name):
    token = tenant.set(name)
    try:
        yield
    finally:
        tenant.reset(token)


def set_on_thread(name):
    local.tenant = name
    try:
        yield
    finally:
        del local.tenant


def drain(jobs):
    jobs.worker(concurrency=1).run(until_idle=True)


@pytest.mark.pgmq
@pytest.mark.parametrize("is_async", [False, True])
def test_each_job_has_its_own_callers_value(jobs, is_async):
    jobs.propagate(tenant)

    def read() -> str | None:
        return tenant.get()

    async def aread() -> str | None:
        return tenant.get()

    task, handles = jobs.task(aread if is_async else read), []
    for name in ("acme", None, "zürich"):
        with acting_as(name):
            handles.append(task.enqueue())
    drain(jobs)
    assert [each.result(0) for each in handles] == ["acme", None, "zürich"]


@pytest.mark.only("sqlite")
def test_a_value_has_its_type_and_one_that_cannot_be_stored_is_refused(jobs):
    jobs.propagate(tenant, kind=UUID)
    seen = []
    task = jobs.task(lambda: seen.append(tenant.get()), name="read")
    with acting_as(UUID(int=7)):
        task.enqueue()
    with acting_as(object()), pytest.raises(InvalidPayload, match="propagate 'tenant': the value"):
        task.enqueue()
    drain(jobs)
    assert seen == [UUID(int=7)]


def test_the_value_reaches_whatever_a_job_starts(jobs):
    jobs.propagate("tenant", lambda: getattr(local, "tenant", None), set_on_thread)
    seen = {}

    @jobs.task
    def note(how: str) -> None:
        seen[how] = getattr(local, "tenant", None)

    @jobs.task
    def continuing() -> None:
        note.enqueue("enqueued")
        return note.prepare("continued").output

    @jobs.task(durable=True)
    async def durable() -> None:
        await note.astep("step on a thread")

    @jobs.task(durable=True)
    def joining() -> None:
        note.step("step")
        current_job().join(note.prepare("joined"))

    with contextmanager(set_on_thread)("acme"):
        handles = [each.enqueue() for each in (continuing, durable, joining)]
    with jobs.worker():
        for each in handles:
            each.result(30)
    hows = "enqueued", "continued", "step on a thread", "step", "joined"
    assert seen == dict.fromkeys(hows, "acme")


@pytest.mark.parametrize(
    ("in_batches", "expected"),
    [(True, {"a": [0, 2], "b": [1, 4], None: [3]}), (False, {None: [0, 1, 2, 3, 4]})],
)
def test_no_job_of_a_batch_runs_with_another_jobs_value(jobs, in_batches, expected):
    jobs.propagate(tenant, in_batches=in_batches)
    seen, handles = {}, []

    @jobs.handler("mail", batch_size=10)
    def send(batch: list[Job[int]]) -> None:
        seen.setdefault(tenant.get(), []).extend(job.data for job in batch)

    for number, name in enumerate(["a", "b", "a", None, "b"]):
        with acting_as(name):
            handles.append(jobs.send("mail", number))
    drain(jobs)
    assert seen == expected
    assert {(each.get().state, each.get()._record.claim) for each in handles} == {("completed", 1)}


@pytest.mark.only("sqlite")
def test_a_job_with_no_value_does_not_get_that_of_whoever_started_the_worker(jobs):
    jobs.propagate(tenant)
    handle = jobs.task(lambda: tenant.get(), name="read").enqueue()
    with acting_as("acme"):
        drain(jobs)
    assert handle.result(0) is None


@pytest.mark.pgmq
def test_a_changed_job_keeps_its_value(jobs):
    jobs.propagate(tenant)
    task = jobs.task(lambda: tenant.get(), name="read")
    with acting_as("acme"):
        updated, replaced, by_another, moved = handles = [task.enqueue() for _ in range(4)]
    updated.update(headers={"note": "urgent"})
    replaced.replace(task.prepare())
    with acting_as("globex"):
        by_another.replace(task.prepare())
    moved.replace(task.using(headers={"context.tenant": '"globex"'}).prepare())
    drain(jobs)
    assert [each.result(0) for each in handles] == ["acme", "acme", "acme", "globex"]


@pytest.mark.parametrize(
    ("unique", "in_batches", "expected"),
    [
        (True, True, ["acme", "globex", None]),
        (Unique(replace=True), True, ["acme", "globex", None]),
        (True, False, ["acme"]),
        ("a key of the caller's", True, ["acme"]),
    ],
)
def test_equal_arguments_of_two_tenants_are_not_duplicates(jobs, unique, in_batches, expected):
    jobs.propagate(tenant, in_batches=in_batches)
    task = jobs.task(lambda order: tenant.get(), name="sync", unique=unique)
    for name in ["acme", "globex", None] * 2:
        with acting_as(name):
            task.enqueue(7)
    assert not task.using(headers={"context.tenant": '"acme"'}).enqueue(7).created
    drain(jobs)
    assert [job.result for job in jobs.where()] == expected


@pytest.mark.parametrize("second", ["globex", None])
def test_a_duplicate_that_replaces_a_job_brings_its_own_value(jobs, second):
    jobs.propagate(tenant)
    task = jobs.task(lambda by: [by, tenant.get()], name="read", unique=Unique("one", replace=True))
    for name in ("acme", second):
        with acting_as(name):
            handle = task.enqueue(name)
    drain(jobs)
    assert handle.result(0) == [second, second]


@pytest.mark.only("sqlite")
def test_a_job_with_unreadable_headers_fails_alone(jobs, sql, table):
    jobs.propagate(tenant)
    jobs.handler("mail", batch_size=10)(lambda batch: None)
    bad, good = jobs.send("mail", 1), jobs.send("mail", 2)
    sql(f"UPDATE {table('job')} SET headers = '[1]' WHERE id = {bad.id}")
    drain(jobs)
    assert (bad.get().state, good.get().state) == ("failed", "completed")


@pytest.mark.only("sqlite")
def test_mistakes_are_named(jobs):
    async def get(): ...

    jobs.propagate(tenant)
    for arguments, message in [
        ((tenant,), "already propagated"),
        (("language",), "get must be a plain function"),
        (("language", get, acting_as), "get must be a plain function"),
        ((ContextVar("language"), tenant.get), "needs no get"),
    ]:
        with pytest.raises(InvalidOption, match=message):
            jobs.propagate(*arguments)
