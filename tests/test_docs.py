"""The manual's code runs, its links lead somewhere, and each public name shows how to use it."""

import ast
import importlib
import inspect
import re
import sys
import textwrap
from ctypes.util import find_library
from types import ModuleType

import pytest
from support import ROOT

LIBRARIES = {"libraries.md": ["lapack", "klu"]}
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text() and page.name != "recipes.md"  # tests/recipes runs that.
]


QUICK = ("README.md", "jax-kernels.md", "kernels.md")


@pytest.mark.parametrize(
    "page",
    [pytest.param(p, id=p.name, marks=() if p.name in QUICK else pytest.mark.slow) for p in PAGES],
)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    """Runs its Python blocks in order. A block that starts with `// a.cc` is a file."""
    for library in LIBRARIES.get(page.name, ()):
        if not find_library(library):
            pytest.skip(f"the library {library} is not installed")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    module = ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    text = page.read_text()
    for block in re.finditer(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        language, code = block.groups()
        if language == "python":
            padding = "\n" * text.count("\n", 0, block.start(2))
            exec(compile(padding + code, page, "exec"), vars(module))
        elif name := re.match(r"// (\w+\.(?:cc|cu|h))\n", code):
            (tmp_path / name.group(1)).write_text(code)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """Of its headings, as GitHub spells them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda page: page.name
)
def test_the_links_of_a_page_lead_somewhere(page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)]+)", re.sub(r"`[^`\n]*`", "", prose(page)))
    assert [link for link in links if not leads_somewhere(link)] == []


def has_example(value):
    """Whether its own docstring has, after the summary, lines of Python that make a call."""
    lines = inspect.cleandoc(value.__doc__ or "").splitlines()
    for start in range(1, len(lines)):
        if lines[start - 1] not in ("", "Example:"):
            continue
        for end in range(start + 1, len(lines) + 1):
            try:
                tree = ast.parse(textwrap.dedent("\n".join(lines[start:end])))
            except SyntaxError:
                continue
            if any(isinstance(node, ast.Call) for node in ast.walk(tree)):
                return True
    return False


@pytest.mark.parametrize(
    "part", ["", ".nn", ".flax", ".flax.linen", ".flax.nnx", ".sparse", ".graph", ".testing"]
)
def test_every_public_function_and_class_has_an_example(part):
    module = importlib.import_module(f"jax_ops{part}")
    public = {name: getattr(module, name) for name in module.__all__}
    assert [
        name for name, value in public.items() if callable(value) and not has_example(value)
    ] == []
