# Each target sets up what it needs in .venv, except gpu-check, which uses $(PYTHON) as it is.
PYTHON ?= python3
BIN := .venv/bin
# Ruff finds *.py by itself; these are the Python scripts without that ending.
SCRIPTS = $(shell grep -l '^../usr/bin/env python' $$(find bin tools -maxdepth 1 -type f))

.PHONY: help demo test lint kaldi benchmark gpu-check
# Targets share one environment, which two installers must not change at once.
.NOTPARALLEL:

help:
	@echo "make demo       train and test a spoken-digit classifier"
	@echo "make test       run the tests; those against Kaldi need 'make kaldi' or KALDI_BIN"
	@echo "make lint       check style, types and the direction of imports"
	@echo "make kaldi      install Kaldi in .kaldi, with micromamba, mamba or conda"
	@echo "make benchmark  time our programs beside Kaldi's; options go in ARGS"
	@echo "make gpu-check  test and time the CUDA backend on a real GPU; installs nothing"

demo: .venv/installed-feats
	VIRTUAL_ENV="$$PWD/.venv" egs/digits/run.sh

test: .venv/installed-test
	$(BIN)/python -m pytest -n 2 $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check . $(SCRIPTS)
	$(BIN)/ruff format --check . $(SCRIPTS)
	$(BIN)/mypy
	$(BIN)/lint-imports

kaldi:
	tools/install-kaldi

benchmark: .venv/installed-feats $(if $(KALDI_BIN)$(findstring --no-kaldi,$(ARGS)),,kaldi)
	$(BIN)/python tools/benchmark $(ARGS)

gpu-check:
	$(PYTHON) tools/gpu-check

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit("nnet needs Python 3.11 or newer: try make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv

# One stamp for each extra of setup.cfg.
.venv/installed-%: setup.cfg | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@
