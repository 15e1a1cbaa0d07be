"""Checks and times the kernels on a GPU, in stages that each end within five minutes.

It runs from a checkout on PYTHONPATH. Each result is written as it arrives. Checks run in a worker process, which is
replaced after a failure, since a CUDA error spoils its process. Before anything is timed, several other processes build
every row's kernels at once, and fill the caches of graph_ops and of torch.compile.
"""

import argparse
import concurrent.futures
import contextlib
import multiprocessing
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
from cuda_images import images, ranks
from cuda_layers import benchmark_layers

ROOT = Path(__file__).parents[1]
STAGE_SECONDS = 280
CHECK_SECONDS = 90  # so that one that hangs leaves time for the rest
SUITES = (
    "functional",
    "arrays/test_ranks.py",
    "arrays/test_shapes.py",
    "arrays/test_weighted_moments.py",
    "differential/test_paths.py",
    "fusion",
    "onnx_frontend/test_conformance.py",
    "pytorch/test_functions.py",
    "schedules/test_cuda.py",
)
TIMINGS = ("input", "graph_ops", "tuned", "eager", "torch.compile", "copy", "% of copy", "digest")
MOST_BUILDERS = 12  # each holds a row's arrays on the card


@dataclass(frozen=True)
class Check:
    name: str
    function: str  # of gpu_measures.py, or "pytest"
    arguments: tuple = ()
    needs_card: bool = False


def stages(keywords):
    """Each one's columns and checks. Times are in microseconds; `gpu_timings.py` explains the digest."""
    layers = benchmark_layers()
    basics = (
        "every_type",
        "gradients",
        "streams_graphs_and_unaligned_views",
        "cupy_arrays",
        "weights_in_a_graph",
        "under_torch_compile",
    )
    found = {"basics": (["result"], [Check(name, name, needs_card=name in basics[2:5]) for name in basics])}
    for group in ("gpu", "training", "cnn", "wide"):
        for suffix in ("", "-half"):
            own = [layer for layer in layers if layer.group == group and layer.channels_last == bool(suffix)]
            found[group + suffix] = TIMINGS, [Check(layer.name, "layer_times", (layer,)) for layer in own]
    for name, calls in (("images", images()), ("ranks", ranks())):
        checks = [Check(image.name, "image_times", (image,)) for image in calls]
        found[name] = ("input", "graph_ops", "cupyx.scipy.ndimage", "copy", "% of copy", "digest"), checks
    small = [layer for layer in layers if layer.name in ("resnet_stem_max_batch1", "resnet_global_avg")]
    small.append(replace(small[0], name="the stem's training", trains=True))
    found["calls"] = ["graph_ops", "eager"], [Check(layer.name, "call_times", (layer,)) for layer in small]
    found["suite"] = (
        ["result"],
        [Check(path, "pytest", (path, "" if "differential" in path else keywords)) for path in SUITES],
    )
    sanitised = "schedules/test_definition_is_the_input.py", "cuda"  # it has a case for every rule
    found["sanitizer"] = (
        ["result"],
        [Check(tool, "pytest", (*sanitised, tool), True) for tool in ("memcheck", "racecheck")],
    )
    return found


def run_pytest(is_real, path, keywords, tool=None):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-rf",
        "--tb=short",
        "-m",
        "" if is_real else "not slow",
        "-k",
        keywords,
        f"tests/{path}",
    ]
    if tool:
        options = "--target-processes", "all", "--error-exitcode", "9", "--report-api-errors", "no"
        command = ["compute-sanitizer", "--tool", tool, *options, *command]
    environment = os.environ | {"GRAPH_OPS_TEST_TARGETS": "cuda" if is_real else "cuda-sim"}
    workers = ["-n", "auto", "--maxprocesses", "8"] * is_real
    result = subprocess.run([*command, *workers], cwd=ROOT, env=environment, capture_output=True, text=True)
    if result.returncode not in (0, 5):  # 5: the keywords chose nothing here
        print(result.stdout[-4000:], result.stderr[-2000:], file=sys.stderr)
        raise RuntimeError(
            "; ".join(re.findall(r"(?m)^(?:FAILED|ERROR) \S+", result.stdout)[:8]) or result.stdout[-200:]
        )
    return [re.findall(r"\d+ (?:passed|deselected).*", result.stdout)[-1]]


