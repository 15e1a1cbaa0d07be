"""Delays `os.fork` during the few stretches of code in which a child process would deadlock.

A child has only the thread that forked. If another thread was importing a module, the child inherits that import's
lock, held for ever. If another was starting a process, the child inherits a pipe that the parent waits to see closed.
"""

from __future__ import annotations

# Three of these modules register fork handlers of their own, which must be in place before ours. Handlers run in
# reverse order, so theirs then take their locks only once ours is held, and none is added while a fork waits for ours.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading

import filelock  # noqa: F401

# Hold it briefly: a fork in any other thread waits for it.
postponed = threading.RLock()
os.register_at_fork(before=postponed.acquire, after_in_parent=postponed.release, after_in_child=postponed.release)
