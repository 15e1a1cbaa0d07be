"""A pytest plug-in that keeps the suites short, since every case compiles a kernel.

The quick suite runs one case of each test, and the others are marked slow. Under `@pytest.mark.by_turns("target")`,
each case runs on one target, in rotation. The full product is kept for long runs, which set GRAPH_OPS_TEST_EXAMPLES.
"""

import os
from collections import defaultdict

import pytest


def passed_over(items, rotating):
    """Turns go by the sum of a case's places, so that every value of every other argument meets each choice."""
    places, cases = defaultdict(dict), defaultdict(list)
    for item in items:
        others = [(places[name], id(value)) for name, value in item.callspec.params.items() if name not in rotating]
        cases[tuple(seen.setdefault(value, len(seen)) for seen, value in others)].append(item)
    return [item for case, ways in cases.items() for item in ways if item is not ways[sum(case) % len(ways)]]


def take_turns(config, items):
    tests = defaultdict(list)
    for item in items:
        if mark := item.get_closest_marker("by_turns"):
            tests[item.function, mark.args].append(item)
    dropped = {item for (_, rotating), own in tests.items() for item in passed_over(own, rotating)}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if "GRAPH_OPS_TEST_EXAMPLES" not in os.environ:
        take_turns(config, items)
    cases = defaultdict(list)
    for item in (item for item in items if not item.get_closest_marker("slow")):
        cases[item.nodeid.partition("[")[0]].append(item)
    for number, own in enumerate(cases.values()):
        own.pop(-(number % 2))  # the first and the last take turns, so that both targets are met
        for item in own:
            item.add_marker(pytest.mark.slow)
