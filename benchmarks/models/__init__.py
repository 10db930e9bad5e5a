"""Published models in plain Flax, which know nothing of jax_ops."""
