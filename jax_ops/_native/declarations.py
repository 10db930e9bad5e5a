"""Turns what a library declares into op definitions."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from jax_ops import _bridge
from jax_ops._base.errors import SchemaError
from jax_ops._core.attrs import Attrs
from jax_ops._core.call import Call
from jax_ops._core.definition import Definition, DTypes, Unavailable
from jax_ops._core.derivatives.references import RecordedBody
from jax_ops._core.derivatives.rules import TransposeRules
from jax_ops._core.results import Items
from jax_ops._native import abi, complex_results, handling, named_rules
from jax_ops._native.abi import Form, Purpose
from jax_ops._native.each_derivatives import Autodiff
from jax_ops._native.elementwise_derivatives import ElementwiseDerivative
from jax_ops._native.kernel import BridgeKernel, cuda_obstacle
from jax_ops._native.registry import Origin
from jax_ops._native.signature import Signature, elementwise_dtypes, storage_key
from jax_ops._schema import Schema, Size, parse, parse_size, storage


def define(origin: Origin, declarations: Sequence[_bridge.Declaration]) -> dict[str, Definition]:
    """The ops of a library that has no sparse arrays."""
    return {name: op for name, (op,) in define_overloads(origin, declarations, False).items()}


def define_overloads(
    origin: Origin, declarations: Sequence[_bridge.Declaration], sparse: bool = True
) -> dict[str, list[Definition]]:
    """The ops of each name. There are several where it is overloaded by storage."""
    builders: dict[str, dict[storage.Key, _Builder]] = {}
    # A bare name refers to an op that any block declares, so those come last.
    for declaration in sorted(declarations, key=lambda d: d.schema.strip().isidentifier()):
        name = declaration.schema.strip()
        if not name.isidentifier():
            schema = parse(declaration.schema, sparse)
            overloads = builders.setdefault(schema.name, {})
            builder = overloads.setdefault(storage.key(schema), _Builder(origin, schema))
            if str(builder.schema) != str(schema):
                problem = f"the library also declares it as {builder.schema}"
                raise SchemaError(schema.explain(problem))
        elif name in builders:
            builder = _overload_for(declaration, builders[name])
        else:
            raise SchemaError(f"{name}: no m.op of the library '{origin.library}' gives its schema")
        builder.kernels[:0] = declaration.kernels
        # A file that both compilers build declares its ops twice, so properties do not add up.
        for key in {key for key, _ in declaration.properties}:
            builder.properties[key] = [v for k, v in declaration.properties if k == key]

    ops = {name: [each.build() for each in group.values()] for name, group in builders.items()}
    for group in builders.values():
        for builder in group.values():
            builder.link(ops)
    return ops


def _overload_for(
    declaration: _bridge.Declaration, overloads: Mapping[storage.Key, "_Builder"]
) -> "_Builder":
    """The op that a bare name stands for, which its kernels' parameters tell."""
    first, *others = overloads.values()
    if not others:
        return first
    keys = {storage_key(k) for k in declaration.kernels if k.purpose != Purpose.SHAPE}
    if len(keys) != 1 or not keys <= overloads.keys():
        problem = "it is overloaded by storage, and its bare name does not tell which op is meant"
        raise SchemaError(first.schema.explain(f"{problem}. Give m.op the whole schema"))
    return overloads[keys.pop()]


