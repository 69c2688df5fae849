"""Limits, step by step. A fetch by hand goes through the same admission as a worker's claim."""

import random
import time
from collections import Counter
from datetime import timedelta

import pytest

from skiplock import Fail, InvalidOption, Job, Policy, Rate, Retry, Skiplock, Snooze
from skiplock.codecs.codebook import Codebook
from skiplock.model import outcome
from skiplock.model.outcome import Ending
from skiplock.store.limits import candidates
from skiplock.store.limits.admission import Request, admit
from skiplock.store.settle import settle
from tests.support.waiting import until


def send(jobs, *labels, **options):
    """Send jobs such as "a1" to "q", each in the group that its letter names."""
    return jobs.enqueue_many(jobs.prepare("q", each, group=each[0], **options) for each in labels)


def fetch(queue, count=100):
    return {claim.job.data: claim for claim in queue.fetch(count)}


def drain(queue, count=1):
    order = []
    while claims := fetch(queue, count):
        order += claims
        for claim in claims.values():
            claim.complete()
    return order


def test_a_queue_runs_no_more_than_its_concurrency(jobs):
    queue = jobs.queue("q", concurrency=2)
    send(jobs, "a1", "b1", "c1", "d1")
    first = fetch(queue)
    assert (list(first), fetch(queue)) == (["a1", "b1"], {})
    first["b1"].complete()
    assert list(fetch(queue)) == ["c1"]


def test_a_full_group_is_blocked_and_spends_no_attempt(jobs):
    queue = jobs.queue("q", group_concurrency=2)
    third = send(jobs, "a1", "a2", "a3", "a4", "b1")[2]
    first = fetch(queue)
    assert list(first) == ["a1", "a2", "b1"]
    assert (third.get().state, third.get().attempt, third.get().started_at) == ("blocked", 1, None)
    first["a2"].complete()
    assert list(fetch(queue)) == ["a3"]


@pytest.mark.parametrize("ending", ["fails", "retries", "snoozes", "lapses"])
def test_a_slot_lasts_exactly_as_long_as_its_claim(jobs, ending):
    queue = jobs.queue("q", group_concurrency=1, retry=Retry(delay=3600))
    send(jobs, "a1", "a2")
    [claim] = queue.fetch(5)
    if ending == "lapses":
        claim.touch(0.01)
    else:
        claim.fail({"fails": Fail(), "retries": OSError(), "snoozes": Snooze(3600)}[ending])
    assert list(until(lambda: fetch(queue))) == ["a2"]


@pytest.mark.parametrize("limit", [{"group_concurrency": 1}, {"ordered": True}])
def test_a_job_due_tomorrow_does_not_block_one_due_now(jobs, limit):
    queue = jobs.queue("q", **limit)
    send(jobs, "a1", delay=timedelta(days=1))
    send(jobs, "a2")
    assert list(fetch(queue)) == ["a2"]


def test_jobs_without_a_group_share_one_and_plain_sql_obeys_too(jobs, sql, table):
    queue = jobs.queue("q", group_concurrency=1)
    jobs.send("q", "none1")
    for data, group in (("none2", "NULL"), ("a1", "'a'"), ("a2", "'a'"), ("spaced", "'a '")):
        sql(f"""INSERT INTO {table("job")} (queue, payload, group_key)
                VALUES ('q', '"{data}"', {group})""")
    assert drain(queue, 10) == ["none1", "a1", "spaced", "none2", "a2"]


def test_particular_groups_and_tiers_have_limits_of_their_own(jobs):
    caps = {"*": 1, "pro/*": 2, "pro/acme": 3, "vip": None}
    queue = jobs.queue("q", group_concurrency=caps)
    names = ["free", "pro/x", "pro/acme", "vip", "🙂 '%s", "x" * 300, "x" * 301]
    jobs.enqueue_many(jobs.prepare("q", name, group=name) for name in names * 5)
    held = queue.fetch(100)
    assert Counter(claim.job.data for claim in held) == dict(
        zip(names, [1, 2, 3, 5, 1, 1, 1], strict=True)
    )
    queue.override(group_concurrency={"free": 4})
    assert [claim.job.group for claim in queue.fetch(100)] == ["free"] * 3
    queue.override(group_concurrency=1)
    queue.override(group_concurrency={"b": 3})
    assert queue.settings().limits.group_concurrency == {"*": 1, "b": 3}


