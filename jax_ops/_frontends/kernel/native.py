"""Builds and loads the kernels of one program, for one platform and convention."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from jax_ops import _bridge, _build
from jax_ops._base import _dtypes, _jax
from jax_ops._base.errors import BuildError
from jax_ops._build import nvrtc
from jax_ops._build.folders import cache_location
from jax_ops._codegen import schedule, sources
from jax_ops._codegen.flatten import Flat
from jax_ops._codegen.graph import Unsupported
from jax_ops._codegen.schedule import Convention, Schedule
from jax_ops._core.definition import Lowering
from jax_ops._frontends.strings import device
from jax_ops._native import library, registry
from jax_ops._native.abi import Role
from jax_ops._native.kernel import BridgeKernel
from jax_ops._native.registry import Origin
from jax_ops._schema import Schema, Size
from jax_ops._schema.model import Array, Attribute, DTypeSpec

MOST_SECONDS = 120  # That a build may take.
_MOST_DEVICE_ARRAYS = 128  # They must fit among a CUDA kernel's parameters.

# While it is not None, every kernel for a CPU is generated, and its source is put here by its name.
recorded: dict[str, str] | None = None
_built: set[str] = set()  # The names of the kernels that this process has built, and not loaded.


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


class Native:
    """Its name ends in a digest of what it computes. Kernels of one name differ only in speed."""

    def __init__(
        self,
        name: str,
        jaxpr: _jax.Jaxpr,
        flat: Flat,
        labels: Sequence[str],
        platform: str,
        convention: Convention,
    ) -> None:
        self._graph, self._platform = flat.graph, platform
        tables = (platform == "cpu" and any(convention.shared),) * len(flat.tables)
        pairs = zip(convention.widened, jaxpr.out_avals)
        widened = tuple(is_it and y.dtype in _dtypes.HALVES for is_it, y in pairs)
        self._convention = Convention(convention.shared + tables, convention.summed, widened)
        self._labels = [*labels, *["table"] * len(flat.tables)]
        outputs = [
            jax.ShapeDtypeStruct(y.shape, _dtypes.compute(y.dtype) if is_it else y.dtype)
            for y, is_it in zip(jaxpr.out_avals, widened)
        ]
        constants = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in flat.tables]
        schema = schema_of(name, [*jaxpr.in_avals, *constants], outputs)
        digest = registry.digest(flat.graph.digest(), repr(self._convention), str(schema))
        self.name = f"{name}_{digest[:20]}"
        self.schema = replace(schema, name=self.name, attrs=(Attribute("group", "int"),))
        self._dtypes = [spec.dtype.resolve({}) for spec in (*schema.args, *schema.results)]
        self._planner = schedule.Planner(self._graph, self._convention, platform)
        self._kernels: dict[str, Lowering] = {}  # By source.

    def plan(self, items: int) -> tuple[Schedule, str]:
        """The schedule for so many items, and its source."""
        chosen = self._planner.choose(items)
        params = self._params()
        initialisers = [f"{{JO_ROLE_{Role(p.role).name}, {p.dtype}, {p.rank}}}" for p in params]
        signature = sources.Signature(self.name, str(self.schema), initialisers, self._labels)
        if self._platform == "cpu":
            return chosen, sources.for_cpu(chosen, signature)
        return chosen, sources.for_cuda(chosen, signature, self._launch(chosen).header())

    def _params(self) -> list[device.Param]:
        specs = [*self.schema.args, *self.schema.results]
        params = [
            device.Param(
                Role.IN if k < len(self.schema.args) else Role.OUT,
                _dtypes.CODES[dtype],
                len(spec.dims or ()),
            )
            for k, (spec, dtype) in enumerate(zip(specs, self._dtypes))
        ]
        params.insert(len(self.schema.args), device.attribute_param(self.schema.attrs[0]))
        return params

    def _launch(self, chosen: Schedule) -> device.Launch:
        counts = len(self.schema.args), len(self.schema.results)
        return device.Launch(
            self.name,
            tuple(self._params()),
            *counts,
            0,
            item_bytes=chosen.workspace,
            team=chosen.team,
        )

    def kernel(self, items: int) -> Lowering:
        """Raises Unsupported."""
        is_shipped = self.name in library.GENERATED and self.name not in _built
        if self._platform == "cpu" and is_shipped and recorded is None:
            return self._bridged(*library.GENERATED[self.name])
        chosen, source = self.plan(items)
        if self._platform == "cpu" and recorded is not None:
            recorded.setdefault(self.name, source)
        if source not in self._kernels:
            found = (
                _load(self.name, source) if self._platform == "cpu" else self._nvrtc(chosen, source)
            )
            self._kernels[source] = self._bridged(*found)
        return self._kernels[source]

    def _bridged(self, origin: Origin, kernel: _bridge.Kernel) -> Lowering:
        return BridgeKernel(origin, self.schema, (), kernel, self._dtypes)

    def _nvrtc(self, chosen: Schedule, source: str) -> tuple[Origin, _bridge.Kernel]:
        if not nvrtc.find_nvrtc():
            raise Unsupported(nvrtc.MISSING)
        if len(self._dtypes) > _MOST_DEVICE_ARRAYS:
            raise Unsupported(
                f"on a GPU a kernel takes and gives at most {_MOST_DEVICE_ARRAYS} arrays"
            )
        try:
            digest, (kernel,) = device.build(
                self.name, source, [self._launch(chosen)], may_fuse=False
            )
        except BuildError as error:
            raise _our_fault(_build.stage(source, ".cu", self.name), error) from None
        return Origin(self.name, digest, registry.IN_NAME), kernel


def _load(name: str, source: str) -> tuple[Origin, _bridge.Kernel]:
    try:
        path = _build.stage(source, ".cc", name)
    except BuildError as error:  # The cache cannot be written.
        raise Unsupported(str(error)) from None
    try:
        return _build_and_open(name, path)
    except _build.NoCompilerError as error:
        raise Unsupported(str(error)) from None
    except _build.BuildTimeoutError:
        advice = "Write its Python loops with lax.scan or lax.fori_loop"
        raise Unsupported(f"building it took more than {MOST_SECONDS} s. {advice}") from None
    except BuildError as error:
        raise _our_fault(path, error) from None


def _build_and_open(name: str, path: Path) -> tuple[Origin, _bridge.Kernel]:
    built = _build.build([path], name=name, timeout=MOST_SECONDS)
    _built.add(name)
    library.open_library(built, name, immutable=True, meaning=())
    return library.GENERATED[name]


def _our_fault(path: Path, error: BuildError) -> Unsupported:
    return Unsupported(
        f"the compiler refused the source that jax_ops wrote for it. That is a bug in jax_ops: "
        f"please report it, with the file {path}.\n{str(error)[:2000]}"
    )


def _find_in_cache(wanted: registry.Wanted) -> None:
    """Serves a stored program from a source that an earlier process left in the build cache."""
    is_ours = wanted.meaning == registry.IN_NAME and wanted.op.isidentifier()
    if is_ours and (paths := list(cache_location().glob(f"inline/*/{wanted.op}.cc"))):
        _build_and_open(wanted.op, max(paths, key=lambda path: path.stat().st_mtime))


registry.FINDERS.append(_find_in_cache)
