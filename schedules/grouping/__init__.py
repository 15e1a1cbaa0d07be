"""Puts neighbouring stages into groups that run a tile at a time, so that what passes between them stays on chip."""
