"""The `graph-ops` command."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from graph_ops._schedules.instruction_sets import ARCHITECTURES, INSTRUCTION_SETS
from graph_ops.errors import GraphOpsError, importing_for, one_line
from graph_ops.runtime.targets import TARGETS


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _tolerance(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a finite number of at least 0")


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name or not all(size.strip().isdecimal() and int(size) < 2**62 for size in sizes.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=1,3,224,224")
    return name, tuple(map(int, sizes.split(",")))


def _add_model(parser: argparse.ArgumentParser, optional: bool = False, what: str = "an ONNX file") -> None:
    parser.add_argument("model", type=Path, nargs="?" if optional else None, metavar="MODEL", help=what)
    parser.add_argument(
        "--shape",
        type=_shape,
        action="append",
        default=[],
        metavar="NAME=1,3,224,224",
        help="fix a symbolic input's shape",
    )
    parser.add_argument(
        "--placement",
        choices=("ours", "fastest"),
        default="ours",
        help="who runs each pool (default: ours, but fastest for a cpu build)",
    )


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="graph-ops", description="A tensor compiler for pooling.")
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser("run", help="run a model")
    _add_model(run, what="an ONNX file, or a folder from `graph-ops build`")
    run.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="a .npy, .npz or .pb file; inputs not given are random",
    )
    run.add_argument("--output", type=Path, metavar="FILE.npz", help="save the outputs")
    run.add_argument("--target", choices=TARGETS, default="auto")
    run.add_argument("--threads", type=_positive)
    run.add_argument("--check", action="store_true", help="compare with the reference, and exit 1 on a mismatch")
    for name, kind in (("--rtol", "relative"), ("--atol", "absolute")):
        run.add_argument(name, type=_tolerance, help=f"the {kind} error that --check allows, in place of its estimate")

    emit = commands.add_parser("emit", help="write a model's kernels as source files with a C header")
    _add_model(emit)
    emit.add_argument("--target", choices=("cpu", "cuda"), required=True)
    emit.add_argument(
        "--arch",
        help=f"sm_75 or later (default sm_90); for cpu, {', '.join(INSTRUCTION_SETS)} (default: this CPU's baseline)",
    )
    emit.add_argument("--output", type=Path, required=True, metavar="DIR")
    emit.add_argument("--prefix", metavar="NAME", help="starts each file's and function's name (default: pool)")

    build = commands.add_parser("build", help="write a model and a library that stock ONNX Runtime loads")
    _add_model(build)
    build.set_defaults(placement=None)
    build.add_argument("--target", choices=("cpu", "cuda"), default="cpu")
    build.add_argument(
        "--arch",
        choices=[next(iter(each.levels)) for each in ARCHITECTURES.values()],
        help="the CPU that will load it (default: this machine's); for another, CXX must name a cross-compiler",
    )
    build.add_argument("--output", type=Path, required=True, metavar="DIR")

    explain = commands.add_parser("explain", help="show how each pooling node is compiled")
    _add_model(explain)
    explain.add_argument("--target", choices=TARGETS, default="cpu")

    bench = commands.add_parser("bench", help="time a model or the built-in workloads beside other engines")
    _add_model(bench, optional=True)
    bench.add_argument(
        "--group",
        action="append",
        choices=("cnn", "wide", "family", "image", "training", "shapes", "ranks", "chains", "ragged"),
        help="default: cnn and wide",
    )
    bench.add_argument("--only", metavar="TEXT", default="", help="the workloads whose names hold this")
    bench.add_argument("--mode", choices=("forward", "channels-last", "indices", "backward"), default="forward")
    bench.add_argument("--threads", type=_positive, default=2)
    bench.add_argument("--rounds", type=_positive, default=5)
    bench.add_argument("--json", action="store_true")

    conform = commands.add_parser("conform", help="test an ONNX engine's pooling")
    conform.add_argument(
        "--backend",
        required=True,
        metavar="NAME",
        help="cpu, cuda, cuda-sim, reference, onnxruntime, openvino, hidet, onnx.reference or module:attribute",
    )
    conform.add_argument("--cases", type=_positive, default=20, help="for each feature (default: 20)")
    conform.add_argument("--feature", action="append", help="test only this feature")
    conform.add_argument("--unsupported", action="append", default=[], metavar="FEATURE", help="skip this feature")
    conform.add_argument("--seed", type=int, default=0)
    conform.add_argument(
        "--timeout", type=_positive, default=120, metavar="SECONDS", help="for one case (default: 120)"
    )
    conform.add_argument("--output", type=Path, default=Path("conformance-failures"), metavar="DIR")

    cache = commands.add_parser("cache", help="show or clear the kernel cache")
    cache.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    cache.add_argument("--clear", action="store_true", help="the same as the action")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        with importing_for(arguments.command):
            return int(importlib.import_module(f"graph_ops.cli.{arguments.command}").main(arguments))
    except (GraphOpsError, OSError, MemoryError) as error:
        print(f"graph-ops: {one_line(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
