# Each target installs what it needs into .venv, and does so again when pyproject.toml changes.

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable
BENCHMARKS := products attention pipelining compute_with kernels streams scaling

.PHONY: demo test lint bench

demo: .venv/has-plait
	$(BIN)/plait demo

test: lint
	$(BIN)/pytest -n 2

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For only a part of the race: make bench RACE="softmax map --only plait,numpy"
bench: .venv/has-bench
	$(BIN)/python benchmarks/race.py $(RACE)
	$(if $(RACE),,for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py || exit; done)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-plait: pyproject.toml | $(BIN)/pip
	$(INSTALL) .
	@touch $@

.venv/has-dev .venv/has-bench: .venv/has-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[$*]'
	@touch $@
