"""Schedules: stored, fired, missed, changed and deployed."""

import time
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from skiplock import InvalidOption, Router, ScheduleNotFound, Skiplock, UsageError, current_job
from skiplock.client.schedules import make_plan
from skiplock.store import schedules
from tests.support.waiting import until

HOUR = 3600
NEW_YORK = "America/New_York"
NOON = datetime(2030, 1, 1, 12, tzinfo=UTC).timestamp()


@pytest.fixture
def rewind(sql, table):
    """Make it as if no worker had run for that many seconds."""
    return lambda seconds: sql(f"UPDATE {table('schedule')} SET next_tick = next_tick - {seconds}")


def idler(jobs):
    """A worker that fires schedules, and leaves their jobs where they are."""
    if not jobs._registry.definitions:
        jobs.handler("unused")(lambda job: None)
    return jobs.worker(lease=1)


def work_off(jobs):
    idler(jobs).run(until_idle=True)


def plan(when="* * * * *", **options):
    return make_plan("s", when, Skiplock("sqlite:///unused.db").prepare("q", 1), options)[0]


@pytest.mark.parametrize(
    ("options", "minutes"),
    [
        ({}, [3]),
        ({"missed": "skip"}, []),
        ({"missed": "all"}, [0, 1, 2, 3]),
        ({"missed": "all", "catch_up": 2}, [2, 3]),
    ],
)
def test_ticks_missed_from_just_before_noon_follow_the_policy(options, minutes):
    assert plan(**options).ticks(NOON, NOON + 190) == [NOON + 60 * each for each in minutes]
    assert plan(**options).ticks(NOON, NOON + 1) == [NOON]


def test_a_declared_schedule_fires_and_tells_the_job_its_tick(jobs):
    router, seen = Router(), []

    @router.task
    async def digest(name: str) -> None:
        job = current_job()
        seen.append((name, job.schedule, job.tick, job.created_at))

    router.schedule("fast", "* * * * * *", digest.prepare("one"), tz="Asia/Bangkok")
    jobs.include(router)
    with jobs.worker():
        until(lambda: len(seen) >= 2)
    (name, schedule, first, created), (_, _, second, _) = sorted(seen)[:2]
    assert (name, schedule, first.microsecond) == ("one", "fast", 0)
    assert (second - first, created >= first) == (timedelta(seconds=1), True)
    assert first.utcoffset() == timedelta(hours=7)
    stored = jobs.schedules.get("fast")
    assert (stored.declared, stored.tz, stored.task) == (True, "Asia/Bangkok", "digest")
    assert jobs.get(stored.last_job).tick == stored.last_tick < stored.next_tick


@pytest.mark.parametrize(("missed", "count"), [("latest", 1), ("all", 3)])
def test_a_worker_that_starts_late_catches_up(jobs, rewind, missed, count):
    jobs.schedules.set("s", 1000 * HOUR, jobs.prepare("q", 1), missed=missed)
    rewind(3000 * HOUR)
    work_off(jobs)
    work_off(jobs)
    assert len({job.tick for job in jobs.where(schedule="s")}) == jobs.where().count() == count


def test_an_overlapping_tick_is_skipped_until_the_last_job_has_ended(jobs, rewind):
    jobs.schedules.set("s", 1000 * HOUR, jobs.prepare("q", 1), overlap="skip")
    counts = []
    for ended in (False, False, True):
        if ended:
            jobs.where().cancel()
        rewind(1000 * HOUR)
        work_off(jobs)
        counts.append(jobs.where().count())
    assert counts == [1, 1, 2]


def test_schedules_are_added_changed_paused_and_removed_while_a_worker_runs(jobs):
    def fired(data):
        return [job for job in jobs.where() if job.data == data]

    with idler(jobs):
        jobs.schedules.set("a", 1, jobs.prepare("q", "first"))
        jobs.schedules.set("b", "0 0 1 1 *", jobs.prepare("q", "yearly"))
        until(lambda: fired("first"))
        jobs.schedules.set("a", "FREQ=SECONDLY", jobs.prepare("q", "second"))
        until(lambda: fired("second"))
        jobs.schedules.pause("a")
        jobs.schedules.set("a", 1, jobs.prepare("q", "third"), missed="all")
        time.sleep(1.1)
        assert (jobs.schedules.get("a").paused, fired("third")) == (True, [])
        resumed = datetime.now(UTC)
        jobs.schedules.resume("a")
        assert until(lambda: fired("third"))[0].tick >= resumed - timedelta(milliseconds=2)
        assert [each.name for each in jobs.schedules.all(queue="q")] == ["a", "b"]
        assert (jobs.schedules.delete("a"), jobs.schedules.delete("a")) == (True, False)
    ticks = [job.tick for job in jobs.where()]
    assert len(set(ticks)) == len(ticks)
    with pytest.raises(ScheduleNotFound):
        jobs.schedules.pause("a")


def store_as_0_1_0(jobs, store, when, tz="UTC"):
    """Store `when` and `tz` as they are, with none of the reading that `set` does."""
    old = msgspec.structs.replace(plan(), when=when, tz=tz)
    store(schedules.save, jobs.schedules._client.sources, "s", old)


