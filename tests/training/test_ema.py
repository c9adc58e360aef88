"""EMA and functional.average_, against NumPy."""

import copy

import averaging
import numpy as np
import paddle
import pytest
import second_device
from helpers import Net, every_backend, needs_paddle, step_with, tensor, train, values, wrap
from op_counts import ops_issued_by

import paddle_opt_ext
from paddle_opt_ext import EMA, AdamWCustom, PerChannelInt8, QuantizedWeight, _kernels
from paddle_opt_ext.functional import average_
from paddle_opt_ext.paddle_api import compat


@pytest.mark.parametrize("choice", ["composite", *_kernels.instruction_sets()])
def test_the_bare_pass_has_numpys_bits_in_every_format(choice, device):
    if choice != "composite":
        _kernels.instruction_set(choice)
    paddle_opt_ext.set_num_threads(3)
    rows = averaging.rows()
    averages, tensors, masters = (
        [None if row[k] is None else tensor(row[k], row.offset * (row[k].size > 1)) for row in rows]
        for k in range(3)
    )
    backend = "composite" if choice == "composite" else "native"
    average_(averages, tensors, averaging.DECAY, masters=masters, backend=backend)
    for row, average in zip(rows, averages):
        np.testing.assert_array_equal(average.numpy(), row.expected)


def ones(*shape, dtype="float32"):
    return paddle.ones(shape, "float32").astype(dtype)


def overlapping():
    whole = ones(6)
    return compat.flat_view(whole, 0, 4), compat.flat_view(whole, 2, 6), None


BAD_ROWS = {
    "another shape than the tensor": lambda: (ones(2, 3), ones(3, 2), None),
    "average is float16, expected float32": lambda: (
        *[ones(3, dtype="float16") for _ in "ab"],
        None,
    ),
    "average is float32, expected int64": lambda: (ones(3), ones(3, dtype="int64"), None),
    "master's dtype does not fit": lambda: (ones(3), ones(3), ones(3)),
    "master has another shape": lambda: (ones(3), ones(3, dtype="float16"), ones(4)),
    "real numbers": lambda: (ones(3), ones(3, dtype="complex64"), None),
    "shares memory": overlapping,
    "shares memory with": lambda: (*overlapping()[1::-1], None),
}


@every_backend
@pytest.mark.parametrize("message", BAD_ROWS)
def test_a_bad_row_is_named_and_nothing_changes(message, backend):
    good = (ones(3), ones(3) * 5, None)
    averages, tensors, masters = zip(good, BAD_ROWS[message]())
    with pytest.raises(ValueError, match=rf"averages\[1\]: .*{message}"):
        average_(averages, tensors, 0.5, masters=masters, backend=backend)
    assert good[0].tolist() == [1, 1, 1]


@every_backend
def test_tensors_may_share_memory_but_averages_may_not(backend):
    first, second, weight = ones(2), ones(2), ones(2) * 3
    average_([first, second], [weight, weight], 0.5, backend=backend)
    with pytest.raises(ValueError, match="shares memory"):
        average_([first, first], [weight, weight], 0.5, backend=backend)
    with pytest.raises(ValueError, match="tensors has 1 entries, but averages has 2"):
        average_([first, second], [weight], 0.5, backend=backend)
    assert first.tolist() == second.tolist() == [2, 2]


@pytest.mark.parametrize("decay", [-0.1, 1.001, float("nan"), "0.9", None, True])
def test_a_bad_decay_is_refused(decay):
    model = Net()
    scheduled = EMA(model, lambda updates: decay)
    calls = [
        lambda: average_([ones(1)], [ones(1)], decay),
        lambda: EMA(model, decay),
        scheduled.update,
    ]
    for call in calls:
        with pytest.raises((ValueError, TypeError), match="decay must be (from 0 to 1|a number)"):
            call()
    assert scheduled.updates == 0


