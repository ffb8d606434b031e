PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench clean

demo: .venv/.installed
	$(BIN)/python -m bench.samples llava-1gb scratch/llava-hf
	$(BIN)/streamvit run scratch/llava-hf/ scratch/llava.ckpt --target mindspore --overwrite

test: .venv/.installed-test
	$(BIN)/python -m pytest $(ARGS)

lint: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.installed
	$(BIN)/python -m bench $(ARGS)

clean:
	rm -rf .venv scratch

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@ .venv/.installed
