"""The public face of an op."""

import inspect
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import TypeVar, overload

import jax

from jax_ops._base import _jax
from jax_ops._core import arguments, primitive, storage
from jax_ops._core.attrs import Attrs
from jax_ops._core.definition import Definition, UserFunction
from jax_ops._core.derivatives.passes import ForwardPass
from jax_ops._core.derivatives.references import Reference
from jax_ops._core.derivatives.rules import JvpRule, Rule, TransposeRules, VjpRule
from jax_ops._core.pickling import Remake
from jax_ops._core.results import Items
from jax_ops._core.storage import Value
from jax_ops._schema import NO_DEFAULT, Schema

Function = TypeVar("Function", bound=UserFunction)
Added = list[tuple[str, UserFunction, dict[str, object]]]  # Calls of the def_* methods.

# Values of these types are told apart by their repr, even 1, 1.0 and True, or 0.0 and -0.0.
_PLAIN = frozenset((bool, int, float, str, type(None)))
_CACHED_ATTRS = 256


class Op:
    """A JAX primitive with a schema. Call it with arrays, and give attributes by keyword.

        y = swish(x, beta=2.0)

    Ops come from `jax_ops.load` and its siblings. Rules must be added before the first call.
    """

    __module__ = "jax_ops"

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._schema = schema = definition.schema.declared
        self._arg_names = frozenset(arg.name for arg in schema.args)
        # An eager call costs one lookup here, and then what a jitted function's call does.
        self._by_repr: dict[str, Callable[..., Value]] = {}
        self._by_attrs = lru_cache(_CACHED_ATTRS)(partial(_caller, definition))
        definition.as_result  # noqa: B018  (A stored program may need its type before any call.)
        self._remake: Remake | None = None
        self._added: Added = []
        self.__name__ = self.__qualname__ = schema.name
        self.__doc__ = f"{schema}\n\n{definition.doc}".strip()
        self.__signature__ = _signature(schema)

    @property
    def name(self) -> str:
        return self._definition.schema.name

    @property
    def schema(self) -> str:
        return str(self._definition.schema)

    @property
    def platforms(self) -> tuple[str, ...]:
        """Where it has a kernel: "cpu", "cuda" or both."""
        return self._definition.platforms

    def __repr__(self) -> str:
        return f"<jax_ops.Op {self.schema}>"

    def __copy__(self) -> "Op":
        return self

    def __deepcopy__(self, memo: object) -> "Op":
        return self

    def _pickle_as(self, remake: Remake) -> None:
        self._remake = remake

    def __reduce__(self) -> str | tuple[object, ...]:
        # A decorated function's name now stands for the op, so pickle can find only the op by it.
        if getattr(sys.modules.get(self.__module__), self.__qualname__, None) is self:
            return self.__qualname__
        if self._remake is None:
            problem = "it holds pointers, as an op from from_ffi does, and so cannot be pickled"
            raise pickle.PicklingError(self._definition.schema.explain(problem))
        return *self._remake.call, self._added

    def __setstate__(self, added: Added) -> None:
        for method, function, options in added:
            getattr(self, method)(function, **options)

    def __call__(self, /, *args: Value, **kwargs: Value) -> Value:
        if not kwargs:
            function = self._by_repr.get("{}")
        elif _PLAIN.issuperset(map(type, kwargs.values())):
            function = self._by_repr.get(repr(kwargs))
        else:
            function = None
        if function is None:
            args, function = self._resolve(args, kwargs)
        try:
            return function(*args)
        except (TypeError, OverflowError):
            # jit refuses what is no array before the op sees it, and its error names neither.
            schema = self._definition.schema
            parts = storage.split_inputs(schema, arguments.padded(self._schema, args))
            arguments.check_types(schema, _read_refs(schema, parts))
            raise

    def _resolve(
        self, args: tuple[Value, ...], kwargs: dict[str, Value]
    ) -> tuple[tuple[Value, ...], Callable[..., Value]]:
        if not self._arg_names.isdisjoint(kwargs):
            args, attrs = positional(self._schema, args, kwargs)
            return args, self._by_attrs(Attrs(self._definition, attrs))
        if len(args) > len(self._arg_names):
            arguments.padded(self._schema, args)
        function = self._by_attrs(Attrs(self._definition, kwargs))
        if _PLAIN.issuperset(map(type, kwargs.values())):
            if len(self._by_repr) >= _CACHED_ATTRS:
                self._by_repr.clear()
            self._by_repr[repr(kwargs)] = function
        return args, function

    @overload
    def def_jvp(self, rule: Function, *, symbolic_zeros: bool = False) -> Function: ...
    @overload
    def def_jvp(self, *, symbolic_zeros: bool) -> Callable[[Function], Function]: ...
    def def_jvp(
        self, rule: UserFunction | None = None, *, symbolic_zeros: bool = False
    ) -> UserFunction:
        """Sets `rule(inputs, outputs, tangents, **attrs)`, which returns the results' tangents.

            square.def_jvp(lambda inputs, y, tangents: 2 * inputs[0] * tangents[0])

        With `symbolic_zeros`, a tangent that is zero arrives as None.
        """
        if rule is None:
            return partial(self.def_jvp, symbolic_zeros=symbolic_zeros)
        self._open("def_jvp", rule, symbolic_zeros=symbolic_zeros).add(
            JvpRule(rule, symbolic_zeros)
        )
        return rule

    @overload
    def def_vjp(self, rule: Function, *, symbolic_zeros: bool = False) -> Function: ...
    @overload
    def def_vjp(self, *, symbolic_zeros: bool) -> Callable[[Function], Function]: ...
    def def_vjp(
        self, rule: UserFunction | None = None, *, symbolic_zeros: bool = False
    ) -> UserFunction:
        """Sets `rule(inputs, outputs, cotangents, **attrs)`, which returns one cotangent an input.

            square.def_vjp(lambda inputs, y, dy: (2 * inputs[0] * dy,))

        None stands for zero. With `symbolic_zeros`, a cotangent that is zero arrives as None, and
        the keyword `wanted` holds a bool for each input.
        """
        if rule is None:
            return partial(self.def_vjp, symbolic_zeros=symbolic_zeros)
        self._open("def_vjp", rule, symbolic_zeros=symbolic_zeros).add(
            VjpRule(rule, symbolic_zeros)
        )
        return rule

    @overload
    def def_transpose(self, rule: Function, linear: str | None = None) -> Function: ...
    @overload
    def def_transpose(self, *, linear: str) -> Callable[[Function], Function]: ...
    def def_transpose(
        self, rule: UserFunction | None = None, linear: str | None = None
    ) -> UserFunction:
        """Declares the op linear in the argument `linear`, by default the first.

            product.def_transpose(lambda inputs, dy: dy * inputs[1], linear="x")

        `rule(inputs, cotangents, **attrs)` returns that argument's cotangent, and finds a
        ShapeDtypeStruct in its place among the inputs.
        """
        if rule is None:
            return partial(self.def_transpose, linear=linear)
        schema = self._schema
        names = [arg.name for arg in schema.args if not arg.key]
        if not names or linear not in (*names, None):
            raise ValueError(schema.explain(f"linear={linear!r} is no array argument"))
        if any(spec.storage and not spec.like for spec in schema.public):
            problem = "a transpose rule would not see the structure of its result. Use def_vjp"
            raise ValueError(schema.explain(problem))
        definition = self._open("def_transpose", rule, linear=linear)
        TransposeRules.extend(definition, linear or names[0], Rule(rule))
        return rule

    @overload
    def def_forward(self, function: Function, *, symbolic_zeros: bool = False) -> Function: ...
    @overload
    def def_forward(self, *, symbolic_zeros: bool) -> Callable[[Function], Function]: ...
    def def_forward(
        self, function: UserFunction | None = None, *, symbolic_zeros: bool = False
    ) -> UserFunction:
        """Sets `function(*inputs, **attrs)`, which JAX differentiates in the op's stead.

            scan.def_forward(lambda a, x: scan_saving(a, x))

        It returns the op's results, or None to leave this call to the op's kernel and rules. With
        `symbolic_zeros`, the keyword `wanted` holds a bool for each input.
        """
        if function is None:
            return partial(self.def_forward, symbolic_zeros=symbolic_zeros)
        definition = self._open("def_forward", function, symbolic_zeros=symbolic_zeros)
        definition.add(ForwardPass(function, symbolic_zeros))
        return function

    def def_reference(self, function: Function) -> Function:
        """Sets `function(*inputs, **attrs)`, which computes one item in plain JAX.

            square.def_reference(lambda x: x * x)

        It gives the derivatives that no rule does, and serves platforms that have no kernel.
        """
        schema = self._definition.schema
        if schema.is_random:
            problem = "a reference would not draw the kernel's random bits. Give it rules"
            raise ValueError(schema.explain(problem))
        self._open("def_reference", function).add(Reference(function))
        return function

    def def_shape(self, function: Function) -> Function:
        """Adds `function(*inputs, **attrs)`, which sees one item's ShapeDtypeStructs at trace time.

            pool.def_shape(lambda x, stride: {"m": -(-x.shape[0] // stride)})

        It may raise, and may return a dict that gives sizes by name, and for a result its shape,
        its length if it is a list, or None if it is absent.
        """
        definition = self._open("def_shape", function)
        specs = definition.schema.args

        def adapted(items: Items, attrs: Attrs, _: object) -> object:
            parts = (g if s.is_list else g[0] if g else None for s, g in zip(specs, items))
            return function(*storage.join(self._schema.args, parts), **attrs)

        definition.shape_functions.append(adapted)
        return function

    def def_example(self, function: Function) -> Function:
        """Sets `function(rng)`, which makes valid inputs for opcheck from a NumPy Generator.

        Example:
            log.def_example(lambda rng: rng.uniform(0.1, 2, 8))
        """
        self._definition.example = function
        return function

    def _open(self, method: str, function: UserFunction, **options: object) -> Definition:
        schema = self._definition.schema
        if not callable(function):
            raise TypeError(schema.explain(f"{method} takes a function, not {function!r:.60}"))
        if self._definition.used:
            problem = (
                f"{method} came after the op's first use, and JAX has cached what it traced. "
                "Add rules first, or load the op again"
            )
            raise RuntimeError(schema.explain(problem))
        self._added.append((method, function, options))
        return self._definition


