"""Computes the values that depend on weights and literals alone."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from jax_ops._base import jaxprs
from jax_ops._base._jax import Aval


def compute(
    equation: jaxprs.Equation, arrays: list[np.ndarray]
) -> Sequence[np.ndarray | jax.Array]:
    """The results of an equation, or arrays that broadcast to them."""
    due: Aval = equation.outvars[0].aval
    with np.errstate(all="ignore"):
        result = _shortcut(equation.primitive.name, equation.params, due, arrays)
        if result is not None:
            return [np.asarray(result).astype(due.dtype, copy=False)]
    with jaxprs.outside_traces():
        return jaxprs.bind(equation, arrays)


def _broadcast(x: np.ndarray, params: jaxprs.Params) -> np.ndarray:
    sizes = dict(zip(params["broadcast_dimensions"], x.shape))
    return x.reshape([sizes.get(axis, 1) for axis in range(len(params["shape"]))])


def _iota(params: jaxprs.Params) -> np.ndarray:
    shape = [n if axis == params["dimension"] else 1 for axis, n in enumerate(params["shape"])]
    return np.arange(np.prod(shape), dtype=params["dtype"]).reshape(shape)


def _compact(x: np.ndarray) -> np.ndarray:
    """Undoes broadcasting, so that a mask is computed once and not for each head."""
    return x[(..., *(slice(None) if stride else slice(1) for stride in x.strides))]


def _shortcut(
    op: str, params: jaxprs.Params, result: Aval, arrays: list[np.ndarray]
) -> np.ndarray | None:
    """NumPy's result where it equals XLA's. An eager JAX op compiles, which takes far longer."""
    if op == "iota":
        return _iota(params)
    if op in ("copy", "stop_gradient", "pvary"):
        return arrays[0]
    if op == "broadcast_in_dim":
        return _broadcast(arrays[0], params)
    if op == "transpose":
        return arrays[0].transpose(params["permutation"])
    if op == "squeeze" or (op == "reshape" and params["dimensions"] is None):
        return arrays[0].reshape(result.shape)
    if op == "slice":
        strides = params["strides"] or [1] * arrays[0].ndim
        return arrays[0][
            tuple(map(slice, params["start_indices"], params["limit_indices"], strides))
        ]
    arrays = [_compact(x) for x in arrays]
    if op == "select_n" and arrays[0].dtype == bool and len(arrays) == 3:
        return np.where(arrays[0], arrays[2], arrays[1])
    # The two differ where a float is out of an integer's range, in integer division, and in
    # comparing complex numbers.
    if any(x.dtype.kind == "c" for x in arrays):
        return None
    if op == "convert_element_type":
        exact = result.dtype.kind not in "iu" or arrays[0].dtype.kind in "biu"
        return arrays[0] if exact else None
    if op == "div" and result.dtype.kind == "f":
        return arrays[0] / arrays[1]
    if op in _UFUNCS and all(x.dtype == result.dtype or result.dtype == bool for x in arrays):
        return _UFUNCS[op](*arrays)
    return None


_UFUNCS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "sqrt": np.sqrt,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