class Model(paddle.nn.Layer):
    """It has a tied weight, BatchNorm's statistics, and two counters, one of which it rebinds."""

    def __init__(self):
        super().__init__()
        self.first, self.second = paddle.nn.Linear(4, 4), paddle.nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.norm = paddle.nn.BatchNorm1D(4)
        self.register_buffer("calls", paddle.zeros([], "int32"))
        self.register_buffer("seen", paddle.zeros([1], "int64"))
        self.register_buffer("scratch", paddle.zeros([2]), persistable=False)

    def learn(self):
        self.calls = self.calls + 1
        for value in [*self.parameters(), self.seen]:
            value.set_value(
                value.numpy() + np.random.uniform(1, 9, value.shape).astype(value.numpy().dtype)
            )


def arrays(state):
    return {key: value.numpy().copy() for key, value in state.items()}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for key in found:
        np.testing.assert_array_equal(found[key], expected[key], err_msg=key)


@pytest.fixture
def learned(device):
    np.random.seed(0)
    model = Model()
    ema = EMA(model, 0.8)
    for _ in range(2):
        model.learn()
        ema.update()
    return model, ema


def test_it_follows_the_equation_from_the_first_update(device):
    np.random.seed(0)
    model = Model()
    ema, expected = EMA(model, lambda n: (1 + n) / (3 + n)), arrays(model.state_dict())
    assert_same(arrays(ema.state_dict()["averages"]), expected)
    for n in range(5):
        model.learn()
        ema.update()
        d = (1 + n) / (3 + n) if n else 0
        for key, weight in arrays(model.state_dict()).items():
            blended = d * expected[key].astype("float64") + (1 - d) * weight
            expected[key] = weight if weight.dtype.kind == "i" else blended
    state = ema.state_dict()
    assert state["updates"] == 5 and state["averages"]["calls"].item() == 5
    assert state["averages"]["first.weight"] is state["averages"]["second.weight"]
    assert list(state["averages"]) == list(expected) and "norm._mean" in expected
    for key, average in arrays(state["averages"]).items():
        np.testing.assert_allclose(average, expected[key], rtol=1e-6)


@pytest.mark.parametrize("before", ["nothing", "look", "evaluate", "resume", "new head"])
def test_weights_that_are_loaded_before_the_first_update_are_the_start(before, device):
    model, pretrained = Net(seed=0), Net(seed=1)
    ema = EMA(model, 0.999)
    if before == "look":
        assert_same(arrays(ema.state_dict()["averages"]), arrays(model.state_dict()))
    if before == "resume":
        ema.set_state_dict(EMA(Net(seed=2)).state_dict())
    if before == "new head":
        model.third, pretrained.third = (paddle.nn.Linear(6, 3) for _ in range(2))
    model.set_state_dict(pretrained.state_dict())
    if before == "evaluate":
        with ema.applied():
            assert_same(arrays(model.state_dict()), arrays(pretrained.state_dict()))
    ema.update()
    assert_same(arrays(ema.state_dict()["averages"]), arrays(pretrained.state_dict()))


@pytest.mark.parametrize("how", ["in place", "in place, then loaded", "without a count"])
def test_averages_that_are_given_before_the_first_update_are_kept(how, device):
    model = paddle.nn.Linear(1, 1)
    ema = EMA(model, 0.75)
    state = ema.state_dict()
    if how == "without a count":
        state = {"averages": {"weight": ones(1, 1), "bias": ones(1) * 8}, "updates": 0}
    else:
        state["averages"]["bias"].set_value(ones(1) * 8)
    if how != "in place":
        ema.set_state_dict(state)
    ema.update()
    assert ema.state_dict()["averages"]["bias"].item() == 6


EXTREMES = np.array([-np.inf, np.inf, np.nan, 3e38, 1e-30, 2.0], "float32")


@every_backend
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("decay", [0, 1])
def test_the_ends_of_the_range_are_exact_whatever_the_values(decay, dtype, backend, device):
    with np.errstate(over="ignore"):
        old, new = (each.astype(dtype) for each in np.meshgrid(EXTREMES, EXTREMES))
    kept_as = "float32" if dtype == "float16" else dtype
    averages = [tensor(old.astype(kept_as)), tensor([1])]
    average_(averages, [tensor(new), tensor([5])], decay, backend=backend)
    np.testing.assert_array_equal(averages[0].numpy(), old if decay else new)
    assert averages[1].item() == 5


