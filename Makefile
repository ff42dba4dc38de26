# Each target but gpu-report sets up .venv first. Pass Hydra overrides or pytest options as ARGS="...".
REPORT_PYTHON := $(or $(PYTHON),$(wildcard .venv/bin/python),python3)
PYTHON ?= python3
OUT ?= runs/gpu-report
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

unexport PYTHONDONTWRITEBYTECODE  # the tests start hundreds of processes

.PHONY: train test lint wheel gpu-report

train: .venv/installed
	PATH="$(CURDIR)/$(BIN):$$PATH" PYTHON=python launch/default.sh $(ARGS)

test: .venv/installed-test
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: .venv/installed-test
	rm -rf dist
	$(BIN)/python -m build --quiet

# It installs nothing, so that it needs no network.
gpu-report:
	$(REPORT_PYTHON) -m benchmarks.gpu_report $(ARGS) --out "$(OUT)" $(if $(PART),--parts $(PART))

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/installed-test: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[test]'
	touch $@ .venv/installed
