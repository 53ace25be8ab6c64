PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-huggingface lint

demo: $(VENV)/installed
	$(BIN)/fedsim-des run quickstart

test: $(VENV)/installed-dev
	$(BIN)/python -m pytest --quiet --numprocesses auto

# Compiling all of transformers would take longer than the tests.
test-huggingface: $(VENV)/installed-dev
	$(INSTALL) --no-compile --editable '.[huggingface]'
	$(BIN)/python -m pytest --quiet tests/problems/test_huggingface.py

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(INSTALL) --editable '.[dev]'
	touch $@

.PHONY: benchmark peers

benchmark: $(VENV)/installed
	$(BIN)/python -m benchmarks $(ARGS)

peers: .venv-pfl/installed .venv-fedjax/installed

.venv-%/installed: benchmarks/requirements/%.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	touch $@

.PHONY: testbed

testbed: $(VENV)/installed
	$(BIN)/python -m benchmarks.testbed $(or $(ARGS),compare)
