"""The primitive behind every op: abstract evaluation, lowering and batching."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import jax
import jax.numpy as jnp

from jax_ops._base import _jax
from jax_ops._core import arguments, sharding, tiles
from jax_ops._core.attrs import Attrs
from jax_ops._core.call import Call
from jax_ops._core.definition import Arrays, Definition, Unavailable
from jax_ops._core.storage import Value
from jax_ops._schema.checks import MAX_RANK

_warned: set[str] = set()


def apply(op: Definition, args: Sequence[Value], attrs: Attrs) -> tuple[Call, list[jax.Array]]:
    """Checks and runs a call. Returns it, and its flat results as the caller is due them."""
    op.used = True
    call, operands, shapes = arguments.prepare(op, args, attrs)
    results = bind(call, operands)
    return call, [y if shape is None else y.reshape(shape) for y, shape in zip(results, shapes)]


def bind(call: Call, operands: Arrays) -> Arrays:
    if not call.results:
        return []
    return sharding.bind(call, operands, lambda local, arrays: call_p.bind(*arrays, call=local))


def has_kernel(call: Call, platform: str) -> bool:
    return (platform, call.dtypes) in call.op.kernels and not call.op.obstacle(platform)


def require_platform(call: Call, platform: str) -> None:
    if has_kernel(call, platform) or call.op.has_reference:
        return
    _require_no_obstacle(call, platform)
    others = ", ".join(other for other in call.op.platforms if has_kernel(call, other))
    dtypes = "".join(f" at {v}={dtype}" for v, dtype in zip(call.schema.variables, call.dtypes))
    problem = (
        f"it has no kernel for {platform}{dtypes}, only for {others}. Run it there, add a kernel, "
        "or give it a reference with def_reference"
    )
    raise Unavailable(call.schema.explain(problem))


def _require_no_obstacle(call: Call, platform: str) -> None:
    if reason := call.op.obstacle(platform):
        problem = (
            f"its {platform} kernel cannot run here: {reason}. Or give it a reference with "
            "def_reference, which then stands in"
        )
        raise Unavailable(call.schema.explain(problem))


def warn_of_obstacle(owner: str, platform: str, reason: str) -> None:
    """Warns once for each reason, which usually holds for many ops."""
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(
            f"{owner}: XLA's operations stand in for its {platform} kernels, and for any others "
            f"with this problem: {reason}.",
            stacklevel=1,
        )


def result_types(*avals: _jax.Aval, call: Call) -> list[_jax.Aval]:
    shapes = call.result_shapes(avals)
    return [_jax.array_type(avals, shape, r.dtype) for shape, r in zip(shapes, call.results)]


def _expand(platform: str, devices: int, *operands: jax.Array, call: Call) -> Arrays:
    require_platform(call, platform)
    if has_kernel(call, platform):
        try:
            return tiles.run(call.op.kernels[platform, call.dtypes], call, operands, devices)
        except jax.errors.InconclusiveDimensionOperation as error:
            problem = "its kernel needs a size that is symbolic. Give the core dimensions numbers"
            raise ValueError(call.schema.explain(problem)) from error
    # No rule reads the saved results of a reference: see `saved_p`.
    avals = result_types(*map(jax.typeof, operands), call=call)
    for source in call.op.sources:
        with suppress(Unavailable):
            values = source.evaluate(call, operands)
            if reason := call.op.obstacle(platform):
                warn_of_obstacle(call.schema.name, platform, reason)
            return [_jax.zeros(aval) if y is None else y for aval, y in zip(avals, values)]
    _require_no_obstacle(call, platform)
    raise Unavailable(call.schema.explain("it has no reference. Add one with def_reference"))


def _batch(
    axis: _jax.Axis, operands: Arrays, dims: Sequence[int | None], *, call: Call
) -> tuple[Arrays, Sequence[int | None]]:
    if any(array.dims is None for array in (*call.schema.args, *call.schema.results)):
        return _loop(call, operands, dims), [0] * len(call.results)
    if call.rank == MAX_RANK:
        problem = f"with vmap's, it has more than {MAX_RANK} leading dimensions. Reshape them"
        raise ValueError(call.schema.explain(problem))

    # Moving an axis copies the array, so the new one goes where the largest operand has it.
    leading = [(x, dim) for x, dim in zip(operands, dims) if dim is not None and dim <= call.rank]
    at = max(leading, key=lambda pair: _jax.known_size(pair[0]))[1] if leading else 0
    arrays = []
    for spec, operand, dim in zip(call.specs, operands, dims):
        array = jnp.expand_dims(operand, at) if dim is None else jnp.moveaxis(operand, dim, at)
        if spec.mut:
            array = jnp.broadcast_to(array, (*array.shape[:at], axis.size, *array.shape[at + 1 :]))
        arrays.append(array)
    mapped = tuple(sorted([at, *(old + (old >= at) for old in call.mapped)]))
    results = bind(replace(call, rank=call.rank + 1, mapped=mapped), arrays)
    differ: Sequence[bool] = [True] * len(results)
    if call.op.reach and None in dims and axis.size != 0 and axis.explicit_mesh_axis is None:
        differ = call.op.reach(tuple(dim is not None for dim in dims))
    pairs = list(zip(results, differ))
    values = [y if differs else jax.lax.index_in_dim(y, 0, at, False) for y, differs in pairs]
    return values, [at if differs else None for _, differs in pairs]


def _loop(call: Call, operands: Arrays, dims: Sequence[int | None]) -> Arrays:
    def step(items: list[jax.Array | None]) -> Arrays:
        return bind(call, [whole if item is None else item for whole, item in zip(operands, items)])

    return jax.lax.map(
        step, [None if d is None else jnp.moveaxis(x, d, 0) for x, d in zip(operands, dims)]
    )


call_p = _jax.new_primitive("jax_ops", result_types, "call")
_jax.lower_as(call_p, _expand)
_jax.def_batching(call_p, _batch)
