"""The matrices of the sparse suites, in each contender's format, and the rows that they share."""

import math
import statistics
import time
import timeit
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import scipy.sparse
import torch
from jax.experimental.sparse import BCOO, BCSR

from benchmarks.harness import OURS, Row, jitted, race
from jax_ops.sparse import CSR

KINDS = ("uniform", "power-law")


def matrix(entries: int, kind: str) -> scipy.sparse.csr_array:
    """Square, with ten entries a row on average, in sorted and uniformly random columns."""
    rng, n = np.random.default_rng(0), entries // 10
    weights = np.ones(n) if kind == "uniform" else 1 + rng.pareto(1.5, n).clip(max=n / 100)
    indptr = np.cumulative_sum(
        rng.multinomial(entries, weights / weights.sum()), include_initial=True
    )
    parts = (
        rng.random(entries, np.float32),
        rng.integers(0, n, entries, np.int32),
        indptr.astype("i"),
    )
    made = scipy.sparse.csr_array(parts, shape=(n, n))
    made.sum_duplicates()
    return made


def label(a: scipy.sparse.csr_array, kind: str) -> str:
    return f"{round(a.nnz / 1e6)}M entries, {kind}"


def dense(rows: int, columns: int) -> np.ndarray:
    return np.random.default_rng(1).random((rows, columns) if columns > 1 else rows, np.float32)


def for_torch(a: scipy.sparse.csr_array) -> torch.Tensor:
    with warnings.catch_warnings(action="ignore"):
        return torch.sparse_csr_tensor(
            *map(torch.from_numpy, (a.indptr, a.indices, a.data)), a.shape
        )


def for_jax(a: scipy.sparse.csr_array) -> dict[str, Any]:
    """Both formats, which are told that their indices are sorted and distinct."""
    known: Any = dict(shape=a.shape, indices_sorted=True, unique_indices=True)
    return {
        "BCOO": BCOO((a.data, np.stack(a.tocoo().coords, axis=1)), **known),
        "BCSR": BCSR((a.data, a.indices, a.indptr), **known),
    }


def _compiled(function: Callable[..., Any], *args: Any) -> Callable[[], Any]:
    """As `jitted`, but even its first call does not compile."""
    function, args = jax.jit(function), jax.device_put(args)
    function.lower(*args).compile()
    return lambda: jax.block_until_ready(function(*args))


def _turn(contender: Callable[[], Any]) -> float:
    """The median of some calls in a row.

    A virtual machine may have handed idle memory back to its host. The first call then waits for
    the pages of its result, which can take longer than a product does.
    """
    time.sleep(0.03)
    samples: list[float] = []
    while sum(samples) < (2 if len(samples) < 3 else 0.06):
        samples.append(timeit.timeit(contender, number=1))
    return statistics.median_low(samples)


def _figures(contenders: Mapping[str, Callable[[], Any]], turns: int) -> dict[str, float]:
    """Only the peers that may decide the ratio get all turns."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(turns):
        best = min(min(ts, default=math.inf) for name, ts in times.items() if name != OURS)
        for name, ts in times.items():
            is_behind = name != OURS and (turn > 1 or sum(ts) > 1) and min(ts) > 1.5 * best
            if not is_behind:
                ts.append(_turn(contenders[name]))
    figures = {name: statistics.median(ts) for name, ts in times.items()}
    faster = min(figures.pop(name, math.inf) for name in ("BCOO", "BCSR"))
    return {**figures, "JAX": faster}


def product_row(a: scipy.sparse.csr_array, kind: str, columns: int, turns: int) -> Row:
    x = dense(a.shape[1], columns)
    tensor, operand, on_device = for_torch(a), torch.from_numpy(x), jax.device_put(x)
    matrices = {OURS: CSR.from_scipy(a), **for_jax(a)}
    contenders = {
        **{name: _compiled(lambda a, x: a @ x, b, on_device) for name, b in matrices.items()},
        "SciPy": lambda: a @ x,
        "PyTorch": lambda: tensor @ operand,
    }
    np.testing.assert_allclose(contenders[OURS]()[:1000], a[:1000] @ x, rtol=1e-3)
    moved = 8 * a.nnz + 4 * a.shape[0] + 2 * x.nbytes
    work, target = ("a vector", 1.1) if columns == 1 else (f"{columns} columns", 2.5)
    figures = _figures(contenders, turns)
    return Row(f"times {work}, {label(a, kind)}", figures, target, bytes_moved=moved)


def _with_gradients(a: Any, x: jax.Array, dy: jax.Array) -> Any:
    (data, *structure), tree = jax.tree.flatten(a)
    y, pullback = jax.vjp(lambda data, x: tree.unflatten([data, *structure]) @ x, data, x)
    return y, pullback(dy)


def gradient_row(a: scipy.sparse.csr_array, kind: str, columns: int, turns: int) -> Row:
    """The product, and its gradients for the values and the dense operand."""
    x = dense(a.shape[1], columns)
    x, dy = jax.device_put((x, 1 - x))
    matrices = {OURS: CSR.from_scipy(a), **for_jax(a)}
    contenders = {name: _compiled(_with_gradients, b, x, dy) for name, b in matrices.items()}
    work = "a vector" if columns == 1 else f"{columns} columns"
    figures = _figures(contenders, turns)
    return Row(f"times {work} with gradients, {label(a, kind)}", figures, 3)


def transpose_row(a: scipy.sparse.csr_array, kind: str, turns: int) -> Row:
    contenders = {OURS: jitted(lambda a: a.T, CSR.from_scipy(a)), "SciPy": lambda: a.T.tocsr()}
    np.testing.assert_array_equal(contenders[OURS]().indices, contenders["SciPy"]().indices)
    return Row(f"transpose, {label(a, kind)}", race(contenders, turns), 1.3, bytes_moved=16 * a.nnz)
