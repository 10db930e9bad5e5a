"""What this CPU can run, and which build of a shipped library suits it."""

import functools
import os
import platform
import sys
from pathlib import Path

from jax_ops._build import sysctl

# The x86-64 psABI levels, in the kernel's spelling: pni is SSE3, and abm stands for LZCNT.
_V2 = frozenset({"cx16", "lahf_lm", "popcnt", "pni", "sse4_1", "sse4_2", "ssse3"})
_V3 = _V2 | {"avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe", "xsave"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_LEVELS = {"baseline": frozenset[str](), "avx2": _V3, "avx512": _V4}
_LEVEL_FLAGS = {
    "baseline": "-march=x86-64-v2",
    "avx2": "-march=x86-64-v3",
    "avx512": "-march=x86-64-v4 -mprefer-vector-width=512",
}

_DARWIN_NAMES = {"avx1_0": "avx", "lahf": "lahf_lm", "lzcnt": "abm", "sse3": "pni"}


@functools.cache
def cpu_features() -> frozenset[str]:
    """The CPU's features, named as in /proc/cpuinfo."""
    if is_arm():
        # Under an emulator, as in a container for ARM on x86, the file may be the host's.
        return frozenset({"fp", "asimd", *_cpuinfo().get("Features", "").split()})
    names = _cpuinfo().get("flags", "").split()
    if sys.platform == "darwin":
        for group in ("features", "leaf7_features", "extfeatures"):
            words = sysctl.text(f"machdep.cpu.{group}").lower().replace(".", "_").split()
            names += [_DARWIN_NAMES.get(word, word) for word in words]
    return frozenset(names)


def cpu_identity() -> list[str]:
    """All that decides what a compiler makes of `-march=native`."""
    fields = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")
    model = [_cpuinfo().get(field, "") for field in fields]
    if sys.platform == "darwin":
        model = [sysctl.text("machdep.cpu.brand_string")]
    return [sys.platform, platform.machine(), *model, *sorted(cpu_features())]


def model_name() -> str:
    if sys.platform == "darwin":
        return sysctl.text("machdep.cpu.brand_string")
    return _cpuinfo().get("model name", platform.machine())


def is_arm() -> bool:
    return platform.machine().lower() in ("aarch64", "arm64")


def _is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def native_flags() -> list[str]:
    if _is_x86() and os.environ.get("JAX_OPS_ISA"):
        return level_flags()
    if _is_x86():
        wide = ["-mprefer-vector-width=512"] if "avx512f" in cpu_features() else []
        return ["-march=native", *wide]
    # On a Mac the default is the M1 already, and not every Apple Clang takes the flag.
    return ["-mcpu=native"] if is_arm() and sys.platform != "darwin" else []


def best_variant(path: Path) -> Path:
    """Given `libNAME.so`, the best of it, `libNAME.avx2.so` and `libNAME.avx512.so` to load."""
    variants = (path.with_suffix(f".{level}{path.suffix}") for level in _usable_levels()[:-1])
    return next(filter(Path.is_file, variants), path)


def best_level() -> str:
    return _usable_levels()[0]


def level_flags() -> list[str]:
    """The flags with which the CMake package builds the best variant for this CPU."""
    return _LEVEL_FLAGS[best_level()].split() if _is_x86() else []


def _usable_levels() -> list[str]:
    """Those that the CPU runs and JAX_OPS_ISA allows, the best first."""
    levels = list(_LEVELS)
    cap = os.environ.get("JAX_OPS_ISA") or levels[-1]
    if cap not in levels:
        raise ValueError(f"JAX_OPS_ISA is {cap!r}. Set it to one of {', '.join(levels)}.")
    return [level for level in levels[levels.index(cap) :: -1] if _LEVELS[level] <= cpu_features()]


@functools.cache
def _cpuinfo() -> dict[str, str]:
    """The first processor's block. Reading them all is slow on a large machine."""
    info = {}
    try:
        with open("/proc/cpuinfo", errors="replace") as lines:
            for line in lines:
                if not line.strip():
                    break
                key, _, value = line.partition(":")
                info[key.strip()] = value.strip()
    except OSError:
        return {}
    return info
