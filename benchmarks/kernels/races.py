"""Races a workload's kernel against plain JAX, once their results are known to agree."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import call
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_ops as jo
from benchmarks import harness, machine
from benchmarks.harness import OURS, Row
from benchmarks.kernels import operations
from benchmarks.kernels.workloads import Workload, falling, is_float

Function = Callable[..., Any]
Contenders = Mapping[str, Callable[[], Any]]

MODES = {"value": False, "with gradient": True}
# Of a whole array's norm. Float32's is loose because the Lorenz system is chaotic.
_TOLERANCES = {"float64": 1e-8, "float32": 2e-3, "bfloat16": 5e-2}


def compiled(work: Workload) -> Function:
    """The batch by a kernel. It is strict, so plain JAX is never timed in its name."""
    return jax.vmap(jo.kernel(work.function, strict=True), work.in_axes)


def looped(function: Function, work: Workload) -> Function:
    """The other way to batch in JAX, which is at times much faster than vmap."""

    def run(*args: jax.Array) -> jax.Array:
        def one(item: list[jax.Array | None]) -> jax.Array:
            return function(*(x if own is None else own for x, own in zip(args, item)))

        return lax.map(one, [x if it else None for x, it in zip(args, work.are_mapped(len(args)))])

    return run


def with_gradient(function: Function, args: Sequence[jax.Array]) -> Function:
    """The value, and the gradient for every float argument, of a loss that depends on all of it."""
    floats = [k for k, x in enumerate(args) if is_float(x)]
    return jax.value_and_grad(lambda *args: jnp.square(function(*args)).sum(), floats)


def in_plain_jax(work: Workload) -> Function:
    """JAX has no reverse mode for a while loop, so there it gets the gradient by forward mode."""
    if work.function is not falling:
        return work.function

    def forward(*args: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        slopes, y = jax.jacfwd(lambda args: (falling(*args),) * 2, has_aux=True)(args)
        return y, slopes

    function = jax.custom_vjp(falling)
    function.defvjp(forward, lambda slopes, dy: tuple(dy * slope for slope in slopes))
    return function


def contenders(
    forms: Mapping[str, Function], args: Sequence[jax.Array], gradient: bool
) -> Contenders:
    return {
        name: harness.jitted(with_gradient(form, args) if gradient else form, *args)
        for name, form in forms.items()
    }


def difference(ours: Any, theirs: Any) -> float:
    """The largest among the arrays, each as a share of its norm."""

    def share(x: Any, y: Any) -> float:
        x, y = np.asarray(x, np.float64).ravel(), np.asarray(y, np.float64).ravel()
        return np.linalg.norm(x - y) / (np.linalg.norm(y) or 1)

    pairs = zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True)
    return np.max([share(x, y) for x, y in pairs])


def check(what: str, ours: Any, theirs: Any, dtype: str, allowed: float = 0) -> None:
    if not (found := difference(ours, theirs)) <= max(_TOLERANCES[dtype], allowed):
        raise AssertionError(f"{what}: the results differ by {found:.2g} of their norm")


def first_results(racers: Contenders) -> dict[str, Any]:
    """Calls them all at once, so that the C++ compiler and XLA's work side by side."""
    with ThreadPoolExecutor() as pool:
        return dict(zip(racers, pool.map(call, racers.values())))


def race(racers: Contenders) -> dict[str, float]:
    return harness.race(racers, turns=3, turn_seconds=0.03)


def checked_race(what: str, racers: Contenders, dtype: str) -> dict[str, float]:
    results = first_results(racers)
    for name in results.keys() - {OURS}:
        check(f"{what}, against {name}", results[OURS], results[name], dtype)
    return race(racers)


def batch_forms(work: Workload) -> dict[str, Function]:
    plain = in_plain_jax(work)
    forms = {"vmap": jax.vmap(plain, work.in_axes), "lax.map": looped(plain, work)}
    return {OURS: compiled(work), **forms}


def with_shares(row: Row, work: Workload, args: list[jax.Array], gradient: bool) -> Row:
    """Adds the least traffic, and the operations that plain JAX does for one item at a time."""
    item, plain = work.first_item(args), in_plain_jax(work)
    function = with_gradient(plain, item) if gradient else plain
    floats = sum(x.nbytes for x in args if is_float(x))
    y = jax.eval_shape(plain, *item)
    written = floats if gradient else work.items * y.size * y.dtype.itemsize
    row.bytes_moved = sum(x.size * x.dtype.itemsize for x in args) + written
    if not machine.on_gpu() and (each := operations.count(function, *item)):
        # A register holds half as many doubles, and the peak is of float32.
        row.flops = each * work.items * (2 if y.dtype == jnp.float64 else 1)
    return row


def geometric_mean(what: str, rows: Sequence[Row], target: float | None) -> Row:
    ours = statistics.geometric_mean(row.figures[OURS] for row in rows)
    ratio = statistics.geometric_mean(row.ratio for row in rows)
    return Row(f"geometric mean, {what}", {OURS: ours, "best peer": ours * ratio}, target)
