"""Formats a job's waits, durable calls and emitted values, as text or as JSON."""

from collections.abc import Iterator
from typing import Any

from rich.text import Text

from skiplock.cli.admin import words
from skiplock.cli.admin.output import line
from skiplock.cli.admin.sections import as_text, indented, section, values_json
from skiplock.monitor.durable.timeline import ShownCall, Timeline
from skiplock.monitor.shown import Value
from skiplock.monitor.words import counted, relative, span

LONGEST_LINE = 500

_OF_WAIT = "kind title due_at is_sent workflow"
_OF_CALL = "kind title state began_at ended_at due_at attempts failure errors workflow failed_job"


def as_json(timeline: Timeline) -> dict[str, Any]:
    return {
        "waits": [
            _plain(e, _OF_WAIT) | values_json(key=e.key, recorded=e.recorded, new=e.new)
            for e in timeline.waits
        ],
        "calls": [
            _plain(e, _OF_CALL) | values_json(arguments=e.arguments, result=e.result)
            for e in timeline.calls
        ],
        # An offset may be too large for a JavaScript number.
        "emitted": [
            {"offset": str(e.offset), "at": e.at} | values_json(value=e.value)
            for e in timeline.emitted
        ],
        "compensating_workflow": timeline.compensating,
        "left_out": {
            "waits": timeline.waits_left_out,
            "records": timeline.records_left_out,
            "emitted": timeline.emitted_left_out,
        },
    }


def _plain(source: object, names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names.split()}


def describe(id: int, timeline: Timeline, now: float) -> Iterator[Text]:
    if (wait := timeline.divergence) and wait.recorded and wait.new:
        yield from section(f"Recorded arguments of {wait.title}", as_text(wait.recorded, 2), "red")
        yield from section(f"New arguments of {wait.title}", as_text(wait.new, 2), "red")
        yield Text()
        yield line(f"To go on: skiplock jobs resolve {id} --use recorded, or --use new", "dim")
    if timeline.calls:
        yield from section("Durable calls")
        yield from _left_out(timeline.records_left_out, "earlier record")
        for call in timeline.calls:
            yield from _call(call, now)
    if workflow := timeline.compensating:
        text = f"They are workflow {workflow}: skiplock jobs list --workflow {workflow}"
        yield from section("Compensations", text)
    if timeline.emitted:
        yield from section("Emitted values")
        yield from _left_out(timeline.emitted_left_out, "earlier value")
        for update in timeline.emitted:
            yield from indented(f"{words.stamp(update.at)}  {_brief(update.value)}")


def _left_out(count: int, noun: str) -> Iterator[Text]:
    return indented(f"({counted(count, noun)} left out. See --records.)" * bool(count), "dim")


def _brief(value: Value) -> str:
    text = as_text(value)
    return text if len(text) <= LONGEST_LINE else f"{text[:LONGEST_LINE]}…"


def _call(call: ShownCall, now: float) -> Iterator[Text]:
    took = f" after {span(call.took)}" if call.took is not None else ""
    attempts = f", {counted(call.attempts, 'attempt')}" * bool(call.errors and call.attempts)
    title = line(f"  {words.stamp(call.began_at)}  {call.title}  ")
    yield title + words.state(call.state) + line(took + attempts, "dim")
    due = call.due_at and f"{words.stamp(call.due_at)} ({relative(call.due_at, now)})"
    facts = {
        "Arguments": call.arguments and _brief(call.arguments),
        "Next attempt" if call.kind == "step" else "Until": due,
        "Workflow": call.workflow,
        "Result": call.result and _brief(call.result),
        "Failure": call.failure,
    }
    for name, value in facts.items():
        if value:
            yield Text.assemble((f"    {name:<14}", "dim"), line(value))
    for error in call.errors:
        yield line(f"    Attempt {error.attempt} failed at {words.stamp(error.at)}: {error}", "red")
    if call.errors and call.state != "completed":
        yield from indented(call.errors[-1].traceback, depth=3)
