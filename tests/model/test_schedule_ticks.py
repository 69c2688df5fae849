"""When schedules tick. No database and no clock."""

import json
import random
import subprocess
import sys
import time
from bisect import bisect_right
from datetime import UTC, date, datetime, timedelta, timezone
from itertools import islice, product
from zoneinfo import ZoneInfo

import pytest
from dateutil.rrule import rrulestr

from skiplock.errors import InvalidOption
from skiplock.model.schedules import Timing

NEW_YORK, LORD_HOWE = "America/New_York", "Australia/Lord_Howe"
HOUR, DAY = 3600, 86400
CHANGES = [
    (NEW_YORK, "2026-11-01 06:00"),
    (NEW_YORK, "2027-03-14 07:00"),
    (LORD_HOWE, "2026-10-03 15:30"),
    (LORD_HOWE, "2027-04-03 15:00"),
    ("Europe/Dublin", "2026-10-25 01:00"),  # Its winter time is the one marked as daylight saving.
    ("America/Santiago", "2026-04-05 03:00"),  # Back over midnight.
    ("America/Santiago", "2026-09-06 04:00"),  # Midnight is skipped.
    ("Antarctica/Troll", "2026-10-25 01:00"),  # Two hours.
    ("Pacific/Apia", "2011-12-30 10:00"),  # A whole day is skipped.
]


def at(text, tz="UTC"):
    return datetime.fromisoformat(text).replace(tzinfo=ZoneInfo(tz)).timestamp()


def show(ticks):
    return [f"{datetime.fromtimestamp(tick, UTC):%Y-%m-%d %H:%M}" for tick in ticks]


def walk(timing, after, until=float("inf")):
    while (after := timing.next_after(after)) is not None and after <= until:
        yield after


def first(timing, count, after="2026-01-01"):
    return show(islice(walk(timing, at(after) - 1), count))


def on_day(when, tz, day):
    midnight = datetime.fromisoformat(day).replace(tzinfo=ZoneInfo(tz))
    start, stop = midnight.timestamp(), (midnight + timedelta(days=1)).timestamp()
    return list(walk(Timing(when, tz), start - 1, stop - 1))


@pytest.mark.parametrize(
    "form",
    [
        "{minute} {hour} * * *",
        "0 {minute} {hour} * * *",
        "FREQ=DAILY;BYHOUR={hour};BYMINUTE={minute}",
    ],
)
@pytest.mark.parametrize(
    ("tz", "day", "hour", "minute", "expected"),
    [
        (NEW_YORK, "2026-11-01", 1, 30, "2026-11-01 05:30"),
        (NEW_YORK, "2027-03-14", 2, 30, "2027-03-14 07:00"),
        (NEW_YORK, "2027-03-14", "2,3", 0, "2027-03-14 07:00"),
        (NEW_YORK, "2027-03-14", 2, "0,20,40", "2027-03-14 07:00"),
        (LORD_HOWE, "2027-04-04", 1, 45, "2027-04-03 14:45"),
        (LORD_HOWE, "2026-10-04", 2, 15, "2026-10-03 15:30"),
    ],
)
def test_a_skipped_or_repeated_time_ticks_once(form, tz, day, hour, minute, expected):
    assert show(on_day(form.format(hour=hour, minute=minute), tz, day)) == [expected]


@pytest.mark.parametrize("when", ["0 * * * *", "0 0 * * * *", "0 0-23 * * *", "FREQ=HOURLY"])
def test_an_hourly_schedule_follows_real_time(when):
    assert len(on_day(when, NEW_YORK, "2026-11-01")) == 25
    assert len(on_day(when, NEW_YORK, "2027-03-14")) == 23


@pytest.mark.parametrize("when", ["*/30 * * * *", "0 */30 * * * *", "FREQ=MINUTELY;INTERVAL=30"])
def test_real_time_is_followed_through_a_half_hour_change(when):
    assert len(on_day(when, LORD_HOWE, "2027-04-04")) == 49
    assert len(on_day(when, LORD_HOWE, "2026-10-04")) == 47


