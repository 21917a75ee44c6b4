# Any Python bootstraps uv. uv then finds, or downloads, the version in .python-version.
PYTHON ?= python3
UV := .venv-uv/bin/uv
BIN := .venv/bin
# Without bytecode, each import of torch takes twice as long where Python may not write any.
INSTALL := $(UV) pip install --python $(BIN)/python --compile-bytecode \
	--constraints constraints.txt --editable

.PHONY: demo docs test test-matrix lint check-cuda constraints

demo: .venv/.train
	$(BIN)/dnnpipe demo --out build/demo --force

# PyTorch's threads spin, so processes that share the cores each get one.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: .venv/.everything
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.everything
	$(BIN)/python docs/generate_reference.py

# docs/development.md lists the programs that this needs.
test-matrix: .venv/.everything
	$(BIN)/pytest -m matrix

# For a machine with an NVIDIA GPU. It replaces the OpenCV in .venv with a CUDA build.
check-cuda: .venv/.everything
	$(BIN)/dnnpipe build-cuda --out build/opencv-cuda
	$(BIN)/python benchmarks/gpu.py
	$(BIN)/pytest -m gpu

# Pins the latest release of every library that pyproject.toml allows.
constraints: | $(UV)
	$(UV) pip compile pyproject.toml --all-extras --universal --upgrade --quiet \
		--python-version $$(cat .python-version) --no-header --no-annotate -o constraints.txt

# From /, because pyenv's python3 fails beside a .python-version that it has not installed.
$(UV):
	cd / && $(PYTHON) -m venv --clear "$(CURDIR)/.venv-uv"
	.venv-uv/bin/python -m pip install --quiet uv

# With pip, which `dnnpipe build-cuda` calls.
.venv/.created: .python-version | $(UV)
	$(UV) venv --clear --seed .venv
	touch $@

.venv/.train: pyproject.toml constraints.txt .venv/.created | $(UV)
	$(INSTALL) '.[train]'
	touch $@

.venv/.everything: pyproject.toml constraints.txt .venv/.created | $(UV)
	$(INSTALL) '.[train,heic,openvino,ray,serve,tensorboard,dev]'
	touch $@ .venv/.train
