"""The axes along which a call may be cut into independent pieces."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax_ops._core.call import Call, Shape
from jax_ops._core.definition import Arrays
from jax_ops._schema import Array


@dataclass(frozen=True)
class Axis:
    """A leading axis, or a core dimension that the op declares `parallel`."""

    size: Any
    name: str | None
    # Where each array has it. None for an operand that is broadcast, or a result that is summed.
    operands: tuple[int | None, ...]
    results: tuple[int | None, ...]


def axes_of(call: Call, operands: Arrays, batch: Shape | None = None) -> list[Axis]:
    """The leading axes in order, then the parallel dimensions."""
    shapes = [operand.shape for operand in operands], call.result_shapes(operands)
    axes = []
    for at, size in enumerate(call.batch_shape(operands) if batch is None else batch):
        ins, outs = (tuple(None if shape[at] == 1 else at for shape in side) for side in shapes)
        axes.append(Axis(size, None, ins, outs))
    sizes = dict(call.sizes)
    # An element's random bits depend on its place in the whole item.
    for name in () if call.schema.is_random else call.op.parallel:
        if name in sizes:
            ins = tuple(_position(call, spec, name) for spec in call.specs)
            outs = tuple(_position(call, result.spec, name) for result in call.results)
            axes.append(Axis(sizes[name], name, ins, outs))
    return axes


def divide(call: Call, axes: Sequence[Axis], pieces: Sequence[int]) -> Call:
    """The call that one piece makes, where each axis is cut into that many."""
    sizes = dict(call.sizes)
    cores = [list(result.core) for result in call.results]
    for axis, count in zip(axes, pieces):
        if axis.name is None:
            continue
        sizes[axis.name] //= count
        for core, at in zip(cores, axis.results):
            if at is not None:
                core[at - call.rank] //= count
    results = tuple(replace(r, core=tuple(core)) for r, core in zip(call.results, cores))
    return replace(call, sizes=tuple(sizes.items()), results=results)


def _position(call: Call, spec: Array, name: str) -> int | None:
    return next((call.rank + k for k, dim in enumerate(spec.dims or ()) if dim.name == name), None)
