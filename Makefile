PYTHON ?= python3
VENV ?= .venv
INSTALL = $(VENV)/bin/python -m pip install --quiet --constraint constraints.txt
# No spinning threads; and the modules that tests use are compiled once, since the install leaves that out.
FOR_TESTS = OMP_WAIT_POLICY=PASSIVE OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE=

.PHONY: demo install test test-cluster lint benchmark

demo: install
	$(VENV)/bin/bdgcnn demo $(ARGS)

install: $(VENV)/.installed

test: lint
	$(FOR_TESTS) $(VENV)/bin/pytest --numprocesses 2 --dist worksteal $(ARGS)

test-cluster: $(VENV)/.installed-test
	$(FOR_TESTS) $(VENV)/bin/pytest -m cluster $(ARGS)

lint: $(VENV)/.installed-test
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

benchmark: $(VENV)/.installed-benchmark
	$(VENV)/bin/python scripts/benchmark.py $(ARGS)

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) $(if $(filter test,$*),--no-compile) --editable ".[$*]"
	touch $(VENV)/.installed $@
