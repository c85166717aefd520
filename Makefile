# The first of these that is new enough and can make a venv. RHEL 9's python3 is 3.9, beside a python3.N of choice.
PYTHON ?= python3 python3.14 python3.13 python3.12 python3.11 python3.10
PROBE = import sys, ensurepip; sys.exit(sys.version_info < (3, 10))
FOUND = $(shell for python in $(PYTHON); do "$$python" -c '$(PROBE)' 2>/dev/null && echo "$$python" && break; done)
NO_PYTHON = Python 3.10 or later with venv is needed: install python3-venv (Debian, Ubuntu) or python3.12 (RHEL), or set PYTHON
MAKE_VENV = $(or $(FOUND),$(error $(NO_PYTHON))) -m venv

VENV ?= .venv
BIN = $(VENV)/bin
READY = $(VENV)/.ready
TOOLS = .venv-ansible
# A package build needs only pip, to fetch the libraries that it bundles.
BUILDER = build/venv

# Two workers to a core, since a test waits for as long as it works.
WORKERS ?= $(shell expr 2 \* $$(nproc))
# The tests sync thousands of small files, which costs nothing in memory. A container's /dev/shm is small and noexec.
IN_MEMORY = $(shell findmnt -nb -o AVAIL,OPTIONS /dev/shm | awk '$$1 > 2^30 && !/noexec/ { print "/dev/shm"; exit }')
PYTEST = PYTHONDONTWRITEBYTECODE= TMPDIR="$(or $(IN_MEMORY),$(TMPDIR),/tmp)" $(BIN)/pytest -n $(WORKERS) --dist worksteal

.PHONY: demo test test-all lint test-system test-kubernetes test-qemu test-debian13 test-pythons test-hardware soak bench bench-kubernetes deb rpm clean

demo: $(READY)
	MIGD=$(BIN)/migd sh examples/demo.sh

test: $(READY)
	$(PYTEST) -m 'not exhaustive'

# With the sweeps, the random walks and the brute force.
test-all: $(READY)
	$(PYTEST)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The next four boot Debian guests. They need root, and the packages that .ci/run installs.
test-system: $(READY) $(TOOLS)/.ready
	PATH="$(abspath $(TOOLS))/bin:$$PATH" $(BIN)/pytest -n 3 --dist worksteal tests/guests \
	    --ignore tests/guests/test_qemu.py --ignore tests/guests/test_kubernetes.py

# One cluster at a time, since each keeps two cores busy. It also needs micromamba.
test-kubernetes: $(READY)
	$(BIN)/pytest tests/guests/test_kubernetes.py

test-qemu: $(READY)
	$(BIN)/pytest tests/guests/test_qemu.py

test-debian13: $(READY)
	GUEST_IMAGE=trixie $(BIN)/pytest tests/guests/test_packages.py -k 'life and deb'

# The oldest and the newest supported Python. Debian's own, which lies between them, runs in the guests.
test-pythons:
	set -e; for version in 3.10 3.14; do \
	    test -d build/python$$version || micromamba create -qy -p $(CURDIR)/build/python$$version -c conda-forge python=$$version; \
	done
	$(MAKE) test PYTHON=build/python3.10/bin/python VENV=.venv-3.10
	$(MAKE) test-all PYTHON=build/python3.14/bin/python VENV=.venv-3.14

# Changes a real GPU, after asking. See docs/guides/selftest.md.
test-hardware: $(READY)
	$(if $(GPU),,$(error name a spare GPU, as in `make test-hardware GPU=0`))
	$(BIN)/migd selftest $(GPU) $(if $(REPORT),--report "$(REPORT)") $(if $(SIMULATE),--simulate "$(SIMULATE)")

soak: $(READY)
	SOAK_MOVES=10000 $(PYTEST) tests/run/test_random_walks.py

bench: $(READY)
	$(BIN)/python benchmarks/run.py
	$(BIN)/python benchmarks/bench.py

# It needs what test-kubernetes needs.
bench-kubernetes: $(READY)
	PYTHONPATH=. $(BIN)/python benchmarks/node_label.py

deb rpm: $(BUILDER)/.ready
	sh packaging/build.sh $@ $(BUILDER)/bin/python

clean:
	rm -rf build dist

$(READY): pyproject.toml
	test -x $(BIN)/pip || $(MAKE_VENV) $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/python -m compileall -q migd hooks
	touch $@

$(BUILDER)/.ready:
	$(MAKE_VENV) $(BUILDER)
	touch $@

$(TOOLS)/.ready:
	$(MAKE_VENV) $(TOOLS)
	$(TOOLS)/bin/pip install --quiet ansible-core ansible-lint
	touch $@
