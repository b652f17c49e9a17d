# Each target sets up what it needs in a virtual environment inside this folder.
PYTHON ?= python3
VENV ?= .venv
MXNET ?= cpu
BIN := $(VENV)/bin

# Python byte-compiles only what gets imported, and keeps that for the next process.
INSTALL := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

CPP := $(wildcard cpp/*/*.* cpp/*/*/*.* tests/*.cpp benchmarks/*.cpp)
# Two single-threaded processes get through the tests sooner than one with two threads.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal
SET_UP_CU112 = $(MAKE) VENV=.venv-cu112 MXNET=cu112 .venv-cu112/with-cuda

.PHONY: demo test lint bench wheel test-wheel test-sanitizers test-exhaustive test-old-cpu test-onnx-avx2 test-cu112 clean compiled

demo: $(VENV)/with-examples
	$(BIN)/python examples/super_resolution.py --weight-bits 4 --act-bits 6
	$(BIN)/python examples/digits_symbolic.py

test: $(VENV)/with-test
	$(PYTEST)

lint: $(VENV)/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	PATH="$(BIN):$$PATH" cython-lint --max-line-length 100 mxops/_runtime/bridge.pyx
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/python tools/tidy.py $(filter %.cpp,$(CPP))

ifeq ($(filter --gpu,$(ARGS)),)
bench: $(VENV)/with-bench
	$(BIN)/python benchmarks/run.py $(ARGS)
else
bench:
	$(SET_UP_CU112)
	tools/with-cuda .venv-cu112 .venv-cu112/bin/python benchmarks/run.py $(ARGS)
endif

# MXNet brings libmxnet.so. With a second libgomp, two pools of threads would compete.
wheel: $(VENV)/with-wheel
	rm -rf dist build/wheel build/lib.*
	$(BIN)/pip wheel --quiet --no-build-isolation --no-deps --wheel-dir build/wheel .
	PATH="$(BIN):$$PATH" auditwheel repair --exclude libmxnet.so --exclude libgomp.so.1 \
		--wheel-dir dist build/wheel/*.whl

test-wheel: wheel $(VENV)/with-test
	WHEEL_PYTHON=$(PYTHON) $(BIN)/pytest -m wheel tests/test_wheel.py

test-sanitizers: $(VENV)/with-test
	$(PYTEST) -m sanitizers tests/test_sanitizers.py

test-exhaustive: $(VENV)/with-test
	$(BIN)/pytest -m exhaustive -s

# Needs qemu-user. The emulated processor has no AVX, so any such instruction is fatal.
test-old-cpu: $(VENV)/installed
	env -u OPENBLAS_CORETYPE qemu-x86_64 -cpu Nehalem $(BIN)/python -m mxops check

# Needs qemu-user too.
test-onnx-avx2: $(VENV)/with-test
	$(BIN)/pytest -m emulated tests/test_onnx_on_avx2.py

test-cu112: BIN := .venv-cu112/bin
test-cu112:
	$(SET_UP_CU112) .venv-cu112/with-test
	tools/with-cuda .venv-cu112 env $(PYTEST)

clean:
	rm -rf .venv .venv-cu112 build dist out mxops.egg-info mxops/_runtime/lib mxops/_runtime/*.so

$(BIN)/python:
	@$(PYTHON) -c 'import sys; (3, 9) <= sys.version_info < (3, 13) or sys.exit("mxops needs Python 3.9 to 3.12: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# mxops, up to date, with an extra. Its packages arrive while mxops compiles.
$(VENV)/with-%: $(VENV)/has-build FORCE
	@$(MAKE) --silent --jobs 2 compiled $(VENV)/has-$*
	@$(MAKE) --silent --old-file compiled $(VENV)/installed

FORCE:

# setup.py knows what is out of date.
compiled: $(VENV)/has-build
	$(BIN)/python setup.py --quiet build_ext --inplace

# In an environment of pip's own, MXNet's headers would have another path, and compile again.
$(VENV)/installed: pyproject.toml | compiled
	$(INSTALL) --no-build-isolation --no-deps --editable .
	touch $@

# A has- file marks a set of packages as installed.
$(VENV)/has-build: pyproject.toml | $(BIN)/python
	$(INSTALL) 'tomli; python_version < "3.11"'
	$(BIN)/python tools/requirements.py --build $(MXNET) > $@.txt
	$(INSTALL) --requirement $@.txt
	touch $@

$(VENV)/has-%: $(VENV)/has-build
	$(BIN)/python tools/requirements.py $* > $@.txt
	$(INSTALL) --requirement $@.txt
	touch $@

# mypy reads the packages that the tests use.
$(VENV)/has-lint: $(VENV)/has-test
