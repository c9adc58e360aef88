"""PaddleSeg's own AdamWDL under `install`."""

import contextlib
import importlib.util
import runpy
from pathlib import Path

import paddle
import pytest
from helpers import assert_same_weights, train

from paddle_opt_ext import install
from paddle_opt_ext.optimizers.base import core_of

pytestmark = pytest.mark.suites


def start(launched):
    paddle.seed(0)
    with paddle.utils.unique_name.guard():
        blocks = paddle.nn.Sequential(*(paddle.nn.Linear(6, 6) for _ in range(3)))
    model = paddle.nn.Sequential(("embed", paddle.nn.Identity()), ("blocks", blocks))
    package = Path(importlib.util.find_spec("paddleseg").origin).parent
    with install() if launched else contextlib.nullcontext():
        # Its module is run anew, so that it derives from the current AdamW.
        cls = runpy.run_path(str(package / "optimizers/custom_optimizers.py"))["AdamWDL"]
        optimizer = cls(
            paddle.optimizer.lr.ExponentialDecay(0.02, 0.8),
            epsilon=1e-4,
            parameters=model.parameters(),
            weight_decay=0.5,
            layerwise_decay=0.6,
            n_layers=3,
            name_dict={param.name: name for name, param in model.named_parameters()},
        )
    return model, optimizer


@pytest.mark.parametrize("launched_first", [True, False])
def test_it_runs_fused_and_resumes_both_ways(launched_first):
    def trained(run, steps):
        with paddle.utils.unique_name.guard():  # as in a process of its own
            train(*run, steps)
        return run

    expected, _ = trained(start(launched=False), range(4))
    source, saver = trained(start(launched_first), range(2))
    model, optimizer = start(not launched_first)
    model.set_state_dict(source.state_dict())
    optimizer.set_state_dict(saver.state_dict())
    trained((model, optimizer), [2, 3])
    assert core_of(saver if launched_first else optimizer).engine.steps == 2
    assert_same_weights(model, expected, atol=3e-6)
