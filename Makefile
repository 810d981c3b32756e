# Each target first makes .venv and installs what it needs, so any can be the first command.
SUPPORTED := import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))
PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11 \
	$$(uv python find --system '>=3.11,<3.14' 2>/dev/null) $(HOME)/.pyenv/versions/3.1[123]*/bin/python; \
	do "$$python" -c '$(SUPPORTED)' 2>/dev/null && echo "$$python" && break; done)
NO_PYTHON := headlab needs Python 3.11 to 3.13. Install one, or name it: make PYTHON=/path/to/python3.12
BIN := .venv/bin
PIP := $(BIN)/python -m pip
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist worksteal

.PHONY: train test test-slow lint bench gpu-check
.NOTPARALLEL:

train: .venv/installed
	$(BIN)/python train.py $(ARGS)

# The tests hide the GPU from themselves, but for `-m gpu`, which runs those that need one.
test: .venv/installed-dev
	$(PYTEST) $(ARGS)
	$(if $(ARGS),,$(if $(shell command -v nvidia-smi),$(PYTEST) -m gpu))

test-slow: .venv/installed-dev
	$(PYTEST) -m slow $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.speed $(ARGS)

gpu-check: .venv/installed-dev
	$(BIN)/python -m benchmarks.gpu $(ARGS)

# An install that was cut short can leave half a package, which pip would take for a whole one. So
# the next install overwrites it. .venv is made anew only if no pip can be made to run in it.
define install
@{ $(PIP) --version || { $(BIN)/python -m ensurepip && $(PIP) --version; }; } >/dev/null 2>&1 || { \
	"$(PYTHON)" -c '$(SUPPORTED)' 2>/dev/null || { echo "$(NO_PYTHON)" >&2; exit 1; }; \
	"$(PYTHON)" -m venv --clear .venv; }
@rm -f .venv/installed .venv/installed-dev && touch .venv/installing
$(PIP) install $(if $(wildcard .venv/installing),--ignore-installed )-r $<
@rm .venv/installing && touch .venv/installed $@
endef

.venv/installed: requirements.txt $(BIN)/python
	$(install)

.venv/installed-dev: requirements-dev.txt requirements.txt $(BIN)/python
	$(install)

# If it is missing, the install runs again.
$(BIN)/python:
