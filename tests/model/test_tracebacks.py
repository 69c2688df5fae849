"""A stored traceback is the text that Python prints, though its frames are formatted only once."""

import traceback

import pytest

from skiplock.model import tracebacks


def plain(n):
    if n % 2:
        raise ValueError(f"odd {n}")
    raise KeyError(n)


def caused(n):
    try:
        plain(n)
    except Exception as error:
        raise OSError(f"after {n}") from (error if n < 3 else None)


def during(n):
    try:
        plain(n)
    finally:
        caused(n + 1)


def grouped(n):
    group = ExceptionGroup(
        f"group {n}", [caught(caused, n), ExceptionGroup("in", [caught(plain, n)])]
    )
    group.add_note(f"note {n}")
    raise group


def circular(n):
    first, second = caught(plain, n), caught(plain, n + 1)
    first.__cause__, second.__cause__ = second, first
    raise first


def recursive(n, depth=50):
    return recursive(n, depth - 1) if depth else compile(f"{n} +", "<text>", "eval")


def unprintable(n):
    raise type("Unprintable", (Exception,), {"__str__": lambda self: 1 / 0})


def caught(function, n):
    try:
        function(n)
    except Exception as error:
        return error


@pytest.mark.parametrize("fail", [plain, caused, during, grouped, circular, recursive, unprintable])
def test_the_text_is_pythons_for_every_error_from_one_place(fail):
    for n in range(5):
        error = caught(fail, n)
        assert tracebacks.format_error(error) == "".join(traceback.format_exception(error))


def test_code_that_was_replaced_does_not_get_the_frames_of_the_old_code():
    for n in range(2 * tracebacks.MOST_STACKS):
        exec(compile("def fail(n): raise KeyError", f"file{n}.py", "exec"), names := {})
        assert f'"file{n}.py"' in tracebacks.format_error(caught(names.pop("fail"), n))
    assert len(tracebacks._stacks) <= tracebacks.MOST_STACKS
