"""Tells whether a flow is linear in some of its inputs, from its instructions alone."""

from collections.abc import Sequence

from jax_ops._compiler.tensor import dependence
from jax_ops._compiler.tensor.flow import Flow, Instruction, Tensor

_SUMS = ("add", "barrier", "concatenate", "convert", "neg", "pad", "reshape", "sub", "view")


def _terms(each: Instruction) -> Sequence[Tensor] | None:
    """The inputs of which its results are sums or copies, if it only adds and moves."""
    if each.kind in _SUMS or (each.kind == "reduce" and each.params["combine"] == "add"):
        return each.inputs
    if each.kind in ("scatter", "update_at") and each.params["combine"] in (None, "add"):
        return (
            None
            if each.bodies
            else [each.inputs[0], each.inputs[2 if each.kind == "scatter" else 1]]
        )
    if each.kind in ("select", "check"):
        return each.inputs[1:]
    # What fills a gather is mostly NaN, which is no term.
    return each.inputs[:1] if each.kind in ("gather", "slice_at") else None


def _factors(each: Instruction) -> Sequence[Tensor]:
    return each.inputs[:1] if each.kind == "div" else each.inputs * (each.kind in ("mul", "dot"))


def is_linear(flow: Flow, inputs: Sequence[Tensor]) -> bool:
    """False where there is doubt. What happens to infinities and NaNs does not count."""
    plain = [each for each in flow.walk() if not dependence.is_control(each)]

    def finds_nans(each: Instruction) -> bool:
        return each.kind == "isfinite" or (each.kind == "ne" and len(set(each.inputs)) == 1)

    links = dependence.inverted(dependence.sources(flow, lambda each: not finds_nans(each)))
    moved = dependence.reach(links, inputs)
    for each in plain:
        used = [x for x in each.inputs if x in moved and not finds_nans(each)]
        is_scaled = len(used) == 1 and used[0] in _factors(each)
        if used and not (
            each.outputs[0].is_float and (is_scaled or set(used) <= set(_terms(each) or ()))
        ):
            return False
    return _nonzero(flow, plain, inputs).isdisjoint(flow.outputs)


def _nonzero(flow: Flow, plain: Sequence[Instruction], zeros: Sequence[Tensor]) -> set[Tensor]:
    """What may differ from zero while these inputs do not."""
    found, known = set(flow.inputs) - set(zeros), -1
    handed = dependence.inverted(dependence.sources(flow, lambda _: False))
    while known < len(found):
        known, found = len(found), dependence.reach(handed, found)
        for each in plain:
            if each.kind == "constant":
                is_nonzero = bool(each.params["value"].any())
            elif (terms := _terms(each)) is not None:
                is_nonzero = not found.isdisjoint(terms)
            else:
                is_nonzero = each.kind != "empty" and found.issuperset(_factors(each))
            found.update(each.outputs * is_nonzero)
    return found
