"""What this rank holds of each parameter, for steps and checkpoints alike."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from paddle import Tensor

from ..backends import convert
from ..distributed import patches
from ..distributed.adapter import Adapter
from ..distributed.exchange import Member
from ..paddle_api import compat
from ..request import Clip, Settings, State
from ..rules.base import Group, Terms
from .options import Config
from .parameters import Registry, Slot
from .settings import Inputs, make_settings, settings_of, warn_of_idle_decay_function
from .state import StateStore


class Inventory:
    def __init__(self, config: Config, registry: Registry, store: StateStore) -> None:
        self.config, self.registry, self.store = config, registry, store
        self.validate = True  # whether the next step must
        self._decay_checked = False
        if config.offload:
            patches.let_fleet_sync_offloaded_state()
        self.adapt(Adapter, None)

    def adapt(self, kind: type[Adapter], wrapper: object) -> None:
        """Forgets what it knew of the pieces."""
        self.adapter = kind(wrapper, [slot.param for slot in self.registry.slots])
        self.validate = True
        for slot in self.registry.slots:
            slot.dtype = ""

    def find(self, tensor: Tensor) -> Slot:
        """The slot of a parameter, or of what a wrapper hands over in its place."""
        slot = self.registry.find(tensor, self.adapter)
        if not slot.dtype:
            self.inspect(slot)
        return slot

    def inspect(self, slot: Slot) -> None:
        """Takes note of the parameter's present dtype and layout."""
        quantized = slot.name in self.config.quantized
        slot.adapter, slot.piece = self.adapter, self.adapter.piece_of(slot.param)
        slot.dtype = "float32" if quantized else compat.dtype_name(slot.weight)

    def settings(self, slot: Slot, groups: Sequence[Group], clips: Sequence[Clip] = ()) -> Settings:
        # Not in the constructor, where the function may not work yet.
        if not (self._decay_checked or slot.flat):
            self._decay_checked = True
            warn_of_idle_decay_function(self.config.rule, self.registry.slots, groups)
        if not slot.dtype:
            self.inspect(slot)
        clip = clips[slot.group] if clips else Clip()
        return settings_of(slot, groups[slot.group], clip, self.config)

    def ensure_state(
        self, slot: Slot, groups: Sequence[Group], clips: Sequence[Clip] = ()
    ) -> State:
        self.inspect(slot)
        return self.store.ensure(slot, self.settings(slot, groups, clips))

    def local_slots(self, listed: Sequence[Tensor]) -> list[Slot]:
        """Those whose state belongs on this rank. `listed` is the optimizer's `_parameter_list`."""
        registry, adapter = self.registry, self.adapter
        if not adapter.is_ready:
            raise RuntimeError(
                "with sharding_comm_overlap the slices are not known yet: first call "
                "model.register_sharding_comm_overlap_hook(optimizer)"
            )
        slots = registry.slots
        if adapter.wrapper is None or adapter.fuses_tensors:
            found = set(map(self.find, [*listed, *adapter.unlisted_buffers()]))
            slots = [slot for slot in slots if slot in found or slot.state]
            slots = [*registry.stand_ins.values(), *([] if adapter.fuses_tensors else slots)]
        for slot in slots:
            self.inspect(slot)
        return [slot for slot in slots if slot.piece.held]

    def keep_in_master(self, slot: Slot, groups: Sequence[Group]) -> Tensor:
        """For a weight whose storage is about to be released."""
        state = self.ensure_state(slot, groups) if self.validate else self.store.get(slot)
        if (master := state.get("master")) is None or compat.dtype_name(master) != "float32":
            raise ValueError(
                f"the storage of parameter {slot.label} is released before each step, so it needs "
                "half precision, multi_precision=True and master_format='float32'"
            )
        if self.validate and compat.has_storage(weight := slot.weight):  # it may have been set anew
            compat.overwrite(master, convert.master(weight, master, "float32", weight.place))
        return master

    def members(self, local: Sequence[Slot]) -> list[Member]:
        """The parameters that are spread over ranks, each with its row among the `local` ones."""
        rows, members = {slot: row for row, slot in enumerate(local)}, []
        for slot in [] if self.adapter.fuses_tensors else self.registry.slots:
            if slot not in rows:
                self.inspect(slot)
            if slot.piece.groups:
                _, blocks = self.config.rule.for_parameter(slot, slot.piece.shape)
                members.append(Member(slot.piece, blocks.number if blocks else 0, rows.get(slot)))
        return members

    def planned_bytes(self, groups: Sequence[Group]) -> int:
        """Of the state to come. It calls none of the user's functions, which may not work yet."""
        total = 0
        for slot in (slot for slot in self.registry.slots if not slot.param.stop_gradient):
            self.inspect(slot)
            inputs = Inputs(groups[slot.group], Terms(), slot.dtype, slot.piece, 0, Clip())
            settings = make_settings(
                *self.config.rule.for_parameter(slot, slot.piece.shape), inputs
            )
            for dtype, shape in settings.specs(slot.piece.local_shape).values():
                total += math.prod(shape) * np.dtype(dtype.replace("bfloat", "float")).itemsize
        return total
