"""Checks a C++ kernel's parameters against its schema, and finds the dtypes that it serves."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops import _bridge
from jax_ops._base import _dtypes
from jax_ops._base.errors import SchemaError
from jax_ops._core.definition import DTypes
from jax_ops._native import abi
from jax_ops._native.abi import Form, Handling, Role
from jax_ops._schema import Array, Attribute, Schema, storage

_VIEWS = {Role.IN: "In", Role.OUT: "Out", Role.ACC: "Acc", Role.MUT: "Mut", Role.KEY: "Key"}
# The sparse values of JoRole.
_SPARSE = {
    11: ("csr", Role.IN),
    12: ("csr", Role.OUT),
    13: ("rows", Role.IN),
    14: ("rows", Role.OUT),
}


class _Param(NamedTuple):
    role: int
    dtype: int
    rank: int
    is_optional: bool = False
    is_list: bool = False
    kind: str | None = None  # The storage of the sparse view that it is the data of.
    handling: int = 0


def _expanded(kernel: _bridge.Kernel) -> Iterator[_Param]:
    """A kernel's parameters, with each sparse view as the parts that the schema has."""
    for param in kernel.params:
        if param.role not in _SPARSE:
            flags = bool(param.is_optional), bool(param.is_list)
            yield _Param(param.role, param.dtype, param.rank, *flags, handling=param.handling)
            continue
        (kind, role), index_dtype = _SPARSE[param.role], param.rank
        yield _Param(role, param.dtype, 1 if kind == "csr" else 2, kind=kind)
        yield _Param(role, index_dtype, 1)
        yield _Param(role, index_dtype, 1 if kind == "csr" else 0)
        yield _Param(role, _dtypes.CODES[np.dtype(bool)], 3)


def storage_key(kernel: _bridge.Kernel) -> storage.Key:
    """The storage that a kernel takes its arguments in."""
    pairs = (_SPARSE.get(param.role, (None, param.role)) for param in kernel.params)
    return storage.key_of(kind for kind, role in pairs if role in (Role.IN, Role.MUT, Role.KEY))


