"""install(): stock's results, its checkpoints, and the fallback to it."""

import copy

import paddle
import pytest
from helpers import (
    Net,
    assert_same_weights,
    loss_of,
    make_clip,
    needs_paddle,
    parameter,
    run_python,
    train,
)
from paddle.regularizer import L1Decay, L2Decay

from paddle_opt_ext import SGD, Adam, AdamWCustom, AdamWMini, Lamb, Momentum, Muon, RMSProp, install

OURS = {"AdamW": AdamWCustom, "Adam": Adam, "Momentum": Momentum, "Lamb": Lamb}
OURS |= {"SGD": SGD, "RMSProp": RMSProp}
every_name = pytest.mark.parametrize("name", OURS)


def build(name, groups=None, dtype="float32", **options):
    paddle.utils.unique_name.switch()  # stock's checkpoints go by generated names
    model = Net(dtype)
    params = model.parameters()
    params[0].optimize_attr["learning_rate"], params[2].regularizer = 0.3, L2Decay(0.2)
    if groups:
        params = [{"params": params[:3], "lr_scale": 7, **groups}, {"params": params[3:]}]
    options = {**({} if name in ("Momentum", "SGD") else {"epsilon": 1e-4}), **options}
    cls = getattr(paddle.optimizer, name) if isinstance(name, str) else name
    return model, cls(0.05, parameters=params, **options)


@pytest.fixture(autouse=True)
def names_go_on_afterwards():
    with paddle.utils.unique_name.guard():
        yield


def trained(name, steps=range(4), **options):
    model, optimizer = build(name, **copy.deepcopy(options))
    train(model, optimizer, steps)
    return model, optimizer


CLIP = {"grad_clip": make_clip("global", 0.05)}
RECIPES = [
    *(
        (name, options)
        for name in OURS
        for options in ({}, {"groups": {"learning_rate": 0.5}, **CLIP})
    ),
    *(
        (name, {"groups": {"weight_decay": 0.3, "grad_clip": make_clip("norm", 0.02)}, **CLIP})
        for name in OURS
    ),
    *(
        (name, {"weight_decay": decay, **more})
        for name in ("Adam", "Momentum", "SGD", "RMSProp")
        for decay in (0.1, L1Decay(0.1))
        for more in ({}, {"groups": {"beta1": 0.5}})
    ),
    (
        "AdamW",
        {
            "weight_decay": 0.5,
            "apply_decay_param_fun": lambda name: "w_" in name,
            "groups": {"beta2": 0.5, "amsgrad": True},
        },
    ),
    ("Momentum", {"use_nesterov": True, "use_multi_tensor": True, "weight_decay": 0.1}),
    ("Momentum", {"groups": {"momentum": 0.5, "weight_decay": 0.0}, "weight_decay": L2Decay(0.1)}),
    ("RMSProp", {"centered": True, "momentum": 0.5, "groups": {"rho": 0.5, "centered": False}}),
    ("Lamb", {"lamb_weight_decay": 0.0}),
    ("Lamb", {"lamb_weight_decay": 0.0, "always_adapt": True}),
    (
        "Lamb",
        {
            "groups": {"lamb_weight_decay": 0.0},
            "exclude_from_weight_decay_fn": lambda p: p.ndim == 1,
        },
    ),
]


@pytest.mark.parametrize(("name", "options"), RECIPES)
def test_a_replaced_optimizer_gives_stocks_weights(name, options):
    expected, _ = trained(name, **options)
    with install():
        model, optimizer = trained(name, **options)
    assert isinstance(optimizer, OURS[name]) and optimizer.last_step is not None
    assert_same_weights(model, expected, atol=3e-6)


@every_name
def test_classes_and_groups_behave_as_stocks(name, capsys):
    stock, before = getattr(paddle.optimizer, name), build(name)[1]
    with install():
        replaced = getattr(paddle.optimizer, name)
        own = type("Own", (replaced,), {"marker": 1})
        optimizer = build(name, {"learning_rate": 0.5})[1]
        of_own = own(0.1, parameters=Net().parameters())
        for each in (optimizer, before, of_own):
            assert [n for n in OURS if isinstance(each, getattr(paddle.optimizer, n))] == [name]
    assert getattr(paddle.optimizer, name) is stock and issubclass(replaced, stock)
    assert type(optimizer).__name__ == name and isinstance(optimizer, stock)
    assert type(of_own).__name__ == "Own" and isinstance(of_own, OURS[name]) and of_own.marker
    assert optimizer._param_groups[0]["lr_scale"] == 7 and optimizer.state_dict() == {}
    size = 806 * {"SGD": 0, "Momentum": 4}.get(name, 8) + 6 * 8
    line = f"paddle_opt_ext: {name} runs as {OURS[name].__name__}, native backend, "
    line += f"806 parameters in 6 tensors, {size:,} bytes of state"
    assert capsys.readouterr().err.splitlines()[0] == line


