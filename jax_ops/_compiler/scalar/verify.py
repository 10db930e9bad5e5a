"""Checks that a nest is well formed, before or after vectorising."""

from collections.abc import Sequence

from jax_ops._compiler.operations import OPERATIONS, PREDICATES
from jax_ops._compiler.scalar import ir
from jax_ops._compiler.tensor.verify import Malformed

_CHANGING_TYPE = (*PREDICATES, "any", "bitcast", "convert", "first_lanes", "indices")
_CHANGING_TYPE += ("following",)


def verify_nest(nest: ir.Nest) -> None:
    _Verifier().block(nest.body, set(), ())


def _require(holds: bool, problem: str, statement: ir.Statement | None = None) -> None:
    if not holds:
        raise Malformed(f"{problem}, in {type(statement).__name__}" if statement else problem)


class _Verifier:
    def __init__(self) -> None:
        self._open: list[ir.Block] = []
        self._counts: dict[ir.Register, int] = {}

    def block(self, block: ir.Block, known: set[ir.Register], last: Sequence[ir.Register]) -> None:
        self._open.append(block)
        for s in block.statements:
            given = {register for inner in s.blocks for register in s.given_by(inner)}
            _require(
                _are_known([r for r in s.operands if r not in given], known),
                "a register is out of scope",
                s,
            )
            _require(
                all(b.block in self._open for b in (*s.reads, *s.writes)),
                "a buffer is out of scope",
                s,
            )
            self._types(s)
            if isinstance(s, ir.Loop):
                _require(_are_known(s.starts, known), "a register is out of scope", s)
                self._counts[s.counter] = s.count or 0
            for inner in s.blocks:
                self.block(inner, known | set(s.bound), s.given_by(inner))
            known.update(s.results)
        _require(_are_known(last, known), "a block gives a register that is out of scope")
        self._open.pop()

    def _types(self, s: ir.Statement) -> None:
        if isinstance(s, ir.Op):
            _require(
                len(s.args) == OPERATIONS[s.name].arity, f"{s.name} has too few or many operands"
            )
            if s.name not in _CHANGING_TYPE and "bits" not in s.name:
                values = s.args[1:] if s.name == "select" else s.args
                _require(
                    len({r.dtype for r in (*values, *s.results)}) == 1, f"{s.name} mixes dtypes"
                )
        elif isinstance(s, ir.Loop):
            _require(_are_alike(s.starts, s.carried, s.nexts, s.results), "dtypes differ", s)
        elif isinstance(s, ir.If):
            _require(_are_alike(*s.values, s.results), "dtypes differ", s)
        elif isinstance(s, ir.Access):
            values = [s.value] if isinstance(s, ir.Store) else s.results
            _require(all(r.dtype == s.buffer.held for r in values), "dtypes differ", s)
            _require(all(r.dtype == ir.INDEX for r in s.indices), "an index is no int32", s)
            _require(self._may_be_in_range(s), "an index is out of range", s)
        if isinstance(s, ir.Conditional):
            _require(s.condition.dtype == ir.BOOL, "a condition is no bool", s)
        _require(
            not s.writes or not any(b.is_argument and b.lanes == 1 for b in s.writes),
            "an argument is written",
            s,
        )

    def _may_be_in_range(self, s: ir.Access) -> bool:
        low = high = ir.offset_of(s.index)
        for register, step in ir.terms_of(s.index):
            if not self._counts.get(register):
                return True
            reach = step * (self._counts[register] - 1)
            low, high = low + min(reach, 0), high + max(reach, 0)
        return low >= 0 and high < s.buffer.size


def _are_known(registers: Sequence[ir.Register], known: set[ir.Register]) -> bool:
    return all(register.constant is not None or register in known for register in registers)


def _are_alike(*rows: Sequence[ir.Register]) -> bool:
    return len({tuple(register.dtype for register in row) for row in rows}) == 1
