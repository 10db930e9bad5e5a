"""The simulator must catch planted faults, and compute what a GPU does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from simulator import on_gpu, simulated
from support import assert_close, normal

import jax_ops as jo
from jax_ops._build import nvrtc

pytestmark = pytest.mark.skipif(not nvrtc.find_nvrtc(), reason="NVRTC is not installed")

# Each is the body of a kernel on two blocks of 64 threads, and the fault that it must raise.
PLANTED = {
    "read overrun": ("out[i] = x[i + 1];", "out of bounds: 4 bytes at offset 512 of operand 0"),
    "write overrun": ("out[i + 1] = 1;", "out of bounds: 4 bytes at offset 512 of result 0"),
    "underrun": ("out[i] = x[i - 1];", "out of bounds"),
    "shared overrun": ("tile[t + 1] = 1;", "offset 256 of shared"),
    "dynamic overrun": ("dynamic[t] = 1;", "offset 16 of dynamic shared memory"),
    "local overrun": (
        "float a[8]; for (int k = 0; k < t; ++k) a[k] = x[k]; out[i] = a[t / 2];",
        "out of bounds of a thread's local memory",
    ),
    "missing barrier": ("tile[t] = x[i]; out[i] = tile[63 - t];", "race .* of shared"),
    "missing second barrier": (
        "tile[t] = x[i]; __syncthreads(); out[i] = tile[0]; tile[t] = 0;",
        "race .* of shared",
    ),
    "a warp's barrier for a block": (
        "tile[t] = x[i]; __syncwarp(); out[i] = tile[t ^ 32];",
        "race .* of shared",
    ),
    "missing barrier in a warp": ("tile[t] = x[i]; out[i] = tile[t ^ 1];", "race .* of shared"),
    "a shuffle for a barrier": (
        "tile[t] = x[i]; out[i] = __shfl_xor_sync(~0u, x[i], 1); out[i] += tile[t ^ 1];",
        "race .* of shared",
    ),
    "half a warp's barrier for the whole": (
        "tile[t] = x[i]; __syncwarp(0xffffu << (t & 16)); out[i] = tile[t ^ 16];",
        "race .* of shared",
    ),
    "a reader outside the barrier": (
        "out[i] = tile[t & 32]; __syncwarp(0xffffu << (t & 16)); if (t % 32 == 0) tile[t] = 0;",
        "race .* which other threads read",
    ),
    "race of threads": ("out[blockIdx.x] = x[i];", "race .* which thread 0 wrote"),
    "race of blocks": ("if (t == 0) out[0] = x[i];", "race .* which another block wrote"),
    "race with an atomic": ("if (i) atomicAdd(out, 1); else *out = 0;", "race"),
    "misaligned load": (
        "float4 v = *(const float4*)(x + 1); out[i] = v.x + v.y + v.z + v.w;",
        "misaligned access of 16 bytes",
    ),
    "write to an argument": ("const_cast<float*>(x)[i] = 0;", "operand 0, which is read-only"),
    "host pointer": ("out[i] = *(const float*)(long(n) << 20);", "null or host pointer"),
    "lane outside its mask": ("out[i] = __shfl_sync(1, x[i], 0);", "not in its own mask"),
    "deadlock": (
        "if (t % 2) out[i] = __shfl_sync(~0u, x[i], 1); __syncthreads();",
        "deadlock",
    ),
    "trap": ("__trap();", "trapped"),
}


def kernel(body, schema="f(x: float32[n], *, which: int = 0) -> float32[n]"):
    source = f"""__global__ void f(const float* x, float* out, int n, int which) {{
      __shared__ float tile[64];
      extern __shared__ float dynamic[];
      const int t = threadIdx.x, i = blockIdx.x * 64 + t;
      {body}
    }}"""
    return jo.cuda_kernel(schema, source, grid=2, block=64, shared_bytes=16)


@pytest.fixture(scope="module")
def planted():
    cases = (f"if (which == {k}) {{ {body} }}" for k, (body, _) in enumerate(PLANTED.values()))
    with simulated():
        return kernel("\n".join(cases) + "\nif (which < 0) out[i] = tile[t] + dynamic[t % 4];")


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_caught(planted, name):
    with simulated(), pytest.raises(jax.errors.JaxRuntimeError, match=PLANTED[name][1]):
        planted(normal(128), which=list(PLANTED).index(name)).block_until_ready()


@pytest.mark.parametrize("which", [-1, 99], ids=["shared", "result"])
def test_memory_that_nothing_wrote_is_nan(planted, which):
    with simulated():
        assert np.isnan(planted(normal(128), which=which)).all()


@pytest.mark.parametrize("line", ["pmevent 1;", "{ .reg .b32 a; add.sat.s32 a, a, a; }"])
def test_an_unknown_instruction_is_an_error_even_where_it_never_runs(line):
    with simulated(), pytest.raises(jax.errors.JaxRuntimeError, match="not know the instruction"):
        kernel(f'if (which) asm volatile("{line}");')(normal(128)).block_until_ready()


def test_threads_that_meet_correctly_pass():
    body = """
    tile[t] = x[i];
    __syncwarp();
    float sum = tile[t ^ 1];
    const int positive = __syncthreads_count(sum > 0);
    tile[t] = __shfl_up_sync(~0u, sum, 3) + 2 * __shfl_down_sync(~0u, sum, 1, 8);
    __syncthreads();
    out[i] = tile[63 - t] + positive + __popc(__ballot_sync(~0u, sum > 0));"""
    x, lanes = normal(128), np.arange(128)
    swapped = x[lanes ^ 1]
    up = swapped[np.where(lanes % 32 < 3, lanes, lanes - 3)]
    down = swapped[np.where(lanes % 8 == 7, lanes, lanes + 1)]
    counts = sum((x > 0).reshape(-1, size).sum(1).repeat(size) for size in (64, 32))
    with on_gpu():
        assert_close(kernel(body)(x), (up + 2 * down)[lanes ^ 63] + counts)


def test_barriers_of_some_lanes_order_those_and_pass_on_what_they_heard():
    body = """
    tile[t] = x[i];
    __syncwarp(0xffffu << (t & 16));
    const float first = tile[t & 48];
    __syncwarp(0x10001u << (t & 15));
    out[i] = first + tile[t ^ 17];
    __syncwarp();
    tile[t] = 0;"""
    x, lanes = normal(128), np.arange(128)
    with on_gpu():
        assert_close(kernel(body)(x), x[lanes & ~15] + x[lanes ^ 17])


def test_a_vote_of_the_active_lanes():
    body = "out[i] = 0; if (t % 4) out[i] = __any_sync(__activemask(), t % 32 < 2) + 1;"
    x, lanes = normal(128), np.arange(128)
    with simulated() as device:
        op = kernel(body)
        assert_close(op(x), 2.0 * (lanes % 4 > 0))
        with device.backwards():
            assert_close(op(x), 1.0 * (lanes % 4 > 0) + (lanes % 32 == 1))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_sum_through_a_tile_shuffles_and_atomic_adds(dtype, x64):
    source = """template <class T> __global__ void f(const T* x, T* out) {
      __shared__ T tile[32][33];
      for (int row = 0; row < 32; ++row) tile[row][threadIdx.x] = x[32 * row + threadIdx.x];
      __syncwarp();
      T sum = tile[threadIdx.x][blockIdx.x];
      for (int gap = 16; gap; gap /= 2) sum += __shfl_xor_sync(~0u, sum, gap);
      atomicAdd(out + threadIdx.x % 2, __shfl_sync(~0u, sum, 5));
    }"""
    x = normal(32, 32, dtype=dtype)
    with on_gpu():
        op = jo.cuda_kernel("f(x: T[32, 32]) -> T[2] = 0", source, grid=3, block=32, dtypes=[dtype])
        assert_close(op(x), np.full(2, 16 * x[:, :3].sum()), 100 * np.finfo(dtype).eps)


def test_the_order_of_threads_can_be_reversed():
    with simulated() as device:
        last = kernel("atomicExch(out, float(i));")
        assert last(normal(128))[0] == 127
        with device.backwards():
            assert last(normal(128))[0] == 0


def each(expressions, dtype, result=None, prelude=""):
    """An op that gives, for each pair of numbers a and b, a row of the expressions' values."""
    lines = "".join(f"out[{k}] = {text};\n" for k, text in enumerate(expressions))
    source = f"""{prelude}
    template <class T, class R> __global__ void f(const T* x, const T* y, R* out) {{
      const T a = *x, b = *y;
      {lines}
    }}"""
    schema = f"f(x: T, y: T, like: R) -> R[{len(expressions)}]"
    op = jo.cuda_kernel(schema, source, grid=1, block=1, dtypes=[(dtype, result or dtype)])
    return lambda a, b: np.asarray(op(a, b, np.zeros((), result or dtype))).T


