PYTHON ?= python3
# The environment is several GB, so it lives outside the checkout and is kept between runs.
CACHE ?= $(HOME)/.cache/executorch_go
VENV := $(CACHE)/venv
BIN := $(VENV)/bin
# Idle OpenMP threads would otherwise spin on the core that the other worker needs. Without bytecode, each process
# that a test starts would compile the package again.
PYTEST_IN = OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= $(1)/bin/python -m pytest -n 2 --dist worksteal
PYTEST := $(call PYTEST_IN,$(VENV))
GOLANGCI_VERSION := v2.15.0
GOLANGCI := $(CACHE)/golangci-lint-$(GOLANGCI_VERSION)/golangci-lint

checksum = $(firstword $(shell $(1) | cksum))
DEV_STAMP := $(VENV)/.dev-$(call checksum,cat requirements-dev.txt)
# Another checkout may have installed itself in the same environment since.
LINK_STAMP := $(VENV)/.link-$(call checksum,pwd)
GO_SOURCES := $(shell find . -path ./build -prune -o \( -name '*.go' -o -name '*.[cs]' -o -name '*.fbs' \) ! -name '*_test.go' -print)

.PHONY: demo test test-slow test-newest test-torch test-torch-newest test-windows test-arm64 wheel wheel-macos lint api cross fuzz fuzz-json bench bench-step notebook generate schemas reference programs exports dev

demo: build/installed
	$(BIN)/python examples/train_tiny_phi3.py

test: dev
	go test ./...
	$(PYTEST) -m 'not slow'

test-slow: dev
	go test -race ./...
	$(PYTEST) -m slow

