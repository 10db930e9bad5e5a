"""Gathers the kernels that a script uses, so that they can be built ahead of time."""

import runpy
import sys
from pathlib import Path

import jax

from jax_ops._build import REGISTERS
from jax_ops._frontends.kernel import native
from jax_ops._frontends.kernel.targets import target_of

# A wheel's library is compiled for several kinds of CPU.
_TESTS = {
    "avx512": "#if defined(__AVX512VL__)",
    "avx2": "#elif defined(__AVX2__)",
    "neon": "#elif defined(__aarch64__)",
    "baseline": "#else",
}


def _for_any_cpu(kernel: native.Native, items: int) -> str:
    text = ""
    for name, test in _TESTS.items():
        text += f"{test}\n{kernel.source(target_of('cpu', REGISTERS[name]), items)[1].text}"
    return text + "#endif\n"


def kernels_of(scripts: list[Path]) -> dict[str, str]:
    """Runs each script as Python would, and returns the source of each kernel lowered, by name."""
    argv, path = sys.argv, sys.path
    found = native.recorded = {}
    try:
        for script in scripts:
            jax.clear_caches()
            sys.argv, sys.path = [str(script)], [str(script.absolute().parent), *path]
            try:
                runpy.run_path(str(script), run_name="__main__")
            except SystemExit as stop:
                if stop.code:
                    raise
    finally:
        sys.argv, sys.path, native.recorded = argv, path, None
    if not found:
        raise ValueError(
            f"{', '.join(map(str, scripts))} used no jax_ops.kernel on a CPU. Call each kernel "
            "there at the shapes to ship, or lower it with jax.jit(f).lower(...)"
        )
    return {name: _for_any_cpu(*pair) for name, pair in found.items()}
