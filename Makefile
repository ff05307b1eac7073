# make demo             TorchServe and the native server, from a fresh clone
#                       its steps on TorchServe are: make archive start predict stop
# make test             lint and tests; make test-gpu for a GPU's tests and benchmark
# make test-torchserve  the callers' tests on stock TorchServe
# make test-ray         the tests on a real Ray; make test-cluster for the slow ones, not in CI
# make test-runtime     the demo and the core tests on Python 3.9 and torch 2.4; needs micromamba
# make dinov2           a pretrained model on a photograph
# make bench            against the old ways; make bench-peers against Triton, mosec and LitServe
# make soak             a long run with faults; like make fuzz, check-tensorflow and check-kserve, not in CI

SHELL := bash
MAKEFLAGS += --no-print-directory
.NOTPARALLEL:
.DELETE_ON_ERROR:
.PHONY: demo archive start predict stop dinov2 test lint test-torchserve test-ray test-cluster test-runtime test-gpu bench bench-peers soak fuzz check-tensorflow check-kserve java free-ports

PYTHON ?= python3
# The versions in constraints.txt need Python 3.11. An older one gets the newest that it can run.
PINS = $(shell $(PYTHON) -c 'import sys; sys.version_info >= (3, 11) and print("--constraint constraints.txt")')
VENV = .venv
MODELS ?= pose.mar
ADDRESS = localhost:$(shell sed -n 's/^grpc_inference_port=//p' config.properties)

export PATH := $(CURDIR)/.java/bin:$(CURDIR)/$(VENV)/bin:$(if $(JAVA_HOME),$(JAVA_HOME)/bin:)$(PATH)
unexport JAVA_HOME

# The archiver deletes $TMPDIR/NAME without asking, so it gets a temp folder of its own.
ARCHIVER = TMPDIR=build torch-model-archiver --export-path model_store --force --version 1.0
# So does the server, for its pid file and sockets: `make stop` then stops no other TorchServe.
TORCHSERVE = TMPDIR="$$(readlink .run)" TEMP="$$(readlink .run)" torchserve

# The tests start hundreds of short processes. Keep their bytecode, collect their garbage less often,
# and spare the JVM its slow optimiser.
BRIEF_PROCESSES = env -u PYTHONDONTWRITEBYTECODE OMP_NUM_THREADS=1 TENSORFERRY_BRIEF=1 JAVA_TOOL_OPTIONS=-XX:TieredStopAtLevel=1

# The four steps, on stock TorchServe

archive: build/pose.pt
	@python scripts/check_store.py pose
	$(ARCHIVER) --model-name pose --serialized-file build/pose.pt --handler handlers/tensor_handler.py

start: java free-ports
	@for archive in $(MODELS); do [ -f model_store/$$archive ] || { echo "There is no model_store/$$archive; make archive writes pose.mar." >&2; exit 1; }; done
	@mkdir -p logs; [ -d .run ] || ln -sfn "$$(mktemp -d /tmp/tensorferry-XXXXXX)" .run
	$(TORCHSERVE) --start --ncs --ts-config config.properties --model-store model_store --models $(MODELS) >logs/console.log 2>&1 || { cat logs/console.log; false; }

predict: .venv/installed
	python client/predict.py pose $(ADDRESS)

stop:
	@[ -d .run ] || echo "No server was started from here."
	[ ! -d .run ] || { $(TORCHSERVE) --stop --foreground && rm -rf "$$(readlink .run)" .run; }

# Demonstrations

# They compare the server's answer with the CPU's, and a GPU's TF32 keeps only three digits.
demo dinov2: export NVIDIA_TF32_OVERRIDE = 0

demo: java archive free-ports
	@python scripts/check_store.py old_ways
	@$(ARCHIVER) --model-name old_ways --serialized-file build/pose.pt --handler benchmarks/handlers/old_ways.py
	@scripts/with-server.sh "pose.mar old_ways.mar" "$(MAKE) predict && python -m demo.compare $(ADDRESS)"

dinov2: .venv/installed-dev
	@python scripts/check_store.py dinov2
	python -m demo.dinov2 save build/dinov2-small
	$(ARCHIVER) --model-name dinov2 --extra-files build/dinov2-small --handler handlers/dinov2_handler.py --archive-format zip-store
	python -m demo.dinov2 check model_store/dinov2.mar

build/pose.pt: demo/pose.py .venv/installed
	@mkdir -p build
	python demo/pose.py $@

# Checks

IN_GROUPS = --dist loadgroup --no-loadscope-reorder

test: java lint
	$(BRIEF_PROCESSES) pytest --numprocesses 4 $(IN_GROUPS) -m "not torchserve and not ray"

test-torchserve: java .venv/installed-dev
	$(BRIEF_PROCESSES) pytest --numprocesses 2 $(IN_GROUPS) -m torchserve

lint: .venv/installed-dev
	ruff check
	ruff format --check
	mypy
	lint-imports --no-cache

# Ray starts only where it has no way out, so the model is fetched beforehand.
OFFLINE_PYTEST = scripts/offline.sh $(BRIEF_PROCESSES) pytest

