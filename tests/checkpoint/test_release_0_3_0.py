"""What version 0.3.0 stored still opens. fixtures/write_0_3_0.py wrote the fixtures."""

import pickle
from pathlib import Path

import cases
import numpy as np
import paddle
import pytest
import reference
from fixtures import write
from fixtures import write_0_3_0 as release
from helpers import needs_paddle, to_default_place

FOLDER = Path(__file__).parents[1] / "fixtures/0.3.0"
every_run = pytest.mark.parametrize("run", release.RUNS)
every_average = pytest.mark.parametrize("dtype", release.EMA_DTYPES)


def loaded(run, file):
    return paddle.load(str(FOLDER / run / file), return_numpy=True)


def with_saved_weights(run):
    model, optimizer = release.build(run)
    model.set_state_dict(loaded(run, "model.pdparams"))
    return model, optimizer


def assert_goes_on(run, optimizer, params):
    """The state has the stored bits, and the next step is the release's, up to rounding."""
    expected = pickle.loads((FOLDER / run / "expected.pickle").read_bytes())
    cases.assert_same_bits(expected["state"], release.state_of(optimizer, params))
    for wanted, found in zip(expected["next"], release.one_more(optimizer, params)):
        assert wanted.keys() == found.keys()
        assert wanted.get("step") == found.get("step")
        weights = [reference.decode_weight(s["param"], s.get("master")) for s in (wanted, found)]
        if wanted["param"].dtype == np.uint16 and "master" not in wanted:
            assert np.sum(weights[0] != weights[1]) <= 1  # a stochastic rounding may tip over
        else:
            np.testing.assert_allclose(*weights, rtol=2**-15, atol=1e-6)


@every_run
def test_a_state_dict_opens_whole(run):
    with release.surroundings(run):
        model, optimizer = with_saved_weights(run)
        optimizer.set_state_dict(loaded(run, "state.pdopt"))
        assert_goes_on(run, optimizer, model.parameters())


@needs_paddle(3, 3)
@every_run
@pytest.mark.parametrize("with_saved_at", [False, True])
def test_a_flex_folder_opens_whole(run, with_saved_at):
    folder = FOLDER / run / "flex"
    with release.surroundings(run):
        model, optimizer = with_saved_weights(run)
        keywords = {"saved_at": folder} if with_saved_at else {}
        entries = optimizer.sharded_state_dict(write.sharded(model), **keywords)
        paddle.distributed.load_state_dict(entries, str(folder))
        assert_goes_on(run, optimizer, model.parameters())


@needs_paddle(3, 3)
@pytest.mark.parametrize("run", ["AdamWCustom-plain", "Muon-plain"])
@pytest.mark.parametrize("with_saved_at", [False, True])
def test_a_flex_folder_with_stock_keys_opens_whole(run, with_saved_at):
    model, optimizer = with_saved_weights(run)
    folder = FOLDER / run / "stock_keys"
    keywords = {"saved_at": folder} if with_saved_at else {"stock_keys": True}
    entries = optimizer.sharded_state_dict(write.sharded(model), **keywords)
    paddle.distributed.load_state_dict(entries, str(folder))
    expected = pickle.loads((FOLDER / run / "expected.pickle").read_bytes())
    for wanted, found in zip(expected["state"], release.state_of(optimizer, model.parameters())):
        if "moment2" not in wanted:  # Muon's matrices have no power of β that tells their count
            del wanted["step"], found["step"]
        cases.assert_same_bits([wanted], [found])


@needs_paddle(3, 3)
@every_run
@pytest.mark.parametrize("again", [False, True])
def test_a_pickled_optimizer_opens_whole(run, again):
    """It needs no launcher to open."""
    optimizer, params = pickle.loads((FOLDER / run / "optimizer.pickle").read_bytes())
    if again:
        optimizer, params = pickle.loads(pickle.dumps((optimizer, params)))
    to_default_place(params)
    assert_goes_on(run, optimizer, params)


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
        wanted = release.EMA_DECAY * average + (1 - release.EMA_DECAY) * weights[key]
        np.testing.assert_allclose(state["averages"][key].numpy(), wanted, rtol=1e-6, atol=1e-8)


@every_average
def test_the_state_of_an_average_opens_whole(dtype):
    run = f"EMA-{dtype}"
    model, optimizer, ema = release.build_averaged(dtype)
    model.set_state_dict(loaded(run, "model.pdparams"))
    optimizer.set_state_dict(loaded(run, "state.pdopt"))
    ema.set_state_dict(paddle.load(str(FOLDER / run / "ema.pdparams")))
    assert_averages_on(run, ema)


@needs_paddle(3, 3)
@every_average
def test_a_pickled_average_opens_whole(dtype):
    run = f"EMA-{dtype}"
    ema, _, _ = pickle.loads((FOLDER / run / "ema.pickle").read_bytes())
    assert_averages_on(run, ema)
