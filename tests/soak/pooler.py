"""A PgBouncer for one worker, whose pool can be filled with long queries."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psycopg

from tests.support.servers import PgBouncer, execute

# PgBouncer's default. The worker's own transactions would fill a much smaller pool.
POOL_SIZE = 20


class Pooler(PgBouncer):
    def _initialise(self):
        super()._initialise()
        with (self.directory / "pgbouncer.ini").open("a") as settings:
            settings.write(f"default_pool_size = {POOL_SIZE}\nmax_client_conn = 500\n")

    def fill(self, seconds):
        """Keep every session busy, and return how long another client then had to wait."""
        with ThreadPoolExecutor(POOL_SIZE) as clients:
            for _ in range(POOL_SIZE):
                clients.submit(self._time, f"SELECT pg_sleep({seconds})")
            time.sleep(seconds / 20)
            return self._time("SELECT 1")

    def _time(self, statement):
        began = time.monotonic()
        with suppress(psycopg.Error):  # Another fault may stop the server.
            execute(self.url, statement)
        return time.monotonic() - began
