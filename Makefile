# Each target sets up what it needs: an environment in .venv, or in .venv-NAME for the checks that
# need another Paddle. The package is installed there from a wheel, as a user would have it.
PYTHON ?= python3
PADDLE ?= paddlepaddle
SOURCES := setup.py pyproject.toml $(wildcard tools/*.py) $(shell find custom_ops -type f)
PACKAGE := $(shell find paddle_opt_ext -name '*.py')
CXX_FILES := $(shell find custom_ops tests/kernels/simulator -type f) \
	$(wildcard tests/support/second_device/*.cc tests/support/second_device/*.h tests/platforms/*.cc) benchmarks/floor.cc
PIP = bin/python -m pip install --quiet --no-compile
UV_INSTALL = .venv/bin/uv pip install --quiet --system-certs
PYTEST = bin/pytest -q
TEST_TOOLS := hypothesis matplotlib pytest pytest-timeout pytest-xdist setuptools tqdm
# PyPI's torch brings CUDA. For a small one, add PyTorch's own CPU index to this.
TORCH ?= torch==2.13.0
export PADDLE_OPT_EXT_CACHE := $(CURDIR)/build/op
# The tests start many processes, and without bytecode each would compile Paddle anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-references test-op test-cuda test-nvcc test-sanitizers test-gpu-wheel \
	simulator test-asan test-device test-ranks test-trainer test-suites test-versions test-install test-slow example-trainer \
	test-cli bench bench-launcher bench-versions gpu-check gpu-bench evidence

demo: .venv/ready
	.venv/bin/python examples/demo.py $(if $(TEXT),--text "$(TEXT)")

test: .venv/ready
	.venv/$(PYTEST) -n 2 --dist loadgroup

.venv/ready: $(SOURCES)
	$(PYTHON) -m venv .venv
	.venv/$(PIP) $(PADDLE) "setuptools>=77"
	@echo "Compiling the kernels, which takes a minute or two."
	.venv/$(PIP) --editable ".[test,examples]"
	touch $@

# uv, because pip takes minutes to resolve PaddleFormers' dependencies.
.venv/has-tools: .venv/ready
	.venv/$(PIP) build uv
	touch $@

.venv/has-torch: .venv/has-tools
	.venv/$(PIP) $(TORCH) adam-mini==1.1.1
	.venv/$(PIP) --no-deps --upgrade --target .venv/timm timm==1.0.32
	touch $@

lint: .venv/ready
	.venv/$(PIP) -r .ci/lint-requirements.txt
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/clang-format --dry-run --Werror $(CXX_FILES)

test-references: .venv/has-torch
	.venv/$(PYTEST) -m torch

test-op: .venv/ready
	.venv/bin/python -m paddle_opt_ext build-op
	.venv/$(PYTEST) -n 2 -m op

test-ranks: .venv/ready
	.venv/$(PYTEST) -n 2 --dist loadgroup -m ranks tests/distributed

# The simulated device of tests/support/second_device is the default place. It has no float16 matmul, which
# the samples of mixed-precision.md need, so only `make test` runs those.
test-device: .venv/ready
	SECOND_DEVICE=1 SAMPLE= .venv/$(PYTEST) -n 2 -m device
	SECOND_DEVICE=1 .venv/$(PYTEST) -n 2 --dist loadgroup $(CORE_TESTS) \
		--deselect "tests/test_docs.py::test_each_sample_does_what_it_shows[mixed-precision.md]"

test-slow: .venv/ready
	.venv/$(PYTEST) -m slow

# A sanitizer's runtime must be loaded before Python, and libstdc++ with it for exceptions.
preload = LD_PRELOAD="$$(g++ -print-file-name=$(1)) $$(g++ -print-file-name=libstdc++.so)"
ASAN = $(call preload,libasan.so) ASAN_OPTIONS=detect_leaks=0
# Under ASan, Paddle does not find its own libraries, and one of its deletes is mismatched.
PADDLE_LIBS = $$(echo $(CURDIR)/.venv/lib/*/site-packages/paddle/libs)

simulator: .venv/ready
	.venv/bin/python tests/kernels/build.py address

