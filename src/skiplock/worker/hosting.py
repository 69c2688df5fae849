"""What runs the worker's process, which decides how much of the process the worker may use."""

from contextvars import ContextVar
from typing import Literal

Hosting = Literal[
    "embedded",  # The process belongs to the application, such as a web server.
    "standalone",  # The process is `skiplock worker`.
    "supervised",  # The same, under a supervisor that replaces the process if it dies.
]

hosting: ContextVar[Hosting] = ContextVar("skiplock_hosting", default="embedded")
