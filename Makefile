PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python

# Without bytecode, each of vLLM's processes spends half a minute on imports.
unexport PYTHONDONTWRITEBYTECODE
export VLLM_NO_USAGE_STATS := 1

.PHONY: demo serve test quick lint pytest

demo: .venv/.installed
	@$(BIN)/vllm-burst demo $(ARGS)

serve: .venv/.installed
	@examples/serve.sh $(ARGS)

test: .venv/.tools
	@$(MAKE) --no-print-directory --jobs 2 lint pytest

quick: .venv/.tools
	@$(MAKE) --no-print-directory test ARGS='-m "not slow" $(ARGS)'

lint: .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest: .venv/.tools
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile \
		--no-loadscope-reorder --durations 10 $(ARGS)

.venv/.installed: requirements.txt pyproject.toml setup.py CMakeLists.txt $(wildcard csrc/*)
	@echo "Installing vLLM and vllm-burst into .venv (about 9 GB)..." >&2
	@$(PYTHON) -m venv .venv
	@$(BIN)/pip install --quiet uv==0.13.15 >&2
	@$(INSTALL) --requirement requirements.txt --editable .
	@$(BIN)/python -c 'import vllm.entrypoints.burst.timed_run' >&2
	@touch $@

.venv/.tools: requirements-test.txt .venv/.installed
	@$(INSTALL) --no-deps --requirement requirements-test.txt
	@touch $@
