"""The compiler of the `ziglang` package: Clang and a linker, for a machine that has neither.

Zig ships libc++ and the compiler's own runtime as source. The first link that needs them builds
them into zig's cache, which takes about 90 s of CPU time, and again for each other CPU or level of
optimisation that a link names.
"""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from jax_ops._build.folders import cache_location

# These undo the defaults in which zig differs from GCC and Clang.
FLAGS = ("-g0", "-UNDEBUG", "-fno-sanitize=undefined", "-Wno-date-time")
# With these zig builds neither runtime.
WITHOUT_RUNTIMES = ("-nostdlib++", "-fno-exceptions", "-rtlib=none")
SLOW_STAGE = "compiling (the first time, zig takes a minute or two)"


def find() -> list[str]:
    """The words that start it, or none if the package is not installed."""
    spec = find_spec("ziglang")
    return [str(Path(spec.origin).with_name("zig")), "c++"] if spec and spec.origin else []


def is_zig(compiler: Sequence[str]) -> bool:
    """CXX may name it too: as `zig c++`, `python-zig c++` or `python -m ziglang c++`."""
    return any(Path(word).name in ("zig", "python-zig", "ziglang") for word in compiler)


def respell(flag: str) -> str:
    """Zig calls x86-64-v3 x86_64_v3, and neoverse-n1 neoverse_n1."""
    option, _, value = flag.partition("=")
    return f"{option}={value.replace('-', '_')}" if option in ("-march", "-mcpu") else flag


def runtime_flags(user_flags: Sequence[str]) -> list[str]:
    """With these at the end of each link, one build of the runtimes serves all, on any CPU."""
    flags = ["-O2", "-mcpu=baseline"]
    # Only -s keeps debug information out of the runtimes, which saves a quarter of their time.
    return flags if any(flag.startswith("-g") for flag in user_flags) else [*flags, "-s"]


def environment(temporary_folder: Path) -> dict[str, str]:
    """Keeps its runtimes in our cache, and its copy of each object file only for the build."""
    return {
        "ZIG_GLOBAL_CACHE_DIR": str(cache_location() / "zig"),
        "ZIG_LOCAL_CACHE_DIR": str(temporary_folder / "zig"),
    }
