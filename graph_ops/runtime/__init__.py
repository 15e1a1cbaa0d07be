"""Builds, caches, loads and launches kernels."""
