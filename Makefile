PYTHON ?= python$(shell cat .python-version)
BIN = .venv/bin
READY = .venv/ready

.PHONY: demo test lint test-slow sweep test-oldest bench

$(READY): pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/pytest -q -n 2

# The long sweeps, and the runtimes that take minutes to compile.
test-slow: $(READY)
	$(BIN)/python -m pip install --quiet --no-deps executorch==1.7.0 ruamel.yaml tabulate
	$(BIN)/pytest -q -n 2 -m slow

# Over 100,000 generated programs against eager, in two processes.
sweep: $(READY)
	printf '0\n52000\n' | xargs -P 2 -I FIRST $(BIN)/python -m tests.generator 52000 --start FIRST

# The oldest torch that is supported. It is another download of several GB.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet torch==2.13.0 -e '.[dev]'
	.venv-oldest/bin/pytest -q -n 2

bench: $(READY)
	$(BIN)/python -m benchmarks
