"""The definition of a task or a handler: its function, and what a worker needs to call it."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, get_args, get_origin

from skiplock.codecs import Codec
from skiplock.errors import InvalidOption, InvalidPayload
from skiplock.model import limiters
from skiplock.model.job import Job, Running
from skiplock.model.key_functions import (
    CallArguments,
    Content,
    Data,
    check_takes_data,
    group_of,
    wanted_by,
)
from skiplock.model.limiters import PENDING_GROUP, LimiterUse, StoredUses, load_uses
from skiplock.model.options import DEFAULT_QUEUE, PLACE_CHECKS, check_together, policy_part
from skiplock.model.parameters import signature_of
from skiplock.model.record import Record
from skiplock.model.redaction import is_secret_name
from skiplock.model.serialization import IGNORED, Shape
from skiplock.model.signature import Arguments, Supplied, is_depends, resolve, result_shape
from skiplock.model.unique import KeyFunction
from skiplock.model.workflows.inputs import data_of
from skiplock.tasks.inject import Inject, Injection, Provider
from skiplock.tasks.transaction import Transaction, TransactionRequest

Binding = tuple[tuple[Any, ...], dict[str, Any]]


class Definition(ABC):
    batch_size: int | None = None
    # The `group` option, which only a task has.
    group: object = None

    def __init__(self, title: str, function: Callable[..., Any], options: dict[str, Any]) -> None:
        if not callable(function):
            raise InvalidOption(f"{title}: expected a function, got {function!r}.")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidOption(f"{title}: calling a generator would run none of its code.")
        self.title = title
        self.function = function
        self.queue: str = options.get("queue", DEFAULT_QUEUE)
        check_together(title, self.queue, options)
        self.options = options
        self.policy = policy_part(options)
        self.codec: Codec | None = options.get("codec")
        self.middleware: tuple[Provider, ...] = options.get("middleware", ())
        self.limiters: tuple[LimiterUse, ...] = options.get("limiters", ())
        self.limiter_names = frozenset(limiters.names_of(self.limiters))
        _refuse_method(title, function)
        # Do not follow __wrapped__: a plain wrapper may run the coroutine itself.
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self.in_process = options.get("executor") == "process"
        self.on_loop = self.is_async and not self.in_process
        self.on_thread = not (self.is_async or self.in_process)
        supplied = _supplied(title, function)
        self.injections = {k: v for k, v in supplied.items() if isinstance(v, Injection)}
        requests = [each for each in supplied.items() if isinstance(each[1], TransactionRequest)]
        if len(requests) > 1:
            raise InvalidOption(f"{title}: only one transaction can commit with a job.")
        self.transaction: tuple[str, TransactionRequest] | None = next(iter(requests), None)
        self.is_durable: bool = options.get("durable", False)
        if self.is_durable and self.transaction:
            raise InvalidOption(
                f"{title}: a durable function cannot have a Transaction, which would stay open "
                "through its steps and waits. Give the Transaction to one of its steps."
            )
        if self.is_durable:  # A dead letter would be a job without the records.
            self.policy["dead_letter"] = None
        # Whether a worker has only to call it with its stored arguments.
        self.plain = not (supplied or self.is_durable)

    # Annotations are read at first use, so that they may name types that are defined later.
    @cached_property
    def result(self) -> Shape:
        ignores = self.options.get("ignore_result")
        return IGNORED if ignores else result_shape(self.title, self.function)

    @cached_property
    def may_return_none(self) -> bool:
        try:
            self.result.encode(None)
        except InvalidPayload:
            return False
        return True

    @cached_property
    def may_take_secrets(self) -> bool:
        """False if no payload that `bind` accepts can have a name that is usually secret."""
        return True

    @cached_property
    def fingerprint(self) -> str:
        """Eight hex digits that change with the names that a task accepts, at any depth."""
        return ""

    def job(self, record: Record, execution: Running) -> Job[Any]:
        return Job(record, execution.codebook, execution)

    def lacks_keys(self, stored: str | None) -> bool:
        """Whether a job with this `limiters` column has keys or costs yet to be derived."""
        return not limiters.is_complete(stored, self.limiter_names)

    def derive_keys(self, stored: str | None, content: Content) -> tuple[str | None, str | None]:
        """A job's whole `limiters` column, and its group if that was yet to be derived."""
        uses = load_uses(stored)
        group = group_of(self.title, self.group, content) if uses.pending == PENDING_GROUP else None
        lacking = limiters.among(self.limiters, uses.lacks(self.limiter_names))
        return limiters.derive(self.title, lacking, content, StoredUses(uses.uses)).dump(), group

    def check_keys(self, options: Mapping[str, Any]) -> None:
        """Raise if a key or cost function cannot be called with what its jobs have."""
        for option, function in self._key_functions(options):
            try:
                self._check_key_function(function)
            except InvalidOption as error:
                raise InvalidOption(f"{self.title}: {option}: {error}") from None

    def _key_functions(self, options: Mapping[str, Any]) -> list[tuple[str, KeyFunction]]:
        return [
            (f"the {name} for {use._limiter.name!r}", function)
            for use in options.get("limiters", ())
            for name, function in use._functions().items()
        ]

    @abstractmethod
    def _check_key_function(self, function: KeyFunction) -> None: ...

    @abstractmethod
    def content(self, data: str | bytes, outputs: Collection[str] = ()) -> Content:
        """Decode a job's data for key functions. Raises `InvalidPayload`."""

    @property
    @abstractmethod
    def data(self) -> Shape:
        """The shape of a job's payload."""

    @abstractmethod
    def check(self) -> None:
        """Raise now if an annotation cannot be used."""

    @abstractmethod
    def bind(self, records: Sequence[Record], execution: Running) -> Binding | None:
        """Return the arguments for the function, or None if every job was rejected."""


