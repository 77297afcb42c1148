PYTHON ?= python3.14
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --python .venv --constraint constraints.txt

.PHONY: demo test

demo: .venv/core-installed
	$(BIN)/whyrl demo

test: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2 --dist loadfile

.venv/core-installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(INSTALL) --editable .
	touch $@

.venv/dev-installed: .venv/core-installed tests/requirements-no-deps.txt
	$(INSTALL) --compile-bytecode --editable ".[dev]"
	$(INSTALL) --no-deps --requirement tests/requirements-no-deps.txt
	touch $@
