"""Finds the axes along which an instruction's work falls apart into items, and writes one item.

Such an axis is a *dimension* of the instruction. It runs through some of its operands, and either
through a result, or into it: the result is then a fold of the items' own.

For a loop or a branch, each axis of each tensor inside gets a class. An instruction *joins* the
axes of each of its dimensions, and *ties* any other axis that it touches. A class that is not tied,
and of which no instruction has two dimensions, is a dimension of the whole.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from math import prod

from jax_ops._compiler.operations import OPERATIONS
from jax_ops._compiler.tensor import dependence
from jax_ops._compiler.tensor.flow import Flow, Instruction, Reading, Shape, Tensor, Window

Axis = tuple[Tensor, int]


@dataclass(eq=False)
class Dimension:
    size: int
    reads: Mapping[int, int]  # By the place among the instruction's `reads`, that operand's axis.
    outputs: Sequence[int | None]  # Each result's axis. One without is folded, or is no item's.
    folds: Sequence[str | None] = (None,)
    # Of a loop or a branch: the axis of each tensor inside, and each instruction's dimension.
    inside: Mapping[Tensor, int] = field(default_factory=dict)
    chosen: Mapping[Instruction, "Dimension"] = field(default_factory=dict)
    is_length: bool = False  # Of a map: it is the map's own.


class Dimensions:
    """Remembers those of each instruction. `zeros` are the tensors that are known to be zero."""

    def __init__(self, zeros: Set[Tensor]) -> None:
        self._zeros = zeros
        self._known: dict[Instruction, list[Dimension]] = {}

    def __getitem__(self, instruction: Instruction) -> list[Dimension]:
        if instruction not in self._known:
            found = self._find(instruction)
            self._known[instruction] = [each for each in found if each.size > 1]
        return self._known[instruction]

    def _find(self, each: Instruction) -> Iterator[Dimension]:
        if each.kind == "map":
            folds = each.params["folds"]
            rows, outputs = (
                dict.fromkeys(range(len(each.inputs)), 0),
                [None if f else 0 for f in folds],
            )
            yield Dimension(each.params["length"], rows, outputs, folds, is_length=True)
        if dependence.is_control(each):
            yield from _Classes(self, each).dimensions()
        elif each.kind == "scatter":
            yield from _of_scatter(each, each.inputs[0] in self._zeros)
        elif each.kind in _FINDERS or each.kind in OPERATIONS:
            yield from _FINDERS.get(each.kind, _of_same_rank)(each)


def _of_same_rank(each: Instruction) -> Iterator[Dimension]:
    """For an instruction whose arrays all have its result's axes, or none."""
    arrays = [(k, x) for k, x in enumerate(each.inputs) if x.shape]
    for axis, size in enumerate(each.outputs[0].shape):
        is_whole = all(x.shape[axis] == size for _, x in arrays)
        if is_whole and axis != each.params.get("axis") and each.kind != "largest":
            yield Dimension(size, {k: axis for k, _ in arrays}, [axis] * len(each.outputs))


def _of_view(each: Instruction) -> Iterator[Dimension]:
    (x,), (y,), readings = each.inputs, each.outputs, each.params["axes"]
    for axis, size in enumerate(y.shape):
        read = [k for k, reading in enumerate(readings) if reading.source == axis]
        if not read:
            yield Dimension(size, {}, [axis])
        elif len(read) == 1 and readings[read[0]] == Reading(axis) and x.shape[read[0]] == size:
            yield Dimension(size, {0: read[0]}, [axis])


def _of_reshape(each: Instruction) -> Iterator[Dimension]:
    """An axis survives if it has the same size, and as many elements before it."""
    old, new = (
        {(prod(x.shape[:axis]), size): axis for axis, size in enumerate(x.shape)}
        for x in (each.inputs[0], each.outputs[0])
    )
    for extent in sorted(old.keys() & new.keys()):
        yield Dimension(extent[1], {0: old[extent]}, [new[extent]])


def _of_reduce(each: Instruction) -> Iterator[Dimension]:
    places = iter(range(len(each.outputs[0].shape)))
    for axis, size in enumerate(each.inputs[0].shape):
        if axis in each.params["axes"]:
            yield Dimension(size, {0: axis}, [None], [each.params["combine"]])
        else:
            yield Dimension(size, {0: axis}, [next(places)])


