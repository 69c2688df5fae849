"""Reads jobs, queues and workers for the board, commands and metrics, without the tasks' code."""

from skiplock.monitor.memo import Pending
from skiplock.monitor.monitor import Monitor
from skiplock.monitor.operator import Operator
from skiplock.monitor.query import Query

__all__ = ["Monitor", "Operator", "Pending", "Query"]
