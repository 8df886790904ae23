PYTHON ?= python3
VENV ?= .venv
LOWEST_VENV ?= .venv-lowest
WHEELS ?= .wheels
NODE_PYTHON ?= 3.12
# These come without what they need, which is torch and its like.
NOT_ON_A_NODE = bayesian-torch filelock pyhf ruamel.yaml vector weaver-core
INSTALL = $(VENV)/bin/python -m pip install --quiet --constraint constraints.txt
# No spinning threads; and the modules that tests use are compiled once, since the install leaves that out.
FOR_TESTS = OMP_WAIT_POLICY=PASSIVE OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE=

.PHONY: demo install test test-cluster test-lowest lint docs benchmark error-bars wheels gpu-check

demo: install
	$(VENV)/bin/bdgcnn demo $(ARGS)

install: $(VENV)/.installed

test: lint
	$(FOR_TESTS) $(VENV)/bin/pytest --numprocesses 2 --dist worksteal $(ARGS)

test-cluster: $(VENV)/.installed-test
	$(FOR_TESTS) $(VENV)/bin/pytest -m cluster $(ARGS)

test-lowest: $(LOWEST_VENV)/.installed
	$(FOR_TESTS) $(LOWEST_VENV)/bin/python -m pytest --numprocesses 2 --dist worksteal $(ARGS)

lint: $(VENV)/.installed-test docs
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# The manual with its API reference, in site/. A warning, such as for a broken link, is an error.
docs: $(VENV)/.installed-test
	$(VENV)/bin/mkdocs build --strict

error-bars: install
	$(FOR_TESTS) $(VENV)/bin/python scripts/benchmark.py error-bars $(ARGS)

benchmark: $(VENV)/.installed-benchmark
	$(VENV)/bin/python scripts/benchmark.py $(ARGS)

# For a GPU node with no network: `make wheels` where there is one, and then `make gpu-check` on the node.
wheels:
	rm -rf $(WHEELS)
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --python-version $(NODE_PYTHON) --dest $(WHEELS) \
		$(foreach tag,_2_28 _2_27 _2_17 2014,--platform manylinux$(tag)_x86_64) $(NOT_ON_A_NODE)
	$(PYTHON) -m pip download --quiet --only-binary=:all: --python-version $(NODE_PYTHON) --dest $(WHEELS) \
		$(foreach tag,_2_28 _2_27 _2_17 2014,--platform manylinux$(tag)_x86_64) uproot pydantic jsonschema jsonpatch
	rm $(WHEELS)/numpy-*

# With the node's own Python, and so its own torch. The wheels go into a folder of their own.
gpu-check:
	$(if $(wildcard $(WHEELS)/*.whl),$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target $(WHEELS)/site $(WHEELS)/*.whl)
	$(FOR_TESTS) PYTHONPATH=$(CURDIR):$(CURDIR)/$(WHEELS)/site $(PYTHON) scripts/benchmark.py gpu-check $(ARGS)

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

# Each "name>=version" in pyproject.toml becomes a pin, so the bounds are exactly what is tested.
$(LOWEST_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(LOWEST_VENV)
	grep -oE '"[A-Za-z0-9._-]+>=[0-9.]+' pyproject.toml | sed 's/"//; s/>=/==/' > $(LOWEST_VENV)/lowest.txt
	$(LOWEST_VENV)/bin/python -m pip install --quiet --no-compile --constraint $(LOWEST_VENV)/lowest.txt --editable ".[test]"
	touch $@

$(VENV)/.installed-%: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) $(if $(filter test,$*),--no-compile) --editable ".[$*]"
	touch $(VENV)/.installed $@
