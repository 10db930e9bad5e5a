"""jo.kernel: a JAX function becomes one native kernel, and its derivatives become others."""

from collections.abc import Callable, Iterable
from functools import partial
from operator import call
from typing import overload

from jax.typing import DTypeLike

from jax_ops._core.definition import UserFunction
from jax_ops._core.pickling import Remake
from jax_ops._frontends.kernel import checks, stored  # noqa: F401
from jax_ops._frontends.kernel.function import KernelFunction
from jax_ops._frontends.kernel.settings import Settings
from jax_ops._frontends.kernel.with_schema import KernelOp

DTypes = Iterable[DTypeLike | tuple[DTypeLike, ...]]


@overload
def kernel(
    fn: str, *, strict: bool = ..., max_steps: int | None = ..., dtypes: DTypes | None = ...
) -> Callable[[UserFunction], KernelOp]: ...
@overload
def kernel(
    fn: UserFunction,
    *,
    static_argnames: str | Iterable[str] = ...,
    strict: bool = ...,
    max_steps: int | None = ...,
) -> KernelFunction: ...
@overload
def kernel(
    *, static_argnames: str | Iterable[str] = ..., strict: bool = ..., max_steps: int | None = ...
) -> Callable[[UserFunction], KernelFunction]: ...
def kernel(
    fn: UserFunction | str | None = None,
    *,
    static_argnames: str | Iterable[str] = (),
    strict: bool = False,
    max_steps: int | None = None,
    dtypes: DTypes | None = None,
) -> KernelFunction | Callable[[UserFunction], KernelFunction | KernelOp]:
    """Compiles a JAX function of one item into one native kernel. `jax.vmap` makes the batch.

        @jo.kernel
        def smoothed(rate, ys):
            return lax.scan(lambda level, y: (level + rate * (y - level),) * 2, ys[0], ys)[1]

        jax.vmap(smoothed, (None, 0))(0.1, series)

    The result means what `fn` does, under every transform, and also has reverse mode through
    `lax.while_loop`. Given a schema first, as in `@jo.kernel("norm(x: T[d]) -> T")`, it is an Op
    whose leading dimensions make the batch, and `dtypes` lists what T may be: by default a float.

    `static_argnames` is as for `jax.jit`. What cannot be compiled runs as plain JAX, with a
    warning; with `strict` it raises BuildError. A while loop that is differentiated in reverse mode
    fails if it takes more than `max_steps` steps.
    """
    names = (static_argnames,) if isinstance(static_argnames, str) else tuple(static_argnames)
    if not (max_steps is None or (type(max_steps) is int and 0 < max_steps < 2**31 - 1)):
        raise ValueError(
            f"jax_ops.kernel: max_steps is {max_steps!r}. Give None, or an int from 1 to 2**31 - 2"
        )
    if isinstance(fn, str):
        if names:
            raise TypeError("jax_ops.kernel: a schema has attributes in place of static_argnames")
        return partial(
            _with_schema, fn, strict, max_steps, None if dtypes is None else list(dtypes)
        )
    if dtypes is not None:
        raise TypeError("jax_ops.kernel: dtypes needs a schema. Without one, any dtype serves")
    if fn is None:
        return lambda fn: kernel(fn, static_argnames=names, strict=strict, max_steps=max_steps)
    remake = Remake(kernel, fn, static_argnames=names, strict=strict, max_steps=max_steps)
    return KernelFunction(Settings.of(fn, strict, max_steps), fn, names, remake)


def _with_schema(
    schema: str, strict: bool, max_steps: int | None, dtypes: DTypes | None, fn: UserFunction
) -> KernelOp:
    op = KernelOp(Settings.of(fn, strict, max_steps), schema, fn, dtypes)
    decorator = Remake(kernel, schema, strict=strict, max_steps=max_steps, dtypes=dtypes)
    op._pickle_as(Remake(call, decorator, fn))
    return op