@pytest.mark.parametrize("when", ["0 */2 * * *", "FREQ=HOURLY;INTERVAL=2"])
@pytest.mark.parametrize("day", ["2026-03-29", "2026-10-25"])
def test_a_step_of_several_hours_neither_loses_nor_gains_a_tick(when, day):
    assert len(on_day(when, "Europe/Berlin", day)) == 12


@pytest.mark.parametrize(("tz", "change"), CHANGES)
def test_ticks_match_a_clock_watched_minute_by_minute(tz, change):
    rng = random.Random(change)
    start, stop = int(at(change)) - DAY, int(at(change)) + DAY
    clock = {
        now: datetime.fromtimestamp(now, ZoneInfo(tz)).replace(tzinfo=None)
        for now in range(start, stop + 1, 60)
    }
    for hours in (range(24), [0], [1, 2], [2, 3, 23]):
        minutes = rng.sample(range(60), 3)
        expected, latest = [], clock[start]
        for now, local in list(clock.items())[1:]:
            shown = [local] if len(hours) == 24 else []
            while len(hours) < 24 and latest < local:
                latest += timedelta(minutes=1)
                shown.append(latest)
            if any(each.hour in hours and each.minute in minutes for each in shown):
                expected.append(now)
        m, h = ",".join(map(str, minutes)), ",".join(map(str, hours))
        for when in (f"{m} {h} * * *", f"FREQ=MINUTELY;BYHOUR={h};BYMINUTE={m}"):
            assert list(walk(Timing(when, tz), start, stop)) == expected, when


@pytest.mark.parametrize(("tz", "change"), CHANGES)
def test_ticks_do_not_depend_on_where_one_asks_from(tz, change):
    rng = random.Random(change)
    change = at(change)
    for when in (
        "30 1 * * *",
        "15 */20 0-2 * * *",
        "45 * * * *",
        "30 * * * SUN",
        "0 */3 * * *",
        "FREQ=WEEKLY;BYDAY=SA,SU;BYHOUR=0,1,2,23;BYMINUTE=30",
        "FREQ=HOURLY;BYDAY=SA;BYMINUTE=40",
        "DTSTART:20100101T000007\nFREQ=SECONDLY;INTERVAL=2777",
        "DTSTART:20100101T003000\nFREQ=HOURLY;INTERVAL=5",
    ):
        timing = Timing(when, tz)
        ticks = list(walk(timing, change - 9 * DAY, change + 9 * DAY))
        instants = [change + step for step in (-HOUR, -1, -0.5, 0, 0.5, 1, HOUR - 1, HOUR)]
        instants += [change + rng.uniform(-3, 3) * HOUR for _ in range(25)]
        instants += [change + rng.uniform(-8, 1) * DAY for _ in range(10)]
        for instant in instants:
            assert timing.next_after(instant) == ticks[bisect_right(ticks, instant)], when
        for until in rng.sample(instants, 4):
            after, count = until - rng.uniform(0, DAY), rng.randrange(6)
            inside = [tick for tick in ticks if after < tick <= until]
            assert timing.last(after, until, count) == inside[::-1][:count][::-1], when


def test_a_change_is_seen_from_months_before():
    timing = Timing("30 * 1 11 *", NEW_YORK)
    assert first(timing, 3) == ["2026-11-01 04:30", "2026-11-01 05:30", "2026-11-01 06:30"]


@pytest.mark.parametrize("when", [1, "* * * * * *", "DTSTART:20150101T000000\nFREQ=SECONDLY"])
def test_the_last_of_millions_of_ticks_are_found_quickly(when):
    now, began = at("2027-01-01"), time.process_time()
    assert Timing(when).last(now - 365 * DAY, now, 3) == [now - 2, now - 1, now]
    assert time.process_time() - began < 0.5


def test_the_last_ticks_are_found_before_a_long_silence():
    end = at("2026-02-01")
    assert Timing("* * * * 1 *").last(0, at("2026-12-01"), 2) == [end - 2, end - 1]


def test_last_leaves_out_its_start_and_takes_in_its_end():
    assert Timing(10).last(10, 40, 99) == [20, 30, 40]
    assert Timing(10).last(40, 40, 99) == Timing(10).last(40, 10, 99) == []


