PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# cu12 or cu13 where nvidia-smi shows a card, by the newest CUDA that its driver supports.
GPU_EXTRA ?= $(shell nvidia-smi -L 2>/dev/null | grep -q GPU && \
	(nvidia-smi | grep -Eq 'CUDA (UMD )?Version: 12' && echo cu12 || echo cu13))
# Further requirements for the tests.
# On a GPU, the benchmarks' stock side needs numba to move CuPy arrays.
ALSO ?= $(if $(GPU_EXTRA),numba)

comma := ,
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
WITH_GPU := $(if $(GPU_EXTRA),$(comma)$(GPU_EXTRA))
# Without the plugin UCX listens on every interface, so give it only loopback where that is allowed.
ISOLATED := scripts/loopback-only
# A test on a cluster often waits, so it takes three processes to keep two cores busy.
JOBS ?= 3
PARALLEL := -m pytest -n $(JOBS) --dist loadfile --timeout 240
PYTEST := $(ISOLATED) $(BIN)/python $(PARALLEL)
STAND_IN := $(ISOLATED) $(BIN)/python -m tests.backends.stand_in

.PHONY: demo test test-slow test-all test-stand-in conformance calls lint
.PHONY: gpu-test gpu-check bench soak

demo: $(VENV)/.demo
	$(BIN)/dask devbuf demo --sample photo $(ARGS)

test: $(VENV)/.test
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/.test
	$(PYTEST) -m slow $(ARGS)

test-all: $(VENV)/.test
	$(PYTEST) $(ARGS)

# Each kernel costs a run of g++, so the property tests draw few examples.
test-stand-in: $(VENV)/.test
	DEVBUF_EXAMPLES=0.05 $(STAND_IN) $(PARALLEL) -m gpu $(ARGS)
	$(STAND_IN) --counting --device-size=80GiB -m pytest -n 2 --timeout 240 \
		tests/backends/test_calls_at_card_sizes.py

conformance: $(VENV)/.test
	$(ISOLATED) $(BIN)/python -m tests.conformance $(ARGS)

calls: $(VENV)/.test
	$(ISOLATED) $(BIN)/python -m tests.workflows

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu-test: $(VENV)/.test
	DEVBUF_REQUIRE=gpu,ucx $(ISOLATED) $(BIN)/python -m pytest -m gpu $(ARGS)

# With OFFLINE=1 it installs nothing, and uses the packages that $(PYTHON) has.
gpu-check: $(if $(OFFLINE),,$(VENV)/.test)
	$(ISOLATED) $(if $(OFFLINE),$(PYTHON),$(BIN)/python) -m benchmarks.gpu_check $(ARGS)

bench: $(VENV)/.bench
	$(ISOLATED) $(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/.test
	$(ISOLATED) $(BIN)/python -m benchmarks.soak $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable '.[demo$(WITH_GPU)]'
	touch $@

$(VENV)/.test: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable '.[test$(WITH_GPU)]' $(ALSO)
	touch $@

$(VENV)/.bench: $(VENV)/.test
	$(INSTALL) --editable '.[test,bench$(WITH_GPU)]'
	touch $@

$(VENV)/.lint: $(VENV)/.test
	$(INSTALL) ruff mypy import-linter
	touch $@
