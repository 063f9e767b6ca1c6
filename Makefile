# Every target does its own set-up, in .venv.
PYTHON ?= python3
# A requirement for one particular torch, such as TORCH=torch==2.13.0.
TORCH ?= torch>=2.10
# A second torch, under which install-matrix runs its wheel again.
OTHER_TORCH ?=
PYTEST_ARGS ?=
# One family of ops, such as attention, for test and quick.
FAMILY ?=
# Some of memcheck, racecheck, initcheck and synccheck, for sanitize-gpu. None means all.
SANITIZER_TOOLS ?=

BIN := .venv/bin
NATIVE := $(shell find csrc -type f)
FORMATTED := $(NATIVE) $(wildcard examples/cpp/*.cpp)

.PHONY: build vllm demo test quick cpp-example install-matrix sanitize sanitize-gpu lint format clean

$(BIN)/.tools:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)' 'setuptools>=77' 'cmake>=3.25' ninja 'pybind11>=2.13'
	touch $@

$(BIN)/.installed: $(BIN)/.tools $(NATIVE) CMakeLists.txt $(wildcard cmake/*) setup.py pyproject.toml
	@echo "Compiling samebits; the first time takes a few minutes."
	$(BIN)/pip install --quiet --no-build-isolation --editable '.[test,lint]'
	touch $@

build: $(BIN)/.installed

# Enough of vLLM for the plugin's tests, beside the torch that is there. Its own requirements would replace that.
vllm: build
	$(BIN)/pip install --quiet -r tests/vllm_plugin/requirements.txt '$(TORCH)'
	$(BIN)/pip install --quiet --no-deps --no-compile vllm==0.36.0 xgrammar==0.2.9

demo: build
	$(BIN)/samebits generate HuggingFaceTB/SmolLM2-135M-Instruct "Correct the grammar: There is eight planets in the solar system: Mercury, Venus, Earth, Mars, Jupiter, Saturn, Uranus and Neptune." --draft ngram --check

test: build
	$(BIN)/pytest $(FAMILY:%=--family %) $(PYTEST_ARGS)

# A process for each core, so each has one thread.
quick: build
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE SAMEBITS_TEST_CASES=100 \
	  $(BIN)/pytest -q -n auto --dist worksteal -m 'not slow and not real_model' $(FAMILY:%=--family %) $(PYTEST_ARGS)

# Links the library that the Python package already holds, so only the example is compiled.
cpp-example: export PATH := $(abspath $(BIN)):$(PATH)
cpp-example: build
	cmake -S examples/cpp -B build/cpp-example -G Ninja -DCMAKE_PREFIX_PATH=$(abspath python/samebits)
	cmake --build build/cpp-example
	build/cpp-example/verify

install-matrix:
	PYTHON='$(PYTHON)' tests/install_matrix.sh '$(TORCH)' '$(OTHER_TORCH)'

# A second, CPU-only build in a folder of its own. Python is not instrumented, so the sanitizer's library is preloaded,
# and with it the C++ one, whose exceptions it intercepts. Python and torch never free some memory, and the tests
# of too little memory need an allocation to fail.
SANITIZED := build/sanitize
SANITIZERS := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
sanitize: export PATH := $(abspath $(BIN)):$(PATH)
sanitize: build
	SAMEBITS_CUDA=0 cmake -S . -B $(SANITIZED) -G Ninja -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS='-O1 -g1 $(SANITIZERS)' \
	  -DSAMEBITS_TORCH_DIR=$$(python -c 'import torch; print(torch.__path__[0])') \
	  -Dpybind11_DIR=$$(python -m pybind11 --cmakedir) -DPython_EXECUTABLE=$$(command -v python)
	cmake --build $(SANITIZED) --parallel $${MAX_JOBS:-$$(nproc)}
	rm -rf $(SANITIZED)/python && cp -r python $(SANITIZED) && rm -f $(SANITIZED)/python/samebits/*.so
	cmake --install $(SANITIZED) --prefix $(SANITIZED)/python/samebits
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 \
	  PYTHONPATH=$(abspath $(SANITIZED))/python pytest --capture=sys -m 'not real_model' $(PYTEST_ARGS)

sanitize-gpu: build
	PYTHON=$(BIN)/python tests/sanitize_gpu.sh $(SANITIZER_TOOLS) $(PYTEST_ARGS)

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(FORMATTED)

format:
	$(BIN)/ruff check --select I --fix --quiet .
	$(BIN)/ruff format --quiet .
	@$(BIN)/clang-format -i $(FORMATTED)

clean:
	rm -rf .venv build python/*.egg-info python/samebits/*.so python/samebits/cmake python/samebits/include