@pytest.mark.parametrize("form", ["0 30 8 ? * {}", "30 8 ? * {}"])
@pytest.mark.parametrize(
    "weekday", ["2-6", "1", "0", "7", "MON,4", "MON-6", "6#3", "6L", "2/2", "2-6/2", "*/2", "MON/2"]
)
def test_a_numbered_weekday_is_refused_only_with_a_question_mark(form, weekday):
    when = form.format(weekday)
    with pytest.raises(InvalidOption, match=r"ambiguous day-of-week.*Sunday as 1.*by name"):
        Timing(when)
    assert Timing(when.replace("?", "*")).when == when.replace("?", "*")


@pytest.mark.parametrize(
    ("fields", "days"),
    [
        ("? * MON-FRI", ["01-01", "01-04", "01-05"]),
        ("? * FRI-SUN", ["01-01", "01-02", "01-03"]),
        ("? * Monday-Friday/2", ["01-01", "01-04", "01-06"]),
        ("? * FRI#3", ["01-15", "02-19", "03-19"]),
        ("? * FRIL", ["01-29", "02-26", "03-26"]),
        ("? * SUNL,MON#1", ["01-04", "01-31", "02-01"]),
        ("? * *", ["01-01", "01-02", "01-03"]),
        ("2 * ?", ["01-02", "02-02", "03-02"]),
        ("* * 2-6", ["01-01", "01-02", "01-05"]),
    ],
)
def test_cron_ticks_on_the_weekdays_it_names(fields, days):
    ticks = first(Timing(f"0 30 8 {fields}"), 3, "2027-01-01")
    assert ticks == [f"2027-{day} 08:30" for day in days]


@pytest.mark.parametrize(
    ("fields", "days"),
    [
        ("1 * */2", ["04-01", "05-01", "06-01"]),
        ("*/2 * MON", ["01-11", "01-25", "02-01"]),
        ("*/10 * */3", ["01-31", "02-21", "03-21"]),
        ("*,5 * MON", ["01-04", "01-11", "01-18"]),
        ("1 * 0-7/2", ["01-01", "01-02", "01-03"]),
        ("1-31/2 * MON", ["01-01", "01-03", "01-04"]),
        ("5,* * MON", ["01-01", "01-02", "01-03"]),
        ("1 * MON", ["01-01", "01-04", "01-11"]),
    ],
)
def test_both_days_must_match_if_one_starts_with_a_star_as_in_debian(fields, days):
    for when in (f"0 7 {fields}", f"0 0 7 {fields}"):
        assert first(Timing(when), 3, "2027-01-01") == [f"2027-{day} 07:00" for day in days]


def test_an_interval_ticks_at_its_multiples():
    assert Timing(timedelta(minutes=5)).next_after(299.9) == 300
    assert Timing(300).next_after(300) == 600


def test_a_fractional_interval_neither_repeats_nor_drops_a_tick():
    rng = random.Random(1)
    for _ in range(300):
        timing = Timing(rng.uniform(1, 100))
        tick = timing.next_after(rng.uniform(1e9, 2e9))
        assert datetime.fromtimestamp(tick, UTC).timestamp() == tick
        assert timing.next_after(tick - 1e-6) == tick
        assert timing.next_after(tick) - tick == pytest.approx(timing.when, abs=1e-5)


