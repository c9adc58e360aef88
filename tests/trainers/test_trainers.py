"""The real Trainers of PaddleFormers and PaddleNLP, through a save and a resume.

Pairs of ranks run on the simulated device. So does this process with SECOND_DEVICE=1, which
`make test-trainer` sets. With ALL_FORMATS=1, every form of checkpoint takes every pair of formats.
"""

import functools
import gc
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import second_device
import train_llama
from reference import RULES

HERE = Path(__file__).parent
ALL_FORMATS = bool(os.environ.get("ALL_FORMATS"))
pytestmark = [pytest.mark.paddleformers, pytest.mark.timeout(3600 if ALL_FORMATS else 900)]
on_device = pytest.mark.skipif(not second_device.IS_WANTED, reason="the CPU has no bfloat16 O2")

UNIFIED = {
    "save_checkpoint_format": "unified_checkpoint",
    "load_checkpoint_format": "unified_checkpoint",
}
FILES = {
    "save_checkpoint_format": "sharding_io",
    "load_checkpoint_format": "sharding_io",
    "save_to_hf": False,
}
FORMS = {
    "flex": {},
    "unified": UNIFIED,
    "unmerged": {**UNIFIED, "unified_checkpoint_config": "ignore_merge_optimizer"},
    "unsplit": {**UNIFIED, "split_param": False},
    "files": FILES,
    "shards": {**FILES, "load_sharded_model": True},
}
MOMENTS = ("float32", "bfloat16", "int8")
MASTERS = ("float32", "split32", "split24", "stochastic")


def in_formats(form, *usual):
    """Returns runs in bfloat16, by name. `usual` are the "class-moments-masters" that CI takes."""
    names = list(usual)
    if ALL_FORMATS:
        names += map("-".join, itertools.product(["AdamWCustom"], MOMENTS, MASTERS))
    runs = {}
    for name in names:
        optimizer, moments, masters = name.split("-")
        options = {"moment_format": moments, "master_format": masters}
        run = {"optimizer": optimizer, "dtype": "bfloat16", "options": options}
        runs[f"{form}-{name}"] = {**run, **FORMS[form]}
    return runs


ONE_RANK = {
    **in_formats("flex", "AdamWCustom-int8-stochastic"),
    **in_formats("unified", "AdamWMini-int8-split24", "AdamWCustom-bfloat16-split32"),
    **in_formats("files", "AdamWCustom-bfloat16-split24"),
}
FLEX = {
    "flex-AdamWCustom": {"optimizer": "AdamWCustom"},
    "flex-AdamWMini": {"optimizer": "AdamWMini"},
    "flex-factored": {"optimizer": "AdamWMini", "options": {"partition": "factored"}},
    "flex-Lamb": {"optimizer": "Lamb"},
    "flex-offloaded": {
        "optimizer": "AdamWCustom",
        "dtype": "bfloat16",
        "tensorwise_offload_optimizer": True,
    },
    **in_formats(
        "flex", "AdamWCustom-bfloat16-split32", "AdamWMini-int8-split24", "Lamb-int8-float32"
    ),
}
OVERRIDING = {"optimizer": "AdamWMini", "dtype": "bfloat16", "overrides": True}
SPLIT = {
    **FLEX,
    **in_formats("unmerged", "AdamWMini-float32-float32", "AdamWCustom-int8-stochastic"),
    **in_formats("shards", "AdamWMini-int8-split32", "AdamWCustom-float32-float32"),
    "stock": {},
    "overriding": OVERRIDING,
}
OVERRIDING_COMPACT = {**OVERRIDING, "options": {"master_format": "split24"}}
MUON = {"muon": {"optim": "muon"}}
UNSPLIT = {
    **in_formats("unsplit", "AdamWMini-float32-float32", "AdamWCustom-int8-split24"),
}


ACCUMULATING = {"dtype": "bfloat16", "gradient_accumulation_steps": 4, "dataloader_shuffle": False}


def with_gradients(grad_format, **arguments):
    options = {"grad_format": grad_format}
    return {"optimizer": "AdamWCustom", "options": options, **ACCUMULATING, **arguments}


def in_both_grad_formats(name, **arguments):
    return {f"{name}-{each}": with_gradients(each, **arguments) for each in ("float32", "bfloat16")}


SWITCHED = {
    f"V2-{saved}-then-{loaded}": with_gradients(loaded, resume=f"V2-{saved}")
    for saved, loaded in [
        ("bfloat16", "bfloat16"),
        ("bfloat16", "float32"),
        ("float32", "bfloat16"),
    ]
}


def resumed(runs):
    return {f"resumed-{name}": {**run, "resume": name} for name, run in runs.items()}


