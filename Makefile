# Every target installs what it needs. The trainers' environments are large, so checkouts share them.
PYTHON ?= python3
export SWIFTGUARD_ENVS ?= $(HOME)/.cache/swiftguard-envs
BIN := .venv/bin
trainers = $(foreach name,$(1),$(SWIFTGUARD_ENVS)/$(name)/requirements.txt)

.PHONY: demo test quick lint test-versions gpu-check bench bench-rehearsal bench-overhead recipes dist FORCE

demo: .venv/installed $(call trainers,swift4)
	$(BIN)/python examples/demo.py

test: lint $(call trainers,swift4 swift3 vision)
	$(BIN)/pytest -n 2 --dist worksteal -m "not trainer(env='swift2') and not extended" $(ARGS)

quick: .venv/installed
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow and not trainer" $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-versions: .venv/installed $(call trainers,swift4 swift3 swift2 vision)
	$(BIN)/pytest -n 2 --dist worksteal -m "trainer(env='swift2') or extended" $(ARGS)

# Runs in $(PYTHON) as it is: it needs torch, transformers and peft there, and no network.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(ARGS)

# swiftguard's dependencies in a folder, for a GPU machine that lacks them and has no network.
build/deps:
	$(PYTHON) -m pip install --quiet --target $@ click nvidia-ml-py psutil pyyaml

bench: .venv/installed $(call trainers,swift4 vision peers)
	$(BIN)/python -m benchmarks.peers $(ARGS)

bench-rehearsal: .venv/installed $(call trainers,swift4 peers)
	$(BIN)/python -m benchmarks.rehearsal $(ARGS)

bench-overhead: .venv/installed
	$(BIN)/python -m benchmarks.overhead
	$(BIN)/python -m benchmarks.recovery
	$(BIN)/python benchmarks/diagnose_speed.py
	$(BIN)/python -m benchmarks.nightly

recipes: .venv/installed $(call trainers,swift4)
	$(BIN)/python recipes/regenerate.py

dist: .venv/installed
	$(BIN)/python -m build

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[cluster,dev]'
	touch $@

# By content, not by date, since a fresh clone is always newer. torch goes first, or pip may pick another build.
$(SWIFTGUARD_ENVS)/%/requirements.txt: tests/envs/%.txt FORCE
	@cmp -s $< $@ || { set -ex; $(PYTHON) -m venv $(@D); \
		$(@D)/bin/pip install --quiet $$(grep '^torch' $<); $(@D)/bin/pip install --quiet -r $<; cp $< $@; }
