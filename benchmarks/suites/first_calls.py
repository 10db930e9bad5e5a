"""The first call of a whole program

Programs of [the page of whole programs](programs.md), under `jo.optimize_for` and under `jax.jit`.
Each time is one call in a new process, and includes tracing. A *cold* one starts with empty caches.
A *warm* one has our build cache and JAX's persistent cache, as the cold one left them.

The target is the time of `jax.jit`, and for a small program from cold a second more. `PROGRAMS` in
the environment may name the programs. Brax's runs only if it is named.
"""

import os
import tempfile
import time
from collections.abc import Iterator

import jax

import jax_ops as jo
from benchmarks import harness, programs
from benchmarks.harness import OURS, Row

_LARGE = ("mjx_cartpole", "mjx_hopper", "mjx_hopper_grad", "mjx_humanoid")
_SMALL = ("gymnax_cartpole_mlp64", "diffrax_robertson", "mppi", "wave_roll", "radon", "gp")


def first_call(module: str, name: str, form: str, cache: str) -> float:
    os.environ["JAX_OPS_CACHE_DIR"] = cache
    jax.config.update("jax_compilation_cache_dir", os.path.join(cache, "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    program = programs.load(module)[name]
    jax.config.update("jax_enable_x64", program.x64)
    f, args, axes = program.make()
    function = (jo.optimize_for if form == OURS else jax.jit)(
        f if axes is None else jax.vmap(f, axes)
    )
    start = time.perf_counter()
    jax.block_until_ready(function(*args))
    return time.perf_counter() - start


def run() -> Iterator[Row]:
    known = programs.load(*programs.MODULES)
    for name in os.environ.get("PROGRAMS", "").split() or (*_LARGE, *_SMALL):
        with tempfile.TemporaryDirectory() as cache:
            for state in ("cold", "warm"):
                figures = {
                    form: harness.in_new_process(first_call, known[name].module, name, form, cache)
                    for form in (OURS, "jax.jit")
                }
                more = state == "cold" and not name.startswith(("mjx", "brax"))
                target = figures["jax.jit"] / (figures["jax.jit"] + more)
                yield Row(f"{name}, {state}", figures, round(target, 2))
