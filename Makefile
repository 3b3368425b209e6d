VENV := .venv
# The distribution's Python, if it is new enough. It runs the tests a quarter faster than one built as pyenv builds it.
PYTHON ?= $(shell /usr/bin/python3 -c 'import sys; assert sys.version_info >= (3, 10); print(sys.executable)' 2>/dev/null || echo python3)
BIN := $(VENV)/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
PYTEST = $(SUDO) env GPU_WATCHDOGD_NO_SKIPS=$(NO_SKIPS) $(BIN)/pytest
NATIVE := $(wildcard probes/* systemd/* watchdogd/demo/native/* watchdogd/*/*.c) scripts/build_native.py scripts/fetch_libbpf.py
# Most tests spend their time waiting, so four workers share a core.
WORKERS ?= $(shell expr 4 \* $$(nproc))
REAL_CUDA := .cache/cuda
REAL_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/gpu-watchdogd

.PHONY: demo deb test lint test-packaging test-real test-gpu test-vm stress bench bench-guards bench-leaks clean

demo: $(VENV)/.product
	@test -z "$(SUDO)" || echo "The demo needs root, to load eBPF probes. It touches only its own processes."
	@$(SUDO) $(BIN)/gpu-watchdogd demo

# Into dist/. ARGS=arm64 builds that one alone.
deb: $(VENV)/.product
	@scripts/system-packages debhelper dpkg-dev lintian
	$(BIN)/python scripts/build_deb.py $(ARGS)
	lintian --fail-on error,warning dist/*.deb

test: $(VENV)/.tests
ifdef ARGS
	$(PYTEST) $(ARGS)
else
	$(PYTEST) -m 'alone and not stress'
	$(PYTEST) -m 'not alone' --numprocesses=$(WORKERS) --dist=worksteal
endif

# Builds the wheel, and installs it as a user would.
test-packaging: $(VENV)/.tests
	$(PYTEST) tests/packaging $(ARGS)

lint: $(VENV)/.tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

stress: $(VENV)/.tests
	$(SUDO) env GPU_WATCHDOGD_FULL=1 $(BIN)/pytest -s -m stress
	$(SUDO) env GPU_WATCHDOGD_FULL=1 $(BIN)/pytest -s tests/live/test_orphan_rounds.py

# Real torch, engines and a model, kept in REAL_CACHE. On the GPU if there is one, else on a stand-in runtime.
test-real: $(VENV)/.tests
	$(BIN)/python -m tests.real.environments $(REAL_CACHE)
	$(PYTEST) tests/real --environments=$(REAL_CACHE) $(ARGS)

# Offline, with whichever Python has torch for CUDA.
test-gpu:
	tests/gpu/run $(ARGS)

# In a QEMU guest. ARGS='-k NAME' picks scenes.
test-vm: $(VENV)/.tests
	$(SUDO) $(BIN)/pytest --override-ini=testpaths=tests/vm $(ARGS)

bench: $(VENV)/.tests
	$(SUDO) $(BIN)/python -m benchmarks $(ARGS)

bench-guards: $(VENV)/.tests
	$(SUDO) $(BIN)/python -m benchmarks.guards $(ARGS)

# ARGS may name scenes.
bench-leaks: $(VENV)/.tests
	$(BIN)/python -m tests.real.environments $(REAL_CACHE)
	$(SUDO) env REAL_CACHE=$(REAL_CACHE) $(BIN)/python -m benchmarks.public_leaks $(ARGS)

clean:
	rm -rf $(VENV) .cache dist watchdogd/_built

$(VENV)/.product: pyproject.toml $(NATIVE)
	@scripts/system-packages python3-venv
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.tests: $(VENV)/.product
	@scripts/system-packages gcc libc6-dev git pkg-config python3-dev libsystemd-dev systemd util-linux iproute2 procps zstd groff-base strace gdb g++ openssh-server openssh-client
	$(BIN)/pip install --quiet --editable '.[dev,systemd]' torch==2.13.0 numpy
	-$(BIN)/python scripts/fetch_libcuda.py $(REAL_CUDA)
	-$(BIN)/pip install --quiet --no-deps --upgrade --target .cache/ucx --requirement tests/live/ucx.txt
	-scripts/fetch-prometheus .cache/prometheus
	@touch $@
