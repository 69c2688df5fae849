"""Limiters, step by step. A fetch by hand goes through the same admission as a worker's claim."""

import random
import time
from collections import Counter
from datetime import timedelta
from unittest.mock import AsyncMock

import pytest

from skiplock import Fail, Rate, Retry, Unique
from skiplock.store import endings
from skiplock.store.limits import candidates, groups, limiters, waiting
from skiplock.store.limits.admission import Request, admit
from skiplock.store.limits.renewal import renew
from tests.support.waiting import until

HOUR = 3600


@pytest.fixture
def advance(jobs):
    """Moves the clock that this app's statements read."""
    ahead = [0]

    def advance(seconds):
        ahead[0] += seconds
        jobs._database.dialect.set_ahead(ahead[0])

    return advance


def send(jobs, queue, *labels, limiters, **options):
    calls = (jobs.prepare(queue, label, limiters=limiters, **options) for label in labels)
    return jobs.enqueue_many(calls)


def fetch(jobs, queue="q", count=100):
    return {claim.job.data: claim for claim in jobs.queue(queue).fetch(count)}


def drain(jobs, queue="q", count=1):
    order = []
    while claims := fetch(jobs, queue, count):
        order += claims
        jobs.complete_many(claims.values())
    return order


def by_letter(limiter):
    return limiter.use(key=lambda label: label[0])


def by_number(limiter):
    return limiter.use(cost=lambda label: float(label[1:]))


def test_one_concurrency_holds_across_queues(jobs):
    vendor = jobs.limiter("vendor", concurrency=2)
    send(jobs, "q", "a", limiters=[vendor])
    last = send(jobs, "other", "b", "c", limiters=[vendor])[-1]
    held = fetch(jobs) | fetch(jobs, "other")
    assert (list(held), fetch(jobs, "other")) == (["a", "b"], {})
    assert (last.get().state, last.get().attempt, last.get().started_at) == ("blocked", 1, None)
    held["a"].complete()
    assert list(fetch(jobs, "other")) == ["c"]


def test_one_rate_holds_across_queues_and_counts_costs(jobs, advance):
    tokens = by_number(jobs.limiter("tokens", rate=Rate(10, per=HOUR)))
    send(jobs, "q", "a4", "b5.5", limiters=[tokens])
    send(jobs, "other", "c0.5", "d0.1", "e0", limiters=[tokens])
    assert drain(jobs) + drain(jobs, "other") == ["a4", "b5.5", "c0.5", "e0"]
    advance(HOUR + 1)
    assert drain(jobs, "other") == ["d0.1"]


def test_fractional_costs_add_up_to_the_whole_rate(jobs):
    tokens = jobs.limiter("tokens", rate=Rate(3, per=HOUR))
    send(jobs, "q", *map(str, range(31)), limiters=[tokens.use(cost=0.1)])
    assert len(drain(jobs, count=7)) == 30


def test_particular_keys_have_limits_of_their_own(jobs):
    caps = {"*": 1, "pro/*": 2, "pro/acme": 3, "vip": None}
    customer = jobs.limiter("customer", concurrency=caps).use(key=lambda name: name)
    names = ["free", "pro/x", "pro/acme", "vip", "🙂 '%s\"", "x" * 300, "x" * 301, None]
    send(jobs, "q", *names * 5, limiters=[customer])
    held = Counter(claim.job.data for claim in jobs.queue("q").fetch(100))
    assert held == dict(zip(names, [1, 2, 3, 5, 1, 1, 1, 1], strict=True))


def test_a_job_takes_from_all_of_its_limiters_or_from_none(jobs):
    vendor = jobs.limiter("vendor", rate=Rate(3, per=HOUR))
    customer = by_letter(jobs.limiter("customer", concurrency=1))
    send(jobs, "q", "a1", "a2", "a3", "b1", limiters=[vendor, customer])
    held = fetch(jobs)
    assert (list(held), vendor.stats().used) == (["a1", "b1"], 2)
    jobs.complete_many(held.values())
    assert drain(jobs) == ["a2"]


