"""step_in_backward beside interrupts, errors, loss scales, and reads that come too late."""

import contextlib
import ctypes
import functools
import gc
import signal
import sys
from unittest import mock

import numpy as np
import paddle
import pytest
import second_device
from helpers import (
    Net,
    assert_same_weights,
    every_backend,
    every_optimizer,
    loss_of,
    parameter,
    scaler_on_cpu,
    train,
    values,
    wrap,
)
from paddle import nn
from paddle.distributed.fleet.utils import mix_precision_utils as mix
from paddle.distributed.fleet.utils import recompute

import paddle_opt_ext
from paddle_opt_ext import SGD, AdamWCustom, install, step_in_backward
from paddle_opt_ext.backends import tensor_step
from paddle_opt_ext.step import buckets, waves

pytestmark = pytest.mark.filterwarnings("ignore:step_in_backward failed")


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "FEWEST_ELEMENTS", 1)
    monkeypatch.setattr(waves, "WAVE_ON_CPU", 1)


def build(cls, **options):
    model = Net()
    return model, cls(0.01, parameters=model.named_parameters(), **options)


def after_ordinary_steps(cls, steps, **options):
    model, optimizer = build(cls, **options)
    train(model, optimizer, steps)
    return model


def take_step(model, optimizer, step=0):
    with step_in_backward(optimizer):
        loss_of(model, step).backward()


def moved(model):
    pairs = zip(model.named_parameters(), Net().parameters())
    return {name for (name, param), start in pairs if (values(param) != values(start)).any()}


# Interrupts.


def signalling(loss, number=signal.SIGINT):
    """Returns the loss, whose backward pass gets a real signal while it runs no Python code."""
    send = ctypes.CDLL(None)["raise"]
    send.argtypes, send.restype = [ctypes.c_int, ctypes.py_object], None
    loss.register_hook(functools.partial(send, number))
    return loss


@every_optimizer
@every_backend
def test_ctrl_c_in_the_pass_arrives_after_a_whole_step(cls, backend):
    model, optimizer = build(cls, backend=backend)
    with pytest.raises(KeyboardInterrupt), step_in_backward(optimizer, keep=[model.first.bias]):
        signalling(loss_of(model, 0)).backward()
    assert_same_weights(model, after_ordinary_steps(cls, [0], backend=backend))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_handler_of_sigterm_sees_a_whole_step():
    (model, optimizer), seen = build(AdamWCustom), []
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(len(moved(model))))
    try:
        with step_in_backward(optimizer):
            signalling(loss_of(model, 0), signal.SIGTERM).backward()
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [6]


def test_a_handler_that_is_set_inside_the_block_stays():
    try:
        with step_in_backward(build(SGD)[1]):
            signal.signal(signal.SIGINT, print)
        assert signal.getsignal(signal.SIGINT) is print
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def test_ctrl_c_before_the_pass_does_not_wait():
    model, optimizer = build(AdamWCustom)
    with pytest.raises(KeyboardInterrupt), step_in_backward(optimizer):
        signal.raise_signal(signal.SIGINT)
        loss_of(model, 0).backward()
    assert not moved(model)


def test_ctrl_c_in_a_later_ordinary_pass_is_an_interrupt():
    model, optimizer = build(AdamWCustom)
    take_step(model, optimizer)
    with pytest.raises(KeyboardInterrupt):
        signalling(loss_of(model, 0)).backward()


def test_ctrl_c_in_a_scaled_pass_is_an_interrupt(make_scaler):
    model, _ = build(AdamWCustom)
    loss = signalling(2 * make_scaler().scale(loss_of(model, 0)))
    with pytest.raises(KeyboardInterrupt):
        loss.backward()


def test_ctrl_c_under_grad_format_is_an_interrupt():
    model = Net("bfloat16")
    with install(grad_format="bfloat16"):
        optimizer = mix.MixPrecisionOptimizer(paddle.optimizer.AdamW(parameters=model.parameters()))
    with pytest.raises(KeyboardInterrupt):
        signalling(loss_of(model, 0)).backward()
    optimizer.step()
    assert optimizer.last_step.skipped is False


