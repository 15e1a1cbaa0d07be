"""The top-level `schedules` folder, under a name that no module of a user's can collide with.

An installed copy has that folder's files here. In a checkout this points at it, as the stubs do for mypy.
"""

from pathlib import Path

__path__ = [str(Path(__file__).parents[2] / "schedules")]
