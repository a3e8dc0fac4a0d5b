PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
# DeepSpeed looks for ninja there.
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test lint gpu-check gpu-rehearsal

demo: .venv/installed
	$(BIN)/python examples/demo.py

# The stand-in device runs the GPU tests in pytest, so one of them is enough to rehearse the rest of gpu-check.
test: lint
	$(BIN)/pytest -m "" --numprocesses 2 --dist loadgroup
	PYTEST_ADDOPTS="-k test_images" $(MAKE) gpu-rehearsal

# These two install nothing, so that they run on a machine without a network: in .venv if there is one.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py

gpu-rehearsal:
	$(PYTHON) benchmarks/gpu_check.py --rehearse

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) ".[dev]"
	touch $@