def test_priority_holds_within_and_across_blocked_groups(jobs):
    queue = jobs.queue("q", group_concurrency=1)
    send(jobs, "a1", "b1", "a2", "b2")
    first = fetch(queue)
    send(jobs, "b3", priority=5)
    send(jobs, "a3", priority=-5)
    assert fetch(queue) == {}
    jobs.complete_many(first.values())
    send(jobs, "c1", priority=1)
    assert drain(queue) == ["b3", "c1", "a2", "b2", "a3"]


@pytest.mark.slow
@pytest.mark.only("postgresql", "mysql")
@pytest.mark.parametrize("parked", [False, True])
@pytest.mark.parametrize("limit", [{"group_concurrency": 1}, {"ordered": True}])
def test_locked_jobs_hold_up_no_others(jobs, store, sql, limit, parked):
    queue = jobs.queue("q", **limit)
    first = send(jobs, "a", "b") if parked else []
    locked = send(jobs, *[f"a{n}" for n in range(60)])
    send(jobs, "a60", "b1")
    if first:
        jobs.complete_many(queue.fetch(100))
    connection = sql.connect()
    jobs.where(ids=[handle.id for handle in locked]).cancel(connection=connection)
    started = []
    while held := store(admit, Request(1, "q", 1, 10**6)).records:
        started += [Job(record, Codebook()).data for record in held]
        store(settle, [Ending(record.id, record.claim, 0) for record in held])
    assert sorted(started) == (["b1"] if "ordered" in limit else ["a60", "b1"])
    connection.rollback()
    assert drain(queue)[0] == "a0"


@pytest.mark.only("postgresql", "mysql")
@pytest.mark.parametrize(
    "change", ["group_key = 'full'", "queue = 'elsewhere'", 'limiters = \'[["x",""]] [1]\'']
)
@pytest.mark.parametrize("limit", [{"group_concurrency": 1}, {"ordered": True}])
def test_a_job_that_changes_under_an_admission_is_not_taken(
    jobs, sql, table, monkeypatch, change, limit
):
    queue = jobs.queue("q", **limit)
    jobs.send("q", "full", group="full")
    _, handle = send(jobs, "a0", "a1")
    fetch(queue)["a0"].complete()
    read = candidates.CandidateReader.read_jobs

    async def read_then_change(*args):
        monkeypatch.undo()
        await read(*args)
        sql(f"UPDATE {table('job')} SET {change} WHERE id = {handle.id}")

    monkeypatch.setattr(candidates.CandidateReader, "read_jobs", read_then_change)
    assert fetch(queue) == {}


def test_strict_order_waits_for_a_job_that_is_due_but_not_promoted(jobs, store, sql, table):
    queue = jobs.queue("q", ordered=True)
    queue.settings()
    sql(f"""INSERT INTO {table("job")} (queue, payload, group_key) VALUES ('q', '"a1"', 'a')""")
    send(jobs, "a2", "b1")
    assert [record.group for record in store(admit, Request(1, "q", 9, 10**6)).records] == ["b"]
    assert drain(queue) == ["a1", "a2"]


def test_a_job_that_expires_before_its_first_start_blocks_nothing(jobs, store):
    queue = jobs.queue("q", ordered=True)
    send(jobs, "a1", expires=1e-6)
    send(jobs, "a2")
    time.sleep(0.002)
    [record] = store(admit, Request(1, "q", 9, 10**6)).records
    store(settle, [outcome.expired(record, Policy(), record.started_at)])
    assert drain(queue) == ["a2"]


