PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint gpu

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[onnx,ray,dev]'
	touch $@

demo: install
	$(BIN)/flwr-sim run model.side=96 rounds=4

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu: install
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks.throughput cuda