test-cuda: simulator
	$(ASAN) .venv/$(PYTEST) -n 2 tests/kernels/test_simulator.py
	LD_LIBRARY_PATH=$(PADDLE_LIBS) $(ASAN):alloc_dealloc_mismatch=0 .venv/$(PYTEST) tests/kernels/test_fallback.py

CONDA ?= micromamba
build/nvcc/oldest/bin/nvcc:
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/build/nvcc/oldest --channel conda-forge \
		cuda-version=12.0 cuda-nvcc-impl cuda-cudart-dev

build/nvcc/newest/nvidia/cu13/bin/nvcc: | .venv/has-tools
	$(UV_INSTALL) --python .venv/bin/python --target build/nvcc/newest "cuda-toolkit[nvcc,cudart,cccl]"

build/nvcc/tools/nvidia/cu13/bin/nvdisasm: | .venv/has-tools
	$(UV_INSTALL) --python .venv/bin/python --target build/nvcc/tools nvidia-cuda-nvdisasm

# COMPILES may name some of the four, such as "oldest-sm_80 or newest-sm_90".
test-nvcc: .venv/ready build/nvcc/oldest/bin/nvcc build/nvcc/newest/nvidia/cu13/bin/nvcc \
		build/nvcc/tools/nvidia/cu13/bin/nvdisasm
	.venv/$(PYTEST) -n 2 -rP tests/kernels/test_nvcc.py -k "$(COMPILES)"

test-asan: simulator
	$(ASAN) .venv/$(PYTEST) -n 2 tests/kernels/test_address_sanitizer.py tests/kernels/test_declarations.py

# setarch -R: GCC's TSan cannot start under the wide address randomization of newer kernels.
test-sanitizers: test-asan
	.venv/bin/python tests/kernels/build.py thread
	setarch -R env $(call preload,libtsan.so) TSAN_OPTIONS=halt_on_error=1 OPENBLAS_NUM_THREADS=1 \
		.venv/$(PYTEST) tests/kernels/test_thread_sanitizer.py

# One wheel, built from the sdist, serves every Paddle and Python. It has the CUDA kernels too.
build/wheel/ready: $(SOURCES) $(PACKAGE) | .venv/has-tools
	rm -rf build/wheel && mkdir -p build
	PADDLE_OPT_EXT_CUDA=$${PADDLE_OPT_EXT_CUDA:-1} PADDLE_OPT_EXT_CUDA_ARCHS=80 \
		.venv/bin/python -m build --outdir build/wheel > build/wheel.log 2>&1 \
		|| (tail -40 build/wheel.log; false)
	touch $@

NEEDS_gpu := paddlepaddle-gpu==2.6.2
NEEDS_2.6.2 := paddlepaddle==2.6.2
NEEDS_3.0.0 := paddlepaddle==3.0.0
NEEDS_3.2.2 := paddlepaddle==3.2.2
NEEDS_3.3.1 := paddlepaddle==3.3.1
NEEDS_trainer := paddlepaddle==3.3.1 paddleformers==1.2.0 pyarrow==21.0.0 pip \
	blobfile colorama fastapi jieba seqeval uvicorn
NEEDS_suites := -r tests/trainers/suites/requirements.txt