def test_a_numbered_weekday_from_quartz_is_refused_but_a_stored_one_goes_on(jobs, store, rewind):
    for declare in (jobs.schedule, jobs.schedules.set):
        with pytest.raises(InvalidOption, match=r"schedule 's': .*by name"):
            declare("s", "0 30 8 ? * 2-6", jobs.prepare("q", 1))
    store_as_0_1_0(jobs, store, "0 30 8 * * 2-6")  # It stored every "?" as "*".
    jobs.schedules.pause("s")
    jobs.schedules.resume("s")
    [stored] = jobs.schedules.all()
    ticks = stored.preview(5, after=datetime(2027, 1, 3, tzinfo=UTC))
    assert " ".join(f"{tick:%a}" for tick in ticks) == "Tue Wed Thu Fri Sat"
    rewind(7 * 24 * HOUR)
    work_off(jobs)
    [job] = jobs.where()
    assert stored.preview(1, after=job.tick) == [stored.next_tick]


def test_a_stored_rule_with_a_start_in_utc_keeps_its_zone_until_it_is_set(jobs, store, rewind):
    def hours(schedule):
        ticks = schedule.preview(2, after=datetime(2027, 3, 13, tzinfo=UTC))
        return schedule.tz, [tick.astimezone(UTC).hour for tick in ticks]

    when = "DTSTART:20200101T140000Z\nRRULE:FREQ=DAILY"
    store_as_0_1_0(jobs, store, when, NEW_YORK)
    jobs.schedules.pause("s")
    jobs.schedules.resume("s")
    [stored] = jobs.schedules.all()
    assert hours(stored) == (NEW_YORK, [14, 13])
    rewind(36 * HOUR)
    work_off(jobs)
    [job] = jobs.where()
    assert (job.tick.hour, stored.preview(1, after=job.tick)) == (9, [stored.next_tick])
    changed = jobs.schedules.set("s", when, jobs.prepare("q", 1), tz=NEW_YORK)
    assert hours(changed) == ("UTC", [14, 14])


@pytest.mark.slow
@pytest.mark.parametrize("tz", [NEW_YORK, "Australia/Sydney"])
@pytest.mark.parametrize(
    "rule",
    [
        "DTSTART:20270104T140000Z\nRRULE:FREQ=DAILY;COUNT=200",
        "DTSTART:20260704T140000Z\nRRULE:FREQ=WEEKLY;COUNT=60",
        "DTSTART:20270104T230000Z\nRRULE:FREQ=WEEKLY;COUNT=30;BYDAY=TH",
        "DTSTART:20270707T170000Z\nRRULE:FREQ=DAILY;COUNT=3;BYHOUR=9",
        "DTSTART:20270707T000000Z\nRRULE:FREQ=HOURLY;COUNT=99",
    ],
)
def test_a_rule_that_moves_to_utc_neither_loses_nor_repeats_a_tick(rule, tz):
    new = plan(rule, tz=tz)
    old = msgspec.structs.replace(new, tz=tz)
    old_ticks, new_ticks = (each.timing.last(0, NOON, 999) for each in (old, new))
    start = datetime(2027, 7, 5, tzinfo=UTC).timestamp()
    for now in range(int(start), int(start) + 7 * 24 * HOUR, 47 * 60):
        left = new_ticks[sum(tick <= now for tick in old_ticks) :]
        assert new.first_tick((rule, tz), now) == (left[0] if left else None), now


@pytest.mark.parametrize(("tz", "hours"), [("Etc/GMT-2", 1), ("Etc/GMT+2", -1)])
def test_setting_a_stored_rule_again_moves_its_next_tick_to_utc(jobs, store, tz, hours):
    # Today's old tick and today's new tick lie on opposite sides of now.
    now = datetime.now(UTC)
    tick = (now + timedelta(hours=hours)).replace(microsecond=0)
    when = f"DTSTART:20200101T{tick:%H%M%S}Z\nRRULE:FREQ=DAILY;BYHOUR={tick.hour}"
    store_as_0_1_0(jobs, store, when, tz)
    changed = jobs.schedules.set("s", when, jobs.prepare("q", 1), tz=tz)
    fired_already = hours > 0
    assert changed.next_tick == tick + timedelta(days=fired_already)


@pytest.mark.parametrize("old", [None, ("0 9 * * *", NEW_YORK), ("0 9 * * *", "Mars")])
def test_any_other_change_goes_on_from_the_next_tick(old):
    assert plan("0 9 * * *").first_tick(old, NOON) == NOON + 21 * HOUR


def release(make_app, data, when=1000 * HOUR):
    app = make_app()
    if data:
        app.schedule("s", when, app.prepare("q", data))
    return app


