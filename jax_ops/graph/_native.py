"""Drives a back end that a C++ library declares with JO_BACKEND.

The library has one op for it, `jo_backend_NAME`. Its kernel runs subgraphs, and its shape function
doubles as the way in at trace time: given the function "partitioner", it asks that function
what to do. xla_ffi/include/jax_ops/graph/exchange.h describes the messages.
"""

import ctypes
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from types import UnionType

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._base import _dtypes, jaxprs
from jax_ops._core.op import Op
from jax_ops._native.library import BACKEND_PREFIX, Library
from jax_ops.graph._backend import Backend, Step, Strategy, Subgraph
from jax_ops.graph._graph import Graph, Options
from jax_ops.graph._nodes import Body, Function, Node, Program, Value

_FORMAT = 1
_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
_OPTION_TYPES: dict[str, tuple[type | UnionType, Callable[[str], object]]] = {
    "bool": (bool | np.bool_, lambda text: text == "1"),
    "int": (numbers.Integral, int),
    "float": (numbers.Real, float),
    "str": (str, str),
}


def backends(library: Library) -> list[Backend]:
    return [NativeBackend(op) for op in library if op.name.startswith(BACKEND_PREFIX)]


class NativeBackend(Backend):
    def __init__(self, op: Op) -> None:
        self._op = op
        messages = _Dialogue(op).ask("describe")
        declared = [words for kind, *words in messages if kind == "option"]
        self._types = {name: kind for name, kind, _ in declared}
        self._kinds = [(kind, words[0]) for kind, *words in messages if kind != "option"]
        options = {name: _OPTION_TYPES[kind][1](text) for name, kind, text in declared}
        super().__init__(op.name.removeprefix(BACKEND_PREFIX), options=options)

    def steps(self, options: Options) -> Sequence[Step]:
        for name, kind in self._types.items():
            if not isinstance(options[name], _OPTION_TYPES[kind][0]):
                raise TypeError(f"the option {name} must be {kind}, not {options[name]!r:.60}")
        return [
            (_NativePass if kind == "pass" else _NativeStrategy)(self._op, index, name)
            for index, (kind, name) in enumerate(self._kinds)
        ]


def _encode(words: Iterable[object]) -> bytes:
    """Each word as its length in bytes, a colon and its text."""
    encoded = (str(int(w) if isinstance(w, bool | np.bool_) else w).encode() for w in words)
    return b"".join(b"%d:%s" % (len(word), word) for word in encoded)


def _decode(message: bytes) -> list[str]:
    words, start = [], 0
    while start < len(message):
        colon = message.index(b":", start)
        start = colon + 1 + int(message[start:colon])
        words.append(message[colon + 1 : start].decode(errors="replace"))
    return words


def _number_lists(param: object) -> list[list[float]]:
    """A parameter's numbers: one list for a number or a tuple, and several for nested tuples."""
    if isinstance(param, numbers.Real):
        return [[float(param)]]
    if not isinstance(param, tuple | list):
        return []
    if all(isinstance(item, numbers.Real) for item in param):
        return [[float(item) for item in param]]
    return [numbers for item in param for numbers in _number_lists(item)]


def _describe_param(param: object) -> Iterator[object]:
    lists = _number_lists(param)
    plain = isinstance(param, str | numbers.Real | np.dtype | None) or lists
    # The text of other objects may be a whole jaxpr, or hold an address that defeats caches.
    yield param if plain else getattr(param, "name", type(param).__name__)
    yield len(lists)
    for items in lists:
        yield from (len(items), *items)


class _Dialogue:
    """One call into the library, during which it may send messages about one program."""

    def __init__(self, op: Op, program: Body | None = None) -> None:
        self._op, self._program = op, program or Program((), (), ())
        self.nodes = list(self._program.nodes)
        used = (value for node in self.nodes for value in (*node.inputs, *node.outputs))
        self.values = list(dict.fromkeys([*self._program.inputs, *used, *self._program.outputs]))
        self._replies: list[np.ndarray] = []  # The library may read them until it returns.

    def describe(self, options: Options, attrs: Options) -> Iterator[object]:
        ids = {value: k for k, value in enumerate(self.values)}
        yield len(ids)
        for value in ids:
            yield from _describe_value(value)
        yield len(self.nodes)
        for node in self.nodes:
            yield from (node.op, node.has_effects)
            for group in (node.inputs, node.outputs):
                yield from (len(group), *(ids[value] for value in group))
            yield len(node.params)
            for name, param in node.params.items():
                yield from (name, *_describe_param(param))
        for ends in (self._program.inputs, self._program.outputs):
            yield from (len(ends), *(ids[value] for value in ends))
        for settings in (options, attrs):
            yield from (len(settings), *(word for item in settings.items() for word in item))

    def ask(
        self, *request: object, edit: Callable[[list[str], int], Iterable[object]] | None = None
    ) -> list[list[str]]:
        """Sends a request, and returns the messages that neither this nor `edit` has answered."""
        messages: list[list[str]] = []
        errors: list[BaseException] = []

        def answer(message: bytes, data: int) -> int | None:
            try:
                words = _decode(message)
                if words[0] == "request":
                    return self._hold(_encode([_FORMAT, *request]))
                if words[0] == "constant":
                    return self._hold(self.values[int(words[1])].constant)
                if edit:
                    return self._hold(_encode(edit(words, data)))
                messages.append(words)
                return self._hold(b"")
            except BaseException as error:  # ctypes would print it and carry on.
                errors.append(error)
                return None

        callback = _CALLBACK(answer)
        address = ctypes.cast(callback, ctypes.c_void_p).value
        serve = self._op._definition.shape_functions[0]
        try:
            # A library of ABI version 1 looks for the function among the sizes, as "host".
            serve((), {"subgraph": ""}, {"host": address}, partitioner=address)
        except ValueError as error:
            said = str(error).removeprefix(f"{self._op.name}: ").partition(". Schema: ")[0]
            raise errors[0] if errors else RuntimeError(said) from None
        if errors:
            raise errors[0]
        return messages

    def _hold(self, reply: bytes | np.ndarray | None) -> int:
        array = np.frombuffer(reply + b"\0", np.uint8) if isinstance(reply, bytes) else reply
        self._replies.append(np.require(array, requirements=["C", "A"]))
        return self._replies[-1].ctypes.data