.PRECIOUS: .venv-%/ready
.venv-%/ready: build/wheel/ready
	$(PYTHON) -m venv --without-pip .venv-$*
	$(UV_INSTALL) --python .venv-$*/bin/python \
		--reinstall-package paddle_opt_ext $(NEEDS_$*) $(TEST_TOOLS) build/wheel/*.whl
	touch $@

# What is left out here takes long, and does not depend on Paddle's version.
CORE_TESTS := $(patsubst %,--ignore tests/%.py,test_architecture test_toolkit \
	launcher/test_command rules/test_partition step/test_properties step/test_scale) \
	-k "not (peak_memory or bounded_buffer or compile_once or baseline or 1500 or mutations)"

test-gpu-wheel: .venv-gpu/ready
	cd build && ../.venv-gpu/bin/python -m paddle_opt_ext info | grep "CUDA kernels  *built"
	cd build && ../.venv-gpu/bin/python -m paddle_opt_ext build-op
	.venv-gpu/$(PYTEST) -n 2 $(CORE_TESTS) -m "not (torch or slow or ranks or device)"

# ALL_FORMATS=1 takes every pair of formats through every form of checkpoint.
# PaddleNLP gets a folder of its own, since its aistudio-sdk is too old for PaddleFormers.
test-trainer: .venv-trainer/ready
	SECOND_DEVICE=1 .venv-trainer/$(PYTEST) -m "paddleformers and not slow" -W ignore tests/trainers -k "not paddlenlp"
	$(UV_INSTALL) --python .venv-trainer/bin/python --no-deps --target build/paddlenlp \
		paddlenlp==3.0.0b4 aistudio-sdk==0.2.6
	PYTHONPATH=$(CURDIR)/build/paddlenlp \
		.venv-trainer/$(PYTEST) -m paddleformers -W ignore tests/trainers/test_trainers.py -k paddlenlp

test-cli: .venv-trainer/ready
	.venv-trainer/$(PYTEST) -m paddleformers -W ignore tests/trainers/test_paddleformers_cli.py

.venv-suites/has-suites: .venv-suites/ready
	$(UV_INSTALL) --python .venv-suites/bin/python --no-deps -r tests/trainers/suites/requirements-no-deps.txt
	$(UV_INSTALL) --python .venv-suites/bin/python --no-deps --target .venv-suites/paddleclas-2.6.0 \
		paddleclas==2.6.0
	$(UV_INSTALL) --python .venv-suites/bin/python --no-deps --target .venv-suites/paddlesci \
		paddlesci==1.4.0
	touch $@

# SUITES may name some: paddleclas, paddledetection, paddleocr, paddlescience, paddleseg or
# test_averages.
test-suites: .venv-suites/has-suites
	.venv-suites/$(PYTEST) -m suites tests/trainers/suites -k "$(SUITES)"
	SECOND_DEVICE=1 .venv-suites/$(PYTEST) -m suites tests/trainers/suites/test_averages.py -k waits

example-trainer: .venv-trainer/ready
	.venv-trainer/bin/python examples/finetune_smollm2.py

VERSIONS ?= 2.6.2 3.0.0 3.2.2 3.3.1
test-versions: $(VERSIONS:%=.venv-%/ready)
	for env in $(^D); do $$env/$(PYTEST) -n 2 $(CORE_TESTS) || exit 1; done

# PYTHONS may list other interpreters, to build on each of them too.
test-install: build/wheel/ready
	tests/install.sh $(PYTHON) build/wheel/*.whl build/wheel/*.tar.gz git+file://$(CURDIR)
	for python in $(PYTHONS); do tests/install.sh $$python build/wheel/*.tar.gz || exit 1; done
	tests/install_without_nvcc.sh $(PYTHON) build/wheel/*.tar.gz
	tests/install_without_compiler.sh $(PYTHON) git+file://$(CURDIR)

.venv/has-deepspeed: .venv/has-torch
	.venv/$(PIP) deepspeed ninja
	touch $@

# DeepSpeed looks for ninja on the PATH.
bench: .venv/has-deepspeed bench-compilers
	PATH="$(CURDIR)/.venv/bin:$$PATH" .venv/bin/python benchmarks/step.py --chart build/step.png
	.venv/bin/python benchmarks/formats.py
	.venv/bin/python benchmarks/beside_stock.py
	.venv/bin/python benchmarks/training_loop.py
	.venv/bin/python benchmarks/checkpoints.py
	.venv/bin/python benchmarks/step_in_backward.py
	.venv/bin/python benchmarks/dist_tensors.py
	.venv/bin/python benchmarks/muon.py

bench-launcher: .venv-suites/has-suites
	.venv-suites/bin/python benchmarks/launcher.py

bench-versions: $(VERSIONS:%=.venv-%/ready)
	for env in $(^D); do $$env/bin/python benchmarks/small_tensors.py || exit 1; done

# These two need a GPU, nvcc and torch in $(PYTHON), but no Paddle.
gpu-check:
	$(PYTHON) tests/kernels/gpu_check.py

gpu-bench:
	$(PYTHON) benchmarks/gpu.py

evidence: .venv/ready .venv-trainer/ready
	for study in rules large_batch precision; do .venv/bin/python benchmarks/evidence/$$study.py || exit 1; done
	.venv-trainer/bin/python benchmarks/evidence/lora.py

include tools/platforms.mk