@every_backend
@pytest.mark.parametrize("decay", [0, 1])
def test_a_bad_row_changes_nothing_at_the_ends_of_the_range(decay, backend):
    averages = [ones(2), ones(2)]
    with pytest.raises(ValueError, match=r"averages\[1\]: .*another shape"):
        average_(averages, [ones(2) * 3, ones(3)], decay, backend=backend)
    assert averages[0].tolist() == [1, 1]


@pytest.mark.parametrize("decay", [0, 0.5, 1])
def test_a_mask_of_infinities_stays_what_it_is(decay, device):
    model = paddle.nn.Linear(1, 1)
    model.register_buffer("mask", paddle.to_tensor([-np.inf, 0.0]))
    ema = EMA(model, decay)
    for _ in range(2):
        ema.update()
    assert ema.state_dict()["averages"]["mask"].tolist() == [-np.inf, 0]


@pytest.mark.parametrize("kind", ["wide", "tall", "convolution"])
def test_a_layer_with_a_spectral_norm_is_normalized(kind, device):
    def build():
        sizes = {"wide": (7, 3), "tall": (3, 7)}.get(kind)
        layer = paddle.nn.Linear(*sizes) if sizes else paddle.nn.Conv2D(2, 5, 2)
        return paddle.nn.utils.spectral_norm(layer)

    layer, exported = build(), build()
    shape = layer.weight_orig.shape
    x = ones(1, 2, 2, 2) if kind == "convolution" else ones(1, shape[0])
    weights = np.random.default_rng(0).standard_normal((3, *shape)).astype("float32")
    ema = EMA(layer, lambda n: n / (n + 1))
    for weight in weights:
        layer.weight_orig.set_value(weight)
        layer(x)
        ema.update()
    mean = weights.mean(0)
    expected = mean / np.linalg.norm(mean.reshape(len(mean), -1), 2)

    exported.set_state_dict(ema.state_dict()["averages"])
    ema.decay = 0.999999
    ema.update()
    with ema.applied():
        for each in (layer, exported):
            each.eval()
            each(x)
            np.testing.assert_allclose(each.weight.numpy(), expected, atol=1e-5)


def quantized_layer():
    layer = paddle.nn.Layer()
    codes, scale = PerChannelInt8().quantize(ones(5, 3))
    layer.weight, layer.scale = wrap(codes), wrap(scale, trainable=False)
    config = [QuantizedWeight(layer.weight, layer.scale)]
    return layer, AdamWCustom(0.5, parameters=layer.parameters(), quantization_config=config)


def dequantized(state):
    return state["weight"].numpy() * state["scale"].numpy()


@pytest.mark.parametrize("resumed_from", [None, "its state", "codes and scales alone"])
def test_a_quantized_weight_is_averaged_by_its_values(resumed_from, device):
    layer, optimizer = quantized_layer()
    ema, expected = EMA(layer, lambda n: 0.75 * bool(n), optimizer=optimizer), None
    for step, grad in enumerate(np.random.default_rng(0).standard_normal((6, 5, 3))):
        step_with(optimizer, [layer.weight], [grad])
        ema.update()
        now = dequantized(layer.state_dict())
        expected = 0.75 * expected + 0.25 * now if step else now
        if step == 3 and resumed_from:
            state, ema = ema.state_dict(), EMA(layer, 0.75, optimizer=optimizer)
            if resumed_from != "its state":  # as version 0.3.0 saved them
                state = {"averages": state["averages"], "updates": 4}
                expected = dequantized(state["averages"])
            ema.set_state_dict(state)
    half_a_code = np.abs(expected).max(0) / 127 * 0.501
    with ema.applied():
        assert np.all(np.abs(dequantized(layer.state_dict()) - expected) <= half_a_code)
    state = ema.state_dict()
    assert np.all(np.abs(dequantized(state["averages"]) - expected) <= half_a_code)
    np.testing.assert_allclose(state["dequantized"]["weight"].numpy(), expected, atol=1e-6)
    np.testing.assert_array_equal(dequantized(layer.state_dict()), now)


