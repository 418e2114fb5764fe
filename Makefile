PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo quick test lint gpu wheels nvflare

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_OPTIONS) --editable '.[hf,onnx,ray,dev]'
	touch $@

demo: install
	$(BIN)/flwr-sim run model.side=96 rounds=4

quick: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not slow'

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

# For a machine without internet access that has this one's system, processor and Python version. EXTRAS=onnx adds one.
wheels:
	rm -rf build dist/wheels
	$(PYTHON) -m pip wheel --quiet --use-pep517 --wheel-dir dist/wheels '.$(if $(EXTRAS),[$(EXTRAS)])'
	cd dist/wheels && sha256sum *.whl > SHA256SUMS

# For benchmarks.race. It borrows PyTorch from .venv, so that both sides run the same build.
nvflare: install
	$(PYTHON) -m venv .venv-nvflare
	.venv-nvflare/bin/pip install --quiet nvflare==2.9.0
	echo $(CURDIR)/.venv/lib/*/site-packages > $$(echo .venv-nvflare/lib/*/site-packages)/cxrfed.pth
