"""Whether saved state fits an optimizer. Nothing here changes the optimizer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from .. import formats
from ..common.errors import Unsupported
from ..common.request import FLOAT_DTYPES, Blocks, Moments, Settings, scale_role
from ..rules import rule_numbered
from ..rules.base import Algorithm
from ..state.parameters import Slot
from . import betas
from .read import Entry, Saved


class Checked(NamedTuple):
    """Saved state that fits its parameter."""

    saved: Saved
    steps: int
    betas: betas.Betas  # that the moments were made with


def check_state(algorithm: Algorithm, saved: Saved, slot: Slot, settings: Settings) -> Checked:
    """Raises unless the saved state can become the slot's. values.py checks its numbers."""
    _leave_out_unused(saved, settings)
    for role, entry in saved.entries.items():
        if not (saved.record and role.endswith("_pow_acc")):  # ours has the count itself
            entry.check_present()
    _check_owner(algorithm, saved, slot)
    _check_buffers_present(algorithm, saved, settings)
    blocks = _checked_blocks(algorithm, saved, slot, settings)
    _check_specs(saved, slot, settings, blocks)
    if settings.buffers:
        check_dtype(saved.record, saved.entries[settings.buffers[0].name])
    return Checked(saved, *count_and_betas(saved, settings))


def _checked_count(entry: Entry) -> int:
    steps = int(entry.number())
    if steps < 0:
        raise entry.mismatch("a count from 0 up", steps)
    if steps >= 2**53:
        raise entry.mismatch("a count below 2**53", steps)
    return steps


def check_dtype(facts: Mapping[str, Any], first_buffer: Entry) -> None:
    """Raises if a load in place has put the bits of one dtype into a tensor of another."""
    if facts.get("dtype", first_buffer.dtype) != first_buffer.dtype:
        raise Unsupported(
            f"checkpoint entry {first_buffer.key!r} was saved as {facts['dtype']}, and has been "
            f"read as {first_buffer.dtype}. Load it with the moment_format that saved it."
        )


def saved_blocks(saved: Saved, algorithm: Algorithm, shape: list[int]) -> Blocks | None:
    """Returns the blocks of the saved second moment, or None if it has a value for each element."""
    if saved.record:
        return Blocks(*saved.record["blocks"]) if saved.record["blocks"] else None
    for buffer in algorithm.declared:
        if not buffer.signed and buffer.name in saved.entries:
            # PaddleFormers' AdamWMini keeps one scalar for each tensor.
            is_scalar = saved.entries[buffer.name].shape == [1] and shape != [1]
            return Blocks(by_column=False, lines=1) if is_scalar else None
    return None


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


def _check_owner(algorithm: Algorithm, saved: Saved, slot: Slot) -> None:
    """Raises if the state is of another optimizer, shape or rank."""
    saved_by = saved.record.get("rule", algorithm.name)
    if saved_by not in (algorithm.name, *algorithm.also_loads):
        raise saved.first.mismatch(f"state of {algorithm.name}", f"state of {saved_by}")
    if saved.shape != slot.piece.state_shape:
        raise saved.first.mismatch(f"shape {slot.piece.state_shape}", saved.shape)
    location = saved.record.get("location")
    if saved.record.get("version", 1) > 1 and location != slot.piece.location:
        expected = f"this rank's part of the parameter, which lies at {slot.piece.location}"
        raise saved.first.mismatch(expected, f"another rank's, from {location}")


def _check_buffers_present(algorithm: Algorithm, saved: Saved, settings: Settings) -> None:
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
    blocks = saved_blocks(saved, algorithm, slot.piece.state_shape)
    is_foreign = saved.record.get("rule") != algorithm.name
    can_be_averaged = blocks is None and is_foreign  # into any blocks
    if blocks == settings.blocks or can_be_averaged:
        return blocks
    entry = saved.entries[settings.buffers[-1].name] if settings.buffers else saved.first
    found = f"shape {entry.shape} for {blocks or 'elements'}"
    if blocks == Blocks(by_column=False, lines=1):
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


def count_and_betas(saved: Saved, settings: Settings) -> tuple[int, betas.Betas]:
    """Returns the step count and the betas, which in a stock checkpoint only the powers tell."""
    own = betas.of_settings(settings)
    if not saved.record:
        return betas.from_powers(saved.entries, own)
    steps = _checked_count(saved.entries["step"])
    powers = [saved.entries.get(f"{name}_pow_acc") for name in own]
    if steps or any(power is None or power.value is None for power in powers):
        return steps, betas.of_record(saved.record, own)
    # dist.load_state_dict may have filled our entries from a stock checkpoint, powers only.
    return betas.from_powers(saved.entries, betas.of_record(saved.record, own))
