"""From a flow to a nest."""