class TaskDefinition(Definition):
    def __init__(self, name: str, function: Callable[..., Any], options: dict[str, Any]) -> None:
        super().__init__(f"task {name!r}", function, options)
        self.name = name
        self.aliases: tuple[str, ...] = options.get("aliases", ())
        # `secret` is stored with each job, since the board may not have the task's code.
        stored = [option for option in (*PLACE_CHECKS, "secret") if option in options]
        self.place = {"queue": self.queue} | {option: options[option] for option in stored}
        self.group = options.get("group")
        self.check_keys(options)

    def _key_functions(self, options: Mapping[str, Any]) -> list[tuple[str, KeyFunction]]:
        unique = options.get("unique")
        keys = [("group", options.get("group")), ("unique", unique and unique.key)]
        return [(name, key) for name, key in keys if callable(key)] + super()._key_functions(
            options
        )

    def _check_key_function(self, function: KeyFunction) -> None:
        wanted_by(function, self.function)

    def functions_of(self, arguments: Collection[str]) -> list[KeyFunction]:
        """The task's key and cost functions that take any of these arguments."""
        functions = [function for _, function in self._key_functions(self.options)]
        return [each for each in functions if {*wanted_by(each, self.function)} & {*arguments}]

    def content(self, data: str | bytes, outputs: Collection[str] = ()) -> Content:
        return CallArguments(self.function, *self.arguments.decode(data, outputs))

    @cached_property
    def arguments(self) -> Arguments:
        return Arguments(self.title, self.function)

    @cached_property
    def fingerprint(self) -> str:
        return self.arguments.fingerprint()

    @cached_property
    def may_take_secrets(self) -> bool:
        keys = self.arguments.keys()
        return keys is None or any(map(is_secret_name, keys))

    @property
    def data(self) -> Shape:
        return self.arguments.shape

    def check(self) -> None:
        _ = self.arguments, self.result

    def bind(self, records: Sequence[Record], execution: Running) -> Binding | None:
        record = records[0]
        try:
            if execution.bare:
                return self.arguments.decode(record.payload)
            data = data_of(record.payload, record.inputs, execution.codebook)
            return self.arguments.decode(data, record.inputs.outputs if record.inputs else ())
        except InvalidPayload as error:
            execution.reject(record, error)
            return None


