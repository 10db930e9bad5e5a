"""Removes the statements, buffers and carried values that no result depends on."""

from collections import defaultdict
from itertools import compress

from jax_ops._codegen import ir

Thing = ir.Value | ir.Buffer | ir.Statement


def eliminate(function: ir.Function) -> None:
    needs: defaultdict[Thing, list[Thing]] = defaultdict(list)
    pending: list[Thing] = list(function.results)

    def link(block: ir.Block, around: ir.Statement | None) -> None:
        for statement in block.statements:
            needs[statement] += [around] if around else []
            for result in statement.results:
                needs[result].append(statement)
            if isinstance(statement, ir.Loop):
                rows = zip(statement.results, statement.carried, statement.starts, statement.nexts)
                for result, carried, start, following in rows:
                    needs[result].append(carried)
                    needs[carried] += [start, following]
                needs[statement] += filter(None, [statement.exit])
            elif isinstance(statement, ir.If):
                for result, *values in zip(statement.results, *statement.values):
                    needs[result] += values
                needs[statement].append(statement.condition)
            else:
                needs[statement] += statement.operands
            if isinstance(statement, ir.Load):
                needs[statement].append(statement.buffer)
            elif isinstance(statement, ir.Store):
                needs[statement.buffer].append(statement)
            elif isinstance(statement, ir.Check):
                pending.append(statement)
            for inner in statement.blocks:
                link(inner, statement)

    link(function.body, None)
    live = set(pending)
    while pending:
        for thing in needs[pending.pop()]:
            if thing not in live:
                live.add(thing)
                pending.append(thing)

    def sweep(block: ir.Block) -> None:
        block.statements = [statement for statement in block.statements if statement in live]
        for s in block.statements:
            if isinstance(s, ir.Loop):
                kept = [value in live for value in s.carried]
                rows = (s.results, s.carried, s.starts, s.nexts)
                s.results, s.carried, s.starts, s.nexts = (list(compress(r, kept)) for r in rows)
                s.folds = s.folds and list(compress(s.folds, kept))
            elif isinstance(s, ir.If):
                kept = [value in live for value in s.results]
                s.results, *s.values = (list(compress(r, kept)) for r in (s.results, *s.values))
            for inner in s.blocks:
                sweep(inner)

    sweep(function.body)
