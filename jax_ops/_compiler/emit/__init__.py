"""Spells a vectorised nest as C++ or CUDA."""