def test_a_job_may_use_two_keys_of_one_limiter(jobs):
    account = jobs.limiter("account", concurrency=1)
    both = [account.use(key=lambda pair: pair[0]), account.use(key=lambda pair: pair[1])]
    send(jobs, "q", "ab", "bc", "dd", "ca", limiters=both)
    assert list(fetch(jobs)) == ["ab", "dd"]


@pytest.mark.parametrize(
    "limit", [{}, {"group_concurrency": 5}, {"fair": True}, {"concurrency": 9}]
)
def test_a_job_that_waits_holds_up_no_job_that_could_start(jobs, limit):
    jobs.queue("q", **limit)
    vendor, other = jobs.limiter("vendor", concurrency=1), jobs.limiter("other", concurrency=1)
    send(jobs, "q", *map(str, range(1500)), limiters=[vendor], priority=1)
    send(jobs, "q", "plain", limiters=[])
    send(jobs, "q", "other", limiters=[other])
    held = {}
    until(lambda: held.update(fetch(jobs, count=3)) or len(held) >= 3)
    assert sorted(held | fetch(jobs)) == ["0", "other", "plain"]


def test_a_queues_own_limits_apply_beside_limiters(jobs):
    jobs.queue("q", group_concurrency=2, group_rate={"b": Rate(1, per=HOUR)})
    vendor = jobs.limiter("vendor", concurrency=9)
    for label in ("a1", "b1", "a2", "b2", "a3", "b3"):
        send(jobs, "q", label, group=label[0], limiters=[vendor] * (label[1] != "2"))
    held = fetch(jobs)
    assert list(held) == ["a1", "b1", "a2"]
    jobs.complete_many(held.values())
    assert drain(jobs) == ["a3"]


@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_strict_order_holds_while_its_first_job_waits_for_a_limiter(jobs, from_the_start):
    queue = jobs.queue("q", **{"ordered": True} if from_the_start else {})
    vendor = jobs.limiter("vendor", concurrency=5)
    vendor.pause()
    send(jobs, "q", "a1", group="a", limiters=[vendor])
    assert fetch(jobs) == {}
    queue.override(ordered=True)
    send(jobs, "q", "a2", group="a", limiters=[])
    send(jobs, "q", "b1", group="b", limiters=[])
    assert (drain(jobs), queue.blocked_groups()) == (["b1"], {})
    vendor.resume()
    assert drain(jobs) == ["a1", "a2"]


def test_priority_holds_among_jobs_that_wait(jobs):
    vendor = jobs.limiter("vendor", concurrency=1)
    vendor.pause()
    for priority in (0, 5, -5):
        send(jobs, "q", priority, limiters=[vendor], priority=priority)
    assert fetch(jobs) == {}
    send(jobs, "q", 3, limiters=[], priority=3)
    vendor.resume()
    assert drain(jobs) == [5, 3, 0, -5]


@pytest.mark.parametrize("limit", [{"concurrency": 2}, {"rate": Rate(2, per=HOUR)}])
def test_many_keys_that_wait_for_one_limiter_are_not_read_or_rewritten(
    jobs, sql, table, advance, limit
):
    vendor = jobs.limiter("vendor", **limit)
    customer = jobs.limiter("customer", concurrency=1).use(key=lambda number: number % 60)
    send(jobs, "q", *range(120), limiters=[vendor, customer])
    held = fetch(jobs)
    rows = f"SELECT * FROM {table('group_state')} WHERE resting = 0 ORDER BY digest"
    before = sql(rows)
    assert (list(held), fetch(jobs), sql(rows)) == ([0, 1], {}, before)
    assert len(sql(f"SELECT 1 FROM {table('group_state')} WHERE line_place IS NULL")) < 5
    order = []
    while held:
        jobs.complete_many(held.values())
        advance(HOUR + 1 if "rate" in limit else 0)
        order += (held := fetch(jobs))
        assert len(held) <= 2
    assert sorted(order) == list(range(2, 120))
    assert max(abs(number - place) for place, number in enumerate(order, 2)) < 8, order
    assert not sql(f"SELECT 1 FROM {table('group_state')}")


