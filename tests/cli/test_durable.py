"""The commands that show durable jobs, send signals, and retry or cancel workflows."""

import re
import sys
from types import SimpleNamespace

import pytest

from tests.cli import test_admin
from tests.monitor.durable_jobs import CARD, TICKET, awaiting_approval, diverged, drain, undone

pytestmark = pytest.mark.only("sqlite")
run = test_admin.run


def test_a_durable_job_is_shown_as_text_and_as_json(jobs, run):
    handle = awaiting_approval(jobs)
    text, shown = run(f"jobs show {handle.id}").output, run(f"jobs show {handle.id} --json")
    assert re.search(r"step charge  completed after .*, 2 attempts", text)
    assert "OSError: [hidden] was declined <img src=x>\\x1b[2J" in text
    assert "Emitted values\n" in text
    assert not re.search(f"{CARD}|{TICKET}|hunter22|\x1b", text + shown.output)
    assert [(each["kind"], each["key"]) for each in shown.json["waits"]] == [("signal", "[hidden]")]
    assert shown.json["calls"][4]["result"] == [-1, -2]
    assert shown.json["emitted"][0]["value"]["text"] == "receipt of [hidden]"
    assert "7 earlier records left out" in run(f"jobs show {handle.id} --records 2").output
    [queue] = run("queues --json").json
    assert (queue["parked"], queue["diverged"], queue["why"]) == (1, 0, None)
    handle.cancel()
    drain(jobs)
    shown = run(f"jobs show {handle.id} --json").json
    assert shown["calls"][-1]["state"] == "stopped"
    listing = f"jobs list --workflow {shown['compensating_workflow']}"
    assert listing in run(f"jobs show {handle.id}").output
    assert [job["data"] for job in run(listing, "--json").json] == [{"item": 0}]


@pytest.mark.parametrize("command", [f"signal approved {TICKET}", "jobs signal 1"])
def test_a_signal_is_sent_by_key_or_by_job_and_checked_with_the_app(
    jobs, run, command, monkeypatch
):
    handle = awaiting_approval(jobs)
    monkeypatch.setitem(sys.modules, "signalled", SimpleNamespace(jobs=jobs))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert "Expected `bool`" in run(command, '{"ok": 1}', "--app=signalled:jobs", status=1).stderr
    assert "was not checked" in run(command, '{"ok": true}').stderr
    drain(jobs)
    assert handle.result(0) is True
    assert "is not parked for a signal" in run("jobs signal 1", status=1).stderr


def test_a_divergence_is_shown_and_resolved(jobs, run):
    handle = diverged(jobs)
    assert f"default, job {handle.id}: 1 job diverged" in run("queues").output
    text = run(f"jobs show {handle.id}").output
    assert re.search(
        r'(?s)Recorded arguments of step stamp.*"at": 0.*New arguments.*"at": [1-9]', text
    )
    run(f"jobs resolve {handle.id}", status=2)
    outcome = run(f"jobs resolve 99 {handle.id} --use new --json", status=1).json
    assert (outcome["changed"], [each["id"] for each in outcome["unchanged"]]) == (1, [99])
    drain(jobs)
    assert handle.result(0) > 0


def test_a_retry_after_a_clean_up_says_why_it_is_refused_and_can_be_forced(jobs, run):
    workflow, step, saga, plain = undone(jobs)
    ran = run(f"jobs retry {saga.id} {step.id} {plain.id}", status=1)
    compensated, cleaned_up = ran.stderr.splitlines()
    assert ran.stdout == "Retried 1 job.\n"
    assert "has had its on_failure calls run" in compensated
    assert cleaned_up.endswith("If it does not, add --force.")
    assert re.match(r"Skipped 2 jobs\. .* on_failure calls", run("jobs retry --all").stderr)
    assert "add --force" in run(f"workflows retry {workflow.id}", status=1).stderr
    assert run(f"workflows retry {workflow.id} --force --json").json["retried"] == 1
    drain(jobs)
    run(f"jobs retry {step.id} --force")
    assert "on_failure calls run" in run(f"jobs retry {saga.id} --force", status=1).stderr


def test_a_redrive_after_a_clean_up_needs_force(jobs, run):
    jobs.queue("default", dead_letter="dead")
    undone(jobs)
    ids = [str(job.id) for job in jobs.where(queue="dead")]
    refused = run("jobs redrive", *ids, "--json", status=1).json
    assert refused["changed"] == 1
    assert ["--force" in each["reason"] for each in refused["unchanged"]] == [True]
    assert run("jobs redrive --all --force --json").json["changed"] == 1


@pytest.mark.parametrize(("flags", "state"), [("", "ready"), ("--no-cleanup", "cancelled")])
def test_a_cancelled_workflow_cleans_up_unless_told_not_to(jobs, run, flags, state):
    @jobs.task
    def work() -> None: ...

    cleanup = work.prepare().after(work.prepare(), when="failed")
    workflow = jobs.enqueue_workflow(cleanup, name="[bold]order")
    assert "[bold]order" in run("workflows -s running").stdout
    assert [each["id"] for each in run("workflows --json").json] == [workflow.id]
    assert run(f"workflows cancel {workflow.id} {flags}").stdout.startswith("Cancelled workflow")
    assert workflow.handle(cleanup).get().state == state
    assert "no workflow 99" in run("workflows cancel 99", status=1).stderr
