"""Runs a jaxpr that cannot be one kernel, with a kernel for each of its regions that gains."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax

from jax_ops import _compiler
from jax_ops._base import _jax, control_flow, jaxprs
from jax_ops._base.jaxprs import Equation
from jax_ops._compiler import Unsupported
from jax_ops._core.definition import Arrays
from jax_ops._frontends.kernel.regions import LOOPS, Barriers, compiled, counts_for, is_kernel
from jax_ops._frontends.kernel.settings import Settings
from jax_ops._frontends.kernel.tracing import item_type, plainly


@dataclass(eq=False)
class _Value:
    aval: _jax.Aval
    array: Any = None  # A JAX array, once it is known.
    is_constant: bool = False


@dataclass(eq=False)
class _Step:
    equation: Equation
    inputs: list[_Value]
    outputs: list[_Value]


class Around:
    """It counts the `kernels` that it has met or made."""

    def __init__(self, settings: Settings) -> None:
        self._settings = replace(settings, is_asked_for=False, is_alone=False)
        self._barriers = Barriers(settings)
        self.kernels = 0

    def __call__(self, jaxpr: _jax.Jaxpr, *operands: jax.Array) -> list[jax.Array]:
        steps: list[_Step] = []

        def constant(array: jax.Array, aval: _jax.Aval) -> _Value:
            return _Value(aval, array, not jaxprs.is_tracer(array))

        def record(equation: Equation, xs: list[_Value]) -> Sequence[_Value]:
            if (body := jaxprs.inlined_body(equation.primitive.name, equation.params)) is not None:
                return jaxprs.walk(body, xs, record, constant)
            steps.append(_Step(equation, xs, [_Value(y.aval) for y in equation.outvars]))
            return steps[-1].outputs

        results = jaxprs.walk(jaxpr, [_Value(jax.typeof(x), x) for x in operands], record, constant)
        readers: dict[_Value, set[_Step | None]] = {y: {None} for y in results}
        for step in steps:
            for x in step.inputs:
                readers.setdefault(x, set()).add(step)
        groups = _compiler.in_order(
            steps, lambda s: bool(self._barriers(s.equation)), lambda s: s.equation
        )
        for group, is_region in groups:
            if not (is_region and self._as_kernel(group, readers)):
                for step in group:
                    is_loop = step.equation.primitive.name in LOOPS and len(group) > 1
                    if not (is_loop and self._as_kernel([step], readers)):
                        self._run(step)
        return [y.array for y in results]

    def _as_kernel(self, group: list[_Step], readers: dict[_Value, set[_Step | None]]) -> bool:
        inside, made = set(group), {y for step in group for y in step.outputs}
        inputs = list(
            {x: None for step in group for x in step.inputs if x not in made and not x.is_constant}
        )
        outputs = [y for step in group for y in step.outputs if readers.get(y, inside) - inside]

        def function(*arrays: jax.Array) -> Arrays:
            known = dict(zip(inputs, arrays))
            for step in group:
                operands = [known.get(x, x.array) for x in step.inputs]
                known.update(zip(step.outputs, jaxprs.bind(step.equation, operands)))
            return [known[y] for y in outputs]

        try:
            with plainly():
                jaxpr = jax.make_jaxpr(function)(*(item_type(x.aval) for x in inputs))
            bound = compiled(self._settings, jaxpr, counts_for(_jax.equations(jaxpr), None))
        except Unsupported:
            return False
        for y, array in zip(outputs, bound(*(x.array for x in inputs))):
            y.array = array
        self.kernels += 1
        return True

    def _run(self, step: _Step) -> None:
        equation, operands = step.equation, [x.array for x in step.inputs]
        self.kernels += is_kernel(equation)
        name = equation.primitive.name
        if bodies := () if name.startswith("custom_") else jaxprs.bodies(name, equation.params):
            arrays = control_flow.rebuild(
                equation, operands, [partial(self, body) for body in bodies]
            )
        else:
            arrays = jaxprs.bind(equation, operands)
        for y, array in zip(step.outputs, arrays):
            y.array = jaxprs.like(array, y.aval)
