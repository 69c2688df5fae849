"""Whose declaration of a queue holds, and whose jobs a worker runs, when code differs."""

import logging
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skiplock import Rate
from skiplock.model.limits import LIMIT_CHECKS, Limits, strictest
from skiplock.model.manifest import Manifest, TaskInfo
from tests.cli.test_doctor import report
from tests.support.waiting import until

QUICK = {"lease": 1, "poll_interval": 0.05}


class Overlap:
    """Counts the jobs that run at once. Each waits a moment for another to join it."""

    def __init__(self):
        self.now = self.peak = 0
        self._changed = threading.Condition()

    def charge(self, n: int) -> None:
        with self._changed:
            self.now += 1
            self.peak = max(self.peak, self.now)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self.peak > 1, 0.1)
            self.now -= 1

    def of_a_burst(self, app):
        self.peak = 0
        calls = [app.prepare("billing", {"n": n}, task="charge") for n in range(5)]
        for handle in app.enqueue_many(calls):
            handle.result(30)
        return self.peak


@pytest.fixture
def overlap():
    return Overlap()


@pytest.fixture
def release(jobs, make_app, overlap):
    def make(**options):
        app = make_app()
        app.queue("billing", **options)
        app.task(overlap.charge, queue="billing")
        return app

    return make


def limits(app):
    return app.queue("billing").settings().limits


def test_a_process_that_is_no_worker_does_not_replace_a_running_workers_declaration(
    jobs, release, overlap
):
    with release(concurrency=1, timeout=60).worker(**QUICK):
        older = release(timeout=5)
        older.stats()
        assert limits(jobs).concurrency == 1
        assert jobs.queue("billing").settings().policy.timeout == 60
        assert overlap.of_a_burst(older) == 1
    release(timeout=5).stats()
    assert limits(jobs).concurrency is None


@pytest.mark.parametrize("strict_first", [True, False])
def test_the_stricter_limit_holds_until_its_last_worker_stops(jobs, release, overlap, strict_first):
    strict = [release(concurrency=1, timeout=1).worker(**QUICK) for _ in range(2)]
    lax = release(concurrency=6, rate=Rate(1000), timeout=2).worker(**QUICK)
    first, *others = [*strict, lax] if strict_first else [lax, *strict]
    with first, others[0], others[1]:
        assert (limits(jobs).concurrency, limits(jobs).rate) == (1, Rate(1000))
        assert jobs.queue("billing").settings().policy.timeout == (2 if strict_first else 1)
        strict[0].stop()
        assert strict[0].wait(30)
        assert overlap.of_a_burst(jobs) == 1
        assert limits(jobs).concurrency == 1
        strict[1].stop()
        until(lambda: limits(jobs).concurrency == 6)
        until(lambda: overlap.of_a_burst(jobs) > 1)


def test_a_worker_keeps_its_own_limit_whatever_is_stored(jobs, release, overlap, sql, table):
    with release(concurrency=1).worker(lease=60):
        sql(f"UPDATE {table('queue')} SET declared = '{{\"timeout\": 5}}'")
        assert overlap.of_a_burst(jobs) == 1


def test_a_program_that_fetches_keeps_its_limit_when_other_code_connects(release):
    fetcher = release(concurrency=1)
    fetcher.enqueue_many(fetcher.prepare("billing", {"n": n}, task="charge") for n in range(3))
    release(timeout=5).stats()
    assert len(fetcher.queue("billing").fetch(3)) == 1


def test_an_override_adds_to_the_declared_secret_marks(jobs):
    queue = jobs.queue("billing", secret=["card"])
    queue.override(secret=["pin"])
    queue.override(secret=["iban"])
    assert queue.settings().policy.secret == ("card", "iban", "pin")
    queue.clear_overrides()
    assert queue.settings().policy.secret == ("card",)


RATES = st.builds(Rate, st.integers(1, 12), st.sampled_from([1, 2, 3, 10, 60]))
GROUPS = ["*", "a", "a*", "ab*", "b"]
DECLARATIONS = st.fixed_dictionaries(
    {},
    optional={
        "concurrency": st.none() | st.integers(1, 5),
        "rate": st.none() | RATES,
        "group_concurrency": st.dictionaries(
            st.sampled_from(GROUPS), st.none() | st.integers(1, 5)
        ),
        "group_rate": st.dictionaries(st.sampled_from(GROUPS), st.none() | RATES),
        "ordered": st.booleans(),
        "failure_blocks": st.booleans(),
    },
).map(lambda given: {name: LIMIT_CHECKS[name](name, given[name]) for name in given})


