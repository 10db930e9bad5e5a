"""Flattens a jaxpr as release 0.1.0 did, and hashes the flow."""

import hashlib
import inspect
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._base import _dtypes, _jax, jaxprs
from jax_ops._base.jaxprs import Equation
from jax_ops._compiler.derivatives.reversible import MOST_STEPS
from jax_ops._compiler.flatten import compounds, linear_algebra, rules, scans, sorting
from jax_ops._compiler.flatten.flattener import Flattened, Flattener
from jax_ops._compiler.flatten.primitives import PRIMITIVES, Facts
from jax_ops._compiler.flatten.writer import Parts
from jax_ops._compiler.format2.rewrites import simplify
from jax_ops._compiler.target import Target
from jax_ops._compiler.tensor.flow import Flow, Tensor

_BOOL = np.dtype(bool)


def _cumsum(x: Array, *, axis: int, reverse: bool) -> Array:
    size, block = x.shape[axis], 256
    if size <= 4 * block or not _dtypes.is_inexact(x.dtype):
        return scans.in_turn(lax.add, x, axis=axis, reverse=reverse)
    rows = jnp.moveaxis(x, axis, 0).astype(_dtypes.compute(x.dtype))[:: -1 if reverse else 1]
    blocks = jnp.pad(rows, [(0, -size % block)] + [(0, 0)] * (x.ndim - 1))
    within = lax.cumsum(blocks.reshape(-1, block, *rows.shape[1:]), 1)
    before = jnp.concatenate([jnp.zeros_like(within[:1, -1]), lax.cumsum(within[:-1, -1])])
    totals = (within + before[:, None]).reshape(blocks.shape)[:size][:: -1 if reverse else 1]
    return jnp.moveaxis(totals, 0, axis).astype(x.dtype)


def _reduce_precision(x: Array, *, exponent_bits: int, mantissa_bits: int) -> Array:
    info = jnp.finfo(x.dtype)
    if exponent_bits >= info.nexp and mantissa_bits >= info.nmant:
        return x
    return compounds.reduce_precision(x, exponent_bits=exponent_bits, mantissa_bits=mantissa_bits)


_COMPOUNDS: dict[str, compounds.Compound] = {
    "cholesky": linear_algebra.on_matrices(linear_algebra.cholesky),
    "cumlogsumexp": partial(scans.in_turn, jnp.logaddexp),
    "cumprod": partial(scans.in_turn, lax.mul),
    "cumsum": _cumsum,
    "lu": linear_algebra.on_matrices(linear_algebra.lu),
    "reduce_precision": _reduce_precision,
    "sort": partial(sorting.sort, order_of=sorting.order_in_place),
    "top_k": partial(sorting.top_by_sorting, order_of=sorting.order_in_place),
    "triangular_solve": linear_algebra.triangular_solve,
}


class _Raised(Exception):
    """A callback has failed the call, so the rest of its jaxpr was left out."""


class _Flattener(Flattener):
    primitives: ClassVar[dict[str, Facts]] = {
        **PRIMITIVES,
        **{name: replace(PRIMITIVES[name], compound=form) for name, form in _COMPOUNDS.items()},
        "optimization_barrier": replace(PRIMITIVES["optimization_barrier"], rule=rules.unchanged),
    }

    def run(self, jaxpr: _jax.Jaxpr, arguments: Sequence[Parts]) -> list[Parts]:
        try:
            return super().run(jaxpr, arguments)
        except _Raised:
            results = (self.parts(y.aval) for y in jaxprs.unpack(jaxpr)[0].outvars)
            return [
                tuple(self.broadcast(self.scalar(0, y.dtype), y.shape) for y in parts)
                for parts in results
            ]

    def _equation(self, equation: Equation, xs: list[Parts]) -> Sequence[Parts]:
        if equation.primitive.name == "jax_ops_check":
            default = (
                f"a while loop that is differentiated took more than max_steps={MOST_STEPS} steps"
            )
            self.add("check", xs[0], [], message=equation.params["message"] or default)
            return xs[1:]
        if equation.primitive.name != "pure_callback":
            return super()._equation(equation, xs)
        # The release called the callback for its messages. Those of equinox.error_if are known.
        held = inspect.getclosurevars(equation.params["callback"].callback_func).nonlocals
        never = self.scalar(False, _BOOL)
        for code, message in enumerate(held.get("msgs", [])[:32]):
            differs = self.new("ne", [*xs[0], self.scalar(code, xs[0][0].dtype)], (), _BOOL)
            self.add("check", [differs], [], message=message.partition("\n\n")[0][:400])
        self.add("check", [never], [], message="a callback of the function raised an error")
        raise _Raised


def flattened(jaxpr: _jax.Jaxpr, target: Target) -> Flattened:
    flattener = _Flattener(target, lambda equation, _: jaxprs.plain_form(equation.primitive))
    with _jax.off_mesh():
        flow = flattener.whole(jaxpr)
    simplify(flow)
    return flattener.with_tables(flow)


def digest(whole: Flow) -> str:
    numbers: dict[Tensor, int] = {}
    state = hashlib.sha256()

    def add(label: str, tensors: list[Tensor]) -> None:
        rows = [(numbers.setdefault(x, len(numbers)), x.shape, x.dtype.name) for x in tensors]
        state.update(f"{label}{rows}".encode())

    def visit(flow: Flow) -> None:
        add("inputs", flow.inputs)
        for each in flow.instructions:
            params = repr(each.params).replace("Reading(", "Axis(")
            if each.kind == "constant":
                params = repr(each.params["value"].tobytes())
            add(each.kind + params, each.inputs + each.outputs)
            for body in each.bodies:
                visit(body)
        add("outputs", flow.outputs)

    visit(whole)
    return state.hexdigest()
