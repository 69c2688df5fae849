"""What a worker and its companion send to each other, besides the lines in `watch.py`."""

import struct
from typing import NamedTuple

from skiplock.db.url import Address

# From the companion, for each heartbeat that it wrote: when it was sent, and when it was answered.
BEAT = struct.Struct("dd")


class CompanionSetup(NamedTuple):
    worker: int
    lease: float
    address: Address
    schema: str
    prefix: str
    password: str | None
    # Whether a supervisor would replace the worker, so that a frozen worker had better be killed.
    is_supervised: bool
