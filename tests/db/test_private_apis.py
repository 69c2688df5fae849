"""The private names of other libraries that Skiplock uses. A failure here names the one that went.

Django's `connections._connections` is covered by the kit's tests in a Django project, and
contextlib's private types, which only type checkers see, by the tests of static types.
"""

import asyncio
import os
import stat
from contextlib import closing

import pymysql
import pytest
import sqlalchemy
from sqlalchemy.orm import Session

from tests.support.servers import connect


@pytest.mark.only("mysql")
def test_pymysql_shows_its_socket_and_takes_a_new_read_timeout(url):
    with closing(connect(url)) as connection:
        assert stat.S_ISSOCK(os.fstat(connection._sock.fileno()).st_mode)
        connection._read_timeout = 0.01
        with pytest.raises(pymysql.OperationalError, match="timed out"):
            connection.cursor().execute("SELECT SLEEP(1)")


def test_asyncio_says_without_raising_whether_a_loop_is_running():
    async def inside():
        return asyncio._get_running_loop() is asyncio.get_running_loop()

    assert asyncio._get_running_loop() is None
    assert asyncio.run(inside())


def test_sqlalchemy_shows_whether_a_session_is_flushing():
    assert Session()._flushing is False


def test_sqlalchemy_shows_the_overflow_of_a_pool():
    pool = sqlalchemy.QueuePool(object, pool_size=3, max_overflow=4)
    assert (pool.size(), pool._max_overflow) == (3, 4)
