"""The FastAPI and Starlette plugin, inside the web process."""

import asyncio
import logging
import subprocess
import sys
import threading
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

import pytest
from fastapi import APIRouter, Depends, FastAPI, Request, WebSocket
from starlette.testclient import TestClient

from skiplock import (
    DatabaseUnavailable,
    Inject,
    InvalidOption,
    InvalidURL,
    Job,
    Retry,
    Router,
    SchemaError,
    Skiplock,
    UsageError,
    current_job,
    events,
)
from skiplock.integrations.fastapi import (
    QueueDefinition,
    ScheduleDefinition,
    SkiplockDep,
    WorkerDefinition,
    get_skiplock,
    install,
)
from skiplock.testing import Kit
from tests.support.servers import connect, database_name, drop_database, url_of
from tests.support.waiting import until

WAIT = 30
DAILY = "0 8 * * *"


@dataclass
class Report:
    day: str = "today"


async def echo(job: Job[object]) -> object:
    return job.data


def report(job: Job[Report]) -> str:
    return job.data.day


def worker_name(job: Job[None]) -> str:
    return current_job().worker.name


class Gate:
    """Its handler runs until it is opened."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    async def handler(self, job: Job[None]) -> None:
        self.reached.set()
        await eventually(self.opened.is_set)

    def hold(self, app, queue):
        handle = get_skiplock(app).send(queue, None)
        assert self.reached.wait(WAIT)
        return handle

    def open(self, *_):
        self.opened.set()


async def eventually(condition):
    async with asyncio.timeout(WAIT):
        while not condition():
            await asyncio.sleep(0.005)


def logging_lifespan(log, name="services"):
    @asynccontextmanager
    async def lifespan(app):
        log.append(f"{name} up")
        try:
            yield {name: log}
        finally:
            log.append(f"{name} down")

    return lifespan


def run(app, queue, data=None):
    return get_skiplock(app).send(queue, data).result(WAIT)


def schedules_stored_by(app, jobs, count):
    with TestClient(app):
        until(lambda: len(jobs.schedules.all()) >= count)
    return {each.name: each for each in jobs.schedules.all()}


def when_stopping(action):
    def worker(app, event):
        if isinstance(event, events.WorkerStopping):
            action(event.worker)

    return {"worker": worker}


@pytest.fixture
def app():
    return FastAPI()


@pytest.fixture
def missing_database(kind, shared_server_url, tmp_path):
    """The URL of a database that does not exist yet, and a function that creates it."""
    if kind == "sqlite":
        yield f"sqlite:///{tmp_path}/later/jobs.db", (tmp_path / "later").mkdir
        return
    server_url, name = shared_server_url(kind), database_name()
    with closing(connect(server_url, autocommit=True)) as admin:
        yield url_of(server_url, name), partial(admin.cursor().execute, f"CREATE DATABASE {name}")
        drop_database(admin, name)


# Making and reaching the Skiplock


def test_one_skiplock_serves_def_routes_async_routes_and_jobs(app, url):
    seen = []

    def relay(app):
        async def handler(job: Job[str]) -> str:
            seen.append(jobs := get_skiplock(app))
            return await (await jobs.asend("report", Report(job.data))).aresult(WAIT)

        return WorkerDefinition("relay", handler)

    install(app, url, workers=[relay, WorkerDefinition("report", report)])

    @app.post("/plain")
    def plain(jobs: SkiplockDep):
        seen.append(jobs)
        return jobs.send("relay", "Monday").result(WAIT)

    @app.post("/async")
    async def awaited(jobs: SkiplockDep):
        seen.append(jobs)
        return await (await jobs.asend("relay", "Friday")).aresult(WAIT)

    with TestClient(app) as client:
        assert [client.post(path).json() for path in ("/plain", "/async")] == ["Monday", "Friday"]
    assert type(app.state.skiplock) is Skiplock
    assert seen == [app.state.skiplock] * 4


@pytest.mark.slow_except("sqlite")
@pytest.mark.parametrize("via", ["value", "factory", "async factory"])
@pytest.mark.parametrize("form", ["url", "options", "skiplock"])
def test_each_source_can_be_given_or_come_from_a_factory(app, url, sql, table, form, via):
    source = {"url": url, "options": {"url": url, "schema": "shop"}, "skiplock": Skiplock(url)}[
        form
    ]
    given = []

    def factory(app):
        given.append(app)
        return source

    async def async_factory(app):
        return factory(app)

    install(app, {"value": source, "factory": factory, "async factory": async_factory}[via])
    with TestClient(app):
        assert get_skiplock(app) is app.state.skiplock
        assert (get_skiplock(app) is source) == (form == "skiplock")
        assert not sql(f"SELECT * FROM {table('job', 'shop' if form == 'options' else 'skiplock')}")
    assert given == ([] if via == "value" else [app])


def test_without_a_source_the_url_is_the_environments(app, url, monkeypatch):
    monkeypatch.delenv("SKIPLOCK_URL", raising=False)
    with pytest.raises(InvalidURL, match="SKIPLOCK_URL is not set"):
        install(app)
    monkeypatch.setenv("SKIPLOCK_URL", url)
    install(app)
    assert get_skiplock(app).url == url


def test_get_skiplock_says_why_there_is_none(app, url):
    with pytest.raises(UsageError, match=r"not installed.*install\(app"):
        get_skiplock(app)
    install(app, lambda app: url)
    with pytest.raises(UsageError, match="once the lifespan has started"):
        get_skiplock(app)


def test_a_disabled_plugin_makes_nothing_and_leaves_the_lifespan_alone():
    log = []
    app = FastAPI(lifespan=logging_lifespan(log))
    plugin = install(app, log.append, workers=[log.append], enabled=False)
    with TestClient(app):
        assert (app.state.skiplock, plugin.workers) == (None, [])
        with pytest.raises(UsageError, match="enabled=False"):
            get_skiplock(app)
    assert log == ["services up", "services down"]


def test_a_disabled_plugin_needs_no_url(app, monkeypatch):
    monkeypatch.delenv("SKIPLOCK_URL", raising=False)
    install(app, enabled=False)
    assert app.state.skiplock is None


def test_the_dependency_reaches_websockets_and_mounted_applications(app, url):
    heir, independent = FastAPI(), FastAPI()
    install(app, url)
    install(independent, "sqlite:///other.db")

    def where(jobs: SkiplockDep):
        return jobs.url

    async def talk(socket: WebSocket, jobs: SkiplockDep):
        await socket.accept()
        await socket.send_text(jobs.url)
        await socket.close()

    for each in (app, heir, independent):
        each.get("/where")(where)
        each.websocket("/talk")(talk)
    app.mount("/heir", heir)
    app.mount("/own", independent)
    with TestClient(app) as client:
        for prefix, expected in {
            "": url,
            "/heir": url,
            "/own": get_skiplock(independent).url,
        }.items():
            assert client.get(f"{prefix}/where").json() == expected
            with client.websocket_connect(f"{prefix}/talk") as socket:
                assert socket.receive_text() == expected


STARLETTE = """
import sys
sys.modules["fastapi"] = None  # As if it were not installed.
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.testclient import TestClient
from skiplock.integrations.fastapi import *

