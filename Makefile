PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
SYSTEM_PACKAGES := pocl-opencl-icd oclgrind llvm-19
PIP_INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --editable
# Byte code is written for what is imported, which is a small part of what is installed.
unexport PYTHONDONTWRITEBYTECODE
# The reference's products are small, and idle BLAS threads would spin on the other workers' cores.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

.PHONY: run test test-all lint-and-tools lint test-tools system-packages arm-emulator windows-emulator

# A checked benchmark beside NumPy.
run: $(VENV)/.installed
	$(BIN)/gemmsmith bench

test: lint-and-tools
	$(PYTEST)

# Also every case that is too slow to run for each change, and other versions of Python and the packages.
test-all: lint-and-tools
	micromamba create --quiet --yes --prefix .tools/actionlint --channel conda-forge actionlint shellcheck
	.tools/actionlint/bin/actionlint -shellcheck .tools/actionlint/bin/shellcheck .github/workflows/*.yml
	$(PYTEST) --exhaustive
	tools/test-versions.sh lowest
	tools/test-versions.sh newest
	tools/test-versions.sh free-threaded

lint-and-tools:
	@$(MAKE) --no-print-directory --jobs 4 lint test-tools

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-tools: $(VENV)/.installed-dev system-packages arm-emulator windows-emulator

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

# The tests under Wine run where it and micromamba are installed. `make test-all` needs them.
HAS_WINE := $(and $(filter Linux-x86_64,$(shell uname -sm | tr ' ' -)),$(shell command -v wine),$(shell command -v micromamba))
windows-emulator: $(if $(HAS_WINE),.tools/windows/python)

.tools/windows/python: tools/windows-emulator.sh pyproject.toml | $(BIN)/python
	@PYTHON=$(BIN)/python tools/windows-emulator.sh $(@D) || echo "Could not set up Python under Wine."

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(PIP_INSTALL) .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(PIP_INSTALL) '.[dev]'
	touch $@ $(VENV)/.installed
