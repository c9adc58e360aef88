"""What the kernels make of a rule's buffers, when the caller lists them wrongly or leaves gaps."""

import dataclasses

import build
import cases
import driver
import numpy as np
import pytest
from driver import request

HOST = driver.Host(build.library("address"))
SGD, RMSPROP, ADAM = 5, 6, 0
SQUARE = request.Buffer("mean_square", signed=False)
MOMENTUM = request.Buffer("momentum", signed=True)
MEAN = request.Buffer("mean_grad", signed=True)
RHO, EPSILON, RATE = 0.9, 1e-6, 0.01
WEIGHT, GRAD = np.random.default_rng(0).standard_normal((2, 70), "float32")


def runner_for(rule, buffers, constants, **fields):
    """Returns a runner of one float32 tensor with exactly these settings."""
    settings = request.Settings(
        rule, buffers, constants, request.Weights.FLOAT32, request.Moments.FLOAT32, WEIGHT.size
    )
    settings = dataclasses.replace(settings, **fields)
    state = {
        role: np.zeros(shape, "uint16" if dtype == "bfloat16" else dtype)
        for role, (dtype, shape) in settings.specs([WEIGHT.size]).items()
    }
    update = request.Update(WEIGHT.copy(), GRAD, state, settings)
    runner = driver.Runner(cases.Case("one", (cases.Tensor(WEIGHT.shape),)), "adamw", HOST)
    runner.batch = request.Batch(request.Table.of([update]), RATE, [request.Clip()])
    return runner


def test_a_buffer_that_follows_an_absent_one_is_found_and_named():
    runner = runner_for(RMSPROP, (SQUARE, MEAN), (RHO, EPSILON, 0, 1))
    runner.launch()
    (stored,) = runner.read()
    square, mean = (1 - RHO) * GRAD**2, (1 - RHO) * GRAD
    np.testing.assert_allclose(stored["mean_grad"], mean, rtol=1e-6)
    change = RATE * GRAD / np.sqrt(square - mean**2 + EPSILON)
    np.testing.assert_allclose(stored["param"], WEIGHT - change, atol=1e-6)

    columns = runner.batch.table.columns
    columns[2 + runner.batch.table.settings[0].roles.index("mean_grad")] = None
    with pytest.raises(ValueError, match="the mean_grad is absent"):
        runner.launch()


@pytest.mark.parametrize(
    ("rule", "buffers", "constants", "fields", "reason"),
    [
        (SGD, (MOMENTUM,), (), {}, "another number of buffers"),
        (ADAM, (), (0.9, 0.99, EPSILON), {}, "another number of buffers"),
        (RMSPROP, (SQUARE,), (RHO, EPSILON, 0, 1), {}, "another number of buffers"),
        (RMSPROP, (SQUARE, MOMENTUM, MEAN), (RHO, EPSILON, 0, 0), {}, "another number of buffers"),
        (RMSPROP, (SQUARE, MEAN), (RHO, EPSILON, 0.9, 1), {}, "a momentum, but no buffer"),
        (SGD, (), (), {"caution": True}, "no momentum, which caution needs"),
        (
            RMSPROP,
            (SQUARE, MEAN),
            (RHO, EPSILON, 0, 1),
            {"moments": request.Moments.BFLOAT16},
            "float32 moments when centered",
        ),
    ],
)
def test_settings_that_do_not_fit_the_rule_change_nothing(rule, buffers, constants, fields, reason):
    runner = runner_for(rule, buffers, constants, **fields)
    before = runner.read()
    with pytest.raises(ValueError, match=reason):
        runner.launch()
    cases.assert_same_bits(before, runner.read())
