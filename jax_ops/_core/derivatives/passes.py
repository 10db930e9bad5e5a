"""Forward passes that run only under differentiation, for an op or for a plain function.

`jax.custom_jvp` would not do. Under `grad(vmap(f))` it differentiates first and batches the result,
and JAX can neither batch the JVP of a custom_vjp nor transpose a batched JVP of a cond. Here both
passes are batched, so transforms reach each in the order in which the user gave them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax
from jax.interpreters import ad, mlir

from jax_ops._base import _jax
from jax_ops._core import primitive
from jax_ops._core.call import Call
from jax_ops._core.definition import Arrays, Gaps, Rank, Unavailable
from jax_ops._core.derivatives.linear import instantiate, with_zeros, without_zeros
from jax_ops._core.derivatives.rules import Rule
from jax_ops._core.view import View

Function = Callable[..., Arrays]
Flags = tuple[bool, ...]


@dataclass(frozen=True)
class Pass:
    """A function of arrays that JAX differentiates in another's stead."""

    function: Function
    gives_value: bool = True  # Otherwise only its tangents are used.
    # If set, `function` returns further arrays after the results, and is not differentiated:
    # `rule(further, tangents)` gives the results' tangents.
    rule: Callable[[Arrays, Gaps], Arrays] | None = None

    def jvp(self, arrays: Arrays, tangents: Gaps, count: int) -> tuple[Arrays, Gaps]:
        """The `count` results, and their tangents."""
        if self.rule:
            values = self.function(*arrays)
            return values[:count], self.rule(values[count:], tangents)
        partly, chosen = restricted(self.function, arrays, [t is not None for t in tangents])
        results, dots = jax.jvp(partly, (chosen,), (list(tangents),))
        return results, without_zeros(dots)


def restricted(
    function: Function, arrays: Arrays, active: Sequence[bool]
) -> tuple[Callable[[Gaps], Arrays], Gaps]:
    """A function of the active arrays alone, and its argument, which has None for the others."""

    def partly(chosen: Gaps) -> Arrays:
        return list(function(*(x if y is None else y for x, y in zip(arrays, chosen))))

    return partly, [x if on else None for x, on in zip(arrays, active)]


class ForwardPass(Rule):
    """An op's forward pass, as `Op.def_forward` describes it."""

    rank = Rank.FORWARD_PASS

    def instead(self, call: Call, operands: Arrays, tangents: Gaps) -> tuple[Arrays, Gaps]:
        def example(call: Call, arrays: Arrays) -> Gaps:
            view, options = View(call, arrays, on_parts=self.on_parts), dict(call.attrs)
            if self.symbolic_zeros:
                options["wanted"] = view.flags(t is not None for t in tangents)
            returned = self.function(*view.inputs, **options)
            if returned is None:
                raise Unavailable
            values = view.flat_result(returned, "its forward pass")
            return [
                None
                if r.spec.saved
                else call.conform(
                    y, shape, r.dtype, f"its forward pass's {r.spec.name}", bool(r.spec.whole)
                )
                for y, r, shape in zip(values, call.results, call.result_shapes(arrays))
            ]

        def run(*arrays: jax.Array) -> Arrays:
            types = primitive.result_types(*map(jax.typeof, arrays), call=call)
            return instantiate(call.per_example(example, arrays), types)

        return Pass(run).jvp(operands, tangents, len(call.results))


@dataclass(frozen=True, eq=False, repr=False)
class Switch:
    """A function of arrays that runs `plain`, but another pass under differentiation."""

    name: str
    plain: Function
    differentiated: Callable[[Flags], Pass]  # Takes which arguments have tangents.
    reach: Callable[[Flags], Flags] | None = None  # The results that some arguments may affect.

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        jaxpr = jax.make_jaxpr(lambda *xs: self.plain(*xs))(*arrays)
        return switch_p.bind(*arrays, jaxpr=jaxpr, switch=self)

    def reached(self, chosen: Flags, count: int) -> Flags:
        return self.reach(chosen) if self.reach else (any(chosen),) * count

    def __repr__(self) -> str:
        return self.name


def _jvp(
    arrays: Arrays, tangents: Arrays, *, jaxpr: _jax.Jaxpr, switch: Switch
) -> tuple[Arrays, Arrays]:
    given, count = without_zeros(tangents), len(jaxpr.out_avals)
    active = tuple(tangent is not None for tangent in given)
    chosen = switch.differentiated(active)
    results, dots = chosen.jvp(arrays, given, count)
    if not chosen.gives_value:
        results = switch_p.bind(*arrays, jaxpr=jaxpr, switch=switch)
    dots = [dot if on else None for dot, on in zip(dots, switch.reached(active, count))]
    return results, with_zeros(dots, results)


def _transpose(
    cotangents: Arrays, *arrays: _jax.MaybeLinear, jaxpr: _jax.Jaxpr, switch: Switch
) -> Gaps:
    linear = tuple(map(ad.is_undefined_primal, arrays))
    origin = [_jax.zeros(x.aval) if on else x for x, on in zip(arrays, linear)]
    chosen = switch.differentiated(linear)
    function = switch.plain if chosen.rule else chosen.function
    _, pull_back = jax.vjp(*restricted(function, origin, linear))
    return pull_back([ad.instantiate_zeros(cotangent) for cotangent in cotangents])[0]


def _batch(
    axis: _jax.Axis,
    arrays: Arrays,
    dims: Sequence[int | None],
    *,
    jaxpr: _jax.Jaxpr,
    switch: Switch,
) -> tuple[Arrays, list[int | None]]:
    reached = switch.reached(tuple(dim is not None for dim in dims), len(jaxpr.out_avals))
    kept = [on or axis.size == 0 for on in reached]

    def squeezed(values: Arrays) -> Arrays:
        return [*(y if on else y[0] for y, on in zip(values, kept)), *values[len(kept) :]]

    def batched(function: Function) -> Function:
        mapped = jax.vmap(function, tuple(dims), spmd_axis_name=axis.spmd_name)
        return lambda *xs: squeezed(mapped(*xs))

    def differentiated(active: Flags) -> Pass:
        inner = switch.differentiated(active)
        outer = replace(inner, function=batched(inner.function))
        if not inner.rule:
            return outer
        axes = 0, [dim if on else None for dim, on in zip(dims, active)]
        rule = jax.vmap(inner.rule, axes, spmd_axis_name=axis.spmd_name)
        return replace(outer, rule=lambda further, dots: squeezed(rule(further, list(dots))))

    results = replace(switch, plain=batched(switch.plain), differentiated=differentiated)(*arrays)
    return results, [0 if on else None for on in kept]


def _run(*arrays: jax.Array, jaxpr: _jax.Jaxpr, switch: Switch) -> Arrays:
    return jax.extend.core.jaxpr_as_fun(jaxpr)(*arrays)


switch_p = _jax.new_primitive("jax_ops_switch", lambda *_, jaxpr, switch: jaxpr.out_avals, "switch")
mlir.register_lowering(switch_p, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[switch_p] = _jvp
ad.primitive_transposes[switch_p] = _transpose
_jax.def_batching(switch_p, _batch)
