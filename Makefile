PYTHON ?= python3
BIN := .venv/bin
# The compiler's wheels exist for Linux on x86-64 only; elsewhere that extra installs nothing.
EXTRAS := dev,tpu-compiler

.PHONY: demo test lint bench corpus check-install

demo: .venv/.product
	$(BIN)/graphpass convert testdata/sentiment -o build/sentiment_tpu --target tpu --force \
		--report build/sentiment_tpu.html

test: .venv/.everything
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/.everything
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.product
	$(BIN)/python -m tools.bench

corpus: .venv/.product
	$(BIN)/python -m tools.corpus_table

check-install: .venv/.everything
	$(BIN)/python -m tools.check_install

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.product: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.everything: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@ .venv/.product