def perform(check, is_real, only_builds=False):
    if check.function == "pytest":
        return run_pytest(is_real, *check.arguments)
    import gpu_measures

    return getattr(gpu_measures, check.function)(gpu_measures.Place(is_real, only_builds), *check.arguments)


def build_in_parallel(checks, is_real, seconds):
    """Runs each row once, untimed. A row that fails here is reported when it is run again."""
    count = min(len(os.sched_getaffinity(0)), MOST_BUILDERS, len(checks))
    pool = concurrent.futures.ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))
    concurrent.futures.wait([pool.submit(perform, check, is_real, True) for check in checks], seconds)
    pool.shutdown(wait=False, cancel_futures=True)
    kill_children()


def kill_children():
    for worker in multiprocessing.active_children():
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in psutil.Process(worker.pid).children(recursive=True):
                process.kill()
        worker.kill()


class Worker:
    def __init__(self):
        self._pool = None

    def run(self, seconds, function, *arguments):
        self._pool = self._pool or concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._pool.submit(function, *arguments).result(seconds)
        except BaseException:
            self.stop()
            raise

    def stop(self):
        kill_children()
        self._pool = None


def card_name():
    import torch

    from graph_ops.runtime.cuda import devices

    return f"{devices.card(None).name}, with PyTorch {torch.__version__} on {torch.cuda.get_device_name()}"


def run_stage(checks, worker, is_real, seconds):
    """Gives each check's name, its cells, and whether it fell short."""
    deadline = time.monotonic() + seconds
    for check in checks:
        left = deadline - time.monotonic()
        if check.needs_card and not is_real:
            yield check.name, ["not run: it needs a GPU"], False
        elif left <= 0:
            yield check.name, ["NOT RUN: the stage's time is up; choose it with --only"], True
        else:
            limit = left if check.function == "pytest" else min(left, CHECK_SECONDS)
            try:
                yield check.name, worker.run(limit, perform, check, is_real), False
            except Exception as error:
                yield check.name, [f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[:600]}"], True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage", action="append", choices=list(stages("")), help="may be repeated; by default, all")
    parser.add_argument("--only", default="", help="the checks and layers whose names hold this")
    parser.add_argument("--tests", default="cuda", help="pytest's -k for the suite")
    parser.add_argument("--simulate", action="store_true", help="rehearse on the simulator, with no timings")
    parser.add_argument("--seconds", type=float, default=STAGE_SECONDS, help="for each stage")
    parser.add_argument("--output", type=Path, default=Path("build/gpu-check.md"), help="results are added to it")
    given, worker, failed = parser.parse_args(), Worker(), False
    try:
        title = "The simulator: nothing was timed" if given.simulate else worker.run(CHECK_SECONDS, card_name)
    except Exception as error:
        parser.exit(1, f"{error}\n--simulate rehearses the steps without a GPU\n")
    given.output.parent.mkdir(parents=True, exist_ok=True)

    def write(*cells):
        texts = [f"{cell:.1f}" if isinstance(cell, float) else cell.replace("|", "/") for cell in cells]
        line = f"| {' | '.join(texts)} |" if len(cells) > 1 else texts[0]
        print(line, flush=True)
        with given.output.open("a") as file:
            print(line, file=file)

    write(f"\n# {title}")
    chosen = {
        stage: (columns, [check for check in checks if given.only in check.name])
        for stage, (columns, checks) in stages(given.tests).items()
        if stage in (given.stage or [stage])
    }
    if timed := [check for _, checks in chosen.values() for check in checks if check.function.endswith("_times")]:
        worker.stop()
        build_in_parallel(timed, not given.simulate, given.seconds)
    for stage, (columns, checks) in chosen.items():
        if checks:
            write(f"\n## {stage}\n")
            write("check", *columns)
            write(*["---"] * (1 + len(columns)))
            for name, cells, fell_short in run_stage(checks, worker, not given.simulate, given.seconds):
                write(name, *cells)
                failed |= fell_short
    worker.stop()
    return failed


if __name__ == "__main__":
    sys.exit(main())
