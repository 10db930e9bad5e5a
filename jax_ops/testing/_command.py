"""`jax-ops check FILE`."""

import os
import runpy
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import jax

from jax_ops._core.op import Op
from jax_ops._frontends.files import load
from jax_ops._native.library import BACKENDS, Library
from jax_ops.testing._opcheck import OpCheckError, opcheck


def check_file(path: str | os.PathLike[str]) -> int:
    """Checks the ops of a source, a library or a Python file, and prints what it finds.

    Returns the exit status: 0 if all pass, and 1 if one fails or there is none.
    """
    with suppress(RuntimeError):  # The back end has started, and keeps its devices.
        jax.config.update("jax_num_cpu_devices", 2)
    path = Path(os.path.expanduser(path))
    ops = ops_of(path)
    if not ops:
        what = (
            "global that is an op or a library of ops"
            if path.suffix.lower() == ".py"
            else "op to check"
        )
        print(f"{path} has no {what}", file=sys.stderr)
        return 1
    failures = 0
    for op in ops:
        # If a kernel crashes the process, the last line names it.
        print(f"checking {op.schema}", flush=True)
        try:
            print(opcheck(op), flush=True)
        except (OpCheckError, TypeError, ValueError) as error:
            failures += 1
            print(f"FAILED: {error}", flush=True)
    print(f"{failures} of {len(ops)} ops failed")
    return int(failures > 0)


def ops_of(path: Path) -> list[Op]:
    """Less the ops behind graph back ends, which take nothing but the partitioner's subgraphs."""
    found = dict.fromkeys(_defined_in(path) if path.suffix.lower() == ".py" else load(path))
    return [op for op in found if op not in BACKENDS.values()]


def _defined_in(path: Path) -> Iterator[Op]:
    # As for a script, the file may import its neighbours.
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)
    try:
        found = runpy.run_path(str(path), run_name=path.stem)
    finally:
        sys.path.remove(folder)
    for value in found.values():
        if isinstance(value, Op | Library):
            yield from [value] if isinstance(value, Op) else value
