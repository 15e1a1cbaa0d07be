"""Reverse-mode differentiation of a task whose stages are windows and elementwise work."""
