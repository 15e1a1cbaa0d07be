"""Keeps `os.fork` out of the few stretches of code that a child process could not survive being copied from.

A child has only the thread that forked. If another was importing a module, the child inherits that import's lock,
held for ever. If another was starting a process, the child inherits a pipe whose closing the parent waits for.
"""

from __future__ import annotations

# Handlers run in the reverse order of their registration. These modules' handlers take locks that an import may need,
# so they must be registered first, and take their locks only once ours is held.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading

# Hold it briefly: a fork in any other thread waits for it.
postponed = threading.RLock()
os.register_at_fork(before=postponed.acquire, after_in_parent=postponed.release, after_in_child=postponed.release)
