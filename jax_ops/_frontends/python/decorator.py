"""Makes an op of a Python function."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from operator import call

from jax.typing import DTypeLike

from jax_ops._base import _dtypes
from jax_ops._base.errors import SchemaError
from jax_ops._core.definition import Definition, Lowering, UserFunction
from jax_ops._core.op import Op
from jax_ops._core.pickling import Remake
from jax_ops._frontends.python import matrices
from jax_ops._frontends.python.body import PythonBody
from jax_ops._frontends.python.in_place import InPlaceKernel
from jax_ops._frontends.python.staged import StagedKernel
from jax_ops._frontends.served import combinations
from jax_ops._schema import Schema, parse


def op(
    schema: str,
    *,
    batched: bool = False,
    dtypes: Iterable[DTypeLike | tuple[DTypeLike, ...]] | None = None,
) -> Callable[[UserFunction], Op]:
    """Makes an op of a function that takes one item as read-only NumPy arrays.

        @jo.op("median(x: T[n]) -> T")
        def median(x):
            return np.median(x)

    The function gets attributes by keyword, updates `mut` arguments in place, and returns the
    results. With `batched` it takes all items at once, behind leading axes that broadcast.
    `dtypes` lists what the schema's dtype variables may stand for, by default anything.
    """
    if not isinstance(schema, str):
        raise TypeError('jax_ops.op takes a schema, as in @jax_ops.op("f(x: T[n]) -> T")')
    parsed = parse(schema, sparse=True)
    dtypes = list(dtypes) if isinstance(dtypes, Iterator) else dtypes
    served = combinations(parsed, dtypes, list(_dtypes.CODES))

    def decorate(function: UserFunction) -> Op:
        check_signature(parsed.declared, function)
        on_arrays = matrices.on_parts(parsed, function, batched) if parsed.is_sparse else function
        body = PythonBody(parsed, on_arrays, batched)
        kernels: dict[str, Lowering] = {
            "cpu": InPlaceKernel(body, function, served),
            "cuda": StagedKernel(body),
        }
        table = {(name, d): kernel for name, kernel in kernels.items() for d in served}
        made = Op(Definition(parsed, table))
        made._pickle_as(Remake(call, Remake(op, schema, batched=batched, dtypes=dtypes), function))
        if inspect.isfunction(function):
            made.__module__, made.__qualname__ = function.__module__, function.__qualname__
            if function.__doc__:
                made.__doc__ = f"{parsed}\n\n{inspect.getdoc(function)}"
        return made

    return decorate


def check_signature(schema: Schema, function: object) -> None:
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
