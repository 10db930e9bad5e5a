"""Partitions a function's graph and hands the pieces to back ends. See docs/backends.md."""

from jax_ops.graph._backend import Backend, BackendError, Strategy, Subgraph
from jax_ops.graph._explanation import Explanation
from jax_ops.graph._graph import Graph
from jax_ops.graph._nodes import Node, Value
from jax_ops.graph._optimize import optimize_for
from jax_ops.graph._registry import register_backend

__all__ = [
    "Backend",
    "BackendError",
    "Explanation",
    "Graph",
    "Node",
    "Strategy",
    "Subgraph",
    "Value",
    "optimize_for",
    "register_backend",
]
