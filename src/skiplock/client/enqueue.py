"""Turns a call into the job to store: runs hooks, applies the codec and checks the source."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from sys import modules
from typing import Any, Protocol

from msgspec.structs import replace

from skiplock.client import by_name
from skiplock.client.remote_tasks import Lookup, RemoteTasks
from skiplock.client.sentry import SDK, active_sdk, trace_headers
from skiplock.codecs.codebook import Codebook, conceals, names_in
from skiplock.errors import InvalidOption
from skiplock.model import validation
from skiplock.model.call import Call, unique_step
from skiplock.model.durable.context import refuse_in_function
from skiplock.model.encryption import for_schedule
from skiplock.model.manifest import Manifest, TaskInfo
from skiplock.model.options import Policy, check_headers, load_options
from skiplock.model.outcome import Outcome
from skiplock.model.propagated import CONTEXT_HEADER, context_in, with_context_in_key
from skiplock.model.record import NewJob, Record
from skiplock.model.schedules.plan import Plan
from skiplock.model.sentinels import step_queue
from skiplock.model.serialization import Shape
from skiplock.model.workflows.builder import Composition, title
from skiplock.model.workflows.graph import Graph
from skiplock.store.sources import Sources

Hook = Callable[[Call[Any]], Mapping[str, str] | None]

Scheduled = tuple[Plan, Call[Any] | Composition]
_links, _given = attrgetter("_links"), attrgetter("_given")


class Declarations(Protocol):
    """What the client needs to know about an app's tasks. `Registry` implements it."""

    codebook: Codebook
    # Each declared limiter's options, in their stored form.
    limiters: dict[str, str | None]
    context_headers: tuple[str, ...]

    def policy(self, queue: str, task: str | None) -> Mapping[str, Any]: ...

    def task_info(self, queue: str, task: str | None) -> TaskInfo | None: ...

    def with_keys(self, job: NewJob, *, has_outputs: bool) -> NewJob: ...

    def lacks_keys(self, record: Record) -> bool: ...

    def keys_outcome(self, record: Record, policy: Policy) -> Outcome | None: ...

    def manifest(self, queues: Mapping[str, str | None]) -> Manifest: ...


class EnqueuePipeline:
    def __init__(self, code: Declarations, sources: Sources, remote_tasks: RemoteTasks) -> None:
        self.hooks: list[Hook] = []
        self.codebook = code.codebook
        self._code = code
        self._sources = sources
        self._remote_tasks = remote_tasks

    def job(self, call: Call[Any]) -> NewJob:
        """Hooks see the caller's context, so this runs on the caller's thread."""
        refuse_in_function("enqueue this job")
        if call._links:
            raise InvalidOption(f"{call!r} depends on other calls. Pass it to enqueue_workflow.")
        is_hooked = self.hooks or SDK in modules
        return self.finished(self.hooked(call) if is_hooked else call._job, call)

    def jobs(self, calls: Sequence[Call[Any]]) -> list[NewJob]:
        refuse_in_function("enqueue these jobs")
        changes_all = self.hooks or self.codebook.in_use or self._sources.declared
        changes_all = changes_all or active_sdk()
        if changes_all or any(map(_links, calls)) or any(map(_given, calls)):
            return list(map(self.job, calls))
        return [call._job for call in calls]

    def finished(self, job: NewJob, call: Call[Any], remote: Lookup | None = None) -> NewJob:
        """Apply the options that the job's task declares, in any process, and encode the job."""
        if not call._given:
            return self.encoded(job, call._data)
        if info := self._code.task_info(job.queue, job.task):
            if by_name.lacks_limiters(job, info):
                job = self._code.with_keys(
                    job, has_outputs=bool(call._links and call._links.inputs)
                )
            return self.encoded(by_name.with_task_options(job, info, call._given), call._data)
        if not (info := (remote or self._remote_tasks.current())(job.queue, job.task)):
            return self.encoded(job, call._data)
        by_name.check_keys(job.queue, info, call._given)
        job = self.encoded(by_name.with_task_options(job, info, call._given), call._data)
        if "codec" in info.needs and not conceals(names_in(job.payload)):
            raise by_name.refuse_plain_text(job.queue, info)
        return job

    def secret_names(self, queue: str, task: str | None) -> tuple[str, ...]:
        info = self._code.task_info(queue, task)
        return info.secret if info else ()

    def hooked(self, call: Call[Any], parent: Record | None = None) -> NewJob:
        """`parent` is a job that continues as this call. Its handler has left its context."""
        added = trace_headers()
        for hook in self.hooks:
            if (headers := hook(call)) is not None and not isinstance(headers, Mapping):
                raise validation.refuse(f"what {hook!r} returns", "headers, or None", headers)
            added |= headers or {}
        if parent:
            added = {k: v for k, v in added.items() if not k.startswith(CONTEXT_HEADER)}
            added |= context_in(parent.headers)
        job = call._job
        if job.unique_key:
            job = with_context_in_key(job, {**added, **call.headers}, self._code.context_headers)
        if not added:
            return job
        merged = check_headers("the headers from on_enqueue", {**added, **call.headers})
        return replace(job, headers=merged)

    def graph(
        self,
        composition: Composition,
        *,
        hooked: bool = True,
        parent: Record | None = None,
        **options: Any,
    ) -> Graph:
        sources = self._sources
        used = sources.declared and sources.declared.keys() & {c.queue for c in composition.calls}
        if used and not composition.is_chain():
            sources.declared[min(used)].check_feature("graph")

        is_hooked = hooked and (self.hooks or active_sdk())

        def job_of(call: Call[Any]) -> NewJob:
            _check_step(call)
            job = self.hooked(call, parent) if is_hooked else call._job
            job = self.finished(job, call)
            is_external = job.queue in sources.external
            return replace(job, queue=step_queue(job.queue)) if is_external else job

        return composition.graph(job_of, **options)

    def plan(self, plan: Plan, call: Call[Any] | Composition) -> Plan:
        """Hooks do not run for a schedule, since its ticks have no caller's context."""
        if isinstance(call, Call):
            return replace(plan, job=for_schedule(self.finished(plan.job, call), self.codebook))
        return replace(plan, graph=self.graph(call, hooked=False))

    def plans(self, declared: Mapping[str, Scheduled]) -> dict[str, Plan]:
        return {name: self.plan(*each) for name, each in dict(declared).items()}

    def encoded(self, job: NewJob, data: Shape) -> NewJob:
        if self.codebook.in_use:
            job = replace(job, payload=self.codebook.encode(job.queue, job.task, job.payload, data))
        if self._sources.declared:
            self._sources.check_job(job)
        return job


def _check_step(call: Call[Any]) -> None:
    if call._job.unique_key:
        raise unique_step(title(call))
    if "retention" in (call._job.options or "") and any(
        option.endswith("retention") for option in load_options(call._job.options)
    ):
        raise InvalidOption(
            f"The step {title(call)} is kept as long as its workflow: set the retention there."
        )
