"""The schema language: its model, and its one parser."""

from jax_ops._schema.model import NO_DEFAULT, Array, Attribute, DTypeSpec, Schema
from jax_ops._schema.parser import parse, parse_size
from jax_ops._schema.sizes import Size

__all__ = ["NO_DEFAULT", "Array", "Attribute", "DTypeSpec", "Schema", "Size", "parse", "parse_size"]
