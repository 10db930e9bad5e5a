"""Every way to make an op."""
