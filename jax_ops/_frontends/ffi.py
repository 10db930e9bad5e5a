"""Makes an op of XLA FFI handlers that know nothing of jax_ops."""

import ctypes
import hashlib
import os
import re
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_ops._base import _dtypes
from jax_ops._base.errors import SchemaError
from jax_ops._core import keys
from jax_ops._core.call import Call, Shape
from jax_ops._core.definition import Arrays, Definition
from jax_ops._core.op import Op
from jax_ops._frontends.served import combinations
from jax_ops._native import registry
from jax_ops._native.custom_call import custom_call
from jax_ops._schema import Schema, parse

_STAGES = frozenset(("instantiate", "prepare", "initialize", "execute"))
# What jax.ffi.ffi_call makes of Python's numbers.
_DEFAULT_TYPES = {"bool": np.dtype(bool), "int": np.dtype(np.int64), "float": np.dtype(np.float64)}

# The custom call targets of all adopted handlers, for export to allow.
TARGETS: list[str] = []

Handler = object  # A PyCapsule, or a dict of them by stage or by dtype.

_addresses: dict[str, list[int]] = {}  # Of the stages behind each target.
_registered: set[str] = set()
_namesakes: Counter[str] = Counter()
_lock = threading.Lock()


def from_ffi(
    schema: str,
    *,
    cpu: Handler = None,
    cuda: Handler = None,
    batched: bool = False,
    dtypes: Iterable[DTypeLike | tuple[DTypeLike, ...]] | None = None,
    attr_types: Mapping[str, DTypeLike | None] | None = None,
    version: str | None = None,
) -> Op:
    """Gives existing XLA FFI handlers a schema, and with it checks, batching and rules.

        dot = jo.from_ffi("dot(x: T[d], w: T[d]) -> T", cpu=jax.ffi.pycapsule(library.Dot))

    `cpu` and `cuda` each take what `jax.ffi.register_ffi_target` does, or a dict of those by dtype.
    A handler sees one item of core shape. With `batched`, it sees all of them behind one leading
    axis, which has the same length in every array. `dtypes` lists what a lone handler serves, by
    default the floats. `attr_types` gives the dtype in which the handler reads a number, if that is
    not 64 bits wide, or None for an attribute that it does not take.

    An exported program accepts only the same build of a handler, unless both have one `version`.
    """
    parsed = parse(schema)
    if cpu is None and cuda is None:
        raise TypeError(parsed.explain("from_ffi needs a handler, as cpu=, cuda= or both"))
    for result in parsed.results:
        if result.fill is not None:
            problem = (
                f"{result.name} cannot be filled, since the handler would get one more operand. "
                "Declare that operand as a `mut` argument"
            )
            raise SchemaError(parsed.explain(problem))
    op = Definition(parsed)
    dtypes = list(dtypes) if isinstance(dtypes, Iterator) else dtypes
    types = _attribute_types(parsed, attr_types or {})
    for name, dtype in types.items():
        if dtype is not None and dtype.kind in "iu":
            op.limits[name] = np.iinfo(dtype).min, np.iinfo(dtype).max
    for platform, given in (("cpu", cpu), ("cuda", cuda)):
        if given is None:
            continue
        by_dtype = isinstance(given, Mapping) and given and _STAGES.isdisjoint(given)
        if by_dtype and not parsed.variables:
            raise TypeError(
                parsed.explain(f"it has no dtype variable, so {platform}= is one handler")
            )
        for listed, handler in (
            given.items() if by_dtype and isinstance(given, Mapping) else [(None, given)]
        ):
            served = combinations(parsed, [listed] if by_dtype else dtypes, _dtypes.FLOATS)
            kernel = _Handler(
                parsed,
                platform,
                handler,
                batched,
                types,
                version and (version, str(listed and served)),
            )
            op.kernels |= {(platform, combination): kernel for combination in served}
    return Op(op)


def _attribute_types(
    schema: Schema, given: Mapping[str, DTypeLike | None]
) -> dict[str, np.dtype | None]:
    """The attributes that the handler takes, with the dtype of those that are numbers."""
    kinds = {attr.name: attr.kind for attr in schema.attrs}
    types = {name: _DEFAULT_TYPES.get(kind) for name, kind in kinds.items() if kind != "dtype"}
    for name, dtype in given.items():
        if name not in kinds:
            raise ValueError(schema.explain(f"attr_types names {name!r}, which is no attribute"))
        if dtype is None:
            types.pop(name, None)
            continue
        allowed = {"bool": "biu", "int": "iu", "float": "f"}.get(kinds[name], "")
        types[name] = chosen = np.dtype(dtype)
        if chosen.kind not in allowed or chosen == np.float16:
            problem = f"{name} is of type {kinds[name]}, so a handler cannot read it as {chosen}"
            raise TypeError(schema.explain(problem))
    return types


