# Needs Python 3.14 and a C compiler. Pass Snakemake more arguments with ARGS="...".
PYTHON ?= python$(shell cat .python-version)
VENV_PYTHON := .venv/bin/python
INSTALL := $(VENV_PYTHON) -m pip install --quiet --constraint requirements.lock --editable

.PHONY: all install lint test benchmarks

all: .venv/core
	$(VENV_PYTHON) -m snakemake --cores 8 $(ARGS)

install: .venv/tools

lint: .venv/tools
	$(VENV_PYTHON) -m ruff check .
	$(VENV_PYTHON) -m ruff format --check .
	$(VENV_PYTHON) -m snakefmt --check Snakefile workflow
	$(VENV_PYTHON) -m mypy
	.venv/bin/lint-imports --no-cache

test: lint
	$(VENV_PYTHON) -m pytest --numprocesses 2 --dist loadfile

benchmarks: .venv/tools
	$(VENV_PYTHON) benchmarks/run.py $(ARGS)

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml requirements.lock | .venv/pyvenv.cfg
	$(INSTALL) .
	touch $@

.venv/tools: pyproject.toml requirements.lock | .venv/pyvenv.cfg
	$(INSTALL) '.[onnx,test]'
	touch .venv/core $@
