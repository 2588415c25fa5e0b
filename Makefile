# Each target installs what it needs into .venv, and does so again when pyproject.toml changes.

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable
BENCHMARKS := products attention pipelining compute_with kernels streams scaling growth compatibility models

# The two targets for a GPU install nothing. They run the source tree, in .venv if `make test` has filled that.
GPU_PYTHON ?= $(if $(wildcard .venv/has-dev),$(BIN)/python,$(PYTHON))
FROM_SOURCE := PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $(GPU_PYTHON)
REQUIRE_GPU := $(FROM_SOURCE) -c "import plait; plait.tensor(0, 'cuda')"

.PHONY: demo test lint bench test-gpu bench-gpu

demo: .venv/has-plait
	$(BIN)/plait demo

test: lint
	$(BIN)/pytest -n 2 --dist worksteal
	$(BIN)/pytest -n 2 --dist worksteal --target cuda-emu

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For only a part of the race: make bench RACE="softmax map --only plait,numpy"
bench: .venv/has-bench
	$(BIN)/python benchmarks/race.py $(RACE)
	$(if $(RACE),,$(BIN)/python benchmarks/race.py --suite awkward --no-first-calls)
	$(if $(RACE),,for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py || exit; done)

# For only a part: make test-gpu TESTS="-m gpu"
test-gpu:
	$(REQUIRE_GPU)
	$(FROM_SOURCE) -m pytest --target cuda $(TESTS)

# For only a part: make bench-gpu RACE="large half --only plait,torch"
bench-gpu:
	$(FROM_SOURCE) benchmarks/gpu.py $(RACE)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-plait: pyproject.toml | $(BIN)/pip
	$(INSTALL) .
	@touch $@

.venv/has-dev .venv/has-bench: .venv/has-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[$*]'
	@touch $@
