"""When two results count as equal."""

from collections.abc import Sequence

import numpy as np

from jax_ops._base import _dtypes
from jax_ops.testing._case import Case, Fault

_TOLERANCES = {"float16": 5e-3, "bfloat16": 4e-2, "float32": 1e-4, "float64": 1e-9}


def widen(array: np.ndarray) -> np.ndarray:
    return np.asarray(array, np.complex128 if array.dtype.kind == "c" else np.float64)


def coarsest(case: Case) -> np.dtype:
    """The least precise float type that the call reads or writes."""
    dtypes = [x.dtype for x in case.arrays] + [result.dtype for result in case.call.results]
    reals = [np.dtype(np.float64), *map(_dtypes.real, filter(_dtypes.is_inexact, dtypes))]
    return max(reals, key=lambda dtype: _TOLERANCES[dtype.name])


def tolerance(*cases: Case) -> float:
    return max(max(_TOLERANCES[coarsest(case).name], case.leeway.tolerance) for case in cases)


def largest(array: np.ndarray) -> float:
    magnitudes = np.abs(widen(array))
    return float(magnitudes[np.isfinite(magnitudes)].max(initial=0))


def require_equal(
    check: str,
    case: Case,
    actual: Sequence[np.ndarray],
    expected: Sequence[np.ndarray | None],
    other: str,
    tol: float | None = None,
) -> None:
    """Raises a Fault that names the worst element. `other` says where `expected` comes from."""
    tol = tolerance(case) if tol is None else tol
    # A result near zero may be the difference of terms as large as the inputs.
    sizes = [largest(x) for x in case.arrays if _dtypes.is_inexact(x.dtype)]
    floor = min(max(sizes, default=1), 1) / 4
    for name, got, due in zip(case.names, actual, expected):
        if due is None:
            continue
        if _dtypes.is_inexact(got.dtype):
            a, b = widen(got), widen(due)
            wrong = ~np.isclose(a, b, tol, tol * max(largest(b), floor), equal_nan=True)
        else:
            a, b, wrong = got, due, got != due
        if wrong.any():
            at = tuple(map(int, np.argwhere(wrong)[0]))
            where = f"{name}{list(at) if at else ''}"
            count = f"{wrong.sum()} of {wrong.size} elements differ"
            raise Fault(check, f"{where} is {a[at]:.9g}, but {b[at]:.9g} {other} ({count})")
