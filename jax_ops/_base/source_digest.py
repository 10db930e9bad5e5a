"""A digest of what C++ and CUDA sources compute, the same wherever and however they are built.

It covers the sources, the user's headers and linked files, and all flags but those that only
optimise or warn. Conditionals are not evaluated, since they depend on the machine. Headers and
libraries of the system and of jax_ops count by name.

CMake runs this file as a script, to put the digest into a library. It imports nothing of jax_ops.

    python source_digest.py OUTPUT.cc SOURCE... -- FLAG...
"""

import hashlib
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

_MARK = re.compile(rb"\x89jax_ops source ([0-9a-f]{32})")
# The value of a macro counts too, as `#include MACRO` may name it.
_NAMED = re.compile(
    rb'(?:#\s*(?:include\w*|embed|define\s+\w+)|__has_include\s*\(|\.incbin)\s*\\?["<]([^">\\\n]+)'
)
_COMPUTED = re.compile(rb"^[ \t]*#[ \t]*include[ \t]+\w+[ \t]*\(", re.MULTILINE)
_OPTION = re.compile(r"(-[IDULl]|-iquote|-isystem|-idirafter|-include|-imacros)(.*)", re.DOTALL)
_LIBRARIES = (".so", ".dylib", ".a")
_HARMLESS = re.compile(
    r"-[Ogm].*|-W(?!p,).*|-f(?!unsigned|signed-char|single|short|pack|wrapv).*|-std=.*|-w|-v|-s"
    r"|-pipe|-pthread|-pedantic.*|-lineinfo|--?(arch|code|gencode|use_fast_math|param).*"
    r"|(arch=)?(sm|compute)_.*|-D(NDEBUG|JAX_OPS_WITH_CUDA=1)|"
)


def source_digest(sources: Iterable[str | os.PathLike[str]], flags: Iterable[str]) -> str | None:
    """None where the text does not tell which files are read."""
    options, macros = defaultdict[str, list[str]](list), dict[str, str | None]()
    words = _unwrapped(flags)
    for word in words:
        if _HARMLESS.fullmatch(word):
            continue
        option, value = match.groups() if (match := _OPTION.fullmatch(word)) else ("", word)
        value = value or next(words, "")
        if option in ("-D", "-U"):
            name, equals, text = value.partition("=")
            macros[name] = None if option == "-U" else text if equals else "1"
        else:
            options[option].append(value)

    folders = [f for option in ("-iquote", "-I", "-isystem", "-idirafter") for f in options[option]]
    for variable in ("CPATH", "CPLUS_INCLUDE_PATH"):
        folders += filter(None, os.environ.get(variable, "").split(os.pathsep))
    parts = {f"macro {name} {value}" for name, value in macros.items()}
    for word in options[""]:
        path = Path(word.removeprefix("@"))
        parts.add(_hash(path.read_bytes()) if os.path.isfile(path) else word)
    for name in options["-l"]:
        names = [name[1:]] if name.startswith(":") else [f"lib{name}{end}" for end in _LIBRARIES]
        files = (_find(each, options["-L"]) for each in names)
        parts |= {f"library {name}", *(_hash(file.read_bytes()) for file in files if file)}

    pending = [("", Path(source).resolve()) for source in sources]
    pending += [
        ("forced", file)
        for name in options["-include"] + options["-imacros"]
        if (file := _find(name, [".", *folders]))
    ]
    by_macro = [value.strip('"<>') for value in macros.values() if value and value[0] in '"<']
    seen = set(pending)
    for label, path in pending:
        text = path.read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
        if _COMPUTED.search(text):
            return None
        parts.add(f"{label} {_hash(text)}")
        for name in [*map(os.fsdecode, _NAMED.findall(text)), *by_macro]:
            # `<name>` skips the file's own folder, so every match counts, and so does their order.
            places = [] if name.startswith("jax_ops/") else [str(path.parent), *folders]
            matches = dict.fromkeys(filter(None, (_find(name, [place]) for place in places)))
            for position, file in enumerate(matches):
                if (found := (f"{name} {position}", file)) not in seen:
                    seen.add(found)
                    pending.append(found)
    return _hash(ascii(sorted(parts)).encode())


def marker_source(digest: str | None) -> str:
    """C++ that puts a digest into a library, for `marked_digest` to find."""
    qualifiers = 'extern "C" __attribute__((weak, used, visibility("default")))'
    return f'{qualifiers} const char jo_source[] = "\\211jax_ops source {digest}";\n'


def marked_digest(library: bytes) -> str | None:
    return match[1].decode() if (match := _MARK.search(library)) else None


def _unwrapped(flags: Iterable[str]) -> Iterator[str]:
    """The flags, with each `-Wl,` replaced by the libraries and objects that it links."""
    for flag in flags:
        if not flag.startswith("-Wl,"):
            yield flag
            continue
        for word in flag.split(",")[1:]:
            is_linked = word.endswith((*_LIBRARIES, ".o")) and os.path.isfile(word)
            if is_linked or re.match("-[lL].", word):
                yield word


def _find(name: str, folders: Sequence[str]) -> Path | None:
    paths = (Path(folder, name) for folder in folders)
    return next((path.resolve() for path in paths if os.path.isfile(path)), None)


def _hash(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:32]


if __name__ == "__main__":
    end = sys.argv.index("--")
    output, marker = (
        Path(sys.argv[1]),
        marker_source(source_digest(sys.argv[2:end], sys.argv[end + 1 :])),
    )
    if not output.exists() or output.read_text() != marker:
        output.write_text(marker)
