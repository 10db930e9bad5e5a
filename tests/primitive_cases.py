"""Functions that use every primitive that jo.kernel compiles. Each returns its results by name."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special

from jax_ops._base import _dtypes

DTYPES = list(_dtypes.BY_NAME)


def kind(x):
    return "f" if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype.kind


def sample(dtype, *shape, seed=0, edges=False):
    """With `edges`, a third of the elements are the type's special values."""
    rng, dtype = np.random.default_rng([seed, *shape]), jnp.dtype(dtype)
    x = np.zeros(shape, dtype)
    if kind(x) == "b":
        return rng.random(shape) < 0.5
    if kind(x) in "iu":
        info = np.iinfo(dtype)
        x = rng.integers(max(info.min, -9), 10, shape).astype(dtype)
        odd = np.array([info.min, info.max, 0, 1, info.max // 3, info.bits, info.bits - 1], dtype)
    else:
        x = 2 * rng.standard_normal(shape) + 1j * rng.standard_normal(shape)
        x = (x if kind(np.zeros((), dtype)) == "c" else x.real).astype(dtype)
        odd = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, 2.5, -3]).astype(dtype)
    if edges and kind(x) != "c":
        x = np.where(rng.random(shape) < 1 / 3, rng.choice(odd, shape), x)
    return x


def named(names, *args, module=lax):
    return {name: getattr(module, name)(*args) for name in names.split()}


