"""Editing what Sentry is about to send: removing secrets, and dropping duplicates."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from functools import cache
from logging import LogRecord
from typing import Any

from skiplock.client import event_bus
from skiplock.model.encryption import ENCRYPTED, is_concealed
from skiplock.model.redaction import CUT
from skiplock.worker.context import current_execution
from skiplock.worker.execution.execution import Execution

SentryEvent = dict[str, Any]
Hint = dict[str, Any]
Edit = Callable[[SentryEvent, Hint], SentryEvent | None]

ORIGIN = "auto.queue.skiplock"

_MASKER = "skiplock_masker"
_DEEPEST = 8
_SOURCE = "pre_context", "context_line", "post_context"
# The SDK and Skiplock fill these contexts, and masking an id in them would break the trace.
_OWN_CONTEXTS = "trace", "runtime", "profile", "skiplock"
# The attributes of logs and spans that describe the program, and never a job's data.
_OWN_ATTRIBUTES = "sentry.", "skiplock.", "messaging.", "code.", "logger.", "process.", "thread."
_MESSAGE_ATTRIBUTES = "sentry.message."


def install_filters(sdk: Any) -> None:
    _drop_duplicates(sdk)
    # Event processors see no logs, no streamed spans, and no stack that is attached to a message.
    options = sdk.get_client().options
    edits = {"before_send": _mask_stacks, "before_send_log": _mask, "before_send_span": _mask}
    if "before_send_transaction" in options:  # Early 2.x releases attach a stack to these too.
        edits["before_send_transaction"] = _mask_stacks
    for name, edit in edits.items():
        if not isinstance(own := options.get(name), _BeforeSend):  # Each `init` has new options.
            options[name] = _BeforeSend(edit, own or (options.get("_experiments") or {}).get(name))


class _BeforeSend:
    """Calls our function, and then the application's own."""

    def __init__(self, ours: Edit, own: Edit | None) -> None:
        self._ours, self._own = ours, own

    def __call__(self, item: SentryEvent, hint: Hint) -> SentryEvent | None:
        edited = self._ours(item, hint)
        return self._own(edited, hint) if edited and self._own else edited


def mask_event(execution: Execution, event: SentryEvent, hint: Hint) -> SentryEvent | None:
    """The event processor of an execution's scope, which the threads that it starts inherit."""
    if (record := hint.get("log_record")) and _is_sent_by_child(execution, record.process):
        return None
    masker = hint[_MASKER] = EventMasker(execution)
    return masker.mask(event)


def _mask_stacks(event: SentryEvent, hint: Hint) -> SentryEvent:
    masker = hint.get(_MASKER)
    for frame in _frames(event):
        # These variables hold the payloads of all the jobs that the worker has claimed.
        if str(frame.get("module")).startswith("skiplock."):
            frame.pop("vars", None)
        if masker:
            masker.mask_frame(frame)
    return event


def _mask(item: SentryEvent, hint: Hint) -> SentryEvent | None:
    if not (execution := current_execution.get(None)):
        return item
    if "body" in item and _is_sent_by_child(execution, item["attributes"].get("process.pid")):
        return None
    return EventMasker(execution).mask_log_or_span(item)


def _is_sent_by_child(execution: Execution, process: int | None) -> bool:
    """Whether a child process has given a log record to Sentry, and has also passed it on."""
    has_child = execution.sentry is not None and execution.sentry.child_reports
    return has_child and process not in (None, os.getpid())


@cache
def _drop_duplicates(sdk: Any) -> None:
    def drop(event: SentryEvent, hint: Hint) -> SentryEvent | None:
        return None if (record := hint.get("log_record")) and _repeats_a_failure(record) else event

    sdk.scope.add_global_event_processor(drop)


def _repeats_a_failure(record: LogRecord) -> bool:
    if record.name == "skiplock":
        outcome = getattr(record, "skiplock_outcome", None)
        return outcome in ("failed", "retried") or hasattr(record, "skiplock_counts")
    # Django logs each failed task too. Our backend tells it from the event bus.
    return record.funcName == "log_task_finished" and any(
        frame.f_globals is vars(event_bus) for frame, _ in traceback.walk_stack(sys._getframe())
    )


