"""Emits arithmetic, loads and stores on vectors."""
