"""A job that is fetched, or rebuilt from a token, is the job that a worker would get."""

import pytest

from skiplock import Fail, JobFailed, Retry
from skiplock.codecs import Encrypted
from tests.support.waiting import until


def test_a_token_gives_a_step_the_outputs_of_its_parents(jobs, make_app):
    jobs.enqueue_workflow(jobs.prepare("q", {"n": jobs.prepare("q", 1).output}))
    jobs.queue("q").fetch()[0].complete(10)
    [claim] = jobs.queue("q").fetch()
    assert make_app().claim(claim.token).job.data == claim.job.data == {"n": 10}


def test_a_continued_job_waits_for_a_fetch_that_has_its_codec(jobs, make_app):
    keyed = make_app()
    keyed.queue("inner", codec=Encrypted(keys=[Encrypted.new_key()]))

    @keyed.task(queue="inner")
    def inner() -> int:
        return 7

    @keyed.task(queue="outer")
    def outer() -> int:
        return inner.prepare().output

    handle = outer.enqueue()
    for queue in ("outer", "inner"):
        keyed.worker(queues=[queue]).run(until_idle=True)
    assert jobs.queue("outer").fetch() == []
    assert (handle.get().state, handle.get().errors) == ("blocked", [])
    assert keyed.queue("outer").fetch() == []
    assert handle.result(0) == 7


def app_with(make_app, retry):
    app = make_app()
    return app, app.task(lambda: None, name="work", queue="q", retry=retry)


@pytest.mark.parametrize("ending", ["release", "lease"])
def test_a_tasks_retry_policy_is_not_kept_past_the_lease(jobs, make_app, ending):
    old, task = app_with(make_app, Retry(2, delay=0))
    new, _ = app_with(make_app, Retry(5, delay=0))
    handle = task.enqueue()
    [claim] = old.queue("q").fetch(lease=60 if ending == "release" else 0.01)
    if ending == "release":
        claim.release()
    for _ in range(3):
        until(lambda: new.queue("q").fetch())[0].fail(ValueError())
    assert handle.get().state == "ready"


@pytest.mark.parametrize("ending", ["token", "lease"])
def test_a_process_without_the_task_follows_its_policy_during_the_lease(
    jobs, make_app, sql, table, ending
):
    app, task = app_with(make_app, Retry(1))
    handle = task.enqueue()
    [claim] = app.queue("q").fetch(lease=60 if ending == "token" else 0.01)
    # Release 0.1 reads a fetched job's policy from here.
    assert '"attempts":1' in sql(f"SELECT options FROM {table('job')}")[0][0]
    if ending == "token":
        jobs.claim(claim.token).fail(ValueError())
    until(lambda: jobs.queue("other").fetch() or handle.get().state != "running")
    assert handle.get().state == "failed"
    assert sql(f"SELECT options FROM {table('history')}") == [(None,)]


def test_a_fetch_fails_a_job_with_unreadable_options_as_a_worker_does(jobs, sql, table):
    bad, good = jobs.send("q", 1), jobs.send("q", 2)
    sql(f"""UPDATE {table("job")} SET options = '{{"timeout": "soon"}}' WHERE id = {bad.id}""")
    assert [claim.job.id for claim in jobs.queue("q").fetch(2)] == [good.id]
    with pytest.raises(JobFailed, match="stored options"):
        bad.result(0)


def test_a_fetch_and_a_token_show_the_progress_of_an_earlier_attempt(jobs):
    @jobs.handler("q", retry=Retry(2, delay=3600))
    def report(job):
        job.progress(1, 3)
        raise ValueError

    handle = jobs.send("q", 1)
    jobs.worker().run(until_idle=True)
    handle.update(delay=0)
    [claim] = jobs.queue("q").fetch()
    assert [each.job.progress.done for each in (claim, jobs.claim(claim.token))] == [1, 1]
    claim.fail(Fail())


@pytest.mark.only("mysql")
def test_the_tasks_options_go_also_under_a_snapshot_from_before_the_fetch(jobs, sql, table):
    handle = jobs.task(lambda: None, name="work", queue="q", retry=Retry(4)).enqueue()
    connection = sql.connect()
    connection.cursor().execute(f"SELECT * FROM {table('job')}")
    jobs.queue("q").fetch()[0].fail(ValueError(), connection=connection)
    connection.commit()
    assert sql(f"SELECT id, failures, options FROM {table('job')}") == [(handle.id, 1, None)]
