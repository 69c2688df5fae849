"""Building a workflow's graph from calls that refer to each other."""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from graphlib import CycleError, TopologicalSorter
from typing import Any

from skiplock.errors import InvalidOption, MisplacedOutput
from skiplock.model.call import Batch, Call, Output, take_outputs
from skiplock.model.record import NewJob
from skiplock.model.workflows.graph import MOST_EDGES, MOST_STEPS, Graph, NewStep
from skiplock.model.workflows.inputs import WHOLE, Refs

Calls = Call[Any] | Batch[Any] | Iterable[Call[Any]]
Wanted = Output | list[Output | None]


def wanted_of(target: object) -> Output:
    if isinstance(target, Output):
        return target
    return Output(target if isinstance(target, Call | Batch) else Batch(target), False)  # type: ignore[arg-type]


def outputs_in(result: object) -> Wanted:
    """The outputs that a handler returned, in order to continue as a workflow."""
    rest, links = take_outputs({WHOLE: result})
    if rest:
        raise MisplacedOutput(
            "To continue as a workflow, return one output, or a list of nothing but outputs."
        )
    return links.inputs[WHOLE]


class Composition:
    """The calls that some outputs depend on, each after its parents."""

    def __init__(self, wanted: Wanted) -> None:
        self.wanted = wanted
        # Each call's parents, and whether each parent is optional.
        self.parents: dict[Call[Any], dict[Call[Any], bool]] = {}
        self._on_failure: set[Call[Any]] = set()
        self._batches: set[Batch[Any]] = set()
        self._unread: deque[Call[Any]] = deque()
        self._edges = 0
        self._depend(None, _each(wanted))
        while self._unread:
            if links := (call := self._unread.popleft())._links:
                taken = [output for each in links.inputs.values() for output in _each(each)]
                self._depend(call, taken + links.after)
                if links.on_failure:
                    self._on_failure.add(call)
        self.calls = self._in_order()
        self.places = {call: place for place, call in enumerate(self.calls, 1)}

    def _depend(self, child: Call[Any] | None, outputs: Iterable[Output]) -> None:
        for output in outputs:
            of = output._of
            calls = [of] if isinstance(of, Call) else of.calls
            for parent in calls:
                self._add(parent)
            if child is not None:
                self._link(child, calls, output._is_optional)
            if isinstance(of, Batch) and of not in self._batches:
                self._batches.add(of)
                for when, callback in of._callbacks.items():
                    if calls or when != "failed":
                        self._add(callback)
                        self._link(callback, calls, when != "completed")
                    if when == "failed":
                        self._on_failure.add(callback)

    def _add(self, call: Call[Any]) -> None:
        if call not in self.parents:
            if len(self.parents) == MOST_STEPS:
                raise _too_large(MOST_STEPS, "steps")
            self.parents[call] = {}
            self._unread.append(call)

    def _link(self, child: Call[Any], parents: list[Call[Any]], is_optional: bool) -> None:
        known = self.parents[child]
        self._edges -= len(known)
        for parent in parents:
            known[parent] = is_optional and known.get(parent, True)
        self._edges += len(known)
        if self._edges > MOST_EDGES:
            raise _too_large(MOST_EDGES, "edges")

    def _in_order(self) -> list[Call[Any]]:
        # The calls are added first, so that independent ones keep the order in which they came.
        sorter: TopologicalSorter[Call[Any]] = TopologicalSorter(dict.fromkeys(self.parents, ()))
        for call, parents in self.parents.items():
            sorter.add(call, *parents)
        try:
            return list(sorter.static_order())
        except CycleError as error:
            names = [title(each) for each in reversed(error.args[1])]
        cycle = " waits for ".join(names if len(names) < 9 else [*names[:4], "...", *names[-3:]])
        raise InvalidOption(f"A workflow cannot have a cycle: {cycle}.")

    def is_chain(self) -> bool:
        children = Counter(parent for parents in self.parents.values() for parent in parents)
        most = max([*children.values(), *map(len, self.parents.values())], default=0)
        return most <= 1 and self._edges >= len(self.calls) - 1

    def graph(self, job_of: Callable[[Call[Any]], NewJob], **options: Any) -> Graph:
        places, steps = self.places, []
        for call in self.calls:
            parents = self.parents[call]
            step = NewStep(job_of(call), [-places[p] if parents[p] else places[p] for p in parents])
            if call._links and call._links.inputs:
                step.inputs = {name: self._refs(each) for name, each in call._links.inputs.items()}
            step.on_failure = call in self._on_failure
            if step.on_failure and not any(parents.values()):
                raise InvalidOption(f"{title(call)} waits for a failure of calls that it needs.")
            steps.append(step)
        return Graph(steps, self._refs(self.wanted), **options)

    def _refs(self, wanted: Wanted) -> Refs:
        if isinstance(wanted, list):
            return [0 if each is None else self._ref(each) for each in wanted]
        if isinstance(wanted._of, Call):
            return self._ref(wanted)
        sign = -1 if wanted._is_optional else 1
        return [sign * self.places[call] for call in wanted._of.calls]

    def _ref(self, output: Output) -> int:
        if not isinstance(output._of, Call):
            raise MisplacedOutput("A batch's output is a list already, and cannot be in another.")
        return -self.places[output._of] if output._is_optional else self.places[output._of]


def title(call: Call[Any]) -> str:
    return call.task or call.queue


def _each(wanted: Wanted) -> list[Output]:
    return [each for each in wanted if each is not None] if isinstance(wanted, list) else [wanted]


def _too_large(most: int, what: str) -> InvalidOption:
    return InvalidOption(
        f"A workflow may be given up to {most:,} {what} at once. Give each step more to do, or "
        "have steps continue as workflows of their own."
    )
