PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-long test-rehearse lint bench corpus check-install compiler generated

demo: .venv/.product
	$(BIN)/graphpass convert testdata/sentiment -o build/sentiment_tpu --target tpu --force \
		--report build/sentiment_tpu.html

test: .venv/.dev compiler
	$(BIN)/pytest -q -n 2 --dist loadfile -m 'not long and not rehearsal'

test-long: .venv/.dev compiler
	$(BIN)/pytest -q -n 2 -m long

# Where the simulated host cannot be built, the line above the tests says why they are skipped.
test-rehearse: .venv/.dev
	-$(BIN)/graphpass rehearse --install
	$(BIN)/pytest -q -n 2 -m rehearsal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.product
	$(BIN)/python -m tools.bench

corpus: .venv/.product
	$(BIN)/python -m tools.corpus.convert

check-install: .venv/.dev
	$(BIN)/python -m tools.checks.install

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.product: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/.product

# The TPU compiler is optional. It is tried once; delete .venv/.compiler to try again.
compiler: .venv/.compiler
	@cat $<

.venv/.compiler: .venv/.dev
	@$(BIN)/python -m tools.checks.install_compiler >$@

generated: .venv/.dev
	for page in rule pass option; do $(BIN)/python -m tools.generate.$${page}_docs; done
	$(BIN)/python -m tools.generate.public_surface >tests/public_surface.txt
