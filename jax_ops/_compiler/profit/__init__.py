"""Decides what is worth compiling."""
