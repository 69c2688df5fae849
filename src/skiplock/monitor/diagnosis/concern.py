"""One finding of the diagnosis."""

from typing import Literal, NamedTuple, get_args

# A problem lasts until somebody acts. A warning may be intended, or may pass. A notice explains.
Severity = Literal["problem", "warning", "notice"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)

Cause = Literal[
    # No worker takes the jobs.
    "no_worker",
    "workers_paused",
    "unknown_task",
    "missing_code",
    "unreadable_settings",
    # Something holds the jobs back.
    "paused",
    "limiter",
    "order",
    "limit",
    "slots",
    "turn",
    # The jobs have started, or have failed.
    "overdue",
    "diverged",
    "orphans",
    "retries",
    "expired",
    "failures",
    "dead_letters",
    # What is stored differs from the code.
    "undeclared_queue",
    "stale_declaration",
    "name_conflict",
    "schedule",
]

# Seconds for which a deploy may leave work waiting.
GRACE = 60
# Seconds after which a wait that will end by itself is worth explaining.
LONG_WAIT = 10


class Concern(NamedTuple):
    severity: Severity
    cause: Cause
    # The name of a queue or of a schedule. None if the concern is about workers or a limiter.
    subject: str | None
    text: str
    remedy: str = ""
    # A job that shows the cause, and the external source that counts its id.
    job: int | None = None
    source: str | None = None
    limiter: str | None = None
    # Whether jobs wait until somebody acts, even if that is intended.
    is_stuck: bool = False

    @property
    def queue(self) -> str | None:
        return None if self.cause == "schedule" else self.subject

    def __str__(self) -> str:
        return f"{self.subject}: {self.text}" if self.subject else self.text
