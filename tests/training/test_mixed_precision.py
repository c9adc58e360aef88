"""Masters, gradients of another dtype, and loss scaling."""

import contextlib
import importlib
import types
from unittest import mock

import cases
import numpy as np
import paddle
import pytest
import second_device
from helpers import (
    Net,
    accepted,
    assert_same_weights,
    decay,
    every_backend,
    every_optimizer,
    loss_of,
    make_clip,
    parameter,
    step_with,
    stored_state,
    takes,
    train,
    values,
)
from paddle.distributed.fleet.utils import mix_precision_utils as mix

from paddle_opt_ext import SGD, AdamWCustom, GradScaler, Muon, _kernels, install


@every_optimizer
@every_backend
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("size", [1.0, 1e-8])
def test_small_steps_move_a_half_weight_as_they_move_a_float32_one(
    cls, backend, dtype, size, device
):
    half, full = parameter([1.0], dtype), parameter([1.0])
    optimizer = cls(1e-4, parameters=[half, full], backend=backend, **decay(cls, 0))
    for _ in range(100):
        half.grad, full.grad = paddle.full([1], size), paddle.full([1], size)
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
    master = optimizer._master_weights[half.name]
    assert master.dtype == paddle.float32 and master.stop_gradient
    assert master.item() == full.item()
    if (
        size == 1 or takes(cls, "beta1") or cls is Muon
    ):  # the others' steps shrink with the gradient
        assert full.item() < 0.996
    assert values(half) == pytest.approx(full.item(), abs=2e-3 if dtype == "bfloat16" else 2.5e-4)


@every_optimizer
def test_multi_precision_may_be_set_late_as_amp_decorate_does(cls):
    late, early = Net("float16"), Net("float16")
    optimizer = cls(parameters=late.parameters(), multi_precision=False)
    assert "master_weights" not in optimizer.state_dict()
    optimizer._multi_precision = True
    train(late, optimizer, range(3))
    train(early, cls(parameters=early.parameters()), range(3))
    assert_same_weights(late, early)


@pytest.mark.parametrize("instruction_set", _kernels.instruction_sets())
def test_float16_conversions_are_numpys_for_every_value_and_tie(instruction_set):
    _kernels.instruction_set(instruction_set)
    halves = np.arange(65536, dtype="uint16").view("float16")
    halves = np.sort(halves[np.isfinite(halves)]).astype("float32")
    ties = np.append((halves[1:] + halves[:-1]) / 2, [65519.99, 65520, 1e9]).astype("float32")
    masters = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    with np.errstate(over="ignore"):
        rounded = masters.astype("float16")
    param = parameter(rounded, "float16")
    optimizer = AdamWCustom(0, parameters=[param])
    optimizer.state_dict()["master_weights"][param.name].set_value(masters)
    step_with(optimizer, [param], [np.zeros_like(masters)])
    normal = (masters == 0) | (np.abs(masters) > 1e-37)
    np.testing.assert_array_equal(param.numpy(), rounded)
    np.testing.assert_array_equal(
        optimizer._master_weights[param.name].numpy()[normal], masters[normal]
    )


@contextlib.contextmanager
def pretend_gpu(module):
    """Paddle turns AMP off on the CPU. This gets past that check; the rest of it is real."""
    tracer = mock.Mock()
    tracer._expected_place.is_xpu_place.return_value = False
    tracer._expected_place.is_custom_place.return_value = False
    with mock.patch.object(module, "_dygraph_tracer", return_value=tracer):
        yield


@pytest.fixture
def make_scaler(monkeypatch):
    monkeypatch.setattr(paddle.amp.grad_scaler.amp_global_state(), "amp_dtype", "float16")

    def make(cls=GradScaler):
        is_real = second_device.IS_WANTED
        with contextlib.nullcontext() if is_real else pretend_gpu(paddle.amp.grad_scaler):
            return cls(
                init_loss_scaling=1024.0, decr_every_n_nan_or_inf=2 if cls is not GradScaler else 1
            )

    return make


def scaled_step(model, optimizer, scaler, step, overflow=False, unscale_first=False):
    scaler.scale(loss_of(model, step) * (np.inf if overflow else 1)).backward()
    if unscale_first:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
    optimizer.clear_grad(set_to_zero=False)


