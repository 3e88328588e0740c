PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BENCH := .venv-bench

.PHONY: demo test test-slow lint format bench

demo: $(VENV)/.with-video
	@run=runs/demo-$$(date +%Y%m%d-%H%M%S); set -ex; \
	$(BIN)/surefoot train CartPole-v1 --out $$run; \
	$(BIN)/surefoot evaluate $$run --video; \
	$(BIN)/surefoot report $$run

test: $(VENV)/.with-dev
	$(BIN)/pytest -q -n 2 -m "not slow"

test-slow: $(VENV)/.with-dev
	$(BIN)/pytest -q -n 2 -m slow

lint: $(VENV)/.with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.with-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# make bench SUBJECT=options ARGS="--quick curiosity". The peers get an environment of their own.
SUBJECT ?= ppo
bench:
	$(MAKE) VENV=$(BENCH) $(BENCH)/.with-bench
	$(BENCH)/bin/python benchmarks/$(SUBJECT).py $(ARGS)

$(VENV)/.with-%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt -e ".[$*]"
	touch $@
