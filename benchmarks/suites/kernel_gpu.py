"""What jo.kernel asks of a GPU, counted without one

These are counts and not speeds: no kernel here has run on a GPU. Each workload of the pages of
[loops](kernel_loops.md) and [rows](kernel_rows.md) runs whole, in float32, on
[the simulator](../gpu.md#counts-that-need-no-gpu), and its value and gradient are checked against
plain JAX. A row is one kernel, with all its launches. The kernels are not strict, so XLA gets what
the compiler expects it to do better.

- **Bytes used** is the share of the 32-byte **sectors** of global memory that the warps' accesses
  name, before any cache. The target is 80%.
- **Registers** and **spilled** are for one thread, from ptxas for an H100. The target is no spills.
- **Local** is a thread's memory beside its registers, for spills and for arrays that it indexes at
  run time. The sectors leave it out.
- **Blocks** are those of the launch that touches the most sectors, with their threads. The target
  is 132, one for each processor of an H100, or else all that the work allows.
- **Work allows** so many warps: the items, times the independent elements of a step, over 32.

Each miss has its cause:

- `asian_option` has a warp for each item, which reads 16 bytes and writes 4 or 8. With a thread for
  each, the random draws would have no lanes, and the estimate is several times slower.
- The gradient of `falling` keeps its states side by side, but its items take different numbers of
  steps, so part of a warp is idle at most accesses.
- The gradient of `hmm` has a thread for each item. A warp for each is estimated slower, since its
  rows have 8 elements and each step needs several waits.
- `distillation` has a block for each item. Spread over the grid it is estimated slower, since it
  then stores its rows between launches.
- `selective_scan` has a thread for each channel, which keeps all 16 states of that.
"""

import sys
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import jax

import jax_ops as jo
from benchmarks import ptxas
from benchmarks.kernels import races
from benchmarks.kernels.workloads import LOOPS, ROWS, Workload
from benchmarks.report import CountRow
from jax_ops._build import nvrtc
from jax_ops._compiler import GPU
from jax_ops._frontends.strings import device

sys.path.append(str(Path(__file__).parents[2] / "tests"))

LEAST_SHARE = 0.8
# The independent elements in a step of one item, where there are more than a thread's few.
WIDTHS = {
    "hmm": 8,
    "gated_norm": 1024,
    "rotary_norm": 12 * 64,
    "distillation": 32000,
    "selective_scan": 512 * 16,
}


def row(name: str, what: str, work: Workload, source: str, launches: Sequence[Any]) -> CountRow:
    def total(field: str, traffic: Sequence[Any]) -> int:
        return sum(getattr(kind, field) for each in traffic for kind in each[1:])

    share = total("bytes", launches) / (32 * total("sectors", launches))
    main = max(launches, key=lambda each: total("sectors", [each])).launch
    blocks, allowed = main.grid[0] * main.grid[1], -(-work.items * WIDTHS.get(name, 1) // 32)
    (usage,) = ptxas.usage(source).values()
    verdicts = {
        "bytes": share >= LEAST_SHARE,
        "spills": not usage.spill_stores,
        "blocks": blocks >= min(allowed, GPU.processors),
    }
    missed = ", ".join(target for target, is_met in verdicts.items() if not is_met)
    cells = {
        "bytes used": f"{share:.0%}",
        "sectors": f"{total('sectors', launches):,}",
        "registers": str(usage.registers),
        "spilled": f"{usage.spill_stores} B",
        "local": f"{usage.stack} B",
        "launches": str(len(launches)),
        "blocks": f"{blocks:,} of {main.block[0]}",
        "work allows": f"{allowed:,}",
        "targets": f"**MISSED**: {missed}" if missed else "met",
    }
    return CountRow(what, {}, cells=cells)


def measure(name: str, work: Workload) -> Iterator[CountRow]:
    from simulator import simulated

    def with_gradient(function: races.Function) -> Any:
        batch = jax.vmap(function, work.in_axes)
        return jax.block_until_ready(jax.jit(races.with_gradient(batch, args))(*args))

    args, what = work.arguments(), f"{name}, {work.items:,} items"
    with (
        simulated() as gpu,
        gpu.counting(),
        mock.patch.object(device, "build", wraps=device.build) as build,
    ):
        ours, traffic = with_gradient(jo.kernel(work.function)), gpu.activity().traffic
    races.check(what, ours, with_gradient(races.in_plain_jax(work)), "float32")
    sources = {call.args[0]: call.args[1] for call in build.call_args_list}
    kernels = dict.fromkeys(each.launch.kernel for each in traffic)
    for mode in ("value", "gradient"):
        own = [k for k in kernels if (mode == "gradient") == ("_vjp_" in k or "_bwd_" in k)]
        for kernel in own:
            launches = [each for each in traffic if each.launch.kernel == kernel]
            yield row(name, f"{what}, {mode}", work, sources[kernel], launches)
        if not own:
            yield CountRow(f"{what}, {mode}", {}, cells={"targets": "left to XLA"})


def run() -> Iterator[CountRow]:
    if not (nvrtc.find_nvrtc() and ptxas.find_ptxas() and find_spec("pytest")):
        print("kernel_gpu is skipped: it needs NVRTC, ptxas and pytest, as `make test` installs.")
        return
    for name, work in (LOOPS | ROWS).items():
        yield from measure(name, work)
