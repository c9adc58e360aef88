"""Whether saved state fits an optimizer. Nothing here changes the optimizer."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from paddle.optimizer import lr

from .. import formats
from ..common import checks
from ..common.errors import Unsupported
from ..common.request import FLOAT_DTYPES, Blocks, Moments, Settings, scale_role
from ..engine.parameters import Slot
from ..rules import rule_numbered
from ..rules.base import Algorithm
from . import record
from .read import Entry, Saved


class Checked(NamedTuple):
    """Saved state that fits its parameter."""

    saved: Saved
    steps: int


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
    return Checked(saved, _steps(saved, settings))


def checked_count(entry: Entry) -> int:
    steps = int(entry.number())
    if steps < 0:
        raise entry.mismatch("a count from 0 up", steps)
    if steps >= 2**53:
        raise entry.mismatch("a count below 2**53", steps)
    return steps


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
    """Drops the entries that this parameter's rule does not need, and no record lists."""
    rule = rule_numbered(settings.rule)
    needed = {*settings.roles, *rule.powers}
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


def _steps(saved: Saved, settings: Settings) -> int:
    """Returns the step count, which in a stock checkpoint only the powers of β tell."""
    if not saved.record:
        powers = rule_numbered(settings.rule).powers
        betas = {role: settings.constants[constant] for role, constant in powers.items()}
        return _steps_from_powers(saved, betas)
    steps = checked_count(saved.entries["step"])
    beta2 = saved.record["beta2"]
    if steps or not beta2 or saved.entries["beta2_pow_acc"].value is None:
        return steps
    # dist.load_state_dict may have filled our entries from a stock checkpoint, powers only.
    return _steps_from_powers(saved, {"beta2_pow_acc": beta2})


def _steps_from_powers(saved: Saved, betas: dict[str, float]) -> int:
    """`betas` has the β of each power, with β₁ first, whose power underflows first."""
    if not betas:
        return 0
    counts = [_steps_from_power(saved.entries[role], beta) for role, beta in betas.items()]
    known = [count for count in counts if count is not None]
    if not known:
        return record.LONG_AGO
    if abs(known[0] - known[-1]) <= 1:
        return known[-1]
    warnings.warn(
        "the checkpoint was saved with other betas; its step counts are taken from beta1's "
        "power, and are right only if beta1 is unchanged",
        stacklevel=2,
    )
    return known[0]


def _steps_from_power(entry: Entry, beta: float) -> int | None:
    if math.prod(entry.shape) != 1 or entry.dtype not in FLOAT_DTYPES:
        raise entry.mismatch("one floating-point number", f"{entry.dtype} {entry.shape}")
    try:
        return record.steps_from_power(entry.numpy(), beta)
    except Unsupported as error:
        raise Unsupported(f"checkpoint entry {entry.key!r}: {error}") from None


def checked_constant_rate(saved_scheduler: Any, constant: str | None) -> float | None:
    """Returns the saved rate, if there is one, for an optimizer whose rate is a constant."""
    _check_is_dict(saved_scheduler)
    if saved_scheduler:
        warnings.warn("the saved scheduler is ignored: this rate is constant", stacklevel=2)
    if not constant:
        return None
    return checks.number("the checkpoint's learning rate", float(constant))


def checked_scheduler_state(scheduler: lr.LRScheduler, saved: Any) -> dict[str, Any] | None:
    """Returns a copy of the saved state, if there is one, after trying it on a twin."""
    _check_is_dict(saved)
    if not saved:
        return None
    try:
        _twin(scheduler).set_state_dict(dict(saved))
    except (AssertionError, KeyError, RuntimeError, TypeError) as error:
        expected = f"the state of {type(scheduler).__name__}"
        raise Entry("LR_Scheduler", saved).mismatch(expected, list(saved)) from error
    return copy.deepcopy(dict(saved))


def _check_is_dict(saved: Any) -> None:
    if saved is not None and not isinstance(saved, Mapping):
        raise Entry("LR_Scheduler", saved).mismatch("a dict", type(saved).__name__)


def _twin(scheduler: lr.LRScheduler) -> lr.LRScheduler:
    """Returns a copy to try a load on. A deep one would also copy what a lambda's owner holds."""
    twin = copy.copy(scheduler)
    for name, value in vars(scheduler).items():
        if isinstance(value, lr.LRScheduler):
            setattr(twin, name, _twin(value))
    return twin
