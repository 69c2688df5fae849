"""The names of the soak's queues, by what is special about them."""

from tests.soak.limits import LIMITED

ORDINARY = ("default", "other")
# Only the soak on PostgreSQL has these two kinds.
ON_PGMQ = ("pgmq", "pgmq_batch", "pgmq_ordered")
# Only the worker behind the pooler serves these. It polls, so the others would get the jobs first.
POOLED = ("pooled", "pooled_ordered")
# Their jobs share the limiters. Each has an async task and a plain one, as in `LIMITS`.
SHARING = {"shared": {}, "shared_fair": {"fair": True}}

ORDERED = ("ordered", "pgmq_ordered", "pooled_ordered")
# A worker that cannot confirm its lease interrupts the jobs of these.
CAPPED = ("capped", "grouped", *ORDERED, *SHARING)
# Each has an async task of the same name, and a plain one whose name ends in "_plain".
LIMITS = LIMITED | dict.fromkeys(ORDERED, LIMITED["ordered"])
