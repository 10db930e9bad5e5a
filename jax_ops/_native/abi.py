"""The enums of abi.h, and the text that carries a call's layout and attributes to the bridge.

Stored programs hold that text, so it never changes meaning. Both kinds are integers with spaces
between them:

layout   FORMAT, the batch rank, the number of arguments and of results, a count and a `Use` for
         each, and for a random op one index stride for each batch axis.
attrs    for each value its `Kind`, a count, and the items: an integer, the bits of a double, or a
         length and the bytes of UTF-8 text.
"""

import struct
from collections.abc import Iterable, Sequence
from enum import IntEnum, IntFlag
from typing import Any

import numpy as np

from jax_ops._base import _dtypes

FORMAT = 1
PLATFORMS = {1: "cpu", 2: "cuda"}

Role = IntEnum("Role", "IN OUT ACC MUT KEY SCRATCH CONTEXT NUMBER TEXT DTYPE")
Form = IntEnum("Form", "ELEMENTWISE EACH WHOLE")
Purpose = IntEnum("Purpose", "VALUE DERIVATIVE EXPRESSION SHAPE GRADIENT HESSIAN")
Handling = IntFlag("Handling", "COLUMN_MAJOR CONSUMED")
Kind = IntEnum("Kind", "NONE INT FLOAT TEXT FUNCTION", start=0)
Trait = IntFlag("Trait", "WIDE_RESULTS ONLY_LAUNCHES")
Use = IntEnum("Use", "PLAIN ALIASED KEY IN_OUT SUM", start=0)
_KINDS = {"float": Kind.FLOAT, "str": Kind.TEXT, "function": Kind.FUNCTION}


def encode_layout(
    rank: int,
    args: Sequence[tuple[int, Use]],
    results: Sequence[tuple[int, Use]],
    index_strides: Sequence[int],
) -> str:
    slots = [number for slot in (*args, *results) for number in slot]
    return _join([FORMAT, rank, len(args), len(results), *slots, *index_strides])


def encode_values(values: Iterable[tuple[str, Any]]) -> str:
    """Takes pairs of an attribute's kind and its canonical value."""
    numbers: list[int] = []
    for kind, value in values:
        if value is None:
            numbers += [Kind.NONE, 0]
            continue
        items = value if isinstance(value, tuple) else (value,)
        numbers += [_KINDS.get(kind, Kind.INT), len(items)]
        for item in items:
            if isinstance(item, str):
                numbers += [len(item.encode()), *item.encode()]
            elif isinstance(item, float):
                numbers += struct.unpack("q", struct.pack("d", item))
            else:
                numbers.append(_dtypes.CODES[item] if isinstance(item, np.dtype) else item)
    return _join(numbers)


def _join(numbers: Iterable[int]) -> str:
    return " ".join(str(int(number)) for number in numbers)
