"""PaddleFormers' own optimizers and its Trainer under `install`, in one process."""

import contextlib
import gc
import importlib

import numpy as np
import paddle
import pytest
import second_device
import train_llama
from helpers import Net, assert_same_weights, train
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import HybridParallelOptimizer

from paddle_opt_ext import AdamWCustom, install, use_in_trainer
from paddle_opt_ext.optimizers.base import core_of

pytestmark = pytest.mark.paddleformers

PATCHED_FOR_OFFLOADING = [  # by the Trainer
    (paddle.optimizer.Optimizer, "_add_accumulator"),
    (paddle._C_ops, "adam_"),
    (paddle._C_ops, "adamw_"),
    (HybridParallelOptimizer, "_insert_sync"),
]


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch):
    theirs = importlib.import_module("paddleformers.utils.optimizer")
    monkeypatch.setattr(theirs, "adamw_triton", None)  # which runs only on a GPU
    importlib.import_module("paddleformers.trainer.trainer")
    gc.freeze()  # Paddle's checkpoints collect garbage often
    with paddle.utils.unique_name.guard():
        yield
    gc.unfreeze()


def build(name, offload=False):
    cls = getattr(importlib.import_module("paddleformers.utils.optimizer"), name)
    paddle.utils.unique_name.switch()
    model, first = Net(), (None, offload) if name == "AdamWCustom" else ()
    options = {"learning_rate": 0.01, "epsilon": 1e-4, "weight_decay": 0.3}
    return model, cls(*first, parameters=model.parameters(), **options)


@pytest.mark.parametrize("launched_first", [True, False])
@pytest.mark.parametrize("name", ["AdamWCustom", "AdamWMini"])
def test_its_optimizers_are_served_with_their_own_results_and_checkpoints(name, launched_first):
    train(*(unbroken := build(name)), range(4))
    with install() if launched_first else contextlib.nullcontext():
        source, saver = build(name)
    train(source, saver, range(2))
    state = saver.state_dict()
    assert {k: v.shape for k, v in state.items()} == {
        k: v.shape for k, v in unbroken[1].state_dict().items()
    }
    with contextlib.nullcontext() if launched_first else install():
        model, optimizer = build(name)
    model.set_state_dict(source.state_dict())
    optimizer.set_state_dict(state)
    train(model, optimizer, [2, 3])
    assert core_of(saver if launched_first else optimizer).engine.steps == 2
    assert_same_weights(model, unbroken[0], atol=5e-6)


@pytest.mark.parametrize("name", ["AdamWCustom", "AdamWMini"])
def test_its_optimizers_get_the_options_and_can_be_handed_back(name):
    with install(moment_format="int8"):
        model, optimizer = build(name, offload=True)
    train(model, optimizer, [0])
    assert optimizer.memory_summary()["moment1"] == 806
    assert core_of(optimizer).inventory.config.offload == (name == "AdamWCustom")

    def with_another_beta():
        model, optimizer = build(name)
        train(model, optimizer, [0])
        optimizer._beta1 = 0.5
        train(model, optimizer, [1])
        return model

    with pytest.warns(UserWarning, match="beta1 was changed"), install():
        model = with_another_beta()
    assert_same_weights(model, with_another_beta(), atol=5e-6)


def run(folder, resume=None, **arguments):
    trainer = train_llama.make_trainer("paddleformers", folder, seed=bool(resume), **arguments)
    trainer.train(resume_from_checkpoint=resume and f"{resume}/checkpoint-3")
    return trainer


def test_the_trainer_with_adamw_custom_gives_its_own_losses(tmp_path):
    stock = run(tmp_path / "stock", optim="adamw_custom")
    with install():
        resumed = run(tmp_path / "launched", tmp_path / "stock", optim="adamw_custom")
    assert core_of(resumed.optimizer).engine.steps == 3
    np.testing.assert_allclose(resumed.losses, stock.losses[-3:], rtol=1e-4)


@pytest.mark.parametrize(("options", "optim"), [({"muon": True}, "adamw"), ({}, "adamw_mini")])
def test_the_trainer_resumes_with_muon_and_with_its_adamw_mini(options, optim, tmp_path):
    with install(**options):
        unbroken = run(tmp_path / "a", optim=optim)
        resumed = run(tmp_path / "b", tmp_path / "a", optim=optim)
    assert core_of(resumed.optimizer).inventory.algorithm.name == (
        "Muon" if options else "AdamWMini"
    )
    assert unbroken.losses[-1] < unbroken.losses[0] - 0.5
    assert_same_weights(resumed.model, unbroken.model)


