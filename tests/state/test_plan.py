"""`memory_summary(planned=True)` against the state that steps then make."""

import itertools

import paddle
import pytest
import second_device
from helpers import RULES, Net, accepted, class_of, state_bytes, train

from paddle_opt_ext import AdamWCustom, RMSProp, install

OPTIONS = [
    *((rule, {}) for rule in RULES),
    ("adamw", {"amsgrad": True}),
    ("adam", {"amsgrad": True}),
    ("adamw", {"tensorwise_offload_optimizer": True}),
    ("adamw", {"multi_precision": False}),
    ("rmsprop", {"momentum": 0.5}),
    ("rmsprop", {"centered": True}),
    *(
        ("mini", {"partition": lambda name, param, kind=kind: kind if param.ndim > 1 else "tensor"})
        for kind in ("element", "row", "column")
    ),
]
WEIGHTS = [
    *(("bfloat16", master) for master in ("float32", "split32", "split24", "stochastic")),
    *((dtype, "float32") for dtype in ("float16", "float32", "float64")),
]


def assert_steps_follow_the_plan(model, optimizer):
    before = optimizer.memory_summary()
    plan = optimizer.memory_summary(planned=True)
    assert optimizer.memory_summary() == before
    train(model, optimizer, [0])
    assert plan == state_bytes(optimizer.memory_summary()) == optimizer.memory_summary(planned=True)
    return plan


@pytest.mark.parametrize(("rule", "options"), OPTIONS)
def test_the_plan_is_the_later_state_in_every_pair_of_formats(rule, options):
    cls, options = class_of(rule), {**RULES[rule].chosen_by, **options}
    for (dtype, master), moments in itertools.product(WEIGHTS, ("float32", "bfloat16", "int8")):
        if moments != "float32" and (dtype == "float64" or "centered" in options):
            continue  # which is refused
        if master != "float32" and "multi_precision" in options:
            continue  # and so is this
        model, formats = Net(dtype), accepted(cls, master_format=master, moment_format=moments)
        optimizer = cls(0.01, parameters=model.named_parameters(), **formats, **options)
        assert assert_steps_follow_the_plan(model, optimizer)["step"] == 6 * 8


def test_a_frozen_parameter_counts_with_what_it_holds():
    model = Net("bfloat16")
    model.first.weight.stop_gradient = True
    optimizer = AdamWCustom(parameters=[{"params": model.parameters()}])
    assert assert_steps_follow_the_plan(model, optimizer)["moment1"] == 4 * (806 - 240)
    model.second.weight.stop_gradient = True
    optimizer._param_groups[0]["moment_format"] = "bfloat16"
    assert assert_steps_follow_the_plan(model, optimizer)["moment1"] == 4 * 240 + 2 * (806 - 480)


def test_after_a_load_the_plan_has_this_optimizers_formats():
    model = Net("bfloat16")
    saver = AdamWCustom(parameters=model.parameters())
    train(model, saver, [0])
    loader = AdamWCustom(parameters=model.parameters(), master_format="split24")
    loader.set_state_dict(saver.state_dict())
    assert loader.memory_summary()["master"] == 4 * 806  # until a step converts it
    assert assert_steps_follow_the_plan(model, loader)["master"] == 806


def test_a_momentum_that_was_turned_off_still_counts():
    model = Net()
    optimizer = RMSProp(0.01, momentum=0.5, parameters=[{"params": model.parameters()}])
    train(model, optimizer, [0])
    optimizer._param_groups[0]["momentum"] = 0.0
    assert assert_steps_follow_the_plan(model, optimizer)["momentum"] == 4 * 806


def test_a_static_graph_that_has_shown_no_parameters_has_no_plan():
    with paddle.base.framework._dygraph_guard(None), pytest.raises(ValueError, match="first step"):
        AdamWCustom().memory_summary(planned=True)


def test_the_launcher_announces_the_plan(capsys):
    model = Net("bfloat16")
    with install(moment_format="int8", master_format="split24"):
        optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
    total = assert_steps_follow_the_plan(model, optimizer)["total"]
    assert f" {total:,} bytes of state" in capsys.readouterr().err


@pytest.mark.skipif(not second_device.IS_WANTED, reason="only a device counts its memory")
def test_a_plan_takes_no_memory_of_the_device():
    optimizer = AdamWCustom(parameters=Net("bfloat16").parameters())
    paddle.device.reset_max_memory_allocated()
    before = paddle.device.memory_allocated()
    optimizer.memory_summary(planned=True)
    assert paddle.device.max_memory_allocated() == before
