"""The decisions about how much to claim, and when to look."""

import math
from collections import Counter
from itertools import takewhile
from types import SimpleNamespace

import pytest

from skiplock.client import notifications
from skiplock.client.notifications import Notification, SeparateThrottle, Throttle
from skiplock.model.record import NewJob
from skiplock.worker.claiming.prefetch import MOST_AHEAD, Due, Prefetch, allowance


def steady(per_second):
    pace = Prefetch()
    pace.claim_took(0)
    for tick in range(1, 1001):
        pace.ended(per_second / 100, tick / 100)
    return pace


def test_a_worker_claims_ahead_what_it_ends_within_the_horizon():
    assert steady(5).ahead(10) == 0
    assert 950 < steady(10_000).ahead(10) < 1100
    assert steady(10**7).ahead(10) == MOST_AHEAD


def test_speed_is_forgotten_within_a_second():
    assert steady(50_000).ahead(11) == 0


def test_a_queue_of_slow_or_untried_jobs_gets_only_its_share():
    assert allowance(8, 5, 0.1) == allowance(8, math.inf, 0.1) == 8
    assert allowance(8, 0.01, 0.1) == 88


def test_looks_after_a_brisk_hint_grow_rarer_and_end():
    due, looks = Due(), []
    due.looked(1)
    due.wake(100, throttled=True)
    while due.at < math.inf:
        looks.append(due.at)
        due.looked(due.at)
    assert looks[1] - looks[0] < 0.006
    assert 10 < len(looks) < 30


def test_the_last_hint_before_a_silence_is_brisk():
    throttle = Throttle()
    sent = [throttle.allow("busy") for _ in range(1000)]
    assert sent.count(None) > 900
    assert Notification.parse(sent[0]) == Notification("busy", throttled=False)
    assert Notification.parse(sent[sent.index(None) - 1]) == Notification("busy", throttled=True)
    assert throttle.allow("quiet") == "quiet"


def test_a_slow_commit_lengthens_only_a_gap_that_workers_were_told_of(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 100)
    monkeypatch.setattr(notifications, "time", clock)
    throttle = Throttle()
    sent = []
    while hint := throttle.allow("q"):
        throttle.took(hint, 60)
        sent.append(hint)
    assert sent[-1] == "q brisk"
    assert len(sent) >= notifications.BURST - 1
    clock.monotonic = lambda: 100.3
    assert throttle.allow("q") is None
    clock.monotonic = lambda: 100.7
    assert throttle.allow("q") is not None


@pytest.mark.parametrize(
    ("rate", "took", "sent"),
    [(500, 1e-4, 1000), (50, 2e-3, 1000), (500, 2e-3, 0), (5000, 1e-4, 0), (10, 1, 1000)],
)
def test_separate_notifications_are_all_sent_or_none(monkeypatch, rate, took, sent):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(notifications, "time", clock)
    throttle, allowed = SeparateThrottle(), []
    for n in range(2000):
        now = 100 + n / rate
        allowed.append(throttle.allow())
        if allowed[-1]:
            throttle.took(took)
    assert sum(allowed[1000:]) == sent


@pytest.mark.only("postgresql")
def test_a_commit_of_ours_is_followed_by_the_notification_that_it_left_out(jobs, sql, monkeypatch):
    monkeypatch.setattr(notifications, "time", SimpleNamespace(monotonic=lambda: 100))
    listener, caller = sql.connect(), sql.connect()
    listener.execute("LISTEN skiplock_wake")
    listener.commit()
    for _ in range(15):
        jobs.send("callers", 1, connection=caller)
        caller.commit()
        jobs.send("ours", 1)
    sql("NOTIFY skiplock_wake, 'end'")
    heard = takewhile(lambda note: note.payload != "end", listener.notifies(timeout=30))
    queues = Counter(Notification.parse(note.payload).queue for note in heard)
    assert queues["callers"] <= notifications.BURST < queues["ours"] == 15


def test_a_hint_names_one_queue_or_none():
    def subject(*jobs):
        return notifications.subject(
            [NewJob(queue, None, "1", delay=delay) for queue, delay in jobs]
        )

    assert subject(("a", None), ("a", None), ("b", 86400)) == "a"
    assert subject(("a", None), ("b", None)) == subject(("a", 1)) == ""
    assert subject(("a", 86400)) is None
