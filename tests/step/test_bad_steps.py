"""Overflows, and tensors that are not what they should be."""

import cases
import numpy as np
import paddle
import pytest
import reference
from helpers import (
    GRADS,
    WEIGHT,
    every_backend,
    every_optimizer,
    every_optimizer_with_buffers,
    first_buffer,
    parameter,
    step_with,
    stored_state,
    values,
)

from paddle_opt_ext import AdamWCustom

pytestmark = every_backend


@every_optimizer
@pytest.mark.parametrize("poison", [np.inf, -np.inf, np.nan])
def test_skip_nonfinite_skips_all_groups_and_counts(cls, backend, poison):
    params = [parameter(WEIGHT, "float16"), parameter(WEIGHT, need_clip=False)]
    optimizer = cls(
        0.01, parameters=[{"params": p} for p in params], skip_nonfinite=True, backend=backend
    )
    assert optimizer.last_step is None
    step_with(optimizer, params, GRADS)
    first, before, bad = optimizer.last_step, stored_state(optimizer, params), GRADS[1].copy()
    bad[-1, -1] = poison
    step_with(optimizer, params, [GRADS[0], bad])
    cases.assert_same_bits(before, stored_state(optimizer, params))
    assert optimizer.last_step.skipped and not first.skipped
    assert first.grad_norm == pytest.approx(reference.norm(GRADS[:2]))
    step_with(optimizer, params, [GRADS[0], GRADS[1] * 1e20])  # whose square is inf
    assert optimizer.last_step.skipped
    step_with(optimizer, params, [GRADS[0], GRADS[1] * 1e18])
    assert not optimizer.last_step.skipped


@every_optimizer_with_buffers
@pytest.mark.parametrize("moment_format", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("master_format", ["float32", "split32", "split24", "stochastic"])
def test_a_nan_is_never_hidden(cls, backend, moment_format, master_format):
    param, grad = parameter(WEIGHT, "bfloat16"), GRADS[0].copy()
    grad.view("uint32")[0, 0] = 0x7FFFFFFF  # the NaN that CUDA makes, which rounding could carry
    formats = {"moment_format": moment_format, "master_format": master_format}
    optimizer = cls(parameters=[param], backend=backend, **formats)
    step_with(optimizer, [param], [grad])
    stored = stored_state(optimizer, [param])[0]
    assert np.isnan(values(param)[0, 0])
    role = first_buffer(cls)
    assert np.isnan(reference.decode_moment(stored[role], stored.get(f"{role}_scale"))[0, 0])


def cleared(tensor):
    tensor._clear_data()
    return tensor


BAD_GRADIENTS = {
    "shorter": (lambda: paddle.ones([3, 4]), "shape"),
    "transposed": (lambda: paddle.ones([5, 3]), "shape"),
    "integer": (lambda: paddle.ones([3, 5], "int32"), "floating-point"),
    "array": (lambda: np.ones([3, 5], "float32"), "not a tensor"),
}


@every_optimizer
@pytest.mark.parametrize("fault", BAD_GRADIENTS)
@pytest.mark.parametrize("warm_steps", [0, 2])
def test_a_bad_last_gradient_raises_before_anything_changes(cls, backend, fault, warm_steps):
    params = [parameter(WEIGHT), parameter(WEIGHT, "float16")]
    optimizer = cls(parameters=params, backend=backend)
    for _ in range(warm_steps):
        step_with(optimizer, params, GRADS)
    before, (make, message) = stored_state(optimizer, params), BAD_GRADIENTS[fault]
    params[0].main_grad, params[1].main_grad = paddle.ones([3, 5]), make()
    with pytest.raises((ValueError, TypeError), match=f"{params[1].name}.*{message}"):
        optimizer.step()
    cases.assert_same_bits(before, stored_state(optimizer, params))


@pytest.mark.parametrize("fault", BAD_GRADIENTS)
def test_a_bad_gradient_among_many_is_named(backend, fault):
    """The kernels read tensors in blocks of 64."""
    params, (make, message) = [parameter(WEIGHT) for _ in range(130)], BAD_GRADIENTS[fault]
    optimizer = AdamWCustom(parameters=params, backend=backend)
    step_with(optimizer, params, [GRADS[0]] * len(params))
    before, params[70].main_grad = stored_state(optimizer, params), make()
    with pytest.raises((ValueError, TypeError), match=f"{params[70].name}.*{message}"):
        optimizer.step()
    cases.assert_same_bits(before, stored_state(optimizer, params))


BAD_STATE = {
    "shorter": lambda: paddle.zeros([2]),
    "integer": lambda: paddle.zeros([3, 5], "int8"),
    "freed": lambda: cleared(paddle.zeros([3, 5])),
    "array": lambda: np.zeros([3, 5], "float32"),
    "none": lambda: None,
}


@every_optimizer_with_buffers
@pytest.mark.parametrize("fault", BAD_STATE)
def test_state_replaced_by_something_wrong_is_refused(cls, backend, fault):
    params = [parameter(WEIGHT), parameter(WEIGHT)]
    optimizer = cls(parameters=params, backend=backend)
    step_with(optimizer, params, GRADS)
    before = values(params[0])
    optimizer._accumulators[first_buffer(cls)][params[1].name] = BAD_STATE[fault]()
    with pytest.raises((ValueError, TypeError), match=f"{first_buffer(cls)} of .*{params[1].name}"):
        optimizer.step()
    np.testing.assert_array_equal(values(params[0]), before)


@every_optimizer_with_buffers
def test_a_parameter_whose_storage_shrank_is_refused(cls, backend):
    param, small = parameter(WEIGHT), paddle.ones([2])
    optimizer = cls(parameters=[param], backend=backend)
    step_with(optimizer, [param], GRADS)
    param.get_tensor()._share_data_with(small.get_tensor())
    with pytest.raises(ValueError, match=r"shape \[3, 5\], expected \[2\]"):
        step_with(optimizer, [param], [[1, 1]])


def test_a_gradient_of_another_dtype_at_the_same_address_is_read_as_that(backend):
    """Before Paddle 3.3 the kernels remember what they found at an address."""
    param, grad = parameter([1.0]), paddle.to_tensor(np.ones(1, "float16"))
    optimizer = AdamWCustom(beta1=0, parameters=[param], backend=backend)
    for view in (grad, grad, grad.view("bfloat16")):
        step_with(optimizer, [param], [view])
    assert stored_state(optimizer, [param])[0]["moment1"] == 2**-7
    with pytest.raises(ValueError, match="floating-point"):
        step_with(optimizer, [param], [grad.view("int16")])
