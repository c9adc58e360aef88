"""Argument forms, and errors that name their cause."""

import warnings

import numpy as np
import paddle
import pytest
from helpers import (
    ALL_CLASSES,
    Net,
    accepted,
    assert_same_weights,
    decay,
    every_optimizer,
    every_optimizer_with,
    parameter,
    step_with,
    takes,
    train,
    values,
)

from paddle_opt_ext import Lamb, backends


def trained(cls, parameters=lambda model: model.parameters(), **options):
    model = Net()
    train(model, cls(parameters=parameters(model), **options), range(3))
    return model


FORMS = {
    "tied, listed twice": lambda m: m.parameters() + m.parameters()[:1],
    "generator": lambda m: iter(m.parameters()),
    "named": lambda m: m.named_parameters(),
    "dict values": lambda m: m.state_dict().values(),
    "generator in a group": lambda m: [{"params": iter(m.parameters())}],
    "generator of groups": lambda m: ({"params": p, "name": p.name} for p in m.parameters()),
    "named in a group": lambda m: ({"params": m.named_parameters()},),
    "an empty group": lambda m: [{"params": []}, {"params": m.parameters()}],
}


@every_optimizer
@pytest.mark.parametrize("form", FORMS)
def test_forms_of_parameters(cls, form):
    assert_same_weights(trained(cls, FORMS[form]), trained(cls))


@every_optimizer
def test_forms_of_numbers(cls):
    def with_numbers(rate, half, three_quarters, no_decay):
        options = {"beta1": half, "momentum": half, "beta2": three_quarters, "rho": three_quarters}
        return trained(cls, learning_rate=rate, **accepted(cls, **options), **decay(cls, no_decay))

    plain = with_numbers(1.0, 0.5, 0.75, 0.0)
    odd = with_numbers(1, paddle.to_tensor([0.5]), np.float32(0.75), None)
    assert_same_weights(plain, odd)


@every_optimizer_with("beta1", "epsilon")  # so those with Adam's moments
def test_a_tensor_beta_is_read_at_every_step(cls):
    param, beta1 = parameter([1.0]), paddle.to_tensor(0.5)
    optimizer = cls(beta1=beta1, parameters=[param])
    step_with(optimizer, [param], [[1]])
    beta1.fill_(0.25)
    optimizer.step()
    assert optimizer._accumulators["moment1"][param.name].item() == 0.25 * 0.5 + 0.75


@every_optimizer
def test_paddles_flag_for_bypassing_the_optimizer_is_obeyed(cls, monkeypatch):
    param = parameter([1.0])
    optimizer = cls(0.1, parameters=[param])
    with monkeypatch.context() as patches:  # Paddle reads the variable when it is imported
        patches.setattr(paddle.optimizer.optimizer, "g_shard_bypass_dygraph_optimizer", 1)
        step_with(optimizer, [param], [[1]])
    assert param.item() == 1
    optimizer.step()
    assert param.item() < 1


@every_optimizer
def test_a_plain_tensor_can_be_optimized(cls):
    leaf, param = paddle.to_tensor([1.0, 2.0], stop_gradient=False), parameter([1.0, 2.0])
    (leaf.square().sum() + param.square().sum()).backward()
    cls(0.1, parameters=[leaf, param]).step()
    assert values(leaf).tolist() == values(param).tolist() != [1, 2]


@every_optimizer
def test_rates_multiply_and_the_parameter_is_left_alone(cls):
    param, plain = parameter([1.0], optimize_attr={"learning_rate": 0.1}), parameter([1.0])
    ratio = accepted(cls, lr_ratio=lambda p: 0.5 if p is param else 1)
    groups = [{"params": [param], "learning_rate": 4 if ratio else 2}]
    step_with(cls(0.5, parameters=groups, **ratio), [param], [[1]])
    step_with(cls(0.1, parameters=[plain]), [plain], [[1]])
    assert param.item() == pytest.approx(plain.item())
    assert param.optimize_attr == {"learning_rate": 0.1}


BAD = [
    ({"learning_rate": -1}, "learning_rate"),
    ({"learning_rate": np.nan}, "learning_rate"),
    ({"learning_rate": "0.1"}, "learning_rate"),
    ({"decay": -0.1}, "weight_decay"),
    ({"decay": np.nan}, "weight_decay"),
    ({"decay": paddle.regularizer.L2Decay(0.1), "max_learning_rate": None}, "decay.*ParamAttr"),
    ({"rho": 1}, "rho"),
    ({"momentum": -1}, "momentum"),
    ({"centered": True, "moment_format": "int8"}, "centered=True needs"),
    ({"beta1": -0.1}, "beta1"),
    ({"beta2": 1}, "beta2"),
    ({"epsilon": np.inf}, "epsilon"),
    ({"grad_clip": 1.0}, "grad_clip"),
    ({"grad_clip": paddle.nn.ClipGradByGlobalNorm(-1)}, "clip_norm"),
    ({"maximize": "no"}, "maximize"),
    ({"backend": "fast"}, "backend"),
    ({"moment_format": "float16"}, "moment_format"),
    ({"master_format": "split32", "multi_precision": False}, "multi_precision"),
    ({"max_learning_rate": 0.1}, "corrected_weight_decay"),
    ({"corrected_weight_decay": True, "learning_rate": 0}, "max_learning_rate"),
    ({"capturable": True, "backend": "composite"}, "capturable"),
    ({"lr": 0.1}, "lr"),
    ({"parameters": None}, "parameters"),
    ({"parameters": []}, "parameters"),
    ({"parameters": [{"params": []}]}, "parameters"),
    ({"parameters": [{"learning_rate": 1}]}, "params"),
    ({"parameters": [np.ones(2)]}, "parameters"),
    ({"parameters": paddle.ones([2])}, "parameters"),
    ({"parameters": {paddle.ones([2])}}, "ordered"),
    ({"group": {"lr": 0.1}}, "Did you mean 'learning_rate'"),
    ({"group": {"weight_decya": 0.1}}, "Did you mean '(lamb_)?weight_decay'"),
    ({"beta1": 0.9, "group": {"beta1": 2}}, "group's beta1"),
    ({"group": {"learning_rate": -1}}, "group's learning_rate"),
]


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        pytest.param(cls, options, message, id=f"{name}-{message}")
        for name, cls in ALL_CLASSES.items()
        for options, message in BAD
        if takes(cls, *options.keys() - {"decay", "group", "lr"})
    ],
)
def test_a_bad_argument_is_named_at_construction(cls, options, message):
    options, params = dict(options), [parameter([1.0])]
    if "decay" in options:
        options |= decay(cls, options.pop("decay"))
    if "group" in options:
        params = [{"params": params, **options.pop("group")}]
    with pytest.raises((ValueError, TypeError), match=message):
        cls(**{"parameters": params, **options})


