"""Turning checked, saved state into the formats and places that the options call for."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from paddle import Tensor

from ..common.request import Settings, State, scale_role
from ..distributed.exchange import Reduction, Share
from ..distributed.pieces import Piece
from ..formats import convert
from ..paddle_api import compat
from ..rules.base import Group
from ..rules.blocks import block_sizes, sum_blocks
from ..state.inventory import Inventory
from ..state.parameters import Slot
from ..state.settings import lines_of
from ..state.store import decoded_parts
from . import powers
from .check import Checked
from .read import Saved

_BETA_OF_MOMENT = {"moment1": "beta1", "moment2": "beta2", "moment2_max": "beta2"}


def converted(
    inventory: Inventory, checked: Mapping[Slot, Checked], facts: Mapping[str, Any], is_stock: bool
) -> dict[Slot, State]:
    """Returns the tensors that each of those parameters is to have. `facts` is any record."""
    if inventory.is_fresh and not inventory.config.capturable:
        for slot in checked:
            if compat.has_storage(slot.weight):
                inventory.store.drop(slot)  # it is still all zeros, and would only take room
    # Another optimizer may have a number for each element where this one has one for each block.
    is_foreign = is_stock or facts.get("rule") not in (None, inventory.algorithm.name)
    means = _block_means(inventory, checked) if is_foreign else {}
    states = {}
    for slot, (saved, settings, steps, *_) in checked.items():
        place = compat.place_of(slot.weight)
        specs = settings.specs(slot.piece.state_shape)
        state = {"step": compat.full([1], steps, "int64", place)}
        for name in (buffer.name for buffer in settings.buffers):
            dtype, shape = specs[name]
            roles = [role for role in (name, scale_role(name)) if role in specs]
            needs_new_code = scale_role(name) in specs and saved.has_old_code
            if (slot, name) in means:
                state[name] = means[slot, name]
            elif saved.entries[name].dtype == dtype and not needs_new_code:
                state |= {role: saved.tensor(role, place) for role in roles}
            else:
                encoded = convert.encoded(saved.parts(name, place), shape, dtype, place)
                state.update(zip(roles, encoded))
        if "master" in saved.entries:
            # Converting a master takes the weights, which may be loaded later. The next step does.
            state["master"] = saved.tensor("master", place)
        states[slot] = inventory.store.put_in_place(slot, settings, state)
    return states


def rescaled(
    inventory: Inventory, groups: list[Group], saved_betas: Mapping[Slot, powers.Betas]
) -> tuple[dict[Slot, State], dict[Slot, powers.Betas]]:
    """Returns new tensors for parameters whose betas are not the saved ones, and those betas."""
    store = inventory.store
    slots = [slot for slot in saved_betas if slot.state]
    states, new_betas = {}, {}
    for slot, settings in zip(slots, inventory.settings_of(slots, groups)):
        betas, saved = powers.betas_of(settings), saved_betas[slot]
        if betas == saved:
            continue
        state, place = store.get(slot), compat.place_of(slot.weight)
        steps = compat.item(state["step"])
        for role, name in _BETA_OF_MOMENT.items():
            if role in state and steps and saved[name] != betas[name]:
                factor = powers.rescaling(saved[name], betas[name], steps)
                parts = (compat.scaled(part, factor) for part in decoded_parts(state, role, place))
                shape, dtype = list(state[role].shape), compat.dtype_name(state[role])
                state[role], scales = convert.encoded(parts, shape, dtype, place)
                if scales is not None:
                    state[scale_role(role)] = scales
        new_betas[slot] = betas
        states[slot] = store.put_in_place(slot, settings, state)
    return states, new_betas


def _block_means(
    inventory: Inventory, checked: Mapping[Slot, Checked]
) -> dict[tuple[Slot, str], Tensor]:
    """Returns, by slot and buffer, the block means of what was saved for each element."""
    means = {}
    for name in (buffer.name for buffer in inventory.algorithm.declared if buffer.for_blocks):
        own_shares = {
            slot: _share_of_means(slot, each.settings, each.saved, name)
            for slot, each in checked.items()
            if each.settings.blocks and not each.blocks and name in each.saved.entries
        }
        for slot, total in _added_over_ranks(inventory, own_shares).items():
            means[slot, name] = total.astype(checked[slot].settings.real).clone()
    return means


def _share_of_means(slot: Slot, settings: Settings, saved: Saved, name: str) -> np.ndarray:
    """Returns what this rank's elements add to the mean of each block."""
    blocks = settings.blocks
    assert blocks is not None
    piece = Piece.whole(slot.piece.shape) if slot.piece.mesh else slot.piece
    remaining = piece.slice.elements if piece.slice else range(math.prod(piece.local_shape))
    sums = np.zeros(blocks.number)
    for part in saved.parts(name, compat.place_of(slot.weight)):
        elements, remaining = remaining[: part.shape[0]], remaining[part.shape[0] :]
        if elements:  # the rest is padding
            lines = lines_of(blocks, piece.sliced(elements.start, elements.stop, 1, ()))
            values = compat.flat_view(part, 0, len(elements))
            sums += compat.to_numpy(sum_blocks(values, blocks, lines))
    return sums / compat.to_numpy(block_sizes(blocks, settings.total_size, compat.host_place()))


def _added_over_ranks(inventory: Inventory, own: dict[Slot, np.ndarray]) -> dict[Slot, Tensor]:
    """Adds up each parameter's numbers over its pieces. Every rank must call it."""
    starts = np.cumsum([0, *map(len, own.values())])
    shares = []
    for piece, blocks, row in inventory.members(list(own)):
        if blocks and not piece.mesh:
            indices = np.full(blocks, -1) if row is None else starts[row] + np.arange(blocks)
            shares.append(Share(piece, indices))
    joined = np.concatenate([*own.values(), [0]])  # never empty
    totals = compat.from_numpy(joined, "float64", compat.default_place())
    Reduction(shares, totals.place)(totals)
    return {slot: totals[start:end] for slot, start, end in zip(own, starts, starts[1:])}
