"""Turning an optimizer that was taken over back into stock Paddle's, with its state."""

from __future__ import annotations

import warnings
from typing import Any

from paddle.base import unique_name

from ..common.errors import Unsupported
from ..facade.core import Core
from ..paddle_api.optimizers import create_accumulators, forget_our_state
from .stock_groups import StockGroups


def hand_over(optimizer: Any, core: Core, groups: StockGroups) -> None:
    """Gives the optimizer its first class back. It then goes on as if it had always been that."""
    groups.keeps_last_resolved = True  # the present options may be what we cannot serve
    numbers = groups.key_numbers
    state = core.checkpoints.last_stock_state_dict(groups.keeps_blocks)
    if numbers.drawn_for:
        numbers.draw(core.inventory)
    state = numbers.renumbered(state)

    _restore_attributes(optimizer, core, groups)
    stock = optimizer.stock_class
    optimizer.__class__ = type(optimizer).__bases__[0]
    stock.set_state_dict(optimizer, state)

    # Stock takes up a loaded state at its next step, and draws its keys' numbers then.
    # If we have drawn them already, it must do so now, with the same numbers.
    if core.inventory.adapter.wrapper is None and numbers.drawn_for:
        params = [slot.param for slot in core.inventory.registry.slots if slot.state]
        with unique_name.guard(numbers.generator()):
            create_accumulators(optimizer, params)


def warn_of_stock(optimizer: object, cause: Unsupported) -> None:
    warnings.warn(
        f"paddle_opt_ext leaves this {type(optimizer).__name__} to stock Paddle: {cause}",
        stacklevel=4,
    )


def _restore_attributes(optimizer: Any, core: Core, groups: StockGroups) -> None:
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
