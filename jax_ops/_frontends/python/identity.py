"""Names a Python function in compiled programs.

A program holds only the name, and looks the function up when it is loaded. So a program from JAX's
persistent cache runs the function that this process lowered it from, provided that no two functions
of one process share a name. Beyond that a name should mean the same function in every process, for
the sake of exported programs and of cache hits.
"""

import hashlib
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from jax_ops._frontends.python.body import Body
from jax_ops._native.kernel import Origin

_DEPTH = 6

_seen: Counter[str] = Counter()
_lock = threading.Lock()


def origin(body: Body) -> Origin:
    digest = hashlib.sha256(f"{body.schema} {body.batched}".encode())
    for part in _parts(body.function, _DEPTH):
        digest.update(ascii(part).encode())
    text = digest.hexdigest()[:32]
    with _lock:
        _seen[text] += 1
        serial = _seen[text]
    name = getattr(body.function, "__qualname__", type(body.function).__qualname__)
    return Origin(f"@jax_ops.op {name}", f"{text}.{serial}")


def _parts(value: Any, depth: int) -> Iterator[Any]:
    """What tells a function from others and is the same in each process: code, and plain values."""
    inner: list[Any] = []
    if isinstance(value, FunctionType):
        inner = [value.__code__, value.__defaults__, value.__kwdefaults__]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # The variable is not assigned yet.
                inner.append(cell.cell_contents)
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names
        inner = list(value.co_consts)
    elif isinstance(value, partial):
        inner = [value.func, value.args, value.keywords]
    elif isinstance(value, tuple | list | dict):
        inner = list(value.items() if isinstance(value, dict) else value)[:64]
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield value.shape, value.dtype, value.flat[:1024].tobytes()
    elif isinstance(value, int):
        yield hex(value)
    elif isinstance(value, float | complex | str | bytes | np.generic | np.ufunc | None):
        yield value
    else:
        yield type(value).__qualname__
    for item in inner if depth else ():
        yield from _parts(item, depth - 1)
