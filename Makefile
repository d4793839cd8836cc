# Each target sets up what it needs in .venv, from Python 3.11 or newer alone.
PYTHON ?= $(shell command -v python3.11 || command -v python3)
VENV := .venv
BIN := $(VENV)/bin
DIGITS := examples/digits
DEMO := $(DIGITS)/model.onnx --eval $(DIGITS)/eval --output build/demo/
LOWEST := .venv-lowest
BENCH := .venv-bench
OPTIMUM := .venv-optimum
MODELOPT := .venv-modelopt
CORPUS ?= $(HOME)/.cache/lpconvert-bench/corpus

.PHONY: demo test test-downloads test-lowest lint bench

demo: $(VENV)/.installed
	$(BIN)/lpconvert fuse $(DEMO)
	$(BIN)/lpconvert fp16 $(DEMO) --calib $(DIGITS)/calib
	$(BIN)/lpconvert quantize $(DEMO) --calib $(DIGITS)/calib --report build/demo/model.int8.html

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

# Fetches a pretrained model, and builds and installs the package.
test-downloads: $(VENV)/.installed-dev
	$(BIN)/pytest -m download -n 2 --dist loadfile

# onnx's converter between opsets has changed what it gets wrong, so those tests run too.
test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/pytest -m '' tests/release/test_lowest_bounds.py tests/passes/test_raise_opset.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@ $(VENV)/.installed

# The oldest wheels are for Python 3.11.
# It is installed as docs/getting-started.md says for an ONNX Runtime of one's own.
$(LOWEST)/.installed: pyproject.toml tools/lowest_bounds.py
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python tools/lowest_bounds.py > $(LOWEST)/bounds.txt
	$(LOWEST)/bin/pip install --quiet --disable-pip-version-check -r $(LOWEST)/bounds.txt hypothesis pytest
	$(LOWEST)/bin/pip install --quiet --disable-pip-version-check --no-deps --editable .
	touch $@

# The peers and PyTorch get an environment of their own. docs/benchmarks.md explains ARGS.
bench: $(BENCH)/.installed $(MODELOPT)/.installed $(if $(wildcard $(CORPUS)/*),,$(BENCH)/.installed-corpus) \
		$(if $(and $(wildcard $(CORPUS)/smollm2),$(wildcard $(CORPUS)/gpt2)),,$(OPTIMUM)/.installed)
	OPTIMUM_CLI=$(OPTIMUM)/bin/optimum-cli MODELOPT_PYTHON=$(MODELOPT)/bin/python \
		$(BENCH)/bin/python -m benchmarks $(ARGS) --corpus $(CORPUS)

$(BENCH)/.installed: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv $(BENCH)
	$(BENCH)/bin/pip install --quiet --disable-pip-version-check --editable '.[tensorrt]' -r benchmarks/requirements.txt
	touch $@

$(BENCH)/.installed-corpus: benchmarks/requirements-corpus.txt | $(BENCH)/.installed
	$(BENCH)/bin/pip install --quiet --disable-pip-version-check -r $<
	touch $@

$(OPTIMUM)/.installed: benchmarks/requirements-optimum.txt
	$(PYTHON) -m venv $(OPTIMUM)
	$(OPTIMUM)/bin/pip install --quiet --disable-pip-version-check -r $<
	touch $@

$(MODELOPT)/.installed: benchmarks/requirements-modelopt.txt
	$(PYTHON) -m venv $(MODELOPT)
	$(MODELOPT)/bin/pip install --quiet --disable-pip-version-check -r $<
	touch $@
