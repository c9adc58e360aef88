"""Stock Paddle's optimizers as references, where they are right."""

import inspect

import numpy as np
import paddle
import pytest
from helpers import (
    Net,
    assert_same_weights,
    every_backend,
    make_clip,
    needs_paddle,
    train,
)

from paddle_opt_ext import SGD, Adam, AdamWCustom, AdamWMini, Lamb, Momentum, RMSProp

PAIRS = [(AdamWCustom, paddle.optimizer.AdamW), (Lamb, paddle.optimizer.Lamb)]


def compare(ours, stock, backend, options, prepare=lambda model: model.parameters()):
    models = Net(), Net()
    train(
        models[0],
        ours(parameters=prepare(models[0]), backend=backend, **options(models[0])),
        range(12),
    )
    train(models[1], stock(parameters=prepare(models[1]), **options(models[1])), range(12))
    # The weights move by about 0.1, and stock takes 1 - beta in float32, which is 1e-5 off.
    assert_same_weights(*models, atol=5e-6)
    assert np.abs(models[0].first.weight.numpy() - Net().first.weight.numpy()).max() > 0.01


@every_backend
@pytest.mark.parametrize(("ours", "stock"), PAIRS)
@pytest.mark.parametrize("clip", [None, ("global", 0.1), ("norm", 0.05), ("value", -0.01, 0.002)])
def test_with_a_scheduler_and_each_clip(ours, stock, backend, clip):
    def options(_):
        rate = paddle.optimizer.lr.StepDecay(0.01, step_size=4, gamma=0.5)
        return {"learning_rate": rate, "grad_clip": clip and make_clip(*clip), "epsilon": 1e-6}

    compare(ours, stock, backend, options)


@every_backend
def test_adamw_with_groups_regularizers_and_exemptions(backend):
    def prepare(model):
        model.first.weight.regularizer = paddle.regularizer.L2Decay(0.01)
        model.second.weight.regularizer = paddle.regularizer.L1Decay(0.001)
        rest = {"params": model.third.parameters(), "learning_rate": 0.5, "weight_decay": 0.3}
        return [{"params": model.parameters()[:4], "beta1": 0.7}, rest]

    def options(_):
        return {
            "learning_rate": 0.01,
            "epsilon": 1e-6,
            "apply_decay_param_fun": lambda n: ".w_" in n,
        }

    compare(*PAIRS[0], backend, options, prepare)


@every_backend
def test_need_clip_false_is_left_out_of_the_norm(backend):
    def prepare(model):
        model.third.weight.need_clip = False
        return model.parameters()

    options = {"learning_rate": 0.01, "epsilon": 1e-3, "grad_clip": make_clip("global", 0.01)}
    compare(*PAIRS[0], backend, lambda _: options, prepare)


@needs_paddle(3, 0)
@every_backend
def test_amsgrad(backend):
    options = {"learning_rate": 0.01, "amsgrad": True, "beta2": 0.5, "epsilon": 1e-6}
    compare(*PAIRS[0], backend, lambda _: options)


@every_backend
@pytest.mark.parametrize("always_adapt", [False, True])
def test_lamb_exclusions(backend, always_adapt):
    options = {"exclude_from_weight_decay_fn": lambda p: p.ndim == 1, "always_adapt": always_adapt}
    compare(*PAIRS[1], backend, lambda _: {"learning_rate": 0.01, **options})


@needs_paddle(3, 3)
@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        *PAIRS,
        (AdamWMini, paddle.optimizer.AdamW),
        (Adam, paddle.optimizer.Adam),
        (Momentum, paddle.optimizer.Momentum),
        (SGD, paddle.optimizer.SGD),
        (RMSProp, paddle.optimizer.RMSProp),
    ],
)
def test_takes_the_stock_arguments_in_order(ours, stock):
    def positional(cls):
        parameters = inspect.signature(cls.__init__).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    own_defaults = {"multi_precision": True} | ({"learning_rate": 0.001} if ours is RMSProp else {})
    expected = [(name, own_defaults.get(name, default)) for name, default in positional(stock)]
    assert positional(ours) == expected
    assert issubclass(ours, paddle.optimizer.Optimizer)
