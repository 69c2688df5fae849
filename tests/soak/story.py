"""What the record and the tables say of one key."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Row(NamedTuple):
    id: int
    state: str
    failures: int
    errors: list[str]
    finished_at: float | None
    result: object
    on_pgmq: bool = False

    @property
    def interrupted(self):
        return self.state == "failed" and self.errors[-1].startswith("Interrupted:")


@dataclass
class Story:
    """All that is known of one key."""

    events: list = field(default_factory=list)
    rows: list = field(default_factory=list)
    effects: int = 0

    def named(self, name):
        return [event for event in self.events if event.name == name]

    @property
    def task(self):
        offered = self.named("offered") or self.named("step") or self.named("action")
        return offered[0].detail if offered else "tick"

    @property
    def base_task(self):
        """Its task without the plain variant's suffix. Under a limit, that is its queue's name."""
        return self.task.removesuffix("_plain")

    @property
    def completed(self):
        return bool(self.rows) and self.rows[0].state == "completed"

    def __str__(self):
        lines = [f"{e.at:.3f} pid {e.pid} {e.name} {e.detail}" for e in self.events[:20]]
        return "\n    ".join([f"{self.effects} effect(s), {self.rows}", *lines])
