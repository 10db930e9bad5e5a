"""What each pass does to a small function. Nothing is built.

conftest.py has the verifiers run after every pass, here and in all other tests.
"""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import lanes_for
from jax import lax
from support import ROOT

from jax_ops import _compiler
from jax_ops._compiler import Convention, Description, Malformed, thresholds
from jax_ops._compiler.rewrite.axes import Dimensions
from jax_ops._compiler.scalar import ir
from jax_ops._compiler.scalar.verify import verify_nest
from jax_ops._compiler.tensor.flow import Tensor
from jax_ops._compiler.tensor.verify import verify_flow
from jax_ops._compiler.vector.costs import estimate
from jax_ops._frontends.kernel.expansions import expander

AVX2 = _compiler.cpu(32, 16, 2, (32 << 10, 512 << 10, 32 << 20))


def describe(function, *shapes, shared=(), summed=(), dtype="float32", target=AVX2):
    jaxpr = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))
    flow = _compiler.flatten(jaxpr, target, expander).flow
    arguments, results = ([(x.shape, x.dtype) for x in row] for row in (flow.inputs, flow.outputs))
    flags = lambda chosen, row: tuple(k in chosen for k in range(len(row)))
    convention = Convention(flags(shared, arguments), flags(summed, results), flags((), results))
    return Description("f", arguments, results, convention, flow)


@pytest.fixture
def around(tmp_path, monkeypatch):
    """Gives the text of a function's IR before and after the first pass of a name."""

    def run(name, function, *shapes, items=1, target=AVX2, **options):
        monkeypatch.setenv(
            "JAX_OPS_DUMP", str(folder := tmp_path / str(len(list(tmp_path.iterdir()))))
        )
        _compiler.plan(describe(function, *shapes, target=target, **options), target, items)
        files = sorted(folder.glob("*/*.txt"))
        at = next(k for k, file in enumerate(files) if file.stem[3:] == name and k)
        later = at + files[at + 1 :][:1].count(files[at].with_name(f"{at + 1:02}-prune.txt"))
        return files[at - 1].read_text(), files[later].read_text()

    return run


def counts(texts, word):
    return tuple(len(re.findall(rf"\b{word}\b", text)) for text in texts)


def depth(text, word):
    (line,) = [line for line in text.splitlines() if f"= {word} " in line]
    return len(line) - len(line.lstrip())


def looped(step, length=100):
    return lambda x, *others: lax.scan(lambda y, _: (step(y, *others), None), x, length=length)[0]


def test_prune():
    both = lambda x: lax.scan(
        lambda s, _: ((jnp.sin(s[0]), jnp.cos(s[1])), None), (x, x), length=99
    )[0]
    kinds = lambda f: [each.kind for each in describe(f, (3,)).flow.walk()]
    assert kinds(both) == ["scan", "sin", "cos"]
    assert kinds(lambda x: both(x)[0]) == ["scan", "sin"]
    assert kinds(lambda x: (jnp.fft.fft(x, 999), -x)[1]) == ["neg"]


def test_round_states(around):
    assert counts(around("round_states", looped(jnp.sin), (3,), dtype="bfloat16"), "barrier") == (
        0,
        2,
    )
    assert counts(around("round_states", looped(jnp.sin), (3,)), "barrier") == (0, 0)


def test_share(around):
    assert counts(
        around("share", lambda x, y: jnp.sin(x * y) + jnp.cos(y * x), (3,), (3,)), "mul"
    ) == (2, 1)
    assert counts(around("share", lambda x: x.T.T[::-1][::-1] + 0, (3, 4)), "view") == (4, 0)
    assert counts(around("share", lambda x: x.sum(1), (3, 1)), "reduce") == (1, 0)
    assert counts(around("share", lambda x, y: (x / 3, x / y), (), ()), "div") == (2, 1)


def test_form_maps(around):
    slope = jax.grad(lambda w, x: jnp.tanh(x @ w).sum())
    texts = around("form_maps", slope, (3,), (1000, 3))
    assert (
        counts(texts, "map") == (0, 1) and "length=1000" in texts[1] and "lanes=float32" in texts[1]
    )
    # Each row of a loop's state is an item, and unrelated states are not multiplied together.
    apart = lambda x, y: lax.scan(lambda s, _: (jax.tree.map(jnp.sin, s), None), (x, y), length=50)[
        0
    ]
    assert "length=300" in around("form_maps", looped(jnp.sin), (300,))[1]
    assert not re.search(r"\[100, 300|\[300, 100", around("form_maps", apart, (100,), (300,))[1])


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x - x.mean(0),
        lambda x: x + x[::-1],
        lambda x: x.cumsum(0),
        lambda x: jnp.sort(x, 0),
        lambda x: jnp.roll(x, 1, 0),
        lambda x: x @ x.T @ x,
        lambda x: x.reshape(3, 11).T,
        lambda x: x * jnp.arange(11)[:, None],
        lambda x: x[x[:, 0].astype(int)],
        lambda x: x.at[x[:, 0].astype(int)].add(x),
        lambda x: x.at[0].set(1),
        lambda x: lax.while_loop(lambda x: x.max() > 1, lambda x: x / 2, x),
    ],
)
def test_a_loop_has_no_items_along_an_axis_on_which_elements_meet(mix):
    def sizes(step):
        *_, loop = describe(looped(step), (11, 3)).flow.instructions
        return [each.size for each in Dimensions(set())[loop]]

    assert 11 in sizes(jnp.sin) and 11 not in sizes(mix)


