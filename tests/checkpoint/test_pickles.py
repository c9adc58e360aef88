"""A new pickle names only what is public, and all that an old one names is still found."""

import importlib
import pickle
import pickletools
from pathlib import Path

import numpy as np
import paddle
import pytest
from fixtures import write, write_0_3_0
from helpers import ALL_CLASSES, Net, needs_paddle, run_python, to_default_place, train

import paddle_opt_ext
from paddle_opt_ext.checkpoint.legacy.modules import NAMES_BY_MODULE

pytestmark = needs_paddle(3, 3)  # before, Paddle cannot pickle a parameter

FIXTURES = Path(__file__).parents[1] / "fixtures"


def our_names_in(value):
    """Returns the names from this package that the value's pickle holds."""
    opcodes = pickletools.genops(pickle.dumps(value, protocol=3))  # which spells each one out
    names = {argument.replace(" ", ".") for op, argument, _ in opcodes if op.name == "GLOBAL"}
    return {name for name in names if name.startswith("paddle_opt_ext")}


def public(*names):
    return {f"paddle_opt_ext.{name}" for name in names}


@pytest.mark.parametrize("cls", ALL_CLASSES.values())
def test_an_optimizers_pickle_names_only_its_class(cls):
    model = Net("bfloat16")
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    optimizer = cls(0.01, parameters=model.named_parameters(), grad_clip=clip)
    train(model, optimizer, [0])
    assert our_names_in(optimizer) == public(cls.__name__)


@pytest.mark.parametrize("run", [run for run in write_0_3_0.RUNS if "plain" not in run])
def test_no_option_brings_an_inner_name_into_a_pickle(run):
    with write_0_3_0.surroundings(run):
        model, optimizer = write_0_3_0.build(run)
        train(model, optimizer, [0])
        assert set() < our_names_in(optimizer) <= public(*paddle_opt_ext.__all__)


def test_the_other_pickles_name_only_what_is_public():
    model, optimizer, ema = write_0_3_0.build_averaged("bfloat16")
    train(model, optimizer, [0])
    ema.update()
    assert our_names_in(ema) == public("EMA", "AdamWCustom")
    others = [write_0_3_0.other_objects(), list(write.runs_to_pickle())]
    assert our_names_in(others) == public(
        *("GradScaler", "OptimizerLogger", "LoadReport", "StepReport", "install"),
        *("QuantizedWeight", "PerChannelInt8", "AdamWCustom", "AdamWMini", "Lamb"),
    )


@pytest.fixture(params=["as stored", "pickled again"])
def others(request):
    """What version 0.3.0 could pickle beside the usual runs, and two optimizers' next weights."""
    write_0_3_0.layerwise_class()
    pickles, expected = pickle.loads((FIXTURES / "0.3.0/others.pickle").read_bytes())
    found = {name: pickle.loads(data) for name, data in pickles.items()}
    if request.param == "pickled again":
        found = pickle.loads(pickle.dumps(found))
    return found, expected


def test_the_small_objects_of_a_release_open_whole(others, capsys):
    found, _ = others
    assert type(found["scaler"]) is paddle_opt_ext.GradScaler
    assert found["load report"] == paddle_opt_ext.LoadReport(missing=["a"])
    assert found["step report"] == paddle_opt_ext.StepReport(grad_norm=2.0)
    assert found["class"] is paddle.optimizer.AdamW
    np.testing.assert_array_equal(found["quantized"].dequantized().numpy(), np.ones((2, 2)))
    found["logger"].write({"step": 7, "grad_norm": 2.0, "skipped_steps": 0, "trust_ratios": None})
    assert capsys.readouterr().out == "step 7 - skipped 0 - gradient norm 2\n"


def test_the_codec_for_paddleformers_opens_whole(others):
    optimizer = others[0]["PaddleFormers' codec"]
    (weight,) = optimizer._paddle_opt_ext.inventory.config.quantized.values()
    assert weight.codec.config.weight_quantize_algo == "a8w8linear"
    assert callable(weight.codec.quantize)


@pytest.mark.parametrize("name", ["Lamb", "AdamWDL"])
def test_a_launched_optimizer_with_functions_goes_on(others, name):
    found, expected = others
    optimizer, params = found[name]
    to_default_place(params)
    for wanted, state in zip(expected[name], write_0_3_0.one_more(optimizer, params)):
        np.testing.assert_allclose(state["param"], wanted["param"], rtol=0, atol=1e-6)


def test_every_former_name_is_found():
    importlib.import_module("paddle_opt_ext.adam")
    for module, names in NAMES_BY_MODULE.items():
        found = vars(importlib.import_module(f"paddle_opt_ext.{module}"))
        for name in names.split():
            assert found[name] is getattr(paddle_opt_ext, name, found[name])


@pytest.mark.parametrize(
    ("file", "expected"),
    [("0.1.0/mini.pickle", "AdamWMini"), ("0.3.0/launcher-Lamb/optimizer.pickle", "Lamb")],
)
def test_an_old_pickle_opens_in_a_process_that_has_imported_nothing_of_ours(file, expected):
    code = """
        import pickle, sys, zlib  # Paddle 2.6 crashes if zlib comes after it
        assert "paddle_opt_ext" not in sys.modules
        stored = pickle.load(open(sys.argv[1], "rb"))
        optimizer, _ = pickle.loads(stored["run"]) if isinstance(stored, dict) else stored
        print(type(optimizer).__name__, optimizer.memory_summary()["moment1"] > 0)
    """
    assert run_python(code, FIXTURES / file, on_device=False).stdout.split() == [expected, "True"]
