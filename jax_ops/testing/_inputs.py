"""Makes inputs from a schema, or varies those that the user gave."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from math import prod
from operator import itemgetter
from typing import Any, Protocol, Self

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_ops._base import _dtypes, _jax
from jax_ops._core import arguments, keys, storage
from jax_ops._core.attrs import Attrs
from jax_ops._core.definition import Definition, DTypes
from jax_ops._schema import NO_DEFAULT, Array, Attribute, Size

# Distinct and odd, so that swapped axes and vector tails show. The others suit choosier ops.
_SIZES = [(19, 5, 3, 7, 2), (16, 4, 2, 8), (4,), (1,)]
_BATCH = (2, 3)
_WHOLE = (Size("rows of [...]"), Size("columns of [...]"))
_GUESSES = {"bool": False, "int": 3, "float": 0.5, "dtype": np.dtype(np.float32)}


class Inputs(Protocol):
    """A recipe for the inputs of one call."""

    @property
    def attrs(self) -> Mapping[str, Any]: ...
    @property
    def dtypes(self) -> DTypes: ...
    def make(self) -> tuple[Any, ...]: ...
    def at(self, dtypes: DTypes) -> Self: ...
    def redrawn(self, seed: int) -> Self:
        """Other values of the same shapes."""

    def batched(self) -> Self:
        """With leading dimensions, some of them broadcast, if the recipe is free to choose."""

    def variations(self, elements: int) -> Iterator[Self]:
        """Other sizes, one of them of about `elements`, and other attributes."""

    def smaller(self) -> Iterator[Self]:
        """Smallest first."""


def _takes_batch(op: Definition) -> bool:
    return all(output.dims is not None for output in op.schema.outputs)


def _retyped(op: Definition, attrs: Mapping[str, Any], dtypes: DTypes) -> dict[str, Any]:
    """A dtype attribute may be a dtype variable too."""
    variables = dict(zip(op.schema.variables, dtypes))
    return {
        a.name: variables.get(a.name, attrs[a.name]) for a in op.schema.attrs if a.name in attrs
    }


@dataclass(frozen=True)
class Generated:
    op: Definition
    attrs: Mapping[str, Any]
    dtypes: DTypes
    sizes: Mapping[str, int]
    positive: bool = False  # Floats lie in (0, 1), and not around zero.
    optionals: bool = True
    flags: tuple[str, ...] = ()  # The bool attributes that the user left open.
    batch: tuple[int, ...] = ()
    seed: int = 0

    def make(self) -> tuple[Any, ...]:
        rng = np.random.default_rng(self.seed)
        variables = dict(zip(self.op.schema.variables, self.dtypes))
        sizes = {**self.attrs, **self.sizes}
        inputs: list[Any] = []
        declared = [arg.name for arg in self.op.schema.declared.args]
        for spec in self.op.schema.args:
            leading = self._leading(declared.index((spec.whole or spec).name), spec)
            shape = leading + tuple(dim.evaluate(sizes) for dim in _dims(spec))
            if spec.part in ("indices", "indptr", "count"):
                capacity = inputs[-1].shape[len(leading)]
                part = _structure(rng, spec, shape, sizes, capacity)
                inputs.append(np.asarray(part, spec.dtype.resolve(variables)))
                continue
            count = 0 if spec.optional and not self.optionals else 2 if spec.is_list else 1
            dtype = spec.dtype.resolve(variables)
            arrays = [self._draw(rng, spec, shape, dtype) for _ in range(count)]
            inputs.append(None if not count else arrays if spec.is_list else arrays[0])
        return tuple(inputs)

    def _leading(self, position: int, spec: Array) -> tuple[int, ...]:
        if spec.dims is None or spec.key:
            return ()
        # Every other argument is broadcast along the first axis.
        is_broadcast = position % 2 and len(self.batch) > 1 and not spec.mut
        return self.batch[1:] if is_broadcast else self.batch

    def _draw(
        self, rng: np.random.Generator, spec: Array, shape: tuple[int, ...], dtype: np.dtype
    ) -> np.ndarray:
        if spec.key:
            return rng.integers(2**32, size=shape, dtype=np.uint32)
        if dtype.kind == "b":
            return np.asarray(rng.random(shape) < 0.7)
        if dtype.kind in "iu":
            # An integer may be an index into any dimension.
            bound = min([*self.sizes.values(), 5])
            return np.asarray(rng.integers(self.positive and bound > 1, bound or 1, shape), dtype)
        draw = rng.uniform(0.1, 0.9, (2, *shape)) if self.positive else rng.normal(size=(2, *shape))
        real, imaginary = draw.astype(np.float32)
        return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)

    def at(self, dtypes: DTypes) -> Self:
        return replace(self, dtypes=dtypes, attrs=_retyped(self.op, self.attrs, dtypes))

    def redrawn(self, seed: int) -> Self:
        return replace(self, seed=seed)

    def batched(self) -> Self:
        batch = _BATCH if self.sizes else (2, 19)
        return replace(self, batch=batch) if _takes_batch(self.op) else self

    def variations(self, elements: int) -> Iterator[Self]:
        names = list(self.sizes)
        if names:
            yield replace(self, sizes=dict.fromkeys(names, 1))
            yield replace(self, sizes={**self.sizes, names[0]: 64})
        for name in names:
            yield replace(self, sizes={**self.sizes, name: 0})
        if len(names) > 1:
            yield replace(self, sizes=dict(zip(names, cycle((3, 33, 2, 9)))))
        if _takes_batch(self.op):
            largest = max((x.size for x in jax.tree.leaves(self.make())), default=1)
            yield replace(self, batch=(0,))
            yield replace(self, batch=(elements // max(largest, 1) | 1,))
        if self.optionals and any(arg.optional for arg in self.op.schema.args):
            yield replace(self, optionals=False)
        for name in self.flags:
            yield replace(self, attrs={**self.attrs, name: not self.attrs[name]})

    def smaller(self) -> Iterator[Self]:
        if self.batch:
            yield replace(self, batch=())
        for batch in ((2,), (2, 1), (max(prod(self.batch) // 16, 3),)):
            if prod(batch) < prod(self.batch):
                yield replace(self, batch=batch)
        for name, size in self.sizes.items():
            for less in dict.fromkeys((1, 2, size // 2)):
                if 0 < less < size:
                    yield replace(self, sizes={**self.sizes, name: less})


def _structure(
    rng: np.random.Generator,
    spec: Array,
    shape: tuple[int, ...],
    sizes: Mapping[str, int],
    capacity: int,
) -> np.ndarray:
    """A part of a valid sparse matrix, with indices out of order, repeats and padding."""
    assert spec.whole and spec.whole.storage
    rows, columns = (dim.evaluate(sizes) for dim in _dims(spec.whole))
    bound = columns if spec.whole.storage.kind == "csr" else rows
    used = capacity - capacity // 4 if rows and bound else 0
    if spec.part == "indices":
        return rng.integers(max(bound, 1), size=shape)
    if spec.part == "count":
        return np.full(shape, used)
    ends = np.sort(rng.integers(used + 1, size=shape))
    ends[..., 0], ends[..., -1] = 0, used
    return ends


def _dims(spec: Array) -> tuple[Size, ...]:
    return _WHOLE if spec.dims is None else spec.dims


def proposals(op: Definition, given: Mapping[str, Any], dtypes: DTypes) -> Iterator[Generated]:
    """Recipes for an op that may refuse some, the most searching first."""
    schema = op.schema
    attributes = {attr.name for attr in schema.attrs}
    # The innermost dimensions come first, and get the longest sizes.
    depths = [
        (-k, dim) for arg in schema.args for k, dim in enumerate(_dims(arg), -len(_dims(arg)))
    ]
    names = [n for _, dim in sorted(depths, key=lambda pair: pair[0]) for n in sorted(dim.names)]
    names = [name for name in dict.fromkeys(names) if name not in attributes]
    flags = tuple(a.name for a in schema.attrs if a.type == "bool" and a.name not in given)
    choices = [
        {a.name: given[a.name] if a.name in given else _guess(op, a, moved) for a in schema.attrs}
        for moved in (True, False)
    ]
    for optionals in (True, False)[: 1 + any(arg.optional for arg in schema.args)]:
        for attrs in choices[: 1 + (choices[0] != choices[1])]:
            for sizes in _SIZES if names else _SIZES[:1]:
                named = dict(zip(names, cycle(sizes)))
                yield Generated(op, attrs, dtypes, named, False, optionals, flags).at(dtypes)


def _guess(op: Definition, attr: Attribute, moved: bool) -> Any:
    if attr.default is not NO_DEFAULT:
        # At a default of 0 or 1, a rule that forgets the attribute may be right.
        return (attr.default * 0.75 or 0.25) if moved and attr.type == "float" else attr.default
    if attr.optional:
        return None
    if attr.is_list or attr.kind == "str":
        problem = f"opcheck cannot guess {attr.name}. Give it by keyword, or in a def_example"
        raise TypeError(op.schema.explain(problem))
    return _GUESSES[attr.kind]


@dataclass(frozen=True)
class Given:
    """The user's inputs. Their core dimensions stay, since other values might not be valid."""

    op: Definition
    attrs: Mapping[str, Any]
    dtypes: DTypes
    inputs: tuple[Any, ...]
    others: Sequence["Given"] = ()

    @classmethod
    def of(cls, op: Definition, args: Sequence[Any], attrs: Mapping[str, Any]) -> Self:
        """Raises as the op does for bad arguments."""
        schema = op.schema
        parts = storage.split_inputs(schema, arguments.padded(schema.declared, args))
        args = jax.tree.map(lambda x: x[...] if _jax.is_ref(x) else x, tuple(parts))
        call, _, _ = arguments.prepare(op, args, Attrs(op, attrs))
        flat = [
            np.asarray(keys.words(schema, spec.name, jax.numpy.asarray(x)) if spec.key else x)
            for spec, x in zip(call.specs, jax.tree.leaves(args))
        ]
        return cls(op, dict(attrs), call.dtypes, call.inputs(flat)).at(call.dtypes)

    def _mapped(self, function: Callable[..., ArrayLike]) -> Self:
        pairs = zip(self.op.schema.args, self.inputs)
        inputs = [jax.tree.map(lambda x, s=s: np.asarray(function(s, x)), xs) for s, xs in pairs]
        return replace(self, inputs=tuple(inputs))

    def make(self) -> tuple[Any, ...]:
        return self.inputs

    def at(self, dtypes: DTypes) -> Self:
        variables = dict(zip(self.op.schema.variables, dtypes))

        def convert(spec: Array, x: np.ndarray) -> np.ndarray:
            dtype = spec.dtype.resolve(variables)
            return (x if dtype.kind == "c" else x.real).astype(dtype)

        attrs = _retyped(self.op, self.attrs, dtypes)
        return replace(self._mapped(convert), dtypes=dtypes, attrs=attrs)

    def redrawn(self, seed: int) -> Self:
        def scaled(spec: Array, x: np.ndarray) -> np.ndarray:
            if spec.key:
                return x ^ np.uint32(seed)
            return (x * (1 - seed / 16)).astype(x.dtype) if _dtypes.is_inexact(x.dtype) else x

        return self._mapped(scaled)

    def batched(self) -> Self:
        return self

    def variations(self, elements: int) -> Iterator[Self]:
        yield from self.others  # type: ignore[misc]
        if _takes_batch(self.op):
            yield self._along_batch(lambda x: x[None][:0])

    def smaller(self) -> Iterator[Self]:
        for axis, size in enumerate(self._batch):
            for less in dict.fromkeys((1, 2, size // 2)):
                if 0 < less < size:
                    index = (*[slice(None)] * axis, slice(less))
                    yield self._along_batch(itemgetter(index))

    @property
    def _batch(self) -> tuple[int, ...]:
        pairs = zip(self.op.schema.args, self.inputs)
        shapes = [_leading_shape(spec, x) for spec, xs in pairs for x in jax.tree.leaves(xs)]
        return np.broadcast_shapes(*shapes)

    def _along_batch(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        """Applies a function to the arrays, once they have all leading axes."""
        rank = len(self._batch)

        def apply(spec: Array, x: np.ndarray) -> np.ndarray:
            missing = (1,) * (rank - len(_leading_shape(spec, x)))
            return x if spec.dims is None else function(x.reshape(missing + x.shape))

        return self._mapped(apply)


def _leading_shape(spec: Array, x: np.ndarray) -> tuple[int, ...]:
    return () if spec.dims is None else x.shape[: x.ndim - len(spec.dims)]


def from_example(op: Definition, attrs: Mapping[str, Any], draws: int = 3) -> Given:
    def draw(seed: int) -> Given:
        assert op.example
        made = op.example(np.random.default_rng(seed))
        args, own = made if isinstance(made, tuple) else (made,), {}
        if args and isinstance(args[-1], Mapping):
            args, own = args[:-1], dict(args[-1])
        return Given.of(op, args, {**own, **attrs})

    return replace(draw(0), others=[draw(seed) for seed in range(1, draws)])
