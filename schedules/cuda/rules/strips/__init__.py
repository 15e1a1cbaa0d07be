"""The rule for weights, footprints and small medians: thread blocks that walk down strips of columns.

`loop.py` owns the strips, their loads and their stores, and runs any list of the passes in `passes.py`.
"""
