"""Keeps the list of pages in docs/benchmarks.md, with what each was measured on."""

import re

from benchmarks.report import PAGES

_HEADING = "| Page | Suite | Machine | JAX |\n|---|---|---|---|\n"


def write() -> None:
    rows = []
    for page in sorted(PAGES.rglob("*.md"), key=lambda page: (page.parent, page.stem)):
        text = page.read_text(encoding="utf-8")
        link = f"[{text.splitlines()[0].lstrip('# ')}]({page.relative_to(PAGES.parent).as_posix()})"
        found = re.search(r"^Measured on (.*), with .*?\bJAX ([^\s,]*\w)", text, re.MULTILINE)
        hardware, version = found.groups() if found else ("", "")
        rows.append(f"| {link} | `{page.stem}` | {hardware} | {version} |\n")
    index = PAGES.with_suffix(".md")
    before, _, rest = index.read_text(encoding="utf-8").partition(_HEADING)
    after = re.sub(r"\A(\|.*\n)*", "", rest)
    index.write_text(before + _HEADING + "".join(rows) + after, encoding="utf-8")
