"""Making, naming and dropping the tables."""

import pytest

from skiplock import InvalidOption, JobNotFound, SchemaError


def test_migrate_is_repeatable_and_keeps_jobs(make_app):
    jobs = make_app()
    assert jobs.migrate() == 2
    handle = jobs.send("q", 1)
    assert make_app().migrate() == 0
    assert handle.get().data == 1


def test_apps_with_other_schemas_or_prefixes_share_nothing(make_app, kind, sql):
    apps = [make_app(), make_app(schema="order"), make_app(schema="order", prefix="b_")]
    handles = [app.send("q", n) for n, app in enumerate(apps)]
    named = '"order".b_job' if kind == "postgresql" else "order_b_job"
    assert sql(f"SELECT payload FROM {named}") == [("2",)]
    apps[1].destroy()
    assert [handles[0].get().data, handles[2].get().data] == [0, 2]
    with pytest.raises(JobNotFound):
        handles[1].get()


@pytest.mark.parametrize("name", ['x"; DROP TABLE t; --', "Jobs", "1st", "x" * 25, None])
@pytest.mark.only("sqlite")
def test_a_schema_or_prefix_must_be_a_plain_name(make_app, name):
    for option in ("schema", "prefix"):
        with pytest.raises(InvalidOption, match=option):
            make_app(**{option: name})


def test_destroy_leaves_nothing(jobs, kind, sql):
    jobs.send("q", 1)
    jobs.destroy()
    jobs.destroy()
    left = {
        "postgresql": "SELECT nspname FROM pg_namespace WHERE nspname = 'skiplock'",
        "mysql": "SHOW TABLES",
        "sqlite": "SELECT name FROM sqlite_master WHERE name <> 'sqlite_sequence'",
    }
    assert sql(left[kind]) == []


def test_someone_elses_table_of_the_same_name_is_left_alone(make_app, kind, sql):
    name = "public.job" if kind == "postgresql" else "public_job"
    sql(f"CREATE TABLE {name} (title varchar(20))")
    sql(f"INSERT INTO {name} VALUES ('baker')")
    jobs = make_app(schema="public")
    with pytest.raises(SchemaError, match="is not Skiplock's"):
        jobs.migrate()
    jobs.destroy()
    assert sql(f"SELECT title FROM {name}") == [("baker",)]


def test_with_auto_migrate_off_a_missing_schema_is_named(make_app):
    jobs = make_app(auto_migrate=False)
    with pytest.raises(SchemaError, match=r"migrate\(\)"):
        jobs.send("q", 1)
    jobs.migrate()
    assert jobs.send("q", 1).get().state == "ready"


def test_a_schema_newer_than_the_code_is_refused(jobs, make_app, sql, table):
    sql(f"INSERT INTO {table('migration')} (skiplock_version) VALUES (99)")
    for action in (make_app().migrate, lambda: make_app().send("q", 1)):
        with pytest.raises(SchemaError, match=r"version 99.*Upgrade"):
            action()


def test_a_later_migration_that_only_adds_locks_nobody_out(jobs, make_app, sql, table):
    sql(f"INSERT INTO {table('migration')} (skiplock_version) VALUES (-99)")
    assert make_app().migrate() == 0
    assert make_app(auto_migrate=False).send("q", 1).get().state == "ready"


def test_someone_elses_table_with_the_name_of_a_later_one_is_left_alone(make_app, kind, sql):
    name = "public.manifest" if kind == "postgresql" else "public_manifest"
    sql(f"CREATE TABLE {name} (ship varchar(20))")
    sql(f"INSERT INTO {name} VALUES ('Vasa')")
    jobs = make_app(schema="public")
    with pytest.raises(SchemaError, match="manifest exists, and is not Skiplock's"):
        jobs.migrate()
    jobs.destroy()
    assert sql(f"SELECT ship FROM {name}") == [("Vasa",)]
