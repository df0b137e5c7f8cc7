# Every target installs what it needs. The trainers' environments are large, so checkouts share them.
PYTHON ?= python3
export SWIFTGUARD_ENVS ?= $(HOME)/.cache/swiftguard-envs
# Or the package and the tests would be compiled anew in every process.
unexport PYTHONDONTWRITEBYTECODE
BIN := .venv/bin
trainers = $(foreach name,$(1),$(SWIFTGUARD_ENVS)/$(name)/lock.txt)
LOCKS ?= $(basename $(notdir $(wildcard tests/envs/*.in)))
# Tests are handed out one at a time, in the order that tests/conftest.py gives them: the longest first.
# Three keep two cores busy, since many tests wait for a process or for a shared run.
PYTEST := $(BIN)/pytest -n 3 --dist load --maxschedchunk 1 --durations 15
LATER := trainer(env='swift2') or trainer(env='swift3') or extended

.PHONY: demo demo-gpu test quick lint test-versions lock gpu-check gpu-wheels bench bench-speed bench-cuda bench-size bench-savers bench-checks bench-rehearsal bench-overhead bench-preemption bench-rollouts bench-sharded bench-work recipes dist FORCE

demo: .venv/installed $(call trainers,swift4)
	$(BIN)/python -m examples.demo

demo-gpu: .venv/installed $(call trainers,vision)
	$(BIN)/python -m examples.demo_gpu

test:
	@$(MAKE) --no-print-directory -j 3 lint $(call trainers,vision swift4 trl bitsandbytes)
	$(PYTEST) -m "not ($(LATER))" $(ARGS)

quick: .venv/installed
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow and not trainer" $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-versions:
	@$(MAKE) --no-print-directory -j 3 .venv/installed $(call trainers,vision swift4 swift3 swift2 $(LAYERS))
	$(PYTEST) -m "$(LATER)" $(ARGS)

# Takes the newest versions that tests/envs/NAME.in allows. For only some: make lock LOCKS="dev swift4"
lock: .venv/installed
	$(BIN)/python tests/envs/lock.py $(LOCKS)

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

# With a GPU it runs in $(PYTHON) as it is, like gpu-check.
bench-speed:
	@if $(PYTHON) -c 'import torch; assert torch.cuda.is_available()' 2> /dev/null; then python=$(PYTHON); \
	else $(MAKE) --no-print-directory .venv/installed $(call trainers,swift4 vision) && python=$(BIN)/python; fi; \
	$$python -m benchmarks.speed $(ARGS)

bench-work: .venv/installed $(call trainers,vision)
	$(BIN)/python -m benchmarks.work $(ARGS)

bench-cuda: .venv/installed $(call trainers,vision)
	$(BIN)/python -m benchmarks.cuda_recipes $(ARGS)

bench-size: .venv/installed $(call trainers,vision)
	$(BIN)/python -m benchmarks.size $(ARGS)

bench-savers: .venv/installed $(call trainers,swift4 vision)
	$(BIN)/python -m benchmarks.savers $(ARGS)

bench-checks: .venv/installed $(call trainers,swift4)
	$(BIN)/python -m benchmarks.checks $(ARGS)

bench-rehearsal: .venv/installed $(call trainers,swift4 peers)
	$(BIN)/python -m benchmarks.rehearsal $(ARGS)

bench-overhead: .venv/installed
	$(BIN)/python -m benchmarks.overhead
	$(BIN)/python -m benchmarks.recovery
	$(BIN)/python benchmarks/diagnose_speed.py
	$(BIN)/python -m benchmarks.nightly

bench-preemption: .venv/installed $(call trainers,swift4)
	$(BIN)/python -m benchmarks.preemption $(ARGS)

bench-rollouts: .venv/installed $(call trainers,vision)
	$(BIN)/python -m benchmarks.rollouts $(ARGS)

bench-sharded: .venv/installed $(call trainers,swift4)
	$(BIN)/python -m benchmarks.sharded $(ARGS)

recipes: .venv/installed $(call trainers,swift4 vision)
	$(BIN)/python -m recipes.regenerate $(ARGS)

dist: .venv/installed
	$(BIN)/python -m build

.venv/installed: pyproject.toml tests/envs/dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint tests/envs/dev.txt --editable '.[cluster,dev]'
	touch $@

# Not environments, but folders that a test adds to one: DeepSpeed to the CUDA one, and the others to swift4.
# torchaudio's compiled parts do not load beside the CPU build of torch, and LLaMA-Factory only imports it.
LAYERS := deepspeed deepspeed-oldest trl bitsandbytes llamafactory axolotl
$(call trainers,deepspeed): $(call trainers,vision)
$(call trainers,$(filter-out deepspeed,$(LAYERS))): $(call trainers,swift4)
$(call trainers,deepspeed-oldest): BUILD_FLAGS := --no-build-isolation # its setup.py imports torch
$(call trainers,$(LAYERS)): $(SWIFTGUARD_ENVS)/%/lock.txt: tests/envs/%.txt FORCE
	@cmp -s $< $@ || { set -ex; rm -rf $(@D); DS_ACCELERATOR=cpu $(dir $(filter %/lock.txt,$^))bin/pip install \
		--quiet --no-deps --no-compile $(BUILD_FLAGS) --target $(@D) -r $<; rm -f $(@D)/torchaudio/lib/*.so; cp $< $@; }

# By content, not by date, since a fresh clone is always newer. The second install is for a machine whose build of
# torch needs more than the CPU build that was locked.
$(SWIFTGUARD_ENVS)/%/lock.txt: tests/envs/%.txt FORCE
	@cmp -s $< $@ || { set -ex; $(PYTHON) -m venv --clear $(@D); $(@D)/bin/pip install --quiet --no-deps -r $<; \
		$(@D)/bin/pip check || $(@D)/bin/pip install --quiet -r $<; cp $< $@; }
	@cp -u tests/envs/startup.pth $(@D)/lib/python*/site-packages/
