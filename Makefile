PYTHON ?= python3

.PHONY: demo test thorough lint gpu gpu-docs figures figures-docs generated images

# Compiles a spec, imports it and trains a small model, with the base install alone.
demo: .venv-demo/installed
	.venv-demo/bin/optgen compile specs/adamw.opt
	.venv-demo/bin/python -m examples.demo

test: lint
	.venv/bin/pytest --numprocesses 2

# The cases that `make test` has no time for.
thorough: .venv/installed
	.venv/bin/pytest --numprocesses 2 -m thorough

lint: .venv/installed
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy

# The GPU tests and benchmarks, in the current Python. It installs nothing, and leaves reports in $OUT or build/gpu.
# STAGES picks from smoke, tests, sanitize, targets and bench.
gpu:
	$(PYTHON) -m scripts.gpu $(STAGES)

# Writes those reports into the README and docs/benchmarks.md. OUT may name several folders.
gpu-docs: .venv/installed
	.venv/bin/python -m scripts.gpu.docs $(OUT)

# The CPU benchmarks, in the current Python. It installs nothing, and leaves reports in build/figures.
# TABLES picks from those of scripts/figures/benchmarks.py.
figures:
	$(PYTHON) -m scripts.figures $(TABLES)

# Writes those reports into the README and docs/benchmarks.md.
figures-docs: .venv/installed
	.venv/bin/python -m scripts.figures.docs

# Refreshes generated/, tests/pinned/ and the table in docs/catalogue.md.
generated: .venv/installed
	.venv/bin/python -m scripts.regenerate

images: .venv/installed
	.venv/bin/python -m scripts.draw_images

.venv-demo/installed: pyproject.toml
	test -x .venv-demo/bin/pip || $(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --editable .
	touch $@

# The pinned versions go first, so that no extra pulls in another torch.
.venv/installed: pyproject.toml requirements-test.txt
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install --requirement requirements-test.txt
	.venv/bin/pip install --editable ".[jax,plot]"
	touch $@
