"""What only the checkpoints of earlier releases need."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import paddle.distributed as dist
from paddle import Tensor

from ...common.errors import Unsupported
from ...formats import convert, int8
from ...paddle_api import compat
from ...state.inventory import Inventory


def decode_moment(stored: Tensor, scales: Tensor | None) -> Tensor:
    """Decodes flat codes of format 1: m = scale (code/127) |code/127|, or v = (scale code/255)²."""
    if scales is None:
        return convert.decode_moment(stored, None)
    code = int8.in_groups(stored.astype("float32"))
    scale = scales.astype("float32").unsqueeze(1)
    if compat.dtype_name(stored) == "uint8":
        values = (code * (scale * (1 / 255))).square()
    else:
        values = code * (scale * (1 / 127**2)) * code.abs()
    return values.reshape([-1])[: stored.shape[0]]


def must_restart(second_moments: Iterable[Iterable[Tensor]], has_records: bool) -> bool:
    """Returns whether to forget the step counts of state whose second moment is zero everywhere.

    The Trainers saved that under version 0.2.0. With its counts, the next steps would be too large.
    """
    # One rank's part may well have had no gradients. Those Trainers saved no records.
    if has_records and dist.get_world_size() > 1:
        return False
    if any(compat.item(part.astype("bool").any()) for parts in second_moments for part in parts):
        return False
    warnings.warn(
        "the checkpoint has taken steps, but its second moment is zero everywhere. The optimizer "
        "goes on from these weights as if it were new.",
        stacklevel=2,
    )
    return True


def warn_of_replaced_rate(saved: float, own: float) -> None:
    if saved != own:
        warnings.warn(
            f"the checkpoint's learning rate, {saved:g}, replaces this optimizer's {own:g}, "
            "since before version 0.4.0 a checkpoint did not say whether set_lr had chosen it. "
            "Call set_lr afterwards to keep your own.",
            stacklevel=2,
        )


def unnamed_muon_version(inventory: Inventory, record: Mapping[str, Any]) -> int | None:
    """Returns the version for a checkpoint that names none: up to format 3, the default was 1."""
    if not any(inventory.route(slot).matrices for slot in inventory.registry.slots):
        return None
    if not record:
        raise Unsupported(
            "a checkpoint under stock Paddle's keys does not say which muon_version it was trained "
            "with, so give that to Muon. The default is 3, and was 1 before version 0.4.0."
        )
    warnings.warn(
        "the run goes on with muon_version=1, the default of the release that saved it. If it was "
        "trained with another, give that to Muon.",
        stacklevel=2,
    )
    return 1
