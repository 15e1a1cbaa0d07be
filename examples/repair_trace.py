"""Repairs a TorchScript file that fails to load with "undefined value pooling".

    python examples/repair_trace.py broken.pt repaired.pt

Some traces that release 3c9a809 saved hold a function outside any module, where `torch.jit.load` does not look. This
writes a copy in which the function is inside one.
"""

import argparse
import re
import zipfile
from pathlib import Path


def repair(broken: Path, repaired: Path) -> None:
    with zipfile.ZipFile(broken) as old, zipfile.ZipFile(repaired, "x") as new:
        for name in old.namelist():
            content = old.read(name)
            if name.endswith(".py"):
                content = re.sub(rb"(?<![.\w])(?<!def )pooling\(", b"__torch__.traced_sizes.pooling(", content)
            if not name.endswith(".debug_pkl"):  # its offsets into the source no longer hold
                new.writestr(name.replace("/code/.py", "/code/__torch__/traced_sizes.py"), content)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("broken", type=Path)
    parser.add_argument("repaired", type=Path)
    repair(**vars(parser.parse_args()))
