PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.16.0
PY := $(VENV)/bin/python
LOG := $(VENV)/build.log

.PHONY: demo test lint build gpu-check
.NOTPARALLEL:

demo: build
	$(PY) -m capsroute bench
	$(PY) -m capsroute train --data sample --epochs 2

test: $(VENV)/.dev build
	PATH="$(abspath $(VENV))/bin:$$PATH" OMP_WAIT_POLICY=passive \
		$(PY) -m pytest -n auto --maxprocesses 4 $(ARGS)

lint: $(VENV)/.dev build
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \
		| xargs $(VENV)/bin/clang-format --dry-run --Werror

# CUDA is compiled only for a visible GPU, unless CAPSROUTE_SKIP_CUDA=0 is given.
build: $(VENV)/.demo
	@echo "Compiling the kernels that have changed (the log is $(LOG))"
	@CAPSROUTE_SKIP_CUDA=$${CAPSROUTE_SKIP_CUDA:-auto} \
		$(PY) setup.py build_ext --inplace --build-temp $(VENV)/objects > $(LOG) 2>&1 \
		|| { cat $(LOG); exit 1; }
	@sed -n '/^capsroute: /p' $(LOG) | uniq

# With the Python that it finds, and no network.
gpu-check:
	$(PYTHON) -m scripts.gpu_check $(ARGS)

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(PY) -m pip install --quiet '$(TORCH)' 'setuptools>=77' ninja
	@touch $@

# With no compiler, pip installs just the command and the dependencies. The kernels are left to
# `build`, which compiles only what has changed.
$(VENV)/.demo $(VENV)/.dev: $(VENV)/.torch pyproject.toml
	@echo "Installing the dependencies"
	@CXX=none $(PY) -m pip install --quiet --no-build-isolation --editable '.$(EXTRAS)'
	@touch $@ $(VENV)/.demo
$(VENV)/.dev: EXTRAS := [test,lint]
