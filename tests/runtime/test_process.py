"""Compiling and running leave the user's process alone."""

import contextlib

import psutil
import pytest
from helpers import python

PRELUDE = """
import os, signal, sys, threading, numpy, graph_ops
from graph_ops import compiler
def pool(kernel=2):
    return graph_ops.max_pool1d(numpy.float32([[1, 5, 3, 2]]), kernel).tolist()
"""


@pytest.fixture
def script(tmp_path):
    def run(text):
        (tmp_path / "script.py").write_text(PRELUDE + text)
        result = python("-X", "dev", "script.py", cwd=tmp_path, GRAPH_OPS_CACHE=str(tmp_path / "cache"))
        assert result.stderr == ""
        return result.stdout

    return run


@pytest.mark.slow
def test_the_first_calls_change_no_setting(script, tmp_path):
    (tmp_path / "schedules.py").write_text("MINE = 'mine'\n")
    printed = script("""
import contextlib, io, resource, schedules
class Sum(graph_ops.Reducer):
    def identity(self, dtype): return 0
    def combine(self, a, b): return a + b
def settings():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return sys.getrecursionlimit(), resource.getrlimit(resource.RLIMIT_STACK), handlers, {**os.environ}, [*sys.path]
before = settings()
with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
    results = pool(), graph_ops.pool(numpy.float32([[1, 2]]), Sum(), [2]).tolist()
print(*results, settings() == before, {"hidet", "torch"} & set(sys.modules), schedules.MINE)
with open(f"/proc/{compiler._channels[0].server.process.pid}/maps") as libraries:
    assert "libtorch" not in libraries.read()
""")
    assert printed == "[[5.0, 3.0]] [[3.0]] True set() mine\n"


@pytest.mark.slow
def test_a_call_works_after_ctrl_c_at_any_point_of_the_first(script):
    printed = script(
        """
for delay in (0.001, 0.02, 0.1, 0.3, 0.6, 1.0, 1.5):
    timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
    try:
        timer.start()
        assert pool() == [[5, 3]]
        timer.join()
    except KeyboardInterrupt:
        pass
print(pool(), pool(4))
""".replace("for delay", "import warnings; warnings.simplefilter('ignore', ResourceWarning)\nfor delay")
    )
    assert printed == "[[5.0, 3.0]] [[5.0]]\n"


@pytest.mark.slow
def test_a_killed_compiler_restarts_and_a_forked_child_gets_its_own(script):
    printed = script("""
pool()
compiler._channels[0].server.process.kill()
compiler._channels[0].server.process.wait()
print(pool(3), flush=True)
if not (child := os.fork()):
    print(pool(4), flush=True)
    sys.exit()
os.waitpid(child, 0)
print(pool(1))
""")
    assert printed == "[[5.0]]\n[[5.0]]\n[[1.0, 5.0, 3.0, 2.0]]\n"


ENDLESS = """
from hidet.ir import Task
from hidet.ir.compute import compute, reduce, tensor_input
from hidet.ir.expr import symbol_var
x = tensor_input("x", "float32", [symbol_var("n")])
n = x.shape[0]
y = compute("y", [{outputs}], lambda i: reduce([n, n, n], lambda a, b, c: x[a] * x[b] - x[c] * i, "max"))
task = graph_ops.compile_task(Task("endless", [x], [y]), "cpu")
convert = {convert}
task(convert(numpy.ones(2, "float32")))
def handler(*_):
    handler.calls += 1
    assert pool() == [[5, 3]]
    if handler.calls == 2:
        signal.setitimer(signal.ITIMER_REAL, 0)
        raise KeyboardInterrupt
handler.calls = 0
pool()
signal.signal(signal.SIGALRM, handler)
signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)
try:
    task(convert(numpy.ones(1 << 20, "float32")))
except KeyboardInterrupt:
    print("stopped", task(convert(numpy.float32([3, 1]))).tolist()[0])
"""


@pytest.mark.parametrize(
    ("outputs", "convert"), [(1, "numpy.asarray"), (9999, "numpy.asarray"), (9999, "__import__('torch').from_numpy")]
)
@pytest.mark.slow
def test_a_signal_stops_a_call_that_would_take_years(outputs, convert):
    """Its handler first returns, and itself pools."""
    assert python("-c", PRELUDE + ENDLESS.format(outputs=outputs, convert=convert)).stdout == "stopped 9.0\n"


@pytest.mark.slow
@pytest.mark.parametrize("call", ["pool()", "graph_ops.rolling(numpy.ma.ones(4), 'max', 3)"])
def test_a_fork_at_any_point_of_another_threads_first_call(call, script):
    printed = script(f"""
import time, warnings
warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads, from Python 3.12 on
(first := threading.Thread(target=lambda: {call})).start()
children = []
for delay in (0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 0.5):
    time.sleep(delay)
    if not (child := os.fork()):
        signal.alarm(120)
        {call}
        os._exit(pool() != [[5, 3]])
    children.append(child)
print([os.waitpid(child, 0)[1] for child in children])
first.join()
""")
    assert printed == f"{[0] * 8}\n"


RECURRING_SIZE = """
pool(), graph_ops.max_pool1d(numpy.ones((1, 40), "float32"), 2)
for _ in range(17):
    graph_ops.max_pool1d(numpy.ones((1, 50), "float32"), 2)
"""


@pytest.mark.slow
def test_a_process_pool_started_while_a_size_is_being_specialised(script):
    printed = script(f"""{RECURRING_SIZE}
import multiprocessing, warnings
warnings.simplefilter("ignore", DeprecationWarning)
with multiprocessing.get_context("fork").Pool(16) as workers:
    print(workers.map(pool, [2] * 16) == [[[5, 3]]] * 16)
""")
    assert printed == "True\n"


@pytest.mark.slow
def test_exit_does_not_wait_for_a_background_build(script, tmp_path, monkeypatch):
    """The background's g++ is one that never ends."""
    monkeypatch.delenv("CXX", raising=False)
    (tmp_path / "g++").write_text(f"#!/bin/sh\necho $$ > '{tmp_path}/started'\nexec sleep 10000")
    (tmp_path / "g++").chmod(0o700)
    script(f"""
import time
pool(), *(graph_ops.max_pool1d(numpy.ones((1, size), "float32"), 2) for size in (40, 50))
os.environ["PATH"] = os.getcwd() + os.pathsep + os.environ["PATH"]{RECURRING_SIZE}
deadline = time.monotonic() + 60
while not (os.path.exists("started") and os.path.getsize("started")):
    assert time.monotonic() < deadline, "no background build began"
    time.sleep(0.05)
""")
    with contextlib.suppress(psutil.NoSuchProcess):
        compiler = psutil.Process(int((tmp_path / "started").read_text()))
        assert compiler.status() == psutil.STATUS_ZOMBIE or compiler.wait(60) is None
