"""The Alembic plug-in, which keeps Skiplock's tables out of `revision --autogenerate`.

Alembic loads it whenever Alembic is imported, so it imports Skiplock only for a comparison.
"""

import sys
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from alembic.autogenerate.api import AutogenContext
    from alembic.operations.ops import UpgradeOps
    from alembic.runtime.plugins import Plugin


def setup(plugin: "Plugin") -> None:
    from alembic.util import DispatchPriority, PriorityDispatchResult

    def hide_tables(context: "AutogenContext", operations: "UpgradeOps") -> PriorityDispatchResult:
        from skiplock.integrations.alembic.autogenerate import hide_found_tables

        hide_found_tables(context)
        return PriorityDispatchResult.CONTINUE

    plugin.add_autogenerate_comparator(hide_tables, "autogenerate", priority=DispatchPriority.FIRST)


class _IterableModule(ModuleType):
    """Some releases of Alembic take an entry point for a list of modules, and fail on a module."""

    def __iter__(self) -> Iterator[ModuleType]:
        yield self


sys.modules[__name__].__class__ = _IterableModule
