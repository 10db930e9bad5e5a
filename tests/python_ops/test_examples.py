import jax
import numpy as np
import optax
import scipy.special
from support import assert_close, example, normal


def test_bessel_has_scipys_derivatives_in_both_modes():
    bessel_j, x = example("python_bessel").bessel_j, np.linspace(0, 9, 7, dtype=np.float32)
    function = lambda x: bessel_j(x, order=2)
    for n, derive in enumerate([jax.grad, jax.jacfwd, jax.grad], start=1):
        function = derive(function)
        assert_close(jax.jit(jax.vmap(function))(x), scipy.special.jvp(2, x, n))


def test_softmax_loss_matches_optax_under_scan_and_checkpoint():
    layer = example("python_softmax_loss").softmax_loss
    logits, labels = normal(2, 4, 5), np.array([0, 4, 2, 2], np.int32)
    smoothed = optax.smooth_labels(jax.nn.one_hot(labels, 5), 0.2)

    def total(loss):
        return jax.jit(jax.value_and_grad(lambda x: jax.lax.map(jax.checkpoint(loss), x).sum()))

    ours = total(lambda x: layer(x, labels, smoothing=0.2))
    assert_close(ours(logits), total(lambda x: optax.softmax_cross_entropy(x, smoothed))(logits))


def test_softmax_loss_trains_an_mlp_on_digits():
    assert example("python_softmax_loss").train(60) > 0.93
