"""The optimizers whose decay is a term in the gradient, against stock Paddle's."""

import cases
import numpy as np
import paddle
import pytest
from helpers import (
    Net,
    accepted,
    assert_same_weights,
    every_backend,
    make_clip,
    needs_paddle,
    parameter,
    step_with,
    stored_state,
    train,
    values,
)
from paddle.regularizer import L1Decay, L2Decay

from paddle_opt_ext import SGD, Adam, AdamWCustom, Momentum, RMSProp

STOCK = {cls: getattr(paddle.optimizer, cls.__name__) for cls in (Adam, Momentum, SGD, RMSProp)}
RATES = {Adam: 0.002, Momentum: 0.05, SGD: 0.2, RMSProp: 0.001}
all_four = pytest.mark.parametrize("cls", STOCK)
DECAYS = {"none": None, "float": 0.05, "L2": L2Decay(0.05), "L1": L1Decay(0.01)}


def assert_matches(cls, backend, prepare=lambda model: model.parameters(), **options):
    models, rate = (Net(), Net()), RATES[cls]
    train(models[0], cls(rate, parameters=prepare(models[0]), backend=backend, **options), range(8))
    train(models[1], STOCK[cls](rate, parameters=prepare(models[1]), **options), range(8))
    assert_same_weights(*models, atol=1e-6)
    assert np.abs(models[0].first.weight.numpy() - Net().first.weight.numpy()).max() > 0.005


@every_backend
@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (Adam, {}),
        (Adam, {"beta1": 0.5, "beta2": 0.75, "epsilon": 1e-3, "use_multi_tensor": True}),
        pytest.param(Adam, {"amsgrad": True, "beta2": 0.5}, marks=needs_paddle(3, 0)),
        (Momentum, {}),
        (Momentum, {"momentum": 0.5, "use_multi_tensor": True}),
        (Momentum, {"use_nesterov": True}),
        (SGD, {}),
        (RMSProp, {}),
        (RMSProp, {"rho": 0.5, "momentum": 0.5, "epsilon": 1e-4, "centered": True}),
    ],
)
def test_options_and_each_form_of_decay(cls, options, decay, backend):
    assert_matches(cls, backend, weight_decay=DECAYS[decay], **options)


@every_backend
@all_four
@pytest.mark.parametrize("clip", [("global", 0.3), ("norm", 0.1), ("value", -0.02, 0.03)])
def test_the_decay_is_added_after_the_clip(cls, clip, backend):
    assert_matches(cls, backend, weight_decay=0.05, grad_clip=make_clip(*clip))


@every_backend
@all_four
def test_a_parameters_own_regularizer_and_rate_win(cls, backend):
    def prepare(model):
        model.first.weight.regularizer, model.first.bias.regularizer = L1Decay(0.01), L2Decay(0.0)
        model.second.weight.optimize_attr["learning_rate"] = 0.5
        return model.parameters()

    assert_matches(cls, backend, prepare, weight_decay=0.05)


@every_backend
@all_four
def test_groups(cls, backend):
    def prepare(model):
        own = accepted(cls, beta1=0.5, momentum=0.5, use_nesterov=True, centered=True)
        return [
            {"params": model.first.parameters(), **own},
            {"params": model.second.parameters(), "weight_decay": L1Decay(0.01)},
            {"params": model.third.parameters(), "weight_decay": 0.0, "learning_rate": 0.5},
        ]

    assert_matches(cls, backend, prepare, weight_decay=0.05)


@every_backend
@pytest.mark.parametrize("decay", DECAYS)
def test_rescale_grad(decay, backend):
    """Stock's CPU kernel ignores it, so here stock gets what its GPU kernel would work out."""
    start, *grads = np.random.default_rng(0).standard_normal((5, 40)).astype("float32")
    ours, theirs, regularizer = parameter(start), parameter(start), DECAYS[decay]
    optimizer = Momentum(
        0.05, parameters=[ours], weight_decay=regularizer, rescale_grad=0.25, backend=backend
    )
    regularizer = L1Decay(0.25 * 0.01) if decay == "L1" else regularizer
    stock = STOCK[Momentum](0.05, parameters=[theirs], weight_decay=regularizer)
    for grad in grads:
        step_with(optimizer, [ours], [grad])
        theirs.grad = paddle.to_tensor(0.25 * grad)
        stock.step()
    np.testing.assert_allclose(values(ours), values(theirs), rtol=0, atol=1e-6)


@every_backend
@all_four
def test_sparse_gradients(cls, backend):
    """Stock's sparse Adam on the CPU corrects its bias for one step too many, so its are dense.

    So are RMSProp's, since a dense gradient is what a sparse one is to equal.
    """
    tables = [paddle.nn.Embedding(6, 4, sparse=each) for each in (True, cls in (Momentum, SGD))]
    tables[1].weight.set_value(tables[0].weight)
    ours = cls(0.01, parameters=tables[0].parameters(), backend=backend)
    stock = STOCK[cls](0.01, parameters=tables[1].parameters())
    for ids in ([1, 4, 1], [0, 4], [2]):
        for table, optimizer in zip(tables, (ours, stock)):
            (table(paddle.to_tensor(ids)) - 1).square().sum().backward()
            optimizer.step()
            optimizer.clear_grad()
    assert_same_weights(*tables, atol=1e-6)


