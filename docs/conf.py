"""Sphinx's settings for `make docs`.

The source folder is the repository, so the pages' links work on the site as they do in a clone.
"""

import re
import textwrap
from importlib.metadata import version as version_of

from sphinx.application import Sphinx

project = html_title = "jax-ops"
release = version_of("jax-ops")
extensions = ["myst_parser", "sphinx.ext.autodoc"]

root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**"]
exclude_patterns = [".*", "build"]
myst_heading_anchors = 4

add_module_names = False
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
python_maximum_signature_line_length = 90
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_static_path, html_css_files = ["_static"], ["width.css"]
html_copy_source = html_show_copyright = False


def add_contents(app: Sphinx, page: str, source: list[str]) -> None:
    """The sidebar follows the README's tables of pages, and the list of benchmarks."""

    def contents(table: str, caption: str = "") -> str:
        pages = dict.fromkeys(re.findall(r"\]\(([\w/-]+)\.(?:md|rst)\)", table))
        options = [":hidden:", f":caption: {caption}"] if caption else [":hidden:"]
        return "\n".join(["\n```{toctree}", *options, "", *pages, "```\n"])

    if page == root_doc:
        for table in source[0].partition("\n## Manual\n")[2].strip().split("\n\n"):
            source[0] += contents(table, caption=table.split("|")[1].strip())
    elif page == "docs/benchmarks":
        source[0] += contents(source[0].partition("| Page |")[2])


def mark_code(
    app: Sphinx, kind: str, name: str, value: object, options: object, lines: list[str]
) -> None:
    """In our docstrings, code stands in single backticks, or indented after a blank line."""

    def rewrite(found: re.Match[str]) -> str:
        if found["inline"]:
            return f"\\ ``{found['inline']}``\\ "
        return "\n\n.. code-block:: python\n\n" + textwrap.indent(found["block"], "  ")

    code = r"\n(?:\nExample:)?\n(?P<block>(?:    .*\n+)+)|`(?P<inline>[^`]+)`"
    lines[:] = re.sub(code, rewrite, "\n".join([*lines, ""])).splitlines()


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_contents)
    app.connect("autodoc-process-docstring", mark_code)