# By name: the launcher's options, or None without it, and the runs of one pair of processes.
# The first run in a process decides on the kind of sharding.
COMMANDS = {
    "first": (
        None,
        {
            **SPLIT,
            **in_both_grad_formats("V2"),
            "merged": {"optimizer": "Lamb", **UNIFIED},
            "compact": OVERRIDING_COMPACT,
        },
    ),
    "second": (
        None,
        {
            **resumed(SPLIT),
            **SWITCHED,
            **resumed({"compact": OVERRIDING_COMPACT}),
            "remedied": {**OVERRIDING_COMPACT, "overrides": False, "resume": "compact"},
            "from-stock": {"optimizer": "AdamWCustom", "resume": "stock"},
            "launched-then-stock": {"resume": "launched"},
        },
    ),
    "launched": (
        [],
        {"launched": {}, "stock-then-launched": {"resume": "stock"}, **MUON, **resumed(MUON)},
    ),
    "mini": (
        ["--mini", "--moment-format", "int8", "--grad-format", "bfloat16"],
        {"mini": {}, "resumed-mini": {"resume": "mini"}, "mini-bfloat16": ACCUMULATING},
    ),
    "unsplit": (
        [],
        {**UNSPLIT, **resumed(UNSPLIT), **in_both_grad_formats("V1", split_param=False)},
    ),
    "replicas": (None, in_both_grad_formats("replicas", sharding="", sharding_parallel_size=-1)),
}
NEEDS = {"second": ["first", "launched"], "launched": ["first"]}


def start_two_ranks(runs, launcher_options, folder, log):
    code = "import second_device, sys; second_device.launch(*sys.argv[1:], timeout=800)"
    command = [
        sys.executable,
        "-c",
        code,
        HERE / "train_llama.py",
        "paddleformers",
        json.dumps(runs),
    ]
    if launcher_options is not None:
        command = [sys.executable, "-m", "paddle_opt_ext", "run", *launcher_options, "--", *command]
    path = [HERE.parent / "support", HERE.parents[1] / "examples", os.environ.get("PYTHONPATH")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, filter(None, path)))}
    subprocess.run(command, cwd=folder, env=environment, stdout=log, stderr=log)


@pytest.fixture(autouse=True)
def quick_collections():
    """Paddle's checkpoints collect garbage often, and would walk all of PaddleFormers each time."""
    gc.freeze()
    yield
    gc.unfreeze()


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
        with open(folder / f"{command}.log", "w") as log:
            start_two_ranks(runs, options, folder, log)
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


def assert_has_trained(result, run):
    assert result["dtypes"] == [run.get("dtype", "float32")]
    assert result["losses"][-1] < result["losses"][0] - 0.01


def train_and_resume(package, folder, **run):
    unbroken = train_llama.train(package, folder / "a", **run)
    assert_has_trained(unbroken, run)
    assert_ends_alike(train_llama.train(package, folder / "b", str(folder / "a"), **run), unbroken)
    return unbroken


@on_device
@pytest.mark.parametrize("name", ONE_RANK)
def test_it_trains_and_resumes_on_one_rank(name, tmp_path):
    train_and_resume("paddleformers", tmp_path, **ONE_RANK[name])


OTHER_RULES = [
    rule for name, rule in RULES.items() if name not in ("adamw", "mini", "lamb", "muon")
]


@pytest.mark.parametrize("form", ["flex", "unified", *["files"] * ALL_FORMATS])
@pytest.mark.parametrize("rule", OTHER_RULES, ids=lambda rule: rule.title)
def test_every_other_rule_trains_and_resumes(rule, form, tmp_path):
    options = {**rule.chosen_by, **({"weight_decay": 1e-4} if rule.decay_is_coupled else {})}
    run = {"optimizer": rule.class_name, "options": options, **FORMS[form]}
    if rule.class_name in ("RMSProp", "SGD") and form == "unified":
        with pytest.raises(ValueError, match="cannot resume"):
            train_llama.make_trainer("paddleformers", tmp_path, **run)
        return
    unbroken = train_llama.train("paddleformers", tmp_path / "a", **run)
    assert_has_trained(unbroken, run)
    resumed = train_llama.train("paddleformers", tmp_path / "b", str(tmp_path / "a"), **run)
    # The factored moment goes through a unified checkpoint as v, and comes back by its means.
    assert_ends_alike(resumed, unbroken, atol=1e-6 * (rule.has_blocks and form == "unified"))


def test_the_trainers_decay_is_not_taken_for_a_term_in_the_gradient(tmp_path):
    with pytest.raises(ValueError, match="pass the weight_decay that you mean"):
        train_llama.make_trainer("paddleformers", tmp_path, "Adam")


@pytest.mark.parametrize("name", [*SPLIT, *UNSPLIT])
def test_it_trains_and_resumes_on_two_ranks(name, result_of):
    unbroken = result_of(name)
    assert ("DygraphShardingOptimizerV2" in unbroken["wrappers"]) == (name in SPLIT)
    assert_has_trained(unbroken, {**SPLIT, **UNSPLIT}[name])
    assert_ends_alike(result_of(f"resumed-{name}"), unbroken)


@on_device
@pytest.mark.parametrize("name", FLEX)
def test_a_checkpoint_of_two_ranks_resumes_on_one(name, result_of, folder, tmp_path):
    """The gradient of a bfloat16 weight is rounded on each rank, before the ranks add it up."""
    run = FLEX[name]
    unbroken = result_of(name)
    alone = train_llama.train("paddleformers", tmp_path, str(folder / name), **run)
    assert_ends_alike(alone, unbroken, atol=2**-7 if "dtype" in run else 1e-5)


