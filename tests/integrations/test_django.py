"""Skiplock in a Django project, which runs in processes of its own."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import django
import pytest

from skiplock.db.url import parse_url
from skiplock.integrations.django.databases import url_for
from skiplock.monitor import Query
from skiplock.store.migrate import MIGRATIONS
from tests.support.libraries import address

needs_tasks = pytest.mark.skipif(django.VERSION < (6,), reason="django.tasks came with Django 6")

PROJECT = Path(__file__).parents[1] / "support/django_project"


class Project:
    def __init__(self, folder, kind, url):
        self.folder = shutil.copytree(PROJECT, folder / "site")
        self.database = {name.upper(): value for name, value in address(url).items()}
        self.database |= {
            "NAME": self.database.pop("DATABASE"),
            "ENGINE": f"django.db.backends.{kind.replace('sqlite', 'sqlite3')}",
            "OPTIONS": {"transaction_mode": "IMMEDIATE"} if kind == "sqlite" else {},
        }
        self.settings = {"DATABASES": {"default": self.database}}

    def start(self, *arguments, program="manage.py"):
        return subprocess.Popen(
            [sys.executable, *program.split(), *arguments],
            cwd=self.folder,
            env=os.environ | {"SETTINGS": json.dumps(self.settings)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def manage(self, *arguments, status=0, **how):
        with self.start(*arguments, **how) as process:
            try:
                output = process.communicate(timeout=100)[0]
            finally:
                process.kill()
        assert process.returncode == status, output
        return output

    def run(self, code):
        """Run code after the migrations, and return the value of its last line."""
        *lines, last = [line.strip() for line in code.strip().splitlines()]
        script = [
            "import json; from django.core.management import call_command",
            "call_command('migrate', verbosity=0)",
            "from shop import tasks; from shop.models import Note",
            "from skiplock.integrations.django import jobs",
            *lines,
            f"print(json.dumps({last}))",
        ]
        return json.loads(self.manage("shell", "-c", "\n".join(script)).splitlines()[-1])


@pytest.fixture
def project(kind, url, tmp_path):
    if kind == "mysql" and not find_spec("MySQLdb"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Django needs mysqlclient.")
    return Project(tmp_path, kind, url)


@pytest.fixture(
    params=[
        pytest.param("django.tasks", marks=needs_tasks),
        pytest.param("django_tasks", marks=pytest.mark.slow),
    ]
)
def tasks_api(request, project):
    project.settings["TASKS_API"] = request.param


def test_it_works_under_djangos_test_runner(project):
    output = project.manage("test", "shop.cases_typed", "--noinput")
    assert int(re.search(r"Ran (\d+) tests", output)[1]) >= 13


@pytest.mark.usefixtures("tasks_api")
def test_the_tasks_backend_works_under_djangos_test_runner(project):
    output = project.manage("test", "shop.cases_standard", "--noinput")
    assert int(re.search(r"Ran (\d+) tests", output)[1]) >= 23


@needs_tasks
@pytest.mark.only("sqlite")
def test_djangos_tasks_and_the_backports_run_side_by_side(project):
    (project.folder / "both.py").write_text(
        "import django.tasks, django_tasks\n"
        "@django.tasks.task(takes_context=True)\n"
        "def new(context): return type(context).__module__\n"
        "@django_tasks.task(takes_context=True)\n"
        "def old(context): return type(context).__module__\n"
    )
    ids = project.run("import both\n[both.new.enqueue().id, both.old.enqueue().id]")
    values, heard, errors = project.run(f"""
        import django.tasks, django_tasks.signals, pytest; apis = django.tasks, django_tasks
        heard = [], []
        hear = [lambda task_result, to=to, **_: to.append(task_result) for to in heard]
        [api.signals.task_finished.connect(each) for api, each in zip(apis, hear)]
        jobs.worker().run(until_idle=True); backends = [api.default_task_backend for api in apis]
        values = [each.get_result(id).return_value for each, id in zip(backends, {ids})]
        errors = [pytest.raises(Exception, each.get_result, "1").type for each in backends]
        kinds = [[type(result).__module__ for result in results] for results in heard]
        [values, kinds, [each.__module__ for each in errors]]
    """)
    assert values == ["django.tasks.base", "django_tasks.base"]
    assert heard == [["django.tasks.base"], ["django_tasks.base"]]
    assert errors == ["django.tasks.exceptions", "django_tasks.exceptions"]


@pytest.mark.slow_except("sqlite")
def test_durable_functions_work_under_djangos_test_runner(project):
    output = project.manage("test", "shop.cases_durable", "--noinput")
    assert int(re.search(r"Ran (\d+) tests", output)[1]) >= 7


@pytest.mark.slow
def test_a_worker_runs_durable_functions_whose_steps_use_the_orm(project):
    notes, errors, days = project.run("""
        from django.db import transaction; from shop import durable
        durable.book_together.enqueue(["a!", "b"]); refused = durable.call_in_atomic.enqueue(True)
        waiting = durable.fulfil.enqueue(1)
        def approve(keep): durable.approved.send(1, "yes"); transaction.set_rollback(not keep)
        transaction.atomic(approve)(False); jobs.worker(concurrency=1).run(until_idle=True)
        def days(): return (waiting.get().run_at - waiting.get().created_at).days
        before = days()
        transaction.atomic(approve)(True); jobs.worker(concurrency=1).run(until_idle=True)
        texts = sorted(Note.objects.values_list("text", flat=True))
        [texts, [error.message for error in refused.get().errors], [before, days()]]
    """)
    assert notes == ["a!", "a!", "async", "b", "b", "plain"]
    assert ["cannot be inside atomic()" in error for error in errors] == [True]
    assert days == [3, 1]  # It waits for its signal's timeout, and then for its sleep.


@pytest.mark.slow
@pytest.mark.only("postgresql")
@pytest.mark.parametrize("age", [0, 60])
def test_a_step_keeps_its_functions_connection_or_closes_its_own(project, age):
    project.database["CONN_MAX_AGE"] = age
    inline, elsewhere, counts = project.run("""
        from shop import durable
        def drain(): (w := jobs.worker(concurrency=1)).run(until_idle=True); return w.counts
        Note.objects.bulk_create([Note(text=text) for text in "abc"])
        durable.copy_each.enqueue(); counts = drain()
        inline = [len(tasks.backends), len(set(tasks.backends)), tasks.backends[0].closed]
        tasks.backends.clear()
        durable.step_on_a_thread.enqueue(); durable.step_on_the_loop.enqueue()
        durable.reconnect.enqueue(); durable.areconnect.enqueue(); counts += drain()
        [inline, [each.closed for each in tasks.backends], counts]
    """)
    assert (inline, elsewhere, counts) == ([3, 1, age == 0], [True, True], {"completed": 5})


@pytest.mark.slow
@pytest.mark.only("postgresql")
def test_it_works_in_parallel_and_with_migrations_off(project):
    project.database["TEST"] = {"MIGRATE": False}
    assert "OK" in project.manage("test", "shop.cases_typed", "--noinput", "--parallel=2")


@pytest.mark.only("sqlite")
def test_the_kit_works_with_pytest_django_and_never_on_the_real_database(project):
    (project.folder / "test_it.py").write_text(
        "from shop import tasks\n"
        "def test_it(skiplock_kit):\n"
        "    handle = tasks.note.enqueue('a')\n"
        "    skiplock_kit.drain()\n"
        "    assert handle.result(0) == 1\n"
    )
    assert "1 passed" in project.manage("--ds=settings", program="-m pytest")
    code = "from skiplock.testing import Kit; from shop.tasks import jobs; Kit(jobs).__enter__()"
    assert "not a test database" in project.manage("shell", "-c", code, status=1)


def test_migrate_makes_the_tables_and_can_drop_them(project):
    script, kept, refusals = project.run("""
        import io, pytest
        script = call_command("sqlmigrate", "skiplock", "0001", stdout=io.StringIO())
        tasks.note.enqueue("a"); call_command("flush", interactive=False)
        kept = [job.task for job in jobs.where()]
        call_command("migrate", "skiplock", "zero")
        with pytest.raises(Exception) as enqueue: tasks.note.enqueue("a")
        with pytest.raises(Exception) as worker: call_command("skiplock_worker")
        [script, kept, [each.exconly() for each in (enqueue, worker)]]
    """)
    assert ("CREATE TABLE" in script, kept) == (True, ["note"])
    assert re.search("SchemaError: .*manage.py migrate", refusals[0])
    assert re.search("CommandError: .*manage.py migrate", refusals[1])


def test_each_migration_of_the_store_has_one_of_djangos():
    ours = Path(find_spec("skiplock.integrations.django").origin).with_name("migrations")
    upgrades = [path for path in ours.glob("0*.py") if "Upgrade(" in path.read_text()]
    assert len(upgrades) == len(list(MIGRATIONS.glob("sqlite/*.sql")))


@pytest.mark.slow_except("postgresql")
def test_a_worker_runs_jobs_on_its_loop_and_threads_and_in_a_child(project):
    assert project.run("""
        tasks.anote.enqueue("a"); tasks.in_a_child.enqueue()
        call_command("skiplock_worker", until_idle=True)
        sorted(Note.objects.values_list("text", flat=True))
    """) == ["Hello a", "a", "child"]


@pytest.mark.slow
@pytest.mark.only("sqlite")
def test_the_command_runs_several_processes_and_drains_on_sigterm(project, sql):
    project.run(
        "[tasks.in_a_child.enqueue().id, tasks.wait_for_input.using(queue='q').enqueue().id]"
    )
    log = project.manage("skiplock_worker", "--until-idle", "-p", "2", "-q", "default")
    assert log.count("completed") == 1
    with project.start("skiplock_worker", "-q", "q", "-c", "2") as worker:
        assert "began\n" in worker.stdout
        worker.send_signal(signal.SIGTERM)
        assert any("Stopping" in line for line in worker.stdout)
        worker.communicate("\n")
    assert worker.returncode == 0
    assert sorted(sql("SELECT text FROM shop_note")) == [("child",), ("waited",)]


@pytest.mark.slow
@pytest.mark.only("postgresql")
@pytest.mark.parametrize(
    ("age", "task", "opened", "left_open"),
    [(0, "keep", 3, 0), (60, "keep", 1, 1), (60, "akeep", 3, 0)],
)
def test_connections_are_tidied_as_around_a_request(project, age, task, opened, left_open):
    project.database["CONN_MAX_AGE"] = age
    assert project.run(f"""
        tasks.break_connection.enqueue()
        jobs.enqueue_many([tasks.{task}_connection.prepare()] * 3)
        call_command("skiplock_worker", until_idle=True, concurrency=1)
        [len(set(tasks.backends)), sum(not each.closed for each in set(tasks.backends))]
    """) == [opened, left_open]


@pytest.mark.only("postgresql")
def test_a_transaction_inside_another_counts_only_if_that_commits(project):
    assert project.run("""
        from contextlib import contextmanager; from django.db import transaction
        from skiplock import Retry, Transaction, events
        jobs.middleware(transaction.atomic)
        jobs.middleware(contextmanager(lambda: map(int, "1x")))  # Raises after the handler.
        write = lambda db=Transaction(): Note.objects.create(text="x") and None
        handle = jobs.task(write, name="write", retry=Retry(attempts=1)).enqueue()
        (worker := jobs.worker()).run(until_idle=True)
        [worker.counts, handle.get().state, Note.objects.count()]
    """) == [{"failed": 1}, "failed", 0]


@pytest.mark.slow
@pytest.mark.only("postgresql")
def test_event_handlers_get_a_new_connection_after_losing_one(project):
    assert project.run("""
        from skiplock import events; counts = []
        jobs.on(events.WorkerStarted, lambda event: tasks.break_connection())
        jobs.on(events.WorkerStopped, lambda event: counts.append(Note.objects.count()))
        jobs.worker().run(until_idle=True)
        counts
    """) == [0]


@pytest.mark.usefixtures("tasks_api")
@pytest.mark.only("postgresql")
def test_a_worker_finds_djangos_tasks_wherever_they_are(project):
    ids = project.run("""
        from shop import elsewhere, standard
        queued = elsewhere.immediate.using(backend="default")
        [each.enqueue().id for each in (elsewhere.hidden, queued, standard.in_a_child)]
    """)
    project.manage("skiplock_worker", "--until-idle")
    values = project.run(f"""
        from shop.api import default_task_backend as backend
        [each.return_value for each in map(backend.get_result, {ids})]
    """)
    assert values[:2] == ["found", "queued after all"]
    assert isinstance(values[2], int)


@pytest.mark.usefixtures("tasks_api")
@pytest.mark.only("sqlite")
def test_a_secret_argument_is_hidden_and_a_jobs_log_is_its_own(project, monitor):
    assert project.run("""
        from shop.api import signals; from shop.standard import sign_in
        signals.task_started.connect(lambda **_: None, weak=False)
        result = sign_in.enqueue("ann", "s3cr3t-word")
        jobs.worker().run(until_idle=True); result.refresh()
        [result.args, result.errors[0].traceback.splitlines()[-1]]
    """) == [["ann", "s3cr3t-word"], "shop.standard.Declined: [hidden] is wrong"]
    page = monitor.job(1, whole=True)
    assert [line.text for run in page.job.logs for line in run.lines] == ["trying [hidden]"]
    assert "s3cr3t" not in repr([page, monitor.page(Query()), monitor.failures(None, None)])


@pytest.mark.usefixtures("tasks_api")
@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    ("task", "steps"),
    [
        ("in_a_child", "connect(); worker = jobs.worker()"),
        ("acount", "worker = jobs.worker(); connect()"),
    ],
    ids=["before the worker", "after it"],
)
def test_a_receiver_hears_of_completions_whenever_it_was_connected(project, task, steps):
    assert project.run(f"""
        from shop import api, standard
        heard = []; hear = lambda task_result, **_: heard.append(task_result.status)
        connect = lambda: api.signals.task_finished.connect(hear)
        {steps}
        standard.{task}.enqueue(); worker.run(until_idle=True)
        heard
    """) == ["SUCCESSFUL"]


@pytest.mark.slow
@pytest.mark.only("sqlite")
def test_settings_choose_the_database_and_are_checked(project, tmp_path, sql):
    other = project.database | {"NAME": str(tmp_path / "other.db")}
    project.settings["DATABASES"] = {"default": other, "jobs": project.database}
    project.settings["SKIPLOCK"] = {"DATABASE": "jobs", "PREFIX": "x_"}
    project.database["OPTIONS"] = {}
    assert "transaction_mode" in project.manage("migrate", "--database=jobs")
    project.run("tasks.note.enqueue('a').id")
    assert sql("SELECT task FROM skiplock_x_job") == [("note",)]
    project.settings["SKIPLOCK"] = {"DATABASE": "jobs"}
    assert "migrate --database jobs" in project.manage("skiplock_worker", status=1)
    project.manage("migrate", "--database=jobs")
    assert sql("SELECT task FROM skiplock_job") == []
    project.settings["TASKS"] = {
        "default": {"BACKEND": "django.tasks.backends.dummy.DummyBackend", "QUEUES": []}
    }
    project.manage("check")
    project.settings["SKIPLOCK"] = {"DATABSE": "jobs"}
    assert "Did you mean 'DATABASE'" in project.manage("check", status=1)


ENTRY = {"NAME": "a/b c", "USER": "ann@x", "PASSWORD": "p@:/?#% +", "HOST": "", "PORT": ""}
WHO = {"user": "ann@x", "password": "p@:/?#% +"}


@pytest.mark.parametrize(
    ("database", "entry", "params"),
    [
        (
            "postgresql",
            {"HOST": "::1", "PORT": 5433, "OPTIONS": {"sslmode": "verify-full", "pool": True}},
            {"dbname": "a/b c", "host": "::1", "port": "5433", "sslmode": "verify-full"},
        ),
        (
            "postgresql",
            {"NAME": "", "OPTIONS": {"service": "s", "assume_role": "a b", "options": "-c x=1"}},
            {"service": "s", "options": r"-c x=1 -c role=a\ b"},
        ),
        (
            "mysql",
            {"HOST": "/run/my.sock", "OPTIONS": {"init_command": "SET x = 1", "charset": "utf8"}},
            {"database": "a/b c", "unix_socket": "/run/my.sock"},
        ),
        (
            "mysql",
            {"NAME": "", "OPTIONS": {"read_default_file": "my.cnf", "ssl": {"ca": "ca.pem"}}},
            {"read_default_file": "my.cnf", "ssl_ca": "ca.pem"} | {"ssl_mode": "VERIFY_IDENTITY"},
        ),
    ],
)
def test_a_worker_connects_as_the_databases_entry_says(database, entry, params):
    assert parse_url(url_for(database, ENTRY | entry)).params == WHO | params


@pytest.mark.usefixtures("tasks_api")
@pytest.mark.only("postgresql")
def test_a_queue_can_be_on_pgmq_and_its_result_ids_are_its_own(project):
    (project.folder / "shop/tasks.py").write_text(
        "from skiplock.integrations.django import jobs\njobs.queue('billing', source='pgmq')\n"
    )
    [first, second], messages = project.run(
        """
        from django.db import connection; from shop.standard import add
        sent = [add.enqueue(1), add.using(queue_name="billing").enqueue(2)]
        jobs.worker().run(until_idle=True)
        cursor = connection.cursor(); cursor.execute("SELECT msg_id FROM pgmq.a_billing")
        found = [(each.id[:2], add.get_result(each.id).return_value["sum"]) for each in sent]
        [found, cursor.fetchall()]
        """
    )
    assert (first, second, messages) == (["1-", 1], ["1-", 2], [[1]])


@pytest.mark.only("sqlite")
def test_a_call_that_is_pushed_in_an_atomic_block_shares_its_fate_alone(project):
    stored = project.run(
        """
        from django.db import transaction
        sink = jobs.sink(batch_size=2).__enter__(); sink.push(jobs.prepare("q", "before"))
        def row(n): sink.push(jobs.prepare("q", n)); transaction.set_rollback(n == 1)
        push = transaction.atomic(row)
        push(0); push(1); push(2); sink.__exit__()
        [job.data for job in jobs.where()]
        """
    )
    assert stored == [0, 2, "before"]


@pytest.mark.usefixtures("tasks_api")
@pytest.mark.only("sqlite")
def test_a_django_task_continues_as_a_workflow(project):
    results = project.run(
        """
        from shop.standard import sums
        result = sums.enqueue(2); jobs.worker().run(until_idle=True); result.refresh()
        [each["sum"] for each in result.return_value]
        """
    )
    assert results == [1, 2]
