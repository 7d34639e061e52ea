PYTHON ?= python3
TORCH ?= torch==2.13.0

BIN := .venv/bin
INSTALLED := .venv/.installed
HALTED_STATUS := 3

export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test lint bench

# The demo has a planted fault, so it succeeds only when traindbg halts it.
demo: $(INSTALLED)
	$(BIN)/traindbg run examples/digits.py; test $$? -eq $(HALTED_STATUS)

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python benchmarks/kernel.py
	$(BIN)/python benchmarks/memory.py

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install '$(TORCH)' --editable '.[dev]'
	touch $@