def _of_dot(each: Instruction) -> Iterator[Dimension]:
    summed, batch = each.params["contracted"], each.params["batch"]
    shape, places = each.inputs[0].shape, iter(range(len(each.outputs[0].shape)))
    for pair in zip(*batch):
        yield Dimension(shape[pair[0]], dict(enumerate(pair)), [next(places)])
    for k, x in enumerate(each.inputs):
        for axis, size in enumerate(x.shape):
            if axis not in (*summed[k], *batch[k]):
                yield Dimension(size, {k: axis}, [next(places)])
    for pair in zip(*summed):
        yield Dimension(shape[pair[0]], dict(enumerate(pair)), [None], ["add"])


def _windowed(
    window: Window, x: Tensor, values: Tensor
) -> Iterator[tuple[int, int | None, int | None]]:
    """Each axis of `values` that is a dimension, with those of the array and of the indices."""
    paired = {source: axis for axis, source in window.batched}
    places = iter(range(len(values.shape)))
    for axis in range(len(values.shape)):
        if axis not in window.offsets:
            source = next(places)
            yield axis, paired.get(source), source
        else:
            own = window.offsets.index(axis)
            if own not in window.indexed and window.sizes[own] == x.shape[own]:
                yield axis, own, None


def _present(*axes: int | None) -> dict[int, int]:
    return {k: axis for k, axis in enumerate(axes) if axis is not None}


def _of_gather(each: Instruction) -> Iterator[Dimension]:
    (y,) = each.outputs
    for axis, own, source in _windowed(each.params["window"], each.inputs[0], y):
        yield Dimension(y.shape[axis], _present(own, source), [axis])


def _of_scatter(each: Instruction, is_onto_zeros: bool) -> Iterator[Dimension]:
    x, _, values = each.inputs
    is_sum = is_onto_zeros and each.params["combine"] == "add" and x.is_float
    for axis, own, source in _windowed(each.params["window"], x, values):
        if own is not None or is_sum:
            folds = ["add" if own is None else None]
            yield Dimension(values.shape[axis], _present(own, source, axis), [own], folds)


_FINDERS = {
    **dict.fromkeys(("concatenate", "empty", "iota", "slice_at", "update_at"), _of_same_rank),
    "dot": _of_dot,
    "gather": _of_gather,
    "pad": _of_same_rank,
    "reduce": _of_reduce,
    "reshape": _of_reshape,
    "view": _of_view,
}


class _Classes:
    def __init__(self, dimensions: Dimensions, whole: Instruction) -> None:
        self._whole, self._parents = whole, dict[Axis, Axis]()
        self._tied: list[Axis] = []
        self._members: list[tuple[Instruction, Dimension, Axis]] = []
        # An operand may be read both as a state and from inside, so its place gets axes of its own.
        self._operands = [Tensor(x.shape, x.dtype) for x in whole.inputs]
        for source, target in dependence.passed(replace(whole, inputs=self._operands)):
            self._pass_on(source, target)
        for body in whole.bodies:
            for each in body.instructions:
                self._read(each, dimensions[each])

    def _root(self, axis: Axis) -> Axis:
        while (parent := self._parents.setdefault(axis, axis)) != axis:
            self._parents[axis] = axis = self._parents[parent]
        return axis

    def _join(self, first: Axis, *others: Axis) -> None:
        for other in others:
            self._parents[self._root(other)] = self._root(first)

    def _pass_on(self, source: Tensor, target: Tensor) -> None:
        """One of the two may be a stack of the other."""
        row, stack = sorted((source, target), key=lambda x: len(x.shape))
        extra = len(stack.shape) - len(row.shape)
        if extra:
            self._tied.append((stack, 0))
        for axis in range(len(row.shape)):
            self._join((row, axis), (stack, axis + extra))

    def _read(self, each: Instruction, dimensions: list[Dimension]) -> None:
        reads, covered = each.reads, set[tuple[int, int]]()
        tensors = [*reads, *each.outputs]
        for dimension in dimensions:
            if any(dimension.folds):
                continue
            results = _present(*dimension.outputs)
            places = [*dimension.reads.items(), *((len(reads) + k, a) for k, a in results.items())]
            axes = [(tensors[k], axis) for k, axis in places]
            self._join(*axes)
            self._members.append((each, dimension, axes[0]))
            covered.update(places)
        for k, x in enumerate(tensors):
            self._tied += [(x, axis) for axis in range(len(x.shape)) if (k, axis) not in covered]

    def dimensions(self) -> Iterator[Dimension]:
        tied = set(map(self._root, self._tied))
        chosen: defaultdict[Axis, dict[Instruction, Dimension]] = defaultdict(dict)
        inside: defaultdict[Axis, dict[Tensor, int]] = defaultdict(dict)
        for each, dimension, axis in self._members:
            if chosen[self._root(axis)].setdefault(each, dimension) is not dimension:
                tied.add(self._root(axis))
        for x, k in list(self._parents):
            if inside[self._root((x, k))].setdefault(x, k) != k:
                tied.add(self._root((x, k)))
        whole = self._whole
        for root, axes in inside.items():
            outputs = [axes.get(y) for y in whole.outputs]
            if root not in tied and any(axis is not None for axis in outputs):
                reads = _present(*map(axes.get, [*self._operands, *whole.captured]))
                size, folds = root[0].shape[root[1]], [None] * len(outputs)
                yield Dimension(size, reads, outputs, folds, axes, chosen[root])


