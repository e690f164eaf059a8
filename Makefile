# Needs Python 3.11 or later and Rust. Each target sets up what it lacks, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# More requirements for the environment, such as PINS='torch==2.11.*'.
PINS ?=
# Passed on to the target's command, such as ARGS='--against inductor'.
ARGS ?=

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
export VIRTUAL_ENV := $(abspath $(VENV))
export PYO3_PYTHON := $(BIN)/python
# Trust the certificates that the system trusts, as pip and cargo do behind a proxy.
export UV_SYSTEM_CERTS ?= 1

# Without bytecode, the first compile would be timed with Python's own compiling of torch.
BYTECODE ?= --compile-bytecode
INSTALL := $(BIN)/uv pip install $(BYTECODE) --requirements pyproject.toml $(PINS:%='%')
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal
RUST := Cargo.toml $(shell find rust -name '*.rs')

.PHONY: demo test test-all conformance zoo bench gpu-check gpu-estimate setup lint test-rust test-dist format

demo: $(VENV)/.demo $(VENV)/.built
	$(BIN)/firesteel demo $(ARGS)

test: setup
	$(PYTEST) -m 'not slow' $(ARGS)

test-all: setup
	$(PYTEST) $(ARGS)

conformance: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.conformance $(ARGS)

zoo: setup
	OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 $(BIN)/python -m tests.zoo $(ARGS)

bench: setup
	$(BIN)/python -m benches $(ARGS)

# Builds and installs nothing, so it runs with no Rust and no network.
gpu-check:
	$(PYTHON) -m benches.gpu $(ARGS)

gpu-estimate: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m benches.gpu.estimate $(ARGS)

setup: $(VENV)/.dev $(VENV)/.built

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/python -m tests.private_apis python/firesteel
	$(BIN)/mypy
	$(BIN)/stubtest --mypy-config-file pyproject.toml firesteel._core
	cargo fmt --check
	cargo clippy --all-targets -- -D warnings

# The test binary links libpython, which may be outside the loader's path.
test-rust: $(VENV)/.tools
	LD_LIBRARY_PATH="$$(python -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))'):$$LD_LIBRARY_PATH" cargo test

test-dist: setup
	.ci/dist

format: setup
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	cargo fmt

$(VENV)/.tools:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("firesteel needs Python 3.11 or later. Name one with: make PYTHON=python3.12")'
	@command -v cargo >/dev/null || { echo "firesteel needs Rust to build. See https://rustup.rs" >&2; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv 'maturin>=1.9.4,<2'
	touch $@

$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml $(VENV)/.tools
	$(INSTALL) --extra $*
	touch $@

# With no isolation the interpreter's path stays the same, so cargo rebuilds only what changed.
$(VENV)/.built: pyproject.toml $(RUST) $(VENV)/.tools
	$(BIN)/uv pip install --no-deps --no-build-isolation --reinstall-package firesteel --editable .
	$(BIN)/python -m compileall -q python
	touch $@
