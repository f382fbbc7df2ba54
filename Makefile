# Every target builds the environment it needs, from Python 3.11 or later and nothing else.

PYTHON ?= python3
# More requirements for the tests' environment, as in `make test PINS=torch==2.13.0`.
PINS ?=
# More arguments for `numbasht check`, pytest, Sphinx or `asv run`, as in `make demo ARGS=map.fits`.
ARGS ?=

DEMO := .venv-demo
DEV := .venv-dev
# A module that needs an optional library is skipped without it.
DOCTESTS := --doctest-modules --doctest-ignore-import-errors numbasht
ASV := $(CURDIR)/$(DEV)/bin/asv

# Prints cu12 or cu13 where there is an NVIDIA driver, and otherwise nothing.
EXTRA_FOR_DRIVER := -c 'from numbasht._devices.cuda import devices; print(devices.extra_for_driver() or "")'
# The tests compile the CUDA kernels even where there is no GPU, and then use cu13.
TEST_EXTRA = $(if $(filter Linux,$(shell uname -s)),[$(or $(shell $(DEV)/bin/python $(EXTRA_FOR_DRIVER)),cu13)])

.PHONY: demo test test-quick test-versions test-lowest test-newest test-windows test-aarch64 docs lint bench bench-check

demo: $(DEMO)/.installed
	$(DEMO)/bin/numbasht check $(ARGS)

test: $(DEV)/.installed-for-tests
	$(DEV)/bin/python -m pytest -n 2 $(DOCTESTS) tests $(ARGS)

# What takes seconds is left out: compiling, tracing, other processes, large sizes, and most of the emulator.
ONLY_QUICK := -k 'not (emulat or s2fft or jax or compile or test_accuracy or loose or flush) or test_program or test_jax_gradients'
QUICK := -q $(DOCTESTS) tests/test_architecture.py tests/stored/test_pickles.py \
	tests/arrays tests/geometry tests/grids tests/healpy tests/operators tests/runtime tests/sampling \
	tests/utils tests/test_planner.py tests/frameworks/test_so3_gradients.py $(ONLY_QUICK)

test-quick: $(DEV)/.installed-for-tests
	$(DEV)/bin/python -m pytest -n 2 $(QUICK) $(ARGS)

# The quick tests at both ends of the versions that the project allows, and on other platforms. These
# targets need micromamba, which fetches each Python from conda-forge.
test-versions: test-lowest test-newest

test-lowest: .venv-lowest/.installed
	.venv-lowest/bin/python -m pytest -n 2 $(QUICK) $(ARGS)

test-newest: .venv-newest/.installed
	.venv-newest/bin/python -m pytest -n 2 $(QUICK) $(ARGS)

# It needs Wine. Python must use its own C runtime, as Wine's lacks functions that NumPy calls. It cannot
# start if its output goes to a file, so the output passes through a pipe.
test-windows: SHELL := bash -o pipefail
test-windows: .venv-windows/.installed
	WINEPREFIX=$(CURDIR)/.venv-windows/wine WINEDEBUG=-all WINEDLLOVERRIDES='ucrtbase=n,b;mscoree,mshtml,winedbg.exe=' \
		wine .venv-windows/python.exe -m pytest $(QUICK) $(ARGS) </dev/null 2>&1 | cat

# It needs qemu-user-static, which does not reorder memory accesses as a real ARM does. Emulation is over
# ten times as slow, so this takes every docstring's example, and the quick tests of the kernels' stages.
test-aarch64: .venv-aarch64/.installed
	env -u OPENBLAS_CORETYPE .venv-aarch64/bin/emulated-python -m pytest -q $(DOCTESTS) \
		tests/stored/test_pickles.py tests/grids/test_points.py tests/operators/test_healpix.py \
		tests/operators/test_samplings.py $(ONLY_QUICK) $(ARGS)

# The pages link to files all over the repository, so its root is the source folder. Every page is read
# afresh, or a second build would miss the first one's warnings.
docs: $(DEV)/.installed-for-docs
	NUMBASHT_METHOD=cpu JAX_PLATFORMS=cpu $(DEV)/bin/python -m sphinx --fail-on-warning --fresh-env \
		--conf-dir docs --doctree-dir build/doctrees $(ARGS) . build/html

lint: $(DEV)/.installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy

bench: $(DEV)/.installed-for-tests
	$(ASV) machine --yes
	$(ASV) run --python=same --set-commit-hash "$$(git rev-parse HEAD)" $(ARGS)
	$(ASV) publish

# Each benchmark once, at its smallest size and on the CPU.
bench-check: $(DEV)/.installed-for-tests
	$(ASV) machine --yes >/dev/null
	$(ASV) check --python=same
	NUMBASHT_QUICK_BENCHMARKS=1 $(ASV) run --python=same --quick --show-stderr

# pip has dependency groups since 25.1.
$(DEMO)/.created $(DEV)/.created:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("numbasht needs Python 3.11 or later; name one, as in `make demo PYTHON=python3.12`")'
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet 'pip>=25.1'
	@touch $@

$(DEMO)/.installed: pyproject.toml $(DEMO)/.created
	$(DEMO)/bin/python -m pip install --quiet --editable '.[healpy]'
	@extra=$$($(DEMO)/bin/python $(EXTRA_FOR_DRIVER)) && if [ -n "$$extra" ]; then \
		echo "Found an NVIDIA driver: installing the $$extra extra"; \
		$(DEMO)/bin/python -m pip install --quiet --editable ".[$$extra]"; fi
	@touch $@

$(DEV)/.installed: pyproject.toml $(DEV)/.created
	$(DEV)/bin/python -m pip install --quiet --editable . --group dev
	@touch $@

$(DEV)/.installed-for-docs: $(DEV)/.installed
	$(DEV)/bin/python -m pip install --quiet --group docs
	@touch $@

$(DEV)/.installed-for-tests: $(DEV)/.installed
	$(DEV)/bin/python -m pip install --quiet --editable '.$(TEST_EXTRA)' --group dev --group torch $(PINS)
	$(DEV)/bin/python -m pip install --quiet --no-deps --group torch-harmonics --group s2wav --group neuraloperator
	$(DEV)/bin/python -m pip install --quiet --no-deps --no-compile --only-binary :all: --upgrade \
		--target $(DEV)/old-releases --group old-releases
	$(DEV)/bin/python benchmarks/install_gpu_packages.py
	@touch $@

CONDA := micromamba create --quiet --yes --channel conda-forge
# Later versions of Python ask Windows about itself in a way that Wine 8 cannot answer.
FOREIGN_WHEELS := $(DEV)/bin/python -m pip install --quiet --only-binary :all: --python-version 3.11 --upgrade \
	. --group portable

.venv-lowest/.installed: pyproject.toml
	$(CONDA) --prefix $(CURDIR)/$(@D) python=3.11 'pip>=25.1'
	$(@D)/bin/python -m pip install --quiet --editable . --group portable --group lowest
	@touch $@

.venv-newest/.installed: pyproject.toml
	$(CONDA) --prefix $(CURDIR)/$(@D) python 'pip>=25.1'
	$(@D)/bin/python -m pip install --quiet --upgrade --editable '.[healpy]' --group portable --group torch jax
	@touch $@

.venv-windows/.installed: pyproject.toml $(DEV)/.created
	CONDA_OVERRIDE_WIN=10 $(CONDA) --prefix $(CURDIR)/$(@D) --platform win-64 python=3.11
	$(FOREIGN_WHEELS) colorama tzdata --platform win_amd64 --target $(@D)/Lib/site-packages
	@touch $@

# The wrapper is also sys.executable, so that the processes which Python starts are emulated too.
.venv-aarch64/.installed: pyproject.toml $(DEV)/.created
	$(CONDA) --prefix $(CURDIR)/$(@D) --platform linux-aarch64 python=3.11 libstdcxx sysroot_linux-aarch64
	$(FOREIGN_WHEELS) healpy $(addprefix --platform manylinux,2014_aarch64 _2_26_aarch64 _2_27_aarch64 _2_28_aarch64) \
		--target $(@D)/lib/python3.11/site-packages
	printf '#!/bin/sh\nexec qemu-aarch64-static -cpu neoverse-n1 -L %s -0 "$$0" %s "$$@"\n' \
		$(CURDIR)/$(@D)/aarch64-conda-linux-gnu/sysroot $(CURDIR)/$(@D)/bin/python3 >$(@D)/bin/emulated-python
	chmod +x $(@D)/bin/emulated-python
	@touch $@
