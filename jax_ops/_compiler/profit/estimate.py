"""The one estimate of whether a kernel beats XLA."""

from dataclasses import dataclass

from jax_ops._base import _jax, jaxprs
from jax_ops._base.jaxprs import Equation
from jax_ops._compiler import thresholds
from jax_ops._compiler.flatten.primitives import facts_of
from jax_ops._compiler.gpu.plans import GpuPlan
from jax_ops._compiler.pipeline import plan
from jax_ops._compiler.profit.xla import OwnTime, copy_time, product_sizes, xla_time
from jax_ops._compiler.refusals import Line
from jax_ops._compiler.rewrite.schedules import choose
from jax_ops._compiler.rewrite.share import share
from jax_ops._compiler.target import Target
from jax_ops._compiler.tensor.description import Description
from jax_ops._compiler.tensor.prune import prune


@dataclass(frozen=True)
class Estimate:
    """Costs of one call."""

    kernel: float
    call: float  # The part of that which any kernel with so many arrays takes.
    xla: float
    product: str | None  # Describes a product that XLA is faster at, if there is one.

    @property
    def is_tiny(self) -> bool:
        return self.kernel < self.call + thresholds.LEAST_GAIN

    def objection(self, is_asked_for: bool) -> str | None:
        """Why XLA should run it. What nobody asked for must also repay its build, and any doubt."""
        margin, least = (1, 0) if is_asked_for else (thresholds.MARGIN, thresholds.LEAST_GAIN)
        if self.product and self.xla < thresholds.BESIDE_A_PRODUCT * self.kernel:
            return self.product
        if margin * self.kernel + least < self.xla:
            return None
        if self.is_tiny:
            return "it has too little work to repay a call" + " and a build" * (not is_asked_for)
        return "XLA is expected to be about as fast"


def is_worth_a_look(xla: float) -> bool:
    """Whether any kernel could repay its build, in place of what takes XLA so long."""
    return xla > thresholds.LEAST_GAIN + thresholds.MARGIN * thresholds.CALL


def estimate(
    jaxpr: _jax.Jaxpr, description: Description, target: Target, items: int, own: OwnTime
) -> Estimate:
    flow, convention = description.flow, description.convention
    mapped = [not is_shared for is_shared in convention.shared[: len(jaxpr.in_avals)]]
    call = (
        target.dispatch
        + thresholds.CALL
        + thresholds.CALL_PER_ARRAY * (len(flow.inputs) + len(flow.outputs))
    )
    products = filter(None, (large_product(each, items) for each in _jax.equations(jaxpr)))
    if target.is_gpu:
        found = plan(description, target, items)
        assert isinstance(found, GpuPlan)
        time = found.time
    else:
        time = choose(prune(share(flow)), convention, target, items).time
    return Estimate(
        call + time + copy_time(jaxpr, items, target),
        call,
        xla_time(jaxpr, mapped, items, target, own),
        next(products, None),
    )


def large_product(equation: Equation, items: int = 1) -> str | None:
    """Describes it, if it is a product or a factorisation that a library would block for the
    caches."""
    name = equation.primitive.name
    if facts_of(equation).in_xla == "library" and name != "tridiagonal_solve":
        shape = list(equation.invars[0].aval.shape)
        is_large = min(shape[-2:]) > thresholds.LARGE_FACTORISATION
        return f"LAPACK is faster at its {name} of {shape}{_place(equation)}" if is_large else None
    if name not in jaxprs.PRODUCTS:
        return None
    left, right, out = (x.aval for x in (*equation.invars[:2], *equation.outvars))
    if equation.primitive.name == "dot_general":
        _, rows, columns, terms = product_sizes(equation)
        is_reused = min(max(rows, items), max(columns, items), terms) >= thresholds.LARGE_SIDE
        matrix = max(rows, columns) * terms
        is_large = (
            rows * columns * terms >= thresholds.LARGE_PRODUCT or matrix >= thresholds.LARGE_MATRIX
        )
        is_large = (is_large and is_reused) or matrix >= thresholds.STREAMED_MATRIX
    else:
        is_large = out.size * right.size / max(*right.shape, 1) >= thresholds.LARGE_CONVOLUTION
    shapes = f"{list(left.shape)} and {list(right.shape)}"
    return f"XLA is faster at its product of {shapes}{_place(equation)}" if is_large else None


def is_layer(equation: Equation, items: int = 1) -> bool:
    """Whether it is a product of the kind that the layers of jax_ops.nn are tuned for."""
    if equation.primitive.name != "dot_general" or equation.outvars[0].aval.dtype.itemsize > 4:
        return False
    _, rows, columns, terms = product_sizes(equation)
    is_wide = min(min(rows, columns) * items, max(rows, columns), terms) >= thresholds.SHORTEST_ROW
    return is_wide or max(rows, columns) * terms >= thresholds.LARGE_MATRIX


def _place(equation: Equation) -> str:
    place = jaxprs.user_line(equation)
    return f", at {Line(*place)}" if place else ""
