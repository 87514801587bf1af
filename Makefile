PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
# On all cores, where pip would use one. Some packages ship files that do not compile.
COMPILE := $(BIN)/python -m compileall -qq -j 0 $(VENV)/lib > /dev/null 2>&1 || true

PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(PYTEST_ARGS)

.PHONY: demo test test-all lint

demo: $(VENV)/.installed
	if $(BIN)/python -c 'from trtcmp._core.compiler.targets import gpu_needs_classic as needs; raise SystemExit(not needs())'; \
		then $(INSTALL) --editable '.[tensorrt]'; fi
	$(BIN)/trtcmp build google/ddpm-cifar10-32 --scheduler ddim --num-inference-steps 20 \
		--calibration-size 4 --out engines/cifar
	$(BIN)/trtcmp compare engines/cifar --samples 8 --out runs/cifar

test: $(VENV)/.installed-dev
	$(PYTEST) -m 'not slow'

test-all: test
	$(PYTEST) -m slow

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	$(COMPILE)
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	$(COMPILE)
	touch $@ $(VENV)/.installed
