"""What an operator is told of durable functions, and the signals that an operator sends."""

import asyncio
import re
from contextlib import closing

import pytest

from skiplock import InvalidOption, InvalidPayload, Retry, UsageError, current_job
from skiplock.codecs import Compressed, Encrypted, MessagePack
from skiplock.monitor import Monitor, Operator, Query
from skiplock.monitor.doctor import examine
from skiplock.monitor.shown import Value
from skiplock.store.queries import failures
from tests.monitor.durable_jobs import (
    CARD,
    CODE,
    MARKUP,
    TICKET,
    awaiting_approval,
    diverged,
    drain,
)

sqlite = pytest.mark.only("sqlite")


def test_each_kind_of_wait_is_explained_and_is_no_backlog(jobs, monitor):
    go = jobs.signal("go")

    @jobs.task(name="call", retry=Retry(2, delay=3600), queue="elsewhere")
    async def call() -> None:
        raise OSError("down")

    @jobs.task(durable=True, retry=Retry(2, delay=0))
    async def wait(kind: str) -> None:
        job = current_job()
        if kind == "sleep" and job.attempt == 1:
            raise OSError("crash")
        await {
            "sleep": lambda: job.asleep(7200),
            "signal": lambda: go.areceive(7),
            "deadline": lambda: go.areceive(8, timeout=7200),
            "join": lambda: job.ajoin(call.prepare()),
            "retry": call.astep,
            "many": lambda: asyncio.gather(*(go.areceive(n) for n in range(10, 35))),
        }[kind]()

    at = r"\d{4}-\d\d-\d\d [\d:]{8} UTC \(in [\d.]+ \w+\)"
    expected = {
        "sleep": rf"It sleeps until {at}\.",
        "signal": r'It waits for the signal go with the key "7", with no deadline\.',
        "deadline": rf'It waits for the signal go with the key "8", until {at}\.',
        "join": r"It waits for the jobs of its join call to end, in workflow \d+\.",
        "retry": rf"Its step call failed, and waits until {at} for its next attempt\.",
        "many": r"(It waits for [^.]+\. ){3}It has 22 more waits\.",
    }
    ids = {kind: wait.enqueue(kind).id for kind in expected}
    drain(jobs, queues=["default"])
    for kind, text in expected.items():
        reason = monitor.job(ids[kind]).reason
        assert reason.kind == "waiting"
        assert re.fullmatch(text, reason.text), reason
    [joining] = monitor.job(ids["join"]).timeline.waits
    assert joining.workflow == jobs.where(task="call").find()[0].workflow
    assert all(job.is_parked for job in monitor.page(Query(queue="default"), seconds=9).jobs)
    default, _ = monitor.queues(monitor.queue_counts(None))
    assert (default.stats.blocked, default.stats.parked, default.stats.backlog) == (3, 3, 0)
    assert [group.jobs for group in monitor._client.run(failures.grouped, None)] == []
    found = {each.check: each for each in examine(monitor, 30)}
    assert "default" not in found["queues"].found
    assert found["blocked"].status == "ok"
    go.send(7, None)
    reason = monitor.job(ids["signal"]).reason
    assert reason.kind == "stuck"
    assert reason.text.endswith("a worker has yet to wake it. No worker is running.")


