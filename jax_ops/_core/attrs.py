"""The attribute values of one call."""

from collections.abc import Iterator, Mapping
from typing import Any

from jax_ops._core.definition import Definition
from jax_ops._schema import NO_DEFAULT, values


class Attrs(Mapping[str, Any]):
    """Hashable, and unlike Python's own equality it tells 0.0 from -0.0, and finds NaN equal."""

    def __init__(self, op: Definition, given: Mapping[str, Any]) -> None:
        schema = op.schema
        names = [attr.name for attr in schema.attrs]
        for name in given:
            if name not in names:
                raise TypeError(schema.explain(f"it has no argument or attribute named {name}"))
        self._values: dict[str, Any] = {}
        for attr in schema.attrs:
            value = given.get(attr.name, attr.default)
            if value is NO_DEFAULT:
                raise TypeError(schema.explain(f"give the attribute {attr.name}, by keyword"))
            try:
                self._values[attr.name] = values.canonical(attr, value)
            except (TypeError, ValueError) as error:
                raise type(error)(schema.explain(str(error))) from None
        for name, (low, high) in op.limits.items():
            value = self._values[name]
            for item in value if isinstance(value, tuple) else [value]:
                if item is not None and not low <= item <= high:
                    problem = f"{name} is {item}, but its kernel takes {low} to {high}"
                    raise ValueError(schema.explain(problem))
        self._text = ", ".join(f"{name}={value!r}" for name, value in self._values.items())

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Attrs) and self._text == other._text

    def __repr__(self) -> str:
        return self._text
