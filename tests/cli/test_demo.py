"""`skiplock demo`."""

import gzip
import os
import shutil
import signal
import subprocess

import pytest

from tests.cli.test_main import COMMAND, assert_one_line, call, environment, skiplock, write
from tests.support.waiting import until

LEFT = {
    "postgresql": "SELECT nspname FROM pg_namespace WHERE nspname LIKE 'skiplock%'",
    "mysql": "SHOW TABLES",
    "sqlite": "SELECT name FROM sqlite_master WHERE name LIKE 'skiplock%'",
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def test_it_needs_no_arguments_and_leaves_nothing(tmp_path):
    ran = skiplock(tmp_path, "demo", TMPDIR=str(tmp_path), SKIPLOCK_URL="sqlite:///real.db")
    assert (ran.returncode, ran.stderr) == (0, "")
    for row in ("Files     300 ", "Retries   30 ", "Failures  0"):
        assert row in ran.stdout
    assert not any(tmp_path.iterdir())


def test_odd_files_come_out_intact_on_each_database(tmp_path, folder, url, kind, sql):
    write(folder, {"empty": "", "a/b/c.txt": "c", "[/red]\n": "d", os.fsdecode(b"\xff"): "e"})
    (folder / "big").write_bytes(os.urandom(1_000_000))
    (folder / "loop").symlink_to(folder)
    (folder / "dangling").symlink_to("nowhere")
    os.mkfifo(folder / "fifo")
    before = contents(folder)
    ran = call(tmp_path, "demo", "in", "--url", url, "--output", "out")
    assert (ran.returncode, ran.stderr) == (0, "")
    for row in ("Files     5 ", "Retries   1 ", "Skipped   3 "):
        assert row in ran.stdout
    packed = contents(tmp_path / "out")
    assert {name[:-3]: gzip.decompress(data) for name, data in packed.items()} == before
    assert contents(folder) == before
    assert sql(LEFT[kind]) == []


def test_the_tables_of_a_real_app_are_left_alone(tmp_path, folder, url, jobs):
    handle = jobs.send("archive", {})
    before = handle.get().state
    write(folder, {"file": "text"})
    assert call(tmp_path, "demo", "in", "--url", url).returncode == 0
    assert handle.get().state == before


def test_an_empty_folder_is_no_error_and_a_new_database_file_is_removed(tmp_path, folder):
    ran = call(tmp_path, "demo", "in", "--url", "sqlite:///new.db")
    assert ran.returncode == 0
    assert "Files     0 " in ran.stdout
    assert list(tmp_path.iterdir()) == [folder]


def test_what_cannot_be_read_is_reported_and_the_rest_is_done(tmp_path, folder):
    command = [COMMAND]
    if os.geteuid() == 0:  # Root reads anything, unless it gives up that right.
        command = ["setpriv", "--bounding-set=-dac_override,-dac_read_search", COMMAND]
        if not shutil.which("setpriv") or skiplock(tmp_path, "-h", command=command).returncode:
            pytest.skip("root cannot give up its right to read here")
    odd = os.fsdecode(b"[red]:smile:\x1b\n\xff")
    write(folder, {"fine": "text", odd: "text"})
    (folder / odd).chmod(0)
    (folder / "locked").mkdir(0)
    ran = skiplock(tmp_path, "demo", "in", "--output", "out", command=command)
    (folder / "locked").rmdir()
    assert (ran.returncode, ran.stderr) == (1, "")
    assert r"[red]:smile:\x1b\n\xff: Permission denied" in ran.stdout
    assert "locked: Permission denied" in ran.stdout
    assert list(contents(tmp_path / "out")) == ["fine.gz"]


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--output=in/out", "must be outside"),
        ("--output=link/out", "must be outside"),
        ("--url=sqlite:///in/jobs.db", "must be outside"),
        ("--output=used", "not empty"),
        ("--output=used/file.gz/out", "Not a directory"),
    ],
)
def test_it_refuses_to_write_among_the_users_files(tmp_path, folder, option, words):
    write(tmp_path, {"in/file": "text", "used/file.gz": "mine"})
    (tmp_path / "link").symlink_to(folder)
    assert_one_line(call(tmp_path, "demo", "in", option), words)
    assert os.listdir(folder) == ["file"]
    assert contents(tmp_path / "used") == {"file.gz": b"mine"}


def test_temporary_files_stay_out_of_the_folder(tmp_path, folder):
    before = folder.stat().st_mtime_ns
    assert call(tmp_path, "demo", "in", TMPDIR=str(folder)).returncode == 0
    assert folder.stat().st_mtime_ns == before


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_demo_cleans_up(tmp_path, folder, url, kind, sql, number):
    with (folder / "huge").open("wb") as sparse:
        sparse.truncate(8 << 30)
    command = [COMMAND, "demo", "in", "--url", url, "--output", "out"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment()) as demo:
        try:
            until((tmp_path / "out/huge.gz").exists)
            demo.send_signal(number)
            assert demo.wait(60) == 1
        finally:
            demo.kill()
            (folder / "huge").unlink()
    assert contents(tmp_path / "out") == {}
    assert sql(LEFT[kind]) == []
