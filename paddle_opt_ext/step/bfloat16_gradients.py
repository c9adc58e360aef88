"""What a step checks under `grad_format="bfloat16"`, which trainers/main_grad.py sets up."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import sys
import warnings
import weakref

import paddle
from paddle import Tensor
from paddle.distributed import fleet

from ..common.errors import Unsupported
from ..distributed.adapter import Adapter
from ..distributed.wrappers import ShardingV1, ShardingV2
from ..paddle_api import compat
from ..state.inventory import Inventory
from ..state.parameters import Slot

# The rounding of the sum grows with their number: see docs/mixed-precision.md.
MOST_MICRO_BATCHES = 128
_OPTION = "grad_format='bfloat16'"


class Bfloat16Gradients:
    """Checks the run at its first step, and counts the backward passes before each."""

    def __init__(self, inventory: Inventory) -> None:
        _refuse_weights(inventory)
        self._inventory = inventory
        self._is_checked = False
        self._has_warned = False
        # Each pass takes one item. A hook in Python would turn a Ctrl-C into another error.
        self._ticks = itertools.repeat(None, sys.maxsize)
        self._ticks_left = sys.maxsize
        params = [slot.param for slot in _trained(inventory)]
        if params:
            # The smallest is a norm or a bias, which gets one gradient in each pass.
            smallest = min(params, key=lambda param: math.prod(param.shape))
            hook = smallest._register_grad_hook(functools.partial(next, self._ticks))
            weakref.finalize(self, smallest._remove_grad_hook, hook)

    def check(self) -> None:
        if not self._is_checked:  # not sooner, since amp.decorate and the wrappers come later
            _refuse_weights(self._inventory)
            if untested := _untested_wrapper(self._inventory.adapter) or _untested_part_of_fleet():
                raise Unsupported(
                    f"{_OPTION} has not been tested with {untested}. docs/distributed.md lists "
                    "where it works."
                )
            _refuse_wider_gradients(self._inventory)
            self._is_checked = True
        passes = self._ticks_left - operator.length_hint(self._ticks)
        self._ticks_left -= passes
        if passes > MOST_MICRO_BATCHES and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{_OPTION} has added up {passes} micro-batches in bfloat16. Above "
                f"{MOST_MICRO_BATCHES}, the sum's rounding may cost loss: take larger "
                "micro-batches, or float32 gradients.",
                stacklevel=2,
            )


def _trained(inventory: Inventory) -> list[Slot]:
    return [slot for slot in inventory.registry.slots if not slot.param.stop_gradient]


def _refuse_weights(inventory: Inventory) -> None:
    if inventory.config.quantized:
        raise Unsupported(f"{_OPTION} has not been tested with quantized weights")
    for slot in _trained(inventory):
        if compat.dtype_name(slot.param) == "float16":
            raise Unsupported(
                f"{_OPTION} does not work with float16 weights, such as {slot.label}: their "
                "gradients would be added up in float16, which overflows. Train in bfloat16."
            )


def _refuse_wider_gradients(inventory: Inventory) -> None:
    halves = [slot for slot in _trained(inventory) if _is_bfloat16(slot.param)]
    for slot in halves:
        (grad,) = compat.gradients_of([slot.param])
        if grad is not None and not _is_bfloat16(grad):
            raise Unsupported(
                f"in spite of {_OPTION}, parameter {slot.label} has a {compat.dtype_name(grad)} "
                "gradient. Leave out amp.decorate's master_grad, and call install() before "
                "anything makes a main_grad."
            )
    if not halves:
        warnings.warn(
            f"{_OPTION} saves nothing, since no trained weight is bfloat16. Level O1 keeps "
            "float32 weights: use O2.",
            stacklevel=2,
        )


def _is_bfloat16(tensor: Tensor) -> bool:
    return compat.dtype_name(tensor) == "bfloat16"


def _untested_wrapper(adapter: Adapter) -> str | None:
    if type(adapter) not in (Adapter, ShardingV1, ShardingV2):
        return type(adapter.wrapper).__name__
    if isinstance(adapter, ShardingV1) and adapter.wrapper.tensor_fusion:
        return "sharding's tensor_fusion"
    if any(param.is_dist() for param in adapter.params):
        return "DistTensors"
    return None


def _untested_part_of_fleet() -> str | None:
    topology = getattr(fleet.fleet, "_hcg", None)
    if topology is None or paddle.distributed.get_world_size() < 2:
        return None
    for kind in ("sep", "context"):
        ranks_of_kind = getattr(topology, f"get_{kind}_parallel_world_size", lambda: 1)
        if ranks_of_kind() > 1:
            return f"{kind} parallelism"
    pipeline = fleet.fleet._user_defined_strategy.hybrid_configs["pp_configs"]
    for option in ("dp_comm_overlap", "sharding_comm_overlap", "release_gradients"):
        if getattr(pipeline, option, False):
            return f"the pipeline's {option}"
    return None
