"""Rates, decay and trust ratios from step to step."""

import numpy as np
import paddle
import pytest
from helpers import (
    GRADS,
    WEIGHT,
    after,
    decay,
    every_backend,
    every_optimizer,
    every_optimizer_with,
    make_clip,
    parameter,
    step_with,
    stored_state,
    values,
)

from paddle_opt_ext import AdamWCustom, AdamWMini, Lamb

pytestmark = every_backend


@every_optimizer
def test_each_parameter_counts_its_own_steps(cls, backend):
    a, b = parameter(WEIGHT[:2]), parameter(WEIGHT)
    optimizer = cls(0.01, parameters=[a, b], backend=backend)
    for step, grad in enumerate(GRADS):
        step_with(optimizer, [a, b], [grad[:2], grad if step in (0, 3) else None])
    np.testing.assert_array_equal(values(b), after(cls, GRADS[[0, 3]], backend=backend))


@pytest.mark.parametrize("cls", [AdamWCustom, AdamWMini])
def test_decay_follows_the_schedule(cls, backend):
    param = parameter([1.0])
    optimizer = cls(0.1, parameters=[param], weight_decay=0.1, backend=backend)
    step_with(optimizer, [param], [[0]])
    assert param.item() == pytest.approx(0.99)
    optimizer._learning_rate = 0.01  # as callbacks do
    optimizer.step()
    assert param.item() == pytest.approx(0.98901)


