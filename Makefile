PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
# One test compiles the GPU's kernels with it. It stays out of .venv, where torch and DeepSpeed would find it too.
TRITON := $(if $(filter Linux,$(shell uname)),build/triton)
# DeepSpeed looks for ninja there.
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test test-newest test-oldest lint gpu-check gpu-rehearsal

demo: .venv/installed
	$(BIN)/python examples/demo.py

# The stand-in device runs the GPU tests and lit-ft's GPU benchmarks in pytest, so little of gpu-check is left to rehearse.
test: lint $(TRITON)
	$(BIN)/pytest -m "" --numprocesses 2 --dist loadgroup
	PYTEST_ADDOPTS="-k test_images" $(MAKE) gpu-rehearsal OPTIONS="--stages tests peft"

# Each of these has a venv of its own in build/, and runs the quick tests. TESTS='-m ""' runs them all.
test-newest test-oldest: test-%: build/%.txt
	$(PYTHON) -m venv build/$*
	build/$*/bin/pip install --quiet uv
	build/$*/bin/uv pip install --quiet --python build/$* --upgrade --constraint $< --editable ".[dev]"
	PATH="$(CURDIR)/build/$*/bin:$$PATH" pytest --numprocesses 2 --dist loadgroup $(TESTS)

build/newest.txt:
	mkdir -p build && touch $@

# Pins each dependency at its lower bound.
build/oldest.txt: pyproject.toml
	mkdir -p build
	sed -n '/^dependencies/,/^dev/p' $< | grep -o '"[^"]*>=[0-9.]*' | sed 's/"//; s/\[.*\]//; s/>=/==/' > $@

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
