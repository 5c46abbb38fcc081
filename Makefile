PYTHON ?= python3
BIN = .venv/bin
READY = .venv/ready

.PHONY: demo test lint test-slow sweep test-newest bench

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt torch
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
	$(BIN)/python -m pip install --quiet --no-deps executorch==1.4.1 ruamel.yaml tabulate
	$(BIN)/pytest -q -n 2 -m slow

# Over 100,000 generated programs against eager, in two processes.
sweep: $(READY)
	printf '0\n52000\n' | xargs -P 2 -I FIRST $(BIN)/python -m tests.generator 52000 --start FIRST

# The newest torch is a download of several GB.
test-newest: $(READY)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv venv --quiet --allow-existing --python $(PYTHON) .venv-newest
	$(BIN)/uv pip install --quiet --python .venv-newest/bin/python --upgrade -e '.[dev]'
	.venv-newest/bin/pytest -q -n 2

bench: $(READY)
	$(BIN)/python -m benchmarks
