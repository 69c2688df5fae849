"""The examples: their own tests, and the shop under real web servers."""

import os
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

import django
import httpx2
import pytest

from tests.support.servers import execute, free_port
from tests.support.waiting import until

EXAMPLES = Path(__file__).parents[2] / "examples"
LEFTOVERS = shutil.ignore_patterns("*.db", "*.db-*", "__pycache__", ".*")
SETTINGS = ("SKIPLOCK_", "DATABASE_URL", "SHOP_", "SENTRY_", "FLASK_", "DJANGO_", "PYTEST_")

SERVERS = {
    "uvicorn": "uvicorn --workers 2 --host 127.0.0.1 --port {port} {app}",
    "gunicorn": "gunicorn --preload -k uvicorn_worker.UvicornWorker -w 2 -b 127.0.0.1:{port} {app}",
}
CUSTOMERS = ("a@example.com", "b@example.com", "c@example.com")
ORDERS_EACH = 6

# The shop, with charges that stay in their transactions until their worker is told to stop.
HELD_SHOP = """
import threading
from sqlalchemy.event import listens_for
from shop.database import Charge
from shop.main import app, jobs
from skiplock import current_job, events

stopping = threading.Event()
jobs.on(events.WorkerStopping, lambda event: stopping.set())

@listens_for(Charge, "after_insert")
def hold(*_):
    open(f"held-{current_job().id}", "x").close()
    assert stopping.wait(60)
"""

needs_django_6 = pytest.mark.skipif(django.VERSION < (6, 1), reason="the site needs Django 6.1")


class Example:
    """A copy of an example, and the commands that are run in it."""

    def __init__(self, name, tmp_path, **variables):
        self.folder = shutil.copytree(EXAMPLES / name, tmp_path / name, ignore=LEFTOVERS)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(SETTINGS)}
        self.environment = inherited | {"HOME": str(tmp_path), **variables}
        self.log = tmp_path / "server.log"

    def run(self, *arguments):
        ran = subprocess.run(
            [sys.executable, *arguments],
            cwd=self.folder,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=90,
        )
        assert ran.returncode == 0, ran.stdout
        return ran.stdout

    @contextmanager
    def serving(self, server, app):
        """Yield a client once both processes are up. Then send SIGTERM, and expect a clean exit."""
        port = free_port()
        with self.log.open("w") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", *SERVERS[server].format(port=port, app=app).split()],
                cwd=self.folder,
                env=self.environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            until(lambda: self.logged("Application startup complete") == 2, timeout=60)
            address = f"http://127.0.0.1:{port}"
            with httpx2.Client(base_url=address, timeout=30, trust_env=False) as client:
                yield client
            process.terminate()
            assert process.wait(60) == 0
            assert self.logged("Application shutdown complete") == 2
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            print(self.log.read_text())

    def logged(self, words):
        log = self.log.read_text()
        assert "Traceback" not in log
        return log.count(words)


@pytest.fixture
def shop(url, tmp_path):
    address = url.replace("postgresql://", "postgresql+psycopg://")
    address = address.replace("mysql://", "mysql+pymysql://")
    address = address.replace("ssl-mode=disabled", "ssl_disabled=true")
    example = Example("shop", tmp_path, DATABASE_URL=address)
    example.run("-m", "alembic", "upgrade", "head")
    return example


def place_orders(client):
    for customer in CUSTOMERS * ORDERS_EACH:
        client.post("/orders", json={"customer": customer, "cents": 100}).raise_for_status()


def most_at_once(found):
    return max(
        sum(o.group == job.group and o.started_at <= job.started_at < o.finished_at for o in found)
        for job in found
    )


def assert_each_order_was_charged_once(jobs, sql):
    orders = sql("SELECT id FROM orders ORDER BY id")
    assert len(orders) == len(CUSTOMERS) * ORDERS_EACH
    assert sql("SELECT order_id FROM charges ORDER BY order_id") == orders
    found = [*jobs.where(queue="billing"), *jobs.where(queue="email")]
    assert Counter((job.task, job.state, job.attempt) for job in found) == {
        ("charge", "completed", 1): len(orders),
        ("send_email", "completed", 1): 2 * len(orders),
    }
    assert most_at_once([job for job in found if job.task == "charge"]) <= 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shop", "flask_app"])
def test_an_example_passes_its_own_tests(name, tmp_path):
    example = Example(name, tmp_path)
    example.run("-m", "pytest", f"--basetemp={tmp_path / 'pytest'}")
    assert not list(example.folder.rglob("*.db")), "The tests reached the real database."


@pytest.mark.slow
def test_the_shops_next_revision_has_only_its_own_change(shop):
    with (shop.folder / "shop/database.py").open("a") as models:
        models.write("    carrier: Mapped[int | None]\n")

    shop.run("-m", "alembic", "revision", "--autogenerate", "--rev-id=next", "--message=carrier")

    revision = (shop.folder / "migrations/versions/next_carrier.py").read_text()
    assert re.findall(r"op\.(\w+)", revision) == ["add_column", "drop_column"]
    assert "skiplock_version" in shop.run("-m", "alembic", "upgrade", "head", "--sql")


