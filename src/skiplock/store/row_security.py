"""Finding the tables whose rows PostgreSQL's row-level security hides from the current role.

A read, an update or a delete skips hidden rows with no error, so a full queue looks empty.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects.dialect import TABLES, Dialect
from skiplock.errors import SchemaError

# For each table, as schema.name without quotes: the commands that are needed, in the letters of
# pg_policy.polcmd.
Needs = Mapping[str, str]
_SELECT, _INSERT, _UPDATE, _DELETE, _ALL = "r", "a", "w", "d", "*"

REMEDY = (
    "Connect as the owner or a role with BYPASSRLS, or run on each table: "
    "CREATE POLICY skiplock ON <table> TO <role> USING (true)."
)


class Hidden(NamedTuple):
    # The tables on which no policy allows a command that is needed.
    wholly: list[str]
    # The tables whose policies have conditions, which may be true of every row or of none.
    partly: list[str]


class _Policy(NamedTuple):
    command: str
    is_permissive: bool
    using: str | None
    check: str | None

    def condition(self, command: str) -> str | None:
        if self.command not in (command, _ALL):
            return None
        return (self.check or self.using) if command == _INSERT else self.using


def own_tables(d: Dialect) -> Needs:
    every = _SELECT + _INSERT + _UPDATE + _DELETE
    return {f"{d.schema}.{d.prefix}{name}": every for name in TABLES} | _version_table(d)


def _version_table(d: Dialect) -> dict[str, str]:
    return {f"{d.schema}.{d.prefix}migration": _SELECT}


def pgmq_tables(queues: Iterable[str]) -> Needs:
    kinds = {"q": _SELECT + _UPDATE + _DELETE, "a": _SELECT + _INSERT}
    return {f"pgmq.{kind}_{queue.lower()}": kinds[kind] for queue in queues for kind in kinds}


async def find(db: StoreConnection, needs: Needs) -> Hidden:
    d, hidden = db.dialect, Hidden([], [])
    if d.kind != "postgresql":
        return hidden
    rows = await db.execute(
        """SELECT n.nspname || '.' || c.relname, CAST(p.polcmd AS text), p.polpermissive,
                   pg_get_expr(p.polqual, c.oid), pg_get_expr(p.polwithcheck, c.oid)
            FROM pg_catalog.pg_class AS c
            JOIN pg_catalog.pg_namespace AS n ON n.oid = c.relnamespace
            LEFT JOIN pg_catalog.pg_policy AS p ON p.polrelid = c.oid AND EXISTS (
                SELECT FROM unnest(p.polroles) AS grantee
                WHERE CASE WHEN grantee = 0 THEN TRUE ELSE pg_has_role(grantee, 'USAGE') END
            )
            WHERE n.nspname IN (:schema, 'pgmq') AND c.relrowsecurity
              AND row_security_active(c.oid)""",
        {"schema": d.schema},
    )
    policies = defaultdict(list)
    for table, *policy in rows:
        policies[table].append(_Policy(*policy))
    for table in sorted(policies.keys() & needs.keys()):
        # A row passes if any permissive policy allows it, and every restrictive one does.
        permissive = [each for each in policies[table] if each.is_permissive]
        restrictive = [each for each in policies[table] if not each.is_permissive]
        allowing = [{each.condition(command) for each in permissive} for command in needs[table]]
        limits = {each.condition(command) for each in restrictive for command in needs[table]}
        if "false" in limits or any(each <= {None, "false"} for each in allowing):
            hidden.wholly.append(table)
        elif limits - {None, "true"} or any("true" not in each for each in allowing):
            hidden.partly.append(table)
    return hidden


def error(tables: list[str]) -> SchemaError:
    named = ", ".join(tables[:3]) + (f" and {len(tables) - 3} more" if tables[3:] else "")
    return SchemaError(f"Row-level security hides the rows of {named} from this role. {REMEDY}")


async def require_version_visible(db: StoreConnection) -> None:
    """Tables whose version is hidden would seem to need every migration."""
    if tables := (await find(db, _version_table(db.dialect))).wholly:
        raise error(tables)
