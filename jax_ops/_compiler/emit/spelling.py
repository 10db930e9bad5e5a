"""How C++ spells types, numbers and text."""

import numpy as np

from jax_ops._compiler.scalar.ir import BOOL

_SPECIAL = {
    "bfloat16": "jo::bfloat16",
    "bool": "bool",
    "float16": "jo::half",
    "float32": "float",
    "float64": "double",
}


def element_type(dtype: np.dtype) -> str:
    return _SPECIAL.get(dtype.name, f"{dtype.name}_t")


def value_type(dtype: np.dtype, lanes: int) -> str:
    """One of those that generated/values.h declares."""
    name = "b1" if dtype == BOOL else f"{dtype.kind}{8 * dtype.itemsize}"
    return name.upper() if lanes > 1 else name


def quoted(text: str) -> str:
    """A string literal."""
    data = text.encode(errors="surrogateescape")
    plain = (32 <= byte < 127 and chr(byte) not in '"\\?' for byte in data)
    return '"' + "".join(chr(b) if ok else f"\\{b:03o}" for b, ok in zip(data, plain)) + '"'


def literal(number: np.generic) -> str:
    if number.dtype == BOOL:
        return "true" if number else "false"
    if number.dtype.kind == "f" and np.isfinite(number):
        with np.printoptions(legacy=False):  # The user's setting may drop digits.
            return f"{number!s}{'f' if number.itemsize == 4 else ''}"
    if number.dtype.kind == "f":
        bits = f"uint{8 * number.itemsize}"
        return f"jo::bit_cast<{element_type(number.dtype)}>({bits}_t({int(number.view(bits)):#x}u))"
    return str(number) if abs(int(number.item())) < 2**31 else f"{int(number.item()) % 2**64:#x}u"
