"""`Registry`: everything that an app's code declares, indexed for a worker to look up."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from skiplock.client.enqueue import Scheduled
from skiplock.client.signal import Signal
from skiplock.codecs import Codec
from skiplock.codecs.codebook import Codebook, check_codec, conceals, names_of
from skiplock.errors import InvalidOption, InvalidPayload
from skiplock.model import outcome, validation
from skiplock.model.job import guard_errors, secrets_of
from skiplock.model.manifest import Manifest, TaskInfo
from skiplock.model.options import Policy, all_secret, dump_options
from skiplock.model.outcome import Outcome
from skiplock.model.record import NewJob, Record
from skiplock.model.sentinels import home_queue
from skiplock.model.workflows.inputs import data_of
from skiplock.store.source import Source
from skiplock.tasks.definition import Definition, HandlerDefinition, TaskDefinition
from skiplock.tasks.inject import Provider


class Registry:
    """The definitions that a worker can run, by task name and by queue, and the schedules."""

    def __init__(self) -> None:
        self.tasks: dict[str, TaskDefinition] = {}
        self.handlers: dict[str, HandlerDefinition] = {}
        self.definitions: list[Definition] = []
        self.schedules: dict[str, Scheduled] = {}
        # The options of each declared limiter, and the same in their stored form.
        self.limiter_options: dict[str, Mapping[str, Any]] = {}
        self.limiters: dict[str, str | None] = {}
        self.signals: dict[str, Signal[Any]] = {}
        self.has_durable = False
        self.middleware: list[Provider] = []
        # What integrations put around each step of a durable function, outermost first.
        self.step_middleware: list[Provider] = []
        # From `propagate`: the headers that a batch's jobs and duplicates must agree on, and the
        # variables that a job must not inherit from whatever started its worker.
        self.context_headers: tuple[str, ...] = ()
        self.propagated_variables: set[ContextVar[Any]] = set()
        self.queue_middleware: dict[str, tuple[Provider, ...]] = {}
        self.codebook = Codebook(self._declared_for)
        # The queues that have an external source.
        self.sources: Mapping[str, Source] = {}
        self._queue_secrets: dict[str, tuple[str, ...]] = {}
        self._infos: dict[Definition, TaskInfo] = {}
        self.overrides: dict[Provider, Provider] = {}
        # Called with the name of an unknown task. It may import and so declare that task.
        self.discover: Callable[[str], None] | None = None

    def find(self, queue: str, task: str | None) -> Definition | None:
        if found := self.handlers.get(queue) or self.tasks.get(task or ""):
            return found
        if task and self.discover:
            self.discover(task)
        return self.tasks.get(task or "")

    def policy(self, queue: str, task: str | None) -> Mapping[str, Any]:
        definition = self.find(queue, task)
        return definition.policy if definition else {}

    def _declared_for(self, queue: str, task: str | None) -> tuple[Codec | None, str]:
        """The codec of a job's task or handler, and the queue that its task is declared in."""
        of_task = self.tasks.get(task or "")
        candidates = of_task, self.handlers.get(queue)
        codec = next((each.codec for each in candidates if each and each.codec), None)
        return codec, of_task.queue if of_task else queue

    def signal_codec(self) -> Codec | None:
        """A sender cannot know which job will receive a signal, so it encrypts if any might."""
        durable = (each for each in self.tasks.values() if each.is_durable)
        codecs = [
            self.codebook.default,
            *(self.codebook.codec_for(e.queue, e.name) for e in durable),
        ]
        return next(filter(_encrypts, codecs), self.codebook.default)

    def middleware_for(self, queue: str, definition: Definition) -> list[Provider]:
        """Return the middleware for a job, outermost first."""
        return [*self.middleware, *self.queue_middleware.get(queue, ()), *definition.middleware]

    def sole(self, queue: str) -> Definition | None:
        """Return the queue's definition if it has exactly one."""
        found = [each for each in self.definitions if each.queue == queue]
        return found[0] if len(found) == 1 else None

    def info(self, definition: Definition) -> TaskInfo:
        """Describe a definition, except for its arguments, which would need its annotations."""
        known = self._infos
        return known.get(definition) or known.setdefault(definition, self._describe(definition))

    def _describe(self, definition: Definition) -> TaskInfo:
        task = definition.name if isinstance(definition, TaskDefinition) else None
        # A handler may have these options as its router's defaults, but they apply only to tasks.
        get, queue = (definition.options if task else {}).get, definition.queue
        needs = [option for option in ("unique", "group") if get(option)]
        unique = get("unique")
        if _encrypts(self.codebook.codec_for(queue, task)):
            needs.append("codec")
        return TaskInfo(
            queue,
            task,
            priority=get("priority", 0),
            secret=all_secret(definition.options, {"secret": self._queue_secrets.get(queue, ())}),
            needs=tuple(needs),
            aliases=get("aliases", ()),
            expires=get("expires"),
            unique=unique and (unique.until, unique.replace, unique.wait, unique.max_wait),
            function=_path_of(definition),
            limiters=tuple(sorted(definition.limiter_names)),
        )

    def task_info(self, queue: str, task: str | None) -> TaskInfo | None:
        definition = self.find(queue, task)
        return self.info(definition) if definition else None

    def with_keys(self, job: NewJob, *, has_outputs: bool) -> NewJob:
        """Give a job that is sent by name the keys and costs that this app's code declares."""
        definition = self.find(job.queue, job.task)
        if definition and not has_outputs:
            with suppress(InvalidPayload):  # Another release of the task may take this data.
                limiters, _ = definition.derive_keys(job.limiters, definition.content(job.payload))
                return replace(job, limiters=limiters)
        return job

    def lacks_keys(self, record: Record) -> bool:
        definition = self.find(home_queue(record.queue), record.task)
        return bool(definition and definition.lacks_keys(record.limiters))

    def keys_outcome(self, record: Record, policy: Policy) -> Outcome | None:
        """The outcome of a claimed job that was stored without its keys and costs, or else None."""
        definition = self.find(home_queue(record.queue), record.task)
        if not (definition and definition.lacks_keys(record.limiters)):
            return None
        inputs, codebook = record.inputs, self.codebook
        try:
            if record.is_message:
                self.sources[record.queue].check_options(definition.title, {"limiters": True})
            data = data_of(record.payload, inputs, codebook)
            content = definition.content(data, inputs.outputs if inputs else ())
            return outcome.with_keys(record, *definition.derive_keys(record.limiters, content))
        except BaseException as error:  # A key function may raise anything.
            guard_errors(record, codebook, secrets_of([record], codebook, policy.secret))
            if isinstance(error, InvalidPayload):
                return outcome.undecodable(record, policy, error, definition.fingerprint)
            if isinstance(error, InvalidOption):
                return outcome.failed(record, policy, error)
            return outcome.raised(record, policy, error, 0, ignores_on=True)

    def manifest(self, queues: Mapping[str, str | None]) -> Manifest:
        tasks = sorted(map(self.info, list(self.definitions)), key=attrgetter("key"))
        codebook = self.codebook
        named = {*queues, *codebook.of_queue, *(each.queue for each in tasks)}
        encrypted = [
            name for name in named if _encrypts(codebook.of_queue.get(name) or codebook.default)
        ]
        return Manifest(dict(queues), tasks, sorted(encrypted), dict(self.limiters))

    def set_codecs(self, default: object, old: object) -> None:
        if default is not None:
            self.codebook.default = self.codebook.learn(check_codec("codec", default))
        if not isinstance(old, list | tuple):
            raise validation.refuse("old_codecs", "a list", type(old))
        for codec in old:
            self.codebook.learn(check_codec("each of old_codecs", codec), writes=False)

    def configure_queue(
        self,
        queue: str,
        codec: Codec | None,
        middleware: tuple[Provider, ...],
        secret: tuple[str, ...],
    ) -> None:
        """Equivalent values may be set again: a web app declares its queues at each start."""
        had, before = self.codebook.of_queue.get(queue), self.queue_middleware.get(queue)
        if codec and had and names_of(codec) != names_of(had):
            raise InvalidOption(f"queue {queue!r}: it already has the codec {names_of(had)}.")
        if middleware and before and list(map(_kind, middleware)) != list(map(_kind, before)):
            raise InvalidOption(f"queue {queue!r}: it already has middleware. Give it all at once.")
        if codec:
            self.codebook.of_queue[queue] = self.codebook.learn(codec)
        if middleware:
            self.queue_middleware[queue] = middleware
        if secret:
            self._queue_secrets[queue] = secret
        if codec or secret:
            self._infos = {}

    def check_limiter(self, name: str, options: Mapping[str, Any]) -> None:
        if self.limiter_options.get(name, options) != options:
            raise InvalidOption(
                f"limiter {name!r}: it is already declared, with other options. Give them all in "
                "one place, or change them at run time with override()."
            )

    def add_limiter(self, name: str, options: Mapping[str, Any]) -> None:
        self.limiter_options[name] = options
        # A new mapping, since a worker's threads may be reading the old one.
        self.limiters = self.limiters | {name: dump_options(options)}

    def options_in(self, queue: str) -> list[tuple[str, Mapping[str, Any]]]:
        """The title and options of each task or handler that is declared in a queue."""
        return [(each.title, each.options) for each in self.definitions if each.queue == queue]

    def check(self, new: Definition) -> None:
        if source := self.sources.get(new.queue):
            source.check_options(new.title, new.options)
        if handler := self.handlers.get(new.queue):
            raise InvalidOption(f"{new.title}: {_path_of(handler)} takes every job of that queue.")
        if isinstance(new, TaskDefinition):
            for name in (new.name, *new.aliases):
                if name in self.tasks:
                    raise InvalidOption(
                        f"{new.title}: {_path_of(self.tasks[name])} already has the name {name!r}. "
                        "Give one of them another with name=."
                    )
        elif task := next((t for t in self.tasks.values() if t.queue == new.queue), None):
            raise InvalidOption(f"{new.title}: it would take the jobs of {task.title}.")

    def add(self, new: Definition) -> None:
        self.definitions.append(new)
        self.has_durable |= new.is_durable
        if new.codec:
            self.codebook.learn(new.codec)
        if isinstance(new, TaskDefinition):
            self.tasks |= dict.fromkeys((new.name, *new.aliases), new)
        elif isinstance(new, HandlerDefinition):
            self.handlers[new.queue] = new

    def remove(self, part: "Registry") -> None:
        self.definitions = [each for each in self.definitions if each not in part.definitions]
        self.tasks = {k: v for k, v in self.tasks.items() if k not in part.tasks}
        self.handlers = {k: v for k, v in self.handlers.items() if k not in part.handlers}
        self._infos = {}
        self.signals = {k: v for k, v in self.signals.items() if k not in part.signals}
        for name in part.schedules:
            del self.schedules[name]


def _encrypts(codec: Codec | None) -> bool:
    return bool(codec and conceals(names_of(codec)))


def _kind(middleware: Provider) -> object:
    return getattr(middleware, "__qualname__", type(middleware))


def _path_of(definition: Definition) -> str:
    function = definition.function
    return f"{function.__module__}.{getattr(function, '__qualname__', type(function).__name__)}"