def _code(value: Value) -> int:
    """0 for a type that C++ cannot be given, such as a PRNG key."""
    return _dtypes.CODES.get(value.dtype, 0) if jaxprs.is_plain_array(value.type) else 0


def _describe_value(value: Value) -> list[object]:
    shape = [size if isinstance(size, numbers.Integral) else -1 for size in value.shape]
    return [_code(value), value.is_constant and _code(value) > 0, len(shape), *shape]


class _NativeStrategy(Strategy):
    derivative = "original"

    def __init__(self, op: Op, index: int, name: str) -> None:
        self._op, self._index, self.name = op, index, name

    def select_groups(self, graph: Graph) -> Iterator[Sequence[Node]]:
        dialogue = _Dialogue(self._op, graph)
        for kind, *ids in dialogue.ask(
            "select", self._index, *dialogue.describe(graph.options, {})
        ):
            if kind == "group":
                yield [dialogue.nodes[int(k)] for k in ids]
            else:
                graph.note(dialogue.nodes[int(ids[0])], self.name, ids[1])

    def review(self, subgraph: Subgraph) -> bool:
        for value in (*subgraph.inputs, *subgraph.outputs):
            if not _code(value):
                return subgraph.reject(f"a C++ op cannot take or return {value}")
        dialogue = _Dialogue(self._op, subgraph)
        described = dialogue.describe(subgraph.options, {})
        for kind, *words in dialogue.ask("review", self._index, *described):
            if kind == "reject":
                return subgraph.reject(words[0])
            subgraph.attrs[words[0]] = words[1]
        return True

    def build(self, subgraph: Subgraph) -> Function:
        described = _Dialogue(self._op, subgraph).describe(subgraph.options, subgraph.attrs)
        text = _encode([_FORMAT, self._index, *described]).decode()

        # A list of a schema has one dtype, so the op has a list for each.
        def run(*arrays: jax.Array) -> list[jax.Array]:
            pairs = list(zip(arrays, subgraph.inputs))
            lists = [[x for x, value in pairs if _code(value) == code] for code in _dtypes.BY_CODE]
            with jax.enable_x64(True):  # The schema has 64-bit lists, even if they are empty.
                results = dict(zip(_dtypes.BY_CODE, map(iter, self._op(*lists, subgraph=text))))
            return [next(results[_code(value)]) for value in subgraph.outputs]

        return run


class _NativePass:
    def __init__(self, op: Op, index: int, name: str) -> None:
        self._op, self._index, self.__name__ = op, index, name

    def __call__(self, graph: Graph) -> None:
        dialogue = _Dialogue(self._op, graph)
        described = dialogue.describe(graph.options, {})
        dialogue.ask("pass", self._index, *described, edit=partial(self._edit, graph, dialogue))

    def _edit(self, graph: Graph, dialogue: _Dialogue, words: list[str], data: int) -> list[object]:
        values, nodes = dialogue.values, dialogue.nodes
        match words:
            case ["replace", old, new]:
                graph.replace(values[int(old)], values[int(new)])
                values[int(old)] = values[int(new)]  # The library's nodes still show the old one.
            case ["set_input", node, position, value]:
                graph.set_input(nodes[int(node)], int(position), values[int(value)])
            case ["note", node, reason]:
                graph.note(nodes[int(node)], self.__name__, reason)
            case ["weight", code, *sizes]:
                values.append(graph.weight(_read(data, _dtypes.BY_CODE[int(code)], sizes)))
            case ["add", op, *ids]:
                values.append(graph.add(_function(op), *(values[int(k)] for k in ids)))
            case ["repeat", node, *ids]:
                model = nodes[int(node)]
                if not model.equation or len(model.outputs) != 1:
                    raise ValueError(f"add cannot repeat {model}: it is no primitive of one result")
                bound = partial(_bind, model.equation)
                values.append(graph.add(bound, *(values[int(k)] for k in ids)))
            case ["cast", value, code]:
                cast = partial(lax.convert_element_type, new_dtype=_dtypes.BY_CODE[int(code)])
                values.append(graph.add(cast, values[int(value)]))
            case _:
                raise ValueError(f"the library sent {words[0]!r}, so it needs a newer jax_ops")
        if not isinstance(values[-1], Value):
            raise ValueError(f"add was given {words[1]!r}, which has several results")
        return _describe_value(values[-1])


def _bind(equation: jaxprs.Equation, *arrays: jax.Array) -> Sequence[jax.Array]:
    return jaxprs.bind(equation, arrays)


def _read(address: int, dtype: np.dtype, sizes: Sequence[str]) -> np.ndarray:
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise TypeError(f"a weight of {dtype} needs jax_enable_x64")
    array = np.empty([int(size) for size in sizes], dtype)
    ctypes.memmove(array.ctypes.data, address, array.nbytes)
    return array


def _function(name: str) -> Function:
    for module in (jnp, lax, jax.nn):
        if callable(function := getattr(module, name, None)):
            return function
    raise ValueError(f"add was given {name!r}, which is not in jax.numpy, jax.lax or jax.nn")
