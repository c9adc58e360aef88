"""What the releases stored still opens. The scripts in tests/fixtures wrote it."""

import pickle
import re
from pathlib import Path

import cases
import numpy as np
import paddle
import pytest
import reference
from fixtures import write, write_0_2_0, write_0_3_0
from helpers import CLASSES, needs_paddle, stored_state, tensor, to_default_place, train

import paddle_opt_ext

FIXTURES = Path(__file__).parents[1] / "fixtures"
FIRST = FIXTURES / "0.1.0"
RUNS = [f"0.2.0/{run}" for run in write_0_2_0.RUNS] + [f"0.3.0/{run}" for run in write_0_3_0.RUNS]
every_run = pytest.mark.parametrize("run", RUNS)
every_launched_run = pytest.mark.parametrize("name", write_0_2_0.LAUNCHED)
every_average = pytest.mark.parametrize("dtype", write_0_3_0.EMA_DTYPES)


def loaded(run, file):
    return paddle.load(str(FIXTURES / run / file), return_numpy=True)


def unpickled(run, file):
    return pickle.loads((FIXTURES / run / file).read_bytes())


def as_stored_and_pickled_again(data):
    """Returns the optimizer with its parameters twice: as it opens, and from a pickle of today."""
    opened = pickle.loads(data)
    both = [opened, pickle.loads(pickle.dumps(opened))]
    for _, params in both:
        to_default_place(params)
    return both


def load_flex(model, optimizer, folder, **keywords):
    entries = optimizer.sharded_state_dict(write.sharded(model), **keywords)
    paddle.distributed.load_state_dict(entries, str(folder))


# Versions 0.2.0 and 0.3.0.


def surroundings(run):
    return write_0_3_0.surroundings(Path(run).name)


def with_saved_weights(run):
    release = write_0_2_0 if run.startswith("0.2.0") else write_0_3_0
    model, optimizer = release.build(Path(run).name)
    model.set_state_dict(loaded(run, "model.pdparams"))
    return model, optimizer


def assert_goes_on(run, optimizer, params):
    """The state has the stored bits, and the next step is the release's, up to rounding."""
    expected = unpickled(run, "expected.pickle")
    cases.assert_same_bits(expected["state"], write_0_3_0.state_of(optimizer, params))
    is_older = run.startswith("0.2.0")
    one_more = write.one_more if is_older else write_0_3_0.one_more
    for wanted, found in zip(expected["next"], one_more(optimizer, params)):
        assert wanted.keys() == found.keys()
        assert wanted.get("step") == found.get("step")
        weights = [reference.decode_weight(s["param"], s.get("master")) for s in (wanted, found)]
        is_stochastic = wanted["param"].dtype == np.uint16 and "master" not in wanted
        if is_stochastic:  # a last bit of float32 rarely tips its rounding over
            tipped = weights[0] != weights[1]
            assert tipped.mean() < 0.01 if is_older else tipped.sum() <= 1
        atol = 1e-7 if is_older else 1e-6
        np.testing.assert_allclose(*weights, rtol=2**-7 if is_stochastic else 2**-15, atol=atol)


@every_run
def test_a_state_dict_opens_whole(run):
    with surroundings(run):
        model, optimizer = with_saved_weights(run)
        optimizer.set_state_dict(loaded(run, "state.pdopt"))
        assert_goes_on(run, optimizer, model.parameters())


@needs_paddle(3, 3)
@pytest.mark.parametrize(
    ("run", "with_saved_at"),
    [(run, True) for run in RUNS] + [(run, False) for run in RUNS if run.startswith("0.3.0")],
)
def test_a_flex_folder_opens_whole(run, with_saved_at):
    folder = FIXTURES / run / "flex"
    with surroundings(run):
        model, optimizer = with_saved_weights(run)
        load_flex(model, optimizer, folder, **{"saved_at": folder} if with_saved_at else {})
        assert_goes_on(run, optimizer, model.parameters())


