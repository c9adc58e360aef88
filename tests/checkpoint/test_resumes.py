"""A run that is resumed with other arguments, other layers, or a checkpoint that lacks a part."""

import contextlib
import json
import pickle

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from fixtures.write import sharded
from helpers import (
    ALL_CLASSES,
    Net,
    assert_same_weights,
    every_backend,
    every_optimizer,
    needs_paddle,
    step_with,
    stored_state,
    train,
    values,
)

import paddle_opt_ext
from paddle_opt_ext import Adam, AdamWCustom, AdamWMini, Lamb, Momentum, Muon, RMSProp
from paddle_opt_ext.distributed.adapter import Adapter

pytestmark = pytest.mark.filterwarnings("error::UserWarning:paddle_opt_ext")

STOCK = {
    AdamWCustom: paddle.optimizer.AdamW,
    AdamWMini: paddle.optimizer.AdamW,
    Adam: paddle.optimizer.Adam,
    Lamb: paddle.optimizer.Lamb,
    Momentum: paddle.optimizer.Momentum,
    RMSProp: paddle.optimizer.RMSProp,
}
WITH_BETAS = {name: ALL_CLASSES[name] for name in ("adamw", "mini", "lamb", "adam", "muon")}
every_optimizer_with_betas = pytest.mark.parametrize("cls", WITH_BETAS.values(), ids=WITH_BETAS)
FLEX = pytest.param("flex", marks=needs_paddle(3, 3))
STOCK_FLEX = pytest.param("stock's flex", marks=needs_paddle(3, 3))
every_form = pytest.mark.parametrize("form", ["file", "stock's file", FLEX, STOCK_FLEX])
every_own_form = pytest.mark.parametrize("form", ["file", FLEX])


def carry(form, saved, resumed, folder):
    """Takes a run, which is a model with its optimizer, into another in one form of checkpoint."""
    (model, optimizer), (new_model, new_optimizer) = saved, resumed
    new_model.set_state_dict(model.state_dict())
    is_stocks = form.startswith("stock's")
    if form.endswith("file"):
        state = optimizer.export_float32_state() if is_stocks else optimizer.state_dict()
        new_optimizer.set_state_dict(state)
        return
    entries = optimizer.sharded_state_dict(sharded(model), stock_keys=is_stocks)
    dist.save_state_dict(entries, str(folder))
    entries = new_optimizer.sharded_state_dict(sharded(new_model), stock_keys=is_stocks)
    dist.load_state_dict(entries, str(folder))


def build(cls, rate=0.01, **options):
    model = Net()
    return model, cls(rate, parameters=model.named_parameters(), **options)


# The rate.


@every_optimizer
@every_own_form
@pytest.mark.parametrize(
    ("set_to", "built_with", "expected"),
    [(None, 0.001, 0.001), (0.005, 0.001, 0.001), (0.005, 0.01, 0.005)],
)
def test_a_new_rate_in_the_constructor_holds(cls, form, set_to, built_with, expected, tmp_path):
    saved, resumed = build(cls), build(cls, built_with)
    if set_to:
        saved[1].set_lr(set_to)
    train(*saved, range(2))
    carry(form, saved, resumed, tmp_path)
    saved[1].set_lr(expected)
    train(*saved, [2])
    train(*resumed, [2])
    assert resumed[1].get_lr() == expected
    assert_same_weights(saved[0], resumed[0])


@pytest.mark.parametrize("form", ["file", FLEX, pytest.param("pickle", marks=needs_paddle(3, 3))])
def test_a_rate_from_set_lr_outlasts_a_second_resume(form, tmp_path):
    first, second, third = (build(AdamWCustom) for _ in range(3))
    first[1].set_lr(0.005)
    if form == "pickle":
        second, form = pickle.loads(pickle.dumps(first)), "file"
    else:
        carry(form, first, second, tmp_path / "first")
    carry(form, second, third, tmp_path / "second")
    train(*third, [0])
    assert third[1].get_lr() == 0.005


# Names.


def adapters(target, wrap=lambda model: model):
    with paddle.utils.unique_name.guard():  # so that the generated names agree too
        model = paddle.nn.LayerDict({target: paddle.nn.Linear(4, 4)})
    return wrap(paddle.nn.LayerDict({"attention": model}))


def stepped(cls, named):
    params = [param for _, param in named]
    optimizer = cls(0.01, parameters=named)
    step_with(optimizer, params, [np.full(p.shape, n + 1) for n, p in enumerate(params)])
    return optimizer


