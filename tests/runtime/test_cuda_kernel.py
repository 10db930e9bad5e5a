import runpy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import EXAMPLES, assert_close, inline, lowered, normal

import jax_ops as jo
from jax_ops._build import nvrtc

AXPY = (
    "axpy(x: T[n], y: T[n] | None = None, *, a: float = 1.0) -> T[n]",
    """
    // __global__ void commented_out(int* x) {}
    template <typename T>
    __global__ void __launch_bounds__(4) any_name(int n, T* __restrict__ out, float a,
                                                  const T x[], const T* y) {
      for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
        out[i] = a * x[i] + (y ? float(y[i]) : 0);
      }
    }
    """,
)
SUM = (
    "total(x: float32[n]) -> float32",
    """
    extern "C" __global__ void total_kernel(const float* x, float* out, size_t n) {
      extern __shared__ float dynamic_shared[];
      dynamic_shared[threadIdx.x] = x[threadIdx.x];
      __syncthreads();
      if (threadIdx.x > 0) return;
      *out = 0;
      for (size_t i = 0; i < n; ++i) *out += dynamic_shared[i];
    }
    """,
)


def axpy(**options):
    options = dict(grid="min((n + 3) // 4, 2)", block=4, dtypes=["float16", "float32"]) | options
    return jo.cuda_kernel(*AXPY, **options)


def test_parameters_bind_by_name_and_items_broadcast(cuda):
    op, x, y = axpy(), normal(3, 1, 11), normal(2, 11)
    assert_close(op(x, y, a=2.5), 2.5 * x + y)
    assert_close(op(x), x)
    assert_close(jax.vmap(op, (1, None))(y.T, y[0]), y + y[0])
    assert op(x[..., :0]).shape == (3, 1, 0)
    total = op(np.float16([1.5]), np.float16([2]))
    assert (total.dtype, total[0]) == (np.float16, 3.5)


def test_items_share_launches_up_to_the_limit_of_z(simulator):
    x = normal(65540, 2)
    assert_close(axpy(grid=1, block=1)(x, a=2), 2 * x)
    assert [launch.grid for launch in simulator.activity().launches] == [(1, 1, 65535), (1, 1, 5)]


def test_a_function_that_uses_z_gets_a_launch_for_each_item(simulator):
    source = """__global__ void flip(jo::In<float, 2> x, jo::Out<float, 2> out) {
      out(threadIdx.y, blockIdx.z) = x(blockIdx.z, threadIdx.y);
    }"""
    schema = "flip(x: float32[m, n]) -> float32[n, m]"
    flip, x = jo.cuda_kernel(schema, source, grid=(1, 1, "m"), block=(1, "n")), normal(2, 3, 5)
    assert_close(flip(x), x.swapaxes(1, 2))
    assert [launch[1:] for launch in simulator.activity().launches] == [((1, 1, 3), (1, 5, 1))] * 2


def test_shared_memory(cuda):
    x = normal(4, 33)
    for shared_bytes in ("4 * n", 60_000):
        total = jo.cuda_kernel(*SUM, grid=1, block="n", shared_bytes=shared_bytes)
        assert_close(total(x), x.sum(-1))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"total: launching .* 999999 shared"):
        jo.cuda_kernel(*SUM, grid=1, block="n", shared_bytes=999_999)(x).block_until_ready()


def test_an_empty_block_never_leaves_a_result_unwritten(cuda):
    total = jo.cuda_kernel(*SUM, grid=1, block="n", shared_bytes="4 * n")
    with pytest.raises(jax.errors.JaxRuntimeError, match="no thread would write its results"):
        total(np.zeros(0, np.float32)).block_until_ready()


def test_mut_like_filled_and_two_dtype_variables(cuda):
    schema = "step(p: mut T[n], w: T[n], k: I, *, on: bool, by: int) -> (dw: like w, c: I = 5)"
    source = """template <class I, class T>
    __global__ void step(T* p, const I* k, jo::Acc<T, 1> dw, I* c, bool on, long by) {
      dw[threadIdx.x] += p[threadIdx.x];
      p[threadIdx.x] += on ? *k * by : 0;
      atomicAdd(c, I(1));
    }"""
    step = jo.cuda_kernel(schema, source, grid=1, block="n", dtypes=[("bfloat16", "int32")])
    p, k = jnp.ones((300, 2), jnp.bfloat16), np.arange(300, dtype=np.int32) % 3
    new, dw, c = step(p, p[0], k, on=True, by=-2)
    assert_close((new, dw, c), (p - 2 * k[:, None], np.full(2, 300), np.full(300, 7)), 0)


@pytest.fixture(scope="module")
def noise_from_a_library():
    ops = inline("""
        void noise(jo::Key key, jo::In<float, 1> x, jo::Out<float, 1> y) {
          for (int i = 0; i < x.size(); ++i) y[i] = x[i] + key.at<float>(i).uniform();
        }
        JO_LIBRARY(m) { m.op("noise(key: Key, x: float32[n]) -> float32[n]").each(noise); }""")
    return ops.noise(jax.random.key(3), normal(3, 5))


