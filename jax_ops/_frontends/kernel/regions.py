"""Chooses the parts of a function that become kernels, for jo.kernel and optimize_for alike."""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial

import jax

from jax_ops import _compiler
from jax_ops._base import _jax, jaxprs
from jax_ops._base.jaxprs import Equation
from jax_ops._compiler import Unsupported
from jax_ops._core.derivatives.linear import derivative_p
from jax_ops._core.primitive import call_p
from jax_ops._frontends.kernel import callees, expansions
from jax_ops._frontends.kernel.binding import Bound, bind, check_rules
from jax_ops._frontends.kernel.native import MANY
from jax_ops._frontends.kernel.settings import Settings
from jax_ops._frontends.kernel.targets import default_platform, require_compiler, target_of
from jax_ops._frontends.kernel.tracing import item_type, plainly, policy

LOOPS = ("scan", "while")


class NoGain(Unsupported):
    """It could be compiled, but XLA is expected to do as well."""


def compiled(
    settings: Settings, jaxpr: _jax.Jaxpr, counts: Sequence[int], is_map: bool = False
) -> Bound:
    """The kernel of a jaxpr, if it is expected to win on any of these numbers of items.

    Raises Unsupported with the reason if not. With `is_map`, a vmap maps all its arguments.
    """
    platform, has_while = default_platform(), jaxprs.has_primitive(jaxpr, "while")
    # Only an item's own while loop has reverse mode, and only an item's own is free of its
    # neighbours'.
    is_needed = has_while and not settings.is_for_jit
    equations = list(_jax.equations(jaxpr))
    if effects := [each for each in equations if each.effects]:
        raise Unsupported(jaxprs.effect(effects[-1]))
    if not is_needed:
        if reason := next(
            filter(None, (_stays_outside(settings, each) for each in equations)), None
        ):
            raise Unsupported(reason)
        has_layers = (
            is_map
            and settings.is_for_jit
            and any(_compiler.is_layer(each, counts[0]) for each in equations)
        )
        if has_layers and not jaxprs.has_primitive(jaxpr, *LOOPS):
            raise NoGain("it has layers, which are better off in jax_ops.nn")
        if not _compiler.is_worth_a_look(time_in_xla(jaxpr, counts[0])):
            raise NoGain("it has too little work to repay a call and a build")
    try:
        bound = bind(settings, jaxpr)
    except (TypeError, ValueError) as error:
        raise Unsupported(f"it cannot be traced apart from its mesh: {error}") from None
    check_rules(bound.item)
    if not bound.item.inputs or not bound.item.outputs:
        raise NoGain("it has no arguments or no results")
    if is_needed:
        return bound
    require_compiler(platform)
    emitter, count = bound.item.emitter, len(jaxpr.in_avals)
    mapped = [k < count or not is_map for k in range(len(bound.item.inputs))]
    emitter.flattened(platform)
    for items in counts:
        if not (
            objection := emitter.objection(
                platform, emitter.batch_of(mapped, items), may_insist=False
            )
        ):
            return bound
    raise NoGain(objection or "")


def _stays_outside(settings: Settings, equation: Equation) -> str | None:
    """Why not to take it into a kernel that nobody asked for, even if it compiles."""
    name = equation.primitive.name
    if equation.effects:
        return jaxprs.effect(equation)
    if name == "rng_uniform":
        return f"{name} has a side effect"
    if jaxprs.places_arrays(equation):
        return f"{name} places an array"
    if settings.is_for_jit and _compiler.picks_signs(equation):
        return f"a kernel's {name} may pick other signs than LAPACK, so only jo.kernel compiles it"
    try:
        for var in (*equation.invars, *equation.outvars):
            _compiler.check_type(var.aval)
    except Unsupported as reason:
        return str(reason)
    if equation.primitive is call_p and not expansions.generated(equation):
        return callees.unasked_objection(equation)
    return _compiler.large_product(equation)


def time_in_xla(jaxpr: _jax.Jaxpr, items: int = 1) -> float:
    """Raises Unsupported."""
    target = target_of(default_platform())
    for equation in _jax.equations(jaxpr):
        for var in equation.outvars:
            _compiler.check_type(var.aval)
    with policy(None):
        mapped = [True] * len(jaxpr.in_avals)
        return _compiler.xla_time(
            jaxpr, mapped, items, target, partial(expansions.own_time, target)
        )


def time_of(kernel: Equation) -> float:
    with policy(None):
        return expansions.own_time(target_of(default_platform()), kernel, 1) or 0


def is_kernel(equation: Equation) -> bool:
    return equation.primitive in (call_p, derivative_p)


def may_be_generated(equation: Equation) -> bool:
    return equation.primitive is derivative_p or bool(expansions.generated(equation))


def is_of_maps(jaxpr: _jax.Jaxpr) -> bool:
    """Whether most of its time is in batches of kernels. Raises Unsupported."""

    def calls(body: _jax.Jaxpr) -> list[jaxprs.Equation]:
        inner = (jaxprs.inlined_body(e.primitive.name, e.params) for e in body.eqns)
        return [
            *filter(is_kernel, body.eqns),
            *(e for each in inner if each is not None for e in calls(each)),
        ]

    found = calls(jaxpr)
    has_batch = any(each.params["call"].rank for each in found if "call" in each.params)
    return has_batch and 2 * sum(map(time_of, found)) > time_in_xla(jaxpr)


class Barriers:
    """Tells why an equation stays outside any region. It serves one trace."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._known: dict[Hashable, str | None] = {}

    def __call__(self, equation: Equation) -> str | None:
        if is_kernel(equation):
            return "it is a kernel already"
        return next(filter(None, map(self._of_one, jaxprs.nested(equation))), None)

    def _of_one(self, equation: Equation) -> str | None:
        if (
            (reason := _stays_outside(self._settings, equation))
            or _compiler.is_simple(equation)
            or may_be_generated(equation)
        ):
            return reason
        avals = [x.aval for x in equation.invars]
        key = (equation.primitive, *avals, *map(id, equation.params.values()))
        if key not in self._known:
            self._known[key] = _refusal(equation)
        return self._known[key]


def _refusal(equation: Equation) -> str | None:
    if equation.primitive.name == "pure_callback":  # After one that raises, any other may follow.
        return None
    try:
        with plainly():
            jaxpr = jax.make_jaxpr(lambda *xs: jaxprs.bind(equation, xs))(
                *(item_type(x.aval) for x in equation.invars)
            )
            _compiler.flatten(jaxpr, target_of(default_platform()), expansions.expander)
    except Unsupported as reason:
        return str(reason)
    return None


def counts_for(equations: Iterator[Equation], items: int | None) -> list[int]:
    """The numbers of items to try. Where that is not known, a vmap may yet make a batch of a loop
    or of small linear algebra, and the call's lowering then decides."""
    gains = any(
        each.primitive.name in LOOPS or _compiler.is_slow_in_batches(each) for each in equations
    )
    return [items] if items else [MANY, 1] if gains else [1]
