"""Ops of one name, among which the storage of the arguments chooses."""

from collections.abc import Iterable, Sequence
from operator import methodcaller
from typing import NoReturn

from jax_ops._core.definition import UserFunction
from jax_ops._core.op import Added, Op
from jax_ops._core.pickling import Remake
from jax_ops._core.storage import Value, kind_of
from jax_ops._schema import storage


class Overloaded(Op):
    """Rules belong to one overload, such as `op.overload("csr", "dense")`."""

    __module__ = "jax_ops"

    def __init__(self, ops: Sequence[Op]) -> None:
        self._ops = {storage.key(op._definition.schema): op for op in ops}
        super().__init__(ops[0]._definition)
        self.__signature__ = ops[0].__signature__
        self.__doc__ = self.schema

    @property
    def schema(self) -> str:
        return "; ".join(op.schema for op in self._ops.values())

    @property
    def platforms(self) -> tuple[str, ...]:
        return tuple(sorted({platform for op in self._ops.values() for platform in op.platforms}))

    def overload(self, *storages: str) -> Op:
        """The op for arguments that are, in turn, "dense", "csr" or "rows"."""
        key = storage.key_of(None if kind == "dense" else kind for kind in storages)
        if key not in self._ops:
            raise self._no_overload(storages)
        return self._ops[key]

    def __call__(self, /, *args: Value, **kwargs: Value) -> Value:
        for key, op in self._ops.items():
            later = op._schema.args[len(args) :]
            values = (*args, *(kwargs.get(arg.name) for arg in later))
            if storage.key_of(map(kind_of, values)) == key:
                return op(*args, **kwargs)
        named = [value for value in kwargs.values() if kind_of(value)]
        raise self._no_overload(kind_of(value) or "dense" for value in (*args, *named))

    def _pickle_as(self, remake: Remake) -> None:
        """A library knows its ops by name, so an overload is remade by way of this op."""
        self._remake = remake
        for op in self._ops.values():
            kinds = (arg.storage.kind if arg.storage else "dense" for arg in op._schema.args)
            op._pickle_as(Remake(methodcaller("overload", *kinds), remake))

    def __reduce__(self) -> tuple[object, ...]:
        if self._remake is None:
            return overloaded, tuple(self._ops.values())
        return *self._remake.call, [op._added for op in self._ops.values()]

    def __setstate__(self, added: list[Added]) -> None:  # type: ignore[override]
        for op, rules in zip(self._ops.values(), added):
            op.__setstate__(rules)

    def _no_overload(self, storages: Iterable[str]) -> TypeError:
        problem = f"no overload takes ({', '.join(storages)}). Convert the arguments for one"
        return TypeError(f"{self.name}: {problem}. Schemas: {self.schema}")

    def def_example(self, function: UserFunction) -> NoReturn:
        self._open("def_example", function)

    def _open(self, method: str, function: UserFunction, **options: object) -> NoReturn:
        problem = f'it is overloaded, so choose one, as in .overload("csr").{method}(...)'
        raise TypeError(f"{self.name}: {problem}. Schemas: {self.schema}")


def overloaded(*ops: Op) -> Op:
    """Joins ops of one name into one that chooses by the storage of its arguments.

        scale = jo.sparse.overloaded(scale_dense, scale_csr)

    The ops of a library are joined already.
    """
    if not ops or not all(isinstance(op, Op) for op in ops):
        raise TypeError("jax_ops.sparse.overloaded takes one or more ops")
    each = [one for op in ops for one in (op._ops.values() if isinstance(op, Overloaded) else [op])]
    keys = {storage.key(op._definition.schema) for op in each}
    if len({op.name for op in each}) > 1 or len(keys) < len(each):
        schemas = "; ".join(op.schema for op in each)
        raise ValueError(f"overloads must share a name and differ in storage. Schemas: {schemas}")
    return each[0] if len(each) == 1 else Overloaded(each)
