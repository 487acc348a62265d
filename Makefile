PYTHON ?= python3
BIN = .venv/bin
# A file stays in one process, so that its tests share their fixtures.
PYTEST = $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: demo setup test test-slow lint

demo: setup
	$(BIN)/rbnas bench --grid paper_tables --profile demo

setup: .venv/installed

# torchattacks pins an old `requests` that it never imports, so it goes in without its dependencies.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev,slurm,optuna,tensorboard,hf,onnx]"
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --no-deps torchattacks
	touch $@

test: setup
	$(PYTEST)

test-slow: setup
	$(PYTEST) -m "slow and not slurm"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
