"""The derivatives of `.each(f).autodiff()`.

The library has the body on three kinds of number, and each is an op of its own here: forward mode,
reverse mode by a tape, and forward over reverse. abi.h describes their arrays. Either mode also
gives the other, by one pass for each element of an item.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate, islice
from math import prod
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._base import _dtypes, _jax
from jax_ops._base.errors import SchemaError
from jax_ops._core import primitive
from jax_ops._core.call import Call, Result
from jax_ops._core.definition import (
    Arrays,
    Definition,
    DTypes,
    Gaps,
    Point,
    Rank,
    Source,
    Unavailable,
)
from jax_ops._core.derivatives.linear import select, spread
from jax_ops._native.abi import Purpose
from jax_ops._schema import Array, DTypeSpec, Schema, Size

# Up to this many forward passes cost less than a tape.
_FEW_PASSES = 4
# Each pass has its own copy of the arrays that vary, so only this many run in one call.
_PASSES_AT_ONCE = 16
_ARGUMENT_BIT = np.uint32(1 << 31)  # As in abi.h.
_LABELS = 30  # The bits of a number's last word that can tell the arguments' elements apart.


class Autodiff:
    def __init__(self, op: Definition) -> None:
        self._op = op
        self._derived: dict[tuple[Purpose, DTypes], Definition] = {}

    def sources(self) -> list[Source]:
        return [_Forward(self), _Tape(self), _ManyPasses(self)]

    def declare(
        self, purpose: Purpose, dtypes: DTypes, slot_dtypes: Sequence[np.dtype]
    ) -> tuple[Definition, list[np.dtype]]:
        """The op that a kernel belongs to, and what the bridge takes for each of its arrays."""
        key, slots = (purpose, dtypes), list(slot_dtypes)
        if purpose == Purpose.DERIVATIVE:
            return self._derived.setdefault(key, Definition(self._packed(dtypes, slots))), slots
        derived = self._derived.setdefault(key, Definition(self._taped(purpose, dtypes)))
        derived.add(_NoThirdOrder() if purpose == Purpose.HESSIAN else _SecondOrder(self, dtypes))
        args = slots[: len(self._op.schema.args)]
        return derived, slots + args * (2 if purpose == Purpose.HESSIAN else 1)

    def _packed(self, dtypes: DTypes, slot_dtypes: Sequence[np.dtype]) -> Schema:
        schema, variables = self._op.schema, dict(zip(self._op.schema.variables, dtypes))
        if any(result.like for result in schema.results):
            raise SchemaError(schema.explain(".autodiff() cannot sum a `like` result. Add a rule"))

        def packed(spec: Array, dtype: np.dtype) -> Array:
            is_dual = _is_dual(spec.dtype.resolve(variables), dtype)
            dims = (*spec.dims, Size(3)) if is_dual and spec.dims is not None else spec.dims
            return replace(spec, dtype=DTypeSpec(dtype.name), dims=dims)

        args = tuple(map(packed, schema.args, slot_dtypes))
        results = tuple(
            map(packed, schema.results, slot_dtypes[len(slot_dtypes) - len(schema.results) :])
        )
        if any(r.fill and r.dims != s.dims for r, s in zip(results, schema.results)):
            problem = ".autodiff() needs float results that are unfilled, or filled with 0"
            raise SchemaError(schema.explain(problem))
        return replace(schema, name=f"{schema.name}.jvp", args=args, results=results)

    def _taped(self, purpose: Purpose, dtypes: DTypes) -> Schema:
        schema, variables = self._op.schema, dict(zip(self._op.schema.variables, dtypes))

        def plain(spec: Array, prefix: str = "") -> Array:
            dtype = np.dtype(np.uint32) if spec.key else spec.dtype.resolve(variables)
            fixed = Array(prefix + spec.name, DTypeSpec(dtype.name), spec.dims)
            return replace(fixed, optional=spec.optional or bool(prefix), is_list=spec.is_list)

        args = [replace(plain(spec), key=spec.key) for spec in schema.args]
        args += [plain(spec, "seed.") for spec in schema.outputs]
        if purpose == Purpose.HESSIAN:
            args += [plain(spec, "dot.") for spec in schema.args]
        results = tuple(replace(plain(spec, "d."), like=spec.name) for spec in schema.args)
        name = f"{schema.name}.{'vjp' if purpose == Purpose.GRADIENT else 'hvp'}"
        return Schema(name, tuple(args), schema.attrs, results, named=True)

    def _find(self, purpose: Purpose, dtypes: DTypes) -> Definition:
        if (purpose, dtypes) in self._derived:
            return self._derived[purpose, dtypes]
        if (Purpose.DERIVATIVE, dtypes) in self._derived:
            raise Unavailable(
                ".autodiff() has no tape for a body that mixes precisions, or that an older "
                "jax-ops built"
            )
        raise Unavailable(
            f".autodiff() follows real floats, and not {', '.join(map(str, dtypes))}. For complex "
            "numbers, take the real and the imaginary parts as arrays of their own"
        )

    def _follows(self, call: Call, varies: Sequence[bool]) -> list[bool]:
        """Which results have derivatives. Refuses if an array that needs one has none."""
        packed = self._find(Purpose.DERIVATIVE, call.dtypes).schema
        taken = {spec.name: spec.dtype.resolve({}) for spec in (*packed.args, *packed.results)}
        smooth = [result.spec for result in select(call.smooth, call.results)]
        for spec in (*select(varies, call.specs), *smooth):
            if taken[spec.name].kind != "u":
                why = "which is complex" if taken[spec.name].kind == "c" else "whose dtype is fixed"
                raise Unavailable(f".autodiff() does not follow {spec.name}, {why}")
        return [_is_dual(result.dtype, taken[result.spec.name]) for result in call.results]

    def push(self, call: Call, operands: Arrays, tangents: Gaps) -> Gaps:
        """Forward mode."""
        duals = self._follows(call, [tangent is not None for tangent in tangents])
        derived = self._find(Purpose.DERIVATIVE, call.dtypes)
        specs = {spec.name: spec for spec in (*derived.schema.args, *derived.schema.outputs)}
        arrays = []
        labels = _labels(call, tangents)
        for spec, operand, tangent, label in zip(call.specs, operands, tangents, labels):
            dtype = specs[spec.name].dtype.resolve({})
            if _is_dual(operand.dtype, dtype):
                arrays.append(_pack(operand, tangent, label, dtype))
            else:
                arrays.append(_opaque(operand).astype(dtype))
        results = []
        for result, is_dual in zip(call.results, duals):
            spec = specs[result.spec.name]
            core = result.core + (3,) * is_dual
            results.append(replace(result, spec=spec, core=core, dtype=spec.dtype.resolve({})))
        local = replace(call, op=derived, dtypes=(), results=tuple(results))
        values = primitive.bind(local, arrays)
        return [_unpack(value) if is_dual else None for value, is_dual in zip(values, duals)]

    def pull(
        self,
        call: Call,
        operands: Arrays,
        cotangents: Gaps,
        wanted: Sequence[bool],
        tangents: Gaps | None = None,
    ) -> Gaps:
        """Reverse mode or, with `tangents` of the operands, the tangent of its result."""
        moving = [t is not None for t in tangents or [None] * len(operands)]
        duals = self._follows(call, [a or b for a, b in zip(wanted, moving)])
        derived = self._find(Purpose.GRADIENT if tangents is None else Purpose.HESSIAN, call.dtypes)

        arrays, counts = list(operands), [*call.arg_counts, *call.output_counts]
        for result, cotangent, is_dual in zip(call.results, cotangents, duals):
            if is_dual and cotangent is not None:
                arrays.append(cotangent.astype(result.dtype))
            else:
                shape = (1,) * call.rank + result.core
                arrays.append(jnp.full(shape, result.spec.fill or 0, result.dtype))
        if tangents is not None:
            present, tangent_counts = _whole_arguments(call, moving)
            for operand, tangent in select(present, list(zip(operands, tangents))):
                arrays.append(jnp.zeros_like(operand) if tangent is None else tangent)
            counts += tangent_counts

        due, result_counts = _whole_arguments(call, wanted)
        specs = {spec.like: spec for spec in derived.schema.results}
        results = [
            Result(specs[spec.name], x.shape[call.rank :], x.dtype, k)
            for k, (spec, x) in enumerate(zip(call.specs, operands))
        ]
        local = replace(
            call,
            op=derived,
            dtypes=(),
            arg_counts=tuple(counts),
            output_counts=tuple(result_counts),
            results=tuple(select(due, results)),
            # The ladder has hidden the mapped axes that matter. Along the others, sums save memory.
            mapped=(),
        )
        return spread(due, primitive.bind(local, arrays))

    def original(self, gradient: Call, operands: Arrays, dtypes: DTypes) -> Call:
        """The call that `pull` made `gradient` from."""
        schema, count = self._op.schema, len(self._op.schema.args)
        counts = gradient.arg_counts
        starts = dict(zip((arg.name for arg in schema.args), accumulate(counts, initial=0)))
        seeds = iter(operands[sum(counts[:count]) :])
        results = [
            Result(
                spec, x.shape[gradient.rank :], x.dtype, starts[spec.name] + k if spec.mut else None
            )
            for spec, length in zip(schema.outputs, counts[count:])
            for k, x in enumerate(islice(seeds, length))
        ]
        return replace(
            gradient,
            op=self._op,
            dtypes=dtypes,
            arg_counts=counts[:count],
            output_counts=counts[count:],
            results=tuple(results),
        )


@dataclass
class _Forward(Source):
    rank = Rank.GENERATED
    is_differentiable = False
    autodiff: Autodiff

    def jvp(self, point: Point, tangents: Gaps) -> Gaps:
        return self.autodiff.push(point.call, point.operands, tangents)

    def vjp(self, point: Point, cotangents: Gaps) -> Gaps:
        if _count(point.call, select(point.wanted, point.operands)) > _FEW_PASSES:
            raise Unavailable
        return _forward_passes(self.autodiff, point, cotangents)


@dataclass
class _Tape(Source):
    rank = Rank.GENERATED
    autodiff: Autodiff

    def vjp(self, point: Point, cotangents: Gaps) -> Gaps:
        return self.autodiff.pull(point.call, point.operands, cotangents, point.wanted)

    def jvp(self, point: Point, tangents: Gaps) -> Gaps:
        """This is slower than dual numbers, but has a derivative of its own."""
        call, moving = point.call, [tangent is not None for tangent in tangents]
        batch = call.batch_shape(point.operands)
        # With operands of its own, each item keeps its gradient apart.
        operands = [
            jnp.broadcast_to(x, batch + x.shape[call.rank :]) if moves else x
            for x, moves in zip(point.operands, moving)
        ]
        return _transposed(
            lambda cotangents: self.autodiff.pull(call, operands, cotangents, moving),
            call,
            call.smooth,
            point.results,
            tangents,
        )


@dataclass
class _ManyPasses(Source):
    """Reverse mode where there is no tape, as on a GPU."""

    rank = Rank.GENERATED
    is_differentiable = False
    autodiff: Autodiff

    def vjp(self, point: Point, cotangents: Gaps) -> Gaps:
        if point.call.op.has_reference:
            raise Unavailable
        return _forward_passes(self.autodiff, point, cotangents)


@dataclass
class _SecondOrder(Source):
    """The derivative of g(x, c) = J(x)^T c, which is H dx + g(x, dc).

    H is the Hessian of c . f(x). It is symmetric, so one kernel serves both modes.
    """

    rank = Rank.GENERATED
    autodiff: Autodiff
    dtypes: DTypes

    def jvp(self, point: Point, tangents: Gaps) -> Gaps:
        call = self.autodiff.original(point.call, point.operands, self.dtypes)
        count, due = len(call.specs), self._due(point, call)
        x, seeds = point.operands[:count], point.operands[count:]
        terms = []
        if any(tangent is not None for tangent in tangents[:count]):
            terms.append(self.autodiff.pull(call, x, seeds, due, tangents[:count]))
        if any(tangent is not None for tangent in tangents[count:]):
            terms.append(self.autodiff.pull(call, x, tangents[count:], due))
        return [reduce(jnp.add, parts) for parts in select(due, list(zip(*terms)))]

    def vjp(self, point: Point, cotangents: Gaps) -> Gaps:
        call = self.autodiff.original(point.call, point.operands, self.dtypes)
        count, dots = len(call.specs), spread(self._due(point, call), cotangents)
        x, seeds = point.operands[:count], point.operands[count:]
        by_x = self.autodiff.pull(call, x, seeds, point.wanted[:count], dots)
        if not any(point.wanted[count:]):
            return [*by_x, *[None] * len(seeds)]
        return [*by_x, *self.autodiff.push(call, x, dots)]

    def _due(self, point: Point, call: Call) -> list[bool]:
        sources = {result.source for result in point.call.results}
        return [k in sources for k in range(len(call.specs))]


class _NoThirdOrder(Source):
    rank = Rank.GENERATED
    is_differentiable = False

    def jvp(self, point: Point, tangents: Gaps) -> Gaps:
        raise Unavailable(".autodiff() gives first and second derivatives only")

    def vjp(self, point: Point, cotangents: Gaps) -> Gaps:
        return self.jvp(point, cotangents)


def _whole_arguments(call: Call, chosen: Sequence[bool]) -> tuple[list[bool], list[int]]:
    """Widens a choice of operands to whole lists. Also gives how many each argument then has."""
    names = {spec.name for spec in select(chosen, call.specs)}
    counts = [n * (arg.name in names) for arg, n in zip(call.schema.args, call.arg_counts)]
    return [spec.name in names for spec in call.specs], counts


def _count(call: Call, arrays: Arrays) -> int:
    """The elements that one item has in these arrays."""
    count = sum(prod(x.shape[call.rank :]) for x in arrays)
    if not isinstance(count, int):
        raise Unavailable("one pass for each element needs sizes that are not symbolic")
    return count


def _forward_passes(autodiff: Autodiff, point: Point, cotangents: Gaps) -> Gaps:
    push = partial(autodiff.push, point.call, point.operands)
    return _transposed(push, point.call, point.wanted, point.operands, cotangents)


def _transposed(
    linear: Callable[[Gaps], Gaps], call: Call, varies: Sequence[bool], inputs: Arrays, given: Gaps
) -> Gaps:
    """The transpose of a map from arrays like `inputs`, at `given`, for each item apart."""
    arrays = select(varies, inputs)
    *starts, count = accumulate((_count(call, [x]) for x in arrays), initial=0)
    if count == 0:
        return [None] * len(inputs)

    def unit(x: jax.Array, index: jax.Array) -> jax.Array:
        core = x.shape[call.rank :]
        return _jax.zeros(jax.typeof(x)) + (jnp.arange(prod(core)) == index).reshape(core).astype(
            x.dtype
        )

    def one_pass(index: jax.Array) -> jax.Array:
        column = linear(spread(varies, [unit(x, index - at) for x, at in zip(arrays, starts)]))
        pairs = [
            (y, c.astype(y.dtype)) for y, c in zip(column, given) if y is not None and c is not None
        ]
        # What is given no weight may have a slope that is not finite.
        terms = [jnp.where(c == 0, 0, y * c).sum(range(call.rank, y.ndim)) for y, c in pairs]
        return reduce(jnp.add, terms)

    if count <= _PASSES_AT_ONCE:
        passes = jax.vmap(one_pass)(jnp.arange(count))
    else:
        passes = jax.lax.map(one_pass, jnp.arange(count), batch_size=_PASSES_AT_ONCE)
    parts = jnp.split(jnp.moveaxis(passes, 0, -1), starts[1:], -1)
    shapes = [passes.shape[1:] + x.shape[call.rank :] for x in arrays]
    return spread(varies, list(map(jnp.reshape, parts, shapes)))


def _is_dual(dtype: np.dtype, taken: np.dtype) -> bool:
    return _dtypes.is_inexact(dtype) and taken.kind == "u"


@jax.custom_jvp
def _opaque(x: jax.Array) -> jax.Array:
    """JAX takes a bit cast for a constant, which would make the next order silently zero."""
    return x


@_opaque.defjvp
def _refuse(*_: object) -> NoReturn:
    raise Unavailable("forward mode on dual numbers has no derivative of its own")


def _labels(call: Call, tangents: Gaps) -> list[np.ndarray]:
    """For each operand, the last word of those numbers that vary. Its labels show the bridge which
    of them reach the results. The elements of a small array each have one, and others share one.
    """
    share = _LABELS // max(sum(tangent is not None for tangent in tangents), 1)
    words, used = [], 0
    for tangent in tangents:
        core = () if tangent is None else tangent.shape[call.rank :]
        if not isinstance(prod(core), int) or prod(core) > share:
            core = ()
        bits = (used + np.arange(prod(core))).reshape(core) % _LABELS
        words.append(np.asarray(2 << bits | 1))
        used += 0 if tangent is None else bits.size
    return words


def _pack(
    value: jax.Array, tangent: jax.Array | None, label: np.ndarray, dtype: np.dtype
) -> jax.Array:
    floats = [value, _jax.zeros(jax.typeof(value)) if tangent is None else tangent]
    floats = [_opaque(x).astype(_dtypes.compute(x.dtype)) for x in floats]
    bits = [jax.lax.bitcast_convert_type(x, dtype) for x in floats]
    word = np.expand_dims(label.astype(dtype), tuple(range(value.ndim - label.ndim)))
    return jnp.stack([*bits, (floats[1] != 0).astype(dtype) * word | _ARGUMENT_BIT], axis=-1)


def _unpack(packed: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(packed[..., 1], f"float{8 * packed.dtype.itemsize}")
