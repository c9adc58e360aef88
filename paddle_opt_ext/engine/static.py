"""Appending the step to a PIR static graph, as one registered op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle.pir import Value

from ..backends import op, op_library
from ..paddle_api import compat
from ..request import Batch, Stage, Table, Update
from ..rules.base import Group
from .gradients import ParamsGrads, fused_clips, fused_regularizer, shared_regularizer
from .step import Engine


def append_step(
    engine: Engine,
    params_grads: ParamsGrads,
    startup: paddle.static.Program | None,
    groups: list[Group],
    make_rate: Callable[[], Value],
    found_inf: Value | None,
) -> list[Any]:
    _check_support(engine, params_grads, groups)
    op_library.load()
    main, clips = (
        paddle.static.default_main_program(),
        list(filter(None, fused_clips(groups, engine.adapter))),
    )
    first_new = len(main.global_block().ops)
    with paddle.static.program_guard(main, startup or paddle.static.default_startup_program()):
        updates = []
        for param, grad in params_grads:
            if grad is None or param.stop_gradient:
                continue
            slot = engine.find(param)
            settings = engine.settings(slot, groups, clips)
            # A master of zeros is right too: the kernels start from the parameter if they differ.
            state = {
                role: _persistent_zeros(f"{slot.name}_{role}", dtype, shape)
                for role, (dtype, shape) in settings.specs(list(param.shape)).items()
            }
            updates.append(Update(param, grad, state, settings))
        rate = make_rate().astype("float64")
        batch = Batch(Table.of(updates), 0.0, clips, engine.config.skip_nonfinite, rate, found_inf)
        sums = _persistent_zeros("paddle_opt_ext_sums", "float64", [batch.sums_size])
        written, read, plan = op.op_arguments(batch, sums, Stage.MEASURE, Stage.APPLY)
        compat.run_custom_op(op_library.OP_NAME, written, read, plan)
    return main.global_block().ops[first_new:]


def _check_support(engine: Engine, params_grads: ParamsGrads, groups: list[Group]) -> None:
    if not compat.in_pir_mode():
        raise RuntimeError("static graphs need Paddle 3's PIR mode; on older versions use dygraph")
    config = engine.config
    regularizers = [getattr(param, "regularizer", None) for param, _ in params_grads]
    regularizers += [shared_regularizer(config.rule, group) for group in groups]
    unsupported = {
        f"backend={config.backend!r}": config.backend not in ("auto", "op"),
        config.rule.name: config.rule.has_matrices,
        "a custom clip": None in fused_clips(groups, engine.adapter),
        "set_gradient_clip": any(getattr(p, "gradient_clip_attr", None) for p, _ in params_grads),
        "a custom regularizer": not all(map(fused_regularizer, regularizers)),
        "lazy_mode": any(group.get("lazy_mode") for group in groups),
        "a quantized weight": config.quantized,
        "offloading": config.offload,
        "a distributed tensor": any(param.is_dist() for param, _ in params_grads),
    }
    for feature in filter(unsupported.get, unsupported):
        raise ValueError(f"{feature} is not supported in a static graph")


def _persistent_zeros(name: str, dtype: str, shape: list[int]) -> Value:
    return paddle.pir.core.create_persistable_value(
        dtype,
        shape,
        paddle.utils.unique_name.generate(name),
        initializer=paddle.nn.initializer.Constant(0.0),
    )
