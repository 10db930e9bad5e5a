"""Runs a CPU kernel on guarded copies of its arrays: see xla_ffi/bridge/guard.cc."""

import copy
import re
import threading
from collections.abc import Callable

import jax
import numpy as np

from jax_ops import _bridge
from jax_ops._core.definition import Arrays, Lowering
from jax_ops._native.custom_call import PRIMITIVE_PREFIX
from jax_ops.testing._case import KERNEL_ERRORS, Case, Fault, Values, compiled

_FINDING = re.compile(r"guard: (before|after|changed) (argument|result) (\d+)")

_indices: dict[str, int] = {}  # Of the handlers that are wrapped, by their targets.
_lock = threading.Lock()


def guarded(case: Case) -> Callable[[int, int], Values]:
    """Returns `run(result_byte, zone_byte)`, whose arguments are those of a Probe."""
    if case.device.platform != "cpu":
        return lambda *_: case.run(*case.arrays)
    program = compiled(lambda fills, *arrays: _trace(case, fills, arrays))

    def run(result_byte: int, zone_byte: int) -> Values:
        try:
            return program(np.array([result_byte, zone_byte], np.int32), *case.arrays)
        except KERNEL_ERRORS as error:
            if "guard: asynchronous" in str(error):
                return case.run(*case.arrays)
            if finding := _FINDING.search(str(error)):
                raise _fault(case, *finding.groups()) from None
            raise

    return run


def _fault(case: Case, what: str, role: str, position: str) -> Fault:
    names = case.names if role == "result" else [spec.name for spec in case.call.specs]
    name = names[int(position)] if int(position) < len(names) else f"{role} {position}"
    if what == "changed":
        return Fault("inputs", f"the kernel changed {name}, which is not declared `mut`")
    where = "before the start" if what == "before" else "past the end"
    return Fault("bounds", f"the kernel wrote {where} of {name}")


def _trace(case: Case, fills: jax.Array, arrays: Arrays) -> list[jax.Array]:
    call, operands, finish = case.prepare(*arrays)
    kernel = case.op.kernels["cpu", call.dtypes]
    closed = jax.make_jaxpr(lambda _probe, *xs: kernel(call, xs, 0))(
        jax.ShapeDtypeStruct((3,), np.int32), *operands
    )
    equations, index = list(closed.jaxpr.eqns), 0
    for k, equation in enumerate(equations):
        if equation.primitive.name.startswith(PRIMITIVE_PREFIX):
            options = copy.copy(equation.params["options"])
            options.target, index = _wrap(options.target, kernel)
            equations[k] = equation.replace(
                invars=[*equation.invars, closed.jaxpr.invars[0]],
                params={**equation.params, "options": options},
            )
    probe = jax.numpy.concatenate([np.array([index], np.int32), fills])
    jaxpr = closed.jaxpr.replace(eqns=equations)
    return finish(jax.core.eval_jaxpr(jaxpr, closed.consts, probe, *operands))


def _wrap(target: str, kernel: Lowering) -> tuple[str, int]:
    with _lock:
        if target not in _indices:
            # Only a kernel from from_ffi has handlers of its own.
            stages = getattr(kernel, "stages", None) or _bridge.handlers(1)
            _indices[target], execute = _bridge.guard_handler(stages["execute"])
            jax.ffi.register_ffi_target(f"{target}_guarded", {**stages, "execute": execute})
    return f"{target}_guarded", _indices[target]
