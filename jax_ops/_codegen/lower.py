"""Turns a graph into loops over single values."""

from collections.abc import Sequence

from jax_ops._codegen import control, elementwise, indexing, ir, movement, reductions
from jax_ops._codegen.arrays import Stored
from jax_ops._codegen.builder import Builder
from jax_ops._codegen.dead_code import eliminate
from jax_ops._codegen.fusion import fuse
from jax_ops._codegen.graph import Graph
from jax_ops._codegen.scope import Scope
from jax_ops._codegen.sums import onto_totals

_RULES = movement.RULES | indexing.RULES | reductions.RULES | control.RULES


def lower(graph: Graph, rows: bool, summed: Sequence[bool]) -> ir.Function:
    """With `rows`, loops along the last axes of arrays are marked to share a vector.

    The buffer of a `summed` result starts with the total so far, and the function adds to it.
    """
    b, count, graph = Builder(), len(graph.inputs), onto_totals(graph, summed)
    scope = Scope(b, lambda op: _RULES.get(op, elementwise.lower), rows)
    arguments = [ir.Buffer(var.dtype, var.size, None) for var in graph.inputs[:count]]
    inputs = [Stored(b, buffer, var.shape) for buffer, var in zip(arguments, graph.inputs)]
    totals = [scope.allocate(var.shape, var.dtype) for var in graph.inputs[count:]]
    results: list[ir.Buffer] = []
    for array, is_summed in zip(scope.run(graph, [*inputs, *totals]), summed):
        if is_summed:
            control.overwrite(scope, {totals[0]: array})
            results.append(totals.pop(0).buffer)
            continue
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
