# Needs only Python 3.11 or later and make. uv is installed into .tools, and the locked packages into .venv.
PYTHON ?= python3
UV := UV_PYTHON_DOWNLOADS=never .tools/bin/uv
SYNC := $(UV) sync --locked --python .tools/bin/python
BIN := .venv/bin
PYTEST_ON_TWO := $(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder

.PHONY: install install-dev demo test test-drills lint test-install test-slow fuzz bench

.tools/bin/uv:
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "Headrace needs Python 3.11 or later: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .tools
	.tools/bin/python -m pip install --quiet uv==0.13.15

# For example: make install EXTRAS='eval mlflow'
install: .tools/bin/uv
	$(SYNC) --no-dev --inexact $(addprefix --extra ,$(EXTRAS))

# Some package indexes do not offer libtpu. The tests that compile for a TPU then skip, and say so.
install-dev: .tools/bin/uv
	$(SYNC) || { echo "Installing without libtpu."; $(SYNC) --no-install-package libtpu; }

demo: install
	$(BIN)/headrace run demo

test: install-dev
	$(PYTEST_ON_TWO)

# Without micromamba, the drills that need a Kubernetes control plane skip, and say so.
.tools/kubernetes: | .tools/bin/uv
	! command -v micromamba >/dev/null || \
		micromamba create --yes --quiet --prefix $(CURDIR)/$@ --override-channels -c conda-forge kubernetes-server=1.34 etcd

# Likewise for the drills that have llama.cpp and Ollama read a GGUF export.
.tools/llama.cpp: | .tools/bin/uv
	! command -v micromamba >/dev/null || \
		micromamba create --yes --quiet --prefix $(CURDIR)/$@ --override-channels -c conda-forge 'llama.cpp=9222=cpu*'

.tools/ollama: | .tools/bin/uv
	! command -v micromamba >/dev/null || \
		micromamba create --yes --quiet --prefix $(CURDIR)/$@ --override-channels -c conda-forge 'ollama=0.24.0=cpu*'

# The drills of s3:// use two servers: MinIO, and moto in an environment of its own.
.tools/minio: | .tools/bin/uv
	! command -v micromamba >/dev/null || \
		micromamba create --yes --quiet --prefix $(CURDIR)/$@ --override-channels -c conda-forge minio-server=2025.01.20

.tools/moto/ready: | .tools/bin/uv
	$(UV) venv --clear --python .tools/bin/python .tools/moto
	$(UV) pip install --quiet --python .tools/moto 'moto[s3]==5.2.7' flask flask-cors
	touch $@

# MLflow's server would hold pyarrow back, so it has an environment of its own.
.tools/mlflow/ready: | .tools/bin/uv
	$(UV) venv --clear --python .tools/bin/python .tools/mlflow
	$(UV) pip install --quiet --python .tools/mlflow mlflow==3.19.0
	touch $@

# The GPU compiler needs no GPU. Its 4 GB lie apart, or every test's process would load it.
.tools/cuda/ready: uv.lock | install-dev
	rm -rf .tools/cuda
	$(UV) pip install --quiet --python $(BIN)/python --target .tools/cuda \
		"jax-cuda13-plugin[with-cuda]==$$($(BIN)/python -c 'import jaxlib.version as v; print(v.__version__)')"
	touch $@

test-drills: install-dev $(addprefix .tools/,kubernetes llama.cpp ollama minio moto/ready mlflow/ready cuda/ready)
	$(PYTEST_ON_TWO) -m 'drill and not slow'

test-install: install-dev
	$(PYTEST_ON_TWO) -m install

FUZZ_SECONDS ?= 180
fuzz: install-dev
	for target in tfrecord_reader example_parser compiled_parser jsonl_reader split_parser; do \
		$(UV) run --no-sync --with atheris python -m tests.fuzzing $$target -max_total_time=$(FUZZ_SECONDS) || exit; \
	done

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The peers get environments of their own: torch stays out of the default install, and MaxText needs Python 3.12.
.peers/torch/ready: .tools/bin/uv
	$(PYTHON) -m venv .peers/torch
	.peers/torch/bin/python -m pip install --quiet torch==2.13.0 transformers accelerate lm-eval trl==1.21.0 peft
	touch $@

test-slow: install-dev .tools/cuda/ready .peers/torch/ready .peers/datatrove/ready
	DATATROVE_PYTHON=$(CURDIR)/.peers/datatrove/bin/python HEADRACE_TORCH_PYTHON=$(CURDIR)/.peers/torch/bin/python \
		$(BIN)/pytest -m slow

PYTHON312 ?= python3.12
.peers/maxtext/ready: .tools/bin/uv
	$(UV) venv --clear --python $(PYTHON312) .peers/maxtext
	$(UV) pip install --python .peers/maxtext --compile-bytecode -r benchmarks/maxtext-requirements.txt
	$(UV) pip install --python .peers/maxtext 'jax[tpu]==0.12.1' || echo "MaxText is installed without libtpu."
	touch $@

.peers/datatrove/ready: .tools/bin/uv
	$(UV) venv --clear --python .tools/bin/python .peers/datatrove
	$(UV) pip install --python .peers/datatrove 'datatrove[processing]==0.10.1' orjson spacy
	touch $@

.peers/torch-cuda/ready: .tools/bin/uv
	$(UV) venv --clear --python .tools/bin/python .peers/torch-cuda
	$(UV) pip install --python .peers/torch-cuda torch==2.13.0 transformers
	touch $@

ifeq ($(filter gpu gpu-checks,$(ARGS)),)
bench: install-dev .tools/minio .peers/torch/ready .peers/maxtext/ready .peers/datatrove/ready
	$(BIN)/python -m benchmarks $(ARGS)
else
bench: .peers/torch-cuda/ready
	$(MAKE) install EXTRAS=cuda
	HEADRACE_TORCH_PYTHON=$(CURDIR)/.peers/torch-cuda/bin/python $(BIN)/python -m benchmarks $(ARGS)
endif
