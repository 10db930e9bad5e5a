"""Rebuilds in JAX an elementwise body that `jo::Sym` recorded. symbolic.h describes the text.

JAX's own rules would let a NaN from the unused side of a `select` into reverse mode. So a body is
differentiated here, forwards, on its graph, by the rules of dual.h. JAX only ever multiplies
tangents by finished partials, which are graphs again and so give the next order the same way.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jax_ops._core.definition import Unavailable

_HEADER = "jo-expression 1"
_NEWER = "The library that holds this op is newer than this jax_ops: upgrade jax-ops."
_DTYPES = ("float32", "float64", "complex64", "complex128")

# A quotient below this has a denominator near overflow, if not a numerator of about 0.
_VANISHING = 2.0**-64
_SOLVER_STEPS = 3  # So many like steps in a row are taken for a loop.
_SIGN_STEPS = 8  # And so many steps of new lengths, which only signs steer, for a bisection.
_COARSE_TOLERANCE = 2.0**-5
_SERIES_TERMS = 22  # Enough for a Bessel function below 8, in float64.


def _zeta(s: jax.Array, q: jax.Array) -> jax.Array:
    """XLA sums too few terms far below 0, so this reflects as gamma.h does."""
    between_poles = (q < 0) & (q != jnp.floor(q)) & (s == jnp.floor(s)) & (s > 1)
    others = lax.zeta(s, jnp.ceil(q) - q) - lax.zeta(s, 1 - q)
    positive = lax.zeta(s, jnp.where(between_poles, q - jnp.floor(q), q))
    return positive + jnp.where(between_poles, jnp.where(s % 2, -others, others), 0)


def _polygamma(n: jax.Array, x: jax.Array) -> jax.Array:
    factor = jnp.where(n % 2, 1, -1) * jnp.round(lax.exp(lax.lgamma(n + 1)))
    return jnp.where((n > 0) & (n == jnp.floor(n)), factor * _zeta(n + 1, x), lax.polygamma(n, x))


def _i_ratio(n: jax.Array, x: jax.Array) -> jax.Array:
    """exp(-|x|) I_n(x) / x^n, for n >= 1. Derivatives of i1e written with it do not cancel at 0."""
    order = n.astype(np.int32)

    def add_term(k: jax.Array, total: jax.Array) -> jax.Array:
        k = (_SERIES_TERMS - k).astype(x.dtype)
        return 1 + total * x * x / (4 * k * (k + n))

    def raise_order(k: jax.Array, pair: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return pair[1], (pair[0] - 2 * k.astype(x.dtype) * pair[1]) / (x * x)

    series = lax.fori_loop(0, _SERIES_TERMS, add_term, jnp.ones_like(x))
    near = series * lax.exp(-lax.abs(x)) / (2**n * jnp.round(lax.exp(lax.lgamma(n + 1))))
    far = lax.fori_loop(1, order, raise_order, (lax.bessel_i0e(x), lax.bessel_i1e(x) / x))[1]
    return jnp.where(lax.abs(x) < 8, near, far)


_UNARY: dict[str, Callable[..., Any]] = {
    "neg": lax.neg,
    "value_of": lax.stop_gradient,
    "abs": lax.abs,
    "sign": lax.sign,
    "floor": lax.floor,
    "ceil": lax.ceil,
    "trunc": jnp.trunc,
    "round": jnp.round,
    "sqrt": lax.sqrt,
    "rsqrt": lax.rsqrt,
    "cbrt": lax.cbrt,
    "exp": lax.exp,
    "exp2": jnp.exp2,
    "expm1": lax.expm1,
    "log": lax.log,
    "log2": jnp.log2,
    "log10": jnp.log10,
    "log1p": lax.log1p,
    "sin": lax.sin,
    "cos": lax.cos,
    "tan": lax.tan,
    "asin": lax.asin,
    "acos": lax.acos,
    "atan": lax.atan,
    "sinh": lax.sinh,
    "cosh": lax.cosh,
    "tanh": lax.tanh,
    "asinh": lax.asinh,
    "acosh": lax.acosh,
    "atanh": lax.atanh,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "erfinv": lax.erf_inv,
    "lgamma": lax.lgamma,
    "digamma": lax.digamma,
    "i0e": lax.bessel_i0e,
    "i1e": lax.bessel_i1e,
    "sigmoid": jax.nn.sigmoid,
    "softplus": jax.nn.softplus,
    "isnan": jnp.isnan,
    "isinf": jnp.isinf,
    "isfinite": lax.is_finite,
    "signbit": jnp.signbit,
    "not": lax.bitwise_not,
}
_BINARY: dict[str, Callable[..., Any]] = {
    "add": lax.add,
    "sub": lax.sub,
    "mul": lax.mul,
    "div": lax.div,
    "min": lax.min,
    "max": lax.max,
    "copysign": jnp.copysign,
    "hypot": jnp.hypot,
    "pow": lax.pow,
    "atan2": lax.atan2,
    "fmod": lax.rem,
    "polygamma": _polygamma,
    "zeta": _zeta,
    "eq": lax.eq,
    "ne": lax.ne,
    "lt": lax.lt,
    "le": lax.le,
    "gt": lax.gt,
    "ge": lax.ge,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
}
_ARITY = {**dict.fromkeys(_UNARY, 1), **dict.fromkeys(_BINARY, 2), "select": 3}


def _damp(quotient: jax.Array, slope: jax.Array) -> jax.Array:
    """The product, but 0 where a vanishing quotient meets a slope that has overflowed."""
    lost = (lax.abs(quotient) < _VANISHING) & ~lax.is_finite(slope)
    return jnp.where(lost, 0, quotient * slope)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_UNARY,
    **_BINARY,
    "select": jnp.where,
    "damp": _damp,
    "i_ratio": _i_ratio,
}


class UnrecordedError(Unavailable, ValueError):
    """The body has no recording, though its kernels may work."""


class _Node:
    """One value of a body. Arithmetic on nodes adds nodes to their graph."""

    __slots__ = ("args", "detail", "graph", "op")

    def __init__(self, graph: _Graph, op: str, args: tuple[_Node, ...], detail: Any) -> None:
        self.graph, self.op, self.args, self.detail = graph, op, args, detail

    def __call__(self, op: str, *others: _Node | float) -> _Node:
        """Applies an operation to this node and any others: x("sin"), x("pow", 2)."""
        return self.graph.apply(op, self, *others)

    def __neg__(self) -> _Node:
        return self("neg")

    def __add__(self, other: _Node | float) -> _Node:
        return self("add", other)

    def __sub__(self, other: _Node | float) -> _Node:
        return self("sub", other)

    def __rsub__(self, other: float) -> _Node:
        return self.graph.apply("sub", other, self)

    def __mul__(self, other: _Node | float) -> _Node:
        if other is self.graph.one:
            return self
        return self("mul", other)

    def __truediv__(self, other: _Node | float) -> _Node:
        return self("div", other)

    def __rtruediv__(self, other: float) -> _Node:
        return self.graph.apply("div", other, self)


class _Graph:
    """A parsed body. Equal nodes are one object, and each comes after its arguments."""

    def __init__(self, text: str) -> None:
        self.nodes: dict[tuple[Any, ...], _Node] = {}
        self.outputs: list[tuple[_Node, ...]] = []  # One part, or a real and an imaginary one.
        self.draw_kinds: list[str] = []
        self.one = self.constant(1)

        header, *lines = text.splitlines() or [""]
        if header != _HEADER:
            if header.startswith("jo-expression "):
                raise NotImplementedError(f"The recorded body has format {header!r}. {_NEWER}")
            raise ValueError(f"A recorded body starts with {_HEADER!r}, not {header[:40]!r}.")
        values: dict[str, _Node] = {}
        for number, line in enumerate(lines):
            op, _, rest = line.partition(" ")
            if op == "error":
                raise UnrecordedError(f"The body could not be recorded: {rest}.")
            if op == "mixed":
                continue
            try:
                if (node := self._read(op, rest.split(), values)) is not None:
                    values[str(number)] = node
            except (KeyError, ValueError, struct.error):
                raise ValueError(
                    f"Line {number} of the recorded body is malformed: {line!r}. "
                    "Rebuild the library."
                ) from None

    def _read(self, op: str, words: list[str], values: dict[str, _Node]) -> _Node | None:
        if op in _ARITY:
            if len(words) != _ARITY[op]:
                raise ValueError
            return self.apply(op, *(values[word] for word in words))
        if op == "output":
            if len(words) not in (1, 2):
                raise ValueError
            self.outputs.append(tuple(values[word] for word in words))
            return None
        if op not in ("const", "draw", "input", "real", "imag"):
            raise NotImplementedError(f"The body uses the unknown operation {op!r}. {_NEWER}")
        (word,) = words
        if op == "const":
            return self.constant(*struct.unpack(">d", bytes.fromhex(word)))
        if op == "draw":
            self.draw_kinds.append(word)
            return self._intern(op, (), len(self.draw_kinds) - 1)
        if not word.isdigit():
            raise ValueError
        return self._intern(op, (), int(word))

    def _intern(self, op: str, args: tuple[_Node, ...], detail: Any = None) -> _Node:
        key = (op, args, detail)
        if key not in self.nodes:
            self.nodes[key] = _Node(self, op, args, detail)
        return self.nodes[key]

    def constant(self, value: float) -> _Node:
        # Keyed by its bytes, since 0.0 == -0.0 and NaN != NaN.
        return self._intern("const", (), struct.pack("d", value))

    def apply(self, op: str, *args: _Node | float) -> _Node:
        return self._intern(
            op, tuple(a if isinstance(a, _Node) else self.constant(a) for a in args)
        )

    def needed_for(self, roots: Sequence[_Node]) -> list[_Node]:
        """The nodes that the roots depend on, in order. Bodies are too deep for recursion."""
        needed = set(roots)
        for node in reversed(self.nodes.values()):
            if node in needed:
                needed.update(node.args)
        return [node for node in self.nodes.values() if node in needed]


def _unit_sign(x: _Node) -> _Node:
    return x("ge", 0)("select", 1, -1)


def _nonzero(x: _Node) -> _Node:
    return x("eq", 0)("select", 1, x)


# For y = op(*args), the slope of y in each argument, as a function of (y, *args). An operation
# that is neither here nor in _tangent is piecewise constant.
_SLOPES: dict[str, tuple[Callable[..., _Node] | None, ...]] = {
    "mul": (lambda y, a, b: b, lambda y, a, b: a),
    "abs": (lambda y, x: _unit_sign(x),),
    "sqrt": (lambda y, x: 0.5 / y,),
    "rsqrt": (lambda y, x: y * -0.5 * y * y,),
    "cbrt": (lambda y, x: (1 / 3) / (y * y),),
    "exp": (lambda y, x: y,),
    "exp2": (lambda y, x: y * math.log(2),),
    "expm1": (lambda y, x: y + 1,),
    "log": (lambda y, x: 1 / x,),
    "log2": (lambda y, x: math.log2(math.e) / x,),
    "log10": (lambda y, x: math.log10(math.e) / x,),
    "log1p": (lambda y, x: 1 / (x + 1),),
    "sin": (lambda y, x: x("cos"),),
    "cos": (lambda y, x: -x("sin"),),
    "tan": (lambda y, x: y * y + 1,),
    "asin": (lambda y, x: ((1 - x) * (x + 1))("rsqrt"),),
    "acos": (lambda y, x: -((1 - x) * (x + 1))("rsqrt"),),
    "atan": (lambda y, x: 1 / (x * x + 1),),
    "sinh": (lambda y, x: x("cosh"),),
    "cosh": (lambda y, x: x("sinh"),),
    "tanh": (lambda y, x: (1 - y) * (y + 1),),
    "asinh": (lambda y, x: 1 / x("hypot", 1),),
    "acosh": (lambda y, x: (x - 1)("rsqrt") * (x + 1)("rsqrt"),),
    "atanh": (lambda y, x: 1 / ((1 - x) * (x + 1)),),
    "erf": (lambda y, x: (-x * x)("exp") * (2 / math.sqrt(math.pi)),),
    "erfc": (lambda y, x: (-x * x)("exp") * (-2 / math.sqrt(math.pi)),),
    "erfinv": (lambda y, x: (y * y)("exp") * (math.sqrt(math.pi) / 2),),
    "lgamma": (lambda y, x: x("digamma"),),
    "digamma": (lambda y, x: y.graph.apply("zeta", 2, x),),
    "polygamma": (None, lambda y, n, x: (n + 1)("polygamma", x)),
    "zeta": (None, lambda y, s, q: -s * (s + 1)("zeta", q)),
    "i0e": (lambda y, x: x("i1e") - x("sign") * y,),
    "i1e": (lambda y, x: x("i0e") - x("sign") * y - y.graph.apply("i_ratio", 1, x),),
    "i_ratio": (None, lambda y, n, x: x * (n + 1)("i_ratio", x) - x("sign") * y),
    "sigmoid": (lambda y, x: y * (1 - y),),
    "softplus": (lambda y, x: x("sigmoid"),),
    "copysign": (lambda y, a, b: _unit_sign(a) * b("signbit")("select", -1, 1), None),
    "hypot": (lambda y, a, b: a / _nonzero(y), lambda y, a, b: b / _nonzero(y)),
    "pow": (
        # Only at a = 0 is the slope for b = 0 replaced: elsewhere it still varies with b.
        lambda y, a, b: b("eq", 0)("and", a("eq", 0))("select", 0, b * a("pow", b - 1)),
        lambda y, a, b: y * _nonzero(a)("log"),
    ),
    "atan2": (
        lambda y, a, b: b / a("hypot", b) / a("hypot", b),
        lambda y, a, b: -a / a("hypot", b) / a("hypot", b),
    ),
    "fmod": (lambda y, a, b: y.graph.one, lambda y, a, b: ((y - a) / b)("round")),
}


def _sum(*terms: Any) -> Any:
    """Adds the terms that are not None, which stands for a structural zero."""
    total = None
    for term in terms:
        if term is not None:
            total = term if total is None else total + term
    return total


def _tangent(y: _Node, tangents: Sequence[_Node | None]) -> _Node | None:
    """The derivative of a node, from those of its arguments, of which some is not None."""
    if y.op in _SLOPES:
        pairs = zip(_SLOPES[y.op], tangents)
        return _sum(*(slope(y, *y.args) * t for slope, t in pairs if slope and t))
    if y.op == "select":
        return y.args[0]("select", tangents[1] or 0, tangents[2] or 0)
    if y.op == "neg":
        return tangents[0] and -tangents[0]
    if y.op not in ("add", "sub", "div", "damp", "min", "max"):
        return None
    (a, b), (da, db) = y.args, tangents
    if y.op == "add":
        return _sum(da, db)
    if y.op == "sub":
        return _sum(da, db and -db)
    if y.op == "div":
        return _sum(da, db and -y("damp", db)) / b
    if y.op == "damp":
        return _sum(da and da("damp", b), db and a("damp", db))
    wins, loses = ("gt", "lt") if y.op == "max" else ("lt", "gt")
    tie = a("eq", b)("select", _sum(da, db) * 0.5, 0)
    return a(wins, b)("select", da or 0, a(loses, b)("select", db or 0, tie))


def _partials(roots: Sequence[_Node], leaf: _Node) -> list[_Node | None]:
    """The derivative of each root by one leaf, or None where that is structurally zero."""
    tangents: dict[_Node, _Node | None] = {leaf: leaf.graph.one}
    for node in leaf.graph.needed_for(roots):
        of_args = [tangents.get(arg) for arg in node.args]
        if any(of_args):
            tangents[node] = _tangent(node, of_args)
    return [tangents.get(root) for root in roots]


def _is_tolerance(node: _Node, may_be_input: bool = False, levels: int = 2) -> bool:
    """A small constant, as it is or in atol + rtol * |x|. A guard against 0 is smaller still."""
    if node.op == "const":
        return bool(1e-28 <= abs(np.frombuffer(node.detail)[0]) <= _COARSE_TOLERANCE)
    if node.op == "input":
        return may_be_input
    parts = node.args if levels and node.op in ("mul", "add", "max") else ()
    return any(_is_tolerance(part, may_be_input, levels - 1) for part in parts)


def _convergence_tests(graph: _Graph) -> tuple[set[_Node], set[_Node]]:
    """The masks that compare a size with a tolerance, and all those that could stop a solver."""
    sizes: set[_Node] = set()
    sure: set[_Node] = set()
    possible: set[_Node] = set()
    for node in graph.nodes.values():
        op, args = node.op, node.args
        is_size = op in ("abs", "hypot", "sqrt") or (op == "mul" and args[0] is args[1])
        if is_size or (op in ("add", "max", "div") and args[0] in sizes):
            sizes.add(node)
        elif op in ("lt", "le", "gt", "ge"):
            if any(a in sizes and _is_tolerance(b) for a, b in (args, args[::-1])):
                sure.add(node)
            # A test of the value itself, as it left the last choice, is no test of a residual.
            if any(
                a.op != "select" and _is_tolerance(b, a in sizes) for a, b in (args, args[::-1])
            ):
                possible.add(node)
        elif op in ("eq", "ne"):
            possible.add(node)
        elif op in ("not", "and", "or"):
            for tests in (sure, possible):
                if tests.intersection(args):
                    tests.add(node)
    return sure, possible


def _holds_when_converged(graph: _Graph) -> bool:
    """Whether tests for convergence keep a value as it is, several times in a row."""
    sure, possible = _convergence_tests(graph)
    guarded: set[_Node] = set()
    depth: dict[_Node, int] = {}
    for node in graph.nodes.values():
        depth[node] = max((depth[arg] for arg in node.args), default=0)
        if node.op != "select" or node.args[0] not in possible:
            continue
        mask, *sides = node.args
        guarded.add(node)
        if mask in sure:
            holds = any(side in guarded or side.detail == bytes(8) for side in sides)
        else:
            # The other side must be a further step, and not a mere replacement.
            holds = any(
                kept in guarded and step.args and depth[step] >= depth[kept]
                for kept, step in (sides, sides[::-1])
            )
        if holds:
            depth[node] = max(depth[node], depth[mask] + 1)
    return max(depth.values()) >= _SOLVER_STEPS


def _steps_by_signs(graph: _Graph) -> bool:
    """Whether many tests each give a step only its direction, as in x -= sign(r) / 2^k."""

    def terms(node: _Node) -> set[_Node]:
        return set(node.args) if node.op in ("add", "sub", "neg") else {node}

    depth: dict[_Node, int] = {}
    taken: set[frozenset[_Node]] = set()
    for node in graph.nodes.values():
        depth[node] = max((depth[arg] for arg in node.args), default=0)
        signs = [arg for arg in node.args if arg.op == "sign"]
        if node.op == "copysign":
            test, step = node.args[1], {node.args[0]}
        elif node.op == "mul" and signs:
            test, step = signs[0], set(node.args) - {signs[0]}
        elif node.op == "select":
            test, a, b = node.args
            if a in terms(b) or b in terms(a):
                start = {a if a in terms(b) else b}
                step = terms(b if a in start else a) - start or start
            else:
                start = set(a.args[:1] if terms(a) == terms(b) else ())
                step = (terms(a) | terms(b)) - start
            if start.intersection(test.args):  # As in a range reduction.
                continue
        else:
            continue
        if not any(depth[part] for part in step) and frozenset(step) not in taken:
            taken.add(frozenset(step))
            depth[node] = max(depth[node], depth[test] + 1)
    return max(depth.values()) >= _SIGN_STEPS


def _bisects(graph: _Graph) -> bool:
    """Whether tests choose which of two bounds moves to a point between them, several times."""

    def near(node: _Node, levels: int = 4) -> set[_Node]:
        return {node}.union(*(near(arg, levels - 1) for arg in node.args if levels))

    selects = [node.args for node in graph.nodes.values() if node.op == "select"]
    uppers = {(mask, middle): upper for mask, middle, upper in selects}
    steps = sum(
        {lower, uppers.get((mask, middle))} <= near(middle) - {middle}
        for mask, lower, middle in selects
        if lower.op == "select"
    )
    return steps >= _SOLVER_STEPS


def _refuse_solvers(graph: _Graph) -> None:
    """The steps of these reach the solution's value, but need not reach its derivative."""
    if _holds_when_converged(graph) or _bisects(graph) or _steps_by_signs(graph):
        raise Unavailable(
            "its body is a solver that comparisons stop or steer, and the derivative of those "
            "steps is not that of the solution. Give it its exact rule, with jo::with_slopes"
        )