@every_optimizer
def test_clashing_parameters_are_named(cls):
    a, b = parameter([1.0], name="twin"), parameter([2.0], name="twin")
    with pytest.raises(ValueError, match="both named 'twin'"):
        cls(parameters=[a, b])
    with pytest.raises(ValueError, match="twin is in more than one group"):
        cls(parameters=[{"params": [a]}, {"params": [a]}])


@every_optimizer
def test_parameters_that_share_memory_are_refused(cls):
    a, b = parameter([1.0]), parameter([2.0])
    b.get_tensor()._share_data_with(a.get_tensor())
    with pytest.raises(ValueError, match="shares memory"):
        step_with(cls(parameters=[a, b]), [a, b], [[1], [1]])
    assert a.item() == 1


@every_optimizer
def test_a_schedule_that_turns_nan_stops_the_step(cls):
    param = parameter([1.0])
    optimizer = cls(paddle.optimizer.lr.LambdaDecay(0.1, lambda _: np.nan), parameters=[param])
    with pytest.raises(ValueError, match="learning rate"):
        step_with(optimizer, [param], [[1]])
    assert param.item() == 1


@pytest.mark.parametrize(
    "cls", [Lamb, *(cls for cls in ALL_CLASSES.values() if takes(cls, "apply_decay_param_fun"))]
)
@pytest.mark.parametrize(("word", "count"), [("gamma", 1), (".b_", 0)])
def test_a_decay_function_that_excludes_nothing_warns_once(cls, word, count):
    options = {"apply_decay_param_fun": lambda name: word not in name}
    if cls is Lamb:
        options = {"exclude_from_weight_decay_fn": lambda param: word in param.name}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = trained(cls, **options, **decay(cls, 0.01))
    messages = [str(each.message) for each in caught if "exempts no parameter" in str(each.message)]
    assert len(messages) == count
    assert all(model.first.bias.name in message for message in messages)


@every_optimizer
def test_without_kernels_auto_warns_once_and_native_refuses(cls, monkeypatch):
    expected = trained(cls, backend="composite")
    monkeypatch.setattr(backends.native, "kernels", None)
    backends._warn_once.cache_clear()
    with pytest.warns(UserWarning, match="slower composite") as caught:
        assert_same_weights(trained(cls), expected)
        trained(cls)
    assert len(caught) == 1
    with pytest.raises(ValueError, match="backend='native' cannot run"):
        trained(cls, backend="native")


@every_optimizer_with("capturable")
def test_capturable_follows_the_schedule_through_a_rate_on_the_device(cls, device):
    def rate():
        return paddle.optimizer.lr.ExponentialDecay(0.1, 0.5)

    assert_same_weights(
        trained(cls, learning_rate=rate(), capturable=True), trained(cls, learning_rate=rate())
    )


@every_optimizer
def test_an_edited_group_is_refused_and_an_added_one_trains(cls):
    a, b = parameter([1.0]), parameter([1.0])
    optimizer = cls(parameters={"first": {"params": [a]}}.values())
    optimizer._param_groups[0]["params"].append(b)
    with pytest.raises(ValueError, match=r"with add_param_group\(\)"):
        step_with(optimizer, [a, b], [[1], [1]])
    optimizer.add_param_group({"params": [optimizer._param_groups[0]["params"].pop()]})
    optimizer.step()
    assert a.item() == b.item() < 1


@every_optimizer
def test_a_custom_clip_cannot_hide_an_overflow(cls):
    param, clip = parameter([1.0]), type("Called", (paddle.nn.ClipGradByValue,), {})(1.0)
    optimizer = cls(parameters=[param], grad_clip=clip, skip_nonfinite=True)
    step_with(optimizer, [param], [[np.inf]])
    assert optimizer.last_step.skipped and param.item() == 1


@pytest.mark.parametrize(("version", "count"), [("3.3.9", 0), ("3.4.0.dev1", 1), ("0.0.0", 1)])
def test_a_paddle_newer_than_those_tested_gets_one_warning(version, count, monkeypatch):
    monkeypatch.setattr(paddle, "__version__", version)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for cls in ALL_CLASSES.values():
            cls(parameters=[parameter([1.0])])
    assert sum("tested up to Paddle 3.3" in str(each.message) for each in caught) == count
