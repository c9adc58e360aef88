"""The real PaddleFormers: its Trainer, its optimizers' checkpoints and its quantization."""

import importlib

import numpy as np
import paddle
import pytest
import train_llama
from helpers import CLASSES, Net, assert_same_weights, step_with, train, wrap
from test_trainers import UNIFIED

from paddle_opt_ext import AdamWCustom, AdamWMini, use_in_trainer
from paddle_opt_ext.paddle_api.optimizers import innermost

pytestmark = pytest.mark.paddleformers


def module(name):
    return importlib.import_module(f"paddleformers.{name}")


def make_trainer(cls, folder, seed=0):
    return train_llama.make_trainer("paddleformers", folder, cls and cls.__name__, seed=seed)


@pytest.mark.parametrize("cls", CLASSES.values(), ids=CLASSES)
def test_the_trainer_trains_saves_and_resumes(cls, tmp_path):
    unbroken, resumed = make_trainer(cls, tmp_path / "a"), make_trainer(cls, tmp_path / "b", seed=1)
    unbroken.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "a/checkpoint-3"))
    assert type(innermost(resumed.optimizer)) is cls
    assert unbroken.losses[-1] < unbroken.losses[0]
    assert resumed.losses == unbroken.losses[-3:]
    assert_same_weights(unbroken.model, resumed.model)
    exported, state = resumed.optimizer.float32_weights(resumed.model), unbroken.model.state_dict()
    assert list(exported) == list(state)
    for key, weight in state.items():
        np.testing.assert_array_equal(exported[key].numpy(), weight.numpy())
    if cls is AdamWMini:
        rows = {
            line.split()[0]: line.split()[-2:]
            for line in resumed.optimizer.partition_summary().splitlines()
        }
        found = {name.split(".")[-2]: row for name, row in rows.items() if "." in name}
        assert found["embed_tokens"] == found["lm_head"] == ["row", "40"]
        assert found.get("qkv_proj") == ["qkv_interleaved", "22"] or found["k_proj"] == ["key", "2"]


def test_a_run_of_the_trainers_own_adamw_continues(tmp_path):
    stock, ours = (
        make_trainer(None, tmp_path / "a"),
        make_trainer(AdamWCustom, tmp_path / "b", seed=1),
    )
    stock.train()
    ours.train(resume_from_checkpoint=str(tmp_path / "a/checkpoint-3"))
    assert ours.losses == pytest.approx(stock.losses[-3:], rel=1e-4)


@pytest.mark.parametrize("name", ["AdamWCustom", "AdamWMini"])
def test_checkpoints_of_its_optimizers_continue(name, monkeypatch):
    theirs = module("utils.optimizer")
    monkeypatch.setattr(theirs, "adamw_triton", None)
    model, twin = Net(), Net()
    first = (None, False) if name == "AdamWCustom" else ()
    original = getattr(theirs, name)(
        *first, learning_rate=0.01, epsilon=1e-6, parameters=model.parameters()
    )
    train(model, original, range(2))
    twin.set_state_dict(model.state_dict())
    options = {"learning_rate": 0.01, "epsilon": 1e-6, "parameters": twin.parameters()}
    if name == "AdamWMini":
        with pytest.raises(ValueError, match='partition="tensor"'):
            AdamWMini(**options).set_state_dict(original.state_dict())
    ours = (
        AdamWMini(partition="tensor", **options) if name == "AdamWMini" else AdamWCustom(**options)
    )
    ours.set_state_dict(original.state_dict())
    train(model, original, [2, 3])
    train(twin, ours, [2, 3])
    assert_same_weights(model, twin, atol=5e-6)


@pytest.mark.parametrize("algorithm", ["a8w8linear", "a8w4linear"])
def test_its_quantization_config(algorithm):
    qat = module("quantization.qat_utils")
    config = module("quantization.quantization_config").QuantizationConfig(
        weight_quantize_algo=algorithm
    )
    start, grad = np.random.default_rng(0).standard_normal((2, 16, 8)).astype("float32")
    codes, scales = qat.quantize(paddle.to_tensor(start), algorithm, "weight", config)
    weight = wrap(codes, name="quantization_linear_0.w_0")
    scale = wrap(scales, name="quantization_linear_0.w_1", trainable=False)
    twin = wrap(qat.dequantize(codes, scales, "weight", algorithm, config))
    optimizer = AdamWCustom(0.01, parameters=[weight, scale, twin], quantization_config=config)
    for _ in range(5):
        step_with(optimizer, [weight, twin], [grad, grad])
    assert optimizer._master_weights[weight.name].equal_all(twin)
    for stored, expected in zip((weight, scale), qat.quantize(twin, algorithm, "weight", config)):
        np.testing.assert_array_equal(stored.numpy(), expected.numpy())


def test_a_subclass_that_overrides_state_dict_resumes_from_a_unified_checkpoint(tmp_path):
    class Own(AdamWCustom):
        def state_dict(self):
            return super().state_dict()

    def run(name, resume=None):
        trainer = train_llama.make_trainer(
            "paddleformers", tmp_path / name, seed=bool(resume), **UNIFIED
        )
        use_in_trainer(trainer, Own)
        trainer.train(resume_from_checkpoint=resume)
        return trainer.model

    unbroken = run("a")
    assert_same_weights(run("b", str(tmp_path / "a/checkpoint-3")), unbroken)
