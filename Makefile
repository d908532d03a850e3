PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
EXAMPLES := image_variable_size seq2seq_translation sparse_tuples

.PHONY: demo test lint

demo: $(INSTALLED)
	for example in $(EXAMPLES); do $(BIN)/python -m $$example.broken || exit 1; done
	for example in $(EXAMPLES); do $(BIN)/python -m $$example.fixed || exit 1; done

test: $(INSTALLED)
	$(BIN)/python -m pytest -n 2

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
