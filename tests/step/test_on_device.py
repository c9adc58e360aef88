"""What only a device shows: waits of the host, memory that grows, and where state lies."""

import gc
import sys

import cases
import numpy as np
import paddle
import pytest
import second_device
from helpers import (
    Net,
    accepted,
    every_backend,
    every_optimizer,
    make_clip,
    parameter,
    stored_state,
    train,
)

from paddle_opt_ext import AdamWCustom, GradScaler, Momentum, Muon

pytestmark = pytest.mark.device
COMPACT = {"moment_format": "int8", "master_format": "split24"}
VARIANTS = {
    "plain": ("float32", {}),
    "options": ("float32", {"caution": True, "skip_nonfinite": True, "weight_decay": 0.1}),
    "compact": ("bfloat16", COMPACT),
}


def ready_to_step(cls, dtype="float32", matrices=2, **options):
    """Returns an optimizer whose parameters keep their gradients, after its first step."""
    random = np.random.default_rng(0)
    shapes = [(6, 40)] * matrices + [(40,), (40, 6)]
    params = [parameter(random.standard_normal(shape), dtype) for shape in shapes]
    for param in params:
        param.grad = paddle.randn(param.shape).astype(dtype)
    named = [(f"{index}.weight", param) for index, param in enumerate(params)]
    is_stock = cls is paddle.optimizer.AdamW
    optimizer = cls(parameters=params if is_stock else named, **accepted(cls, **options))
    optimizer.step()
    return optimizer


def waits_in_a_step(optimizer):
    with second_device.counting() as counts:
        optimizer.step()
    return counts.waits


def test_the_device_counts_a_wait():
    with second_device.counting() as counts:
        paddle.ones([1]).item()
    assert counts.waits == 1


@every_optimizer
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("clip", [None, ("global", 1.0), ("norm", 1.0)])
def test_a_fused_step_never_waits(cls, variant, clip):
    dtype, options = VARIANTS[variant]
    optimizer = ready_to_step(cls, dtype, grad_clip=clip and make_clip(*clip), **options)
    assert waits_in_a_step(optimizer) == 0


@every_optimizer
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("matrices", [1, 4])
def test_a_composite_step_waits_once_for_any_number_of_tensors(cls, variant, matrices):
    dtype, options = VARIANTS[variant]
    options = {**options, "grad_clip": make_clip("global", 1.0), "backend": "composite"}
    assert waits_in_a_step(ready_to_step(cls, dtype, matrices, **options)) == 1


def test_unscaling_adds_no_wait_to_a_step():
    optimizer, scaler = ready_to_step(AdamWCustom), GradScaler()
    scaler._unscale(optimizer)
    assert waits_in_a_step(optimizer) == 0
    assert optimizer.last_step.grad_norm < 0.01, "the gradients should have been unscaled"


def in_use():
    """Returns the Python objects and the device's bytes."""
    gc.collect()
    sys._clear_type_cache()  # which keeps up to 4,096 of the names that Paddle's C code looks up
    return sys.getallocatedblocks(), paddle.device.memory_allocated()


@every_optimizer
@every_backend
def test_200_steps_leave_no_more_than_20(cls, backend):
    # The composite backend takes hundreds of ops for these formats, so one rule stands for all.
    formats = COMPACT if backend == "native" or cls is Momentum else {}
    options = {**formats, "grad_clip": make_clip("global", 1.0), "backend": backend}
    param = parameter(np.ones((2, 20)), "bfloat16")
    twin = parameter(np.ones((2, 20)), "bfloat16")  # so that Muon's wave has several
    params = [param, twin] if backend == "native" or cls is Muon else [param]
    named = [(f"{index}.weight", each) for index, each in enumerate(params)]
    optimizer = cls(parameters=named, **accepted(cls, **options))

    def after(steps):
        for _ in range(steps):
            for each in params:
                each.grad = paddle.ones(each.shape).astype("bfloat16")
            optimizer.step()
            optimizer.clear_grad(set_to_zero=False)
        return in_use()

    objects, device_bytes = after(20)
    later_objects, later_bytes = after(180)
    assert 0 < later_bytes <= device_bytes
    assert later_objects - objects < 45  # free lists vary, but one object a step would be 180


@pytest.mark.parametrize("formats", [{}, COMPACT])
@pytest.mark.filterwarnings("ignore:paddle_opt_ext uses its slower")
def test_offloaded_state_stays_on_the_host_through_a_resume(formats):
    def build(**options):
        model = Net("bfloat16")
        return model, AdamWCustom(0.01, parameters=model.parameters(), **formats, **options)

    model, optimizer = build(tensorwise_offload_optimizer=True)
    train(model, optimizer, range(2))
    rebuilt, resumed = build(tensorwise_offload_optimizer=True)
    rebuilt.set_state_dict(model.state_dict())
    resumed.set_state_dict(optimizer.state_dict())
    train(rebuilt, resumed, [2])
    assert all(moment.place.is_cpu_place() for moment in resumed._accumulators["moment1"].values())

    twin, on_device = build(backend="composite")
    train(twin, on_device, range(3))
    cases.assert_same_bits(
        stored_state(on_device, twin.parameters()), stored_state(resumed, rebuilt.parameters())
    )


@every_backend
def test_a_gradient_on_the_host_is_refused(backend):
    param = parameter([1.0])
    param.main_grad = paddle.ones([1]).cpu()
    with pytest.raises(ValueError, match="another device"):
        AdamWCustom(parameters=[param], backend=backend).step()
    assert param.item() == 1