class CalledClip(paddle.nn.ClipGradByGlobalNorm):
    """A subclass, and so not fused."""


@every_optimizer
@every_backend
@pytest.mark.parametrize("scaler_class", [paddle.amp.GradScaler, GradScaler])
@pytest.mark.parametrize("clip", [paddle.nn.ClipGradByGlobalNorm, CalledClip])
def test_an_overflowed_step_leaves_no_trace(cls, backend, scaler_class, clip, make_scaler):
    scaled, plain, scaler = Net(), Net(), make_scaler(scaler_class)
    options = {"grad_clip": clip(0.1), "backend": backend}
    options |= decay(cls, 0.1) | accepted(cls, epsilon=1e-3, adam_epsilon=1e-3)
    optimizer, twin = (cls(0.01, parameters=m.parameters(), **options) for m in (scaled, plain))
    scaled_step(scaled, optimizer, scaler, 0)
    before = stored_state(optimizer, scaled.parameters())
    scaled_step(scaled, optimizer, scaler, 1, overflow=True)
    assert optimizer.last_step.skipped
    cases.assert_same_bits(before, stored_state(optimizer, scaled.parameters()))
    assert scaler._scale.item() == (512 if scaler_class is GradScaler else 1024)
    scaled_step(scaled, optimizer, scaler, 2)
    train(plain, twin, [0, 2])
    assert_same_weights(scaled, plain, atol=1e-7)
    assert (
        optimizer.last_step.grad_norm == pytest.approx(twin.last_step.grad_norm)
        or clip is CalledClip
    )


@every_optimizer
@pytest.mark.parametrize("unscale_first", [False, True])
def test_our_scaler_handles_main_grad(cls, unscale_first, make_scaler):
    models, scaler = (Net(), Net()), make_scaler()
    mix.MixPrecisionLayer(models[0])
    options = accepted(cls, epsilon=0.01, adam_epsilon=0.01)
    optimizer, twin = (cls(0.01, parameters=m.parameters(), **options) for m in models)
    for step in range(3):
        scaled_step(
            models[0], mix.MixPrecisionOptimizer(optimizer), scaler, step, step == 1, unscale_first
        )
    train(models[1], twin, [0, 2])
    assert_same_weights(*models, atol=1e-7)
    assert scaler._scale.item() == 512


@every_optimizer
@every_backend
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_paddles_scaler_gives_the_true_step_with_main_grad(cls, backend, is_wrapped, make_scaler):
    models, scaler = (Net("float16"), Net("float16")), make_scaler(paddle.amp.GradScaler)
    mix.MixPrecisionLayer(models[0])
    options = {"backend": backend} | accepted(cls, epsilon=0.01, adam_epsilon=0.01)
    optimizer, twin = (cls(0.01, parameters=m.parameters(), **options) for m in models)
    outer = mix.MixPrecisionOptimizer(optimizer) if is_wrapped else optimizer
    for step in range(3):
        scaled_step(models[0], outer, scaler, step, overflow=step == 1, unscale_first=step == 2)
        assert optimizer.last_step.skipped == (step == 1)
        if step != 1:
            (1024 * loss_of(models[1], step)).backward()
            params = models[1].parameters()
            step_with(twin, params, [values(param.grad) / 1024 for param in params])
            twin.clear_grad(set_to_zero=False)
    cases.assert_same_bits(*map(stored_state, (optimizer, twin), (m.parameters() for m in models)))


class OwnUnscale(paddle.amp.GradScaler):
    def _unscale(self, optimizer):
        super()._unscale(optimizer)
        for param in optimizer._parameter_list:
            param.main_grad.scale_(1 / 1024)


@pytest.mark.parametrize("way", ["minimize", "subclass", "MixPrecisionScaler", "also as grad"])
def test_main_grad_is_unscaled_exactly_once(way, make_scaler, monkeypatch):
    scaler = make_scaler(OwnUnscale if way == "subclass" else paddle.amp.GradScaler)
    param = parameter([1.0])
    optimizer = SGD(0.25, parameters=[param])
    param.main_grad = paddle.full([1], 1024.0)
    if way == "MixPrecisionScaler":
        monkeypatch.setattr(mix.fleet, "get_hybrid_communicate_group", lambda: None)
        monkeypatch.setattr(mix.fleet.fleet, "_hcg", None, raising=False)
        scaler._unscale = types.MethodType(mix.unscale_method, scaler)  # all that the class does
    if way == "also as grad":
        param.grad = paddle.zeros([1])
        param.main_grad = param.grad.fill_(1024.0)
    scaler.minimize(optimizer, param.sum()) if way == "minimize" else scaler.step(optimizer)
    assert param.item() == 0.75


