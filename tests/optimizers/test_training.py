"""Training through each of Paddle's ways into an optimizer."""

import numpy as np
import paddle
import pytest
from helpers import (
    Net,
    accepted,
    assert_same_weights,
    decay,
    every_backend,
    every_optimizer,
    loss_of,
    make_clip,
    train,
    values,
)

from paddle_opt_ext import (
    SGD,
    AdamWCustom,
    Lamb,
    Momentum,
    OptimizerLogger,
    RMSProp,
    decay_groups,
    layerwise_groups,
)

RATES = {SGD: 2.0, Momentum: 0.5, RMSProp: 0.002}


def build(cls, model, **options):
    groups = [
        {"params": model.first.parameters(), "learning_rate": 0.5, "name": "slow"},
        {"params": model.parameters()[2:], **accepted(cls, beta1=0.8, momentum=0.8)},
    ]
    rate = paddle.optimizer.lr.CosineAnnealingDecay(RATES.get(cls, 0.05), T_max=40)
    return cls(rate, parameters=groups, grad_clip=make_clip("global", 0.5), **options)


def batches(count):
    inputs = [np.random.default_rng(step).standard_normal((8, 6)) for step in range(count)]
    x = paddle.to_tensor(np.concatenate(inputs).astype("float32"))
    return paddle.io.TensorDataset([x, paddle.full([len(x), 40], 0.5)])


def fit(network, optimizer, count, **options):
    model = paddle.Model(network)
    model.prepare(optimizer, paddle.nn.MSELoss())
    model.fit(batches(count), batch_size=8, shuffle=False, verbose=0, **options)


@every_optimizer
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_loop_and_model_fit_train_alike(cls, dtype):
    looped, fitted = Net(dtype), Net(dtype)
    start = loss_of(looped, 99).item()
    train(looped, build(cls, looped), range(30))
    fit(fitted, build(cls, fitted), 30)
    assert loss_of(looped, 99).item() < start / 2
    assert_same_weights(looped, fitted, atol=1e-5 if dtype == "float32" else 1e-2)


WAYS_IN = {
    "minimize": lambda opt, loss, pairs: opt.minimize(loss),
    "apply_gradients": lambda opt, loss, pairs: opt.apply_gradients(pairs),
    "_apply_optimize": lambda opt, loss, pairs: opt._apply_optimize(None, None, pairs),
    "a group's dict": lambda opt, loss, pairs: opt._apply_optimize(None, None, {"params": pairs}),
    "paddle's own pass": lambda opt, loss, pairs: opt._create_optimization_pass(pairs),
}


@every_optimizer
@every_backend
@pytest.mark.parametrize("way", WAYS_IN)
def test_every_way_in_equals_step_and_needs_no_no_grad(cls, backend, way):
    stepped, other = Net("float16"), Net("float16")
    train(stepped, cls(0.01, parameters=stepped.parameters(), backend=backend), range(2))
    optimizer = cls(0.01, parameters=other.parameters(), backend=backend)
    for step in range(2):
        loss = loss_of(other, step)
        loss.backward()
        assert paddle.is_grad_enabled()
        WAYS_IN[way](optimizer, loss, [(p, p.grad) for p in other.parameters()])
        optimizer.clear_grad()
    assert_same_weights(stepped, other)
    assert not any(param.stop_gradient for param in other.parameters())


@every_optimizer
def test_a_closure_runs_with_gradients_on_and_its_loss_is_returned(cls):
    model, twin = Net(), Net()

    def closure():
        loss = loss_of(model, 0)
        loss.backward()
        return loss

    with paddle.no_grad():
        loss = cls(parameters=model.parameters()).step(closure)
    assert loss.item() == loss_of(twin, 0).item()
    train(twin, cls(parameters=twin.parameters()), [0])
    assert_same_weights(model, twin)


def test_the_logger_records_norms_skips_and_trust_ratios(capsys):
    network, logger = Net(), OptimizerLogger(log_freq=2)
    calls = iter(range(100))
    network.first.weight.register_hook(lambda g: g * np.inf if next(calls) == 2 else g)
    optimizer = Lamb(parameters=network.named_parameters(), skip_nonfinite=True)
    fit(network, optimizer, 8, callbacks=[logger], accumulate_grad_batches=2)
    assert [(r["step"], r["skipped_steps"]) for r in logger.history] == [(2, 1), (4, 1)]
    assert logger.history[-1]["grad_norm"] == optimizer.last_step.grad_norm > 0
    assert logger.history[-1]["trust_ratios"].keys() == dict(network.named_parameters()).keys()
    assert "trust ratio min" in capsys.readouterr().out


def noting_tracked_steps(optimizer, tracked):
    callback = paddle.callbacks.Callback()
    callback.on_train_batch_end = lambda *_: tracked.append(optimizer.last_step.norms is not None)
    return callback


