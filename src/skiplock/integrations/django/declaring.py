"""Declares each task of Django's tasks API as a Skiplock task that takes `args` and `kwargs`."""

import copy
import hashlib
import inspect
import json
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from inspect import Parameter
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, Unpack, cast

import msgspec
from django.utils import timezone
from django.utils.module_loading import import_string

from skiplock import (
    Call,
    Enqueuer,
    Handle,
    InvalidOption,
    InvalidPayload,
    current_job,
    events,
)
from skiplock.integrations.django.project import jobs
from skiplock.integrations.django.results import (
    ResultTypeError,
    ResultValueError,
    handle_of,
    result_of,
)
from skiplock.integrations.django.tasks_api import TasksApi, api_of
from skiplock.model import validation
from skiplock.model.call import Output, Placement
from skiplock.model.job import Running
from skiplock.model.key_functions import CallArguments, wanted_by
from skiplock.model.options import TASK_CHECKS, UnplacedOptions
from skiplock.model.parameters import signature_of
from skiplock.model.record import Record
from skiplock.model.redaction import is_secret_name
from skiplock.model.signature import Supplied, unknown_argument
from skiplock.model.unique import digest
from skiplock.tasks.definition import Binding, TaskDefinition
from skiplock.worker import log
from skiplock.worker.reporting import log_capture

if TYPE_CHECKING:
    from django.tasks import Task, TaskResult

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])

OPTION_CHECKS = {k: v for k, v in TASK_CHECKS.items() if k not in ("queue", "priority")}

declared: dict[str, "Declared"] = {}
_declaring = threading.RLock()
_unknown: set[str] = set()
# The packages of the declared tasks.
_apis: list[TasksApi] = []
_subscribed = False


class DjangoTask(Protocol[P]):
    """A task of `django.tasks` or of `django_tasks`."""

    @property
    def module_path(self) -> str: ...

    def enqueue(self, *args: P.args, **kwargs: P.kwargs) -> object: ...


class DjangoResult(Protocol):
    """A `TaskResult` of `django.tasks` or of `django_tasks`."""

    @property
    def id(self) -> str: ...


def options(**given: Unpack[UnplacedOptions]) -> Callable[[F], F]:
    """Give Skiplock's options to a task of `django.tasks`. Put this decorator under `@task`.

    Other backends ignore the options.

    Args:
        **given: The task's options, such as `retry`, `timeout`, `unique` and `group`. They are
            those of `TaskOptions`, except `queue`, `priority`, `name` and `aliases`.

    Returns:
        A decorator that returns the same function.

    Raises:
        InvalidOption: Raised by the decorator if an option is invalid, or if it is above `@task`.
    """

    def mark(function: F) -> F:
        if api_of(function):
            raise InvalidOption(
                f"task {cast(Any, function).name!r}: put @options(...) under @task."
            )
        checked = validation.check_all(f"task {function.__name__!r}", given, OPTION_CHECKS)
        vars(function)["skiplock_options"] = getattr(function, "skiplock_options", {}) | checked
        return function

    return mark


def prepare(task: DjangoTask[P], /, *args: P.args, **kwargs: P.kwargs) -> Call[Any]:
    """Check and encode a call of a task of `django.tasks`, without any I/O.

    Args:
        task: The task. Its queue, priority and `run_after` apply to the call.
        *args: The task's positional arguments.
        **kwargs: The task's keyword arguments.

    Returns:
        A call for `jobs.schedule`, `jobs.enqueue_many` or a workflow.

    Raises:
        InvalidOption: `task` is not a task of `django.tasks`.
        InvalidPayload: The arguments do not fit the task's signature, or include another call's
            output.
        TypeError: An argument is of a type that JSON cannot hold.
        ValueError: An argument is NaN or infinite.
    """
    if not api_of(task):
        raise validation.refuse("prepare", "a task of django.tasks", task)
    given = cast("Task[P, Any]", task)
    ours = declare(given, _some_alias(given))
    return ours.enqueuer(given).prepare(*ours.stored(args, kwargs))


def handle(result: DjangoResult) -> Handle[Any]:
    """Make a handle for the job behind a `TaskResult`, without any I/O.

    Args:
        result: A result from Skiplock's backend.

    Returns:
        A handle, to cancel, edit or wait for the job.
    """
    return handle_of(result.id)


def api_for(task: object) -> TasksApi:
    if not (api := api_of(task)):
        raise validation.refuse("task", "a task of django.tasks", task)
    return api


def declare(task: "Task[..., Any]", alias: str) -> "Declared":
    found = declared.get(name := task.module_path)
    if found is None or found.task.func is not task.func:
        with _declaring:
            found = declared.get(name)
            if found is None or found.task.func is not task.func:
                found = declared[name] = Declared(task, alias)
                if found.api not in _apis:
                    _apis.append(found.api)
    return found


