# Each target sets up what it needs in $(VENV), from nothing but $(PYTHON).
PYTHON ?= python3
VENV ?= .venv
FILE ?= examples/running_mean.toml
BIN = $(VENV)/bin

.PHONY: run test lint bench

run: $(VENV)/.has-core
	$(BIN)/sgd-vce run $(FILE)

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks speed
	$(BIN)/python -m benchmarks scaling
	$(BIN)/python -m benchmarks theory

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.$(if $(filter core,$*),,[$*])'
	touch $@
