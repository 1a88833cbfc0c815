# Every target does its own set-up, in .venv and build/. See docs/building.md.

PYTHON ?= python3
# Only the command line overrides these: the environment uses such names for other things, and `clean` removes folders.
VENV = .venv
BUILD = build
# With no GPU to run them on, the GPU kernels are not worth their build time.
CUDA = $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),AUTO,OFF)
# What `dist` builds for, whatever this machine has. Empty is the CPU alone.
FAMILIES = all
# An sdist leaves the simulator out.
SIMULATOR := $(if $(and $(wildcard tools/ptxsim),$(shell command -v $${CUDACXX:-nvcc})),ON,OFF)

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
NATIVE_TESTS := $(if $(filter-out run install,$(MAKECMDGOALS)),ON,OFF)
NATIVE_SOURCES = $(shell find include src python tests tools examples -regex '.*\.\(c\|h\|cpp\|hpp\|cu\|cuh\)')

# Most of PyTorch is never imported, so compiling it to bytecode is a waste.
PIP_INSTALL := $(BIN)/pip install --disable-pip-version-check --no-compile
PIP_BUILD = $(PIP_INSTALL) --no-build-isolation --config-settings=build-dir=$(BUILD)/main \
	--config-settings=cmake.define.HEEDFUL_CUDA=$(CUDA) --config-settings=cmake.define.HEEDFUL_TESTS=$(NATIVE_TESTS)
CTEST := $(BIN)/ctest --output-on-failure --no-tests=error --test-dir
KERNEL_READERS := networkx nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm

# These come from conda-forge. PyTorch may end up with the wheel's libgomp, so that is a new one.
TOOLCHAINS = $(abspath $(BUILD))/toolchains
PACKAGES_manylinux := gxx_impl_linux-64=12.4 libgomp=16.2 sysroot_linux-64=2.28 cuda-nvcc-impl=12.9 python=3.10 pip
PACKAGES_oldest := cuda-nvcc-impl=12.8

.PHONY: run test simulate calibrate lint sanitize check-kernels check-oldest check-aarch64 dist release-check install clean
.NOTPARALLEL:

# The benchmark needs PyTorch only to make arrays on a GPU.
run: install $(VENV)/.for-$(if $(filter OFF,$(CUDA)),run,bench)
	@$(BIN)/heedful bench --quick

test: install $(VENV)/.for-test $(if $(filter OFF-ON,$(CUDA)-$(SIMULATOR)),simulate)
	$(CTEST) $(BUILD)/main
	$(BIN)/pytest tests/python tests/tools $(PYTEST_ARGS)

# Where the kernels are checked too, their PTX is a by-product. On its own, it needs no ptxas.
CHECKED := $(filter check-kernels,$(MAKECMDGOALS))
SIMULATED = $(abspath $(BUILD))/$(if $(CHECKED),kernels,simulator)
CONFIGURE_SAMPLE = $(BIN)/cmake -G Ninja --log-level=WARNING -DHEEDFUL_GPU_FAMILIES=all -DHEEDFUL_KERNEL_SAMPLE=ON
# The simulator is all that tests sm100, so its hard cases run in full.
simulate: SAMPLE = --one-in 16 --every-kernel
simulate: install $(VENV)/.for-test $(CHECKED)
	$(CONFIGURE_SAMPLE) -B $(SIMULATED) -DHEEDFUL_SIMULATOR=$(if $(CHECKED),ON,PTX)
	$(BIN)/cmake --build $(SIMULATED) --target heedful_simulated
	LD_PRELOAD=$(SIMULATED)/lib/libheedful_simulated.so $(BIN)/pytest -m gpu -rfE $(SAMPLE) \
		$(addprefix tests/python/,basics serving mla sparse fp16_sums test_planted_faults.py test_races.py)
	LD_PRELOAD=$(SIMULATED)/lib/libheedful_simulated.so $(BIN)/pytest -rfE -k sm100 --orders 0:4 \
		tests/python/mla/test_mla_hard_cases.py

calibrate: $(VENV)/.for-build
	$(CONFIGURE_SAMPLE) -B $(BUILD)/calibration -DHEEDFUL_SIMULATOR=PTX -DHEEDFUL_TESTS=ON \
		-DPython_EXECUTABLE=$(BIN)/python
	$(BIN)/cmake --build $(BUILD)/calibration --target cutlass_gemms
	$(BUILD)/calibration/tests/simulator/cutlass_gemms --gtest_brief=1

