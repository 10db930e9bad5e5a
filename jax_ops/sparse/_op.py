"""An op with sparse arrays, as a thin layer over the dense op on their parts."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core.definition import Definition
from jax_ops._core.op import Op
from jax_ops._schema import Array, storage
from jax_ops.sparse import _indices
from jax_ops.sparse._csr import CSR
from jax_ops.sparse._matrix import Matrix
from jax_ops.sparse._rows import RowSparse

TYPES: dict[str, type[Matrix]] = {"csr": CSR, "rows": RowSparse}


class SparseOp(Op):
    """Callers and rules see matrices. A (co)tangent is a matrix with its primal's structure."""

    __module__ = "jax_ops"

    def __init__(self, definition: Definition) -> None:
        super().__init__(definition)
        self._declared = definition.schema.declared
        self._face = Definition(self._declared)
        self._public = [spec for spec in self._declared.outputs if not spec.saved]
        parts = {arg.name for arg in definition.schema.args if arg.part not in (None, "shape")}
        parameters = self.__signature__.parameters.values()
        self.__signature__ = inspect.Signature([p for p in parameters if p.name not in parts])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            bound = self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(self._declared.explain(str(error))) from None
        inputs = [bound.arguments.pop(arg.name, None) for arg in self._declared.args]
        flat = super().__call__(*self._split_inputs(inputs), **bound.arguments)
        values = self._join(self._public, flat, inputs)
        for spec, value in zip(self._public, values):
            if spec.storage and not spec.like:
                self._require_fit(spec, value, value.indices.dtype)
        return self._face.as_result(*values)

    def def_jvp(self, rule: Any = None, *, symbolic_zeros: bool = False) -> Any:
        if rule is None:
            return partial(self.def_jvp, symbolic_zeros=symbolic_zeros)

        def adapted(inputs: Any, outputs: Any, tangents: Any, /, **attrs: Any) -> Any:
            xs, ys, public = self._point(inputs, outputs)
            returned = rule(xs, ys, self._dots(self._declared.args, tangents, xs), **attrs)
            return self._split_dots(self._public, returned, public, "jvp")

        return self._define("def_jvp", rule, adapted, symbolic_zeros=symbolic_zeros)

    def def_vjp(self, rule: Any = None, *, symbolic_zeros: bool = False) -> Any:
        if rule is None:
            return partial(self.def_vjp, symbolic_zeros=symbolic_zeros)

        def adapted(inputs: Any, outputs: Any, cotangents: Any, /, **attrs: Any) -> Any:
            xs, ys, public = self._point(inputs, outputs)
            if symbolic_zeros:
                attrs["wanted"] = tuple(g[0] for g in groups(self._declared.args, attrs["wanted"]))
            dots = self._face.as_result(*self._dots(self._public, cotangents, public))
            return self._split_dots(self._declared.args, rule(xs, ys, dots, **attrs), xs, "vjp")

        return self._define("def_vjp", rule, adapted, symbolic_zeros=symbolic_zeros)

    def def_transpose(self, rule: Any = None, linear: str | None = None) -> Any:
        if rule is None:
            return partial(self.def_transpose, linear=linear)
        args = self._declared.args
        name = linear or next((arg.name for arg in args if not arg.key), "")
        if any(spec.storage and not spec.like for spec in self._public):
            problem = "a transpose rule would not see the structure of its result. Use def_vjp"
            raise ValueError(self._declared.explain(problem))

        def adapted(inputs: Any, cotangents: Any, /, **attrs: Any) -> Any:
            xs = self._join(args, inputs)
            dots = self._face.as_result(*self._join(self._public, cotangents, xs))
            k = [arg.name for arg in args].index(name)
            return self._values(args[k], rule(xs, dots, **attrs), xs[k], "transpose")

        self._define("def_transpose", rule, adapted, linear=storage.values_of(self._declared, name))
        self._added[-1] = "def_transpose", rule, {"linear": name}
        return rule

    def def_reference(self, function: Any) -> Any:
        def adapted(*inputs: Any, **attrs: Any) -> Any:
            xs = self._join(self._declared.args, inputs)
            values = self._one_each(self._public, function(*xs, **attrs), "the reference")
            named = dict(zip((arg.name for arg in self._declared.args), xs))
            flat: list[Any] = []
            for spec, value in zip(self._public, values):
                if spec.like:
                    flat.append(self._values(spec, value, named[spec.like], "reference"))
                else:
                    flat += self._split(spec, value)
            return flat[0] if len(flat) == 1 else tuple(flat)

        return self._define("def_reference", function, adapted)

    def def_shape(self, function: Any) -> Any:
        def adapted(*inputs: Any, **attrs: Any) -> Any:
            return function(*self._join(self._declared.args, inputs), **attrs)

        return self._define("def_shape", function, adapted)

    def def_example(self, function: Any) -> Any:
        def adapted(rng: np.random.Generator) -> Any:
            made = function(rng)
            made = made if isinstance(made, tuple) else (made,)
            # A dict of attributes may follow the inputs.
            attrs = made[-1:] if made and isinstance(made[-1], dict) else ()
            return (*self._split_inputs(made[: len(made) - len(attrs)]), *attrs)

        super().def_example(adapted)
        return function

    def _define(self, method: str, function: Any, adapted: Any, **options: Any) -> Any:
        getattr(Op, method)(self, adapted if callable(function) else function, **options)
        self._added[-1] = method, function, options  # A pickle needs the author's function.
        return function

    def __setstate__(self, added: list[tuple[str, Any, dict[str, Any]]]) -> None:
        for method, function, options in added:
            getattr(self, method)(function, **options)

    def _split_inputs(self, inputs: Sequence[Any]) -> list[Any]:
        return [
            x for arg, value in zip(self._declared.args, inputs) for x in self._split(arg, value)
        ]

    def _split(self, spec: Array, value: Any) -> list[Any]:
        if not spec.storage:
            if isinstance(value, Matrix):
                problem = f"{spec.name} must be dense, not {type(value).__name__}. Use .to_dense()"
                raise TypeError(self._declared.explain(problem))
            return [value]
        due = TYPES[spec.storage.kind]
        if not isinstance(value, due):
            name = f"jax_ops.sparse.{due.__name__}"
            problem = f"{spec.name} must be a {name}, not {type(value).__name__}"
            raise TypeError(self._declared.explain(f"{problem}. Use its from_dense or from_scipy"))
        data, *structure = value._leaves
        if spec.storage.index.name == "int32" and value.indices.dtype != np.int32:
            self._require_fit(spec, value, _indices.INT32)
            structure = [_indices.convert(x, _indices.INT32) for x in structure]
        symbolic = any(map(jax.export.is_symbolic_dim, value.shape))
        empty: Callable[..., Any] = jnp.zeros if symbolic else np.zeros
        return [data, *structure, empty((0, *value.shape), bool)]

    def _require_fit(self, spec: Array, value: Matrix, dtype: np.dtype) -> None:
        assert spec.storage
        if not _indices.fits(dtype, *value.shape, value.capacity):
            problem = f"{spec.name} is too large for {dtype} indices"
            fix = f"Declare it as {spec.storage.kind}[int64]"
            raise ValueError(self._declared.explain(f"{problem}. {fix}"))

    def _join(self, specs: Sequence[Array], flat: Any, inputs: Sequence[Any] = ()) -> Any:
        """One value for each of `specs`. A `like` result takes its structure from `inputs`."""
        named = dict(zip((arg.name for arg in self._declared.args), inputs))
        return tuple(_joined(s, group, named) for s, group in zip(specs, groups(specs, flat)))

    def _point(self, inputs: Any, outputs: Any) -> tuple[Any, Any, list[Any]]:
        """A rule's inputs and outputs, and the outputs that have (co)tangents."""
        specs = self._declared.outputs
        xs = self._join(self._declared.args, inputs)
        ys = self._join(specs, outputs, xs)
        return xs, self._face.as_outputs(*ys), [y for s, y in zip(specs, ys) if not s.saved]

    def _dots(self, specs: Sequence[Array], flat: Any, primals: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(
            primal._with(dot) if spec.storage and dot is not None else dot
            for spec, (dot, *_), primal in zip(specs, groups(specs, flat), primals)
        )

    def _split_dots(
        self, specs: Sequence[Array], returned: Any, primals: Sequence[Any], rule: str
    ) -> Any:
        if returned is None:
            return None
        flat: list[Any] = []
        for spec, dot, x in zip(
            specs, self._one_each(specs, returned, f"its {rule} rule"), primals
        ):
            flat += [self._values(spec, dot, x, rule), *[None] * (_width(spec) - 1)]
        return tuple(flat)

    def _one_each(self, specs: Sequence[Array], returned: Any, source: str) -> Sequence[Any]:
        values = (returned,) if len(specs) == 1 and not isinstance(returned, tuple) else returned
        if not isinstance(values, tuple | list) or len(values) != len(specs):
            names = ", ".join(spec.name for spec in specs)
            raise TypeError(
                self._declared.explain(f"{source} must return one value each for {names}")
            )
        return values

    def _values(self, spec: Array, given: Any, primal: Any, source: str) -> Any:
        """The values of a matrix that must have the structure of `primal`."""
        if not isinstance(given, Matrix):
            return given
        if not spec.storage:
            problem = f"its {source} gives a sparse matrix for {spec.name}. Use .to_dense()"
            raise TypeError(self._declared.explain(problem))
        if any(a is not b for a, b in zip(given._leaves[1:], primal._leaves[1:])):
            problem = (
                f"its {source} gives a matrix that need not have the structure of {spec.name}. "
                f"Return {spec.name}.with_data(values), or the values alone"
            )
            raise TypeError(self._declared.explain(problem))
        return given.data


def _width(spec: Array) -> int:
    return len(storage.PARTS[spec.storage.kind]) if spec.storage and not spec.like else 1


def groups(specs: Sequence[Array], flat: Any) -> list[list[Any]]:
    """The parts of each array, from a tuple of all parts or from a bare value."""
    items = iter(flat if isinstance(flat, tuple) else (flat,))
    return [[next(items) for _ in range(_width(spec))] for spec in specs]


def _joined(spec: Array, parts: Sequence[Any], inputs: Mapping[str, Any]) -> Any:
    if not spec.storage or parts[0] is None:
        return parts[0]
    if spec.like:
        return inputs[spec.like]._with(parts[0])
    return TYPES[spec.storage.kind].tree_unflatten(parts[-1].shape[-2:], parts[:-1])
