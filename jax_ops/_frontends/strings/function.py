"""jo.cuda_kernel: a `__global__` function becomes an op, by way of NVRTC."""

import hashlib
import re
from collections.abc import Sequence
from functools import partial
from typing import NoReturn

import jax
from jax.typing import DTypeLike

from jax_ops._base import _dtypes
from jax_ops._core import results
from jax_ops._core.call import Call
from jax_ops._core.definition import Arrays, Definition, DTypes, Lowering, Unavailable, UserFunction
from jax_ops._core.op import Op
from jax_ops._core.pickling import picklable
from jax_ops._frontends.served import combinations
from jax_ops._frontends.strings import cxx, declaration, device
from jax_ops._frontends.strings.binding import Binding
from jax_ops._frontends.strings.geometry import Extent, Extents, Geometry
from jax_ops._native import gpu_sums
from jax_ops._native.kernel import BridgeKernel, buffer_dtypes, cuda_obstacle
from jax_ops._native.registry import Origin
from jax_ops._schema import Schema, parse

_READS_Z = re.compile(r"\b(blockIdx|gridDim)\b(?!\s*\.\s*[xy]\b)|this_grid|group_index")
# Assembly is in strings, and a header of the user's may hold anything.
_MAY_HIDE_Z = re.compile(r'ctaid|#\s*include\s*("|</)')
# It takes the place of any macro of that name in nvrtc/c_library.h.
_OWN_CONSTANT = re.compile(r"\b(?:float|double|int|long|unsigned|auto|\w+_t)\s+([A-Z]\w+)\s*[={]")


@picklable
def cuda_kernel(
    schema: str,
    source: str,
    *,
    grid: Extents,
    block: Extents,
    shared_bytes: Extent = 0,
    dtypes: Sequence[DTypeLike | tuple[DTypeLike, ...]] | None = None,
) -> Op:
    """Compiles a `__global__` function that computes one item of the schema into an op.

        source = "__global__ void twice(const float* x, float* out) { *out = 2 * *x; }"
        twice = jo.cuda_kernel("twice(x: float32) -> float32", source, grid=1, block=1)

    The function's parameters bind by name to the schema's arrays, attributes and sizes, and its
    template parameters to the dtype variables. `grid`, `block` and `shared_bytes` are for one
    item, as numbers or as arithmetic on sizes: `grid="(n + 255) // 256"`. `dtypes` lists what a
    variable may be, or tuples with one dtype for each; the default is the four float dtypes.
    """
    parsed = parse(schema)
    source = cxx.checked_text(parsed, "the source", source)
    function = declaration.read(parsed, source)
    binding = Binding(parsed, function)
    geometry = Geometry(parsed, grid, block, shared_bytes)
    served = list(dict.fromkeys(combinations(parsed, dtypes, _dtypes.FLOATS)))

    op = Definition(parsed, shape_functions=[_count_elements(parsed)])
    op.limits = {a.name: binding.ranges[a.name] for a in parsed.attrs if a.name in binding.ranges}
    op.deterministic = "atomic" not in source and not any(result.like for result in parsed.results)
    if reason := device.obstacle():
        op.obstacles["cuda"] = lambda: reason
        op.kernels = {("cuda", dtypes): partial(_uncompiled, reason) for dtypes in served}
        return Op(op)

    # Items lie along the grid's z, unless the function has a use for it.
    uses_z = geometry.has_z or bool(_READS_Z.search(cxx.without_comments(source)))
    uses_z = uses_z or bool(_MAY_HIDE_Z.search(source))
    launches = [_launch(parsed, dtypes, len(binding.sizes), not uses_z) for dtypes in served]
    text = "#include <jax_ops/nvrtc/function.h>\n"
    text += "".join(f"#undef {name}\n" for name in _OWN_CONSTANT.findall(source))
    text += f"{cxx.line_marker(parsed)}{function.source}\n\n"
    for dtypes, launch in zip(served, launches):
        text += binding.kernel(launch, dict(zip(parsed.variables, dtypes)))
    with cxx.pointing_into(parsed, "source", source):
        digest, kernels = device.build(parsed.name, text, launches)

    # The kernel gets the sizes that it names, and then its geometry.
    extras = [*binding.sizes, *map(str, geometry.sizes())]
    identity = hashlib.sha256(repr((source, extras)).encode()).hexdigest()[:12]
    origin = Origin(f"cuda_kernel-{identity}", digest, cxx.meaning(source))
    for dtypes, kernel in zip(served, kernels):
        slots = buffer_dtypes(parsed, dtypes)
        emit = BridgeKernel(origin, parsed, dtypes, kernel, slots, extras=extras)
        op.kernels["cuda", dtypes] = _within_limits(emit, binding, geometry)
        op.obstacles["cuda"] = partial(cuda_obstacle, kernel)
    return Op(op)


def _launch(schema: Schema, dtypes: DTypes, sizes: int, stacks_items: bool) -> device.Launch:
    outputs = enumerate(schema.outputs)
    return device.Launch(
        "_".join(["jax_ops", schema.name, *map(str, dtypes)]),
        tuple(map(device.attribute_param, schema.attrs)),
        len(schema.args),
        len(schema.outputs),
        trailing=sizes,
        stacks_items=stacks_items,
        unfilled=tuple(j for j, s in outputs if not (s.mut or s.like) and s.fill is None),
    )


def _count_elements(schema: Schema) -> UserFunction:
    """A shape function that adds `x_size` to the call's sizes, for each `x: T[...]`."""

    def count(
        items: Sequence[Sequence[jax.ShapeDtypeStruct]], _: object, sizes: dict[str, int]
    ) -> None:
        for arg, group in zip(schema.args, items):
            if arg.dims is None:
                sizes[f"{arg.name}_size"] = group[0].size if group else 0

    return count


def _within_limits(emit: BridgeKernel, binding: Binding, geometry: Geometry) -> Lowering:
    """Checks at lowering, which alone knows that the call is for a GPU."""

    def kernel(call: Call, operands: Arrays, tile_axes: int) -> Arrays:
        sizes = dict(call.sizes)
        needed = {*binding.sizes, *(name for size in geometry.sizes() for name in size.names)}
        for name in sorted(needed):
            if not isinstance(sizes.get(name), int):
                problem = (
                    f"its kernel needs the size {name}, which is symbolic or belongs only to "
                    "arguments that are absent"
                )
                raise ValueError(call.schema.explain(problem))
            if name in binding.sizes and sizes[name] > binding.ranges[name][1]:
                problem = f"{name} is {sizes[name]}, too large for its parameter. Make it int64_t"
                raise ValueError(call.schema.explain(problem))
        geometry.check(sizes)
        launch = results.evaluate(call.schema, "its launch", geometry.sizes(), sizes)
        extras = [*(sizes[name] for name in binding.sizes), *launch]
        return gpu_sums.run(partial(emit, extras=extras), call, operands, tile_axes)

    return kernel


def _uncompiled(reason: str, call: Call, operands: Arrays, tile_axes: int) -> NoReturn:
    raise Unavailable(call.schema.explain(f"its CUDA kernel was not compiled: {reason}"))
