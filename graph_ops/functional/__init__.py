"""The Python functions: argument checks, then dispatch by kind of array."""
