"""Which files a preprocessor read, and where a new file would change what it reads.

A dependency file names only what was found. A file that appears later matters if it hides a header
further down the search path, or if `__has_include` asks for it. So every header name in the files
that were read is tried in every folder where the preprocessor could look for it.
"""

import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_DIRECTIVE = re.compile(r"^(?:\ufeff|.*\*/)?[ \t]*#[ \t]*(\w+)(.*)", re.M)
_NAME = re.compile(r'\s*(?:"([^"]+)"|<([^>]+)>)')
_PASSES_ON = r"\s*(\w+)\(\s*(\w+)\s*\)[\s(]*(?:{})\s*\(\s*\2\s*\)"


class Search(NamedTuple):
    places: set[str]
    is_complete: bool  # False where a macro makes the name that __has_include asks for.


def search(read: Collection[str], folders: Collection[str], flags: Iterable[str]) -> Search:
    """The paths at which a preprocessor that searched `folders` may have looked for a header."""
    directives = {path: _directives(path) for path in read}
    directives[""] = [("define", flag.removeprefix("-D").replace("=", " ", 1)) for flag in flags]
    queries = _query_names([text for lines in directives.values() for _, text in lines])
    query = re.compile(rf"\b(?:{queries})\s*\(")

    prefixes = [os.path.join(folder, "") for folder in folders]
    found = {path.removeprefix(p) for path in read for p in prefixes if path.startswith(p)}
    names, is_complete = set(found), True
    places: set[str] = set()
    for path, lines in directives.items():
        beside: set[str] = set()  # A quoted name is first looked for beside the file that has it.
        for kind, text in lines:
            if kind in ("include", "include_next", "import"):
                operands = [text]
            elif kind in ("if", "elif", "define") and not _defines_query(kind, text, queries):
                operands = query.split(text)[1:]
            else:
                continue
            for operand in operands:
                if name := _NAME.match(operand):
                    names.add(name[1] or name[2])
                    beside.update(filter(None, [name[1]]))
                    # A macro looks beside the file that uses it, which may be any.
                    is_complete &= not (kind == "define" and name[1])
                elif kind in ("if", "elif", "define"):
                    is_complete = False
                else:
                    beside |= found
        places.update(os.path.join(os.path.dirname(path), name) for name in beside)
    places.update(os.path.join(folder, name) for folder in folders for name in names)
    return Search(places, is_complete)


def _directives(path: str) -> list[tuple[str, str]]:
    """The name and the rest of each preprocessor line."""
    with suppress(OSError):  # The builder sees that it went missing, and starts again.
        text = os.fsdecode(Path(path).read_bytes())
        return _DIRECTIVE.findall(re.sub(r"\\\r?\n", "", text))
    return []


def _query_names(texts: list[str]) -> str:
    """A pattern for `__has_include`, and for the macros that only pass their argument on to it."""
    names = "__has_include|__has_include_next"
    wrappers = (re.match(_PASSES_ON.format(names), t) for t in texts if "__has_include" in t)
    return "|".join([names, *(wrapper[1] for wrapper in wrappers if wrapper)])


def _defines_query(kind: str, text: str, queries: str) -> bool:
    return kind == "define" and bool(re.match(rf"\s*(?:{queries})\(", text))


def search_folders(output: str) -> set[str]:
    """The include path that `-v` prints, with the folders that do not exist yet."""
    missing = re.findall(r'^ignoring nonexistent directory "(.*)"$', output, re.M)
    lists = re.findall(r"search starts here:\n((?: .*\n)*)", output)
    return {*missing, *(line[1:] for lines in lists for line in lines.splitlines())}


def read_depfile(path: Path) -> set[str]:
    """The prerequisites of the one Make rule that `-MD` writes."""
    rule = os.fsdecode(path.read_bytes()).replace("\\\n", " ").partition("\n")[0]
    words = re.findall(r"(?:\\.|[^ \t])+", rule.partition(": ")[2])

    def unescape(match: re.Match[str]) -> str:
        # Backslashes are doubled only where they come before a blank.
        return "\\" * (len(match[0]) // 2 - 1) + match[0][-1]

    return {re.sub(r"\\+[ \t]|\\[#:]|\$\$", unescape, word) for word in words}
