import jax
import jax.numpy as jnp
import pytest
from support import assert_close, inline, kernels, normal

items, bodies = kernels("items"), kernels("bodies")


def test_without_donation_the_callers_array_is_untouched():
    zero, six = jnp.zeros(1), jnp.full(1, 6.0)
    once = items.add_reversed(zero, six)
    assert (items.add_reversed(once, six), once, zero) == (12, 6, 0)


def test_with_donation_no_byte_is_copied():
    step = jax.jit(items.add_reversed, donate_argnums=0)
    total, x = jnp.ones((64, 100)), normal(100)
    compiled, address = step.lower(total, x).compile(), total.unsafe_buffer_pointer()
    result = step(total, x)
    assert result.unsafe_buffer_pointer() == address
    assert " copy(" not in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes == 0
    assert_close(result[3], 1 + x[::-1])


@pytest.mark.parametrize("donate", [(), (0,)])
def test_an_argument_that_is_also_updated_keeps_its_old_values(donate):
    twice = jax.jit(lambda x: items.add_reversed(x, x), donate_argnums=donate)
    assert twice(jnp.arange(4.0)).tolist() == [3, 3, 3, 3]


def test_half_types_are_updated_through_float32():
    assert items.reverse(jnp.arange(3, dtype=jnp.bfloat16)).tolist() == [2, 1, 0]


def test_a_ref_is_updated_even_where_results_go_unused():
    counter = jax.new_ref(jnp.zeros(1))

    @jax.jit
    def tick():
        items.add_reversed(counter, jnp.ones(1))

    for _ in range(3):
        tick()
    assert counter[...] == 3
    assert jax.jit(items.add_reversed)(counter, jnp.ones(1)) is None
    assert counter[...] == 4


def test_new_values_are_the_first_results():
    assert bodies.step(4.0, 0.5)._asdict() == {"p": 3, "square": 0.25}


@pytest.mark.parametrize("through_ref", [False, True])
def test_gradients_flow_through_an_update(through_ref):
    def ours(p, g):
        if not through_ref:
            return bodies.step(p, g).p
        ref = jax.new_ref(p)
        bodies.step(ref, g)
        return ref[...]

    def run(step):
        loop = lambda p, gs: jax.lax.scan(lambda p, g: (step(p, g), None), p, gs)[0].sum()
        return jax.grad(jax.checkpoint(loop), (0, 1))(normal(5), normal(3, 5))

    assert_close(run(ours), run(lambda p, g: p - 0.5 * g * p))


def test_vmap_gives_each_example_its_own_copy():
    xs = normal(3, 4)
    assert_close(jax.vmap(items.add_reversed, (None, 0))(jnp.ones(4), xs), 1 + xs[:, ::-1])


def test_an_updated_argument_is_neither_broadcast_nor_promoted():
    with pytest.raises(ValueError, match="total is updated in place, so it cannot be broadcast"):
        items.add_reversed(normal(4), normal(3, 4))
    with pytest.raises(TypeError, match="p is float16 and is updated in place"):
        bodies.step(jnp.ones(2, jnp.float16), normal(2))


def test_one_kernel_may_be_pure_and_in_place_but_takes_no_array_twice():
    ops = inline("""
        JO_LIBRARY(m) {
          auto swap = [](auto a, auto b) { return jo::results(b, a); };
          m.op("swapped(a: T, b: T) -> (T, T)").elementwise<float>(swap, jo::no_autodiff);
          m.op("swap(a: mut T, b: mut T)").elementwise<float>(swap, jo::no_autodiff);
        }""")
    a, b = jax.new_ref(jnp.zeros(())), jax.new_ref(jnp.ones(()))
    assert ops.swapped(a[...], b[...]) == (1, 0)
    ops.swap(a, b)
    assert (a[...], b[...]) == (1, 0)
    for same in (a, jnp.ones(3)):
        with pytest.raises(ValueError, match="swap: one array is given to a and b"):
            ops.swap(same, same)
    with pytest.raises(TypeError, match=r"swapped: a must be an array, not .*Ref"):
        ops.swapped(a, b)