def stop_amid_charges(server, shop, jobs, sql):
    (shop.folder / "held_shop.py").write_text(HELD_SHOP)

    def held():
        return [int(path.name.removeprefix("held-")) for path in shop.folder.glob("held-*")]

    # On SQLite, one charge has the write lock, and nothing else can be stored while it does.
    at_once = 1 if jobs.url.startswith("sqlite") else 2 * len(CUSTOMERS)
    with shop.serving(server, "held_shop:app") as client:
        assert client.get("/shipping", params={"grams": 2500}).json() == {"cents": 690}
        jobs.queue("billing").pause()
        place_orders(client)
        jobs.queue("billing").resume()
        until(lambda: len(held()) >= at_once)
        running = Counter(job.group for job in jobs.where(task="charge", state="running"))
        assert max(running.values()) <= 2

    assert jobs.where(state="running").count() == 0
    assert {job.id for job in jobs.where(task="charge", state="completed")} == set(held())
    assert sql("SELECT COUNT(*) FROM charges") == [(len(held()),)]


@pytest.mark.slow
@pytest.mark.only("sqlite")
def test_uvicorn_lets_charges_end_and_a_worker_does_the_rest(shop, make_app, sql):
    jobs = make_app(auto_migrate=False)
    stop_amid_charges("uvicorn", shop, jobs, sql)

    shop.run("-m", "skiplock", "worker", "shop.main:app", "--until-idle")

    assert_each_order_was_charged_once(jobs, sql)


@pytest.mark.slow
@pytest.mark.only("postgresql", "mysql")
def test_gunicorn_lets_charges_end_and_a_restart_does_the_rest(shop, make_app, sql):
    jobs = make_app(auto_migrate=False)
    stop_amid_charges("gunicorn", shop, jobs, sql)

    with shop.serving("gunicorn", "shop.main:app"):
        until(lambda: not jobs.where(state=["blocked", "ready", "running"]).count())

    assert_each_order_was_charged_once(jobs, sql)


@pytest.mark.slow
@pytest.mark.only("sqlite")
def test_in_production_only_the_worker_runs_jobs(shop, make_app, sql):
    jobs = make_app(auto_migrate=False)
    shop.environment["SHOP_ENV"] = "production"
    with shop.serving("gunicorn", "shop.main:app") as client:
        place_orders(client)
    assert {job.state for job in jobs.where()} == {"ready"}

    shop.run("-m", "skiplock", "worker", "shop.main:app", "--until-idle")

    assert_each_order_was_charged_once(jobs, sql)


@pytest.mark.slow
def test_a_stream_of_updates_resumes_after_the_servers_restart(shop):
    def events(client, **headers):
        return client.stream("GET", "/orders/1/delivery/events", headers=headers)

    with shop.serving("uvicorn", "shop.main:app") as client:
        client.post("/orders", json={"customer": CUSTOMERS[0], "cents": 100}).raise_for_status()
        client.post("/orders/1/delivery").raise_for_status()
        with events(client) as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            seen = list(islice(response.iter_lines(), 3))
    assert seen[1:] == ["event: value", 'data: "Packing"']

    with shop.serving("uvicorn", "shop.main:app") as client:
        with events(client, **{"Last-Event-ID": "nonsense"}) as response:
            assert response.status_code == 422
        with events(client, **{"Last-Event-ID": seen[0].removeprefix("id: ")}) as response:
            data = (line for line in response.iter_lines() if line.startswith("data"))
            assert next(data) == 'data: "On its way"'
            client.post("/orders/1/signature", json={"name": "Ann"}).raise_for_status()
            assert list(data) == ['data: "Signed for by Ann"']


@pytest.mark.slow
def test_a_worker_gives_the_flask_app_its_context(tmp_path):
    example = Example("flask_app", tmp_path)
    client = "from app import app; client = app.test_client()"
    example.run("-c", f"{client}; client.post('/greetings', data={{'name': 'world'}})")

    example.run("-m", "skiplock", "worker", "app", "--until-idle")

    shown = example.run("-c", f"{client}; print(client.get('/greetings/1').text)")
    assert "Hello world, from Example." in shown


@needs_django_6
def test_the_django_site_passes_its_own_tests(tmp_path):
    output = Example("django_site", tmp_path).run("-W", "error", "manage.py", "test")
    assert "Ran 0 tests" not in output


@needs_django_6
def test_the_django_site_migrates_and_works(tmp_path):
    site = Example("django_site", tmp_path)
    browser = "from django.test import Client; client = Client(SERVER_NAME='localhost')"

    def show(expression):
        return site.run("manage.py", "shell", "-v0", "-c", f"{browser}; print({expression})")

    site.run("manage.py", "migrate")
    status = show("client.post('/join', {'email': 'a@example.com'}).json()['welcome']").strip()

    assert "Subject: Welcome" in site.run("manage.py", "skiplock_worker", "--until-idle")

    assert "SUCCESSFUL" in show(f"client.get({status!r}).text")
    assert execute(f"sqlite:///{site.folder}/club.db", "SELECT credit FROM club_member") == [(5,)]