@every_optimizer
@pytest.mark.parametrize("all_named", [True, False])
def test_the_state_of_other_layers_is_refused(cls, all_named):
    def listed(target):
        named = list(adapters(target).named_parameters())
        return named if all_named else [named[0], (named[0][0], named[1][1])]

    state, optimizer = stepped(cls, listed("q")).state_dict(), cls(parameters=listed("v"))
    with pytest.raises(ValueError, match="state for attention.q.weight"):
        optimizer.set_state_dict(state)
    assert len(optimizer.set_state_dict(state, strict=False).missing) == 2


@every_optimizer
@pytest.mark.parametrize("prefixes", [("", "model."), ("a.b.", ""), ("_layers.", "model._layer.")])
def test_a_wrappers_prefix_is_no_other_name(cls, prefixes):
    """The two layers are alike, and are built and listed in the other order."""
    saved, own = (
        paddle.nn.LayerDict({name: paddle.nn.Linear(4, 4) for name in order})
        for order in ("qv", "vq")
    )
    own.set_state_dict(saved.state_dict())
    saver = stepped(cls, [(prefixes[0] + n, p) for n, p in saved.named_parameters()])
    optimizer = cls(0.01, parameters=[(prefixes[1] + n, p) for n, p in own.named_parameters()])
    optimizer.set_state_dict(saver.state_dict())
    own.set_state_dict(saved.state_dict())
    for model, each in ((saved, saver), (own, optimizer)):
        step_with(each, model.parameters(), [np.ones(p.shape) for p in model.parameters()])
    assert_same_weights(saved["q"], own["q"])
    assert_same_weights(saved["v"], own["v"])


# A checkpoint of stock Paddle that lacks parameters.


def unnamed(cls, with_unused_layer=False, **options):
    with paddle.utils.unique_name.guard():
        unused = paddle.nn.Linear(2, 2).parameters() if with_unused_layer else []
        model = Net()
    return model, cls(0.01, parameters=unused + model.parameters(), **options)


def stocks_checkpoint(cls, **options):
    model, stock = unnamed(STOCK[cls], **options)
    with paddle.utils.unique_name.guard():
        train(model, stock, range(2))
    return model, stock, stock.state_dict()


@pytest.mark.parametrize("cls", STOCK)
@pytest.mark.parametrize("way", ["step", "step_in_backward", "launcher"])
def test_a_layer_that_a_stock_checkpoint_lacks_is_not_stepped(cls, way):
    _, _, state = stocks_checkpoint(cls)
    state = {key: value for key, value in state.items() if not key.startswith("linear_0.")}
    model, stock = unnamed(STOCK[cls])
    stock.set_state_dict(state)
    with paddle.utils.unique_name.guard(), pytest.raises(AssertionError, match="in state dict"):
        train(model, stock, [2])

    with contextlib.ExitStack() as stack:
        if way == "launcher":
            stack.enter_context(paddle_opt_ext.install(skip_nonfinite=True))
            cls = getattr(paddle.optimizer, STOCK[cls].__name__)
        model, optimizer = unnamed(cls)
    optimizer.set_state_dict(state)
    for _ in range(2):
        with pytest.raises(ValueError, match="no state for linear_0.w_0"):
            if way == "step_in_backward":
                with paddle_opt_ext.step_in_backward(optimizer):
                    pass
            train(model, optimizer, [2])
    assert_same_weights(model, Net())

    optimizer.set_state_dict(state, strict=False)
    train(model, optimizer, [2])
    assert (values(model.first.weight) != values(Net().first.weight)).all()


@pytest.mark.parametrize("cls", [cls for cls in STOCK if cls is not AdamWMini])
def test_a_stock_checkpoint_of_a_model_with_an_unused_layer_resumes(cls):
    saved_model, stock, state = stocks_checkpoint(cls, with_unused_layer=True)
    model, optimizer = unnamed(cls, with_unused_layer=True)
    model.set_state_dict(saved_model.state_dict())
    assert optimizer.set_state_dict(state).missing == ["linear_0.w_0", "linear_0.b_0"]
    train(saved_model, stock, [2])
    train(model, optimizer, [2])
    assert_same_weights(saved_model, model, atol=5e-6)
    step_with(optimizer, optimizer._parameter_list[:1], [np.ones((2, 2))])  # it may be used later


# Bias corrections.

RATE = 1e-3


def steady(cls, betas=(0.9, 0.999), **options):
    """Returns a run whose every step, under a constant gradient, should be as long as the rate."""
    model = paddle.nn.Layer()
    model.bias = model.create_parameter([40], is_bias=True)
    names = ("adam_beta1", "adam_beta2") if cls is Muon else ("beta1", "beta2")
    options |= dict(zip(names, betas))
    if cls is Lamb:  # which so takes no trust ratio
        options["exclude_from_weight_decay_fn"] = lambda _: True
    elif cls is not Adam:
        options["weight_decay"] = 0.0
    if cls is AdamWMini:
        options["partition"] = "tensor"
    return model, cls(RATE, parameters=model.parameters(), **options)


