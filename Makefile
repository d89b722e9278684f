PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --quiet --disable-pip-version-check
# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint stubs check-stubs test-long test-docs test-faults test-huge test-examples \
  test-install test-interop test-node test-compose test-cluster test-dashboard test-cuda soak bench

demo: .venv-demo/ready
	.venv-demo/bin/fedscaffold demo

test: .venv/ready
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal

lint: .venv/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint

stubs: .venv-stubs/ready
	scripts/generate-stubs client_sdk

check-stubs: .venv-stubs/ready
	fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && scripts/generate-stubs "$$fresh" && \
	  diff -r -x __pycache__ "$$fresh/fedscaffold/v1" client_sdk/fedscaffold/v1

test-long test-docs test-faults test-examples test-install: .venv/ready
	$(BIN)/pytest --target=$@

# It skips without a GPU. With TEST_DEVICE=cpu, it runs the same tests on the CPU.
test-cuda: .venv/ready
	$(BIN)/pytest --target=$@

test-huge: .venv/ready
	$(BIN)/pytest -m '' tests/system/faults/huge_tensor.py

test-interop test-node test-compose test-cluster: test-%: .venv/ready
	tests/system/$*/run

# It needs `chromium` on the PATH. With SCREENSHOTS=DIR, it keeps pictures of the pages there.
test-dashboard: .venv-dashboard/ready
	.venv-dashboard/bin/pytest --target=$@

soak: .venv/ready
	$(BIN)/python -m benchmarks.soak

# The dashboard's benchmark needs `chromium` on the PATH.
bench: .venv/ready .venv-dashboard/ready
	tests/system/interop/make-venv
	$(BIN)/python -m benchmarks.rounds
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.studies
	$(BIN)/python -m benchmarks.simulated_sites
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.block_rounds
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.growth
	.venv-dashboard/bin/python -m benchmarks.dashboard

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) --no-compile -c constraints.txt \
	  -e '.[demo,dashboard,torch,opacus,sklearn,lightning,transformers,flower,cluster,dev]'
	@# Compiles only the modules that are used, and before any test has to wait for that.
	HF_HUB_OFFLINE=1 $(BIN)/python -c 'import distributed, opacus, peft, lightning, fedscaffold.sklearn, fedscaffold_service.cli'
	touch $@

.venv-demo/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python $(INSTALL) -c constraints.txt -e '.[demo]'
	touch $@

# Apart from .venv, where Lightning and Transformers would start logging to these trackers.
.venv-dashboard/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-dashboard
	.venv-dashboard/bin/python $(INSTALL) --no-compile -c constraints.txt \
	  -e '.[dashboard,tensorboard,mlflow]' playwright psutil pytest pytest-timeout trustme
	touch $@

# Stubs from this old generator run on protobuf 5.29 to 7; Flower excludes 7.
.venv-stubs/ready:
	$(PYTHON) -m venv .venv-stubs
	.venv-stubs/bin/python $(INSTALL) grpcio-tools==1.71.0 mypy-protobuf==3.6.0
	touch $@
