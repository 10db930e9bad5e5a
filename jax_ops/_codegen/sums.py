"""Makes a graph add its summed results onto running totals, which outlive an item.

The gradient of a shared array is mostly a few updates of zeros, or a sum that a loop carries from
zero. Starting those from the running total saves filling and adding a whole array for each item.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from jax_ops._base import _dtypes
from jax_ops._codegen.graph import Graph, Node, Var
from jax_ops._codegen.rewrites import UPDATES, added_to, is_zero, prune, updates_of_zeros
from jax_ops._codegen.scope import SMALL

_DEEPEST = 200  # Bounds the recursion along a chain of additions.


def onto_totals(graph: Graph, summed: Sequence[bool]) -> Graph:
    """The new graph takes the totals after the other inputs, and returns their new values."""
    writer = _Writer(graph)
    totals, outputs = [], list(graph.outputs)
    for k in (k for k, is_summed in enumerate(summed) if is_summed):
        totals.append(Var(outputs[k].shape, _dtypes.compute(outputs[k].dtype)))
        outputs[k] = writer.add(totals[-1], outputs[k], is_first=True)
    added = Graph([*graph.inputs, *totals], writer.nodes, outputs)
    prune(added)
    return added


def _addend(node: Node) -> list[int]:
    """The inputs that a node only adds to."""
    if node.op in UPDATES:
        return [0] if node.params["combine"] == "add" else []
    places = {"add": [0, 1], "fma": [2]}.get(node.op, [])
    return [k for k in places if node.inputs[k].shape == node.outputs[0].shape]


def _only_added_to(graph: Graph, var: Var) -> int | None:
    """The output that is the variable plus something else, if nothing else depends on it."""
    uses = Counter(graph.uses())
    for node in graph.nodes:
        if var not in node.reads:
            continue
        if node.op == "cond":
            k, *others = {_only_added_to(body, var) for body in node.bodies}
            k = None if others else k
        elif var not in node.inputs:
            k = None
        elif node.op in ("scan", "while"):
            k = node.inputs.index(var) if _carries_a_sum(node, node.inputs.index(var)) else None
        else:
            k = 0 if node.inputs.index(var) in _addend(node) else None
        if k is None or uses[var] > 1:
            return None
        var = node.outputs[k]
    return graph.outputs.index(var) if uses[var] == 1 and var in graph.outputs else None


def _carries_a_sum(loop: Node, k: int) -> bool:
    *tests, body = loop.bodies
    is_carried = k < loop.params.get("carried", len(loop.inputs))
    is_tested = any(test.inputs[k] in test.uses() for test in tests)
    return is_carried and not is_tested and _only_added_to(body, body.inputs[k]) == k


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self.nodes, self._zeros = list(graph.nodes), set[Var]()
        uses = Counter(graph.uses())
        self._sole = {var: node for node in self.nodes for var in node.outputs if uses[var] == 1}
        for node in self.nodes:
            self._zeros.update(node.outputs if is_zero(node, self._zeros) else ())

    def add(self, total: Var, var: Var, is_first: bool = False, depth: int = 0) -> Var:
        """With `is_first`, the total is an input, which every node can read."""
        node, out = self._sole.get(var), Var(total.shape, total.dtype)
        if var in self._zeros:
            return total
        if node and depth < _DEEPEST and (places := _addend(node)):
            inputs = list(node.inputs)
            inputs[places[0]] = self.add(total, inputs[places[0]], is_first, depth + 1)
            if len(places) == 2:
                return self.add(inputs[0], inputs[1], depth=depth + 1)
            self.nodes.append(replace(node, inputs=inputs, outputs=[out]))
        elif chain := updates_of_zeros(var, self._sole, self._zeros):
            self.nodes += added_to(total, chain, out)
        elif node and node.op == "mul":
            self.nodes.append(replace(node, op="fma", inputs=[*node.inputs, total], outputs=[out]))
        elif node and is_first and var.size > SMALL and self._start_from(total, node, var):
            return var
        else:
            self.nodes.append(Node("add", [total, var], [out]))
        return out

    def _start_from(self, total: Var, loop: Node, var: Var) -> bool:
        k = loop.outputs.index(var)
        if loop.op not in ("scan", "while") or not _carries_a_sum(loop, k):
            return False
        at = next(at for at, node in enumerate(self.nodes) if var in node.outputs)
        inputs = list(self.nodes[at].inputs)
        if inputs[k] not in self._zeros:
            return False
        inputs[k] = total
        self.nodes[at] = replace(self.nodes[at], inputs=inputs)
        return True
