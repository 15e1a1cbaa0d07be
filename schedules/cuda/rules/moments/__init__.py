"""The rule for variances and covariances over a box, at a cost that does not grow with the window.

A *group* of neighbouring windows along an axis has a *core* of taps in common. With the core's mean as the pivot, van
Herk's two scans outwards from the core are plain sums of distances and of their products. Nothing is subtracted from a
sum, and the pivot is near each window's own mean, so float32 is enough. The axes are scanned one after another.
"""
