"""Lists a window's tilings, estimates their counts, and ranks them."""
