"""Finds attention around a softmax."""

import math
from collections.abc import Hashable, Sequence, Set
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.typing import DTypeLike

from jax_ops.graph import Graph, Node
from jax_ops.graph._default import dropout, fusion, layout, scores
from jax_ops.graph._default.fusion import NearMiss
from jax_ops.graph._default.layout import AxisView
from jax_ops.graph._default.scores import GROUP, Scores
from jax_ops.nn import dot_product_attention

# Labels beyond those of the scores' axes.
_WIDTH, _VALUE_WIDTH = 100, 200
# The score that jax.nn and jax_ops.nn give a masked key.
_KERNEL_FILL = -0.7 * float(jnp.finfo(jnp.float32).max)
_BLOCK = 64
_FEW = 16  # Queries are few if there are this many keys for each.

# What each constant mask was found to be. Every layer has the same one.
MaskKinds = dict[Hashable, str | None]


def replace(
    graph: Graph,
    x: AxisView,
    row: Set[int],
    weights: Sequence[AxisView],
    kinds: MaskKinds,
    rounds: bool,
) -> None:
    """`weights` are the values that equal the softmax of the scores x.

    With `rounds` they are spelled `exp(x - logsumexp(x))`.
    """
    own = {at.value.node for at in weights}
    uses = [(user, at) for at in weights for user in at.value.users if user not in own]
    if len(row) != 1 or not _leads_to_product([user for user, _ in uses], 4):
        return
    [key_axis] = row
    if not (found := scores.read(x, key_axis)):
        return
    if len(uses) > 1 or any(at.value in graph.outputs for at in weights):
        raise NearMiss("the attention weights are also used elsewhere")
    dropped = dropout.read(graph, uses[0][1], uses[0][0], found.grouped)
    q, k = _queries_and_keys(found, key_axis)
    v, result = _values(dropped.user, dropped.weights, key_axis)
    if v.sizes != {_VALUE_WIDTH if n == _WIDTH else n: size for n, size in k.sizes.items()}:
        raise NearMiss("the values do not have the shape of the keys")

    # XLA does not always cancel a transpose of the result against the one that follows.
    while result.value not in graph.outputs and (later := layout.step_on(result)):
        result = later

    free = [label for label in q.named if label not in (*k.named, GROUP)]
    # An axis that the scores merged with another does not count positions.
    whole = [n for n in free if q.sizes[n] == x.sizes[n]]
    causal = next(([n] for n in whole if _drop_causal(kinds, found, n, key_axis, x)), [])
    grids = [at for at, _ in (*found.biases, *found.masks)]
    grids += [dropped.mask] if dropped.mask else []
    extreme = [bias for bias in found.biases if not scores.is_mild(*bias)]
    if rounds and (extreme or (found.masks and found.fill != -math.inf)):
        raise NearMiss("exp(s - logsumexp(s)) gives every key weight 1 where all are masked")
    # With one query, the only axis that the keys lack may be that of grouped heads. It is all one.
    length = tuple(causal or sorted(free, key=q.sizes.__getitem__)[-1:])
    k, v, repeated = (k, v, None) if found.grouped else _without_copies(k, v, key_axis)
    if repeated:
        q, result = (layout.split(at, repeated[0], GROUP, repeated[1]) for at in (q, result))
    if grouped := found.grouped or repeated:
        grids = [layout.split(at, grouped[0], GROUP, grouped[1]) for at in grids]
    free = [label for label in q.named if label not in k.named]
    shared = [label for label in q.named if label in k.named and label != _WIDTH]
    after_length = bool(shared) and k.named.index(shared[-1]) > k.named.index(key_axis)
    # For a few queries, as in decoding, to transpose the keys would take longer than to attend.
    is_short = _FEW * math.prod(q.sizes[label] for label in length) <= k.sizes[key_axis]
    head = tuple(shared[-1:] if after_length or (len(shared) > 1 and not is_short) else ())
    batch = tuple(label for label in shared if label not in head)
    heads = (*head, *(label for label in free if label not in length))
    grid = (batch, heads, length, (key_axis,))
    fusion.fuse(
        graph,
        "attention",
        _attend,
        [
            (q, (batch, length, heads, (_WIDTH,))),
            (k, (batch, (key_axis,), head, (_WIDTH,))),
            (v, (batch, (key_axis,), head, (_VALUE_WIDTH,))),
            *((at, grid) for at in grids),
        ],
        (result, (batch, length, heads, (_VALUE_WIDTH,))),
        scale=found.scale,
        is_causal=bool(causal),
        factors=tuple(factor for _, factor in found.biases),
        shows=tuple(shows for _, shows in found.masks),
        fill=found.fill if found.fill and (causal or found.masks) else -math.inf,
        competes=bool(extreme and (causal or found.masks)),
        cap=found.cap,
        keeps=dropped.keeps if dropped.mask else None,
        boost=dropped.boost,
    )


