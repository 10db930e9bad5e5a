"""Fuses products into sums, where the one rounding less cannot decide anything.

A product is fused only if nothing else reads it: else `p - floor(p)` could be negative. And nothing
is fused on the way to a value that is compared with a maximum, or has one taken from it. The two
may have been computed apart, and if they then rounded apart, no element would equal the largest.
"""

from collections import Counter
from dataclasses import replace

import numpy as np

from jax_ops._compiler.operations import COMPARISONS, OPERATIONS
from jax_ops._compiler.rewrite.share import note_filling
from jax_ops._compiler.tensor import dependence
from jax_ops._compiler.tensor.flow import MOVES, Flow, Instruction, Reading, Tensor

_COPYING = (*MOVES, "abs", "barrier", "convert", "neg", "select")


def spell_out_products(flow: Flow) -> Flow:
    """Writes an outer product as views, and moves a transposition of a product before it.

    A sum that reads the product can then take it in.
    """
    uses, products = Counter(flow.uses()), dict[Tensor, Instruction]()
    instructions: list[Instruction] = []
    for old in flow.instructions:
        made = [old.with_bodies(spell_out_products)]
        if old.kind == "dot" and not old.params["contracted"][0]:
            made = outer_product(old)
        elif old.kind == "view" and (product := products.get(old.inputs[0])):
            made = moved_before(old, product)
        if made[-1].kind == "mul" and uses[made[-1].outputs[0]] == 1:
            products[made[-1].outputs[0]] = made[-1]
        instructions += made
    return flow.with_instructions(instructions)


def outer_product(dot: Instruction) -> list[Instruction]:
    (y,), views = dot.outputs, []
    following = iter(range(len(dot.params["batch"][0]), len(y.shape)))
    for x, batch in zip(dot.inputs, dot.params["batch"]):
        sources = (batch.index(k) if k in batch else next(following) for k in range(len(x.shape)))
        params = {"axes": tuple(map(Reading, sources))}
        views.append(Instruction("view", [x], [Tensor(y.shape, x.dtype)], params, line=dot.line))
    return [*views, Instruction("mul", [view.outputs[0] for view in views], [y], line=dot.line)]


def moved_before(view: Instruction, product: Instruction) -> list[Instruction]:
    (x,), (y,) = view.inputs, view.outputs
    if y.size != x.size:
        return [view]
    views = {
        factor: replace(view, inputs=[factor], outputs=[Tensor(y.shape, y.dtype)])
        for factor in product.inputs
        if factor.shape
    }
    factors = [views[factor].outputs[0] if factor.shape else factor for factor in product.inputs]
    return [*views.values(), replace(product, inputs=factors, outputs=[y])]


def fuse_products(flow: Flow) -> Flow:
    return _fused(flow, _exact(flow))


def _fused(flow: Flow, exact: set[Tensor]) -> Flow:
    uses, products = Counter(flow.uses()), dict[Tensor, Instruction]()
    instructions: list[Instruction] = []
    for old in flow.instructions:
        if old.kind == "mul" and uses[old.outputs[0]] == 1 and old.outputs[0].is_float:
            products[old.outputs[0]] = old
        if old.kind in ("add", "sub") and old.outputs[0] not in exact:
            instructions += as_fma(old, products)
        else:
            instructions.append(old.with_bodies(lambda body: _fused(body, exact)))
    return flow.with_instructions(instructions)


def as_fma(total: Instruction, products: dict[Tensor, Instruction]) -> list[Instruction]:
    for k, term in enumerate(total.inputs):
        if term not in products or term.shape != total.outputs[0].shape:
            continue
        terms = [*products[term].inputs, total.inputs[1 - k]]
        if total.kind == "add":
            return [replace(total, kind="fma", inputs=terms)]
        negated = 2 if k == 0 else min((0, 1), key=lambda j: terms[j].size)
        source, terms[negated] = terms[negated], Tensor(terms[negated].shape, term.dtype)
        negation = Instruction("neg", [source], [terms[negated]], line=total.line)
        return [negation, replace(total, kind="fma", inputs=terms)]
    return [total]


def _chooses(instruction: Instruction) -> bool:
    return instruction.params.get("combine", instruction.kind) in ("max", "min")


def _copies(instruction: Instruction) -> bool:
    """Whether each element of its result is one of its inputs', but for the sign."""
    if instruction.kind == "scatter" and not instruction.params["combine"]:
        return True
    return instruction.kind in _COPYING or _chooses(instruction)


def _exact(flow: Flow) -> set[Tensor]:
    """The tensors that must be rounded as they are written."""
    fillings: dict[Tensor, np.generic] = {}
    for each in (everything := list(flow.walk())):
        note_filling(each, fillings)
    on_floats = [
        each
        for each in everything
        if each.inputs and each.inputs[0].is_float
        if each.kind == "scatter" or fillings.keys().isdisjoint(each.inputs)
    ]
    choices = [y for each in on_floats if _chooses(each) for y in each.outputs]
    copied_from = dependence.sources(flow, _copies)
    chosen = dependence.reach(dependence.inverted(copied_from), choices)
    # Against a copy of what was chosen among, there is only one rounding.
    settled = chosen | dependence.reach(copied_from, choices)
    negated = {each.outputs[0] for each in on_floats if each.kind == "neg"} & chosen

    def is_doubtful(each: Instruction) -> bool:
        if settled.issuperset(each.inputs) or len(set(each.inputs)) == 1:
            return False
        if each.kind in ("eq", "ne"):
            return True
        if each.kind == "add":
            return not negated.isdisjoint(each.inputs)
        return each.kind in (*COMPARISONS, "sub") and not chosen.isdisjoint(each.inputs)

    computed_from = dependence.sources(flow, lambda each: _copies(each) or each.kind in OPERATIONS)
    return dependence.reach(
        computed_from, (each.outputs[0] for each in on_floats if is_doubtful(each))
    )
