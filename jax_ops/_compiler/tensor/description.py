"""A description: all that a kernel computes, as text that an exported program holds.

The text is the format's number, a space, and then JSON that is compressed and in base 64. The JSON
is a list of the function's name, the types of the arguments and of the results, the convention and
the flow. A flow is its inputs' types, its instructions and its outputs. An instruction is its kind,
inputs, outputs' types, parameters and bodies. Tensors are numbered in the order of definition.

It holds no source code. A reader takes nothing on trust: the digest finds damage, and the verifier
finds what no compiler would have written.
"""

import base64
import hashlib
import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jax_ops._base import _dtypes
from jax_ops._compiler.tensor.flow import Convention, Flow, Instruction, Reading, Tensor, Window
from jax_ops._compiler.tensor.verify import Malformed, Type, verify_flow

FORMAT = 3
_MOST_BYTES = 1 << 28  # Of the JSON.
_DIGEST_LENGTH = 24  # A name of format 2 ends in 20 digits.


@dataclass(frozen=True, eq=False)
class Description:
    function: str  # An identifier.
    # As the caller has them: the flow has a last axis of 2 for a complex one.
    arguments: Sequence[Type]
    results: Sequence[Type]
    convention: Convention
    flow: Flow

    @cached_property
    def _json(self) -> bytes:
        numbers: dict[Tensor, int] = {}

        def defined(tensors: Sequence[Tensor]) -> list[Any]:
            for x in tensors:
                numbers[x] = len(numbers)
            return _written_types([(x.shape, x.dtype) for x in tensors])

        def instruction(each: Instruction) -> list[Any]:
            params = each.params
            if each.kind == "constant":
                params = {"value": params["value"].tobytes().hex()}
            inputs, bodies = [numbers[x] for x in each.inputs], list(map(body, each.bodies))
            return [each.kind, inputs, defined(each.outputs), params, bodies]

        def body(flow: Flow) -> list[Any]:
            inputs, instructions = defined(flow.inputs), list(map(instruction, flow.instructions))
            return [inputs, instructions, [numbers[y] for y in flow.outputs]]

        types = map(_written_types, (self.arguments, self.results))
        whole = [self.function, *types, astuple(self.convention), body(self.flow)]
        return json.dumps(whole, separators=(",", ":"), sort_keys=True).encode()

    @cached_property
    def name(self) -> str:
        """The kernel's. Two kernels of one name differ only in speed."""
        return f"{self.function}_{_digest(self._json)}"

    @cached_property
    def text(self) -> str:
        return f"{FORMAT} {base64.b64encode(zlib.compress(self._json)).decode()}"


def read(text: str, name: str) -> Description:
    """The description of the kernel of this name. Raises Malformed."""
    number, _, packed = text.partition(" ")
    if number != str(FORMAT):
        raise Malformed(f"its format is {number[:20]!r}, and this version reads only {FORMAT}")
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(packed), _MOST_BYTES)
        if not name.endswith(f"_{_digest(data)}"):
            raise Malformed("it does not match the digest in the kernel's name")
        function, arguments, results, flags, flow = json.loads(data)
        convention = Convention(*(tuple(map(bool, row)) for row in flags))
        types = _read_types(arguments), _read_types(results)
        found = Description(function, *types, convention, _read_flow(flow, []))
        verify_flow(found.flow)
        _verify_signature(found)
    except Malformed:
        raise
    except (
        zlib.error,
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        RecursionError,
    ) as error:
        raise Malformed(f"it cannot be decoded: {error!r:.100}") from None
    if found.name != name:
        raise Malformed("it is not written as a description is")
    return found


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGEST_LENGTH]


def _written_types(types: Sequence[Type]) -> list[Any]:
    return [[_dtypes.CODES[dtype], *shape] for shape, dtype in types]


def _read_types(rows: Sequence[Sequence[int]]) -> list[Type]:
    return [(tuple(map(int, shape)), _dtypes.BY_CODE[code]) for code, *shape in rows]


def _read_flow(stored: Any, tensors: list[Tensor]) -> Flow:
    def defined(rows: Sequence[Sequence[int]]) -> list[Tensor]:
        made = [Tensor(*pair) for pair in _read_types(rows)]
        tensors.extend(made)
        return made

    inputs, instructions = defined(stored[0]), []
    for kind, operands, results, params, bodies in stored[1]:
        inner = tuple(_read_flow(body, tensors) for body in bodies)
        outputs, params = defined(results), {key: _plain(value) for key, value in params.items()}
        if kind == "constant":
            elements = np.frombuffer(bytes.fromhex(params["value"]), outputs[0].dtype)
            params["value"] = elements.reshape(outputs[0].shape)
        elif kind == "view":
            params["axes"] = tuple(Reading(*row) for row in params["axes"])
        elif kind in ("gather", "scatter"):
            params["window"] = Window(*params["window"])
        elif kind in ("add_into", "arrange") or "lanes" in params:
            raise Malformed(f"it has an instruction that is never stored: {kind}")
        instructions.append(
            Instruction(kind, [tensors[k] for k in operands], outputs, params, inner)
        )
    return Flow(inputs, instructions, [tensors[k] for k in stored[2]])


def _plain(value: object) -> Any:
    if isinstance(value, list):
        return tuple(map(_plain, value))
    if value is None or isinstance(value, int | str):
        return value
    raise Malformed("a parameter is neither an integer nor text")


def _verify_signature(found: Description) -> None:
    def is_held(pair: Type, x: Tensor, is_widened: bool = False) -> bool:
        shape, dtype = pair
        if dtype.kind == "c":
            shape, dtype = (*shape, 2), _dtypes.real(dtype)
        return (shape, dtype) == (x.shape, _dtypes.compute(x.dtype) if is_widened else x.dtype)

    flow, (shared, summed, widened) = found.flow, astuple(found.convention)
    arguments = zip(found.arguments, flow.inputs, shared, strict=True)
    results = zip(found.results, flow.outputs, widened, summed, strict=True)
    if not (
        re.fullmatch(r"[A-Za-z]\w*", found.function, re.ASCII)
        and all(is_held(pair, x) for pair, x, _ in arguments)
        and all(
            is_held(pair, y, is_wide) and (y.is_float or not adds)
            for pair, y, is_wide, adds in results
        )
    ):
        raise Malformed("its signature does not fit its instructions")
