"""Builds and loads the kernels of one description, for one platform."""

import functools
import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from jax_ops import _bridge, _build, _compiler
from jax_ops._base import _dtypes
from jax_ops._base.errors import BuildError
from jax_ops._compiler import Description, GpuPlan, Plan, Signature, Target, Unsupported
from jax_ops._core.definition import Lowering
from jax_ops._frontends.kernel.targets import built, require_compiler, target_of
from jax_ops._frontends.strings import device
from jax_ops._native import library, registry
from jax_ops._native.abi import Role
from jax_ops._native.kernel import BridgeKernel, cuda_obstacle
from jax_ops._native.registry import Origin
from jax_ops._schema import Schema, Size
from jax_ops._schema.model import Array, Attribute, DTypeSpec

Loaded = tuple[Origin, _bridge.Kernel]

MANY = 1024  # Items, where their number is not known.

# While it is not None, each kernel for a CPU is put here by its name, with its number of items.
recorded: dict[str, tuple["Native", int]] | None = None


def schema_of(
    name: str,
    inputs: Sequence[jax.ShapeDtypeStruct],
    outputs: Sequence[jax.ShapeDtypeStruct],
    likes: Sequence[int | None] = (),
) -> Schema:
    """It is not parsed, so it may have any number of arrays."""

    def array(name: str, item: jax.ShapeDtypeStruct) -> Array:
        return Array(name, DTypeSpec(np.dtype(item.dtype).name), tuple(map(Size, item.shape)))

    results = [array(f"y{k}", item) for k, item in enumerate(outputs)]
    for j, k in enumerate(likes):
        results[j] = results[j] if k is None else replace(results[j], like=f"x{k}")
    args = tuple(array(f"x{k}", item) for k, item in enumerate(inputs))
    return Schema(name, args, (), tuple(results), named=False)


@functools.cache
def _compiler_state() -> list[tuple[str, int, int]]:
    """Changes whenever the source that a description gives may."""
    files = sorted(Path(_compiler.__file__).parent.rglob("*.py"))
    return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]