def elementwise(x, y):
    out = named("eq ne max min", x, y)
    out |= {f"to {d}": x.astype(d) for d in ("complex64", "bool", "complex128")}
    out["where"] = jnp.where(x == y, x, y[::-1])
    if kind(x) != "c":
        out |= named("lt le gt ge", x, y) | {f"to {d}": x.astype(d) for d in DTYPES}
        out["select_n"] = lax.select_n((x < y).astype(np.int32) + (x <= y), x, y, x[::-1])
    if kind(x) in "biu":
        out |= named("bitwise_and bitwise_or bitwise_xor", x, y) | named("bitwise_not", x)
    if kind(x) != "b":
        out |= named("add sub mul div", x, y) | named("neg sign square", x)
        out["cube"] = lax.integer_pow(x, 3)
    if kind(x) in "iuf":
        out |= named("rem", x, y) | {"clamp": lax.clamp(y, x, y[::-1])}
        for other in ("uint8", "int16", "uint32", "int64"):
            count = max(np.dtype(other).itemsize // x.dtype.itemsize, 1)
            words = x if count == 1 else jnp.stack([x, y] * (count // 2), -1)
            out[f"bits as {other}"] = lax.bitcast_convert_type(words, other)
    if kind(x) in "iu":
        out |= named("shift_left shift_right_logical shift_right_arithmetic mulhi", x, y)
        out |= named("population_count clz", x) | named("floor_divide mod", x, y, module=jnp)
    if kind(x) in "ifc":
        out["abs"] = lax.abs(x)
    if kind(x) == "f":
        out |= named("floor ceil round is_finite", x) | {"even": jnp.round(x)}
        out["next"] = lax.bitcast_convert_type(
            jnp.nan_to_num(lax.nextafter(x, y)), f"int{8 * x.dtype.itemsize}"
        ) * (x != 0)
        out["reduce_precision"] = lax.reduce_precision(x, 3, 4)
    return out


def math(x, y):
    out = named("exp exp2 expm1 log log1p sqrt rsqrt logistic tanh sin cos sinh cosh", x)
    out |= named("asin acos atan asinh acosh atanh", x) | named("pow", x, y)
    out |= {"tan": lax.tan(x / 8), "power": x**-2, "int power": lax.pow(x, jnp.int32(3))}
    if kind(x) == "c":
        return out | named("conj real imag", x) | {"angle": jnp.angle(x)}
    out |= named("cbrt erf erfc erf_inv bessel_i0e bessel_i1e", x) | named("atan2", x, y)
    size = jnp.minimum(abs(x), 50) + 0.25
    out |= named("lgamma digamma", size) | {"zeta": lax.zeta(size + 1, size[::-1] + 1)}
    out["polygamma"] = lax.polygamma(jnp.ones_like(x), size)
    return out | named("log2 log10", x, module=jnp) | named("hypot logaddexp", x, y, module=jnp)


def special_functions(x, y):
    a, b = abs(x) + 0.5, abs(y) + 0.5
    return named("gammainc gammaincc", a, b, module=special) | {
        "betainc": special.betainc(a, b, a / (1 + a)),
        "ndtri": special.ndtri(a / (1 + a)),
    }


def movement(x, v):
    """x is a matrix, and v has the length of its rows."""
    rows, columns = x.shape
    return {
        "transposed": x.T,
        "joined axes": x.T.reshape(-1)[1::2],
        "split axes": jnp.broadcast_to(v, (2, *x.shape)).reshape(2, 1, rows, columns)[1, ::-1, 1:],
        "reshaped": lax.reshape(x, (columns, rows), (1, 0)),
        "concatenated": jnp.concatenate([x, v[None], x[:0]]),
        "stacked": jnp.stack([v, *x], 1),
        "split": jnp.split(x, [1, 3], 1),
        "padded": lax.pad(x, v[0], [(1, 0, 0), (2, 1, 0)]),
        "spaced": lax.pad(x, v[1], [(-1, 2, 1), (1, -2, 2)]),
        "tiled": jnp.tile(v, (2, 2)),
        "rolled": jnp.roll(x, 2, 1),
        "triangle": jnp.tril(x),
        "diagonal": jnp.diag(v[:3]),
        "iota": jnp.arange(columns).astype(x.dtype),
        "constant": jnp.asarray(sample(x.dtype, 70))[3:5],
        "same": [x, x],
        "empty": x[:, :0],
    }


def reductions(x, v):
    out = {}
    for axis in (0, 1, None):
        names = "sum max min any all" + (" prod" if kind(x) in "biu" or axis == 0 else "")
        for name in names.split() + ["argmax", "argmin"] * (kind(x) != "c"):
            out[f"{name} {axis}"] = getattr(jnp, name)(x, axis)
    out |= {"none": x[:0].sum(0), "sorted": jnp.sort(v), "order": jnp.argsort(x, 0)}
    out |= {
        "dot": x @ v,
        "outer": x @ x.T,
        "each": jnp.einsum("ij,ij->j", x, x),
        "left": x[:, 0] @ x,
    }
    if kind(x) != "b":
        out |= {"cumsum": lax.cumsum(x, 1), "cumprod": lax.cumprod(x, 0, reverse=True)}
    if kind(x) in "iuf":
        out |= {"cummax": lax.cummax(v), "cummin": lax.cummin(x, 1, reverse=True)}
        out |= {"top_k": lax.top_k(v, 3), "by two": lax.sort((x[0], x[1], v), num_keys=2)}
        out["search"] = jnp.searchsorted(jnp.sort(v), x[0])
        out["own"] = lax.reduce(
            lax.stop_gradient(x), x.dtype.type(0), lambda a, b: lax.max(a, b) + 0, (0,)
        )
    if kind(x) == "f":
        out["cumlogsumexp"] = lax.cumlogsumexp(v)
    if kind(x) in "biu":
        out["xor"] = lax.reduce_xor(x, (1,))
    return out


def indexing(x, v, at):
    """`at` has three indices, some of them negative or out of range."""
    i, j, _ = at
    out = {
        "element": x[i, j],
        "row": x[i],
        "window": lax.dynamic_slice(x, (i, j), (2, 3)),
        "narrow index": lax.dynamic_slice(v, (j.astype(np.uint8),), (2,)),
        "taken": v[at],
        "filled": jnp.take(x, at, 1),
        "filled with": v.at[at].get(mode="fill", fill_value=1),
        "clipped": jnp.take(x, at, 0, mode="clip"),
        "along": jnp.take_along_axis(x[:3], at[:, None], 1, mode="clip"),
        "updated": lax.dynamic_update_slice(x, x[:2, :2][::-1], (i, j)),
        "set": v.at[j].set(x[0, 0]),
        "set row": x.at[i].set(v),
        "set clipped": v.at[j].set(x[0, 1], mode="clip"),
    }
    if kind(x) != "b":
        out |= {"added": x.at[:, at].add(x[:, :3]), "subtracted": v.at[at].subtract(v[:3])}
    if kind(x) in "iuf":
        w = lax.stop_gradient(v)  # JAX differentiates neither of these.
        out |= {"multiplied": w.at[at].multiply(w[:3]), "applied": w.at[j].apply(jnp.negative)}
        out |= {"least": v.at[at].min(v[:3]), "most": x.at[at].max(x[:3])}
    return out


def linear_algebra(a, b):
    size = len(a)
    near = a / 4 + 2 * jnp.eye(size, dtype=a.dtype)[::-1]  # Its pivots are off the diagonal.
    definite = near @ near.conj().T
    out = {
        "solve": jnp.linalg.solve(near, b),
        "inv": jnp.linalg.inv(near),
        "slogdet": tuple(jnp.linalg.slogdet(near)),
        "det": jnp.linalg.det(near / 2),
        "lu": lax.linalg.lu(a),
        "wide lu": lax.linalg.lu(a[:-1]),
        "singular lu": lax.linalg.lu(a.at[:, 0].set(0)),
        "cholesky": jnp.linalg.cholesky(definite),
        "indefinite": jnp.isnan(jnp.linalg.cholesky(-definite)),
    }
    for flags in ((0, 0, 0, 0, 0), (1, 1, 0, 0, 1), (1, 0, 1, 1, 0), (0, 1, 1, 0, 0)):
        names = ("left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal")
        options = dict(zip(names, map(bool, flags)))
        out[f"triangular {flags}"] = lax.linalg.triangular_solve(near[::-1], a, **options)
    return out


def banded_and_qr(a, b):
    solve = lax.linalg.tridiagonal_solve
    lower, upper = a[0].at[0].set(0), a[2].at[-1].set(0)
    return {
        "tridiagonal": solve(lower, a[1] / 8 + 1, upper, jnp.stack([b, a[3]], 1)),
        "one row": solve(lower[:1], b[:1], upper[-1:], a[:1]),
        "qr": tuple(jnp.linalg.qr(a)),
        "tall qr": tuple(jnp.linalg.qr(a[:, :2])),
        "triangular qr": tuple(jnp.linalg.qr(jnp.triu(a[:3, :3]))),
    }


def windows(x, v):
    """x is a matrix of 4 rows, and v has the length of its rows."""
    image, filters = x.reshape(2, 2, -1), x[:, :3, None].swapaxes(1, 2)
    pool = ((2, 3), (1, 2), [(1, 0), (2, 1)])
    return {
        "convolved": jnp.convolve(v, x[0, :3], "same"),
        "long": jnp.correlate(jnp.tile(v, 9), x.ravel().repeat(2)[:34], "valid"),
        "stencil": jax.scipy.signal.convolve2d(x, x[:2, :2], "same"),
        "grouped": lax.conv_general_dilated(
            image, filters, (2,), [(2, -1)], (2,), (2,), feature_group_count=2
        ),
        "channels last": lax.conv_general_dilated(
            image.mT, x[:, :3].reshape(2, 2, 3), (1,), "SAME", None, None, ("NHC", "HIO", "NHC")
        ),
        "sum": lax.reduce_window(x, 0.0, lax.add, *pool, (1, 2), (2, 1)),
        "max": lax.reduce_window(x.round() + x - lax.stop_gradient(x), -np.inf, lax.max, *pool),
        "min": lax.reduce_window(x, np.inf, lax.min, *pool),
        "product": lax.reduce_window(lax.stop_gradient(x), 1.0, lax.mul, *pool),
    }


def randomness(key, p):
    keys = jax.random.split(key, 9)
    out = {f"bits {d}": jax.random.bits(keys[0], (3,), d) for d in ("uint8", "uint16", "uint32")}
    return out | {
        "keys": jax.random.fold_in(keys[1], 7),
        "no key": jnp.take(keys, 9 + abs(p).astype(np.int32)),
        "seeded": jax.random.key_data(jax.random.key(p.astype(np.int32) + 3)),
        "uniform": jax.random.uniform(keys[2], (2, 11)),
        "half": jax.random.uniform(keys[2], (2,), jnp.bfloat16).view(np.uint16),
        "normal": jax.random.normal(keys[3], (5,)),
        "integers": jax.random.randint(keys[4], (4,), -3, 1000),
        "bernoulli": jax.random.bernoulli(keys[5], 0.4, (6,)),
        "categorical": jax.random.categorical(keys[6], jnp.arange(5.0) * p),
        "permutation": jax.random.permutation(keys[7], 6),
        "gamma": jax.random.gamma(keys[8], abs(p) + 0.5),
        "poisson": jax.random.poisson(keys[8], 8 * abs(p)),
    }
