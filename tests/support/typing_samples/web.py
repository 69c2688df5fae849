"""Checked by test_static_types.py, never run. Only the lines marked wrong may be flagged."""

from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, assert_type

from fastapi import FastAPI
from starlette.applications import Starlette

from skiplock import Inject, Job, Retry, Router, Skiplock, Worker, events
from skiplock.integrations.fastapi import (
    EventHandlers,
    Plugin,
    QueueDefinition,
    ScheduleDefinition,
    SkiplockDep,
    WorkerDefinition,
    get_skiplock,
    install,
)
from skiplock.testing import Kit

URL = "sqlite:///jobs.db"
app = FastAPI()
jobs = Skiplock(URL)


@dataclass
class Email:
    to: str


class Mailer: ...


def plain_mailer() -> Mailer:
    return Mailer()


def yielded_mailer() -> Iterator[Mailer]:
    yield Mailer()


async def awaited_mailer() -> Mailer:
    return Mailer()


@asynccontextmanager
async def managed_mailer() -> AsyncGenerator[Mailer, None]:
    yield Mailer()


@jobs.task
def welcome(to: str, mailer: Mailer = Inject(yielded_mailer)) -> None: ...


@jobs.task
async def digest(day: int) -> None: ...


async def send(job: Job[Email], mailer: Mailer = Inject(managed_mailer)) -> None: ...
def send_all(batch: list[Job[Email]]) -> None: ...
def takes_data(email: Email) -> None: ...


def factory(app: FastAPI) -> WorkerDefinition:
    return WorkerDefinition("email", send, schedule="@daily", retry=Retry(attempts=3))


async def async_factory(app: Starlette) -> WorkerDefinition:
    return WorkerDefinition("email", send_all, batch_size=10, options={"concurrency": 2})


async def make_jobs(app: FastAPI) -> Skiplock:
    return jobs


def on_error(app: FastAPI, event: events.Error) -> None: ...
async def on_anything(app: Starlette, event: events.Event) -> None: ...
def on_failure(event: events.Failed) -> None: ...


@app.post("/")
async def route(jobs: SkiplockDep) -> None:
    assert_type(jobs, Skiplock)
    jobs.sned("email", {})  # wrong


def installing() -> None:
    plugin = install(
        app,
        make_jobs,
        routers=[Router()],
        queues=["email", QueueDefinition("reports", concurrency=2, enabled=False)],
        schedules=[
            ScheduleDefinition("@daily", call=digest.prepare(1), tz="Asia/Bangkok"),
            ScheduleDefinition(timedelta(hours=1), queue="a", job_options={"priority": 1}),
        ],
        workers=[factory, async_factory, WorkerDefinition("a", send, stop="last")],
        worker_options={"poll_interval": 10},
        events={"error": on_error, "stopped": on_anything},
        stop_options={"grace": 5, "hurry": False},
    )
    assert_type(plugin, Plugin)
    assert_type(plugin.workers, list[Worker])
    assert_type(get_skiplock(app), Skiplock)
    install(app, jobs)
    install(app, {"url": URL, "schema": "jobs"})
    install(app, lambda app: assert_type(app, FastAPI).title)
    install(Starlette(), URL, workers=[async_factory])
    install(app, events={"migration": lambda app, event: assert_type(event, events.Migration)})
    handlers: EventHandlers[FastAPI] = {"error": on_error}
    install(app, events=handlers)


def wrong_installing() -> None:
    install(jobs, URL)  # wrong
    install(app, 5432)  # wrong
    install(app, {"url": URL, "shema": "jobs"})  # wrong
    install(app, URL, enabled="no")  # wrong
    install(app, URL, workers=[send])  # wrong
    install(Starlette(), URL, workers=[factory])  # wrong
    install(app, URL, schedules=["@daily"])  # wrong
    install(app, URL, worker_options={"concurency": 1})  # wrong
    install(app, URL, stop_options={"grace": "5s"})  # wrong
    install(app, URL, events={"eror": on_error})  # wrong
    install(app, URL, events={"warning": on_error})  # wrong
    install(app, URL, events={"job": on_failure})  # wrong
    get_skiplock(jobs)  # wrong


def wrong_definitions() -> None:
    QueueDefinition("email", concurency=1)  # wrong
    QueueDefinition("email", retry=3)  # wrong
    ScheduleDefinition("@daily", call=digest)  # wrong
    ScheduleDefinition("@daily", queue="a", missed="never")  # wrong
    ScheduleDefinition("@daily", queue="a", job_options={"priority": "high"})  # wrong
    WorkerDefinition("email", takes_data)  # wrong
    WorkerDefinition("email", send_all)  # wrong
    WorkerDefinition("email", send, batch_size=10)  # wrong
    WorkerDefinition("email", send, stop="never")  # wrong
    WorkerDefinition("email", send, options={"concurency": 1})  # wrong
    WorkerDefinition("email", send, queue_options={"retry": 3})  # wrong
    WorkerDefinition("email", send, executor="process")  # wrong


def injecting() -> None:
    assert_type(Inject(plain_mailer), Mailer)
    assert_type(Inject(yielded_mailer), Mailer)
    assert_type(Inject(awaited_mailer, scope="worker"), Mailer)
    assert_type(Inject(managed_mailer), Mailer)
    Inject(plain_mailer())  # wrong
    Inject(plain_mailer, scope="request")  # wrong


def mistyped(mailer: str = Inject(plain_mailer)) -> None: ...  # wrong


def listening() -> None:
    assert_type(jobs.on(events.Failed, on_failure), Callable[[events.Failed], None])
    jobs.on(events.Failed)(on_failure)
    jobs.on(events.Retried, lambda event: event.delay)
    jobs.on(events.Completed, on_failure)  # wrong
    jobs.on(events.Completed)(on_failure)  # wrong
    jobs.on("failed", on_failure)  # wrong


def asserting(kit: Kit) -> None:
    assert_type(kit.assert_enqueued(welcome, "ada"), Job[Any])
    kit.assert_enqueued(digest, day=1)
    kit.assert_enqueued(welcome, 1)  # wrong
    kit.assert_enqueued(digest)  # wrong
    kit.assert_enqueued(digest, 1, urgent=True)  # wrong
