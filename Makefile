PYTHON ?= python$(shell cat .python-version)
# MLServer 1.7 does not support the project's Python version.
SERVER_PYTHON ?= python3.11
BIN := .venv/bin
STUBS ?= .
MARKERS := not extended and not slow and not deploy
PROTOC = PATH="$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc --proto_path=proto \
	--python_out=$(STUBS) --mypy_out=quiet:$(STUBS)
SITE := import site; print(site.getsitepackages()[0])

.PHONY: install demo test test-unit test-slow coverage lint proto check-proto check-deploy bench gpu

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python examples/demo.py demo

test: install .peers/installed
	$(BIN)/python -m compileall -q zoogate model_server attack_client model_training  # For hundreds of child processes.
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m '$(MARKERS)' $(PYTEST_OPTIONS)

coverage:
	$(MAKE) test MARKERS='not slow and not deploy' PYTEST_OPTIONS=--cov

test-unit: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal tests/unit

test-slow: install
	$(BIN)/pytest -m slow --timeout 1200

check-deploy: install
	$(BIN)/pytest -m deploy tests/deploy

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

proto: install
	$(PROTOC) --grpc_python_out=$(STUBS) zoogate/v1/gateway.proto
	$(PROTOC) zoogate/v1/open_inference.proto

check-proto: install
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(MAKE) --silent proto STUBS="$$fresh" && \
	for stub in "$$fresh"/zoogate/v1/*; do \
		diff -u zoogate/v1/$$(basename "$$stub") "$$stub" || { echo "Stale stubs: run make proto"; exit 1; }; \
	done

# The peer libraries import from .venv too, so that both sides of a benchmark use the same torch.
.peers/installed: benchmarks/peers/requirements.txt .venv/installed
	$(PYTHON) -m venv --clear .peers
	.peers/bin/pip install --quiet --no-deps --requirement $<
	echo "import site; site.addsitedir('$$($(BIN)/python -c '$(SITE)')')" > "$$(.peers/bin/python -c '$(SITE)')/product.pth"
	touch $@

.peer-servers/%/installed: benchmarks/peers/servers/%.txt
	$(SERVER_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

SERVERS := .peer-servers/pytriton/installed .peer-servers/mlserver/installed

bench: .peers/installed $(if $(filter serving,$(or $(ONLY),serving)),$(SERVERS))
	$(BIN)/python -m benchmarks $(ONLY)

# After `make .peers/installed`, it needs no network. Only the row `auto` needs ZOOGATE_TEST_DATA.
gpu: .peers/installed
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no CUDA device.")'
	$(BIN)/pytest -m cuda
	$(BIN)/python -m benchmarks $(or $(ONLY),gpu)