class _Builder:
    def __init__(self, origin: Origin, schema: Schema) -> None:
        self.origin, self.schema = origin, schema
        self.kernels: list[_bridge.Kernel] = []
        self.properties: dict[str, list[str]] = defaultdict(list)
        self.op = Definition(schema)
        self.scratch: list[Size] = []

    def build(self) -> Definition:
        op = self.op
        self.scratch = [parse_size(text) for text in self.properties["scratch"]]
        op.deterministic = not self.properties["nondeterministic"]
        op.doc = "\n\n".join(map(inspect.cleandoc, self.properties["doc"]))
        op.parallel = tuple(dict.fromkeys(self.properties["parallel"]))
        for name in op.parallel:
            _check_parallel(self.schema, name)

        # The kernel installed last serves: a hand-written form rather than a generic one, and of
        # one form that of the block linked first, which has the best instruction set.
        for form in Form:
            kernels = [k for k in self.kernels if k.form == form and k.purpose != Purpose.SHAPE]
            if kernels:
                (self._add_elementwise if form == Form.ELEMENTWISE else self._add_typed)(kernels)
        if not op.kernels:
            problem = "it has no kernel. Add .elementwise, .each, .cpu or .cuda"
            raise SchemaError(self.schema.explain(problem))
        shapes = [k for k in self.kernels if k.purpose == Purpose.SHAPE]
        op.shape_functions += [_shape_function(self.schema, kernel) for kernel in shapes]
        return op

    def link(self, ops: Mapping[str, Sequence[Definition]]) -> None:
        def find(method: str, name: str) -> Definition:
            if name not in ops:
                problem = (
                    f"its .{method} rule {name} is none of the library's ops: {', '.join(ops)}"
                )
                raise SchemaError(self.schema.explain(problem))
            return named_rules.overload_for(self.schema, method, ops[name])

        for name in self.properties["jvp"]:
            self.op.add(named_rules.jvp(self.op, find("jvp", name)))
        for name in self.properties["vjp"]:
            self.op.add(named_rules.vjp(self.op, find("vjp", name)))
        for name in self.properties["forward"]:
            self.op.add(named_rules.forward(self.op, find("forward", name)))
        for text in self.properties["transpose"]:
            linear, _, name = text.partition(" ")
            linear = storage.values_of(self.schema, linear)
            rule = named_rules.transpose(self.op, linear, find("transpose", name))
            TransposeRules.extend(self.op, linear, rule)

    def _checked(self, kernel: _bridge.Kernel) -> Signature:
        signature = Signature(self.schema, kernel)
        signature.check(len(self.scratch))
        for name, low, high in signature.limits():
            known = self.op.limits.get(name, (low, high))
            self.op.limits[name] = max(low, known[0]), min(high, known[1])
        return signature

    def _install(
        self,
        op: Definition,
        dtypes: DTypes,
        kernel: _bridge.Kernel,
        slot_dtypes: Sequence[np.dtype],
    ) -> None:
        scratch = self.scratch if kernel.form == Form.EACH else ()
        platform = abi.PLATFORMS[kernel.platform]
        op.kernels[platform, dtypes] = BridgeKernel(
            self.origin, op.schema, dtypes, kernel, slot_dtypes, scratch
        )
        if platform == "cuda":
            op.obstacles[platform] = partial(cuda_obstacle, kernel)

    def _add_typed(self, kernels: Sequence[_bridge.Kernel]) -> None:
        autodiff = Autodiff(self.op)
        for kernel in kernels:
            if ways := Signature(self.schema, kernel).handling():
                self._add_handled(kernel, ways)
                continue
            signature = self._checked(kernel)
            if kernel.purpose == Purpose.VALUE:
                self._install(self.op, signature.served(), kernel, signature.slot_dtypes())
                continue
            purpose = Purpose(kernel.purpose)
            derived, slots = autodiff.declare(purpose, signature.listed, signature.slot_dtypes())
            self._install(derived, (), kernel, slots)
        if self.properties["autodiff"] or any(k.purpose != Purpose.VALUE for k in kernels):
            for source in autodiff.sources():
                self.op.add(source)

    def _add_handled(self, kernel: _bridge.Kernel, ways: Mapping[str, abi.Handling]) -> None:
        inner = _Builder(self.origin, handling.as_taken(self.schema, ways))
        inner.scratch, inner.op.limits = self.scratch, self.op.limits
        signature = inner._checked(kernel)
        inner._install(inner.op, signature.served(), kernel, signature.slot_dtypes())
        for key, lowering in inner.op.kernels.items():
            self.op.kernels[key] = handling.Handled(inner.op, lowering, ways)
        self.op.obstacles |= inner.op.obstacles

    def _add_elementwise(self, kernels: Sequence[_bridge.Kernel]) -> None:
        in_parts = [k for k in kernels if complex_results.gives_parts(self.schema, k)]
        if in_parts:
            inner = _Builder(self.origin, complex_results.split(self.schema))
            inner._add_elementwise(in_parts)
            complex_results.serve(self.op, inner.op)
            kernels = [k for k in kernels if k not in in_parts]
            if not kernels:
                return
        signatures = [self._checked(kernel) for kernel in kernels]
        listed = list(dict.fromkeys(signature.listed[0] for signature in signatures))
        derivative = ElementwiseDerivative(self.schema)
        recorders = {}
        for dtypes, common in elementwise_dtypes(self.schema, listed).items():
            for kernel, signature in zip(kernels, signatures):
                if signature.listed[0] != common:
                    continue
                if kernel.purpose == Purpose.VALUE:
                    self._install(self.op, dtypes, kernel, signature.slot_dtypes())
                elif kernel.purpose == Purpose.EXPRESSION:
                    recorders[dtypes] = kernel
                else:
                    for mode in derivative.modes:
                        slots = mode.slot_dtypes(signature.slot_dtypes()[-1])
                        self._install(mode.definition, dtypes, kernel, slots)
        if derivative.modes[0].definition.kernels:
            self.op.add(derivative)
        if recorders:
            self.op.add(RecordedBody(_expression(self.schema, recorders)))


