"""Rewrites of a graph that keep its meaning, and make its kernel faster."""

from collections import Counter
from dataclasses import replace

import numpy as np

from jax_ops._base import _dtypes
from jax_ops._codegen.graph import Axis, Graph, Node, Var
from jax_ops._codegen.operations import OPERATIONS

UPDATES = ("update_at", "scatter")
_DEAR = frozenset(["reduce", "dot", *(name for name, op in OPERATIONS.items() if op.cost >= 8)])


def simplify(graph: Graph) -> None:
    prune(graph)
    _hoist(graph)
    _combine(graph, set())
    prune(graph)


def prune(graph: Graph) -> None:
    """Drops the nodes that no result needs."""
    needed, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        checks = any(inner.op == "check" for inner in Graph([], [node], []).walk())
        if checks or not needed.isdisjoint(node.outputs):
            for body in node.bodies:
                prune(body)
            kept.append(replace(node))  # A copy has not yet noted what it captures.
            needed.update(kept[-1].reads)
    graph.nodes = kept[::-1]


def _hoist(graph: Graph) -> None:
    """Moves before each loop the dear work that is the same in all of its steps."""
    nodes: list[Node] = []
    for node in graph.nodes:
        for body in node.bodies:
            _hoist(body)
            if node.op in ("scan", "while"):
                nodes += _take_invariants(body)
        nodes.append(replace(node) if node.bodies else node)
    graph.nodes = nodes


def _take_invariants(body: Graph) -> list[Node]:
    changing, invariant = set(body.inputs), []
    for node in body.nodes:
        if node.bodies or node.op == "empty" or not changing.isdisjoint(node.inputs):
            changing.update(node.outputs)
        else:
            invariant.append(node)
    needed, taken = set[Var](), []
    for node in reversed(invariant):
        if node.op in _DEAR or not needed.isdisjoint(node.outputs):
            taken.append(node)
            needed.update(node.inputs)
    moved = set(taken)
    body.nodes = [node for node in body.nodes if node not in moved]
    return taken[::-1]


def _combine(graph: Graph, zeros: set[Var]) -> None:
    uses = Counter(graph.uses())
    sole: dict[Var, Node] = {}  # What made each variable that has one reader.
    nodes: list[Node] = []
    for node in graph.nodes:
        for body in node.bodies:
            _combine(body, zeros)
        if is_zero(node, zeros):
            zeros.update(node.outputs)
        if node.op in ("add", "sub") and _dtypes.is_inexact(node.outputs[0].dtype):
            made = _accumulate(node, sole, zeros) or _fuse_product(node, sole) or [node]
        elif node.op == "dot" and not node.params["contracted"][0]:
            made = _outer_product(node)
        elif node.op == "view":
            made = _transposed_product(node, sole)
        else:
            made = [node]
        for each in made:
            nodes.append(each)
            sole.update((var, each) for var in each.outputs if uses.get(var, 1) == 1)
    graph.nodes = _updates_last(nodes, graph.outputs)


def is_zero(node: Node, zeros: set[Var]) -> bool:
    if node.op == "constant":
        return not node.params["value"].any()
    return node.op in ("view", "reshape", "convert") and node.inputs[0] in zeros


def _outer_product(node: Node) -> list[Node]:
    """As a product of views, which can be fused into what reads it."""
    (out,), views = node.outputs, []
    following = iter(range(len(node.params["batch"][0]), len(out.shape)))
    for x, batch in zip(node.inputs, node.params["batch"]):
        axes = [
            Axis(batch.index(k) if k in batch else next(following)) for k in range(len(x.shape))
        ]
        views.append(
            Node("view", [x], [Var(out.shape, x.dtype)], {"axes": tuple(axes)}, (), node.line)
        )
    return [*views, Node("mul", [view.outputs[0] for view in views], [out], line=node.line)]


