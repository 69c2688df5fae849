"""What is run: each scenario is one measure, applied to several systems in turn."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks import systems as s
from benchmarks.measures.drain import drain


@dataclass(frozen=True)
class Scenario:
    name: str
    group: str
    title: str
    measure: Callable
    systems: list[s.System]
    database: str = "postgresql"
    rounds: int = 1


SCENARIOS = [
    Scenario(
        "drain-tuned",
        "drain",
        "PostgreSQL drain",
        drain,
        [s.skiplock, s.pgqueuer_tuned, s.pgqueuer],
        rounds=3,
    ),
]
