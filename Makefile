PYTHON ?= python3
DEVICE ?= cpu
# TORCH=<version> runs a target on that torch, in an environment of its own.
VENV := .venv$(if $(TORCH),-$(TORCH))
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint $(VENV)/constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

.PHONY: demo test test-deep lint proofs bench

demo: $(VENV)/.demo
	$(BIN)/python -m examples.demo

test: $(VENV)/.dev
	$(PYTEST) -m "not exhaustive"

test-deep: $(VENV)/.dev
	$(PYTEST) --timeout 1800 -m exhaustive
	$(PYTEST) --timeout 1800 tests/properties --hypothesis-profile deep

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

proofs: $(VENV)/.dev
	$(BIN)/python -m proofs --page docs/proof.md

bench: $(VENV)/.bench
	INEQ_BENCH_DEVICE=$(DEVICE) $(BIN)/python -m benchmarks $(ONLY)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/constraints.txt: constraints.txt | $(BIN)/pip
	sed '$(if $(TORCH),s/^torch==.*/torch==$(TORCH)/)' $< > $@

$(VENV)/.demo: pyproject.toml $(VENV)/constraints.txt
	$(INSTALL) --editable . scikit-learn
	touch $@

$(VENV)/.dev: pyproject.toml $(VENV)/constraints.txt
	$(INSTALL) --editable ".[dev]"
	touch $@

# BackPACK asks for torchvision, which it does not use here and which must match torch's build.
$(VENV)/.bench: $(VENV)/.dev
	$(INSTALL) pytorch_optimizer einops unfoldNd
	$(INSTALL) --no-deps backpack-for-pytorch
	touch $@
