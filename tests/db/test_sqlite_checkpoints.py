"""SQLite's log is checkpointed only under the write lock, and stays short."""

import os
import sqlite3
import struct
from contextlib import closing
from pathlib import Path

import pytest

from skiplock import Skiplock
from skiplock.db.drivers import sqlite
from skiplock.db.drivers.sqlite import SQLiteDriver
from skiplock.db.drivers.sqlite_checkpoints import CHECKPOINT_PAGES, PAUSE_COMMITS

PAGES_PER_WRITE = 50
WRITE = f"INSERT INTO filler VALUES (zeroblob({(PAGES_PER_WRITE - 5) * 4096}))"
WRITES_PER_CHECKPOINT = CHECKPOINT_PAGES // PAGES_PER_WRITE + 2


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my jobs?.db"


@pytest.fixture
def theirs(path):
    """The application's connection, with SQLite's defaults. It keeps the log from being removed."""
    with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as db:
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE filler (data)")
        yield db


def open_ours(path, *, lent=False):
    target = Skiplock(f"sqlite:///{str(path).replace('?', '%3F')}")._database.connector.target
    return closing(SQLiteDriver(target.for_handlers() if lent else target, 5))


@pytest.fixture
def ours(path, theirs):
    with open_ours(path) as db:
        yield db


def most_pages(path):
    """The most pages that the log has held."""
    return Path(f"{path}-wal").stat().st_size // (4096 + 24)


def restarts(path):
    """Changes by one each time that the log is started afresh."""
    with open(f"{path}-wal", "rb") as log:
        return struct.unpack(">16xI", log.read(20))[0]


def watch_checkpoints(db, note=lambda: None):
    seen = []
    db.connection.set_trace_callback(lambda sql: "wal_checkpoint" in sql and seen.append(note()))
    return seen


def can_write(db):
    try:
        db.executescript("BEGIN IMMEDIATE; ROLLBACK")
    except sqlite3.OperationalError:
        return False
    return True


@pytest.mark.parametrize("lent", [False, True])
def test_connections_sync_fully_and_never_checkpoint_by_themselves(path, lent):
    expected = {"wal_autocheckpoint": 0, "synchronous": 2}
    expected |= {"fullfsync": 1, "checkpoint_fullfsync": 1}
    with open_ours(path, lent=lent) as db:
        assert {name: db.run(f"PRAGMA {name}", {})[0][0] for name in expected} == expected


@pytest.mark.parametrize("lent", [False, True])
def test_nobody_can_commit_during_a_checkpoint(path, theirs, lent):
    with open_ours(path, lent=lent) as db:
        writable = watch_checkpoints(db, lambda: can_write(theirs))
        for _ in range(2 * WRITES_PER_CHECKPOINT):
            if lent:
                with db.atomic():
                    db.connection.execute(WRITE)
            else:
                db.run(WRITE, {})
        assert writable == [False, False]
        assert can_write(theirs)
    assert most_pages(path) < CHECKPOINT_PAGES + PAGES_PER_WRITE


def test_a_checkpoint_is_put_off_while_another_connection_writes(ours, theirs, monkeypatch):
    seen, after_commit = watch_checkpoints(ours), ours._after_commit

    def beaten_to_the_lock():
        theirs.execute("BEGIN IMMEDIATE")
        after_commit()
        theirs.execute("ROLLBACK")

    with monkeypatch.context() as patch:
        patch.setattr(ours, "_after_commit", beaten_to_the_lock)
        for _ in range(WRITES_PER_CHECKPOINT):
            ours.run(WRITE, {})
    assert len(seen) == 0
    ours.run(WRITE, {})
    assert len(seen) == 1


def test_short_lived_producers_keep_the_log_short_also_through_a_link(path, theirs):
    (link := path.with_name("link.db")).symlink_to(path)
    for _ in range(3 * WRITES_PER_CHECKPOINT):
        with open_ours(link) as db:
            db.run(WRITE, {})
    assert most_pages(path) < CHECKPOINT_PAGES + PAGES_PER_WRITE


def test_the_applications_connection_does_not_reach_its_own_threshold(path, ours, theirs):
    seen, before = watch_checkpoints(ours), restarts(path)
    for _ in range(2 * WRITES_PER_CHECKPOINT):
        theirs.execute(WRITE)
        ours.run(WRITE, {})
    assert most_pages(path) < theirs.execute("PRAGMA wal_autocheckpoint").fetchone()[0] == 1000
    # The application starts each new log, and leaves the file as large as it was.
    assert len(seen) == 4
    theirs.execute(WRITE)
    assert (restarts(path) - before) % 2**32 == 4


def test_writes_pass_a_long_reader_and_the_log_shrinks_after_it(path, theirs, monkeypatch):
    monkeypatch.setattr(sqlite, "KEPT_LOG_BYTES", CHECKPOINT_PAGES * (4096 + 24))
    theirs.execute("BEGIN")
    theirs.execute("SELECT COUNT(*) FROM filler").fetchall()
    with open_ours(path) as db:
        seen = watch_checkpoints(db)
        for _ in range(WRITES_PER_CHECKPOINT + PAUSE_COMMITS):
            db.run(WRITE, {})
        assert len(seen) == 2
        assert most_pages(path) > 2 * CHECKPOINT_PAGES
        assert theirs.execute("SELECT COUNT(*) FROM filler").fetchall() == [(0,)]
        theirs.execute("ROLLBACK")
        for _ in range(PAUSE_COMMITS + 2):
            db.run("INSERT INTO filler VALUES (1)", {})
        assert most_pages(path) == CHECKPOINT_PAGES
    assert theirs.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_the_last_close_leaves_one_complete_file_and_no_descriptor(path):
    descriptors = len(os.listdir("/dev/fd"))
    with open_ours(path) as db:
        db.run("CREATE TABLE filler (data)", {})
        for _ in range(WRITES_PER_CHECKPOINT + 1):
            db.run(WRITE, {})
    assert list(path.parent.iterdir()) == [path]
    assert len(os.listdir("/dev/fd")) <= descriptors
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("SELECT COUNT(*) FROM filler").fetchone() == (WRITES_PER_CHECKPOINT + 1,)
