# Each target sets up what it needs in $(VENV), from nothing but $(PYTHON).
PYTHON ?= python3
VENV ?= .venv
OUT ?= replication
BIN = $(VENV)/bin
# There is a worker on each core already, and BLAS's spare threads would spin beside them.
PYTEST = OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal
# UV=uv installs with that program, which is quicker than pip.
INSTALL = $(if $(UV),$(UV) pip install --python $(BIN)/python,$(BIN)/python -m pip install) --quiet

# Without stored bytecode, every command that a test starts would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow test-all test-h100 test-minimum lint docs notebooks bench gpu-check

run: $(VENV)/.has-core
	$(BIN)/sgd-vce replicate --out $(OUT) $(ARGS)

test: $(VENV)/.has-test
	$(PYTEST) -m 'not slow and not h100'

# The test of the claims reuses what `make run` has left in $(OUT).
test-slow: $(VENV)/.has-test
	REPLICATION=$(OUT) $(PYTEST) -m 'slow and not h100'

test-all: test test-slow

# The CUDA plug-in gets an environment of its own, as JAX would load it in every process.
test-h100:
	$(MAKE) VENV=$(VENV)-h100 $(VENV)-h100/.has-h100
	JAX_PLATFORMS=cpu $(VENV)-h100/bin/python -m pytest -m h100 tests/test_h100.py

# The oldest dependencies that pyproject.toml allows. Some have wheels only for Python 3.11.
test-minimum: $(VENV)-minimum/.has-minimum
	OPENBLAS_NUM_THREADS=1 $(VENV)-minimum/bin/python -m pytest -m compat

$(VENV)-minimum/.has-minimum: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet uv
	$(@D)/bin/uv pip install --quiet --python $(@D) --resolution lowest-direct --editable '.[test]'
	touch $@

notebooks: $(VENV)/.has-notebooks
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute notebooks/*.ipynb

docs: $(VENV)/.has-docs
	NO_MKDOCS_2_WARNING=1 PATH="$(abspath $(BIN)):$$PATH" mkdocs build

# The linters get an environment of their own, as they hold NumPy back and the tests must not.
lint:
	$(MAKE) VENV=$(VENV)-lint $(VENV)-lint/.has-lint
	$(VENV)-lint/bin/ruff check .
	$(VENV)-lint/bin/ruff format --check .
	$(VENV)-lint/bin/mypy

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks speed
	$(BIN)/python -m benchmarks rows
	$(BIN)/python -m benchmarks learned
	$(BIN)/python -m benchmarks bootstrap
	$(BIN)/python -m benchmarks wide
	$(BIN)/python -m benchmarks host
	$(BIN)/python -m benchmarks scaling
	$(BIN)/python -m benchmarks instructions
	$(BIN)/python -m benchmarks theory
	$(BIN)/python -m benchmarks store
	$(BIN)/python -m benchmarks horizons
	$(BIN)/python -m benchmarks searches
	$(BIN)/python -m benchmarks sweeps
	$(BIN)/python -m benchmarks fit
	$(BIN)/python -m benchmarks coverage
	$(BIN)/python -m benchmarks methods

# A GPU machine may have no network, so this one first tries $(PYTHON) as it is.
gpu-check:
	@if $(PYTHON) -c 'import benchmarks.gpu_check' 2>/dev/null; then python='$(PYTHON)'; else \
	    $(MAKE) $(VENV)/.has-$(if $(shell command -v nvidia-smi),cuda,core) && python='$(BIN)/python'; \
	fi && "$$python" -m benchmarks.gpu_check $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable '.$(if $(filter core,$*),,[$*])'
	touch $@
