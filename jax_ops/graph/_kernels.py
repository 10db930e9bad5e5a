"""What the default back end's steps that hand nodes to `jo.kernel` have in common."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import jax

from jax_ops._base import _jax, jaxprs
from jax_ops._build import NoCompilerError
from jax_ops._build.host import find_compiler
from jax_ops._codegen import axes, primitives
from jax_ops._codegen import graph as flat
from jax_ops._codegen.flatten import flatten
from jax_ops._codegen.graph import Unsupported
from jax_ops._core.definition import Arrays
from jax_ops._core.derivatives.passes import Pass, Switch
from jax_ops._core.pickling import Remake
from jax_ops._frontends.kernel import kernel
from jax_ops._frontends.kernel.function import KernelFunction
from jax_ops._frontends.kernel.settings import Settings
from jax_ops.graph._nodes import Node

Flat = Callable[..., Arrays]
Types = Sequence[_jax.Aval]

ELEMENTWISE = primitives.ELEMENTWISE | {
    *("bitcast_convert_type", "clamp", "convert_element_type", "copy", "integer_pow"),
    *("one_minus_square", "rem", "select_n", "square", "stop_gradient"),
}
_LEAST_BATCH = 8


def platform() -> str:
    return "cpu" if jax.default_backend() == "cpu" else "cuda"


def equations(node: Node) -> Iterator[jaxprs.Equation]:
    return jaxprs.nested(node.equation) if node.equation else iter(())


def check_types(types: Types) -> None:
    """Raises Unsupported if no kernel can be made for such arguments, whatever it computes."""
    if any(not getattr(aval, "sharding", None) or aval.sharding.mesh.axis_names for aval in types):
        raise Unsupported("its arrays are on a mesh")
    if any(jax.export.is_symbolic_dim(size) for aval in types for size in aval.shape):
        raise Unsupported("it has a symbolic shape")
    try:
        if platform() == "cpu":
            find_compiler()
    except NoCompilerError as error:
        raise Unsupported(str(error)) from None


def whole(name: str, function: Flat, least_items: int = 0) -> Flat:
    """A kernel whose item is all the arrays. XLA runs a batch of fewer than `least_items`."""

    def named(*arrays: jax.Array) -> Arrays:
        return function(*arrays)

    named.__name__ = name
    settings = Settings.of(named, strict=False, max_steps=None)
    settings.least_items = least_items
    return KernelFunction(settings, named, (), Remake(kernel, named))


def by_items(
    name: str, function: Flat, types: Types, check: Callable[[flat.Graph, bool], None]
) -> Flat:
    """The function as a batch of a kernel's items, along all axes that are independent.

    `check` sees it before each axis is taken off, and is told when there is none left. It raises
    Unsupported where a kernel is not expected to win.
    """

    def batched(function: Flat, types: Types) -> tuple[Flat, bool]:
        jaxpr = jax.make_jaxpr(function)(*types)
        graph = flatten(jaxpr, platform()).graph
        found = axes.split(jaxpr, platform(), _LEAST_BATCH)
        check(graph, not found)
        if not found:
            return whole(name, function), True
        items = [
            aval
            if k is None
            else aval.update(shape=aval.shape[:k] + aval.shape[k + 1 :], sharding=None)
            for aval, k in zip(types, found.in_axes)
        ]
        item, keeps_rules = batched(found.item, items)
        return partial(found.map, item), keeps_rules and found.keeps_rules

    compiled, keeps_rules = batched(function, types)
    # Taking an axis off loses custom derivatives, so under differentiation XLA runs the original.
    return compiled if keeps_rules else Switch(name, compiled, lambda _: Pass(function))
