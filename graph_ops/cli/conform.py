"""`graph-ops conform`."""

from __future__ import annotations

import contextlib
import hashlib
from argparse import Namespace

from tabulate import tabulate
from tqdm import tqdm

from graph_ops.errors import ArgumentError
from graph_ops.testing.conformance import VERDICTS, check_feature, features_named
from graph_ops.testing.engines import IsolatedEngine
from graph_ops.testing.features import BY_NAME


def main(arguments: Namespace) -> int:
    chosen = features_named(arguments.feature or BY_NAME, "--feature")
    skipped = features_named(arguments.unsupported, "--unsupported")
    with contextlib.closing(IsolatedEngine(arguments.backend, arguments.timeout)) as engine:
        engine.start()
        skipped += features_named(engine.unsupported, "the backend's unsupported")
        features = [feature for feature in chosen if feature not in skipped]
        with tqdm(total=len(features) * arguments.cases, unit="case", leave=False) as progress:
            reports = [check_feature(engine, f, arguments.cases, arguments.seed, progress.update) for f in features]
    for disputed, title in ((False, "Settled by the ONNX text"), (True, "Where the text is silent or disputed")):
        group = [report for report in reports if bool(report.feature.dispute) == disputed]
        rows = [[report.feature.name, *(report.counts[verdict] for verdict in VERDICTS)] for report in group]
        if rows:
            print(f"{title}\n\n{tabulate(rows, ['feature', *VERDICTS], 'github')}\n")
        for report in (report for report in group if report.failures):
            first, note = report.failures[0], f" ({report.feature.dispute})" * disputed
            beyond = ", beyond the dispute" * (disputed and first.verdict == "wrong" and first.fails(report.feature))
            print(f"{report.feature.name}{note}\n  {first.case}\n  {first.verdict}{beyond}: {first.detail}\n")
    failures = [(report.feature, outcome) for report in reports for outcome in report.failures]
    for feature, outcome in failures:
        text = f"{outcome.case}\n{outcome.verdict}: {outcome.detail}\n"
        name = f"{feature.name.replace(' ', '-')}-{outcome.verdict}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
        outcome.case.save(arguments.output / name)
        (arguments.output / name / "failure.txt").write_text(text)
    if failures:
        print(f"{len(failures)} minimal failing cases are in {arguments.output}")
    if skipped:
        print(f"Declared unsupported: {', '.join(dict.fromkeys(feature.name for feature in skipped))}")
    if not any(report.counts["right"] or report.failures for report in reports):
        raise ArgumentError(f"backend {arguments.backend!r} ran no case, so it does not pass")
    return any(outcome.fails(feature) for feature, outcome in failures)