def _caller(op: Definition, attrs: Attrs) -> Callable[..., Value]:
    """The op as a function of its arrays alone."""
    schema, declared = op.schema, op.schema.declared
    mutable = [k for k, arg in enumerate(schema.args) if arg.mut]
    is_plain = not mutable and not schema.is_sparse

    def traced(*args: Value) -> Value:
        args = arguments.padded(schema, args)
        call, results = primitive.apply(op, _read_refs(schema, args), attrs)
        values = [y for spec, y in zip(schema.outputs, call.grouped(results)) if not spec.saved]
        for j, k in enumerate(mutable):
            values[j] = _each(_write_ref, args[k], values[j])
        return op.as_result(*values) if is_plain else values

    traced.__name__ = traced.__qualname__ = schema.name
    jitted = jax.jit(traced, inline=True)

    # Outside jit, a `like` result keeps its argument's own index arrays.
    def on_parts(*args: Value) -> Value:
        if not schema.is_sparse:
            _require_distinct(schema, mutable, args)
            return op.as_result(*jitted(*args))
        args = arguments.padded(declared, args)
        parts = storage.split_inputs(schema, args)
        _require_distinct(schema, mutable, parts)
        named = {arg.name: value for arg, value in zip(declared.args, args)}
        values = storage.join(declared.public, jitted(*parts), named)
        for spec, value in zip(declared.public, values):
            if spec.storage and not spec.like:
                storage.require_fit(schema, spec, value, value.indices.dtype)
        return op.as_result(*values)

    return jitted if is_plain else on_parts