@pytest.mark.parametrize("cheap_queue", ["q", "other"])
def test_a_costly_job_among_cheap_ones_is_not_starved(jobs, advance, cheap_queue):
    tokens = by_number(jobs.limiter("tokens", rate=Rate(10, per=10)))
    uses = [tokens, by_letter(jobs.limiter("customer", concurrency=50))]
    started = []
    for second in range(34):
        send(jobs, cheap_queue, "a1", "a1", limiters=uses)
        send(jobs, "q", *["b9"] * (second == 12), limiters=uses)
        for queue in (cheap_queue, "q"):
            started += [(second, label) for label in drain(jobs, queue)]
        advance(1.01)
    [costly_at] = [second for second, label in started if label == "b9"]
    # In its own queue, 24 older jobs are before it.
    assert costly_at <= (32 if cheap_queue == "q" else 24)
    costs = [
        (job.started_at.timestamp(), int(job.data[1:])) for job in jobs.where(state="completed")
    ]
    for first, _ in costs:
        assert sum(cost for at, cost in costs if 0 <= at - first < 10) <= 10


def test_room_is_not_kept_for_a_costly_job_that_was_cancelled(jobs, advance):
    tokens = by_number(jobs.limiter("tokens", rate=Rate(10, per=HOUR)))
    _, costly = send(jobs, "q", "a5", "b9", limiters=[tokens])
    send(jobs, "other", "c1", limiters=[tokens])
    assert (drain(jobs), drain(jobs, "other")) == (["a5"], [])
    costly.cancel()
    advance(1.1)
    assert drain(jobs, "other") == ["c1"]


@pytest.mark.parametrize("limit", [{"concurrency": 1}, {"rate": Rate(1, per=1)}])
def test_a_queue_with_a_backlog_does_not_starve_another(jobs, advance, limit):
    vendor = jobs.limiter("vendor", **limit)
    send(jobs, "q", *range(20), limiters=[vendor])
    send(jobs, "other", "late", limiters=[vendor])
    order = []
    for _ in range(5):
        held = fetch(jobs) | fetch(jobs, "other")
        order += held
        advance(1.1)
        held |= {} if "rate" in limit else fetch(jobs, "other")
        jobs.complete_many(held.values())
    assert "late" in order


def test_a_job_with_two_rates_is_not_starved_by_jobs_with_one(jobs, advance):
    first, second = (jobs.limiter(name, rate=Rate(1, per=2)) for name in ("first", "second"))
    order = []
    for step in range(12):
        send(jobs, "q", f"a{step}", limiters=[first])
        send(jobs, "q", *[f"b{step}"] * (step > 0), limiters=[second])
        send(jobs, "q", *["both"] * (step == 2), limiters=[first, second])
        order += drain(jobs)
        advance(1.01)
    assert "both" in order


def test_a_pause_ends_by_itself_and_is_never_shortened(jobs, advance):
    vendor = jobs.limiter("vendor", concurrency=5)
    send(jobs, "q", "a", limiters=[vendor])
    vendor.pause(timedelta(minutes=2))
    vendor.pause(1)
    advance(100)
    assert (fetch(jobs), vendor.stats().paused) == ({}, True)
    assert vendor.stats().paused_until
    advance(21)
    assert (drain(jobs), vendor.stats().paused) == (["a"], False)


