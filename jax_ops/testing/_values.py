"""Checks of what one call computes, and of the memory that it touches."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jax_ops._base import _dtypes, _jax
from jax_ops._core.definition import Unavailable
from jax_ops.testing._case import Case, Fault, Skip, Values, compiled
from jax_ops.testing._compare import require_equal, tolerance
from jax_ops.testing._guard import guarded

# Bytes of all ones are NaN as a float, which survives any arithmetic.
_POISON = 0xFF


def memory(case: Case) -> Values:
    """Returns the results. Only after this is it safe to run the kernel on XLA's own memory."""
    run = guarded(case)
    first = run(0, 0)
    tol = 0 if case.op.deterministic else None
    for _ in range(2 if case.op.deterministic else 0):
        require_equal("determinism", case, run(0, 0), first, "in an earlier call", tol)
    for check, fills, other, cause in [
        (
            "outputs",
            (_POISON, 0),
            "if it starts as zeros",
            "leaves it unwritten, or reads it first",
        ),
        ("bounds", (0, _POISON), "with other bytes around its arrays", "reads outside its arrays"),
    ]:
        results = run(*fills)
        try:
            require_equal(check, case, results, first, other, tol)
        except Fault as fault:
            raise Fault(check, f"{fault}. The kernel {cause}") from None
    return first


def against_reference(case: Case, results: Values) -> None:
    if not case.op.has_reference:
        raise Skip("it has none. Add one with def_reference")
    evaluate = [source for source in case.op.sources if source.evaluates][-1].evaluate

    def expected(*arrays: jax.Array) -> Any:
        call, operands, finish = case.prepare(*arrays)
        # In a half type the reference would round more often than a kernel does.
        with jax.default_matmul_precision("highest"):
            return finish(evaluate(call, [x.astype(_dtypes.compute(x.dtype)) for x in operands]))

    try:
        due = compiled(expected)(*case.arrays)
    except Unavailable as reason:
        raise Skip(str(reason)) from None
    except Exception as error:
        if any(x.size == 0 for x in case.arrays):
            raise Skip("it takes no empty arrays") from None
        raise Fault("reference", f"the reference raised {type(error).__name__}: {error}") from error
    require_equal("reference", case, results, due, "by the reference")


def against_dtypes(case: Case, results: Values, usual: Case) -> None:
    """Compares with the kernel for `usual`'s dtypes, on the same numbers."""
    pairs = [(a, b) for a, b in zip(case.dtypes, usual.dtypes) if a != b]
    comparable = all(
        _dtypes.is_inexact(a) and _dtypes.is_inexact(b) and (a.kind == "c") == (b.kind == "c")
        for a, b in pairs
    )
    # A wider type takes more random bits for a draw.
    if not pairs or not comparable or case.op.schema.is_random:
        return
    arrays = [x.astype(like.dtype) for x, like in zip(case.arrays, usual.arrays)]
    if [x.shape for x in arrays] != [x.shape for x in usual.arrays]:
        usual = replace(usual, inputs=case.regroup(arrays))
    with usual.scope():
        due = usual.run(*arrays)
    if len(due) != len(results):
        return
    # What is saved is the kernel's own affair, and a threshold may fall otherwise for integers.
    kept = [
        y if _dtypes.is_inexact(y.dtype) and not result.spec.saved else None
        for y, result in zip(due, case.call.results)
    ]
    other = f"in {', '.join(str(np.dtype(b)) for _, b in pairs)}"
    require_equal("dtypes", case, results, kept, other, tolerance(case, usual))


def against_cuda(case: Case, results: Values) -> None:
    if case.device.platform != "cpu" or ("cuda", case.dtypes) not in case.op.kernels:
        raise Skip("it has a kernel for only one of CPU and CUDA")
    if not _jax.has_cuda_device():
        raise Skip("JAX has no CUDA device")
    on_gpu = replace(case, device=jax.local_devices(backend="cuda")[0])
    with on_gpu.scope():
        require_equal("cuda", case, on_gpu.run(*case.arrays), results, "on the CPU")