def _transposed_product(node: Node, sole: dict[Var, Node]) -> list[Node]:
    """Moves a transposition before a product, so that a sum after it can take the product in."""
    (x,), (out,) = node.inputs, node.outputs
    product = sole.get(x)
    if not product or product.op != "mul" or out.size != x.size:
        return [node]
    views = [
        replace(node, inputs=[y], outputs=[Var(out.shape, y.dtype)])
        for y in product.inputs
        if y.shape
    ]
    viewed = iter(views)
    inputs = [next(viewed).outputs[0] if y.shape else y for y in product.inputs]
    return [*views, replace(product, inputs=inputs, outputs=[out])]


def _fuse_product(node: Node, sole: dict[Var, Node]) -> list[Node]:
    """a * b + c is rounded once, but only if nothing else reads the product.

    Otherwise x - max(x) need not be 0 anywhere, and a softmax of large scores would overflow.
    """
    for k, var in enumerate(node.inputs):
        product = sole.get(var)
        if product is None or product.op != "mul" or var.shape != node.outputs[0].shape:
            continue
        terms = [*product.inputs, node.inputs[1 - k]]
        if node.op == "add":
            return [replace(node, op="fma", inputs=terms)]
        negated = 2 if k == 0 else min((0, 1), key=lambda j: terms[j].size)
        source, terms[negated] = terms[negated], Var(terms[negated].shape, var.dtype)
        return [
            Node("neg", [source], [terms[negated]], line=node.line),
            replace(node, op="fma", inputs=terms),
        ]
    return []


def _accumulate(node: Node, sole: dict[Var, Node], zeros: set[Var]) -> list[Node]:
    """Adding an array that is zero but for some updates becomes those updates, in place.

    The gradient of x[i] has this form, and in a loop would cost all of x at each step.
    """
    (out,) = node.outputs
    for total, sparse in (node.inputs, node.inputs[::-1]) if node.op == "add" else ():
        if total.shape == sparse.shape and (chain := updates_of_zeros(sparse, sole, zeros)):
            return added_to(total, chain, out)
    return []


def added_to(total: Var, chain: list[Node], out: Var) -> list[Node]:
    """The updates of a chain, as additions to the total."""
    nodes: list[Node] = []
    for update in chain:
        result = out if update is chain[-1] else Var(out.shape, out.dtype)
        inputs, params = update.inputs[1:], {**update.params, "combine": "add"}
        if update.op == "pad":
            starts = [_index(nodes, start) for start in update.params["low"]]
            inputs, params = [update.inputs[0], *starts], {"combine": "add"}
        op = "scatter" if update.op == "scatter" else "update_at"
        nodes.append(Node(op, [total, *inputs], [result], params, line=update.line))
        total = result
    return nodes


def _index(nodes: list[Node], number: int) -> Var:
    value = np.asarray(number, np.int32)
    nodes.append(Node("constant", [], [Var((), value.dtype)], {"value": value}))
    return nodes[-1].outputs[0]


def updates_of_zeros(var: Var, sole: dict[Var, Node], zeros: set[Var]) -> list[Node]:
    chain: list[Node] = []
    while node := sole.get(var):
        if node.op == "pad" and node.inputs[1] in zeros and set(node.params["step"]) == {1}:
            return [node, *chain]
        if node.op not in UPDATES:
            break
        var, combine = node.inputs[0], node.params["combine"]
        if var in zeros and (combine == "add" or node.op == "update_at"):
            return [node, *chain]
        if combine != "add":
            break
        chain.insert(0, node)
    return []


def _updates_last(nodes: list[Node], outputs: list[Var]) -> list[Node]:
    """Delays each update until it is needed, since a later reader of its input forces a copy."""
    waiting: dict[Var, Node] = {}
    ordered: list[Node] = []

    def release(variables: list[Var]) -> None:
        for var in variables:
            if node := waiting.pop(var, None):
                ordered.append(node)

    for node in nodes:
        release(node.reads)
        if node.op in UPDATES:
            waiting[node.outputs[0]] = node
        else:
            ordered.append(node)
    release(outputs)
    return ordered
