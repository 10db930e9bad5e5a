# Every target works on a fresh clone: it installs what it needs into VENV, at the versions in locks/.
PYTHON ?= python3
VENV ?= .venv
# More requirements, which overrule the locks: PINS=jax==0.11.2
PINS ?=

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
PYTEST := PATH="$$PATH:$(abspath $(BIN))" $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist loadfile
BRIDGE_FILES := pyproject.toml CMakeLists.txt $(shell find xla_ffi/bridge xla_ffi/include)
OLDEST_JAXLIB := $(shell grep -o 'jaxlib==[0-9.]*' pyproject.toml)
CXX_FILES = $(shell git ls-files '*.h' '*.cc' '*.cu' '*.cuh')

.PHONY: fit digits test test-slow test-gpu test-setup lint docs bench locks
.NOTPARALLEL:

fit: $(VENV)/example.installed $(VENV)/bridge.installed
	$(BIN)/python examples/fit_el_nino.py

digits: $(VENV)/digits.installed $(VENV)/bridge.installed
	$(BIN)/python examples/train_digits.py

test: test-setup
	$(PYTEST) -m "not slow and not extended"

test-slow: test-setup $(VENV)/recipes.installed
	$(PYTEST) -m "slow or extended"

# The cache is the one that tests/conftest.py names.
test-setup: $(VENV)/test.installed $(VENV)/bridge.installed
	JAX_OPS_CACHE_DIR="$${JAX_OPS_CACHE_DIR:-build/test-cache}" $(BIN)/python -m jax_ops prepare

# Downloads nothing: it needs PYTHON to have JAX with CUDA, and what pyproject.toml builds and tests with.
test-gpu:
	bash .ci/gpu $(PYTHON) $(STAGES)

lint: $(VENV)/test.installed $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/docs.installed $(VENV)/bridge.installed
	$(BIN)/python -m sphinx --quiet --fail-on-warning --fresh-env --jobs auto --conf-dir docs \
	  --doctree-dir build/doctrees . build/site
	cp build/site/README.html build/site/index.html
	@echo "Open build/site/index.html in a browser."

# The peers are not locked, since the right build of PyTorch depends on the machine.
# A suite runs on the newest JAX if it imports there, and else on the locked one.
SUITES ?= $(filter-out __init__,$(basename $(notdir $(wildcard benchmarks/suites/*.py))))
bench: $(VENV)/digits.installed $(VENV)/bridge.installed $(VENV)/newest-jax
	$(INSTALL_BRIDGE) ".[bench]" $(or $(PINS),--constraint locks/digits.txt)
	for suite in $(SUITES); do \
	  export PYTHONPATH=$(VENV)/newest-jax; \
	  $(BIN)/python -c "import benchmarks.suites.$$suite" 2>/dev/null || unset PYTHONPATH; \
	  $(BIN)/python -m benchmarks $$suite $(BENCH_OPTIONS) || exit; \
	done

# One file serves every Python from 3.11 on. The other sets agree with the tests' set.
LOCK := $(BIN)/uv pip compile pyproject.toml --quiet --universal --python-version 3.11 --upgrade \
  --no-header --no-annotate --group build
locks: | $(VENV)/pyvenv.cfg
	$(PIP) install --upgrade uv
	$(LOCK) --extra test --constraint locks/limits.in --output-file locks/test.txt
	$(LOCK) --extra lint --constraint locks/test.txt --output-file locks/lint.txt
	$(LOCK) --group digits --constraint locks/test.txt --excludes locks/unused.in --output-file locks/digits.txt
	$(LOCK) --group example --constraint locks/test.txt --output-file locks/example.txt
	$(LOCK) --group docs --constraint locks/test.txt --excludes locks/unused.in --output-file locks/docs.txt
	$(LOCK) --group recipes --constraint locks/test.txt --excludes locks/unused.in --output-file locks/recipes.txt

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jax-ops needs Python 3.11 or later. Name one, as in: make PYTHON=python3.13")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; false; }

# Compiling every module would take longer than the install, so Python keeps those that it imports.
unexport PYTHONDONTWRITEBYTECODE
$(VENV)/%.installed: locks/%.txt | $(VENV)/pyvenv.cfg
	$(PIP) install --no-deps --no-compile --requirement $<
	$(if $(PINS),$(PIP) install $(PINS))
	touch $@

# The bridge is the only native code that a checkout installs: built-in ops compile on first use.
# Its build folder stays, so an edit compiles only what it touched.
INSTALL_BRIDGE := $(PIP) install --no-build-isolation --config-settings=build-dir=$(VENV)/bridge \
  --config-settings=cmake.define.XLA_INCLUDE_DIR="$(abspath $(VENV))/xla/jaxlib/include" --editable
$(VENV)/bridge.installed: $(BRIDGE_FILES) | $(VENV)/xla
	$(INSTALL_BRIDGE) . --no-deps
	touch $@

# XLA's FFI headers, from the oldest supported jaxlib. They are the same for every Python.
$(VENV)/xla: | $(VENV)/pyvenv.cfg
	$(PIP) download --no-deps --only-binary :all: --python-version 3.11 --dest $@.wheel $(OLDEST_JAXLIB)
	$(BIN)/python -c 'import sys, zipfile; z = zipfile.ZipFile(sys.argv[1]); z.extractall("$@", [n for n in z.namelist() if "/include/xla/" in n])' $@.wheel/*.whl
	rm -r $@.wheel

# With this folder on PYTHONPATH, the environment has the newest JAX that its Python can run.
$(VENV)/newest-jax: | $(VENV)/pyvenv.cfg
	$(PIP) install --no-deps --no-compile --target $@ jax jaxlib