@needs_paddle(3, 3)
@pytest.mark.parametrize("run", ["0.3.0/AdamWCustom-plain", "0.3.0/Muon-plain"])
@pytest.mark.parametrize("with_saved_at", [False, True])
def test_a_flex_folder_with_stock_keys_opens_whole(run, with_saved_at):
    model, optimizer = with_saved_weights(run)
    folder = FIXTURES / run / "stock_keys"
    keywords = {"saved_at": folder} if with_saved_at else {"stock_keys": True}
    load_flex(model, optimizer, folder, **keywords)
    expected = unpickled(run, "expected.pickle")["state"]
    for wanted, found in zip(expected, stored_state(optimizer, model.parameters())):
        if "moment2" not in wanted:  # Muon's matrices have no power of β that tells their count
            del wanted["step"], found["step"]
        cases.assert_same_bits([wanted], [found])


@needs_paddle(3, 3)
@every_run
def test_a_pickled_optimizer_opens_whole(run):
    """It needs no launcher to open."""
    for opened in as_stored_and_pickled_again((FIXTURES / run / "optimizer.pickle").read_bytes()):
        assert_goes_on(run, *opened)


# The Muon and the launcher of version 0.2.0.


def opened(form, tmp_path):
    """Returns the optimizer and parameters of Muon-classes, from that form of checkpoint."""
    run = "0.2.0/Muon-classes"
    if form == "pickle":
        optimizer, params = unpickled(run, "optimizer.pickle")
        to_default_place(params)
        return optimizer, params
    model, optimizer = with_saved_weights(run)
    assert hidden_layers_rule(optimizer) == "Muon"
    saved = paddle.load(str(FIXTURES / run / "state.pdopt"))
    if form in ("export", "saved again", "flex again", "stock's flex"):
        _, earlier = with_saved_weights(run)
        with pytest.warns(UserWarning, match="keep the routing"):
            earlier.set_state_dict(saved)
        saved = earlier.export_float32_state() if form == "export" else earlier.state_dict()
    if "flex" not in form:
        optimizer.set_state_dict(saved)
        return optimizer, model.parameters()

    folder = FIXTURES / run / "flex" if form == "flex" else tmp_path
    if form != "flex":
        entries = earlier.sharded_state_dict(write.sharded(model), stock_keys="stock" in form)
        paddle.distributed.save_state_dict(entries, str(folder))
    if "stock" in form:  # which has no place for the version
        optimizer = paddle_opt_ext.Muon.from_model(model, 0.01, muon_version=1)
    load_flex(model, optimizer, folder, saved_at=folder)
    return optimizer, model.parameters()


def hidden_layers_rule(optimizer):
    return "Muon" if "Muon" in optimizer.routing_summary().splitlines()[1] else "AdamW"


@needs_paddle(3, 3)
@pytest.mark.parametrize(
    "form", ["file", "flex", "pickle", "export", "saved again", "flex again", "stock's flex"]
)
def test_muon_keeps_the_routing_that_saved_it_with_one_warning(form, tmp_path):
    """That release took a hidden layer as wide as the classes for a head."""
    with pytest.warns(UserWarning) as caught:
        optimizer, params = opened(form, tmp_path)
        write.one_more(optimizer, params)
    assert sum("keep the routing" in str(each.message) for each in caught) == 1
    assert hidden_layers_rule(optimizer) == "AdamW"
    assert stored_state(optimizer, params)[0]["step"] == 3
    assert optimizer._muon_version == 1


@needs_paddle(3, 3)
@pytest.mark.parametrize("form", ["file", "flex"])
@pytest.mark.parametrize(("given", "version"), [({}, 1), ({"muon_version": 3}, 3)])
def test_muon_keeps_the_default_version_of_its_release_unless_given_one(form, given, version):
    run = "0.3.0/Muon-from_model"
    model, _ = with_saved_weights(run)
    optimizer = paddle_opt_ext.Muon(parameters=model.named_parameters(), **given)
    if form == "file":
        optimizer.set_state_dict(loaded(run, "state.pdopt"))
    else:
        load_flex(model, optimizer, FIXTURES / run / "flex")
    resumed = paddle_opt_ext.Muon(parameters=model.named_parameters())
    resumed.set_state_dict(optimizer.state_dict())
    assert (optimizer._muon_version, resumed._muon_version) == (version, version)
    assert optimizer.get_lr() == 0.01
    assert re.search(r"third\.weight .* Muon", resumed.routing_summary())


