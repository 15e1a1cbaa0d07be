"""Reads a task's compute nodes: its stages, their windows, and the arithmetic before and after each."""
