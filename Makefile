VENV := .venv
PYTHON := $(VENV)/bin/python
# `make gpu` installs nothing: it uses a Python that already has JAX for CUDA.
GPU_PYTHON ?= python3

.PHONY: demo test lint docs static gpu

demo: $(VENV)/base
	$(PYTHON) -m examples.demo

test: $(VENV)/development
	$(PYTHON) -m pytest -q -n 2

lint: $(VENV)/development
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: $(VENV)/base
	$(PYTHON) -m tests.api_reference

static: $(VENV)/development
	$(PYTHON) -m benchmarks static

# Each part runs whether or not the other fails, and together they stay under 8 minutes.
gpu:
	$(GPU_PYTHON) -m tests.hardware; tests=$$?; \
	timeout 250 $(GPU_PYTHON) -m benchmarks --seconds 0.05 --limit 220 && exit $$tests

$(VENV)/base: pyproject.toml
	.ci/venv $(VENV) 3.12 -e .
	touch $@

$(VENV)/development: pyproject.toml
	.ci/venv $(VENV) 3.12 -e '.[test,lint,toolchain,flax,equinox,examples,peers]'
	touch $@
