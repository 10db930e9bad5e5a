"""Lets checkify look inside a generated kernel, by running it as plain JAX."""

from typing import Any

import jax
from jax.extend.core import Primitive

from jax_ops._base import _jax
from jax_ops._core.definition import Arrays
from jax_ops._core.derivatives.linear import derivative_p
from jax_ops._core.primitive import call_p
from jax_ops._frontends.kernel.source import Compiled
from jax_ops._frontends.kernel.targets import default_platform

_rules = _jax.private("jax._src.checkify.error_checks", "checkify of a kernel")
_check_jaxpr = _jax.private("jax._src.checkify.checkify_jaxpr", "checkify of a kernel")
_Error = _jax.private("jax._src.checkify.Error", "checkify of a kernel")


def _plain(primitive: Primitive, params: dict[str, Any], *operands: jax.Array) -> Arrays:
    if primitive is derivative_p:
        return params["linear"].resolve(list(map(jax.typeof, operands)), default_platform())(
            *operands
        )
    return params["call"].op.source(Compiled).evaluate(params["call"], operands)


def _register(primitive: Primitive) -> None:
    def rule(*args: Any, **params: Any) -> tuple[Any, Arrays]:
        # Newer versions of JAX put a context first.
        at = next(k for k, arg in enumerate(args) if isinstance(arg, _Error))
        context, (error, enabled, *operands) = args[:at], args[at:]
        if primitive is call_p and not params["call"].op.source(Compiled):
            return error, primitive.bind(*operands, **params)
        jaxpr = jax.make_jaxpr(lambda *xs: _plain(primitive, params, *xs))(*operands)
        return _check_jaxpr(*context, jaxpr, enabled, error, *operands)

    _rules[primitive] = rule


if isinstance(_rules, dict):
    _register(call_p)
    _register(derivative_p)
