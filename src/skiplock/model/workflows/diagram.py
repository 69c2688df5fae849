"""Drawing a workflow, as Mermaid or DOT."""

import re
from dataclasses import dataclass

from skiplock.model.workflows.builder import Calls, Composition, title, wanted_of

_COLOURS = {
    "completed": "#d3f2d8",
    "failed": "#f9d0cd",
    "running": "#cfe3fb",
    "cancelled": "#e4e4e4",
    "skipped": "#e4e4e4",
}


@dataclass(frozen=True)
class Diagram:
    """A workflow's steps and dependencies, which can be drawn with Mermaid or Graphviz.

    `workflow.diagram()` gives the diagram of a stored workflow, with the state of each step.
    `Diagram.of(calls)` gives the diagram of a workflow that is not stored.
    """

    # Each is (id, title, state).
    steps: list[tuple[int, str, str | None]]
    # Each is (parent, child, whether the parent must complete).
    edges: list[tuple[int, int, bool]]

    @classmethod
    def of(cls, calls: Calls) -> "Diagram":
        """Make the diagram of a workflow that is not stored yet.

        Args:
            calls: A call, a list of calls or a `Batch`, as for `enqueue_workflow`.

        Returns:
            A diagram of those calls and of every call that they depend on.

        Raises:
            InvalidOption: An item is not a call, the calls form a cycle, or there are too many
                steps or edges.
        """
        composition = Composition(wanted_of(calls))
        places = composition.places
        return cls(
            [(place, title(call), None) for call, place in places.items()],
            [
                (places[parent], place, not is_optional)
                for call, place in places.items()
                for parent, is_optional in composition.parents[call].items()
            ],
        )

    def mermaid(self) -> str:
        """Draw the workflow with Mermaid.

        Returns:
            The source of a flowchart. An edge is dotted if the parent does not have to complete.
        """
        lines = ["flowchart LR"]
        for id, name, state in self.steps:
            text = re.sub(r"[^A-Za-z0-9_./-]", lambda match: f"#{ord(match[0])};", name)
            label = f"{text}<br>{state}" if state else text
            lines.append(f'    s{id}["{label}"]')
            if state in _COLOURS:
                lines.append(f"    style s{id} fill:{_COLOURS[state]},color:#000")
        lines += [f"    s{a} {'-->' if needed else '-.->'} s{b}" for a, b, needed in self.edges]
        return "\n".join(lines) + "\n"

    def dot(self) -> str:
        """Draw the workflow with Graphviz.

        Returns:
            The source of a DOT graph. An edge is dashed if the parent does not have to complete.
        """
        lines = ["digraph workflow {", "    rankdir=LR;", "    node [shape=box, style=filled];"]
        for id, name, state in self.steps:
            text = re.sub(r'["\\]', r"\\\g<0>", name.replace("&", "&amp;"))
            label = f"{text}\\n{state}" if state else text
            colour = _COLOURS.get(state or "", "#ffffff")
            lines.append(f'    s{id} [label="{label}", fillcolor="{colour}"];')
        lines += [f"    s{a} -> s{b}{'' if n else ' [style=dashed]'};" for a, b, n in self.edges]
        return "\n".join([*lines, "}"]) + "\n"
