"""The launcher's options: each takes effect, or the run stops or says why not."""

import types
import warnings

import paddle
import pytest
from helpers import Net, assert_same_weights, parameter, train

import paddle_opt_ext
from paddle_opt_ext import Muon, install
from paddle_opt_ext.__main__ import _parser
from paddle_opt_ext.optimizers.base import core_of

UNSERVED = {
    "another rule": (paddle.optimizer.Adagrad, "serves only AdamW"),
    "imported too early": (paddle.optimizer.adamw.AdamW, "did not come from paddle.optimizer"),
    "its subclass": (type("Own", (paddle.optimizer.adam.Adam,), {}), "did not come from"),
    "a rule of one's own": (type("Own", (paddle.optimizer.Optimizer,), {}), "serves only"),
}


@pytest.mark.filterwarnings("ignore:paddle_opt_ext. no optimizer")
@pytest.mark.parametrize("kind", UNSERVED)
def test_an_optimizer_that_is_not_served_is_an_error_with_options_and_a_line_without(kind):
    cls, reason = UNSERVED[kind]
    params = Net().parameters()
    with pytest.raises(ValueError, match=reason), install(moment_format="int8"):
        cls(0.1, parameters=params)
    with pytest.warns(UserWarning, match=reason), install():
        assert core_of(cls(0.1, parameters=params)) is None
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        cls(0.1, parameters=params)


def test_wrappers_and_our_own_classes_are_no_error():
    model = Net()
    with install(moment_format="bfloat16"):
        inner = paddle.optimizer.Momentum(0.1, parameters=model.parameters())
        train(model, paddle.incubate.LookAhead(inner), [0])
        paddle.incubate.ModelAverage(0.1, parameters=model.parameters())
        paddle_opt_ext.Lamb(parameters=model.parameters())
    assert inner.memory_summary()["velocity"] == 2 * 806


@pytest.mark.parametrize("name", ["AdamW", "Muon"])
@pytest.mark.parametrize(("dtype", "count"), [("float32", 1), ("bfloat16", 0)])
def test_a_master_format_on_float32_weights_warns_once(name, dtype, count):
    model = Net()
    with warnings.catch_warnings(record=True) as caught, install(master_format="split24"):
        warnings.simplefilter("always")
        optimizer = getattr(paddle.optimizer, name)(parameters=model.parameters())
        model.to(dtype=dtype)  # as amp.decorate does, after the optimizer is built
        train(model, optimizer, range(2))
    assert len([each for each in caught if "use O2" in str(each.message)]) == count


