"""The real Trainers of PaddleFormers and PaddleNLP, through a save and a resume."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import train_llama

HERE = Path(__file__).parent
pytestmark = [pytest.mark.paddleformers, pytest.mark.timeout(600)]

FORMATS = {
    "float32": {},
    "compact": {
        "dtype": "bfloat16",
        "options": {"moment_format": "int8", "master_format": "split24"},
    },
}
SHARDED = {
    f"{cls}-{name}": {"optimizer": cls, **FORMATS[name]}
    for cls in ("AdamWCustom", "AdamWMini", "Lamb")
    for name in FORMATS
}
SHARDED |= {"masters": {"optimizer": "AdamWCustom", "dtype": "bfloat16"}, "stock": {}}
UNIFIED = {
    "save_checkpoint_format": "unified_checkpoint",
    "load_checkpoint_format": "unified_checkpoint",
}
FILES = {
    "save_checkpoint_format": "sharding_io",
    "load_checkpoint_format": "sharding_io",
    "load_sharded_model": True,
    "save_to_hf": False,
}
OTHER_FORMS = {
    "unmerged": {
        "optimizer": "AdamWMini",
        "dtype": "bfloat16",
        **UNIFIED,
        "unified_checkpoint_config": "ignore_merge_optimizer",
    },
    "files": {"optimizer": "AdamWMini", **FILES},
}
# The first run in a process decides on the kind of sharding.
WHOLE = {
    "muon": {"optim": "muon"},
    "unsplit": {"optimizer": "AdamWMini", **UNIFIED, "split_param": False},
}


def resumed(runs):
    return {f"resumed-{name}": {**run, "resume": name} for name, run in runs.items()}


# By name: the launcher's options, or None without it, and the runs of one pair of processes.
COMMANDS = {
    "first": (None, {**SHARDED, **OTHER_FORMS, "merged": {"optimizer": "Lamb", **UNIFIED}}),
    "second": (
        None,
        {
            **resumed(SHARDED),
            **resumed(OTHER_FORMS),
            "from-stock": {"optimizer": "AdamWCustom", "resume": "stock"},
            "launched-then-stock": {"resume": "launched"},
        },
    ),
    "launched": (
        [],
        {
            "launched": {},
            "stock-then-launched": {"resume": "stock"},
        },
    ),
    "mini": (
        ["--mini", "--moment-format", "int8"],
        {"mini": {}, "resumed-mini": {"resume": "mini"}},
    ),
    "whole": ([], {**WHOLE, **resumed(WHOLE)}),
}
NEEDS = {"second": ["first", "launched"], "launched": ["first"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("two-ranks")


@pytest.fixture(scope="module")
def result_of(folder):
    @functools.cache
    def start(command):
        for earlier in NEEDS.get(command, ()):
            start(earlier)
        options, runs = COMMANDS[command]
        prefix = (
            []
            if options is None
            else [sys.executable, "-m", "paddle_opt_ext", "run", *options, "--"]
        )
        code = "import sys; sys.path[0] = sys.argv[1]; import ranks; ranks.launch(*sys.argv[2:])"
        words = [
            HERE.parents[1] / "examples",
            HERE / "train_llama.py",
            "paddleformers",
            json.dumps(runs),
        ]
        with open(folder / f"{command}.log", "w") as log:
            subprocess.run(
                [*prefix, sys.executable, "-c", code, *words], cwd=folder, stdout=log, stderr=log
            )
        return (folder / f"{command}.log").read_text()

    def result_of(name):
        log = start(next(command for command in COMMANDS if name in COMMANDS[command][1]))
        files = [folder / f"{name}.{rank}.json" for rank in range(2)]
        found = [json.loads(file.read_text()) for file in files if file.exists()]
        errors = [each["error"] for each in found if "error" in each]
        assert len(found) == 2 and not errors, [*errors, log[-3000:]][0]
        assert found[0]["weights"] == found[1]["weights"]
        return {**found[0], "log": log}

    return result_of


def assert_ends_alike(found, expected, atol=0.0):
    for name, weight in expected["weights"].items():
        np.testing.assert_allclose(found["weights"][name], weight, rtol=0, atol=atol, err_msg=name)
    assert found["losses"][-3:] == pytest.approx(expected["losses"][-3:], abs=atol)


@pytest.mark.parametrize("name", [*SHARDED, *OTHER_FORMS, "unsplit"])
def test_it_trains_and_resumes_on_two_ranks(name, result_of):
    unbroken = result_of(name)
    assert ("DygraphShardingOptimizerV2" in unbroken["wrappers"]) == (name != "unsplit")
    assert unbroken["losses"][-1] < unbroken["losses"][0] - 0.01
    assert_ends_alike(result_of(f"resumed-{name}"), unbroken)


@pytest.mark.parametrize("name", list(SHARDED)[:-1])
def test_it_resumes_on_one_rank(name, result_of, folder, tmp_path):
    """One process rounds a bfloat16 model's gradients, which two keep in main_grad."""
    unbroken = result_of(name)
    alone = train_llama.train("paddleformers", tmp_path, str(folder / name), **SHARDED[name])
    assert_ends_alike(alone, unbroken, atol=2**-7 if "dtype" in SHARDED[name] else 1e-5)


