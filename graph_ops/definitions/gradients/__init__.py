"""Derivatives of any reducer, derived from its terms."""