def _check_parallel(schema: Schema, name: str) -> None:
    def fail(problem: str) -> None:
        raise SchemaError(schema.explain(f'.parallel("{name}") is not possible: {problem}'))

    if not any(dim.name == name for arg in schema.args for dim in arg.dims or ()):
        fail("no argument has that dimension")
    if any(attr.name == name for attr in schema.attrs):
        fail("it is an attribute")
    for spec in (*schema.args, *schema.outputs):
        uses = [dim for dim in spec.dims or () if name in dim.names]
        if uses and spec.part == "shape":
            fail(f"it is a dimension of {spec.name}, which is sparse")
        if len(uses) > 1 or (uses and not uses[0].name):
            fail(f"{spec.name} must have it once, and with no arithmetic")
        if not uses and spec in schema.outputs and not spec.like:
            fail(f"{spec.name} lacks it, and is not a `like` result that could be summed")


def _encode(schema: Schema, attrs: Attrs) -> str:
    return abi.encode_values((attr.kind, attrs[attr.name]) for attr in schema.attrs)


def _trace(schema: Schema, kernel: _bridge.Kernel, attrs: Attrs, named: dict[str, str]) -> Any:
    try:
        return _bridge.trace(kernel, _encode(schema, attrs), named)
    except ValueError as error:
        raise ValueError(schema.explain(str(error))) from None


def _expression(
    schema: Schema, recorders: Mapping[DTypes, _bridge.Kernel]
) -> Callable[[Call], str]:
    @lru_cache(maxsize=64)
    def record(dtypes: DTypes, attrs: Attrs) -> str:
        if dtypes not in recorders:
            raise Unavailable("its body is not recorded for integers")
        return dict(_trace(schema, recorders[dtypes], attrs, {}))["expression"]

    return lambda call: record(call.dtypes, call.attrs)


def _shape_function(schema: Schema, kernel: _bridge.Kernel) -> Callable[..., dict[str, Any]]:
    results = {result.name: result for result in schema.results}

    def function(
        items: Items, attrs: Attrs, sizes: Mapping[str, Any], **functions: int
    ) -> dict[str, Any]:
        named = {f"size {name}": ("int", size) for name, size in sizes.items()}
        named |= {f"function {name}": ("function", at) for name, at in functions.items()}
        named |= {f"attribute {a.name}": (a.kind, attrs[a.name]) for a in schema.attrs}
        for arg, group in zip(schema.args, items):
            named[f"argument {arg.name}"] = ("int", len(group))
            shapes = [x.shape[1:] if arg.part == "shape" else x.shape for x in group]
            named |= {f"array {arg.name}[{k}]": ("int", shape) for k, shape in enumerate(shapes)}
        if not all(isinstance(size, int) for group in items for x in group for size in x.shape):
            raise ValueError(
                schema.explain("its C++ shape function needs concrete core dimensions")
            )
        encoded = {name: abi.encode_values([value]) for name, value in named.items()}

        answers: dict[str, Any] = {}
        for label, numbers in _trace(schema, kernel, attrs, encoded):
            what, _, name = label.partition(" ")
            is_list = name in results and results[name].is_list
            if what == "shape":
                answers[name] = [*(answers.get(name) or []), numbers] if is_list else numbers
            elif what == "size" or (is_list and results[name].dims is not None):
                answers[name] = numbers[0]
            elif numbers[0] == 0:
                answers[name] = [] if is_list else None
        return answers

    return function
