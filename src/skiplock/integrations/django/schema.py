"""The operation that each of this app's migrations consists of."""

from typing import Any

from django.db.migrations.operations.base import Operation

from skiplock.integrations.django.project import connector, jobs


class Upgrade(Operation):
    """Bring Skiplock's tables up to date. It does nothing if they are up to date."""

    def __init__(self, version: int) -> None:
        self.version = version

    def describe(self) -> str:
        return f"Bring Skiplock's tables to version {self.version}"

    def state_forwards(self, app_label: str, state: Any) -> None:
        pass

    def database_forwards(self, app_label: str, schema_editor: Any, *states: Any) -> None:
        if schema_editor.connection.alias != connector().alias:
            return
        if not schema_editor.collect_sql:
            jobs.migrate()
            return
        later = len(jobs.migration_sql(self.version))
        for statement in jobs.migration_sql(self.version - 1)[: -later or None]:
            schema_editor.execute(statement, None)

    def database_backwards(self, app_label: str, schema_editor: Any, *states: Any) -> None:
        ours = schema_editor.connection.alias == connector().alias
        if ours and self.version == 1 and not schema_editor.collect_sql:
            jobs.destroy()
