"""Whether saved state fits an optimizer, and is sound. Nothing here changes the optimizer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from .. import formats
from ..common.errors import Unsupported
from ..common.request import FLOAT_DTYPES, Blocks, Moments, Settings, scale_role
from ..formats import convert, int8
from ..paddle_api import compat
from ..rules import rule_numbered
from ..rules.base import Algorithm
from ..state.parameters import Slot
from . import powers
from .legacy import checkpoints as legacy
from .read import Entry, Saved
from .save import RankView

_ONE_BLOCK = Blocks(by_column=False, lines=1)


class Checked(NamedTuple):
    """Saved state that fits its parameter."""

    saved: Saved
    settings: Settings  # of the parameter
    steps: int
    betas: powers.Betas  # that the moments were made with
    blocks: Blocks | None = None  # of the saved second moment, unless it is for each element


def check(
    view: RankView, found: Mapping[Slot, Saved], strict: bool
) -> tuple[dict[Slot, Checked], dict[str, str]]:
    """Returns the state that can become its parameter's, and by label why the rest cannot.

    A strict check raises for the first fault.
    """
    algorithm = view.inventory.algorithm
    slots = [slot for slot, saved in found.items() if saved.entries]
    for slot in slots:
        if not (slot.adapter.group or compat.has_storage(slot.param)):
            raise Unsupported(
                f"parameter {slot.label} has no storage: initialize it before loading"
            )
    checked, faults = {}, {}
    for slot, settings in zip(slots, view.inventory.settings_of(slots, view.groups)):
        try:
            checked[slot] = _check_one(algorithm, found[slot], slot, settings)
        except Unsupported as refusal:
            faults[slot] = str(refusal)
    faults |= _faults_in_values(checked)
    if strict and faults:
        raise Unsupported(next(iter(faults.values())))
    checked = {slot: each for slot, each in checked.items() if slot not in faults}

    counted = {slot: each for slot, each in checked.items() if each.steps and each.betas}
    has_records = any(each.saved.record for each in counted.values())
    has_codes = any(scale_role("moment2") in each.saved.entries for each in counted.values())
    host = compat.host_place()
    second_moments = (each.saved.parts("moment2", host, whole=False) for each in counted.values())
    if counted and not has_codes and legacy.must_restart(second_moments, has_records):
        checked |= {slot: each._replace(steps=0) for slot, each in counted.items()}
    return checked, {slot.label: fault for slot, fault in faults.items()}


# One parameter's entries.


def _check_one(algorithm: Algorithm, saved: Saved, slot: Slot, settings: Settings) -> Checked:
    _leave_out_unused(saved, settings)
    for role, entry in saved.entries.items():
        if not (saved.record and role.endswith("_pow_acc")):  # ours has the count itself
            entry.check_present()
    _check_fit(algorithm, saved, slot, settings)
    blocks = _checked_blocks(algorithm, saved, slot, settings)
    _check_specs(saved, slot, settings, blocks)
    if settings.buffers:
        check_dtype(saved.record, saved.entries[settings.buffers[0].name])

    betas = powers.betas_of(settings)
    if saved.record:  # which lacks β₁ before format 4
        betas |= {name: saved.record[name] for name in betas if saved.record.get(name) is not None}
        steps = int(saved.entries["step"].number())
        if not 0 <= steps < 2**53:
            expected = "a count from 0 up" if steps < 0 else "a count below 2**53"
            raise saved.entries["step"].mismatch(expected, steps)
        if steps or not {f"{name}_pow_acc" for name in betas} <= set(saved.filled_roles):
            return Checked(saved, settings, steps, betas, blocks)

    # Only the powers tell stock's count, also if dist.load_state_dict has put it into our entries.
    found = {name: saved.entries[f"{name}_pow_acc"].as_power_of(betas[name]) for name in betas}
    steps = powers.count_from(list(found.values())) if found else 0
    betas = {name: power.saved_beta(steps) for name, power in found.items()}
    return Checked(saved, settings, steps, betas, blocks)


def _leave_out_unused(saved: Saved, settings: Settings) -> None:
    """Drops the entries that this parameter's rule does not need, and that it can do without."""
    rule = rule_numbered(settings.rule)
    needed = {*settings.roles, *rule.powers}
    for buffer in rule.declared:
        is_only_zeros = saved.record and buffer.name not in saved.record["entries"]
        if buffer.gapless and (is_only_zeros or buffer.name not in needed):
            saved.entries.pop(buffer.name, None)
            saved.entries.pop(scale_role(buffer.name), None)
    for role, entry in list(saved.entries.items()):
        if role in needed or role in saved.record.get("entries", ()):
            continue
        # Of a stock checkpoint every buffer was expected, but Muon's matrices have only one.
        was_only_expected = entry.value is None and not saved.record
        if was_only_expected or role in rule.saved_when_unused:
            del saved.entries[role]


def _check_fit(algorithm: Algorithm, saved: Saved, slot: Slot, settings: Settings) -> None:
    """Raises if the state is of another optimizer, shape or rank, or has other buffers."""
    saved_by = saved.record.get("rule", algorithm.name)
    if saved_by not in (algorithm.name, *algorithm.also_loads):
        raise saved.first.mismatch(f"state of {algorithm.name}", f"state of {saved_by}")
    if saved.shape != slot.piece.state_shape:
        raise saved.first.mismatch(f"shape {slot.piece.state_shape}", saved.shape)
    location = saved.record.get("location")
    if saved.record.get("version", 1) > 1 and location != slot.piece.location:
        expected = f"this rank's part of the parameter, which lies at {slot.piece.location}"
        raise saved.first.mismatch(expected, f"another rank's, from {location}")

    hint = f" (see {algorithm.buffers_depend_on})" if algorithm.buffers_depend_on else ""
    for buffer in algorithm.declared:
        is_needed = buffer.name in settings.roles
        if is_needed and buffer.name not in saved.entries:
            raise saved.first.mismatch(f"state with {buffer.name}{hint}", "state without")
        if not is_needed and buffer.name in saved.entries:
            raise saved.first.mismatch(f"state without {buffer.name}{hint}", "state with")


