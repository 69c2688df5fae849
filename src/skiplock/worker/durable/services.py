"""What the durable functions of one worker, or of one child process, have in common."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeVar

from skiplock.client.client import Client
from skiplock.db.connection import Operation
from skiplock.errors import InvalidOption
from skiplock.model.call import Call, Placement
from skiplock.model.durable.records import dump
from skiplock.model.options import Policy, policy_part
from skiplock.model.workflows.builder import title
from skiplock.store.queues import StoredSettings
from skiplock.tasks.definition import TaskDefinition
from skiplock.tasks.inject import Provider
from skiplock.tasks.registry import Registry

T = TypeVar("T")

CONNECTIONS = 2
_STEP_OPTIONS = {"key", "retry", "timeout", "on_timeout", "secret"}


class StepTerms(NamedTuple):
    """How the steps of one task and options are run."""

    # The task's title in records, and then those under its earlier names.
    titles: tuple[str, ...]
    policy: Policy
    middleware: list[Provider]
    secret: str | None
    has_fixed_order: bool


class DurableServices:
    def __init__(
        self,
        client: Client,
        registry: Registry,
        deadline: float,
        on_loop: Callable[[Coroutine[Any, Any, object]], None],
    ) -> None:
        self.client, self._registry, self.on_loop = client, registry, on_loop
        self._deadline = deadline
        self._database: Any = None
        self._threads = ThreadPoolExecutor(CONNECTIONS, "skiplock-durable")
        self._terms: dict[tuple[Placement, str, bool], StepTerms] = {}
        # The worker sets these. A full worker parks a waiting job at once, and a stopping worker
        # hands a job back between two steps.
        self.is_full: Callable[[], bool] = lambda: False
        self.is_stopping: Callable[[], bool] = lambda: False

    async def run(self, operation: Operation[..., T], *args: object, is_async: bool) -> T:
        connector = self.client.connector
        if connector.is_lent_to_jobs:
            call = partial(connector.run, operation, *args)
            return await connector.off_loop(call) if is_async else call()
        if self._database is None:  # Two threads may each make a pool, which does no harm.
            self._database = connector.database(size=CONNECTIONS, deadline=self._deadline)
        call = partial(self._database.run, operation, *args)
        if not is_async:
            return call()
        return await asyncio.get_running_loop().run_in_executor(self._threads, call)

    def sever(self) -> None:
        if self._database:
            self._database.sever()

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        if self._database:
            self._database.close()

    def names_of(self, call: Call[Any]) -> tuple[str, ...]:
        """The name of a call's task or queue, and then the task's earlier names."""
        task = self._registry.find(call.queue, call.task)
        return (task.name, *task.aliases) if isinstance(task, TaskDefinition) else (title(call),)

    def terms(
        self, task: TaskDefinition, placement: Placement, queue: str, in_process: bool
    ) -> StepTerms:
        """`queue` and `in_process` are those of the durable job. Raises `InvalidOption`."""
        if found := self._terms.get(key := (placement, queue, in_process)):
            return found
        given, registry = placement.given, self._registry
        declared = StoredSettings(self.client.declared.get(task.queue))
        _check_step(task, given, task.queue != queue and declared.limits().any, in_process)
        marks = {"secret": registry.info(task).secret}
        policy = Policy.of(declared.policy(), task.policy, marks, policy_part(given), _NO_LETTER)
        # The job's own middleware is already around all of its steps.
        of_queue = registry.queue_middleware.get(task.queue, ()) if task.queue != queue else ()
        terms = StepTerms(
            tuple(f"step {name}" for name in (task.name, *task.aliases)),
            policy,
            [*registry.step_middleware, *of_queue, *task.middleware],
            dump(policy.secret) if policy.secret else None,
            task.arguments.has_fixed_order(),
        )
        if len(self._terms) > 1_000:  # Each call of `using` makes a new placement.
            self._terms = {}
        self._terms[key] = terms
        return terms


_NO_LETTER = {"dead_letter": None}


def _check_step(
    task: TaskDefinition, given: Mapping[str, Any], queue_has_limits: bool, in_process: bool
) -> None:
    for option in given.keys() - _STEP_OPTIONS:
        if given[option] != task.place.get(option):
            raise InvalidOption(
                f"{task.title}: a step cannot have {option}, since it runs inside its job. A step "
                f"takes {', '.join(sorted(_STEP_OPTIONS))}."
            )
    if task.limiters:
        reason = "its limiters admit only jobs"
    elif queue_has_limits:
        reason = f"the limits of the queue {task.queue!r} admit only jobs"
    elif task.is_durable:
        reason = "it is durable itself"
    elif task.in_process and not in_process:
        reason = "it needs a child process"
    else:
        return
    raise InvalidOption(
        f"{task.title} cannot be a step, because {reason}. Run it as a job of its own, with "
        f"job.join({task.name}.prepare(...))."
    )