def test_deleting_a_queue_lifts_no_limit_that_running_code_declares(jobs, make_app):
    queue = jobs.queue("q", rate=Rate(1, per=3600))
    jobs.handler("q")(lambda job: None)
    with jobs.worker(lease=1):
        jobs.send("q", 0).result(30)
        make_app().queue("q").delete()
        first, second = send(jobs, "a1", "a2")
        first.result(30)
        assert until(lambda: queue.settings().limits.rate).count == 1
        assert second.get().state == "ready"


@pytest.mark.parametrize("option", ["rate", "group_rate"])
def test_a_rate_holds_in_every_sliding_window(jobs, option):
    queue = jobs.queue("q", **{option: Rate(5, per=0.3)})
    handles = send(jobs, *[f"a{n}" for n in range(23)])
    rng = random.Random(1)

    def step():
        jobs.complete_many(queue.fetch(rng.randint(1, 3)))
        return not queue.stats().waiting

    until(step)
    starts = sorted(handle.get().started_at.timestamp() for handle in handles)
    assert min(later - earlier for earlier, later in zip(starts, starts[5:], strict=False)) >= 0.3


def test_a_group_that_has_used_its_rate_holds_up_no_other(jobs):
    queue = jobs.queue("q", group_rate={"*": Rate(1, per=3600), "b": Rate(2, per=3600)})
    send(jobs, "a1", "a2", "b1", "b2", "b3", "c1")
    assert drain(queue) == ["a1", "b1", "b2", "c1"]
    send(jobs, "c2")
    assert fetch(queue) == {}
    queue.override(group_rate={"a": Rate(2, per=3600)})
    assert drain(queue) == ["a2"]


def test_a_window_stays_small_and_never_admits_too_many():
    rng, rate, window, admitted, now = random.Random(2), Rate(500, per=10), [], [], 1e9
    for _ in range(20_000):
        now += rng.expovariate(200)
        if rate.room(window, now) > 0:
            window = rate.record(window, 1, now)
            admitted.append(now)
        else:
            assert rate.room(window, rate.opens_at(window)) > 0
        assert len(window) <= 102
    assert min(b - a for a, b in zip(admitted, admitted[500:], strict=False)) >= 10
    assert len(admitted) > 0.97 * 50 * (now - 1e9)


def test_strict_order_holds_across_retries_and_against_priority(jobs):
    queue = jobs.queue("q", ordered=True, retry=Retry(delay=3600))
    first = send(jobs, "a1", "b1")[0]
    send(jobs, "a2", "b2", priority=9)
    held = fetch(queue)
    assert list(held) == ["a1", "b1"]
    held["a1"].fail(OSError())
    held["b1"].release()
    assert drain(queue) == ["b1", "b2"]
    first.update(delay=0)
    assert drain(queue) == ["a1", "a2"]


@pytest.mark.parametrize("mending", ["retry", "delete"])
def test_a_failed_job_blocks_its_group_until_it_is_dealt_with(jobs, mending):
    queue = jobs.queue("q", ordered=True)
    [failed] = send(jobs, "a1")
    fetch(queue)["a1"].fail(Fail())
    send(jobs, "a2", "b1")
    assert (drain(queue), queue.blocked_groups()) == (["b1"], {"a": failed.id})
    assert getattr(queue.where(state="failed"), mending)() == 1
    assert drain(queue) == (["a1", "a2"] if mending == "retry" else ["a2"])


@pytest.mark.parametrize("choice", [{"failure_blocks": False}, {"dead_letter": "dead"}])
def test_a_failed_job_can_let_its_group_go_on(jobs, choice):
    queue = jobs.queue("q", ordered=True, **choice)
    send(jobs, "a1", "a2")
    fetch(queue)["a1"].fail(Fail())
    assert drain(queue) == ["a2"]


def test_a_group_goes_on_when_its_retry_is_removed_by_plain_sql(jobs, sql, table):
    queue = jobs.queue("q", ordered=True, retry=Retry(delay=3600))
    first, _ = send(jobs, "a1", "a2")
    fetch(queue)["a1"].fail(OSError())
    assert fetch(queue) == {}
    sql(f"DELETE FROM {table('job')} WHERE id = {first.id}")
    assert until(lambda: drain(queue)) == ["a2"]


