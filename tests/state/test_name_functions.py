"""Functions that choose by name, whether they were written for Paddle's names or the model's."""

import copy

import numpy as np
import paddle
import pytest
from helpers import ALL_CLASSES, decay, every_optimizer_with, needs_paddle, takes, values

from paddle_opt_ext import AdamWMini, Lamb, Muon, install

every_decay_function = pytest.mark.parametrize(
    "cls", [Lamb, *(cls for cls in ALL_CLASSES.values() if takes(cls, "apply_decay_param_fun"))]
)
pytestmark = pytest.mark.filterwarnings("error:.*exempts")
MATRICES = {"dw_conv.weight", "q_b_proj.weight"}
WEIGHTS = MATRICES | {"ln.weight"}


def build():
    """Its names have "w_" and "b_" in them, as Paddle's generated ones do."""
    model = paddle.nn.Layer()
    model.dw_conv, model.q_b_proj = paddle.nn.Linear(4, 4), paddle.nn.Linear(4, 4)
    model.ln = paddle.nn.LayerNorm(4)
    for param in model.parameters():
        param.set_value(np.ones(param.shape, "float32"))
    return model


def deciding(cls, decays):
    if cls is Lamb:
        return {"exclude_from_weight_decay_fn": lambda param: not decays(param.name)}
    return {"apply_decay_param_fun": decays}


def moved_by_a_step(model, optimizer):
    """The gradients are zero, so that only decay moves a weight."""
    for param in model.parameters():
        param.grad = paddle.zeros_like(param)
    optimizer.step()
    return {name for name, param in model.named_parameters() if np.any(values(param) != 1)}


def generated_names(model, chosen):
    return {param.name for name, param in model.named_parameters() if name in chosen}


FUNCTIONS = {
    "ends with .weight": (lambda model: lambda name: name.endswith(".weight"), WEIGHTS),
    "has no bias": (lambda model: lambda name: "bias" not in name, WEIGHTS),
    "no bias or norm": (
        lambda model: lambda name: not any(word in name for word in ("bias", "norm")),
        MATRICES,
    ),
    "among the model's names": (lambda model: MATRICES.__contains__, MATRICES),
    "has w_": (lambda model: lambda name: "w_" in name, WEIGHTS),
    "has no b_": (lambda model: lambda name: "b_" not in name, WEIGHTS),
    "among generated names": (
        lambda model: generated_names(model, MATRICES).__contains__,
        MATRICES,
    ),
    "looked up by generated name": (
        lambda model: {p.name: p.ndim > 1 for p in model.parameters()}.__getitem__,
        MATRICES,
    ),
    "a kind of layer": (
        lambda model: lambda name: "layer_norm" in name or "conv" in name,
        {"ln.weight", "ln.bias"},
    ),
}


@every_decay_function
@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_decay_function_is_shown_the_names_that_it_looks_for(cls, function, device):
    model, (make, expected) = build(), FUNCTIONS[function]
    options = deciding(cls, make(model)) | decay(cls, 0.5)
    optimizer = cls(0.1, parameters=model.named_parameters(), **options)
    assert moved_by_a_step(model, optimizer) == expected


@pytest.mark.parametrize("cls", [AdamWMini, Muon])
def test_from_model_knows_the_names_too(cls):
    model = build()
    optimizer = cls.from_model(model, 0.1, apply_decay_param_fun=lambda name: "bias" not in name)
    assert moved_by_a_step(model, optimizer) == WEIGHTS


def has_no_bias(name):
    return "bias" not in name


@needs_paddle(3, 3)
@every_optimizer_with("apply_decay_param_fun")
def test_a_groups_function_reads_them_so_in_a_copy_too(cls):
    model = build()
    groups = [{"params": model.named_parameters(), "apply_decay_param_fun": has_no_bias}]
    copies = copy.deepcopy((model, cls(0.1, parameters=groups, weight_decay=0.01)))
    assert moved_by_a_step(*copies) == WEIGHTS


@every_optimizer_with("lr_ratio")
def test_a_rate_ratio_is_shown_the_names_that_it_looks_for(cls):
    def ratio(param):
        return float(param.name.startswith("q_b_proj.") and param.ndim == 1)

    model = build()
    optimizer = cls(0.1, parameters=model.named_parameters(), lr_ratio=ratio, weight_decay=0.01)
    assert moved_by_a_step(model, optimizer) == {"q_b_proj.bias"}


def test_lambs_exclusion_from_adaptation_is_shown_them_too():
    model = build()
    options = {"exclude_from_layer_adaptation_fn": lambda param: "bias" in param.name}
    moved_by_a_step(model, optimizer := Lamb(0.1, parameters=model.named_parameters(), **options))
    ratios = optimizer.last_step.trust_ratios
    assert {name for name, ratio in ratios.items() if ratio != 1} == WEIGHTS


@every_decay_function
@pytest.mark.parametrize("function", ["ends with .weight", "has no bias", "no bias or norm"])
def test_without_the_names_that_it_looks_for_it_is_refused(cls, function):
    model = build()
    optimizer = cls(0.1, parameters=model.parameters(), **deciding(cls, FUNCTIONS[function][0](0)))
    with pytest.raises(ValueError, match=r"looks for 'weight' or 'bias'.*named_parameters\(\)"):
        moved_by_a_step(model, optimizer)
    assert all(np.all(values(param) == 1) for param in model.parameters())


@pytest.mark.parametrize("options", [{}, {"moment_format": "bfloat16"}])
def test_under_the_launcher_it_sees_what_stock_shows_it(options):
    def build_optimizer(model):
        arguments = {"parameters": model.parameters(), "apply_decay_param_fun": has_no_bias}
        return paddle.optimizer.AdamW(0.1, **arguments)

    model, twin = build(), build()
    with install(**options):
        ours = build_optimizer(model)
    with pytest.warns(UserWarning, match="exempts no parameter"):
        moved = moved_by_a_step(model, ours)
    assert moved == moved_by_a_step(twin, build_optimizer(twin))
    assert ours.last_step is not None
