"""Whole programs, with one word changed

The programs of `benchmarks/programs`, whose libraries are not edited. A program's *job* is what its
user would give to `jax.jit`, with any `vmap` inside. Each row puts `jo.optimize_for` or `jo.kernel`
around the job, or `jo.kernel` around one item with `vmap` outside. The peer is the better of
`jax.jit` of the job and of `lax.map` over its items. Each program runs in a process of its own, and
each result is checked against that of `jax.jit`, in float64 if float32 parts from it.

Memory is how far the process's resident memory rises during a call, and its limit is twice that of
`jax.jit` plus 100 MB; the row is that of the program which comes nearest. It needs Linux and glibc.
A share of the FMA peak counts a division or an `exp` as one operation, and is missing where a while
loop sets the count. `PROGRAMS` in the environment may name some programs, with spaces between.
`brax_ant_positional` runs only if it is named, since Brax needs MuJoCo 3.3.7.
"""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple

import jax
import numpy as np

import jax_ops as jo
from benchmarks import harness, programs
from benchmarks.harness import OURS, Row
from benchmarks.kernels import operations

WRAPPERS = ("optimize_for(job)", "kernel(job)")
OUTSIDE = "vmap(kernel(f))"
# Contacts and adaptive steps amplify rounding, so this share of the elements may part.
MOST_APART = 0.02
_TARGETS = {
    "ppo_train": 1.5,
    "lennard_jones": 4,
    "wave_roll": 5,
    "gymnax_cartpole_mlp64": 6,
    "diffrax_node64": 6,
    "pgx_othello": 6,
}


class Measured(NamedTuple):
    seconds: dict[str, float]
    flops: float | None
    memory: dict[str, int]

    @property
    def peer(self) -> float:
        return min(self.seconds[name] for name in ("jit", "lax.map") if name in self.seconds)


def forms(f: Callable[..., Any], axes: Any) -> dict[str, Callable[..., Any]]:
    job = f if axes is None else jax.vmap(f, axes)
    found = {
        "jit": jax.jit(job),
        WRAPPERS[0]: jo.optimize_for(job),
        WRAPPERS[1]: jax.jit(jo.kernel(job)),
    }

    def one_by_one(*args: Any) -> Any:
        mapped = [k for k in range(len(args)) if axes == 0 or axes[k] == 0]
        item = lambda xs: f(*(dict(zip(mapped, xs)).get(k, x) for k, x in enumerate(args)))  # noqa: E731
        return jax.lax.map(item, [args[k] for k in mapped])

    if axes is not None:
        found |= {OUTSIDE: jax.jit(jax.vmap(jo.kernel(f), axes)), "lax.map": jax.jit(one_by_one)}
    return found


def share_apart(got: Any, due: Any) -> float:
    apart = size = 0
    for a, b in zip(*map(jax.tree.leaves, (got, due)), strict=True):
        a, b = np.float64(a), np.float64(b)
        limit = 5e-3 * np.abs(b[np.isfinite(b)]).max(initial=1e-6)
        apart, size = apart + (~np.isclose(a, b, 0, limit, equal_nan=True)).sum(), size + b.size
    return apart / size


def agrees_in_float64(program: programs.Program, form: str) -> bool:
    """In float32, one rounding can change an agent's action, and with it all that follows."""
    with jax.enable_x64():
        f, args, axes = program.make()
        ours, plain = (forms(f, axes)[each](*args) for each in (form, "jit"))
        return share_apart(ours, plain) == 0


def measure(module: str, name: str) -> Measured:
    warnings.simplefilter("ignore")
    program = programs.load(module)[name]
    jax.config.update("jax_enable_x64", program.x64)
    f, args, axes = program.make()
    racers, results = {}, {}
    for form, function in forms(f, axes).items():
        racers[form] = partial(lambda function: jax.block_until_ready(function(*args)), function)
        results[form] = racers[form]()
        apart = share_apart(results[form], results["jit"])
        if apart > MOST_APART and form != "lax.map" and not agrees_in_float64(program, form):
            raise AssertionError(f"{name}: {apart:.1%} of the results of {form} differ from jit's")
    memory = {form: harness.risen_bytes(racer) for form, racer in racers.items()}
    flops = operations.count(f if axes is None else jax.vmap(f, axes), *args)
    # A register holds half as many doubles, and the peak is of float32.
    return Measured(harness.race(racers, turns=5), flops and flops * (1 + program.x64), memory)


def mean_row(
    what: str, found: Sequence[Measured], form: str, target: float, peer: str = "JAX"
) -> Row:
    peers = (each.peer if peer == "JAX" else each.seconds[peer] for each in found)
    figures = {
        OURS: geometric_mean(each.seconds[form] for each in found),
        peer: geometric_mean(peers),
    }
    return Row(f"**{what}**, {form}", figures, target)


def summary(found: dict[str, Measured], modules: dict[str, str]) -> Iterator[Row]:
    batched = [each for each in found.values() if OUTSIDE in each.seconds]
    alone = {name: each for name, each in found.items() if OUTSIDE not in each.seconds}
    for form in WRAPPERS:
        if batched:
            yield mean_row("geometric mean of those with a batch", batched, form, 10)
            yield mean_row("the same against vmap outside", batched, form, 0.9, OUTSIDE)
        for module, target in (("arrays", 8), ("posteriors", 2.5)):
            if own := [each for name, each in alone.items() if modules[name] == module]:
                yield mean_row(f"geometric mean of the {module} with no batch", own, form, target)
        limits = {name: 2 * each.memory["jit"] + 100e6 for name, each in found.items()}
        name = max(found, key=lambda name: found[name].memory[form] / limits[name])
        yield Row(
            f"memory of {name}, {form}",
            {OURS: found[name].memory[form], "limit": limits[name]},
            1,
            "bytes",
        )


def run() -> Iterator[Row]:
    modules = {name: each.module for name, each in programs.load(*programs.MODULES).items()}
    found = {}
    named = os.environ.get("PROGRAMS", "").split()
    for name in named or [name for name in modules if not name.startswith("brax")]:
        each = found[name] = harness.in_new_process(measure, modules[name], name)
        for form in filter(each.seconds.__contains__, (*WRAPPERS, OUTSIDE)):
            target = _TARGETS.get(name, 0.95) if form in WRAPPERS else None
            figures = {OURS: each.seconds[form], "JAX": each.peer}
            yield Row(f"{name}, {form}", figures, target, flops=each.flops)
    yield from summary(found, modules)
