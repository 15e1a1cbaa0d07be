"""The CPU's rules for windows whose bounds are data."""
