"""EMA under Paddle's real group-sharded wrappers. Each rank runs this file as a script."""

import numpy as np
import paddle
import pytest
import second_device
from helpers import Net, loss_of, values
from paddle.distributed.sharding import group_sharded_parallel

from paddle_opt_ext import EMA, AdamWCustom

pytestmark = pytest.mark.ranks


def test_whole_weights_are_averaged_and_slices_are_refused():
    assert second_device.launch(__file__) == [0, 0]


def check_stage_2():
    model = Net()
    ema = EMA(model, 0.5)
    start = values(model.first.weight)
    optimizer = AdamWCustom(0.1, parameters=model.parameters())
    wrapped, optimizer, _ = group_sharded_parallel(model, optimizer, "os_g")
    loss_of(wrapped, 0).backward()
    optimizer.step()
    ema.update()
    found = ema.state_dict()["averages"]["first.weight"].numpy()
    assert np.abs(found - start).max() > 0.01
    np.testing.assert_allclose(found, (start + values(model.first.weight)) / 2, atol=1e-7)
    assert EMA(wrapped).state_dict()["averages"].keys() == model.state_dict().keys()
    with pytest.raises(ValueError, match="only a part of the masters"):
        EMA(model, optimizer=optimizer)


def check_stage_3():
    model = Net()
    earlier = EMA(model, 0.5)
    start = model.first.weight.numpy()
    optimizer = AdamWCustom(parameters=model.parameters())
    wrapped, _, _ = group_sharded_parallel(model, optimizer, "p_g_os", segment_size=100)
    actions = [
        lambda: EMA(wrapped),
        lambda: EMA(model),
        earlier.update,
        earlier.applied().__enter__,
    ]
    for action in actions:
        with pytest.raises(ValueError, match="first.weight is sliced by sharding stage 3"):
            action()
    np.testing.assert_array_equal(earlier.state_dict()["averages"]["first.weight"].numpy(), start)


if __name__ == "__main__":
    paddle.distributed.init_parallel_env()
    check_stage_2()
    check_stage_3()
    paddle.distributed.barrier()  # rank 0 serves the store, so it must not leave first
