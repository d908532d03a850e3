PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
EXAMPLES := image_variable_size seq2seq_translation sparse_tuples

.PHONY: demo test test-lowest test-newest lint

demo: $(INSTALLED)
	for example in $(EXAMPLES); do $(BIN)/python -m $$example.broken || exit 1; done
	for example in $(EXAMPLES); do $(BIN)/python -m $$example.fixed || exit 1; done

test: $(INSTALLED)
	$(BIN)/python -m pytest -n 2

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
