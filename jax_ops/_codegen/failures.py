"""Callbacks that can only raise. They are how JAX code reports an error while it runs."""

import dis
import inspect

import numpy as np

from jax_ops._base._jax import Aval
from jax_ops._base.jaxprs import Equation

_MOST_CODES = 32
_LONGEST_MESSAGE = 400


def always_raises(equation: Equation) -> bool:
    """Whether this is a pure callback whose function has no way to return."""
    if equation.primitive.name != "pure_callback":
        return False
    function = getattr(equation.params["callback"], "callback_func", None)
    if not inspect.isfunction(function):
        return False
    names = {instruction.opname for instruction in dis.get_instructions(function)}
    return "RAISE_VARARGS" in names and not any(name.startswith("RETURN") for name in names)


def messages(equation: Equation) -> list[str]:
    """What it says for 0, 1 and on if it takes one integer, or just says if it takes nothing."""
    avals: list[Aval] = [var.aval for var in equation.invars]
    if len(avals) > 1 or any(aval.shape or np.dtype(aval.dtype).kind not in "iu" for aval in avals):
        return []
    errors: list[Exception] = []
    for code in range(_MOST_CODES if avals else 1):
        try:
            equation.params["callback"](*(np.asarray(code, aval.dtype) for aval in avals))
        except Exception as error:
            if errors and type(error) is not type(errors[0]):  # The codes have run out.
                break
            errors.append(error)
    return [str(error).partition("\n\n")[0][:_LONGEST_MESSAGE] for error in errors]
