# `make digits` and `make test` work on a fresh clone. PINS may hold more requirements: jax==0.10.2
PYTHON ?= python3
VENV ?= .venv
PINS ?=

BIN := $(VENV)/bin
NATIVE := pyproject.toml CMakeLists.txt $(shell find cmake cuda xla_ffi -type f)
# The environment serves this machine alone. Without a GPU, one architecture shows that CUDA compiles.
ARCHS := $(if $(shell command -v nvidia-smi),,-Ccmake.define.CMAKE_CUDA_ARCHITECTURES=80)
INSTALL := $(BIN)/pip install --quiet -Ccmake.define.JAX_OPS_PORTABLE=OFF $(ARCHS) --editable
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist loadfile
CXX_FILES = $(shell git ls-files '*.h' '*.cc' '*.cu' '*.cuh')

.PHONY: digits test test-slow test-gpu lint bench

digits: $(VENV)/installed
	$(BIN)/python examples/train_digits.py

test: $(VENV)/installed
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/installed
	$(PYTEST) -m slow

lint: $(VENV)/installed
	$(BIN)/pip install --quiet ruff mypy clang-format
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/mypy

bench: $(VENV)/installed
	$(INSTALL) ".[bench]"
	$(BIN)/python -m benchmarks

# Downloads nothing: it needs PYTHON to have JAX with CUDA, and what pyproject.toml builds and tests with.
test-gpu:
	bash .ci/gpu $(PYTHON) $(STAGES)

$(VENV)/installed: $(NATIVE)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip
	$(INSTALL) ".[test]" $(PINS)
	touch $@