def require_plain_steps(text: str) -> None:
    """Raises Unavailable unless running the body on dual numbers gives its derivative."""
    if "\nmixed " in text:
        raise Unavailable("its body branches on any() or all(), which other elements decide")
    choices = sum(text.count(f"\n{op} ") for op in ("select", "sign", "copysign"))
    if choices >= _SOLVER_STEPS and "\nerror " not in text:
        _refuse_solvers(_Graph(text))


def _run(roots: Sequence[_Node], leaves: dict[_Node, jax.Array], zero: jax.Array) -> list[Any]:
    """Computes the roots, each with the shape, dtype and sharding of `zero`."""
    values: dict[_Node, Any] = dict(leaves)
    for node in roots[0].graph.needed_for(roots):
        if node.op == "const":
            with np.errstate(over="ignore"):
                values[node] = np.frombuffer(node.detail)[0].astype(zero.dtype)
        elif node.args:
            values[node] = _FUNCTIONS[node.op](*(values[arg] for arg in node.args))
    return [_like(values[root], zero) for root in roots]


def _like(x: Any, zero: jax.Array) -> jax.Array:
    x = jnp.asarray(x, zero.dtype)
    # Unlike adding the zero, a select keeps the sign of -0.0.
    return x if jax.typeof(x) == jax.typeof(zero) else jnp.where(True, x, zero)


