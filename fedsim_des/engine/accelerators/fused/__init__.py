"""Chains of known layers, with gradients written by hand, for many jobs in each array operation."""
