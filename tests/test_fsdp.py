"""FSDP replaces the gradients inside Paddle's own pass, so a step must not go around that."""

import sys
import types
from unittest import mock

import paddle
import pytest
from helpers import parameter, step_with

from paddle_opt_ext import AdamWCustom


@pytest.mark.parametrize(
    "module_name",
    [
        "paddle.distributed.auto_parallel.fully_shard_fusion",
        "paddle.distributed.fsdp._fsdp_context",  # in no release on PyPI, hence the stand-in
    ],
)
@pytest.mark.parametrize("context", [None, object()], ids=["off", "on"])
def test_a_step_runs_paddles_pass_while_fsdp_has_a_context(module_name, context, monkeypatch):
    param = parameter([1.0, 2.0])
    optimizer = AdamWCustom(parameters=[param])
    module = types.SimpleNamespace(get_fsdp_context=lambda: context)
    monkeypatch.setitem(sys.modules, module_name, module)
    with mock.patch.object(paddle.optimizer.Optimizer, "_apply_optimize") as paddles_pass:
        step_with(optimizer, [param], [[1.0, 1.0]])
    assert paddles_pass.called == (context is not None)
