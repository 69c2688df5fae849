"""Three Galera nodes, each with a worker and producers. One is killed, and later joins again."""

from collections import Counter
from time import monotonic

from tests.cluster.namespaces import bridged_hosts
from tests.cluster.races import Races
from tests.cluster.replicas import Node
from tests.cluster.run import LEASE, WORKERS, Run
from tests.support.servers import execute


class Galera(Run):
    title = "galera"

    def set_up(self):
        _, hosts = self.enter_context(bridged_hosts(WORKERS))
        self._nodes = nodes = []
        for host in hosts:
            self.callback((node := Node(host)).close)
            node.join(list(nodes))
            nodes.append(node)
        urls = [node.url for node in nodes]
        [(version,)] = execute(urls[0], "SELECT version()")
        print(f"{version} with Galera {nodes[0].status('provider_version')}", flush=True)
        with Races(nodes) as races:
            for name, tries in races.run():
                self.check(name, f"{sum(tries)} of {len(tries)}", tries and not any(tries))
        self.create_tables(urls[0])
        for node in nodes:
            self.add_worker(node.url, within=node.host.entered)
        self.produce(jobs=urls * 2, workflows=urls)

    def strike(self, post):
        victim, began = self._nodes[post.number], monotonic()
        others = [node for node in self._nodes if node is not victim]
        conflicts = [int(node.status("local_cert_failures")) for node in self._nodes]
        conflicts += [int(node.status("local_bf_aborts")) for node in self._nodes]
        self.check("conflicts between nodes so far", sum(conflicts), sum(conflicts))
        post.upset("blackout")
        for each in self.posts:  # No node takes writes until the others have dropped this one.
            each.upset("outage")
        victim.stop(crash=True)
        self.url = others[0].url
        paid = self.wait_for(self.paid, 6 * LEASE)
        found = f"after {monotonic() - began:.1f} s" if paid else "no"
        self.check("the payment was made on another node", found, paid)
        self.check("nodes left", size := others[0].status("cluster_size"), size == "2")
        victim.recover()
        victim.join(others)
        post.upset("blackout")

    def drain_and_audit(self):
        audit = super().drain_and_audit()
        tables = ", ".join(name for (name,) in execute(self.url, "SHOW TABLES"))
        sums = set()
        for node in self._nodes:
            node.catch_up()
            sums.add(tuple(execute(node.url, f"CHECKSUM TABLE {tables}")))
        self.check("versions of the data among the nodes", len(sums), len(sums) == 1)
        spent = Counter(
            story.task
            for story in audit.stories.values()
            for row in story.rows
            for error in row.errors
            if "Deadlock" in error
        )
        print(f"attempts spent on a conflict: {dict(spent) or 0}")
        return audit
