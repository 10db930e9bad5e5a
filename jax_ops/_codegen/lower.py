"""Turns a graph into loops over single values."""

from jax_ops._codegen import control, elementwise, indexing, ir, movement, reductions
from jax_ops._codegen.arrays import Stored
from jax_ops._codegen.builder import Builder
from jax_ops._codegen.dead_code import eliminate
from jax_ops._codegen.fusion import fuse
from jax_ops._codegen.graph import Graph
from jax_ops._codegen.scope import Scope

_RULES = movement.RULES | indexing.RULES | reductions.RULES | control.RULES


def lower(graph: Graph, rows: bool) -> ir.Function:
    """With `rows`, loops along the last axes of arrays are marked to share a vector."""
    b = Builder()
    scope = Scope(b, lambda op: _RULES.get(op, elementwise.lower), rows)
    arguments = [ir.Buffer(var.dtype, var.size, None) for var in graph.inputs]
    inputs = [Stored(b, buffer, var.shape) for buffer, var in zip(arguments, graph.inputs)]
    results: list[ir.Buffer] = []
    for array in scope.run(graph, inputs):
        # An array that has a buffer to itself is computed in the result's own memory.
        is_own = isinstance(array, Stored) and array.is_whole and array.buffer.block is b.top
        if not isinstance(array, Stored) or not is_own or array.buffer in results:
            array = scope.copy(array)
        results.append(array.buffer)
    function = ir.Function(arguments, results, b.top)
    eliminate(function)
    function = fuse(function)
    eliminate(function)
    ir.check(function)
    return function
