PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
# One test compiles the GPU's kernels with it. It stays out of .venv, where torch and DeepSpeed would find it too.
TRITON := $(if $(filter Linux,$(shell uname)),build/triton)
# DeepSpeed looks for ninja there.
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test lint gpu-check gpu-rehearsal

demo: .venv/installed
	$(BIN)/python examples/demo.py

# The stand-in device runs the GPU tests and lit-ft's GPU benchmarks in pytest, so little of gpu-check is left to rehearse.
test: lint $(TRITON)
	$(BIN)/pytest -m "" --numprocesses 2 --dist loadgroup
	PYTEST_ADDOPTS="-k test_images" $(MAKE) gpu-rehearsal OPTIONS="--stages tests peft"

# These two install nothing, so that they run on a machine without a network: in .venv if there is one.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(OPTIONS)

gpu-rehearsal:
	$(PYTHON) benchmarks/gpu_check.py --rehearse $(OPTIONS)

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

build/triton: .venv/installed
	rm -rf $@
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps --no-compile --target $@ triton