def test_a_key_draws_as_in_a_library(noise_from_a_library, cuda):
    source = """__global__ void noise(const float* x, float* out, jo::Key key, unsigned n) {
      const unsigned i = blockIdx.x * 4 + threadIdx.x;
      if (i < n) out[i] = x[i] + key.at<float>(i).uniform();
    }"""
    schema = "noise(key: Key, x: float32[n]) -> float32[n]"
    noise = jo.cuda_kernel(schema, source, grid="(n + 3) // 4", block=4)
    assert_close(noise(jax.random.key(3), normal(3, 5)), noise_from_a_library, 0)


def test_a_whole_array_has_a_size(cuda):
    source = """__global__ void flip(const int* x, int* out, int x_size) {
      out[blockIdx.x] = x[x_size - 1 - blockIdx.x];
    }"""
    flip = jo.cuda_kernel("flip(x: int32[...]) -> int32[...]", source, grid="x_size", block=1)
    x = np.arange(6, dtype=np.int32).reshape(2, 3)
    assert_close(flip(x), np.flip(x), 0)


def test_the_softmax_loss_example(cuda):
    layer = runpy.run_path(str(EXAMPLES / "softmax_loss_cuda.py"))["softmax_loss"]
    logits, labels = 5 * normal(3, 300), np.int32([0, 299, 130])
    assert_close(layer(logits, labels), jax.nn.softmax(logits))
    loss = optax.softmax_cross_entropy_with_integer_labels
    expected = jax.grad(lambda x: loss(x, labels).sum())(logits)
    assert_close(jax.jit(jax.grad(lambda x: layer(x, labels).sum()))(logits), expected)


def test_cudas_own_half_type_needs_only_wheels(compiles, found_nvrtc, monkeypatch):
    if not found_nvrtc.cuda_headers:
        pytest.skip("CUDA's headers are not installed")
    monkeypatch.setenv("JAX_OPS_CUDA_ARCHS", "80")
    source = """#include <cuda_fp16.h>
    __global__ void add(const __half* a, const half* b, half* out) { *out = __hadd(*a, *b); }"""
    add = jo.cuda_kernel("add(a: float16, b: float16) -> float16", source, grid=1, block=1)
    assert "jax_ops" in lowered(add, 1.5, 2.0, platform="cuda")


@pytest.mark.parametrize(
    "includes",
    [
        "",
        "constexpr float FLT_MIN = 0x1p-126f;",
        "#include <math.h>\n#include <cfloat>\n#include <cstdint>",
    ],
)
def test_the_constants_of_c(cuda, includes):
    source = """
    __global__ void f(const float* x, float* out) {
      const float all[] = {INFINITY, NAN, FLT_MAX, FLT_MIN, FLT_EPSILON, M_PI, float(INT_MIN)};
      out[threadIdx.x] = *x * all[threadIdx.x];
    }"""
    op, info = (
        jo.cuda_kernel("f(x: float32) -> float32[7]", includes + source, grid=1, block=7),
        np.finfo("f4"),
    )
    due = np.float32([np.inf, np.nan, info.max, info.tiny, info.eps, np.pi, -(2**31)])
    np.testing.assert_array_equal(op(1.0), due)


@pytest.mark.slow
def test_cooperative_groups(cuda):
    source = """#include <cooperative_groups.h>
    #include <cooperative_groups/reduce.h>
    namespace cg = cooperative_groups;
    __global__ void total(const float* x, float* out) {
      const auto warp = cg::tiled_partition<32>(cg::this_thread_block());
      const float sum = cg::reduce(warp, x[warp.thread_rank()], cg::plus<float>());
      if (warp.thread_rank() == 0) *out = sum;
    }"""
    total = jo.cuda_kernel("total(x: float32[32]) -> float32", source, grid=1, block=32)
    assert_close(total(normal(3, 32)), normal(3, 32).sum(-1))


def test_tensor_cores_compile(compiles):
    source = """#include <mma.h>
    using namespace nvcuda::wmma;
    __global__ void f(const half* x, float* out) {
      fragment<matrix_a, 16, 16, 16, half, row_major> a;
      fragment<matrix_b, 16, 16, 16, half, row_major> b;
      fragment<accumulator, 16, 16, 16, float> c;
      load_matrix_sync(a, x, 16), load_matrix_sync(b, x, 16), fill_fragment(c, 0);
      mma_sync(c, a, b, c);
      store_matrix_sync(out, c, 16, mem_row_major);
    }"""
    op = jo.cuda_kernel("f(x: float16[16, 16]) -> float32[16, 16]", source, grid=1, block=32)
    assert "jax_ops" in lowered(op, np.eye(16, dtype=np.float16), platform="cuda")


def test_a_missing_header_says_where_to_find_one(compiles):
    source = "#include <vector>\n__global__ void f(float* out) {}"
    with pytest.raises(jo.BuildError, match="cuda/std"):
        jo.cuda_kernel("f(x: float32) -> float32", source, grid=1, block=1)


