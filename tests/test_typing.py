"""Type checkers see through tasks to their arguments, options and results."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SAMPLE = Path(__file__).parent / "typing" / "sample.py"


def run(folder, *arguments):
    # Without this, pyright's wrapper asks PyPI for a newer version.
    env = os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    command = [sys.executable, "-m", *arguments, SAMPLE.name]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stdout


def mypy(folder):
    output = run(folder, "mypy", "--strict", "--output=json", f"--cache-dir={os.devnull}")
    found = [json.loads(line) for line in output.splitlines()]
    return {each["line"]: each["message"] for each in found if each["severity"] == "error"}


def pyright(folder):
    (folder / "pyrightconfig.json").write_text('{"typeCheckingMode": "strict"}')
    output = run(folder, "pyright", "--outputjson", "--pythonpath", sys.executable)
    found = json.loads(output)["generalDiagnostics"]
    return {each["range"]["start"]["line"] + 1: each["message"] for each in found}


@pytest.mark.parametrize("checker", [mypy, pyright])
def test_a_type_checker_flags_exactly_the_wrong_lines(checker, tmp_path):
    # Away from the repository, so that the package is seen as its users see it.
    shutil.copy(SAMPLE, tmp_path)
    lines = enumerate(SAMPLE.read_text().splitlines(), 1)
    wrong = {number: line for number, line in lines if line.endswith("# wrong")}
    flagged = checker(tmp_path)
    assert {number: text for number, text in flagged.items() if number not in wrong} == {}
    assert {number: line for number, line in wrong.items() if number not in flagged} == {}
