# Short names for the usual jobs. CMakeLists.txt does the building.
PYTHON ?= python3
JOBS ?= $(shell nproc)
VENV := .venv
BUILD := build/main
GENERATOR := $(if $(shell command -v ninja),-G Ninja)
CONFIGURE := cmake -S . $(GENERATOR) -DRAPT_EXAMPLES=ON $(CMAKE_FLAGS)
CTEST := ctest -j $(JOBS) --output-on-failure --no-tests=error
# Other builds take the main build's GPU kernels instead of compiling them again.
SAME_KERNELS := -DRAPT_COMPILE_KERNELS=OFF -DRAPT_KERNEL_FOLDER=$(CURDIR)/$(BUILD)/kernels
C_FILES = $(shell find include src python tests tools examples -name '*.[ch]' -o -name '*.cu')

.PHONY: run kernels build test lint format test-sanitizers test-arm test-install test-oldest test-vllm

run:
	$(CONFIGURE) -B $(BUILD)
	cmake --build $(BUILD) -j $(JOBS) --target workloads
	$(BUILD)/examples/workloads

kernels:
	$(CONFIGURE) -B $(BUILD)
	cmake --build $(BUILD) -j $(JOBS) --target rapt_kernels

$(VENV)/.installed: tests/requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q -r $<
	echo $(CURDIR)/python > "$$($(VENV)/bin/python -c 'import site; print(site.getsitepackages()[0])')/rapt.pth"
	touch $@

build: $(VENV)/.installed
	$(CONFIGURE) -B $(BUILD) -DRAPT_TESTS=ON -DRAPT_PYTHON=ON -DPython_EXECUTABLE=$(CURDIR)/$(VENV)/bin/python
	cmake --build $(BUILD) -j $(JOBS)

test: build
	$(CTEST) --test-dir $(BUILD)
	OMP_NUM_THREADS=1 $(VENV)/bin/python -m pytest -q -n $(JOBS) --maxprocesses 8

lint: build
	clang-format --dry-run -Werror $(C_FILES)
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy
	$(VENV)/bin/python tests/layers.py
	$(VENV)/bin/python tests/tidy.py $(BUILD)

format: $(VENV)/.installed
	clang-format -i $(C_FILES)
	$(VENV)/bin/ruff format .

test-sanitizers: build
	$(CONFIGURE) -B build/address $(SAME_KERNELS) -DRAPT_TESTS=ON -DRAPT_SANITIZE=address,undefined -DCMAKE_BUILD_TYPE=Debug -DCMAKE_C_FLAGS=-Og
	cmake --build build/address -j $(JOBS)
	$(CTEST) --test-dir build/address -R 'interface|paged|short_sweep'
	$(CONFIGURE) -B build/thread -DRAPT_CUDA=OFF -DRAPT_TESTS=ON -DRAPT_SANITIZE=thread -DCMAKE_BUILD_TYPE=Debug
	cmake --build build/thread -j $(JOBS) --target interface
	setarch -R $(CTEST) --test-dir build/thread -R cpu_interface

test-arm:
	$(CONFIGURE) -B build/arm --toolchain cmake/aarch64.cmake -DRAPT_CUDA=OFF -DRAPT_TESTS=ON
	cmake --build build/arm -j $(JOBS)
	$(CTEST) --test-dir build/arm -R 'cpu_(interface|short_sweep)|paged'

test-install: build
	PYTHON=$(PYTHON) tests/install.sh $(BUILD)

test-oldest: build
	PYTHON=$(PYTHON) tests/oldest_torch.sh

test-vllm: build
	PYTHON=$(PYTHON) tests/vllm.sh
