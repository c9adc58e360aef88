"""Unedited PaddleClas, PaddleDetection, PaddleSeg and PaddleScience, and PaddleOCR's Adam.

Every config trains for two epochs of four steps, with and without the launcher, and resumes from
the end of the first. Rates and decays are far larger than shipped ones, so that a wrong update
shows in those few losses.
"""

import functools
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import paddle
import pytest
from PIL import Image

pytestmark = pytest.mark.suites

HERE = Path(__file__).parent
LAUNCHER = [sys.executable, "-m", "paddle_opt_ext", "run", "--"]
STEPS_PER_EPOCH = 4
TOLERANCE = 2e-5


@dataclass(frozen=True)
class Suite:
    short_name: str
    optimizers: tuple
    resume_option: str

    def arguments(self, optimizer, resume_from):
        config = f"{self.short_name}_{optimizer}"
        arguments = ["-c", str(HERE / "configs" / f"{config}.yml")]
        if resume_from:
            output = f"../{optimizer}-{resume_from}/output"
            arguments += self.resume_option.format(output=output, config=config).split()
        return arguments


SUITES = {
    "paddleclas": Suite(
        "clas",
        ("momentum", "adamw", "adamwdl"),
        "-o Global.checkpoints={output}/VisionTransformer/epoch_1",
    ),
    "paddledetection": Suite("det", ("momentum", "adamw", "adamwdl"), "-r {output}/{config}/0"),
    "paddleocr": Suite("ocr", ("adam", "adam_scheduled_l2"), "-r {output}/epoch_1"),
    "paddlescience": Suite("sci", ("adam", "adamw"), "-r {output}/checkpoints/epoch_1"),
    "paddleseg": Suite("seg", ("momentum", "adamw"), "--resume_model {output}/iter_4"),
}

# A command's prefix, and the runs that it makes: each one's name, and the run that it resumes.
COMMANDS = [
    ([], {"stock": None, "stock_from_stock": "stock"}),
    (LAUNCHER, {"launched": None, "launched_from_stock": "stock"}),
    ([], {"stock_from_launched": "launched"}),
]

every_config = pytest.mark.parametrize(
    ("suite", "optimizer"),
    [(name, optimizer) for name, suite in SUITES.items() for optimizer in suite.optimizers],
)


def write_data(folder):
    """Noise with a square whose colour gives its class, labelled as ImageNet, COCO and VOC are."""
    folder.mkdir()
    random = np.random.default_rng(0)
    colours = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)]
    labels, images, boxes, masks = [], [], [], []
    for index in range(4 * STEPS_PER_EPOCH):
        name, label = f"{index}.png", index % len(colours)
        x, y = random.integers(0, 36, 2).tolist()
        pixels = random.integers(0, 200, (64, 64, 3), np.uint8)
        pixels[y : y + 28, x : x + 28] = colours[label]
        Image.fromarray(pixels).save(folder / name)
        mask = np.zeros((64, 64), np.uint8)
        mask[y : y + 28, x : x + 28] = 1 + label
        Image.fromarray(mask).save(folder / f"mask-{name}")
        masks.append(f"{name} mask-{name}\n")
        labels.append(f"{name} {label}\n")
        images.append({"id": index, "file_name": name, "width": 64, "height": 64})
        box = {"bbox": [x, y, 28, 28], "area": 28 * 28, "iscrowd": 0}
        boxes.append({"id": index, "image_id": index, "category_id": label, **box})
    categories = [{"id": label, "name": str(colour)} for label, colour in enumerate(colours)]
    (folder / "labels.txt").write_text("".join(labels))
    (folder / "masks.txt").write_text("".join(masks))
    (folder / "boxes.json").write_text(
        json.dumps({"images": images, "annotations": boxes, "categories": categories})
    )


def make_runs(suite, folder):
    write_data(folder / "data")
    threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    # Importing VisualDL, as PaddleClas does, writes to the home folder.
    environment = {**os.environ, **threads, "HOME": str(folder)}
    # Without cached bytecode, each start compiles Paddle and the suite anew.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    script = HERE / f"train_{suite.short_name}.py"
    for prefix, sources in COMMANDS:
        runs = {
            f"{optimizer}-{run}": suite.arguments(optimizer, source)
            for optimizer in suite.optimizers
            for run, source in sources.items()
        }
        command = [*prefix, sys.executable, HERE / "fork_runs.py", script, json.dumps(runs)]
        result = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    """Makes all of a suite's runs when a test first asks for one."""

    @functools.cache
    def folder_of(suite):
        folder = tmp_path_factory.mktemp(suite)
        make_runs(SUITES[suite], folder)
        return folder

    return folder_of


@pytest.fixture
def losses(folder_of, suite, optimizer):
    """A run's losses, after checking that it had our optimizer if launched, and only then."""

    def losses(run):
        folder = folder_of(suite) / f"{optimizer}-{run}"
        stderr = (folder / "stderr.txt").read_text()
        assert (folder / "exit_code.txt").read_text() == "0", stderr
        lines = [line for line in stderr.splitlines() if line.startswith("paddle_opt_ext:")]
        assert bool(lines) == run.startswith("launched"), stderr
        values = np.array(json.loads((folder / "losses.json").read_text()))
        assert len(values) == STEPS_PER_EPOCH * (1 if "from" in run else 2)
        assert np.isfinite(values).all()
        return values

    return losses


@every_config
def test_launcher_gives_stock_losses(losses):
    stock = losses("stock")
    # Both epochs see the same batches, so only the updates make their losses differ.
    first, second = stock.reshape(2, STEPS_PER_EPOCH)
    assert np.abs(second / first - 1).max() > 1000 * TOLERANCE
    np.testing.assert_allclose(losses("launched"), stock, rtol=TOLERANCE)


@every_config
@pytest.mark.parametrize("run", ["stock_from_launched", "launched_from_stock"])
def test_checkpoint_resumes_as_stock_does(losses, run):
    np.testing.assert_allclose(losses(run), losses("stock_from_stock"), rtol=TOLERANCE)


AVERAGES = {  # each suite's update, and where its last checkpoint has the averages
    "paddledetection": ("ModelEMA", "output/det_momentum/model_final.pdparams"),
    "paddleseg": ("update_ema_model", "output/iter_8/ema_model.pdparams"),
}


@pytest.mark.parametrize("suite", AVERAGES)
@pytest.mark.parametrize(
    ("run", "stocks"),
    [
        ("launched", "stock"),
        ("launched_from_stock", "stock_from_stock"),
        ("stock_from_launched", "stock_from_stock"),
    ],
)
def test_the_saved_averages_are_the_suites(folder_of, suite, run, stocks):
    name, checkpoint = AVERAGES[suite]
    folders = [folder_of(suite) / f"momentum-{each}" for each in (run, stocks)]
    stderr = (folders[0] / "stderr.txt").read_text()
    assert stderr.count(f"paddle_opt_ext: {name} runs fused") == run.startswith("launched"), stderr
    found, expected = (paddle.load(str(each / checkpoint), return_numpy=True) for each in folders)
    assert found.keys() == expected.keys()
    for key in found:
        np.testing.assert_allclose(found[key], expected[key], rtol=1e-6, atol=1e-6, err_msg=key)