def test_momentum_has_one_buffer_and_takes_no_other_rules_state():
    model = Net("bfloat16")
    optimizer = Momentum(
        parameters=model.parameters(), moment_format="int8", master_format="split24"
    )
    train(model, optimizer, [0])
    kinds = optimizer.memory_summary()
    whole_run = {"weights", "gradients", "grand_total"}
    assert kinds.keys() - whole_run == {
        "master",
        "velocity",
        "scales",
        "step",
        "workspace",
        "total",
    }
    assert kinds["velocity"] == kinds["master"] == sum(int(p.size) for p in model.parameters())
    with pytest.raises(ValueError, match="expected state of Adam, found state of Momentum"):
        Adam(parameters=model.parameters()).set_state_dict(optimizer.state_dict())


def test_adam_and_adamw_take_each_others_state():
    model = Net()
    adam, adamw = (cls(parameters=model.parameters()) for cls in (Adam, AdamWCustom))
    for source, target in ((adam, adamw), (adamw, adam)):
        train(model, source, [0])
        target.set_state_dict(source.state_dict())
        cases.assert_same_bits(*(stored_state(o, model.parameters()) for o in (source, target)))


VARIANTS = {
    "SGD": (SGD, {}),
    "RMSProp": (RMSProp, {}),
    "momentum": (RMSProp, {"momentum": 0.9}),
    "centered": (RMSProp, {"momentum": 0.5, "centered": True}),
}


def clipped_run(cls, options, **more):
    """The schedule matters, for RMSProp's momentum holds the rate of each earlier step."""
    with paddle.utils.unique_name.guard():  # as in a new process, which is what stock needs
        model = Net()
    peak = 0.001 if cls.__name__ == "RMSProp" else 0.5
    rate, clip = paddle.optimizer.lr.StepDecay(peak, 6, 0.5), make_clip("global", 0.1)
    options = {"weight_decay": 0.01, "grad_clip": clip, **options, **more}
    return model, cls(rate, parameters=model.parameters(), **options)


@every_backend
@pytest.mark.parametrize(("cls", "options"), VARIANTS.values(), ids=VARIANTS)
def test_20_clipped_steps_match_stock(cls, options, backend):
    ours, stock = clipped_run(cls, options, backend=backend), clipped_run(STOCK[cls], options)
    for model, optimizer in (ours, stock):
        train(model, optimizer, range(20))
    assert ours[1].last_step.grad_norm > 0.1, "the clip should have been at work"
    assert_same_weights(ours[0], stock[0], atol=1e-5)
    assert np.abs(ours[0].first.weight.numpy() - Net().first.weight.numpy()).max() > 0.01


@pytest.mark.parametrize(("cls", "options"), VARIANTS.values(), ids=VARIANTS)
def test_a_run_goes_to_stock_and_back(cls, options, tmp_path):
    saved = None
    for leg, each in enumerate([cls, STOCK[cls], cls]):
        model, optimizer = clipped_run(each, options)
        if saved:
            model.set_state_dict(saved[0])
            optimizer.set_state_dict(saved[1])
        with paddle.utils.unique_name.guard():
            train(model, optimizer, range(5 * leg, 5 * leg + 5))
        paddle.save([model.state_dict(), optimizer.state_dict()], str(tmp_path / "run"))
        saved = paddle.load(str(tmp_path / "run"))
    unbroken, stock = clipped_run(STOCK[cls], options)
    train(unbroken, stock, range(15))
    assert_same_weights(model, unbroken, atol=1e-5)


def test_sgd_takes_stocks_masters_and_refuses_another_rules_state():
    model = Net("float16")
    ours = SGD(parameters=model.parameters())
    masters = {param.name: param.astype("float32") * (1 + 2**-14) for param in model.parameters()}
    ours.set_state_dict({"master_weights": masters})  # which is all that stock saves
    assert all(ours._master_weights[name].equal_all(masters[name]) for name in masters)
    model = Net()
    train(model, stock := paddle.optimizer.Momentum(parameters=model.parameters()), [0])
    with pytest.raises(ValueError, match="velocity_0' belongs to no parameter"):
        SGD(parameters=model.parameters()).set_state_dict(stock.state_dict())


def test_a_centered_run_is_not_resumed_without_its_mean():
    model = Net()
    train(model, centered := RMSProp(centered=True, parameters=model.parameters()), [0])
    with pytest.raises(ValueError, match=r"without mean_grad \(see momentum and centered\)"):
        RMSProp(parameters=model.parameters()).set_state_dict(centered.state_dict())
