"""Derivative rules that are other ops of a library, wired to their op by the names in the schemas.

A rule's argument is an input `x` of the op, a result `y`, or a (co)tangent `dx` or `dy`. It returns
the (co)tangents that it computes. Those of a sparse array have its structure.
"""

from collections.abc import Mapping, Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp

from jax_ops._base.errors import SchemaError
from jax_ops._core import primitive
from jax_ops._core.attrs import Attrs
from jax_ops._core.definition import Definition, Rank, Unavailable
from jax_ops._core.derivatives.passes import ForwardPass
from jax_ops._core.derivatives.rules import JvpRule, Rule, VjpRule
from jax_ops._core.storage import Value
from jax_ops._schema import NO_DEFAULT, Array, Schema


class _Wiring:
    """The rule takes the (co)tangents of `given`, and computes those of `computed`."""

    def __init__(
        self,
        schema: Schema,
        rule: Definition,
        method: str,
        primals: Sequence[Array],
        given: Sequence[Array],
        computed: Sequence[Array],
    ) -> None:
        self.schema, self.rule, self.method = schema, rule, method
        values = {spec.name for spec in primals}
        self.structure = _structure(primals, given)
        given, computed = (
            [s for s in group if not _is_structure(s)] for group in (given, computed)
        )
        dots = {f"d{spec.name}": spec.name for spec in given if f"d{spec.name}" not in values}
        for arg in rule.schema.args:
            if arg.name not in (*values, *dots, *self.structure):
                self._fail(
                    f"takes {arg.name}, which is none of {', '.join([*sorted(values), *dots])}"
                )
        self.dots = {arg.name: dots[arg.name] for arg in rule.schema.args if arg.name in dots}

        targets = {f"d{spec.name}": spec.name for spec in computed}
        results = [result for result in rule.schema.outputs if not result.saved]
        if made := [result.name for result in results if result.part == "shape"]:
            self._fail(f"makes a new structure for {made[0]}. Declare it `like` the sparse array")
        if len(results) == len(computed) == 1:
            targets = {results[0].name: computed[0].name}
        for result in results:
            if result.name not in targets:
                self._fail(f"returns {result.name}, but must name its results {', '.join(targets)}")
        self.targets = {result.name: targets[result.name] for result in results}

        attrs = {attr.name for attr in schema.attrs}
        for attr in rule.schema.attrs:
            if attr.name not in attrs and attr.default is NO_DEFAULT:
                self._fail(f"needs the attribute {attr.name}, which {schema.name} does not have")

    def _fail(self, problem: str) -> NoReturn:
        text = f"its .{self.method} rule {self.rule.schema} {problem}"
        raise SchemaError(self.schema.explain(text))

    def require(self, name: str, verb: str) -> None:
        if name not in (self.dots if verb == "take" else self.targets).values():
            raise Unavailable(f"its rule {self.rule.schema.name} does not {verb} d{name}")

    def run(
        self,
        values: Mapping[str, Value],
        dots: Mapping[str, Value],
        shapes: Mapping[str, Value],
        attrs: Mapping[str, Value],
    ) -> dict[str, Value]:
        """Returns what the rule computes, by the name of the array that it belongs to."""
        for name, dot in dots.items():
            if jax.tree.leaves(dot):
                self.require(name, "take")
        args = []
        for arg in self.rule.schema.args:
            if arg.name not in self.dots:
                args.append(values[self.structure.get(arg.name, arg.name)])
                continue
            name = self.dots[arg.name]
            dot = dots[name]
            if not arg.optional:
                dot = jax.tree.map(_or_zeros, dot, shapes[name], is_leaf=lambda x: x is None)
            args.append(dot)
        if self.schema.is_random or any(result.like for result in self.schema.results):
            args = self._with_every_item(values, args)
        shared = {a.name: attrs[a.name] for a in self.rule.schema.attrs if a.name in attrs}
        call, results = primitive.apply(self.rule, args, Attrs(self.rule, shared))
        pairs = zip(self.rule.schema.outputs, call.grouped(results))
        return {self.targets[spec.name]: value for spec, value in pairs if not spec.saved}

    def _with_every_item(self, values: Mapping[str, Value], args: list[Value]) -> list[Value]:
        """Sums and random bits depend on the batch, which a rule that skips an input may lack."""

        def leading(specs: Sequence[Array], arrays: Sequence[Value]) -> tuple[Value, ...]:
            pairs = ((s, x) for s, tree in zip(specs, arrays) for x in jax.tree.leaves(tree))
            shapes = [x.shape[: x.ndim - len(s.dims)] for s, x in pairs if s.dims is not None]
            return jnp.broadcast_shapes(*shapes)

        batch = leading(self.schema.args, [values[arg.name] for arg in self.schema.args])
        if leading(self.rule.schema.args, args) == batch:
            return args

        def spread(x: jax.Array) -> jax.Array:
            return jnp.broadcast_to(x, (*batch, *x.shape[len(batch) :]))

        pairs = zip(self.rule.schema.args, args)
        return [jax.tree.map(spread, x) if s.name in self.dots else x for s, x in pairs]


