PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
DRAFT ?= auto
SPEC_BENCH ?= question.jsonl
GSM8K ?= test.jsonl
PROMPT ?= Why do we have leap years?

# The shell gets these through its environment, so that quotes and $$ in them stay text.
override PROMPT := $(value PROMPT)
export MODEL DRAFT PROMPT SPEC_BENCH GSM8K OPENVINO LLAMA_CPP IK_LLAMA RELEASE

INSTALL = $(VENV)/bin/python -m pip install --quiet --constraint constraints.txt

CORE = $(wildcard hf_ahsd/kernels/csrc/*.h hf_ahsd/kernels/csrc/*.cpp)
# Installing compiles the core, so a change to it installs again.
INSTALLED = pyproject.toml constraints.txt setup.py hf_ahsd/kernels/targets.py $(CORE)

.PHONY: demo test test-slow lint bench gpu-check

# Int8 is for CPUs, so on an accelerator the demo leaves it out.
INT8 = import torch; torch.accelerator.is_available() or print("--target-precision=int8")

demo: $(VENV)/.base
	$(VENV)/bin/hf-ahsd generate --model "$$MODEL" --draft "$$DRAFT" --max-new-tokens 96 \
		--compare --max-divergence balanced $$($(VENV)/bin/python -c '$(INT8)') -- "$$PROMPT"

test: $(VENV)/.dev
	$(VENV)/bin/python -m pytest --quiet --numprocesses 2

test-slow: $(VENV)/.dev
	$(VENV)/bin/python -m pytest --quiet --numprocesses 2 -m 'slow and not long'

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(CORE) tests/native/*

bench: $(VENV)/.dev
	$(VENV)/bin/python -m eval.bench --data "$$SPEC_BENCH" --gsm8k "$$GSM8K" \
		--output bench $(PARTS) $${OPENVINO:+--openvino "$$OPENVINO"} \
		$${LLAMA_CPP:+--llama-cpp "$$LLAMA_CPP"} $${IK_LLAMA:+--ik-llama "$$IK_LLAMA"} \
		$${RELEASE:+--release "$$RELEASE"}

# It installs nothing: it runs on the torch, transformers and pytest that the machine has.
gpu-check:
	$(PYTHON) eval/gpu_check.py --output gpu-check.json

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: $(INSTALLED) | $(VENV)/bin/python
	$(INSTALL) --editable .
	touch $@

# Asked for by name, the package is already there, so pip adds its extras and compiles nothing.
$(VENV)/.dev: $(VENV)/.base
	$(INSTALL) 'hf_ahsd[dev]'
	touch $@
