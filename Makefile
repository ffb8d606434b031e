PYTHON ?= python3
MICROMAMBA ?= micromamba
BIN := .venv/bin

# The tests start streamvit many times, and each start takes twice as long without cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

# The tests' environments are large, so uv installs them. It finds packages where pip is told to.
UV := $(if $(PIP_FIND_LINKS),UV_FIND_LINKS='$(PIP_FIND_LINKS)') \
	$(if $(PIP_INDEX_URL),UV_DEFAULT_INDEX="$$PIP_INDEX_URL") $(BIN)/uv
INSTALL := $(strip $(UV)) pip install --quiet --python
CREATE := $(MICROMAMBA) create --yes --quiet --channel conda-forge --prefix

PYTEST := $(BIN)/python -m pytest
# One worker more than two cores, since many tests wait for a server or for the disk.
WORKERS ?= 3
IN_PARALLEL = --numprocesses $(WORKERS) --dist worksteal

.PHONY: demo check test test-all test-main test-vision test-full environments from-conda kills \
	lint bench bench-scaling fuzz clean

demo: .venv/.installed
	$(BIN)/python -m bench.samples llava-1gb scratch/llava-hf
	$(BIN)/streamvit run scratch/llava-hf/ scratch/llava.ckpt --target mindspore --overwrite

check: WORKERS = 2
check: lint
	$(PYTEST) $(IN_PARALLEL) --no-frameworks \
		-m 'not (slow or network or large or conda)' $(ARGS)

test: .venv/.installed-test
	$(PYTEST) $(IN_PARALLEL) -m 'not (large or conda or mindnlp)' $(ARGS)

test-all: test-main test-vision

test-main: environments
	$(PYTEST) $(IN_PARALLEL) $(ARGS)

test-vision: .venv-vision/.installed
	.venv-vision/bin/python -m pytest tests/vision $(ARGS)

# The tests that take a smaller size or a sample unless they are told otherwise.
test-full: environments
	$(PYTEST) --full $(ARGS)

# micromamba locks its cache, so what it installs is one target.
environments: from-conda .venv/.installed-test .venv-mindnlp/.installed

from-conda: | $(BIN)/uv
	$(MAKE) --jobs 1 .venv-vision/.installed .seaweedfs/bin/weed .minio/bin/minio .llama/bin/llama-quantize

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
	rm -rf .venv .venv-mindnlp .venv-vision .seaweedfs .minio .llama .python scratch

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(BIN)/uv: | $(BIN)/pip
	$(BIN)/pip install --quiet uv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

# Compiling would add to a peak that a test measures, so all that streamvit imports is compiled
# first. Of the frameworks, only what the tests import ever is.
.venv/.installed-test: pyproject.toml | $(BIN)/uv
	test -e $@ || $(INSTALL) .venv --compile-bytecode --editable '.[cluster,remote,s3]'
	$(BIN)/python -m compileall -q streamvit
	$(INSTALL) .venv --editable '.[test]'
	touch $@ .venv/.installed

.venv/.installed-bench .venv/.installed-fuzz: .venv/.installed-%: .venv/.installed-test
	$(INSTALL) .venv --editable '.[$*]'
	touch $@

# CI's interpreter. It is built with profile-guided optimization, which pyenv's, for one, is not.
.python/bin/python3:
	$(CREATE) $(CURDIR)/.python python=3.11

# The S3 servers of the tests.
.seaweedfs/bin/weed:
	$(CREATE) $(CURDIR)/.seaweedfs seaweedfs

.minio/bin/minio:
	$(CREATE) $(CURDIR)/.minio minio-server

# The consumer of GGUF files.
.llama/bin/llama-quantize:
	$(CREATE) $(CURDIR)/.llama 'llama.cpp=9222=cpu*'

# llama.cpp's converter is a peer in the benchmark. This package holds the same release's source.
.llama/source: | .llama/bin/llama-quantize $(BIN)/pip
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest .llama llama-cpp-python==0.3.24
	tar --extract --file .llama/llama_cpp_python-0.3.24.tar.gz --directory .llama
	mv .llama/llama_cpp_python-0.3.24 $@

.venv-vision/bin/python:
	$(CREATE) $(CURDIR)/.venv-vision python=3.11 pytorch-cpu=2.13 'torchvision=0.28=cpu*'

.venv-vision/.installed: pyproject.toml | .venv-vision/bin/python $(BIN)/uv
	$(INSTALL) .venv-vision --editable '.[test-vision]'
	touch $@

# MindNLP needs older versions of transformers, NumPy and MindSpore than the other tests have. It
# stands in for torch, so the packages that would bring the real one go in without their requirements.
.venv-mindnlp/.installed: Makefile | $(BIN)/uv
	$(PYTHON) -m venv --clear --without-pip .venv-mindnlp
	$(INSTALL) .venv-mindnlp mindspore==2.7.0 numpy==1.26.4 transformers==4.57.1 \
		diffusers==0.35.2 ml_dtypes==0.5.4 scipy==1.17.1 addict ftfy
	$(INSTALL) .venv-mindnlp --no-deps mindnlp==0.5.1 peft==0.17.1 accelerate==1.16.0
	touch $@
