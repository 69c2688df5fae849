"""Each row of the manual's table of pg-boss's queue policies."""

import pytest

from skiplock import Fail, Retry, Unique

POLICIES = {
    "standard": ({}, False),
    "short": ({}, Unique("k", until="started")),
    "singleton": ({"group_concurrency": 1}, False),
    "stately": ({"group_concurrency": 1}, Unique("k", until="started")),
    "exclusive": ({}, Unique("k", until="finished")),
    "key_strict_fifo": ({"ordered": True}, False),
}


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        # Whether one more is stored, and how many can start, beside a job that...
        # waits       runs        will retry  has failed
        ("standard", [(True, 2), (True, 1), (True, 1), (True, 1)]),
        ("short", [(False, 1), (True, 1), (True, 1), (True, 1)]),
        ("singleton", [(True, 1), (True, 0), (True, 1), (True, 1)]),
        ("stately", [(False, 1), (True, 0), (True, 1), (True, 1)]),
        ("exclusive", [(False, 1), (False, 0), (False, 0), (True, 1)]),
        ("key_strict_fifo", [(True, 1), (True, 0), (True, 0), (True, 0)]),
    ],
)
def test_a_policy_stores_and_starts_what_pg_boss_would(jobs, policy, expected):
    limits, unique = POLICIES[policy]
    observed = []
    for situation in ("waits", "runs", "retries", "failed"):
        queue = jobs.queue(situation, retry=Retry(delay=3600), **limits)
        jobs.send(situation, 1, group="k", unique=unique)
        if situation != "waits":
            [claim] = queue.fetch()
        if situation in ("retries", "failed"):
            claim.fail(Fail() if situation == "failed" else OSError())
        created = jobs.send(situation, 2, group="k", unique=unique).created
        observed.append((created, len(queue.fetch(5))))
        assert jobs.send(situation, 3, group="other", unique=unique and "other").created
        assert [claim.job.data for claim in queue.fetch(5)] == [3]
    assert observed == expected
