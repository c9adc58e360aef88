"""What version 0.1.0 offered and stored still works. tests/fixtures/write.py wrote the fixtures."""

import io
import pickle
import re
from pathlib import Path

import cases
import numpy as np
import paddle
import pytest
import reference
from fixtures import write
from helpers import CLASSES, needs_paddle, stored_state, tensor, to_default_place

import paddle_opt_ext

RELEASE = Path(__file__).parents[1] / "fixtures/0.1.0"
# What the functions of 0.1.0 took through **shared.
SHARED = {
    "masters": None,
    "learning_rate": 0.001,
    "beta1": 0.9,
    "beta2": 0.999,
    "weight_decay": 0.01,
    "maximize": False,
    "caution": False,
    "grad_clip": None,
    "skip_nonfinite": False,
    "backend": "auto",
}


def assert_goes_on(expected, optimizer, params):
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
    saved = paddle.load(str(RELEASE / f"{rule}.pdopt"), return_numpy=True)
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
    assert_goes_on(saved, optimizer, model.parameters())


@pytest.mark.parametrize("rule", CLASSES)
def test_a_state_dict_opens_whole(rule):
    model, optimizer = write.grouped_run(CLASSES[rule])
    saved = paddle.load(str(RELEASE / f"{rule}.pdopt"), return_numpy=True)
    model.set_state_dict(saved["weights"])
    optimizer.set_state_dict(saved["optimizer"])
    assert optimizer.get_lr() == 0.02
    assert_goes_on(saved, optimizer, model.parameters())


@needs_paddle(3, 3)
@pytest.mark.parametrize("rule", CLASSES)
def test_a_sharded_checkpoint_opens_whole(rule):
    (model, optimizer), folder = write.grouped_run(CLASSES[rule]), RELEASE / f"{rule}-sharded"
    expected = pickle.loads((folder / "expected.pickle").read_bytes())
    for param, state in zip(model.parameters(), expected["state"]):
        param.set_value(tensor(state["param"]))
    entries = optimizer.sharded_state_dict(write.sharded(model))
    paddle.distributed.load_state_dict(entries, str(folder))
    assert_goes_on(expected, optimizer, model.parameters())
    assert optimizer.get_lr() == 0.02


@needs_paddle(3, 3)
@pytest.mark.parametrize("name", [*CLASSES, "from_model", "quantized"])
@pytest.mark.parametrize("again", [False, True])
def test_a_pickled_optimizer_opens_whole(name, again):
    stored = pickle.loads((RELEASE / f"{name}.pickle").read_bytes())
    run = pickle.loads(stored["run"])
    optimizer, params = pickle.loads(pickle.dumps(run)) if again else run
    records = [key for key in optimizer.state_dict() if key.endswith("_record_0")]
    for param, key in zip(params, records):
        param.name = key.removesuffix("_record_0")  # which Paddle's pickles leave out
    to_default_place(params)
    assert_goes_on(stored, optimizer, params)
    if name == "from_model":
        assert re.search(r"q_proj.weight .* query +2", optimizer.partition_summary())


@needs_paddle(3, 3)
def test_a_new_pickle_names_no_inner_class():

    named = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            named.update([name] if module.startswith("paddle_opt_ext") else [])
            return super().find_class(module, name)

    for _, optimizer, params in write.runs_to_pickle():
        write.one_more(optimizer, params)
        Reader(io.BytesIO(pickle.dumps(optimizer))).load()
    assert {"AdamWMini", "QuantizedWeight"} <= named <= set(paddle_opt_ext.__all__)