def test_a_timeline_has_each_call_with_its_secrets_hidden(jobs, monitor):
    handle = awaiting_approval(jobs)
    status = monitor.job(handle.id)
    undo, charge, refuse, sleep, join, signal = calls = status.timeline.calls
    assert [(call.title, call.state) for call in calls] == [
        ("on_failure pack", "registered"),
        ("step charge", "completed"),
        ("step refuse", "failed"),
        ("sleep", "completed"),
        ("join pack", "completed"),
        ("signal approved", "unfinished"),
    ]
    assert undo.arguments == Value({"item": 0})
    assert charge.arguments == Value({"card": "[hidden]", "note": MARKUP})
    assert (charge.result, charge.attempts) == (Value("receipt of [hidden]"), 2)
    assert [error.type for error in charge.errors + refuse.errors] == ["OSError", "Fail"]
    assert (refuse.failure, refuse.attempts) == ("step refuse failed", 1)
    assert (sleep.result, sleep.took is None, signal.took) == (None, False, None)
    assert join.result == Value([-1, -2])
    assert join.workflow == jobs.where(task="pack").find()[0].workflow
    [update] = status.timeline.emitted
    assert update.value == Value({"text": "receipt of [hidden]", "password": "[hidden]"})
    assert 'with the key "[hidden]"' in status.reason.text
    assert not re.search(f"{CARD}|{TICKET}", repr(status))

    assert Operator(monitor, "ana").signal_job(handle.id, f'{{"ok": true, "code": "{CODE}"}}') == (
        "approved",
        False,
    )
    with pytest.raises(UsageError, match="has already been sent"):
        Operator(monitor, "ana").signal_job(handle.id, '{"ok": false}')
    drain(jobs)
    assert handle.result(0) is True
    received = monitor.job(handle.id).timeline.calls[-1].result
    assert received == Value({"ok": True, "code": "[hidden]"})


def test_a_divergence_needs_attention_until_it_is_resolved(jobs, monitor):
    handle = diverged(jobs)
    status = monitor.job(handle.id)
    assert status.reason.kind == "stuck"
    assert "called step stamp with other arguments" in status.reason.text
    wait, same = status.timeline.divergence, {"card": "[hidden]", "note": MARKUP}
    assert wait.new.json.pop("at") > 0
    assert (wait.recorded.json, wait.new.json) == ({"at": 0} | same, same)
    [finding] = [each for each in examine(monitor, 30) if each.check == "blocked"]
    assert finding.status == "problem"
    assert finding.found.startswith("default: 1 job diverged")
    assert finding.found.endswith(f"See job {handle.id}.")
    with pytest.raises(UsageError, match="diverged at another call"):
        Operator(monitor, "ana").resolve(handle.id, "new", "step other")
    Operator(monitor, "ana").resolve(handle.id, "recorded", "step stamp")
    with pytest.raises(UsageError, match="is ready, and has no divergence"):
        Operator(monitor, "ana").resolve(handle.id, "new")
    drain(jobs)
    assert handle.result(0) == 0
    assert monitor.job(handle.id).timeline.calls[-1].title == "resolved step stamp with recorded"


def test_only_the_latest_records_are_read_and_the_rest_are_counted(jobs, monitor):
    @jobs.task
    def text(length: int) -> str:
        return "x" * length

    @jobs.task(durable=True)
    def steps() -> None:
        for length in (1, 2, *range(90_000, 90_006), 200_000, 3):
            text.step(length)

    stepped = steps.enqueue()
    drain(jobs)
    shown = monitor.job(stepped.id).timeline
    assert (len(shown.calls), shown.records_left_out) == (7, 3)
    assert [call.result for call in shown.calls[-2:]] == [Value(withheld="large"), Value("xxx")]
    shown = monitor.job(stepped.id, whole=True, most_records=2).timeline
    assert [len(call.result.json) for call in shown.calls] == [200_000, 3]
    assert shown.records_left_out == 8


@pytest.mark.pgmq
def test_any_job_shows_its_latest_emitted_values(jobs, monitor):
    @jobs.task
    def chatter() -> None:
        for n in range(205):
            current_job().emit(n)

    handle = chatter.enqueue()
    drain(jobs)
    shown = monitor.job(handle.id, handle._source.name).timeline
    assert [each.value.json for each in shown.emitted] == list(range(5, 205))
    assert (shown.emitted_left_out, shown.calls) == (5, [])


