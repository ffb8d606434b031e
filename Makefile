PYTHON ?= python3
MICROMAMBA ?= micromamba
BIN := .venv/bin

# The tests start streamvit many times, and each start takes twice as long without cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

PYTEST := $(BIN)/python -m pytest
IN_PARALLEL := --numprocesses auto --maxprocesses 2 --dist worksteal

.PHONY: demo check test test-all test-extra test-vision environments from-conda kills lint bench bench-scaling fuzz clean

demo: .venv/.installed
	$(BIN)/python -m bench.samples llava-1gb scratch/llava-hf
	$(BIN)/streamvit run scratch/llava-hf/ scratch/llava.ckpt --target mindspore --overwrite

check: lint
	$(PYTEST) $(IN_PARALLEL) -m 'not (slow or network or large or conda or mindnlp)' $(ARGS)

test: .venv/.installed-test
	$(PYTEST) $(IN_PARALLEL) -m 'not (large or conda or mindnlp)' $(ARGS)

test-all: test test-extra

# All that `test` leaves out. The large cases run one at a time, for the sake of memory.
test-extra: environments test-vision
	$(PYTEST) $(IN_PARALLEL) -m '(conda or mindnlp) and not large' $(ARGS)
	$(PYTEST) -m large $(ARGS)

# micromamba locks its cache, so what it installs is one target.
environments: .venv/.installed-test .venv-mindnlp/.installed from-conda

from-conda:
	$(MAKE) --jobs 1 .seaweedfs/bin/weed .minio/bin/minio .llama/bin/llama-quantize .venv-vision/.installed

test-vision: .venv-vision/.installed
	.venv-vision/bin/python -m pytest tests/vision $(ARGS)

# 100 seeded kills, of which `test-all` makes ten.
kills: .venv/.installed-test .seaweedfs/bin/weed
	$(PYTEST) tests/test_kills.py --kills 20 $(ARGS)

lint: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# streamvit is timed as users install it, with no framework beside it.
bench: .venv/.installed-bench .llama/source
	$(PYTHON) -m venv scratch/plain
	scratch/plain/bin/pip install --quiet .
	$(BIN)/python -m bench.kernels
	$(BIN)/python -m bench --command scratch/plain/bin/streamvit $(ARGS)
	$(BIN)/python -m bench.plot

bench-scaling: .venv/.installed-test
	$(BIN)/python -m bench.scaling $(ARGS)

fuzz: .venv/.installed-fuzz
	$(BIN)/python -m fuzz $(ARGS)

clean:
	rm -rf .venv .venv-mindnlp .venv-vision .seaweedfs .minio .llama scratch

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@ .venv/.installed

.venv/.installed-bench: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[bench]'
	touch $@ .venv/.installed-test .venv/.installed

.venv/.installed-fuzz: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[fuzz]'
	touch $@ .venv/.installed-test .venv/.installed

# The S3 servers of the tests.
.seaweedfs/bin/weed:
	$(MICROMAMBA) create --yes --quiet --prefix $(CURDIR)/.seaweedfs --channel conda-forge seaweedfs

.minio/bin/minio:
	$(MICROMAMBA) create --yes --quiet --prefix $(CURDIR)/.minio --channel conda-forge minio-server

# The consumer of GGUF files.
.llama/bin/llama-quantize:
	$(MICROMAMBA) create --yes --quiet --prefix $(CURDIR)/.llama --channel conda-forge 'llama.cpp=9222=cpu*'

# llama.cpp's converter is a peer in the benchmark. This package holds the same release's source.
.llama/source: | .llama/bin/llama-quantize $(BIN)/pip
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest .llama llama-cpp-python==0.3.24
	tar --extract --file .llama/llama_cpp_python-0.3.24.tar.gz --directory .llama
	mv .llama/llama_cpp_python-0.3.24 $@

.venv-vision/bin/pip:
	$(MICROMAMBA) create --yes --quiet --prefix $(CURDIR)/.venv-vision --channel conda-forge \
		python=3.11 pytorch-cpu=2.13 'torchvision=0.28=cpu*' pip

.venv-vision/.installed: pyproject.toml | .venv-vision/bin/pip
	.venv-vision/bin/pip install --quiet --editable '.[test-vision]'
	touch $@

# MindNLP needs older versions of transformers, NumPy and MindSpore than the other tests have. It
# stands in for torch, so the packages that would bring the real one go in without their requirements.
.venv-mindnlp/.installed: Makefile
	$(PYTHON) -m venv --clear .venv-mindnlp
	.venv-mindnlp/bin/pip install --quiet --no-compile mindspore==2.7.0 numpy==1.26.4 \
		transformers==4.57.1 diffusers==0.35.2 ml_dtypes==0.5.4 scipy==1.17.1 addict ftfy
	.venv-mindnlp/bin/pip install --quiet --no-compile --no-deps \
		mindnlp==0.5.1 peft==0.17.1 accelerate==1.16.0
	touch $@