def _run_differentiably(
    roots: Sequence[_Node], leaves: dict[_Node, jax.Array], zero: jax.Array
) -> list[Any]:
    """As _run, with derivatives of every order taken on the graph."""
    names = list(leaves)

    @jax.custom_jvp
    def body(arrays: list[jax.Array], zero: jax.Array) -> list[jax.Array]:
        return _run(roots, dict(zip(names, arrays)), zero)

    def jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        arrays, zero = primals
        _refuse_solvers(roots[0].graph)
        columns = [
            (_partials(roots, leaf), tangent)
            for leaf, tangent in zip(names, tangents[0])
            if not isinstance(tangent, SymbolicZero)
        ]
        wanted = list(dict.fromkeys([*roots, *(p for ps, _ in columns for p in ps if p)]))
        values = dict(zip(wanted, _run_differentiably(wanted, dict(zip(names, arrays)), zero)))
        sums = [
            _sum(*(values[p] * tangent for ps, tangent in columns if (p := ps[i])))
            for i in range(len(roots))
        ]
        nothing = SymbolicZero(jax.typeof(zero).to_tangent_aval())
        return [values[root] for root in roots], [nothing if s is None else s for s in sums]

    body.defjvp(jvp, symbolic_zeros=True)
    return body(list(leaves.values()), zero)