@pytest.mark.parametrize("duration", [None, HOUR])
def test_one_key_can_be_paused_and_resumed(jobs, duration):
    customer = jobs.limiter("customer", concurrency=5)
    send(jobs, "q", "a1", "b1", "c1", limiters=[by_letter(customer)])
    customer.pause(duration, key="a")
    customer.pause(duration, key="b")
    assert drain(jobs) == ["c1"]
    assert [(each.key, each.paused) for each in customer.stats().keys] == [("a", True), ("b", True)]
    customer.resume(key="b")
    assert drain(jobs) == ["b1"]
    customer.resume()
    assert drain(jobs) == ["a1"]


@pytest.mark.parametrize("limit", [{}, {"concurrency": 5}])
def test_a_queues_pause_can_end_by_itself(jobs, advance, limit):
    queue = jobs.queue("q", **limit)
    jobs.send("q", "a")
    queue.pause(60)
    queue.pause(1)
    queue.override(timeout=5)
    advance(59)
    assert (fetch(jobs), queue.settings().paused, queue.stats().paused) == ({}, True, True)
    assert queue.settings().paused_until
    advance(2)
    assert (drain(jobs), queue.settings().paused, queue.stats().paused) == (["a"], False, False)
    queue.pause()
    queue.pause(1)
    advance(2)
    assert (queue.settings().paused, queue.settings().paused_until) == (True, None)
    queue.pause(60)
    queue.resume()
    assert not queue.settings().paused


def test_overrides_apply_at_once_in_every_process(jobs, make_app):
    vendor = jobs.limiter("vendor", rate=Rate(1, per=HOUR))
    send(jobs, "q", "a1", "a2", "a3", "b1", "b2", limiters=[by_letter(vendor)])
    assert drain(jobs) == ["a1", "b1"]
    elsewhere = make_app().limiter("vendor")
    elsewhere.override(rate={"a": Rate(2, per=HOUR)})
    assert (drain(jobs), elsewhere.stats().overridden) == (["a2"], True)
    assert elsewhere.stats().rate == {"*": Rate(1, per=HOUR), "a": Rate(2, per=HOUR)}
    elsewhere.override(rate=None, concurrency=1)
    assert list(fetch(jobs)) == ["a3", "b2"]
    elsewhere.clear_overrides()
    assert (vendor.stats().rate, vendor.stats().concurrency) == ({"*": Rate(1, per=HOUR)}, {})


def test_a_job_that_an_override_has_made_too_costly_waits_and_holds_up_no_other(jobs):
    tokens = jobs.limiter("tokens", rate=Rate(100, per=HOUR))
    tokens.pause()
    costly, _ = send(jobs, "q", "a50", "b1", limiters=[by_number(tokens)])
    assert fetch(jobs) == {}
    tokens.override(rate=Rate(10, per=HOUR))
    tokens.resume()
    assert (drain(jobs), costly.get().state) == (["b1"], "blocked")
    tokens.clear_overrides()
    assert drain(jobs) == ["a50"]


def test_a_limiter_that_no_code_declares_holds_its_jobs_until_some_does(jobs, make_app):
    send(jobs, "q", "a", limiters=[jobs.limiter("vendor")])
    assert fetch(jobs) == {}
    make_app().limiter("vendor", concurrency=1).stats()
    assert drain(jobs) == ["a"]


@pytest.mark.parametrize("how", ["retried", "brought back", "redriven", "replaced"])
def test_a_job_keeps_its_limiters(jobs, how):
    jobs.queue("q", **{"dead_letter": "dead"} if how == "redriven" else {})
    customer = jobs.limiter("customer", concurrency=1)
    options = {"retry": Retry(2, delay=0), "unique": Unique("k", until="started", replace=True)}
    if how == "replaced":
        send(jobs, "q", "b1", limiters=[by_letter(customer)], **options)
    send(jobs, "q", "a1", limiters=[by_letter(customer)], **options)
    if how != "replaced":
        fetch(jobs)["a1"].fail(OSError() if how == "retried" else Fail())
    customer.pause(key="a")
    if how == "redriven":
        fetch(jobs, "dead")["a1"].release()
        jobs.queue("dead").where().redrive()
    jobs.where(state="failed").retry()
    assert fetch(jobs) == {}
    customer.resume()
    assert drain(jobs) == ["a1"]


