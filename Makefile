# Each target first makes .venv from requirements.txt, so any can be the first command.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test test-slow lint bench

train: .venv/installed
	$(BIN)/python train.py $(ARGS)

test: .venv/installed
	$(BIN)/python -m pytest -q -n 2 $(ARGS)

test-slow: .venv/installed
	$(BIN)/python -m pytest -q -n 2 -m slow $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed
	$(BIN)/python -m benchmarks.speed $(ARGS)

.venv/installed: requirements.txt
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 14) or sys.exit("headlab needs Python 3.11 to 3.13. Name one: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements.txt
	touch $@
