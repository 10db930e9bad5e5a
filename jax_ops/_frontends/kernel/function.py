"""A kernel with no schema: it takes and gives what the user's function does."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops import _build
from jax_ops._base import _jax, jaxprs
from jax_ops._build.host import find_compiler
from jax_ops._codegen.graph import Unsupported
from jax_ops._codegen.writer import Writer, is_key
from jax_ops._core import arguments
from jax_ops._core.attrs import Attrs
from jax_ops._core.definition import Arrays, UserFunction
from jax_ops._core.op import Op
from jax_ops._core.pickling import Remake
from jax_ops._frontends.kernel.explanation import Explanation, explain
from jax_ops._frontends.kernel.gradient import Keeping
from jax_ops._frontends.kernel.program import Program, item_type
from jax_ops._frontends.kernel.settings import Settings
from jax_ops._native import library
from jax_ops._schema.checks import MAX_RANK

_EXPLAINED_ITEMS = 1024
_MOST_HELD = 64  # Elements of a closed-over array that is not made an operand.


@dataclass
class Specialised:
    """A function for arguments of given types. A key crosses into the program as its data."""

    program: Program
    operands: list[jax.Array]  # The arguments' arrays, then those that it closes over.
    arguments: int
    rebuild: Callable[[Arrays], Any]


def _data(array: jax.Array) -> jax.Array:
    return jax.random.key_data(array) if is_key(array.dtype) else array


def _like(data: jax.Array, aval: _jax.Aval) -> jax.Array:
    if is_key(aval.dtype):
        return jax.random.wrap_key_data(data, dtype=aval.dtype)
    return jaxprs.like(data, aval)


def specialise(settings: Settings, function: Callable[[Any], Any], tree: Any) -> Specialised:
    """Traces a function of one pytree. Raises Unsupported if an op cannot hold its arrays."""
    paths, structure = jax.tree.flatten_with_path(tree)
    avals = [jax.typeof(leaf) for _, leaf in paths]
    for aval in avals:
        Writer().parts(aval)
    with _jax.off_mesh():
        types = jax.tree.unflatten(structure, map(item_type, avals))
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(types)
    jaxpr, consts = jaxprs.unpack(closed)
    passed = [
        k
        for k, x in enumerate(consts)
        if jaxprs.is_tracer(x) or jnp.size(x) > _MOST_HELD or _jax.is_ref(x)
    ]
    avals += [jaxpr.constvars[k].aval for k in passed]
    for aval in (*avals, *closed.out_avals):
        Writer().parts(aval)
        if aval.ndim >= MAX_RANK or aval.dtype == jax.dtypes.float0:
            raise Unsupported(f"an op cannot take or give an array of type {aval.str_short()}")
    operands = [
        _data(jnp.asarray(x)) for x in (*(leaf for _, leaf in paths), *(consts[k] for k in passed))
    ]

    def on_data(*data: jax.Array) -> list[jax.Array]:
        arrays = list(map(_like, data, avals))
        given = dict(zip(passed, arrays[len(paths) :]))
        held = [given.get(k, const) for k, const in enumerate(consts)]
        return [
            _data(jnp.asarray(y)) for y in jax.core.eval_jaxpr(jaxpr, held, *arrays[: len(paths)])
        ]

    flat = closed
    if passed or any(is_key(aval.dtype) for aval in (*avals, *closed.out_avals)):
        with _jax.off_mesh():
            flat = jax.make_jaxpr(on_data)(*(item_type(jax.typeof(x)) for x in operands))
    labels = [jax.tree_util.keystr(path) for path, _ in paths] + ["closure"] * len(passed)
    program = Program(settings, settings.identifier, flat, labels, [None] * len(closed.out_avals))
    if len(program.outputs) > 1:
        program.definition.reach = functools.cache(program.reach)
    if sum(program.smooth) > 1:
        program.definition.perturbs = functools.cache(program.perturbs)
    program.definition.add(Keeping())

    def rebuild(results: Arrays) -> Any:
        return jax.tree.unflatten(jax.tree.structure(shapes), map(_like, results, closed.out_avals))

    return Specialised(program, operands, len(paths), rebuild)


def _can_build() -> bool:
    try:
        return bool(library.GENERATED or _jax.has_cuda_device() or find_compiler())
    except _build.NoCompilerError as error:
        raise Unsupported(str(error)) from None


class KernelFunction:
    """What `jax_ops.kernel` makes of a function. Call it as that function."""

    __module__ = "jax_ops"

    def __init__(
        self, settings: Settings, function: UserFunction, static: Sequence[str], remake: Remake
    ) -> None:
        self._settings, self._function, self._static, self._remake = (
            settings,
            function,
            static,
            remake,
        )
        functools.update_wrapper(self, function, updated=())

        @functools.wraps(function, updated=())
        def traced(*args: Any, **kwargs: Any) -> Any:
            return self._apply(args, kwargs)

        # jit keeps a program for each type of arguments, and makes an eager call fast.
        self._jitted = jax.jit(traced, static_argnames=static, inline=True)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _jax.option("jax_disable_jit"):
            return self._function(*args, **kwargs)
        return self._jitted(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<jax_ops.kernel {self._settings.name}>"

    def __reduce__(self) -> Any:
        # A decorated function's name now stands for the kernel, so pickle can find only that by it.
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return self._remake.__reduce__()

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """How a batch of such items would run, with `jax.vmap` over every argument.

        `print(kernel.explain(x))` gives the report, and its `.source` the C++ or CUDA.
        """
        try:
            found = self._specialise(args, kwargs)
        except Unsupported as error:
            return Explanation(self._settings.name, _EXPLAINED_ITEMS, str(error))
        op, calls = found.program.definition, []

        def prepare(*arrays: jax.Array) -> Arrays:
            call, operands, _ = arguments.prepare(op, arrays, Attrs(op, {}))
            calls.append(call)
            return operands

        types = [
            jax.ShapeDtypeStruct((_EXPLAINED_ITEMS,) * (k < found.arguments) + x.shape, x.dtype)
            for k, x in enumerate(found.operands)
        ]
        operands = jax.eval_shape(prepare, *types)
        return explain(self._settings.name, found.program.emitter, calls[0], operands)

    def _as_op(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Op, list[jax.Array]]:
        """The op that these arguments run, and its own arguments."""
        found = self._specialise(args, kwargs)
        return Op(found.program.definition), found.operands

    def _specialise(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Specialised:
        try:
            names = [
                p.name
                for p in inspect.signature(self._function).parameters.values()
                if p.kind < p.VAR_POSITIONAL
            ]
        except (TypeError, ValueError):
            names = []
        keys = [*names[: len(args)], *(f"{k:04}" for k in range(len(names), len(args)))]
        given = {**dict(zip(keys, args)), **kwargs}

        def run(arrays: dict[str, Any]) -> Any:
            values = given | arrays
            return self._function(
                *(values[key] for key in keys), **{key: values[key] for key in kwargs}
            )

        return specialise(
            self._settings, run, {k: v for k, v in given.items() if k not in self._static}
        )

    def _apply(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            found = self._specialise(args, kwargs)
            program = found.program
            # Only as an op does a while loop have reverse mode, so that stays one whatever runs it.
            must_be_op = program.has_while and not program.jaxpr.effects
            if found.operands and (must_be_op or _is_worth_it(program)):
                return found.rebuild(program(*found.operands))
        except Unsupported as reason:
            self._settings.refuse(str(reason))
        return self._function(*args, **kwargs)


def _is_worth_it(program: Program) -> bool:
    """Raises Unsupported."""
    program.emitter.flat("cpu")
    return _can_build() and not program.emitter.left_to_xla("cpu")