def test_neither_an_error_nor_a_second_logger_leaves_tracking_on():
    network, tracked = Net(), []
    optimizer = AdamWCustom(parameters=network.parameters())
    hook = network.register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit(network, optimizer, 1, callbacks=[OptimizerLogger(1)])
    hook.remove()
    assert not optimizer.track_norms
    loggers = [OptimizerLogger(2), OptimizerLogger(3)]
    fit(network, optimizer, 5, callbacks=[*loggers, noting_tracked_steps(optimizer, tracked)])
    assert tracked[1:] == [True, True, True, False]


@pytest.mark.parametrize("clip", [None, type("Own", (paddle.nn.ClipGradByValue,), {})(1e-3)])
def test_the_logger_tracks_the_steps_that_it_logs_and_shows_the_extreme_layers(clip, capsys):
    network, twin, logger, tracked = Net(), Net(), OptimizerLogger(log_freq=3), []
    optimizer, twins = (
        AdamWCustom(parameters=each.named_parameters(), grad_clip=clip) for each in (network, twin)
    )
    fit(network, optimizer, 3, callbacks=[logger, noting_tracked_steps(optimizer, tracked)])
    assert [*tracked, optimizer.track_norms] == [False, False, True, False]

    fit(twin, twins, 2)
    loss_of(twin, 2).backward()
    ratios = {
        name: np.linalg.norm(values(new) - values(old)) / np.linalg.norm(values(old))
        for (name, new), old in zip(network.named_parameters(), twin.parameters())
    }
    grad_norm = np.linalg.norm([np.linalg.norm(values(old.grad)) for old in twin.parameters()])
    (record,), low, high = logger.history, min(ratios, key=ratios.get), max(ratios, key=ratios.get)
    assert record["grad_norm"] == pytest.approx(grad_norm, rel=1e-5)
    assert record["lowest_ratio"] == (low, pytest.approx(ratios[low], rel=1e-5))
    assert record["highest_ratio"] == (high, pytest.approx(ratios[high], rel=1e-5))
    shown = f"update/weight from {ratios[low]:.2g} ({low}) to {ratios[high]:.2g} ({high})"
    assert shown in capsys.readouterr().out


def test_the_logger_leaves_out_a_weight_of_zeros_and_keeps_the_users_tracking_on():
    network, logger = Net(), OptimizerLogger(log_freq=1)
    network.first.bias.set_value(np.zeros(40, "float32"))
    optimizer = AdamWCustom(parameters=network.named_parameters())
    optimizer.track_norms = True
    fit(network, optimizer, 1, callbacks=[logger])
    assert optimizer.track_norms
    assert logger.history[0]["highest_ratio"][1] < 0.01


def test_the_logger_asks_for_a_writer_and_not_its_folder():
    with pytest.raises(TypeError, match=r"visualdl.LogWriter\(folder\)"):
        OptimizerLogger(visualdl="logs")


def test_the_logger_counts_a_skipped_step_of_a_subclass_with_hooks():
    class Hooked(AdamWCustom):
        def _append_optimize_op(self, block, pair):
            super()._append_optimize_op(block, pair)

    network, logger, calls = Net(), OptimizerLogger(), iter(range(100))
    network.first.weight.register_hook(lambda g: g * np.inf if next(calls) == 1 else g)
    optimizer = Hooked(parameters=network.parameters(), skip_nonfinite=True)
    fit(network, optimizer, 3, callbacks=[logger])
    assert (logger.steps, logger.skipped_steps) == (3, 1)


def test_the_logger_refuses_another_optimizer():
    network = Net()
    with pytest.raises(TypeError, match="OptimizerLogger needs"):
        fit(
            network,
            paddle.optimizer.SGD(parameters=network.parameters()),
            1,
            callbacks=[OptimizerLogger()],
        )


def decayed_by(groups, model, cls=AdamWCustom):
    """What one step with zero gradients leaves of each weight."""
    for param in model.parameters():
        param.set_value(paddle.ones_like(param))
        param.grad = paddle.zeros_like(param)
    cls(1.0, parameters=groups, **decay(cls, 0.5)).step()
    return {name: param.mean().item() for name, param in model.named_parameters()}


@every_optimizer
def test_decay_groups_spare_biases_norms_and_named_parameters(cls):
    model = paddle.nn.Sequential(
        paddle.nn.Embedding(4, 3), paddle.nn.Linear(3, 3), paddle.nn.LayerNorm(3)
    )
    left = decayed_by(decay_groups(model, exempt=["0.weight"]), model, cls)
    assert [name for name, value in left.items() if value != 1] == ["1.weight"]
    with pytest.raises(ValueError, match="no parameter has 'typo'"):
        decay_groups(model, exempt=["typo"])


def test_layerwise_groups_shrink_the_rate_toward_the_input():
    model = Net()
    left = decayed_by(layerwise_groups(model, [model.first, model.second], 0.5), model)
    assert list(left.values()) == [0.875, 1, 0.75, 1, 0.5, 1]
    with pytest.raises(ValueError, match=r"layers\[0\] is not part"):
        layerwise_groups(model, [Net()], 0.5)
