"""Writes the kernel that calls a user's function, with each parameter bound by its name."""

import json
import re
from collections.abc import Mapping
from typing import NoReturn

import numpy as np

from jax_ops._base import _dtypes
from jax_ops._base.errors import SchemaError
from jax_ops._frontends.strings import cxx
from jax_ops._frontends.strings.declaration import Declaration, Parameter
from jax_ops._frontends.strings.device import Launch
from jax_ops._frontends.strings.geometry import size_names
from jax_ops._schema import Array, Schema


class Binding:
    def __init__(self, schema: Schema, function: Declaration) -> None:
        self._schema, self._function = schema, function
        # A `mut` argument is reached through its result, which comes later here.
        slots = enumerate((*schema.args, *schema.outputs))
        self._arrays = {spec.name: (k, spec) for k, spec in slots}
        self.sizes = [p.name for p in function.params if p.name in size_names(schema)]
        self._attrs = {attr.name: attr for attr in schema.attrs}
        self._check()
        # The range of each size and int attribute that the function takes.
        self.ranges = {
            param.name: _range(param)
            for param in function.params
            if param.name in self.sizes
            or (param.name in self._attrs and self._attrs[param.name].kind == "int")
        }

    def kernel(self, launch: Launch, variables: Mapping[str, np.dtype]) -> str:
        """The source of a kernel. Its checks count as lines of the user's declaration."""
        function, schema = self._function, self._schema
        types = ", ".join(cxx.type_of(variables[name]) for name in function.template)
        callee = f"::{function.name}<{types}>" if types else f"::{function.name}"
        here = cxx.line_marker(schema, function.line)
        lines = [
            f"{here}{launch.header(' '.join(function.launch_bounds.split()))} {{",
            f"const int64_t jo_item = jo_launch.first{' + blockIdx.z' * launch.stacks_items};",
            f"{here}using JoFunction = decltype(&{callee});",
        ]
        values = []
        for k, param in enumerate(function.params):
            taken = f"jo::detail::Parameter<{k}, JoFunction>"
            bind = self._array if param.name in self._arrays else self._value
            condition, due, value = bind(param, taken, variables)
            message = json.dumps(f"{param.name} must be {due}")
            lines += [
                f"{cxx.line_marker(schema, param.line)}static_assert({condition}, {message});"
            ]
            values.append(value)
        return "\n".join([*lines, f"{here}{callee}({', '.join(values)});", "}\n"])

    def _array(
        self, param: Parameter, taken: str, variables: Mapping[str, np.dtype]
    ) -> tuple[str, str, str]:
        """What must hold of the parameter's type, the same in words, and its value."""
        slot, spec = self._arrays[param.name]
        array = f"jo_launch.call, jo_launch.arrays[{slot}]"
        if spec.key:
            value = f"jo::detail::bind_key({array}, jo_item)"
            return f"jo::detail::is_same<{taken}, jo::Key>", "jo::Key", value
        dtype = spec.dtype.resolve(variables)
        is_input = slot < len(self._schema.args)
        role = "In" if is_input else "Mut" if spec.mut else "Acc" if spec.like else "Out"
        rank = "jo::any_rank" if spec.dims is None else len(spec.dims)
        view = f"jo::{role}<{cxx.type_of(dtype)}, {rank}>"
        pointer = f"{'const ' * is_input}{cxx.type_of(buffer_dtype(spec, dtype))}*"
        shown = f"jo::Optional<{view}>" if spec.optional else view
        condition = f"jo::detail::takes_array<{taken}, {view}>"
        if spec.optional:
            condition += f" && !jo::detail::is_same<{taken}, {view}>"
        value = f"jo::detail::bind_array<{taken}, {view}>({array}, jo_item)"
        return condition, f"{pointer} or {shown}", value

    def _value(
        self, param: Parameter, taken: str, _: Mapping[str, np.dtype]
    ) -> tuple[str, str, str]:
        attr = self._attrs.get(param.name)
        position = [*self._attrs, *self.sizes].index(param.name)
        value = f"jo::detail::Unpack<{taken}>::from(jo_launch.values[{position}])"
        if attr is None or attr.kind == "int":
            low, high = self.ranges[param.name]
            condition = (
                f"jo::detail::is_integer<{taken}> && sizeof({taken}) >= {4 << (high > 2**32)}"
            )
            condition += f" && {taken}(-1) < {taken}(1)" * (low < 0)
            return condition, "an integer of 32 or 64 bits, such as int or int64_t", value
        due = {"float": "float, double", "bool": "bool", "dtype": "jo::DType"}[attr.kind]
        return f"jo::detail::is_any<{taken}, {due}>", due.replace(",", " or"), value

    def _check(self) -> None:
        schema, function = self._schema, self._function
        for spec in (*schema.args, *schema.results):
            if spec.is_list:
                self._fail(f"cannot take {spec.name}, which is a list. Use jo.load with .cuda")
        for attr in schema.attrs:
            if attr.kind == "str" or attr.type != attr.kind:
                self._fail(f"cannot take {attr.name}, which is {attr.type}. Use jo.load with .cuda")
        known = [spec.name for spec in (*schema.args, *schema.results)]
        known += [*self._attrs, *size_names(schema)]
        for name in (name for name in known if known.count(name) > 1):
            self._fail(f"binds by name, but {name} names two things. Rename one in the schema")
        names = [param.name for param in function.params]
        for name in (name for name in names if name not in known):
            self._fail(f"has the parameter {name}, which is none of {', '.join(known)}")
        for spec in schema.outputs:
            if spec.name not in names:
                self._fail(f"has no parameter {spec.name}, so it cannot write that result")
        for name in (name for name in function.template if name not in schema.variables):
            known_variables = ", ".join(schema.variables) or "none"
            self._fail(
                f"has the template parameter {name}, but the dtype variables are {known_variables}"
            )

    def _fail(self, problem: str) -> NoReturn:
        raise SchemaError(self._schema.explain(f"its function {self._function.name} {problem}"))


def buffer_dtype(spec: Array, dtype: np.dtype) -> np.dtype:
    """A `like` result adds up in float32 at least."""
    return _dtypes.compute(dtype) if spec.like else dtype


def _range(param: Parameter) -> tuple[int, int]:
    """Judged by the type's spelling. The kernel asserts that the type holds it."""
    unsigned = re.search(r"unsigned|uint|\bsize_t", param.type)
    bits = 64 if re.search(r"64|\blong\b|\bsize_t|ptrdiff_t", param.type) else 32
    return (0, min(2**bits, 2**63) - 1) if unsigned else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
