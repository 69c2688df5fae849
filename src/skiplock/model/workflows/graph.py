"""A workflow that is checked and encoded, but not stored yet."""

import msgspec

from skiplock.model.record import NewJob
from skiplock.model.workflows.inputs import Refs

MOST_STEPS = 250_000
MOST_EDGES = 1_000_000
DEFAULT_RETENTION = 7 * 86400.0


class NewStep(msgspec.Struct, omit_defaults=True, gc=False):
    """A step to store. It refers to other steps by their positions in the graph, from 1."""

    job: NewJob
    parents: list[int] = []
    inputs: dict[str, Refs] | None = None
    # Whether it runs only if a parent did not complete.
    on_failure: bool = False


class Graph(msgspec.Struct, omit_defaults=True, gc=False):
    """A workflow to store. Each step comes after its parents."""

    steps: list[NewStep]
    outputs: Refs
    name: str | None = None
    retention: float | None = DEFAULT_RETENTION
    failed_retention: float | None = None