def without(shape: Shape, axis: int | None) -> Shape:
    return shape if axis is None else (*shape[:axis], *shape[axis + 1 :])


def item_of(
    each: Instruction, dimension: Dimension | None, reads: Sequence[Tensor]
) -> tuple[list[Instruction], list[Tensor]]:
    """New instructions for one item, and their results. `reads` stand for the instruction's own.

    With no dimension it is only a copy.
    """
    inputs, env = (
        list(reads[: len(each.inputs)]),
        dict(zip(each.captured, reads[len(each.inputs) :])),
    )
    if dimension and dimension.is_length:
        (body,) = each.bodies
        inlined = _item_flow(
            Flow([], body.instructions, body.outputs), None, env | dict(zip(body.inputs, inputs))
        )
        return inlined.instructions, inlined.outputs
    axes = dimension.outputs if dimension else [None] * len(each.outputs)
    outputs = [Tensor(without(y.shape, axis), y.dtype) for y, axis in zip(each.outputs, axes)]
    bodies = tuple(_item_flow(body, dimension, dict(env)) for body in each.bodies)
    params = each.params
    if dimension and not dependence.is_control(each):
        params = params | _item_params(each, dimension)
        if each.kind in ("slice_at", "update_at"):
            del inputs[len(inputs) - len(each.inputs[0].shape) + dimension.reads[0]]
        if each.kind == "reduce" and not params["axes"]:
            return [], inputs
    return [Instruction(each.kind, inputs, outputs, params, bodies, each.line)], outputs


def _item_flow(flow: Flow, dimension: Dimension | None, env: dict[Tensor, Tensor]) -> Flow:
    inside, chosen = (dimension.inside, dimension.chosen) if dimension else ({}, {})
    env |= {x: Tensor(without(x.shape, inside.get(x)), x.dtype) for x in flow.inputs}
    instructions: list[Instruction] = []
    for each in flow.instructions:
        made, outputs = item_of(each, chosen.get(each), [env.get(x, x) for x in each.reads])
        instructions += made
        env.update(zip(each.outputs, outputs))
    return Flow([env[x] for x in flow.inputs], instructions, [env.get(y, y) for y in flow.outputs])


def _shifted(axes: Sequence[int], gone: int | None) -> Shape:
    """The numbers that these axes have once one is gone."""
    return tuple(axes) if gone is None else tuple(a - (a > gone) for a in axes if a != gone)


def _item_params(each: Instruction, dimension: Dimension) -> dict[str, object]:
    params, first, out = each.params, dimension.reads.get(0), dimension.outputs[0]
    if each.kind == "view":
        kept = (reading for k, reading in enumerate(params["axes"]) if k != first)
        moved = (
            r if r.source is None else r._replace(source=_shifted([r.source], out)[0]) for r in kept
        )
        return {"axes": tuple(moved)}
    if each.kind in ("concatenate", "iota"):
        return {"axis": _shifted([params["axis"]], out)[0]}
    if each.kind == "pad":
        return {key: without(params[key], out) for key in ("low", "step")}
    if each.kind == "reduce":
        return {"axes": _shifted(params["axes"], first)}
    if each.kind == "dot":
        return {
            key: tuple(_shifted(axes, dimension.reads.get(k)) for k, axes in enumerate(params[key]))
            for key in ("contracted", "batch")
        }
    if each.kind in ("gather", "scatter"):
        window, source = params["window"], dimension.reads.get(1)
        along = out if each.kind == "gather" else dimension.reads[2]
        offsets = (
            a if a is None else _shifted([a], along)[0]
            for k, a in enumerate(window.offsets)
            if k != first
        )
        pairs = [pair for pair in window.batched if pair[0] != first]
        batched = zip(
            _shifted([a for a, _ in pairs], first), _shifted([b for _, b in pairs], source)
        )
        return {
            "window": Window(
                without(window.sizes, first),
                tuple(offsets),
                _shifted(window.indexed, first),
                tuple(batched),
                window.clamps,
            )
        }
    return {}