def test_strict_order_finds_the_oldest_job_behind_many_urgent_ones(jobs, monkeypatch):
    monkeypatch.setattr(candidates, "MOST_SEEN", 10)
    queue = jobs.queue("q", ordered=True)
    send(jobs, "a0", priority=-1)
    send(jobs, *[f"a{n}" for n in range(1, 35)], priority=1)
    assert drain(queue) == [f"a{n}" for n in range(35)]


def test_limits_can_come_and_go_and_leave_nothing_behind(jobs, sql, table):
    queue = jobs.queue("q")
    send(jobs, "a1", "a2", "a3", priority=-1)
    send(jobs, "a4", "a5", "a6")
    queue.override(group_concurrency=1)
    held = fetch(queue)
    assert list(held) == ["a4"]
    queue.override(ordered=True)
    held["a4"].complete()
    assert list(fetch(queue)) == ["a1"]
    queue.clear_overrides()
    assert drain(queue, 10) == ["a5", "a6", "a2", "a3"]
    assert until(lambda: fetch(queue) or not sql(f"SELECT 1 FROM {table('group_state')}")) is True
    assert not fetch(queue)
    assert not sql(f"SELECT 1 FROM {table('queue')} WHERE limited")


@pytest.mark.slow
def test_fair_turns_reach_a_small_tenant_behind_a_large_one(jobs):
    jobs.queue("q", fair=True)
    started = []

    @jobs.task(queue="q", group=lambda tenant: tenant)
    async def work(tenant: str) -> None:
        started.append(tenant)

    jobs.enqueue_many([work.prepare("large")] * 50_000)
    small = jobs.enqueue_many([work.prepare("small")] * 10)
    with jobs.worker():
        small[-1].result(60)
    assert started[:200].count("small") == 10


def test_in_a_fair_queue_one_tenant_alone_has_every_slot(jobs):
    queue = jobs.queue("q", fair=True)
    send(jobs, *[f"a{n}" for n in range(40)])
    assert len(fetch(queue, 32)) == 32
    send(jobs, "b1", "b2", "c1")
    assert "".join(sorted(label[0] for label in drain(queue)[:5])) == "aabbc"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_random_traffic_breaks_no_limit_and_strands_no_job(jobs, monkeypatch, seed):
    monkeypatch.setattr(candidates, "MOST_SEEN", 7)
    rng = random.Random(seed)
    ordered = seed == 0
    limits = [{"ordered": True}, {"group_concurrency": 2}, {"group_concurrency": 2, "fair": True}]
    queue = jobs.queue("q", concurrency=6, retry=Retry(1000, delay=0), **limits[seed])
    waiting, held, count = {}, [], 0
    for step in range(10_000):
        if step > 120 and not waiting:
            break
        if step <= 120 and rng.random() < 0.4:
            for _ in range(rng.randint(1, 6)):
                label = f"{rng.choice('aaabcde')}{(count := count + 1)}"
                [waiting[label]] = send(jobs, label, priority=rng.choice([0, 0, 1, -1]))
        idle = [label for label in waiting if label not in [claim.job.data for claim in held]]
        if idle and rng.random() < 0.1:
            assert waiting.pop(rng.choice(idle)).cancel()
        elif idle and rng.random() < 0.1:
            assert waiting[rng.choice(idle)].update(priority=rng.randint(-2, 2))
        got = queue.fetch(rng.randint(1, 5))
        held += got
        assert held or not waiting, "jobs wait although nothing runs"
        assert len(held) <= 6
        assert max(Counter(claim.job.group for claim in held).values(), default=0) <= 2 - ordered
        for claim in got if ordered else ():
            assert claim.job.data == next(each for each in waiting if each[0] == claim.job.group)
        for claim in rng.sample(held, rng.randint(0, len(held))):
            held.remove(claim)
            if rng.random() < 0.2:
                claim.fail(OSError())
            else:
                claim.complete()
                del waiting[claim.job.data]
    assert not waiting