def test_muon_keeps_an_earlier_routing_over_arguments_that_a_trainer_now_passes():
    run = "0.3.0/Muon-from_model"
    model, _ = with_saved_weights(run)
    optimizer = paddle_opt_ext.Muon.from_model(model, 0.01, muon_exclude_patterns=["second"])
    optimizer.set_state_dict(loaded(run, "state.pdopt"))
    assert_goes_on(run, optimizer, model.parameters())


@needs_paddle(3, 3)
def test_muon_asks_for_the_version_that_stocks_keys_cannot_tell():
    run = "0.3.0/Muon-plain"
    model, _ = with_saved_weights(run)
    optimizer = paddle_opt_ext.Muon.from_model(model)
    with pytest.raises(ValueError, match="which muon_version it was trained with"):
        load_flex(model, optimizer, FIXTURES / run / "stock_keys", stock_keys=True)
    exported = optimizer.export_float32_state()
    del exported["muon_version"]
    with pytest.raises(ValueError, match="which muon_version it was trained with"):
        optimizer.set_state_dict(exported)


@needs_paddle(3, 3)
def test_a_pickled_muon_goes_on_with_the_plain_iteration():
    data = (FIXTURES / "0.2.0/Muon-plain/optimizer.pickle").read_bytes()
    assert [each._ns_method for each, _ in as_stored_and_pickled_again(data)] == ["plain"] * 2


def assert_trains_on(run, model, optimizer):
    train(model, optimizer, [2])
    expected = loaded(run, "next.pdparams")
    for name, param in model.named_parameters():
        # A lost moment would show as 1e-3. The forward pass's last bits depend on the machine.
        np.testing.assert_allclose(param.numpy(), expected[name], atol=2e-6, rtol=0)


@every_launched_run
@pytest.mark.parametrize("form", ["state.pdopt", pytest.param("flex", marks=needs_paddle(3, 3))])
def test_a_checkpoint_of_the_launcher_opens_whole(name, form):
    run = f"0.2.0/{name}"
    with paddle.utils.unique_name.guard(), paddle_opt_ext.install(**write_0_2_0.LAUNCHED[name]):
        model, optimizer = write_0_2_0.build_launched()
        model.set_state_dict(loaded(run, "model.pdparams"))
        if form == "flex":
            load_flex(model, optimizer, FIXTURES / run / form)
        else:
            optimizer.set_state_dict(paddle.load(str(FIXTURES / run / form)))
        assert_trains_on(run, model, optimizer)


@needs_paddle(3, 3)
@every_launched_run
def test_a_pickle_of_the_launcher_opens_whole(name):
    run = f"0.2.0/{name}"
    with paddle.utils.unique_name.guard(), paddle_opt_ext.install(**write_0_2_0.LAUNCHED[name]):
        model, _ = write_0_2_0.build_launched()
        optimizer, params = unpickled(run, "optimizer.pickle")
        to_default_place(params)
        layers = [model.first, model.second, model.third]
        for layer, weight, bias in zip(layers, params[::2], params[1::2]):
            layer._parameters.update(weight=weight, bias=bias)  # a pickle made them plain tensors
        assert_trains_on(run, model, optimizer)


# The weight averages of version 0.3.0.


def assert_averages_on(run, ema):
    """The next update moves the stored averages toward the stored masters, or weights."""
    saved, weights = loaded(run, "ema.pdparams"), loaded(run, "model.pdparams")
    masters = loaded(run, "state.pdopt").get("master_weights")
    if masters:
        weights |= zip([key for key in weights if key != "count"], masters.values())
    assert ema.state_dict()["updates"] == 2
    ema.update()
    state = ema.state_dict()
    assert state["updates"] == 3
    assert state["averages"].keys() == saved["averages"].keys()
    for key, average in saved["averages"].items():
        wanted = write_0_3_0.EMA_DECAY * average + (1 - write_0_3_0.EMA_DECAY) * weights[key]
        np.testing.assert_allclose(state["averages"][key].numpy(), wanted, rtol=1e-6, atol=1e-8)


@every_average
def test_the_state_of_an_average_opens_whole(dtype):
    run = f"0.3.0/EMA-{dtype}"
    model, optimizer, ema = write_0_3_0.build_averaged(dtype)
    model.set_state_dict(loaded(run, "model.pdparams"))
    optimizer.set_state_dict(loaded(run, "state.pdopt"))
    ema.set_state_dict(paddle.load(str(FIXTURES / run / "ema.pdparams")))
    assert_averages_on(run, ema)


