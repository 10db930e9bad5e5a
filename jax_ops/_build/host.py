"""The host compiler, its flags, and the files that they name."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from jax_ops._base.errors import BuildError
from jax_ops._build import zig
from jax_ops._build.cpu import native_flags
from jax_ops._build.process import Command, Deadline, NoCompilerError, run

# The first that knows -march=x86-64-v3. cmake/jax_ops-config.cmake has the same limit.
_OLDEST_GCC = 11

# cmake/jax_ops-config.cmake has the same flags. Naming -ftree-vectorize lifts GCC's -O2 from the
# cost model that skips every loop of unknown length.
_FLAGS = (
    "-O2",
    "-ftree-vectorize",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-pthread",
)
# The loop passes of -O3, without its inlining. Clang refuses these, and needs none.
_GCC_FLAGS = ("-fvect-cost-model=dynamic", "-funswitch-loops", "-fversion-loops-for-strides")
# With no frame pointer, Clang 22 spills vectors to unaligned slots, across two lines of the cache.
_CLANG_FLAGS = ("-fno-omit-frame-pointer",)
CXX_FLAGS = ("-std=c++17", "-fvisibility-inlines-hidden")

# At a link, these add start-up code that switches the whole process to flush-to-zero.
FAST_MATH = frozenset(
    {"-ffast-math", "-Ofast", "-funsafe-math-optimizations", "-ffp-model=fast", "-mdaz-ftz"}
)

# Where xcode-select looks for the developer tools.
_APPLE_TOOLS = (
    "/var/db/xcode_select_link",
    "/Applications/Xcode.app/Contents/Developer",
    "/Library/Developer/CommandLineTools/usr/bin",
)


def find_compiler() -> list[str]:
    """The words that start the C++ compiler."""
    if chosen := os.path.expanduser(os.environ.get("CXX", "").strip()):
        try:
            words = [chosen] if shutil.which(chosen) else shlex.split(chosen)
        except ValueError as error:
            raise NoCompilerError(f"CXX is {chosen!r}, which is no command: {error}.") from None
        if program := shutil.which(words[0]):
            return [os.path.abspath(program), *words[1:]]
        raise NoCompilerError(
            f"CXX is {chosen!r}, but there is no program {words[0]!r}. "
            "Set CXX to a C++17 compiler, or unset it."
        )
    for name in ("c++", "g++", "clang++"):
        if (program := shutil.which(name)) and not _only_offers_to_install(program):
            return [os.path.abspath(program)]
    if words := zig.find():
        return words
    raise NoCompilerError(
        "No C++ compiler found: none of c++, g++ and clang++ is installed on PATH. Install "
        "jax-ops with its `compiler` extra, which is `pip install ziglang`. Or install the "
        "system's (`apt install g++`, `dnf install gcc-c++`, `xcode-select --install`), or set CXX."
    )


def _only_offers_to_install(program: str) -> bool:
    """Every Mac has compilers in /usr/bin. Without the developer tools, they open a dialog."""
    if sys.platform != "darwin" or os.path.dirname(program) != "/usr/bin":
        return False
    folders = (os.environ.get("DEVELOPER_DIR", ""), *_APPLE_TOOLS)
    return not any(map(os.path.isdir, folders))


def old_gcc_advice(compiler: Sequence[str], folder: Path, deadline: Deadline) -> str:
    """Empty unless the compiler is too old a GCC, whose own errors would point elsewhere."""
    words = [*compiler, "-E", "-dM", "-x", "c++", os.devnull]
    try:
        (macros,) = run([Command("find the compiler's version", words, folder)], deadline=deadline)
    except BuildError:
        return ""
    version = re.search(r"^#define __GNUC__ (\d+)$", macros, re.M)
    if not version or int(version[1]) >= _OLDEST_GCC or "__clang__" in macros:
        return ""
    return (
        f"{shlex.join(compiler)} is GCC {version[1]}, but jax_ops needs GCC {_OLDEST_GCC} or "
        'later, or Clang. Set CXX to one: after `pip install ziglang`, to "python-zig c++".'
    )


def program_identity(words: Iterable[str]) -> list[object]:
    """Tells compilers apart without running them. In `ccache g++`, both words are programs."""
    identity: list[object] = []
    for word in words:
        identity.append(word)
        if not word.startswith("-") and (program := shutil.which(word)):
            status = os.stat(program)
            identity += [os.path.realpath(program), status.st_size, status.st_mtime_ns]
    return identity


def compile_flags(compiler: Sequence[str], cflags: Sequence[str]) -> list[str]:
    """The defaults, and then `cflags`."""
    has_target = any(flag.startswith(("-march=", "-mcpu=")) for flag in (*compiler, *cflags))
    flags = [*([] if has_target else native_flags()), *cflags]
    if zig.is_zig(compiler):
        flags = [*zig.FLAGS, *map(zig.respell, flags)]
    return [*_FLAGS, *(_GCC_FLAGS if is_gcc(compiler) else _CLANG_FLAGS), *flags]


def is_gcc(compiler: Sequence[str]) -> bool:
    """Judged by name, to start no process. A compiler behind a wrapper gets the common flags."""
    if sys.platform == "darwin" or zig.is_zig(compiler):
        return False
    names = (Path(path).resolve().name for path in map(shutil.which, compiler) if path)
    return any(re.search(r"(^|-)g\+\+", name) for name in names)


def link_flags(compiler: Sequence[str], user_flags: Iterable[str]) -> list[str]:
    if sys.platform == "darwin":
        # The default install name is the output's path, which differs from build to build.
        return ["-shared", "-Wl,-install_name,@rpath/libjax_ops_library.so"]
    # Calls stay inside the library, even to template code that another library also has.
    flags = ["-shared", "-Wl,-Bsymbolic" if zig.is_zig(compiler) else "-Wl,-Bsymbolic-functions"]
    # A sanitizer's symbols come from the runtime that the process preloads.
    sanitized = any(flag.startswith("-fsanitize=") for flag in (*compiler, *user_flags))
    return flags if sanitized else [*flags, "-Wl,-z,defs"]


def option_values(flags: Sequence[str], option: str) -> list[str]:
    """The values of an option, written as `-Lvalue` or as `-L value`."""
    return [
        flag.removeprefix(option) or following
        for flag, following in zip(flags, [*flags[1:], ""])
        if flag.startswith(option)
    ]


def run_path_flags(ldflags: Sequence[str]) -> list[str]:
    """Lets the loader find shared libraries where the linker found them."""
    named = [f for f in ldflags if not f.startswith("-") and re.search(r"\.(so[.\d]*|dylib)$", f)]
    folders = [*option_values(ldflags, "-L"), *map(os.path.dirname, named)]
    # A toolkit's stubs stand in for the driver at link time only.
    kept = [folder for folder in map(os.path.abspath, folders) if Path(folder).name != "stubs"]
    return [word for folder in kept for word in ("-Xlinker", "-rpath", "-Xlinker", folder)]


def named_files(flags: Sequence[str]) -> set[str]:
    """The files that flags name, and the places where each `-l` library is or could appear."""
    words = [part for f in flags for part in (f.split(",") if f.startswith("-Wl,") else [f])]
    values = [w.partition("=")[2] if w.startswith("-") else w.removeprefix("@") for w in words]
    files = set(filter(os.path.isfile, values))
    search_path = os.environ.get("LIBRARY_PATH", "").split(os.pathsep)
    folders = [*option_values(words, "-L"), *filter(None, search_path), "/usr/local/lib"]
    for name in option_values(words, "-l"):
        forms = [name[1:]] if name[:1] == ":" else [f"lib{name}.{e}" for e in ("a", "so", "dylib")]
        files.update(os.path.join(folder, form) for folder in folders for form in forms)
    return files
