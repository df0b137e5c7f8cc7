# Every target installs what it needs. The trainers' environments are large, so checkouts share them.
PYTHON ?= python3
export SWIFTGUARD_ENVS ?= $(HOME)/.cache/swiftguard-envs
BIN := .venv/bin
trainers = $(foreach name,$(1),$(SWIFTGUARD_ENVS)/$(name)/requirements.txt)
LATER := trainer(env='swift2') or trainer(env='swift3') or extended

.PHONY: demo demo-gpu test quick lint test-versions gpu-check gpu-wheels bench bench-cuda bench-rehearsal bench-overhead recipes dist FORCE

demo: .venv/installed $(call trainers,swift4)
	$(BIN)/python -m examples.demo

demo-gpu: .venv/installed $(call trainers,vision)
	$(BIN)/python -m examples.demo_gpu

test: lint $(call trainers,swift4 vision)
	$(BIN)/pytest -n 2 --dist worksteal --durations 15 -m "not ($(LATER))" $(ARGS)

quick: .venv/installed
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow and not trainer" $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-versions: .venv/installed $(call trainers,swift4 swift3 swift2 vision deepspeed)
	$(BIN)/pytest -n 2 --dist worksteal -m "$(LATER)" $(ARGS)

# Runs in $(PYTHON) as it is, with no network.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

# What gpu-check needs on a machine with no network. GPU_PYTHON is the version of Python there.
GPU_PYTHON ?= $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_python_version())')
gpu-wheels:
	rm -rf build/wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --python-version $(GPU_PYTHON) --dest build/wheels \
		$(foreach glibc,28 27 24 17,--platform manylinux_2_$(glibc)_x86_64) -r benchmarks/gpu-wheels.txt

bench: .venv/installed $(call trainers,swift4 vision peers)
	$(BIN)/python -m benchmarks.peers $(ARGS)

bench-cuda: .venv/installed $(call trainers,vision)
	$(BIN)/python -m benchmarks.cuda_recipes $(ARGS)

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

# Not an environment, but a folder that a test adds to the CUDA one. Without it, ZeRO is not on offer there.
$(SWIFTGUARD_ENVS)/deepspeed/requirements.txt: tests/envs/deepspeed.txt $(call trainers,vision) FORCE
	@cmp -s $< $@ || { set -ex; rm -rf $(@D); \
		DS_ACCELERATOR=cpu $(SWIFTGUARD_ENVS)/vision/bin/pip install --quiet --no-deps --target $(@D) -r $<; cp $< $@; }

# By content, not by date, since a fresh clone is always newer. torch goes first, or pip may pick another build.
$(SWIFTGUARD_ENVS)/%/requirements.txt: tests/envs/%.txt FORCE
	@cmp -s $< $@ || { set -ex; $(PYTHON) -m venv $(@D); \
		$(@D)/bin/pip install --quiet $$(grep '^torch' $<); $(@D)/bin/pip install --quiet -r $<; cp $< $@; }
