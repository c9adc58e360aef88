"""split32 masters are int16, on which the device's collectives abort, as NCCL's would.

Four ranks load them by each of Paddle's ways to send a checkpoint. This file is also their script.
"""

import functools
import gc
import itertools
from pathlib import Path
from unittest import mock

import model as m
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
import second_device
import setups
from helpers import needs_paddle

METHODS = (
    "parallel_broadcast",
    "send_recv",
    "grouped_send_recv",
    "multi_group_broadcast",
    "broadcast",
)
SPLIT32 = m.VARIANTS["split32"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Returns what the ranks have written down as done, and their log."""
    folder = tmp_path_factory.mktemp("comm-methods")
    with open(folder / "log", "w") as log:
        options = {"ranks": 4, "timeout": 280, "stdout": log, "stderr": log}
        second_device.launch(__file__, cwd=folder, **options)
    return {file.name for file in folder.iterdir()}, (folder / "log").read_text()[-3000:]


@pytest.mark.ranks
@needs_paddle(3, 3)
@pytest.mark.timeout(300)
@pytest.mark.xdist_group("comm-methods")
@pytest.mark.parametrize("method", METHODS)
def test_int16_masters_load_by_every_comm_method(method, finished):
    done, log = finished
    assert {f"{method}-{rank}" for rank in range(4)} <= done, log


@functools.cache
def groups_for(method):
    if method == "parallel_broadcast":  # this rank's row and column of a square
        lines = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3], [0, 2], [1, 3])]
        return [*(line for line in lines if line.is_member()), None]
    if method == "multi_group_broadcast":  # Paddle needs groups that overlap
        return [dist.new_group(ranks) for ranks in ([0, 1], [0, 1, 2, 3])]
    return None


def save_slices():
    """Saves under V2, and returns the weights, and the masters as replicas have them."""
    run = setups.V2("adamw", SPLIT32)
    for step in range(2):
        run.step(step)
    dist.save_state_dict(run.optimizer.sharded_state_dict(m.sharded(run.model)), "flex")
    parts = []
    own = run.optimizer.sharded_state_dict(m.sharded(run.model))
    own = {key: each for key, each in own.items() if each.local_tensor.dtype == paddle.int16}
    slices = [(key, e.flattened_range.start, e.local_tensor.numpy()) for key, e in own.items()]
    dist.all_gather_object(parts, slices)
    masters = {}
    for key, _, values in sorted(itertools.chain(*parts), key=lambda part: part[:2]):
        masters[key] = np.concatenate([masters.get(key, values[:0]), values.ravel()])
    return run.weights(), masters


def load_whole(method, weights, masters):
    run = setups.Setup("adamw", SPLIT32, weights)
    entries = run.optimizer.sharded_state_dict(m.sharded(run.model))
    dist.load_state_dict(entries, "flex", comm_method=method, worker_groups=groups_for(method))
    loaded = run.optimizer.sharded_state_dict(m.sharded(run.model))
    for key, expected in masters.items():
        assert loaded[key].local_tensor.dtype == paddle.int16
        np.testing.assert_array_equal(loaded[key].local_tensor.numpy().ravel(), expected)


def load_a_released_folder(method):
    from checkpoint import test_releases

    load, options = dist.load_state_dict, {"comm_method": method}
    options["worker_groups"] = groups_for(method)
    with mock.patch.object(dist, "load_state_dict", lambda *a, **k: load(*a, **options | k)):
        test_releases.test_a_flex_folder_opens_whole("0.2.0/AdamWCustom-compact", True)
        test_releases.test_a_flex_folder_opens_whole("0.3.0/AdamWCustom-compact", False)


if __name__ == "__main__":
    gc.freeze()
    setups.start({"sharding_degree": 4})
    weights, masters = save_slices()
    # Taken for float16, some of these bits are NaNs, which must arrive unchanged.
    assert any(np.isnan(each.view("float16")).any() for each in masters.values())
    for method in METHODS:
        load_whole(method, weights, masters)
        load_a_released_folder(method)
        Path(f"{method}-{dist.get_rank()}").touch()
    dist.barrier()
