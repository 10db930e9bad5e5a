"""Appends statements to a nest, and leaves out those that it need not run.

An operation on constants is folded, one that was computed before is reused, and one that a loop
does not change is put before that loop. A load of what was just stored is the stored value.

Each of these keeps every bit, the sign of a zero too. An array may be computed both where its
position is a constant and where it is not, and must come out the same.
"""

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from math import frexp

import numpy as np

from jax_ops._compiler.operations import COMMUTATIVE, COMPARISONS, OPERATIONS, PREDICATES
from jax_ops._compiler.refusals import Line, TooLarge
from jax_ops._compiler.scalar import ir
from jax_ops._compiler.scalar.ir import BOOL, INDEX, Affine, Block, Buffer, Index, Order, Register

_FOLDED: dict[str, Callable[..., np.generic]] = {
    **{name: getattr(operator, name) for name in (*COMPARISONS, "add", "sub", "mul", "neg", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "min": np.minimum,
    "max": np.maximum,
}
# As the second argument. A float's zero must have this sign.
_NEUTRAL = {"add": -0.0, "sub": 0, "mul": 1, "or": 0, "xor": 0, "max": -np.inf, "min": np.inf}
_IN_ORDER = Order()

Registers = list[Register]


class Builder:
    def __init__(self, most_statements: int) -> None:
        self.top = Block()
        self.line: Line | None = None
        self.loaded: set[Buffer] = set()
        self._open = [self.top]
        self._depths = {self.top: 0}  # Of the open blocks.
        self._floor = 0  # The depth of the innermost branch, which nothing is moved out of.
        self._known: dict[Hashable, Registers] = {}
        # As the current block left them, by an index's terms and then by its offset.
        self._contents: dict[Buffer, dict[Hashable, dict[int, Register]]] = {}
        self._written: list[set[Buffer]] = [set()]  # In each open block.
        self._indices: dict[Register, Index] = {}
        self._counts: dict[Register, int] = {}  # Of the loop of each counter.
        self._exact: dict[Register, np.dtype] = {}  # Values that a half type holds.
        self._makers: dict[Register, tuple[str, Sequence[Register]]] = {}
        self._left = self._most = most_statements

    @property
    def block(self) -> Block:
        return self._open[-1]

    def sees(self, block: Block | None) -> bool:
        return block is None or block in self._depths

    def constant(self, number: object, dtype: np.dtype) -> Register:
        scalar = np.asarray(number).astype(dtype).flat[0]
        key = (dtype, scalar.tobytes())
        if key not in self._known:
            self._known[key] = [Register(dtype, constant=scalar)]
        return self._known[key][0]

    def op(self, name: str, *args: Register, dtype: np.dtype | None = None) -> Register:
        if dtype is None:
            dtype = BOOL if name in PREDICATES else args[-1].dtype
        if name in COMMUTATIVE and args[0].constant is not None:
            args = args[::-1]
        return self._simplified(name, args, dtype) or self.ops(name, args, dtype)[0]

    def ops(self, name: str, args: Sequence[Register], dtype: np.dtype) -> Registers:
        """All the results of an operation."""
        key = (name, dtype, *args)
        found = self._known.get(key)
        if found is None or not self.sees(found[0].block):
            block = self._open[-1] if name == "largest" else self._outermost(args)
            found = [Register(dtype, block) for _ in range(OPERATIONS[name].results)]
            self._known[key] = found
            self._append(ir.Op(name, args, results=found), block)
            self._makers[found[0]] = name, args
        return found

    def rounded(self, value: Register, half: np.dtype) -> Register:
        """A float32 value, rounded to a half type."""
        if value not in self._exact or self._exact[value] != half:
            value = self.op(f"round_to_{half}", value)
            self._exact[value] = half
        return value

    def _simplified(self, name: str, args: Sequence[Register], dtype: np.dtype) -> Register | None:
        first, last = args[0].constant, args[-1].constant
        if name == "select":
            if first is not None or args[1] is args[2]:
                return args[1] if first else args[2]
            if dtype == BOOL:
                chosen = self.op("and", args[0], args[1])
                return self.op("or", chosen, self.op("and", self.op("not", args[0]), args[2]))
            return None
        if first is None and (name == "mask_from_bits" or (name == "ne" and last == 0)):
            return self._truth_in(args[0])
        if name == "exp":
            return self._shifted_alike(args[0])
        if name in ("convert", "bitcast") and args[0].dtype == dtype:
            return args[0]
        if name == "fma" and 1 in (first, args[1].constant):
            return self.op("add", self.op("mul", *args[:2]), args[2])
        if last is None:
            return None
        with np.errstate(all="ignore"):
            return self._with_constant(name, args, last, dtype)

    def _truth_in(self, number: Register) -> Register | None:
        """The bool that a number was made from."""
        name, args = self._makers.get(number, ("", ()))
        is_flag = name == "select" and [arg.constant for arg in args[1:]] == [1, 0]
        return args[0] if is_flag or name == "mask_bits" else None

    def _shifted_alike(self, exponent: Register) -> Register | None:
        """exp(x - top), from the same with a `top` that is 0 unless finite, if that is known.

        logsumexp has the one, and its derivative the other.
        """
        name, args = self._makers.get(exponent, ("", ()))
        if name != "sub":
            return None
        (x, top), dtype = args, exponent.dtype

        def known(name: str, *args: Register | None, dtype: np.dtype = dtype) -> Register | None:
            found = self._known.get((name, dtype, *args))
            return found[0] if found and self.sees(found[0].block) else None

        is_finite, zero = known("isfinite", top, dtype=BOOL), self.constant(0, dtype)
        if not is_finite or not (
            power := known("exp", known("sub", x, known("select", is_finite, top, zero)))
        ):
            return None
        return self.op("select", is_finite, power, self.op("at_least", exponent, zero))

    def _with_constant(
        self, name: str, args: Sequence[Register], last: np.generic, dtype: np.dtype
    ) -> Register | None:
        numbers, is_float = [arg.constant for arg in args], last.dtype.kind == "f"
        is_between_zeros = is_float and name in ("min", "max") and not any(numbers)
        if (
            all(number is not None for number in numbers)
            and name in _FOLDED
            and not is_between_zeros
        ):
            return self.constant(_FOLDED[name](*numbers), dtype)
        if name == "convert" and (dtype.kind == "f" or not is_float):
            return self.constant(last, dtype)
        is_neutral = name in _NEUTRAL and last == _NEUTRAL[name]
        if is_neutral and (not is_float or np.signbit(last) == np.signbit(_NEUTRAL[name])):
            return args[0]
        if dtype == BOOL and name in ("and", "or"):
            return args[0] if last == (name == "and") else args[1]
        is_power_of_two = is_float and abs(frexp(last.item())[0]) == 0.5
        if name == "div" and is_power_of_two and 2.0**-120 < abs(last.item()) < 2.0**120:
            return self.op("mul", args[0], self.constant(np.reciprocal(last), dtype))
        if name in ("min", "max") and is_float and not np.isnan(last):
            return self._bounded(name, *args)
        return None

    def _bounded(self, name: str, x: Register, bound: Register) -> Register | None:
        """In one instruction, which gives x where the two are equal."""
        if bound.constant == 0 and np.signbit(bound.constant):
            return None
        if name == "min":
            return self.op("at_most", x, bound)
        larger = self.op("at_least", x, bound)
        return self.op("add", larger, bound) if bound.constant == 0 else larger

    def _outermost(self, args: Sequence[Register], least: int = 0) -> Block:
        depth = max(self._floor, least)
        for arg in args:
            if arg.block:
                depth = max(depth, self._depths[arg.block])
        return self._open[depth]

    def _append(self, statement: ir.Statement, block: Block | None = None) -> None:
        self._left -= 1
        if self._left < 0:
            raise TooLarge(f"it unrolls to more than {self._most:,} operations")
        statement.line = self.line
        (block or self._open[-1]).statements.append(statement)

    def index(self, value: Register) -> Index:
        """An int32 value as an index."""
        if value.constant is not None:
            return int(value.constant)
        return self._indices.get(value) or Affine(((value, 1),))

    def value(self, index: Index) -> Register:
        """An index as an int32 value."""
        terms = [self.op("mul", v, self.constant(step, INDEX)) for v, step in ir.terms_of(index)]
        offset = self.constant(ir.offset_of(index), INDEX)
        value = reduce(lambda a, b: self.op("add", a, b), [*terms, offset])
        self._indices[value] = index
        return value

    def bounds(self, index: Index) -> tuple[int, int] | None:
        """The least and the most that an index can be, if it depends on counters alone."""
        low = high = ir.offset_of(index)
        for register, step in ir.terms_of(index):
            if register not in self._counts:
                return None
            reach = step * (self._counts[register] - 1)
            low, high = low + min(reach, 0), high + max(reach, 0)
        return low, high

    def buffer(self, dtype: np.dtype, size: int, is_argument: bool = False) -> Buffer:
        return Buffer(dtype, size, self._open[-1], is_argument)

    def table(self, dtype: np.dtype, values: Sequence[Register]) -> Buffer:
        """A buffer that holds these values, and is filled as far out as they are known."""
        block = self._outermost(values)
        buffer = Buffer(dtype, len(values), block)
        for index, value in enumerate(values):
            self._append(ir.Store(buffer, index, value), block)
        return buffer

    def load(self, buffer: Buffer, index: Index) -> Register:
        self.loaded.add(buffer)
        terms, offset = ir.terms_of(index), ir.offset_of(index)
        known = self._contents.setdefault(buffer, {}).setdefault(terms, {})
        if offset not in known:
            block = self._open[-1]
            if buffer.is_argument:
                block = self._outermost([term for term, _ in terms], self._depths[buffer.block])
            known[offset] = Register(buffer.held, block)
            self._append(ir.Load(buffer, index, results=[known[offset]]), block)
            if buffer.is_argument:
                self._exact[known[offset]] = buffer.dtype
        return known[offset]

    def store(self, buffer: Buffer, index: Index, value: Register) -> None:
        # Two indices are known to differ only if their terms are the same.
        terms = ir.terms_of(index)
        known = self._contents.get(buffer, {}).get(terms, {})
        known[ir.offset_of(index)], self._contents[buffer] = value, {terms: known}
        self._written[-1].add(buffer)
        self._append(ir.Store(buffer, index, value))

    def effect(self, statement: ir.Statement) -> None:
        """Appends a statement that has no results and no blocks."""
        self.loaded.update(statement.reads)
        for buffer in statement.writes:
            self._contents.pop(buffer, None)
            self._written[-1].add(buffer)
        self._append(statement)

    @contextmanager
    def _inside(self, block: Block, is_branch: bool) -> Iterator[None]:
        floor, line, contents = self._floor, self.line, self._contents
        self._depths[block], self._contents = len(self._open), {}
        self._floor = len(self._open) if is_branch else floor
        self._open.append(block)
        self._written.append(set())
        yield
        del self._depths[self._open.pop()]
        written = self._written.pop()
        self._written[-1] |= written
        for buffer in written:
            contents.pop(buffer, None)
        self._floor, self.line, self._contents = floor, line, contents

    @contextmanager
    def items(self) -> Iterator[None]:
        body = Block()
        with self._inside(body, is_branch=False):
            yield
        self._append(ir.Items(body))

    def loop(
        self,
        count: int | None,
        starts: Registers,
        step: Callable[[Index, Registers], Registers],
        order: Order = _IN_ORDER,
    ) -> Registers:
        """Repeats `step(counter, carried)`. With no count, the step must have a `Break`."""
        body = Block()
        counter = Register(INDEX, body, is_counter=True)
        if count is not None:
            self._counts[counter] = count
        carried = [Register(start.dtype, body) for start in starts]
        with self._inside(body, is_branch=False):
            nexts = step(self.index(counter), carried)
        results = [Register(start.dtype, self._open[-1]) for start in starts]
        self._append(ir.Loop(counter, count, body, carried, starts, nexts, order, results=results))
        return results

    def branch(self, condition: Register, *sides: Callable[[], Registers]) -> Registers:
        """The values of the first side where the condition holds, else those of the second."""
        if condition.constant is not None:
            return sides[0 if condition.constant else 1]()
        branches, values = [Block(), Block()], []
        for branch, side in zip(branches, sides):
            with self._inside(branch, is_branch=True):
                values.append(side())
        results = [Register(value.dtype, self._open[-1]) for value in values[0]]
        self._append(ir.If(condition, branches, values, results=results))
        return results
