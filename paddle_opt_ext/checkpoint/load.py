"""Loading a checkpoint: first check everything, then copy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
from paddle.optimizer.lr import LRScheduler

from ..distributed import dist_tensors
from ..distributed.exchange import Reduction, Share
from ..engine.parameters import Slot
from ..engine.state import decoded
from ..engine.step import Engine
from ..paddle_api import compat
from ..request import Lines, Settings, State
from ..rules.base import Group
from ..rules.blocks import block_sizes, sum_blocks
from .check import check_rate, check_state, saved_blocks
from .match import match
from .read import Saved, read
from .save import Run


@dataclass
class LoadReport:
    """What `set_state_dict` left out. With strict=True all three are empty.

    Attributes:
        missing: Parameters, or the scheduler, of which the checkpoint has nothing.
        unexpected: Entries that belong to no parameter.
        mismatched: For each parameter whose saved state does not fit, the reason.
    """

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    mismatched: dict[str, str] = field(default_factory=dict)


def load(run: Run, state: Mapping[str, Any], strict: bool) -> tuple[LoadReport, float | None]:
    """Also returns the saved constant rate, for the caller to set."""
    engine, local, groups, scheduler = run
    rule = engine.config.rule
    if not isinstance(state, Mapping):
        raise TypeError(f"state_dict must be a dict, not {type(state).__name__}")
    saved, unused = read(state, engine.store.prefix, rule)
    if strict and local and not saved:
        raise ValueError(
            f"the checkpoint has no optimizer state: expected entries such as "
            f"'{local[0].name}_{rule.declared[0].name}_0', "
            f"found {list(state)[:3] or 'an empty dict'}"
        )
    # Under sharding, the entries of other ranks' parameters are known, and passed over.
    own = {slot.origin or slot for slot in local}
    others = [slot for slot in engine.registry.slots if slot not in own]
    for slot in others:
        engine.inspect(slot)
    slots = sorted(local + others, key=lambda slot: slot.position)
    pairs = match(saved, slots, strict) if saved else {}

    report = LoadReport(unexpected=unused + [each.label for each in saved if each not in pairs])
    # Stock Paddle saves nothing for a parameter that has had no gradient yet.
    absent = set(local) - set(pairs.values())
    if not strict or (saved and saved[0].record):
        report.missing = [s.label for s in local if s in absent and not s.param.stop_gradient]
    restores, is_local = [], set(local)
    for each, slot in pairs.items():
        if slot not in is_local:
            continue
        if not each.entries:
            absent.add(slot)
            continue
        if not (slot.adapter.group or compat.has_storage(slot.param)):
            raise ValueError(f"parameter {slot.label} has no storage: initialize it before loading")
        settings = engine.settings(slot, groups)
        try:
            restores.append((each, slot, settings, check_state(rule, each, slot, settings)))
        except ValueError as error:
            if strict:
                raise
            report.mismatched[slot.label] = str(error)
    constant_rate = saved[0].record.get("rate") if saved else None
    rate = check_rate(scheduler, state.get("LR_Scheduler"), constant_rate, report.missing)
    if strict and (report.unexpected or report.missing):
        faults = [f"entry {key!r} belongs to no parameter" for key in report.unexpected[:3]]
        faults += [f"there is no entry for {label}" for label in report.missing[:3]]
        raise ValueError(f"the checkpoint does not fit: {'; '.join(faults)}. See strict=False.")

    states = {
        slot: _copied(each, slot, settings, steps) for each, slot, settings, steps in restores
    }
    by_element = [
        s for each, s, *_ in restores if not saved_blocks(each, rule, s.piece.state_shape)
    ]
    foreign = saved[0].record.get("rule") != rule.name if saved else "format_version" not in state
    restore(engine, groups, states, by_element if foreign else None)
    for each, slot, *_ in restores:
        slot.noise_key = each.record.get("noise_key", slot.noise_key)
    matched = set(pairs.values())
    for slot in absent:
        if strict or slot in matched:
            _reset(engine, slot)
    if isinstance(rate, dict):
        cast(LRScheduler, scheduler).set_state_dict(rate)
        return report, None
    return report, rate


def _copied(saved: Saved, slot: Slot, settings: Settings, steps: int) -> State:
    place = compat.place_of(slot.weight)
    roles = [role for role in saved.entries if role in settings.roles and role != "step"]
    state = {role: saved.entries[role].copy_to(place) for role in roles}
    return {**state, "step": compat.from_numpy([steps], "int64", place)}


def restore(
    engine: Engine,
    groups: list[Group],
    states: dict[Slot, State],
    by_element: Sequence[Slot] | None,
) -> None:
    """Converts each state and puts it in place.

    `by_element` have a number for each element where the rule may keep one for each block. It is
    None for the rule's own state, on every rank.
    """
    store = engine.store
    for buffer in engine.config.rule.declared if by_element is not None else ():
        if buffer.for_blocks:
            _average(engine, groups, {slot: states[slot] for slot in by_element or ()}, buffer.name)
    for slot, given in states.items():
        settings = engine.settings(slot, groups)
        state = store.converted(slot, settings, given)
        if "master" in given:
            # Converting a master takes the weights, which may be loaded later. The next step does.
            state["master"] = store.put_in_place(slot, settings, "master", given["master"])
        store.set(
            slot, _into_old_storage(store.get(slot), state) if engine.config.capturable else state
        )
    engine.validate = True


def _average(engine: Engine, groups: list[Group], states: dict[Slot, State], role: str) -> None:
    """Replaces that buffer by its mean over each block, of which other ranks may hold parts."""
    means: dict[Slot, np.ndarray] = {}
    for slot, state in states.items():
        settings = engine.settings(slot, groups)
        if role in state and (blocks := settings.blocks):
            values = decoded(state, role, compat.place_of(slot.weight)).reshape([-1])
            values = compat.flat_view(values, 0, values.shape[0] - settings.padding)
            lines = Lines(0, blocks.lines) if slot.piece.mesh else settings.lines
            sums = sum_blocks(values, blocks, lines) if values.shape[0] else 0
            means[slot] = sums / block_sizes(blocks, settings.total_size)
    starts = np.cumsum([0, *map(len, means.values())])
    shares = [
        Share(piece, np.full(blocks, -1) if row is None else starts[row] + np.arange(blocks))
        for piece, blocks, row in engine.members(list(means))
        if blocks and not piece.mesh
    ]
    totals = compat.from_numpy(
        np.concatenate([*means.values(), [0]]), "float64", compat.default_place()
    )
    Reduction(shares, totals.place)(totals)
    for slot, start, end in zip(means, starts, starts[1:]):
        states[slot][role] = totals[start:end].astype(engine.settings(slot, groups).real).clone()
        states[slot].pop(f"{role}_scale", None)


def _reset(engine: Engine, slot: Slot) -> None:
    """It had no state then, so it has none now."""
    if not engine.config.capturable:
        return engine.store.drop(slot)
    for tensor in engine.store.get(slot).values():
        dist_tensors.local(tensor).zero_()


def _into_old_storage(old: State, new: State) -> State:
    """A captured graph holds the addresses of the state."""
    fitting = [role for role in new if role in old and old[role].dtype == new[role].dtype]
    for role in fitting:
        compat.overwrite(dist_tensors.local(old[role]), dist_tensors.local(new[role]))
    if "master" in old and "master" not in new:
        dist_tensors.local(old["master"]).zero_()  # the parameter then counts alone
        fitting.append("master")
    return {**new, **{role: old[role] for role in fitting}}