def python_calls_in_a_pass(model):
    loss, calls = loss_of(model, 0), []
    gc.collect()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        loss.backward()
    finally:
        sys.setprofile(None)
    return calls


@every_optimizer
def test_no_hook_outlasts_its_block(cls):
    model, optimizers = Net(), []
    take_step(*build(cls))
    for step in range(3):
        optimizers.append(cls(0.01, parameters=model.parameters()))
        take_step(model, optimizers[-1], step)
    assert python_calls_in_a_pass(model) == python_calls_in_a_pass(Net())
    assert {type(param) for param in model.parameters()} == {type(Net().first.weight)}


# Loss scales.


@pytest.fixture(params=[paddle.amp.GradScaler, paddle_opt_ext.GradScaler], ids=["stock", "ours"])
def make_scaler(request, monkeypatch):
    monkeypatch.setattr(paddle.amp.grad_scaler.amp_global_state(), "amp_dtype", "float16")
    if second_device.IS_WANTED:
        return lambda: request.param(init_loss_scaling=1024.0)
    return lambda: scaler_on_cpu(request.param, 1024.0)


@every_optimizer
def test_a_scaler_that_is_made_after_the_first_block_is_refused(cls, make_scaler):
    model, optimizer = build(cls)
    take_step(model, optimizer)
    loss = make_scaler().scale(loss_of(model, 1)) / 4
    with pytest.raises(ValueError, match="a loss scale"), step_in_backward(optimizer):
        loss.backward()
    assert_same_weights(model, after_ordinary_steps(cls, [0]))


def test_a_refusal_that_is_caught_in_the_block_still_ends_it(make_scaler):
    model, optimizer = build(SGD)
    mix.MixPrecisionLayer(model)  # whose hook has stored a scaled gradient by then
    with pytest.raises(ValueError, match="a loss scale"), step_in_backward(optimizer):  # noqa: SIM117
        with contextlib.suppress(ValueError):
            make_scaler().scale(loss_of(model, 0)).backward()
    assert not moved(model)


@every_optimizer
def test_another_model_may_have_a_scaler(cls, make_scaler):
    (model, optimizer), (other, its_optimizer), scaler = build(cls), build(SGD), make_scaler()
    with step_in_backward(optimizer):
        scaler.scale(loss_of(other, 0)).backward()
        loss_of(model, 0).backward()
        scaler.step(its_optimizer)
    assert_same_weights(model, after_ordinary_steps(cls, [0]))
    assert_same_weights(other, after_ordinary_steps(SGD, [0]), atol=1e-7)


def test_a_scaler_that_is_switched_off_is_no_loss_scale():
    model, optimizer = build(SGD)
    with step_in_backward(optimizer):
        paddle.amp.GradScaler(enable=False).scale(loss_of(model, 0)).backward()
    assert_same_weights(model, after_ordinary_steps(SGD, [0]))


# Reading what is gone.

READERS = {
    "clip_grad_norm_": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1e-3),
    "clip_grad_value_": lambda model: nn.utils.clip_grad_value_(model.parameters(), 1e-3),
    "main_grad": lambda model: getattr(model.third.weight, "main_grad", None),
    "another optimizer": lambda model: SGD(parameters=model.parameters()).step(),
}


@every_optimizer
@pytest.mark.parametrize("reader", READERS)
def test_reading_a_freed_gradient_raises(cls, reader):
    model, optimizer = build(cls)
    with pytest.raises(ValueError, match="is gone.*ClipGradByNorm"), step_in_backward(optimizer):
        loss_of(model, 0).backward()
        assert optimizer.memory_summary()["gradients"] == 0
        READERS[reader](model)
    assert model.third.weight.grad is None


def test_kept_gradients_may_be_clipped_in_the_block():
    (model, optimizer), (expected, ordinary) = build(SGD), build(SGD)
    with step_in_backward(optimizer, keep=model.first.parameters()):
        loss_of(model, 0).backward()
        nn.utils.clip_grad_norm_(model.first.parameters(), 1e-3)
    loss_of(expected, 0).backward()
    nn.utils.clip_grad_norm_(expected.first.parameters(), 1e-3)
    ordinary.step()
    assert_same_weights(model, expected)


