"""Checks of a SQLite file."""

import os
import re
import sqlite3
import struct
import subprocess
import threading
from functools import partial
from pathlib import Path

from skiplock.db.drivers.driver import Driver, Target
from skiplock.db.drivers.sqlite import OLDEST, SQLiteDriver
from skiplock.errors import DatabaseUnavailable
from skiplock.monitor.doctor.exam import Exam, Verdict, Verdicts
from skiplock.monitor.words import size

# The log is checkpointed at about 3 MiB.
MUCH_WAL = 64 * 2**20
MOUNTS = Path("/proc/self/mounts")

_NETWORK = re.compile(
    r"nfs4?|cifs|smb3|9p|afs|ceph|lustre|fuse\.(sshfs|glusterfs|s3fs|gcsfuse|rclone)"
)


class ReadOnlyDriver(SQLiteDriver):
    """Unlike our usual connection, this does not create the file or switch it to WAL mode."""

    def __init__(self, target: Target, deadline: float) -> None:
        Driver.__init__(self, target, deadline)
        self._writer, self._writing = threading.Lock(), False
        path = Path(target.address.params["path"]).absolute()
        if not path.exists():
            raise DatabaseUnavailable(f"There is no file {path}.")
        try:
            # With mode=ro it would leave -wal and -shm files behind, perhaps with the wrong owner.
            self.connection = sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True, timeout=0.003)
        except sqlite3.Error as error:
            raise DatabaseUnavailable(f"Cannot open {path}: {error}.") from None
        self.connection.text_factory = partial(bytes.decode, errors="replace")
        try:
            self.run("PRAGMA query_only = ON", {})
            self.run("SELECT COUNT(*) FROM sqlite_master", {})  # The first to read the file.
            self._sync_fully()  # The last connection to close runs a checkpoint.
        except BaseException:
            self.close()
            raise


def _path(exam: Exam) -> Path:
    return Path(exam.target.address.params["path"]).resolve()


def version(exam: Exam) -> Verdicts:
    tables = exam.rows("SELECT name FROM sqlite_master WHERE type = 'table'")
    ours = ("sqlite_", exam.dialect.table(""))
    shared = any(not name.startswith(ours) for (name,) in tables)
    yield judge_version(*sqlite3.sqlite_version_info, shared=shared)


def judge_version(*found: int, shared: bool = True) -> Verdict:
    """`shared` says that the file has other tables, and so other connections that write."""
    name, remedy = f"SQLite {'.'.join(map(str, found))}", "Use a Python with 3.51.3 or newer."
    if found < OLDEST:
        return Verdict("problem", f"{name} is not supported.", remedy)
    if found >= (3, 51, 3) or (3, 50, 7) <= found < (3, 51) or (3, 44, 6) <= found < (3, 45):
        return Verdict("ok", f"{name}.")
    fault = f"{name} has the WAL-reset bug, which Skiplock's own connections avoid"
    if not shared:
        return Verdict("ok", f"{fault}.")
    return Verdict(
        "warning",
        f"{fault}. The file has other tables, and a checkpoint by a connection that writes to "
        "them can, rarely, lose commits.",
        f"{remedy} Or set PRAGMA wal_autocheckpoint = 0 on those connections, and keep a worker "
        "running.",
    )


def encoding(exam: Exam) -> Verdicts:
    if (name := exam.value("PRAGMA encoding")) != "UTF-8":
        remedy = "Keep the jobs in a new file, which will be UTF-8."
        yield Verdict("problem", f"The file is {name}, which workers cannot read.", remedy)
    yield Verdict("ok", "UTF-8.")


def disk(exam: Exam) -> Verdicts:
    if not MOUNTS.exists():
        yield Verdict("unchecked", "This system has no table of mounts to read.")
        return
    mounts = {}  # Of two mounts at the same path, the later hides the earlier.
    for line in os.fsdecode(MOUNTS.read_bytes()).rstrip("\n").split("\n"):
        _, escaped, kind, options, *_ = line.split(" ")
        point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped)
        mounts[Path(point)] = kind, options.split(",")
    path = _path(exam)
    kind, flags = next(mounts[each] for each in (path, *path.parents) if each in mounts)
    if _NETWORK.fullmatch(kind):
        found = f"The file is on {kind}, a network filesystem, where WAL mode can corrupt it."
        yield Verdict("problem", found, "Move it to a local disk, or use a database server.")
    elif kind in ("tmpfs", "ramfs"):
        found = f"The file is on {kind}, so its jobs are gone after a restart."
        yield Verdict("warning", found, "Move it to a disk.")
    if "ro" in flags:
        yield Verdict("problem", "Its filesystem is read-only.", "Mount it for writing.")
    elif not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)):
        found = "This user may not write to the file or its folder, as workers must."
        yield Verdict("unchecked", found, "Run this as the workers' user.")
    yield Verdict("ok", f"The file is on {kind}, and can be written.")


def wal(exam: Exam) -> Verdicts:
    log = Path(f"{_path(exam)}-wal")
    length = log.stat().st_size if log.exists() else 0
    # The log keeps its largest size, so only its index can tell whether it is stuck.
    if length > MUCH_WAL and (behind := _not_checkpointed(exam)) > MUCH_WAL:
        yield Verdict(
            "warning",
            f"{size(behind)} of the log has not been checkpointed, and reads slow as it grows.",
            "End the open read transaction. Skiplock then checkpoints as it writes.",
        )
    yield Verdict("ok", f"The log takes {size(length)}.")


def _not_checkpointed(exam: Exam) -> int:
    # In another process, because closing the file here would drop this process's locks on it.
    command = ["head", "-c", "100", f"{_path(exam)}-shm"]
    header = subprocess.check_output(command, timeout=exam.deadline, stderr=subprocess.DEVNULL)
    written, copied = struct.unpack("=16xI76xI", header)  # mxFrame and nBackfill.
    return int((written - copied) * exam.value("PRAGMA page_size"))


CHECKS = (version, encoding, disk, wal)