def test_a_shared_sum_does_not_drift(cuda):
    source = "__global__ void f(const float* x, jo::Acc<float> dw) { *dw += *x; }"
    op = jo.cuda_kernel("f(x: float32, w: float32) -> (dw: like w)", source, grid=1, block=1)
    x = np.full(1 << 16, 0.1, np.float32)
    assert_close(op(x, 1.0), x.sum(dtype=np.float64), 1e-6)


def test_a_kernel_joins_a_cuda_graph_on_request_unless_it_waits(cuda, monkeypatch):
    monkeypatch.setenv("JAX_OPS_CUDA_GRAPHS", "1")
    for check in ("", 'JO_CHECK(*x > 0, "no");'):
        source = f"__global__ void f(const float* x, float* out) {{ {check} *out = 2 * *x; }}"
        op = jo.cuda_kernel("f(x: float32) -> float32", source, grid=1, block=1)
        assert ("jax_ops_graph" in lowered(op, 1.5, platform="cuda")) == (not check)
        assert op(1.5) == 3
    monkeypatch.setenv("JAX_OPS_CUDA_GRAPHS", "yes")
    with pytest.raises(ValueError, match="must be 0, 1 or unset"):
        op(normal(2))


def test_on_a_cpu_it_needs_a_reference(monkeypatch):
    monkeypatch.setenv("JAX_OPS_CUDA", "0")
    with pytest.raises(NotImplementedError, match=r"axpy: it has no kernel for cpu.*def_reference"):
        lowered(axpy(), normal(3))
    op = axpy()
    op.def_reference(lambda x, y, a: a * x)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(op(normal(3), a=2), 2 * normal(3))


def test_without_nvrtc_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.delenv("JAX_OPS_CUDA", raising=False)
    monkeypatch.setattr(nvrtc, "find_nvrtc", lambda: None)
    with pytest.raises(NotImplementedError, match=r"axpy: .*pip install nvidia-cuda-nvrtc"):
        lowered(axpy(), normal(3), platform="cuda")


def test_sizes_that_cuda_or_the_parameter_cannot_hold(compiles):
    total = jo.cuda_kernel(*SUM, grid=1, block="n", shared_bytes="4 * n")
    with pytest.raises(ValueError, match=r"total: its block would be \(1025,\)"):
        lowered(total, normal(1025), platform="cuda")
    with pytest.raises(ValueError, match="axpy: n is 2147483648, too large for its parameter"):
        lowered(axpy(), jax.ShapeDtypeStruct((2**31,), np.float32), platform="cuda")


@pytest.mark.parametrize(
    ("second_line", "message"),
    [
        ("float* x, int n) {}", r"x must be const float\* or jo::In<float, 1>"),
        ("const double* x) {}", r"x must be const float\*"),
        ("float n) {}", "n must be an integer of 32 or 64 bits"),
        ("int a) {}", "a must be float or double"),
        ("int n) { *out = nothing; }", '"nothing" is undefined'),
    ],
)
def test_compile_errors_point_at_the_line(compiles, second_line, message):
    source = f"__global__ void f(float* out,\n  {second_line}"
    with pytest.raises(jo.BuildError, match=f"(?s)^f: line 2 of its source .*{message}"):
        jo.cuda_kernel("f(x: float32[n], *, a: float) -> float32", source, grid=1, block=1)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"source": "void f() {}"}, jo.SchemaError, "It defines none"),
        ({"source": "__global__ void g() {} __global__ void h() {}"}, jo.SchemaError, "g, h"),
        ({"source": "__global__ void g(int m) {}"}, jo.SchemaError, "m, which is none of x, out"),
        ({"source": "__global__ void g(int n) {}"}, jo.SchemaError, "has no parameter out"),
        ({"source": "__global__ void g(float*) {}"}, jo.SchemaError, "needs a name"),
        ({"schema": "f(x: U[n]) -> U"}, jo.SchemaError, "T, but the dtype variables are U"),
        ({"schema": "f(x: list[T]) -> T"}, jo.SchemaError, "cannot take x, which is a list"),
        ({"schema": "f(x: T, *, s: str) -> T"}, jo.SchemaError, "cannot take s, which is str"),
        ({"schema": "f(n: T[n]) -> T"}, jo.SchemaError, "n names two things"),
        ({"schema": "f(x: csr T[m, n]) -> T"}, jo.SchemaError, "parts as dense arrays"),
        ({"grid": "m // 2"}, jo.SchemaError, "its grid uses m, but its sizes are n"),
        ({"grid": "n / 2"}, jo.SchemaError, "its grid is no size"),
        ({"grid": 1.5}, TypeError, "must be an int or a size"),
        ({"grid": 0}, ValueError, "no thread would run"),
        ({"grid": -1}, ValueError, "its grid would have the size -1"),
        ({"block": (64, 32)}, ValueError, "1024 threads in all"),
        ({"dtypes": [("float32", "int32")]}, ValueError, "one dtype for each of: T"),
    ],
)
def test_misuse(change, error, message):
    source = "template <class T> __global__ void f(T* out) {}"
    with pytest.raises(error, match=f"f: .*{message}"):
        jo.cuda_kernel(**dict(schema="f(x: T[n]) -> T", source=source, grid=1, block=1) | change)