def _require_distinct(schema: Schema, mutable: Sequence[int], args: Sequence[Value]) -> None:
    owners: dict[int, str] = {}
    for k in mutable:
        for leaf in jax.tree.leaves(args[k : k + 1]):
            if id(leaf) in owners and not isinstance(leaf, int | float | complex):
                problem = (
                    f"one array is given to {owners[id(leaf)]} and {schema.args[k].name}, "
                    "which are both updated in place. Give each an array of its own"
                )
                raise ValueError(schema.explain(problem))
            owners[id(leaf)] = schema.args[k].name


def _each(function: Callable[..., Value], first: Value, *others: Value) -> Value:
    """Applies a function to the array of an argument, or to each of its list."""
    if not isinstance(first, list | tuple):
        return function(first, *others)
    return [function(*items) for items in zip(first, *others)]


def _read_refs(schema: Schema, args: Sequence[Value]) -> list[Value]:
    def read(value: Value) -> Value:
        return value[...] if _jax.is_ref(value) else value

    return [_each(read, arg) if spec.mut else arg for spec, arg in zip(schema.args, args)]


def _write_ref(target: Value, value: Value) -> Value:
    """The new value of a Ref is None."""
    if not _jax.is_ref(target):
        return value
    target[...] = value
    return None


def positional(
    schema: Schema, args: tuple[Value, ...], kwargs: Mapping[str, Value]
) -> tuple[tuple[Value, ...], dict[str, Value]]:
    """Moves the arrays that were given by keyword to their places."""
    attrs = dict(kwargs)
    for spec in schema.args[: len(args)]:
        if spec.name in attrs:
            raise TypeError(schema.explain(f"the argument {spec.name} is given twice"))
    for spec in schema.args[len(args) :]:
        if spec.name not in attrs and not spec.has_default:
            raise TypeError(schema.explain(f"the argument {spec.name} is missing"))
        args = (*args, attrs.pop(spec.name, None))
    return args, attrs


def _signature(schema: Schema) -> inspect.Signature:
    make, empty = inspect.Parameter, inspect.Parameter.empty
    parameters = [
        make(arg.name, make.POSITIONAL_OR_KEYWORD, default=None if arg.has_default else empty)
        for arg in schema.args
    ]
    parameters += [
        make(a.name, make.KEYWORD_ONLY, default=empty if a.default is NO_DEFAULT else a.default)
        for a in schema.attrs
    ]
    return inspect.Signature(parameters)
