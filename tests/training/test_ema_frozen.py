"""What an EMA holds of frozen weights, and giving a model its averages for good."""

import copy
import gc
import itertools
import pickle
import signal
from pathlib import Path

import numpy as np
import paddle
import pytest
import second_device
from helpers import Net, loss_of, needs_paddle, step_with, train, values, wrap
from interrupting import interrupted_at
from op_counts import ops_issued_by
from paddle import nn

from paddle_opt_ext import EMA, SGD, AdamWCustom, PerChannelInt8, QuantizedWeight

SAVED = Path(__file__).parents[1] / "fixtures" / "0.4.0" / "EMA-frozen"
WIDTH, RANK = 256, 2
ADAPTER_BYTES = 2 * WIDTH * RANK * 4


def freeze(layer, is_frozen=True):
    for param in layer.parameters():
        param.stop_gradient = is_frozen
    return layer


class Lora(nn.Layer):
    def __init__(self, dtype="float32", seed=0):
        super().__init__()
        paddle.seed(seed)
        self.base = nn.Linear(WIDTH, WIDTH)
        self.base.to(dtype=dtype)
        freeze(self.base)
        self.down, self.up = (self.create_parameter(s) for s in ([WIDTH, RANK], [RANK, WIDTH]))

    def forward(self, x):
        return x @ self.base.weight.astype("float32") + x @ self.down @ self.up

    def learn(self, *averages):
        optimizer = SGD(0.1, parameters=self.parameters())
        for _ in range(2):
            self(paddle.ones([1, WIDTH])).sum().backward()
            optimizer.step()
            optimizer.clear_grad()
            for ema in averages:
                ema.update()


def bytes_beside(model, holder):
    """Returns the bytes of the tensors and arrays that `holder` reaches, other than the model's."""
    own = {tensor.data_ptr() for tensor in model.state_dict().values()}
    seen, waiting, sizes = {id(model)}, [holder], {}
    while waiting:
        each = waiting.pop()
        if isinstance(each, paddle.Tensor):
            if each.data_ptr() not in own and each.shape != [1]:  # which only marks a place
                sizes[each.data_ptr()] = int(np.prod(each.shape)) * each.element_size()
        elif isinstance(each, np.ndarray):
            sizes[id(each)] = each.nbytes
        elif isinstance(each, dict) and "__name__" in each:  # a module's globals
            continue
        elif id(each) not in seen and not isinstance(each, type):
            seen.add(id(each))
            waiting += gc.get_referents(each)
    return sum(sizes.values())


def average_of(ema, key):
    return ema.state_dict()["averages"][key].numpy()


def snapshot(tensors):
    return {key: values(each).tolist() for key, each in tensors.items()}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_lora_costs_only_its_adapters(dtype, device):
    model = Lora(dtype)
    ema = EMA(model, 0.5)
    assert bytes_beside(model, ema) == 0
    model.learn(ema)
    state = ema.state_dict()
    assert bytes_beside(model, ema) == ADAPTER_BYTES
    assert bytes_beside(model, ema.state_dict(include_frozen=False)) == ADAPTER_BYTES
    with ema.applied():
        expected = model(paddle.ones([1, WIDTH])).numpy()

    exported = Lora(seed=1)
    exported.set_state_dict(state["averages"])
    assert list(state["averages"]) == list(model.state_dict())
    np.testing.assert_array_equal(exported(paddle.ones([1, WIDTH])).numpy(), expected)


@pytest.mark.parametrize("include_frozen", [True, False])
@pytest.mark.parametrize("weights_come", ["first", "last"])
def test_a_resume_of_lora_brings_no_copy_back(weights_come, include_frozen, device, tmp_path):
    model, resumed = Lora("bfloat16"), Lora("bfloat16", seed=1)
    ema, loaded = EMA(model, 0.5), EMA(resumed, 0.5)
    model.learn(ema)
    paddle.save(ema.state_dict(include_frozen=include_frozen), path := str(tmp_path / "ema"))
    if weights_come == "first":
        resumed.set_state_dict(model.state_dict())
    loaded.set_state_dict(paddle.load(path))
    if weights_come == "first" or not include_frozen:
        assert bytes_beside(resumed, loaded) == ADAPTER_BYTES
    else:  # the averages alone make a whole model
        with loaded.applied():
            assert snapshot(resumed.state_dict()) == snapshot(ema.state_dict()["averages"])
    resumed.set_state_dict(model.state_dict())
    model.learn(ema)
    resumed.learn(loaded)
    assert bytes_beside(resumed, loaded) == ADAPTER_BYTES
    assert snapshot(loaded.state_dict()["averages"]) == snapshot(ema.state_dict()["averages"])


