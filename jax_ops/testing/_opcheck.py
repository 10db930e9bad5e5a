"""Chooses the inputs for each check, and shrinks those that fail."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jax_ops._base import _dtypes, _jax
from jax_ops._core.definition import Definition, DTypes
from jax_ops._core.derivatives.rules import JvpRule, VjpRule
from jax_ops._core.op import Op, positional
from jax_ops._core.overloads import Overloaded
from jax_ops._core.storage import kind_of
from jax_ops._frontends.kernel.function import KernelFunction
from jax_ops._frontends.python.in_place import InPlaceKernel
from jax_ops._schema import Schema
from jax_ops.testing import _batching, _differences, _inputs, _values
from jax_ops.testing._case import KERNEL_ERRORS, Case, Fault, Leeway, Skip, Values
from jax_ops.testing._inputs import Generated, Given, Inputs

_MEMORY = ("bounds", "inputs", "outputs")
_CHECKS = (
    *_MEMORY,
    *("determinism", "reference", "dtypes", "sizes", "vmap", "sharding", "cuda"),
    *("jvp", "vjp", "transpose", "second order"),
)
_USUAL_FIRST = ("float32", "complex64", "float64", "complex128", "int32", "int64")
_WIDEST_FIRST = ("float64", "complex128", "float32", "complex64", "int32", "int64")
_OPTIONS = ("tolerance", "nondifferentiable")
_SHRINK_ATTEMPTS = 12
# How an op says that an input is not for it.
_REFUSALS = (*KERNEL_ERRORS, ZeroDivisionError)


class OpCheckError(AssertionError):
    """An op failed the check named `check`, when it was called with `inputs` and `attrs`.

    Example:
        try:
            jo.testing.opcheck(swish)
        except jo.testing.OpCheckError as error:
            print(error.check, swish(*error.inputs, **error.attrs))
    """

    __module__ = "jax_ops.testing"

    check: str
    inputs: tuple[Any, ...]
    attrs: dict[str, Any]


@dataclass
class Report:
    """The checks that an op passed, and the reason for each that did not apply.

    Example:
        report = jo.testing.opcheck(swish)
        assert "vjp" in report.passed, report.skipped["vjp"]
    """

    __module__ = "jax_ops.testing"

    op: str
    passed: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    refused: list[str] = field(default_factory=list)  # The inputs for which the op raised.

    def __str__(self) -> str:
        reasons: dict[str, list[str]] = {}
        for check, reason in self.skipped.items():
            reasons.setdefault(reason, []).append(check)
        lines = [f"{self.op}: passed {', '.join(self.passed) or 'nothing'}"]
        lines += [f"skipped {', '.join(checks)}: {reason}" for reason, checks in reasons.items()]
        return "\n  ".join([*lines, *(f"refused {text}" for text in self.refused)])


def opcheck(op: Op | KernelFunction, /, *args: Any, **attrs: Any) -> Report:
    """Tests an op's values, derivatives, batching and use of memory. Raises OpCheckError.

        assert "vjp" in jo.testing.opcheck(swish, beta=2.0).passed

    Inputs are `args` if there are any, else those of `op.def_example`, else made from the schema.
    Two keywords are opcheck's own, unless the op has a parameter of that name. `tolerance` loosens
    the relative error allowed. `nondifferentiable` lists arguments and results whose derivative is
    left out on purpose.
    """
    if isinstance(op, KernelFunction):
        options = {name: attrs.pop(name) for name in _OPTIONS if name in attrs}
        op, arrays = op._as_op(args, attrs)
        return opcheck(op, *arrays, **options)
    if not isinstance(op, Op):
        raise TypeError(f"opcheck takes a jax_ops.Op, not {op!r:.60}")
    if isinstance(op, Overloaded):
        if args:
            return opcheck(op.overload(*(kind_of(x) or "dense" for x in args)), *args, **attrs)
        return _joined([opcheck(one, **attrs) for one in op._ops.values()])
    definition, schema = op._definition, op._definition.schema.declared
    names = {arg.name for arg in schema.args} | {attr.name for attr in schema.attrs}
    leeway = _leeway(schema, {o: attrs.pop(o) for o in _OPTIONS if o in attrs and o not in names})
    if unknown := sorted(attrs.keys() - names):
        raise TypeError(schema.explain(f"it has no argument or attribute named {unknown[0]}"))
    if any(arg.name in attrs for arg in schema.args):
        args, attrs = positional(schema, args, attrs)

    if "cpu" not in definition.platforms and not _jax.has_cuda_device():
        return Report(op.name, [], dict.fromkeys(_CHECKS, "it has only a CUDA kernel, and no GPU"))
    checker = _Checker(definition, leeway)
    if args:
        checker.run(Given.of(definition, args, attrs))
    elif definition.example:
        checker.run(_inputs.from_example(definition, attrs))
    else:
        checker.run(checker.generate(attrs))
    return checker.report()


def _leeway(schema: Schema, options: Mapping[str, Any]) -> Leeway:
    tolerance, constant = options.get("tolerance", 0), options.get("nondifferentiable", ())
    if not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise ValueError(schema.explain(f"tolerance must be a number >= 0, not {tolerance!r:.60}"))
    names = [spec.name for spec in (*schema.args, *schema.results)]
    listed = constant if isinstance(constant, list | tuple | set) else [constant]
    if not all(name in names for name in listed):
        problem = f"nondifferentiable is {constant!r:.60}, but must list some of {', '.join(names)}"
        raise ValueError(schema.explain(problem))
    return Leeway(tolerance, frozenset(listed))


def _joined(reports: Sequence[Report]) -> Report:
    passed = [check for check in _CHECKS if any(check in report.passed for report in reports)]
    skipped = {c: why for report in reports for c, why in report.skipped.items() if c not in passed}
    return Report(reports[0].op, passed, skipped, [x for report in reports for x in report.refused])


class _Checker:
    def __init__(self, op: Definition, leeway: Leeway) -> None:
        self.op, self.leeway = op, leeway
        self.platform = "cpu" if "cpu" in op.platforms else "cuda"
        self.device = jax.local_devices(backend=self.platform)[0]
        self.served = [dtypes for platform, dtypes in op.kernels if platform == self.platform]
        self.is_python = isinstance(op.kernels[self.platform, self.served[0]], InPlaceKernel)
        # Such an op was not told what to serve, so it promises no dtype.
        self.serves_anything = self.is_python and len(self.served) >= len(_dtypes.CODES)
        self.passed: set[str] = set()
        self.skipped: dict[str, str] = {}
        self.refused: list[str] = []
        self._cases: dict[str, Case] = {}
        self._results: dict[Case, Values] = {}

    def report(self) -> Report:
        passed = [check for check in _CHECKS if check in self.passed]
        skipped = {c: self.skipped[c] for c in _CHECKS if c in self.skipped and c not in passed}
        return Report(self.op.schema.name, passed, skipped, self.refused)

    def case(self, inputs: Inputs) -> Case:
        """Equal inputs share a case, and so its compiled programs."""
        made = inputs.make()
        case = Case(self.op, made, inputs.attrs, inputs.dtypes, self.device, self.leeway)
        return self._cases.setdefault(case.fingerprint(), case)

    def generate(self, attrs: Mapping[str, Any]) -> Generated:
        """The first inputs that the op takes, and if possible gives finite results for."""
        fixed = [attrs.get(name) for name in self.op.schema.variables]
        options = [d for d in self.served if all(f is None or x == f for x, f in zip(d, fixed))]
        errors = []
        for proposal in _inputs.proposals(
            self.op, attrs, _best(options or self.served, _USUAL_FIRST)
        ):
            taken = []
            for inputs in (proposal, replace(proposal, positive=True)):
                try:
                    results = [*self.values(inputs), *self.values(inputs.batched())]
                except _REFUSALS as error:
                    errors.append((inputs, error))
                    continue
                taken.append(inputs)
                if all(np.isfinite(y).all() for y in results):
                    return inputs
            if taken:
                return taken[0]
        inputs, first = errors[0]
        problem = "it refused all inputs made from its schema. Give valid ones, or a def_example"
        raise self._error(Fault("runs", f"{problem}. The first error: {first}"), inputs) from first

    def run(self, usual: Inputs) -> None:
        batched = usual.batched()
        for inputs in (usual, batched):
            with self._must_run("runs", inputs):
                self.values(inputs)
        flipped = self._sizes(usual)
        self._dtypes(batched)

        self.check("vmap", usual, self._against_loop)
        self.check("sharding", batched, lambda inputs: _batching.against_whole(self.case(inputs)))
        alike = _of_same_kinds(self.served, usual.dtypes)
        for inputs in (usual, *flipped):
            wide = inputs.batched().at(_best(alike or self.served, _WIDEST_FIRST))
            self._derivatives(wide if self._is_taken(wide) else inputs.batched())

    def values(self, inputs: Inputs) -> Values:
        """Runs the checks that every input gets. Raises as the op does if it refuses them."""
        if self.case(inputs) in self._results:
            return self._guarded(inputs)
        self._attempt(inputs, self._guarded)
        on_cpu = self.platform == "cpu"
        self.passed.update([*_MEMORY * on_cpu, *["determinism"] * self.op.deterministic])
        self.skipped |= dict.fromkeys(_MEMORY, "memory is guarded only on a CPU")
        self.skipped["determinism"] = "it is declared nondeterministic"
        for name, check in (
            ("reference", _values.against_reference),
            ("cuda", _values.against_cuda),
        ):
            self.check(name, inputs, lambda x, check=check: check(self.case(x), self._guarded(x)))
        return self._guarded(inputs)

    def _guarded(self, inputs: Inputs) -> Values:
        case = self.case(inputs)
        if case not in self._results:
            self._results[case] = _values.memory(case)
        return self._results[case]

    def _is_taken(self, inputs: Inputs) -> bool:
        try:
            self.values(inputs)
        except _REFUSALS as error:
            if "its function returned shape" in str(error):
                raise self._error(Fault("sizes", str(error)), inputs) from error
            with suppress(*_REFUSALS):  # A size may be negative.
                self.refused.append(self.case(inputs).describe(values=False))
            return False
        return True

    def _sizes(self, usual: Inputs) -> list[Inputs]:
        """Returns the variations that have other attributes or arguments, for the derivatives."""
        # Enough to start threads, where that is quick.
        variations = usual.variations(64 if self.is_python else 50_000)
        taken = [inputs for inputs in variations if self._is_taken(inputs)]
        self.skipped["sizes"] = "it took no other sizes"
        self.passed.update(["sizes"] * bool(taken))
        count = len(self.case(usual).arrays)
        return [
            inputs
            for inputs in taken
            if repr(inputs.attrs) != repr(usual.attrs) or len(self.case(inputs).arrays) != count
        ]

    def _dtypes(self, usual: Inputs) -> None:
        def compare(inputs: Inputs) -> None:
            case = self.case(inputs)
            _values.against_dtypes(case, self._guarded(inputs), self.case(usual))

        # The user's numbers may mean nothing in another dtype.
        lenient = self.serves_anything or isinstance(usual, Given)
        options = _of_same_kinds(self.served, usual.dtypes) if lenient else self.served
        self.passed.add("dtypes")
        seen = set(enumerate(usual.dtypes))
        for dtypes in sorted(options, key=lambda dtypes: len(set(dtypes))):
            # Each dtype comes up once for each variable.
            if seen.issuperset(enumerate(dtypes)):
                continue
            seen.update(enumerate(dtypes))
            inputs = usual.at(dtypes)
            if not lenient or self._is_taken(inputs):
                with self._must_run("dtypes", inputs):
                    self.values(inputs)
                self.check("dtypes", inputs, compare)

    def _against_loop(self, inputs: Inputs) -> None:
        case = self.case(inputs)
        items = [jax.tree.leaves(inputs.redrawn(seed).make()) for seed in range(3)]
        try:
            for item in items:
                case.run(*item)
        except _REFUSALS:
            items = [case.arrays] * 3
        _batching.against_loop(case, items)

    def _derivatives(self, inputs: Inputs) -> None:
        made: dict[Case, _differences.Smooth] = {}

        def smooth(inputs: Inputs) -> _differences.Smooth:
            case = self.case(inputs)
            if case not in made:
                made[case] = _differences.smooth_part(case)
            return made[case]

        # A transpose rule serves both modes, so its own check comes first and names the fault.
        self.check("transpose", inputs, lambda x: _differences.transposes(smooth(x)))
        # Likewise a lone vjp rule.
        rules = {False: self.op.source(JvpRule), True: self.op.source(VjpRule)}
        for reverse in (True, False) if rules[True] and not rules[False] else (False, True):
            name = "vjp" if reverse else "jvp"
            self.check(name, inputs, lambda x, r=reverse: _differences.first_order(smooth(x), r))
        self.skipped.setdefault("second order", "it has no jvp or vjp rule")
        for reverse in (mode for mode, rule in rules.items() if rule):
            self.check(
                "second order", inputs, lambda x, r=reverse: _differences.second_order(smooth(x), r)
            )

    def check(self, name: str, inputs: Inputs, function: Callable[..., Any]) -> None:
        try:
            with self._must_run(name, inputs):
                self._attempt(inputs, function)
        except Skip as reason:
            self.skipped[name] = str(reason)
        else:
            self.passed.add(name)

    @contextmanager
    def _must_run(self, check: str, inputs: Inputs) -> Iterator[None]:
        try:
            yield
        except (Skip, OpCheckError):
            raise
        except Exception as error:
            fault = Fault(check, f"it raised {type(error).__name__}: {error}")
            raise self._error(fault, inputs) from error

    def _attempt(self, inputs: Inputs, function: Callable[[Inputs], Any]) -> None:
        try:
            with self.case(inputs).scope():
                function(inputs)
        except Fault as fault:
            raise self._error(*self._shrink(fault, inputs, function)) from fault.__cause__

    def _shrink(
        self, fault: Fault, inputs: Inputs, function: Callable[[Inputs], Any]
    ) -> tuple[Fault, Inputs]:
        candidates = inputs.smaller()
        for _ in range(_SHRINK_ATTEMPTS):
            if (smaller := next(candidates, None)) is None:
                break
            try:
                with self.case(smaller).scope():
                    self._guarded(smaller)
                    function(smaller)
            except Fault as other:
                if other.check == fault.check:
                    fault, inputs, candidates = other, smaller, smaller.smaller()
            except (Skip, *_REFUSALS):
                continue
        return fault, inputs

    def _error(self, fault: Fault, inputs: Inputs) -> OpCheckError:
        case, schema = self.case(inputs), self.op.schema
        error = OpCheckError(
            f"{schema.name} failed the check '{fault.check}': {fault}\n"
            f"Smallest input found: {case.describe(values=True)}\nSchema: {schema}"
        )
        error.check, error.inputs, error.attrs = fault.check, case.inputs, dict(case.attrs)
        return error


def _best(options: Sequence[DTypes], order: Sequence[str]) -> DTypes:
    def rank(dtype: np.dtype) -> int:
        return order.index(dtype.name) if dtype.name in order else len(order)

    return min(options, key=lambda dtypes: sum(map(rank, dtypes)))


def _of_same_kinds(options: Sequence[DTypes], usual: DTypes) -> list[DTypes]:
    """Those that differ from `usual` only in the precision of floats."""

    def kinds(dtypes: DTypes) -> list[Any]:
        return [d.kind == "c" if _dtypes.is_inexact(d) else d.name for d in dtypes]

    return [dtypes for dtypes in options if kinds(dtypes) == kinds(usual)]