# clang-tidy gets a build folder of its own, never compiled, which holds the GPU's host code wherever nvcc is found.
lint: install $(VENV)/.for-lint
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/mypy tools
	$(BIN)/cmake -G Ninja -B $(BUILD)/lint --log-level=WARNING -DHEEDFUL_PYTHON=ON -DHEEDFUL_TESTS=ON \
		-DHEEDFUL_SIMULATOR=$(SIMULATOR) -DPython_EXECUTABLE=$(BIN)/python
	$(BIN)/run-clang-tidy.py -quiet -p $(BUILD)/lint '^(?!.*/_deps/).*\.(c|cpp)$$'
	$(BIN)/clang-tidy --quiet examples/cpp/*.cpp -- -std=c++20 -Iinclude
	$(BIN)/clang-tidy --quiet examples/c/*.c -- -std=c99 -Iinclude

# Unoptimised code compiles faster, and hides less from a sanitizer.
sanitize: CONFIGURE = $(BIN)/cmake -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None \
	-DHEEDFUL_CUDA=OFF -DHEEDFUL_TESTS=ON
sanitize: $(VENV)/.for-build
	$(CONFIGURE) -B $(BUILD)/asan -DHEEDFUL_SANITIZE=address,undefined
	$(BIN)/cmake --build $(BUILD)/asan --target heedful_tests heedful_fuzz
	$(BUILD)/asan/tests/cpp/heedful_tests --gtest_brief=1
	$(BUILD)/asan/tests/cpp/heedful_fuzz --gtest_brief=1
	$(CONFIGURE) -B $(BUILD)/tsan -DHEEDFUL_SANITIZE=thread
	$(BIN)/cmake --build $(BUILD)/tsan --target heedful_fuzz
	$(BUILD)/tsan/tests/cpp/heedful_fuzz --gtest_brief=1 --gtest_filter='*Concurrent*'

check-kernels: KERNELS = --sample
check-kernels release-check: $(VENV)/.for-build
	@$(PIP_INSTALL) --quiet $(KERNEL_READERS)
	$(BIN)/python tools/check_kernels.py --build $(BUILD)/kernels $(KERNELS) $(if $(filter ON,$(SIMULATOR)),--keep-ptx)
	$(BIN)/cmake -DLIBRARY=$(BUILD)/kernels/lib/libheedful.so -P tests/cpp/exports_test.cmake
release-check: test lint sanitize check-oldest check-aarch64 dist
release-check: $(if $(filter ON,$(SIMULATOR)),calibrate)

# The oldest compilers that CMake accepts.
check-oldest: $(VENV)/.for-build $(TOOLCHAINS)/oldest/bin
	CC=gcc-11 CXX=g++-11 CUDAHOSTCXX=g++-11 CUDACXX=$(TOOLCHAINS)/oldest/bin/nvcc $(CONFIGURE_SAMPLE) \
		-B $(BUILD)/oldest -DHEEDFUL_PYTHON=ON -DHEEDFUL_TESTS=ON -DPython_EXECUTABLE=$(BIN)/python
	$(BIN)/cmake --build $(BUILD)/oldest
	$(CTEST) $(BUILD)/oldest

# The examples are projects of their own, which know nothing of the emulator.
check-aarch64: $(VENV)/.for-build
	$(BIN)/cmake -G Ninja --log-level=WARNING -B $(BUILD)/aarch64 --toolchain $(CURDIR)/cmake/aarch64.cmake \
		-DHEEDFUL_CUDA=OFF -DHEEDFUL_TESTS=ON
	$(BIN)/cmake --build $(BUILD)/aarch64
	$(CTEST) $(BUILD)/aarch64 --exclude-regex '^Package'

# The wheel is built from the sdist, which proves that complete. Its folder is fixed, so that ccache knows its files.
dist: WORK = $(abspath $(BUILD))/dist
dist: TOOLS = $(TOOLCHAINS)/manylinux
dist: CONDA_CXX = $(TOOLS)/bin/x86_64-conda-linux-gnu-g++
dist: $(VENV)/.for-build $(TOOLCHAINS)/manylinux/bin
	@$(PIP_INSTALL) --quiet auditwheel patchelf $(KERNEL_READERS)
	rm -rf dist/heedful-* $(WORK) && mkdir -p $(WORK)/source
	$(BIN)/pyproject-build --no-isolation --sdist
	tar -xf dist/heedful-*.tar.gz --strip-components=1 -C $(WORK)/source
	CXX=$(CONDA_CXX) CUDAHOSTCXX=$(CONDA_CXX) CUDACXX=$(TOOLS)/bin/nvcc CUDAFLAGS=-Xptxas=-v \
		$(TOOLS)/bin/python -m pip wheel --no-deps --wheel-dir $(WORK) --log $(WORK)/log $(WORK)/source \
		-Cbuild-dir=build -Ccmake.define.HEEDFUL_OWN_RUNTIMES=ON \
		-C'cmake.define.$(if $(FAMILIES),HEEDFUL_GPU_FAMILIES=$(FAMILIES),HEEDFUL_CUDA=OFF)'
	$(BIN)/auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --wheel-dir dist $(WORK)/heedful-*.whl
	$(BIN)/python tools/check_wheel.py dist/heedful-*.whl
	$(if $(FAMILIES),$(BIN)/python tools/check_kernels.py --log $(WORK)/log \
		--library $(WORK)/source/build/lib/libheedful.so)

# Incremental. Only --verbose lets the compiler's progress and warnings through.
install: $(VENV)/.for-build
	@$(PIP_BUILD) --verbose --no-deps .

clean:
	rm -rf $(BUILD) $(VENV)

# conda-forge's specs would put this folder in every library's run path.
$(TOOLCHAINS)/%/bin:
	@command -v micromamba >/dev/null || { echo 'This target needs micromamba, to fetch its compilers' >&2; exit 1; }
	micromamba create --quiet --yes --prefix $(@D) --override-channels --channel conda-forge $(PACKAGES_$*)
	rm -f $(@D)/lib/gcc/*/*/specs

$(VENV)/.for-build: pyproject.toml
	@echo 'Installing the build tools in $(VENV)'
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@$(PIP_INSTALL) --quiet build cmake ninja scikit-build-core apache-tvm-ffi
	@touch $@

# The package's dependencies, and but for `run`, those of the extra of that name.
$(VENV)/.for-%: pyproject.toml | install
	@echo 'Installing the $* dependencies in $(VENV)'
	@$(PIP_BUILD) --quiet '.$(if $(filter-out run,$*),[$*])'
	@touch $@