def _leaf_value(leaf: _Node, inputs: Sequence[jax.Array], draws: Sequence[jax.Array]) -> jax.Array:
    if leaf.op == "draw":
        return lax.stop_gradient(draws[leaf.detail])
    if leaf.detail >= len(inputs):
        raise ValueError(f"The body reads input {leaf.detail}, but got {len(inputs)} inputs.")
    x = inputs[leaf.detail]
    if leaf.op == "input":
        if jnp.iscomplexobj(x):
            raise TypeError(f"The body was recorded for real inputs, but got {x.dtype}.")
        return x
    return jnp.real(x) if leaf.op == "real" else jnp.imag(x)


def draw_kinds(text: str) -> list[str]:
    """The kind of each random draw that a recorded body makes, in order."""
    return _Graph(text).draw_kinds


def evaluate(
    text: str,
    inputs: Sequence[jax.Array],
    draws: Sequence[jax.Array] = (),
    *,
    plain: bool = False,
) -> list[jax.Array]:
    """Runs a recorded body. Its outputs have the inputs' dtype and broadcast shape.

    `draws` holds one array for each of `draw_kinds(text)`. With `plain`, JAX sees bare primitives
    and applies its own rules, so that `jax.linear_transpose` works on a linear body.
    """
    graph = _Graph(text)
    if len(draws) != len(graph.draw_kinds):
        raise ValueError(f"The body makes {len(graph.draw_kinds)} draws, but got {len(draws)}.")
    inputs, draws = [jnp.asarray(x) for x in inputs], [jnp.asarray(x) for x in draws]
    dtypes = sorted({x.dtype.name for x in inputs or draws})
    if len(dtypes) != 1 or dtypes[0] not in _DTYPES:
        raise TypeError(f"A body needs inputs of one dtype out of {_DTYPES}, but got {dtypes}.")
    dtype = np.dtype(dtypes[0])
    if dtype.kind != "c" and any(len(parts) == 2 for parts in graph.outputs):
        raise TypeError(f"The body has a complex output, but its inputs are {dtype}.")
    roots = [part for parts in graph.outputs for part in parts]
    if not roots:
        return []

    # Complex values are split and joined out here, so JAX's conventions for them apply unchanged.
    zero = _sum(*(jnp.zeros_like(x, np.finfo(dtype).dtype) for x in (*inputs, *draws)))
    leaves = {
        node: _like(_leaf_value(node, inputs, draws), zero)
        for node in graph.needed_for(roots)
        if not node.args and node.op != "const"
    }
    values = iter((_run if plain else _run_differentiably)(roots, leaves, zero))
    return [
        lax.complex(next(values), next(values)) if len(parts) == 2 else next(values).astype(dtype)
        for parts in graph.outputs
    ]
