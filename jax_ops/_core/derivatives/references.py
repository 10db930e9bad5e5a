"""Sources that compute a call in plain JAX: the user's reference, and a recorded body."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jax_ops._base import _dtypes
from jax_ops._core import keys
from jax_ops._core.call import Call, map_axis
from jax_ops._core.definition import Arrays, Gaps, Point, Rank, Source, UserFunction
from jax_ops._core.derivatives.linear import Way, attempt, differentiate, select, spread
from jax_ops._core.recorded.body import draw_kinds
from jax_ops._core.recorded.evaluation import evaluate
from jax_ops._core.view import View


class InJax(Source):
    """JAX differentiates and transposes `evaluate`."""

    evaluates = True

    def jvp(self, point: Point, tangents: Gaps) -> Gaps:
        mask = [tangent is not None for tangent in tangents]
        forward, _ = self._ways(point.call, mask)
        return spread(point.call.smooth, forward(point.operands, select(mask, tangents)))

    def vjp(self, point: Point, cotangents: Gaps) -> Gaps:
        _, backward = self._ways(point.call, list(point.wanted))
        return spread(point.wanted, backward(point.operands, select(point.call.smooth, cotangents)))

    def transpose(self, point: Point, cotangents: Gaps) -> Gaps:
        present = [cotangent is not None for cotangent in cotangents]

        def linear(*xs: jax.Array) -> Gaps:
            operands = spread(point.wanted, xs, point.operands)
            return select(present, self._transposable(point.call, operands))

        with attempt("transposing its reference"):
            transposed = jax.linear_transpose(linear, *select(point.wanted, point.operands))
            return spread(point.wanted, transposed(select(present, cotangents)))

    def _transposable(self, call: Call, operands: Arrays) -> Gaps:
        return self.evaluate(call, operands)

    def _ways(self, call: Call, mask: list[bool]) -> tuple[Way, Way]:
        return differentiate(
            lambda *xs: select(call.smooth, self.evaluate(call, xs)), mask, "its reference"
        )


@dataclass
class Reference(InJax):
    rank = Rank.REFERENCE
    function: UserFunction

    def evaluate(self, call: Call, operands: Arrays) -> Gaps:
        def item(*arrays: jax.Array) -> Gaps:
            view = View(call, arrays)
            values = view.flat_result(self.function(*view.inputs, **call.attrs), "the reference")
            for result, value in zip(call.results, values):
                if not result.spec.saved and (value is None or jnp.shape(value) != result.core):
                    got = "nothing" if value is None else f"shape {jnp.shape(value)}"
                    problem = f"the reference returned {got} for one item of {result.spec.name}"
                    raise ValueError(call.schema.explain(f"{problem}, where {result.core} is due"))
            return values

        def items(rank: int, *arrays: jax.Array) -> Gaps:
            if not rank:
                return item(*arrays)
            return map_axis(lambda *xs: items(rank - 1, *xs), 0, *arrays)

        return _conform(call, operands, items(call.rank, *operands))


@dataclass
class RecordedBody(InJax):
    rank = Rank.RECORDED
    record: Callable[[Call], str]  # An elementwise body's text, for a call's attributes and dtypes.

    def evaluate(self, call: Call, operands: Arrays, plain: bool = False) -> Gaps:
        text = self.record(call)
        numbers = [x for spec, x in zip(call.specs, operands) if not spec.key]
        with jax.numpy_dtype_promotion("standard"):
            dtype = _dtypes.compute(jnp.result_type(*numbers, *(r.dtype for r in call.results)))
        batch = call.batch_shape(operands)
        draws = []
        for spec, key in zip(call.specs, operands):
            if spec.key:
                draws = keys.draw(call, key, batch, draw_kinds(text), dtype)
        values = evaluate(text, [x.astype(dtype) for x in numbers], draws, plain=plain)
        return _conform(call, operands, [jnp.broadcast_to(value, batch) for value in values])

    def _transposable(self, call: Call, operands: Arrays) -> Gaps:
        # The guards against NaN in derivatives are not linear.
        return self.evaluate(call, operands, plain=True)


def _conform(call: Call, operands: Arrays, values: Gaps) -> Gaps:
    return [
        None
        if result.spec.saved
        else call.conform(value, shape, result.dtype, f"the reference's {result.spec.name}", True)
        for result, shape, value in zip(call.results, call.result_shapes(operands), values)
    ]
