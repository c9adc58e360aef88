"""The `muon_*` arguments of PaddleFormers' Trainer reach Muon, whichever way it is chosen."""

import contextlib
import re

import numpy as np
import pytest
import reference
import train_llama
from helpers import step_with, values
from test_blocks_of_real_models import build, without_paddlefleet  # noqa: F401

from paddle_opt_ext import Muon, install
from paddle_opt_ext.rules.muon import COEFFICIENTS

pytestmark = pytest.mark.paddleformers

ARGUMENTS = {
    "muon_momentum": 0.5,
    "muon_version": 2,
    "muon_exclude_patterns": ["o_proj", "mlp.gate"],
    "muon_extra_scale_factor": 0.7,
    "muon_ns_steps": 3,
    "muon_ns_coeff_type": "polar_express",
}
HEADS = np.arange(64).reshape(2, 4, 8)  # two groups of two queries, a key and a value
SPLITS = {
    "split_head": HEADS.reshape(8, 8),
    "split_qkv": [HEADS[:, :2].ravel(), HEADS[:, 2].ravel(), HEADS[:, 3].ravel()],
    "fused_qkv": [HEADS.ravel()],
}


def expected(weight, grads, matrices):
    momentum = 0
    for grad in grads:
        momentum = (momentum + grad) / 2
        weight = weight * (1 - 0.1 * 0.1)
        for columns in matrices:
            direction, steps = (momentum + grad)[:, columns], COEFFICIENTS["polar_express"][:3]
            weight[:, columns] -= 0.1 * 0.7 / 0.2 * reference.orthogonalized(direction, 2, steps)
    return weight


@pytest.mark.parametrize("mode", SPLITS)
@pytest.mark.parametrize("way", ["--muon", "use_in_trainer", "optim: muon"])
def test_the_arguments_are_obeyed(way, mode, tmp_path):
    ours = "Muon" if way == "use_in_trainer" else None
    splits = {"muon_qkv_update_mode": mode, "muon_ffn_split": mode == "split_head"}
    trainer = train_llama.make_trainer("paddleformers", tmp_path, ours, **ARGUMENTS, **splits)
    trainer.model = build("qwen2", "Qwen2ForCausalLMDeprecated", intermediate_size=50)
    if way == "optim: muon":  # which the arguments' own check allows only on several ranks
        trainer.args.optim = type(trainer.args.optim).MUON
    with contextlib.nullcontext() if ours else install(muon=way == "--muon"):
        optimizer = trainer.create_optimizer(0.1)
    assert isinstance(optimizer, Muon)
    assert re.search(r"o_proj.* AdamW", optimizer.routing_summary())

    weights = [pair for pair in trainer.model.named_parameters() if pair[1].ndim == 2]
    named = {name.split(".")[-2]: param for name, param in weights}
    before = {name: values(param) for name, param in named.items()}
    random = np.random.default_rng(0)
    grads = {name: random.standard_normal((2, *p.shape)) / 999 for name, p in named.items()}
    for step in range(2):
        step_with(optimizer, named.values(), [each[step] for each in grads.values()])
    halves = np.arange(100).reshape(2 if splits["muon_ffn_split"] else 1, -1)
    for name, matrices in [("qkv_proj", SPLITS[mode]), ("up_gate_proj", halves)]:
        wanted = expected(before[name], grads[name], matrices)
        np.testing.assert_allclose(values(named[name]), wanted, atol=1e-4, err_msg=name)
