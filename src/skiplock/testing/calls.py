"""Reading a task's jobs back as the calls that made them."""

from collections.abc import Mapping, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar

from msgspec import UNSET
from msgspec.structs import asdict

from skiplock import Enqueuer, Job
from skiplock.model import validation
from skiplock.model.parameters import signature_of
from skiplock.model.record import Origin
from skiplock.model.serialization import models
from skiplock.model.signature import Supplied

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)


class AnyTask(Protocol[P, R_co]):
    """A task of Skiplock's or of `django.tasks`."""

    def enqueue(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...


class Calls:
    def __init__(self, task: Any) -> None:
        self._definition = task._definition if isinstance(task, Enqueuer) else None
        if self._definition:
            self.name: str = self._definition.name
            self._signature = signature_of(self._definition.function)
        elif hasattr(task, "module_path"):
            self.name, whole = task.module_path, signature_of(task.func)
            parameters = list(whole.parameters.values())[task.takes_context :]
            self._signature = whole.replace(parameters=parameters)
        else:
            raise validation.refuse("task", "a task", task)

    def arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments by name and with defaults, so that equal calls compare equal."""
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        stored = {k: v for k, v in bound.arguments.items() if not isinstance(v, Supplied)}
        return {name: models.default_of(value) for name, value in stored.items()}

    def arguments_of(self, job: Job[Any]) -> dict[str, Any]:
        data = job._stored_json("data", job.payload, job._record.inputs)
        if self._definition and Origin.load(job._record.origin).has_inputs:
            # The step may not have its parents' outputs yet.
            given = self._definition.arguments.partial_shape.decode(data)
            return {k: v for k, v in asdict(given).items() if v is not UNSET}
        if self._definition:
            return self.arguments(*self._definition.arguments.decode(data))
        return self.arguments(job.data["args"], job.data["kwargs"])

    def show(self, arguments: Mapping[str, Any]) -> str:
        return f"{self.name}({', '.join(f'{k}={v!r}' for k, v in arguments.items())})"
