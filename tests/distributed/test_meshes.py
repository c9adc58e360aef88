"""DistTensors on two real gloo ranks, against one process."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import paddle
import pytest
import ranks
from helpers import CLASSES, needs_paddle, parameter, step_with
from mesh_suites import FOR_MUON, SCENARIOS

from paddle_opt_ext import AdamWCustom, Lamb

HERE = Path(__file__).parent

pytestmark = [pytest.mark.ranks, needs_paddle(3, 3), pytest.mark.xdist_group("ranks")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Runs all scenarios at once, since starting two ranks takes most of the time."""
    folder = tmp_path_factory.mktemp("meshes")
    with open(folder / "log", "w") as log:
        ranks.launch(HERE / "run_meshes.py", folder, stdout=log, stderr=log, cwd=folder)
    return folder


RUNS = [f"{name}-{rule}" for name in SCENARIOS for rule in CLASSES]


@pytest.mark.parametrize("scenario", [*RUNS, *(f"{name}-muon" for name in FOR_MUON)])
def test_matches_one_process(scenario, folder):
    for rank in range(2):
        file = folder / f"rank{rank}.json"
        verdict = json.loads(file.read_text()).get(scenario) if file.exists() else None
        if verdict != "passed":
            pytest.fail(verdict or (folder / "log").read_text()[-3000:], pytrace=False)


def load_shards(optimizer, names, params, path, **options):
    model = {
        n: paddle.distributed.ShardedWeight(n, p, tuple(p.shape), tuple(p.shape), (0,) * p.ndim)
        for n, p in zip(names, params)
    }
    paddle.distributed.load_state_dict(optimizer.sharded_state_dict(model, **options), str(path))


@pytest.mark.parametrize("cls", CLASSES.values(), ids=CLASSES)
def test_a_checkpoint_of_two_ranks_resumes_on_one(cls, folder):
    s = importlib.import_module("run_meshes")
    tensors = s.TENSORS
    params = [parameter(param.numpy()) for param in s.alone(cls, [0, 1], tensors)[0]]
    optimizer = s.optimizer_for(cls, params)
    load_shards(optimizer, tensors, params, folder / f"mesh-{cls.__name__}")
    step_with(optimizer, params, s.draw(2, tensors))
    s.assert_close(params, s.alone(cls, range(3), tensors)[0])


def test_shards_of_another_rule_are_refused_before_the_next_step(folder):
    s = importlib.import_module("run_meshes")
    params, optimizer = s.alone(AdamWCustom, [])
    load_shards(optimizer, s.TENSORS, params, folder / f"mesh-{Lamb.__name__}")
    with pytest.raises(ValueError, match="expected rule AdamWCustom, found Lamb"):
        step_with(optimizer, params, s.draw(0))


def test_shards_of_stock_adamw_keep_their_step_count(tmp_path):
    param = parameter([1.0, 2.0])
    stock, param.grad = paddle.optimizer.AdamW(parameters=[param]), paddle.ones([2])
    for _ in range(3):
        stock.step()
    model = {"w": paddle.distributed.ShardedWeight("w", param, (2,), (2,), (0,))}
    paddle.distributed.save_state_dict(stock.sharded_state_dict(model), str(tmp_path))
    load_shards(
        optimizer := AdamWCustom(parameters=[param]), ["w"], [param], tmp_path, stock_keys=True
    )
    assert optimizer.state_dict()[f"{param.name}_step_0"].item() == 3


def test_the_align_mode_example_shows_the_problem_and_the_fix(tmp_path):
    script = HERE.parents[1] / "examples/align_mode.py"
    done = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, timeout=250, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr[-3000:]
    lines = dict(line.split(": ") for line in done.stdout.splitlines() if "patched" in line)
    assert lines["unpatched rank 0"] != lines["unpatched rank 1"]
    assert lines["patched   rank 0"] == lines["patched   rank 1"] == "norm 5.0, weights 0.899 0.899"