def step_lengths(model, optimizer, steps, gradient=0.5):
    """Returns them as multiples of the rate."""
    lengths = []
    for _ in range(steps):
        before = values(model.bias)
        model.bias.grad = paddle.full([40], gradient)
        optimizer.step()
        lengths.append(np.mean(before - values(model.bias)) / RATE)
    return lengths


OTHER_BETAS = [
    ((0.9, 0.999), (0.9, 0.99), 100),
    ((0.9, 0.95), (0.9, 0.999), 100),
    ((0.99, 0.999), (0.8, 0.999), 10),
    ((0.9, 0.999), (0.95, 0.95), 3),
]


@every_optimizer_with_betas
@every_form
@pytest.mark.parametrize(("saved_with", "resumed_with", "steps"), OTHER_BETAS)
def test_steps_keep_their_length_under_other_betas(
    cls, form, saved_with, resumed_with, steps, tmp_path
):
    saved, resumed = steady(cls, saved_with), steady(cls, resumed_with)
    step_lengths(*saved, steps)
    carry(form, saved, resumed, tmp_path)
    # If both are others, stock's powers do not tell the count.
    is_exact = "stock" not in form or set(saved_with) & set(resumed_with)
    np.testing.assert_allclose(step_lengths(*resumed, 10), 1, rtol=1e-3 if is_exact else 0.1)


@every_backend
@pytest.mark.parametrize(
    "options",
    [
        {"moment_format": "int8"},
        {"moment_format": "bfloat16"},
        {"amsgrad": True},
        {"tensorwise_offload_optimizer": True},
    ],
    ids=lambda options: "-".join(map(str, *options.items())),
)
def test_other_betas_rescale_every_kind_of_state(options, backend, tmp_path):
    if "tensorwise_offload_optimizer" in options:  # which the kernels reach only from a GPU
        backend = "composite"
    saved = steady(AdamWCustom, backend=backend, **options)
    resumed = steady(AdamWCustom, (0.9, 0.99), backend=backend, **options)
    step_lengths(*saved, 100)
    carry("file", saved, resumed, tmp_path)
    np.testing.assert_allclose(step_lengths(*resumed, 10), 1, rtol=0.1)


@pytest.mark.parametrize(("saved_with", "resumed_with", "steps"), OTHER_BETAS[:2])
def test_stock_paddles_own_checkpoint_resumes_under_other_betas(saved_with, resumed_with, steps):
    with paddle.utils.unique_name.guard():
        saved = steady(paddle.optimizer.AdamW, saved_with)
        step_lengths(*saved, steps)
    lengths = []
    for cls in (paddle.optimizer.AdamW, AdamWCustom):
        with paddle.utils.unique_name.guard():
            model, optimizer = steady(cls, resumed_with)
            optimizer.set_state_dict(saved[1].state_dict())
            lengths.append(step_lengths(model, optimizer, 10))
    np.testing.assert_allclose(lengths, 1, rtol=0.1)


@pytest.mark.parametrize("saves_first", [False, True])
def test_a_beta_that_the_program_sets_after_the_load_is_the_one_that_counts(saves_first, tmp_path):
    saved, resumed = steady(AdamWCustom, (0.9, 0.95)), steady(AdamWCustom)
    step_lengths(*saved, 100)
    carry("file", saved, resumed, tmp_path)
    if saves_first:
        resumed[1].state_dict()
    resumed[1]._beta2 = 0.95
    np.testing.assert_allclose(step_lengths(*resumed, 10), 1, rtol=1e-3)


def test_a_state_dict_that_was_kept_over_steps_is_not_taken_for_other_betas():
    saved, resumed = steady(AdamWCustom), steady(AdamWCustom)
    step_lengths(*saved, 1)
    state = saved[1].state_dict()
    step_lengths(*saved, 30)
    resumed[1].set_state_dict(state)
    np.testing.assert_allclose(step_lengths(*resumed, 3), 1, rtol=1e-3)


@every_optimizer_with_betas
@every_form
def test_moments_that_are_zero_after_many_steps_start_afresh(cls, form, tmp_path):
    """The Trainers saved such state under version 0.2.0."""
    saved, resumed = steady(cls), steady(cls)
    step_lengths(*saved, 1, gradient=0.0)
    state = saved[1].state_dict()
    state[next(key for key in state if key.endswith("step_0"))].fill_(1000)
    with pytest.warns(UserWarning, match="as if it were new"):
        carry(form, saved, resumed, tmp_path)
        lengths = step_lengths(*resumed, 10)
    np.testing.assert_allclose(lengths, 1, rtol=1e-3)


