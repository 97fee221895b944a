# Each target but gpu-check sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# For example TORCH=torch==2.13.0
TORCH ?= torch
# A folder of photos for the benchmarks; without it they use scikit-image's samples.
PHOTOS ?=
SOURCES := pyproject.toml setup.py CMakeLists.txt $(shell find csrc -type f)
WITH_PHOTOS := $(if $(PHOTOS),--photos="$(PHOTOS)")
CMAKE = cmake -S . -DPython_EXECUTABLE="$$(command -v $(1))" -Dpybind11_DIR="$$($(1) -m pybind11 --cmakedir)"

.PHONY: demo test lint sanitize install-check spills speed bench gpu-check

demo: $(VENV)/.demo
	$(BIN)/cige demo

# Two workers share the cores, so idle threads must not spin. Many tests start a Python of their
# own, which without cached bytecode would compile PyTorch's sources again.
PYTEST := OMP_WAIT_POLICY=PASSIVE PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -q -n 2

test: $(VENV)/.test
	$(PYTEST)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The C++ tests under the address and undefined-behaviour sanitizers (Linux, GCC). The property
# tests cover the inputs of the slow ones that are left out.
SANITIZED ?= (cpp and not test_shapes and not test_hard_inputs) or threads
sanitize: $(VENV)/.test
	$(call CMAKE,$(abspath $(BIN))/python) -B build/sanitize -DCIGE_SANITIZE=ON
	cmake --build build/sanitize --parallel 2
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 CIGE_TEST_BUILD="$(CURDIR)/build/sanitize" \
	$(PYTEST) --capture=sys -k "$(SANITIZED)"

# Installs a wheel made from the source archive, and the last commit by its git URL.
install-check: $(VENV)/.test
	$(PYTEST) tests/install_check.py

spills: $(VENV)/.test
	for capability in 80 90; do TRITON_INTERPRET=0 $(BIN)/python -m tests.compile_kernels $$capability; done

speed: $(VENV)/.speed
	$(BIN)/python -m bench.speed $(WITH_PHOTOS) --output=bench/results/speed.json

bench: $(VENV)/.bench
	$(BIN)/python -m pytest bench -q $(WITH_PHOTOS) --results=bench/results/cpu.json
	$(BIN)/python -m bench.report

# For a CUDA machine, with no network: $(PYTHON) must have what docs/development.md lists.
# The skipped tests are named, as those of training and the metrics need the extras' packages.
gpu-check:
	$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'no CUDA GPU')"
	$(call CMAKE,$(PYTHON)) -B build/gpu-check
	cmake --build build/gpu-check --parallel 8
	cmake --install build/gpu-check --prefix .
	$(PYTHON) -m cige_fast check --device cuda
	OMP_NUM_THREADS=2 $(PYTHON) -m pytest -q -rfEs -n 8 -k "(triton or test_gpu) and not test_compile.py"
	TRITON_CACHE_DIR="$$(mktemp -d)" $(PYTHON) -m bench.gpu $(WITH_PHOTOS)
	$(PYTHON) -m bench.report
	@$(PYTHON) -c "import torchvision, lpips, DISTS_pytorch" || { echo \
		"All else is done, but timing LPIPS needs lpips, DISTS-pytorch and torchvision."; exit 1; }
	$(PYTHON) -m bench.speed --device cuda --output bench/results/speed-gpu.json $(WITH_PHOTOS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# torch-fidelity goes apart: its torchvision would pin the build of torch, and without that it
# breaks the import of torchmetrics.
$(VENV)/.demo $(VENV)/.test $(VENV)/.speed $(VENV)/.bench: $(VENV)/.%: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile "$(TORCH)" --editable ".[$*]"
	$(if $(filter demo,$*),,$(BIN)/python -m pip install --quiet --no-deps --upgrade \
		--target $(VENV)/peers "torch-fidelity>=0.4")
	touch $@
