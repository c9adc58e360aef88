"""The real Trainer under another package's name, as PaddleFleet has a copy of it."""

import gc
import importlib
import importlib.util
import shutil
import sys
from pathlib import Path

import paddle
import pytest
import train_llama
from helpers import Net, assert_same_weights, step_with, wrap
from test_trainers import UNIFIED

from paddle_opt_ext import AdamWCustom, AdamWMini, install, use_in_trainer
from paddle_opt_ext.optimizers.base import core_of

pytestmark = pytest.mark.paddleformers
COPY = "renamedformers"


@pytest.fixture(scope="module", autouse=True)
def renamed_copy(tmp_path_factory):
    original = Path(importlib.util.find_spec("paddleformers").origin).parent
    folder = tmp_path_factory.mktemp("copy")
    shutil.copytree(original, folder / COPY, ignore=shutil.ignore_patterns("__pycache__"))
    for file in folder.rglob("*.py"):
        file.write_bytes(file.read_bytes().replace(b"paddleformers", COPY.encode()))
    sys.path.insert(0, str(folder))
    importlib.import_module(f"{COPY}.trainer.trainer")
    gc.freeze()  # Paddle's checkpoints collect garbage often
    yield
    gc.unfreeze()
    sys.path.remove(str(folder))


def ready_made(trainer):
    trainer.create_scheduler(6)
    trainer.optimizer = AdamWMini.from_model(trainer.model, learning_rate=trainer.lr_scheduler)


WAYS = {
    "use_in_trainer": lambda trainer: use_in_trainer(trainer, AdamWMini),
    "ready-made": ready_made,
    "launcher": lambda trainer: None,
}


@pytest.mark.parametrize("way", WAYS)
def test_it_resumes_from_a_unified_checkpoint(way, tmp_path):
    def run(name, resume=None):
        trainer = train_llama.make_trainer(COPY, tmp_path / name, seed=bool(resume), **UNIFIED)
        WAYS[way](trainer)
        with install(mini=True) if way == "launcher" else paddle.utils.unique_name.guard():
            trainer.train(resume_from_checkpoint=resume)
        assert core_of(trainer.optimizer).inventory.algorithm.name == "AdamWMini"
        return trainer

    unbroken, resumed = run("a"), run("b", str(tmp_path / "a/checkpoint-3"))
    assert [*tmp_path.glob("a/checkpoint-3/optimizer*.safetensors")]
    assert unbroken.losses[-1] < unbroken.losses[0] - 0.5
    assert_same_weights(resumed.model, unbroken.model)


def test_a_users_callback_and_subclass_get_our_own_format(tmp_path):
    trainers, found = importlib.import_module(f"{COPY}.trainer"), []

    class Own(trainers.Trainer):
        def _save_checkpoint(self, *arguments, **keywords):
            found.append(self.optimizer.state_dict())

    class Callback(trainers.TrainerCallback):
        def on_train_end(self, *arguments, **keywords):
            found.append(trainer.optimizer.state_dict())

    trainer = train_llama.make_trainer(COPY, tmp_path, "AdamWCustom", **UNIFIED)
    trainer.__class__ = Own
    trainer.add_callback(Callback())
    trainer.train()
    assert len(found) >= 2 and all("format_version" in state for state in found)


@pytest.mark.parametrize("name", ["AdamWCustom", "AdamWMini"])
def test_the_launcher_serves_only_those_copies_of_a_rule_that_it_knows(name, monkeypatch):
    cls = getattr(importlib.import_module(f"{COPY}.utils.optimizer"), name)
    first = (None, False) if name == "AdamWCustom" else ()
    with pytest.warns(UserWarning, match="to stock Paddle"), install():
        assert core_of(cls(*first, parameters=Net().parameters())) is None
    monkeypatch.setattr(cls, "__module__", "paddlefleet.utils.optimizer")
    with install(moment_format="int8", overrides={"beta1": 0.5}):
        optimizer = cls(*first, parameters=Net().parameters())
    assert core_of(optimizer).inventory.algorithm.name == name and optimizer._beta1 == 0.5


def test_its_quantization_config_needs_no_other_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "paddleformers.quantization.qat_utils", None)
    qat = importlib.import_module(f"{COPY}.quantization.qat_utils")
    configs = importlib.import_module(f"{COPY}.quantization.quantization_config")
    config = configs.QuantizationConfig(weight_quantize_algo="a8w8linear")
    codes, scales = qat.quantize(paddle.ones([16, 8]), "a8w8linear", "weight", config)
    weight = wrap(codes, name="quantization_linear_0.w_0")
    scale = wrap(scales, name="quantization_linear_0.w_1", trainable=False)
    optimizer = AdamWCustom(0.1, parameters=[weight, scale], quantization_config=config)
    step_with(optimizer, [weight], [paddle.ones([16, 8]).numpy()])
    stepped = qat.dequantize(weight, scale, "weight", "a8w8linear", config)
    assert stepped.numpy() == pytest.approx(0.9, abs=0.01)
