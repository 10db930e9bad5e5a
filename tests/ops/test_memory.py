import sys

import pytest
from support import ROOT, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it asks glibc for the heap's size")

# A thread that runs its first kernel late takes a megabyte of workspace, and keeps it.
ARENAS = 2_500_000

MEASURE = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import ctypes, gc, sys, jax, jax.numpy as jnp, jax_ops

class Heap(ctypes.Structure):
    _fields_ = [(f"field{k}", ctypes.c_size_t) for k in range(10)]

mallinfo2 = ctypes.CDLL(None).mallinfo2
mallinfo2.restype = Heap

def in_use():
    jax.clear_caches()
    gc.collect()
    heap = mallinfo2()
    return heap.field4 + heap.field7, sys.getallocatedblocks()

def growth(work, rounds):
    for _ in range(max(rounds // 10, 2)):
        work()
    before = in_use()
    for _ in range(rounds):
        work()
    return [after - start for after, start in zip(in_use(), before)]

x = jnp.ones((3, 5))
load = lambda: jax_ops.load(sys.argv[1]).rms_norm
"""


def measure(code):
    source = ROOT / "examples/rms_norm.cc"
    printed = run_python(MEASURE + code, source, timeout=1800, JAX_PLATFORMS="cpu")
    return map(int, printed.split())


@pytest.mark.slow
def test_a_million_calls_grow_no_memory():
    heap, objects = measure("""
op = load()
many = lambda x: jax.lax.fori_loop(0, 10_000, lambda _, x: op(x, x[0]), x)
loop = jax.jit(many).lower(x).compile()
print(*growth(lambda: loop(x).block_until_ready(), 100))
""")
    assert heap < ARENAS
    assert objects < 1000


@pytest.mark.slow
def test_loading_and_compiling_again_grows_no_more_than_plain_jax_does(request):
    rounds = request.config.getoption("rounds")
    heap, objects, plain_heap, plain_objects = measure(f"""
run = lambda op: jax.jit(jax.grad(lambda x: op(x, x[0]).sum()))(x).block_until_ready()
print(*growth(lambda: run(load()), {rounds}), *growth(lambda: run(jnp.multiply), {rounds}))
""")
    # One leaked op is hundreds of objects.
    assert heap < plain_heap + 2000 * rounds + ARENAS
    assert objects < plain_objects + 10 * rounds + 1000


@pytest.mark.parametrize(("megabytes", "most_copies"), [(64, 4), (320, 0)])
@pytest.mark.slow
def test_a_large_like_result_has_few_hidden_copies(megabytes, most_copies):
    code = """
    import resource, sys, jax, jax.numpy as jnp, jax_ops
    peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    grid = jnp.zeros(int(sys.argv[2]) << 18).block_until_ready()
    cells = jnp.arange(0, grid.size, 64)
    paint = jax.jit(jax_ops.load(sys.argv[1]).paint).lower(grid, cells, 1.0).compile()
    before = peak()
    paint(grid, cells, 1.0).block_until_ready()
    print(peak() - before)
    """
    # XLA's pool has a thread for each host device.
    many = "--xla_force_host_platform_device_count=16"
    source = ROOT / "tests/kernels/items.cc"
    grown = float(run_python(code, source, megabytes, XLA_FLAGS=many, JAX_PLATFORMS="cpu"))
    assert grown < megabytes * (1 + most_copies) + 32
