"""The launcher's state under Paddle's real sharding wrappers. Each rank runs this as a script."""

from unittest import mock

import numpy as np
import paddle
import pytest
import second_device

from paddle_opt_ext import install
from paddle_opt_ext.optimizers.base import core_of

pytestmark = pytest.mark.ranks


def test_a_second_optimizers_kept_state_dict_is_stocks_while_stock_takes_over():
    assert second_device.launch(__file__) == [0, 0]


def program(setup):
    with mock.patch.dict(model.OPTIMIZERS, stock=paddle.optimizer.AdamW):
        run = setup("stock", model.VARIANTS[setup.stock_variant])
    for param in run.model.parameters():  # as a first optimizer would have
        for role in ("moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc"):
            paddle.utils.unique_name.generate(f"{param.name}_{role}")
    run.step(0)
    kept = run.optimizer.state_dict()
    run.step(1)
    was_ours = core_of(run.inner) is not None
    run.inner._beta1 = 0.5
    run.step(2)
    return was_ours, run.weights(), {key: value.numpy() for key, value in kept.items()}


def check(setup):
    _, stocks_weights, stocks_state = program(setup)
    with install(), pytest.warns(UserWarning, match="beta1 was changed"):
        was_ours, weights, state = program(setup)
    assert was_ours and sorted(state) == sorted(stocks_state)
    assert state and all(key.endswith("_1") for key in state)
    for key in state:
        np.testing.assert_allclose(state[key], stocks_state[key], rtol=0, atol=1e-6, err_msg=key)
    for key in weights:
        np.testing.assert_allclose(weights[key], stocks_weights[key], rtol=0, atol=1e-5)


if __name__ == "__main__":
    import model
    import setups

    setups.start({"sharding_degree": 2})
    for each in (setups.Fleet, setups.V2, setups.Stage2):
        check(each)
    paddle.distributed.barrier()
