"""Kernels that cannot run: the optimizer classes, on a simulated GPU that is at fault.

Paddle's CPU tensors play the GPU's. Only the place that they report is replaced.
"""

import warnings

import build
import cases
import driver
import helpers
import paddle
import pytest

from paddle_opt_ext import backends
from paddle_opt_ext.paddle_api import compat

CASE = next(case for case in cases.CASES if case.name == "global-clip")
FAULTS = {
    "the driver is for CUDA 11.4, too old for kernels built with CUDA 12.4": ("driver", 11040),
    "there is no NVIDIA driver": ("driver", 0),
    "this card is sm_75, and .* for sm_80 do not load": ("fail_loads", driver.NO_KERNEL_IMAGE, 0),
    "too old .* for another card": ("fail_loads", driver.UNSUPPORTED_PTX, 0),
    "built for ROCm": (),
}


@pytest.fixture
def gpu(monkeypatch):
    simulator = driver.Simulator(build.library("address"))
    monkeypatch.setattr(backends.native, "kernels", simulator.kernels)
    monkeypatch.setattr(compat, "device_of", lambda _: (compat.CUDA, 0))
    monkeypatch.setattr(compat, "current_stream", lambda _: 0)
    monkeypatch.setattr(compat, "VIEWER", (compat.describe, None, False))
    backends._warn_once.cache_clear()
    return simulator.controls


@pytest.fixture(params=FAULTS)
def cause(request, gpu, monkeypatch):
    if fault := FAULTS[request.param]:
        getattr(gpu, f"simulator_{fault[0]}")(*fault[1:])
    else:
        monkeypatch.setattr(paddle, "is_compiled_with_rocm", lambda: True)
    return request.param


def test_a_sound_gpu_runs_the_kernels(gpu):
    before = gpu.simulator_launches()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "paddle_opt_ext")
        cases.check(CASE, "adamw", helpers.Runner(CASE, "adamw"))
    assert gpu.simulator_launches() > before


def test_auto_falls_back_with_one_warning_that_names_the_cause(cause, gpu):
    before = gpu.simulator_launches()
    with pytest.warns(UserWarning, match=cause) as caught:
        for rule in ("adamw", "lamb"):
            cases.check(CASE, rule, helpers.Runner(CASE, rule))
    assert len([w for w in caught if "composite" in str(w.message)]) == 1
    assert gpu.simulator_launches() == before


def test_a_named_backend_raises_and_changes_nothing(cause):
    runner = helpers.Runner(CASE, "adamw", backend="native")
    before = runner.read()
    with pytest.raises(ValueError, match=cause):
        runner.step(cases.gradients(CASE, 0))
    cases.assert_same_bits(before, runner.read())


def test_composite_never_touches_the_kernels(cause, gpu):
    before = gpu.simulator_calls()
    cases.check(CASE, "adamw", helpers.Runner(CASE, "adamw", backend="composite"))
    assert gpu.simulator_calls() == before