def record_rows(table, at):
    def step(table, k):
        row = jnp.sin(table[k - 1]) / table[k - 1].sum()
        return lax.cond(k > 0, lambda: table.at[k].set(row), lambda: table), None

    return lax.scan(step, table, at.astype(int))[0]


def pull_rows(table, at):
    def loss(table):
        return jnp.tanh(table[at.astype(int)].sum(1)).sum()

    return jax.grad(loss)(table)


def pull_entries(table, at):
    def loss(table):
        return jax.vmap(lambda k: jnp.tanh(table[k, jnp.arange(64)].sum()))(at.astype(int)).sum()

    return jax.grad(loss)(table)


def pull_steps(table, at):
    def loss(table):
        step = lambda h, k: (jnp.tanh(h + table[k]), None)
        return lax.scan(step, table[0], at.astype(int))[0].sum()

    return jax.grad(loss)(table)


@pytest.mark.parametrize("function", [record_rows, pull_rows, pull_entries, pull_steps])
def test_a_step_that_touches_a_row_of_a_table_costs_no_more_for_a_longer_one(function):
    def work(rows):
        nest = _compiler.plan(describe(function, (rows, 64), (5000,)), AVX2, 1).nest
        return estimate(nest.body).work

    # The result is written a few times over, and not once for each step.
    assert work(4000) - work(2000) < 2000 * 64 * 3


def test_rows_that_are_gathered_and_summed_keep_their_lanes(around):
    def passed(h, ends):
        messages = jnp.tanh(h[ends[0].astype(int)])
        return jax.ops.segment_sum(messages, ends[1].astype(int), len(h))

    after = around("vectorise", passed, (2000, 32), (2, 10000))[1]
    assert "loadrun" in after and not re.search(r"gather|scatter", after)


def test_a_matrix_is_updated_in_place_from_its_own_row():
    relax = lambda d: lax.fori_loop(0, 99, lambda k, d: jnp.minimum(d, d[:, k, None] + d[k]), d)
    assert _compiler.plan(describe(relax, (100, 100)), AVX2, 1).memory.size < 100 * 100


def test_spell_out_products(around):
    outer = lambda x, y: lax.dot_general(x, y, (((), ()), ((), ())))
    assert counts(around("spell_out_products", outer, (3,), (4,)), "dot") == (1, 0)
    assert counts(around("spell_out_products", jnp.dot, (3,), (3,)), "dot") == (1, 1)


def test_into_sinks(around):
    pull = lambda table, x: jax.grad(lambda t: t[x.astype(int)] @ t[0])(table)
    texts = around("into_sinks", pull, (500, 4), (), shared=[0], summed=[0], items=64)
    assert counts(texts, "add_into") == (0, 2) and "= scatter" not in texts[1]
    assert counts(around("into_sinks", pull, (500, 4), (), items=64), "add_into") == (0, 0)


def test_add_in_place(around):
    bumped = lambda x, k: x + jnp.zeros_like(x).at[k.astype(int)].add(1)
    before, after = around("add_in_place", bumped, (500,), ())
    assert "float32[500] = add" in before and re.search(r"float32\[500\] = scatter t0,", after)


def test_arrange_and_hoist(around):
    step = lambda w, x: w - jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)
    assert counts(around("arrange", looped(step), (3,), (1000, 3)), "arrange") == (0, 1)
    assert counts(around("arrange", step, (3,), (1000, 3)), "arrange") == (0, 0)
    texts = around("hoist", looped(lambda y, r: y * jnp.exp(r) + abs(r)), (3,), (3,), items=64)
    assert depth(texts[1], "exp") < depth(texts[0], "exp") == depth(texts[1], "abs")


def test_fuse_products(around):
    fused = lambda f: counts(around("fuse_products", f, (3,), (3,)), "fma")[1]
    assert fused(lambda x, y: x * y + y) == 1
    assert fused(lambda x, y: (x * y + y, x * y)) == 0
    assert fused(lambda x, y: x * y - y.max()) == 0


def test_update_last(around):
    texts = around("update_last", lambda x: (x.at[3].set(0), x[:4].sum()), (500,), items=64)
    assert [text.index("scatter") < text.index("reduce") for text in texts] == [True, False]


def test_lower_and_eliminate(around):
    assert counts(around("lower", jnp.sin, (3,)), "sin") == (1, 3)
    assert counts(around("lower", jnp.sin, (300,)), "loop") == (0, 1)
    assert counts(around("eliminate", lambda x: jnp.sin(x)[1], (3,)), "sin") == (3, 1)