async def double(request):
    jobs = await request_skiplock(request)
    return JSONResponse(await (await jobs.asend("double", 21)).aresult(30))

app = Starlette(routes=[Route("/", double)])
install(app, sys.argv[1], workers=[WorkerDefinition("double", lambda job: job.data * 2)])
with TestClient(app) as client:
    print(client.get("/").json())
"""


@pytest.mark.slow_except("sqlite")
def test_plain_starlette_is_served_without_fastapi(url):
    command = [sys.executable, "-c", STARLETTE, url]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert ran.stdout == "42\n", ran.stderr


def test_tasks_of_routers_run_and_share_providers_with_routes(app, url):
    router = Router()

    def currency():
        return "EUR"

    def price(unit=Depends(currency)):
        return f"5 {unit}"

    @router.task
    def quote(amount: str = Inject(price)) -> str:
        return amount

    @app.get("/")
    def both(amount=Depends(price)):
        return [amount, quote.enqueue().result(WAIT)]

    install(app, url, routers=[router])
    with TestClient(app) as client:
        assert client.get("/").json() == ["5 EUR", "5 EUR"]


def test_a_kit_takes_the_jobs_of_routes_and_drains_the_definitions(app, url):
    install(app, "postgresql:///never_used", workers=[WorkerDefinition("echo", echo)], work=False)

    @app.post("/")
    def send(jobs: SkiplockDep):
        return jobs.send("echo", "hello").id

    with Kit(get_skiplock(app), url=url) as kit, TestClient(app) as client:
        id = client.post("/").json()
        assert kit.drain() == {"completed": 1}
        assert kit.jobs.handle(id).result(0) == "hello"


# Queues and schedules


def test_queues_are_stored_with_their_options_unless_disabled(app, url, jobs):
    queues = [
        "email/send",
        QueueDefinition("reports/daily", retry=Retry(attempts=3), concurrency=2),
        QueueDefinition("off", concurrency=1, enabled=False),
    ]
    jobs.queue("email/send", concurrency=7)
    jobs.connect()
    install(app, url, queues=queues)
    with TestClient(app):
        settings = jobs.queue("reports/daily").settings()
        assert (settings.policy.retry.attempts, settings.limits.concurrency) == (3, 2)
        assert jobs.queue("email/send").settings().limits.concurrency == 7  # A name sets nothing.
        assert {each.name for each in jobs.stats()} == {"email/send", "reports/daily"}


def test_queues_are_in_force_before_workers_are_made_or_run(app, url, jobs):
    def look(job: Job[None]) -> int:
        return jobs.queue("look").settings().limits.concurrency

    def factory(app):
        assert get_skiplock(app).queue("look").settings().limits.concurrency == 3
        return WorkerDefinition("look", look)

    waiting = jobs.send("look", None)
    install(
        app,
        url,
        workers=[factory],
        schedules=[ScheduleDefinition(DAILY, queue="look")],
        queues=[QueueDefinition("look", concurrency=3)],
    )
    with TestClient(app):
        assert waiting.result(WAIT) == 3
        assert [each.name for each in until(jobs.schedules.all)] == ["look"]


def test_a_schedule_sends_its_data_with_its_options_in_its_zone(app, url):
    schedule = ScheduleDefinition(
        DAILY,
        name="daily-report",
        queue="reports/daily",
        data={"source": "schedule"},
        job_options={"priority": 7},
        tz="Asia/Bangkok",
    )
    install(app, url, schedules=[schedule], work=False)
    with (
        Kit(get_skiplock(app), url=url, now=datetime(2030, 1, 1, tzinfo=UTC)) as kit,
        TestClient(app),
    ):
        kit.run_for(2 * 3600)
        (job,) = kit.enqueued("reports/daily")
    assert (job.schedule, job.data, job.priority) == ("daily-report", {"source": "schedule"}, 7)
    assert job.tick == datetime(2030, 1, 1, 1, tzinfo=UTC)


def test_schedules_are_named_after_their_task_or_queue_and_need_no_handler(app, url, jobs):
    elsewhere = Router()

    @elsewhere.task
    def digest(): ...

    schedules = [
        ScheduleDefinition(DAILY, call=digest.prepare()),
        ScheduleDefinition(3600, queue="sweep"),
        ScheduleDefinition(DAILY, queue="off", enabled=False),
    ]
    install(app, url, schedules=schedules)
    found = {name: (s.when, s.task) for name, s in schedules_stored_by(app, jobs, 2).items()}
    assert found == {"digest": (DAILY, "digest"), "sweep": (3600, None)}


def test_a_workers_schedule_is_a_bare_expression_or_a_definition(app, url, jobs):
    full = ScheduleDefinition(DAILY, name="key", data={}, tz="Asia/Bangkok")
    workers = [
        WorkerDefinition("bare", echo, queue="a", schedule=DAILY),
        WorkerDefinition("full", echo, queue="b", schedule=full),
        WorkerDefinition("aimed", echo, schedule=ScheduleDefinition(DAILY, queue="c")),
        WorkerDefinition("unscheduled", echo, schedule=ScheduleDefinition(DAILY, enabled=False)),
    ]
    install(app, url, workers=workers)
    stored = schedules_stored_by(app, jobs, 3)
    assert {name: (each.queue, each.when, each.tz) for name, each in stored.items()} == {
        "bare": ("a", DAILY, "UTC"),
        "key": ("b", DAILY, "Asia/Bangkok"),
        "aimed": ("c", DAILY, "UTC"),
    }


def test_a_schedule_without_data_sends_what_its_handler_takes(app, url):
    workers = [
        WorkerDefinition("nothing", worker_name, schedule=DAILY),
        WorkerDefinition("own", report, schedule=DAILY),
        WorkerDefinition("early", echo, schedule=ScheduleDefinition(DAILY, queue="late")),
        WorkerDefinition("late", report),
        WorkerDefinition("apart", report),
    ]
    schedules = [ScheduleDefinition(DAILY, queue="apart")]
    install(app, url, workers=workers, schedules=schedules, work=False)
    with (
        Kit(get_skiplock(app), url=url, now=datetime(2030, 1, 1, tzinfo=UTC)) as kit,
        TestClient(app),
    ):
        assert kit.run_for(9 * 3600) == {"completed": 4}


def test_the_web_process_fires_a_schedule_and_runs_its_job(app, url):
    gate = Gate()
    gate.open()
    install(app, url, workers=[WorkerDefinition("tick", gate.handler, schedule=1)])
    with TestClient(app):
        assert gate.reached.wait(WAIT)


# Workers


def test_a_worker_takes_the_queue_of_its_name_unless_it_has_another(app, url):
    workers = [WorkerDefinition("echo", echo), WorkerDefinition("writer", report, queue="reports")]
    plugin = install(app, url, workers=workers)
    with TestClient(app):
        stray = get_skiplock(app).send("writer", {})
        assert (run(app, "echo", 1), run(app, "reports", {"day": "Monday"})) == (1, "Monday")
        assert (stray.get().state, len(plugin.workers)) == ("ready", 1)


def test_a_disabled_worker_has_no_handler_queue_or_schedule(app, url):
    options = {"queue_options": {"concurrency": 1}, "schedule": DAILY, "enabled": False}
    workers = [
        WorkerDefinition("off", echo, **options),
        lambda app: WorkerDefinition("made", echo, **options),
    ]
    plugin = install(app, url, workers=workers)
    with TestClient(app):
        assert (plugin.workers, get_skiplock(app).stats()) == ([], [])


def test_queue_options_are_stored_and_handler_options_win_over_them(app, url, jobs):
    def fail(job):
        raise ValueError

    stored = {"retry": Retry(attempts=9), "concurrency": 2}
    worker = WorkerDefinition("fail", fail, queue_options=stored, retry=Retry(attempts=1))
    install(app, url, workers=[worker])
    with TestClient(app):
        handle = jobs.send("fail", None)
        until(lambda: handle.get().errors)
        assert handle.get().state == "failed"
        assert jobs.queue("fail").settings().policy.retry.attempts == 9


def test_a_worker_with_options_runs_apart_from_the_rest(app, url, caplog):
    caplog.set_level(logging.INFO, "skiplock")
    gate = Gate()
    workers = [
        WorkerDefinition("busy", gate.handler),
        WorkerDefinition("shared", worker_name),
        WorkerDefinition("apart", worker_name, options={"concurrency": 4, "poll_interval": 10}),
    ]
    install(app, url, workers=workers, worker_options={"name": "web", "concurrency": 1})
    with TestClient(app):
        gate.hold(app, "busy")
        behind = get_skiplock(app).send("shared", None)
        assert (run(app, "apart"), behind.get().state) == ("apart", "ready")
        gate.open()
        assert behind.result(WAIT) == "web"
    assert "apart runs up to 4 jobs at a time from apart," in caplog.text
    assert "web runs up to 1 jobs at a time from busy, shared," in caplog.text


@pytest.mark.parametrize("chosen", [{"queues": ["a"]}, {"except_queues": ["b", "c"]}])
def test_worker_options_choose_the_queues_of_the_web_process(app, url, chosen):
    workers = [
        WorkerDefinition("a", echo),
        WorkerDefinition("b", echo),
        WorkerDefinition("c", echo, stop="last"),
    ]
    plugin = install(app, url, workers=workers, worker_options=chosen)
    with TestClient(app):
        left = get_skiplock(app).send("b", 1)
        assert (run(app, "a", 1), left.get().state, len(plugin.workers)) == (1, "ready", 1)


def test_a_batch_has_typed_data_and_every_jobs_metadata(app, url, jobs):
    seen = []

    def handler(batch: list[Job[Report]]) -> None:
        seen.append([(job.id, job.data, job.state, job.priority, job.attempt) for job in batch])

    handles = jobs.enqueue_many(jobs.prepare("batch", {"day": day}, priority=3) for day in "ab")
    install(app, url, workers=[WorkerDefinition("batch", handler, batch_size=5)])
    with TestClient(app):
        handles[0].result(WAIT)
    first, second = (handle.id for handle in handles)
    assert seen == [[(first, Report("a"), "running", 3, 1), (second, Report("b"), "running", 3, 1)]]


def test_factories_get_the_app_with_what_its_lifespan_set_or_yielded(url):
    @asynccontextmanager
    async def lifespan(app):
        app.state.url = url
        yield {"greeting": "hello", "url": "for requests only"}

    def plain(app):
        greeting = app.state.greeting
        return WorkerDefinition("plain", lambda job: greeting)

    async def awaited(app):
        loop = asyncio.get_running_loop()

        async def handler(job):
            return asyncio.get_running_loop() is loop

        return WorkerDefinition("async", handler)

    app = FastAPI(lifespan=lifespan)
    install(app, lambda app: app.state.url, workers=[plain, awaited])

    @app.get("/")
    def greet(request: Request):
        return request.state.greeting

    with TestClient(app) as client:
        assert (run(app, "plain"), run(app, "async")) == ("hello", True)
        assert client.get("/").json() == "hello"
    assert not hasattr(app.state, "greeting")


# Starting and stopping


@pytest.mark.parametrize("where", ["app", "earlier router", "later router"])
def test_services_are_there_before_the_first_job_and_after_the_last(url, jobs, where):
    log, gate = [], Gate()
    lifespan = logging_lifespan(log)

    def factory(app):
        services = app.state.services

        async def handler(job):
            services.append("job began")
            await gate.handler(job)
            services.append("job ended")

        return WorkerDefinition("slow", handler)

    app = FastAPI(lifespan=lifespan if where == "app" else None)
    if where == "earlier router":
        app.include_router(APIRouter(lifespan=lifespan))
    handlers = when_stopping(gate.open) | {"stopped": lambda app, event: log.append("closed")}
    install(app, url, workers=[factory], events=handlers)
    if where == "later router":
        app.include_router(APIRouter(lifespan=lifespan))
    with TestClient(app):
        handle = gate.hold(app, "slow")
    assert log == ["services up", "job began", "job ended", "services down", "closed"]
    assert jobs.get(handle.id).state == "completed"


def test_the_applications_lifespan_can_enqueue_at_both_ends(url, jobs):
    @asynccontextmanager
    async def lifespan(app):
        app.state.first = await get_skiplock(app).asend("echo", "up")
        yield
        await get_skiplock(app).asend("echo", "down")

    app = FastAPI(lifespan=lifespan)
    install(app, url, workers=[WorkerDefinition("echo", echo)])
    with TestClient(app):
        assert app.state.first.result(WAIT) == "up"
    assert [job.data for job in jobs.where(state="ready")] == ["down"]


@pytest.mark.parametrize("made", [False, True], ids=["url", "factory"])
def test_a_second_lifespan_works_with_its_own_services(url, made):
    rounds, stops, router = iter([1, 2]), [], Router()

    @asynccontextmanager
    async def lifespan(app):
        yield {"round": next(rounds)}

    @router.task
    def ping() -> str:
        return "pong"

    def factory(app):
        n = app.state.round
        options = {"queue_options": {"concurrency": n}, "schedule": DAILY}
        return WorkerDefinition("round", lambda job: n, **options)

    app = FastAPI(lifespan=lifespan)
    plugin = install(
        app,
        (lambda app: url) if made else url,
        routers=[router],
        workers=[factory],
        events={"stopped": lambda app, event: stops.append(event)},
    )
    for n in (1, 2):
        with TestClient(app):
            assert (run(app, "round"), ping.enqueue().result(WAIT)) == (n, "pong")
            jobs = get_skiplock(app)
        assert (plugin.workers, len(stops)) == ([], n)
        assert jobs.queue("round").settings().limits.concurrency == n  # This connects again.
        if n == 1:
            first = jobs
    assert (jobs is first) != made
    first.close()
    jobs.close()


def test_a_lifespan_within_another_leaves_the_workers_to_the_first(app, url):
    plugin = install(app, url, workers=[WorkerDefinition("echo", echo)])
    with TestClient(app):
        (worker,) = plugin.workers
        with TestClient(app):
            assert plugin.workers == [worker]
        assert run(app, "echo", 1) == 1
    assert worker.wait(0)


@pytest.mark.slow_except("sqlite")
@pytest.mark.parametrize("stop_on_close", [True, False])
@pytest.mark.parametrize("fault", ["lifespan", "factory", "schedule", "second worker"])
def test_a_failed_startup_leaves_nothing_behind(make_app, fault, stop_on_close):
    log, started, jobs = [], [], make_app()
    jobs.on(events.WorkerStarted, lambda event: started.append(event.worker))

    def check(place):
        if fault == place:
            raise RuntimeError(place)

    @asynccontextmanager
    async def lifespan(app):
        async with logging_lifespan(log)(app):
            check("lifespan")
            yield

    def factory(app):
        check("factory")
        provider = partial(check, "second worker")

        def handler(job, service=Inject(provider, scope="worker")): ...

        schedule = "never" if fault == "schedule" else DAILY
        return WorkerDefinition("second", handler, schedule=schedule)

    app = FastAPI(lifespan=lifespan)
    install(
        app,
        jobs,
        queues=[QueueDefinition("first", concurrency=1)],
        schedules=[ScheduleDefinition(DAILY, queue="first")],
        workers=[WorkerDefinition("first", echo, options={"concurrency": 1}), factory],
        events={"stopped": lambda app, event: log.append("closed")},
        stop_on_close=stop_on_close,
    )
    with pytest.raises((RuntimeError, InvalidOption), match=fault), TestClient(app):
        pass
    assert [worker.wait(0) for worker in started] == [True] * (fault == "second worker")
    jobs.close()
    assert log == ["services up", "services down", "closed"]
    # Each of these would be refused if the name were still taken.
    jobs.queue("first", concurrency=2)
    jobs.schedule("first", DAILY, jobs.prepare("first", None))
    jobs.handler("first")(echo)


def test_startup_fails_if_the_database_cannot_be_used_and_works_once_it_can(app, missing_database):
    url, create = missing_database
    install(app, {"url": url, "auto_migrate": False}, workers=[WorkerDefinition("echo", echo)])
    with pytest.raises(DatabaseUnavailable), TestClient(app):
        pass
    create()
    with pytest.raises(SchemaError), TestClient(app):
        pass
    with closing(Skiplock(url)) as other:
        other.migrate()
    with TestClient(app):
        assert run(app, "echo", 1) == 1


def test_without_start_nothing_connects_until_it_is_asked_to(app, missing_database):
    url, create = missing_database  # A connection would fail the startup.
    plugin = install(app, url, workers=[WorkerDefinition("a", echo)], start=False)
    with TestClient(app) as client:
        assert plugin.workers == []
        create()  # This fails if the plugin has created the database.
        client.portal.call(plugin.start)
        client.portal.call(plugin.start)
        (worker,) = plugin.workers
        assert run(app, "a", 1) == 1
    assert worker.wait(0)


def test_workers_can_be_stopped_and_started_within_a_lifespan(app, url):
    plugin = install(app, url, workers=[WorkerDefinition("echo", echo)])
    with TestClient(app) as client:
        (worker,) = plugin.workers
        client.portal.call(plugin.stop)
        assert worker.wait(0)
        client.portal.call(plugin.start)
        assert run(app, "echo", 1) == 1


def test_without_work_it_connects_but_runs_no_worker(app, url, sql, table):
    plugin = install(app, url, workers=[WorkerDefinition("echo", echo)], work=False)
    with TestClient(app):
        assert (plugin.workers, sql(f"SELECT count(*) FROM {table('job')}")[0][0]) == ([], 0)


def test_without_stop_on_close_workers_outlive_the_lifespan_until_stopped(app, url):
    stops = []
    plugin = install(
        app,
        url,
        workers=[WorkerDefinition("echo", echo)],
        events={"stopped": lambda app, event: stops.append(event)},
        stop_on_close=False,
    )

    async def main():
        async with app.router.lifespan_context(app):
            pass
        assert await (await get_skiplock(app).asend("echo", 1)).aresult(WAIT) == 1
        assert not stops
        await plugin.stop()

    asyncio.run(main())
    assert (plugin.workers, len(stops)) == ([], 1)


def test_stop_works_after_the_workers_event_loop_has_ended(app, url):
    plugin = install(app, url, workers=[WorkerDefinition("echo", echo)], stop_on_close=False)
    with TestClient(app):
        (worker,) = plugin.workers
    assert worker.wait(WAIT)
    asyncio.run(plugin.stop())
    get_skiplock(app).handler("echo")(echo)


@pytest.mark.parametrize(
    ("ours", "its"),
    [
        ({"stop_options": {"hurry": True, "grace": 1000}}, {}),
        ({"stop_options": {"grace": 0}, "worker_options": {"grace": 1000}}, {}),
        ({"stop_options": {"grace": 1000}}, {"stop": "hurry"}),
        ({"stop_options": {"grace": 1000}}, {"options": {"grace": 0}}),
    ],
)
def test_a_hurry_or_the_end_of_the_grace_hands_a_running_job_back(app, url, jobs, ours, its):
    gate = Gate()
    install(app, url, workers=[WorkerDefinition("slow", gate.handler, **its)], **ours)
    with TestClient(app):
        id = gate.hold(app, "slow").id
    assert (jobs.get(id).state, jobs.get(id).errors) == ("ready", [])


def test_a_worker_that_stops_last_serves_the_jobs_that_are_ending(app, url, jobs):
    gate = Gate()

    async def order(job):
        await gate.handler(job)
        return await (await jobs.asend("mail", "sent")).aresult(10)

    workers = [WorkerDefinition("mail", echo, stop="last"), WorkerDefinition("order", order)]
    plugin = install(app, url, workers=workers, events=when_stopping(gate.open))
    with TestClient(app):
        id, running = gate.hold(app, "order").id, plugin.workers
    assert jobs.handle(id).result(0) == "sent"
    assert [worker.wait(0) for worker in running] == [True, True]


def test_a_cancelled_shutdown_still_stops_every_worker(app, url):
    gate, stopping = Gate(), []
    workers = [WorkerDefinition("slow", gate.handler), WorkerDefinition("mail", echo, stop="last")]
    plugin = install(app, url, workers=workers, events=when_stopping(stopping.append))
    running = []

    async def serve():
        async with app.router.lifespan_context(app):
            running.extend(plugin.workers)
            await asyncio.to_thread(gate.hold, app, "slow")

    async def main():
        serving = asyncio.create_task(serve())
        await eventually(lambda: stopping)
        serving.cancel()
        gate.open()
        await asyncio.wait([serving])
        assert [worker.wait(0) for worker in running] == [True, True]

    asyncio.run(main())


# Events


def test_handlers_get_the_app_and_each_kind_of_event(app, url):
    heard, gate = [], Gate()

    def plain(key):
        return lambda app, event: heard.append((key, app, event))

    async def stopped(app, event):
        heard.append(("stopped", app, event))

    def of(wanted):
        return [event for key, _, event in heard if key == wanted]

    keys = "warning", "work_in_progress", "migration", "worker", "job"
    install(
        app,
        url,
        workers=[WorkerDefinition("slow", gate.handler)],
        worker_options={"except_queues": ["slwo"]},
        events={key: plain(key) for key in keys} | {"stopped": stopped},
    )
    with TestClient(app):
        id = gate.hold(app, "slow").id
        until(lambda: any(job.id == id for each in of("work_in_progress") for job in each.running))
        gate.open()
        assert not of("stopped")
    assert {each[1] for each in heard} == {app}
    assert of("migration")[:2] == [events.Migration(1, "started"), events.Migration(1, "completed")]
    assert "Did you mean 'slow'?" in of("warning")[0].message
    assert [type(each) for each in of("job")] == [events.Started, events.Completed]
    assert type(of("worker")[0]) is events.WorkerStarted
    assert heard[-1] == ("stopped", app, events.Closed())


@pytest.mark.slow_except("sqlite")
@pytest.mark.parametrize(
    ("its", "ours", "logged"),
    [(True, {}, True), (True, {"log_errors": False}, False), (False, {}, False)],
)
def test_errors_reach_their_handler_and_by_default_the_log(app, url, caplog, its, ours, logged):
    heard = []

    def service():
        yield
        raise OSError("stuck")

    def handler(job, service=Inject(service, scope="worker")): ...

    install(
        app,
        Skiplock(url, log_errors=its),
        workers=[WorkerDefinition("a", handler)],
        events={"error": lambda app, event: heard.append((app, str(event.exception)))},
        **ours,
    )
    with TestClient(app):
        pass
    assert heard == [(app, "stuck")]
    assert ("OSError: stuck" in caplog.text) == logged


def test_an_event_handler_that_raises_is_logged_and_harms_nothing(app, url, caplog):
    def plain(app, event):
        raise ValueError("plain")

    async def awaited(app, event):
        raise ValueError("async")

    handlers = {"migration": plain, "job": awaited, "worker": plain, "stopped": awaited}
    install(app, url, workers=[WorkerDefinition("a", echo)], events=handlers, log_errors=False)
    with TestClient(app):
        assert [run(app, "a", n) for n in (1, 2)] == [1, 2]
    logged = {
        (each.getMessage(), str(each.exc_info[1])) for each in caplog.records if each.exc_info
    }
    assert logged >= {
        ("A handler of the event Migration raised.", "plain"),
        ("A handler of the event Completed raised.", "async"),
        ("A handler of the event Closed raised.", "async"),
    }


# Mistakes


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"jobs": {"shema": "a"}}, "schema"),
        ({"jobs": 5}, "URL"),
        ({"queues": "email"}, "queues must be a list"),
        ({"schedules": [DAILY]}, "a list of ScheduleDefinition"),
        ({"workers": WorkerDefinition("a", echo)}, "a list of WorkerDefinition"),
        ({"events": {"eror": print}}, "error"),
        ({"events": {"error": "log"}}, "a function of the app and the event"),
        ({"stop_options": {"grace": "5s"}}, "grace must be"),
        ({"worker_options": {"max_jobs": 5}}, "skiplock worker"),
        ({"enabled": "false"}, "enabled must be"),
    ],
)
def test_install_refuses_a_mistake_and_can_then_be_called_properly(app, options, words):
    with pytest.raises((InvalidOption, InvalidURL), match=words):
        install(app, **{"jobs": "sqlite:///unused.db"} | options)
    install(app, "sqlite:///unused.db")


def test_install_takes_an_application_once_and_before_it_starts(app):
    with pytest.raises(InvalidOption, match="FastAPI or Starlette application"):
        install(APIRouter(), "sqlite:///unused.db")
    with TestClient(late := FastAPI()), pytest.raises(UsageError, match="already started"):
        install(late, "sqlite:///unused.db")
    install(app, "sqlite:///unused.db")
    with pytest.raises(UsageError, match="already installed"):
        install(app, "sqlite:///unused.db")


@pytest.mark.parametrize(
    ("define", "words"),
    [
        (lambda: QueueDefinition("a", concurency=1), "concurrency"),
        (lambda: ScheduleDefinition(DAILY, call=echo), "a call, such as"),
        (lambda: WorkerDefinition("a", lambda: None), "must take one argument"),
        (lambda: WorkerDefinition("a", echo, stop="never"), "stop must be"),
        (lambda: WorkerDefinition("a", echo, options={"queues": ["b"]}), "drop queues"),
        (lambda: WorkerDefinition("a", echo, queue_options={"retry": 3}), "retry must be"),
        (lambda: WorkerDefinition("a", echo, executor="process"), "child process"),
    ],
)
def test_a_wrong_definition_is_refused_where_it_is_made(define, words):
    with pytest.raises(InvalidOption, match=words):
        define()


@pytest.mark.slow_except("sqlite")
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"jobs": lambda app: None}, "returned None"),
        ({"workers": [lambda app: echo]}, "must be a WorkerDefinition"),
        ({"workers": [WorkerDefinition("a", echo)] * 2}, "takes every job of that queue"),
        ({"schedules": [ScheduleDefinition(DAILY)]}, "give it a call or a queue"),
        (
            {
                "schedules": [ScheduleDefinition(DAILY, queue="a", data={"day": 1})],
                "workers": [WorkerDefinition("a", report)],
            },
            "data that the handler of 'a' takes",
        ),
    ],
)
def test_a_mistake_that_shows_only_at_startup_fails_it(app, url, options, words):
    install(app, **{"jobs": url} | options)
    with pytest.raises((InvalidOption, UsageError), match=words), TestClient(app):
        pass
