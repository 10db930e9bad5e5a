"""The rewrites that release 0.1.0 made before it hashed a flow. They change it in place."""

from collections import Counter
from dataclasses import replace

from jax_ops._base import _dtypes
from jax_ops._compiler.operations import OPERATIONS
from jax_ops._compiler.rewrite.products import as_fma, moved_before, outer_product
from jax_ops._compiler.rewrite.updates import as_updates, delayed
from jax_ops._compiler.tensor.flow import Flow, Instruction, Tensor

_DEAR = frozenset(["reduce", "dot", *(name for name, op in OPERATIONS.items() if op.cost >= 8)])


def simplify(flow: Flow) -> None:
    _prune(flow)
    _hoist(flow)
    _combine(flow, set())
    _prune(flow)


def _prune(flow: Flow) -> None:
    needed, kept = set(flow.outputs), []
    for node in reversed(flow.instructions):
        checks = any(inner.kind == "check" for inner in Flow([], [node], []).walk())
        if checks or not needed.isdisjoint(node.outputs):
            for body in node.bodies:
                _prune(body)
            kept.append(replace(node))  # A copy has not yet noted what it captures.
            needed.update(kept[-1].reads)
    flow.instructions = kept[::-1]


def _hoist(flow: Flow) -> None:
    nodes: list[Instruction] = []
    for node in flow.instructions:
        for body in node.bodies:
            _hoist(body)
            if node.kind in ("scan", "while"):
                nodes += _take_invariants(body)
        nodes.append(replace(node) if node.bodies else node)
    flow.instructions = nodes


def _take_invariants(body: Flow) -> list[Instruction]:
    changing, invariant = set(body.inputs), []
    for node in body.instructions:
        if node.bodies or node.kind == "empty" or not changing.isdisjoint(node.inputs):
            changing.update(node.outputs)
        else:
            invariant.append(node)
    needed, taken = set[Tensor](), []
    for node in reversed(invariant):
        if node.kind in _DEAR or not needed.isdisjoint(node.outputs):
            taken.append(node)
            needed.update(node.inputs)
    moved = set(taken)
    body.instructions = [node for node in body.instructions if node not in moved]
    return taken[::-1]


def _combine(flow: Flow, zeros: set[Tensor]) -> None:
    uses = Counter(flow.uses())
    sole: dict[Tensor, Instruction] = {}  # What made each variable that has one reader.
    nodes: list[Instruction] = []
    for node in flow.instructions:
        for body in node.bodies:
            _combine(body, zeros)
        if _is_zero(node, zeros):
            zeros.update(node.outputs)
        if node.kind in ("add", "sub") and _dtypes.is_inexact(node.outputs[0].dtype):
            made = as_updates(node, sole, zeros) or as_fma(node, _products(node.inputs, sole))
        elif node.kind == "dot" and not node.params["contracted"][0]:
            made = outer_product(node)
        elif node.kind == "view" and (products := _products(node.inputs, sole)):
            made = moved_before(node, products[node.inputs[0]])
        else:
            made = [node]
        for each in made:
            nodes.append(each)
            sole.update((var, each) for var in each.outputs if uses.get(var, 1) == 1)
    flow.instructions = delayed(nodes, flow.outputs)


def _is_zero(node: Instruction, zeros: set[Tensor]) -> bool:
    if node.kind == "constant":
        return not node.params["value"].any()
    return node.kind in ("view", "reshape", "convert") and node.inputs[0] in zeros


def _products(tensors: list[Tensor], sole: dict[Tensor, Instruction]) -> dict[Tensor, Instruction]:
    return {x: sole[x] for x in tensors if x in sole and sole[x].kind == "mul"}
