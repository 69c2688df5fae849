"""The parts of a text that are to be hidden, and what is shown in their place."""

HIDDEN = "[hidden]"
# Marks the end of a truncated text.
CUT = "…"

# The start and the end of a slice.
Span = tuple[int, int]


def hide(text: str, spans: list[Span]) -> str:
    """Replace each span with `HIDDEN`. Spans that touch or overlap count as one."""
    parts: list[str] = []
    done = 0
    for start, end in sorted(spans):
        if start > done or not parts:
            parts += [text[done:start], HIDDEN]
        done = max(done, end)
    return "".join([*parts, text[done:]])
