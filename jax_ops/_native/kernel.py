"""A kernel that the bridge runs, and the custom call that reaches it."""

from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np

from jax_ops import _bridge
from jax_ops._base import _dtypes
from jax_ops._build.cuda import cuda_setting
from jax_ops._core import keys, results
from jax_ops._core.call import Call
from jax_ops._core.definition import Arrays, DTypes
from jax_ops._native import abi, gpu_sums, registry, targets
from jax_ops._native.abi import Form, Trait, Use
from jax_ops._native.custom_call import custom_call
from jax_ops._native.registry import Origin
from jax_ops._schema import Array, Schema, Size


def buffer_dtypes(schema: Schema, dtypes: DTypes) -> list[np.dtype]:
    """Of each argument and then each output. A `like` result adds up in float32 at least."""
    variables = dict(zip(schema.variables, dtypes))
    pairs = ((spec, spec.dtype.resolve(variables)) for spec in (*schema.args, *schema.outputs))
    return [_dtypes.compute(dtype) if spec.like else dtype for spec, dtype in pairs]


def cuda_obstacle(kernel: _bridge.Kernel) -> str | None:
    """Why a GPU that JAX uses refuses the kernel's code. JAX_OPS_CUDA=1 insists on that code."""
    return None if cuda_setting() else _bridge.try_loading(kernel)


class BridgeKernel:
    """The kernel for one value of each of the schema's dtype `variables`.

    `dtypes` is what it takes for each argument of `schema`, and then each output. After the
    attributes it gets the lengths of its `scratch`, and then an int for each name of `extras`.
    """

    def __init__(
        self,
        origin: Origin,
        schema: Schema,
        variables: Sequence[np.dtype],
        kernel: _bridge.Kernel,
        dtypes: Sequence[np.dtype],
        scratch: Sequence[Size] = (),
        extras: Sequence[str] = (),
    ) -> None:
        self._kernel = kernel
        self._on_cpu = abi.PLATFORMS[kernel.platform] == "cpu"
        self._form = Form(kernel.form)
        self._dtypes = dtypes
        self._scratch = scratch
        variant = ", ".join(f"{name}={dtype}" for name, dtype in zip(schema.variables, variables))
        # A stored program may run another build's kernel only if that takes the same call.
        variant += "; elementwise" * (self._form == Form.ELEMENTWISE)
        # Stored programs have this spelling for both.
        variant += "".join(f"; scratch {name}" for name in (*scratch, *extras))
        self._names = {
            "library": origin.library,
            "op": schema.name,
            "schema": str(schema),
            "variant": variant,
            "hash": origin.version,
        }
        codes = [_dtypes.CODES[dtype] for dtype in dtypes]
        registry.register(origin, str(schema), variant, kernel, codes)

    def __call__(
        self, call: Call, operands: Arrays, tile_axes: int, extras: Sequence[int] = ()
    ) -> Arrays:
        emit = partial(self._emit, extras=extras)
        if self._form == Form.EACH and not self._on_cpu:
            return gpu_sums.run(emit, call, operands, tile_axes)
        return emit(call, operands, tile_axes)

    def _emit(self, call: Call, operands: Arrays, tile_axes: int, extras: Sequence[int]) -> Arrays:
        schema = call.schema
        takes = dict(zip((arg.name for arg in schema.args), self._dtypes))
        gives = dict(zip((out.name for out in schema.outputs), self._dtypes[len(schema.args) :]))
        arrays = [
            x.astype(self._buffer_dtype(spec, x.dtype, takes[spec.name]))
            for spec, x in zip(call.specs, operands)
        ]
        shapes, batch = call.result_shapes(operands), call.batch_shape(operands)
        # A GPU's threads would contend for one sum, so XLA's reduction does it.
        sums_after = not self._on_cpu and self._form == Form.ELEMENTWISE
        types, aliases = [], {}
        for j, (result, shape) in enumerate(zip(call.results, shapes)):
            spec = result.spec
            dtype = self._buffer_dtype(spec, result.dtype, gives[spec.name])
            if sums_after and shape != batch and Trait.WIDE_RESULTS in Trait(self._kernel.traits):
                dtype = _dtypes.compute(dtype)
            types.append((batch if sums_after else shape, dtype))
            if spec.mut and result.source is not None:
                aliases[result.source] = j
            elif self._result_use(spec) == Use.IN_OUT:
                aliases[len(arrays)] = j
                arrays.append(jnp.full(shape, spec.fill or 0, dtype))

        attributes = {
            **self._names,
            "layout": self._layout(call, operands),
            "attrs": self._attrs(call, extras),
        }
        values = custom_call(
            targets.choose(self._kernel, tiled=tile_axes > 0),
            arrays,
            types,
            name=schema.name,
            aliases=aliases,
            tile_axes=tile_axes,
            attributes=attributes,
        )
        return [
            call.conform(value, shape, result.dtype, result.spec.name, spread=False)
            for value, shape, result in zip(values, shapes, call.results)
        ]

    def _buffer_dtype(self, spec: Array, dtype: np.dtype, wanted: np.dtype) -> np.dtype:
        """The bridge converts half types on a CPU. XLA does any other conversion."""
        staged = self._on_cpu and (self._form != Form.WHOLE or spec.like)
        return dtype if staged and _dtypes.compute(dtype) == wanted else wanted

    def _arg_use(self, spec: Array) -> Use:
        # An elementwise body takes the old value of a `mut` argument, and returns the new one.
        in_place = spec.mut and self._form != Form.ELEMENTWISE
        return Use.KEY if spec.key else Use.ALIASED if in_place else Use.PLAIN

    def _result_use(self, spec: Array) -> Use:
        if spec.like and self._on_cpu:
            return Use.SUM
        starts_set = spec.mut or spec.like or spec.fill is not None
        return Use.IN_OUT if starts_set and self._form != Form.ELEMENTWISE else Use.PLAIN

    def _layout(self, call: Call, operands: Arrays) -> str:
        key = next((x for spec, x in zip(call.specs, operands) if spec.key), None)
        return abi.encode_layout(
            call.rank,
            list(zip(call.arg_counts, map(self._arg_use, call.schema.args))),
            list(zip(call.output_counts, map(self._result_use, call.schema.outputs))),
            [] if key is None else keys.index_strides(call, key),
        )

    def _attrs(self, call: Call, extras: Sequence[int]) -> str:
        scratch = results.evaluate(call.schema, "its scratch", self._scratch, dict(call.sizes))
        values = [(attr.kind, call.attrs[attr.name]) for attr in call.schema.attrs]
        return abi.encode_values([*values, *(("int", size) for size in (*scratch, *extras))])