def test_a_frozen_quantized_weight_and_its_scale_have_no_copy():
    layer = nn.Linear(2, 2, bias_attr=False)
    layer.codes = wrap(paddle.ones([64, 1], "int32").astype("uint8"), trainable=False)
    layer.scale = wrap(paddle.ones([8]), trainable=False)
    ema = EMA(layer)
    ema.update()
    assert bytes_beside(layer, ema) == 16


def test_a_quantized_weight_that_thaws_is_averaged_by_its_values():
    layer = nn.Layer()
    layer.weight, layer.scale = (
        wrap(each, trainable=False) for each in PerChannelInt8().quantize(paddle.ones([5, 3]))
    )
    weight = QuantizedWeight(layer.weight, layer.scale)
    optimizer = AdamWCustom(0.25, parameters=layer.parameters(), quantization_config=[weight])
    ema, seen = EMA(layer, 0.5, optimizer=optimizer), []
    ema.update()
    assert bytes_beside(layer, ema.state_dict(include_frozen=False)) == 0
    layer.weight.stop_gradient = False
    for grad in np.random.default_rng(0).standard_normal((2, 5, 3)):
        step_with(optimizer, [layer.weight], [grad])
        ema.update()
        seen.append(layer.weight.numpy() * layer.scale.numpy())
    ema.copy_to_model()
    master = optimizer.export_float32_state()["master_weights"][layer.weight.name]
    np.testing.assert_allclose(master.numpy(), np.mean(seen, 0), rtol=1e-6)
    np.testing.assert_allclose(weight.dequantized().numpy(), np.mean(seen, 0), atol=0.006)


def test_the_statistics_of_a_frozen_batch_norm_are_averaged(device):
    norm = freeze(nn.BatchNorm1D(2, momentum=0.5))
    ema = EMA(norm, 0.5)
    for _ in range(2):
        norm(paddle.full([3, 2], 8.0))
        ema.update()
    assert (norm._mean.tolist(), average_of(ema, "_mean").tolist()) == ([6, 6], [5, 5])
    assert ema.state_dict()["frozen"] == ["weight", "bias"]


def test_a_frozen_layer_with_a_spectral_norm_is_normalized(device):
    layer = freeze(nn.utils.spectral_norm(nn.Linear(3, 5)))
    ema = EMA(layer)
    ema.update()
    layer.eval()
    with ema.applied():
        layer(paddle.ones([1, 3]))
        assert np.linalg.norm(layer.weight.numpy(), 2) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("cls", [SGD, paddle.optimizer.SGD])
@pytest.mark.parametrize("set_to_zero", [True, False])
def test_a_weight_that_is_frozen_whenever_the_ema_looks_is_averaged(cls, set_to_zero, device):
    """So a GAN trains its generator."""
    layer = freeze(nn.Linear(1, 1))
    optimizer, ema = cls(1.0, parameters=layer.parameters()), EMA(layer, 0.5)
    ema.update()
    for _ in range(3):
        freeze(layer, False)(paddle.ones([1, 1])).backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero)
        freeze(layer)
        ema.update()
    assert (layer.bias.item(), average_of(ema, "bias").item()) == (-3, -2.25)
    ema.update()
    assert average_of(ema, "bias").item() == -2.625


def test_a_graph_may_not_capture_a_thaw_nor_lose_its_averages(monkeypatch):
    model = Lora()
    ema = EMA(model)
    ema.update()
    before_thaw = copy.deepcopy(ema.state_dict(include_frozen=False))
    freeze(model.base, False)
    is_capturing = [True]
    target = "paddle_opt_ext.backends.average.Averager.is_capturing"
    monkeypatch.setattr(target, lambda _: is_capturing[0])
    with pytest.raises(RuntimeError, match="CUDA graph would replay.*thaw"):
        ema.update()
    for is_capturing[0] in (False, True):
        ema.update()
    address = ema.state_dict()["averages"]["base.bias"].data_ptr()
    ema.set_state_dict(copy.deepcopy(ema.state_dict()))
    with pytest.raises(ValueError, match="other tensors than the update that a CUDA graph"):
        ema.set_state_dict(before_thaw)
    assert ema.state_dict()["averages"]["base.bias"].data_ptr() == address


