"""Copies docs/ to build/docs/, adds the docstring pages and the navigation, and runs Zensical."""

import itertools
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from docsite.public_names import API_PAGE, Entry, read_entries

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "build/docs"


def directive(entry: Entry, members: list[Entry]) -> str:
    """Ask mkdocstrings for the docstrings of one name and of its public members."""
    names = "|".join(name for member in members for name in member.names)
    options = {"filters": [f"^({names})$"], "merge_init_into_class": bool(entry.parameters)}
    return f"::: {entry.path}\n    options: {json.dumps(options)}"


def write_api_pages() -> dict[str, str]:
    """Write a page for each section of the API page, and return the files by label."""
    lines, entries, pages = API_PAGE.read_text().splitlines(), list(read_entries()), {}
    starts = [number for number, line in enumerate(lines) if re.match(r"###? ", line)]
    for start, end in itertools.pairwise([*starts, len(lines)]):
        section = [entry for entry in entries if start <= entry.line_number < end]
        if not section:
            continue
        title = re.sub(r"\(.*\)|[#`]", "", lines[start]).strip()
        label = title.removeprefix("skiplock.")
        pages[label] = file = f"api-{re.sub(r'[ .]', '-', label.lower())}.md"
        introduction = re.split(r"(?m)^[|#]", "\n".join(lines[start + 1 : end]))[0].strip()
        directives = [
            directive(entry, [member for member in section if member.owner == entry.name])
            for entry in section
            if not entry.owner
        ]
        text = "\n\n".join([f"# {title}", introduction, *directives])
        (SOURCE / "reference" / file).write_text(f"{text}\n")
        # An attribute is described in its class's docstring, so it has no anchor of its own.
        for entry in (each for each in section if each.parameters or not each.owner):
            code = f"`{entry.name}{entry.parameters}`"
            link = f"[{code}]({file}#{entry.path})"
            if f"[{code}]" not in lines[entry.line_number]:
                lines[entry.line_number] = lines[entry.line_number].replace(code, link, 1)
    (SOURCE / "reference/api.md").write_text("\n".join([*lines, ""]))
    return pages


def write_navigation(api_pages: dict[str, str]) -> None:
    """Follow the sections and tables of index.md, and put the docstring pages last."""
    items = ["- [Home](index.md)"]
    for line in (SOURCE / "index.md").read_text().splitlines():
        if line.startswith("## "):
            items.append(f"- {line.removeprefix('## ')}")
        elif link := re.match(r"\| (\[.*?]\(.*?\))", line):
            items.append(f"    - {link[1]}")
    items.append("- Python API")
    items += [f"    - [{label}](reference/{file})" for label, file in api_pages.items()]
    (SOURCE / "SUMMARY.md").write_text("\n".join([*items, ""]))


def main() -> None:
    shutil.rmtree(SOURCE, ignore_errors=True)
    shutil.copytree(ROOT / "docs", SOURCE)
    shutil.copy(ROOT / "docsite/style.css", SOURCE)
    write_navigation(write_api_pages())
    command = [sys.executable, "-m", "zensical", "build", "--clean", "--strict"]
    built = subprocess.run(command, cwd=ROOT, stderr=subprocess.PIPE, text=True)
    print(built.stderr, end="", file=sys.stderr)
    if built.returncode:
        sys.exit(built.returncode)
    # Zensical's --strict does not count the warnings of Griffe and mkdocstrings.
    if re.search(r"(?m)^(griffe|mkdocs)", built.stderr):
        sys.exit("The docstrings have warnings. See above.")


if __name__ == "__main__":
    main()
