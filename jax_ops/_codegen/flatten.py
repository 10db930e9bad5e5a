"""Turns a jaxpr into a graph."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

import jax
import numpy as np

from jax_ops._base import _jax, jaxprs
from jax_ops._base._jax import Equation
from jax_ops._codegen import (
    complex_numbers,
    compounds,
    failures,
    linear_algebra,
    primitives,
    random_bits,
    windows,
)
from jax_ops._codegen.compounds import Compound
from jax_ops._codegen.graph import Graph, Line, Unsupported, Var
from jax_ops._codegen.loops import plain_while
from jax_ops._codegen.operations import OPERATIONS
from jax_ops._codegen.rewrites import simplify
from jax_ops._codegen.writer import Parts, Writer

MOST_EQUATIONS = 100_000
_MOST_UNROLLED = 64
_COMPLEX = (np.dtype(np.complex64), np.dtype(np.complex128))

_COMPOUNDS = (
    compounds.COMPOUNDS | linear_algebra.COMPOUNDS | random_bits.COMPOUNDS | windows.COMPOUNDS
)
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "composite": "jaxpr",
    "xla_metadata_call": "jaxpr",
    **dict.fromkeys(("call", "closed_call", "eval_jaxpr"), "call_jaxpr"),
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}


@dataclass(frozen=True)
class Flat:
    """The graph takes the jaxpr's arguments, and then the tables.

    A complex argument or result is a real one with a last axis of 2.
    """

    graph: Graph
    tables: list[np.ndarray]


def flatten(jaxpr: _jax.Jaxpr, platform: str) -> Flat:
    """Raises Unsupported for what no kernel can compute."""
    w = _Flattener(platform)
    inputs = []

    def argument(aval: _jax.Aval) -> Parts:
        first, *others = w.parts(aval)
        inputs.append(Var((*first.shape, 2), first.dtype) if others else first)
        return w.unstack(inputs[-1], len(first.shape)) if others else (first,)

    def write() -> list[Var]:
        results = w.run(jaxpr, [argument(var.aval) for var in jaxprs.unpack(jaxpr)[0].invars])
        return [w.stack(parts, len(parts[0].shape)) if parts[1:] else parts[0] for parts in results]

    graph = w.graph([], write)
    simplify(graph)
    used = set(graph.uses())
    tables = {var: array for var, array in w.tables.items() if var in used}
    graph.inputs = [*inputs, *tables]
    return Flat(graph, list(tables.values()))


def branch_for(params: jaxprs.Params, platform: str) -> _jax.Jaxpr | None:
    """The branch that a cond takes, if it chooses by platform."""
    pairs = zip(params["branches"], params.get("branches_platforms") or ())
    return next((branch for branch, names in pairs if names is None or platform in names), None)


def _joined(arrays: Sequence[Parts]) -> list[Var]:
    return list(chain.from_iterable(arrays))


def _as_key(value: object) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return "unhashable", id(value)  # Its jaxpr outlives the flattening.
    return value


class _Flattener(Writer):
    def __init__(self, platform: str) -> None:
        super().__init__()
        self._platform, self._count = platform, 0
        self._traced: dict[Hashable, _jax.Jaxpr] = {}
        self._expanding: list[Hashable] = []

    def run(self, closed: _jax.Jaxpr, arguments: Sequence[Parts]) -> list[Parts]:
        jaxpr, consts = jaxprs.unpack(closed)
        arrays = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(jaxpr.constvars, consts, strict=True):
            if jaxprs.is_tracer(value):
                raise Unsupported("an inner function holds a traced value from outside", self.line)
            arrays[var] = self.constant(value, var.aval)

        def read(atom: _jax.Aval) -> Parts:
            return self.constant(atom.val, atom.aval) if jaxprs.is_literal(atom) else arrays[atom]

        # JAX traces a function of its own once, so the lines there are some earlier caller's.
        line, has_lines = self.line, not self._expanding and not jaxprs.is_from_jax(closed)
        for equation in jaxprs.live_equations(jaxpr):
            self._count += 1
            if self._count > MOST_EQUATIONS:
                advice = "Write its Python loops with lax.scan or lax.fori_loop"
                raise Unsupported(f"it has more than {MOST_EQUATIONS:,} equations. {advice}")
            place = jaxprs.user_line(equation) if has_lines else None
            self.line = Line(*place) if place else line
            if failures.always_raises(equation):
                self._fail(equation, list(map(read, equation.invars)))
                self.line = line
                return [self._zeros(atom.aval) for atom in jaxpr.outvars]
            results = self._equation(equation, list(map(read, equation.invars)))
            arrays.update(zip(equation.outvars, results, strict=True))
        self.line = line
        return list(map(read, jaxpr.outvars))

    def _fail(self, equation: Equation, xs: list[Parts]) -> None:
        """Fails the call where the callback would, and with its words if they can be known."""
        never, known = self.scalar(False, np.dtype(bool)), failures.messages(equation)
        for code, message in enumerate(known):
            differs = [*xs[0], self.scalar(code, xs[0][0].dtype)] if xs else []
            holds = self.new("ne", differs, (), never.dtype) if xs else never
            self.node("check", [holds], [], message=message)
        self.node("check", [never], [], message="a callback of the function raised an error")

    def _zeros(self, aval: _jax.Aval) -> Parts:
        return tuple(self.broadcast(self.scalar(0, v.dtype), v.shape) for v in self.parts(aval))

    def _equation(self, equation: Equation, xs: list[Parts]) -> Sequence[Parts]:
        name, params = equation.primitive.name, equation.params
        if name in CALLS:
            return self.run(params[CALLS[name]], xs)
        if name in ("scan", "while", "cond"):
            return getattr(self, f"_{name}")(equation, xs)
        if equation.effects:
            raise Unsupported(f"{name} has a side effect", self.line)
        if name == "platform_index":  # The cond that it is for names the platforms too.
            return [(self.scalar(0, equation.outvars[0].aval.dtype),)]
        outs = [self.parts(var.aval) for var in equation.outvars]
        if any(len(parts) > 1 for parts in (*xs, *outs)):
            return self._in_parts(equation, xs, outs)
        if name == "scatter" and params["update_jaxpr"] is not None:
            body = self._body(params["update_jaxpr"], [])
            return [tuple(primitives.scatter(None, self, _joined(xs), outs[0], params, [body]))]
        if primitives.has_rule(name, _joined(xs), _joined(outs), params):
            return [(y,) for y in primitives.RULES[name](self, _joined(xs), _joined(outs), params)]
        return self._expand(equation, xs, _COMPOUNDS.get(name))

    def _in_parts(self, equation: Equation, xs: list[Parts], outs: list[Parts]) -> Sequence[Parts]:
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
            return [tuple(primitives.elementwise(ours, self, _joined(pairs), outs[0]))]
        firsts = [x[0] for x in xs], [out[0] for out in outs]
        is_plain = params.get("update_jaxpr") is None or name != "scatter"
        if name in primitives.BY_PARTS and primitives.has_rule(name, *firsts, params) and is_plain:
            results = [self._part(k, equation, xs, outs) for k in range(max(map(len, outs)))]
            return [parts[: len(out)] for parts, out in zip(zip(*results), outs)]
        is_complex = any(
            var.aval.dtype in _COMPLEX for var in (*equation.invars, *equation.outvars)
        )
        special = complex_numbers.COMPOUNDS.get(name) if is_complex else None
        return self._expand(equation, xs, special or _COMPOUNDS.get(name))

    def _part(
        self, k: int, equation: Equation, xs: list[Parts], outs: list[Parts]
    ) -> Sequence[Var]:
        params = dict(equation.params)
        if (fill := params.get("fill_value")) is not None and outs[0][0].dtype.kind == "f":
            params["fill_value"] = (np.real(fill), np.imag(fill))[k]
        inputs, outputs = ([x[min(k, len(x) - 1)] for x in side] for side in (xs, outs))
        return primitives.BY_PARTS[equation.primitive.name](self, inputs, outputs, params)

    def _expand(self, equation: Equation, xs: list[Parts], form: Compound | None) -> list[Parts]:
        """Traces the primitive's form in simpler ones."""
        primitive, params = equation.primitive, equation.params
        types = tuple(
            jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in equation.invars
        )
        key = (primitive, types, *(_as_key(value) for value in params.values()))
        refusal = Unsupported(
            f"the compiler does not know the primitive {primitive.name}", self.line
        )
        if key in self._expanding:
            raise refusal
        if key not in self._traced:
            function = partial(form or jaxprs.plain_form(primitive), **params)
            try:
                with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
                    self._traced[key] = jax.make_jaxpr(lambda *xs: function(*xs))(*types)
            except Exception as error:  # Another library's `impl` may do anything with a tracer.
                raise refusal from error
        given = [(aval.shape, aval.dtype) for aval in self._traced[key].out_avals]
        if given != [(var.aval.shape, var.aval.dtype) for var in equation.outvars]:
            raise refusal
        self._expanding.append(key)
        try:
            return self.run(self._traced[key], xs)
        finally:
            self._expanding.pop()

    def _body(self, closed: _jax.Jaxpr, constants: Sequence[Parts]) -> Graph:
        variables = jaxprs.unpack(closed)[0].invars[len(constants) :]
        inputs = [self.parts(var.aval) for var in variables]
        return self.graph(_joined(inputs), lambda: _joined(self.run(closed, [*constants, *inputs])))

    def _control(
        self, equation: Equation, inputs: Sequence[Parts], bodies: list[Graph], **params: object
    ) -> list[Parts]:
        outs = [self.parts(var.aval) for var in equation.outvars]
        self.node(equation.primitive.name, _joined(inputs), _joined(outs), bodies, **params)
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
            unroll=bool(length <= min(params["unroll"] or length, _MOST_UNROLLED)),
        )

    def _while(self, equation: Equation, xs: list[Parts]) -> list[Parts]:
        params, given = equation.params, iter(xs)
        if params["cond_jaxpr"].out_avals[0].shape:
            return self._expand(equation, xs, plain_while)
        bodies = [
            self._body(params[f"{part}_jaxpr"], list(islice(given, params[f"{part}_nconsts"])))
            for part in ("cond", "body")
        ]
        return self._control(equation, list(given), bodies)

    def _cond(self, equation: Equation, xs: list[Parts]) -> list[Parts]:
        branches = equation.params["branches"]
        if (branch := branch_for(equation.params, self._platform)) is not None:
            return self.run(branch, xs[1:])
        return self._control(equation, xs[:1], [self._body(branch, xs[1:]) for branch in branches])