@pytest.mark.parametrize(
    ("when", "tz", "stored"),
    [
        (timedelta(minutes=5), UTC, (300.0, "UTC")),
        (90, ZoneInfo("Etc/UTC"), (90.0, "UTC")),
        (" 0\t9  * jan mon-fri\n", ZoneInfo(NEW_YORK), ("0 9 * JAN MON-FRI", NEW_YORK)),
        ("0 0 12 ? * Friday-Sunday", "UTC", ("0 0 12 * * FRI-7", "UTC")),
        ("0 0 17 ? * friL,SUNL", "UTC", ("0 0 17 * * 5L,0L", "UTC")),
        ("@Daily", "UTC", ("0 0 * * *", "UTC")),
        ("@annually", "UTC", ("0 0 1 1 *", "UTC")),
        ("byday=mo, we; freq=weekly;", "UTC", ("RRULE:FREQ=WEEKLY;BYDAY=MO,WE", "UTC")),
        *(
            (text, "UTC", ("DTSTART:20260105T090000\nRRULE:FREQ=WEEKLY;BYDAY=MO", NEW_YORK))
            for text in (
                f"DTSTART;TZID={NEW_YORK}:20260105T090000\r\nRRULE:FREQ=WEEKLY;BY\r\n DAY=MO\r\n",
                f"\n  DTSTART;TZID={NEW_YORK}:20260105T090000\n  FREQ=WEEKLY;BYDAY=MO\n  ",
                f'RRULE:FREQ=WEEKLY;BYDAY=MO\rDTSTART;TZID="{NEW_YORK}":20260105T090000',
                f"DTSTART;TZID={NEW_YORK}:20260105T090000 RRULE:FREQ=WEEKLY;BYDAY=MO",
            )
        ),
    ],
)
def test_what_is_stored_reads_back_the_same(when, tz, stored):
    timing = Timing(when, tz)
    assert (timing.when, timing.tz) == stored
    again = Timing(*json.loads(json.dumps(stored)))
    assert again == timing
    assert first(again, 3) == first(timing, 3)


@pytest.mark.parametrize(
    ("when", "expected"),
    [
        ("FREQ=MONTHLY;INTERVAL=3;BYMONTHDAY=-1", ["2026-01-31 00:00", "2026-04-30 00:00"]),
        ("FREQ=MONTHLY;BYDAY=MO,1FR", ["2026-01-02 00:00", "2026-01-05 00:00"]),
        ("FREQ=YEARLY;BYMONTH=2;BYMONTHDAY=29;BYDAY=MO", ["2044-02-29 00:00", "2072-02-29 00:00"]),
        ("DTSTART:20260107\nFREQ=YEARLY;BYWEEKNO=2", ["2026-01-07 00:00", "2027-01-13 00:00"]),
        ("FREQ=DAILY;UNTIL=99991231T235959Z", ["2026-01-01 00:00", "2026-01-02 00:00"]),
    ],
)
def test_rules_tick_on_the_days_they_name(when, expected):
    assert first(Timing(when), 2) == expected


@pytest.mark.parametrize(
    ("rest", "days"),
    [
        ("COUNT=3", [5, 6, 7]),
        ("UNTIL=20260107", [5, 6, 7]),
        ("UNTIL=20260107T090000", [5, 6, 7]),
        ("UNTIL=20260107T090000Z", [5, 6]),
        ("COUNT=3\nEXDATE:20260106T090000", [5, 7]),
        ("COUNT=3\nEXDATE:20260105T140000Z\nEXDATE;VALUE=DATE:20260107", [6]),
        ("COUNT=2\nRDATE:20260102T090000,20260106T090000,20260120", [2, 5, 6, 20]),
    ],
)
def test_a_rule_runs_out_and_has_dates_added_and_removed(rest, days):
    timing = Timing(f"DTSTART:20260105T090000\nRRULE:FREQ=DAILY;{rest}", NEW_YORK)
    assert first(timing, 99) == [f"2026-01-{day:02} 14:00" for day in days]


@pytest.mark.parametrize("tz", ["UTC", NEW_YORK, LORD_HOWE])
@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ("DAILY", ["03-07 14:00", "03-08 14:00"]),
        ("MONTHLY", ["03-07 14:00", "04-07 14:00"]),
        ("WEEKLY;BYDAY=SA", ["03-07 14:00", "03-14 14:00"]),
        ("DAILY;BYHOUR=9", ["03-08 09:00", "03-09 09:00"]),
        ("DAILY\nEXDATE:20260308T140000Z,20260309", ["03-07 14:00", "03-10 14:00"]),
    ],
)
def test_a_start_in_utc_recurs_in_utc(parts, expected, tz):
    timing = Timing(f"DTSTART:20260307T140000Z\nFREQ={parts}", tz)
    assert first(timing, 2) == [f"2026-{tick}" for tick in expected]
    assert timing.tz == "UTC"


