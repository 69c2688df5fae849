"""Type checkers see through tasks and the web plugin to their arguments, options and results."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SAMPLES = [
    Path(__file__).parents[1] / "support/typing_samples" / name for name in ("sample.py", "web.py")
]


def run(folder, *arguments):
    # Without this, pyright's wrapper asks PyPI for a newer version.
    env = os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    command = [sys.executable, "-m", *arguments, *(sample.name for sample in SAMPLES)]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stdout


def mypy(folder):
    output = run(folder, "mypy", "--strict", "--output=json", f"--cache-dir={os.devnull}")
    found = [json.loads(line) for line in output.splitlines()]
    errors = [each for each in found if each["severity"] == "error"]
    return {(each["file"], each["line"]): each["message"] for each in errors}


def pyright(folder):
    (folder / "pyrightconfig.json").write_text('{"typeCheckingMode": "strict"}')
    output = run(folder, "pyright", "--outputjson", "--pythonpath", sys.executable)
    found = json.loads(output)["generalDiagnostics"]
    return {
        (Path(each["file"]).name, each["range"]["start"]["line"] + 1): each["message"]
        for each in found
    }


@pytest.mark.parametrize("checker", [mypy, pyright])
def test_a_type_checker_flags_exactly_the_wrong_lines(checker, tmp_path):
    # Away from the repository, so that the package is seen as its users see it.
    for sample in SAMPLES:
        shutil.copy(sample, tmp_path)
    wrong = {
        (sample.name, number): line
        for sample in SAMPLES
        for number, line in enumerate(sample.read_text().splitlines(), 1)
        if line.endswith("# wrong")
    }
    flagged = checker(tmp_path)
    assert {place: text for place, text in flagged.items() if place not in wrong} == {}
    assert {place: line for place, line in wrong.items() if place not in flagged} == {}