@sqlite
def test_a_parked_workflow_step_hides_the_secrets_of_its_inputs(jobs, monitor):
    go = jobs.signal("go")

    @jobs.task
    def issue() -> str:
        return TICKET

    @jobs.task(durable=True, secret=["ticket"])
    def redeem(ticket: str) -> None:
        go.receive(ticket)

    workflow = jobs.enqueue_workflow(call := redeem.prepare(issue.prepare().output))
    drain(jobs)
    status = monitor.job(workflow.handle(call).id)
    assert status.timeline.waits[0].key == Value("[hidden]")
    assert TICKET not in repr(status)


@sqlite
def test_codecs_are_decoded_and_a_wholly_secret_call_hides_only_its_own_values(jobs, monitor):
    @jobs.task(codec=Compressed(MessagePack()))
    def packed(text: str) -> str:
        return text[:9]

    @jobs.task(secret=True)
    def private(text: str) -> str:
        return text

    @jobs.task(durable=True)
    def function() -> None:
        job = current_job()
        job.join([packed.prepare("a" * 5000)])
        packed.step(private.step(CARD))
        job.on_failure(packed.using(secret=True).prepare(CODE))

    handle = function.enqueue()
    drain(jobs)
    join, hidden, later, undo = monitor.job(handle.id).timeline.calls
    assert join.result == Value(["a" * 9])
    assert hidden.result == Value("[hidden]")
    assert hidden.arguments == later.arguments == undo.arguments == Value({"text": "[hidden]"})


@sqlite
def test_an_encrypted_job_is_never_shown_and_its_signal_needs_the_code(jobs, monitor, sql, table):
    handle = awaiting_approval(jobs, codec=Encrypted(keys=[bytes(32)]))
    with pytest.raises(UsageError, match=r"is encrypted\. Use --app"):
        Operator(monitor, "ana").signal_job(handle.id, '{"ok": true}')
    with pytest.raises(UsageError, match="encrypts some jobs"):
        Operator(monitor, "ana").send_signal("approved", TICKET, '{"ok": true}')
    with closing(Monitor(jobs)) as with_code:
        status = with_code.job(handle.id)
        assert not re.search("receipt|declined|ticket|skiplock:", repr(status))
        assert status.timeline.calls[4].result == Value(withheld="encrypted")
        assert "with a key that is not shown" in status.reason.text
        Operator(with_code, "ana").signal_job(handle.id, f'{{"ok": true, "code": "{CODE}"}}')
    assert CODE not in str(sql(f"SELECT value FROM {table('job_signal')}"))
    drain(jobs)
    assert handle.result(0) is True


@sqlite
def test_a_signal_that_cannot_be_right_is_not_sent(jobs, monitor, sql, table):
    jobs.signal("price", float)
    with pytest.raises(UsageError, match="No worker has yet said"):
        Operator(monitor, "ana").send_signal("price", "7", "1.5")
    with closing(Monitor(jobs)) as with_code:
        for name, key, value, error, text in [
            ("prise", "7", "1.5", InvalidOption, "Did you mean"),
            ("price", "[hidden]", "1.5", InvalidOption, "no job waits for it"),
            ("price", "7", '"x"', InvalidPayload, "signal 'price'"),
            ("price", "7", "{", InvalidPayload, "signal 'price'"),
            ("price", "7", "0.12345678901234567891", InvalidPayload, "would become"),
        ]:
            with pytest.raises(error, match=text):
                Operator(with_code, "ana").send_signal(name, key, value)
    assert not sql(f"SELECT 1 FROM {table('job_signal')}")


@sqlite
def test_a_secret_that_one_call_names_is_hidden_in_a_join_and_a_compensation(jobs, monitor):
    @jobs.task
    def pay(word: str) -> None: ...

    @jobs.task(durable=True)
    def function() -> None:
        current_job().on_failure(pay.using(secret=["word"]).prepare(CODE))
        current_job().join(pay.using(secret=["word"]).prepare(CODE))

    handle = function.enqueue()
    drain(jobs)
    shown = repr(monitor.job(handle.id).timeline)
    assert "join pay" in shown
    assert CODE not in shown