@pytest.mark.parametrize("grouped", [False, True])
def test_muon_turns_adamw_into_muon_version_3(grouped, capsys):
    def arguments(model, **own):
        params = model.parameters()
        if grouped:
            params = [{"params": params[:4]}, {"params": params[4:], "weight_decay": 0.0, **own}]
        return {"parameters": params, "weight_decay": 0.3}

    model, twin = Net(), Net()
    with install(muon=True):
        optimizer = paddle.optimizer.AdamW(0.01, 0.8, 0.9, 1e-6, **arguments(model, beta1=0.5))
        assert isinstance(optimizer, paddle.optimizer.AdamW)
        assert not isinstance(paddle.optimizer.Adam(parameters=model.parameters()), Muon)
    assert "AdamW runs as Muon" in capsys.readouterr().err
    adams = {"adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-6}
    direct = Muon.from_model(twin, 0.01, muon_version=3, **adams, **arguments(twin, adam_beta1=0.5))
    train(model, optimizer, range(2))
    optimizer.set_state_dict(optimizer.state_dict())
    train(model, optimizer, [2])
    train(twin, direct, range(3))
    assert_same_weights(model, twin)


@pytest.mark.parametrize("option", ["mini", "muon"])
@pytest.mark.parametrize("name", ["Adam", "Momentum", "SGD", "RMSProp", "Lamb"])
def test_a_rule_that_replaces_nothing_is_an_error_before_any_weight_changes(option, name):
    model = Net()
    with install(**{option: True}):
        optimizer = getattr(paddle.optimizer, name)(0.1, parameters=model.parameters())
        with pytest.raises(ValueError, match=f"{option} replaces only AdamW.*with {name} "):
            train(model, optimizer, [0])
        assert_same_weights(model, Net())
        paddle.optimizer.AdamW(parameters=(other := Net()).parameters())
        train(model, optimizer, [0])
    assert not model.first.weight.equal_all(other.first.weight)


def test_muon_refuses_what_it_cannot_honour(capsys):
    with pytest.raises(ValueError, match="choose one"):
        install(mini=True, muon=True)
    with pytest.raises(ValueError, match="neither amsgrad nor lazy_mode"), install(muon=True):
        paddle.optimizer.AdamW(parameters=Net().parameters(), lazy_mode=True)
    assert _parser().parse_args(["run", "--muon", "--", "true"]).muon
    with pytest.raises(SystemExit):
        _parser().parse_args(["run", "--muon", "--mini", "--", "true"])
    assert "not allowed with" in capsys.readouterr().err


def test_the_supplied_muon_takes_hints_that_change_no_result():
    hints = {"use_symmetric_gemm": True, "symmetric_gemm_min_short_edge": 8, "ns_per_matrix": True}
    model, twin = Net(), Net()
    with install():
        train(model, paddle.optimizer.Muon(parameters=model.parameters(), **hints), [0])
        train(twin, paddle.optimizer.Muon(parameters=twin.parameters()), [0])
        with pytest.raises(TypeError, match="use_another_rule"):
            paddle.optimizer.Muon(parameters=twin.parameters(), use_another_rule=True)
    assert_same_weights(model, twin)


def test_the_aliases_and_the_muon_of_paddles_development_branch(monkeypatch):
    """No release has them, so they are put in as that branch has them."""
    stock, theirs = paddle.optimizer.AdamW, type("Muon", (paddle.optimizer.Optimizer,), {})
    monkeypatch.setattr(paddle, "optim", types.SimpleNamespace(AdamW=stock), raising=False)
    monkeypatch.setattr(paddle.optimizer, "Muon", theirs, raising=False)
    params = [parameter([1.0])]
    with install(moment_format="int8"):
        assert core_of(paddle.optim.AdamW(parameters=params))
        with pytest.raises(ValueError, match="cannot give this Muon its options"):
            paddle.optimizer.Muon(0.1, params)
    assert paddle.optim.AdamW is stock and paddle.optimizer.Muon is theirs


def test_the_supplied_muon_keeps_paddles_defaults():
    model, twin = Net(), Net()
    with install():
        train(model, paddle.optimizer.Muon(parameters=model.parameters()), range(2))
    train(twin, Muon(0.02, twin.parameters(), muon_version=1), range(2))
    assert_same_weights(model, twin)


OVERRIDES = {
    "stock's and ours": ("AdamW", {}, "AdamWCustom", {"beta1": 0.5, "caution": True}),
    "the rate": ("SGD", {}, "SGD", {"learning_rate": 0.3}),
    "a regularizer": ("Momentum", {}, "Momentum", {"weight_decay": 0.5, "maximize": True}),
    "mini": ("AdamW", {"mini": True}, "AdamWMini", {"partition": "factored", "epsilon": 0.01}),
    "muon": ("AdamW", {"muon": True}, "Muon", {"adam_beta2": 0.5, "adam_epsilon": 0.01}),
    "supplied": ("Muon", {}, "Muon", {"learning_rate": 0.3, "muon_version": 2}),
}


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(("stock", "options", "ours", "given"), OVERRIDES.values(), ids=OVERRIDES)
def test_overrides_go_over_the_programs_arguments(stock, options, ours, given, grouped):
    def parameters(model):
        params = model.parameters()
        return [{"params": params[:2]}, {"params": params[2:]}] if grouped else params

    model, twin, own = Net(), Net(), {"weight_decay": 0.1}
    with install(**options, overrides=given):
        optimizer = getattr(paddle.optimizer, stock)(0.01, parameters=parameters(model), **own)
    keywords = {"learning_rate": 0.01, "parameters": parameters(twin), **own, **given}
    train(model, optimizer, range(3))
    train(twin, getattr(paddle_opt_ext, ours)(**keywords), range(3))
    assert_same_weights(model, twin)


@pytest.mark.parametrize("stock", ["AdamW", "Muon"])
def test_an_override_of_no_keyword_is_an_error(stock):
    with (
        pytest.raises(ValueError, match=r"'cation' .* no keyword"),
        install(overrides={"cation": 1}),
    ):
        getattr(paddle.optimizer, stock)(parameters=Net().parameters())


def test_overrides_outlast_a_second_call_of_the_constructor():
    model, twin = Net(), Net()
    with install(overrides={"beta1": 0.5}):
        optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
        optimizer.__init__(parameters=model.parameters())
    train(model, optimizer, range(3))
    train(twin, paddle_opt_ext.AdamWCustom(beta1=0.5, parameters=twin.parameters()), range(3))
    assert_same_weights(model, twin)


def test_the_line_names_the_backend_that_an_override_chooses(capsys):
    with install(overrides={"backend": "composite"}):
        paddle.optimizer.AdamW(parameters=Net().parameters())
    assert "composite backend" in capsys.readouterr().err


def test_set_takes_json_or_else_text():
    words = ["run", "--set", "caution=true", "--set", "partition=factored", "--set", 'x=["a=b"]']
    found = dict(_parser().parse_args([*words, "--", "true"]).overrides)
    assert found == {"caution": True, "partition": "factored", "x": ["a=b"]}
    with pytest.raises(SystemExit):
        _parser().parse_args(["run", "--set", "caution", "--", "true"])


@pytest.mark.filterwarnings("ignore:paddle_opt_ext. no optimizer")
def test_the_innermost_open_installation_counts():
    with install(), install(overrides={"beta1": 0.5}):
        with install():
            inner = paddle.optimizer.AdamW(parameters=Net().parameters())
        outer = paddle.optimizer.AdamW(parameters=Net().parameters())
    assert (inner._beta1, outer._beta1) == (0.9, 0.5)
