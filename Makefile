# Every target sets up what it needs, in a virtual environment of its own.
#
#   make train                   train the built-in model; ARGS="--steps 100" passes flags on
#   make test                    run the tests; ARGS="tests/test_train.py -x" passes arguments on
#   make test TORCH=2.11.0       the same on another release of torch, or on TORCH=newest
#   make bench                   time shardwise beside its peers; ARGS="llama --rounds 5" passes flags on
#   make test-gpu                parity, races and faults on NCCL; DEVICE=cpu tries the same code with no GPU
#   make bench-gpu               a model of a billion parameters beside FSDP2
#   make lint                    check style and types
#   make format                  fix what can be fixed automatically

PYTHON ?= python3
PINNED := 2.13.0
TORCH ?= $(PINNED)
VENV ?= $(if $(filter $(PINNED),$(TORCH)),.venv,.venv-$(TORCH))

BIN := $(VENV)/bin
REQUIREMENT := $(if $(filter newest,$(TORCH)),torch,torch==$(TORCH))

.PHONY: train test bench test-gpu bench-gpu lint format

train: $(VENV)/.core
	$(BIN)/shardwise train $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest $(ARGS)

bench: $(VENV)/.dev
	$(BIN)/python benchmarks/speed.py $(ARGS)

test-gpu: $(VENV)/.dev
	$(BIN)/python -m pytest tests/gpu $(ARGS)

bench-gpu: $(VENV)/.dev
	$(BIN)/python benchmarks/gpu.py $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

$(VENV)/.core: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("shardwise needs Python 3.11 or newer. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install "$(REQUIREMENT)" --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.core
	$(BIN)/python -m pip install "$(REQUIREMENT)" --editable ".[dev]"
	@touch $@
