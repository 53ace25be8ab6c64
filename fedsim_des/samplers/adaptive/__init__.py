"""Adaptive client sampling (Luo et al., INFOCOM 2022). `samplers.optimal` has its mathematics."""
