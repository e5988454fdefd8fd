PYTHON ?= python3
BIN := .venv/bin
BASE := .venv/.base
READY := .venv/.ready
# uv is many times quicker, but only pip knows of a mirror or a proxy that is set up for pip.
install = $(BIN)/uv pip install -q -p $(BIN)/python --compile-bytecode $(1) || $(BIN)/pip install -q $(1)

.PHONY: bench bench-peers demo docs fuzz soak test test-clients test-ecosystem test-lowest test-model test-newest test-slow test-studio test-upgrade lint lock studio

demo: $(BASE)
	$(BIN)/perdure demo

test: $(READY)
	$(BIN)/python tests/support/postgres_programs.py
	$(BIN)/python tests/support/temporal_programs.py
	$(BIN)/pytest -q -n auto -m 'not slow'

test-slow: $(READY)
	$(BIN)/python tests/support/postgres_programs.py
	$(BIN)/python tests/support/temporal_programs.py
	$(BIN)/pytest -q -n auto -m slow

bench: $(READY)
	$(call install,dbos)
	$(BIN)/python tests/support/postgres_programs.py
	$(BIN)/python -m benchmarks.costs
	$(BIN)/python -m benchmarks.pipeline
	$(BIN)/python -m benchmarks.queues
	$(BIN)/python -m benchmarks.replays
	$(BIN)/python -m benchmarks.compare --full --chart docs/performance.svg

bench-peers: $(BIN)/uv
	$(BIN)/uv venv -q --clear -p $(BIN)/python .venvs/peers
	$(BIN)/uv pip install -q -p .venvs/peers -e '.[openai,server]' -r benchmarks/peers.txt
	.venvs/peers/bin/python -m benchmarks.peers
	.venvs/peers/bin/python -m benchmarks.serve_compare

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

test-studio: $(READY)
	$(BIN)/pytest -q tests/studio/test_*.py tests/studio/browsing.py

test-clients: $(READY)
	cd tests/clients/js && npm ci --silent --no-audit --no-fund
	$(BIN)/pytest -q tests/clients

test-model: $(READY)
	$(call install,gguf==0.19.0 huggingface-hub==2.8.0)
	$(BIN)/python -m tests.model.programs
	$(BIN)/pytest -q tests/model

# These three have environments of their own, under .venvs.
NEWEST ?= 3.14
ECOSYSTEM := .venvs/ecosystem
LOWEST := .venvs/lowest
CORE_TESTS := tests/engine tests/langchain/test_runnables.py tests/langchain/test_tool_node.py \
	tests/langchain/test_react_agent.py tests/agents/test_agent.py tests/agents/test_outputs.py \
	tests/storage/test_codec.py tests/cli/test_run.py tests/compat/test_wrapping.py \
	--ignore tests/engine/test_differential.py --ignore tests/engine/test_drawing.py
EXTRAS := postgres,mcp,encryption,otel,temporal,server
EXTRA_TESTS := tests/server/test_runs.py tests/server/test_streams.py tests/server/test_http_settings.py \
	tests/storage/test_encryption.py tests/agents/test_mcp.py tests/tracing
TEST_TOOLS := hypothesis numpy 'psycopg[binary]' pytest pytest-timeout
NEEDS_SERVERS := postgres or temporal
# These use LangGraph, its client or LangChain, or a tool that returns a list of messages.
NEEDS_NEWER_CORE := langgraph or are_their_own or by_its_annotations or auth_handlers \
	or by_langchain or (break_the_conversation and returned2)
pytest_without = -m pytest -q --tb=short -k 'not ($(1))'

test-ecosystem: $(ECOSYSTEM)/.ready
	$(ECOSYSTEM)/bin/pytest -q --noconftest tests/ecosystem
	$(ECOSYSTEM)/bin/python -m tests.ecosystem.suites

# The extras need newer versions than the core does, so the core is tested without them first.
# One test of tracing needs the newest list of OpenTelemetry's conventions.
test-lowest: $(BIN)/uv
	$(BIN)/uv venv -q --clear -p $(BIN)/python $(LOWEST)
	$(BIN)/uv pip install -q -p $(LOWEST) $(TEST_TOOLS) langgraph-checkpoint==3.0.1
	$(BIN)/uv pip install -q -p $(LOWEST) --upgrade --resolution lowest-direct -e .
	$(LOWEST)/bin/python $(call pytest_without,$(NEEDS_SERVERS) or $(NEEDS_NEWER_CORE)) $(CORE_TESTS)
	$(BIN)/uv pip install -q -p $(LOWEST) --upgrade --resolution lowest-direct -e '.[$(EXTRAS)]'
	$(LOWEST)/bin/python $(call pytest_without,$(NEEDS_SERVERS) or the_conventions) $(EXTRA_TESTS)

test-newest: $(BIN)/uv
	$(BIN)/uv venv -q --clear -p $(NEWEST) .venvs/newest
	$(BIN)/uv pip install -q -p .venvs/newest -e '.[$(EXTRAS)]' $(TEST_TOOLS) langchain langgraph==1.3.6
	.venvs/newest/bin/python $(call pytest_without,$(NEEDS_SERVERS)) $(CORE_TESTS) $(EXTRA_TESTS)

$(ECOSYSTEM)/.ready: $(wildcard tests/ecosystem/*.txt) | $(BIN)/uv
	$(BIN)/uv venv -q --clear -p $(BIN)/python $(ECOSYSTEM)
	$(BIN)/uv pip install -q -p $(ECOSYSTEM) -e '.[server]' -r tests/ecosystem/requirements.txt
	$(BIN)/uv pip install -q -p $(ECOSYSTEM) --no-deps --python-version 3.12 \
		--target $(ECOSYSTEM)/scanned -r tests/ecosystem/scanned.txt
	touch $@

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A warning fails the build, and a link to a missing page or heading is a warning.
docs: $(READY)
	$(BIN)/sphinx-build -q --fail-on-warning --fresh-env -c docs -d build/doctrees . build/site
	@echo "Open build/site/README.html"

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