def _leads_to_product(nodes: Sequence[Node], depth: int) -> bool:
    if any(node.op == "dot_general" for node in nodes):
        return True
    users = [user for node in nodes[:8] for value in node.outputs for user in value.users]
    return depth > 0 and _leads_to_product(users, depth - 1)


def _queries_and_keys(found: Scores, key_axis: int) -> tuple[AxisView, AxisView]:
    dot = found.product.value.node
    assert dot
    fusion.check_product(dot)
    views, contracted = fusion.factors(dot, found.product.labels, _WIDTH)
    if contracted != [_WIDTH]:
        raise NearMiss("queries and keys are not contracted over one axis")
    q, k = views if key_axis in views[1].labels else views[::-1]
    if key_axis in q.labels or not set(k.named).issubset([*q.named, key_axis]):
        raise NearMiss("the softmax does not run along the only axis that the keys have alone")
    return _source(q, found), _source(k, found)


def _source(at: AxisView, found: Scores | None = None) -> AxisView:
    """The operand as it lies in memory. Constant factors move into the scale."""
    earlier = layout.peel(at)
    if len(earlier.named) != len(at.named):
        return at
    scaled = scores.unscale(earlier) if found else None
    if not found or not scaled or scaled[0].labels != earlier.labels:
        return earlier
    found.scale *= scaled[1]
    return _source(scaled[0], found)


def _without_copies(
    k: AxisView, v: AxisView, key_axis: int
) -> tuple[AxisView, AxisView, tuple[int, int] | None]:
    """The keys and values before both were copied for each query head of a group.

    If that was by a repeat, also the label of the heads, and the size of a group.
    """
    own_k, own_v = layout.peel(k), layout.peel(v)
    lost = set(k.named).difference(own_k.named)
    if lost != set(v.named).difference(own_v.named) or lost & {key_axis, _WIDTH}:
        return k, v, None
    keys, values = layout.unrepeated(own_k), layout.unrepeated(own_v)
    if keys and values and keys[1:] == values[1:] and keys[1] not in (key_axis, _WIDTH):
        return keys[0], values[0], keys[1:]
    return own_k, own_v, None


def _values(dot: Node, weights: AxisView, key_axis: int) -> tuple[AxisView, AxisView]:
    """The values and the result, with the scores' labels."""
    fusion.check_product(dot)
    side = dot.inputs.index(weights.value)
    contracted, values = dot.params["dimension_numbers"][0], dot.inputs[1 - side]
    if len(layout.own_axes(weights.value).named) != len(weights.named):
        raise NearMiss("the attention weights are broadcast")
    summed = {axis: weights.labels[k] for k, axis in zip(contracted[side], contracted[1 - side])}
    if set(summed.values()) - {None} != {key_axis}:
        raise NearMiss("the product with the values does not run along the softmax's axis")
    pairs = [(pair[side], pair[1 - side]) for pair in fusion.product_axes(dot)]
    labels = [_VALUE_WIDTH if mine is None else weights.labels[mine] for mine, _ in pairs]
    axes = summed | {theirs: label for (_, theirs), label in zip(pairs, labels)}
    v = layout.view(values, [axes[axis] for axis in range(len(values.shape))])
    if v.labels.count(_VALUE_WIDTH) != 1:
        raise NearMiss("the values do not have one axis of their own")
    return _source(v), layout.view(dot.outputs[0], labels)


