"""Workers on three hosts. One is cut off in silence while it holds jobs and row locks."""

from time import monotonic

from tests.cluster.namespaces import bridged_hosts
from tests.cluster.run import LEASE, WORKERS, Run
from tests.support.servers import MariaDB, Postgres, execute

# In leases: longer than every deadline of the worker's.
LENGTH = 5


class Partition(Run):
    def start_server(self, address):
        """Return a server that also takes connections from the hosts, at this address."""
        raise NotImplementedError

    def set_up(self):
        hub, self._hosts = self.enter_context(bridged_hosts(WORKERS))
        url = self.start_server(hub.address).url
        print(execute(url, "SELECT version()")[0][0], flush=True)
        self.create_tables(url)
        for host in self._hosts:
            self.add_worker(url.replace("127.0.0.1", hub.address), within=host.entered)
        self.produce(jobs=[url] * 4, workflows=[url] * 2)

    def strike(self, post):
        host, began = self._hosts[post.number], monotonic()
        worker = post.upset("blackout")
        host.cut_off()
        paid = self.wait_for(self.paid, LENGTH * LEASE)
        found = f"after {monotonic() - began:.1f} s" if paid else "no"
        self.check("the payment was made elsewhere during the partition", found, paid)
        self.tend(began + LENGTH * LEASE)
        if self.payment_task == "ledger_in_statement":
            errors = [event.detail for event in self.payment_events("raise")]
            self.check("its first handler gave up waiting for a reply", errors, errors)
        host.heal()
        post.upset("blackout")
        self.tend(monotonic() + LEASE)
        self.check("the worker outlived it", lived := post.process is worker, lived)


class PostgresPartition(Partition):
    title = "partition on PostgreSQL"

    def start_server(self, address):
        server = self.enter_context(Postgres(f"--listen_addresses=127.0.0.1,{address}"))
        with (server.data / "pg_hba.conf").open("a") as rules:
            rules.write("host all all samenet trust\n")
        execute(server.url, "SELECT pg_reload_conf()")
        return server


class MariaDBPartition(Partition):
    title = "partition on MariaDB"

    def start_server(self, address):
        # No session can ask for TCP's probes, so only this ends the transactions of a lost host.
        idle = f"--idle-transaction-timeout={3 * LEASE}"
        options = [f"--bind-address=127.0.0.1,{address}", "--skip-name-resolve", idle]
        server = self.enter_context(MariaDB(*options))
        execute(server.url, "CREATE USER root@'%'")
        execute(server.url, "GRANT ALL ON skiplock.* TO root@'%'")
        return server