def test_a_running_worker_obeys_a_limit_from_the_moment_it_is_set(jobs):
    @jobs.task(queue="q")
    async def work() -> None: ...

    with jobs.worker():
        work.enqueue().result(30)
        jobs.queue("q").override(rate=Rate(1, per=3600))
        first, second = jobs.enqueue_many([work.prepare()] * 2)
        first.result(30)
        assert second.get().state == "ready"
        jobs.queue("q").clear_overrides()
        second.result(30)


def test_a_worker_until_idle_waits_for_a_rate_but_not_for_a_failed_job(jobs):
    jobs.queue("q", group_rate=Rate(1, per=0.2), ordered=True)

    @jobs.task(queue="q", group=lambda group: group)
    async def work(group: str) -> None:
        if group == "bad":
            raise Fail()

    handles = jobs.enqueue_many(work.prepare(group) for group in ["good", "bad"] * 3)
    jobs.worker().run(until_idle=True)
    assert [handle.get().state for handle in handles[::2]] == ["completed"] * 3
    assert [handle.get().state for handle in handles[1::2]] == ["failed", "blocked", "blocked"]


def test_a_new_worker_finds_its_task_in_a_queue_where_every_job_is_blocked(jobs):
    @jobs.task
    async def work() -> None: ...

    queue = jobs.queue("elsewhere", group_concurrency=1)
    _, second = jobs.enqueue_many([work.using(queue="elsewhere").prepare()] * 2)
    jobs.complete_many(queue.fetch(2))
    assert second.get().state == "blocked"
    jobs.worker().run(until_idle=True)
    assert second.get().state == "completed"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"concurrency": 0}, "concurrency must be a whole number"),
        ({"rate": 10}, "such as Rate"),
        ({"group_rate": {"a": 1}}, r"group_rate\['a'\] must be a Rate"),
        ({"group_concurrency": dict.fromkeys(range(1001), 1)}, "Name tiers"),
        ({"ordered": True, "group_concurrency": 2}, "one job of a group at a time"),
        ({"failure_blocks": True}, "needs ordered"),
        ({"ordered": True, "failure_blocks": True, "dead_letter": "d"}, "frees its group"),
        ({"ordered": True, "failed_retention": 0}, "cannot block"),
        ({"group_concurrency": {"*/pro": 2}}, "only last"),
        ({"group": "a"}, "goes on a task"),
        ({"dead_letter": "q"}, "another queue"),
    ],
)
def test_limits_that_make_no_sense_are_refused_where_they_are_declared(options, words):
    with pytest.raises(InvalidOption, match=f"queue 'q': .*{words}"):
        Skiplock("sqlite:///unused.db").queue("q", **options)


def test_an_override_that_contradicts_the_declaration_is_refused(jobs):
    queue = jobs.queue("q", ordered=True)
    with pytest.raises(InvalidOption, match="one job of a group"):
        queue.override(group_concurrency=5)
    assert queue.settings().limits.group_concurrency == {}
    with pytest.raises(InvalidOption, match="already declared"):
        jobs.queue("q", concurrency=5)


def test_a_window_is_forgotten_with_its_group(jobs, sql, table):
    queue = jobs.queue("q", group_rate=Rate(5, per=0.05))
    send(jobs, "a1", "b1")
    assert len(fetch(queue)) == len(sql(f"SELECT 1 FROM {table('group_state')}")) == 2
    time.sleep(0.11)
    fetch(queue)
    assert not sql(f"SELECT 1 FROM {table('group_state')}")


def test_an_admission_that_leaves_a_job_ready_comes_back_for_those_behind_it(jobs, store):
    queue = jobs.queue("q", group_concurrency=1)
    send(jobs, "a1")
    assert fetch(queue)
    kept = send(jobs, "a2", "b1", "c1")[0]
    first = store(admit, Request(1, "q", 1, 10**6))
    assert (first.records, first.again_in, kept.get().state) == ([], 0, "ready")
    second = store(admit, Request(1, "q", 1, 10**6, look=first.lookahead))
    assert [record.group for record in second.records] == ["b"]
