"""Loading a checkpoint: first check everything, then copy."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from paddle.optimizer import lr

from .. import compat, options
from ..batch import FLOAT_DTYPES, GROUP, MOMENT_ROLES, Rule, Settings
from ..blocks import Blocks, block_means
from ..distributed import shards
from ..parameters import Slot
from ..state import decoded
from . import record
from .match import match
from .read import Entry, Saved, read

if TYPE_CHECKING:
    from ..optimizer import FusedOptimizer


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


def load(optimizer: FusedOptimizer, state: Mapping[str, Any], strict: bool) -> LoadReport:
    if not isinstance(state, Mapping):
        raise TypeError(f"state_dict must be a dict, not {type(state).__name__}")
    saved, unused = read(state, optimizer._store.prefix)
    local = optimizer._local_slots()
    if strict and local and not saved:
        raise ValueError(
            f"the checkpoint has no optimizer state: expected entries such as "
            f"'{local[0].name}_moment1_0', found {list(state)[:3] or 'an empty dict'}"
        )
    # Under sharding, the entries of other ranks' parameters are known, and passed over.
    own = {slot.origin or slot for slot in local}
    others = [slot for slot in optimizer._registry.slots if slot not in own]
    slots = sorted(local + others, key=lambda slot: slot.position)
    pairs = match(saved, slots, strict) if saved else {}

    report = LoadReport(unexpected=unused + [each.label for each in saved if each not in pairs])
    # Stock Paddle saves nothing for a parameter that has had no gradient yet.
    absent = set(local) - set(pairs.values())
    if not strict or (saved and saved[0].record):
        report.missing = [s.label for s in local if s in absent and not s.param.stop_gradient]
    groups, restores, is_local = optimizer._planner.group_options(), [], set(local)
    for each, slot in pairs.items():
        if slot not in is_local:
            continue
        if not each.entries:
            absent.add(slot)
            continue
        if not compat.has_storage(slot.param):
            raise ValueError(f"parameter {slot.label} has no storage: initialize it before loading")
        optimizer._planner.inspect(slot)
        settings = optimizer._planner.settings(slot, groups[slot.group])
        try:
            restores.append((each, slot, settings, _check(optimizer, each, slot, settings)))
        except ValueError as error:
            if strict:
                raise
            report.mismatched[slot.label] = str(error)
    constant_rate = saved[0].record.get("rate") if saved else None
    rate = _check_rate(optimizer, state.get("LR_Scheduler"), constant_rate, report)
    if strict and (report.unexpected or report.missing):
        faults = [f"entry {key!r} belongs to no parameter" for key in report.unexpected[:3]]
        faults += [f"there is no entry for {label}" for label in report.missing[:3]]
        raise ValueError(f"the checkpoint does not fit: {'; '.join(faults)}. See strict=False.")

    optimizer._lent.clear()
    optimizer._stepper.careful = True
    for restore in restores:
        _restore(optimizer, *restore)
    matched = set(pairs.values())
    for slot in absent:
        if strict or slot in matched:
            _reset(optimizer, slot)
    if isinstance(rate, dict):
        optimizer._learning_rate.set_state_dict(rate)
    elif rate is not None:
        optimizer.set_lr(rate)
    optimizer.refresh_lr()
    return report


def _check(optimizer: FusedOptimizer, saved: Saved, slot: Slot, settings: Settings) -> int:
    """Raises unless the saved state can become the slot's. Returns its step count."""
    entries, shape = saved.entries, list(slot.param.shape)
    for role, entry in entries.items():
        if not (saved.record and role.endswith("_pow_acc")):
            entry.check_present()
    first, second = entries["moment1"], entries["moment2"]

    own_rule = record.RULE_NAMES[optimizer._rule]
    rule = saved.record.get("rule", own_rule)
    if rule != own_rule and (rule, optimizer._rule) != (
        record.RULE_NAMES[Rule.ADAMW],
        Rule.ADAM_MINI,
    ):
        raise first.mismatch(f"state of {own_rule}", f"state of {rule}")
    if first.shape != shape:
        raise first.mismatch(f"shape {shape}", first.shape)

    blocks, own_blocks = _saved_blocks(saved, shape), Blocks.of(settings)
    # AdamW's second moments can be averaged into any blocks.
    averaged = blocks is None and (not saved.record or rule != own_rule)
    if blocks != own_blocks and not averaged:
        hint = ' (it needs AdamWMini with partition="tensor")' if blocks == Blocks(False, 1) else ""
        expected = f"the partition {own_blocks or 'by element'}"
        raise second.mismatch(expected, f"shape {second.shape} for {blocks or 'elements'}{hint}")
    if averaged and own_blocks and slot.shard and slot.shard.split and not slot.param.is_dist():
        raise second.mismatch("Adam-mini state for a tensor-parallel weight", "AdamW state")
    if settings.amsgrad != ("moment2_max" in entries):
        found = "one saved without" if settings.amsgrad else "one saved with amsgrad"
        raise second.mismatch(f"a checkpoint for amsgrad={settings.amsgrad}", found)

    def expect(role: str, dtypes: tuple[str, ...], expected_shape: list[int]) -> None:
        entry = entries[role]
        if entry.shape != expected_shape:
            raise entry.mismatch(f"shape {expected_shape}", entry.shape)
        if entry.dtype not in dtypes:
            raise entry.mismatch(" or ".join(dtypes), entry.dtype)

    for role in filter(entries.get, MOMENT_ROLES):
        coded = f"{role}_scale" in entries
        dtypes = ("int8" if role == "moment1" else "uint8",) if coded else FLOAT_DTYPES
        expect(role, dtypes, [blocks.number] if blocks and role != "moment1" else shape)
        if coded:
            expect(f"{role}_scale", ("bfloat16",), [-(-math.prod(shape) // GROUP)])
    if "master" in entries:
        key = entries["master"].key
        dtype = (
            "int16"
            if key.endswith("split32_0")
            else "int8"
            if key.endswith("split24_0")
            else "float32"
        )
        expect("master", (dtype,), shape)
    if "step" in entries:
        expect("step", ("int64",), [1])
    return _steps(saved, settings)


def _saved_blocks(saved: Saved, shape: list[int]) -> Blocks | None:
    if saved.record:
        return Blocks(*saved.record["blocks"]) if saved.record["blocks"] else None
    # PaddleFormers' AdamWMini keeps one scalar for each tensor.
    return Blocks(False, 1) if saved.entries["moment2"].shape == [1] != shape else None


def _steps(saved: Saved, settings: Settings) -> int:
    entries = saved.entries
    betas = {"beta2_pow_acc": settings.beta2, "beta1_pow_acc": settings.beta1}
    if saved.record:
        steps = int(entries["step"].numpy()[0])
        if steps < 0:
            raise entries["step"].mismatch("a count from 0 up", steps)
        if steps or entries["beta2_pow_acc"].value is None or not saved.record["beta2"]:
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
    return counts[0] if counts else record.LONG_AGO


def _check_rate(optimizer: FusedOptimizer, saved: Any, constant: Any, report: LoadReport) -> Any:
    """The scheduler's state as a dict, the constant rate as a float, or None."""
    entry, scheduler = Entry("LR_Scheduler", saved), optimizer._learning_rate
    if saved is not None and not isinstance(saved, Mapping):
        raise entry.mismatch("a dict", type(saved).__name__)
    if not isinstance(scheduler, lr.LRScheduler):
        if saved:
            warnings.warn("the saved scheduler is ignored: this rate is constant", stacklevel=4)
        return constant and options.number("the checkpoint's learning rate", float(constant))
    if not saved:
        report.missing.append("LR_Scheduler")
        return None
    try:
        _stand_in(scheduler).set_state_dict(dict(saved))
    except (KeyError, RuntimeError, TypeError) as error:
        raise entry.mismatch(f"the state of {type(scheduler).__name__}", list(saved)) from error
    return copy.deepcopy(dict(saved))


def _stand_in(scheduler: Any) -> Any:
    """A copy to try a load on. A deep one would also copy whatever a lambda's owner holds."""
    twin = copy.copy(scheduler)
    for name, value in vars(scheduler).items():
        if isinstance(value, lr.LRScheduler):
            setattr(twin, name, _stand_in(value))
    return twin


def _restore(
    optimizer: FusedOptimizer, saved: Saved, slot: Slot, settings: Settings, steps: int
) -> None:
    store, place = optimizer._store, compat.place_of(slot.param)
    roles = [role for role in saved.entries if role.startswith("moment")]
    state = {role: saved.entries[role].copy_to(place) for role in roles}
    state["step"] = compat.from_numpy([steps], "int64", place)
    if settings.blocks and _saved_blocks(saved, list(slot.param.shape)) is None:
        for role in filter(state.__contains__, MOMENT_ROLES[1:]):
            state[role] = block_means(decoded(state, role, place), settings.for_all_lines())
            state.pop(f"{role}_scale", None)
    state = store.converted(slot, settings, state)
    if "master" in saved.entries:
        # Converting a master takes the weights, which may be loaded later. The next step does it.
        master = saved.entries["master"].copy_to(place)
        state["master"] = store.put_in_place(slot, settings, "master", master)
    if optimizer._capturable:
        state = _into_old_storage(store.get(slot), state)
    store.set(slot, state)
    slot.noise_key, slot.settings_key = saved.record.get("noise_key", slot.noise_key), None


def _reset(optimizer: FusedOptimizer, slot: Slot) -> None:
    """It had no state then, so it has none now."""
    if not optimizer._capturable:
        return optimizer._store.drop(slot)
    for tensor in optimizer._store.get(slot).values():
        shards.local(tensor).zero_()


def _into_old_storage(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """A captured graph holds the addresses of the state."""
    fitting = [role for role in new if role in old and old[role].dtype == new[role].dtype]
    for role in fitting:
        compat.overwrite(shards.local(old[role]), shards.local(new[role]))
    if "master" in old and "master" not in new:
        shards.local(old["master"]).zero_()  # the parameter then counts alone
        fitting.append("master")
    return {**new, **{role: old[role] for role in fitting}}
