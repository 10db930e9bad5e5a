"""Emits an XLA FFI custom call, from JAX code that runs during lowering."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir
from jax.interpreters.mlir import ir

from jax_ops._base import _jax
from jax_ops._core.call import Shape
from jax_ops._core.definition import Arrays

PRIMITIVE_PREFIX = "jo_"


def custom_call(
    target: str,
    operands: Arrays,
    results: Sequence[tuple[Shape, np.dtype]],
    *,
    name: str,
    aliases: Mapping[int, int],
    tile_axes: int,
    attributes: Mapping[str, Any],
) -> list[jax.Array]:
    """`aliases` maps operands to the results that take their memory.

    With `tile_axes`, the target must be registered as batch partitionable.
    """
    avals = [jax.typeof(operand) for operand in operands]
    options = Options(target, dict(aliases), tile_axes, dict(attributes))
    types = tuple(_jax.array_type(avals, shape, dtype) for shape, dtype in results)
    return _primitive(name).bind(*operands, types=types, options=options)


class Options:
    def __init__(
        self, target: str, aliases: dict[int, int], tile_axes: int, attributes: dict[str, Any]
    ) -> None:
        self.target, self.aliases = target, aliases
        self.tile_axes, self.attributes = tile_axes, attributes


def _sharding_rule(ctx: Any, tile_axes: int) -> str:
    """Shardy's rule: the tile axes are shared factors, and every other axis stays whole."""
    sizes = list(ctx.avals_out[0].shape[:tile_axes])

    def factor(index: int) -> str:
        return chr(ord("i") + index) if index < 18 else f"z_{index - 17}"

    def mapping(aval: _jax.Aval) -> str:
        indices = [*range(tile_axes), *range(len(sizes), len(sizes) + aval.ndim - tile_axes)]
        sizes.extend(aval.shape[tile_axes:])
        return f"[{', '.join(map(factor, indices))}]"

    ins, outs = (", ".join(map(mapping, avals)) for avals in (ctx.avals_in, ctx.avals_out))
    factors = ", ".join(f"{factor(index)}={size}" for index, size in enumerate(sizes))
    whole = ", ".join(map(factor, range(tile_axes, len(sizes))))
    replicated = f" need_replication={{{whole}}}" if whole else ""
    return f"#sdy.op_sharding_rule<({ins})->({outs}) {{{factors}}}{replicated}, custom>"


def _lower(
    ctx: mlir.LoweringRuleContext,
    *operands: ir.Value,
    types: Sequence[_jax.Aval],
    options: Options,
) -> Any:
    extra: dict[str, Any] = {}
    if options.tile_axes:
        count: Any = {"num_batch_dims": ir.StringAttr.get(str(options.tile_axes))}
        extra["mhlo.frontend_attributes"] = ir.DictAttr.get(count)
        extra["sdy.sharding_rule"] = ir.Attribute.parse(_sharding_rule(ctx, options.tile_axes))
    rule = jax.ffi.ffi_lowering(
        options.target, operand_output_aliases=options.aliases, extra_attributes=extra
    )
    return rule(ctx, *operands, **options.attributes)


@cache
def _primitive(name: str) -> jax.extend.core.Primitive:
    """One for each name, since XLA names a call after its primitive, and profiles show that."""
    primitive = _jax.new_primitive(PRIMITIVE_PREFIX + name, lambda *_, types, options: types)
    mlir.register_lowering(primitive, _lower)
    return primitive
