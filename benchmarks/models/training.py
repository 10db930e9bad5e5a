"""A jitted step of AdamW, as a contender."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax


class Trainer:
    """For `loss(params, *batch)`. If it `is_random`, the loss gets a new key last at each step."""

    def __init__(
        self,
        loss: Callable[..., jax.Array],
        params: Any,
        *batch: jax.typing.ArrayLike,
        rate: float,
        is_random: bool = False,
    ) -> None:
        optimizer = optax.adamw(rate)

        def step(state: Any, *batch: jax.Array) -> Any:
            params, moments, count = state
            keys = [jax.random.key(count)] if is_random else []
            value, gradients = jax.value_and_grad(loss)(params, *batch, *keys)
            updates, moments = optimizer.update(gradients, moments, params)
            return (optax.apply_updates(params, updates), moments, count + 1), value

        self._batch = jax.device_put(batch)
        self._state = jax.jit(lambda params: (params, optimizer.init(params), np.int32(0)))(params)
        lowered = jax.jit(step, donate_argnums=0).lower(self._state, *self._batch)
        start = time.perf_counter()
        self.compiled = lowered.compile()
        self.compile_seconds = time.perf_counter() - start

    def __call__(self) -> float:
        """Takes a step, and returns the loss before it."""
        self._state, loss = jax.block_until_ready(self.compiled(self._state, *self._batch))
        return float(loss)

    def check_against(self, other: "Trainer") -> float:
        """Takes a first step of both, which must have the same gradients. Returns the loss."""
        loss = other()
        np.testing.assert_allclose(self(), loss, rtol=1e-4)
        found, expected = (jax.tree.leaves(each._state[1][0].mu) for each in (self, other))
        # Some gradients, such as that of the keys' bias, are nothing but rounding.
        floor = 1e-6 * max(np.abs(moment).max() for moment in expected)
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_allclose(a, b, atol=1e-3 * np.abs(b).max() + floor)
        return loss
