# Each target sets up what it needs in .venv, so a new machine needs only Python 3.11+ and make.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0

.PHONY: demo test test-heavy test-slow lint wheel-check benchmarks clean

demo: $(VENV)/.installed
	$(BIN)/torchlinear train sample -o runs/demo.safetensors --run-dir runs/demo
	$(BIN)/torchlinear evaluate runs/demo.safetensors sample
	echo "Maria Keller flew from Lisbon to Nairobi ." | $(BIN)/torchlinear tag runs/demo.safetensors
	@echo "To see the run: $(BIN)/tensorboard --logdir runs"

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m 'not slow and not heavy'

test-heavy: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m 'heavy and not slow'

test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest -q -m slow

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmarks: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks

# Builds the wheel and installs it in a new environment outside the checkout: first without torch, as
# docs/deployment.md says, to predict; then whole, to train.
wheel-check: $(VENV)/.installed
	set -e; folder=$$(mktemp -d); trap 'rm -rf "$$folder"' EXIT; \
	$(BIN)/pip wheel -q --no-deps -w "$$folder" .; cd "$$folder"; \
	$(abspath $(BIN))/torchlinear train sample -o shipped.safetensors; \
	$(abspath $(BIN))/python -m venv env; env/bin/pip install -q --no-compile --no-deps ./*.whl; \
	env/bin/$$(grep -m1 '^pip install numba' $(CURDIR)/docs/deployment.md) -q --no-compile; \
	env/bin/python $(CURDIR)/tests/runtime/without_torch.py shipped.safetensors; \
	env/bin/pip install -q --no-compile $(TORCH) ./*.whl; \
	env/bin/torchlinear train sample -o model.safetensors; \
	echo "Maria Keller flew to Lisbon ." | env/bin/torchlinear tag model.safetensors | grep B-PER

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q $(TORCH) -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install -q $(TORCH) -e '.[dev]'
	touch $@

clean:
	rm -rf $(VENV) dist .mypy_cache .pytest_cache .ruff_cache
