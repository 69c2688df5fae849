"""The manual's links resolve."""

import itertools
import re

from tests.docs.manual import DOCS, FENCED, PAGES, ROOT


def prose(path):
    return FENCED.sub("", path.read_text())


def anchors(path):
    """As GitHub makes them: a heading that is repeated gets a number."""
    found = set()
    for heading in re.findall(r"^#+ (.*)", prose(path), re.MULTILINE):
        slug = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        numbered = itertools.chain([slug], (f"{slug}-{n}" for n in itertools.count(1)))
        found.add(next(anchor for anchor in numbered if anchor not in found))
    return found


def links(path):
    without_code = re.sub(r"`[^`\n]*`", "", prose(path))
    return [link for link in re.findall(r"]\(([^)\s]+)\)", without_code) if "://" not in link]


def test_every_link_resolves():
    others = [ROOT / "CHANGELOG.md", *ROOT.glob("benchmarks/*.md"), *ROOT.glob("examples/*/*.md")]
    known = {path: anchors(path) for path in [*PAGES.values(), *others]}
    broken = []
    for path in known:
        for link in links(path):
            file, _, anchor = link.partition("#")
            target = (path.parent / file).resolve() if file else path
            if not target.exists() or (anchor and anchor not in known.get(target, ())):
                broken.append(f"{path.relative_to(ROOT)}: {link}")
    assert not broken


def test_the_index_lists_every_page():
    listed = {(DOCS / link).resolve() for link in links(DOCS / "index.md")}
    assert set(DOCS.rglob("*.md")) - listed == {DOCS / "index.md"}