def test_one_parameter_with_zero_moments_keeps_its_count():
    (model, optimizer), (twin, resumed) = build(AdamWCustom), build(AdamWCustom)
    params = model.parameters()
    step_with(optimizer, params, [np.full(p.shape, n) for n, p in enumerate(params)])
    resumed.set_state_dict(optimizer.export_float32_state())
    assert [each["step"].item() for each in stored_state(resumed, twin.parameters())] == [1] * 6


# Loads in place, of the entries of `state_dict()`.


@needs_paddle(3, 3)
def test_bits_that_paddle_has_loaded_into_another_dtype_are_refused(tmp_path):
    with paddle.utils.unique_name.guard():
        saved = build(AdamWCustom, moment_format="bfloat16")
    with paddle.utils.unique_name.guard():
        _, optimizer = build(AdamWCustom)
    train(*saved, range(2))
    dist.save_state_dict(saved[1].state_dict(), str(tmp_path), unique_id=1)
    state = optimizer.state_dict()
    dist.load_state_dict(state, str(tmp_path), unique_id=1)
    with pytest.raises(ValueError, match="saved as bfloat16, and has been read as float32"):
        optimizer.set_state_dict(state)


@needs_paddle(3, 3)
def test_the_shorter_records_of_format_3_load_in_place(tmp_path):
    runs = []
    for _ in range(2):
        with paddle.utils.unique_name.guard():
            runs.append(build(AdamWCustom))
    train(*runs[0], range(2))
    state = runs[0][1].state_dict()
    for key in [key for key in state if key.endswith("_record_0")]:
        record = json.loads(state[key].numpy().tobytes()) | {"version": 3}
        text = json.dumps(
            {k: v for k, v in record.items() if k not in ("given_rate", "beta1", "dtype")},
            separators=",:",
        )
        state[key] = paddle.to_tensor(np.frombuffer(text.encode(), "uint8").copy())
    dist.save_state_dict(state, str(tmp_path))
    state = runs[1][1].state_dict()
    dist.load_state_dict(state, str(tmp_path))
    runs[1][1].set_state_dict(state)
    runs[1][0].set_state_dict(runs[0][0].state_dict())
    for run in runs:
        train(*run, [2])
    assert_same_weights(runs[0][0], runs[1][0])


# Pickles.


@needs_paddle(3, 3)
@pytest.mark.parametrize("name", [*ALL_CLASSES, "launcher"])
@pytest.mark.parametrize("rounds", [1, 2])
def test_a_pickle_keeps_what_param_attr_gave(name, rounds):
    def run():
        attributes = [
            paddle.ParamAttr(learning_rate=0.1),
            paddle.ParamAttr(regularizer=paddle.regularizer.L2Decay(5.0)),
            paddle.ParamAttr(need_clip=False),
        ]
        model = Net()
        for layer, attribute in zip(model.children(), attributes):
            weight = layer.create_parameter(layer.weight.shape, attribute)
            weight.set_value(layer.weight)
            layer.weight = weight
        options = {"parameters": model.parameters(), "grad_clip": paddle.nn.ClipGradByNorm(1e-3)}
        if name != "launcher":
            return model, ALL_CLASSES[name](0.01, **options)
        with paddle_opt_ext.install():
            return model, paddle.optimizer.Momentum(0.01, **options)

    unbroken, copied = run(), run()
    train(*unbroken, range(3))
    train(*copied, range(1))
    names = [param.name for param in copied[0].parameters()]
    for _ in range(rounds):
        copied = pickle.loads(pickle.dumps(copied))
    train(*copied, [1, 2])
    assert_same_weights(unbroken[0], copied[0])
    assert [param.name for param in copied[0].parameters()] == names  # which lr_ratio may go by


def test_a_partial_load_does_not_replace_one_that_waits_for_its_wrapper(monkeypatch):
    model, twin = Net(), Net()
    optimizer, resumed = (AdamWCustom(parameters=each.named_parameters()) for each in (model, twin))
    train(model, optimizer, range(2))
    saved = optimizer.state_dict()
    with monkeypatch.context() as waiting:
        waiting.setattr(Adapter, "is_ready", False)
        resumed.set_state_dict(saved, strict=False)
        with pytest.raises(ValueError, match="an earlier load still waits"):
            resumed.set_state_dict({}, strict=False)
    assert stored_state(resumed, twin.parameters())[0]["step"] == 2
