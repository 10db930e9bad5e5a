"""Gradients of C++ bodies

`.each(f).autodiff()` in float32, against XLA's gradient of the same algorithm as a `lax.scan`, and
against six times the op's own value. Each contender computes the value and the gradient.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from benchmarks.harness import OURS, Row, jitted, race
from examples import kalman

Function = Callable[..., jax.Array]


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _edit_distance(a: jax.Array, b: jax.Array, gap: jax.Array) -> jax.Array:
    def cell(left: jax.Array, above: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        best = jnp.minimum(above[0], jnp.minimum(above[1], left) + gap)
        return best, best

    def next_row(row: jax.Array, letter: jax.Array) -> tuple[jax.Array, None]:
        rest = jax.lax.scan(cell, row[0] + gap, (row[:-1] + (letter - b) ** 2, row[1:]))[1]
        return jnp.append(row[0] + gap, rest), None

    return jax.lax.scan(next_row, gap * jnp.arange(len(b) + 1), a)[0][-1]


def _recurrence(x: jax.Array, a: jax.Array) -> jax.Array:
    return jax.lax.scan(lambda h, row: (a * h + row,) * 2, jnp.zeros_like(a), x)[1]


def _compare(
    work: str, ours: Function, plain: Function, args: Sequence[np.ndarray], by: Sequence[int]
) -> Iterator[Row]:
    def both(function: Function) -> Function:
        return jax.value_and_grad(lambda *xs: (function(*xs) ** 2).sum(), by)

    contenders = {OURS: both(ours), "JAX": both(plain), "value": ours}
    times = race({name: jitted(function, *args) for name, function in contenders.items()})
    yield Row(work, {OURS: times[OURS], "JAX": times["JAX"]}, 1.0)
    yield Row(f"{work}, beside its value", {OURS: times[OURS], "6 values": 6 * times["value"]}, 1.0)


def run() -> Iterator[Row]:
    ops = jo.load(Path(__file__).with_suffix(".cc"))
    eye = np.eye(6, dtype=np.float32)
    model = 0.5 * eye + 0.1 * _normal(6, 6), eye, _normal(6), np.float32(0.5)
    one = _normal(500), *model
    many = [np.stack([x] * 16) for x in one]
    for work, arrays, plain, by in [
        ("by 1 parameter", one, kalman.kalman_scan, (4,)),
        ("by 79 parameters", one, kalman.kalman_scan, (1, 2, 3, 4)),
        ("16 models, by 79 parameters", many, jax.vmap(kalman.kalman_scan), (1, 2, 3, 4)),
    ]:
        yield from _compare(f"Kalman filter, {work}", kalman.kalman, plain, arrays, by)

    args = _normal(64, 100), _normal(64, 101), np.float32(0.7)
    plain = jax.vmap(_edit_distance, (0, 0, None))
    yield from _compare("edit distance, 64 x 100 x 101", ops.edit_distance, plain, args, (0, 1, 2))

    plain = jax.vmap(_recurrence, (0, None))
    for channels in (8, 256):
        pair = _normal(32, 500, channels), np.linspace(0.2, 0.9, channels, dtype=np.float32)
        work = f"recurrence, 32 x 500 x {channels}"
        yield from _compare(work, ops.recurrence, plain, pair, (0, 1))

    likelihoods, key = {OURS: kalman.kalman, "JAX": kalman.kalman_scan}, jax.random.key(0)
    for harmonics in (1, 3):
        y = kalman.simulate(300, 0.9, 0.5, 0.7, harmonics)
        samplers = {k: jitted(kalman.sampler(f, y, harmonics), key) for k, f in likelihoods.items()}
        work = f"NUTS on a Kalman likelihood of {2 * harmonics} states, 1,500 steps"
        yield Row(work, race(samplers, turns=3), 1.0)
