# Each target first makes .venv and installs what it needs, so any can be the first command.
SUPPORTED := import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))
PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11 \
	$$(uv python find --system '>=3.11,<3.14' 2>/dev/null) $(HOME)/.pyenv/versions/3.1[123]*/bin/python; \
	do "$$python" -c '$(SUPPORTED)' 2>/dev/null && echo "$$python" && break; done)
BIN := .venv/bin

.PHONY: train test test-slow lint bench gpu-check

train: .venv/installed
	$(BIN)/python train.py $(ARGS)

test: .venv/installed-dev
	$(BIN)/python -m pytest -q -n 2 $(ARGS)

test-slow: .venv/installed-dev
	$(BIN)/python -m pytest -q -n 2 -m slow $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.speed $(ARGS)

gpu-check: .venv/installed-dev
	$(BIN)/python -m benchmarks.gpu $(ARGS)

$(BIN)/python:
	@"$(PYTHON)" -c '$(SUPPORTED)' 2>/dev/null || { echo "headlab needs Python 3.11 to 3.13. Install one, or name it: make PYTHON=/path/to/python3.12" >&2; exit 1; }
	"$(PYTHON)" -m venv .venv

.venv/installed: requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install -r requirements.txt
	touch $@

.venv/installed-dev: requirements-dev.txt .venv/installed
	$(BIN)/python -m pip install -r requirements-dev.txt
	touch $@
