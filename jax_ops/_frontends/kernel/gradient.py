"""A loss and its gradient from one kernel, which saves running the forward pass a second time."""

from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._base import _jax
from jax_ops._core.call import Call
from jax_ops._core.definition import Arrays, Gaps, Rank, Source, Unavailable
from jax_ops._core.derivatives.linear import Linear, instantiate, select, spread
from jax_ops._frontends.kernel.program import Program

_MOST_KEPT = 4096  # Elements of the gradient, which is kept until the backward pass.


@dataclass
class GradientAtOnce(Source):
    """For a loop that gives one number, when it is differentiated before any vmap.

    Each item then has a gradient of its own, so keeping it costs no more than the result does. The
    backward pass only scales it. Forward mode still has its own kernel, since the modes differ in
    where they let a NaN through.
    """

    rank = Rank.FORWARD_PASS
    program: Program

    @cached_property
    def _applies(self) -> bool:
        names = {equation.primitive.name for equation in _jax.equations(self.program.jaxpr.jaxpr)}
        smooth = select(self.program.smooth, self.program.outputs)
        is_number = [(y.shape, y.dtype) for y in smooth] in ([((), np.float32)], [((), np.float64)])
        # A custom_vjp need not be linear in its cotangent, and max_steps is for reverse mode alone.
        is_plain = "custom_vjp_call" not in names and not self.program.settings.max_steps
        return is_number and is_plain and not names.isdisjoint(("scan", "while"))

    def instead(self, call: Call, operands: Arrays, tangents: Gaps) -> tuple[Arrays, Gaps]:
        program, wanted = self.program, [tangent is not None for tangent in tangents]
        chosen = select(wanted, operands)
        is_real = all(x.dtype in (np.float32, np.float64) for x in chosen)
        if call.rank or not (is_real and self._applies) or sum(x.size for x in chosen) > _MOST_KEPT:
            raise Unavailable
        values = program.value_and_gradient(wanted)(*operands)
        results, gradients = values[: len(call.results)], values[len(call.results) :]
        types = tuple(map(jax.typeof, select(wanted, tangents)))

        def forward(kept: Arrays, dots: Gaps) -> Gaps:
            return program.jvp(wanted)(*kept[: len(operands)], *instantiate(dots, types))

        def backward(kept: Arrays, cotangents: Gaps) -> Gaps:
            (scale,) = cotangents
            return [
                None if scale is None else jnp.astype(scale, g.dtype) * g
                for g in kept[len(operands) :]
            ]

        outputs = tuple(map(jax.typeof, select(program.smooth, results)))
        linear = Linear(call.schema, types, outputs, (forward,), (backward,))
        return results, spread(
            program.smooth, linear([*operands, *gradients], select(wanted, tangents))
        )