def _drop_causal(
    kinds: MaskKinds, found: Scores, query_axis: int, key_axis: int, x: AxisView
) -> bool:
    """Removes the constant masks and biases that show everything, or just the lower triangle."""
    axes, sizes, causal = [query_axis, key_axis], x.sizes, False

    def kind(at: AxisView, shows: bool | float) -> str | None:
        key = (at, repr(shows), query_axis, key_axis)
        if key not in kinds:
            kinds[key] = _classify(at, shows, axes, [sizes[k] for k in axes])
        return kinds[key]

    for mask in list(found.masks):
        if mask[0].value.is_constant and (what := kind(*mask)):
            found.masks.remove(mask)
            causal |= what == "causal"
    # An additive mask differs from the kernel's where another bias or mask hides the whole row.
    if len(found.biases) == 1 and not found.masks and found.biases[0][0].value.is_constant:
        what = kind(*found.biases[0])
        found.biases, causal = [] if what else found.biases, causal or what == "causal"
    return causal


def _classify(at: AxisView, shows: bool | float, axes: list[int], shape: list[int]) -> str | None:
    """`shows` is the value that shows for a mask, and the factor for a bias."""
    array, labels = scores.compact(at)
    if isinstance(shows, bool):
        array = array if shows else ~array
    else:
        hidden = array[array != 0]
        if hidden.size and not (shows > 0 and scores.hides(float(hidden.max()) * shows, at.value)):
            return None
        array = array == 0
    if array.all():
        return "all"
    if not set(axes).issubset(labels):
        return None
    array = np.moveaxis(array, [labels.index(axis) for axis in axes], (-2, -1))
    return "causal" if (array == np.tri(shape[0], shape[1], dtype=bool)).all() else None


def _attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *grids: jax.Array,
    dtype: DTypeLike,
    scale: float,
    is_causal: bool,
    factors: Sequence[float],
    shows: Sequence[bool],
    fill: float,
    competes: bool,
    cap: float | None,
    keeps: bool | None,
    boost: float,
) -> jax.Array:
    """`grids` are the biases, the masks, and then dropout's mask unless `keeps` is None.

    `competes` says that a bias may take a score as low as a mask does.
    """
    keep = None if keeps is None else grids[-1] if keeps else ~grids[-1]
    common = reduce(jnp.promote_types, (q.dtype, k.dtype, v.dtype, dtype))
    wide = jnp.promote_types(common, jnp.float32)
    biases = [b.astype(wide) if f == 1 else b.astype(wide) * f for b, f in zip(grids, factors)]
    masks = [mask if show else ~mask for mask, show in zip(grids[len(factors) :], shows)]
    bias = reduce(jnp.add, biases) if biases else None
    mask = reduce(jnp.logical_and, masks) if masks else None
    q, k, v = (x.astype(common) for x in (q, k, v))
    length = q.shape[1]

    def kernel(q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array | None) -> jax.Array:
        return dot_product_attention(
            q,
            k,
            v,
            bias,
            mask,
            scale=scale,
            is_causal=is_causal,
            soft_cap=cap,
            dropout_mask=keep,
            dropout_rate=1 - 1 / boost,
        )

    if competes and not math.isclose(fill, _KERNEL_FILL, rel_tol=1e-6):
        # A query whose bias sinks all that the mask shows also attends to what the mask hides, and
        # how much depends on the fill. That is rare, and is left to the formula.
        blind = _blind(bias, masks, length, is_causal, max(fill, _KERNEL_FILL) / 2)
        if masks and fill > -math.inf:
            blind &= ~_blind(None, masks, length, is_causal)
        formula = partial(_formula, mask=mask, scale=scale, is_causal=is_causal, fill=fill)
        formula = partial(formula, cap=cap, keep=keep, boost=boost)
        return lax.cond(_any(blind), jax.checkpoint(formula), kernel, q, k, v, bias)
    out = kernel(q, k, v, bias)
    # The softmax of a row of -inf is NaN, which callers test for. The kernel gives a mean.
    if competes:  # The row is -inf throughout only if it has no masked key.
        blind = _blind(bias, [], length, False)
        blind &= True if mask is None else mask.all(3)
        blind &= jnp.arange(length)[None, None] >= (k.shape[1] - 1 if is_causal else 0)
    elif (biases or masks) and fill == -math.inf:
        blind = _blind(bias, masks, length, is_causal)
    else:
        return out
    if keep is not None:  # `where` makes zeros of NaN too, which is how models mend such a row.
        blind &= keep.any(3)
    return out * jnp.where(blind, jnp.nan, 1).astype(common).swapaxes(1, 2)[..., None]


