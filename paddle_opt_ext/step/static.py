"""Appending the step to a PIR static graph, as one registered op."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.pir import Value

from ..backends import op, op_library
from ..common.errors import Unsupported
from ..common.request import NO_CLIP, Batch, Settings, Stage, State, Table, Update
from ..paddle_api import compat
from ..paddle_api.optimizers import PaddleAttributes
from ..rules.base import Group, WithMatrices
from ..state.inventory import Inventory
from ..state.parameters import Slot
from ..state.settings import SettingsKey, attributes_of, read_key
from .clips import fused_clips
from .gradients import ParamsGrads


def append_step(
    inventory: Inventory,
    attributes: PaddleAttributes,
    groups: list[Group],
    params_grads: ParamsGrads,
    startup: paddle.static.Program | None,
) -> list[Any]:
    """Appends the step to the main program, and its state to `startup`. Returns the new ops."""
    if not compat.in_pir_mode():
        raise Unsupported("static graphs need Paddle 3's PIR mode; on older versions use dygraph")
    pairs = [(p, grad) for p, grad in params_grads if grad is not None and not p.stop_gradient]
    slots = [inventory.find(param) for param, _ in pairs]
    clips = fused_clips(groups, inventory.adapter)
    key = read_key(inventory.algorithm, slots, attributes_of(slots), groups, clips)
    _check_support(inventory, key)
    op_library.load()

    main = paddle.static.default_main_program()
    first_new = len(main.global_block().ops)
    with paddle.static.program_guard(main, startup or paddle.static.default_startup_program()):
        updates = [
            Update(param, grad, _new_state(slot, settings), settings)
            for slot, (param, grad), settings in zip(slots, pairs, inventory.settings_for(key))
        ]
        batch = Batch(
            Table.of(updates),
            rate=0.0,
            clips=[clip or NO_CLIP for clip in clips],
            skip_nonfinite=inventory.config.skip_nonfinite,
            device_rate=attributes.rate_in_graph().astype("float64"),
            found_inf=attributes.found_inf,
        )
        sums = paddle.zeros([batch.sums_size], "float64")  # scratch, so in no checkpoint
        written, read, plan = op.op_arguments(batch, sums, Stage.MEASURE, Stage.APPLY)
        compat.run_custom_op(op_library.OP_NAME, written, read, plan)
    return main.global_block().ops[first_new:]


def _check_support(inventory: Inventory, key: SettingsKey) -> None:
    config = inventory.config
    params = [slot.param for slot in key.slots]
    in_use = {
        f"backend={config.backend!r}": config.backend not in ("auto", "op"),
        config.algorithm.name: config.algorithm.has(WithMatrices),
        "a custom clip": None in key.clips,
        "set_gradient_clip": any(getattr(param, "gradient_clip_attr", None) for param in params),
        "a custom regularizer": None in key.penalties.values(),
        "lazy_mode": any(group.get("lazy_mode") for group in key.groups),
        "a quantized weight": config.quantized,
        "offloading": config.offload,
        "a distributed tensor": any(param.is_dist() for param in params),
    }
    for feature, is_used in in_use.items():
        if is_used:
            raise Unsupported(f"{feature} is not supported in a static graph")


def _new_state(slot: Slot, settings: Settings) -> State:
    """A master of zeros is right too: the kernels start from the parameter if the two differ."""
    specs = settings.specs(list(slot.param.shape))
    return {role: _persistent_zeros(f"{slot.name}_{role}", *spec) for role, spec in specs.items()}


def _persistent_zeros(name: str, dtype: str, shape: list[int]) -> Value:
    return paddle.pir.core.create_persistable_value(
        dtype,
        shape,
        paddle.utils.unique_name.generate(name),
        initializer=paddle.nn.initializer.Constant(0.0),
    )
