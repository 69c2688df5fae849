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
    """Steps as (id, title, state), and edges as (parent, child, whether the child needs it)."""

    steps: list[tuple[int, str, str | None]]
    edges: list[tuple[int, int, bool]]

    @classmethod
    def of(cls, calls: Calls) -> "Diagram":
        """That of a workflow which is not stored yet."""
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
        lines = ["digraph workflow {", "    rankdir=LR;", "    node [shape=box, style=filled];"]
        for id, name, state in self.steps:
            text = re.sub(r'["\\]', r"\\\g<0>", name.replace("&", "&amp;"))
            label = f"{text}\\n{state}" if state else text
            colour = _COLOURS.get(state or "", "#ffffff")
            lines.append(f'    s{id} [label="{label}", fillcolor="{colour}"];')
        lines += [f"    s{a} -> s{b}{'' if n else ' [style=dashed]'};" for a, b, n in self.edges]
        return "\n".join([*lines, "}"]) + "\n"
