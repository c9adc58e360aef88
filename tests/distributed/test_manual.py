"""The fleet example of docs/distributed.md, on two ranks of the simulated device."""

import re
from pathlib import Path

import paddle
import pytest
import second_device
from helpers import needs_paddle

PAGE = Path(__file__).parents[2] / "docs/distributed.md"
pytestmark = [pytest.mark.ranks, needs_paddle(3, 3)]


def test_the_fleet_example_trains_and_resumes(tmp_path):
    (example,) = re.findall(r"```py\n(.*?)```", PAGE.read_text("utf-8"), re.S)
    (tmp_path / "train.py").write_text(example + "assert loss < 0.1, loss\n")
    for _ in range(2):
        assert second_device.launch("train.py", cwd=tmp_path) == [0, 0]

    steps = {"0.weight.step_0": paddle.zeros([1], "int64")}
    paddle.distributed.load_state_dict(steps, str(tmp_path / "checkpoint/optimizer"))
    assert steps["0.weight.step_0"].item() == 100