class Native:
    """Kernels of one name compute the same, and differ only in speed."""

    def __init__(self, description: Description, platform: str, labels: Sequence[str] = ()) -> None:
        self.description, self.name = description, description.name
        self._platform, self._labels = platform, labels
        arguments, results = (
            [jax.ShapeDtypeStruct(*pair) for pair in row]
            for row in (description.arguments, description.results)
        )
        schema = schema_of(self.name, arguments, results)
        if platform != "cpu":  # Its threads add to a sum, which must start from 0.
            pairs = zip(schema.results, description.convention.summed)
            schema = replace(
                schema, results=tuple(replace(y, fill=0) if on else y for y, on in pairs)
            )
        self.schema = replace(schema, attrs=(Attribute("group", "int"),))
        self._dtypes = [dtype for _, dtype in (*description.arguments, *description.results)]
        self._kernels: dict[int, Lowering] = {}  # By the number of items.

    def source(self, target: Target, items: int) -> tuple[Plan | GpuPlan, _compiler.Source]:
        """Raises Unsupported."""
        with blaming_us():
            plan, params = _compiler.plan(self.description, target, items), self._params()
        initialisers = [f"{{JO_ROLE_{Role(p.role).name}, {p.dtype}, {p.rank}}}" for p in params]
        signature = Signature(self.name, str(self.schema), initialisers, self._labels)
        if isinstance(plan, GpuPlan):
            return plan, _compiler.for_cuda(plan, signature, self._launch(plan).header())
        return plan, plan.for_cpu(signature)

    def _params(self) -> list[device.Param]:
        specs, count = [*self.schema.args, *self.schema.results], len(self.schema.args)
        params = [
            device.Param(
                Role.IN if k < count else Role.OUT, _dtypes.CODES[dtype], len(spec.dims or ())
            )
            for k, (spec, dtype) in enumerate(zip(specs, self._dtypes))
        ]
        params.insert(count, device.attribute_param(self.schema.attrs[0]))
        return params

    def _launch(self, plan: GpuPlan) -> device.Launch:
        counts = len(self.schema.args), len(self.schema.results)
        return device.Launch(
            self.name,
            tuple(self._params()),
            *counts,
            0,
            item_bytes=plan.memory.size,
            threads=plan.memory.threads,
            block_items=plan.memory.block_items,
            phases=plan.phases,
        )

    def kernel(self, items: int) -> Lowering:
        """Raises Unsupported."""
        if self._platform == "cpu" and recorded is not None:
            recorded.setdefault(self.name, (self, items))
        if items not in self._kernels:
            origin, kernel = self.loaded(items)
            described = replace(
                origin, meaning=(*registry.IN_NAME, self.description.text, str(items))
            )
            self._kernels[items] = self.bridged(described, kernel)
        return self._kernels[items]

    def loaded(self, items: int) -> Loaded:
        with _build.progress(self.description.function) as stage:
            stage("planning")
            return self._for_cpu(items) if self._platform == "cpu" else self._for_cuda(items)

    def bridged(
        self, origin: Origin, kernel: _bridge.Kernel, schema: Schema | None = None
    ) -> Lowering:
        return BridgeKernel(origin, schema or self.schema, (), kernel, self._dtypes)

    def _for_cpu(self, items: int) -> Loaded:
        if self.name in library.GENERATED and self.name not in built:
            return library.GENERATED[self.name]
        target, paths = target_of("cpu"), list[Path]()
        # The user's lines are no part of the key, so an edit that only moves them builds nothing.
        key = (self.name, repr(target), items, _compiler_state())
        try:
            if os.environ.get("JAX_OPS_DUMP") or not (paths := _build.recall(key)):
                texts = self.source(target, items)[1].files(target.threads)
                paths = [_build.stage(text, ".cc", self.name) for text in texts]
                _build.remember(key, paths)
            return build_and_open(self.name, paths)
        except _build.SourceError as error:
            raise _our_fault(paths[0], error) from None
        except BuildError as error:
            raise Unsupported(str(error)) from None

    def _for_cuda(self, items: int) -> Loaded:
        require_compiler("cuda")
        target = target_of("cuda")
        if len(self._dtypes) > target.most_arrays:
            raise Unsupported(
                f"on a GPU a kernel takes and gives at most {target.most_arrays} arrays"
            )
        plan, source = self.source(target, items)
        assert isinstance(plan, GpuPlan)
        try:
            digest, (kernel,) = device.build(
                self.name, source.text, [self._launch(plan)], may_fuse=False
            )
        except _build.SourceError as error:
            raise _our_fault(_build.stage(source.text, ".cu", self.name), error) from None
        except BuildError as error:
            raise Unsupported(str(error)) from None
        if reason := cuda_obstacle(kernel):
            raise Unsupported(reason)
        return Origin(self.name, digest, registry.IN_NAME), kernel


def build_and_open(name: str, paths: Sequence[Path]) -> Loaded:
    path = _build.build(paths, name=name, freestanding=True)
    built.add(name)
    library.open_library(path, name, immutable=True, meaning=())
    return library.GENERATED[name]


@contextmanager
def blaming_us() -> Iterator[None]:
    """Runs a part of the compiler, whose fault must not cost a program that JAX can run.

    It makes millions of objects and little garbage, so Python's collector rests meanwhile.
    """
    collects = gc.isenabled()
    if collects:
        gc.disable()
    try:
        yield
    except Unsupported:
        raise
    except Exception as error:
        problem = f"the compiler failed. That is a bug in jax_ops, please report it: {error!r:.300}"
        raise Unsupported(problem) from error
    finally:
        if collects:
            gc.enable()


def _our_fault(path: Path, error: BuildError) -> Unsupported:
    return Unsupported(
        f"the compiler refused the source that jax_ops wrote for it. That is a bug in jax_ops: "
        f"please report it, with the file {path}.\n{str(error)[:2000]}"
    )