@on_device
def test_half_of_a_unified_checkpoint_is_refused(result_of, folder, tmp_path):
    """On one rank, PaddleFormers reads only the first of the two ranks' files."""
    name = "unsplit-AdamWMini-float32-float32"
    result_of(name)
    with pytest.raises(ValueError, match="is missing"):
        train_llama.train("paddleformers", tmp_path, str(folder / name), **UNSPLIT[name])


@pytest.mark.parametrize(
    "name", ["from-stock", "launched", "launched-then-stock", "stock-then-launched"]
)
def test_it_ends_where_stock_does(name, result_of):
    assert_ends_alike(result_of(name), result_of("stock"), atol=1e-5)


def assert_bfloat16_gradients_train_alike(narrow, wide):
    assert (narrow["gradients"], wide["gradients"]) == (["bfloat16"], ["float32"])
    assert narrow["losses"] == pytest.approx(wide["losses"], rel=0.01)
    assert narrow["losses"][-1] < narrow["losses"][0] - 1


@pytest.mark.parametrize("name", ["V2", "V1", *["replicas"] * ALL_FORMATS])
def test_bfloat16_gradients_on_two_ranks(name, result_of):
    narrow = result_of(f"{name}-bfloat16")
    assert ("DygraphShardingOptimizerV2" in narrow["wrappers"]) == (name == "V2")
    assert_bfloat16_gradients_train_alike(narrow, result_of(f"{name}-float32"))


@pytest.mark.skipif(not ALL_FORMATS, reason="each starts two more ranks")
@pytest.mark.parametrize("kind", ["tensor", "pipeline"])
def test_bfloat16_gradients_with_the_model_in_parts(kind, tmp_path):
    assert second_device.launch(HERE / "train_in_parts.py", kind, cwd=tmp_path, timeout=800) == [
        0,
        0,
    ]


@on_device
def test_bfloat16_gradients_on_one_rank(tmp_path):
    narrow, wide = (
        train_llama.train("paddleformers", tmp_path / each, **with_gradients(each))
        for each in ("bfloat16", "float32")
    )
    assert_bfloat16_gradients_train_alike(narrow, wide)


@pytest.mark.parametrize("name", SWITCHED)
def test_a_run_resumes_with_bfloat16_gradients_on_or_off(name, result_of):
    found, unbroken = result_of(name), result_of(SWITCHED[name]["resume"])
    assert found["gradients"] == [SWITCHED[name]["options"]["grad_format"]]
    assert found["losses"][-3:] == pytest.approx(unbroken["losses"][-3:], rel=0.01)
    if found["gradients"] == unbroken["gradients"]:
        assert_ends_alike(found, unbroken)


def test_the_launcher_keeps_gradients_in_bfloat16(result_of):
    found = result_of("mini-bfloat16")
    assert found["gradients"] == ["bfloat16"] and found["losses"][-1] < found["losses"][0] - 1


def test_a_unified_checkpoint_that_would_mix_up_slices_is_refused(result_of, folder):
    with pytest.raises(AssertionError, match="Unsupported: with split_param"):
        result_of("merged")
    assert not (folder / "merged/checkpoint-3").exists()


def test_a_resume_that_would_skip_the_weights_is_refused(result_of):
    """Under V2 the Trainer makes bfloat16 weights from the masters, unless it is told not to."""
    with pytest.raises(AssertionError, match="Unsupported: this Trainer has not loaded"):
        result_of("resumed-compact")
    assert result_of("remedied")["losses"][-3] == result_of("compact")["losses"][-3]


def test_the_launcher_replaces_the_optimizer_on_each_rank(result_of):
    assert result_of("launched")["log"].count("paddle_opt_ext: AdamW runs as AdamWCustom") == 4
    assert result_of("mini")["log"].count("paddle_opt_ext: AdamW runs as AdamWMini") == 6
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
    train_and_resume(package, tmp_path, optimizer=optimizer, **arguments)
    assert bool([*tmp_path.glob("a/checkpoint-3/optimizer*.safetensors")]) == bool(arguments)


def test_muon_trains_and_resumes(result_of, tmp_path):
    assert "DygraphShardingOptimizerV2" in result_of("muon")["wrappers"]
    assert_ends_alike(result_of("resumed-muon"), result_of("muon"))
    for unbroken in (
        train_and_resume("paddleformers", tmp_path, optimizer="Muon"),
        result_of("muon"),
    ):
        assert unbroken["wrappers"][-1] == "Muon"
        assert unbroken["losses"][-1] < unbroken["losses"][0] - 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fuse_optimizer_states": True}, "one fused buffer"),
        (
            {"zcc_save_ema_coef": 0.9, "options": {"master_format": "split24"}},
            "use master_format='float32'",
        ),
        ({"options": {"amsgrad": True}, **UNIFIED}, "no place for the third moment"),
    ],
)
def test_what_would_fail_at_a_save_is_refused_at_the_start(arguments, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train_llama.make_trainer("paddleformers", tmp_path, "AdamWCustom", **arguments)
