PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
SYSTEM_PACKAGES := pocl-opencl-icd oclgrind llvm-19
# The reference's products are small, and idle BLAS threads would spin on the other workers' cores.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

.PHONY: run test test-all lint test-tools system-packages arm-emulator

# A checked benchmark beside NumPy.
run: $(VENV)/.installed
	$(BIN)/gemmsmith bench

test: lint test-tools
	$(PYTEST)

# Also every case that is too slow to run for each change.
test-all: lint test-tools
	$(PYTEST) --exhaustive

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-tools: $(VENV)/.installed-dev system-packages arm-emulator

# Without these the OpenCL and llvm-mca tests are skipped, or fail where CI=true.
system-packages:
	@if command -v apt-get >/dev/null && ! dpkg -s $(SYSTEM_PACKAGES) >/dev/null 2>&1; then \
		$(SUDO) apt-get update -qq && \
		$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends $(SYSTEM_PACKAGES) \
		|| echo "Could not install $(SYSTEM_PACKAGES)."; \
	fi

# An Arm host runs the Arm tests itself. Elsewhere they are skipped without this, or fail where CI=true.
arm-emulator: $(if $(filter aarch64 arm64,$(shell uname -m)),,.tools/arm/python)

.tools/arm/python: tools/arm-emulator.sh pyproject.toml | $(BIN)/python
	@PYTHON=$(BIN)/python tools/arm-emulator.sh $(@D) || echo "Could not set up the Arm emulator."

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@ $(VENV)/.installed
