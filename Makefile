MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# Only the default model has a default revision.
REVISION ?= $(if $(filter file,$(origin MODEL)),12fd25f77366fa6b3b4b768ec3050bf629380bac)
FLAGS ?=
PYTHON ?= python3
VENV ?= .venv
# For two cores. Some tests mostly wait, for a time-out or a process.
WORKERS ?= 3

BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint requirements.lock

# Each worker takes a run of neighbouring tests, so few fixtures are built twice, and steals more when it has none left.
# It has one thread, since torch's spin while another worker has their core.
PYTEST_ON_WORKERS := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n $(WORKERS) --dist worksteal \
	--ignore tests/clients --ignore tests/install
# The first target runs throughout, and the others one after another beside it.
OVERLAP := --no-print-directory --keep-going --jobs 2

.PHONY: run test test-all test-quick test-matrix test-soak test-clients test-install test-install-all lint lock

run: $(VENV)/.runtime
	$(BIN)/headrace serve $(MODEL) $(addprefix --revision ,$(REVISION)) $(FLAGS)

test: $(VENV)/.test
	@$(MAKE) $(OVERLAP) test-quick lint

test-all: $(VENV)/.ray $(VENV)/.clients
	@$(MAKE) $(OVERLAP) test-matrix lint test-clients test-install-all test-soak

test-quick: $(VENV)/.test
	$(PYTEST_ON_WORKERS) -m "not slow"

test-matrix: $(VENV)/.ray
	$(PYTEST_ON_WORKERS) --ignore tests/soak

# Apart from the matrix, where a worker might begin the long soak last.
test-soak: $(VENV)/.test
	$(BIN)/pytest -q tests/soak

# The wheel in a new environment, with no lock.
test-install: $(VENV)/.test
	$(BIN)/pytest -q tests/install -m "not slow"

test-install-all: $(VENV)/.test
	$(BIN)/pytest -q tests/install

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

# Of TRL the tests read only the chat templates that it carries.
$(VENV)/.test: $(VENV)/.runtime
	$(INSTALL) --editable ".[test]"
	$(INSTALL) --no-deps trl
	@touch $@

# Only slow tests start Ray. The example also needs Ray Data.
$(VENV)/.ray: $(VENV)/.test
	$(INSTALL) --editable ".[ray]" "ray[data]"
	@touch $@

$(VENV)/.clients: tests/clients/requirements.txt | $(VENV)/.test
	rm -rf $(VENV)/clients
	$(INSTALL) --no-deps --target $(VENV)/clients --requirement $<
	@touch $@
