PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
DEMO := $(BIN)/deep-minmax experiment=scripts/demo.yaml
DEMO_LOG := runs/demo/pendulum-v0

.PHONY: demo test lint wheel-check

demo: $(VENV)/installed | $(DEMO_LOG)
	$(DEMO) dataset=$(DEMO_LOG) out=runs/demo/evaluation overwrite=true

test: $(VENV)/installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

wheel-check: $(VENV)/installed-dev
	PYTHON=$(BIN)/python scripts/check_wheel.sh

$(DEMO_LOG): | $(VENV)/installed
	$(DEMO) job=collect out=$@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

$(VENV)/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[dev]"
	touch $@ $(VENV)/installed