@pytest.mark.parametrize(
    "name", ["from-stock", "launched", "launched-then-stock", "stock-then-launched"]
)
def test_it_ends_where_stock_does(name, result_of):
    assert_ends_alike(result_of(name), result_of("stock"), atol=1e-5)


def test_a_unified_checkpoint_that_would_mix_up_slices_is_refused(result_of, folder):
    with pytest.raises(AssertionError, match="ValueError: with split_param"):
        result_of("merged")
    assert not (folder / "merged/checkpoint-3").exists()


def test_the_launcher_replaces_the_optimizer_on_each_rank(result_of):
    assert result_of("launched")["log"].count("paddle_opt_ext: AdamW runs as AdamWCustom") == 4
    assert result_of("mini")["log"].count("paddle_opt_ext: AdamW runs as AdamWMini") == 4
    assert "to stock Paddle" not in result_of("launched")["log"]
    assert result_of("mini")["losses"][-1] < result_of("mini")["losses"][0] - 1
    assert_ends_alike(result_of("resumed-mini"), result_of("mini"))


@pytest.mark.parametrize(
    ("package", "arguments"),
    [("paddleformers", UNIFIED), ("paddlenlp", {"unified_checkpoint": True}), ("paddlenlp", {})],
    ids=["paddleformers-unified", "paddlenlp-unified", "paddlenlp-files"],
)
@pytest.mark.parametrize("optimizer", ["AdamWCustom", "AdamWMini", "Lamb"])
def test_other_checkpoints_resume_in_one_process(package, arguments, optimizer, tmp_path):
    unbroken = train_llama.train(package, tmp_path / "a", optimizer=optimizer, **arguments)
    assert bool([*tmp_path.glob("a/checkpoint-3/optimizer*.safetensors")]) == bool(arguments)
    assert_ends_alike(
        train_llama.train(
            package, tmp_path / "b", str(tmp_path / "a"), optimizer=optimizer, **arguments
        ),
        unbroken,
    )


def test_a_unified_checkpoint_carries_compact_state_as_float32(tmp_path):
    arguments = {**SHARDED["AdamWMini-compact"], **UNIFIED}
    unbroken = train_llama.train("paddleformers", tmp_path / "a", **arguments)
    assert_ends_alike(
        train_llama.train("paddleformers", tmp_path / "b", str(tmp_path / "a"), **arguments),
        unbroken,
    )


def test_muon_trains_and_resumes(result_of, tmp_path):
    unbroken = train_llama.train("paddleformers", tmp_path / "a", optimizer="Muon")
    again = train_llama.train(
        "paddleformers", tmp_path / "b", str(tmp_path / "a"), optimizer="Muon"
    )
    for first, second in [(unbroken, again), (result_of("muon"), result_of("resumed-muon"))]:
        assert first["wrappers"][-1] == "Muon" and first["losses"][-1] < first["losses"][0] - 1
        assert_ends_alike(second, first)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fuse_optimizer_states": True}, "one fused buffer"),
        ({"zcc_save_ema_coef": 0.9, **FORMATS["compact"]}, "use master_format='float32'"),
        ({"options": {"amsgrad": True}, **UNIFIED}, "no place for the third moment"),
    ],
)
def test_what_would_fail_at_a_save_is_refused_at_the_start(arguments, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train_llama.make_trainer("paddleformers", tmp_path, "AdamWCustom", **arguments)
