"""One soak: set up, strike for a while, let the fleet drain, and audit."""

from concurrent.futures import ThreadPoolExecutor
from time import monotonic

from tests.soak.faults import Faults, plan
from tests.soak.load import Load
from tests.soak.network import Network
from tests.soak.pooler import Pooler
from tests.soak.queues import ON_PGMQ, POOLED
from tests.support.servers import MariaDB, Postgres

SERVERS = {"postgresql": Postgres, "mysql": MariaDB}
WORKERS = 3
# In leases. Silence outlasts the worker's own deadlines, so that those are what is tested.
LONGEST_SILENCE = 4.5


class Soak(Load):
    def __init__(self, kind, folder, lease=None):
        super().__init__(folder, lease, ON_PGMQ if kind == "postgresql" else ())
        self._kind = kind
        self._networks = []

    def run(self, seconds, seed, deck):
        with self:
            self._set_up(seed)
            began = monotonic()
            for at, fault, rng in plan(seed, deck, self.lease, seconds):
                self.tend(began + at)
                print(f"{at:6.1f} s  {fault}", flush=True)
                self.record.note("fault", 0, fault)
                self.threads.append(self._strikers.submit(getattr(self._faults, fault), rng))
            self.tend(began + seconds)
            return self.drain_and_audit()

    def _set_up(self, seed):
        server, pooler, url = None, None, f"sqlite:///{self.folder}/jobs.db"
        if self._kind in SERVERS:
            # Few enough to fill up cheaply.
            server = self.enter_context(SERVERS[self._kind]("--max_connections=120"))
            url = server.url
            if self._kind == "postgresql":
                pooler = self.enter_context(Pooler(url))
            targets = [pooler.url if pooler else url, *[url] * WORKERS]
            self._networks = [self.enter_context(Network(target)) for target in targets]
        *for_workers, proxied = [each.url for each in self._networks] or [url] * (WORKERS + 1)
        self.create_tables(url)
        self._strikers = self.enter_context(ThreadPoolExecutor(32))
        self.add_worker(for_workers[0])
        for each in for_workers[1:]:
            self.add_worker(each, f"--except-queue={','.join(POOLED)}")
        # Some go straight to the database, so that work still arrives during a silence.
        self.produce(seed, jobs=[url, url, proxied, proxied], workflows=[url, proxied])
        self._faults = Faults(
            app=self.app,
            url=url,
            server=server,
            pooler=pooler,
            networks=self._networks,
            posts=self.posts,
            producers=self.producers,
            record=self.record,
            lease=self.lease,
            calm=self.calm,
        )

    def _tend_once(self):
        super()._tend_once()
        for network in self._networks:
            network.cut_silent(LONGEST_SILENCE * self.lease)
