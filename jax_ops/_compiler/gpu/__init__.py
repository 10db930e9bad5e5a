"""Gives a nest the threads, blocks and memory of a GPU."""
