PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-slow lint bench gallery gpu-check

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

test: $(VENV)/installed-dev
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/installed-dev
	$(PYTEST) -m slow

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# OpenVINO is a peer, installed without its telemetry package.
bench: $(VENV)/installed-dev
	$(BIN)/pip install -q --no-deps openvino
	$(BIN)/graph-ops bench $(addprefix --group ,cnn wide family image training shapes ranks chains) --json | $(BIN)/python benchmarks/chart.py docs/speedup.png

gallery: $(VENV)/installed-dev
	$(BIN)/python examples/gallery.py --output docs

gpu-check: $(VENV)/installed-dev
	$(BIN)/python benchmarks/gpu_check.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: setup.cfg setup.py | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

# The newest release of a peer may have no wheel for Arm.
$(VENV)/installed-dev: setup.cfg setup.py | $(BIN)/python
	$(BIN)/pip install -q --prefer-binary -e '.[dev]'
	touch $@
