# Each target first makes the environment that it needs, so a fresh clone needs only Python and make.

PYTHON ?= python3
MODEL ?= zoo:resnet18
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check

.PHONY: demo check test lint bench matrix vector-engine

# Compile, check and time a model: make demo MODEL=model.onnx
demo: .venv/installed-demo | build
	$(BIN)/treadle compile "$(MODEL)" -o build/demo.trd
	$(BIN)/treadle check "$(MODEL)"
	$(BIN)/treadle run build/demo.trd --print-time

# What `check` leaves out, by a part of its path: files that take seconds to import, or that start
# with a search, a large product or a whole network.
SLOW := torch exports node_cases fuzz random tuning examples test_depth test_indices test_long \
	test_machines test_product_counts test_signals test_stage test_vector test_devices \
	gemm/test_kernels ve/test_legalize

# The first test of each other file, for an answer in a minute: make check ARGS="--sample 3"
check: .venv/installed-dev
	$(BIN)/ruff check .
	$(MAKE) test ARGS="--sample 1 $(SLOW:%=--ignore-glob='tests/*%*') $(ARGS)"

# ARGS goes to pytest: make test ARGS="tests/cli -x"
# Tests start many processes, which would each compile the source where Python writes no bytecode.
test: .venv/installed-dev
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# ARGS goes to the benchmark: make bench ARGS="--speed --models resnet18"
bench: .venv/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

# Every model for every GPU, with no GPU: make matrix ARGS="--models resnet18 --chips gfx906 sm_80"
matrix: .venv/installed-dev
	$(BIN)/python -m benchmarks.devices $(ARGS)

# Models for NEC's Vector Engine, in the simulator: make vector-engine ARGS="--models minilm"
vector-engine: .venv/installed-bench
	$(BIN)/python -m benchmarks.vector_engine $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "Treadle needs Python 3.11 or newer, but $(PYTHON) is: $$($(PYTHON) --version 2>&1)"; \
		echo "  Name another interpreter, as in: make $(MAKECMDGOALS) PYTHON=python3.12"; \
		exit 1; } >&2
	$(PYTHON) -m venv .venv

.venv/installed-demo: pyproject.toml | $(BIN)/pip
	$(PIP) install --quiet --editable ".[all]"
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(PIP) install --quiet --editable ".[dev]"
	@touch $@

# OpenVINO needs only NumPy. Its other dependency sends telemetry.
.venv/installed-bench: pyproject.toml | $(BIN)/pip
	$(PIP) install --quiet --editable ".[bench]"
	$(PIP) install --quiet --no-deps openvino
	@touch $@

build:
	@mkdir -p $@
