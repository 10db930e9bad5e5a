"""Runs the user's function over the arrays of a call."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import jax
import numpy as np

from jax_ops._frontends.python import generators, returned
from jax_ops._frontends.python.returned import Groups, Misuse
from jax_ops._schema import Schema

_CALLED_JAX = (
    "A Python op runs inside a JAX program, and would deadlock waiting for another. Use NumPy "
    "here, and call JAX outside the op or in its rules"
)
_WROTE_INPUT = "Arguments are read-only. Work on a .copy(), or declare the argument `mut`"
# By words of the exception's message.
_HINTS = {
    "no_execution": _CALLED_JAX,
    "Disallowed host-to-device": _CALLED_JAX,
    "read-only": _WROTE_INPUT,
}


@dataclass(frozen=True)
class PythonBody:
    schema: Schema
    function: Callable[..., Any]
    batched: bool

    def run(
        self,
        args: Groups,
        outputs: Groups,
        attrs: Mapping[str, Any],
        rank: int,
        mapped: Sequence[int],
    ) -> str | None:
        """Fills in `outputs`, or returns what went wrong.

        Arrays have `rank` leading axes, of size 1 where broadcast or summed. `mut` and filled
        outputs hold their starting values, and `like` results zeros.
        """
        # An exception would keep the arrays alive through its frames, so only text leaves.
        try:
            with jax.no_execution(True), jax.transfer_guard_host_to_device("disallow_explicit"):
                self._run(args, outputs, attrs, rank, mapped)
        except Misuse as misuse:
            return f"{misuse}. Schema: {self.schema}"
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            return _report(error)
        return None

    def _run(
        self,
        args: Groups,
        outputs: Groups,
        attrs: Mapping[str, Any],
        rank: int,
        mapped: Sequence[int],
    ) -> None:
        schema = self.schema
        leading = {x.shape[:rank] for group in args for x in group}
        batch = next(iter(leading)) if len(leading) == 1 else np.broadcast_shapes(*leading)
        if 0 in batch:
            return
        rest = iter(outputs)
        groups = [next(rest) if spec.mut else group for spec, group in zip(schema.args, args)]
        results = list(rest)

        if self.batched:
            groups = [
                [generators.for_batch(key, batch, mapped) for key in group] if spec.key else group
                for spec, group in zip(schema.args, _like_their_results(schema, groups, results))
            ]
            value = self.function(*_arguments(schema, groups), **attrs)
            returned.store_batch(schema, value, results, batch, leading)
            return

        keys = [k for k, spec in enumerate(schema.args) if spec.key]
        # A `like` result takes one item's share at a time, and the sum is kept in a wider dtype.
        shared = [y for spec, group in zip(schema.results, results) if spec.like for y in group]
        sums = [np.zeros(y.shape, returned.sum_dtype(y.dtype)) for y in shared]
        for index in product(*map(range, batch)):
            items: list[list[Any]] = [[_item(x, index, batch) for x in group] for group in groups]
            for k in keys:
                items[k] = [generators.for_item(key, index, batch, mapped) for key in items[k]]
            value = self.function(*_arguments(schema, items), **attrs)
            targets = [[_item(y, index, batch) for y in group] for group in results]
            returned.store_item(schema, value, targets)
            for y, total in zip(shared, sums):
                _item(total, index, batch)[...] += _item(y, index, batch)
        for y, total in zip(shared, sums):
            y[...] = total


def _arguments(schema: Schema, groups: Sequence[Sequence[Any]]) -> list[Any]:
    """What the function gets for each argument, given the arrays that hold it."""
    return [
        list(group) if spec.is_list else group[0] if group else None
        for spec, group in zip(schema.args, groups)
    ]


def _item(array: np.ndarray, index: tuple[int, ...], batch: tuple[int, ...]) -> np.ndarray:
    if array.shape[: len(batch)] != batch:
        index = tuple([0 if size == 1 else at for at, size in zip(index, array.shape)])
    view: Any = (*index, ...)  # The ellipsis keeps a scalar an array.
    return array[view]


def _like_their_results(schema: Schema, groups: Groups, results: Groups) -> Groups:
    """Under vmap a `like` result has an axis that its argument lacks. This hides the difference."""
    due = {spec.like: group for spec, group in zip(schema.results, results) if spec.like and group}
    return [
        [x if x.shape == y.shape else np.broadcast_to(x, y.shape) for x, y in zip(group, like)]
        if (like := due.get(spec.name))
        else group
        for spec, group in zip(schema.args, groups)
    ]


def _report(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    hint = next((f" {hint}." for words, hint in _HINTS.items() if words in text), "")
    return f"its Python function raised {type(error).__name__}.{hint}\n{text}"
