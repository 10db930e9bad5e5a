"""Compiles a JAX function of one item into a kernel's source. docs/compiler.md has the stages."""