def under_no_grad(weight):
    with paddle.no_grad():
        return weight * 1


@every_optimizer
@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize("read", [paddle.Tensor.detach, under_no_grad])
def test_a_segment_that_reads_a_later_weight_raises_unless_it_is_kept(cls, use_reentrant, read):
    def loss(model):
        def segment(x):
            return paddle.tanh(model.first(x) + x @ read(model.third.weight))

        x = paddle.ones([2, 6])
        x.stop_gradient = False
        x = recompute(segment, x, preserve_rng_state=False, use_reentrant=use_reentrant)
        return model.third(paddle.tanh(model.second(x))).square().mean()

    model, optimizer = build(cls)
    refusal = pytest.raises(ValueError, match="read a weight after it was stepped.*`keep`")
    with refusal, step_in_backward(optimizer) as stepped:
        loss(model).backward()
    assert moved(model) == set(stepped) == {"third.weight"}

    (model, optimizer), (expected, ordinary) = build(cls), build(cls)
    with step_in_backward(optimizer, keep=[model.third.weight]):
        loss(model).backward()
    loss(expected).backward()
    ordinary.step()
    assert_same_weights(model, expected)


@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T.T], ids=["detached", "view"])
def test_a_weight_that_a_segment_has_read_in_time_waits_for_it(view):
    def loss(model):
        def segment(x):
            return model.second(x @ view(model.third.weight.detach()))

        x = model.first.weight[:, :6]
        x = recompute(segment, x, preserve_rng_state=False, use_reentrant=False)
        return (x.tanh() @ model.third.weight).square().mean()

    (model, optimizer), (expected, ordinary) = build(SGD), build(SGD)
    model.second.bias.stop_gradient = expected.second.bias.stop_gradient = True
    with step_in_backward(optimizer):
        loss(model).backward()
    loss(expected).backward()
    ordinary.step()
    assert_same_weights(model, expected)


def test_a_layer_of_your_own_that_saves_a_detached_weight_raises():
    class Product(paddle.autograd.PyLayer):
        @staticmethod
        def forward(context, x, weight):
            context.save_for_backward(weight)
            return x @ weight

        @staticmethod
        def backward(context, grad):
            return grad @ context.saved_tensor()[0].T, None

    model, optimizer = build(SGD)
    x = Product.apply(model.first.weight[:, :6], model.third.weight.detach())
    loss = model.third(model.second(x)).mean()
    with pytest.raises(ValueError, match="after it was stepped"), step_in_backward(optimizer):
        loss.backward()
    assert paddle.is_grad_enabled()


def test_a_hook_that_reads_a_stepped_weight_raises():
    model, optimizer = build(SGD)
    model.first.weight.register_hook(lambda grad: print(model.third.weight.numpy()))
    with pytest.raises((ValueError, OSError), match="after it was stepped"):
        take_step(model, optimizer)


def test_segments_side_by_side_may_read_their_own_biases():
    def loss(model):
        x = paddle.ones([2, 6])
        x.stop_gradient = False

        def rerun(layer):
            def segment(x):
                return x @ layer.weight + layer.bias

            return recompute(segment, x, preserve_rng_state=False, use_reentrant=False)

        return model.second(rerun(model.first) * rerun(model.third)).square().mean()

    (model, optimizer), (expected, ordinary) = build(SGD), build(SGD)
    with step_in_backward(optimizer):
        loss(model).backward()
    loss(expected).backward()
    ordinary.step()
    assert_same_weights(model, expected)


# Whatever has a gradient is stepped.


@every_optimizer
def test_a_layer_that_is_thawed_inside_the_block_is_stepped(cls):
    model, optimizer = build(cls)
    model.second.weight.stop_gradient = True
    with step_in_backward(optimizer):
        model.second.weight.stop_gradient = False
        loss_of(model, 0).backward()
    assert_same_weights(model, after_ordinary_steps(cls, [0]))