def discover(name: str) -> None:
    """Import a task by its name, since Django allows a task in any module."""
    if name in declared or name in _unknown or "." not in name:
        return
    try:
        if api_of(found := import_string(name)) and found.module_path == name:
            declare(found, _some_alias(found))
            subscribe_to_completions()
    except Exception as error:
        log.warning("Could not import the task %r: %s", name, str(error))
    if len(_unknown) > 10_000:
        _unknown.clear()
    _unknown.add(name)


def _some_alias(task: "Task[..., Any]") -> str:
    """Find our backend's alias. Another backend's task can come here by `using(backend=...)`."""
    from skiplock.integrations.django.backend import Backend

    task_backends = api_for(task).task_backends
    aliases = (task.backend, *task_backends)
    ours = (each for each in aliases if isinstance(task_backends[each], Backend))
    return next(ours, task.backend)


class DjangoDefinition(TaskDefinition):
    """Checks the stored `args` and `kwargs` against the parameters of the task's own function."""

    def __init__(
        self, name: str, run: Callable[..., Any], options: dict[str, Any], own: inspect.Signature
    ) -> None:
        super().__init__(name, run, options)
        parameters = own.parameters.values()
        positional = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        kinds = {p.kind for p in parameters}
        # Each is None if *args or **kwargs lifts the limit.
        self._most_args = None if Parameter.VAR_POSITIONAL in kinds else len(positional)
        self._keywords = None if Parameter.VAR_KEYWORD in kinds else {p.name for p in named}

    @cached_property
    def fingerprint(self) -> str:
        keywords = None if self._keywords is None else sorted(self._keywords)
        return hashlib.sha256(msgspec.json.encode([self._most_args, keywords])).hexdigest()[:8]

    def bind(self, records: Sequence[Record], execution: Running) -> Binding | None:
        if not (binding := super().bind(records, execution)):
            return None
        if (field := self._first_unknown(*binding[0])) is None:
            return binding
        execution.reject(records[0], unknown_argument(self.title, field))
        return None

    def _first_unknown(self, args: list[Any], kwargs: dict[str, Any]) -> str | None:
        if self._most_args is not None and len(args) > self._most_args:
            return "args"  # A positional argument is stored without its name.
        if self._keywords is None or self._keywords.issuperset(kwargs):
            return None
        return next(name for name in kwargs if name not in self._keywords)


