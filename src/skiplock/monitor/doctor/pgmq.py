"""Checks of the queues that are kept in pgmq."""

from contextlib import suppress

from skiplock.errors import SchemaError
from skiplock.monitor.doctor.exam import Exam, Verdict, Verdicts
from skiplock.monitor.words import counted
from skiplock.store.pgmq import install
from skiplock.store.pgmq.tables import UPGRADE, PgmqTables
from skiplock.store.sources import stored_external


def queue_names(exam: Exam) -> list[str]:
    names = set(exam.sources.external)
    # Ask this first, so that the table checks still work for a role that cannot read our tables.
    if exam.rows("SELECT 1 FROM pg_namespace WHERE nspname = 'pgmq'"):
        with suppress(SchemaError):
            names.update(exam.run(stored_external))
    return sorted(names)


def table_names(exam: Exam) -> list[str]:
    """Return the live and archive table of each queue, with the schema and without quotes."""
    return [f"pgmq.{kind}_{name.lower()}" for name in queue_names(exam) for kind in "qa"]


def pgmq(exam: Exam) -> Verdicts:
    for name in (names := queue_names(exam)):
        tables, source = PgmqTables(name), exam.sources.external.get(name)
        remedy = "Run `skiplock migrate` with your app."
        if not exam.run(tables.exist):
            yield Verdict("problem", f"The queue {name} is declared, and does not exist.", remedy)
            continue
        if exam.run(tables.is_outdated):
            yield Verdict("problem", tables.outdated_cause(), UPGRADE)
            continue
        # Raises if the queue is locked. The queue counts would skip it silently.
        exam.rows(f"SELECT 1 FROM {tables.live} LIMIT 0")
        enabled = exam.value(
            f"""SELECT bool_or(tgenabled IN ('O', 'A')) FROM pg_trigger
                WHERE tgrelid = CAST('{tables.live}' AS regclass)
                  AND tgname = 'trigger_notify_queue_insert_listeners'"""
        )
        if enabled is None and not (source and source.channel):
            continue
        if enabled:  # Raises on missing privileges, for which `notifies` would return False.
            exam.rows("SELECT 1 FROM pgmq.notify_insert_throttle LIMIT 0")
        if not (enabled and exam.run(install.notifies, tables)):
            yield Verdict(
                "warning",
                f"The insert trigger of {name} is missing or off, so messages wait for a poll.",
                f"Run SELECT pgmq.enable_notify_insert('{tables.name}').",
            )
    yield Verdict("ok", f"{counted(len(names), 'queue')} on pgmq.")


CHECKS = (pgmq,)
