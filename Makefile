PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2
COMPILE := $(BIN)/python -m compileall -q nbtrain  # the tests start many processes, which may not write bytecode

.PHONY: lab test test-slow test-thorough test-gpu test-windows check docs bench bench-times bench-counts notebooks screenshot

lab: .venv/.lab
	$(BIN)/jupyter lab --allow-root --LabApp.default_url=/lab/tree/notebooks/01_quickstart.ipynb $(LAB_FLAGS)

test: .venv/.test
	$(COMPILE)
	$(PYTEST) -m "not slow"

SIDES := colab coqui-fork coqui-original marimo models pretrained tools
test-slow: .venv/.test .venv/.browser $(SIDES:%=.side/%/.ready)
	$(COMPILE)
	OMP_NUM_THREADS=1 $(BIN)/python -m nbtrain.testing -n 2 --dist loadscope notebooks/*.ipynb
	$(PYTEST) -m "slow and not thorough" -rs --dist worksteal

test-thorough: .venv/.test .venv/.browser $(patsubst %,.side/%/.ready,colab coqui-tts ipykernel6 pretrained)
	$(PYTEST) -m thorough -rs --dist worksteal

# The accelerator tests on a real one. It needs a build of torch that has one: make test-gpu GPU_PYTHON=python3
GPU_PYTHON ?= $(BIN)/python
test-gpu:
	NBTRAIN_REAL_ACCELERATOR=1 PYTHONPATH=. $(GPU_PYTHON) -m pytest -m accelerator -rs

# The quick tests on Windows' own Python. It needs wine and micromamba.
test-windows: .side/windows/.ready
	OMP_NUM_THREADS=1 tools/windows-python .side/windows -m pytest -n 2 -m "not slow" -p no:cacheprovider $(PYTEST_FLAGS)

.side/windows/.ready: pyproject.toml constraints.txt | $(BIN)/python
	rm -rf .side/windows
	tools/windows-python .side/windows --install
	touch $@

check: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	DENO_NO_UPDATE_CHECK=1 $(BIN)/deno lint --quiet
	DENO_NO_UPDATE_CHECK=1 $(BIN)/deno fmt --quiet --check

docs: .venv/.docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# It needs two cores, and Debian's dataset-fashion-mnist and fortunes.
bench: .venv/.test .venv/.bench .side/pretrained/.ready
	.side/pretrained/bin/python -m pip install --quiet --constraint constraints.txt cleanlab
	$(BIN)/python -m benchmarks.memory
	GLOO_SOCKET_IFNAME=lo $(BIN)/torchrun --nproc_per_node 2 --master_addr 127.0.0.1 -m benchmarks.ranks
	.side/pretrained/bin/python -m benchmarks.fine_tuning
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.overhead
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.breakdown
	OMP_NUM_THREADS=1 $(MAKE) --jobs=2 --output-sync=line bench-times bench-counts

bench-times:
	$(BIN)/python -m benchmarks.limits
	$(BIN)/python -m benchmarks.unused
	$(BIN)/python -m benchmarks.panel
	$(BIN)/python -m benchmarks.past
	$(BIN)/python -m benchmarks.ranks
	$(BIN)/python -m benchmarks.fashion

bench-counts:
	.side/pretrained/bin/python -m benchmarks.labels
	.side/pretrained/bin/python -m benchmarks.bugs

notebooks: .venv/.test .side/pretrained/.ready
	$(BIN)/python tools/refresh_notebooks.py notebooks/*.ipynb
	.side/pretrained/bin/python tools/refresh_notebooks.py notebooks/pretrained/*.ipynb

screenshot: .venv/.test .venv/.browser
	PYTHONPATH=tests $(BIN)/python tools/screenshot.py
	PYTHONPATH=tests $(BIN)/python tools/animation.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp file for each extra.
.venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	touch $@

# A side environment sees all of .venv, and overrides it with packages that cannot live together.
.side/%/.ready: tests/sides/%.txt | .venv/.test
	$(BIN)/python -m venv --without-pip .side/$*
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$(echo .side/$*/lib/*/site-packages)/main.pth"
	.side/$*/bin/python -m pip install --quiet --constraint constraints.txt --requirement $<
	rm -f .side/$*/lib/*/site-packages/torchaudio/lib/*.so  # built for CUDA, and not needed
	touch $@
