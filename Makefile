MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
FLAGS ?=
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2

BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint requirements.lock

.PHONY: run test test-all test-clients lint lock

run: $(VENV)/.runtime
	$(BIN)/headrace serve $(MODEL) $(FLAGS)

test: lint
	$(BIN)/pytest -q -n $(WORKERS) -m "not slow"

test-all: lint test-clients $(VENV)/.ray
	$(BIN)/pytest -q -n $(WORKERS) --ignore tests/clients

# In one process of their own, so that they share a server and no other test sees the clients' packages.
test-clients: $(VENV)/.clients
	$(BIN)/pytest -q tests/clients

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins what the environment holds now. torch pins its own CUDA packages, which differ by platform.
lock: $(VENV)/.ray
	$(BIN)/pip freeze --exclude-editable | grep -viE '^(nvidia|cuda)[-_]' | sed 's/+.*//' > requirements.lock

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml requirements.lock | $(BIN)/pip
	@echo "Installing into $(VENV). The first time, torch takes a few minutes."
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.test: $(VENV)/.runtime
	$(INSTALL) --editable ".[test]"
	@touch $@

# Only slow tests start Ray. The example also needs Ray Data.
$(VENV)/.ray: $(VENV)/.test
	$(INSTALL) --editable ".[ray]" "ray[data]"
	@touch $@

$(VENV)/.clients: tests/clients/requirements.txt | $(VENV)/.test
	rm -rf $(VENV)/clients
	$(INSTALL) --no-deps --target $(VENV)/clients --requirement $<
	@touch $@