def test_a_schedule_that_left_the_code_stops_with_the_last_old_worker(jobs, make_app, rewind):
    with idler(release(make_app, "old")):
        until(jobs.schedules.all)
        with idler(release(make_app, None)):
            with pytest.raises(UsageError, match="declared in the code"):
                jobs.schedules.delete("s")
            rewind(1000 * HOUR)
            until(jobs.where().count)
    rewind(1000 * HOUR)
    work_off(release(make_app, None))
    assert jobs.where().count() == 1
    work_off(release(make_app, "rolled back"))
    assert [job.data for job in jobs.where()] == ["old", "rolled back"]


def test_a_dormant_schedule_is_forgotten_after_a_month(jobs, make_app, store, rewind):
    work_off(release(make_app, "old", when=HOUR))
    jobs.schedules.set("kept", HOUR, jobs.prepare("q", 1))
    rewind(31 * 24 * HOUR)
    store(schedules.forget_dormant, ["s"])
    assert len(jobs.schedules.all()) == 2
    store(schedules.forget_dormant, [])
    assert [each.name for each in jobs.schedules.all()] == ["kept"]


def test_an_old_worker_that_restarts_in_a_deploy_does_not_have_the_last_word(jobs, make_app):
    def stored():
        return [each.when for each in jobs.schedules.all()]

    with ExitStack() as stack:
        stack.enter_context(idler(release(make_app, "new", 2 * HOUR)))
        until(lambda: stored() == [2 * HOUR])
        jobs.schedules.pause("s")
        with idler(release(make_app, "old", HOUR)):
            until(lambda: stored() == [HOUR])
        until(lambda: stored() == [2 * HOUR])
    assert jobs.schedules.get("s").paused


def test_a_deploy_that_changes_a_schedule_loses_no_due_tick(jobs, make_app, rewind):
    work_off(release(make_app, "old", 1000 * HOUR))
    rewind(1000 * HOUR)
    work_off(release(make_app, "new", "DTSTART:21000101T000000\nRRULE:FREQ=YEARLY"))
    assert [job.data for job in jobs.where()] == ["new"]


def test_one_broken_schedule_does_not_stop_the_rest(jobs, sql, table, rewind, caplog):
    for name in "abc":
        jobs.schedules.set(name, 1000 * HOUR, jobs.prepare("q", name))
    sql(f"UPDATE {table('schedule')} SET plan = '{{}}' WHERE name = 'a'")
    sql(f"UPDATE {table('schedule')} SET plan = REPLACE(plan, 'UTC', 'Mars') WHERE name = 'b'")
    rewind(1000 * HOUR)
    work_off(jobs)
    assert [job.data for job in jobs.where()] == ["c"]
    assert caplog.text.count("cannot fire the schedule") == 2
    jobs.schedules.delete("a")
    elsewhere, fired = jobs.schedules.all()
    assert (elsewhere.tz, elsewhere.next_tick) == ("Mars", fired.last_tick)


@pytest.mark.slow
@pytest.mark.only("postgresql", "mysql")
def test_a_schedule_that_waits_for_a_key_costs_others_no_tick(jobs, sql):
    connection = sql.connect()
    jobs.send("keyed", 1, unique="k", connection=connection)
    jobs.schedules.set("keyed", 1, jobs.prepare("keyed", 2, unique="k"))
    with idler(jobs):
        jobs.schedules.set("plain", 1, jobs.prepare("plain", 1), missed="skip")
        until(lambda: jobs.where(queue="plain").count() >= 4, 12)
        connection.rollback()
        until(jobs.where(queue="keyed").count)
    ticks = [job.tick for job in jobs.where(queue="plain")]
    assert ticks[-1] - ticks[0] == timedelta(seconds=len(ticks) - 1)


def test_a_preview_gives_local_times_without_a_database():
    jobs = Skiplock("sqlite:////nowhere/jobs.db")
    schedule = jobs.schedule("s", "30 2 * * *", jobs.prepare("q", 1), tz="America/New_York")
    ticks = schedule.preview(3, after=datetime(2027, 3, 13, tzinfo=UTC))
    assert [f"{tick:%d %H:%M%z}" for tick in ticks] == [
        "13 02:30-0500",
        "14 03:00-0400",
        "15 02:30-0400",
    ]


@pytest.mark.parametrize(
    ("when", "call", "options", "words"),
    [
        ("61 * * * *", {}, {}, "minute"),
        ("0 8 * * *", {}, {"tz": "Asia/Bankok"}, "Asia/Bangkok"),
        (60, {}, {"timezone": "UTC"}, "unknown option"),
        (60, {}, {"catch_up": 5}, "give both"),
        (60, {}, {"missed": "all", "overlap": "skip"}, "would drop them"),
        (60, {"at": datetime(2030, 1, 1, tzinfo=UTC)}, {}, "as durations"),
        (60, None, {}, "takes a call"),
        (60, {}, {}, "already has that name"),
    ],
)
def test_a_bad_schedule_is_refused_where_it_is_declared(when, call, options, words):
    jobs = Skiplock("sqlite:///unused.db")
    jobs.schedule("s", 60, jobs.prepare("q", 1))
    with pytest.raises(InvalidOption, match=f"schedule 's': .*{words}"):
        jobs.schedule("s", when, print if call is None else jobs.prepare("q", 1, **call), **options)
