"""Which of a Django project's databases holds the jobs, and how a worker reaches it."""

import os
from secrets import token_hex

import pytest

from skiplock import InvalidOption
from skiplock.db.url import parse_url
from skiplock.integrations.django.databases import url_for
from tests.integrations.test_django import project  # noqa: F401

# ruff: noqa: F811


def move_jobs_to_another_alias(project):
    default = {"ENGINE": "django.db.backends.sqlite3", "NAME": "default.db"}
    project.settings["DATABASES"] = {"default": default, "jobs": project.database}
    project.settings["SKIPLOCK"] = {"DATABASE": "jobs"}
    return default


@pytest.mark.slow_except("sqlite")
def test_jobs_on_another_alias_share_the_fate_of_an_atomic_block(project):
    move_jobs_to_another_alias(project)
    failures, stored = project.run("""
        call_command("migrate", database="jobs"); from shop import other_alias
        [other_alias.fail_on_either_side(), other_alias.follow_commits_and_rollbacks()]
    """)
    assert (failures, stored) == ([[], 0], ["a", "b", "c", "d", "e"])


@pytest.mark.slow_except("sqlite")
def test_a_block_that_ends_badly_takes_no_later_job_with_it(project):
    move_jobs_to_another_alias(project)
    assert project.run("""
        call_command("migrate", database="jobs"); from shop import other_alias
        other_alias.enqueue_after_blocks_that_end_badly()
    """) == [1, 2, 4]


@pytest.mark.only("sqlite")
def test_a_block_that_can_only_roll_back_refuses_a_job_on_another_alias(project):
    move_jobs_to_another_alias(project)
    assert not project.run("""
        call_command("migrate", database="jobs"); from shop import other_alias
        other_alias.enqueue_in_a_broken_block()
    """)


@pytest.mark.slow
@pytest.mark.only("postgresql")
def test_savepoints_on_another_alias_are_released_with_the_applications(project):
    move_jobs_to_another_alias(project)
    assert project.run("""
        call_command("migrate", database="jobs"); from shop import other_alias
        other_alias.count_locks_after_savepoints()
    """) == [1, 75]


SEEDED = ["skiplock.integrations.django", "shop", "seeded"]


@pytest.mark.slow
@pytest.mark.parametrize("alias", ["default", "jobs"])
def test_jobs_from_migrations_are_in_no_test(project, alias):
    project.settings["INSTALLED_APPS"] = SEEDED
    if alias == "jobs":
        move_jobs_to_another_alias(project)["TEST"] = {"DEPENDENCIES": ["jobs"]}
        project.database["TEST"] = {"DEPENDENCIES": []}
    assert "Ran 3 tests" in project.manage("test", "seeded.cases", "--noinput")


@pytest.mark.slow
@pytest.mark.only("sqlite")
def test_a_migration_enqueues_for_real_only_outside_tests(project, sql):
    project.settings["INSTALLED_APPS"] = SEEDED
    move_jobs_to_another_alias(project)
    project.manage("migrate", "--database=jobs")
    assert "DEPENDENCIES" in project.manage("test", "seeded.cases", "--noinput", status=1)
    assert sql("SELECT count(*) FROM skiplock_job") == [(0,)]
    project.manage("migrate")
    assert sql("SELECT count(*) FROM skiplock_job") == [(4,)]


@pytest.mark.slow
@pytest.mark.only("mysql")
@pytest.mark.parametrize("token_in", ["params", "connect"])
def test_a_worker_signs_in_with_the_engines_current_token(project, sql, monkeypatch, token_in):
    user = f"token_{token_hex(4)}"
    users = [f"'{user}'@'{host}'" for host in ("%", "localhost")]
    monkeypatch.setenv("KIND", "mysql")
    (project.folder / "token").write_text("first")
    project.database |= {"ENGINE": "tokens", "USER": user, "PASSWORD": ""}
    project.database["OPTIONS"] = {"token_in": token_in}
    try:
        for each in users:
            sql(f"CREATE USER {each} IDENTIFIED BY 'first'".replace("%", "%%"))
            sql(f"GRANT ALL ON {project.database['NAME']}.* TO {each}".replace("%", "%%"))
        assert project.run("""
            from pathlib import Path; from django.db import connection
            from skiplock.store import records
            pool = jobs._database.connector.database(size=1, deadline=5); pool.run(records.now)
            connection.cursor().execute("SET PASSWORD = PASSWORD('second')")
            Path("token").write_text("second"); pool.close(); pool.run(records.now)
            tasks.note.enqueue("a"); (worker := jobs.worker()).run(until_idle=True)
            worker.counts
        """) == {"completed": 1}
    finally:
        sql(f"DROP USER IF EXISTS {', '.join(users)}".replace("%", "%%"))


@pytest.mark.slow
@pytest.mark.only("postgresql")
def test_each_connection_of_a_worker_asks_for_the_password_again(project, url, monkeypatch):
    monkeypatch.setenv("KIND", "postgresql")
    (project.folder / "token").write_text(project.database.pop("PASSWORD", "first"))
    project.database |= {"ENGINE": "tokens", "OPTIONS": {"token_in": "params"}}
    assert (
        project.run("""
        from pathlib import Path; from django.db import connection
        def target(): return jobs._database.connector.database(size=1, deadline=5).target
        def read(at, token): Path("token").write_text(token); return at.params()["password"]
        def both(at): return [read(at, "second"), read(at, "third"), "first" in at.address.secrets]
        def by(way): connection.settings_dict["OPTIONS"]["token_in"] = way; return both(target())
        [by(way) for way in ("params", "connect", "driver")]
    """)
        == [["second", "third", False]] * 3
    )


@pytest.mark.only("postgresql")
@pytest.mark.slow
def test_the_settings_can_give_a_worker_a_password_function(project, url):
    with (project.folder / "settings.py").open("a") as settings:
        settings.write("SKIPLOCK['PASSWORD'] = iter(['first', 'second']).__next__\n")
    project.settings["SKIPLOCK"] = {"WORKER_URL": url}
    assert project.run("""
        target = jobs._database.connector.database(size=1, deadline=5).target
        [target.params()["password"] for _ in range(2)]
    """) == ["first", "second"]


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("file:site.db?mode=rwc&cache=shared", "site.db"),
        ("file:/data/a%20b%3F.db#part", "/data/a b?.db"),
        ("file:///data/site.db", "/data/site.db"),
        ("file://localhost/data/site.db", "/data/site.db"),
        ("/data/a%20b?.db", "/data/a%20b?.db"),
        ("~/site.db", "~/site.db"),
    ],
)
def test_a_worker_opens_the_file_that_sqlite_opens_for_django(name, path):
    assert parse_url(url_for("sqlite", {"NAME": name})).params == {"path": os.path.abspath(path)}


@pytest.mark.parametrize("option", ["mode=ro", "nolock=1", "immutable=1", "vfs=unix-none"])
def test_an_sqlite_uri_that_a_worker_cannot_follow_is_refused(option):
    with pytest.raises(InvalidOption, match=option):
        url_for("sqlite", {"NAME": f"file:site.db?{option}"})
