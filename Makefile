PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXTRAS ?= test
LOWEST ?= .venv-lowest
# Not part of the project: see docs/speed.md for what these folders hold.
YARDSTICK ?= ../shared/yardstick
DATA ?= ../shared/data

.PHONY: demo test test-lowest test-install lint bench gpu studies

demo: $(VENV)/installed-$(EXTRAS)
	$(BIN)/python studies/demo.py

# Two processes with a thread pool each would fight over the cores.
test: $(VENV)/installed-$(EXTRAS)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile

# uv compiles nothing when it installs, so without this every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

# With the oldest libraries that pyproject.toml allows. TESTS chooses among the tests, and is all of them by default.
test-lowest: $(LOWEST)/installed
	OMP_NUM_THREADS=1 $(LOWEST)/bin/python -m pytest -q -n 2 --dist loadfile $(TESTS)

test-install: $(LOWEST)/installed
	.ci/install $(LOWEST)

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

# This takes PyPI's torch, which on Linux is the CUDA build that users have: 3 GB, which uv unpacks much faster than pip.
$(LOWEST)/installed: pyproject.toml
	test -d $(LOWEST) || $(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/pip install -q uv
	grep -oE '"[a-z][][a-z0-9-]*>=[0-9.]+' pyproject.toml | sed -E 's/"//; s/(\[.*\])?>=/==/' > $(LOWEST)/floors.txt
	$(LOWEST)/bin/uv pip install -q --python $(LOWEST)/bin/python --constraints $(LOWEST)/floors.txt -e ".[ci]"
	touch $@