IN_NUMPY = (
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh exp exp2 expm1 log log2 log10 "
    "log1p sqrt cbrt floor ceil trunc round abs sign"
)
FUNCTIONS = {
    **{name: getattr(np, name) for name in IN_NUMPY.split()},
    **{name: getattr(scipy.special, name) for name in ("erf", "erfc", "erfinv", "i0e", "i1e")},
    "lgamma": scipy.special.gammaln,
    "sigmoid": scipy.special.expit,
    "softplus": lambda x: np.logaddexp(x, 0),
    "rsqrt": lambda x: x**-0.5,
}
OF_TWO = {
    **{name: getattr(np, name) for name in ("pow", "atan2", "fmod", "hypot", "copysign")},
    "min": np.minimum,
    "max": np.maximum,
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_math_functions(dtype, x64):
    """It leans on directed rounding, carries, tables, calls and registers of inner scopes."""
    edges = [0, 1, 1e-40, 1e6, 3e9, 1e22, 1e30, np.inf, np.nan]
    a = np.concatenate([edges, normal(40) / 3, 5 * normal(41)]).astype(dtype)
    b = np.abs(normal(len(a))).astype(dtype)
    expressions = [f"jo::{f}(a)" for f in FUNCTIONS] + [f"jo::{f}(a, b)" for f in OF_TWO]
    expressions.append("lgamma(a)")  # CUDA's own.
    with on_gpu():
        found = each(expressions, dtype)(a, b)
    wide = a.astype(np.float64), b.astype(np.float64)
    with np.errstate(all="ignore"):
        due = [f(wide[0]) for f in FUNCTIONS.values()] + [f(*wide) for f in OF_TWO.values()]
        due.append(scipy.special.gammaln(wide[0]))
        due = np.array(due).astype(dtype)
    for text, ours, theirs in zip(expressions, found, due):
        eps, least = np.finfo(dtype).eps, np.finfo(dtype).smallest_subnormal
        floor = 16 * eps if "lgamma" in text else 4 * least
        np.testing.assert_allclose(ours, theirs, rtol=32 * eps, atol=floor, err_msg=text)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integers_are_as_pythons(dtype, x64):
    bits, rng = 8 * np.dtype(dtype).itemsize, np.random.default_rng(0)
    a, b = rng.integers(0, 256, (2, 60 * bits // 8), np.uint8).view(dtype)
    b = b >> rng.integers(0, bits - 1, 60).astype(dtype) | 1
    toward_zero = lambda a, b: abs(a) // abs(b) * (-1 if a * b < 0 else 1)
    word = lambda a: f"{a % 2**64:064b}"
    cases = {
        "a * b + a": lambda a, b: a * b + a,
        "a / b": toward_zero,
        "a % b": lambda a, b: a - toward_zero(a, b) * b,
        "a / 7": lambda a, b: toward_zero(a, 7),
        "a < b ? a : b": min,
        "a >> (b & 7)": lambda a, b: a >> (b & 7),
        "a << (b & 7) ^ ~b": lambda a, b: a << (b & 7) ^ ~b,
        "a >> 3 & 15": lambda a, b: a >> 3 & 15,
        "__popcll(a)": lambda a, b: word(a).count("1"),
        "__clzll(b)": lambda a, b: word(b).index("1"),
        "__brevll(a)": lambda a, b: int(word(a)[::-1], 2),
        "__umul64hi(a, b)": lambda a, b: (a % 2**64) * (b % 2**64) >> 64,
        "__funnelshift_l(a, b, 9)": lambda a, b: (b << 9 | a % 2**32 >> 23) % 2**32,
        "__byte_perm(a, b, 0x4410)": lambda a, b: a % 2**16 | b % 256 * 0x01010000,
        "T(float(a) / 4)": lambda a, b: int(np.dtype(dtype).type(a).astype(np.float32) / 4),
        "fibonacci(b & 7)": lambda a, b: (0, 1, 1, 2, 3, 5, 8, 13)[b & 7],
    }
    prelude = """__device__ __noinline__ int fibonacci(int n) {
      return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
    }"""
    with on_gpu():
        found = each(cases, dtype, prelude=prelude)(a, b)
    for (text, f), ours in zip(cases.items(), found):
        due = [f(*pair) % 2**bits for pair in zip(a.tolist(), b.tolist())]
        assert [value % 2**bits for value in ours.tolist()] == due, text


def test_conversions_round_as_numpys():
    a = (normal(400) * 2.0 ** np.linspace(-30, 20, 400)).astype(np.float32)
    a[:4] = 65519.9, 65520, np.inf, 1 + 2.0**-11
    exact = a.astype(np.float64) + 1
    with np.errstate(over="ignore"):
        nearest = exact.astype(np.float32)
        cases = {
            "float(jo::half(a))": a.astype(np.float16),
            "float(jo::bfloat16(a))": a.astype(jnp.bfloat16),
            "__fadd_rd(a, b)": np.where(nearest > exact, np.nextafter(nearest, -np.inf), nearest),
            "__float2int_ru(a)": np.ceil(a).clip(max=2.0**31),
            "__saturatef(a)": a.clip(0, 1),
        }
    with on_gpu():
        found = each(cases, "float32")(a, np.ones_like(a))
    np.testing.assert_array_equal(found, [x.astype(np.float32) for x in cases.values()])
