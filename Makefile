# Each target installs what it needs into a virtual environment, once.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-slow test-benchmarks lint docs

demo: $(VENV)/examples.installed
	$(BIN)/python examples/fertility.py

test: $(VENV)/test.installed
	$(BIN)/python -m pytest --numprocesses auto --dist loadfile -m "not slow" $(ARGS) $(TESTS)

# The examples in the docs, and the papers' results at a small size.
test-slow: $(VENV)/test.installed
	$(BIN)/python -m pytest --numprocesses auto -m slow $(ARGS) $(TESTS)

test-benchmarks: $(VENV)/benchmarks.installed
	XLA_FLAGS=--xla_backend_optimization_level=0 $(BIN)/python benchmarks/tiny.py

docs: $(VENV)/docs.installed
	$(BIN)/mkdocs build

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "This needs Python 3.11 or newer: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable ".[$*]"
	touch $@
