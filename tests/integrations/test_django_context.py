"""A job in a Django project gets what its caller propagates, and nothing from another job."""

import django
import pytest

from tests.integrations.test_django import project  # noqa: F401

# ruff: noqa: F811

CLEAN = ["set up", None, None, True, False, 0]


def keep_connections(project, how):
    if how == "pool":
        project.database["OPTIONS"]["pool"] = {"min_size": 1, "max_size": 2}
    project.database["CONN_MAX_AGE"] = 60 if how == "persistent" else 0


@pytest.mark.slow
@pytest.mark.parametrize("how", ["persistent", "pool"])
def test_no_job_inherits_the_state_of_a_connection(project, kind, how):
    keep_connections(project, how if kind == "postgresql" else how.replace("pool", "closed"))
    if kind == "mysql":
        project.database["OPTIONS"]["init_command"] = "SET @from_options = 1"
    findings, counts = project.run("""
        from django.db import connection; connection.close(); from shop import sessions as s
        hows = ["", "", "atomic", "autocommit", "begin", "close", "sever", ""]
        each = s.plain, s.asynchronous, s.with_own_loop, s.in_a_step
        [task.enqueue(how) for task in each for how in hows]
        [jobs.send("batches", how) for how in hows]; connection.close()
        (worker := jobs.worker(concurrency=1)).run(until_idle=True)
        [s.findings, worker.counts]
    """)
    counts.pop("handed back", None)  # A job that was claimed ahead may wait too long for its slot.
    assert counts == {"completed": 40}
    assert [state for state, _ in findings] == [CLEAN] * 40


@pytest.mark.slow
@pytest.mark.only("postgresql", "mysql")
def test_a_reset_keeps_the_connection_and_a_job_with_no_query_needs_none(project):
    keep_connections(project, "persistent")
    project.database["OPTIONS"] |= (
        {"init_command": "SET @from_options = 1"} if "mysql" in project.database["ENGINE"] else {}
    )
    sessions, set_up_by = project.run("""
        from shop import sessions as s
        s.plain.enqueue(""); [s.idle.enqueue() for _ in range(20)]; s.plain.enqueue("")
        jobs.worker(concurrency=1).run(until_idle=True)
        [[session for _, session in s.findings], s.set_up_by]
    """)
    assert (len(sessions), len(set(sessions))) == (2, 1)
    assert set_up_by == ["plain"] * 3  # One connect, and a reset after each of the two jobs.


@pytest.mark.slow
@pytest.mark.only("postgresql")
def test_a_transaction_has_the_connection_that_middleware_set_up(project):
    code = """
        from shop import sessions
        handle = sessions.atomic.enqueue(); jobs.worker().run(until_idle=True)
        handle.result(0)
    """
    assert project.run(code) == "kept"


@pytest.mark.slow
@pytest.mark.only("postgresql")
def test_a_kept_connection_is_not_set_up_with_the_last_jobs_context(project):
    keep_connections(project, "persistent")
    assert project.run("""
        from shop import sessions
        handles = [sessions.as_tenant.enqueue(name) for name in ("acme", None)]
        jobs.worker(concurrency=1).run(until_idle=True)
        [handle.result(0) for handle in handles]
    """) == [None, None]


@pytest.mark.only("sqlite")
def test_an_async_job_keeps_its_thread_whoever_started_the_worker(project):
    threads = project.run("""
        import asyncio; from asgiref.sync import async_to_sync; from shop import sessions
        handle = sessions.query_threads.enqueue()
        async_to_sync(asyncio.to_thread)(jobs.worker().run, until_idle=True)
        handle.result(0)
    """)
    assert len(set(threads)) == 1


@pytest.mark.slow
@pytest.mark.only("postgresql")
def test_a_job_that_is_cancelled_twice_returns_its_connection_to_the_pool(project):
    keep_connections(project, "pool")
    stats = project.run("""
        import time; from django.db import connection; from shop import sessions; import skiplock
        sessions.cancelled_twice.using(retry=skiplock.Retry(attempts=1)).enqueue()
        connection.close(); jobs.worker().run(until_idle=True); time.sleep(1.5)
        connection.pool.get_stats()
    """)
    assert stats["pool_available"] == stats["pool_size"]


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("mistake", ["block_the_loop", "push_as_the_sink_closes"])
def test_async_code_cannot_enqueue_without_its_context_or_into_a_closed_sink(project, mistake):
    assert not project.run(f"""
        from asgiref.sync import async_to_sync; from shop import pushing
        async_to_sync(pushing.{mistake})()
        jobs.where().count()
    """)