def test_a_quantized_weight_needs_its_optimizer_unless_it_is_frozen():
    layer, _ = quantized_layer()
    ema = EMA(layer)
    with pytest.raises(ValueError, match="weight is a trained quantized weight.*`optimizer`"):
        ema.update()
    layer.weight.stop_gradient = True
    ema.update()
    np.testing.assert_allclose(dequantized(ema.state_dict()["averages"]), 1, rtol=1e-6)


def test_a_graph_may_not_capture_a_decay_that_would_change(monkeypatch):
    model = Net()
    new, started, scheduled = EMA(model), EMA(model), EMA(model, lambda n: 0.5)
    started.update()
    scheduled.update()
    monkeypatch.setattr("paddle_opt_ext.backends.average.Averager.is_capturing", lambda _: True)
    started.update()
    for ema in (new, scheduled):
        with pytest.raises(RuntimeError, match="CUDA graph would replay"):
            ema.update()


def test_frozen_weights_do_not_drift():
    model = Net()
    ema = EMA(model, 0.9999)
    for _ in range(2000):
        ema.update()
    found = ema.state_dict()["averages"]["first.weight"]
    np.testing.assert_allclose(found.numpy(), model.first.weight.numpy(), rtol=1e-6)


def test_applied_lends_the_averages_and_gives_back_the_bits_after_an_error(learned):
    model, ema = learned
    before, address = arrays(model.state_dict()), model.first.weight.data_ptr()
    with pytest.raises(KeyError), ema.applied():
        assert_same(arrays(model.state_dict()), arrays(ema.state_dict()["averages"]))
        assert not np.array_equal(model.first.weight.numpy(), before["first.weight"])
        for action in (ema.update, ema.applied().__enter__):
            with pytest.raises(RuntimeError, match="inside applied"):
                action()
        raise KeyError
    assert_same(arrays(model.state_dict()), before)
    assert model.first.weight.data_ptr() == address and not model.first.weight.stop_gradient
    ema.update()


@pytest.mark.parametrize("as_numpy", [False, True])
def test_a_resumed_average_goes_on_with_the_same_bits(learned, as_numpy, tmp_path):
    model, ema = learned
    paddle.save(ema.state_dict(), path := str(tmp_path / "ema"))
    resumed = EMA(model, 0.8)
    resumed.set_state_dict(paddle.load(path, return_numpy=as_numpy))
    model.learn()
    for each in (ema, resumed):
        each.update()
    assert resumed.updates == 3
    assert_same(*(arrays(each.state_dict()["averages"]) for each in (ema, resumed)))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: state["averages"].pop("seen"), "lacks 1 of the tensors, such as seen"),
        (lambda state: state["averages"].update(more=ones(1)), "1 more tensors, such as more"),
        (lambda state: state["averages"].update({"norm.bias": ones(5)}), r"expected float32 \[4\]"),
        (
            lambda state: state["averages"].update({"norm.bias": ones(4, dtype="float16")}),
            "float16",
        ),
        (lambda state: state["averages"].update({"norm.bias": None}), "must be a dense tensor"),
        (lambda state: state.update(updates=-1), "updates must be from 0"),
        (lambda state: state.pop("averages"), "dict with 'averages' and 'updates'"),
    ],
)
def test_a_mismatched_checkpoint_changes_nothing(learned, edit, message):
    _, ema = learned
    before, other = arrays(ema.state_dict()["averages"]), EMA(Model()).state_dict()
    edit(other)
    with pytest.raises((ValueError, TypeError), match=message):
        ema.set_state_dict(other)
    assert_same(arrays(ema.state_dict()["averages"]), before)
    assert ema.updates == 2


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda model: setattr(model, "norm", paddle.nn.BatchNorm1D(5)), "norm.weight.*shape"),
        (
            lambda model: setattr(model, "head", paddle.nn.Linear(1, 1)),
            "more tensors, such as head",
        ),
        (lambda model: model.norm.bias._clear_data(), "norm.bias has no storage"),
    ],
)
def test_a_changed_model_is_refused_and_nothing_changes(learned, edit, message):
    model, ema = learned
    edit(model)
    before, weight = arrays(ema.state_dict()["averages"]), model.first.weight.numpy()
    for action in (ema.update, ema.applied().__enter__):
        with pytest.raises(ValueError, match=message):
            action()
    assert_same(arrays(ema.state_dict()["averages"]), before)
    np.testing.assert_array_equal(model.first.weight.numpy(), weight)