class HandlerDefinition(Definition):
    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        super().__init__(f"handler of {options['queue']!r}", function, options)
        if self.is_durable:
            raise InvalidOption(f"{self.title}: only a task can be durable, since steps are tasks.")
        self.batch_size = options.get("batch_size")
        self._expected = "list[Job[T]]" if self.batch_size else "Job[T]"
        parameters = iter(signature_of(function).parameters.values())
        first = next(parameters, None)
        if (
            first is None
            or first.kind not in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD)
            or isinstance(first.default, Supplied)
            or any(other.default is other.empty for other in parameters)
        ):
            raise InvalidOption(f"{self.title}: it must take one argument, a {self._expected}.")
        self.check_keys(options)

    def _check_key_function(self, function: KeyFunction) -> None:
        check_takes_data(function)

    def content(self, data: str | bytes, outputs: Collection[str] = ()) -> Content:
        return Data(self.data.decode(data), for_task=False)

    @cached_property
    def data(self) -> Shape:
        first = next(iter(signature_of(self.function).parameters.values()))
        annotation = kind = resolve(self.title, self.function, first.annotation)
        if self.batch_size and (get_origin(kind) or kind) in (list, Sequence):
            kind = (*get_args(kind), Any)[0]
        elif self.batch_size and kind is not Any:
            kind = None
        if kind is not Any and (get_origin(kind) or kind) is not Job:
            raise InvalidOption(
                f"{self.title}: its argument must be a {self._expected}, got {annotation}. "
                "A handler gets a list if, and only if, it has a batch_size."
            )
        return Shape(f"{self.title}: the data", (*get_args(kind), Any)[0])

    def job(self, record: Record, execution: Running) -> Job[Any]:
        data = self.data.decode(data_of(record.payload, record.inputs, execution.codebook))
        return Job(record, execution.codebook, execution, data)

    def check(self) -> None:
        _ = self.data, self.result

    def bind(self, records: Sequence[Record], execution: Running) -> Binding | None:
        decode, codebook = self.data.decode, execution.codebook
        jobs: list[Job[Any]] = []
        for record in records:
            try:
                data = decode(data_of(record.payload, record.inputs, codebook))
                jobs.append(Job(record, codebook, execution, data))
            except InvalidPayload as error:
                execution.reject(record, error)
        if not jobs:
            return None
        return (jobs if self.batch_size else jobs[0],), {}


def _refuse_method(title: str, function: Callable[..., Any]) -> None:
    first = next(iter(signature_of(function).parameters), None)
    owner = getattr(function, "__qualname__", "").split(".")[-2:-1]
    if first in ("self", "cls") and owner not in ([], ["<locals>"]):
        raise InvalidOption(
            f"{title}: a job has no `{first}` to call a method on. Use a function, or declare the "
            "method of one object, as in jobs.task(mailer.send)."
        )


def _supplied(title: str, function: Callable[..., Any]) -> dict[str, Any]:
    defaults = {name: each.default for name, each in signature_of(function).parameters.items()}
    for name, default in defaults.items():
        if default is Transaction:
            raise InvalidOption(f"{title}: write Transaction(), with the parentheses.")
        if default is Inject or is_depends(default):
            raise InvalidOption(f"{title}: write `{name}: ... = Inject(provider)`.")
    return {name: default for name, default in defaults.items() if isinstance(default, Supplied)}


def supply(binding: Binding, name: str, request: Supplied, value: object) -> Binding:
    """Put a value in the place of a parameter's default."""
    args, kwargs = binding
    for at, arg in enumerate(args):
        if arg is request:
            return (*args[:at], value, *args[at + 1 :]), kwargs
    return args, kwargs | {name: value}
