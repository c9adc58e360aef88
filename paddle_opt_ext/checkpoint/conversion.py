"""Making checked, saved state into what the options call for."""

from __future__ import annotations

import math

import numpy as np
from paddle import Tensor

from ..backends import convert
from ..distributed.exchange import Reduction, Share
from ..distributed.pieces import Piece
from ..engine.parameters import Slot
from ..engine.settings import lines_of
from ..engine.step import Engine
from ..paddle_api import compat
from ..request import State
from ..rules.base import Group
from ..rules.blocks import block_sizes, sum_blocks
from .check import saved_blocks
from .read import Saved


def converted(
    engine: Engine,
    groups: list[Group],
    checked: dict[Slot, tuple[Saved, int]],
    is_foreign: bool,
) -> dict[Slot, State]:
    """Copies of those states and step counts, in the formats and places now called for.

    `is_foreign`, on every rank alike: they may have a number for each element where the rule keeps
    one for each block.
    """
    store, rule, states = engine.store, engine.config.rule, {}
    by_element = {
        slot: saved
        for slot, (saved, _) in checked.items()
        if is_foreign and not saved_blocks(saved, rule, slot.piece.state_shape)
    }
    roles = [buffer.name for buffer in rule.declared if buffer.for_blocks and is_foreign]
    means = {role: _block_means(engine, groups, by_element, role) for role in roles}
    for slot, (saved, steps) in checked.items():
        settings, place = engine.settings(slot, groups), compat.place_of(slot.weight)
        state = {"step": compat.from_numpy([steps], "int64", place)}
        specs = settings.specs(slot.piece.state_shape)
        for role in (buffer.name for buffer in settings.buffers):
            (dtype, shape), pair = specs[role], [r for r in (role, f"{role}_scale") if r in specs]
            if slot in means.get(role, ()):
                state[role] = means[role][slot]
            elif saved.entries[role].dtype == dtype and not (saved.has_old_code and pair[1:]):
                state |= {each: saved.entries[each].copy_to(place) for each in pair}
            else:
                state |= zip(pair, convert.encoded(saved.parts(role, place), shape, dtype, place))
        if "master" in saved.entries:
            # Converting a master takes the weights, which may be loaded later. The next step does.
            state["master"] = saved.entries["master"].copy_to(place)
        states[slot] = {r: store.put_in_place(slot, settings, r, t) for r, t in state.items()}
    return states


def _block_means(
    engine: Engine, groups: list[Group], saved: dict[Slot, Saved], role: str
) -> dict[Slot, Tensor]:
    """Of that buffer over each block, of which other ranks may hold parts."""
    means: dict[Slot, np.ndarray] = {}
    for slot, each in saved.items():
        settings = engine.settings(slot, groups)
        if role in each.entries and (blocks := settings.blocks):
            piece = Piece.whole(slot.piece.shape) if slot.piece.mesh else slot.piece
            left = piece.slice.elements if piece.slice else range(math.prod(piece.local_shape))
            sums = np.zeros(blocks.number)
            for part in each.parts(role, compat.place_of(slot.weight)):
                own, left = left[: part.shape[0]], left[part.shape[0] :]
                if own:
                    lines = lines_of(blocks, piece.sliced(own.start, own.stop, 1, ()))
                    sums += sum_blocks(compat.flat_view(part, 0, len(own)), blocks, lines)
            means[slot] = sums / block_sizes(blocks, settings.total_size)
    starts = np.cumsum([0, *map(len, means.values())])
    shares = [
        Share(piece, np.full(blocks, -1) if row is None else starts[row] + np.arange(blocks))
        for piece, blocks, row in engine.members(list(means))
        if blocks and not piece.mesh
    ]
    joined = np.concatenate([*means.values(), [0]])
    totals = compat.from_numpy(joined, "float64", compat.default_place())
    Reduction(shares, totals.place)(totals)
    return {
        slot: totals[start:end].astype(engine.settings(slot, groups).real).clone()
        for slot, start, end in zip(means, starts, starts[1:])
    }
