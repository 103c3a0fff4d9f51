VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin
INSTALLED := .venv/installed
KERNELS := .venv/kernels
PACKAGES := --constraint constraints.txt --editable '.[dev]'
TRAIN := env -u RAY_ADDRESS OMP_WAIT_POLICY=passive $(BIN)/python -c "import sys, distmc; \
	[distmc.train('demo:500', config=c, epochs=1, device='cpu', quiet=True) for c in sys.argv[1:]]"

# Python then caches the bytecode of what it imports, which is a fraction of what is installed.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install tools kernels demo test test-slow lint

install: $(KERNELS)
	-$(BIN)/python -m compileall -qq -j 0 -x '/(tests|rllib)/' distmc .venv/lib

# uv is several times quicker than pip, but does not read pip's configuration, such as a mirror.
$(INSTALLED): pyproject.toml constraints.txt .python-version
	@$(PYTHON) -c '' 2>/dev/null || { echo "$(PYTHON) was not found. Ray has no build for a later \
	Python: install $(VERSION), for example with 'uv python install $(VERSION)', or set PYTHON to its path." >&2; exit 1; }
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install uv
	$(BIN)/uv pip install --python $(BIN)/python $(PACKAGES) || $(BIN)/pip install $(PACKAGES)
	touch $@

kernels: $(KERNELS)

# Short runs fill Numba's cache. While the first compiles MCCL's sampler, the second compiles its ops.
$(KERNELS): $(INSTALLED) $(shell find distmc -name '*.py')
	$(TRAIN) mccl deep-mmmf & $(TRAIN) mccl-paper deep-mmmf-paper bpmf; \
		status=$$?; wait $$! && exit $$status
	touch $@

# SeaweedFS is the S3 server of the storage and cluster tests, which skip without it.
tools: .tools/bin/weed

.tools/bin/weed:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools --channel conda-forge seaweedfs=4.18

demo: $(INSTALLED)
	$(BIN)/distmc train demo --config configs/examples/quick.yaml

# Two processes must not spin for each other's cores.
test: $(KERNELS)
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "not slow"

# One at a time: two clusters starve each other on two cores.
test-slow: $(KERNELS)
	OMP_WAIT_POLICY=passive $(BIN)/pytest -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