# These are too slow for CI on Ray. It runs all but test_cluster.py on the other two engines.
SLOW_ON_RAY = tests/ray/test_cluster.py tests/cpp/test_predict.py tests/served

test-ray: .venv/installed-dev build/embed.mar
	$(OFFLINE_PYTEST) -m ray $(addprefix --ignore ,$(SLOW_ON_RAY))

test-cluster: .venv/installed-dev build/embed.mar
	$(OFFLINE_PYTEST) -m ray $(SLOW_ON_RAY)

build/embed.mar: handlers/embedding_handler.py handlers/embedding.yaml .venv/installed-dev
	rm -f $@
	tensorferry pack sentence-transformers/all-MiniLM-L6-v2 --name embed --store build --batch-size 2 \
		--handler handlers/embedding_handler.py --config handlers/embedding.yaml

# The tests import grpc before tensorferry, so they need GRPC_POLL_STRATEGY; see docs/client.md.
RUNTIME ?= python3.9-torch2.4.1
test-runtime: java .venv/installed-dev build/$(RUNTIME)/installed
	$(MAKE) demo VENV=build/$(RUNTIME) --assume-new=demo/pose.py
	env -u PYTHONDONTWRITEBYTECODE OMP_NUM_THREADS=1 GRPC_POLL_STRATEGY=poll build/$(RUNTIME)/bin/python -m pytest --numprocesses 2 $(IN_GROUPS) @tests/runtimes/core.txt

# With the Python at hand, as a GPU machine may have its own torch and no network.
test-gpu:
	$(PYTHON) scripts/check_gpu.py $(if $(WHEELS),--wheels "$(WHEELS)") $(if $(REPORT),--report "$(REPORT)")

bench: java .venv/installed-dev
	python -m benchmarks.reply
	python -m benchmarks.models

bench-peers: java .venv/installed-dev build/peers/installed
	python -m benchmarks.peers $(SECTIONS)

soak: .venv/installed-dev
	python -m benchmarks.soak

FUZZ_SECONDS ?= 600
fuzz: .venv/installed-dev
	pip install --quiet --constraint constraints.txt atheris
	python -m scripts.fuzz limits
	python -m scripts.fuzz decode -max_total_time=$(FUZZ_SECONDS)
	python -m scripts.fuzz frames -max_total_time=$(FUZZ_SECONDS)
	python -m scripts.fuzz requests -max_total_time=$(FUZZ_SECONDS)
	python -m scripts.fuzz files -max_total_time=$(FUZZ_SECONDS)
	TENSORFERRY_CPP_MUTATIONS=200000 pytest tests/cpp -k mutations

check-tensorflow: .venv/installed build/tensorflow/installed
	python scripts/check_tensorflow.py build/tensorflow/bin/python

check-kserve: .venv/installed-dev build/kserve/installed
	pytest tests/triton/check_kserve.py

# Set-up

java:
	@scripts/ensure-java.sh

free-ports: .venv/installed
	@python scripts/check_ports.py

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 9) or sys.exit("Python 3.9 or later is needed: make PYTHON=python3.11 ...")'
	[ -x .venv/bin/pip ] || $(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet $(PINS) --editable .
	@touch $@

.venv/installed-dev: .venv/installed tests/brief_processes.pth
	.venv/bin/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	cp tests/brief_processes.pth .venv/lib/python*/site-packages/
	@touch $@

build/python%/installed: pyproject.toml scripts/make-runtime.sh
	scripts/make-runtime.sh $(@D) $(subst -torch, ,$*)
	@touch $@

# The real Triton is in the pytriton wheel, and gives empty outputs under NumPy 2.
# Each peer finds torch in .venv, after its own packages.
build/peers/installed: Makefile
	rm -f build/peers/*/lib/python*/site-packages/torch.pth
	$(PYTHON) -m venv build/peers/triton
	build/peers/triton/bin/pip install --quiet --no-deps nvidia-pytriton==0.7.0 numpy==1.26.4
	$(PYTHON) -m venv build/peers/mosec
	build/peers/mosec/bin/pip install --quiet mosec==0.9.8
	$(PYTHON) -m venv build/peers/litserve
	build/peers/litserve/bin/pip install --quiet litserve==0.2.19
	for own in build/peers/*/lib/python*/site-packages; do \
		realpath $(VENV)/lib/python*/site-packages > $$own/torch.pth; \
	done
	@touch $@

# KServe's client comes with its whole server, and with pins of its own.
build/kserve/installed:
	$(PYTHON) -m venv build/kserve
	build/kserve/bin/pip install --quiet kserve==0.21.0
	@touch $@

# Without --no-deps, the serving API asks for the full tensorflow as well.
build/tensorflow/installed:
	$(PYTHON) -m venv build/tensorflow
	build/tensorflow/bin/pip install --quiet tensorflow-cpu==2.22.0
	build/tensorflow/bin/pip install --quiet --no-deps tensorflow-serving-api==2.21.0
	@touch $@