@pytest.mark.parametrize(("tz", "tzid"), [(NEW_YORK, ""), ("UTC", f";TZID={NEW_YORK}")])
def test_local_times_beside_a_start_in_utc_keep_their_instants(tz, tzid):
    timing = Timing(
        "DTSTART:20260307T140000Z\nFREQ=DAILY;UNTIL=20260309T100000\n"
        f"EXDATE{tzid}:20260308T100000\nRDATE{tzid}:20260320T120000",
        tz,
    )
    for each in (timing, Timing(timing.when, timing.tz, stored=True)):
        assert first(each, 9) == ["2026-03-07 14:00", "2026-03-09 14:00", "2026-03-20 16:00"]


def test_a_stored_rule_that_has_no_ticks_has_run_out():
    # 0.1.0 accepted this for 31 December 2029, which is in week 1 of 2030.
    when = "DTSTART:20290601\nRRULE:FREQ=YEARLY;INTERVAL=2;UNTIL=20300601;BYDAY=MO;BYWEEKNO=1"
    assert Timing(when, stored=True).next_after(0) is None


@pytest.mark.parametrize(
    ("start", "parts", "days"),
    [
        ("20270104", "BYWEEKNO=1", ["2027-01-04", "2029-01-01", "2030-12-30", "2033-01-03"]),
        ("20291231", "BYWEEKNO=1", ["2029-12-31", "2031-12-29", "2034-01-02"]),
        ("20291231", "BYWEEKNO=1;BYDAY=FR", ["2030-01-04", "2032-01-02"]),
        ("20270101", "BYWEEKNO=53", ["2027-01-01", "2032-12-31", "2049-01-01"]),
        ("20270101", "BYWEEKNO=52;BYDAY=SU", ["2028-01-02", "2029-12-30"]),
        ("20270101", "BYWEEKNO=-1;BYDAY=MO", ["2027-12-27", "2029-12-24"]),
        ("20270101", "BYWEEKNO=20;BYDAY=MO", ["2027-05-17", "2029-05-14"]),
        ("20270103", "BYWEEKNO=1;WKST=SU", ["2027-01-03", "2028-12-31", "2030-12-29"]),
        ("20290601", "BYWEEKNO=1;BYDAY=MO,FR;BYSETPOS=1", ["2030-12-30", "2033-01-03"]),
    ],
)
def test_every_second_year_takes_whole_weeks(start, parts, days):
    timing = Timing(f"DTSTART:{start}\nFREQ=YEARLY;INTERVAL=2;{parts}")
    assert first(timing, len(days)) == [f"{day} 00:00" for day in days]


@pytest.mark.slow
@pytest.mark.parametrize("week_start", range(7))
def test_numbered_weeks_match_a_calendar_read_week_by_week(week_start):
    names = ["MO", "TU", "WE", "TH", "FR", "SA", "SU"]
    years, monday = {}, date(2025, 12, 1)
    for count in range(53 * 45):
        week = [monday + timedelta(days=week_start + 7 * count + day) for day in range(7)]
        years.setdefault(sorted(day.year for day in week)[3], []).append(week)
    for number, interval in product([1, 52, 53, -1, -52, -53], [1, 2, 3]):
        expected = [
            at(str(day))
            for year in range(2027, 2068, interval)
            if abs(number) <= len(years[year])
            for day in years[year][number - 1 if number > 0 else number]
            if day >= date(2027, 1, 20)
        ]
        when = (
            f"DTSTART:20270120\nFREQ=YEARLY;INTERVAL={interval};BYWEEKNO={number};"
            f"WKST={names[week_start]};BYDAY={','.join(names)}"
        )
        assert list(walk(Timing(when), 0, at(str(years[2067][-1][-1])))) == expected, when


