"""Manifests: the queues and tasks that each release of an app declares. No I/O."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import msgspec

Declared = Literal["queues", "limiters"]
UniqueTerms = tuple[Literal["started", "finished"] | float, bool, float | None, float | None]


class TaskInfo(msgspec.Struct, frozen=True, omit_defaults=True):
    """A description of a task or a handler, for processes that lack its code."""

    queue: str
    # None for the handler of a whole queue.
    task: str | None = None
    arguments: tuple[str, ...] = ()
    required: tuple[str, ...] = ()
    priority: int = 0
    secret: tuple[str, ...] = ()
    # What a process must supply to enqueue without the code: "unique", "group" or "codec".
    needs: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    expires: float | None = None
    # The options of its `Unique`: `until`, `replace`, `wait` and `max_wait`.
    unique: UniqueTerms | None = None
    # Its module and qualified name.
    function: str = ""
    limiters: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        return self.task or f" {self.queue}"  # Task names have no spaces, so this cannot collide.

    @property
    def names(self) -> tuple[str, ...]:
        return (self.task, *self.aliases) if self.task else ()

    def may_run(self, queue: str, task: str | None) -> bool:
        """A handler runs any job in its queue. So does a task, if the job names no task."""
        return task in self.names or (self.queue == queue and None in (task, self.task))


class Manifest(msgspec.Struct, frozen=True, dict=True):
    """One release of one app: the options of its queues and limiters, and its tasks."""

    queues: dict[str, str | None]
    tasks: list[TaskInfo]
    # The queues in which it encrypts every job.
    encrypted: list[str] = []
    limiters: dict[str, str | None] = {}

    @cached_property
    def body(self) -> str:
        return msgspec.json.encode(self, order="sorted").decode()

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.body.encode()).hexdigest()[:32]

    @cached_property
    def task_queues(self) -> frozenset[str]:
        return frozenset(each.queue for each in self.tasks)

    @cached_property
    def named_queues(self) -> frozenset[str]:
        return self.task_queues.union(self.encrypted)

    @cached_property
    def by_name(self) -> dict[str, TaskInfo]:
        return {name: each for each in self.tasks for name in (each.key, *each.aliases)}

    def is_same_app(self, other: "Manifest") -> bool:
        """Whether the larger manifest has at least half of the smaller's tasks, in the same queues.

        Function names are not compared, since two services may each have a `tasks.delete_user`.
        """
        smaller, larger = sorted((self, other), key=lambda each: len(each.tasks))
        shared = sum(
            any(
                other_task.queue == task.queue
                for name in (task.key, *task.aliases)
                if (other_task := larger.by_name.get(name))
            )
            for task in smaller.tasks
        )
        return 0 < len(smaller.tasks) <= 2 * shared


class OffLimits(NamedTuple):
    """Queues and task names of other apps, which a worker skips when it finds jobs by task name."""

    queues: frozenset[str] = frozenset()
    names: frozenset[str] = frozenset()


class Fleet(NamedTuple):
    """The stored manifests by digest, and those of running workers. Both are oldest first."""

    stored: Mapping[str, Manifest] = {}
    running: Sequence[Manifest] = ()
    # Workers of release 0.1 have no manifest.
    has_old_workers: bool = False

    @property
    def task_queues(self) -> frozenset[str]:
        """The queues in which any app has a task or a handler."""
        return frozenset[str]().union(*(each.task_queues for each in self.stored.values()))

    def declarations(self, kind: Declared, name: str) -> list[str | None]:
        declared = (getattr(each, kind) for each in self.running)
        return [each[name] for each in declared if name in each]

    def lacks(self, own: Manifest) -> bool:
        """Whether an app has tasks, and no release of it has a manifest."""
        return bool(own.tasks) and not any(map(own.is_same_app, self.stored.values()))

    def off_limits(self, own: Manifest) -> OffLimits:
        other_apps = [each for each in self.stored.values() if not own.is_same_app(each)]
        queues = {queue for each in (*other_apps, *self.running) for queue in each.task_queues}
        names = {
            name
            for each in other_apps
            for name in each.by_name.keys() & own.by_name.keys()
            # Otherwise it may be this app from before its queues were renamed.
            if each in self.running or each.by_name[name].function != own.by_name[name].function
        }
        return OffLimits(frozenset(queues - own.task_queues), frozenset(names))

    def find(self, queue: str, task: str | None) -> TaskInfo | None:
        """Describe the newest code that would run such a job, including its queue's encryption."""
        newest_first = [*self.stored.values(), *self.running][::-1]
        keys = TaskInfo(queue).key, task  # A queue's handler takes any job.
        found = [each.by_name[key] for each in newest_first for key in keys if key in each.by_name]
        info = next((each for each in found if each.queue == queue), found[0] if found else None)
        owner = next((each for each in newest_first if queue in each.named_queues), None)
        if owner and queue in owner.encrypted:
            info = info or TaskInfo(queue)
            return msgspec.structs.replace(info, needs=(*info.needs, "codec"))
        return info

    def conflicts(self) -> dict[str, list[str]]:
        """Task names that running workers give to different code, with each function and queue."""
        places: dict[str, set[str]] = {}
        for task in (task for each in self.running for task in each.tasks):
            if task.task:
                places.setdefault(task.task, set()).add(f"{task.function} in {task.queue!r}")
        return {name: sorted(each) for name, each in sorted(places.items()) if len(each) > 1}
