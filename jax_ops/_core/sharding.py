"""Binds a call whose operands' types say how they are sharded: in shard_map, or on explicit axes.

Explicit axes are handled by wrapping the call in a shard_map of our own. The primitive and its
derivative rules then see only local arrays, and JAX supplies the all-reduce of a weight's gradient.
A shard_map over only some axes gathers the others, so where the mesh has other kinds too, or a vmap
hides some, the explicit axes are made automatic for the call, and tiles.py splits it.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jax_ops._base import _dtypes, _jax
from jax_ops._core import keys, splits
from jax_ops._core.call import Call
from jax_ops._core.definition import Arrays

Bind = Callable[[Call, Arrays], Arrays]
Choice = Sequence[tuple[Any, ...]]  # For each axis of a call, the mesh axes that split it.


def bind(call: Call, operands: Arrays, bind_local: Bind) -> Arrays:
    for operand in operands:
        mesh = jax.typeof(operand).sharding.mesh
        if AxisType.Explicit in mesh.axis_types:
            with jax.sharding.use_abstract_mesh(mesh):
                results = _bind_explicit(call, operands, bind_local, mesh)
                return [
                    y if result.source is None else _split_as(y, operands[result.source])
                    for y, result in zip(results, call.results)
                ]
    return bind_local(call, _vary_alike(operands))


def _vary_alike(operands: Arrays) -> Arrays:
    axes = frozenset().union(*(_jax.varying_axes(jax.typeof(x)) for x in operands))
    return [_jax.vary(operand, axes) for operand in operands]


def _names(entry: object) -> tuple[Any, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def _split_as(result: jax.Array, source: jax.Array) -> jax.Array:
    """Splits a `mut` or `like` result again where its argument was gathered, as a carry must be."""
    sharding = jax.typeof(result).sharding
    taken = {name for entry in sharding.spec for name in _names(entry)}
    entries = [
        own or (other if taken.isdisjoint(_names(other)) else None)
        for own, other in zip(sharding.spec, jax.typeof(source).sharding.spec)
    ]
    if entries == list(sharding.spec):
        return result
    return jax.sharding.reshard(result, sharding.update(spec=PartitionSpec(*entries)))


def _choose(axes: Sequence[splits.Axis], operands: Arrays) -> list[tuple[Any, ...]]:
    """The mesh axes to split each axis over. Larger operands choose first, and the rest move."""
    chosen: list[tuple[Any, ...]] = [() for _ in axes]
    for k in sorted(range(len(operands)), key=lambda k: -_jax.known_size(operands[k])):
        spec = jax.typeof(operands[k]).sharding.spec
        for i, axis in enumerate(axes):
            at = axis.operands[k]
            names = () if at is None else _names(spec[at])
            if not chosen[i] and not any(name in taken for taken in chosen for name in names):
                chosen[i] = names
    return chosen


def _bind_explicit(
    call: Call, operands: Arrays, bind_local: Bind, mesh: jax.sharding.AbstractMesh
) -> Arrays:
    if mesh.manual_axes:
        # Inside a partial shard_map JAX can differentiate neither way of splitting: gather.
        whole = NamedSharding(mesh, PartitionSpec())
        return bind_local(call, _vary_alike([jax.sharding.reshard(x, whole) for x in operands]))
    axes = splits.axes_of(call, operands)
    chosen = _choose(axes, operands)
    pieces = [prod(mesh.shape[name] for name in names) for names in chosen]
    if set(mesh.axis_types) != {AxisType.Explicit} or _jax.mesh_axes_of_vmap():
        shardings = [NamedSharding(mesh, spec) for spec in _result_specs(call, axes, chosen)]
        run = lambda *arrays: bind_local(call, _vary_alike(arrays))  # noqa: E731
        return jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=shardings)(
            *operands
        )

    local = splits.divide(call, axes, pieces)
    arrays = list(operands)
    if call.schema.is_random and prod(pieces) > 1:
        batch = call.batch_shape(operands)
        arrays = keys.for_pieces(call, arrays, pieces)
        axes = splits.axes_of(call, arrays, batch)

    in_specs = [
        _spec(x.ndim, [axis.operands[k] for axis in axes], chosen) for k, x in enumerate(arrays)
    ]

    def shard(*parts: jax.Array) -> Arrays:
        results = bind_local(local, _vary_alike(parts))
        return [_sum_over(y, j, axes, chosen) for j, y in enumerate(results)]

    arrays = [jax.sharding.reshard(x, NamedSharding(mesh, s)) for x, s in zip(arrays, in_specs)]
    out_specs = _result_specs(call, axes, chosen)
    return jax.shard_map(shard, mesh=mesh, in_specs=tuple(in_specs), out_specs=out_specs)(*arrays)


def _spec(rank: int, positions: Sequence[int | None], chosen: Choice) -> PartitionSpec:
    entries = {at: names for at, names in zip(positions, chosen) if at is not None and names}
    return PartitionSpec(*(entries.get(at) for at in range(rank)))


def _result_specs(call: Call, axes: Sequence[splits.Axis], chosen: Choice) -> list[PartitionSpec]:
    return [
        _spec(call.rank + len(result.core), [axis.results[j] for axis in axes], chosen)
        for j, result in enumerate(call.results)
    ]


def _sum_over(result: jax.Array, j: int, axes: Sequence[splits.Axis], chosen: Choice) -> jax.Array:
    """Adds up the devices' shares of a `like` result."""
    names = tuple(n for axis, own in zip(axes, chosen) if axis.results[j] is None for n in own)
    if not names:
        return result
    return jnp.astype(
        jax.lax.psum(result.astype(_dtypes.compute(result.dtype)), names), result.dtype
    )
