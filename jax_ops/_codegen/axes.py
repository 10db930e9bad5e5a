"""Finds an axis along which a jaxpr's equations do not interact, such as one that vmap added.

Every axis of every array gets a number. An equation *joins* the axes that it walks in step, and
*ties* those along which it mixes elements; a primitive that is not known here ties all of its own.
A set of joined axes is independent if none of them is tied and no array has two of them. The jaxpr
is then a batch of copies of itself in which those axes have size 1.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ops._base import _jax, jaxprs
from jax_ops._base.jaxprs import Equation, Params
from jax_ops._codegen import loops, primitives
from jax_ops._codegen.flatten import CALLS, branch_for

Axes = list[int]  # The numbers of one array's axes.
Arrays = Sequence[Array]

_MORE_ELEMENTWISE = """acospi asinpi atan2pi atanpi clamp clz complex conj convert_element_type
    cospi eq_to exp2m1 igamma igammac imag integer_pow le_to log2p1 lt_to mulhi nextafter
    one_minus_square population_count random_fold_in random_gamma random_seed real reduce_precision
    rem select_n sinpi square tanpi copy name stop_gradient"""
_ELEMENTWISE = {*primitives.ELEMENTWISE, *_MORE_ELEMENTWISE.split()}
# These keep the rank. They mix along any axis whose size they change, and along those named here.
_ALONG: dict[str, Callable[[Params], Iterable[int]]] = {
    **dict.fromkeys(("slice", "dynamic_slice", "dynamic_update_slice", "tile"), lambda p: ()),
    **dict.fromkeys(
        ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "split", "top_k"),
        lambda p: [p["axis"]],
    ),
    **dict.fromkeys(("concatenate", "sort", "iota"), lambda p: [p["dimension"]]),
    "pad": lambda p: [k for k, amounts in enumerate(p["padding_config"]) if any(amounts)],
    "rev": lambda p: p["dimensions"],
}
# These map over all axes of their first operand but so many last ones.
_LEADING = {
    **dict.fromkeys(("random_bits", "random_split", "random_unwrap"), 0),
    **dict.fromkeys(("random_wrap", "lu_pivots_to_permutation", "tridiagonal_solve"), 1),
    **dict.fromkeys(("cholesky", "lu", "qr", "triangular_solve"), 2),
}
_REDUCTIONS = {"argmax", "argmin"} | {
    f"reduce_{name}" for name in ("sum", "prod", "max", "min", "and", "or", "xor")
}
# The parameter that has the sizes of the result.
_SIZES = {
    **dict.fromkeys(("broadcast_in_dim", "iota"), "shape"),
    "dynamic_slice": "slice_sizes",
    "reshape": "new_sizes",
    "slice": "limit_indices",
}


@dataclass(frozen=True)
class Split:
    """A function as a batch of items. An array whose axis is None is the same for all of them."""

    item: Callable[..., list[Array]]
    size: int
    in_axes: list[int | None]
    out_axes: list[int | None]
    keeps_rules: bool  # Else `item` lacks some custom derivative of the function.

    def map(self, item: Callable[..., Arrays], *arrays: Array) -> list[Array]:
        """The function again, from its item or from an equal of that."""
        results = zip(jax.vmap(item, tuple(self.in_axes))(*arrays), self.out_axes)
        return [y[0] if k is None else jnp.moveaxis(y, 0, k) for y, k in results]


def split(jaxpr: _jax.Jaxpr, platform: str, least: int) -> Split | None:
    """Along the longest independent axis of the arguments, if it has at least `least` elements."""
    analysis = _Analysis(platform)
    inputs = [analysis.new(aval) for aval in jaxpr.in_avals]
    body = analysis.read(jaxpr, inputs)
    found = analysis.independent(axis for axes in inputs for axis in axes)
    chosen = max(found, key=analysis.sizes.__getitem__, default=None)
    if chosen is None or analysis.sizes[chosen] < least:
        return None

    def place(axes: Axes) -> int | None:
        return next((k for k, axis in enumerate(axes) if analysis.find(axis) == chosen), None)

    in_axes, out_axes = list(map(place, inputs)), list(map(place, body.outputs))

    def item(*arrays: Array) -> list[Array]:
        given = [x if k is None else jnp.expand_dims(x, k) for x, k in zip(arrays, in_axes)]
        results = _run(place, body, *given)
        return [y if k is None else y.squeeze(k) for y, k in zip(results, out_axes)]

    return Split(item, analysis.sizes[chosen], in_axes, out_axes, analysis.keeps_rules)


@dataclass
class _Step:
    equation: Equation
    inputs: list[Axes]
    outputs: list[Axes]
    bodies: list["_Body"] = field(default_factory=list)
    inlined: Sequence[int] | None = None  # If it only calls one body, the operands for that.


@dataclass
class _Body:
    """One use of a jaxpr. Another use of it may have other axes joined."""

    jaxpr: _jax.Jaxpr
    steps: list[_Step]
    outputs: list[Axes]


class _Analysis:
    def __init__(self, platform: str) -> None:
        self.sizes: list[int] = []
        self.keeps_rules = True
        self._platform = platform
        self._parents: list[int] = []
        self._arrays: list[Axes] = []
        self._tied: list[int] = []

    def new(self, aval: _jax.Aval) -> Axes:
        axes = list(range(len(self.sizes), len(self.sizes) + aval.ndim))
        self.sizes += aval.shape
        self._parents += axes
        self._arrays.append(axes)
        return axes

    def find(self, axis: int) -> int:
        while self._parents[axis] != axis:
            self._parents[axis] = self._parents[self._parents[axis]]
            axis = self._parents[axis]
        return axis

    def independent(self, axes: Iterable[int]) -> list[int]:
        tied = set(map(self.find, self._tied))
        for array in self._arrays:
            roots = list(map(self.find, array))
            tied.update(root for root in roots if roots.count(root) > 1)
        return [root for root in map(self.find, axes) if root not in tied]

    def read(self, closed: _jax.Jaxpr, inputs: Sequence[Axes]) -> _Body:
        jaxpr = jaxprs.unpack(closed)[0]
        known = dict(zip(jaxpr.invars, inputs, strict=True))

        def axes_of(atom: _jax.Aval) -> Axes:
            if not jaxprs.is_literal(atom) and atom in known:
                return known[atom]
            self._tied += (axes := self.new(atom.aval))  # A constant, which is not cut.
            return axes

        steps = []
        for equation in jaxprs.live_equations(jaxpr):
            outputs = [self.new(var.aval) for var in equation.outvars]
            steps.append(_Step(equation, list(map(axes_of, equation.invars)), outputs))
            self._step(steps[-1])
            known.update(zip(equation.outvars, outputs))
        return _Body(closed, steps, list(map(axes_of, jaxpr.outvars)))

    def _join(self, first: Axes, second: Axes, broadcasts: bool = False) -> None:
        for a, b in zip(first, second):
            if self.sizes[a] == self.sizes[b]:
                self._parents[self.find(a)] = self.find(b)
            elif not broadcasts:
                self._tied += a, b

    def _join_each(self, firsts: Sequence[Axes], seconds: Sequence[Axes]) -> None:
        for first, second in zip(firsts, seconds):
            self._join(first, second)

    def _without(self, axes: Axes, places: Sequence[int]) -> Axes:
        """Ties the axes at these places, and returns the others."""
        self._tied += _at(axes, places)
        return _others(axes, places)

    def _step(self, step: _Step) -> None:
        name, p = step.equation.primitive.name, step.equation.params
        if name in ("scan", "while"):
            getattr(self, f"_{name}")(step, p)
            return
        every = range(len(step.inputs))
        if name in CALLS:
            self.keeps_rules &= not name.startswith("custom_")
            bodies, step.inlined = [p[CALLS[name]]], every
        elif name == "cond" and (branch := branch_for(p, self._platform)) is not None:
            bodies, step.inlined = [branch], every[1:]
        elif name == "cond":
            bodies = p["branches"]
        elif name == "custom_linear_solve":
            self.keeps_rules, lengths = False, p["const_lengths"]
            first = lengths.matvec + lengths.vecmat
            bodies = [p["jaxprs"].solve]
            step.inlined = [*every[first : first + lengths.solve], *every[sum(lengths) :]]
        else:
            self._primitive(name, p, step.inputs, step.outputs)
            return
        taken = every[1:] if step.inlined is None else step.inlined
        step.bodies = [self.read(body, [step.inputs[k] for k in taken]) for body in bodies]
        for body in step.bodies:
            self._join_each(body.outputs, step.outputs)

    def _scan(self, step: _Step, p: Params) -> None:
        constants, carried = jaxprs.scan_counts(p)
        fixed, stacked = step.inputs[: constants + carried], step.inputs[constants + carried :]
        body = self.read(p["jaxpr"], [*fixed, *(self._without(x, [0]) for x in stacked)])
        ys = [self._without(y, [0]) for y in step.outputs[carried:]]
        self._join_each(body.outputs, [*step.outputs[:carried], *ys])
        self._join_each(fixed[constants:], step.outputs)
        step.bodies = [body]

    def _while(self, step: _Step, p: Params) -> None:
        own = p["cond_nconsts"]
        state = step.inputs[own + p["body_nconsts"] :]
        test = self.read(p["cond_jaxpr"], [*step.inputs[:own], *state])
        step.bodies = [test, self.read(p["body_jaxpr"], step.inputs[own:])]
        self._join_each(step.bodies[1].outputs, state)
        self._join_each(step.outputs, state)
        # After vmap the test has an answer for each item, and the state leads with those axes.
        self._join_each(test.outputs * len(state), state)

    def _primitive(self, name: str, p: Params, xs: list[Axes], ys: list[Axes]) -> None:
        if name == "bitcast_convert_type" and len(xs[0]) == len(ys[0]):
            self._join(xs[0], ys[0])
        elif name in _ELEMENTWISE or name in _ALONG:
            for axes in (*xs, *ys):
                self._join(axes, ys[0], broadcasts=name in _ELEMENTWISE)
            self._without(ys[0], list(_ALONG[name](p)) if name in _ALONG else [])
        elif name in _LEADING:
            rank = len(xs[0]) - _LEADING[name]
            for axes in (*xs, *ys):
                self._join(self._without(axes, range(rank, len(axes))), xs[0])
        elif name in _REDUCTIONS or name == "squeeze":
            self._join(self._without(xs[0], p.get("axes", p.get("dimensions"))), ys[0])
        elif name in ("stack", "unstack"):
            whole, parts = (ys[0], xs) if name == "stack" else (xs[0], ys)
            self._join_each([self._without(whole, [p["axis"]])] * len(parts), parts)
        elif name == "transpose":
            self._join(_at(xs[0], p["permutation"]), ys[0])
        elif name == "broadcast_in_dim":
            self._join(xs[0], _at(ys[0], p["broadcast_dimensions"]), broadcasts=True)
        elif name == "reshape":
            self._reshape(_at(xs[0], p["dimensions"] or range(len(xs[0]))), ys[0])
        elif name == "dot_general":
            self._dot(xs, ys[0], *p["dimension_numbers"])
        elif name == "gather":
            self._gather(xs[0], xs[1], ys[0], p["dimension_numbers"])
        elif name.startswith("scatter"):
            self._join(xs[0], ys[0])
            self._scatter(xs[0], xs[1], xs[2], p["dimension_numbers"])
        else:
            self._tied += [axis for axes in (*xs, *ys) for axis in axes]

    def _reshape(self, x: Axes, y: Axes) -> None:
        """An axis survives if it has the same size, and as many elements before it."""

        def by_extent(axes: Axes) -> dict[tuple[int, int], int]:
            sizes = _at(self.sizes, axes)
            return {(prod(sizes[:k]), sizes[k]): axis for k, axis in enumerate(axes)}

        old, new = by_extent(x), by_extent(y)
        kept = [[side[extent] for extent in old.keys() & new.keys()] for side in (old, new)]
        self._join(kept[0], kept[1])
        self._tied += [axis for axis in x if axis not in kept[0]]
        self._tied += [axis for axis in y if axis not in kept[1]]

    def _dot(self, xs: list[Axes], y: Axes, summed: Sequence[Axes], batch: Sequence[Axes]) -> None:
        free: Axes = []
        for x, own_summed, own_batch in zip(xs, summed, batch):
            self._without(x, own_summed)
            self._join(_at(x, own_batch), y)
            free += _others(x, [*own_summed, *own_batch])
        self._join(free, y[len(batch[0]) :])

    def _gather(self, x: Axes, indices: Axes, y: Axes, n: lax.GatherDimensionNumbers) -> None:
        self._without(x, [*n.collapsed_slice_dims, *n.start_index_map])
        window = _others(x, [*n.collapsed_slice_dims, *n.operand_batching_dims])
        self._join(window, _at(y, n.offset_dims))
        self._join(_at(x, n.operand_batching_dims), _at(indices, n.start_indices_batching_dims))
        self._join(self._without(indices, [len(indices) - 1]), _others(y, n.offset_dims))

    def _scatter(self, x: Axes, indices: Axes, new: Axes, n: lax.ScatterDimensionNumbers) -> None:
        self._without(x, [*n.inserted_window_dims, *n.scatter_dims_to_operand_dims])
        window = _others(x, [*n.inserted_window_dims, *n.operand_batching_dims])
        self._join(window, _at(new, n.update_window_dims))
        self._join(_at(x, n.operand_batching_dims), _at(indices, n.scatter_indices_batching_dims))
        self._join(indices[:-1], _others(new, n.update_window_dims))
        self._tied += _others(indices, n.scatter_indices_batching_dims)


def _at(numbers: Sequence[int], places: Sequence[int]) -> Axes:
    return [numbers[k] for k in places]


def _others(axes: Axes, places: Sequence[int]) -> Axes:
    return [axis for k, axis in enumerate(axes) if k not in places]


Place = Callable[[Axes], int | None]  # Where an array has the axis that is cut, if it does.


def _run(place: Place, body: _Body, *operands: Array) -> list[Array]:
    jaxpr, consts = jaxprs.unpack(body.jaxpr)
    arrays = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *operands], strict=True))

    def read(atom: _jax.Aval) -> Array:
        return atom.val if jaxprs.is_literal(atom) else arrays[atom]

    for step in body.steps:
        results = _run_step(place, step, list(map(read, step.equation.invars)))
        arrays.update(zip(step.equation.outvars, results, strict=True))
    return [jnp.asarray(read(atom)) for atom in jaxpr.outvars]


def _run_step(place: Place, step: _Step, xs: list[Array]) -> Arrays:
    name, p = step.equation.primitive.name, step.equation.params
    bodies = [partial(_run, place, body) for body in step.bodies]
    if step.inlined is not None:
        return bodies[0](*(xs[k] for k in step.inlined))
    if name == "cond":
        return lax.switch(xs[0], bodies, *xs[1:])
    if name == "scan":
        return loops.scan(p, xs, *bodies)
    if name == "while":
        return loops.while_loop(p, xs, *bodies)
    changed = {}
    if name in _SIZES or name == "gather":
        key = _SIZES.get(name, "slice_sizes")
        cut = place(step.inputs[0] if name == "gather" else step.outputs[0])
        changed[key] = tuple(min(n, 1) if k == cut else n for k, n in enumerate(p[key]))
    return jaxprs.bind(step.equation, xs, **changed)