# Its ExecuTorch needs another torch, so it has an environment of its own. One build of the extension serves both.
NEWEST := $(CACHE)/venv-newest
test-newest: build/installed
	test -d $(NEWEST) || $(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/python -m pip install --quiet -r requirements-newest.txt
	PYTHONPATH=python $(call PYTEST_IN,$(NEWEST)) $(addprefix tests/test_,api_surface.py delegates.py export.py llm_operators.py newer_api.py) \
		'tests/test_shipping.py::test_each_architecture_follows_peft[llama]'

# The oldest release that pyproject.toml allows, and the newest. `make test-torch-2.9.1` tries any other.
test-torch: test-torch-2.6.0 test-torch-newest
test-torch-newest: test-torch-2.16.0

# The development build serves here too, with the metadata that it left in python/. There is no ExecuTorch.
test-torch-%: build/installed
	test -d $(CACHE)/torch-$* || $(PYTHON) -m venv $(CACHE)/torch-$*
	$(CACHE)/torch-$*/bin/python -m pip install --quiet torch==$* msgspec numpy pytest pytest-xdist safetensors tabulate tqdm \
		accelerate==1.16.0 datasets==5.2.0 matplotlib==3.11.2 peft==0.22.0 transformers==5.27.1 trl==1.21.0
	PATH=$$PATH:$(BIN) PYTHONPATH=$(CURDIR)/python $(call PYTEST_IN,$(CACHE)/torch-$*) -m 'sampled or not slow' --without-exporter

# What runs on each other platform. tests/conftest.py skips the tests among these that need the exporter.
PORTABLE := --without-exporter $(patsubst %,tests/test_%.py,programs training data saving fusion packed_products providers quantize cli)

test-windows: $(DEV_STAMP)
	PATH=$(BIN):$$PATH tools/platforms/windows.sh $(CACHE)/windows $(PORTABLE)

test-arm64: $(DEV_STAMP)
	PATH=$(BIN):$$PATH tools/platforms/arm64.sh $(CACHE)/arm64 $(PORTABLE)

wheel: $(DEV_STAMP)
	PATH=$(BIN):$$PATH tools/platforms/manylinux.sh $(CACHE)/cross

wheel-macos: $(DEV_STAMP)
	PATH=$(BIN):$$PATH tools/platforms/macos.sh $(CACHE)/cross

lint: dev $(GOLANGCI)
	$(GOLANGCI) run
	GOOS=windows $(GOLANGCI) run
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

api:
	tools/api/check.sh

cross:
	for target in windows/amd64 darwin/arm64 linux/arm64; do \
		CGO_ENABLED=0 GOOS=$${target%/*} GOARCH=$${target#*/} sh -c 'go build ./... && go vet ./...' || exit; \
	done

FUZZ_TIME ?= 10m
# Shrinking each find from the transformer seed would otherwise take most of the time.
FUZZ_FLAGS = -fuzztime $(FUZZ_TIME) -fuzzminimizetime 1s
fuzz: fuzz-json
	go test ./datamap -run '^$$' -fuzz FuzzOpenPTD $(FUZZ_FLAGS)
	go test ./datamap -run '^$$' -fuzz FuzzOpenSafetensors $(FUZZ_FLAGS)
	go test ./internal/format/packed -run '^$$' -fuzz FuzzOpen $(FUZZ_FLAGS)
	go test ./internal/format/xnnpack -run '^$$' -fuzz FuzzNeeds $(FUZZ_FLAGS)
	go test ./program -run '^$$' -fuzz FuzzOpenProgram $(FUZZ_FLAGS)
	go test ./program -run '^$$' -fuzz FuzzOpenBundle $(FUZZ_FLAGS)
	go test ./internal/format/pytree -run '^$$' -fuzz FuzzParse $(FUZZ_FLAGS)
	go test ./internal/diff -run '^$$' -fuzz FuzzRecord $(FUZZ_FLAGS)
	go test ./internal/diff -run '^$$' -fuzz FuzzOutline $(FUZZ_FLAGS)
	go test ./internal/planner/schedule -run '^$$' -fuzz FuzzLower $(FUZZ_FLAGS)

# CI runs these for a few thousand inputs each.
fuzz-json:
	go test ./internal/model/export -run '^$$' -fuzz FuzzRecord $(FUZZ_FLAGS)
	go test ./internal/format/checkpoint -run '^$$' -fuzz FuzzIndex $(FUZZ_FLAGS)
	go test ./internal/model/lora -run '^$$' -fuzz FuzzConfig $(FUZZ_FLAGS)

bench: dev
	$(BIN)/python -m pip install --quiet bitsandbytes==0.51.0
	PATH=$(BIN):$$PATH python benchmarks/lengths.py $(LENGTHS)
	PATH=$(BIN):$$PATH python benchmarks/resident.py $(RESIDENT)
	PYTHONPATH=tools $(BIN)/python benchmarks/training.py $(BENCH)
	PATH=$(BIN):$$PATH PYTHONPATH=tools python benchmarks/dequantizing.py
	PATH=$(BIN):$$PATH python benchmarks/learning.py
	$(BIN)/python benchmarks/under_trl.py
	$(BIN)/python benchmarks/families.py
	$(BIN)/python benchmarks/precision.py
	$(BIN)/python benchmarks/files.py
	PATH=$(BIN):$$PATH python benchmarks/scaling.py

# The quickest look at a machine: a step of SmolLM2-135M, here and in PEFT.
bench-step: dev
	$(BIN)/python benchmarks/step.py

notebook: dev
	PATH=$(BIN):$$PATH jupyter nbconvert --to notebook --execute examples/finetune.ipynb --output-dir build

# Needs llvm-mc, which encodes the NEON instructions.
generate:
	go generate ./...

# Needs flatc, of the release that go.mod has for google/flatbuffers.
schemas:
	cd internal/format/schema && for name in pte ptd bpte etdp xnn; do \
		flatc --go --gen-onefile --go-namespace $$name -o $$name $$name.fbs || exit; \
	done
	gofmt -w internal/format/schema

reference: dev
	$(BIN)/python tools/make_reference.py

programs: dev
	PATH=$(BIN):$$PATH python tools/make_programs.py tests/data/programs
	PATH=$(BIN):$$PATH python tools/make_decoders.py tests/data/decoders
	PATH=$(BIN):$$PATH python tools/make_demo.py examples/tiny_phi3

# A large export is quick to make, and is not stored.
exports: dev
	rm -rf tests/data/exports .pytest_cache/d/exports
	$(PYTEST) -m 'sampled or not slow'
	cp -r .pytest_cache/d/exports tests/data
	find tests/data/exports -size +500k -exec dirname {} + | xargs rm -rf

dev: $(DEV_STAMP) build/installed

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(DEV_STAMP): | $(BIN)/python
	$(BIN)/python -m pip install -r requirements-dev.txt
	rm -f $(VENV)/.dev-* && touch $@

$(LINK_STAMP): | $(BIN)/python
	rm -f $(VENV)/.link-* && touch $@

build/installed: $(LINK_STAMP) $(GO_SOURCES) go.mod pyproject.toml setup.py python/executorch_go/__init__.py
	$(BIN)/python -m pip install --quiet --constraint requirements-dev.txt --editable .
	mkdir -p build && touch $@

$(GOLANGCI):
	GOBIN=$(dir $@) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_VERSION)