def test_rules_agree_with_dateutil_walking_from_the_start():
    rng = random.Random(5545)

    def some(values):
        return ",".join(map(str, rng.sample(list(values), rng.randint(1, 3))))

    weekdays = ["MO", "TU", "WE", "TH", "FR", "SA", "SU"]
    for _ in range(200):
        frequency = rng.choice(["SECOND", "MINUTE", "HOUR", "DAI", "WEEK", "MONTH", "YEAR"]) + "LY"
        days = [f"BYDAY={some(weekdays)}"]
        if frequency in ("DAILY", "MONTHLY", "YEARLY"):
            days += [f"BYMONTHDAY={some([1, 15, 28, -1, -3])}"]
        if frequency in ("MONTHLY", "YEARLY"):
            days += [f"BYDAY={some(['1MO', '-1FR', '3SU'])}", f"BYMONTH={some(range(1, 13))}"]
        if frequency == "YEARLY":
            # No week that spans New Year, since dateutil splits it between two years.
            days += [f"BYYEARDAY={some([1, 100, -1])}", f"BYWEEKNO={some([2, 20, -3])};BYDAY=TH,SU"]
        options = [
            f"INTERVAL={rng.choice([1, 11, 13])}",
            f"WKST={rng.choice(weekdays)}",
            rng.choice(days),
            f"BYHOUR={some(range(24))}",
            f"BYMINUTE={some(range(60))}",
            f"BYSECOND={some(range(60))}",
        ]
        if frequency != "WEEKLY":  # dateutil counts the first week's positions from DTSTART.
            options.append(f"BYSETPOS=-1,{some([1, 2, -2])}")
        parts = rng.sample(options, rng.randint(0, 2 if frequency == "SECONDLY" else 4))
        start = datetime.fromtimestamp(rng.randrange(10**9, 2 * 10**9), UTC)
        when = f"DTSTART:{start:%Y%m%dT%H%M%SZ}\nRRULE:{';'.join([f'FREQ={frequency}', *parts])}"
        expected = [each.timestamp() for each in islice(rrulestr(when), 8) if each.year < 2200]
        assert list(islice(walk(Timing(when), 0), 8)) == expected, when


