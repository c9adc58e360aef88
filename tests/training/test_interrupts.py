"""A scheduler's signal, whose handler saves the run, never finds half a step."""

import signal

import numpy as np
import paddle
import pytest
from helpers import values

from paddle_opt_ext import AdamWCustom, step_in_backward


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"])
def test_a_handler_sees_the_weights_of_a_whole_step(name):
    if not hasattr(signal, name):
        pytest.skip("Windows has no such signal")
    number, model, seen = getattr(signal, name), paddle.nn.Linear(2, 2), []
    optimizer, before = AdamWCustom(0.1, parameters=model.parameters()), values(model.bias)

    def save(*_):
        seen.append(values(model.bias))

    earlier = signal.signal(number, save)
    try:
        with step_in_backward(optimizer, keep=[model.bias]):
            model(paddle.ones([1, 2])).sum().backward()
            signal.raise_signal(number)
    finally:
        assert signal.signal(number, earlier) is save
    np.testing.assert_equal(seen, [values(model.bias)])
    assert (seen[0] != before).all()