def _is_structure(spec: Array) -> bool:
    return spec.part not in (None, "data")


def _structure(primals: Sequence[Array], given: Sequence[Array]) -> dict[str, str]:
    """Where to find the indices of (co)tangents and `like` results, which have none."""
    found = {}
    for spec in (*primals, *given):
        if spec.part != "data" or not spec.whole:
            continue
        name, owner = spec.whole.name, spec.whole.like or spec.whole.name
        for part in filter(_is_structure, primals):
            if part.whole and part.whole.name == owner:
                for prefix in ("", "d")[: 1 + (spec in given)]:
                    found[prefix + name + part.name.removeprefix(owner)] = part.name
    return {name: at for name, at in found.items() if all(name != p.name for p in primals)}


def overload_for(schema: Schema, method: str, rules: Sequence[Definition]) -> Definition:
    """The overload of a rule that takes each array in the storage that the op has it in."""
    if len(rules) == 1:
        return rules[0]
    arrays = (*schema.declared.args, *schema.declared.results)
    kinds = {d + a.name: a.storage and a.storage.kind for d in ("d", "") for a in arrays}
    for rule in rules:
        args = rule.schema.declared.args
        if all(kinds.get(arg.name) == (arg.storage and arg.storage.kind) for arg in args):
            return rule
    problem = f"no overload of its .{method} rule {rules[0].schema.name} has its arrays' storage"
    raise SchemaError(schema.explain(problem))


def _or_zeros(dot: Value, like: Value) -> Value:
    return jnp.zeros_like(like) if dot is None and like is not None else dot


def _by_name(specs: Sequence[Array], values: Sequence[Value]) -> dict[str, Value]:
    return dict(zip((spec.name for spec in specs), values))


def forward(op: Definition, other: Definition) -> ForwardPass:
    def face(schema: Schema) -> tuple[object, ...]:
        args = [(arg.name, arg.type) for arg in schema.args]
        return args, [(a.name, a.type) for a in schema.attrs], [y.type for y in schema.public]

    if face(op.schema) != face(other.schema) or other is op:
        problem = (
            f"its .forward op {other.schema} must be another op with the same arguments, "
            "attributes and results, and may add only saved results"
        )
        raise SchemaError(op.schema.explain(problem))

    def function(*inputs: object, **attrs: object) -> object:
        # A rule that the op is given itself comes first.
        if any(source.rank == Rank.RULE for source in op.sources):
            return None
        call, results = primitive.apply(other, inputs, Attrs(other, attrs))
        return tuple(
            y for spec, y in zip(other.schema.outputs, call.grouped(results)) if not spec.saved
        )

    return ForwardPass(function, on_parts=True)


def jvp(op: Definition, rule: Definition) -> JvpRule:
    schema, public = op.schema, op.schema.public
    wiring = _Wiring(schema, rule, "jvp", (*schema.args, *schema.outputs), schema.args, public)

    def function(inputs: Value, outputs: Value, tangents: Value, /, **attrs: Value) -> Value:
        primals, results = _by_name(schema.args, inputs), _by_name(schema.outputs, outputs)
        for spec in public:
            if any(
                jnp.issubdtype(y.dtype, jnp.inexact) for y in jax.tree.leaves(results[spec.name])
            ):
                wiring.require(spec.name, "return")
        found = wiring.run({**results, **primals}, _by_name(schema.args, tangents), primals, attrs)
        return tuple(found.get(spec.name) for spec in public)

    return JvpRule(function, symbolic_zeros=True, on_parts=True)


def vjp(op: Definition, rule: Definition) -> VjpRule:
    schema, public = op.schema, op.schema.public
    wiring = _Wiring(schema, rule, "vjp", (*schema.args, *schema.outputs), public, schema.args)

    def function(
        inputs: Value, outputs: Value, cotangents: Value, /, *, wanted: Value, **attrs: Value
    ) -> Value:
        primals, results = _by_name(schema.args, inputs), _by_name(schema.outputs, outputs)
        for name, flags in _by_name(schema.args, wanted).items():
            if any(jax.tree.leaves(flags)):
                wiring.require(name, "return")
        found = wiring.run({**results, **primals}, _by_name(public, cotangents), results, attrs)
        return tuple(found.get(arg.name) for arg in schema.args)

    return VjpRule(function, symbolic_zeros=True, on_parts=True)


def transpose(op: Definition, linear: str, rule: Definition) -> Rule:
    schema, public = op.schema, op.schema.public
    own = [arg for arg in schema.args if arg.name == linear]
    if not own:
        raise SchemaError(schema.explain(f".transpose names {linear}, which is no argument"))
    wiring = _Wiring(schema, rule, "transpose", schema.args, public, own)

    def function(inputs: Value, cotangents: Value, /, **attrs: Value) -> Value:
        primals, dots = _by_name(schema.args, inputs), _by_name(public, cotangents)
        # A rule may take the linear argument for its shape. It then gets zeros.
        primals[linear] = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), primals[linear])
        return wiring.run(primals, dots, dots, attrs)[linear]

    return Rule(function, on_parts=True)
