"""What an enqueue adds to a request, in FastAPI and in Django.

Run as `python -m benchmarks.web`, on Python 3.12 or newer. Requests go straight to the ASGI or WSGI
application, so no socket adds its noise. Each view is timed with and without its enqueue, in turns.
"""

import asyncio
import json
import statistics
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from io import BytesIO

from benchmarks.databases import Servers
from benchmarks.scenarios import DATABASES
from skiplock import Skiplock
from tests.support.libraries import address
from tests.support.servers import execute

ROUNDS, EACH = 31, 100
TEXT = "x" * 100


async def added(request, path, each=EACH):
    """The median of the milliseconds that an enqueue adds."""

    async def milliseconds(query):
        began = time.perf_counter()
        for _ in range(each):
            await request(path, query)
        return (time.perf_counter() - began) / each * 1000

    pairs = [
        [await milliseconds(query) for query in ("enqueue=0", "enqueue=1")] for _ in range(ROUNDS)
    ]
    return statistics.median(with_it - without for without, with_it in pairs)


@asynccontextmanager
async def with_fastapi(url):
    import sqlalchemy
    from fastapi import FastAPI
    from sqlalchemy.orm import Session

    from skiplock.integrations.fastapi import install

    app, jobs = FastAPI(), Skiplock(url)
    install(app, jobs, work=False)
    plain = url.partition("?")[0].replace("mysql:", "mysql+pymysql:")
    engine = sqlalchemy.create_engine(plain.replace("postgresql:", "postgresql+psycopg:"))
    insert = sqlalchemy.text("INSERT INTO note VALUES ('a')")

    @jobs.task
    def noop(text: str) -> None: ...

    @app.get("/async")
    async def on_loop(enqueue: bool = False):
        if enqueue:
            await noop.aenqueue(TEXT)

    @app.get("/def")
    def on_thread(enqueue: bool = False):
        if enqueue:
            noop.enqueue(TEXT)

    @app.get("/session")
    def in_session(enqueue: bool = False):
        with Session(engine) as session, session.begin():
            session.execute(insert)
            if enqueue:
                noop.using(connection=session).enqueue(TEXT)

    async def send(message):
        assert message.get("status", 200) == 200

    async def request(path, query):
        scope = {"type": "http", "method": "GET", "path": path, "headers": []}
        await app(scope | {"query_string": query.encode()}, None, send)

    async with app.router.lifespan_context(app):
        yield request
    engine.dispose()


async def fastapi_rows(kind, url):
    async with with_fastapi(url) as request:
        return {
            "FastAPI, `async def`": await added(request, "/async"),
            "FastAPI, `def`": await added(request, "/def"),
            "FastAPI, in a session's transaction": await added(request, "/session"),
        }


async def django_rows(kind, url):
    import django
    from django.conf import settings
    from django.core.handlers.wsgi import WSGIHandler
    from django.core.management import call_command
    from django.db import connection, transaction
    from django.http import HttpResponse
    from django.urls import path

    entry = {name.upper(): value for name, value in address(url).items()}
    entry |= {"NAME": entry.pop("DATABASE"), "CONN_MAX_AGE": None}
    entry["ENGINE"] = f"django.db.backends.{kind.replace('sqlite', 'sqlite3')}"
    if kind == "sqlite":
        entry["OPTIONS"] = {"transaction_mode": "IMMEDIATE"}
    settings.configure(
        SECRET_KEY="benchmark",
        ALLOWED_HOSTS=["*"],
        ROOT_URLCONF=__name__,
        DATABASES={"default": entry},
        INSTALLED_APPS=["skiplock.integrations.django"],
        TASKS={"default": {"BACKEND": "skiplock.integrations.django.Backend"}},
    )
    django.setup()
    call_command("migrate", verbosity=0)
    from django.tasks import task

    from skiplock.integrations.django import jobs

    standard, typed = task(do_nothing), jobs.task(do_nothing)

    def alone(request):
        if request.GET["enqueue"] == "1":
            standard.enqueue(TEXT)
        return HttpResponse()

    def atomically(request, task):
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute("INSERT INTO note VALUES ('a')")
            if request.GET["enqueue"] == "1":
                task.enqueue(TEXT)
        return HttpResponse()

    global urlpatterns
    urlpatterns = [
        path("alone", alone),
        path("standard", atomically, {"task": standard}),
        path("typed", atomically, {"task": typed}),
    ]
    handler = WSGIHandler()

    async def request(path, query):
        environ = {"REQUEST_METHOD": "GET", "HTTP_HOST": "shop", "wsgi.input": BytesIO()}
        response = handler(environ | {"PATH_INFO": path, "QUERY_STRING": query}, lambda *_: None)
        assert response.status_code == 200
        response.close()

    rows = {
        "Django, `django.tasks`": await added(request, "/alone"),
        "Django, `django.tasks` in `atomic()`": await added(request, "/standard"),
        "Django, a typed task in `atomic()`": await added(request, "/typed"),
    }
    connection.close()
    connection.settings_dict["CONN_MAX_AGE"] = 0
    rows["Django, when the enqueue has to connect"] = await added(request, "/alone", 10)
    return rows


def do_nothing(text: str) -> None: ...


def measure(framework, kind, url):
    """In a process of its own, since Django's settings are made once."""
    if framework == "fastapi":
        return asyncio.run(fastapi_rows(kind, url))
    try:  # With no event loop, under which Django refuses to make queries.
        django_rows(kind, url).send(None)
    except StopIteration as finished:
        return finished.value


def main():
    table = {}
    with Servers(postgresql=None, mysql=None) as servers:
        for kind in DATABASES:
            for framework in ("fastapi", "django"):
                with servers.fresh(kind) as database:
                    execute(database.url, "CREATE TABLE note (text VARCHAR(9))")
                    if kind == "sqlite":  # As a worker leaves it.
                        execute(database.url, "PRAGMA journal_mode = WAL")
                    command = [sys.executable, "-m", __spec__.name, framework, kind, database.url]
                    for row, more in json.loads(subprocess.check_output(command)).items():
                        table.setdefault(row, []).append(more)
    print(f"| Milliseconds added | {' | '.join(DATABASES.values())} |\n|---|--:|--:|--:|")
    for row, figures in table.items():
        print(f"| {row} | {' | '.join(f'{each:.2f}' for each in figures)} |")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(*sys.argv[1:])))
    else:
        main()
