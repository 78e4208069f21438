# Most targets build .venv first if it is missing or pyproject.toml has changed.
PYTHON ?= python3
BIN := .venv/bin
VENV := .venv/.installed

.PHONY: install paper test test-fast lint lab test-gpu gpu

install: $(VENV)

$(VENV): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

paper: $(VENV)
	$(BIN)/kerjepa reproduce

lint: $(VENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# nbval is lax, and tests/notebooks/stored_outputs.py compares the outputs to a tolerance.
test: export OMP_NUM_THREADS = 1
test: lint
	$(BIN)/pytest -q -n 2 --dist loadfile
	$(BIN)/pytest -q -n 2 --dist loadfile --nbval-lax --nbval-current-env notebooks/*.ipynb

test-fast: export OMP_NUM_THREADS = 1
test-fast: lint
	$(BIN)/pytest -q -n 2 --dist loadfile -m 'not slow'

# A GPU machine often has its own torch and no network, so these two use .venv only if it is there.
GPU_PYTHON := $(if $(wildcard $(VENV)),$(BIN)/python,$(PYTHON))
MINUTES ?= 9
DATA ?= imagenette

test-gpu:
	$(GPU_PYTHON) -m pytest -q -m gpu $$(grep -rl --include='test_*.py' 'pytest[.]mark[.]gpu' tests)

gpu:
	$(GPU_PYTHON) -m sweeps.gpu_queue --minutes '$(MINUTES)' --data '$(DATA)'

# Lab serves the whole checkout, so that the notebooks' links to docs/ open.
lab: $(VENV)
	$(BIN)/jupyter lab --ServerApp.root_dir=. --LabApp.app_settings_dir=docs/lab \
		--LabApp.default_url=/lab/tree/notebooks/00_guide.ipynb $(if $(filter 0,$(shell id -u)),--allow-root)

include book.mk
