"""Workflows on several worker processes, which are killed as they go."""

import random
from collections import Counter
from dataclasses import dataclass

import pytest

from tests.support.waiting import until

pytestmark = pytest.mark.slow

TASKS = ("node", "ledger_node", "continuing_node")


def kill_as_it_goes(fleet, chance, events, marks, *options):
    workers = [fleet.worker("--lease=1", *each) for each in options]
    for mark in marks:
        fleet.wait_for(mark + chance.randrange(20), events, timeout=60)
        place = chance.randrange(len(workers))
        workers[place].kill()
        workers[place] = fleet.worker("--lease=1", *options[place])


def test_1000_joins_each_fire_once_under_kills(fleet, sql):
    sql("CREATE TABLE ledger (entry integer)")
    # Half are in one workflow, whose row every worker then wants.
    joins = [
        fleet.call("join", key, parents=[fleet.call("at_barrier", key, q).output for q in "ab"])
        for key in range(1_000)
    ]
    workflows = [fleet.app.enqueue_workflow(each) for each in (joins[:500], *joins[500:])]
    queues = [["-qa", "-qdefault"], ["-qb", "-qdefault"]]
    kill_as_it_goes(fleet, random.Random(3), "parent", (100, 600, 1_100, 1_600), *queues)

    assert {each.join(90).state for each in workflows} == {"completed"}
    assert sorted(sql("SELECT entry FROM ledger")) == [(key,) for key in range(1_000)]
    parents = Counter(event.key for event in fleet.events("parent"))
    assert max(parents.values()) > 2 or max(fleet.starts().values()) > 1, "no kill caught a job"


@dataclass(eq=False)
class Node:
    key: int
    task: str
    broken: bool
    # Parents whose outputs it takes, with whether it can do without each, and those it follows.
    takes: list
    follows: list
    when: str
    call: object = None
    state: str | None = None
    value: int | None = None
    given: int = 0

    def work_out(self, *, mended):
        """What should become of it, once that is known of its parents."""
        needed = [parent for parent, optional in self.takes if not optional]
        needed += self.follows * (self.when == "completed")
        troubled = any(p.state != "completed" for p in [*dict(self.takes), *self.follows])
        if self.state == "failed" and self.task == "continuing_node":
            # It ran, so only what it continued as is retried, with what it was given then.
            self.state, self.value = "completed", self.key + self.given
            return
        self.given = sum(parent.value or 0 for parent, _ in self.takes) % 1_000
        if any(p.state != "completed" for p in needed) or (self.when == "failed" and not troubled):
            self.state = "cancelled"
        elif self.broken and not mended:
            self.state = "failed"
        else:
            self.state, self.value = "completed", self.key + self.given


def random_graph(fleet, chance, first_key):
    nodes = []
    for key in range(first_key, first_key + chance.randrange(1, 16)):
        parents = chance.sample(nodes, min(len(nodes), chance.randrange(4)))
        split = chance.randrange(len(parents) + 1)
        takes = [(parent, chance.random() < 0.3) for parent in parents[:split]]
        follows = parents[split:]
        when = (
            chance.choice(["completed", "completed", "finished", "failed"])
            if follows
            else "finished"
        )
        node = Node(key, chance.choice(TASKS), chance.random() < 0.12, takes, follows, when)
        given = [p.call.output_or_none if optional else p.call.output for p, optional in takes]
        node.call = fleet.call(node.task, key, given=given, broken=node.broken)
        node.call.after(*(parent.call for parent in follows), when=when)
        node.work_out(mended=False)
        nodes.append(node)
    return nodes, fleet.app.enqueue_workflow([node.call for node in nodes])


def check(graphs, sql):
    for nodes, workflow in graphs:
        failed = any(node.state == "failed" for node in nodes)
        assert workflow.join(90).state == ("failed" if failed else "completed")
        jobs = {job.id: job for job in workflow.steps()}
        found = [jobs[workflow.handle(node.call).id] for node in nodes]
        assert [(job.state, job.result) for job in found] == [(n.state, n.value) for n in nodes]
    written = [n.key for nodes, _ in graphs for n in nodes if n.value and n.task != "node"]
    assert sorted(entry for (entry,) in sql("SELECT entry FROM ledger")) == written


def test_random_graphs_end_as_a_model_says_through_failures_kills_and_a_retry(fleet, sql, table):
    sql("CREATE TABLE ledger (entry integer)")
    chance = random.Random(11)
    graphs = [random_graph(fleet, chance, 1 + 100 * n) for n in range(80)]
    kill_as_it_goes(fleet, chance, "start", (40, 160, 280), [], [])
    check(graphs, sql)
    states = Counter(node.state for nodes, _ in graphs for node in nodes)
    assert min(states[each] for each in ("completed", "failed", "cancelled")) > 20

    fleet.open("mended")
    for nodes, workflow in graphs:
        back = set()
        for node in nodes:
            skipped_for = back & {*dict(node.takes), *node.follows}
            if node.state == "failed" or (node.state == "cancelled" and skipped_for):
                back.add(node)
                node.work_out(mended=True)
        assert bool(workflow.retry(force=True)) == bool(back)
    check(graphs, sql)
    until(lambda: sql(f"SELECT COUNT(*) FROM {table('step_news')}") == [(0,)])
