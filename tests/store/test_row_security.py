"""Row-level security that hides jobs is reported, and a policy that shows them all is enough."""

import secrets
from urllib.parse import urlsplit

import pytest

from skiplock import SchemaError, events
from skiplock.db.dialects.dialect import TABLES
from skiplock.store import row_security
from tests.cli.test_doctor import report, says
from tests.support.waiting import until

pytestmark = pytest.mark.only("postgresql")


@pytest.fixture
def role(jobs, sql):
    name = f"worker_{secrets.token_hex(4)}"
    sql(f"CREATE USER {name} PASSWORD 'secret'; GRANT USAGE ON SCHEMA skiplock TO {name}")
    sql(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA skiplock TO {name}")
    yield name
    sql(f"DROP OWNED BY {name}; DROP ROLE {name}")


@pytest.fixture
def role_url(url, role):
    parts = urlsplit(url)
    return parts._replace(netloc=f"{role}:secret@{parts.hostname}:{parts.port}").geturl()


@pytest.fixture
def app(make_app, role_url):
    app = make_app(role_url)

    @app.task(name="seven")
    async def seven() -> int:
        return 7

    return app


def secure(sql, *tables):
    sql(";".join(f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY" for table in tables))


def messages(app, event):
    found = []
    app.on(event, lambda event: found.append(event.message))
    return found


def test_which_policies_hide_rows(jobs, app, sql, role):
    needs = row_security.own_tables(app._database.dialect)
    everything = f"TO {role} USING (true)"
    cases = {
        "wholly": [
            [],
            ["TO pg_monitor USING (true)"],
            ["FOR SELECT USING (true)"],
            ["WITH CHECK (true)"],
            ["USING (false)"],
            ["AS RESTRICTIVE USING (true)"],
            [everything, "AS RESTRICTIVE FOR DELETE USING (false)"],
        ],
        "partly": [["USING (queue = 'a')"], [everything, "AS RESTRICTIVE USING (queue = 'a')"]],
        None: [[everything], ["USING (true)", "USING (queue = 'a')"]],
    }
    secure(sql, "skiplock.job")
    assert jobs._database.run(row_security.find, needs) == ([], []), "the owner is exempt"
    for expected, each_case in cases.items():
        for policies in each_case:
            statements = [f"DROP POLICY IF EXISTS p{n} ON skiplock.job" for n in range(2)]
            statements += [
                f"CREATE POLICY p{n} ON skiplock.job {p}" for n, p in enumerate(policies)
            ]
            sql(";".join(statements))
            found = app._database.run(row_security.find, needs)._asdict()
            assert found == {how: ["skiplock.job"] * (how == expected) for how in found}, policies


def test_a_worker_does_not_start_until_it_can_see_the_jobs(jobs, app, sql, role, role_url):
    handle = jobs.send("default", {}, task="seven")
    secure(sql, "skiplock.job")
    with pytest.raises(SchemaError, match=r"hides the rows of skiplock\.job from.*CREATE POLICY"):
        app.worker().run()
    says(report(role_url)["row_security"], "problem", "skiplock.job", "BYPASSRLS")

    sql(f"CREATE POLICY skiplock ON skiplock.job TO {role} USING (queue = 'default')")
    says(report(role_url)["row_security"], "warning", "filters skiplock.job")
    warnings = messages(app, events.Warning)
    app.worker().run(until_idle=True)
    assert handle.result(0) == 7
    until(lambda: any("filters skiplock.job" in each for each in warnings))


def test_hidden_versions_are_not_taken_for_missing_tables(app, sql):
    secure(sql, *(f"skiplock.{name}" for name in TABLES))
    for use in (lambda: app.send("default", 1), app.migrate):
        with pytest.raises(SchemaError, match=r"hides the rows of skiplock\.migration"):
            use()


@pytest.mark.slow
@pytest.mark.parametrize("is_hidden_at_start", [True, False])
def test_a_worker_is_not_ready_while_a_pgmq_queue_is_hidden(
    jobs, app, sql, role, role_url, is_hidden_at_start
):
    for each in (jobs, app):
        each.queue("orders", source="pgmq")
    jobs.connect()
    sql(f"GRANT USAGE ON SCHEMA pgmq TO {role}; GRANT ALL ON ALL TABLES IN SCHEMA pgmq TO {role}")
    app.handler("orders")(lambda job: "shipped")
    errors = messages(app, events.Error)
    if is_hidden_at_start:
        secure(sql, "pgmq.q_orders")
    with app.worker(lease=1) as worker:
        assert worker.ready != is_hidden_at_start
        secure(sql, "pgmq.q_orders")
        order = jobs.send("orders", 1)
        until(lambda: any("hides the rows of pgmq.q_orders" in each for each in errors))
        assert worker.live
        assert not worker.ready
        says(report(role_url)["row_security"], "problem", "pgmq.q_orders")
        assert jobs.send("default", {}, task="seven").result(30) == 7

        sql(f"CREATE POLICY skiplock ON pgmq.q_orders TO {role} USING (true)")
        assert order.result(30) == "shipped"
        until(lambda: worker.ready)
    assert sum("Row-level" in each for each in errors) == 1
