"""The default back end's pass for runs of elementwise and row operations on large arrays.

XLA fuses such a run too, so a kernel wins only by what XLA does slowly within it, and loses where
it keeps XLA from fusing the run with a neighbour. A *run* here is what XLA would make one loop of:
a last node, and all nodes whose results serve that alone.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from math import prod

import jax
import numpy as np

from jax_ops._base import jaxprs
from jax_ops._codegen.flatten import flatten
from jax_ops._codegen.graph import Unsupported
from jax_ops.graph import _kernels
from jax_ops.graph._evaluate import evaluate
from jax_ops.graph._graph import Graph
from jax_ops.graph._kernels import Flat
from jax_ops.graph._nodes import Node, Program, Value, is_weight

_ROW_REDUCTIONS = {"reduce_max", "reduce_min", "reduce_sum"}
_MOVES = {"broadcast_in_dim", "copy", "reshape", "slice", "split", "squeeze", "transpose"}
_COMPARISONS = {"ge", "gt", "le", "lt"}
# What a kernel saves on each element, in passes over an array.
_GAINS = {
    "random_bits": 8,
    **dict.fromkeys(("concatenate", *_ROW_REDUCTIONS), 1.5),
    **dict.fromkeys(("cos", "erf", "erfc", "exp", "expm1", "log", "log1p"), 1.5),
    **dict.fromkeys(("logistic", "sin", "tanh"), 1.5),
}
# Their operands and results are in memory, whatever their neighbours are.
_UNFUSED = {"cond", "conv_general_dilated", "dot_general", "remat2", "replaced", "scan", "while"}
_LEAST_GAIN = 2**17  # A smaller one does not repay a build.
_SHORTEST_ROW = 16
_MOST_NODES = 200


class LargeRuns:
    """It serves one trace, whose layers mostly have the same runs."""

    __name__ = "runs"

    def __init__(self) -> None:
        self._kernels: dict[Hashable, Flat] = {}

    def __call__(self, graph: Graph) -> None:
        for nodes in _runs(graph):
            run = _program(nodes)
            if len(nodes) > _MOST_NODES or _gain(graph, run) < _LEAST_GAIN:
                continue
            try:
                function = self._compiled(run)
            except Unsupported as reason:
                graph.note(nodes[-1], self.__name__, str(reason))
                continue
            call = graph.call(function, *run.inputs, name="runs", derivative="own", reuse=True)
            graph.replace(run.outputs[0], call)

    def _compiled(self, run: Program) -> Flat:
        if (key := _formula(run)) not in self._kernels:
            function, types = partial(evaluate, run, {}), [value.type for value in run.inputs]
            _kernels.check_types(types)
            flatten(jax.make_jaxpr(function)(*types), _kernels.platform())
            self._kernels[key] = _kernels.whole("run", function)
        return self._kernels[key]


def _size(value: Value) -> int:
    return prod(value.shape)


def _runs(graph: Graph) -> list[list[Node]]:
    """Each in order, and the last first."""
    nodes = [node for node in graph.nodes if _is_supported(node)]
    statistics, random = _downstream(nodes, _ROW_REDUCTIONS), _downstream(nodes, {"random_bits"})
    ends = set(graph.outputs)
    runs: dict[Node, list[Node]] = {}
    last_of: dict[Node, Node] = {}
    for node in reversed(nodes):
        lasts = {last_of.get(user) for value in node.outputs for user in value.users}
        last = lasts.pop() if len(lasts) == 1 and ends.isdisjoint(node.outputs) else None
        if last and node.op not in _MOVES:
            # A backward pass runs the run again, so dropout's mask is better kept. And what a
            # broadcast spreads, such as a table of cosines, should be computed once.
            is_mask = node in random and node.op in _COMPARISONS
            is_spread = node not in statistics and _is_spread(node, runs[last])
            last = None if is_mask or is_spread else last
        if last:
            runs[last].append(node)
            last_of[node] = last
        elif node.op not in _MOVES and len(node.outputs) == 1:
            runs[node], last_of[node] = [node], node
    return [members[::-1] for members in runs.values()]


def _is_spread(node: Node, run: Sequence[Node]) -> bool:
    """A part of a row is not, if it is to be joined with the rest."""
    rows = (prod(value.shape[:-1]) for member in run[:_MOST_NODES] for value in member.outputs)
    return prod(node.outputs[0].shape[:-1]) < max(rows) or node.outputs[0].shape[-1:] in ((), (1,))


def _downstream(nodes: Sequence[Node], ops: set[str]) -> set[Node]:
    found: set[Node] = set()
    for node in nodes:
        if node.op in ops or any(value.node in found for value in node.inputs):
            found.add(node)
    return found


def _is_supported(node: Node) -> bool:
    """Whether the node keeps to whole vectors along the last axis."""
    values = (*node.inputs, *node.outputs)
    if node.has_effects or not all(type(n) is int for value in values for n in value.shape):
        return False
    if node.op == "random_bits":
        return True
    if not all(jaxprs.is_plain_array(value.type) and value.dtype.kind != "c" for value in values):
        return False
    if node.op in _kernels.ELEMENTWISE or node.jax_rule == "relu":
        return True
    if node.op not in (*_MOVES, *_ROW_REDUCTIONS, "concatenate"):
        return False
    old, new, params = node.inputs[0].shape, node.outputs[0].shape, node.params
    if node.op in _ROW_REDUCTIONS:
        return tuple(params["axes"]) == (len(old) - 1,) and old[-1] >= _SHORTEST_ROW
    if node.op == "broadcast_in_dim":
        return True
    if node.op == "transpose":
        return params["permutation"][-1:] == (len(old) - 1,)
    if node.op in ("concatenate", "slice", "split"):
        are_long = all(value.shape and value.shape[-1] >= _SHORTEST_ROW for value in values)
        return are_long and (params.get("strides") or (1,))[-1] == 1
    return [n for n in old if n != 1] == [n for n in new if n != 1] and not params.get("dimensions")


def _program(nodes: Sequence[Node]) -> Program:
    """With its literals, and with its own copy of a broadcast that others read too."""
    inside = dict.fromkeys(nodes)
    producers = (value.node for node in nodes for value in node.inputs)
    shared = {n: None for n in producers if n and n.op == "broadcast_in_dim" and n not in inside}
    inside = shared | inside
    read = (value for node in inside for value in node.inputs if value.node not in inside)
    inputs = {value: None for value in read if value.array is None or is_weight(value)}
    return Program(list(inputs), sorted(inside, key=lambda node: node.index), nodes[-1].outputs)


def _gain(graph: Graph, run: Program) -> float:
    """The time that a kernel should save, counted in elements that one pass goes over."""
    largest = max((value for node in run.nodes for value in node.outputs), key=_size)
    [result] = run.outputs
    if result.is_constant or not run.inputs or largest.shape[-1:] < (_SHORTEST_ROW,):
        return 0
    if all(node.op in (*_MOVES, *_ROW_REDUCTIONS, "concatenate") for node in run.nodes):
        return 0
    saved = sum(
        _GAINS.get(node.op, 0) * max(map(_size, (*node.inputs, *node.outputs)))
        for node in run.nodes
    )
    written = [value for value in run.inputs if not _is_in_memory(graph, value)]
    if not _is_needed_whole(graph, result):
        written.append(result)
    return saved - sum(map(_size, written))


def _is_in_memory(graph: Graph, value: Value) -> bool:
    """Whether XLA would write it out even if it could fuse its producer with the run."""
    while value.node and value.node.op == "reshape":
        value = value.node.inputs[0]
    return not value.node or value.node.op in _UNFUSED or _is_needed_whole(graph, value)


def _is_needed_whole(graph: Graph, value: Value) -> bool:
    return value in graph.outputs or any(
        user.op in _UNFUSED or (user.op == "reshape" and _is_needed_whole(graph, user.outputs[0]))
        for user in value.users
    )


def _formula(run: Program) -> Hashable:
    """Equal for runs that compute alike."""
    made = (value for node in run.nodes for value in node.outputs)
    numbers = {value: k for k, value in enumerate((*run.inputs, *made))}

    def name(value: Value) -> Hashable:
        return (
            numbers[value] if value in numbers else (value.type, np.asarray(value.array).tobytes())
        )

    steps = (
        (node.op, node.jax_rule or repr(node.params), *map(name, node.inputs)) for node in run.nodes
    )
    return *(value.type for value in run.inputs), *steps
