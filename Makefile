# Each target sets up what it needs in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN = .venv/bin

.PHONY: quickstart test test-quick lint benchmarks

quickstart: .venv/has-examples
	$(BIN)/python examples/quickstart.py

test: .venv/has-test
	$(BIN)/python -m pytest

test-quick: .venv/has-test
	$(BIN)/python -m pytest -m "not ray"

lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: .venv/has-examples
	$(BIN)/python -m benchmarks

.PRECIOUS: .venv/has-%
.venv/has-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[$*]"
	touch $@