@every_name
@pytest.mark.parametrize("launched_first", [True, False])
def test_checkpoints_load_in_stock_and_back(name, launched_first, tmp_path):
    def run(launched, work):
        if not launched:
            return work()
        with install():
            return work()

    def first():
        model, optimizer = trained(name, range(2))
        optimizer.set_lr(9.0)  # which stock does not save
        paddle.save(optimizer.state_dict(), str(tmp_path / "state"))
        return model, set(optimizer.state_dict())

    def second():
        model, optimizer = build(name)
        model.set_state_dict(saved.state_dict())
        optimizer.set_state_dict(paddle.load(str(tmp_path / "state")))
        train(model, optimizer, [2, 3])
        return model

    expected, stock = trained(name)
    saved, keys = run(launched_first, first)
    assert keys == set(stock.state_dict())
    assert_same_weights(run(not launched_first, second), expected, atol=3e-6)


def one_warning(caught):
    return len([each for each in caught if "to stock Paddle" in str(each.message)]) == 1


def test_what_cannot_be_served_stays_stock_with_one_warning():
    def run():
        class Own(paddle.optimizer.AdamW):
            def _create_param_lr(self, pair):
                return super()._create_param_lr(pair) / 2

        return trained(Own)

    with pytest.warns(UserWarning, match="overrides _create_param_lr") as caught, install():
        model, optimizer = run()
    assert one_warning(caught) and not isinstance(optimizer, AdamWCustom)
    assert_same_weights(model, run()[0])
    with (
        pytest.raises(ValueError, match="overrides _create_param_lr"),
        install(moment_format="int8"),
    ):
        run()


@every_name
@pytest.mark.parametrize("edit", ["reordered", "added"])
def test_a_later_surprise_hands_the_state_back_to_stock(name, edit):
    def run():
        model, optimizer = trained(name, range(2), groups={"learning_rate": 0.5})
        if edit == "added":
            optimizer._add_param_group(
                {"params": [parameter([1.0])], "weight_decay": 0.0, "grad_clip": None}
            )
        optimizer._param_groups.reverse()
        train(model, optimizer, [2, 3])
        return model

    with pytest.warns(UserWarning, match="after construction") as caught, install():
        model = run()
    assert one_warning(caught)
    assert_same_weights(model, run(), atol=3e-6)


def own_entries(reloads):
    class Own(paddle.optimizer.AdamW):
        def state_dict(self):
            return {**paddle.optimizer.AdamW.state_dict(self), "mine": 1}

        def set_state_dict(self, state):
            assert state.pop("mine")
            paddle.optimizer.AdamW.set_state_dict(self, state)

    model, optimizer = trained(Own, range(2), groups={"learning_rate": 0.5})
    if reloads:
        optimizer.set_state_dict(optimizer.state_dict())
        return model, optimizer
    model.first.bias.stop_gradient, (extra := parameter([1.0])).grad = True, paddle.ones([1])
    optimizer._add_param_group({"params": [extra]})
    return model, optimizer


def loaded_before_a_group_is_added():
    model, source = trained("AdamW", range(2), groups={"learning_rate": 0.5})
    paddle.utils.unique_name.switch()
    first, second = ({"params": group["params"]} for group in source._param_groups)
    (optimizer := type(source)(0.05, parameters=[first])).set_state_dict(source.state_dict())
    optimizer._add_param_group(second)
    return model, optimizer


def with_another(attribute, value, **options):
    model, optimizer = trained("AdamW", range(2), **options)
    setattr(optimizer, attribute, value)
    return model, optimizer


@pytest.mark.filterwarnings("ignore:paddle_opt_ext leaves")
@pytest.mark.parametrize(
    "start",
    [
        lambda: own_entries(reloads=True),
        lambda: own_entries(reloads=False),
        loaded_before_a_group_is_added,
        lambda: with_another("_beta1", 0.5),
        lambda: with_another(
            "_grad_clip", make_clip("global", 1e-4), groups={"learning_rate": 0.5}
        ),
    ],
)
def test_unusual_programs_end_as_with_stock(start):
    def run():
        model, optimizer = start()
        train(model, optimizer, [2, 3])
        return model, set(optimizer.state_dict()), optimizer._global_learning_rate().item()

    with install():
        model, *found = run()
    expected, *wanted = run()
    assert found == wanted
    assert_same_weights(model, expected, atol=3e-6)


def test_shifted_names_find_their_own_layers():
    def layers(skipped):
        paddle.utils.unique_name.switch()
        model = paddle.nn.Sequential(
            *[paddle.nn.Linear(6, 6) for _ in range(3 + skipped)][skipped:]
        )
        return model, paddle.optimizer.Momentum(parameters=model.parameters())

    train(*(source := layers(0)), [0])
    with install():
        (optimizer := layers(1)[1]).set_state_dict(source[1].state_dict())
    found, wanted = optimizer.state_dict(), source[1].state_dict()
    assert found["linear_1.w_0_velocity_0"].equal_all(wanted["linear_0.w_0_velocity_0"])


