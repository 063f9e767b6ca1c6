# Every target does its own set-up, in .venv.
PYTHON ?= python3
# A requirement for one particular torch, such as TORCH=torch==2.13.0.
TORCH ?= torch>=2.10
PYTEST_ARGS ?=

BIN := .venv/bin
NATIVE := $(shell find csrc -type f)

.PHONY: build demo test lint format clean

$(BIN)/.tools:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)' 'setuptools>=77' 'cmake>=3.25' ninja 'pybind11>=2.13'
	touch $@

$(BIN)/.installed: $(BIN)/.tools $(NATIVE) CMakeLists.txt $(wildcard cmake/*) setup.py pyproject.toml
	@echo "Compiling samebits; the first time takes a few minutes."
	$(BIN)/pip install --quiet --no-build-isolation --editable '.[test,lint]'
	touch $@

build: $(BIN)/.installed

demo: build
	$(BIN)/samebits generate HuggingFaceTB/SmolLM2-135M-Instruct "Count from one to ten, twice." --draft ngram --check

test: build
	$(BIN)/pytest $(PYTEST_ARGS)

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format:
	$(BIN)/ruff check --select I --fix --quiet .
	$(BIN)/ruff format --quiet .
	@$(BIN)/clang-format -i $(NATIVE)

clean:
	rm -rf .venv build python/*.egg-info python/samebits/*.so
