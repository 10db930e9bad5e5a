"""Reverse mode through a while loop, in memory that does not grow with its steps.

The backward pass runs the loop again to count the steps, and keeps some of its states. Write a
step's number in base R. Its *level* is how many zeros it ends in, and its state goes to the slot
for that level and for the digit before them. A slot is thus reused only by a later block of
R**(level+1) steps. Going back across a step of level L, the states of the R**L steps before it are
computed again from the first of them, whose slot is still intact. So R slots for each digit serve
any number of steps, at the cost of one more forward pass for each digit that the number has beyond
the first.

It is all plain JAX, so it is compiled like any other code, runs without a compiler, and has
derivatives itself.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from jax_ops._base import _dtypes, _jax, jaxprs
from jax_ops._base.control_flow import repeat
from jax_ops._compiler.flatten.own import check_p, largest_p

Arrays = Sequence[Array]
Step = Callable[..., Arrays]  # Takes the constants, and then the state.
Numbered = dict[int, Array]  # By their places among those.

MOST_STEPS = 2**31 - 2
# Past these numbers of elements in a state, a digit has so many bits. The slots then number at most
# 1,024, 384, 128 and 64.
_DIGIT_BITS = ((16_384, 2), (256, 4), (16, 6), (-1, 8))


_LABEL = "jax_ops_reversible_while"  # The name by which a traced loop is known again.


class NoReverseMode(ValueError):
    """A while loop is differentiated in reverse mode for a caller that must refuse as jax.jit
    does."""

    def __init__(self) -> None:
        super().__init__(
            "Reverse-mode differentiation does not work for lax.while_loop, or lax.fori_loop with "
            "traced bounds, under jax.jit or jo.optimize_for. Use lax.scan, give the function a "
            "custom derivative, or wrap it in jo.kernel, which differentiates the steps taken"
        )


class _Slots:
    def __init__(self, state: Arrays, most_steps: int) -> None:
        size = sum(x.size for x in state)
        self._bits = next(bits for elements, bits in _DIGIT_BITS if size > elements)
        self._top = (most_steps.bit_length() - 1) // self._bits  # The highest level.
        self.count = (self._top << self._bits) + (most_steps >> self._top * self._bits) + 1

    def _level(self, step: Array) -> Array:
        level = jnp.zeros((), np.int32)
        for k in range(1, self._top + 1):
            level += (step & (1 << k * self._bits) - 1 == 0).astype(np.int32)
        return level

    def _slot(self, step: Array) -> Array:
        level = self._level(step)
        return (level << self._bits) + (step >> level * self._bits & (1 << self._bits) - 1)

    def span(self, step: Array) -> Array:
        return 1 << self._level(step) * self._bits

    def read(self, kept: Arrays, step: Array) -> list[Array]:
        read = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
        return [read(rows, self._slot(step)) for rows in kept]

    def write(self, kept: Arrays, step: Array, state: Arrays) -> list[Array]:
        write = partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)
        return [write(rows, x, self._slot(step)) for rows, x in zip(kept, state)]


def _watched(arrays: Numbered, perturbed: set[int], reached: set[int]) -> Numbered:
    """The same arrays. Reverse mode notes which have a tangent, and which get a cotangent."""

    def forward(arrays: dict[int, CustomVJPPrimal]) -> tuple[Numbered, None]:
        perturbed.update(k for k, x in arrays.items() if x.perturbed)
        return {k: x.value for k, x in arrays.items()}, None

    def backward(_: None, cotangents: Numbered) -> tuple[dict[int, Array | None]]:
        given = {k: y for k, y in cotangents.items() if not isinstance(y, SymbolicZero)}
        reached.update(given)
        return ({k: given.get(k) for k in cotangents},)

    same = jax.custom_vjp(lambda arrays: arrays)
    same.defvjp(forward, backward, symbolic_zeros=True)
    return same(arrays)


def _moving(
    body: Step, constants: Arrays, state: Arrays, perturbed: set[int], reached: set[int]
) -> list[int]:
    """The operands that lie between a perturbed one and a result that a cotangent has reached.

    The others must be left out, as a scan does. A cotangent of 0 for an error that only the test
    reads, times the infinite slope of its root at 0, would make the whole gradient NaN.
    """
    operands = [*constants, *state]
    smooth = {k for k, x in enumerate(operands) if _dtypes.is_inexact(x.dtype)}
    carried = {k for k in smooth if k >= len(constants)}

    def trace(sources: set[int], ends: set[int]) -> None:
        def step(chosen: Numbered) -> Numbered:
            chosen = _watched(chosen, set(), reached)
            results = body(*(chosen.get(k, x) for k, x in enumerate(operands)))
            watched = _watched({k: results[k - len(constants)] for k in carried}, perturbed, set())
            return {k: watched[k] for k in ends}

        results, pull = jax.vjp(step, {k: operands[k] for k in sources})
        pull(results)

    known = -1
    while known < len(perturbed) + len(reached) and not carried <= perturbed & reached:
        known = len(perturbed) + len(reached)
        jax.eval_shape(lambda: trace(perturbed & smooth, reached & carried))
    return sorted(k for k in perturbed & smooth if k in reached or k not in carried)


def _pull_back(
    test: Step,
    body: Step,
    max_steps: int | None,
    kept_by_forward: tuple[Arrays, Arrays, dict[int, None]],
    cotangents: Sequence[Array | SymbolicZero],
) -> tuple[list[Array | None], list[Array | None]]:
    constants, start, perturbed = kept_by_forward
    limit = max_steps or MOST_STEPS
    slots, zero = _Slots(start, limit), jnp.zeros((), np.int32)

    # The state before the last step is kept, and the one after it is not.
    count, _, kept = lax.while_loop(
        lambda now: test(*constants, *now[1])[0] & (now[0] <= limit),
        lambda now: (now[0] + 1, list(body(*constants, *now[1])), slots.write(now[2], *now[:2])),
        (zero, list(start), [lax.empty((slots.count, *x.shape), x.dtype) for x in start]),
    )
    message = f"a while loop that is differentiated took more than max_steps={limit} steps"
    (count,) = check_p.bind(count <= limit, count, message=message if max_steps else None)

    everything, first_state = [*constants, *start], len(constants)
    given = {k: y for k, y in enumerate(cotangents, first_state) if not isinstance(y, SymbolicZero)}
    moving = _moving(body, constants, start, set(perturbed), set(given))

    def through_step(state: Arrays, totals: Numbered) -> Numbered:
        now, carried = [*constants, *state], {k: totals[k] for k in moving if k >= first_state}

        def step(chosen: Numbered) -> Numbered:
            results = body(*(chosen.get(k, x) for k, x in enumerate(now)))
            return {k: results[k - first_state] for k in carried}

        (pulled,) = jax.vjp(step, {k: now[k] for k in moving})[1](carried)
        return {k: pulled[k] if k in carried else totals[k] + pulled[k] for k in moving}

    def back(now: tuple[Array, Arrays, Numbered]) -> tuple[Array, Arrays, Numbered]:
        after, kept, totals = now
        first = after - slots.span(after)
        # Under vmap this also runs for the items that are done.
        last = jnp.where((after > 0) & (after < count), after - 1, first)

        def again(now: tuple[Array, Arrays]) -> tuple[Array, Arrays]:
            step, kept = now
            return step + 1, slots.write(kept, step + 1, body(*constants, *slots.read(kept, step)))

        kept = lax.while_loop(lambda now: now[0] < last, again, (first, kept))[1]
        totals = lax.cond(
            after <= count,
            lambda totals: through_step(slots.read(kept, after - 1), totals),
            lambda totals: totals,
            totals,
        )
        return after - 1, kept, totals

    totals = {k: given[k] if k in given else jnp.zeros_like(everything[k]) for k in moving}
    end: tuple[Array, Arrays, Numbered] = largest_p.bind(count)[0], kept, totals
    totals = lax.while_loop(lambda now: now[0] > 0, back, end)[2]
    pulled = list(map(totals.get, range(len(everything))))
    return pulled[:first_state], pulled[first_state:]


def _refuse(*_: object) -> NoReturn:
    raise NoReverseMode


def reversible(
    test: Step, body: Step, max_steps: int | None, refuses: bool
) -> Callable[[Arrays, Arrays], Arrays]:
    """The loop as a function of its constants and first state, with reverse mode and no other.

    If it `refuses`, a cotangent that reaches the loop raises NoReverseMode.
    """

    def loop(constants: Arrays, state: Arrays) -> Arrays:
        return repeat(test, body, constants, state)

    def forward(*operands: Sequence[CustomVJPPrimal]) -> tuple[Arrays, object]:
        constants, state = ([x.value for x in group] for group in operands)
        # As a dict's keys, the places stay Python's own ints.
        perturbed = {k: None for k, x in enumerate(chain(*operands)) if x.perturbed}
        return loop(constants, state), (constants, state, perturbed)

    loop.__name__ = loop.__qualname__ = _LABEL
    function = jax.custom_vjp(loop)
    backward = _refuse if refuses else partial(_pull_back, test, body, max_steps)
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function


def is_reversible(call_jaxpr: _jax.Jaxpr) -> bool:
    """Whether this is the body of a custom_vjp that `reversible` made."""
    return jaxprs.function_name(call_jaxpr) == _LABEL
