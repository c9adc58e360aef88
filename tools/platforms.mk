# The Makefile's targets for other compilers, systems and CPUs. All that they set up is in build/.
.PHONY: wheel test-clang test-windows test-arm bench-compilers

X86_TARGET := x86_64-linux-gnu.2.17
ARM_TARGET := aarch64-linux-gnu.2.17
WINDOWS_TARGET := x86_64-windows-gnu
ON_WINDOWS := $(CURDIR)/tests/platforms/windows-python
ON_ARM := $(CURDIR)/tests/platforms/arm-python
CONDA_CREATE = $(CONDA) create --quiet --yes --channel conda-forge
FOREIGN_PIP = build/tools/$(PIP) --upgrade --python-version 3.11 --only-binary=:all:
WINDOWS_PIP = $(FOREIGN_PIP) --target build/windows/python/Lib/site-packages --platform win_amd64
ARM_PIP = $(FOREIGN_PIP) --target build/arm/python/lib/python3.11/site-packages \
	--platform manylinux2014_aarch64 --platform manylinux_2_28_aarch64
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
apt_install = $(SUDO) apt-get update && $(SUDO) apt-get install --yes --no-install-recommends $(1)

build/tools/ready:
	$(PYTHON) -m venv build/tools
	build/tools/$(PIP) auditwheel patchelf pytest pytest-timeout "setuptools>=77" $$(grep -o 'ziglang==[0-9.]\+' tools/cxx_compiler.py)
	touch $@

# Each platform's Python has the headers for its wheel, and runs its tests.
build/windows/python/python.exe:
	$(CONDA_CREATE) --prefix $(CURDIR)/build/windows/python --platform win-64 \
		python=3.11 vc14_runtime vcomp14

build/arm/python/bin/python3.11:
	CONDA_OVERRIDE_GLIBC=2.34 $(CONDA_CREATE) --prefix $(CURDIR)/build/arm/python --platform linux-aarch64 \
		python=3.11 sysroot_linux-aarch64=2.34 libgomp libstdcxx libgfortran5 zlib

# $(call build_wheel,VARIABLES,BUILD FOLDER) writes one to the target's folder. setuptools would
# add to it whatever an earlier build has left.
build_wheel = rm -rf $(@D) $(2)/lib.* && \
	$(1) build/tools/bin/python -m pip wheel --quiet --no-deps -w $(@D) .

build/wheels/windows/ready: $(SOURCES) $(PACKAGE) | build/tools/ready build/windows/python/python.exe
	$(call build_wheel,PADDLE_OPT_EXT_CUDA=0 PADDLE_OPT_EXT_TARGET=$(WINDOWS_TARGET) \
		CXXFLAGS=-isystembuild/windows/python/include LDFLAGS=-Lbuild/windows/python/libs,build/$(WINDOWS_TARGET))
	touch $@

build/wheels/arm/ready: $(SOURCES) $(PACKAGE) | build/tools/ready build/arm/python/bin/python3.11
	$(call build_wheel,PADDLE_OPT_EXT_CUDA=0 PADDLE_OPT_EXT_TARGET=$(ARM_TARGET) \
		CXXFLAGS=-isystembuild/arm/python/include/python3.11,build/$(ARM_TARGET))
	touch $@

# Unless the variables say otherwise, it has machine code for every card from sm_70 that this nvcc
# knows, and PTX for later ones.
build/wheels/linux/ready: FORCE | build/tools/ready
	$(call build_wheel,PADDLE_OPT_EXT_CUDA=$${PADDLE_OPT_EXT_CUDA:-1} \
		PADDLE_OPT_EXT_CUDA_ARCHS="$${PADDLE_OPT_EXT_CUDA_ARCHS:-all}",build)
FORCE:

# auditwheel reads which versions of the system's libraries a wheel needs, and tags it by those.
wheel: build/wheels/linux/ready build/wheels/arm/ready build/wheels/windows/ready
	for system in linux arm; do PATH="$(CURDIR)/build/tools/bin:$$PATH" \
		auditwheel repair --wheel-dir dist build/wheels/$$system/*.whl || exit 1; done
	cp build/wheels/windows/*.whl dist

test-clang: build/tools/ready
	PYTHONPATH=tools build/tools/$(PYTEST) tests/kernels/test_clang.py

# A later safetensors needs a library that Wine 8 lacks.
build/windows/ready: | build/tools/ready build/windows/python/python.exe
	command -v wine || ($(call apt_install,wine wine64))
	$(WINDOWS_PIP) paddlepaddle==3.3.1 colorama pip $(TEST_TOOLS)
	rm -r build/windows/python/Lib/site-packages/safetensors*
	$(WINDOWS_PIP) safetensors==0.4.2
	touch $@

# Paddle has no later wheel for Arm.
build/arm/ready: | build/tools/ready build/arm/python/bin/python3.11
	command -v qemu-aarch64 || ($(call apt_install,qemu-user))
	$(ARM_PIP) --compile paddlepaddle==3.2.2 $(TEST_TOOLS)
	touch $@

build/host-checkpoints/ready: .venv/ready $(PACKAGE) tests/platforms/test_checkpoint_from_host.py
	PYTHONPATH=tests/support .venv/bin/python tests/platforms/test_checkpoint_from_host.py
	touch $@

WINE_REGISTRY = WINEPREFIX="$(CURDIR)/build/windows/wine" WINEDEBUG=-all wine reg add
build/windows/version.dll: tests/platforms/zig_under_wine.cc | build/windows/ready
	"$(ON_WINDOWS)" --version
	$(WINE_REGISTRY) 'HKCU\Software\Wine\DllOverrides' /v version /d builtin /f
	$(WINE_REGISTRY) 'HKCU\Software\Wine\AppDefaults\zig.exe\DllOverrides' /v version /d native /f
	build/tools/bin/python -m ziglang cc -target $(WINDOWS_TARGET) -O2 -s -shared $< -o $@
	cp $@ build/windows/wine/drive_c/windows/system32

# As a user would: Windows' pip fetches the compiler, and builds in a folder with an awkward name.
WINDOWS_SOURCE := build/windows/源码 folder
build/windows/installed: $(SOURCES) $(PACKAGE) build/windows/version.dll
	rm -rf "$(WINDOWS_SOURCE)" && mkdir "$(WINDOWS_SOURCE)"
	cp -r setup.py pyproject.toml README.md LICENSE custom_ops paddle_opt_ext tools "$(WINDOWS_SOURCE)"
	cd "$(WINDOWS_SOURCE)" && "$(ON_WINDOWS)" -m pip install --quiet --force-reinstall --no-deps .
	touch $@

build/arm/installed: build/wheels/arm/ready build/arm/ready
	$(ARM_PIP) --no-deps build/wheels/arm/*.whl --platform linux_aarch64
	touch $@

# The tests run in build/, where Python finds the installed package and not the checkout's.
ELSEWHERE := ../tests/backends/test_table.py ../tests/checkpoint/test_releases.py \
	../tests/platforms/test_checkpoint_from_host.py

test-windows: build/windows/installed build/host-checkpoints/ready
	cd "$(WINDOWS_SOURCE)" && "$(ON_WINDOWS)" -m paddle_opt_ext check
	cd build && "$(ON_WINDOWS)" -m pytest -q $(ELSEWHERE) ../tests/checkpoint/test_checkpoints.py \
		../tests/platforms/test_windows.py

test-arm: build/arm/installed build/host-checkpoints/ready
	cd build && "$(ON_ARM)" -m paddle_opt_ext check
	cd build && "$(ON_ARM)" -m pytest -q $(ELSEWHERE)

BUILD_KERNELS = PADDLE_OPT_EXT_CUDA=0 build/tools/bin/python -W ignore setup.py --quiet build_ext --build-lib $(@D)
build/compilers/gcc/ready: $(SOURCES) | build/tools/ready
	CXX=g++ $(BUILD_KERNELS)
	touch $@

build/compilers/clang/ready: $(SOURCES) | build/tools/ready
	PADDLE_OPT_EXT_TARGET=$(X86_TARGET) $(BUILD_KERNELS)
	touch $@

bench-compilers: .venv/has-torch build/compilers/gcc/ready build/compilers/clang/ready
	.venv/bin/python benchmarks/compilers.py build/compilers/gcc build/compilers/clang
