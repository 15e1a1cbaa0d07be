"""`graph-ops cache`."""

from __future__ import annotations

from argparse import Namespace

from tqdm import tqdm

from graph_ops.runtime import cache


def main(arguments: Namespace) -> int:
    if arguments.clear or arguments.action == "clear":
        print(f"removed {len(cache.entries())} kernels")
        cache.clear()
    entries = cache.entries()
    used, limit = (tqdm.format_sizeof(n, "B", 1024) for n in (sum(e.size for e in entries), cache.limit_bytes()))
    print(f"{cache.folder()}: {len(entries)} kernels, {used} of {limit}")
    return 0
