"""State by structured name and global offset, which `dist.load_state_dict` can reshard."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Union

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor

from ..distributed import dist_tensors
from ..engine.parameters import Slot
from ..engine.state import entry_name
from ..engine.step import Engine
from ..paddle_api import compat
from ..request import GROUP, Moments, Settings, State, Weights
from ..rules.base import Group
from . import format1, load, record, save
from .check import check_values
from .conversion import converted
from .read import Entry, Saved

Shape = tuple[int, ...]
Folder = Union[str, os.PathLike]


class PendingLoad(NamedTuple):
    """Tensors that were handed out, and that a load may since have filled.

    Paddle loads in place and tells nobody, so they are looked at before the next step.
    """

    slot: Slot
    facts: dict[str, Any]  # which the record must still show
    record: Tensor
    then: tuple[bytes, int, float | None]  # what `now` gave at first
    stock: State  # with stock's keys, what was handed out in place of the state
    power: Tensor | None  # and what then gives the step count

    def now(self) -> tuple[bytes, int, float | None]:
        power = None if self.power is None else self.power.item()
        return self.record.numpy().tobytes(), self.slot.state["step"].item(), power


def sharded_state_dict(
    run: save.Run, model: Mapping[str, Any], stock_keys: bool, saved_at: Folder | None
) -> tuple[dict[str, Any], list[PendingLoad]]:
    # Of a tied weight's names, Paddle uses the first in the alphabet.
    keys = {model[key].local_tensor.name: key for key in sorted(model, reverse=True)}
    engine, rule, result, pending = run.engine, run.engine.config.rule, {}, []

    def key_of(slot: Slot) -> str:
        return keys.get(slot.param.name) or slot.structured_name or ""

    saved = {} if saved_at is None else saved_entries(saved_at)
    if saved_at is not None:
        records = {k: v for k, v in saved.items() if k.endswith(".record_0")}
        stock_keys = not records
        if records and any(map(rule.is_guess, engine.registry.slots)):
            read = _read_records(saved_at, records)
            slots = {f"{key_of(slot)}.record_0": slot for slot in engine.registry.slots}
            format1.keep_blocks(engine, {slots[k]: read[k] for k in read if k in slots})
            for slot in run.slots if engine.is_fresh else ():
                engine.store.drop(slot)  # a Trainer has made it with the other blocks
    engine.is_fresh = False
    for slot, state in save.current_state(run):
        if not state or (slot.piece.slice and not slot.piece.slice.elements):
            continue
        settings = engine.settings(slot, run.groups)
        check_supported(slot, settings)
        if (key := key_of(slot)) not in model:
            raise ValueError(f"parameter {slot.label} is not in the model's sharded state dict")
        if settings.weights >= Weights.FLOAT16_MASTER and compat.has_storage(slot.weight):
            state = engine.ensure_state(slot, run.groups)  # a loaded master has yet to be converted
        names = sorted(entry_name(role, tensor) for role, tensor in state.items())
        facts = {
            "rule": rule.name,
            "blocks": record.listed(settings.blocks) or [],
            "entries": names,
        }
        carried = {**save.carried_facts(rule, slot, settings), "rate": run.constant_rate}
        own_record = record.encode(facts | carried, slot.name + record.SUFFIX)
        powers, place = save.powers(settings, state["step"], ""), compat.place_of(slot.weight)
        stock = save.as_stock(slot, settings, state, place) if stock_keys else {}
        power = powers.get("beta2_pow_acc_0") if stock_keys else None
        handed = PendingLoad(slot, facts, own_record, (b"", 0, None), stock, power)
        pending.append(handed._replace(then=handed.now()))

        layouts = _Layouts(slot, model[key])
        for role, tensor in (stock or state).items():
            name = f"{key}.{entry_name(role, tensor)}"
            if stock or settings.is_elementwise(role):
                result[name] = layouts.elements(name, tensor)
            elif role.endswith("_scale"):
                result[name] = layouts.scales(name, tensor)
            else:
                result[name] = (
                    layouts.shared(name, tensor) if role == "step" else layouts.blocks(name, tensor)
                )
        for name, tensor in (powers if stock else {**powers, "record_0": own_record}).items():
            result[f"{key}.{name}"] = layouts.shared(f"{key}.{name}", tensor)
    for name in result.keys() & saved.keys():
        wanted, found = tuple(result[name].global_shape), tuple(saved[name][0].global_shape or ())
        if found and wanted != found:
            raise ValueError(
                f"checkpoint entry {name!r}: expected shape {wanted}, found {found}. int8 moments "
                "resume only at the degree of tensor and expert parallelism that saved them."
            )
    return result, pending


def saved_entries(folder: Folder) -> dict[str, list[Any]]:
    """By key, Paddle's description of each saved part."""
    if not (files := list(Path(folder).glob("*.metadata"))):
        raise ValueError(f"there is no sharded checkpoint in {folder}")
    return {k: v for file in files for k, v in paddle.load(str(file)).state_dict_metadata.items()}


def _read_records(folder: Folder, saved: Mapping[str, list[Any]]) -> dict[str, dict[str, Any]]:
    tensors = {
        key: paddle.zeros(list(parts[0].local_shape), "uint8") for key, parts in saved.items()
    }
    dist.load_state_dict({key: _Layouts.shared(key, t) for key, t in tensors.items()}, str(folder))
    return {key: record.decode(key, tensor.numpy(), ["rule"]) for key, tensor in tensors.items()}


