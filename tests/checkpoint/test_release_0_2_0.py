"""What version 0.2.0 offered and stored still works. fixtures/write_0_2_0.py wrote the fixtures."""

import json
import pickle
from pathlib import Path

import cases
import numpy as np
import paddle
import pytest
from fixtures import write
from fixtures import write_0_2_0 as release
from helpers import needs_paddle, stored_state, to_default_place, train

import paddle_opt_ext

FOLDER = Path(__file__).parents[1] / "fixtures/0.2.0"
every_run = pytest.mark.parametrize("run", release.RUNS)
every_launched_run = pytest.mark.parametrize("run", release.LAUNCHED)


def with_saved_weights(run, model, optimizer):
    model.set_state_dict(paddle.load(str(FOLDER / run / "model.pdparams"), return_numpy=True))
    return model, optimizer


def assert_goes_on(run, optimizer, params):
    """The state has the stored bits, and the next step is the release's, up to rounding."""
    expected = pickle.loads((FOLDER / run / "expected.pickle").read_bytes())
    cases.assert_same_bits(expected["state"], stored_state(optimizer, params))
    for wanted, found in zip(expected["next"], write.one_more(optimizer, params)):
        assert wanted.keys() == found.keys() and wanted["step"] == found["step"]
        is_stochastic = wanted["param"].dtype == np.uint16 and "master" not in wanted
        weights = [
            cases.reference.decode_weight(s["param"], s.get("master")) for s in (wanted, found)
        ]
        if is_stochastic:  # a last bit of float32 rarely tips its rounding over
            assert np.mean(weights[0] != weights[1]) < 0.01
        np.testing.assert_allclose(*weights, rtol=2**-7 if is_stochastic else 2**-15, atol=1e-7)


@every_run
def test_a_state_dict_opens_whole(run):
    model, optimizer = with_saved_weights(run, *release.build(run))
    optimizer.set_state_dict(paddle.load(str(FOLDER / run / "state.pdopt"), return_numpy=True))
    assert_goes_on(run, optimizer, model.parameters())


@needs_paddle(3, 3)
@every_run
def test_a_flex_folder_opens_whole(run):
    model, optimizer = with_saved_weights(run, *release.build(run))
    folder = FOLDER / run / "flex"
    entries = optimizer.sharded_state_dict(write.sharded(model), saved_at=folder)
    paddle.distributed.load_state_dict(entries, str(folder))
    assert_goes_on(run, optimizer, model.parameters())


def unpickled(run, again=False):
    optimizer, params = pickle.loads((FOLDER / run / "optimizer.pickle").read_bytes())
    if again:
        optimizer, params = pickle.loads(pickle.dumps((optimizer, params)))
    to_default_place(params)
    return optimizer, params


@needs_paddle(3, 3)
@every_run
@pytest.mark.parametrize("again", [False, True])
def test_a_pickled_optimizer_opens_whole(run, again):
    assert_goes_on(run, *with_names(*unpickled(run, again)))


def with_names(optimizer, params):
    state = optimizer.state_dict()
    records = [key for key in state if key.endswith("_record_0")]
    records.sort(key=lambda key: json.loads(state[key].numpy().tobytes())["position"])
    for param, key in zip(params, records):
        param.name = key.removesuffix("_record_0")  # which Paddle's pickles leave out
    return optimizer, params


def opened(form, tmp_path):
    """Returns the optimizer and parameters of Muon-classes, from that form of checkpoint."""
    run = "Muon-classes"
    if form == "pickle":
        return with_names(*unpickled(run))
    model, optimizer = with_saved_weights(run, *release.build(run))
    assert hidden_layers_rule(optimizer) == "Muon"
    saved = paddle.load(str(FOLDER / run / "state.pdopt"))
    if form in ("export", "saved again", "flex again", "stock's flex"):
        _, earlier = with_saved_weights(run, *release.build(run))
        with pytest.warns(UserWarning, match="keep the routing"):
            earlier.set_state_dict(saved)
        saved = earlier.export_float32_state() if form == "export" else earlier.state_dict()
    if "flex" not in form:
        optimizer.set_state_dict(saved)
        return optimizer, model.parameters()

    folder = FOLDER / run / "flex" if form == "flex" else tmp_path
    if form != "flex":
        entries = earlier.sharded_state_dict(write.sharded(model), stock_keys="stock" in form)
        paddle.distributed.save_state_dict(entries, str(folder))
    entries = optimizer.sharded_state_dict(write.sharded(model), saved_at=folder)
    paddle.distributed.load_state_dict(entries, str(folder))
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


@needs_paddle(3, 3)
def test_a_pickled_muon_goes_on_with_the_plain_iteration():
    for again in (False, True):
        assert unpickled("Muon-plain", again)[0]._ns_method == "plain"


def assert_trains_on(run, model, optimizer):
    train(model, optimizer, [2])
    expected = paddle.load(str(FOLDER / run / "next.pdparams"), return_numpy=True)
    for name, param in model.named_parameters():
        # A lost moment would show as 1e-3. The forward pass's last bits depend on the machine.
        np.testing.assert_allclose(param.numpy(), expected[name], atol=2e-6, rtol=0)


@every_launched_run
@pytest.mark.parametrize("form", ["state.pdopt", pytest.param("flex", marks=needs_paddle(3, 3))])
def test_a_checkpoint_of_the_launcher_opens_whole(run, form):
    path = str(FOLDER / run / form)
    with paddle.utils.unique_name.guard(), paddle_opt_ext.install(**release.LAUNCHED[run]):
        model, optimizer = with_saved_weights(run, *release.build_launched())
        if form == "flex":
            entries = optimizer.sharded_state_dict(write.sharded(model))
            paddle.distributed.load_state_dict(entries, path)
        else:
            optimizer.set_state_dict(paddle.load(path))
        assert_trains_on(run, model, optimizer)


@needs_paddle(3, 3)
@every_launched_run
def test_a_pickle_of_the_launcher_opens_whole(run):
    with paddle.utils.unique_name.guard(), paddle_opt_ext.install(**release.LAUNCHED[run]):
        model, _ = release.build_launched()
        optimizer, params = unpickled(run)
        layers = [model.first, model.second, model.third]
        for layer, weight, bias in zip(layers, params[::2], params[1::2]):
            layer._parameters.update(weight=weight, bias=bias)  # a pickle made them plain tensors
        assert_trains_on(run, model, optimizer)