class Signature:
    def __init__(self, schema: Schema, kernel: _bridge.Kernel) -> None:
        self.schema, self.form = schema, Form(kernel.form)
        self.listed = tuple(_dtypes.BY_CODE[code] for code in kernel.dtypes)
        platform = abi.PLATFORMS[kernel.platform]
        self.method = platform if self.form == Form.WHOLE else self.form.name.lower()

        def having(*roles: Role) -> list[_Param]:
            return [param for param in _expanded(kernel) if param.role in roles]

        self.args = having(Role.IN, Role.MUT, Role.KEY)
        self.results = having(Role.OUT, Role.ACC)
        self.attrs = having(Role.NUMBER, Role.TEXT, Role.DTYPE)
        self.scratch = len(having(Role.SCRATCH))

    def check(self, scratch: int) -> None:
        schema, elementwise = self.schema, self.form == Form.ELEMENTWISE
        results = schema.outputs if elementwise else schema.results
        self._check_storage(self.args, schema.args, "In")
        self._check_storage(self.results, results, "Out")
        for what, params, specs in (
            ("array arguments", self.args, schema.args),
            ("results", self.results, results),
            ("attributes", self.attrs, schema.attrs),
        ):
            if len(params) != len(specs):
                names = ", ".join(spec.name for spec in specs) or "none"
                problem = f"has {len(params)} {what}, but the schema has {len(specs)} ({names})"
                if not elementwise and what != "attributes" and len(self.attrs) > len(schema.attrs):
                    problem += (
                        ". A plain number is an attribute: a scalar array is a view of rank 0"
                    )
                self._fail(problem)
        if self.form == Form.EACH and self.scratch != scratch:
            self._fail(f"takes {self.scratch} jo::Scratch, but .scratch sizes {scratch}")
        for param, attr in zip(self.attrs, schema.attrs):
            self._check_attribute(param, attr)
        for param, spec in zip((*self.args, *self.results), (*schema.args, *results)):
            if elementwise:
                self._check_element(param, spec)
            else:
                self._check_array(param, spec, is_result=not any(param is p for p in self.args))

    def handling(self) -> dict[str, Handling]:
        """The arrays that the kernel takes otherwise than the schema has them."""
        pairs = *zip(self.args, self.schema.args), *zip(self.results, self.schema.results)
        return {spec.name: Handling(param.handling) for param, spec in pairs if param.handling}

    def limits(self) -> Iterator[tuple[str, int, int]]:
        """The range of each int attribute that the kernel takes as a C++ integer."""
        for param, attr in zip(self.attrs, self.schema.attrs):
            if attr.kind == "int" and _dtypes.BY_CODE[param.dtype].kind in "iu":
                info = np.iinfo(_dtypes.BY_CODE[param.dtype])
                yield attr.name, int(info.min), int(info.max)

    def slot_dtypes(self) -> list[np.dtype]:
        """What the kernel takes for each argument, and then for each output."""
        updated = [p for p in self.args if p.role == Role.MUT]
        return [_dtypes.BY_CODE[param.dtype] for param in (*self.args, *updated, *self.results)]

    def served(self) -> DTypes:
        """The dtype of each variable, for a kernel that is not elementwise."""
        schema, names = self.schema, self.schema.variables
        if self.listed and len(self.listed) != len(names):
            self._fail(
                f"is a template of {len(self.listed)} dtypes, but the schema has {len(names)} "
                f"dtype variables ({', '.join(names) or 'none'})"
            )
        pairs = list(zip((*schema.args, *schema.outputs), self.slot_dtypes()))
        dtypes = self.listed or tuple(self._deduce(name, pairs) for name in names)
        for spec, taken in pairs:
            due = spec.dtype.resolve(dict(zip(names, dtypes)))
            widens = self.form == Form.EACH or spec.like
            if taken != due and not (widens and taken == _dtypes.compute(due)):
                at = "".join(f" at {name}={dtype}" for name, dtype in zip(names, dtypes))
                self._fail(f"takes {spec.name} as {taken}, but the schema makes it {due}{at}")
        return dtypes

    def _deduce(self, name: str, pairs: Sequence[tuple[Array, np.dtype]]) -> np.dtype:
        mine = [(spec.dtype, taken) for spec, taken in pairs if spec.dtype.variable == name]
        plain = [taken for spec, taken in mine if not spec.tie]
        return plain[0] if plain else _dtypes.real(mine[0][1])

    def _check_storage(self, params: Sequence[_Param], specs: Sequence[Array], way: str) -> None:
        for param, spec in zip(params, specs):
            whole = spec.whole if spec.part == "data" and not spec.like else None
            if whole and whole.storage and whole.storage.kind != param.kind:
                view = f"jo::{whole.storage.kind.title()}{way}<T>"
                view = f"jo::Batch<{view}>" if self.form == Form.WHOLE else view
                self._fail(f"must take {whole.name}, which is {whole.type}, as {view}")
            if param.kind and not whole:
                self._fail(f"takes {spec.name} as {param.kind}, but the schema has {spec.type}")

    def _check_element(self, param: _Param, spec: Array) -> None:
        if spec.key != (param.role == Role.KEY):
            self._fail(f"must take {spec.name} as {'jo::Random<X>' if spec.key else 'a number'}")
        if not spec.key and (spec.dims != () or spec.optional or spec.is_list):
            self._fail(f"takes plain numbers, but {spec.name} is {spec.type}. Use .each")

    def _check_array(self, param: _Param, spec: Array, is_result: bool) -> None:
        if is_result:
            role = Role.ACC if spec.like else Role.OUT
        else:
            role = Role.KEY if spec.key else Role.MUT if spec.mut else Role.IN
        rank = -1 if spec.dims is None else len(spec.dims)
        optional = spec.optional or (bool(spec.like) and bool(param.is_optional))
        due = (role, rank, optional, spec.is_list)
        if (param.role, param.rank, param.is_optional, param.is_list) == due:
            return
        view = f"jo::{_VIEWS[role]}"
        if not spec.key:
            view += f"<T, {'jo::any_rank' if rank < 0 else rank}>"
        view = f"jo::Batch<{view}>" if self.form == Form.WHOLE else view
        view = (
            f"jo::List<{view}>" if spec.is_list else f"jo::Optional<{view}>" if optional else view
        )
        self._fail(f"must take {spec.name}, which is {spec.type}, as {view}")

    def _check_attribute(self, param: _Param, attr: Attribute) -> None:
        if param.role == Role.NUMBER:
            kinds = {"b": ["bool"], "f": ["float"]}.get(_dtypes.BY_CODE[param.dtype].kind, ["int"])
        else:
            kinds = ["str" if param.role == Role.TEXT else "dtype"]
        taken = Attribute(attr.name, kinds[0], bool(param.is_optional), bool(param.is_list))
        if taken.type != attr.type:
            self._fail(f"takes {attr.name} as {taken.type}, but the schema makes it {attr.type}")

    def _fail(self, problem: str) -> NoReturn:
        raise SchemaError(self.schema.explain(f"its .{self.method} kernel {problem}"))


def elementwise_dtypes(schema: Schema, listed: Sequence[np.dtype]) -> dict[DTypes, np.dtype]:
    """For each way to bind the dtype variables, the listed dtype that the body runs in."""
    chosen = {}
    for dtypes in itertools.product(listed, repeat=len(schema.variables)):
        variables = dict(zip(schema.variables, dtypes))
        arrays = (*schema.args, *schema.results)
        mixed = {spec.dtype.resolve(variables) for spec in arrays if not spec.key}
        with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
            common = jnp.result_type(*mixed)
        # A half type would round the integers beside it.
        options = [_dtypes.compute(common), common] if len(mixed) > 1 else [common]
        if found := [dtype for dtype in options if dtype in listed]:
            chosen[dtypes] = found[0]
    if not chosen:
        problem = f"its arrays compute in {common}, which its .elementwise<...> does not list"
        raise SchemaError(schema.explain(problem))
    return chosen
