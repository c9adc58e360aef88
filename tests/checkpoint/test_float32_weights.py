"""`float32_weights` against masters that NumPy decodes from a checkpoint."""

import copy

import numpy as np
import paddle
import pytest
import reference
import second_device
from helpers import Net, parameter, step_with, stored_state, train, values
from paddle.amp.auto_cast import StateDictHook

from paddle_opt_ext import EMA, SGD, AdamWCustom, install

FORMATS = [
    *(("bfloat16", {"master_format": name}) for name in ("float32", "split32", "split24")),
    ("bfloat16", {"master_format": "stochastic"}),
    ("bfloat16", {"multi_precision": False}),
    ("bfloat16", {"tensorwise_offload_optimizer": True}),
    *((dtype, {}) for dtype in ("float16", "float32", "float64")),
]


def trained(dtype="bfloat16", **options):
    model = Net(dtype)
    optimizer = AdamWCustom(0.01, parameters=model.named_parameters(), **options)
    train(model, optimizer, range(2))
    return model, optimizer


def decoded(model, optimizer):
    stored = zip(model.state_dict(), stored_state(optimizer, model.parameters()))
    return {key: reference.decode_weight(each["param"], each.get("master")) for key, each in stored}


def assert_has_bits(weights, expected):
    assert list(weights) == list(expected)
    for key, weight in weights.items():
        assert (weight.dtype, weight.shape) == (paddle.float32, list(expected[key].shape))
        assert weight.numpy().tobytes() == expected[key].astype("float32").tobytes(), key


@pytest.mark.parametrize(("dtype", "options"), FORMATS)
def test_they_are_copies_of_the_masters_that_load_into_a_float32_model(dtype, options, tmp_path):
    model, optimizer = trained(dtype, **options)
    weights, expected = optimizer.float32_weights(model), decoded(model, optimizer)
    train(model, optimizer, [2])
    assert_has_bits(weights, expected)
    assert all(weight.place.is_cpu_place() for weight in weights.values())

    paddle.save(weights, str(tmp_path / "model.pdparams"))
    for state in (weights, paddle.load(str(tmp_path / "model.pdparams"))):
        twin = Net(seed=1)
        assert twin.set_state_dict(state) == ([], [])
        assert_has_bits(twin.state_dict(), expected)


def test_a_split_master_on_a_tie_keeps_its_last_bit():
    model = paddle.nn.ParameterList([parameter([1.0], "bfloat16")])
    optimizer = SGD(1.0, parameters=model.parameters(), master_format="split32")
    step_with(optimizer, model.parameters(), [[-(2**-8)]])
    assert optimizer.float32_weights(model)["0"].item() == 1 + 2**-8


def test_weights_that_were_set_from_outside_win_over_their_masters():
    model, optimizer = trained()
    expected = decoded(model, optimizer)
    model.first.weight.set_value(paddle.full([6, 40], 3.0, "bfloat16"))
    expected["first.weight"][:] = 3.0
    assert_has_bits(optimizer.float32_weights(model), expected)


@pytest.mark.parametrize("master_format", ["float32", "split32"])
def test_a_load_shows_before_the_next_step(master_format):
    model, optimizer = trained(master_format=master_format)
    resumed = Net("bfloat16", seed=1)
    loader = AdamWCustom(parameters=resumed.named_parameters(), master_format="split24")
    loader.set_state_dict(optimizer.state_dict())
    resumed.set_state_dict(model.state_dict())
    assert_has_bits(loader.float32_weights(resumed), decoded(model, optimizer))


def test_shared_frozen_and_odd_tensors_and_buffers():
    model = Net("bfloat16")
    model.first.bias.stop_gradient = True
    optimizer = AdamWCustom(0.01, parameters=model.first.parameters())
    before = optimizer.float32_weights(model)
    assert_has_bits(before, {key: values(each) for key, each in model.state_dict().items()})
    assert optimizer.memory_summary()["total"] == 0
    train(model, optimizer, [0])
    master = optimizer._master_weights[model.first.weight.name].numpy()

    model.tied = model.first.weight
    model.register_buffer("count", paddle.to_tensor([2**40 + 1]))
    model.register_buffer("scalar", paddle.full([], 0.5, "float16"))
    model.register_buffer("empty", paddle.zeros([0, 3]))
    model.register_buffer("cache", paddle.ones([2]), persistable=False)
    weights = optimizer.float32_weights(model)
    model.count.zero_()
    assert list(weights) == list(model.state_dict())
    assert weights.pop("count").item() == 2**40 + 1
    expected = {key: values(model.state_dict()[key]) for key in weights}
    assert_has_bits(weights, expected | {"tied": master, "first.weight": master})


def test_under_the_launcher():
    model = Net("bfloat16")
    with install():
        optimizer = paddle.optimizer.AdamW(parameters=model.parameters(), multi_precision=True)
    train(model, optimizer, range(2))
    masters = optimizer.state_dict()["master_weights"]
    expected = {key: masters[param.name].numpy() for key, param in model.named_parameters()}
    assert_has_bits(optimizer.float32_weights(model), expected)


def test_they_need_little_memory_of_the_device_also_with_a_save_dtype():
    size = 2**23
    model = paddle.nn.ParameterList([parameter(np.ones(size // 2**n), "bfloat16") for n in (0, 4)])
    model.register_state_dict_hook(StateDictHook("float32"))
    optimizer = SGD(2**-12, parameters=model.parameters())
    step_with(optimizer, model.parameters(), [np.ones(p.shape) for p in model.parameters()])
    if second_device.IS_WANTED:
        paddle.device.reset_max_memory_allocated()
        before = paddle.device.memory_allocated()
    weights = optimizer.float32_weights(model)
    if second_device.IS_WANTED:
        assert paddle.device.max_memory_allocated() - before < 4 * size / 2
    assert all((weight.numpy() == 1 - 2**-12).all() for weight in weights.values())
    assert model.state_dict()["0"].dtype == paddle.float32, "the hook is back"


def test_refusals():
    model, optimizer = trained()
    with pytest.raises(TypeError, match="must be a paddle.nn.Layer"):
        optimizer.float32_weights(model.state_dict())
    with pytest.raises(ValueError, match="none of this optimizer's parameters"):
        optimizer.float32_weights(copy.deepcopy(model))
    with EMA(model).applied(), pytest.raises(RuntimeError, match=r"inside applied\(\)"):
        optimizer.float32_weights(model)
    model.first.weight._clear_data()
    with pytest.raises(ValueError, match="first.weight has no storage"):
        optimizer.float32_weights(model)
