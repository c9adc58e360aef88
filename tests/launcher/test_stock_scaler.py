"""Paddle's GradScaler under install(): stock's weights, skips, scales and gradients."""

import numpy as np
import paddle
import pytest
from helpers import Net, assert_same_weights, loss_of, make_clip, scaler_on_cpu
from programs import NAMES

from paddle_opt_ext import install
from paddle_opt_ext.optimizers.base import core_of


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
    ("make_optimizer", "finish", "options"),
    [
        (adamw, by_step, {}),
        (adamw, by_step, {"scale": 1e30}),
        (clipped_momentum, by_step, {}),
        (adamw, by_minimize, {}),
        (adamw, with_a_new_beta, {}),
        (adamw, with_a_new_beta, {"overflow_at": 1}),
        (adamw, unscaled_first, {}),
        (adamw, with_main_grad, {}),
        (reading_gradients, by_step, {}),
        (adagrad, by_step, {}),
    ],
)
def test_weights_skips_and_scales_are_stocks(make_optimizer, finish, options):
    expected, stocks_history = trained(make_optimizer, finish, **options)
    with install():
        model, history = trained(make_optimizer, finish, **options)
    assert history == stocks_history and sum(skipped for skipped, _ in history) == 1
    assert_same_weights(model, expected, atol=3e-6)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("finish", [by_step, by_minimize])
def test_the_gradients_are_unscaled_after_the_step(name, finish):
    def gradients():
        model, scaler = Net(), scaler_on_cpu(paddle.amp.GradScaler, 1024.0)
        optimizer = getattr(paddle.optimizer, name)(0.05, parameters=model.parameters())
        loss = scaler.scale(loss_of(model, 0))
        loss.backward()
        finish(scaler, optimizer, loss)
        return [param.grad.tolist() for param in model.parameters()], optimizer

    with install():
        found, optimizer = gradients()
    assert core_of(optimizer) and found == gradients()[0]
