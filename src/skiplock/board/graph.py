"""Lays out a workflow from left to right. In a large workflow, similar steps share a box."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from itertools import groupby
from statistics import fmean

from skiplock.model.workflows.diagram import Diagram

WIDTH, HEIGHT, GAP_X, GAP_Y, MARGIN = 176, 54, 52, 16, 4
# More steps of one task than this, side by side or one after another, share a box.
MOST_APART = 6
MOST_BOXES = 200

# The state that colours a box is the first of these that any of its steps has.
_URGENCY = "failed", "running", "ready", "scheduled", "blocked", "cancelled", "skipped", "completed"


@dataclass(eq=False)
class Box:
    title: str
    ids: list[int]
    states: Counter[str] = field(default_factory=Counter)
    x: float = 0
    y: float = 0

    @property
    def state(self) -> str:
        return next(state for state in _URGENCY if self.states[state])


@dataclass(frozen=True)
class Drawing:
    boxes: list[Box]
    # Each path, and whether the child needs the parent to have completed.
    edges: list[tuple[str, bool]]
    width: float
    height: float
    # How many steps are not drawn.
    left_out: int

    @property
    def first_failed(self) -> Box | None:
        return next((box for box in self.boxes if box.state == "failed"), None)


def _columns(diagram: Diagram) -> list[list[Box]]:
    parents: dict[int, list[int]] = {id: [] for id, _, _ in diagram.steps}
    for parent, child, _ in diagram.edges:
        if child in parents:
            parents[child].append(parent)
    depths: dict[int, int] = {}
    for id in TopologicalSorter(parents).static_order():
        depths[id] = max([depths[each] + 1 for each in parents[id]], default=0)
    layers: dict[int, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for id, title, _ in diagram.steps:
        layers[depths[id]][title].append(id)

    columns: list[list[Box]] = []
    for _, alike in groupby(map(layers.__getitem__, sorted(layers)), lambda layer: layer.keys()):
        stretch = list(alike)
        if len(stretch) > MOST_APART:
            stretch = [{name: [id for each in stretch for id in each[name]] for name in stretch[0]}]
        columns += map(_boxes, stretch)
    return columns


def _boxes(layer: dict[str, list[int]]) -> list[Box]:
    return [
        Box(title, part)
        for title, ids in layer.items()
        for part in ([ids] if len(ids) > MOST_APART else [[id] for id in ids])
    ]


def _nearest_to_failures(boxes: list[Box], inward: dict[Box, dict[Box, bool]]) -> set[Box]:
    """Choose the boxes to draw: the failed ones, those nearest to them, and then the first."""
    neighbours = {box: list(inward[box]) for box in boxes}
    for box in boxes:
        for parent in inward[box]:
            neighbours[parent].append(box)
    chosen: set[Box] = set()
    nearest, others = deque(box for box in boxes if box.state == "failed"), iter(boxes)
    while len(chosen) < min(MOST_BOXES, len(boxes)):
        if (box := nearest.popleft() if nearest else next(others)) not in chosen:
            chosen.add(box)
            nearest += neighbours[box]
    return chosen


def draw(diagram: Diagram) -> Drawing:
    columns = _columns(diagram)
    boxes = [box for column in columns for box in column]
    box_of = {id: box for box in boxes for id in box.ids}
    for id, _, state in diagram.steps:
        box_of[id].states[state or "blocked"] += 1
    inward: dict[Box, dict[Box, bool]] = defaultdict(dict)
    for parent, child, needed in diagram.edges:
        if parent in box_of and child in box_of and box_of[parent] is not box_of[child]:
            inward[box_of[child]][box_of[parent]] = needed

    drawn = _nearest_to_failures(boxes, inward)
    columns = [kept for column in columns if (kept := [box for box in column if box in drawn])]
    inward = {b: {a: inward[b][a] for a in inward[b] if a in drawn} for b in boxes if b in drawn}
    tallest = max(map(len, columns), default=0)
    for across, column in enumerate(columns):
        # Put boxes beside their parents, so that few edges cross.
        column.sort(key=lambda box: fmean([each.y for each in inward[box]] or [0]))
        for down, box in enumerate(column):
            box.x = MARGIN + across * (WIDTH + GAP_X)
            box.y = MARGIN + (down + (tallest - len(column)) / 2) * (HEIGHT + GAP_Y)
    edges = [(_edge(a, b), needed) for b in inward for a, needed in inward[b].items()]
    # An edge that passes a column dips below the row that it is in.
    dips = any(b.x - a.x > WIDTH + GAP_X for b in inward for a in inward[b])
    return Drawing(
        [box for column in columns for box in column],
        edges,
        2 * MARGIN + len(columns) * (WIDTH + GAP_X) - GAP_X,
        2 * MARGIN + tallest * (HEIGHT + GAP_Y) - GAP_Y * (not dips),
        len(diagram.steps) - sum(len(box.ids) for box in drawn),
    )


def _edge(parent: Box, child: Box) -> str:
    x, y, end_x, end_y = parent.x + WIDTH, parent.y + HEIGHT / 2, child.x - 2, child.y + HEIGHT / 2
    half = GAP_X / 2
    path = f"M{x:g} {y:g}"
    if end_x - x > GAP_X:
        lane = y + (HEIGHT + GAP_Y) / 2
        path += f"C{x + half:g} {y:g} {x + half:g} {lane:g} {x + GAP_X:g} {lane:g}"
        path += f"H{end_x - GAP_X:g}"
        x, y = end_x - GAP_X, lane
    return f"{path}C{x + half:g} {y:g} {x + half:g} {end_y:g} {end_x:g} {end_y:g}"
