"""EMA under Paddle's real sharding wrappers. Each rank runs this file as a script."""

import numpy as np
import paddle
import pytest
import second_device
from helpers import Net, loss_of, values
from paddle.distributed import fleet
from paddle.distributed.sharding import group_sharded_parallel

from paddle_opt_ext import EMA, AdamWCustom

pytestmark = pytest.mark.ranks


def test_whole_weights_are_averaged_and_slices_and_stale_ones_are_refused():
    assert second_device.launch(__file__) == [0, 0]


def check_stage_2():
    model = Net()
    ema = EMA(model, 0.5)
    ema.update()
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
    earlier.update()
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


def sharded(cls, split_param):
    """Returns a model whose weights fill several of V2's buffers, and its wrapped optimizer."""
    configs = fleet.fleet._user_defined_strategy.hybrid_configs["sharding_configs"]
    configs.split_param, configs.comm_buffer_size_MB = split_param, 1
    paddle.seed(0)
    sizes = [(6, 600), (600, 600), (600, 600), (600, 6)]
    model = paddle.nn.Sequential(*(paddle.nn.Linear(*size) for size in sizes))
    return model, fleet.distributed_optimizer(cls(0.01, parameters=model.parameters()))


def take_step(model, optimizer, step):
    loss_of(model, 2 * step + paddle.distributed.get_rank()).backward()
    optimizer.step()
    optimizer.clear_grad()


def assert_same(found, expected):
    for key, each in expected.items():
        np.testing.assert_allclose(values(found[key]), each, atol=1e-6)


def check_overlap(cls, split_param):
    """The reference is the same run without the overlap, and without an EMA."""
    plain, plains = sharded(cls, split_param)
    model, optimizer = sharded(cls, split_param)
    if split_param:
        optimizer._inner_opt._set_all_gather_overlap_forward(True, model)
    else:
        optimizer._inner_opt._set_broadcast_overlap(True, model)
    ema, expected = EMA(model, 0.5), {}
    for step in range(3):
        take_step(plain, plains, step)
        take_step(model, optimizer, step)
        weights = {key: values(each) for key, each in plain.state_dict().items()}
        expected = {key: (expected.get(key, each) + each) / 2 for key, each in weights.items()}
        if split_param:
            for action in (ema.update, ema.applied().__enter__):
                with pytest.raises(ValueError, match="does not have the new weights yet"):
                    action()
            loss_of(model, step)
        ema.update()
        with ema.applied():
            loss_of(model, step)
            assert_same(model.state_dict(), expected)
        assert_same(model.state_dict(), weights)


def check_a_step_on_slices_is_refused(cls):
    model, optimizer = sharded(cls, split_param=True)
    ema = EMA(model)
    take_step(model, optimizer, 0)
    ema.update()
    with ema.applied(), pytest.raises(RuntimeError, match="inside applied"):
        take_step(model, optimizer, 1)


def check_copy_to_model(cls, split_param):
    model, optimizer = sharded(cls, split_param)
    ema = EMA(model, 0.5)
    for step in range(2):
        take_step(model, optimizer, step)
        ema.update()
    averages = {key: values(each) for key, each in ema.state_dict()["averages"].items()}
    ema.copy_to_model()
    optimizer.set_lr(0.0)
    take_step(model, optimizer, 2)
    assert_same(model.state_dict(), averages)

    model = Net("bfloat16")
    optimizer = cls(0.01, parameters=model.parameters(), multi_precision=True)
    optimizer, ema = fleet.distributed_optimizer(optimizer), EMA(model)
    ema.update()
    with pytest.raises(ValueError, match="pieces of these weights' masters"):
        ema.copy_to_model()


if __name__ == "__main__":
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": 2}
    fleet.init(is_collective=True, strategy=strategy)
    for cls in (AdamWCustom, paddle.optimizer.AdamW):
        check_overlap(cls, split_param=True)
        check_overlap(cls, split_param=False)
        check_a_step_on_slices_is_refused(cls)
        check_copy_to_model(cls, split_param=True)
        check_copy_to_model(cls, split_param=False)
    check_stage_2()
    check_stage_3()
    paddle.distributed.barrier()  # rank 0 serves the store, so it must not leave first
