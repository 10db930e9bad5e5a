import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compilation():
    """The arrays here are tiny, so XLA's optimiser would take most of the time."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