class _Handler:
    def __init__(
        self,
        schema: Schema,
        platform: str,
        handler: Handler,
        batched: bool,
        types: Mapping[str, np.dtype | None],
        version: object,
    ) -> None:
        stages = handler if isinstance(handler, Mapping) else {"execute": handler}
        are_capsules = all(type(stage).__name__ == "PyCapsule" for stage in stages.values())
        if not are_capsules or "execute" not in stages or not _STAGES.issuperset(stages):
            problem = (
                f"{platform}= takes a PyCapsule, or a dict of them by stage or by dtype, not "
                f"{handler!r:.60}. Wrap a ctypes function with jax.ffi.pycapsule"
            )
            raise TypeError(schema.explain(problem))
        self._platform, self._batched, self._types = platform, batched, types
        self.stages = dict(stages)
        addresses = [_address(stages[stage]) for stage in sorted(stages)]
        # XLA's error for a handler that is missing holds this name, which so says what to load.
        file, code = ("version", version) if version else _code_at(addresses)
        digest = registry.digest(str(schema), batched, code)[:16]
        self._target = f"jax_ops_ffi_{schema.name}_from_{file}_{digest}_{platform}"
        # Programs of release 0.1.0 know a handler only by its place among its namesakes.
        stem = f"{schema.name}_{hashlib.sha256(str(schema).encode()).hexdigest()[:8]}_{platform}"
        with _lock:
            while _addresses.setdefault(self._target, addresses) != addresses:
                self._target += "_again"
            _namesakes[stem] += 1
            self._names = [self._target, f"jax_ops_ffi_{stem}_{_namesakes[stem]}"]
            self._names += [f"{name}_tiled" for name in self._names if batched]
            TARGETS.extend(self._names)
        # A handler with state breaks jax.devices() if it is registered before the back end starts.
        if "instantiate" not in stages:
            self._register()

    def _register(self) -> None:
        platform = "CUDA" if self._platform == "cuda" else "cpu"
        with _lock:
            for name in set(self._names) - _registered:
                jax.ffi.register_ffi_target(name, self.stages, platform=platform)
                if name.endswith("_tiled"):
                    jax.ffi.register_ffi_target_as_batch_partitionable(name)
                _registered.add(name)

    def __call__(self, call: Call, operands: Arrays, tile_axes: int) -> Arrays:
        self._register()
        batch = call.batch_shape(operands)
        count = prod(batch)
        arrays = [
            _item_keys(call, x, batch) if spec.key else x for spec, x in zip(call.specs, operands)
        ]

        def rows(x: jax.Array) -> jax.Array:
            core = x.shape[call.rank :]
            return jnp.broadcast_to(x, (*batch, *core)).reshape(count, *core)

        def item(at: jax.Array) -> Arrays:
            index = jnp.unravel_index(at, batch)
            picks = [tuple(0 if n == 1 else i for i, n in zip(index, x.shape)) for x in arrays]
            return self._emit(call, [x[pick] for x, pick in zip(arrays, picks)], (), False)

        if count == 0:
            values: Arrays = [jnp.zeros((0, *r.core), r.dtype) for r in call.results]
        elif self._batched:
            values = self._emit(call, [rows(x) for x in arrays], (count,), tile_axes > 0)
        elif count == 1:
            values = self._emit(call, [x.reshape(x.shape[call.rank :]) for x in arrays], (), False)
        else:
            values = jax.lax.map(item, jnp.arange(count))
        return [
            call.conform(y.reshape((*batch, *r.core)), shape, r.dtype, r.spec.name, spread=False)
            for y, r, shape in zip(values, call.results, call.result_shapes(operands))
        ]

    def _emit(self, call: Call, arrays: Arrays, leading: Shape, tiled: bool) -> Arrays:
        attributes = {}
        for name, dtype in self._types.items():
            if (value := call.attrs[name]) is None:
                continue
            if dtype is None and isinstance(value, tuple):
                problem = f"XLA has no list of strings. Leave it out: attr_types={{{name!r}: None}}"
                raise TypeError(call.schema.explain(problem))
            attributes[name] = value if dtype is None else np.array(value, dtype)[()]
        updated = [(r.source, j) for j, r in enumerate(call.results) if r.spec.mut]
        return custom_call(
            self._target + "_tiled" * tiled,
            arrays,
            [((*leading, *result.core), result.dtype) for result in call.results],
            name=call.schema.name,
            aliases={source: j for source, j in updated if source is not None},
            tile_axes=int(tiled),
            attributes=attributes,
        )


def _address(capsule: object) -> int:
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
        ("PyCapsule_GetName", ctypes.pythonapi)
    )
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name(capsule))


def _code_at(addresses: list[int]) -> tuple[str, list[object]]:
    """The name of the file that holds some functions, and what tells them from any others."""
    file, code = "memory", list[object]()
    for address in addresses:
        info = (ctypes.c_void_p * 4)()  # Dl_info: the file's name and base, and the symbol's.
        ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), info)
        path = os.fsdecode(ctypes.string_at(info[0])) if info[0] else ""
        if os.path.isfile(path):
            file = re.sub(r"\W", "_", os.path.basename(path), flags=re.ASCII)
            code.append((_hash_of(path, info[1]), address - (info[1] or 0)))
        else:
            code.append(os.urandom(16))
    return file, code


@cache
def _hash_of(path: str, base: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _item_keys(call: Call, key: jax.Array, batch: Shape) -> jax.Array:
    """A handler cannot know an item's place in the call, so the place is folded into its key."""
    folded = jax.random.wrap_key_data(key[..., :2], impl="threefry2x32")
    for half in keys.places(call, key, batch, batch):
        folded = jnp.vectorize(jax.random.fold_in)(folded, half)
    return jax.random.key_data(folded)
