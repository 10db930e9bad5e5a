// Relu with a hand-written backward and double backward. relu.cu adds a hand-written CUDA kernel:
//
//   ops = jo.load(["relu.cc", "relu.cu"])
#include <jax_ops/op.h>

struct Relu {
  template <class X>
  JO_FN X operator()(X x) const {
    return jo::max(x, 0);
  }
};

// Reads the result, so the input need not be kept for the backward pass.
struct ReluGrad {
  template <class X>
  JO_FN X operator()(X y, X dy) const {
    return jo::select(y > 0, dy, 0);
  }
};

struct ReluGradGrad {
  template <class X>
  JO_FN auto operator()(X y, X ddx) const {
    return jo::results(X(0), jo::select(y > 0, ddx, 0));
  }
};

// A rule finds its arrays by name: `dy` is the cotangent of `y`, and `ddx` that of `dx`.
JO_LIBRARY(m) {
  m.op("relu(x: T) -> (y: T)").elementwise(Relu{}).vjp("relu_grad");
  m.op("relu_grad(y: T, dy: T) -> (dx: T)").elementwise(ReluGrad{}).vjp("relu_grad_grad");
  m.op("relu_grad_grad(y: T, ddx: T) -> (dy: T, ddy: T)").elementwise(ReluGradGrad{});
}