@needs_paddle(3, 0)
def test_a_train_step_under_to_static_stays_ours():
    with install():
        model, optimizer = build("AdamW")

    @paddle.jit.to_static
    def train_step(step):
        loss_of(model, step).backward()
        optimizer.step()
        optimizer.clear_grad()

    for step in range(4):
        train_step(step)
    assert isinstance(optimizer, AdamWCustom)
    assert_same_weights(model, trained("AdamW")[0], atol=1e-5)


def test_an_optimizer_that_is_built_after_the_profiler_has_run_is_taken_over():
    """Paddle's profiler wraps the `step` of every class in paddle.optimizer, once in a process."""
    code = """
        import numpy.random  # after Paddle 2.6, this import can crash
        import paddle
        from helpers import assert_same_weights
        from launcher.test_install import AdamWCustom, build, install, train

        expected, stock = build("AdamW")
        train(expected, stock, range(3))
        with install():
            step = paddle.optimizer.AdamW.step
            host = [paddle.profiler.ProfilerTarget.CPU]
            with paddle.profiler.Profiler(targets=host, timer_only=True):  # needs no driver
                assert paddle.optimizer.AdamW.step is not step
            model, optimizer = build("AdamW")
        train(model, optimizer, range(3))
        assert isinstance(optimizer, AdamWCustom) and optimizer.last_step is not None
        assert_same_weights(model, expected, atol=1e-5)
    """
    run_python(code)


def test_a_static_graph_stays_stock():
    paddle.enable_static()
    try:
        with pytest.warns(UserWarning, match="static graph"), install():
            assert not isinstance(paddle.optimizer.Adam(), Adam)
    finally:
        paddle.disable_static()


def test_options_reach_the_optimizer_and_what_they_cannot_serve_is_an_error_at_once():
    with install(moment_format="int8", master_format="split24", skip_nonfinite=True):
        _, optimizer = trained("AdamW", dtype="bfloat16")
        assert optimizer.memory_summary()["master"] == 806 and optimizer.last_step.grad_norm > 0
        resumed = build("AdamW", dtype="bfloat16")[1]
        resumed.set_state_dict(optimizer.state_dict())
        assert resumed.memory_summary()["moment2"] == 806
        with pytest.raises(ValueError, match="needs bfloat16 weights"):
            build("AdamW", dtype="float16")
    with pytest.raises(ValueError, match="moment_format must be one of"):
        install(moment_format="int4")


def test_mini_finds_the_layers_or_says_that_it_could_not():
    model = paddle.nn.Sequential(paddle.nn.TransformerEncoderLayer(8, nhead=2, dim_feedforward=8))
    with install(mini=True):
        optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
        assert optimizer.partition_summary() == AdamWMini.from_model(model).partition_summary()
        assert not isinstance(paddle.optimizer.Adam(parameters=model.parameters()), AdamWMini)
        with pytest.warns(UserWarning, match="could not find the layers of 1 of 1"):
            paddle.optimizer.AdamW(parameters=[parameter([1.0])])


@needs_paddle(3, 3)
def test_a_copy_goes_on_alike():
    with install():
        run = trained("Adam", groups={"learning_rate": 0.5})
    twin = copy.deepcopy(run)
    for model, optimizer in (run, twin):
        train(model, optimizer, [4])
    assert_same_weights(run[0], twin[0])


def test_paddleformers_pattern_for_routers_spares_a_dense_gate(capsys):
    shapes = {"gate": (4, 3), "gate_proj": (4, 3), "down_proj": (3, 4)}  # the last is a head here
    layers = {name: paddle.nn.Linear(*shape, bias_attr=False) for name, shape in shapes.items()}
    mlp = paddle.nn.LayerDict(layers)
    model = paddle.nn.LayerDict({"mlp": mlp})
    with install():
        paddle.optimizer.Muon(parameters=model.parameters(), muon_exclude_patterns=["mlp.gate"])
    rows = [line.split() for line in capsys.readouterr().err.splitlines()[-3:-1]]
    assert [(row[0], row[3]) for row in rows] == [
        ("mlp.gate.weight", "AdamW"),
        ("mlp.gate_proj.weight", "Muon"),
    ]


def test_muon_is_supplied_and_an_idle_installation_warns():
    with install():
        assert isinstance(paddle.optimizer.Muon(parameters=Net().parameters(), beta1=0.8), Muon)
    with pytest.warns(UserWarning, match="no optimizer was replaced"), install():
        pass
    assert not hasattr(paddle.optimizer, "Muon")