class Declared:
    def __init__(self, task: "Task[..., Any]", alias: str) -> None:
        self.task = task
        self.alias = alias
        self.api = api_for(task)
        self._sender = type(self.api.task_backends[alias])
        # What a caller sees of the function.
        self._function = partial(task.func, None) if task.takes_context else task.func
        own = signature_of(self._function, follow_wrapped=False)
        if any(isinstance(each.default, Supplied) for each in own.parameters.values()):
            raise InvalidOption(
                f"task {task.name!r}: Inject and Transaction are for Skiplock's own tasks. "
                "Declare it with @jobs.task."
            )
        self._bind = own.bind
        given = dict(getattr(task.func, "skiplock_options", {}))
        # Positional arguments are stored without names, so any secret name hides all of them.
        if usual := list(filter(is_secret_name, own.parameters)):
            given["secret"] = [*given.get("secret", ()), *usual]
        if callable(given.get("group")):
            given["group"] = self._key_by(given["group"])
        given["limiters"] = [use._wrapped(self._key_by) for use in given.get("limiters", ())]
        if (unique := given.get("unique")) and not isinstance(unique.key, str):
            given["unique"] = copy.copy(unique)
            vars(given["unique"])["key"] = self._key_by(unique.key)
        self._key = given["unique"].key if unique else None
        run: Any = self._arun if inspect.iscoroutinefunction(task.func) else self._run
        given |= {"queue": task.queue_name, "priority": int(task.priority)}
        name = validation.name("task: name", task.module_path)
        checked = jobs._with_defaults(validation.check_all(f"task {name!r}", given, TASK_CHECKS))
        self._ignores_result = checked.get("ignore_result", False)
        definition = DjangoDefinition(name, run, checked, own)
        jobs._add([definition])
        placement = Placement(definition.place)
        self._ours: Enqueuer[..., Any] = Enqueuer(definition, jobs._client, placement)

    def _key_by(self, key: Callable[..., Any] | None) -> Callable[..., Any]:
        """Key functions name the function's own arguments, as they do for any task."""
        if key:
            wanted_by(key, self._function)

        def derive(args: list[Any], kwargs: dict[str, Any]) -> object:
            content = CallArguments(self._function, args, kwargs)
            return content.give_to(key) if key else digest("", None, content.identity())

        return derive

    def stored(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        try:
            self._bind(*args, **kwargs)
        except TypeError as error:
            raise InvalidPayload(f"task {self.task.name!r}: {error}") from None
        if any(map(_has_outputs, (*args, *kwargs.values()))):
            raise InvalidPayload(
                f"task {self.task.name!r}: a task of django.tasks cannot take an output. Order it "
                "with .after(...), or declare it with @jobs.task."
            )
        return _as_json(self.api, [args, kwargs])  # type: ignore[no-any-return]

    def nonce(self, args: list[Any], kwargs: dict[str, Any]) -> str:
        """Return a value unique to the job. Duplicates share it, since they may replace headers."""
        if self._key is None:
            return secrets.token_hex(8)
        key = self._key(args, kwargs) if callable(self._key) else self._key
        return digest("", None, validation.key(f"task {self.task.name!r}: the unique key", key))

    def enqueuer(self, task: "Task[..., Any]", **options: Any) -> Enqueuer[..., Any]:
        if task.queue_name != self.task.queue_name:
            options["queue"] = task.queue_name
        if task.priority != self.task.priority:
            options["priority"] = int(task.priority)
        if at := task.run_after:
            options["at"] = at if timezone.is_aware(at) else timezone.make_aware(at)
        return self._ours.using(**options) if options else self._ours

    # Django requires that a result which cannot be stored fails its task. `Any` would not do that.
    def _run(self, args: list[Any], kwargs: dict[str, Any]) -> object:
        subscribe_to_completions()
        if self.api.has_receivers(started := self.api.task_started):
            with _uncaptured():
                started.send_robust(self._sender, task_result=self._running())
        return self._returned(self.task.func(*self._context(), *args, **kwargs))

    async def _arun(self, args: list[Any], kwargs: dict[str, Any]) -> object:
        subscribe_to_completions()
        if self.api.has_receivers(started := self.api.task_started):
            with _uncaptured():
                await started.asend_robust(self._sender, task_result=self._running())
        return self._returned(await self.task.func(*self._context(), *args, **kwargs))

    def _returned(self, result: object) -> object:
        return result if self._ignores_result else _storable(self.api, result)

    def _running(self) -> "TaskResult[..., Any]":
        job = current_job()
        return result_of(self.api, self.task, job, self.alias, job.worker.name)

    def _context(self) -> list[Any]:
        return (
            [self.api.TaskContext(task_result=self._running())] if self.task.takes_context else []
        )

    def finished(self, event: events.Settled) -> None:
        signal = self.api.task_finished
        if not (isinstance(event, events.Failed) or self.api.has_receivers(signal)):
            return
        result = result_of(self.api, self.task, event.job, self.alias, event.worker.name)
        send = partial(signal.send_robust, self._sender, task_result=result)
        if not isinstance(event, events.Failed):
            send()
            return
        # Receivers find the error in `sys.exc_info()`. This copy of it has no secrets.
        error = log.exception_of(log.loggable(event.error, jobs._database.codebook))
        frames = error.__traceback__
        try:
            raise error
        except BaseException:
            error.__traceback__ = frames
            send()


@contextmanager
def _uncaptured() -> Iterator[None]:
    """Turn off log capture, or the line from Django's receiver would give every job a log."""
    token = log_capture.least_level.set(None)
    try:
        yield
    finally:
        log_capture.least_level.reset(token)


# `task_finished` is sent once the outcome is recorded. So it covers timeouts, crashes and cancels,
# and is never sent for a result that was not stored.
def _on_settled(event: events.Settled) -> None:
    if ours := declared.get(event.job.task or ""):
        ours.finished(event)


jobs.on(events.Failed, _on_settled)
jobs.on(events.Cancelled, _on_settled)


def subscribe_to_completions() -> None:
    """Subscribe only if there is a receiver: an event per job is a quarter of a drain's work."""
    global _subscribed
    if not _subscribed and any(api.has_receivers(api.task_finished) for api in _apis):
        with _declaring:
            if not _subscribed:
                jobs.on(events.Completed, _on_settled)
                _subscribed = True


def _has_outputs(value: object) -> bool:
    return Output in map(type, value if isinstance(value, list | tuple) else [value])


def _storable(api: TasksApi, result: object) -> Any:
    if _has_outputs(result):
        return result
    try:
        return _as_json(api, result)
    except Exception as error:  # The task's work is done, so a retry would repeat it.
        kind = ResultTypeError if isinstance(error, TypeError) else ResultValueError
        raise kind(f"The task's return value cannot be stored as JSON: {error}") from error


def _as_json(api: TasksApi, value: object) -> Any:
    """Convert a value as Django's other backends do: tuples to lists, and every key to text."""
    if value is None:
        return None
    return msgspec.json.decode(_encode(api.normalize_json(value)))


_encode = json.JSONEncoder(allow_nan=False).encode
