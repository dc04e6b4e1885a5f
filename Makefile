# Each target does its own set-up, in $(VENV). All that it needs is Python 3.11+ and a C compiler.
PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
# Without the filter, setuptools explains editable installs each time.
EDITABLE := PYTHONWARNINGS=ignore $(PIP) install --no-build-isolation
PLUGINS := $(dir $(wildcard plugins/*/pyproject.toml))
BY_SYSTEM := $(wildcard ort_*/_system plugins/*/ort_*/_system.py)
C_FILES = $(shell git ls-files '*.c' '*.h' '*.cu' '*.cuh' '*.cpp' '*.hpp' | grep -v 'ortb\.h$$')
# Poisoned heaps turn a pointer that outlives its owner into a failure.
PYTEST := PYTHONMALLOC=debug MALLOC_PERTURB_=165 $(BIN)/python -m pytest -q -n auto

.PHONY: demo test test-all test-long test-windows lint bench build clean

demo: build
	@$(BIN)/python -m demo

test: build $(VENV)/test.installed
	$(PYTEST) -m "not full and not long" tests

# ONLY is an expression for pytest's -k.
test-all: build $(VENV)/everything.installed
	$(PYTEST) -m "not long" -k "$(ONLY)"

test-long: build $(VENV)/everything.installed
	$(PYTEST) -m long

# WINDOWS=--core runs fewer.
test-windows: $(VENV)/core.installed $(VENV)/cross.installed $(VENV)/test.installed
	$(BIN)/python -m tests.windows $(WINDOWS)

lint: build $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32 $(BY_SYSTEM)
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin $(BY_SYSTEM)
	PYTHONPATH=$(subst $() ,:,$(PLUGINS)) $(BIN)/lint-imports
	@$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/python -m ort_bridge.abi --check

bench: build $(VENV)/test.installed $(VENV)/cross.installed $(VENV)/models.installed
	$(BIN)/python -m tests.benchmarks $(BENCH)

# pip compiles a package's bytecode when it installs one, but not for an editable install.
build: $(VENV)/core.installed
	@$(BIN)/python setup.py --quiet build_ext --inplace
	@$(BIN)/python -m compileall -q ort_bridge ort_core plugins/*/ort_provider_*

clean:
	rm -rf $(VENV) build *.egg-info ort_bridge/*.so ort_core/interop/*.so plugins/cpu/ort_provider_cpu/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(PIP) install "pip>=25.1"

# Compiling first leaves objects in build/, which later builds reuse.
$(VENV)/core.installed: $(VENV)/build.installed
	$(BIN)/python setup.py --quiet build_ext --inplace
	$(EDITABLE) --editable .
	@touch $@

# No extra is installed: the vendors' libraries that tests need are listed in the groups.
$(VENV)/everything.installed: $(VENV)/core.installed $(VENV)/all.installed $(PLUGINS:=pyproject.toml)
	$(EDITABLE) --no-deps $(PLUGINS:%=--editable ./%)
	@touch $@

.PRECIOUS: $(VENV)/%.installed
$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(PIP) install --group $*
	@touch $@