def keeps(rate, limit):
    """Whether bursts of `rate`, as close together as it allows, stay within `limit`."""
    return limit is None or rate.count * -((1e-9 - limit.per) // rate.per) <= limit.count


@settings(derandomize=True, max_examples=300, deadline=None)
@given(DECLARATIONS, DECLARATIONS)
def test_merged_limits_are_within_each_declaration_and_no_stricter_for_one_that_repeats(a, b):
    both = Limits(**b | strictest(a, b))
    for each in (Limits(**a), Limits(**b)):
        assert (both.concurrency or 99) <= (each.concurrency or 99)
        assert keeps(both.rate, each.rate)
        assert (both.ordered and both.failure_blocks) >= (each.ordered and each.failure_blocks)
        for group in ("a", "ab", "abc", "ax", "b", "c"):
            assert both.slots(group) <= each.slots(group)
            assert keeps(both.group_rate.of(group), each.group_rate.of(group))
    assert Limits(**a | strictest(a, a)) == Limits(**a)


def shop_deletes(user: int) -> str:
    return f"shop {user}"


def blog_deletes(user: int) -> str:
    return f"blog {user}"


@pytest.fixture
def shop(jobs, make_app):
    return make_app().task(shop_deletes, name="delete_user", queue="shop")


@pytest.fixture
def blog(jobs, make_app):
    app = make_app()
    app.task(blog_deletes, name="delete_user", queue="blog")
    return app


def test_a_worker_does_not_follow_a_name_into_another_apps_queue(shop, blog, caplog):
    handles = [shop.enqueue(7), shop.using(queue="tenant-1").enqueue(8)]
    late = shop.using(expires=0.001, delay=0.001).enqueue(9)
    own = blog.send("blog", {"user": 1}, task="delete_user")
    with caplog.at_level(logging.WARNING):
        blog.worker().run(until_idle=True)
    assert own.result(0) == "blog 1"
    assert [each.get().state for each in (*handles, late)] == ["ready"] * 3
    assert "leaves the jobs of 'delete_user' in the queue 'shop' alone" in caplog.text

    blog.worker(queues=["tenant-1"]).run(until_idle=True)
    assert handles[1].result(0) == "blog 8"


def test_a_queue_that_a_worker_follows_into_runs_no_name_that_another_app_has(shop, blog):
    notify = blog.task(lambda: "sent", name="notify", queue="blog")
    ours, theirs = notify.using(queue="shared").enqueue(), shop.using(queue="shared").enqueue(7)
    blog.worker().run(until_idle=True)
    assert (ours.result(0), theirs.get().state) == ("sent", "blocked")


@pytest.mark.only("postgresql")
def test_a_worker_does_not_follow_a_name_into_another_apps_pgmq_queue(make_app):
    shop, blog = make_app(), make_app()
    for app in (shop, blog):
        app.queue("shop", source="pgmq")
    blog.task(blog_deletes, name="delete_user", queue="blog")
    handle = shop.task(shop_deletes, name="delete_user", queue="shop").enqueue(7)
    blog.worker().run(until_idle=True)
    assert handle.get().state == "ready"
    shop.worker().run(until_idle=True)
    assert handle.result(0) == "shop 7"


def test_a_name_that_two_running_apps_claim_is_reported(jobs, make_app, blog, url, caplog):
    shop = make_app()
    shop.task(shop_deletes, name="delete_user", queue="shop")
    with shop.worker():
        assert report(url)["task_names"].startswith("ok")
        with blog.worker():
            line = report(url)["task_names"]
    assert line.startswith("warning")
    for text in (line, caplog.text):
        assert f"blog_deletes in 'blog' and {__name__}.shop_deletes in 'shop'" in text


def test_a_task_that_a_deploy_moves_is_followed_into_its_old_queue(jobs, make_app):
    before, after = make_app(), make_app()
    for app in (before, after):
        app.task(lambda: None, name="stays")
    left_behind = before.task(shop_deletes, name="delete_user", queue="shop").enqueue(7)
    after.task(shop_deletes, name="delete_user", queue="accounts")
    after.worker().run(until_idle=True)
    assert left_behind.result(0) == "shop 7"


def test_the_same_function_in_another_queue_is_another_apps_even_if_it_only_borrows(
    shop, make_app, sql
):
    theirs = shop.using(connection=(connection := sql.connect())).enqueue(7)
    connection.commit()
    twin = make_app()
    ours = (
        twin.task(shop_deletes, name="delete_user", queue="blog").using(queue="tenant").enqueue(8)
    )
    twin.worker().run(until_idle=True)
    assert (theirs.get().state, ours.get().state) == ("ready", "completed")


def test_only_a_worker_takes_a_secret_mark_away(jobs, release):
    release(secret=["card"]).stats()
    older = release(timeout=5)
    older.stats()
    assert jobs.queue("billing").settings().policy.secret == ("card",)
    older.worker().run(until_idle=True)
    assert jobs.queue("billing").settings().policy.secret == ()


@pytest.mark.parametrize(
    ("ours", "theirs", "same"),
    [
        ("a/q/f b/q/g", "a/q/f b/q/g c/r/h", True),
        ("a/q/f b/q/g", "a/q/f c/q/h", True),
        ("a/q/f b/q/g", "a/r/f b/r/g", False),  # The same code, deployed for another site.
        ("a/q/f b/q/g", "a/q/x b/q/y", True),  # The package was renamed.
        ("a/q/f", "a/r/g", False),
        ("a/q/f b/q/g", "a/r/f c/r/h", False),  # Two services from one template.
    ],
)
def test_releases_of_one_app_are_told_from_other_apps(ours, theirs, same):
    def manifest(text):
        tasks = [each.split("/") for each in text.split()]
        return Manifest({}, [TaskInfo(queue, name, function=code) for name, queue, code in tasks])

    assert manifest(ours).is_same_app(manifest(theirs)) is same
    assert manifest(theirs).is_same_app(manifest(ours)) is same
