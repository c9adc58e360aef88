"""Turning an optimizer that was taken over back into stock Paddle's, with its state."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import paddle

from ..checkpoint import save
from ..common.attributes import replace_attribute
from ..common.errors import Unsupported
from ..optimizers.base import FusedOptimizer, own_core
from ..optimizers.core import Core
from ..paddle_api import compat
from ..paddle_api.optimizers import forget_our_state, give_accumulator
from ..state.parameters import Slot
from .stock_entries import Accumulator, key_of
from .stock_groups import StockGroups, groups_of
from .stock_names import follow_renames


@contextlib.contextmanager
def handing_back(optimizer: Any, stock_can_go_on: bool = True) -> Iterator[Any]:
    """Hands the optimizer back if our work in the block is refused, which has changed nothing.

    It yields stock's class, with which the code after the block then does that work.
    """
    engine = own_core(optimizer).engine
    steps = engine.steps
    try:
        yield optimizer.stock_class
    except Unsupported as refusal:
        is_as_before = isinstance(optimizer, FusedOptimizer) and engine.steps == steps
        if not (is_as_before and stock_can_go_on):
            raise
        hand_back(optimizer, refusal)


def hand_back(optimizer: Any, cause: Unsupported) -> None:
    """Gives the optimizer its first class back. With options, it raises.

    The optimizer then goes on as if it had never been ours.
    """
    core, groups, stock = own_core(optimizer), groups_of(optimizer), optimizer.stock_class
    if not groups.is_plain or core.is_in_backward:  # that block would go on stepping beside stock
        raise cause
    inventory, numbers = core.inventory, groups.key_numbers
    with contextlib.suppress(Unsupported):  # the present names may be what we cannot serve
        follow_renames(inventory)
    with paddle.no_grad(), core.engine.lock, contextlib.ExitStack() as undo:
        replace_attribute(undo, groups, "keeps_last_resolved", True)  # and so may the options
        core.loads.finish()
        slots = [slot for slot in inventory.registry.all_slots if slot.state]
        view = save.RankView(inventory, slots, core.groups.resolve(), core.attributes.rate)
        state = save.stock_state_dict(view, False, keep_blocks=groups.keeps_blocks)
    state = groups.entries.with_kept_tensors(core, state)

    if groups.entries.is_only_loaded:  # stock takes it up at its first step, and draws numbers then
        forget_us(optimizer)
        stock.set_state_dict(optimizer, numbers.renumbered(state))
    else:
        numbers.draw(inventory)
        forget_us(optimizer)
        for slot in slots:
            _give_tensors(optimizer, core, groups, slot, state)
    warn_of_stock(optimizer, cause)


def _give_tensors(
    optimizer: Any, core: Core, groups: StockGroups, slot: Slot, state: dict[str, Any]
) -> None:
    """Gives stock the very tensors, so that a `state_dict()` that was kept goes on following."""
    algorithm, numbers, owner = core.inventory.algorithm, groups.key_numbers, slot.alias
    master = state.get("master_weights", {}).get(slot.alias)
    if master is not None:
        owner = master.name = numbers.key(slot.owner)
        core.attributes.masters[slot.alias] = master
    for role in (*(buffer.name for buffer in algorithm.declared), *algorithm.powers):
        key = key_of(core, Accumulator(slot, role))
        if key not in state:
            continue
        tensor = state[key]
        if role in algorithm.saved_when_unused and not tensor.is_dist():  # it may be on the host
            moved = compat.moved(tensor, compat.place_of(slot.weight))
            tensor.get_tensor()._share_data_with(moved.get_tensor())
        tensor.name = numbers.key(key)
        give_accumulator(optimizer, core.inventory.store.prefix + role, owner, tensor)


def warn_of_stock(optimizer: object, cause: Unsupported) -> None:
    warnings.warn(
        f"paddle_opt_ext leaves this {type(optimizer).__name__} to stock Paddle: {cause}",
        stacklevel=5,
    )


def forget_us(optimizer: Any) -> None:
    """Leaves the optimizer with its first class, stock's attributes, and no state."""
    core, groups = own_core(optimizer), groups_of(optimizer)
    adapter = core.inventory.adapter
    if adapter.wrapper is not None:
        for name in adapter.takes_over:
            vars(adapter.outer).pop(name, None)
    elif groups.were_given:
        core.attributes.set_lists(core.attributes.param_groups, core.attributes.param_groups)
    for group in groups.dicts:
        if groups.follows_wrappers_clip(group):
            group["grad_clip"] = core.attributes.clip
    forget_our_state(optimizer)
    optimizer.__class__ = type(optimizer).__bases__[0]
