# Every target sets up what it needs. PYTHON picks the interpreter, and ARGS is passed on to
# pytest, the benchmark or the conformance runner: make test PYTHON=python3.12 ARGS="-k guards"

PYTHON ?= python3
VENV ?= .venv
VENV_PREFIX ?= .venv-
VERSIONS ?= 3.10 3.11 3.12 3.13 3.14
CONFORMANCE ?= ../shared/conformance/run.py

BIN := $(abspath $(VENV))/bin
TAG := $(shell $(PYTHON) -c "import sys; print(sys.implementation.cache_tag)")
INSTALLED := $(VENV)/installed-$(TAG)
BUILT := $(VENV)/built
CORE_SOURCES := setup.py $(wildcard $(addprefix sot/_core/*.,h pxd pxi pyx))
ASAN := build/asan
SUITES := build/suites

.PHONY: test build demo bench zoo zoo-suites saving script lint format conformance conformance-all test-all test-lowest soak asan test-install clean

test: build
	$(BIN)/python -m pytest $(ARGS)

build: $(BUILT)

$(VENV)/created-$(TAG):
	$(PYTHON) -m venv --clear $(VENV)
	touch $@

# An editable install also builds the core in place.
$(INSTALLED): $(VENV)/created-$(TAG) pyproject.toml
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[cpu,dev]"
	touch $@
	touch $(BUILT)

$(BUILT): $(CORE_SOURCES) $(INSTALLED)
	$(BIN)/python setup.py --quiet build_ext --inplace
	touch $@

demo: build
	$(BIN)/python -m bench.demo

bench: build
	$(BIN)/python -m bench $(ARGS)

# The suites are no dependencies of sot, and their pins are for Python 3.11.
zoo: zoo-suites
	PYTHONPATH=$(SUITES) $(BIN)/python -m bench.zoo $(ARGS)

zoo-suites: build $(SUITES)/installed

$(SUITES)/installed: bench/zoo/requirements.txt | $(INSTALLED)
	rm -rf $(SUITES)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --use-pep517 --no-deps \
		--no-compile --target $(SUITES) --requirement $<
	touch $@

saving: zoo-suites
	PYTHONPATH=$(SUITES) $(BIN)/python -m bench.saving $(ARGS)

script: zoo-suites
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --upgrade \
		--target build/script --requirement bench/script-requirements.txt
	PYTHONPATH=$(CURDIR):$(abspath $(SUITES)):$(abspath build/script) $(BIN)/python -m bench.script

test-paddle-%: build
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --upgrade \
		--target build/paddle-$* paddlepaddle==$*
	PYTHONPATH=$(abspath build/paddle-$*) $(BIN)/python -m pytest $(ARGS)

lint: build
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: build
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

conformance: build
	$(BIN)/python $(CONFORMANCE) $(ARGS)

conformance-all: build
	set -e; for executor in replay native static; do \
		SOT_EXECUTOR=$$executor $(BIN)/python $(CONFORMANCE) --ran-on $$executor $(ARGS); \
	done

test-all: $(addprefix test-on-,$(VERSIONS))

# The interpreter comes from PATH, or else from pyenv, or else from conda-forge. Paddle has no
# wheel for 3.14, so there only the tests that do without it run.
test-on-%:
	set -e; locate='import sys; print(sys.executable)'; \
	python=$$(python$* -c "$$locate" 2>/dev/null \
		|| PYENV_VERSION=$* pyenv exec python$* -c "$$locate" 2>/dev/null || true); \
	if test -z "$$python"; then \
		python=$(abspath build/python$*)/bin/python; \
		test -x $$python || micromamba create -qy -p $(abspath build/python$*) -c conda-forge python=$*; \
	fi; \
	$(MAKE) PYTHON=$$python VENV=$(VENV_PREFIX)$* test; \
	if test $* != 3.14 -a -f $(CONFORMANCE); then $(VENV_PREFIX)$*/bin/python $(CONFORMANCE); fi

# The oldest Python, with the lowest version of each dependency that pyproject.toml allows.
test-lowest: build
	mkdir -p build
	$(BIN)/python tests/lowest_versions.py > build/lowest-versions.txt
	PIP_CONSTRAINT=$(abspath build/lowest-versions.txt) \
		$(MAKE) VENV_PREFIX=.venv-lowest- ARGS="-p numpy_compatibility $(subst ",\",$(ARGS))" \
		test-on-$(firstword $(VERSIONS))

soak: build test-lowest
	SOT_SOAK=1 $(BIN)/python -m pytest $(ARGS)

# The C++ runtime is preloaded so that the sanitizer can intercept Paddle's exceptions. Paddle
# mixes its allocation functions, and CPython frees little at exit, so those two checks are off;
# leaks are left to the tests that count references.
asan: build
	CFLAGS="-fsanitize=address -fno-omit-frame-pointer" LDFLAGS=-fsanitize=address \
		$(BIN)/python setup.py --quiet build --build-base $(ASAN) --build-lib $(ASAN)/lib
	cd $(ASAN)/lib && PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0:alloc_dealloc_mismatch=0 \
		LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) libstdc++.so.6" \
		$(BIN)/python -m pytest --capture=sys -o pythonpath= $(CURDIR)/tests/_core $(ARGS)

test-install: build
	$(BIN)/python tests/check_install.py

clean:
	rm -rf .venv .venv-* build dist *.egg-info sot/_core/*.c sot/_core/*.so