@pytest.mark.parametrize("unscales_by_hand", [False, True])
def test_a_stock_program_with_main_grad_keeps_stocks_result_under_the_launcher(
    unscales_by_hand, make_scaler
):
    def run():
        model, scaler = Net(), make_scaler(paddle.amp.GradScaler)
        mix.MixPrecisionLayer(model)
        optimizer = paddle.optimizer.SGD(1e-3, parameters=model.parameters())
        scaler.scale(loss_of(model, 0)).backward()
        for param in model.parameters() if unscales_by_hand else ():
            param.main_grad.scale_(1 / 1024)
        scaler.step(mix.MixPrecisionOptimizer(optimizer))
        return model, hasattr(optimizer, "last_step")

    with install():
        model, was_ours = run()
    assert was_ours
    assert_same_weights(model, run()[0], atol=1e-6)


def test_the_launcher_with_options_unscales_main_grad(make_scaler):
    models, scaler = (Net(), Net()), make_scaler(paddle.amp.GradScaler)
    mix.MixPrecisionLayer(models[0])
    with install(moment_format="bfloat16"):
        optimizer = paddle.optimizer.Momentum(0.1, parameters=models[0].parameters())
        scaled_step(models[0], mix.MixPrecisionOptimizer(optimizer), scaler, 0)
    train(models[1], paddle.optimizer.Momentum(0.1, parameters=models[1].parameters()), [0])
    assert_same_weights(*models, atol=1e-4)


def test_our_scaler_makes_no_pass_over_the_gradients(make_scaler):
    model, scaler = Net("float16"), make_scaler()
    optimizer = AdamWCustom(parameters=model.parameters(), grad_clip=make_clip("global", 1))
    scaler.scale(loss := loss_of(model, 0)).backward()
    scaled = [values(param.grad) for param in model.parameters()]
    scaler.minimize(optimizer, loss)
    assert all(np.array_equal(values(p.grad), g) for p, g in zip(model.parameters(), scaled))
    norm = np.sqrt(sum((grad**2).sum() for grad in scaled)) / 1024
    assert optimizer.last_step.grad_norm == pytest.approx(norm, rel=1e-6)


def test_our_scaler_serves_a_stock_optimizer(make_scaler):
    models, scaler = (Net(), Net()), make_scaler()
    optimizer, twin = (paddle.optimizer.SGD(0.1, parameters=m.parameters()) for m in models)
    for step in range(3):
        scaled_step(models[0], optimizer, scaler, step, overflow=step == 1)
    train(models[1], twin, [0, 2])
    assert_same_weights(*models, atol=1e-7)


@every_optimizer
@pytest.mark.parametrize("master_weight", [True, False])
def test_amp_decorate_with_master_weight_and_master_grad(cls, master_weight, monkeypatch):
    amp = importlib.import_module("paddle.amp.auto_cast")
    monkeypatch.setattr(amp.amp_global_state(), "use_master_grad", False)
    monkeypatch.setattr(amp.amp_global_state(), "model_parameters", [])
    monkeypatch.setattr(amp, "_is_gpu_float16_supported", lambda: True)
    model, twin = Net(), Net("float16")
    optimizer = cls(0.01, parameters=model.parameters(), multi_precision=not master_weight)
    with pretend_gpu(amp):
        paddle.amp.decorate(model, optimizer, "O2", master_weight=master_weight, master_grad=True)
    for step in range(3):
        loss_of(model, step).backward()
        # What auto_cast's hook does after the backward pass when master_grad is on.
        paddle.base.core.eager.set_master_grads(model.parameters())
        assert (model.first.weight.dtype, model.first.weight.grad.dtype) == (
            paddle.float16,
            paddle.float32,
        )
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
    train(twin, cls(0.01, parameters=twin.parameters(), multi_precision=master_weight), range(3))
    assert_same_weights(model, twin)
    assert ("master_weights" in optimizer.state_dict()) == master_weight
