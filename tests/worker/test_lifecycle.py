"""An execution's phases and transitions, with no database, thread or clock."""

from typing import get_args

import pytest

from skiplock.worker.execution.lifecycle import Lifecycle, Phase, StartMode

TRANSITIONS = {
    "isolate": lambda each: each.isolate(),
    "record_start": lambda each: each.record_start(["start"], 5),
    "start_recorded": lambda each: each.start_recorded(),
    "begin": lambda each: each.begin(10),
    "prepare": lambda each: each.prepare(11),
    "proceed": lambda each: each.proceed(14),
    "finish": lambda each: each.finish(20),
    "skip": lambda each: each.skip(["expired"]),
    "hand_back": lambda each: each.hand_back(["ready"]),
}


def after(mode, *names):
    lifecycle = Lifecycle(start_mode=mode)
    for name in names:
        TRANSITIONS[name](lifecycle)
    return lifecycle


def reachable(mode):
    """Every (phase, transition, next phase) that is allowed and changes the phase."""
    edges, paths = set(), {"claimed": ()}
    pending = ["claimed"]
    for phase in pending:
        for name in TRANSITIONS:
            try:
                reached = after(mode, *paths[phase], name).phase
            except AssertionError:
                continue
            if reached != phase:
                edges.add((phase, name, reached))
            if reached not in paths:
                paths[reached] = (*paths[phase], name)
                pending.append(reached)
    return edges


SHARED = {
    ("claimed", "skip", "ended"),
    ("claimed", "hand_back", "ended"),
    ("running", "prepare", "preparing"),
    ("preparing", "proceed", "running"),
    ("running", "finish", "ended"),
    ("preparing", "finish", "ended"),
}
RECORDED = SHARED | {
    ("claimed", "record_start", "recording"),
    ("recording", "start_recorded", "recorded"),
    ("recorded", "begin", "running"),
    ("recorded", "hand_back", "ended"),
}
ISOLATED = RECORDED - {("claimed", "record_start", "recording")} | {
    ("claimed", "isolate", "isolating"),
    ("isolating", "record_start", "recording"),
    ("isolating", "hand_back", "ended"),
}


@pytest.mark.parametrize(
    ("mode", "edges"),
    [
        (StartMode.AT_ONCE, SHARED | {("claimed", "begin", "running")}),
        (StartMode.RECORDED, RECORDED),
        (StartMode.ISOLATED, ISOLATED),
    ],
)
def test_these_are_the_only_transitions(mode, edges):
    assert reachable(mode) == edges


def test_every_phase_can_be_reached():
    assert {phase for edge in reachable(StartMode.ISOLATED) for phase in edge[::2]} == set(
        get_args(Phase)
    )


def test_a_recorded_start_leaves_nothing_to_write():
    lifecycle = after(StartMode.RECORDED, "record_start")
    assert (lifecycle.outcomes, lifecycle.must_record) == (["start"], True)
    lifecycle.start_recorded()
    assert (lifecycle.outcomes, lifecycle.must_record) == ((), False)


def test_time_spent_preparing_is_not_run_time():
    assert after(StartMode.AT_ONCE, "begin", "finish").took == 10
    assert after(StartMode.AT_ONCE, "begin", "prepare", "proceed", "finish").took == 7
    assert after(StartMode.AT_ONCE, "hand_back").took is None


def test_an_interrupted_execution_does_not_begin_and_keeps_the_first_reason():
    lifecycle = Lifecycle()
    lifecycle.interrupt("timeout", stack="here")
    lifecycle.interrupt("stop")
    assert not lifecycle.begin(1)
    assert (lifecycle.phase, lifecycle.interruption, lifecycle.stack) == (
        "claimed",
        "timeout",
        "here",
    )


def test_one_that_is_interrupted_while_preparing_never_started():
    lifecycle = after(StartMode.AT_ONCE, "begin", "prepare")
    lifecycle.interrupt("stop")
    assert not lifecycle.proceed(12)
    assert lifecycle.cut_short
    assert not lifecycle.finish(13)


def test_work_is_cut_short_only_if_the_handler_noticed_or_was_forced():
    unaware, aware, forced = (after(StartMode.AT_ONCE, "begin") for _ in range(3))
    assert not aware.notice_interruption()
    unaware.interrupt("cancel")
    aware.interrupt("cancel")
    forced.interrupt("cancel", force=True)
    assert aware.notice_interruption()
    assert [each.cut_short for each in (unaware, aware, forced)] == [False, True, True]


def test_a_handler_that_outlives_its_ending_cannot_revive_the_execution():
    lifecycle = after(StartMode.AT_ONCE, "begin")
    lifecycle.interrupt("stop", force=True)
    assert lifecycle.finish(11)
    lifecycle.prepare(12)
    assert not lifecycle.proceed(13)
    assert lifecycle.phase == "ended"
