"""Kernels as traced from the tile language, and their lowering to loops."""