@pytest.mark.parametrize("stored", ["NULL", "''", "'[1]'", "'{'", """'[["customer","a"]] [-1]'"""])
def test_a_job_from_plain_sql_is_fetched_only_with_its_keys(jobs, make_app, sql, table, stored):
    customer = jobs.limiter("customer", concurrency=1)
    jobs.task(
        lambda name: None, name="work", queue="q", limiters=[customer.use(key=lambda name: name)]
    )
    jobs.stats()
    for name in "aab":
        sql(f"""INSERT INTO {table("job")} (queue, task, payload, limiters)
                VALUES ('q', 'work', '{{"name": "{name}"}}', {stored})""")
    assert make_app().queue("q").fetch(9) == []
    assert [claim.job.data["name"] for claim in jobs.queue("q").fetch(9)] == ["a", "b"]


@pytest.mark.only("postgresql", "mysql")
def test_an_admission_does_not_wait_for_a_locked_limiter(jobs, store, sql, table):
    send(jobs, "q", "a", limiters=[jobs.limiter("vendor", concurrency=1)])
    jobs.queue("q").resume()
    connection = sql.connect()
    connection.cursor().execute(f"SELECT 1 FROM {table('limiter')} FOR UPDATE")
    admitted = store(admit, Request(1, "q", 9, 10**6))
    assert (admitted.records, admitted.again_in < 0.01) == ((), True)
    connection.rollback()
    assert drain(jobs) == ["a"]


def test_keys_that_are_no_longer_in_use_leave_no_row(jobs, store, sql, table, advance):
    customer = jobs.limiter("customer", rate=Rate(1, per=1))
    send(jobs, "q", "a", "b", "c", limiters=[by_letter(customer)])
    assert len(drain(jobs)) == customer.stats().key_count == 3
    customer.pause(key="c")
    assert store(limiters.prune, 100) == 0
    advance(12)
    assert store(limiters.prune, 100) == 2
    assert [tuple(row) for row in sql(f"SELECT name FROM {table('limiter_key')}")] == [("c",)]


def test_stats_give_the_use_of_the_busiest_keys(jobs):
    vendor = jobs.limiter("vendor", concurrency=4, rate=Rate(100, per=HOUR))
    use = vendor.use(key=lambda label: label[0], cost=lambda label: int(label[1:]))
    send(jobs, "q", "a1", "a2", "b90", limiters=[use])
    fetch(jobs)["b90"].complete()
    [stats] = jobs.limiter_stats()
    assert (stats.name, stats.running, stats.used, stats.utilization) == ("vendor", 2, 93, 0.9)
    assert [(k.key, k.running, k.used) for k in stats.keys] == [("b", 0, 90), ("a", 2, 3)]