def check_supported(slot: Slot, settings: Settings) -> None:
    if slot.flat:
        raise ValueError(
            f"{slot.label} is a fused buffer, whose layout is lost: turn tensor fusion off, or "
            "save a state_dict() on each rank"
        )
    part = slot.piece.slice
    if settings.moments is Moments.INT8 and part and part.spacing % GROUP:
        raise ValueError(
            f"the slices of parameter {slot.label} cut through the groups of {GROUP} elements of "
            "moment_format='int8', which so cannot be resharded: use 'bfloat16', or save a "
            "state_dict() on each rank"
        )


class _Layouts:
    """Where this rank's state of one parameter lies in the checkpoint's tensors."""

    def __init__(self, slot: Slot, weight: Any) -> None:
        piece = self.piece = slot.piece
        own = piece.local_shape, piece.shape, piece.offsets
        given = weight.local_shape, weight.global_shape, weight.global_offset
        self.local, self.whole, self.offsets = map(tuple, own if piece.mesh else given)

    @staticmethod
    def shared(name: str, tensor: Tensor) -> Any:
        part = dist_tensors.local(tensor)
        return dist.ShardedWeight(name, part, tuple(part.shape), tuple(part.shape), (0,))

    def elements(self, name: str, tensor: Tensor) -> Any:
        if self.piece.mesh and not tensor.is_dist():
            return dist.ShardedWeight(name, tensor, self.whole, self.whole, (0,) * len(self.whole))
        held = self.piece.slice.elements if self.piece.slice else None
        return _weight(name, dist_tensors.local(tensor), self.local, self.whole, self.offsets, held)

    def scales(self, name: str, tensor: Tensor) -> Any:
        held = self.piece.slice.elements if self.piece.slice else None
        held = held and range(held.start // GROUP, -(-held.stop // GROUP))
        return self._row_of_shard(name, tensor, -(-math.prod(self.local) // GROUP), held)

    def blocks(self, name: str, tensor: Tensor) -> Any:
        if math.prod(self.whole) == math.prod(self.piece.shape):
            return self.shared(name, tensor)
        return self._row_of_shard(name, tensor, tensor.shape[0], None)  # of stacked experts

    def _row_of_shard(self, name: str, tensor: Tensor, size: int, held: range | None) -> Any:
        """For numbers that follow the shards, and so load only into the same ones."""
        if self.local == self.whole:
            return _weight(name, tensor, (size,), (size,), (0,), held)
        counts = np.floor_divide(self.whole, self.local)
        row = np.ravel_multi_index(tuple(np.floor_divide(self.offsets, self.local)), counts)
        return _weight(name, tensor, (1, size), (int(counts.prod()), size), (int(row), 0), held)


def _weight(
    name: str, tensor: Tensor, local: Shape, whole: Shape, offsets: Shape, held: range | None
) -> Any:
    if held is not None:
        part = compat.flat_view(tensor, 0, len(held))
        return dist.ShardedWeight(
            name, part, local, whole, offsets, True, slice(held.start, held.stop)
        )
    part = tensor if tuple(tensor.shape) == local or 0 in local else tensor.view(list(local))
    return dist.ShardedWeight(name, part, local, whole, offsets)


def finish_loads(engine: Engine, groups: list[Group], pending: list[PendingLoad]) -> load.Loaded:
    """Refuses state that is damaged or from the wrong checkpoint, and completes other formats."""
    rate, states, noise_keys, from_stock = None, {}, {}, {}
    for each in pending:
        slot, (text, steps, power) = each.slot, each.now()
        was_loaded = (text, steps, power) != each.then
        found = record.decode(each.record.name, each.record.numpy(), each.facts)
        for name in (name for name in each.facts if found[name] != each.facts[name]):
            raise ValueError(
                f"the state loaded for {slot.label} does not fit: expected {name} "
                f"{each.facts[name]}, found {found[name]}. Resume with the optimizer and formats "
                "that saved it, and give sharded_state_dict the folder as saved_at."
            )
        state = each.stock or engine.store.get(slot)
        entries = {role: Entry(f"{slot.label}.{role}", tensor) for role, tensor in state.items()}
        saved = Saved(slot.name, {} if each.stock else found, entries)
        if was_loaded:
            check_values(saved, engine.settings(slot, groups))
            noise_keys[slot] = found["noise_key"]
        if found["rate"] and found["rate"] != json.loads(each.then[0])["rate"]:
            rate = float(found["rate"])
        if power != each.then[2] and each.power is not None:
            counted = record.steps_from_power(each.power.numpy(), found["beta2"])
            steps = record.LONG_AGO if counted is None else counted
        if saved.has_old_code:
            states[slot] = format1.recoded(state)
        elif any(tensor is not engine.store.get(slot).get(r) for r, tensor in each.stock.items()):
            from_stock[slot] = saved, steps
        elif each.stock:
            states[slot] = {
                **state,
                "step": compat.from_numpy([steps], "int64", slot.state["step"].place),
            }
    states |= converted(engine, groups, from_stock, any(each.stock for each in pending))
    return load.Loaded(load.LoadReport(), states, noise_keys, rate)
