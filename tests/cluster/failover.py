"""PostgreSQL's primary dies, with one worker, and its synchronous standby is promoted."""

import time
from time import monotonic

from tests.cluster.replicas import Primary, Standby
from tests.cluster.run import LEASE, WORKERS, Run
from tests.support.servers import execute


class Failover(Run):
    title = "failover on PostgreSQL"

    def set_up(self):
        self._primary = self.enter_context(Primary())
        self._standby = self.enter_context(Standby(self._primary))
        self._primary.wait_for_standby()
        print(execute(self._primary.url, "SELECT version()")[0][0], flush=True)
        hosts = [f"127.0.0.1:{server.port}" for server in (self._primary, self._standby)]
        # In both orders: the first host may be a standby at the start, or dead at the end.
        urls = [f"postgresql://postgres@{','.join(hosts[::way])}/postgres" for way in (1, -1)]
        self.create_tables(urls[0])
        for number in range(WORKERS):
            self.add_worker(urls[number % 2])
        self.produce(jobs=[urls[0], urls[0], urls[1], urls[1]], workflows=urls)

    def strike(self, post):
        survivors = {other: other.process for other in self.posts if other is not post}
        for other in survivors:
            other.upset("outage")
        self._primary.kill()
        post.upset("kill").kill()
        # For a while there is only a server that takes no writes.
        self.tend(monotonic() + self.rng.uniform(0.4, 1.4) * LEASE)
        self._standby.promote()
        promoted_at = time.time()

        def ended_since():
            ends = "SELECT 1 FROM skiplock.history WHERE started_at > to_timestamp(%s) LIMIT 1"
            return execute(self.url, ends, [promoted_at])

        resumed = self.wait_for(ended_since, 3 * LEASE)
        self.check("work resumed", f"{time.time() - promoted_at:.1f} s after promotion", resumed)
        self.tend(monotonic() + LEASE)
        followed = sum(other.process is process for other, process in survivors.items())
        self.check("workers that followed with no restart", followed, followed == len(survivors))
