# Every target builds the environment it needs, from Python 3.11 or later and nothing else.

PYTHON ?= python3
# More requirements for the tests' environment, as in `make test PINS=torch==2.13.0`.
PINS ?=
# More arguments for `numbasht check` or pytest, as in `make demo ARGS=map.fits`.
ARGS ?=

DEMO := .venv-demo
DEV := .venv-dev

# Prints cu12 or cu13 where there is an NVIDIA driver, and otherwise nothing.
EXTRA_FOR_DRIVER := -c 'from numbasht._backends import gpus; print(gpus.extra_for_driver() or "")'
# With cu13 the tests compile the CUDA kernels, even where there is no GPU.
TEST_EXTRA := $(if $(filter Linux,$(shell uname -s)),[cu13])

.PHONY: demo test lint

demo: $(DEMO)/.installed
	$(DEMO)/bin/numbasht check $(ARGS)

test: $(DEV)/.installed-for-tests
	$(DEV)/bin/python -m pytest -n 2 --doctest-modules numbasht tests $(ARGS)

lint: $(DEV)/.installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy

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

$(DEV)/.installed-for-tests: $(DEV)/.installed
	$(DEV)/bin/python -m pip install --quiet --editable '.$(TEST_EXTRA)' --group dev --group torch $(PINS)
	@extra=$$($(DEV)/bin/python $(EXTRA_FOR_DRIVER)) && if [ "$$extra" = cu13 ]; then \
		echo "Found an NVIDIA driver: installing CuPy for the GPU tests"; \
		$(DEV)/bin/python -m pip install --quiet cupy-cuda13x; fi
	@touch $@
