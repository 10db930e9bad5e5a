import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import ROOT, assert_close, kernels, normal, run_python

bodies, items, calls = kernels("bodies"), kernels("items"), kernels("calls")
KEY = jax.random.key(7)


@pytest.mark.parametrize(
    ("counter", "key", "block"),
    [
        ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_the_generator_gives_the_known_answers_of_random123(counter, key, block):
    assert calls.philox(np.uint32(counter), np.uint32(key)).tolist() == block


def word(key, p, q, w):
    """What random.h says of the layout."""
    counters = np.stack(np.broadcast_arrays(p // 4, q, p >> 34, w), -1).astype(np.uint32)
    blocks = np.asarray(calls.philox(counters, key))
    return np.take_along_axis(blocks, (p % 4)[..., None], -1)[..., 0]


def test_the_words_of_elements_follow_the_stated_layout():
    item, element, w = np.indices((3, 9, 2))
    expected = word(jax.random.key_data(KEY), element, item, w + 2**31)
    np.testing.assert_array_equal(items.words(KEY, np.zeros(3), n=9, w=2), expected)


@pytest.mark.parametrize("first", [0, 5 * 2**32 - 3, 2**34 - 12])
def test_the_words_of_items_follow_the_stated_layout_and_carry(first):
    key = np.uint32([1, 2, first % 2**32, first >> 32, 0])  # A shard's key holds its first index.
    expected = word(key[:2], first + np.arange(70), 0, 0)
    np.testing.assert_array_equal(bodies.bits(key, np.zeros(70, np.uint32)), expected)


def test_all_three_forms_draw_the_same_numbers():
    ones = np.ones((3, 50))
    np.testing.assert_array_equal(items.noise_item(KEY, ones), bodies.draws(ones, KEY).normal)
    uniform = ((items.words(KEY, 0.0, n=77, w=1)[:, 0] >> 8) + np.float64(0.5)).astype(np.float32)
    assert_close(stats.norm.cdf(calls.noise(KEY, n=77)), uniform / 2**24)
    np.testing.assert_array_equal(calls.noise(KEY, n=77), items.noise_row(KEY, np.ones(77)))
    assert calls.noise(KEY, n=3, T=jnp.float16).dtype == np.float16


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_draws_have_their_distributions(dtype, x64):
    uniform, gauss, integer = map(np.asarray, bodies.draws(np.ones(200_000, dtype), KEY))
    assert stats.kstest(uniform - 1, "uniform").pvalue > 1e-3
    assert stats.kstest(gauss, "norm").pvalue > 1e-3
    counts = np.bincount((integer + 2).astype(int))
    assert len(counts) == 10
    assert stats.chisquare(counts).pvalue > 1e-3
    assert stats.pearsonr(uniform, gauss).pvalue > 1e-3
    assert stats.pearsonr(gauss[1:], gauss[:-1]).pvalue > 1e-3


def test_keys_of_either_style_agree_and_other_keys_differ():
    draw = lambda key: tuple(calls.noise(key, n=4).tolist())
    assert draw(KEY) == draw(jax.random.PRNGKey(7))
    others = [
        jax.random.key(seed, impl=impl) for seed in (1, 2) for impl in ("threefry2x32", "rbg")
    ]
    assert len(set(map(draw, [KEY, *others]))) == 5
    with pytest.raises(TypeError, match=r"noise: key is int32\[\], but must come from jax.random"):
        calls.noise(7, n=4)


@pytest.mark.parametrize("shape", [(), (3,), (2, 40)])
@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
def test_vmap_equals_the_loop(shape, axes):
    keys, xs = jax.random.split(KEY, 5), normal(5, *shape, 2)
    args = [whole if axis == 0 else whole[0] for whole, axis in zip((keys, xs), axes)]
    for f in (items.noise_row, lambda key, x: bodies.draws(x[..., 0], key).normal):
        loop = [f(*(a[k] if axis == 0 else a for a, axis in zip(args, axes))) for k in range(5)]
        np.testing.assert_array_equal(jax.vmap(f, axes)(*args), np.stack(loop))


def test_vmap_along_an_inner_axis_equals_the_loop():
    x = normal(40, 3)
    f = lambda x: bodies.draws(x, KEY).normal
    np.testing.assert_array_equal(jax.vmap(f, 1)(x), np.stack([f(column) for column in x.T]))


def test_stacked_rows_get_noise_of_their_own():
    rows = items.noise_row(KEY, np.ones((2, 9)))
    assert not np.isin(rows[0], rows[1]).any()


@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.vmap, lambda f: jax.checkpoint(jax.vmap(f, 1, 1))]
)
def test_gradients_follow_the_noise_that_forward_drew(wrap):
    ones = jnp.ones((3, 9))
    row = wrap(lambda x: items.noise_row(KEY, x))
    assert_close(jax.grad(lambda x: row(x).sum())(ones), row(ones))
    body = wrap(lambda x: bodies.draws(x, KEY).normal)
    first = jax.grad(lambda x: body(x).sum())
    assert_close(first(ones), 2 * body(ones))
    assert_close(jax.grad(lambda x: first(x).sum())(ones), 2 * body(ones), 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_generator_in_jax_code_draws_what_the_kernel_does(dtype, x64):
    ops = kernels("bodies")
    kernel = bodies.draws(normal(4, 9, dtype=dtype), KEY)
    definition = ops.draws._definition
    definition.kernels = {("cuda", dtypes): k for (_, dtypes), k in definition.kernels.items()}
    assert_close(ops.draws(normal(4, 9, dtype=dtype), KEY), kernel)


@pytest.mark.slow
def test_bits_do_not_depend_on_the_thread_count():
    printed = run_python(
        """
        import hashlib, os, sys
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import jax, jax_ops, numpy as np
        bits = jax_ops.load(sys.argv[1]).bits(jax.random.key(7), np.zeros(500_003, np.uint32))
        print(hashlib.sha256(np.asarray(bits)).hexdigest())
        """,
        ROOT / "tests/kernels/bodies.cc",
    )
    bits = bodies.bits(KEY, np.zeros(500_003, np.uint32))
    assert printed.strip() == hashlib.sha256(np.asarray(bits)).hexdigest()


def test_a_reference_is_refused():
    with pytest.raises(ValueError, match="would not draw the kernel's random bits"):
        kernels("items").noise_row.def_reference(print)


def test_a_raw_rbg_key_draws_as_a_typed_one_does():
    raw, typed = jax.random.PRNGKey(1, impl="rbg"), jax.random.key(1, impl="rbg")
    np.testing.assert_array_equal(*(items.noise_row(key, np.ones((2, 3))) for key in (raw, typed)))


def test_a_partial_vector_reads_no_key_past_the_last():
    code = """
        import ctypes, mmap, sys, jax, jax_ops, numpy as np
        memory = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
        guard = ctypes.c_void_p(memory.ctypes.data + mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
        keys = memory[mmap.PAGESIZE - 64 : mmap.PAGESIZE].view(np.uint32).reshape(8, 2)
        op = jax_ops.load(sys.argv[1]).bits
        bits = jax.vmap(op)(jax.dlpack.from_dlpack(keys), np.zeros(8, np.uint32))
        print(len(set(bits.tolist())))
    """
    assert run_python(code, ROOT / "tests/kernels/bodies.cc").strip() == "1"
