"""Enqueuing workflows, and `Workflow`: a reference to a stored one, typed by its result."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any, Generic, Literal, TypedDict, TypeVar, get_args

from skiplock.client import notifications
from skiplock.client.client import Client
from skiplock.client.handle import Handle, job_id
from skiplock.client.selection import Selection
from skiplock.client.waiters import Awaited
from skiplock.db.connection import StoreConnection
from skiplock.errors import (
    InvalidOption,
    JobNotFound,
    UsageError,
    WorkflowCancelled,
    WorkflowFailed,
    WorkflowNotFound,
)
from skiplock.model import validation
from skiplock.model.call import Call
from skiplock.model.durable.context import refuse_in_function
from skiplock.model.job import to_datetime
from skiplock.model.record import State
from skiplock.model.serialization import ANY
from skiplock.model.validation import Duration
from skiplock.model.workflows.builder import Calls, Composition, wanted_of
from skiplock.model.workflows.diagram import Diagram
from skiplock.model.workflows.inputs import Outputs, Refs
from skiplock.store import bulk
from skiplock.store.maintenance import BATCH_SIZE
from skiplock.store.queries.filters import LAST_ID, PAGE
from skiplock.store.source import STORE
from skiplock.store.workflows import create, maintenance, read, repair, rows, step_inputs
from skiplock.store.workflows.cancelling import cancel

T = TypeVar("T")
R_co = TypeVar("R_co", covariant=True)

WorkflowState = Literal["running", "completed", "failed", "cancelled"]

_CHECKS: dict[str, validation.Check] = {
    "name": validation.optional(validation.key),
    "retention": validation.optional(validation.duration),
    "failed_retention": validation.optional(validation.duration),
    "connection": lambda option, value: value,
}
_FILTER_CHECKS: dict[str, validation.Check] = {
    "state": validation.one_of(*get_args(WorkflowState)),
    "name": validation.key,
    "after": job_id,
    "limit": validation.integer(1, PAGE),
}


class WorkflowOptions(TypedDict, total=False):
    """The options of `Skiplock.enqueue_workflow`.

    Attributes:
        name: A name to show and to filter by. It need not be unique.
        retention: How long the workflow and its steps are kept after it completes or is cancelled.
            The default is 7 days, and None is for ever.
        failed_retention: The same for a failed workflow. The default is for ever.
        connection: Your database connection or session, to join its transaction. By default the
            call joins the running handler's `Transaction`, if there is one. False always commits at
            once.
    """

    name: str | None
    retention: Duration | None
    failed_retention: Duration | None
    connection: object


@dataclass(frozen=True, slots=True)
class WorkflowStatus:
    """A snapshot of a workflow.

    Attributes:
        id: The workflow's id.
        name: The workflow's name, if it has one.
        state: "running" until every step has ended. Then "failed" if any step failed, or else
            "cancelled" if any was cancelled or deleted, or else "completed".
        counts: The number of steps in each job state. Steps that did not run because of how another
            step ended are counted as "skipped".
        created_at: When the workflow was enqueued.
        finished_at: When the workflow ended, or None.
    """

    id: int
    name: str | None
    state: WorkflowState
    counts: dict[str, int]
    created_at: datetime
    finished_at: datetime | None


class WorkflowFilter(TypedDict, total=False):
    """The filters of `Skiplock.workflows`.

    Attributes:
        state: The workflow's state.
        name: The workflow's name.
        after: The id of the previous page's last workflow, to get the next page.
        limit: The most workflows to return: 100 by default, and up to 1,000.
    """

    state: WorkflowState
    name: str
    after: int
    limit: int


def find_workflows(client: Client, given: Mapping[str, Any]) -> "list[Workflow[Any]]":
    get = validation.check_all("workflows", given, _FILTER_CHECKS).get
    query = get("state"), get("name"), get("after", LAST_ID), get("limit", 100)
    return [Workflow(client, id) for id in client.run(read.newest, *query)]


class WorkflowEnqueue:
    """One `enqueue_workflow` call: the steps that its blocking and async forms share."""

    def __init__(self, client: Client, calls: Calls, options: Mapping[str, Any]) -> None:
        refuse_in_function("enqueue this workflow")
        options = validation.check_all("enqueue_workflow", options, _CHECKS)
        self._client = client
        self.connection = options.pop("connection", None)
        self._composition = Composition(wanted_of(calls))
        graph = client.pipeline.graph(self._composition, **options)
        roots = [step.job for step in graph.steps if not step.parents]
        self._subject = notifications.subject(roots)
        self.operation = create.start, graph, client.notification(self._subject)

    def started(self, started: create.CreatedWorkflow) -> "Workflow[Any]":
        if self._subject is not None and self._client.chosen(self.connection) is None:
            self._client.wake_here(self._subject)
        steps = dict(zip(self._composition.calls, started.ids, strict=True))
        return Workflow(self._client, started.id, started.tag, steps)


class Workflow(Generic[R_co]):
    """A reference to a stored workflow, typed by the workflow's result.

    Attributes:
        id: The workflow's id.
    """

    def __init__(
        self, client: Client, id: int, tag: int | None = None, steps: Mapping[Call[Any], int] = {}
    ) -> None:
        self._client = client
        self.id = id
        self._tag = tag
        self._steps = steps

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Workflow) and (self._client, self.id) == (other._client, other.id)

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Workflow {self.id}>"

    def handle(self, call: Call[T]) -> Handle[T]:
        """Make a handle for one step, without any I/O.

        This works only on the object that `enqueue_workflow` returned.

        Args:
            call: One of the calls that the workflow was enqueued with.

        Returns:
            A typed handle for the call's job.

        Raises:
            InvalidOption: The call is not a known step of this workflow.
        """
        if not isinstance(call, Call) or call not in self._steps:
            raise InvalidOption(f"{call!r} is not among the calls that {self!r} was enqueued with.")
        return Handle(self._client, self._steps[call], call._result)

    def steps(self) -> Selection:
        """Select the workflow's jobs, without any I/O.

        Returns:
            A selection, to find, count or change the steps.
        """
        return Selection(self._client, {"workflow": self.id})

    def get(self) -> WorkflowStatus:
        """Read the workflow's status.

        Returns:
            Its state, its times and the counts of its steps.

        Raises:
            WorkflowNotFound: The workflow's enqueue was not committed, or it has been deleted.
        """
        return self._client.run(self._status)

    async def aget(self) -> WorkflowStatus:
        """Read the workflow's status.

        Returns:
            Its state, its times and the counts of its steps.

        Raises:
            WorkflowNotFound: The workflow's enqueue was not committed, or it has been deleted.
        """
        return await self._client.off_loop(self.get)

    def join(self, timeout: Duration | None = None) -> WorkflowStatus:
        """Wait until every step has ended, whether or not it completed.

        Args:
            timeout: The longest time to wait, as seconds or a timedelta. None waits without a
                limit.

        Returns:
            The workflow's status.

        Raises:
            ResultTimeout: The workflow did not end in time.
            WorkflowNotFound: The workflow's enqueue was not committed, or it has been deleted.
        """
        self._wait(timeout)
        return self.get()

    async def ajoin(self, timeout: Duration | None = None) -> WorkflowStatus:
        """Wait until every step has ended, whether or not it completed.

        Args:
            timeout: The longest time to wait, as seconds or a timedelta. None waits without a
                limit.

        Returns:
            The workflow's status.

        Raises:
            ResultTimeout: The workflow did not end in time.
            WorkflowNotFound: The workflow's enqueue was not committed, or it has been deleted.
        """
        await self._await(timeout)
        return await self.aget()

    def result(self, timeout: Duration | None = None) -> R_co:
        """Wait for the workflow to end, and return its result.

        Args:
            timeout: The longest time to wait, as seconds or a timedelta. None waits without a
                limit.

        Returns:
            The result of the call that was enqueued, or a list for several calls or a batch. A
            step that was skipped because nothing failed gives None.

        Raises:
            WorkflowFailed: A step failed. The error's `job` is a failed step.
            WorkflowCancelled: The workflow or a step was cancelled. This is a subclass of
                `WorkflowFailed`.
            ResultTimeout: The workflow did not end in time.
            WorkflowNotFound: The workflow's enqueue was not committed, or it has been deleted.
            JobNotFound: A step that gives the result was deleted.
        """
        return self._result(self._wait(timeout))

    async def aresult(self, timeout: Duration | None = None) -> R_co:
        """Wait for the workflow to end, and return its result.

        Args:
            timeout: The longest time to wait, as seconds or a timedelta. None waits without a
                limit.

        Returns:
            The result of the call that was enqueued, or a list for several calls or a batch. A
            step that was skipped because nothing failed gives None.

        Raises:
            WorkflowFailed: A step failed. The error's `job` is a failed step.
            WorkflowCancelled: The workflow or a step was cancelled. This is a subclass of
                `WorkflowFailed`.
            ResultTimeout: The workflow did not end in time.
            WorkflowNotFound: The workflow's enqueue was not committed, or it has been deleted.
            JobNotFound: A step that gives the result was deleted.
        """
        return await self._client.off_loop(self._result, await self._await(timeout))

    def cancel(self, *, cleanup: bool = True, connection: object = None) -> bool:
        """Cancel the waiting steps, and ask the running steps to stop.

        Args:
            cleanup: Whether the steps with `when="failed"`, a batch's `on_failure` and the steps
                that need those still run, as they would after a failure.
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Returns:
            False if the workflow had already ended.

        Raises:
            WorkflowNotFound: The workflow's enqueue was not committed, or it has been deleted.
        """
        return self._client.change(connection, self._cancel, bulk.Position(), cleanup)

    async def acancel(self, *, cleanup: bool = True, connection: object = None) -> bool:
        """Cancel the waiting steps, and ask the running steps to stop.

        Args:
            cleanup: Whether the steps with `when="failed"`, a batch's `on_failure` and the steps
                that need those still run, as they would after a failure.
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Returns:
            False if the workflow had already ended.

        Raises:
            WorkflowNotFound: The workflow's enqueue was not committed, or it has been deleted.
        """
        return await self._client.achange(connection, self._cancel, bulk.Position(), cleanup)

    def retry(self, *, force: bool = False, connection: object = None) -> int:
        """Retry the failed and cancelled steps, and the steps that were skipped because of them.

        Completed steps do not run again. A step that has a dead letter needs a redrive instead.

        Args:
            force: Whether to retry a step even if a step with `when="failed"` has run after it.
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Returns:
            The number of steps that were retried.

        Raises:
            WorkflowNotFound: The workflow's enqueue was not committed, or it has been deleted.
            DatabaseBusy: The workflow changed during your transaction. Run the transaction again.
            UsageError: A clean-up step or an `on_failure` call may have undone earlier steps.
        """
        return self._client.change(connection, self._retry, force)

    async def aretry(self, *, force: bool = False, connection: object = None) -> int:
        """Retry the failed and cancelled steps, and the steps that were skipped because of them.

        Completed steps do not run again. A step that has a dead letter needs a redrive instead.

        Args:
            force: Whether to retry a step even if a step with `when="failed"` has run after it.
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Returns:
            The number of steps that were retried.

        Raises:
            WorkflowNotFound: The workflow's enqueue was not committed, or it has been deleted.
            DatabaseBusy: The workflow changed during your transaction. Run the transaction again.
            UsageError: A clean-up step or an `on_failure` call may have undone earlier steps.
        """
        return await self._client.achange(connection, self._retry, force)

    def delete(self) -> None:
        """Delete a workflow that has ended, with its steps.

        Raises:
            UsageError: The workflow is still running.
            WorkflowNotFound: The workflow's enqueue was not committed, or it has been deleted.
        """
        if self._client.run(self._head).state == "running":
            raise UsageError(f"{self!r} is running, so nothing was deleted. Cancel it first.")
        while self._client.run(maintenance.prune, [self.id], regardless=True) == BATCH_SIZE:
            pass

    async def adelete(self) -> None:
        """Delete a workflow that has ended, with its steps.

        Raises:
            UsageError: The workflow is still running.
            WorkflowNotFound: The workflow's enqueue was not committed, or it has been deleted.
        """
        await self._client.off_loop(self.delete)

    def diagram(self) -> Diagram:
        """Read the workflow's steps, their states and their dependencies.

        Returns:
            A diagram, to render with `mermaid()` or `dot()`.

        Raises:
            WorkflowNotFound: The workflow's enqueue was not committed, or it has been deleted.
        """
        self._client.run(self._head)
        nodes = self._client.run(read.nodes, self.id, titled=True)
        names = {"held": "blocked", "lettered": "failed", "gone": "cancelled"}
        steps: list[tuple[int, str, str | None]] = [
            (n.id, n.title or "deleted", "skipped" if n.skipped else names.get(n.state, n.state))
            for n in nodes
        ]
        returned = self._client.run(read.returned_outputs, self.id)
        edges = [
            (n.id, abs(e), e > 0 or n.id in returned.get(-e, ()))
            for n in nodes
            for e in rows.decode_edges(n.children)
        ]
        return Diagram(steps, edges)

    async def adiagram(self) -> Diagram:
        """Read the workflow's steps, their states and their dependencies.

        Returns:
            A diagram, to render with `mermaid()` or `dot()`.

        Raises:
            WorkflowNotFound: The workflow's enqueue was not committed, or it has been deleted.
        """
        return await self._client.off_loop(self.diagram)

    async def _head(self, db: StoreConnection) -> read.Head:
        head = await read.head(db, self.id)
        if head is None or self._tag not in (None, head.tag):
            raise WorkflowNotFound(
                f"There is no workflow {self.id}. Its enqueue was not committed, or it ended and "
                "its retention has expired."
            )
        return head

    async def _status(self, db: StoreConnection) -> WorkflowStatus:
        head, counts = await self._head(db), await read.counts(db, self.id)
        every = {state: counts[state] for state in (*get_args(State), "skipped")}
        times = datetime.fromtimestamp(head.created_at, UTC), to_datetime(head.finished_at)
        return WorkflowStatus(self.id, head.name, head.state, every, *times)  # type: ignore[arg-type]

    async def _cancel(self, db: StoreConnection, position: bulk.Position, cleanup: bool) -> bool:
        await self._head(db)
        return await cancel(db, self.id, self._client.task_policies, position, cleanup=cleanup)

    async def _retry(self, db: StoreConnection, force: bool) -> int:
        await self._head(db)
        return await repair.retry(db, self.id, None, force=force)

    def _wait(self, timeout: Duration | None) -> str:
        return self._client.waiters.wait(self._awaited(), self._final_state, timeout)

    async def _await(self, timeout: Duration | None) -> str:
        read_state = partial(self._client.off_loop, self._final_state)
        return await self._client.waiters.await_end(self._awaited(), read_state, timeout)

    def _awaited(self) -> Awaited:
        return Awaited("Workflow", self.id, STORE, read.running_among)

    def _final_state(self) -> str | None:
        state = self._client.run(self._head).state
        return None if state == "running" else state

    def _result(self, state: str) -> R_co:
        if state != "completed":
            found = Selection(self._client, {"workflow": self.id, "state": "failed"}).find(100)
            # A job that continued as a workflow fails with the step that was the cause.
            causes = [job for job in found if job.errors[-1].type != "StepFailed"] or found
            raise (WorkflowFailed if state == "failed" else WorkflowCancelled)(self.id, *causes[:1])
        refs, outputs = self._client.run(self._outputs)
        shapes = {id: call._result for call, id in self._steps.items()}

        def value(ref: int, text: str | None) -> Any:
            shape = ANY if ref < 0 and text == "null" else shapes.get(abs(ref), ANY)
            return shape.decode(self._client.codebook.decode(text or "null"))

        if isinstance(refs, int):
            return value(refs, str(outputs))  # type: ignore[no-any-return]
        return [value(*each) for each in zip(refs, outputs, strict=True)]  # type: ignore[return-value]

    async def _outputs(self, db: StoreConnection) -> tuple[Refs, Outputs]:
        try:
            return await step_inputs.outputs_of(db, self.id)
        except KeyError as missing:
            raise JobNotFound(f"{self!r} has no result: job {missing} was deleted.") from None
        finally:
            await self._head(db)  # It may have been pruned meanwhile.
