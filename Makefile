PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BENCH := .venv-bench
BRAX := .venv-brax
RECIPES := .venv-recipes
GPU := .venv-gpu
# Name another interpreter to skip the set-up, if it has JAX for the GPU and the dev extra.
GPU_SETUP := $(if $(GPU_PYTHON),,$(GPU)/.installed)
GPU_PYTHON ?= $(GPU)/bin/python

.PHONY: demo test test-slow test-gpu lint format bench bench-brax bench-ml1 bench-gpu

demo: $(VENV)/.with-video
	@run=runs/demo-$$(date +%Y%m%d-%H%M%S); set -ex; \
	$(BIN)/surefoot train CartPole-v1 --out $$run; \
	$(BIN)/surefoot evaluate $$run --video; \
	$(BIN)/surefoot report $$run

# Compiling is most of these tests' time, so only the slow ones run optimised machine code.
QUICK_TO_COMPILE := --xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false \
	--xla_cpu_parallel_codegen_split_count=1
test: $(VENV)/.with-dev
	XLA_FLAGS="$(QUICK_TO_COMPILE)" $(BIN)/pytest -q -n 2 -m "not slow"

test-slow: $(VENV)/.with-dev $(BRAX)/.installed $(RECIPES)/.installed
	SUREFOOT_REQUIRE_PACKAGES="ale_py gymnax minigrid" $(BIN)/pytest -q -n 2 -m slow
	SUREFOOT_REQUIRE_PACKAGES=brax $(BRAX)/bin/pytest -q -n 2 \
		tests/envs/test_brax.py tests/envs/test_gymnax.py tests/test_recipes.py::test_brax
	SUREFOOT_REQUIRE_PACKAGES="envpool gymnasium_robotics highway_env metaworld mlflow" \
		$(RECIPES)/bin/pytest -q -n 2 tests/test_recipes.py

test-gpu: $(GPU_SETUP)
	SUREFOOT_REQUIRE_GPU=1 $(GPU_PYTHON) -m pytest -q -m gpu tests/devices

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

bench-brax: $(BRAX)/.installed
	$(BRAX)/bin/python benchmarks/brax_presets.py $(ARGS)

bench-ml1: $(RECIPES)/.installed
	$(RECIPES)/bin/python benchmarks/ml1.py $(ARGS)

bench-gpu: $(GPU_SETUP)
	$(GPU_PYTHON) benchmarks/gpu.py $(ARGS)

$(GPU)/.installed: pyproject.toml constraints.txt
	test -x $(GPU)/bin/pip || $(PYTHON) -m venv $(GPU)
	$(GPU)/bin/pip install -q -c constraints.txt -e ".[dev]" "jax[cuda12]"
	touch $@

$(BRAX)/.installed: pyproject.toml constraints-brax.txt
	test -x $(BRAX)/bin/pip || $(PYTHON) -m venv $(BRAX)
	$(BRAX)/bin/pip install -q -c constraints-brax.txt -e ".[brax,gymnax]" \
		beartype hypothesis pytest pytest-xdist
	touch $@

$(RECIPES)/.installed: pyproject.toml constraints-recipes.txt
	test -x $(RECIPES)/bin/pip || $(PYTHON) -m venv $(RECIPES)
	$(RECIPES)/bin/pip install -q -c constraints-recipes.txt -e ".[metaworld]" \
		alembic envpool gymnasium-robotics highway-env mlflow-skinny sqlalchemy \
		beartype hypothesis pytest pytest-xdist
	touch $@

$(VENV)/.with-%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt -e ".[$*]"
	touch $@
