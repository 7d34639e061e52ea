PYTHON ?= python3
TORCH ?= torch==2.13.0
OLDEST_TORCH ?= torch==2.9.1
MINDSPORE ?= mindspore==2.10.0

BIN := .venv/bin
INSTALLED := .venv/.installed
DEMO_INSTALLED := .venv/.demo-installed
OLDEST := build/oldest-torch
WITH_MINDSPORE := build/mindspore
HAS_MINDSPORE_WHEEL := $(PYTHON) -c 'import sys; sys.exit(sys.version_info >= (3, 13))'
WEB_INSTALLED := web/node_modules/.installed
BUNDLE := src/traindbg/server/static
HALTED_STATUS := 3
BENCHMARKS ?= audit architectures long_run rivals launches kernel memory stacks check diff ranks incidents dumps lineage foreign live ui faults scale
# As an ordinary install does. Where Python may not write bytecode, each process would compile the source again.
COMPILE := $(BIN)/python -m compileall -q src
DEVICE ?= cuda
GPU_FIGURES ?= $(or $(OUT),build)/gpu-figures.json
QUICK := $(addprefix tests/,compare/test_metrics.py compare/test_written_runs.py compatibility conditions/test_check.py \
	endpoints formats lineage/test_masking.py lineage/test_runs.py report runtime settings store tensors test_patching.py \
	health/test_verdicts.py) \
	$(wildcard tests/diagnoses/test_rows*.py)
ADAPTER_CORE := $(addprefix tests/,test_torch_internals.py kernels/test_odd_tensors.py replay \
	$(addprefix capture/test_,blame.py halting.py harmless.py late_rows.py samples.py scaler.py steps.py))

export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo quick test test-torch test-slow test-oldest test-mindspore bench-mindspore lint web bench gpu-check

# The demo has a planted fault, so it succeeds only when traindbg halts it.
demo: $(DEMO_INSTALLED)
	$(BIN)/traindbg run examples/digits.py; test $$? -eq $(HALTED_STATUS)

quick: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 $(QUICK)

test: test-torch test-mindspore

test-torch: $(INSTALLED)
	@command -v "$${CHROMIUM:-chromium}" || command -v chromium-browser || command -v google-chrome || \
	echo "No Chromium: the browser tests will be skipped. Install it, or set CHROMIUM to its path."
	$(COMPILE)
	$(BIN)/pytest --numprocesses 2 -m "not slow"

test-slow: $(INSTALLED)
	$(COMPILE)
	$(BIN)/pytest --numprocesses 2 -m slow

# These two frameworks are installed without bytecode, so Python must be free to write that of the part that is used.
test-oldest: $(OLDEST)/.installed
	PYTHONDONTWRITEBYTECODE= $(OLDEST)/bin/pytest --numprocesses 2 $(ADAPTER_CORE)

test-mindspore:
	@if $(HAS_MINDSPORE_WHEEL); then $(MAKE) $(WITH_MINDSPORE)/.installed && \
	PYTHONDONTWRITEBYTECODE= $(WITH_MINDSPORE)/bin/pytest tests/mindspore_jobs; \
	else echo "MindSpore has no wheel for this Python: its tests are skipped."; fi

bench-mindspore: $(WITH_MINDSPORE)/.installed
	$(WITH_MINDSPORE)/bin/python benchmarks/mindspore_steps.py

lint: $(INSTALLED) $(WEB_INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports
	cd web && npm run --silent check && npm run --silent build -- --logLevel warn --outDir ../build/web
	@diff -rq build/web $(BUNDLE) || { echo "The bundle is stale: run 'make web'."; exit 1; }

# The bundle is committed, so that installing traindbg needs no Node.
web: $(INSTALLED) $(WEB_INSTALLED)
	$(BIN)/python tests/server/route_types.py
	cd web && npm run --silent build

# One missed target does not cost the other figures.
bench: $(INSTALLED)
	$(COMPILE)
	missed=0; for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py || missed=1; done; exit $$missed

# Installs nothing, as a borrowed GPU machine may have no network. A failed test does not cost the figures.
gpu-check: export PYTHONPATH := $(CURDIR)/src
gpu-check: export GPU_CHECK_DEVICE := $(DEVICE)
gpu-check:
	timeout 150 $(PYTHON) -m unittest discover --start-directory tests/cuda --verbose; tests=$$?; \
	timeout 420 $(PYTHON) benchmarks/gpu.py --device $(DEVICE) --out $(GPU_FIGURES) && exit $$tests

$(DEMO_INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install '$(TORCH)' scikit-learn --editable .
	touch $@

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install '$(TORCH)' --editable '.[dev]'
	touch $@ $(DEMO_INSTALLED)

$(OLDEST)/.installed: pyproject.toml
	test -x $(OLDEST)/bin/pip || $(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet --no-compile '$(OLDEST_TORCH)' pytest pytest-xdist hypothesis --editable .
	touch $@

$(WITH_MINDSPORE)/.installed: pyproject.toml
	test -x $(WITH_MINDSPORE)/bin/pip || $(PYTHON) -m venv $(WITH_MINDSPORE)
	$(WITH_MINDSPORE)/bin/python -m pip install --quiet --no-compile '$(MINDSPORE)' pytest pytest-xdist --editable '.[mindspore]'
	touch $@

$(WEB_INSTALLED): web/package-lock.json
	cd web && npm ci
	touch $@