def _checked_blocks(
    algorithm: Algorithm, saved: Saved, slot: Slot, settings: Settings
) -> Blocks | None:
    """Returns the saved blocks, if they are the parameter's or can be turned into them."""
    blocks = Blocks(*saved.record["blocks"]) if saved.record.get("blocks") else None
    second = next((saved.entries[each.name] for each in settings.buffers if not each.signed), None)
    if not saved.record and second and second.shape == [1] and slot.piece.state_shape != [1]:
        blocks = _ONE_BLOCK  # PaddleFormers' AdamWMini keeps one scalar for each tensor
    is_foreign = saved.record.get("rule") != algorithm.name
    can_be_averaged = blocks is None and is_foreign  # into any blocks
    if blocks == settings.blocks or can_be_averaged:
        return blocks
    entry = saved.entries[settings.buffers[-1].name] if settings.buffers else saved.first
    found = f"shape {entry.shape} for {blocks or 'elements'}"
    if blocks == _ONE_BLOCK:
        found += ' (it needs AdamWMini with partition="tensor")'
    if blocks and blocks.rows:
        found += ' (it needs AdamWMini with partition="factored")'
    raise entry.mismatch(f"the partition {settings.blocks or 'by element'}", found)


def _check_specs(saved: Saved, slot: Slot, settings: Settings, blocks: Blocks | None) -> None:
    """Raises for an entry of the wrong shape, or of a dtype that its format does not have."""

    def expect(role: str, dtypes: tuple[str, ...], shape: list[int]) -> None:
        entry = saved.entries[role]
        if entry.shape != shape:
            raise entry.mismatch(f"shape {shape}", entry.shape)
        if entry.dtype not in dtypes:
            raise entry.mismatch(" or ".join(dtypes), entry.dtype)

    own_shape = slot.piece.state_shape
    for buffer in settings.buffers:
        shape = [blocks.number] if blocks and buffer.for_blocks else own_shape
        if scale_role(buffer.name) not in saved.entries:
            expect(buffer.name, FLOAT_DTYPES, shape)
            continue
        for role, (dtype, coded_shape) in Moments.INT8.specs(buffer, shape, "float32").items():
            expect(role, (dtype,), coded_shape)
    if "master" in saved.entries:
        expect("master", (formats.master_dtype_of_key(saved.entries["master"].key),), own_shape)
    if "step" in saved.entries:
        expect("step", ("int64",), [1])


def check_dtype(facts: Mapping[str, Any], first_buffer: Entry) -> None:
    """Raises if a load in place has put the bits of one dtype into a tensor of another."""
    if facts.get("dtype", first_buffer.dtype) != first_buffer.dtype:
        raise Unsupported(
            f"checkpoint entry {first_buffer.key!r} was saved as {facts['dtype']}, and has been "
            f"read as {first_buffer.dtype}. Load it with the moment_format that saved it."
        )


# The values of all parameters.


def _faults_in_values(checked: Mapping[Slot, Checked]) -> dict[Slot, str]:
    """Returns what is wrong in the buffers and the float32 masters.

    Entries of one role and dtype are screened together, in parts of a bounded size. Only if that
    finds something is each one looked at, to name it.
    """
    alike: dict[tuple[str, bool, str], dict[Slot, Saved]] = defaultdict(dict)
    for slot, (saved, settings, *_) in checked.items():
        for buffer in settings.buffers:
            alike[buffer.name, buffer.signed, saved.entries[buffer.name].dtype][slot] = saved
        if "master" in saved.entries and saved.entries["master"].dtype == "float32":
            alike["master", True, "float32"][slot] = saved

    faults: dict[Slot, str] = {}
    for (role, signed, _), members in alike.items():
        if _are_surely_sound(list(members.values()), role, signed):
            continue
        for slot, saved in members.items():
            parts = saved.parts(role, compat.default_place(), whole=False)
            if not all(compat.item(_are_sound(part, signed)) for part in parts):
                expected = "finite values" if signed else "values from 0 up"
                fault = saved.entries[role].mismatch(expected, "others, or NaN")
                faults.setdefault(slot, str(fault))
    return faults


def _are_surely_sound(members: list[Saved], role: str, signed: bool) -> bool:
    is_coded = formats.moment_format_storing(members[0].entries[role].dtype).group_size > 1
    if is_coded and any(each.has_old_code for each in members):
        return False
    # The scales alone tell which values codes can stand for, and they are few.
    screened = scale_role(role) if is_coded else role
    sources = [each.entries[screened].source(whole=is_coded) for each in members]
    # What is in host memory is looked at there, since offloaded state may not fit the device.
    place = compat.place_of(sources[0]) if isinstance(sources[0], Tensor) else compat.host_place()
    if place.is_cuda_pinned_place():
        place = compat.host_place()
    parts = convert.joined_parts(sources, place)
    if is_coded:
        return all(compat.item(int8.allow_only_sound_values(part, signed)) for part in parts)
    verdicts = [_are_sound(convert.decode_moment(part, None), signed) for part in parts]
    return all(map(compat.item, verdicts))


def _are_sound(values: Tensor, signed: bool) -> Tensor:
    """A second moment of inf is what a huge gradient leaves, so a run can go on with it."""
    return (paddle.isfinite(values) if signed else values >= compat.scalar_like(values, 0)).all()
