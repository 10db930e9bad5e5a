"""Puts a jaxpr in the form that suits a derivative, which JAX then takes."""