@needs_paddle(3, 3)
@every_average
def test_a_pickled_average_opens_whole(dtype):
    run = f"0.3.0/EMA-{dtype}"
    ema, _, _ = unpickled(run, "ema.pickle")
    assert_averages_on(run, pickle.loads(pickle.dumps(ema)))
    assert_averages_on(run, ema)


# Version 0.1.0, which had another 8-bit code.


def assert_goes_on_recoded(expected, optimizer, params):
    """The state is whole, and the next step is the release's.

    An 8-bit moment is the nearest one in today's code, so its step may differ by as much.
    """
    states, next_states = stored_state(optimizer, params), write.one_more(optimizer, params)
    for then, now, wanted, found in zip(expected["state"], states, expected["next"], next_states):
        coded = [role for role in then if f"{role}_scale" in then]
        for role in coded:
            old = reference.decode_moment_of_format_1(then.pop(role), then.pop(f"{role}_scale"))
            new = reference.decode_moment(now.pop(role), now.pop(f"{role}_scale"))
            allowed = reference.code_error(old, role == "moment1") / 2 + 1e-6 * np.abs(old)
            assert (np.abs(new - old) <= allowed).all(), role
        cases.assert_same_bits([then], [now])
        before, *after = (
            reference.decode_weight(s["param"], s.get("master")) for s in (now, found, wanted)
        )
        atol = np.abs(after[1] - before).max() / 16 if coded else 0
        np.testing.assert_allclose(*after, rtol=2**-15, atol=atol)


@pytest.mark.parametrize("rule", CLASSES)
def test_a_state_dict_that_is_filled_in_place_is_migrated(rule):
    """As dist.load_state_dict does it, which needs every entry to have kept its shape."""
    saved = loaded("0.1.0", f"{rule}.pdopt")
    model, optimizer = write.grouped_run(CLASSES[rule])
    names = [key.removesuffix("_record_0") for key in saved["optimizer"] if "_record_" in key]
    for param, name in zip(model.parameters(), names):
        param.name = name
    groups = [
        {
            **g,
            "params": [p for p in model.named_parameters() if any(p[1] is q for q in g["params"])],
        }
        for g in optimizer._param_groups
    ]
    optimizer = CLASSES[rule](0.02, parameters=groups)
    model.set_state_dict(saved["weights"])
    own = optimizer.state_dict()
    for state, source in [
        (own, saved["optimizer"]),
        (own["master_weights"], saved["optimizer"]["master_weights"]),
    ]:
        for key in state.keys() - {"master_weights"}:
            state[key].set_value(source[key])
    optimizer.step()  # with no gradients
    assert_goes_on_recoded(saved, optimizer, model.parameters())


@pytest.mark.parametrize("rule", CLASSES)
def test_a_state_dict_of_format_1_opens_whole(rule):
    model, optimizer = write.grouped_run(CLASSES[rule])
    saved = loaded("0.1.0", f"{rule}.pdopt")
    model.set_state_dict(saved["weights"])
    optimizer.set_state_dict(saved["optimizer"])
    assert optimizer.get_lr() == 0.02
    assert_goes_on_recoded(saved, optimizer, model.parameters())


@needs_paddle(3, 3)
@pytest.mark.parametrize("rule", CLASSES)
def test_a_flex_folder_of_format_1_opens_whole(rule):
    (model, optimizer), folder = write.grouped_run(CLASSES[rule]), FIRST / f"{rule}-sharded"
    expected = pickle.loads((folder / "expected.pickle").read_bytes())
    for param, state in zip(model.parameters(), expected["state"]):
        param.set_value(tensor(state["param"]))
    load_flex(model, optimizer, folder)
    assert_goes_on_recoded(expected, optimizer, model.parameters())
    assert optimizer.get_lr() == 0.02


@needs_paddle(3, 3)
@pytest.mark.parametrize("name", [*CLASSES, "from_model", "quantized"])
def test_a_pickle_of_format_1_opens_whole(name):
    file = f"{name}.pickle"
    for optimizer, params in as_stored_and_pickled_again(unpickled("0.1.0", file)["run"]):
        assert_goes_on_recoded(unpickled("0.1.0", file), optimizer, params)
        if name == "from_model":
            assert re.search(r"q_proj.weight .* query +2", optimizer.partition_summary())
