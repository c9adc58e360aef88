"""Turning checked, saved state into the formats and places that the options call for."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
from paddle import Tensor

from ..common.request import Settings, Spec, State, scale_role
from ..distributed.exchange import Reduction, Share
from ..distributed.pieces import Piece
from ..formats import convert
from ..paddle_api import compat
from ..rules.base import Group
from ..rules.blocks import block_sizes, sum_blocks
from ..state.inventory import Inventory
from ..state.parameters import Slot
from ..state.settings import lines_of
from .check import Checked, saved_blocks
from .read import Saved


def converted(
    inventory: Inventory, groups: list[Group], checked: Mapping[Slot, Checked], is_foreign: bool
) -> dict[Slot, State]:
    """Returns new tensors for each of those parameters.

    `is_foreign` says, on every rank alike, that another optimizer saved the state. It may then have
    a number for each element where this one keeps one for each block.
    """
    settings_of = dict(zip(checked, inventory.settings_of(list(checked), groups)))
    means = _block_means(inventory, settings_of, checked) if is_foreign else {}
    states = {}
    for slot, (saved, steps, _) in checked.items():
        settings = settings_of[slot]
        place = compat.place_of(slot.weight)
        specs = settings.specs(slot.piece.state_shape)
        state = {"step": compat.full([1], steps, "int64", place)}
        for buffer in settings.buffers:
            if (slot, buffer.name) in means:
                state[buffer.name] = means[slot, buffer.name]
            else:
                state |= _converted_buffer(saved, buffer.name, specs, place)
        if "master" in saved.entries:
            # Converting a master takes the weights, which may be loaded later. The next step does.
            state["master"] = saved.entries["master"].copy_to(place)
        states[slot] = inventory.store.put_in_place(slot, settings, state)
    return states


def _converted_buffer(
    saved: Saved, name: str, specs: dict[str, Spec], place: compat.Place
) -> State:
    """Returns one buffer with its scales, as a copy if it was saved in the same format."""
    dtype, shape = specs[name]
    roles = [role for role in (name, scale_role(name)) if role in specs]
    needs_new_code = saved.has_old_code and scale_role(name) in specs
    if saved.entries[name].dtype == dtype and not needs_new_code:
        return {role: saved.entries[role].copy_to(place) for role in roles}
    return dict(zip(roles, convert.encoded(saved.parts(name, place), shape, dtype, place)))


def _block_means(
    inventory: Inventory, settings_of: Mapping[Slot, Settings], checked: Mapping[Slot, Checked]
) -> dict[tuple[Slot, str], Tensor]:
    """Returns, by slot and buffer, the block means of what was saved for each element."""
    algorithm = inventory.algorithm
    by_element = {
        slot: each.saved
        for slot, each in checked.items()
        if settings_of[slot].blocks
        and not saved_blocks(each.saved, algorithm, slot.piece.state_shape)
    }
    means = {}
    for name in (buffer.name for buffer in algorithm.declared if buffer.for_blocks):
        own_shares = {
            slot: _share_of_means(slot, settings_of[slot], saved, name)
            for slot, saved in by_element.items()
            if name in saved.entries
        }
        for slot, total in _added_over_ranks(inventory, own_shares).items():
            means[slot, name] = total.astype(settings_of[slot].real).clone()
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
