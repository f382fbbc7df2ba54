# Every target builds the environment it needs, from Python 3.11 or later and nothing else.

PYTHON ?= python3
# More requirements for the tests' environment, as in `make test PINS=torch==2.13.0`.
PINS ?=
# More arguments for `numbasht check`, pytest, Sphinx or `asv run`, as in `make demo ARGS=map.fits`.
ARGS ?=

DEMO := .venv-demo
DEV := .venv-dev
ASV := $(CURDIR)/$(DEV)/bin/asv

# Prints cu12 or cu13 where there is an NVIDIA driver, and otherwise nothing.
EXTRA_FOR_DRIVER := -c 'from numbasht._devices.cuda import devices; print(devices.extra_for_driver() or "")'
# The tests compile the CUDA kernels even where there is no GPU, and then use cu13.
TEST_EXTRA = $(if $(filter Linux,$(shell uname -s)),[$(or $(shell $(DEV)/bin/python $(EXTRA_FOR_DRIVER)),cu13)])

.PHONY: demo test test-quick docs lint bench bench-check

demo: $(DEMO)/.installed
	$(DEMO)/bin/numbasht check $(ARGS)

test: $(DEV)/.installed-for-tests
	$(DEV)/bin/python -m pytest -n 2 --doctest-modules numbasht tests $(ARGS)

# What takes seconds is left out: compiling, tracing, other processes, large sizes, and most of the emulator.
test-quick: $(DEV)/.installed-for-tests
	$(DEV)/bin/python -m pytest -q -n 2 --doctest-modules numbasht tests/test_architecture.py tests/stored/test_pickles.py \
		tests/arrays tests/geometry tests/grids tests/healpy tests/operators tests/runtime tests/sampling \
		tests/utils tests/test_planner.py tests/frameworks/test_so3_gradients.py \
		-k 'not (emulat or s2fft or jax or compile or test_accuracy or loose or flush) or test_program or test_jax_gradients' $(ARGS)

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
	$(DEV)/bin/python -m pip install --quiet --no-deps --group torch-harmonics --group s2wav
	$(DEV)/bin/python benchmarks/install_gpu_packages.py
	@touch $@
