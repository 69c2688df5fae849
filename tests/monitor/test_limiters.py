"""A waiting job names the limiter that holds it."""

from dataclasses import replace

import pytest

from skiplock import Rate
from skiplock.monitor import memo
from skiplock.monitor.shown import ShownUse
from skiplock.store.limits import limiters
from tests.support.waiting import until

sqlite = pytest.mark.only("sqlite")
HOUR = 3600


@pytest.fixture
def why(monitor, make_app, monkeypatch):
    """The queues have a worker as far as the monitor knows, but only the test claims jobs."""
    monkeypatch.setattr(memo, "FRESH", 0)
    app = make_app()
    app.handler("idle")(lambda job: None)
    with app.worker():
        [worker] = until(app.workers)
    read, workers = monitor.deployment, [replace(worker, queues=("q", "other"))]
    monkeypatch.setattr(monitor, "deployment", lambda: replace(read(), workers=workers))
    return lambda handle: monitor.job(handle.id).reason


def test_a_job_names_the_limiter_that_it_waits_longest_for(jobs, why):
    tokens = jobs.limiter("tokens", rate=Rate(10, per=HOUR))
    customer = jobs.limiter("customer", concurrency=1)

    def send(key, cost):
        return jobs.send("q", 0, limiters=[tokens.use(cost=cost), customer.use(key=key)])

    send("acme", 6)
    cheap, costly = send("acme", 0), send("bolt", 5.5)
    assert len(jobs.queue("q").fetch(9)) == 1
    text = 'The key "acme" of the limiter customer is at its limit of 1 running at a time.'
    assert why(cheap) == ("waiting", text, None, "customer", "limiter")
    assert why(costly).text == (
        "The limiter tokens has too little left of its rate of 10 per 60 min. "
        "It has room for a cost of 5.5 in 60 min."
    )
    text = "The limiter tokens keeps room for a job that costs more."
    later = send("cog", 1), jobs.send("other", 0, limiters=[tokens])
    assert [why(each) for each in later] == [("waiting", text, costly.id, "tokens", "limiter")] * 2
    customer.pause(600, key="acme")
    text = 'The key "acme" of the limiter customer is paused for another 10 min.'
    assert why(cheap)[:2] == ("waiting", text)
    customer.pause()
    assert why(costly) == (
        "stuck",
        "The limiter customer is paused until resumed.",
        None,
        "customer",
        "limiter",
    )
    customer.resume()
    tokens.override(rate=Rate(5, per=HOUR))
    tokens.pause(60)
    assert why(costly).kind == "stuck"
    assert "admits only 5 per 60 min, and this job costs 5.5" in why(costly).text


@sqlite
def test_a_timed_pause_of_a_queue_is_a_wait_that_hides_nothing_worse(jobs, monitor, why):
    jobs.queue("q").pause(300)
    assert why(jobs.send("q", 0))[:2] == ("waiting", "The queue q is paused for another 5 min.")
    job = jobs.send("q", 0, limiters=[jobs.limiter("typo")])
    assert why(job).kind == "stuck"
    assert why(job).text.startswith("No code has declared the limiter typo.")

    async def from_a_newer_release(stored):
        return '{"group_concurrency": "many"}'

    jobs._database.run(limiters.declare, "typo", from_a_newer_release)
    assert why(job).text.startswith("The settings of the limiter typo cannot be read.")
    assert [each.problem for each in monitor.limiters()] == ["unreadable"]


@sqlite
def test_a_secret_key_is_masked_and_a_pending_key_is_explained(jobs, make_app, monitor, why):
    vendor = jobs.limiter("vendor", concurrency=1)

    @jobs.task(name="call", queue="q", limiters=[vendor.use(key=lambda api_key: api_key, cost=2)])
    def call(api_key: str): ...

    jobs.worker().run(until_idle=True)
    vendor.pause(key="s3cret-value")
    job = call.enqueue("s3cret-value")
    assert why(job).text == 'The key "[hidden]" of the limiter vendor is paused until resumed.'
    assert monitor.job(job.id).job.limiters == [ShownUse("vendor", "[hidden]", 2)]
    by_name = make_app().send("q", {"api_key": "other"}, task="call")
    assert why(by_name).text.startswith("A worker has yet to derive the keys")
