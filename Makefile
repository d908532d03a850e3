PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
EXAMPLES := image_variable_size seq2seq_translation sparse_tuples
LESSONS := $(EXAMPLES:%=tests/%/test_broken_then_fixed.py)

.PHONY: demo lessons test test-all test-lowest test-newest lint

demo: $(INSTALLED)
	for example in $(EXAMPLES); do $(BIN)/python -m $$example.broken || exit 1; done
	for example in $(EXAMPLES); do $(BIN)/python -m $$example.fixed || exit 1; done

# Each error reproduced, then fixed.
lessons: $(INSTALLED)
	$(BIN)/python -m pytest -q -o console_output_style=classic $(LESSONS)

test: lessons
	$(BIN)/python -m pytest -n 2 -m "not lesson and not slow"

# Adds the sweeps, the compiler, pretrained models and most launches of torchrun.
test-all: test
	$(BIN)/python -m pytest -n 2 -m slow

# In an environment of its own, with every `>=` of pyproject.toml as `==`.
test-lowest:
	test -x .venv-lowest/bin/python || $(PYTHON) -m venv .venv-lowest
	grep -oE '"[a-z-]+>=[0-9.]+"' pyproject.toml | tr -d '"' | grep -v setuptools | sed 's/>=/==/' \
		> .venv-lowest/lowest.txt
	.venv-lowest/bin/python -m pip install -c .venv-lowest/lowest.txt -e ".[wandb,test,transformers]"
	.venv-lowest/bin/python -m pytest -n 2

# In another one, with the newest release of every package that the tests can use.
test-newest:
	test -x .venv-newest/bin/python || $(PYTHON) -m venv .venv-newest
	.venv-newest/bin/python -m pip install --upgrade --upgrade-strategy eager -e ".[wandb,test,dev]"
	.venv-newest/bin/python -m pytest -n 2

lint: $(INSTALLED)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(INSTALLED): requirements.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements.txt
	touch $@

$(INSTALLED)-dev: $(INSTALLED)
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@
