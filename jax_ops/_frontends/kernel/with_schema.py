"""A kernel with a schema: an Op, whose function is traced for each type of item."""

import inspect
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_ops._base import _dtypes, _jax, jaxprs
from jax_ops._base.errors import SchemaError
from jax_ops._core import arguments, keys, promotion
from jax_ops._core.attrs import Attrs
from jax_ops._core.call import Call, Result
from jax_ops._core.definition import Arrays, Definition, UserFunction
from jax_ops._core.derivatives.references import Reference
from jax_ops._core.op import Op, positional
from jax_ops._core.view import View
from jax_ops._frontends.kernel import maps
from jax_ops._frontends.kernel.explanation import Explanation, explain
from jax_ops._frontends.kernel.gradient import Keeping
from jax_ops._frontends.kernel.item import ItemFunction
from jax_ops._frontends.kernel.lowering import plan_batch
from jax_ops._frontends.kernel.settings import Settings
from jax_ops._frontends.kernel.source import as_op, define
from jax_ops._frontends.kernel.targets import default_platform
from jax_ops._frontends.kernel.tracing import plainly
from jax_ops._frontends.python.decorator import check_signature
from jax_ops._frontends.served import combinations
from jax_ops._schema import parse


class KernelOp(Op):
    """What `jax_ops.kernel` makes of a schema and a function."""

    __module__ = "jax_ops"

    def __init__(
        self,
        settings: Settings,
        text: str,
        function: UserFunction,
        dtypes: Iterable[DTypeLike | tuple[DTypeLike, ...]] | None,
    ) -> None:
        schema = parse(text)
        check_signature(schema, function)
        if saved := [result.name for result in schema.results if result.saved]:
            problem = f"{saved[0]} is saved, but a kernel's backward pass needs no saved result"
            raise SchemaError(schema.explain(f"{problem}. Leave it out"))
        self._settings, self._function = (
            replace(settings, name=schema.name, is_alone=True),
            function,
        )
        self._items: dict[Hashable, ItemFunction] = {}
        served = combinations(schema, dtypes, _dtypes.FLOATS)
        definition = define(
            Definition(schema, doc=inspect.getdoc(function) or ""), served, self._specialise
        )
        if not schema.is_random:
            definition.add(Reference(function))
            definition.add(Keeping())
        super().__init__(definition)
        if inspect.isfunction(function):
            self.__module__, self.__qualname__ = function.__module__, function.__qualname__

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """How this call would run. `print` gives the report, and its `.source` the C++ or CUDA."""
        op, found = self._definition, []
        args, attrs = positional(op.schema, args, kwargs)

        def prepare(*arrays: Any) -> None:
            call, operands, _ = arguments.prepare(op, arrays, Attrs(op, attrs))
            item, taken = self._specialise(call, operands)
            found.append((item, plan_batch(call, taken, default_platform())))

        jax.eval_shape(prepare, *args)
        return explain(*found[0])

    def _specialise(self, call: Call, operands: Arrays) -> tuple[ItemFunction, Arrays]:
        batch = call.batch_shape(operands)
        arrays = [_with_place(call, x, batch) if s.key else x for s, x in zip(call.specs, operands)]
        types = tuple(jax.ShapeDtypeStruct(x.shape[call.rank :], x.dtype) for x in arrays)
        # On a GPU a sum's terms are asked for in a wider type than the function's.
        variables = dict(zip(call.schema.variables, call.dtypes))
        results = tuple(replace(r, dtype=r.spec.dtype.resolve(variables)) for r in call.results)
        call = replace(call, results=results)
        with plainly():
            context = jaxprs.trace_context(), _jax.generation()
        if (key := (call.attrs, call.arg_counts, call.results, types, *context)) not in self._items:
            with _jax.off_mesh():
                catch = maps.Catch(self._settings)
                jaxpr = maps.traced(
                    catch, lambda: jax.make_jaxpr(lambda *xs: self._item(call, xs))(*types)
                )
            if any(map(jaxprs.is_tracer, jaxpr.consts)):
                problem = "its function closes over a traced value. Make that an argument"
                raise TypeError(call.schema.explain(problem))
            labels = [spec.name for spec in call.specs]
            likes = [result.source if result.spec.like else None for result in call.results]
            name = self._settings.identifier
            self._items[key] = ItemFunction(self._settings, name, jaxpr, labels, likes, as_op)
        return self._items[key], arrays

    def _item(self, call: Call, arrays: Arrays) -> list[jax.Array]:
        given = [_own_key(x) if spec.key else x for spec, x in zip(call.specs, arrays)]
        returned = self._function(*call.inputs(given), **call.attrs)
        values = View(call, given).flat_result(returned, "the function")
        return [_checked(call, result, value) for result, value in zip(call.results, values)]


def _with_place(call: Call, key: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    """The key's two words, and the two of each item's place among the leading dimensions."""
    words = (key[..., 0], key[..., 1], *keys.places(call, key, batch, batch))
    return jnp.stack(jnp.broadcast_arrays(*words), -1)


def _own_key(words: jax.Array) -> jax.Array:
    key = jax.random.wrap_key_data(jnp.stack([words[0], words[1] ^ words[3]]), impl="threefry2x32")
    return jax.random.fold_in(key, words[2])


def _checked(call: Call, result: Result, value: Any) -> jax.Array:
    name = result.spec.name
    is_array = isinstance(value, (jax.Array, np.ndarray, np.generic, int, float, complex))
    if not is_array or jnp.shape(value) != result.core:
        got = f"shape {jnp.shape(value)}" if is_array else repr(value)[:60]
        problem = (
            f"the function returned {got} for one item of {name}, where shape {result.core} is due"
        )
        raise ValueError(call.schema.explain(problem))
    array = jnp.asarray(value)
    if promotion.kind(array.dtype) > promotion.kind(result.dtype):
        problem = f"the function returned {array.dtype} for {name}, which is {result.dtype}"
        raise TypeError(call.schema.explain(f"{problem}. Convert it with .astype"))
    return array.astype(result.dtype)
