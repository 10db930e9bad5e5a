"""Prints a flow, for people."""

import sys
from collections.abc import Iterator, Sequence

import numpy as np

from jax_ops._compiler.tensor.flow import Flow, Reading, Tensor

_MOST_SHOWN = 8  # Elements of a constant.


def flow_text(flow: Flow) -> str:
    names: dict[Tensor, str] = {}

    def defined(tensors: Sequence[Tensor]) -> str:
        return ", ".join(f"{names.setdefault(x, f't{len(names)}')}: {x}" for x in tensors)

    def used(tensors: Sequence[Tensor]) -> str:
        return ", ".join(names.get(x, "?") for x in tensors)

    def lines(body: Flow, indent: str) -> Iterator[str]:
        yield f"{indent}({defined(body.inputs)}):"
        for each in body.instructions:
            params = [f"{name}={_shown(value)}" for name, value in each.params.items()]
            words = " ".join(filter(None, [each.kind, used(each.inputs), *params]))
            results = f"{defined(each.outputs)} = " if each.outputs else ""
            yield f"{indent}  {results}{words}"
            for inner in each.bodies:
                yield from lines(inner, indent + "    ")
        yield f"{indent}  return {used(body.outputs)}"

    return "\n".join(lines(flow, ""))


def _shown(value: object) -> str:
    if isinstance(value, np.ndarray):
        return np.array2string(value.ravel(), threshold=_MOST_SHOWN, max_line_width=sys.maxsize)
    if isinstance(value, Reading):
        source, start, step = value
        if source is None:
            return str(start)
        return (f"{start}+" if start else "") + (f"{step}*" if step != 1 else "") + f"i{source}"
    if type(value) is tuple:
        return f"({', '.join(map(_shown, value))})"
    return str(value)
