"""The rule for the ranks and modes of large windows: each thread slides a histogram of its own, as Huang proposed.

A block gives each element of its tile a bin. A byte is its own bin. Wider keys are first sorted within the tile. For a
rank, a bin is then a run of neighbours in that order, and a scan of its members finds the key. For a mode, each
key that repeats is a bin, and the histograms take 256 of them at a time.
"""