def _entries(event: SentryEvent, name: str) -> list[dict[str, Any]]:
    found = event.get(name) or []
    return list(found.get("values") or () if isinstance(found, dict) else found)


def _frames(event: SentryEvent) -> Iterator[dict[str, Any]]:
    for entry in (*_entries(event, "exception"), *_entries(event, "threads")):
        if isinstance(stack := entry.get("stacktrace"), dict):
            yield from stack.get("frames", ())


class EventMasker:
    """Takes one execution's secrets out of an event, or all of its data if it is encrypted."""

    def __init__(self, execution: Execution) -> None:
        self._secrets = execution.secrets()
        self._is_encrypted = any(map(is_concealed, execution.records))
        # A durable function's variables hold the secrets of all its steps and signals.
        self._is_durable = execution.is_in_durable_function()

    def mask_log_or_span(self, item: dict[str, Any]) -> dict[str, Any]:
        given = item["attributes"]
        own = {
            name: value
            for name, value in given.items()
            if name.startswith(_OWN_ATTRIBUTES) and not name.startswith(_MESSAGE_ATTRIBUTES)
        }
        item["attributes"] = self._data({n: given[n] for n in given if n not in own}) | own
        if "body" in item:
            item["body"] = self._text(item["body"])
        elif own.get("sentry.origin") != ORIGIN:
            item["name"] = self._text(item["name"])
        return item

    def mask(self, event: SentryEvent) -> SentryEvent:
        for entry in _entries(event, "exception"):
            entry["value"] = self._text(entry.get("value"))
        if "message" in event:
            event["message"] = self._text(event["message"])
        if entry := event.get("logentry", {}):
            texts = {name: self._text(entry.get(name)) for name in ("message", "formatted")}
            event["logentry"] = texts  # Without the parameters, which have no names to go by.
        if "extra" in event:
            event["extra"] = self._data(event["extra"])
        # These are copied, since the scope keeps the originals.
        if crumbs := _entries(event, "breadcrumbs"):
            event["breadcrumbs"] = {"values": [self._entry(each, "message") for each in crumbs]}
        if isinstance(spans := event.get("spans"), list):
            event["spans"] = [self._entry(each, "description") for each in spans]
        # The application has chosen these for Sentry, so an encrypted job keeps them too.
        for name in event.keys() & {"tags", "user"}:
            event[name] = self._labels(event[name])
        for name, context in list(event.get("contexts", {}).items()):
            if name not in _OWN_CONTEXTS:
                event["contexts"][name] = self._labels(context)
        return event

    def mask_frame(self, frame: dict[str, Any]) -> None:
        # A variable may hold a secret in a form that no search finds, such as a slice of it.
        keeps_variables = not (self._is_encrypted or self._secrets.has_marks or self._is_durable)
        if (variables := frame.pop("vars", None)) and keeps_variables:
            frame["vars"] = self._data(variables)
        for name in frame.keys() & _SOURCE:
            frame[name] = self._labels(frame[name])

    def _entry(self, entry: Mapping[str, Any], text: str) -> dict[str, Any]:
        return {**entry, text: self._text(entry.get(text)), "data": self._data(entry.get("data"))}

    def _text(self, text: object) -> str | None:
        if text is None:
            return None
        return ENCRYPTED if self._is_encrypted else self._secrets.mask(str(text))

    def _data(self, data: object) -> Any:
        return {} if self._is_encrypted or not data else self._secrets.redact(_plain(data))

    def _labels(self, labels: object) -> Any:
        return self._secrets.redact(_plain(labels), by_name=True)


def _plain(value: object, depth: int = 0) -> Any:
    """JSON values, since the SDK would take the repr of any other value after the masking."""
    if value is None or isinstance(value, str | int | float):
        return value
    if depth == _DEEPEST:
        return CUT
    if isinstance(value, Mapping):
        return {str(name): _plain(each, depth + 1) for name, each in value.items()}
    if isinstance(value, list | tuple | set):
        return [_plain(each, depth + 1) for each in value]
    try:
        return value.isoformat() if isinstance(value, datetime) else repr(value)
    except Exception:
        return f"<{type(value).__name__}>"
