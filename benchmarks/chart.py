"""The drains as an SVG bar chart."""

from html import escape

from benchmarks.results import is_ours, medians, number
from benchmarks.scenarios import SCENARIOS
from benchmarks.tables import conditions

WIDTH, MARGIN, LABELS, LONGEST, ROW = 760, 24, 204, 460, 24

# The chart paints its own background: a page's theme need not be the one that an image is told.
STYLE = """
text { font: 13px system-ui, -apple-system, "Segoe UI", sans-serif; fill: #1f2328 }
.title { font-size: 15px; font-weight: 600 }
.note { font-size: 11px; fill: #59636e }
text.ours { font-weight: 600 }
rect.ours { fill: #0969da }
rect.peer { fill: #a3adb8 }
.page { fill: #ffffff }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 }
  .note { fill: #9198a1 }
  rect.ours { fill: #4493f8 }
  rect.peer { fill: #5c6773 }
  .page { fill: #0d1117 }
}
"""


def svg(records):
    shapes, y = [], 8
    for scenario in SCENARIOS:
        record = records.get(scenario.name)
        if not (scenario.name.startswith("drain-") and record and record["samples"]):
            continue
        shapes.append(_text(MARGIN, y + 28, "title", scenario.title))
        shapes.append(_text(MARGIN, y + 45, "note", f"Jobs per second. {conditions(record)}."))
        y += 56
        rates = medians(record, "rate")
        for system in sorted(rates, key=rates.get, reverse=True):
            kind = "ours" if is_ours(system) else "peer"
            length = max(1, round(LONGEST * rates[system] / max(rates.values())))
            shapes += [
                _text(LABELS - 10, y + 14, kind, system, anchor="end"),
                f'<rect class="{kind}" x="{LABELS}" y="{y}" width="{length}" height="18" rx="2"/>',
                _text(LABELS + length + 8, y + 14, kind, number(rates[system])),
            ]
            y += ROW
    height = y + 16
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{WIDTH}" height="{height}"'
            f' viewBox="0 0 {WIDTH} {height}">',
            "<title>Jobs per second drained by one worker process</title>",
            f"<style>{STYLE}</style>",
            '<rect class="page" width="100%" height="100%" rx="8"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _text(x, y, kind, words, anchor="start"):
    return f'<text class="{kind}" x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'
