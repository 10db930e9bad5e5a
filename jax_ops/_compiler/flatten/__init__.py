"""From a jaxpr to a flow."""