@pytest.fixture
def tenants(project):
    shared = ["django_tenants", "django.contrib.contenttypes", "customers"]
    shared += ["skiplock.integrations.django"]
    project.database["ENGINE"] = "django_tenants.postgresql_backend"
    project.settings |= {
        "INSTALLED_APPS": [*shared, "shop"],
        "SHARED_APPS": shared,
        "TENANT_APPS": ["shop"],
        "TENANT_MODEL": "customers.Customer",
        "TENANT_DOMAIN_MODEL": "customers.Domain",
        "DATABASE_ROUTERS": ["django_tenants.routers.TenantSyncRouter"],
        "MIDDLEWARE": ["django_tenants.middleware.main.TenantMainMiddleware"],
        "ROOT_URLCONF": "customers.urls",
        "ALLOWED_HOSTS": ["*"],
        "PROPAGATES": False,
        "TASKS_API": "django.tasks" if django.VERSION >= (6,) else "django_tasks",
    }
    project.manage("makemigrations", "customers")
    return project


CREATE = """
        from customers import tasks; from customers.models import Customer, Domain
        new = lambda schema: Customer.objects.create(schema_name=schema)
        Domain.objects.create(domain="a", tenant=new("a"))
        Domain.objects.create(domain="testserver", tenant=new("b"))
"""


@pytest.mark.slow
@pytest.mark.only("postgresql")
@pytest.mark.parametrize("how", ["closed", "persistent"])
def test_no_job_inherits_a_tenant_a_language_or_a_time_zone(tenants, how):
    keep_connections(tenants, how)
    tenants.settings["TENANT_LIMIT_SET_CALLS"] = how == "persistent"
    results = tenants.run(f"""{CREATE}
        from asgiref.sync import async_to_sync
        each = [tasks.careless, tasks.acareless, tasks.careless_child, tasks.careless_function]
        handles = [task.enqueue() for task in [*each, tasks.acareless_function] for _ in range(2)]
        tasks.careless_without_a_query.enqueue(); handles.append(tasks.careless.enqueue())
        async_to_sync(jobs.worker(concurrency=1).arun)(until_idle=True)
        [handle.result(0) for handle in handles]
    """)
    assert results == ["public public en-us Asia/Bangkok None"] * 11


@pytest.mark.slow
@pytest.mark.only("postgresql")
def test_a_views_tenant_language_and_time_zone_reach_every_kind_of_job(tenants):
    tenants.settings["PROPAGATES"] = True
    a, b, counts = tenants.run(f"""{CREATE}
        from asgiref.sync import async_to_sync; from django.test import AsyncClient, Client
        assert Client().get("/plain", headers={{"host": "a"}}).status_code == 200
        assert async_to_sync(AsyncClient().get)("/async").status_code == 200
        (worker := jobs.worker(concurrency=4)).run(until_idle=True)
        read = lambda: [note.text.split(": ") for note in Note.objects.all()]
        [*(tasks.schema_context(name)(read)() for name in "ab"), worker.counts]
    """)
    steps = ["plain", "asynchronous", "plain_atomic", "async_atomic"]
    labels = [*steps, "child", "standard", "astandard"]
    labels += [f"{kind}_function step {step}" for kind in ("plain", "async") for step in steps]
    labels += ["async_function joined", "async_function undone"]
    assert sorted(a) == [[label, "de Europe/Berlin plan of a"] for label in sorted(labels)]
    labels += ["sent", "many", "workflow", "sink"]
    assert sorted(b) == [[label, "ja Asia/Tokyo plan of b"] for label in sorted(labels)]
    assert (counts["failed"], counts.get("retried")) == (2, None)


@pytest.mark.slow
@pytest.mark.only("postgresql")
def test_the_kit_gives_a_job_no_tenant_either(tenants):
    assert "Ran 1 test" in tenants.manage("test", "customers.cases", "--noinput")
