"""Whole descents of dense networks, compiled by Numba."""
