"""Training weights that are stored in int8."""

import numpy as np
import paddle
import pytest
from helpers import every_backend, state_bytes, step_with, wrap

from paddle_opt_ext import AdamWCustom, PerChannelInt8, QuantizedWeight

RANDOM = np.random.default_rng(0)
START, TARGET = (
    paddle.to_tensor(RANDOM.standard_normal((16, 8)).astype("float32")) for _ in range(2)
)
X = paddle.to_tensor(RANDOM.standard_normal((64, 16)).astype("float32"))


class Int8Linear(paddle.nn.Layer):
    def __init__(self, start=START):
        super().__init__()
        weight, scale = PerChannelInt8().quantize(start)
        self.weight, self.scale = wrap(weight), wrap(scale, trainable=False)
        self.quantized = QuantizedWeight(self.weight, self.scale)

    def forward(self, x):
        weight = self.quantized.dequantized()
        weight.stop_gradient = False
        weight.register_hook(lambda grad: setattr(self.weight, "main_grad", grad))
        return x @ weight


def optimizer_of(layer, **options):
    return AdamWCustom(
        0.03, parameters=layer.named_parameters(), quantization_config=[layer.quantized], **options
    )


def train(forward, optimizer, steps):
    for _ in range(steps):
        loss = (forward(X) - X @ TARGET).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
    return loss.item()


@every_backend
def test_an_int8_layer_follows_its_float32_twin(backend):
    layer = Int8Linear()
    twin, optimizer = wrap(layer.quantized.dequantized()), optimizer_of(layer, backend=backend)
    first = train(layer, optimizer, 1)
    last = train(layer, optimizer, 99)
    twin_loss = train(lambda x: x @ twin, AdamWCustom(0.03, parameters=[twin]), 100)
    master = optimizer._master_weights[layer.weight.name]
    assert layer.weight.dtype == paddle.int8 and master.stop_gradient
    assert last < first / 20 and last == pytest.approx(twin_loss, rel=0.02)
    assert (master - twin).norm() < 0.005 * (twin - START).norm()
    assert ((layer.quantized.dequantized() - master).abs() <= layer.scale * 0.501).all()


def test_resumes_bit_for_bit():
    layer, rebuilt = Int8Linear(), Int8Linear(TARGET)
    optimizer, resumed = optimizer_of(layer), optimizer_of(rebuilt)
    train(layer, optimizer, 3)
    resumed.set_state_dict(optimizer.state_dict())
    rebuilt.set_state_dict(layer.state_dict())
    assert train(layer, optimizer, 3) == train(rebuilt, resumed, 3)


def test_a_weight_set_from_outside_stays_and_a_skipped_step_leaves_it_alone():
    layer = Int8Linear()
    optimizer = optimizer_of(layer, skip_nonfinite=True)
    train(layer, optimizer, 2)
    layer.weight.set_value(np.full((16, 8), 5, "int8"))
    before = layer.quantized.dequantized().numpy()
    step_with(optimizer, [layer.weight], [np.full((16, 8), np.inf)])
    assert (layer.weight.numpy() == 5).all()
    optimizer.set_lr(0)
    train(layer, optimizer, 1)
    np.testing.assert_allclose(layer.quantized.dequantized(), before, rtol=1e-6)


def test_the_plan_counts_the_master():
    layer = Int8Linear()
    optimizer = optimizer_of(layer)
    plan = optimizer.memory_summary(planned=True)
    train(layer, optimizer, 1)
    assert plan == state_bytes(optimizer.memory_summary()) and plan["master"] == 4 * 16 * 8


def test_float32_weights_are_the_master_unless_the_codes_were_set_from_outside():
    layer = Int8Linear()
    optimizer = optimizer_of(layer)

    def weight():
        return optimizer.float32_weights(layer)["weight"].numpy()

    np.testing.assert_array_equal(weight(), layer.quantized.dequantized())
    train(layer, optimizer, 2)
    master = optimizer._master_weights[layer.weight.name].numpy()
    np.testing.assert_array_equal(weight(), master)
    layer.weight.set_value(np.full((16, 8), 5, "int8"))
    np.testing.assert_array_equal(weight(), np.tile(5 * layer.scale.numpy(), (16, 1)))
    np.testing.assert_array_equal(optimizer._master_weights[layer.weight.name], master)


def test_errors_name_the_cause():
    layer = Int8Linear()
    with pytest.raises(ValueError, match="int8 weights need.*quantization_config"):
        train(layer, AdamWCustom(parameters=layer.parameters()), 1)
    with pytest.raises(ValueError, match="not a parameter"):
        AdamWCustom(parameters=layer.parameters(), quantization_config=[Int8Linear().quantized])
    with pytest.raises(TypeError, match="quantization_config must be"):
        AdamWCustom(parameters=layer.parameters(), quantization_config="int8")
