"""Writing the state out, in our format or in stock Paddle's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import paddle
from paddle.optimizer.lr import LRScheduler

from .. import compat, formats
from ..batch import MOMENT_ROLES, Settings, Weights
from ..blocks import Blocks, spread_blocks
from ..distributed import shards
from ..parameters import Slot
from ..state import decoded
from . import record

if TYPE_CHECKING:
    from ..optimizer import FusedOptimizer


def current_state(optimizer: FusedOptimizer) -> Iterator[tuple[Slot, dict[str, Any]]]:
    """Each local parameter with its state, which is empty for one that was always frozen.

    State that no step has created yet is created here, since `dist.load_state_dict` fills only
    the entries that exist.
    """
    if not paddle.in_dynamic_mode():
        raise RuntimeError("in a static graph the state is in the program: use paddle.static.save")
    optimizer._settle_lent_state()
    if optimizer._offload and paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count():
        paddle.device.synchronize()  # the GPU may still be writing to host memory
    groups = optimizer._planner.group_options()
    for slot in optimizer._local_slots():
        if not compat.has_storage(slot.param):  # lazy, or released for now
            yield slot, optimizer._store.get(slot)
            continue
        wanted = slot.state or (not slot.param.stop_gradient and optimizer._can_train(slot))
        yield slot, optimizer._conform(slot, groups[slot.group]) if wanted else {}


def powers(settings: Settings, step: Any, prefix: str) -> dict[str, Any]:
    """Stock Paddle's stand-in for the step count."""
    steps, entries = step.item(), {}
    for name, beta in (("beta1", settings.beta1), ("beta2", settings.beta2)):
        key = f"{prefix}{name}_pow_acc_0"
        power = record.power_after(steps, beta, settings.real)
        entries[key] = record.host_tensor([power], settings.real, key)
    return entries


def constant_rate(optimizer: FusedOptimizer) -> str | None:
    """Always of one length, so that a record keeps its shape."""
    rate = optimizer._learning_rate
    return None if isinstance(rate, LRScheduler) else f"{rate:.17e}"


def state_dict(optimizer: FusedOptimizer) -> dict[str, Any]:
    store, entries, masters = optimizer._store, {}, {}
    for slot, state in current_state(optimizer):
        keys = {role: store.key(slot, role, tensor) for role, tensor in state.items()}
        for role, tensor in state.items():
            if keys[role] == slot.owner:
                masters[slot.name], keys[role] = tensor, "master_weights"
            else:
                entries[keys[role]] = tensor
        facts: dict[str, Any] = {
            "rule": record.RULE_NAMES[optimizer._rule],
            "name": slot.structured_name,
            "position": slot.position,
            "shape": list(slot.param.shape),
            "rate": constant_rate(optimizer),
        }
        if state and (settings := slot.settings):
            entries |= powers(settings, state["step"], f"{slot.owner}_{store.prefix}")
            facts |= {"blocks": Blocks.of(settings), "beta2": settings.beta2}
            facts |= {"noise_key": settings.noise_key, "entries": dict(sorted(keys.items()))}
        key = slot.name + record.SUFFIX
        entries[key] = record.encode(facts, key)
    entries["format_version"] = record.host_tensor([record.VERSION], "int64", "format_version")
    return _with_paddles_extras(optimizer, entries, masters)


def stock_state_dict(optimizer: FusedOptimizer) -> dict[str, Any]:
    entries, masters = {}, {}
    for slot, state in current_state(optimizer):
        if not state or not (settings := slot.settings):
            continue
        assert slot.shard is not None
        place, owner = compat.place_of(slot.param), slot.name
        if settings.weights >= Weights.FLOAT16_MASTER or "master" in state:
            owner = f"{slot.name}_fp32_master_0"
            master = (
                compat.moved(shards.whole(state["master"]), place) if "master" in state else None
            )
            if slot.name not in optimizer._quantized and 0 not in slot.param.shape:
                master = formats.convert_master(
                    shards.whole(slot.param.detach()), master, "float32"
                )
            masters[slot.name] = _named_copy(
                compat.zeros(slot.param.shape, "float32", place) if master is None else master,
                owner,
            )
        prefix = f"{owner}_{optimizer._store.prefix}"
        for role in filter(state.__contains__, MOMENT_ROLES):
            moment = decoded(state, role, place)
            if role != "moment1" and settings.blocks:
                moment = spread_blocks(moment, _as_stored(slot, settings), list(slot.param.shape))
            entries[f"{prefix}{role}_0"] = _named_copy(moment, f"{prefix}{role}_0")
        entries |= powers(settings, state["step"], prefix)
    return _with_paddles_extras(optimizer, entries, masters)


def _as_stored(slot: Slot, settings: Settings) -> Settings:
    """The settings for the tensor as Paddle shows it: a DistTensor shows its whole shape."""
    return settings.for_all_lines() if slot.param.is_dist() else settings


def _named_copy(tensor: Any, name: str) -> Any:
    tensor = compat.copied(tensor, compat.place_of(tensor))
    tensor.name = name
    return tensor


def _with_paddles_extras(
    optimizer: FusedOptimizer, entries: dict[str, Any], masters: dict[str, Any]
) -> dict[str, Any]:
    if masters:
        entries["master_weights"] = masters
    if isinstance(optimizer._learning_rate, LRScheduler):
        entries["LR_Scheduler"] = optimizer._learning_rate.state_dict()
    return entries