def test_a_rate_and_a_group_count_until_the_pass_begins():
    model = Net()
    optimizer = SGD(1.0, parameters=[{"params": model.parameters()[:4]}])
    with step_in_backward(optimizer):
        optimizer.set_lr(0.01)
        optimizer._add_param_group({"params": model.third.parameters()})
        loss_of(model, 0).backward()
        optimizer.set_lr(1.0)
    assert_same_weights(model, after_ordinary_steps(SGD, [0]))


@every_optimizer
def test_nested_blocks_work_unless_they_share_a_trained_parameter(cls):
    model = Net()
    named = list(model.named_parameters())
    outer, inner, sharing = (
        cls(0.01, parameters=part) for part in (named[:2], named[2:], named[1:])
    )
    with pytest.raises(ValueError, match=r"share parameter first\.bias"):  # noqa: SIM117
        with step_in_backward(outer), step_in_backward(sharing):
            loss_of(model, 0).backward()
    assert not moved(model)

    with step_in_backward(outer), step_in_backward(inner):
        loss_of(model, 0).backward()
    expected = Net()
    loss_of(expected, 0).backward()
    named = list(expected.named_parameters())
    for part in (named[:2], named[2:]):
        cls(0.01, parameters=part).step()
    assert_same_weights(model, expected)


@every_optimizer
def test_quantization_aware_training(cls):
    from paddle.quantization import QAT, QuantConfig
    from paddle.quantization.quanters import FakeQuanterWithAbsMaxObserver

    def trained(in_backward):
        paddle.seed(0)
        quanter = FakeQuanterWithAbsMaxObserver(moving_rate=0.9)
        layers = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4))
        model = QAT(QuantConfig(activation=quanter, weight=quanter)).quantize(layers)
        optimizer = cls(0.01, parameters=model.parameters())
        for step in range(3):
            take_step(model, optimizer, step) if in_backward else train(model, optimizer, [step])
        return model

    assert_same_weights(trained(in_backward=True), trained(in_backward=False))


@every_optimizer
@every_backend
def test_parameters_that_are_empty_scalar_strided_or_plain_tensors(cls, backend):
    def trained(in_backward):
        model, empty, scalar = Net(), parameter(np.zeros([0, 40])), parameter(2.0)
        plain = paddle.to_tensor(np.ones([6, 6], "float32"), stop_gradient=False)
        strided = wrap(paddle.ones([40, 40]).tril().T)
        params = [*model.parameters(), empty, scalar, plain, strided]
        optimizer = cls(0.01, parameters=params, backend=backend)
        for _ in range(2):
            loss = paddle.concat([empty, scalar * model(plain) @ strided]).square().mean()
            with step_in_backward(optimizer) if in_backward else contextlib.nullcontext():
                loss.backward()
            if not in_backward:
                optimizer.step()
                optimizer.clear_grad(set_to_zero=False)
        return [values(param) for param in params]

    np.testing.assert_equal(trained(in_backward=True), trained(in_backward=False))


# Errors in a bucket's step.


@contextlib.contextmanager
def failing(owner, name, at_call):
    original, calls = getattr(owner, name), iter(range(1000))

    def fail(*arguments, **keywords):
        if next(calls) == at_call:
            raise MemoryError
        return original(*arguments, **keywords)

    with mock.patch.object(owner, name, fail):
        yield


FAULTS = {
    "making state": ("native", paddle_opt_ext.state.store.StateStore, "ensure", 1),
    "amid the tensors": ("composite", tensor_step.TensorStep, "_finish", 3),
    "after the kernels": ("native", paddle_opt_ext.step.clips, "show_norms", 1),
}


@every_optimizer
@pytest.mark.parametrize("fault", FAULTS)
def test_after_an_error_in_a_buckets_step_the_list_is_true(cls, fault):
    backend, *where = FAULTS[fault]
    model, optimizer = build(cls, backend=backend)
    with pytest.raises(MemoryError), failing(*where), step_in_backward(optimizer) as stepped:
        loss_of(model, 0).backward()
    assert set(stepped) == moved(model) and 0 < len(stepped) < 6
    optimizer.step()  # which takes the rest of those that the pass has reached
    expected = dict(after_ordinary_steps(cls, [0], backend=backend).named_parameters())
    for name in stepped:
        np.testing.assert_equal(values(model.state_dict()[name]), values(expected[name]))
