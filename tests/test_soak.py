"""The soak runs, and its audit notices harm that is done on purpose."""

import shutil
import subprocess
import sys

import pytest

from tests.servers import execute
from tests.soak.audit import Audit
from tests.soak.record import Record
from tests.soak.workers import ROOT

LEASE = 2


def test_a_short_soak_passes_and_its_audit_notices_each_kind_of_harm(tmp_path):
    clean = tmp_path / "clean"
    options = ["--database=sqlite", "--minutes=0.1", f"--lease={LEASE}", f"--keep={clean}"]
    soak = subprocess.run(
        [sys.executable, "-m", "tests.soak", *options], cwd=ROOT, capture_output=True, text=True
    )
    assert soak.returncode == 0, soak.stdout + soak.stderr
    stories = Audit(f"sqlite:///{clean}/jobs.db", clean, LEASE).stories

    def completed(task):
        for key, story in stories.items():
            if story.task == task and story.rows and story.rows[0].state == "completed":
                return key, story.rows[0].id
        pytest.fail(f"no {task} job completed:\n{soak.stdout}")

    (quick, quick_id), (ledger, ledger_id) = completed("quick"), completed("ledger")
    once, _ = completed("once")
    remove = f"DELETE FROM skiplock_history WHERE id = {quick_id}"
    revive = f"""INSERT INTO skiplock_job (id, queue, payload)
                 SELECT id, queue, payload FROM skiplock_history WHERE id = {quick_id}"""
    change = "UPDATE skiplock_history SET {} WHERE id = {}".format
    failure = """state = 'failed', errors = '[{"type": "ProcessDied", "message": ""}]'"""
    harms = [
        ("lost", quick, [remove]),
        ("stranded", quick, [revive, remove]),
        ("stored twice", quick, [revive]),
        ("doubled effect", ledger, [f"INSERT INTO ledger VALUES ({ledger})"]),
        ("missing effect", ledger, [f"DELETE FROM ledger WHERE entry = {ledger}"]),
        ("uncommitted effect", ledger, [change("state = 'cancelled'", ledger_id)]),
        ("wrong ending", quick, [change(failure, quick_id)]),
        ("wrong ending", quick, [change("failures = 1", quick_id)]),
        ("ghost", quick, [("withdrawn", quick)]),
        ("single attempt started twice", once, [("start", once, 1)]),
    ]
    for n, (violation, key, steps) in enumerate(harms):
        folder = shutil.copytree(clean, tmp_path / str(n))
        url = f"sqlite:///{folder}/jobs.db"
        for step in steps:
            if isinstance(step, str):
                execute(url, step)
            else:
                Record(folder / "record").note(*step)
        audit = Audit(url, folder, LEASE)
        assert audit.violations[violation] == [key]
        assert f"{violation}: 1" in audit.report()
