"""grad_format="bfloat16" in one process. tests/distributed and tests/trainers have the wrappers."""

import warnings

import paddle
import pytest
from helpers import Net, assert_same_weights, loss_of
from paddle.distributed.fleet.utils.mix_precision_utils import (
    MixPrecisionLayer,
    MixPrecisionOptimizer,
)

from paddle_opt_ext import AdamWCustom, install


def stock_script(model):
    """Returns the optimizer that a script for stock Paddle builds, with a `main_grad`."""
    clip = paddle.nn.ClipGradByGlobalNorm(0.1)
    optimizer = paddle.optimizer.AdamW(
        0.01, parameters=model.parameters(), grad_clip=clip, multi_precision=True
    )
    MixPrecisionLayer(model, "bfloat16")
    return MixPrecisionOptimizer(optimizer)


def accumulate_and_step(model, optimizer, passes):
    optimizer.clear_grad()
    for micro_batch in range(passes):
        loss_of(model, micro_batch).backward()
    optimizer.step()


def mixed_net():
    model = Net("bfloat16")
    model.second.to(dtype="float32")
    return model


def test_gradients_keep_the_dtypes_of_their_weights():
    model, plain = mixed_net(), mixed_net()
    with install(grad_format="bfloat16"):
        optimizer = stock_script(model)
    clip = paddle.nn.ClipGradByGlobalNorm(0.1)
    expected = AdamWCustom(0.01, parameters=plain.parameters(), grad_clip=clip)
    for _ in range(3):
        accumulate_and_step(model, optimizer, 4)
        accumulate_and_step(plain, expected, 4)
    assert_same_weights(model, plain)
    assert model.first.weight.grad.dtype == paddle.bfloat16
    assert model.second.weight.grad.dtype == paddle.float32
    summary = optimizer.memory_summary()
    assert summary["gradients"] == summary["weights"] == 2 * 560 + 4 * 246


def test_leaving_the_block_brings_main_grad_back():
    with install(grad_format="bfloat16"):
        stock_script(Net("bfloat16"))
    MixPrecisionLayer(model := Net("bfloat16"), "bfloat16")
    loss_of(model, 0).backward()
    assert model.first.weight.main_grad.dtype == paddle.float32


def test_it_warns_once_above_128_micro_batches():
    model = Net("bfloat16")
    with install(grad_format="bfloat16"):
        optimizer = stock_script(model)
    counts = []
    for passes in (128, 1, 129, 129):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            accumulate_and_step(model, optimizer, passes)
        counts.append(sum("129 micro-batches" in str(each.message) for each in caught))
    assert counts == [0, 0, 1, 0]


def test_it_warns_of_float32_weights():
    model = Net()
    with install(grad_format="bfloat16"):
        optimizer = stock_script(model)
    with pytest.warns(UserWarning, match="use O2"):
        accumulate_and_step(model, optimizer, 1)


def test_float16_weights_are_refused_also_if_they_are_cast_later():
    model = Net()
    with install(grad_format="bfloat16"):
        with pytest.raises(ValueError, match="float16 weights"):
            stock_script(Net("float16"))
        optimizer = stock_script(model)
    model.to(dtype="float16")
    with pytest.raises(ValueError, match="float16 weights"):
        accumulate_and_step(model, optimizer, 1)
    assert_same_weights(model, Net("float16"))


def test_a_main_grad_from_before_is_refused():
    MixPrecisionLayer(model := Net("bfloat16"), "bfloat16")
    with install(grad_format="bfloat16"):
        optimizer = stock_script(model)
    with pytest.raises(ValueError, match="has a float32 gradient"):
        accumulate_and_step(model, optimizer, 1)
    assert_same_weights(model, Net("bfloat16"))


def test_an_unknown_format_is_refused():
    with pytest.raises(ValueError, match="grad_format"):
        install(grad_format="float16")
