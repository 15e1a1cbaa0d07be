"""The CPU's one tile loop, and the rows and buffers that it hands to passes."""
