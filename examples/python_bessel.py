"""SciPy's Bessel function as a JAX primitive, differentiable to any order."""

import jax
import numpy as np
import scipy.special

import jax_ops as jo


@jo.op("bessel_j(x: T, *, order: int = 0) -> T", batched=True, dtypes=["float32", "float64"])
def bessel_j(x: np.ndarray, *, order: int) -> np.ndarray:
    """The Bessel function of the first kind."""
    return scipy.special.jv(order, x)


@bessel_j.def_jvp
def bessel_j_jvp(inputs: tuple, _: jax.Array, tangents: tuple, *, order: int) -> jax.Array:
    # 2 J'(n) = J(n - 1) - J(n + 1). The rule calls the op, so it has a derivative itself.
    (x,), (dx,) = inputs, tangents
    return (bessel_j(x, order=order - 1) - bessel_j(x, order=order + 1)) / 2 * dx


if __name__ == "__main__":
    x, slope = 2.0, jax.grad(bessel_j)
    residual = x * jax.grad(slope)(x) + slope(x) + x * bessel_j(x)
    print(f"J0({x}) = {bessel_j(x):.6f}, and Bessel's equation leaves {residual:.1e}")
