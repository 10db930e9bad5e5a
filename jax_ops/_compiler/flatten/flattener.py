"""Turns a jaxpr into a flow."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress, islice
from typing import Any, ClassVar

import jax
import numpy as np

from jax_ops._base import _jax, control_flow, jaxprs
from jax_ops._base._jax import Equation
from jax_ops._compiler import thresholds
from jax_ops._compiler.flatten import rules
from jax_ops._compiler.flatten.compounds import Compound
from jax_ops._compiler.flatten.primitives import CONTEXTS, NO_FACTS, PRIMITIVES, Facts
from jax_ops._compiler.flatten.writer import Parts, Writer
from jax_ops._compiler.operations import OPERATIONS
from jax_ops._compiler.refusals import Line, TooLarge, Unsupported
from jax_ops._compiler.target import Target
from jax_ops._compiler.tensor import dependence, linearity
from jax_ops._compiler.tensor.flow import Flow, Tensor
from jax_ops._compiler.tensor.prune import prune

# For a primitive that is in no table, a function that computes it from others, given the target's
# platform. It takes the operands and the parameters. It may raise Unsupported.
Expander = Callable[[Equation, str], Compound]

_COMPLEX = (np.dtype(np.complex64), np.dtype(np.complex128))
_BOOL = np.dtype(bool)


@dataclass(frozen=True)
class Flattened:
    """The flow takes the jaxpr's arguments, and then the tables.

    A complex argument or result is a real one with a last axis of 2.
    """

    flow: Flow
    tables: list[np.ndarray]

    def is_linear(self, first: int, end: int) -> bool:
        """In the arguments of this range."""
        return linearity.is_linear(self.flow, self.flow.inputs[first:end])

    def all_depend_on(self, chosen: Sequence[bool]) -> bool:
        """Whether each result is made from one of these arguments."""
        return dependence.downstream(self.flow, compress(self.flow.inputs, chosen)).issuperset(
            self.flow.outputs
        )


def flatten(jaxpr: _jax.Jaxpr, target: Target, expander: Expander) -> Flattened:
    """Raises Unsupported for what no kernel can compute."""
    flattener = Flattener(target, expander)
    flow = prune(flattener.whole(jaxpr))
    for instruction in flow.walk():
        if instruction.kind == "refused":
            raise instruction.params["reason"]
    return flattener.with_tables(flow)


def _joined(arrays: Sequence[Parts]) -> list[Tensor]:
    return list(chain.from_iterable(arrays))


def _as_key(value: object) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return "unhashable", id(value)  # Its jaxpr outlives the flattening.
    return type(value), value


class Flattener(Writer):
    """What it cannot compile becomes an instruction `refused`, which matters only if it is live."""

    primitives: ClassVar[dict[str, Facts]] = PRIMITIVES

    def __init__(self, target: Target, expander: Expander) -> None:
        super().__init__()
        self._target, self._expander, self._count = target, expander, 0
        self._traced: dict[Hashable, _jax.Jaxpr] = {}
        self._expanding: list[tuple[Any, ...]] = []
        self._contexts: set[object] = set()  # Those that are known to be honoured.
        self._unreached: set[Tensor] = set()  # The results of a check that always fails.

    def whole(self, jaxpr: _jax.Jaxpr) -> Flow:
        inputs = []

        def argument(aval: _jax.Aval) -> Parts:
            first, *others = self.parts(aval)
            inputs.append(Tensor((*first.shape, 2), first.dtype) if others else first)
            return self.unstack(inputs[-1], len(first.shape)) if others else (first,)

        def write() -> list[Tensor]:
            arguments = [argument(var.aval) for var in jaxprs.unpack(jaxpr)[0].invars]
            results = self.run(jaxpr, arguments)
            return [self.stack(y, len(y[0].shape)) if y[1:] else y[0] for y in results]

        flow = self.flow([], write)
        flow.inputs = inputs
        return flow

    def with_tables(self, flow: Flow) -> Flattened:
        used = set(flow.uses())
        tables = {x: array for x, array in self.tables.items() if x in used}
        inputs = [*flow.inputs, *tables]
        return Flattened(Flow(inputs, flow.instructions, flow.outputs), list(tables.values()))

    def run(self, jaxpr: _jax.Jaxpr, arguments: Sequence[Parts]) -> list[Parts]:
        # JAX traces a function of its own once, so the lines there are some earlier caller's.
        line, has_lines = self.line, not self._expanding and not jaxprs.is_from_jax(jaxpr)

        def visit(equation: Equation, xs: list[Parts]) -> Sequence[Parts]:
            self._count += 1
            if self._count > self._target.largest_kernel:
                raise TooLarge(f"it has more than {self._target.largest_kernel:,} equations")
            place = jaxprs.user_line(equation) if has_lines else None
            self.line = Line(*place) if place else line
            return self._equation(equation, xs)

        results = jaxprs.walk(jaxpr, arguments, visit, self._held)
        self.line = line
        return results

    def _held(self, value: object, aval: _jax.Aval) -> Parts:
        if jaxprs.is_tracer(value):
            raise Unsupported("an inner function holds a traced value from outside", self.line)
        return self.constant(value, aval)

    def _equation(self, equation: Equation, xs: list[Parts]) -> Sequence[Parts]:
        name, params = equation.primitive.name, equation.params
        facts = self.primitives.get(name, NO_FACTS)
        if reason := self._unhonoured(equation, facts):
            return self._refuse(equation, xs, reason)
        if name == "jax_ops_refused":
            return self._refuse(equation, xs, params["reason"])
        if facts.is_call:
            return self.run(jaxprs.body_of(params), xs)
        if name in _WITH_BODIES:
            return _WITH_BODIES[name](self, equation, xs)
        if equation.effects:
            raise Unsupported(jaxprs.effect(equation), self.line)
        outs = [self.parts(var.aval) for var in equation.outvars]
        if name == "jax_ops_check":
            return self._check(equation, xs, outs)
        if any(len(parts) > 1 for parts in (*xs, *outs)):
            return self._in_parts(equation, facts, xs, outs)
        if name == "scatter" and params["update_jaxpr"] is not None:
            body = self._body(params["update_jaxpr"], [])
            return [tuple(rules.scatter(None, self, _joined(xs), outs[0], params, [body]))]
        if facts.rule and facts.applies(_joined(xs), _joined(outs), params):
            return [(y,) for y in facts.rule(self, _joined(xs), _joined(outs), params)]
        return self._expand(equation, xs, facts.compound)

    def _unhonoured(self, equation: Equation, facts: Facts) -> str | None:
        name = equation.primitive.name
        if facts.refusal:
            return facts.refusal
        if equation.ctx not in self._contexts:
            contexts = jaxprs.contexts(equation)
            if unknown := [key for key in contexts.keys() - CONTEXTS if contexts[key]]:
                return f"the compiler does not know the setting {min(unknown)}, which {name} has"
            self._contexts.add(equation.ctx)
        if facts is not NO_FACTS and (param := facts.unhonoured(equation.params)):
            return f"the compiler does not honour {param}={equation.params[param]!r:.60} of {name}"
        return None

    def _refuse(self, equation: Equation, xs: list[Parts], reason: str) -> list[Parts]:
        if equation.effects:
            raise Unsupported(reason, self.line)
        outs = [self.parts(var.aval) for var in equation.outvars]
        if after := [x for x in _joined(xs) if x in self._unreached]:
            zeros = [self.broadcast(self.scalar(0, y.dtype), y.shape) for y in _joined(outs)]
            inputs = [self.scalar(True, _BOOL), after[0], *zeros]
            outputs = [Tensor(after[0].shape, after[0].dtype), *_joined(outs)]
            self.add("check", inputs, outputs, message="")
        else:
            self.add("refused", _joined(xs), _joined(outs), reason=Unsupported(reason, self.line))
        return outs

    def _check(self, equation: Equation, xs: list[Parts], outs: list[Parts]) -> list[Parts]:
        if equation.params["message"] is None:
            return xs[1:]
        self.add("check", _joined(xs), _joined(outs), message=equation.params["message"])
        holds = equation.invars[0]
        if jaxprs.is_literal(holds) and not holds.val:
            self._unreached.update(_joined(outs))
        return outs

    def _in_parts(
        self, equation: Equation, facts: Facts, xs: list[Parts], outs: list[Parts]
    ) -> Sequence[Parts]:
        """An equation that has a complex or key array."""
        name, params, shape = equation.primitive.name, equation.params, outs[0][0].shape
        if name in ("real", "imag"):
            return [(xs[0][name == "imag"],)]
        if name == "complex":
            return [tuple(self.broadcast(x, shape) for x in _joined(xs))]
        if name == "random_wrap":
            return [self.unstack(xs[0][0], len(shape))]
        if name == "random_unwrap":
            return [(self.stack(xs[0], len(shape) - 1),)]
        if name == "abs" or f"complex_{name}" in OPERATIONS:
            zero = self.scalar(0, xs[0][0].dtype)
            pairs = [x if x[1:] else (*x, zero) for x in xs]  # An exponent may be an integer.
            ours = "hypot" if name == "abs" else f"complex_{name}"
            return [tuple(rules.elementwise(ours, self, _joined(pairs), outs[0]))]
        is_plain = name != "scatter" or params["update_jaxpr"] is None
        firsts = [x[0] for x in xs], [out[0] for out in outs]
        if facts.by_parts and is_plain and facts.applies(*firsts, params):
            results = [self._part(k, equation, xs, outs) for k in range(max(map(len, outs)))]
            return [parts[: len(out)] for parts, out in zip(zip(*results), outs)]
        variables = (*equation.invars, *equation.outvars)
        is_complex = any(var.aval.dtype in _COMPLEX for var in variables)
        return self._expand(equation, xs, (is_complex and facts.on_complex) or facts.compound)

    def _part(
        self, k: int, equation: Equation, xs: list[Parts], outs: list[Parts]
    ) -> Sequence[Tensor]:
        params, rule = dict(equation.params), self.primitives[equation.primitive.name].rule
        assert rule
        if (fill := params.get("fill_value")) is not None and outs[0][0].is_float:
            params["fill_value"] = (np.real(fill), np.imag(fill))[k]
        inputs, outputs = ([x[min(k, len(x) - 1)] for x in side] for side in (xs, outs))
        return rule(self, inputs, outputs, params)

    def _expand(self, equation: Equation, xs: list[Parts], form: Compound | None) -> list[Parts]:
        """Flattens the primitive's form in simpler ones."""
        name, params = equation.primitive.name, equation.params
        types = tuple(jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars)
        if form and all(0 in y.aval.shape for y in equation.outvars):
            outs = [self.parts(y.aval) for y in equation.outvars]
            for y in _joined(outs):
                self.add("empty", [], [y])
            return outs
        key = (equation.primitive, equation.ctx, types, *map(_as_key, params.values()))
        if key in self._expanding:
            return self._refuse(equation, xs, f"the compiler does not know the primitive {name}")
        if key not in self._traced:
            try:
                function = partial(
                    form or self._expander(equation, self._target.platform), **params
                )
                self._traced[key] = _trace(function, types, equation)
            except Unsupported as reason:
                return self._refuse(equation, xs, str(reason))
            except Exception as error:  # Another library's `impl` may do anything with a tracer.
                cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:120]}"
                return self._refuse(equation, xs, f"{name} has no form in JAX code ({cause})")
        given = [(aval.shape, aval.dtype) for aval in self._traced[key].out_avals]
        if given != [(y.aval.shape, y.aval.dtype) for y in equation.outvars]:
            return self._refuse(equation, xs, f"the form of {name} in JAX code gives other types")
        self._expanding.append(key)
        try:
            return self.run(self._traced[key], xs)
        finally:
            self._expanding.pop()

    def _body(self, closed: _jax.Jaxpr, constants: Sequence[Parts]) -> Flow:
        variables = jaxprs.unpack(closed)[0].invars[len(constants) :]
        inputs = [self.parts(var.aval) for var in variables]
        return self.flow(_joined(inputs), lambda: _joined(self.run(closed, [*constants, *inputs])))

    def _control(
        self, equation: Equation, inputs: Sequence[Parts], bodies: list[Flow], **params: object
    ) -> list[Parts]:
        outs = [self.parts(var.aval) for var in equation.outvars]
        kind = equation.primitive.name.removeprefix("jax_ops_")
        self.add(kind, _joined(inputs), _joined(outs), bodies, **params)
        return outs

    def _scan(self, equation: Equation, xs: list[Parts]) -> list[Parts]:
        params, (constants, carried) = equation.params, jaxprs.scan_counts(equation.params)
        if jax.export.is_symbolic_dim(length := params["length"]):
            raise Unsupported("a loop's length is symbolic", self.line)
        return self._control(
            equation,
            xs[constants:],
            [self._body(params["jaxpr"], xs[:constants])],
            length=int(length),
            reverse=bool(params["reverse"]),
            carried=len(_joined(xs[constants : constants + carried])),
            unroll=bool(length <= min(params["unroll"] or length, thresholds.UNROLLED_ON_REQUEST)),
        )

    def _while(self, equation: Equation, xs: list[Parts]) -> list[Parts]:
        params, given = equation.params, iter(xs)
        if params["cond_jaxpr"].out_avals[0].shape:
            return self._expand(equation, xs, _while_any)
        bodies = [
            self._body(params[f"{part}_jaxpr"], list(islice(given, params[f"{part}_nconsts"])))
            for part in ("cond", "body")
        ]
        # The only compounds with a while loop of their own are Jacobi's.
        is_jacobi = any(key[0].name in ("eigh", "svd") for key in self._expanding)
        usual = {"steps": thresholds.JACOBI_SWEEPS} if is_jacobi else {}
        return self._control(equation, list(given), bodies, **usual)

    def _cond(self, equation: Equation, xs: list[Parts]) -> list[Parts]:
        branches = equation.params["branches"]
        for branch, platforms in zip(branches, equation.params.get("branches_platforms") or ()):
            if platforms is None or self._target.platform in platforms:
                return self.run(branch, xs[1:])
        return self._control(equation, xs[:1], [self._body(branch, xs[1:]) for branch in branches])

    def _map(self, equation: Equation, xs: list[Parts]) -> list[Parts]:
        jaxpr, mapped, summed = (equation.params[key] for key in ("jaxpr", "mapped", "summed"))
        items = [self.parts(aval) if on else x for aval, x, on in zip(jaxpr.in_avals, xs, mapped)]
        inputs = _joined([item for item, on in zip(items, mapped) if on])
        # An item's jaxpr is the user's code, even within the form of a primitive.
        around, self._expanding = self._expanding, []
        body = self.flow(inputs, lambda: _joined(self.run(jaxpr, items)))
        self._expanding = around
        results = zip(jaxpr.out_avals, summed)
        folds = tuple("add" if adds else None for y, adds in results for _ in self.parts(y))
        rows = [x for x, on in zip(xs, mapped) if on]
        return self._control(equation, rows, [body], length=equation.params["length"], folds=folds)


_WITH_BODIES = {
    "scan": Flattener._scan,
    "while": Flattener._while,
    "cond": Flattener._cond,
    "jax_ops_map": Flattener._map,
}


def _trace(
    function: Compound, types: Sequence[jax.ShapeDtypeStruct], equation: Equation
) -> _jax.Jaxpr:
    with (
        equation.ctx.manager,
        _jax.off_mesh(),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        return jax.make_jaxpr(lambda *xs: function(*xs))(*types)


def _while_any(*operands: jax.Array, **params: _jax.Jaxpr) -> list[jax.Array]:
    test, body = (jaxprs.as_function(params[key]) for key in ("cond_jaxpr", "body_jaxpr"))
    return control_flow.while_loop(params, operands, test, body)