def test_a_strided_buffer_and_one_on_the_host_are_averaged():
    model = paddle.nn.Linear(1, 1)
    model.register_buffer("strided", paddle.arange(6.0, dtype="float32").reshape([2, 3]).T)
    model.register_buffer("on_host", ones(2).cpu())
    ema = EMA(model, 0.5)
    ema.update()
    model.strided, model.on_host = (ones(2, 3) * 2).T, (ones(2) * 3).cpu()
    ema.update()
    with ema.applied():
        assert model.strided.tolist() == [[1, 2.5], [1.5, 3], [2, 3.5]]
        assert model.on_host.tolist() == [2, 2] and model.on_host.place.is_cpu_place()
    assert model.strided.tolist() == [[2, 2]] * 3


@pytest.mark.parametrize(
    ("dtype", "master_format"),
    [
        ("float16", "float32"),
        *(("bfloat16", f) for f in ("float32", "split32", "split24", "stochastic")),
    ],
)
def test_with_an_optimizer_it_reads_the_masters(dtype, master_format, device):
    model = Net(dtype)
    optimizer = AdamWCustom(1e-3, parameters=model.parameters(), master_format=master_format)
    of_masters, of_weights = EMA(model, 0.0, optimizer=optimizer), EMA(model, 0.0)
    train(model, optimizer, range(2))
    of_masters.update()
    of_weights.update()
    masters = optimizer.export_float32_state().get("master_weights", {})
    for key, param in model.state_dict().items():
        found, coarse = (
            each.state_dict()["averages"][key].numpy() for each in (of_masters, of_weights)
        )
        np.testing.assert_array_equal(coarse, values(param))
        np.testing.assert_allclose(found, values(masters.get(param.name, param)), rtol=2e-7)
        assert np.array_equal(found, coarse) == (master_format == "stochastic")


def test_it_reads_a_stock_optimizers_masters():
    model = Net("float16")
    optimizer = paddle.optimizer.Momentum(parameters=model.parameters(), multi_precision=True)
    master = optimizer._create_master_weight(model.first.weight)
    master.set_value(master * 1.0001)
    found = EMA(model, optimizer=optimizer).state_dict()["averages"]["first.weight"]
    np.testing.assert_array_equal(found.numpy(), master.numpy())


@needs_paddle(3, 3)
def test_a_copy_follows_the_copied_model(learned):
    model, ema = copy.deepcopy(learned)
    model.learn()
    ema.update()
    assert ema.state_dict()["averages"]["calls"].item() == 3
    assert learned[1].state_dict()["averages"]["calls"].item() == 2


@pytest.mark.device
def test_it_finds_the_weights_behind_the_copies_that_decorate_saves():
    model = paddle.amp.decorate(paddle.nn.Linear(2, 2), level="O2", save_dtype="float32")
    assert model.state_dict()["bias"] is not model.bias
    ema = EMA(model, 0.5)
    ema.update()
    model.bias.set_value(ones(2, dtype="float16"))
    ema.update()
    with ema.applied():
        assert values(model.bias).tolist() == [0.5, 0.5]


@pytest.mark.device
def test_an_update_waits_for_nothing_and_issues_no_op():
    model = paddle.nn.LayerList([Model(), half := Net("bfloat16")])
    optimizer = AdamWCustom(parameters=half.parameters(), master_format="split24")
    train(half, optimizer, [0])
    ema = EMA(model, optimizer=optimizer)
    ema.update()
    with second_device.counting() as counts:
        ema.update()
    assert counts.waits == 0
    assert ops_issued_by(ema.update) == []
    assert ops_issued_by(lambda: ones(1) + 1) != []  # so they would have been seen
