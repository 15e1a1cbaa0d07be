"""Windows that the data defines: spans of a coordinate, groups, calendar bins, segments, and everything so far.

A `RowQuery` holds what the user asked. `windows.py` turns it into bounds, after a container has looked up its names.
"""
