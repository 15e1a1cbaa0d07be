import gc
import importlib
import os
import sys
from collections import Counter

import hypothesis
import pytest

# Every example compiles a kernel, so there are few. GRAPH_OPS_TEST_EXAMPLES raises that for a long run.
hypothesis.settings.register_profile(
    "seeded",
    max_examples=int(os.environ.get("GRAPH_OPS_TEST_EXAMPLES", 8)),
    derandomize=True,
    deadline=None,
    database=None,
    phases=[hypothesis.Phase.generate],
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
gc.set_threshold(50_000)  # with hidet imported, kernels are generated here, among PyTorch's many objects


def pytest_configure(config):
    """Kernels are kept between runs. The space and the accent check that nothing mishandles such a path."""
    os.environ.setdefault("GRAPH_OPS_CACHE", str(config.rootpath / "build/test-cache/é t"))
    os.environ.setdefault("GRAPH_OPS_CACHE_MB", "2048")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """With an old PyTorch, the tests that compile a reducer whole get our refusal."""
    try:
        return (yield)
    except Exception as error:
        if "needs PyTorch 2.12.1" in str(error) and sys.modules["torch"].__version__ < "2.12.1":
            pytest.skip("this PyTorch cannot compile a reducer whole")
        raise


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed")
    if counts := Counter(value for report in reports for name, value in report.user_properties if name == "path"):
        terminalreporter.write_line(f"differential test: {counts.total()} calls; by path, {dict(counts)}")


@pytest.fixture(params=os.environ.get("GRAPH_OPS_TEST_TARGETS", "cpu,cuda-sim").split(","))
def target(request):
    return request.param


@pytest.fixture
def fresh_kernels(tmp_path, monkeypatch):
    """An empty cache, on disk and in memory. Returns the list of the specs built since."""
    from graph_ops.compiler import background
    from graph_ops.memo import forget
    from graph_ops.runtime import cpu

    background.finish()
    built, build = [], cpu.CpuKernel.build
    monkeypatch.setattr(cpu.CpuKernel, "build", lambda spec, *rest: built.append(spec) or build(spec, *rest))
    monkeypatch.setenv("GRAPH_OPS_CACHE", str(tmp_path / "cache é"))
    forget()
    yield built
    background.finish()
    forget()


@pytest.fixture(autouse=True)
def keep_denormals():
    """Loading one of hidet's own libraries turns flushing on, which would reach later tests."""
    yield
    if "torch" in sys.modules:
        sys.modules["torch"].set_flush_denormal(False)


@pytest.fixture
def allow_other_bits_on_arm(monkeypatch):
    """Call it in a case that uses the C library's functions, or adds two NaNs. Arm's values are still checked."""
    return lambda: monkeypatch.setattr("arm.assert_same_bits", lambda *_: None)


@pytest.fixture(autouse=True, scope="session")
def also_on_arm():
    """With GRAPH_OPS_TEST_ARM=1, every test checks the results of emulated Arm kernels."""
    with pytest.MonkeyPatch.context() as patch:
        if os.environ.get("GRAPH_OPS_TEST_ARM") == "1":
            importlib.import_module("arm").on_arm(patch)
        yield
