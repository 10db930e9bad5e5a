"""Passes from a flow to a flow that computes the same, and makes a faster kernel."""