def test_a_rate_holds_in_every_sliding_window(jobs):
    tokens = by_number(jobs.limiter("tokens", rate=Rate(8, per=0.3)))
    rng = random.Random(1)
    handles = [
        send(jobs, queue, f"a{rng.randint(1, 5)}", limiters=[tokens])[0] for queue in ["q", "r"] * 6
    ]

    def step():
        jobs.complete_many(jobs.queue(rng.choice("qr")).fetch(rng.randint(1, 3)))
        return not jobs.where(state="waiting").count()

    until(step)
    starts = [(j.started_at.timestamp(), int(j.data[1:])) for j in (each.get() for each in handles)]
    assert (
        max(sum(cost for at, cost in starts if 0 <= at - first < 0.3) for first, _ in starts) <= 8
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_random_traffic_breaks_no_limit_and_strands_no_job(jobs, monkeypatch, advance, seed):
    monkeypatch.setattr(candidates, "MOST_SEEN", 9)
    monkeypatch.setattr(waiting, "CROWD", 2)
    rng = random.Random(seed)
    own = [
        {},
        {"ordered": True},
        {"group_concurrency": 2, "fair": True},
        {"group_rate": Rate(3, 99)},
    ]
    queues = [jobs.queue(name, retry=Retry(1000, delay=0), **own[seed]) for name in "qr"]
    vendor = jobs.limiter("vendor", concurrency=4, rate=Rate(12, per=99))
    customer = jobs.limiter("customer", concurrency=2)
    waiting_jobs, held, spent, now, began = {}, [], [], 0, time.monotonic()
    for step in range(3_000):
        if step > 150 and not waiting_jobs:
            break
        for _ in range(rng.randint(1, 5) if step <= 150 and rng.random() < 0.3 else 0):
            data = {"key": rng.choice("aabcdefg" + "-"), "cost": rng.choice([None, 0, 1, 1, 2, 9])}
            uses = [customer.use(key=data["key"])] * (data["key"] != "-")
            uses += [vendor.use(cost=data["cost"] or 0)] * (data["cost"] is not None)
            options = {"priority": rng.choice([0, 0, 1]), "group": rng.choice("xyz")}
            [handle] = send(jobs, rng.choice("qr"), data, limiters=uses, **options)
            waiting_jobs[handle.id] = handle
        idle = sorted(waiting_jobs.keys() - {claim.job.id for claim in held})
        if idle and rng.random() < 0.05:
            assert waiting_jobs.pop(rng.choice(idle)).cancel()
        elif rng.random() < 0.03:
            rng.choice([vendor.pause, lambda seconds: customer.pause(seconds, key="a")])(30)
        got = rng.choice(queues).fetch(rng.randint(1, 5), lease=10**6)
        held += got
        at = now + time.monotonic() - began
        spent += [(at, claim.job.data["cost"] or 0) for claim in got]
        assert sum(cost for then, cost in spent if then > at - 98) <= 12
        assert sum(claim.job.data["cost"] is not None for claim in held) <= 4
        keys = Counter(claim.job.data["key"] for claim in held if claim.job.data["key"] != "-")
        assert max(keys.values(), default=0) <= 2
        for claim in rng.sample(held, rng.randint(0, len(held))):
            held.remove(claim)
            if rng.random() < 0.1:
                claim.fail(OSError())
            else:
                claim.complete()
                del waiting_jobs[claim.job.id]
        advance(seconds := rng.choice([0, 0, 20, 50]))
        now += seconds
    assert not waiting_jobs


def test_a_claim_that_only_derives_keys_is_no_start(jobs, make_app, sql, table, advance):
    jobs.queue("q", rate=Rate(1, per=HOUR), group_rate=Rate(1, per=HOUR))
    jobs.queue("ordered", ordered=True)
    vendor, other = jobs.limiter("vendor", concurrency=5), make_app()
    jobs.task(name="call", queue="q", limiters=[vendor])(lambda: None)
    jobs.connect()
    vendor.pause()
    columns = f"{table('job')} (queue, task, payload, state)"
    sql(f"INSERT INTO {columns} VALUES ('q', 'call', '{{}}', 'ready')")
    unique = {"task": "call", "unique": Unique("k", until="started")}
    first = other.send("unique", {}, **unique)
    expiring = other.send("ordered", {}, task="call", group="g", expires=60)
    behind = other.send("ordered", {}, task="call", group="g")
    for _ in range(3):
        assert [
            each for queue in ("q", "unique", "ordered") for each in jobs.queue(queue).fetch()
        ] == []
    assert first.get().state == "blocked"
    assert other.send("unique", {}, **unique) == first
    advance(61)
    jobs._database.run(endings.expire, ["call"], [], lambda queue, task: {})
    assert expiring.get().state == "failed"
    vendor.resume()
    assert len(jobs.queue("q").fetch()) == len(jobs.queue("unique").fetch()) == 1
    assert other.send("unique", {}, **unique) != first
    assert until(lambda: jobs.queue("ordered").fetch())[0].job.id == behind.id


def test_a_cheap_job_goes_on_once_the_costly_job_before_it_is_cancelled(jobs):
    tokens = by_number(jobs.limiter("tokens", rate=Rate(100, per=HOUR)))
    _, costly, _ = send(jobs, "q", "a50", "b90", "c1", limiters=[tokens])
    assert drain(jobs) == ["a50"]
    costly.cancel()
    assert drain(jobs) == ["c1"]


@pytest.mark.parametrize("is_woken", [True, False])
@pytest.mark.parametrize("count", [2, waiting.CROWD + 2])
def test_an_ordered_group_stops_waiting_for_a_limiter_that_its_next_job_lacks(
    jobs, advance, monkeypatch, count, is_woken
):
    jobs.queue("q", ordered=True)
    vendor = jobs.limiter("vendor", concurrency=5)
    vendor.pause()
    heads = [send(jobs, "q", "head", limiters=[vendor], group=n)[0] for n in range(count)]
    for n in range(count):
        jobs.send("q", n, group=n)
    assert drain(jobs, count=100) == []
    if not is_woken:  # As when the cancel is in a caller's transaction.
        monkeypatch.setattr(groups, "wake_for", AsyncMock())
    for head in heads:
        head.cancel()
    advance(0 if is_woken else waiting.LONGEST_REST + 1)
    assert sorted(drain(jobs, count=100)) == list(range(count))


def test_ordered_groups_that_wait_for_a_slot_hide_no_free_group_and_cause_no_writes(jobs, store):
    jobs.queue("q", ordered=True)
    vendor = jobs.limiter("vendor", concurrency=1)
    for group in "abc":
        send(jobs, "q", group, limiters=[vendor], group=group)
    assert list(fetch(jobs)) == ["a"]
    send(jobs, "q", "free1", "free2", "free3", limiters=[], group="free")
    assert drain(jobs) == ["free1", "free2", "free3"]
    store(admit, Request(1, "q", 1, 10**6))
    assert store(admit, Request(1, "q", 1, 10**6)).again_in > 0


@pytest.mark.parametrize("change", ["override", "pause", "delay"])
def test_no_room_is_kept_for_a_job_that_cannot_use_it(jobs, advance, change):
    limiter = jobs.limiter("tokens", rate=Rate(100, per=HOUR))
    _, costly = send(jobs, "q", "a20", "b90", limiters=[by_number(limiter)])
    assert drain(jobs) == ["a20"]
    send(jobs, "other", "c1", limiters=[by_number(limiter)])
    assert drain(jobs, "other") == []
    {
        "override": lambda: limiter.override(rate=Rate(80, per=HOUR)),
        "pause": jobs.queue("q").pause,
        "delay": lambda: costly.update(delay=86400),
    }[change]()
    advance(2)
    assert drain(jobs, "other") == ["c1"]


def test_a_late_start_moves_its_cost_and_is_refused_without_room(jobs, store, advance):
    jobs.queue("q", rate=Rate(2, per=100), group_rate=Rate(2, per=100))
    limiter = jobs.limiter("tokens", rate=Rate(10, per=100))
    send(jobs, "q", "a6", "b4", "c6", "d4", limiters=[by_number(limiter)])
    late, later = store(admit, Request(1, "q", 9, 10**6)).records
    advance(60)
    assert store(renew, [late], None, {})
    advance(101 - 60)
    assert (limiter.stats().used, fetch(jobs)) == (6, {})
    limiter.pause(1)
    assert not store(renew, [later], None, {})
    advance(60)
    assert list(fetch(jobs)) == ["c6", "d4"]
    assert not store(renew, [later], None, {})
