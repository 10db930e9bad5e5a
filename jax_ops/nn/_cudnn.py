"""cuDNN's flash attention as an op, which no transformation can refuse.

JAX's own binding of cuDNN lacks forward mode, most of vmap, most shardings and export. So it stays
out of the traced program. The op's rules do the transforming, and its kernels call the binding
while the program is lowered, when it is known whether that can work. Otherwise they are plain JAX.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from math import prod

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import mlir
from jax.sharding import AxisType

from jax_ops._base import _dtypes, _jax
from jax_ops._core.call import Call
from jax_ops._core.definition import Arrays, Definition
from jax_ops._core.op import Op
from jax_ops._schema import parse
from jax_ops.nn import _attention_reference

Attend = Callable[[Array, Array, Array], tuple[Array, Array]]
Work = Callable[[Attend, Call, Arrays], Arrays]

_QKV = "q: T[t, h, g, d], k: T[s, h, d], v: T[s, h, d]"
_ATTRS = "*, scale: float, before: int, after: int"
# What one axis of a CUDA grid holds.
_MOST_SEQUENCES = 65535


def takes(q: Array, k: Array, before: int, after: int) -> bool:
    """Whether cuDNN has this mask and these sizes. Every query then sees a key."""
    length, key_length, width = q.shape[-4], k.shape[-3], q.shape[-1]
    sees_all = before >= length - 1 and after >= key_length - 1
    is_causal = before >= 0 and after == 0 and length == key_length
    fits = q.dtype in _dtypes.HALVES and width in range(8, 129, 8) and key_length > 1
    return fits and (sees_all or is_causal)


def attend(q: Array, k: Array, v: Array, **attrs: float) -> tuple[Array, Array]:
    """The result and the log-sum-exp, for arrays with one batch axis."""

    def run(*arrays: Array) -> tuple[Array, Array]:
        return tuple(_ops()[0](*arrays, **attrs))

    # The compiler's choice of sharding might not suit cuDNN, so whole sequences are dealt out.
    mesh = jax.typeof(q).sharding.mesh
    if set(mesh.axis_types) != {AxisType.Auto} or len(q) % mesh.size:
        return run(q, k, v)
    spec = jax.P(mesh.axis_names)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(run, mesh=mesh, in_specs=spec, out_specs=spec)(q, k, v)


@cache
def _ops() -> tuple[Op, Op]:
    def declare(schema: str, work: Work) -> Op:
        def kernel(call: Call, operands: Arrays, tile_axes: int) -> Arrays:
            return _choice_p.bind(*operands, call=call, work=work)

        definition = Definition(parse(schema), parallel=("h", "g"))
        for dtype in _dtypes.HALVES:
            definition.kernels["cuda", (dtype,)] = kernel
        return Op(definition)

    op = declare(f"flash({_QKV}, {_ATTRS}) -> (out: T[t, h, g, d], lse: T[t, h, g])", _forward)
    grad = declare(
        f"flash_grad({_QKV}, dout: T[t, h, g, d], {_ATTRS})"
        " -> (dq: T[t, h, g, d], dk: like k, dv: like v)",
        _backward,
    )
    op.def_reference(_by_xla)
    op.def_vjp(lambda inputs, _, cotangents, **attrs: tuple(grad(*inputs, cotangents.out, **attrs)))
    return op, grad


def _forward(attend: Attend, call: Call, operands: Arrays) -> Arrays:
    batch = call.batch_shape(operands)
    return attend(*(jnp.broadcast_to(x, batch + x.shape[call.rank :]) for x in operands))


def _backward(attend: Attend, call: Call, operands: Arrays) -> Arrays:
    # The forward call in here equals the one that made the result, so XLA can merge the two.
    shapes = call.result_shapes(operands)
    qkv = map(jnp.broadcast_to, operands[:3], shapes)
    _, pull = jax.vjp(lambda *arrays: _forward(attend, call, arrays)[0], *qkv)
    return pull(jnp.broadcast_to(operands[3], shapes[0]))


def _by_xla(
    q: Array, k: Array, v: Array, *, scale: float, before: int, after: int
) -> tuple[Array, Array]:
    out, normalizer = _attention_reference.attend(q, k, v, scale=scale, before=before, after=after)
    return out, _attention_reference.log_sum_exp(normalizer).astype(q.dtype)


def _by_cudnn(
    q: Array, k: Array, v: Array, *, scale: float, before: int, after: int
) -> tuple[Array, Array]:
    *batch, length, _, _, width = q.shape
    out, lse = jax.nn.dot_product_attention(
        q.reshape(prod(batch), length, -1, width),
        *(x.reshape(prod(batch), *x.shape[-3:]) for x in (k, v)),
        scale=scale,
        is_causal=after == 0,
        local_window_size=(before, 0) if before < length - 1 else None,
        implementation="cudnn",
        return_residual=True,
    )
    return out.reshape(q.shape), lse.reshape(q.shape[:-1])


def _types(*avals: _jax.Aval, call: Call, work: Work) -> list[_jax.Aval]:
    return [_jax.array_type(avals, shape, avals[0].dtype) for shape in call.result_shapes(avals)]


def _lower(
    ctx: mlir.LoweringRuleContext, *values: mlir.ir.Value, call: Call, work: Work
) -> Sequence[mlir.ir.Value]:
    def using(attend: Callable[..., tuple[Array, Array]]) -> Callable[..., Arrays]:
        return lambda *operands: work(partial(attend, **call.attrs), call, operands)

    local = _on_one_device(ctx)
    if local and 0 < prod(call.batch_shape(ctx.avals_in)) <= _MOST_SEQUENCES:
        try:
            jax.eval_shape(using(_by_cudnn), *local.avals_in)
        except RuntimeError:
            pass  # There is no cuDNN, or it is too old for the GPU.
        else:
            return mlir.lower_fun(using(_by_cudnn))(local, *values)
    return mlir.lower_fun(using(_by_xla))(ctx, *values)


def _on_one_device(ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext | None:
    """A context for the binding, unless the program is exported or is yet to be partitioned."""
    module, axes = ctx.module_context, ctx.module_context.axis_context
    if module.lowering_parameters.for_export:
        return None
    if isinstance(axes, mlir.SPMDAxisContext):
        return ctx if set(axes.manual_axes) == set(axes.mesh.axis_names) else None
    if axes.num_devices > 1:
        return None
    # The binding counts the devices, which JAX lists only where it saw the binding while tracing.
    one = mlir.ShardingContext(1, tuple(jax.local_devices()[:1]))
    return ctx.replace(module_context=module.replace(axis_context=one))


_choice_p = _jax.new_primitive("jax_ops_cudnn_or_xla", _types)
mlir.register_lowering(_choice_p, _lower)
