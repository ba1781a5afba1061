PYTHON ?= python3
BIN := .venv/bin
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
# The release that kvrelay is developed on. Any torch from 2.9 works.
TORCH ?= torch==2.13.0
# Most tests wait for other processes, so two cores take three workers.
WORKERS ?= 3
# Most of torch is never imported, and compiling all of it takes longer than compiling the rest on first use.
PIP_FLAGS ?= --no-compile
PYTEST_FLAGS ?=
INSTALL := $(BIN)/pip install --quiet $(PIP_FLAGS) "$(TORCH)"
# The tests start hundreds of processes, which would each compile the same modules again.
unexport PYTHONDONTWRITEBYTECODE

PYTEST := $(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup --no-loadscope-reorder

.PHONY: demo test test-unit lint format proto

demo: .venv/installed
	$(BIN)/kvrelay generate "The capital of France is" --model $(MODEL) --max-tokens 32 \
		--prompt-nodes 1 --decode-nodes 1 --split always

test: .venv/installed-dev .venv/installed-nixl .venv/wheels/fetched
	$(PYTEST) $(PYTEST_FLAGS)

test-unit: .venv/installed-dev
	$(PYTEST) $(PYTEST_FLAGS) tests/unit

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	PYTHON=$(PYTHON) scripts/check_proto.sh
	$(BIN)/python scripts/proto_contract.py

format: .venv/installed-dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

proto: .venv/installed
	PYTHON=$(PYTHON) scripts/generate_proto.sh
	$(BIN)/python scripts/proto_contract.py --record

.venv/installed: pyproject.toml
	@echo "Setting up .venv. The first time, this takes a few minutes."
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable ".[dev]"
	touch $@

# One of NIXL's two CUDA builds is enough for the CPU. Where it has no wheel, its tests are skipped.
.venv/installed-nixl: .venv/installed
	-$(BIN)/pip install --quiet --no-deps nixl==1.5.2 nixl-cu13==1.5.2 && touch $@

# The NPU tests read torch-npu's schemas from its wheel. Installed without CANN, it would break `import torch`.
.venv/wheels/fetched: .venv/installed
	-$(BIN)/pip download --quiet --no-deps --dest $(@D) torch-npu==2.13.0 && touch $@