@pytest.mark.parametrize(
    "function", [lambda x: x.sum(0), lambda x: lax.scan(lambda a, b: (b, a), x[0], x)]
)
def test_a_long_loop_with_an_empty_step_is_not_written_out(function):
    assert len(_compiler.plan(describe(function, (2003, 7)), AVX2, 1).nest.body.walk()) < 200


def test_fuse(around):
    assert counts(around("fuse", lambda x: (jnp.sin(x), jnp.cos(x)), (300,)), "loop") == (2, 1)
    assert counts(around("fuse", lambda x: (y := jnp.sin(x), y[::-1] + y), (300,)), "loop") == (
        2,
        2,
    )


def test_vectorise(around):
    halve = lambda x: lax.while_loop(lambda x: x > 1, lambda x: x / 2, x)
    after = around("vectorise", halve, (), items=8)[1]
    assert "float32x8" in after and "= any" in after and "= select" in after
    assert "peeled" in around("vectorise", lambda x: jnp.sin(x).sum(0), (1001, 2))[1]
    assert "float32x" not in around("vectorise", halve, ())[1]
    assert "peeled" in around("vectorise", looped(lambda x: x + x[0]), (101,))[1]
    assert (
        "uint8x32" in around("vectorise", lambda x, y: x & y, (2,), (2,), dtype="bool", items=32)[1]
    )


def test_join_rows(around):
    lookup = lambda table, k: table[k.astype(int)]
    assert counts(around("join_rows", lookup, (50, 4), (), shared=[0], items=8), "gather") == (4, 1)
    assert (
        counts(
            around("join_rows", lambda t, k: lookup(t, k)[::2], (50, 4), (), shared=[0], items=8),
            "gather",
        )[1]
        > 1
    )


def test_share_loops(around):
    assert counts(around("share_loops", jnp.sin, (10**6,)), "threads") == (0, 1)
    assert counts(around("share_loops", jnp.sin, (1000,)), "threads") == (0, 0)


def test_traffic(around):
    assert counts(around("stream_results", jnp.sin, (1024,)), "streams=True") == (0, 1)
    assert counts(around("stream_results", jnp.sin, (1001,)), "streams=True") == (0, 0)
    assert counts(around("prefetch_rows", jnp.sin, (1024,)), "prefetch") == (0, 1)
    assert counts(around("prefetch_rows", jnp.sin, (16,)), "prefetch") == (0, 0)


def chain(length):
    def function(x):
        for _ in range(length):
            x = jnp.sin(x) + x
        return x

    return function


@pytest.mark.slow
def test_outline_and_share_code(around):
    assert counts(around("outline", chain(thresholds.LONGEST_FUNCTION), ()), "apart")[1] > 2
    assert counts(around("outline", chain(10), ()), "apart") == (0, 0)
    assert counts(around("share_code", chain(50), ()), "shared") == (0, 50)
    assert counts(around("share_code", chain(10), ()), "shared") == (0, 0)


def test_for_teams(around):
    with lanes_for("rows"):
        after = around("for_teams", jnp.sum, (1000,), target=_compiler.GPU)[1]
    assert "team_add" in after and "shared" in after
    assert "team_add" not in around("for_teams", jnp.sum, (3,), target=_compiler.GPU)[1]


def test_buffers_that_are_never_in_use_at_once_share_a_place():
    def function(x):
        for _ in range(6):
            x = jnp.cumsum(jnp.sin(x))[::-1]
        return x

    assert 0 < _compiler.plan(describe(function, (1000,)), AVX2, 1).memory.size < 4 * 4100


def test_the_verifiers_find_what_is_malformed():
    found = describe(lambda x: jnp.sin(x).sum(), (300,))
    first, *others = found.flow.instructions
    for broken in ([replace(first, inputs=[Tensor((300,), np.dtype("f"))]), *others], others):
        with pytest.raises(Malformed):
            verify_flow(found.flow.with_instructions(broken))
    nest = _compiler.plan(describe(jnp.sin, (3,)), AVX2, 1).nest
    verify_nest(nest)
    next(s for s in nest.body.walk() if isinstance(s, ir.Store)).index = 3
    with pytest.raises(Malformed, match="out of range"):
        verify_nest(nest)


def test_the_dumps_in_the_manual_are_real(around):
    def smooth(rate, ys):
        return lax.scan(lambda x, y: (jnp.exp(rate) * x + y, None), ys[0], ys)[0]

    page = (ROOT / "docs" / "compiler.md").read_text()
    found = lambda name: around(name, smooth, (), (100,), shared=[0], items=8)
    dumps = [
        found("round_states")[0],
        *(found(name)[1] for name in ("update_last", "lower", "vectorise")),
    ]
    assert re.findall(r"```text\n(.*?)```", page, re.DOTALL) == dumps
