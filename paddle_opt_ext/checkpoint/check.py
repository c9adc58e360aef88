"""Whether saved state fits an optimizer. Nothing here changes either."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Mapping
from typing import Any

import paddle
from paddle.optimizer import lr

from .. import checks
from ..engine.parameters import Slot
from ..paddle_api import compat
from ..request import FLOAT_DTYPES, GROUP, Blocks, Settings
from ..rules import powers_of
from ..rules.base import Rule
from . import record
from .read import Entry, Saved

_SPLIT_DTYPES = {"split32_0": "int16", "split24_0": "int8"}  # by the end of a master's key


def check_state(rule: Rule, saved: Saved, slot: Slot, settings: Settings) -> int:
    """Raises unless the saved state can become the slot's. Returns its step count."""
    powers = powers_of(settings)
    unused = [r for r, e in saved.entries.items() if e.value is None and not saved.record]
    for role in set(unused) - {*settings.roles, *powers}:  # Muon's matrices have only a momentum
        del saved.entries[role]
    entries, first, shape = saved.entries, saved.first, slot.piece.state_shape
    for role, entry in entries.items():
        if not (saved.record and role.endswith("_pow_acc")):
            entry.check_present()
    saved_rule = saved.record.get("rule", rule.name)
    if saved_rule not in (rule.name, *rule.also_loads):
        raise first.mismatch(f"state of {rule.name}", f"state of {saved_rule}")
    if first.shape != shape:
        raise first.mismatch(f"shape {shape}", first.shape)
    location = saved.record.get("location")
    if saved.record.get("version", 1) > 1 and location != slot.piece.location:
        expected = f"this rank's part of the parameter, which lies at {slot.piece.location}"
        raise first.mismatch(expected, f"another rank's, from {location}")
    for name in (buffer.name for buffer in rule.declared):
        if (name in settings.roles) != (name in entries):
            wanted, found = ("without", "with") if name in entries else ("with", "without")
            cause = "routing_summary()" if rule.has_matrices else "amsgrad"
            raise first.mismatch(f"state {wanted} {name} (see {cause})", f"state {found}")

    blocks, own_blocks = saved_blocks(saved, rule, shape), settings.blocks
    last = entries[settings.buffers[-1].name]
    # Second moments for each element can be averaged into any blocks.
    averaged = blocks is None and (not saved.record or saved_rule != rule.name)
    if blocks != own_blocks and not averaged:
        hint = ' (it needs AdamWMini with partition="tensor")' if blocks == Blocks(False, 1) else ""
        expected = f"the partition {own_blocks or 'by element'}"
        raise last.mismatch(expected, f"shape {last.shape} for {blocks or 'elements'}{hint}")

    def expect(role: str, dtypes: tuple[str, ...], expected_shape: list[int]) -> None:
        entry = entries[role]
        if entry.shape != expected_shape:
            raise entry.mismatch(f"shape {expected_shape}", entry.shape)
        if entry.dtype not in dtypes:
            raise entry.mismatch(" or ".join(dtypes), entry.dtype)

    for name, signed, for_blocks, _ in settings.buffers:
        coded = f"{name}_scale" in entries
        dtypes = ("int8" if signed else "uint8",) if coded else FLOAT_DTYPES
        expect(name, dtypes, [blocks.number] if blocks and for_blocks else shape)
        if coded:
            expect(f"{name}_scale", ("bfloat16",), [-(-math.prod(shape) // GROUP)])
    if "master" in entries:
        ending = entries["master"].key.rpartition("_master_")[2]
        expect("master", (_SPLIT_DTYPES.get(ending, "float32"),), shape)
    if "step" in entries:
        expect("step", ("int64",), [1])
    check_values(saved, settings)
    return _steps(saved, {role: settings.constants[at] for role, at in reversed([*powers.items()])})


def check_values(saved: Saved, settings: Settings) -> None:
    """A second moment of inf is what a huge gradient leaves, so a run can go on with it."""
    signs = {buffer.name: buffer.signed for buffer in settings.buffers}
    if "master" in saved.entries and saved.entries["master"].dtype == "float32":
        signs["master"] = True
    for role, signed in signs.items():
        for part in saved.parts(role, compat.default_place(), whole=False):
            if not (paddle.isfinite(part) if signed else part >= 0).all():
                expected = "finite values" if signed else "values from 0 up"
                raise saved.entries[role].mismatch(expected, "others, or NaN")
    if "step" in saved.entries and not 0 <= (steps := saved.entries["step"].number()) < 2**53:
        raise saved.entries["step"].mismatch(
            "a count from 0 up" if steps < 0 else "a count below 2**53", steps
        )


def saved_blocks(saved: Saved, rule: Rule, shape: list[int]) -> Blocks | None:
    if saved.record:
        return Blocks(*saved.record["blocks"]) if saved.record["blocks"] else None
    # PaddleFormers' AdamWMini keeps one scalar for each tensor.
    unsigned = [
        saved.entries[b.name] for b in rule.declared if b.name in saved.entries and not b.signed
    ]
    return Blocks(False, 1) if unsigned and unsigned[0].shape == [1] != shape else None


def _steps(saved: Saved, betas: dict[str, float]) -> int:
    """`betas` has the β of each of stock Paddle's powers, the slowest to decay first."""
    entries = saved.entries
    if saved.record:
        steps = int(entries["step"].numpy()[0])
        if steps or not saved.record["beta2"] or entries["beta2_pow_acc"].value is None:
            return steps
        # dist.load_state_dict may have filled our entries from a stock checkpoint, powers only.
        betas = {"beta2_pow_acc": saved.record["beta2"]}
    counts = []
    for role, beta in betas.items():
        entry = entries[role]
        if math.prod(entry.shape) != 1 or entry.dtype not in FLOAT_DTYPES:
            raise entry.mismatch("one floating-point number", f"{entry.dtype} {entry.shape}")
        try:
            counted = record.steps_from_power(entry.numpy(), beta)
        except ValueError as error:
            raise ValueError(f"checkpoint entry {entry.key!r}: {error}") from None
        counts += [] if counted is None else [counted]
    if counts and abs(counts[0] - counts[-1]) > 1:
        warnings.warn(
            "the checkpoint was saved with other betas; its step counts are taken from beta1's "
            "power, and are right only if beta1 is unchanged",
            stacklevel=5,
        )
        return counts[-1]
    return counts[0] if counts else record.LONG_AGO if betas else 0


def check_rate(
    scheduler: float | lr.LRScheduler, saved: Any, constant: str | None, missing: list[str]
) -> dict[str, Any] | float | None:
    """The scheduler's state as a dict, the constant rate as a float, or None."""
    entry = Entry("LR_Scheduler", saved)
    if saved is not None and not isinstance(saved, Mapping):
        raise entry.mismatch("a dict", type(saved).__name__)
    if not isinstance(scheduler, lr.LRScheduler):
        if saved:
            warnings.warn("the saved scheduler is ignored: this rate is constant", stacklevel=4)
        return (
            checks.number("the checkpoint's learning rate", float(constant)) if constant else None
        )
    if not saved:
        missing.append("LR_Scheduler")
        return None
    try:
        _stand_in(scheduler).set_state_dict(dict(saved))
    except (AssertionError, KeyError, RuntimeError, TypeError) as error:
        raise entry.mismatch(f"the state of {type(scheduler).__name__}", list(saved)) from error
    return copy.deepcopy(dict(saved))


def _stand_in(scheduler: lr.LRScheduler) -> lr.LRScheduler:
    """A copy to try a load on. A deep one would also copy whatever a lambda's owner holds."""
    twin = copy.copy(scheduler)
    for name, value in vars(scheduler).items():
        if isinstance(value, lr.LRScheduler):
            setattr(twin, name, _stand_in(value))
    return twin
