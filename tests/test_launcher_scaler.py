"""Paddle's GradScaler under install(): stock's results, without its pass where that is the same."""

import contextlib

import numpy as np
import paddle
import pytest
from helpers import Net, assert_same_weights, loss_of, make_clip, scaler_on_cpu

from paddle_opt_ext import install

LINE = "paddle_opt_ext: GradScaler"


@pytest.fixture(autouse=True)
def as_after_a_float16_forward_pass(monkeypatch):
    monkeypatch.setattr(paddle.amp.grad_scaler.amp_global_state(), "amp_dtype", "float16")


def by_step(scaler, optimizer, loss):
    scaler.step(optimizer)
    scaler.update()


def by_minimize(scaler, optimizer, loss):
    scaler.minimize(optimizer, loss)


def unscaled_first(scaler, optimizer, loss):
    scaler.unscale_(optimizer)
    paddle.nn.utils.clip_grad_value_(optimizer._parameter_list, 0.01)
    by_step(scaler, optimizer, loss)


def with_a_new_beta(scaler, optimizer, loss):
    """Which hands the optimizer back to stock in the midst of a step."""
    optimizer._beta1 = optimizer._beta1 * 0.9
    by_step(scaler, optimizer, loss)


def with_main_grad(scaler, optimizer, loss):
    optimizer._parameter_list[0].main_grad = optimizer._parameter_list[0].grad
    by_step(scaler, optimizer, loss)


def adamw(params):
    return paddle.optimizer.AdamW(0.05, epsilon=1e-3, parameters=params)


def clipped_momentum(params):
    groups = [{"params": params[:2]}, {"params": params[2:]}]
    clip = make_clip("global", 0.05)
    return paddle.optimizer.Momentum(0.5, parameters=groups, weight_decay=0.1, grad_clip=clip)


def reading_gradients(params):
    class Own(paddle.optimizer.Momentum):
        def step(self):
            params[0].grad.detach().clip_(-0.01, 0.01)
            super().step()

    return Own(0.5, parameters=params)


def adagrad(params):
    return paddle.optimizer.Adagrad(0.05, parameters=params)


def trained(make_optimizer, finish, scale=1000.0, overflow_at=2):
    model = Net()
    optimizer = make_optimizer(model.parameters())
    scaler, history = scaler_on_cpu(paddle.amp.GradScaler, scale), []
    scaler.set_incr_every_n_steps(3)
    for step in range(7):
        loss = scaler.scale(loss_of(model, step))
        loss.backward()
        if step == overflow_at:
            model.third.bias.grad.detach().fill_(np.inf)
        finish(scaler, optimizer, loss)
        optimizer.clear_grad()
        history.append((bool(scaler._found_inf), scaler._scale.item()))
    return model, history


@pytest.mark.filterwarnings("ignore:paddle_opt_ext")
@pytest.mark.parametrize(
    ("make_optimizer", "finish", "options", "is_folded"),
    [
        (adamw, by_step, {}, True),
        (adamw, by_step, {"scale": 1e30}, True),
        (clipped_momentum, by_step, {}, True),
        (adamw, by_minimize, {}, True),
        (adamw, with_a_new_beta, {}, True),
        (adamw, with_a_new_beta, {"overflow_at": 1}, True),
        (adamw, unscaled_first, {}, False),
        (adamw, with_main_grad, {}, False),
        (reading_gradients, by_step, {}, False),
        (adagrad, by_step, {}, False),
    ],
)
def test_weights_skips_and_scales_are_stocks(make_optimizer, finish, options, is_folded, capsys):
    expected, stocks_history = trained(make_optimizer, finish, **options)
    with install():
        model, history = trained(make_optimizer, finish, **options)
    assert capsys.readouterr().err.count(LINE) == is_folded
    assert history == stocks_history and sum(skipped for skipped, _ in history) == 1
    assert_same_weights(model, expected, atol=3e-6)


@pytest.mark.parametrize(("installed", "factor"), [(True, 8), (False, 1)])
def test_the_pass_over_the_gradients_is_saved_only_inside_the_block(installed, factor):
    with install():
        model = Net()
        optimizer = adamw(model.parameters())
    scaler = scaler_on_cpu(paddle.amp.GradScaler, 8.0)
    model.first.bias.grad = paddle.full([40], 8.0)
    with install() if installed else contextlib.nullcontext():
        adamw(model.parameters())
        scaler.step(optimizer)
    assert model.first.bias.grad.tolist() == [factor] * 40


def test_half_weights_keep_paddles_pass(capsys):
    with install():
        model = Net("float16")
        optimizer = adamw(model.parameters())
        scaler_on_cpu(paddle.amp.GradScaler, 8.0).step(optimizer)
    assert LINE not in capsys.readouterr().err and optimizer.last_step is not None