@pytest.mark.device
def test_an_update_beside_frozen_weights_waits_for_nothing():
    model = Lora()
    model.learn(ema := EMA(model))
    with second_device.counting() as counts:
        ema.update()
    assert counts.waits == 0 and ops_issued_by(ema.update) == []


WRITES = {
    "set_value": lambda weight, delta: weight.set_value(weight + delta),
    "copy_": lambda weight, delta: weight.copy_(weight + delta, False),
    "add_": lambda weight, delta: weight.detach().add_(delta),
    "assign": lambda weight, delta: paddle.assign(weight + delta, weight),
    "indexing": lambda weight, delta: weight.__setitem__(3, delta[3]),
    "data": lambda weight, delta: setattr(weight, "data", weight + delta),
    "function": lambda weight, delta: paddle.tensor.scale_(weight, 2.0),
    "storage": lambda weight, delta: weight.get_tensor().set(
        delta.numpy(), paddle.framework._current_expected_place()
    ),
}


@pytest.mark.parametrize("write", WRITES)
def test_merging_the_adapters_inside_applied_is_undone(write, device):
    model = Lora()
    model.learn(ema := EMA(model, 0.5))
    before = model.base.weight.numpy()
    with ema.applied(), paddle.no_grad():
        WRITES[write](model.base.weight, model.down @ model.up)
        assert not np.array_equal(model.base.weight.numpy(), before)
    np.testing.assert_array_equal(model.base.weight.numpy(), before)


def test_a_state_taken_after_a_merge_inside_applied_has_the_unmerged_base(device):
    """Some LoRA layers merge in `eval()`. With the adapters' averages, it would count twice."""
    model = Lora()
    model.learn(ema := EMA(model, 0.5))
    expected = snapshot(ema.state_dict()["averages"])
    with ema.applied():
        WRITES["set_value"](model.base.weight, model.down @ model.up)
        state = ema.state_dict()
    assert snapshot(state["averages"]) == expected


@pytest.mark.device
def test_applied_keeps_frozen_weights_off_the_device():
    model = Lora()
    model.learn(ema := EMA(model, 0.5))
    gc.collect()
    in_use = paddle.device.memory_allocated()
    with ema.applied():
        assert ADAPTER_BYTES <= paddle.device.memory_allocated() - in_use < 2 * ADAPTER_BYTES


@needs_paddle(3, 0)
def test_lora_can_be_exported_inside_applied(tmp_path):
    model, x, path = Lora(), paddle.ones([1, WIDTH]), str(tmp_path / "model")
    model.learn(ema := EMA(model, 0.5))
    with ema.applied():
        expected = model(x).numpy()
        paddle.jit.save(model, path, input_spec=[paddle.static.InputSpec([1, WIDTH])])
    np.testing.assert_allclose(paddle.jit.load(path)(x).numpy(), expected, rtol=1e-5)


# Averages of weights that are frozen now. In the files, the weight is 5 and its average is 3.


def frozen_layer():
    layer = freeze(nn.Linear(2, 2))
    layer.set_state_dict({"weight": paddle.full([2, 2], 5.0), "bias": paddle.ones([2])})
    return layer


def assert_goes_on(ema, layer):
    with ema.applied():
        assert snapshot(layer.state_dict()) == {"weight": [[3, 3]] * 2, "bias": [1, 1]}
    ema.update()
    assert snapshot(ema.state_dict()["averages"]) == {"weight": [[4, 4]] * 2, "bias": [1, 1]}
    assert layer.weight.tolist() == [[5, 5]] * 2


@pytest.mark.parametrize("how", ["loaded", "filled in place", "saved again"])
def test_a_saved_average_that_differs_from_its_frozen_weight_is_kept(how, device):
    layer, saved = frozen_layer(), paddle.load(str(SAVED / "ema.pdparams"))
    ema = EMA(layer, 0.5)
    if how == "filled in place":
        for key, average in ema.state_dict()["averages"].items():
            average.set_value(saved["averages"][key].numpy())
    else:
        ema.set_state_dict(saved)
    if how == "saved again":
        state, ema = ema.state_dict(include_frozen=False), EMA(layer, 0.5)
        ema.set_state_dict(state)
    assert_goes_on(ema, layer)
    assert bytes_beside(layer, ema) == 16


