"""What the guide for a move from Celery says will change in silence."""

from dataclasses import dataclass
from datetime import UTC, datetime

import pytest

from skiplock.testing import Kit
from tests.integrations.test_django import project  # noqa: F401

# ruff: noqa: F811

pytestmark = pytest.mark.only("sqlite")
built = []


@dataclass
class Invoice:
    number: int

    def __post_init__(self):
        built.append(self.number)


@pytest.mark.parametrize(
    ("when", "days"),
    [
        ("0 8 * * MON#1", ["03-01", "04-05", "05-03"]),
        ("0 8 1-7 * MON", ["02-07", "02-08", "02-15"]),
    ],
)
def test_cron_ticks_when_either_day_field_matches(jobs, when, days):
    schedule = jobs.schedule("report", when, jobs.prepare("reports", None))
    ticks = schedule.preview(3, after=datetime(2027, 2, 7, tzinfo=UTC))
    assert [f"{tick:%m-%d}" for tick in ticks] == days


def test_a_schedule_is_in_utc_whatever_djangos_time_zone_is(project):
    assert project.run("""
        from django.conf import settings
        [tick] = jobs.schedule("report", "0 8 * * *", tasks.note.prepare("a")).preview(1)
        [settings.TIME_ZONE, tick.timestamp() % 86400 / 3600]
    """) == ["Asia/Bangkok", 8]


def test_post_init_runs_again_at_the_enqueue_and_in_the_worker(jobs):
    @jobs.task
    def send(invoice: Invoice) -> None: ...

    built.clear()
    with Kit(jobs) as kit:
        send.enqueue(Invoice(7))
        assert built == [7, 7]
        kit.drain()
    assert built == [7, 7, 7]
