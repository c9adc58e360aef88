"""Weights and state that are changed, moved or converted between steps."""

import cases
import numpy as np
import paddle
import pytest
from helpers import (
    GRADS,
    WEIGHT,
    Net,
    after,
    assert_same_weights,
    every_backend,
    every_optimizer,
    parameter,
    step_with,
    stored_state,
    train,
    values,
)

pytestmark = every_backend


@every_optimizer
@pytest.mark.parametrize("master_format", ["float32", "split32", "split24", "stochastic"])
@pytest.mark.parametrize("new", [50.0, 0.0])
def test_a_weight_set_from_outside_stays(cls, backend, master_format, new):
    param = parameter(WEIGHT, "bfloat16")
    optimizer = cls(0.01, parameters=[param], backend=backend, master_format=master_format)
    step_with(optimizer, [param], GRADS)
    param.set_value(paddle.full([3, 5], new).astype("bfloat16"))
    optimizer.set_lr(0)
    optimizer.step()
    assert (values(param) == new).all()


@every_optimizer
@pytest.mark.parametrize("order", [1, -1])
def test_mixed_dtypes_are_each_as_if_alone(cls, backend, order):
    params = [parameter(WEIGHT, dtype) for dtype in cases.DTYPES]
    optimizer = cls(0.01, parameters=params[::order], backend=backend)
    for grad in GRADS:
        step_with(optimizer, params, [grad] * 4)
    for param, dtype in zip(params, cases.DTYPES):
        np.testing.assert_array_equal(values(param), after(cls, GRADS, dtype, backend=backend))


@every_optimizer
def test_storage_and_state_may_be_swapped_between_steps(cls, backend):
    param = parameter(WEIGHT, "float16")
    optimizer = cls(0.01, parameters=[param], backend=backend)
    for grad in GRADS:
        step_with(optimizer, [param], [grad])
        fresh = paddle.to_tensor(param.numpy())
        param.get_tensor()._share_data_with(fresh.get_tensor())
        optimizer._master_weights = {k: v.clone() for k, v in optimizer._master_weights.items()}
        for moments in optimizer._accumulators.values():
            for name, old in moments.items():
                moments[name] = old.clone()
                old.fill_(1e9)
    np.testing.assert_array_equal(values(param), after(cls, GRADS, "float16", backend=backend))


@every_optimizer
@pytest.mark.parametrize(
    "dtypes", ["float32 bfloat16", "float16 float32", "bfloat16 float16", "float32 float64"]
)
def test_the_model_may_change_dtype_and_keeps_its_moments(cls, backend, dtypes):
    old, new = dtypes.split()
    model, twin = Net(old), Net(new)
    optimizer = cls(0.01, parameters=model.parameters(), backend=backend)
    train(model, optimizer, range(2))
    checkpoint, resumed = (
        optimizer.state_dict(),
        cls(0.01, parameters=twin.parameters(), backend=backend),
    )
    resumed.set_state_dict(checkpoint)
    model.to(dtype=new)
    twin.set_state_dict(model.state_dict())
    train(model, optimizer, [2])
    train(twin, resumed, [2])
    assert_same_weights(model, twin)
    stored = stored_state(optimizer, model.parameters())[0]
    assert stored["step"] == 3 and ("master" in stored) == new.endswith("16")
