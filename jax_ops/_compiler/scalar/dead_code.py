"""Removes the statements, buffers and carried values that no result depends on."""

from collections import defaultdict
from dataclasses import replace
from itertools import compress

from jax_ops._compiler.scalar import ir
from jax_ops._compiler.tensor.dependence import reach

Thing = ir.Register | ir.Buffer | ir.Statement


def eliminate(nest: ir.Nest) -> ir.Nest:
    needs: defaultdict[Thing, list[Thing]] = defaultdict(list)
    roots: list[Thing] = [*nest.results, nest.items]

    def link(block: ir.Block, around: ir.Statement | None) -> None:
        for statement in block.statements:
            if around:
                needs[statement].append(around)
            for result in statement.results:
                needs[result].append(statement)
            if isinstance(statement, ir.Loop):
                rows = zip(statement.results, statement.carried, statement.starts, statement.nexts)
                for result, carried, start, following in rows:
                    needs[result].append(carried)
                    needs[carried] += [start, following]
                needs[statement] += filter(None, [statement.exit, *(statement.order.bounds or ())])
            elif statement.blocks:
                for result, *values in zip(
                    statement.results, *map(statement.given_by, statement.blocks)
                ):
                    needs[result] += values
                if isinstance(statement, ir.If):
                    needs[statement].append(statement.condition)
            else:
                needs[statement] += statement.operands
            needs[statement] += statement.reads
            for buffer in statement.writes:
                needs[buffer].append(statement)
            if statement.may_fail or not (
                statement.results
                or statement.writes
                or statement.blocks
                or isinstance(statement, ir.Break)
            ):
                roots.append(statement)
            for inner in statement.blocks:
                link(inner, statement)

    link(nest.body, None)
    live = reach(needs, roots)

    def sweep(block: ir.Block) -> None:
        block.statements = [statement for statement in block.statements if statement in live]
        for s in block.statements:
            if isinstance(s, ir.Loop):
                kept = [value in live for value in s.carried]
                rows = (s.results, s.carried, s.starts, s.nexts)
                s.results, s.carried, s.starts, s.nexts = (list(compress(r, kept)) for r in rows)
                if s.order.folds:
                    s.order = replace(s.order, folds=tuple(compress(s.order.folds, kept)))
            elif isinstance(s, ir.Scoped):
                kept = [value in live for value in s.results]
                s.results, s.values = (list(compress(r, kept)) for r in (s.results, s.values))
            elif isinstance(s, ir.If):
                kept = [value in live for value in s.results]
                s.results, *s.values = (list(compress(r, kept)) for r in (s.results, *s.values))
            for inner in s.blocks:
                sweep(inner)

    sweep(nest.body)
    return nest
