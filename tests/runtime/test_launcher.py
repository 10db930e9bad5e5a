import numpy as np
import pytest
from support import assert_close, normal

from jax_ops._core.definition import Definition
from jax_ops._core.op import Op
from jax_ops._frontends.strings import device
from jax_ops._native.kernel import BridgeKernel
from jax_ops._native.registry import Origin
from jax_ops._schema import parse

BODY = """{
  using jo::detail::offset_of;
  const JoCall& call = jo_launch.call;
  const int64_t thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  auto at = [&](const JoArray& array, int64_t item) {
    return (float*)((char*)array.data + offset_of(call, array.strides, item));
  };
  volatile float* own = (float*)jo_launch.workspace + thread;
  for (int64_t item = thread; item < call.batch_shape[0]; item += threads) {
    for (int k = 0; k < 2; ++k) own[k * threads] = at(jo_launch.arrays[0], item)[k];
    for (int k = 0; k < 2; ++k) at(jo_launch.result(0), item)[k] = own[(1 - k) * threads];
  }
}"""


@pytest.mark.parametrize("items, grid, block", [(5, 1, 5), (300, 10, 32)])
def test_threads_take_whole_items_and_have_workspace(simulator, items, grid, block):
    schema = parse("flip(x: float32[2]) -> float32[2]")
    launch = device.Launch(
        "flip", (), args=1, results=1, trailing=0, item_bytes=8, threads=block, block_items=block
    )
    source = f"#include <jax_ops/nvrtc/function.h>\n{launch.header()} {BODY}"
    digest, (kernel,) = device.build("flip", source, [launch])
    op, slots = Definition(schema), [np.dtype("float32")] * 2
    op.kernels["cuda", ()] = BridgeKernel(Origin("flip", digest), schema, (), kernel, slots)
    x = normal(items, 2)
    assert_close(Op(op)(x), x[:, ::-1], 0)
    assert simulator.activity().launches == [("flip", (grid, 1, 1), (block, 1, 1))]
