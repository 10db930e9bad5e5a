"""Polynomials over functions of one row: a normal form in which spellings of a formula agree.

Sums along the row are linear and products are expanded, so that `mean((x - mean(x))**2)` and
`mean(x**2) - mean(x)**2` are one polynomial. What is no sum or product is an atom.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

Monomial = frozenset[tuple["Atom", int]]  # Atoms and their powers.
_ONE: Monomial = frozenset()
_EXACT = 1e-10


@dataclass(frozen=True, eq=False)
class Atom:
    kind: str
    args: tuple["Polynomial", ...]
    detail: Any  # What tells atoms of one kind apart: the AxisView of a weight, or a Pick.
    varies: bool  # Along the row.


class Algebra:
    """Holds each atom once."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.atoms: dict[str, list[Atom]] = {}
        self.x = self.atom("x", varies=True)

    def number(self, value: float, tolerance: float = _EXACT) -> "Polynomial":
        return Polynomial(self, [(_ONE, value)], tolerance)

    def atom(
        self, kind: str, *args: "Polynomial", detail: Hashable = None, varies: bool | None = None
    ) -> "Polynomial":
        known = self.atoms.setdefault(kind, [])
        found = next((atom for atom in known if (atom.detail, atom.args) == (detail, args)), None)
        if not found:
            varies = any(arg.varies for arg in args) if varies is None else varies
            known.append(found := Atom(kind, args, detail, varies))
        return self.of(found)

    def of(self, atom: Atom) -> "Polynomial":
        return Polynomial(self, [(frozenset([(atom, 1)]), 1.0)])

    def reduce(self, kind: str, row: "Polynomial", detail: Hashable = None) -> "Polynomial":
        """A linear map from a row to a number: its "sum", or a "pick" of one element."""
        terms: list[tuple[Monomial, float]] = []
        for monomial, coefficient in row.terms.items():
            varying = frozenset(pair for pair in monomial if pair[0].varies)
            reduced = self._reduce_monomial(kind, varying, detail).terms.items()
            terms += [(_times(monomial - varying, m), coefficient * c) for m, c in reduced]
        return Polynomial(self, terms, row.tolerance)

    def _reduce_monomial(self, kind: str, varying: Monomial, detail: Hashable) -> "Polynomial":
        if kind == "sum":
            if not varying:
                return self.number(self.length)
            for pair in varying:
                if pair[0].kind == "one_hot":
                    return self._reduce_monomial("pick", varying - {pair}, pair[0].detail)
        return self.atom(kind, Polynomial(self, [(varying, 1.0)]), detail=detail, varies=False)

    def mean(self, row: "Polynomial") -> "Polynomial":
        return self.reduce("sum", row) * (1 / self.length)

    @cached_property
    def mean_square(self) -> "Polynomial":
        return self.mean(self.x**2)

    @cached_property
    def variance(self) -> "Polynomial":
        return self.mean_square - self.mean(self.x) ** 2


class Polynomial:
    """Coefficients count as equal within `tolerance`, relative: that of its coarsest constant."""

    __slots__ = ("algebra", "terms", "tolerance")

    def __init__(
        self, algebra: Algebra, terms: Iterable[tuple[Monomial, float]], tolerance: float = _EXACT
    ) -> None:
        self.algebra, self.tolerance = algebra, tolerance
        self.terms: dict[Monomial, float] = {}
        for monomial, coefficient in terms:
            total = self.terms.pop(monomial, 0.0) + coefficient
            if abs(total) > tolerance * abs(coefficient):
                self.terms[monomial] = total

    @property
    def atoms(self) -> set[Atom]:
        return {atom for monomial in self.terms for atom, _ in monomial}

    @property
    def varies(self) -> bool:
        return any(atom.varies for atom in self.atoms)

    @property
    def offset(self) -> float:
        """The constant term."""
        return self.terms.get(_ONE, 0.0)

    def as_atom(self) -> Atom | None:
        atoms = self.atoms
        return atom if len(atoms) == 1 and self == self.algebra.of(atom := atoms.pop()) else None

    def ratio(self, other: "Polynomial") -> float | None:
        """The number c for which this is c * other."""
        if not other.terms or self.terms.keys() != other.terms.keys():
            return None
        first = next(iter(other.terms))
        factor = self.terms[first] / other.terms[first]
        return factor if self == other * factor else None

    def _lift(self, other: "Polynomial | float") -> "Polynomial":
        return other if isinstance(other, Polynomial) else self.algebra.number(other)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Polynomial) or self.terms.keys() != other.terms.keys():
            return False
        tolerance = max(self.tolerance, other.tolerance)
        return all(abs(c - other.terms[m]) <= tolerance * abs(c) for m, c in self.terms.items())

    def __add__(self, other: "Polynomial | float") -> "Polynomial":
        other = self._lift(other)
        terms = [*self.terms.items(), *other.terms.items()]
        return Polynomial(self.algebra, terms, max(self.tolerance, other.tolerance))

    def __neg__(self) -> "Polynomial":
        return Polynomial(self.algebra, [(m, -c) for m, c in self.terms.items()], self.tolerance)

    def __sub__(self, other: "Polynomial | float") -> "Polynomial":
        return self + -other

    def __mul__(self, other: "Polynomial | float") -> "Polynomial":
        other = self._lift(other)
        right = other.terms.items()
        products = ((_times(m, n), a * b) for m, a in self.terms.items() for n, b in right)
        return Polynomial(self.algebra, products, max(self.tolerance, other.tolerance))

    def __pow__(self, exponent: int) -> "Polynomial":
        if len(self.terms) == 1:
            [(monomial, coefficient)] = self.terms.items()
            powers = frozenset((atom, n * exponent) for atom, n in monomial if exponent)
            return Polynomial(self.algebra, [(powers, coefficient**exponent)], self.tolerance)
        if not 0 < exponent <= 3:
            return self.algebra.atom("bracket", self) ** exponent
        return self if exponent == 1 else self * self ** (exponent - 1)


def _times(left: Monomial, right: Monomial) -> Monomial:
    if not left or not right:
        return left or right
    powers = dict(left)
    for atom, n in right:
        powers[atom] = powers.get(atom, 0) + n
    return frozenset(pair for pair in powers.items() if pair[1])
