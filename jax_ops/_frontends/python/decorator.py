"""Makes an op of a Python function."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from jax_ops._base import _dtypes
from jax_ops._base.errors import SchemaError
from jax_ops._core.definition import Definition
from jax_ops._core.op import Op
from jax_ops._frontends.python.body import Body
from jax_ops._frontends.python.in_place import InPlaceKernel
from jax_ops._frontends.python.staged import StagedKernel
from jax_ops._frontends.served import combinations
from jax_ops._schema import Schema, parse


def op(
    schema: str, *, batched: bool = False, dtypes: Iterable[Any] | None = None
) -> Callable[[Callable[..., Any]], Op]:
    """Makes an op of a function that takes one item as read-only NumPy arrays.

    The function gets attributes by keyword, updates `mut` arguments in place, and returns the
    results. With `batched` it takes all items at once, behind leading axes that broadcast.
    `dtypes` lists what the schema's dtype variables may stand for, by default anything.
    """
    if not isinstance(schema, str):
        raise TypeError('jax_ops.op takes a schema, as in @jax_ops.op("f(x: T[n]) -> T")')
    parsed = parse(schema, sparse=True)
    dtypes = list(dtypes) if isinstance(dtypes, Iterator) else dtypes
    served = combinations(parsed, dtypes, list(_dtypes.CODES))

    def decorate(function: Callable[..., Any]) -> Op:
        _check_signature(parsed.declared, function)
        kind, on_arrays = Op, function
        if parsed.is_sparse:
            # The sparse package builds on this one.
            from jax_ops.sparse import _in_python, _op

            kind, on_arrays = _op.SparseOp, _in_python.on_parts(parsed, function, batched)
        body = Body(parsed, on_arrays, batched)
        kernels = {"cpu": InPlaceKernel(body, served), "cuda": StagedKernel(body)}
        table: Any = {(name, d): kernel for name, kernel in kernels.items() for d in served}
        made = kind(Definition(parsed, table))
        made._remake = partial(_decorate, schema, function, batched=batched, dtypes=dtypes)
        if inspect.isfunction(function):
            made.__module__, made.__qualname__ = function.__module__, function.__qualname__
            if function.__doc__:
                made.__doc__ = f"{parsed}\n\n{inspect.getdoc(function)}"
        return made

    return decorate


def _decorate(schema: str, function: Callable[..., Any], **options: Any) -> Op:
    return op(schema, **options)(function)


def _check_signature(schema: Schema, function: Any) -> None:
    if not callable(function):
        raise TypeError(schema.explain(f"jax_ops.op decorates a function, not {function!r:.60}"))
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return  # Compiled functions may not tell.
    try:
        signature.bind(*schema.args, **{attr.name: None for attr in schema.attrs})
    except TypeError as error:
        problem = f"the function must take the arrays in order and attributes by keyword: {error}"
        raise SchemaError(schema.explain(problem)) from None
    names = [arg.name for arg in schema.args]
    taken = list(signature.parameters)[: len(names)]
    if taken != names and sorted(taken) == sorted(names):
        problem = f"the function takes its arrays in another order: {', '.join(taken)}"
        raise SchemaError(schema.explain(problem))
