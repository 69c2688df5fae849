"""Finding the rows that make the database refuse a write."""

import pytest

from skiplock import ConnectionLost, DataRejected
from skiplock.store.isolation import write_isolating


def test_each_good_row_is_written_once_and_in_order():
    seen, writes = [], []

    def write(rows):
        writes.append(rows)
        if {3, 700} & set(rows):
            raise DataRejected("bad")
        seen.extend(rows)

    write_isolating(write, range(1024), lambda row, error: seen.append((row, str(error))))
    assert seen == [(row, "bad") if row in (3, 700) else row for row in range(1024)]
    assert len(writes) == 39  # Halving, and not one write for each row.


def test_a_write_that_may_have_succeeded_is_not_repeated():
    writes = []

    def write(rows):
        writes.append(rows)
        raise ConnectionLost("no reply")

    with pytest.raises(ConnectionLost):
        write_isolating(write, [1, 2], pytest.fail)
    assert writes == [[1, 2]]
