PYTHON ?= python3
SEEDS ?= $(shell seq 0 19)
VENDOR_SEEDS ?= 0 1 2 3 4
ADAPTERS ?= vllm vllm-v2 fla sglang sglang-fp8 aiter vllm-ascend $(wildcard examples/vendors/more_*.py)
CUDA_ADAPTERS ?= vllm-compiled sglang-compiled flashinfer
DEVICE_PYTHON ?= 3.12
DEVICE_PROCESSOR ?= x86_64
DEVICE_OPTIONS ?=

BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
SUITES := $(BIN)/pytest suites/ --emulate
SCRATCH := -q --results build/results
COMPILED := $(SUITES) $(SCRATCH) --platform cuda --compiled
OLDEST_TRITON := .venv/triton-oldest
# The release of requirements/vendors.txt. pip cannot download an sdist without building it.
VLLM_SOURCE := .venv/src/vllm-0.33.0
VLLM_SDIST ?= https://files.pythonhosted.org/packages/f7/25/aa5684e9c59d6fc75f78926b7f15e8d9adc7de2d9e6e7575b80776ad8169/vllm-0.33.0.tar.gz
VLLM_SHA256 := f4c33c2503d52bb411146afa9618a4f48bed68912f617e6803ac8d76e4c74112
ON_MOCK := PYTHONPATH=$(CURDIR)/tests/mock MOCK_DEVICES=2

# The tests start hundreds of processes, each of which would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test install vendors lint wheel-smoke vendor-smoke vendor-soak compiled-soak soak device device-wheels

run: install
	$(SUITES) --platform rocm -q; status=$$?; $(BIN)/harness report && exit $$status

test: install $(OLDEST_TRITON)/.installed
	$(BIN)/pytest tests -q -n auto --dist worksteal -m "not vendor and not install and not soak"
	PYTHONPATH=$(OLDEST_TRITON) $(BIN)/pytest tests/emulation -q -n auto
	PYTHONPATH=$(OLDEST_TRITON) $(SUITES) $(SCRATCH) --platform cuda --backend triton --check values
	$(SUITES) $(SCRATCH) --platform cuda --backend triton --check compile
	$(SUITES) $(SCRATCH) --platform rocm

# Neither of these two uses .venv. docs/devices.md describes them.
device:
	$(PYTHON) -B -m benchmarks.device $(DEVICE_OPTIONS)

device-wheels:
	$(PYTHON) -m benchmarks.device.wheels build/wheels $(DEVICE_PYTHON) $(DEVICE_PROCESSOR)

install: .venv/.installed

vendors: .venv/.vendors .venv/.nvcc $(VLLM_SOURCE)/.unpacked

wheel-smoke: install
	$(BIN)/pytest tests/test_install.py -q -k wheel

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

vendor-smoke: vendors
	$(BIN)/pytest tests -q -n auto --dist worksteal -m "vendor and not soak"

# Each platform leaves out the adapters that are for another.
vendor-soak: vendors
	set -e; for seed in $(VENDOR_SEEDS); do for platform in rocm cuda npu; do \
	  $(SUITES) $(SCRATCH) --platform $$platform $(ADAPTERS:%=--backend %) --seed $$seed; \
	done; done
	set -e; for engine in vllm sglang; do for platform in rocm cuda; do \
	  $(SUITES) $(SCRATCH) --platform $$platform --engine $$engine --level full; \
	done; done
	$(SUITES) $(SCRATCH) --platform rocm --backend vllm --backend sglang --op kda_prefill \
	  --check compile --case lens=70,dtype=f32,k=128,v=128

compiled-soak: vendors
	set -e; for seed in $(VENDOR_SEEDS); do \
	  $(COMPILED) --backend triton --backend examples/my_kernel.cu --seed $$seed; \
	  $(SUITES) $(SCRATCH) --platform cuda $(CUDA_ADAPTERS:%=--backend %) --seed $$seed; \
	done
	$(COMPILED) --backend triton --arch sm_80 --check values
	$(COMPILED) --backend triton --level full --check values
	$(COMPILED) $(ADAPTERS:%=--backend %) $(CUDA_ADAPTERS:%=--backend %)
	set -e; for engine in vllm sglang; do $(COMPILED) --engine $$engine; done
	$(BIN)/python -m benchmarks.vllm_tests

soak: vendors
	set -e; for seed in $(SEEDS); do \
	  $(BIN)/pytest tests/faults/test_faults.py -q --seed $$seed; \
	  for platform in rocm cuda; do $(SUITES) $(SCRATCH) --platform $$platform --seed $$seed; done; \
	done
	$(BIN)/pytest tests -q -n auto -m soak
	$(MAKE) vendor-soak compiled-soak
	$(SUITES) $(SCRATCH) --platform npu
	$(ON_MOCK) $(BIN)/pytest suites/ $(SCRATCH) --platform cuda --require-device
	$(BIN)/pytest suites/ $(SCRATCH) --platform cpu --check speed --op kda_recurrent \
	  --case lens=1+1+1+1,width=1,heads=12,k=128,v=128,repeats=8
	rm -rf build/chain && $(BIN)/python -m benchmarks.chain build/chain
	$(SUITES) $(SCRATCH) --platform rocm --level full
	$(BIN)/pytest tests/test_install.py -q

.venv/.installed: pyproject.toml requirements/dev.txt requirements/triton.txt
	$(PYTHON) -m venv .venv
	$(PIP) -r requirements/dev.txt
	$(PIP) --no-deps -r requirements/triton.txt
	$(PIP) --no-deps --no-build-isolation --editable .
	touch $@

.venv/.vendors: .venv/.installed requirements/vendors.txt
	$(PIP) --no-deps --no-compile -r requirements/vendors.txt
	touch $@

$(VLLM_SOURCE)/.unpacked: | .venv/.installed
	mkdir -p $(@D)
	curl -fsSL --retry 3 -o $(@D).tar.gz $(VLLM_SDIST)
	echo "$(VLLM_SHA256)  $(@D).tar.gz" | sha256sum --check --quiet
	tar -xzf $(@D).tar.gz -C $(dir $(@D)) --no-same-owner $(notdir $(@D))/csrc $(notdir $(@D))/tests
	rm $(@D).tar.gz && touch $@

.venv/.nvcc: requirements/nvcc.txt | .venv/.installed
	command -v nvcc >/dev/null || $(PIP) --no-deps -r $<
	touch $@

$(OLDEST_TRITON)/.installed: requirements/triton-oldest.txt | .venv/.installed
	rm -rf $(OLDEST_TRITON) && mkdir -p $(OLDEST_TRITON)
	$(PIP) --no-deps --target $(OLDEST_TRITON) -r $<
	touch $@
