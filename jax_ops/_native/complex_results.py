"""An elementwise body of real numbers that returns complex ones, as in `T -> complex[T]`.

Its kernels write the real and the imaginary part of each as two results. So they belong to a real
op, which has every derivative, and the op that the user declared joins the parts.
"""

from dataclasses import dataclass, replace

import jax

from jax_ops import _bridge
from jax_ops._base import _dtypes
from jax_ops._core import primitive
from jax_ops._core.call import Call
from jax_ops._core.definition import Arrays, Definition, Lowering, Rank, Unavailable
from jax_ops._core.derivatives.references import InJax
from jax_ops._native.abi import Role
from jax_ops._schema import Array, DTypeSpec, Schema


def _is_complex(spec: Array) -> bool:
    dtype = spec.dtype
    return dtype.tie == "complex" if dtype.variable else dtype.resolve({}).kind == "c"


def _parts(spec: Array) -> list[Array]:
    if not _is_complex(spec):
        return [spec]
    name = spec.dtype.variable or _dtypes.real(spec.dtype.resolve({})).name
    # In float32 at least, since no complex dtype has less.
    dtype = DTypeSpec(name, "compute" if spec.dtype.variable else None)
    return [replace(spec, name=f"{spec.name}.{part}", dtype=dtype) for part in ("real", "imag")]


def applies(schema: Schema) -> bool:
    return any(map(_is_complex, schema.results)) and not any(map(_is_complex, schema.args))


def split(schema: Schema) -> Schema:
    """The schema of the real op."""
    results = tuple(part for spec in schema.results for part in _parts(spec))
    return replace(schema, name=f"{schema.name}.parts", results=results)


def gives_parts(schema: Schema, kernel: _bridge.Kernel) -> bool:
    written = sum(param.role == Role.OUT for param in kernel.params)
    is_real = _dtypes.BY_CODE[kernel.dtypes[0]].kind != "c"
    return is_real and applies(schema) and written == len(split(schema).outputs)


def serve(op: Definition, real_op: Definition) -> None:
    joined = _Joined(real_op)
    op.limits.update(real_op.limits)
    op.obstacles |= real_op.obstacles
    op.add(joined)
    for platform, dtypes in real_op.kernels:
        op.kernels[platform, dtypes] = joined.kernel_for(platform)


@dataclass
class _Joined(InJax):
    rank = Rank.GENERATED
    real_op: Definition

    def evaluate(self, call: Call, operands: Arrays) -> Arrays:
        if call.dtypes not in self.real_op.served:
            raise Unavailable
        return _join(call, primitive.bind(self._real_call(call), operands))

    def kernel_for(self, platform: str) -> Lowering:
        def kernel(call: Call, operands: Arrays, tile_axes: int) -> Arrays:
            real_kernel = self.real_op.kernels[platform, call.dtypes]
            return _join(call, real_kernel(self._real_call(call), operands, tile_axes))

        return kernel

    def _real_call(self, call: Call) -> Call:
        results = tuple(
            replace(result, spec=part, dtype=_dtypes.real(result.dtype))
            for result in call.results
            for part in _parts(result.spec)
        )
        return replace(call, op=self.real_op, output_counts=(1,) * len(results), results=results)


def _join(call: Call, parts: Arrays) -> Arrays:
    rest = iter(parts)
    return [
        jax.lax.complex(next(rest), next(rest)) if _is_complex(result.spec) else next(rest)
        for result in call.results
    ]