@pytest.mark.skipif(not second_device.IS_WANTED, reason="the CPU has no bfloat16 O2")
def test_the_trainer_offloads_and_resumes_in_other_formats(tmp_path, monkeypatch):
    for owner, name in PATCHED_FOR_OFFLOADING:  # so that they are put back afterwards
        monkeypatch.setattr(owner, name, getattr(owner, name))
    offloaded = {"dtype": "bfloat16", "tensorwise_offload_optimizer": True}
    with install(moment_format="int8", master_format="split24"):
        compact = run(tmp_path / "a", dtype="bfloat16")
    with install():
        plain = run(tmp_path / "b", tmp_path / "a", **offloaded)
    core = core_of(plain.optimizer)
    states = [core.inventory.store.get(slot) for slot in core.inventory.registry.slots]
    for state in states:
        assert state["step"].item() == 6
        for role in ("master", "moment1", "moment2"):
            assert state[role].place.is_cpu_place() and state[role].dtype == paddle.float32
    np.testing.assert_allclose(plain.losses, compact.losses[-3:], rtol=0.01)

    with pytest.raises(ValueError, match="works only with AdamW's rule"), install(mini=True):
        run(tmp_path / "c", **offloaded)


@pytest.mark.skipif(not second_device.IS_WANTED, reason="the CPU has nowhere to offload to")
def test_a_program_that_patches_stock_to_offload_saves_that_memory_or_is_refused(monkeypatch):
    for owner, name in PATCHED_FOR_OFFLOADING:
        monkeypatch.setattr(owner, name, getattr(owner, name))
    with install():
        late = paddle.optimizer.AdamW(parameters=(late_model := Net()).parameters())
        importlib.import_module("paddleformers.trainer.trainer_utils").mock_offload_optimizer()
        served = paddle.optimizer.AdamW(parameters=(model := Net()).parameters())
    kept = model.parameters()[0]
    kept.is_offload_opt = False
    train(model, served, [0])
    moments = {key: each for key, each in served.state_dict().items() if "moment1" in key}
    assert core_of(served).engine.steps == 1 and len(moments) > 1
    on_device = [key for key, moment in moments.items() if not moment.place.is_cpu_place()]
    assert on_device == [f"{kept.name}_moment1_0"]

    with pytest.warns(UserWarning, match="to stock Paddle: hack_offload_optimizer"):
        train(late_model, late, [0])
    assert all(each.place.is_cpu_place() for each in late._accumulators["moment1"].values())
    with pytest.raises(ValueError, match="Use AdamWCustom with tensorwise_offload_optimizer=True"):
        train(model, AdamWCustom(parameters=model.parameters()), [0])


def test_a_trainer_that_would_use_the_fused_fully_shard_is_left_to_stock(tmp_path):
    trainer = train_llama.make_trainer("paddleformers", tmp_path)
    trainer.args.enable_auto_parallel = True
    with pytest.raises(ValueError, match="with enable_auto_parallel, this fully_shard"):
        use_in_trainer(trainer, AdamWCustom)
    with pytest.warns(UserWarning, match="to stock Paddle: with enable_auto_parallel"), install():
        assert core_of(trainer.create_optimizer(0.01)) is None


def test_the_launcher_knows_a_subclass_that_builds_its_optimizer_with_the_scheduler(tmp_path):
    trainer = train_llama.make_trainer("paddleformers", tmp_path, fuse_optimizer_states=True)

    class Own(type(trainer)):
        def create_optimizer_and_scheduler(self, num_training_steps):
            self.optimizer = paddle.optimizer.AdamW(parameters=self.model.parameters())

    with pytest.raises(ValueError, match="one fused buffer"), install(moment_format="int8"):
        Own.create_optimizer_and_scheduler(trainer, 6)


def test_overrides_reach_its_own_adamw():
    with install(overrides={"beta1": 0.5, "caution": True}):
        model, optimizer = build("AdamWCustom")
    twin, options = Net(), {"epsilon": 1e-4, "weight_decay": 0.3, "caution": True}
    train(model, optimizer, range(2))
    train(twin, AdamWCustom(0.01, 0.5, parameters=twin.parameters(), **options), range(2))
    assert_same_weights(model, twin)
