PYTHON ?= python3
BIN := .venv/bin
BASE := .venv/.base
READY := .venv/.ready
# uv is many times quicker, but only pip knows of a mirror or a proxy that is set up for pip.
install = $(BIN)/uv pip install -q -p $(BIN)/python --compile-bytecode $(1) || $(BIN)/pip install -q $(1)

.PHONY: bench demo fuzz soak test test-model test-upgrade lint lock studio

demo: $(BASE)
	$(BIN)/perdure demo

test: $(READY)
	$(BIN)/python tests/support/postgres_programs.py
	$(BIN)/python tests/support/temporal_programs.py
	$(BIN)/pytest -q -n auto

bench: $(READY)
	$(call install,dbos)
	$(BIN)/python tests/support/postgres_programs.py
	$(BIN)/python -m benchmarks.costs
	$(BIN)/python -m benchmarks.compare --full --chart docs/performance.svg

soak: $(READY)
	$(BIN)/python tests/support/postgres_programs.py
	$(BIN)/python tests/support/temporal_programs.py
	$(BIN)/python -m benchmarks.soak
	$(BIN)/python -m benchmarks.cluster_soak

fuzz: $(READY)
	$(call install,atheris==3.0.0)
	found=0; for parser in bodies deltas archives importer; do \
		$(BIN)/python -m tests.fuzz $$parser || found=1; done; exit $$found

test-upgrade: $(READY)
	$(BIN)/python tests/support/postgres_programs.py
	$(BIN)/pytest -q tests/formats/upgrade.py

test-model: $(READY)
	$(call install,gguf==0.19.0 huggingface-hub==2.8.0)
	$(BIN)/python -m tests.model.programs
	$(BIN)/pytest -q tests/model

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Studio's bundle is committed, so only those who change studio/ need Node.js.
studio:
	cd studio && npm ci --silent && npm run --silent format && npx tsc && npm run --silent build

lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--all-extras --group dev pyproject.toml -o requirements.lock

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Perdure needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check uv

$(BASE): pyproject.toml requirements.lock | $(BIN)/uv
	$(call install,-c requirements.lock -e .)
	$(BIN)/python -m compileall -q src
	touch $@

$(READY): $(BASE)
	$(call install,-r requirements.lock)
	touch $@