@needs_paddle(3, 3)
def test_a_pickle_with_averages_of_frozen_weights_opens_whole():
    assert_goes_on(*pickle.loads((SAVED / "ema.pickle").read_bytes()))
    ema, layer = pickle.loads((SAVED / "unstarted.pickle").read_bytes())
    ema.update()
    assert bytes_beside(layer, ema) == 0
    assert snapshot(ema.state_dict()["averages"]) == snapshot(layer.state_dict())


# copy_to_model


def averaged_run(model, optimizer, given):
    ema = EMA(model, 0.5, optimizer=given)
    for step in range(3):
        train(model, optimizer, [step])
        ema.update()
    return ema, {key: each.numpy().copy() for key, each in ema.state_dict()["averages"].items()}


@pytest.mark.parametrize("is_given", [True, False])
@pytest.mark.parametrize(
    ("dtype", "master_format", "precision"),
    [
        ("float32", "float32", 0),
        ("float16", "float32", 0),
        ("bfloat16", "float32", 0),
        ("bfloat16", "split32", 2**-23),  # the export moves a tie by its last bit
        ("bfloat16", "split24", 2**-16),
        ("bfloat16", "stochastic", 2**-7),
    ],
)
def test_the_next_step_starts_from_the_averages(dtype, master_format, precision, is_given, device):
    model = Net(dtype)
    optimizer = SGD(1.0, parameters=model.parameters(), master_format=master_format)
    ema, averages = averaged_run(model, optimizer, optimizer if is_given else None)
    ema.copy_to_model()
    optimizer.set_lr(0.0)
    train(model, optimizer, [3])
    masters = optimizer.export_float32_state().get("master_weights", {})
    for key, param in model.state_dict().items():
        found = values(masters.get(param.name, param))
        np.testing.assert_allclose(found, averages[key], rtol=precision, atol=0)
        np.testing.assert_allclose(values(param), averages[key], rtol=2**-7, atol=1e-7)


@pytest.mark.parametrize("is_given", [True, False])
def test_the_masters_of_paddles_own_optimizers_get_the_averages(is_given, device):
    model = Net("float16")
    optimizer = paddle.optimizer.Momentum(parameters=model.parameters(), multi_precision=True)
    master = optimizer._create_master_weight(weight := model.first.weight)
    ema = EMA(model, 0.5, optimizer=optimizer if is_given else None)
    for value in (1.0, 2**-12):
        master.set_value(paddle.full(master.shape, value))
        weight.set_value(master.astype("float16"))
        ema.update()
    ema.copy_to_model()
    assert np.all(master.numpy() == 0.5 + 2**-13) and np.all(weight.numpy() == 0.5)


def test_copying_is_refused_inside_any_applied_block():
    model = Net()
    ema, _ = averaged_run(model, SGD(1.0, parameters=model.parameters()), None)
    before = loss_of(model, 0).item()
    for lender in (ema, EMA(model)):
        with lender.applied(), pytest.raises(RuntimeError, match="copy_to_model.. cannot run"):
            ema.copy_to_model()
    assert loss_of(model, 0).item() == before


def test_an_interrupted_copy_is_all_or_nothing():
    model = nn.Linear(1, 1)
    model.to(dtype="float16")
    optimizer = paddle.optimizer.Momentum(parameters=model.parameters(), multi_precision=True)
    held = [*model.parameters(), *map(optimizer._create_master_weight, model.parameters())]

    def set_all(value):
        for tensor in held:
            tensor.set_value(paddle.full(tensor.shape, value).astype(tensor.dtype))

    ema, seen = EMA(model), set()
    set_all(1.0)
    ema.update()
    for line in itertools.count(step=3):
        set_all(2.0)
        with interrupted_at(line, lambda: signal.raise_signal(signal.SIGINT), "o_model") as outcome:
            ema.copy_to_model()
        seen.add(tuple(values(tensor).item() for tensor in held))
        if not outcome.was_reached:
            break
    assert seen == {(2,) * 4, (1,) * 4} and line > 12