SCHEDULES = {
    "LinearWarmup": lambda lr: lr.LinearWarmup(0.2, 10, start_lr=0.1, end_lr=0.2),
    "LinearWarmup before a higher rate": lambda lr: lr.LinearWarmup(0.2, 10, 0.1, end_lr=0.15),
    "PiecewiseDecay": lambda lr: lr.PiecewiseDecay([5], [0.1, 0.2]),
    "OneCycleLR": lambda lr: lr.OneCycleLR(0.2, 100, divide_factor=2.0),
    "CyclicLR": lambda lr: lr.CyclicLR(0.1, 0.2, 5),
    "NoamDecay": lambda lr: lr.NoamDecay(1, 4, learning_rate=0.4, last_epoch=1),
    "ExponentialDecay": lambda lr: lr.ExponentialDecay(0.2, 0.5, last_epoch=0),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_corrected_decay_finds_the_peak_and_ignores_multipliers(backend, schedule):
    param, rate = parameter([1.0]), SCHEDULES[schedule](paddle.optimizer.lr)
    groups = [{"params": [param], "learning_rate": 3, "corrected_weight_decay": True}]
    step_with(AdamWCustom(rate, parameters=groups, weight_decay=1, backend=backend), [param], [[0]])
    assert param.item() == pytest.approx(1 - 3 * 0.1 * (0.1 / 0.2))


def warm_up(epoch):
    return min(1 + 1000 * epoch, 10_000)


@every_optimizer_with("corrected_weight_decay")
@pytest.mark.parametrize("way", ["LambdaDecay", "set_lr", "assignment"])
@pytest.mark.parametrize("peak", [None, 1e-5])
def test_a_rate_above_the_peak_of_corrected_decay_is_refused(cls, backend, way, peak):
    param = parameter([1.0])
    rate = paddle.optimizer.lr.LambdaDecay(1e-7, warm_up) if way == "LambdaDecay" else 1e-7
    options = {"corrected_weight_decay": True, "max_learning_rate": peak, **decay(cls, 100)}
    if cls is Lamb:  # whose trust ratio would cancel the decay's size
        options["exclude_from_layer_adaptation_fn"] = lambda param: True
    optimizer = cls(rate, parameters=[param], backend=backend, **options)
    step_with(optimizer, [param], [[0]])
    before = param.item()
    if way == "LambdaDecay":
        rate.step(5)
    elif way == "set_lr":
        optimizer.set_lr(1e-7 * warm_up(5))
    else:
        optimizer._learning_rate = 1e-7 * warm_up(5)
    with pytest.raises(ValueError, match="above the peak.*max_learning_rate"):
        optimizer.step()
    assert param.item() == before
    optimizer._max_learning_rate = 1e-3
    optimizer.step()
    assert param.item() == pytest.approx(before * (1 - 100 * 5.001e-4 * 0.5001))


@every_optimizer_with("corrected_weight_decay")
@pytest.mark.filterwarnings("ignore:the checkpoint")
@pytest.mark.parametrize(("saved_at", "resumed_at"), [(0.1, 0.01), (0.01, 0.1)])
def test_a_run_with_corrected_decay_resumes_at_another_rate(cls, backend, saved_at, resumed_at):
    param = parameter([1.0])
    options = {"corrected_weight_decay": True, "capturable": backend == "native", **decay(cls, 1)}
    if cls is Lamb:
        options["exclude_from_layer_adaptation_fn"] = lambda param: True
    saved, resumed = (
        cls(rate, parameters=[param], backend=backend, **options) for rate in (saved_at, resumed_at)
    )
    step_with(saved, [param], [[0]])
    resumed.set_state_dict(saved.state_dict())
    resumed.step()
    rate = resumed.get_lr()
    assert 1 - rate - 1e-6 <= param.item() / (1 - saved_at) <= 1 - rate * rate / 0.1 + 1e-6


@pytest.mark.parametrize("schedule", [*SCHEDULES, "restarts"])
def test_no_known_schedule_passes_the_peak_that_is_found(backend, schedule):
    build = SCHEDULES.get(schedule, lambda lr: lr.CosineAnnealingDecay(0.2, 7))
    param, rate, expected = parameter([1.0]), build(paddle.optimizer.lr), 1
    options = {"weight_decay": 0.1, "corrected_weight_decay": True, "backend": backend}
    optimizer = AdamWCustom(rate, parameters=[param], **options)
    for _ in range(35):
        step_with(optimizer, [param], [[0]])
        expected *= 1 - 0.1 * rate() ** 2 / 0.2
        rate.step()
    assert param.item() == pytest.approx(expected, rel=1e-5)


@every_optimizer
@pytest.mark.parametrize("make", [paddle.to_tensor, np.array])
def test_a_tensor_as_the_rate_is_refused_where_stock_refuses_it(cls, backend, make):
    params = [parameter([1.0])]
    optimizer = cls(0.5, parameters=params, backend=backend)
    for call in (lambda rate: cls(rate, parameters=params), optimizer.set_lr):
        with pytest.raises(ValueError, match="must be a number.*set_lr"):
            call(make(0.25))
    assert optimizer.get_lr() == 0.5


@every_optimizer
@pytest.mark.parametrize("where", ["_learning_rate", "a group", "ParamAttr"])
def test_a_tensor_as_a_rate_is_followed_everywhere_else(cls, backend, where):
    def run(is_tensor):
        param, rate = parameter(WEIGHT), paddle.to_tensor(1.0)
        optimizer = cls(1.0, parameters=[{"params": [param]}], backend=backend)
        holder = {"a group": optimizer._param_groups[0], "ParamAttr": param.optimize_attr}
        for step, grad in enumerate(GRADS):
            rate.fill_(0.5 ** (step + 3))
            if not is_tensor:
                optimizer.set_lr(rate.item())
            elif step == 0 and where in holder:
                holder[where]["learning_rate"] = rate
            elif step == 0:
                optimizer._learning_rate = rate
            step_with(optimizer, [param], [grad])
            optimizer.set_state_dict(optimizer.state_dict())
        return values(param)

    np.testing.assert_allclose(run(is_tensor=True), run(is_tensor=False), rtol=1e-6)


def test_lamb_decays_inside_the_trust_ratio(backend):
    param = parameter([3.0, 4.0])
    optimizer = Lamb(0.1, 0.1, parameters=[("w", param)], backend=backend)
    step_with(optimizer, [param], [[0, 0]])
    assert values(param) == pytest.approx([2.7, 3.6])
    assert optimizer.last_step.trust_ratios == {"w": pytest.approx(10)}


def test_lamb_adaptation_has_its_own_exclusions(backend):
    a, b = parameter([3.0, 4.0]), parameter([3.0, 4.0])
    optimizer = Lamb(
        parameters=[("a", a), ("b", b)],
        exclude_from_weight_decay_fn=lambda p: p is a,
        exclude_from_layer_adaptation_fn=lambda p: p is b,
        backend=backend,
    )
    step_with(optimizer, [a, b], [[1, 1], [1, 1]])
    assert optimizer.last_step.trust_ratios == pytest.approx({"a": 5 / 2**0.5, "b": 1}, rel=1e-5)


@every_optimizer_with("beta1", "epsilon")  # so those with Adam's moments
def test_options_changed_between_steps_take_effect(cls, backend):
    params = [parameter([1.0], regularizer=paddle.regularizer.L2Decay(0.0)) for _ in range(3)]
    clip, groups = make_clip("global", 100), [{"params": [param]} for param in params]
    optimizer = cls(
        0.1, beta1=0, parameters=groups, grad_clip=clip, backend=backend, **decay(cls, 0)
    )
    step_with(optimizer, params, [[1]] * 3)
    step_with(optimizer, params, [[1]] * 3)
    before = values(params[0])
    params[0].optimize_attr["learning_rate"] = 0.0
    optimizer._param_groups[1]["beta1"] = 0.5
    params[2].need_clip, params[2].regularizer._coeff, clip.clip_norm = False, 1.0, 0.0
    step_with(optimizer, params, [[1]] * 3)
    moments = [each["moment1"].item() for each in stored_state(optimizer, params)]
    assert values(params[0]) == before
    assert moments == pytest.approx([0, 0.5, 1 + before.item()])
