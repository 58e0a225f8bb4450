# Targets that need packages make the environment $(VENV) first. The GPU targets use $(PYTHON) as it
# is, and install nothing.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
TRITON ?= triton==3.7.*
SHARDS ?= 8
DEVICE ?= cuda
REPORT ?= gpu-report
CUT_OFF ?= 520
BIN := $(VENV)/bin
unexport PYTHONDONTWRITEBYTECODE

.PHONY: doctor example test test-slow lint test-gpu gpu-report bench bench-verdicts bench-gpu matrix ops fuzz compare real-world

$(VENV)/.ready: setup.cfg setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)" "$(TRITON)" --editable ".[test,lint]"
	touch $@

$(VENV)/.models: $(VENV)/.ready
	$(BIN)/pip install --quiet --editable ".[models]"
	touch $@

doctor: $(VENV)/.ready
	$(BIN)/strideguard doctor

example: $(VENV)/.models
	$(BIN)/python examples/kept_crops.py

test: $(VENV)/.ready
	$(BIN)/python -m pytest -n 2 --dist worksteal -q

test-slow: $(VENV)/.models
	$(BIN)/python -m pytest -n 2 --dist worksteal -q -m "slow or long"

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-gpu:
	@$(PYTHON) -c "import sys, torch; sys.exit(not torch.cuda.is_available() and 'test-gpu: torch sees no CUDA device')"
	seq 0 $$(($(SHARDS) - 1)) | OMP_NUM_THREADS=2 xargs -P $(SHARDS) -I{} \
		$(PYTHON) -m pytest -q -p no:cacheprovider -m "" --device cuda --shard {}/$(SHARDS)

gpu-report:
	$(PYTHON) tools/gpu_report.py --device $(DEVICE) --out "$(REPORT)" --seconds $(CUT_OFF) $(PARTS)

bench: $(VENV)/.models
	status=0; for part in cost guard watch; do $(BIN)/python -m benchmarks.$$part || status=1; done; exit $$status

bench-verdicts: $(VENV)/.models
	$(BIN)/python -m benchmarks.verdicts --ablate

bench-gpu:
	$(PYTHON) -m benchmarks.cost --device cuda --offline --compiles 1 --builds 1 --seconds 12; \
		status=$$?; $(PYTHON) -m benchmarks.watch --device cuda --seconds 12 && exit $$status

matrix: $(VENV)/.ready
	$(BIN)/pip install --quiet uv
	$(BIN)/python tools/matrix.py $(MATRIX)

ops: $(VENV)/.ready
	$(BIN)/strideguard ops

fuzz: $(VENV)/.ready
	$(BIN)/strideguard fuzz --count 1000 --shrink patched $(FUZZ)

compare: $(VENV)/.ready
	$(BIN)/python -m benchmarks.compare

real-world: $(VENV)/.models
	$(BIN)/python -m benchmarks.real_world; status=$$?; $(BIN)/python -m benchmarks.trained && exit $$status