def _formula(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    bias: jax.Array,
    *,
    mask: jax.Array | None,
    scale: float,
    is_causal: bool,
    fill: float,
    cap: float | None,
    keep: jax.Array | None,
    boost: float,
) -> jax.Array:
    """By blocks of queries, since XLA sets memory aside even for a branch that never runs."""

    def attend(position: jax.Array) -> jax.Array:
        def row(grid: jax.Array) -> jax.Array:
            return grid[:, :, jnp.minimum(position, grid.shape[2] - 1)]

        query = q[:, position].reshape(len(q), k.shape[2], -1, k.shape[3])
        s = jnp.einsum("bhgd,bshd->bhgs", query, k, preferred_element_type=bias.dtype)
        z = s.reshape(len(q), -1, k.shape[1]) * scale
        z = (cap * jnp.tanh(z / cap) if cap else z) + row(bias)
        z = z if mask is None else jnp.where(row(mask), z, fill)
        if is_causal:
            z = jnp.where(lax.broadcasted_iota("int32", z.shape, 2) <= position, z, fill)
        weights = jax.nn.softmax(z) * (1 if keep is None else row(keep).astype(z.dtype) * boost)
        weights = weights.astype(v.dtype).reshape(s.shape)
        return jnp.einsum("bhgs,bshd->bhgd", weights, v).reshape(len(q), *q.shape[2:])

    positions = jnp.arange(q.shape[1], dtype="int32")
    return lax.map(jax.checkpoint(attend), positions, batch_size=_BLOCK).swapaxes(0, 1)


@custom_vmap
def _any(flags: jax.Array) -> jax.Array:
    """One answer for a whole vmap too, under which a cond would otherwise run both branches."""
    return flags.any()


_any.def_vmap(lambda _size, _mapped, flags: (_any(flags), False))


def _blind(
    bias: jax.Array | None,
    masks: list[jax.Array],
    length: int,
    is_causal: bool,
    floor: float = -math.inf,
) -> jax.Array:
    """Which queries see no key whose bias is above `floor`, by batch, head and position."""

    def seen(keys: slice) -> jax.Array:
        finite = [] if bias is None else [~(bias[..., keys] <= floor)]
        return reduce(jnp.logical_and, [mask[..., keys] for mask in masks] + finite)

    def search() -> jax.Array:
        shown = seen(slice(None))
        keys, never = lax.broadcasted_iota("int32", shown.shape, 3), 2**31 - 1
        first = jnp.where(shown, keys, never).min(3)
        last = lax.broadcasted_iota("int32", shape, 2) if is_causal else never - 1
        return jnp.broadcast_to(first > last, shape)

    # A search of a whole bias takes as long as the kernel, and mostly the first key is in sight.
    sees_first = seen(slice(1))[..., 0]
    shape = (*sees_first.shape[:2], length)
    return lax.cond(sees_first.all(), lambda: jnp.broadcast_to(~sees_first, shape), search)
