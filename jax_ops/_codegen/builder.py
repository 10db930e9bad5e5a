"""Appends statements to a function, and leaves out those that it need not run.

An operation on constants is folded, one that was computed before is reused, and one that a loop
does not change is put before that loop. A load of what was just stored is the stored value.
"""

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

import numpy as np

from jax_ops._codegen import ir
from jax_ops._codegen.graph import Line, Unsupported
from jax_ops._codegen.ir import BOOL, INDEX, Affine, Block, Buffer, Index, Value
from jax_ops._codegen.operations import COMPARISONS, OPERATIONS

# Lowering stops here, well past what compiler.py would build.
_MOST_STATEMENTS = 400_000

_FOLDED: dict[str, Callable[..., np.generic]] = {
    **{name: getattr(operator, name) for name in (*COMPARISONS, "add", "sub", "mul", "neg", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "min": np.minimum,
    "max": np.maximum,
}
_COMMUTATIVE = frozenset(("add", "mul", "and", "or", "xor", "eq", "ne", "min", "max"))
# As the second argument.
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "or": 0, "xor": 0, "max": -np.inf, "min": np.inf}

Values = list[Value]


class Builder:
    def __init__(self) -> None:
        self.top = Block()
        self.line: Line | None = None
        self._open = [self.top]
        self._depths = {self.top: 0}  # Of the open blocks.
        self._floor = 0  # The depth of the innermost branch, which nothing is moved out of.
        self._known: dict[Hashable, Values] = {}
        self._contents: dict[Buffer, dict[Index, Value]] = {}  # As the current block left them.
        self._indices: dict[Value, Index] = {}
        self._exact: dict[Value, np.dtype] = {}  # Values that a half type holds.
        self._count = 0

    @property
    def block(self) -> Block:
        return self._open[-1]

    def sees(self, block: Block | None) -> bool:
        return block is None or block in self._depths

    def constant(self, number: object, dtype: np.dtype) -> Value:
        scalar = np.asarray(number).astype(dtype).flat[0]
        key = (dtype, scalar.tobytes())
        return self._known.setdefault(key, [Value(dtype, constant=scalar)])[0]

    def op(self, name: str, *args: Value, dtype: np.dtype | None = None) -> Value:
        if dtype is None:
            dtype = BOOL if name in COMPARISONS or name == "isfinite" else args[-1].dtype
        if name in _COMMUTATIVE and args[0].constant is not None:
            args = args[::-1]
        return self._simplified(name, args, dtype) or self.ops(name, args, dtype)[0]

    def ops(self, name: str, args: Sequence[Value], dtype: np.dtype) -> Values:
        """All the results of an operation."""
        key = (name, dtype, *args)
        found = self._known.get(key)
        if found is None or not self.sees(found[0].block):
            block = self._open[-1] if name == "largest" else self._outermost(args)
            found = self._known[key] = [
                Value(dtype, block) for _ in range(OPERATIONS[name].results)
            ]
            self._append(ir.Op(name, args, results=found), block)
        return found

    def rounded(self, value: Value, half: np.dtype) -> Value:
        """A float32 value, rounded to a half type."""
        if value not in self._exact or self._exact[value] != half:
            value = self.op(f"round_to_{half}", value)
            self._exact[value] = half
        return value

    def _simplified(self, name: str, args: Sequence[Value], dtype: np.dtype) -> Value | None:
        numbers = [arg.constant for arg in args]
        first, last = numbers[0], numbers[-1]
        if name == "select":
            if first is not None or args[1] is args[2]:
                return args[1] if first else args[2]
            if dtype == BOOL:
                chosen = self.op("and", args[0], args[1])
                return self.op("or", chosen, self.op("and", self.op("not", args[0]), args[2]))
        elif name in ("convert", "bitcast") and args[0].dtype == dtype:
            return args[0]
        elif name == "fma" and (1 in numbers[:2] or None not in numbers[:2] or last == 0):
            return self.op("add", self.op("mul", *args[:2]), args[2])
        if last is None:
            return None
        with np.errstate(all="ignore"):
            if None not in numbers and name in _FOLDED:
                return self.constant(_FOLDED[name](*numbers), dtype)
            if name == "convert" and (dtype.kind == "f" or args[0].dtype.kind != "f"):
                return self.constant(last, dtype)
            if name == "div" and dtype.kind == "f" and 2.0**-120 < abs(last.item()) < 2.0**120:
                return self.op("mul", args[0], self.constant(np.reciprocal(last), dtype))  # As XLA.
        if last == _NEUTRAL.get(name):
            return args[0]
        if dtype == BOOL and name in ("and", "or"):
            return args[0] if last == (name == "and") else args[1]
        return None

    def _outermost(self, args: Sequence[Value]) -> Block:
        depths = (self._depths[arg.block] for arg in args if arg.block)
        return self._open[max([self._floor, *depths])]

    def _append(self, statement: ir.Statement, block: Block | None = None) -> None:
        self._count += 1
        if self._count > _MOST_STATEMENTS:
            raise Unsupported(f"it unrolls to more than {_MOST_STATEMENTS:,} operations")
        statement.line = self.line
        (block or self._open[-1]).statements.append(statement)

    def index(self, value: Value) -> Index:
        """An int32 value as an index."""
        if value.constant is not None:
            return int(value.constant)
        return self._indices.get(value, Affine(((value, 1),)))

    def value(self, index: Index) -> Value:
        """An index as an int32 value."""
        terms = [self.op("mul", v, self.constant(step, INDEX)) for v, step in ir.terms_of(index)]
        offset = self.constant(ir.offset_of(index), INDEX)
        value = reduce(lambda a, b: self.op("add", a, b), [*terms, offset])
        self._indices[value] = index
        return value

    def buffer(self, dtype: np.dtype, size: int) -> Buffer:
        return Buffer(dtype, size, self._open[-1])

    def table(self, dtype: np.dtype, values: Sequence[Value]) -> Buffer:
        """A buffer that holds these values, and is filled as far out as they are known."""
        block = self._outermost(values)
        buffer = Buffer(dtype, len(values), block)
        for index, value in enumerate(values):
            self._append(ir.Store(buffer, index, value), block)
        return buffer

    def load(self, buffer: Buffer, index: Index) -> Value:
        known = self._contents.setdefault(buffer, {})
        if index not in known:
            terms = [value for value, _ in ir.terms_of(index)]
            block = self._open[-1] if buffer.block else self._outermost(terms)
            known[index] = Value(buffer.held, block)
            self._append(ir.Load(buffer, index, results=[known[index]]), block)
            if buffer.block is None:
                self._exact[known[index]] = buffer.dtype
        return known[index]

    def store(self, buffer: Buffer, index: Index, value: Value) -> None:
        # Two indices are known to differ only if their terms are the same.
        known, terms = self._contents.get(buffer, {}), ir.terms_of(index)
        self._contents[buffer] = {i: v for i, v in known.items() if ir.terms_of(i) == terms}
        self._contents[buffer][index] = value
        self._append(ir.Store(buffer, index, value))

    def check(self, condition: Value, message: str) -> None:
        self._append(ir.Check(condition, message))

    @contextmanager
    def _inside(self, block: Block, is_branch: bool) -> Iterator[None]:
        floor, line, contents = self._floor, self.line, self._contents
        self._depths[block], self._contents = len(self._open), {}
        self._floor = len(self._open) if is_branch else floor
        self._open.append(block)
        yield
        del self._depths[self._open.pop()]
        written = {s.buffer for s in block.walk() if isinstance(s, ir.Store)}
        self._contents = {b: known for b, known in contents.items() if b not in written}
        self._floor, self.line = floor, line

    def loop(
        self,
        count: int | None,
        starts: Values,
        step: Callable[[Index, Values], Values],
        reverse: bool = False,
        folds: list[str] | None = None,
        is_parallel: bool = False,
    ) -> Values:
        """Repeats `step(counter, carried)`. With no count, the step must call `leave_unless`."""
        body = Block()
        counter = Value(INDEX, body, is_counter=True)
        carried = [Value(start.dtype, body) for start in starts]
        with self._inside(body, is_branch=False):
            nexts = step(self.index(counter), carried)
        results = [Value(start.dtype, self._open[-1]) for start in starts]
        loop = ir.Loop(
            counter,
            count,
            body,
            carried,
            starts,
            nexts,
            reverse,
            folds,
            is_parallel,
            results=results,
        )
        self._append(loop)
        return results

    def leave_unless(self, condition: Value) -> None:
        self._append(ir.Break(condition))

    def branch(self, condition: Value, *sides: Callable[[], Values]) -> Values:
        """The values of the first side where the condition holds, else those of the second."""
        if condition.constant is not None:
            return sides[0 if condition.constant else 1]()
        branches, values = [Block(), Block()], []
        for branch, side in zip(branches, sides):
            with self._inside(branch, is_branch=True):
                values.append(side())
        results = [Value(value.dtype, self._open[-1]) for value in values[0]]
        self._append(ir.If(condition, branches, values, results=results))
        return results
