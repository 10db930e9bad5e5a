"""Rebuilds in JAX an elementwise body that `jo::Sym` recorded as text."""
