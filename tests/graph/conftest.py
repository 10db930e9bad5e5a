import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compiles():
    """These tests compile hundreds of tiny programs, and LLVM would take most of their time."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
