"""The matrices of the sparse suites, in each contender's format, and the rows that they share."""

import warnings
from typing import Any

import jax
import numpy as np
import scipy.sparse
import torch
from jax.experimental.sparse import BCOO, BCSR

from benchmarks.harness import OURS, Row, jitted, race
from jax_ops.sparse import CSR

KINDS = ("uniform", "power-law")
JAX_FORMATS = {"BCOO": BCOO, "BCSR": BCSR}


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
    return {name: kind.from_scipy_sparse(a) for name, kind in JAX_FORMATS.items()}


def faster_jax(figures: dict[str, float]) -> dict[str, float]:
    """Keeps only the faster of JAX's formats."""
    best = min(figures.pop(name) for name in JAX_FORMATS)
    return {**figures, "JAX": best}


def _heat_and_final(contenders: dict[str, Any]) -> dict[str, float]:
    """Times each once, and then gives more turns to the two that decide the ratio."""
    figures = race(contenders, 1)
    best = min(figures.keys() - {OURS}, key=figures.__getitem__)
    return figures | race({name: contenders[name] for name in (OURS, best)}, 3)


def product_row(a: scipy.sparse.csr_array, kind: str, columns: int, turns: int) -> Row:
    x = dense(a.shape[1], columns)
    tensor, operand = for_torch(a), torch.from_numpy(x)
    contenders = {
        OURS: jitted(lambda a, x: a @ x, CSR.from_scipy(a), x),
        **{name: jitted(lambda a, x: a @ x, b, x) for name, b in for_jax(a).items()},
        "SciPy": lambda: a @ x,
        "PyTorch": lambda: tensor @ operand,
    }
    np.testing.assert_allclose(contenders[OURS]()[:1000], a[:1000] @ x, rtol=1e-3)
    # Each entry reads its index, its value and a row of x, which is a whole fetch if x is wide.
    moved = 8 * a.nnz + 4 * a.shape[0] + 2 * x.nbytes
    work = "times a vector" if columns == 1 else f"times {columns} columns"
    figures = faster_jax(race(contenders, turns) if turns > 1 else _heat_and_final(contenders))
    return Row(
        f"{work}, {label(a, kind)}", figures, 1.1 if columns == 1 else 2.5, bytes_moved=moved
    )


def gradient_row(a: scipy.sparse.csr_array, kind: str, columns: int, turns: int) -> Row:
    """The product, and its gradients for the values and the dense operand."""

    def both_ways(rebuild: Any) -> Any:
        def run(a: Any, x: jax.Array, dy: jax.Array) -> Any:
            y, pullback = jax.vjp(lambda data, x: rebuild(a, data) @ x, a.data, x)
            return y, pullback(dy)

        return run

    def rebuild(a: Any, data: jax.Array) -> Any:
        leaves, tree = jax.tree.flatten(a)
        return tree.unflatten([data, *leaves[1:]])

    x = dense(a.shape[1], columns)
    matrices = {OURS: CSR.from_scipy(a), **for_jax(a)}
    contenders = {name: jitted(both_ways(rebuild), b, x, x) for name, b in matrices.items()}
    work = "a vector" if columns == 1 else f"{columns} columns"
    return Row(
        f"times {work} with gradients, {label(a, kind)}", faster_jax(race(contenders, turns)), 3
    )


def transpose_row(a: scipy.sparse.csr_array, kind: str, turns: int) -> Row:
    contenders = {OURS: jitted(lambda a: a.T, CSR.from_scipy(a)), "SciPy": lambda: a.T.tocsr()}
    np.testing.assert_array_equal(contenders[OURS]().indices, contenders["SciPy"]().indices)
    return Row(f"transpose, {label(a, kind)}", race(contenders, turns), 1.3, bytes_moved=16 * a.nnz)
