"""Checks of a database and its fleet, for `skiplock doctor`. They only read."""

import threading
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple, get_args

from skiplock.client.client import Client
from skiplock.errors import ConnectionLost, DatabaseBusy, SchemaError, SkiplockError
from skiplock.monitor.doctor import fleet, mysql, postgresql, sqlite, tables
from skiplock.monitor.doctor.exam import Check, Exam, Status, Verdict
from skiplock.monitor.monitor import Monitor

__all__ = ["Finding", "examine"]

_SERVER_CHECKS = {"postgresql": postgresql.CHECKS, "mysql": mysql.CHECKS, "sqlite": sqlite.CHECKS}


class Finding(NamedTuple):
    check: str
    status: Status
    found: str
    remedy: str = ""


def examine(monitor: Monitor, timeout: float) -> list[Finding]:
    """Return a finding for each check, or a single finding if the connection fails."""
    client = monitor._app._database
    # The server's checks come first, so that a locked table cannot use up their time.
    checks = [*_SERVER_CHECKS[client.dialect.kind], *tables.CHECKS, *fleet.CHECKS]
    done: list[Finding] = []
    stop = threading.Event()
    # A name lookup or a network disk can block past any driver's deadline.
    args = client, checks, timeout / 3, done, stop
    thread = threading.Thread(target=_run_checks, args=args, name="doctor", daemon=True)
    thread.start()
    thread.join(timeout)
    late, findings = thread.is_alive(), list(done)
    stop.set()
    if not findings:
        found = f"No answer from {client.connector.target.address.display} in {timeout:g} s."
        return [Finding("connection", "problem", found)]
    if findings[0].status != "ok":
        return findings
    if late and len(findings) <= len(checks):
        name, found = checks[len(findings) - 1].__name__, f"Unfinished after {timeout:g} s."
        findings.append(Finding(name, "problem", found, "Look for locks, or raise --timeout."))
    left = checks[len(findings) - 1 :]
    return findings + [Finding(each.__name__, "unchecked", "Not reached.") for each in left]


def _run_checks(
    client: Client,
    checks: Sequence[Check],
    deadline: float,
    done: list[Finding],
    stop: threading.Event,
) -> None:
    try:
        connect = sqlite.ReadOnlyDriver if client.dialect.kind == "sqlite" else None
        exam = Exam(client, deadline, connect)
    except Exception as error:
        done.append(Finding("connection", "problem", _describe(error)))
        return
    with closing(exam.db):
        done.append(Finding("connection", "ok", exam.target.address.display))
        for check in checks:
            verdicts: list[Verdict] = []
            try:
                for verdict in check(exam):
                    verdicts.append(verdict)
            except Exception as error:  # Tables of another version may hold anything.
                verdicts.append(_failure(error))
                if isinstance(error, ConnectionLost):
                    stop.set()
            done.append(_combine(check.__name__, verdicts))
            if stop.is_set():
                return


def _failure(error: Exception) -> Verdict:
    if isinstance(error, ConnectionLost):
        return Verdict("problem", _describe(error))
    if isinstance(error, DatabaseBusy):
        return Verdict("problem", "Held up by a lock on a table.", "End the session that has it.")
    if isinstance(error, SchemaError):
        return Verdict("unchecked", "It needs a table that is missing.")
    return Verdict("unchecked", f"Could not check: {_describe(error)}")


def _describe(error: Exception) -> str:
    text = str(error) if isinstance(error, SkiplockError) else f"{type(error).__name__}: {error}"
    return text.rstrip(".") + "."


def _combine(check: str, verdicts: Sequence[Verdict]) -> Finding:
    shown = [each for each in verdicts if each.status != "ok"] or verdicts
    statuses, found, remedies = zip(*shown, strict=True)
    worst = max(statuses, key=get_args(Status).index)
    return Finding(check, worst, " ".join(found), " ".join(dict.fromkeys(filter(None, remedies))))
