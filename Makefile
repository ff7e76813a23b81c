PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXTRAS ?= test
# Not part of the project: see docs/speed.md for what these folders hold.
YARDSTICK ?= ../shared/yardstick
DATA ?= ../shared/data

.PHONY: demo test lint bench gpu studies

demo: $(VENV)/installed-$(EXTRAS)
	$(BIN)/python studies/demo.py

# Two processes with a thread pool each would fight over the cores.
test: $(VENV)/installed-$(EXTRAS)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: $(VENV)/installed-ci
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/installed-$(EXTRAS)
	@test -d $(YARDSTICK) || { echo "No yardstick at $(YARDSTICK). Run $(BIN)/python studies/benchmarks/against_optuna.py instead."; exit 2; }
	$(BIN)/python $(YARDSTICK)/compare.py tables --speedups 1 4 10 25 --seeds 3
	$(BIN)/python $(YARDSTICK)/compare.py deep --speedups 1 4 10 --seeds 3

gpu: $(VENV)/installed-ci
	$(BIN)/python studies/benchmarks/on_a_gpu.py $(YARDSTICK)

studies: $(VENV)/installed-$(EXTRAS)
	for study in studies/experiments/0*.py; do $(BIN)/python $$study $(DATA) || exit 1; done

# On Linux, PyPI's torch brings gigabytes of CUDA. Without an NVIDIA driver, take the CPU build where there is one:
# among pip's own sources, or else from PyTorch's index.
$(VENV)/installed-%: pyproject.toml
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -c "import torch" 2>/dev/null || command -v nvidia-smi >/dev/null || test "$$(uname)" != Linux \
		|| $(BIN)/pip install -q "torch==2.13.0+cpu" 2>/dev/null \
		|| $(BIN)/pip install -q "torch==2.13.0" --index-url https://download.pytorch.org/whl/cpu || true
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