@pytest.mark.parametrize(
    ("when", "cause"),
    [
        (None, "a cron expression, an RRULE, seconds"),
        (True, "a cron expression, an RRULE, seconds"),
        (" ", "a cron expression, an RRULE, seconds"),
        (0.5, "at least 1 second"),
        (float("nan"), "positive"),
        (float("inf"), "100 years"),
        *((text, "or a timedelta") for text in ("5m", "300", "1h 30m", "@every 5m", "PT5M")),
        ("daily", "Did you mean '@daily'"),
        ("@reboot", "names no time"),
        ("@often", "@hourly"),
        ("* * * *", "five cron fields.* got 4"),
        ("0 0 12 * * ? 2030", "year field"),
        ("0 12 * * ? *", "year field"),
        ("CRON_TZ=Asia/Tokyo 0 6 * * *", "Pass it as tz"),
        ("60 * * * * *", "second field"),
        ("*/0 * * * *", "minute field"),
        ("*/90 * * * *", "longer step"),
        ("0 24 * * *", "hour field"),
        ("0 0 0 * *", "day-of-month field"),
        ("0 0 * 13 *", "month field"),
        ("0 0 * * 1#2/2", "day-of-week field"),
        ("0 0 30 2 *", "never ticks"),
        ("0 0 */31 * MON#2", "never ticks"),
        ("FREQ=FORTNIGHTLY", "FREQ must be one of"),
        ("RRULE:INTERVAL=2", "FREQ must be one of"),
        ("FREQ=DAILY;INTERVAL=0", "INTERVAL must be"),
        ("FREQ=DAILY;BYHOUR=24", "BYHOUR must be"),
        ("FREQ=DAILY;BYHOUR=1 2", "lines, got '2'"),
        ("FREQ=DAILY;BYHOURS=1", "Did you mean BYHOUR"),
        ("FREQ=DAILY;BYHOUR=1;BYHOUR=2", "twice"),
        ("FREQ=DAILY;BYMONTHDAY=0", "BYMONTHDAY must be"),
        ("FREQ=DAILY;BYWEEKNO=1", "needs FREQ=YEARLY"),
        ("FREQ=DAILY;UNTIL=2030-01-01", "UNTIL must be a date"),
        ("FREQ=DAILY;DTSTART=20300101", "line of its own"),
        ("FREQ=WEEKLY;BYDAY=MON", "BYDAY must be"),
        ("FREQ=WEEKLY;BYDAY=2MO", "numbered BYDAY"),
        ("FREQ=MONTHLY;BYDAY=6MO", "at most 5"),
        ("FREQ=DAILY\nFREQ=HOURLY", "one RRULE"),
        ("FREQ=DAILY\nEXRULE:FREQ=WEEKLY", "EXRULE"),
        ("FREQ=DAILY\nRDATE;VALUE=PERIOD:20300101T000000Z/PT1H", "unsupported parameter"),
        ("FREQ=DAILY;COUNT=3", "needs a DTSTART.*COUNT"),
        ("FREQ=DAILY;INTERVAL=2", "needs a DTSTART.*INTERVAL"),
        ("FREQ=MINUTELY;INTERVAL=7", "needs a DTSTART.*INTERVAL"),
        ("FREQ=WEEKLY", "needs a DTSTART.*BYDAY"),
        ("FREQ=YEARLY;BYMONTH=3", "needs a DTSTART.*BYMONTHDAY"),
        ("DTSTART:20260230\nFREQ=DAILY", "DTSTART must be a date"),
        ("DTSTART:16010101\nFREQ=DAILY", "between the years"),
        ("DTSTART;TZID=Europe/Pariss:20260101\nFREQ=DAILY", "Did you mean 'Europe/Paris'"),
        ("DTSTART:20260101\nFREQ=DAILY;COUNT=10001", "10,000"),
        ("DTSTART:20260101\nFREQ=DAILY;COUNT=1;UNTIL=20270101", "not both"),
        ("DTSTART:20260101\nFREQ=DAILY;UNTIL=20250101", "never ticks: UNTIL"),
        ("DTSTART:20260101\nFREQ=DAILY;COUNT=1\nEXDATE:20260101", "never ticks: EXDATE"),
        ("DTSTART:20260105\nFREQ=DAILY;INTERVAL=7;BYDAY=TU", "never ticks"),
        ("FREQ=SECONDLY;BYMONTH=2;BYMONTHDAY=30", "never ticks"),
        ("FREQ=SECONDLY;INTERVAL=2;BYSECOND=1", "never ticks"),
        ("FREQ=SECONDLY;BYSETPOS=2", "never ticks"),
        ("FREQ=MONTHLY;BYDAY=MO,TU,WE,TH,FR;BYSETPOS=24", "never ticks"),
    ],
)
def test_a_wrong_when_is_refused_at_once_with_its_cause(when, cause):
    began = time.process_time()
    with pytest.raises(InvalidOption, match=f"^when.*{cause}"):
        Timing(when)
    assert time.process_time() - began < 2


@pytest.mark.parametrize(
    ("when", "tz", "cause"),
    [
        ("@daily", "america/new_york", "Did you mean 'America/New_York'"),
        ("@daily", "New York", "Did you mean 'America/New_York'"),
        ("@daily", "utc", "Did you mean 'UTC'"),
        ("@daily", "Europe", "IANA"),
        ("@daily", "", "IANA"),
        ("@daily", None, "IANA"),
        ("@daily", "UTC+2", "not an offset"),
        ("@daily", "localtime", "every machine"),
        ("@daily", timezone(timedelta(hours=2)), "fixed offset"),
        (60, NEW_YORK, "cron expression or an RRULE"),
        ("DTSTART;TZID=Asia/Tokyo:20260101T000000\nFREQ=DAILY", NEW_YORK, "TZID=Asia/Tokyo"),
    ],
)
def test_a_wrong_zone_is_refused_with_its_cause(when, tz, cause):
    with pytest.raises(InvalidOption, match=f"^tz .*{cause}"):
        Timing(when, tz)


def test_the_calendar_libraries_are_imported_only_when_needed():
    code = (
        "import sys; from skiplock.model.schedules import Timing; Timing(5); "
        "assert not {'cronsim', 'dateutil'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
