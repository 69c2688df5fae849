"""Three Galera nodes, each with two workers and producers. One is killed, and later joins again.

Throughout, workers are killed while they hold a limiter's slot, and limiters are paused.
"""

import random
from collections import Counter
from itertools import cycle
from time import monotonic

from tests.cluster.namespaces import bridged_hosts
from tests.cluster.races import Races
from tests.cluster.replicas import Node
from tests.cluster.run import LEASE, Run
from tests.soak.faults import Faults
from tests.support.servers import execute

NODES = 3


class Galera(Run):
    title = "galera"

    def set_up(self):
        _, hosts = self.enter_context(bridged_hosts(NODES))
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
        for node in nodes * 2:
            self.add_worker(node.url, within=node.host.entered)
        self.produce(jobs=urls * 2, workflows=urls)
        self.start_thread(self._kill_and_pause)

    def _kill_and_pause(self):
        rng = random.Random(f"{self.seed} limiters")
        faults = Faults(
            app=self.app,
            posts=self.posts,
            producers=self.producers,
            record=self.record,
            lease=LEASE,
            calm=self.calm,
        )
        for fault in cycle(["pause_limiter", "kill_slot_holder"]):
            if self.calm.wait(rng.uniform(0.4, 1) * LEASE):
                return
            self.record.note("fault", 0, fault)
            getattr(faults, fault)(rng)

    def strike(self, post):
        victim, began = self._nodes[post.number % NODES], monotonic()
        cut_off = self.posts[post.number % NODES :: NODES]
        others = [node for node in self._nodes if node is not victim]
        conflicts = [int(node.status("local_cert_failures")) for node in self._nodes]
        conflicts += [int(node.status("local_bf_aborts")) for node in self._nodes]
        self.check("conflicts between nodes so far", sum(conflicts), sum(conflicts))
        for each in cut_off:
            each.upset("blackout")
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
        for each in cut_off:
            each.upset("blackout")

    def drain_and_audit(self):
        audit = super().drain_and_audit()
        tables = ", ".join(name for (name,) in execute(self.url, "SHOW TABLES"))
        sums = set()
        for node in self._nodes:
            node.catch_up()
            sums.add(tuple(execute(node.url, f"CHECKSUM TABLE {tables}")))
        self.check("versions of the data among the nodes", len(sums), len(sums) == 1)
        kills = sum((e.name, e.detail) == ("upset", "kill") for e in self.record.events())
        self.check("workers killed while they held a limiter's slot", kills, kills)
        for limit in ("a limiter's concurrency", "a limiter's rate"):
            most, allowed = audit.peaks[f"over {limit}"]
            self.check(f"{limit} was reached", f"{most:g} of {allowed}", most == allowed)
        done = audit.durable.tally()
        for name in ("completed", "signals received", "compensations"):
            self.check(f"durable functions, {name}", done[name], done[name])
        spent = Counter(
            story.task
            for story in audit.stories.values()
            for row in story.rows
            for error in row.errors
            if "Deadlock" in error
        )
        print(f"attempts spent on a conflict: {dict(spent) or 0}")
        return audit
