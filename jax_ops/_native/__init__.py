"""Ops whose kernels run through the bridge."""
