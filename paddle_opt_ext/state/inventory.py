"""What this rank holds of each parameter, for steps and checkpoints alike."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import paddle.distributed as dist
from paddle import Tensor

from .. import formats
from ..common.errors import Unsupported
from ..common.request import NO_CLIP, Settings, SettingsColumn, State
from ..distributed import fsdp, patches
from ..distributed.adapter import Adapter
from ..distributed.exchange import Member
from ..distributed.topology import hybrid_group
from ..formats import convert
from ..paddle_api import compat
from ..paddle_api.lending import refuse_if_lent
from ..rules.base import Group, Route, Router
from .options import Config
from .parameters import NAMESAKE, Registry, Slot, shared_name_refusal
from .settings import (
    Inputs,
    Penalty,
    SettingsKey,
    attributes_of,
    check_fused_buffer,
    make_settings,
    read_key,
)
from .store import StateStore


class Inventory:
    """Knows each parameter's piece, route, settings and state."""

    def __init__(
        self, config: Config, router: Router, registry: Registry, store: StateStore
    ) -> None:
        self.config = config
        self.algorithm = config.algorithm
        self.router = router
        self.registry = registry
        self.store = store
        self.is_fresh = True  # whether all state is still as it was created
        self.is_half_stepped = False  # whether an error has cut Muon's waves short
        self.is_validated = False  # whether a step may hand the state to the kernels as it is
        self.layout_revision = 0  # changes whenever a slot's dtype, piece, route or noise does
        self._has_checked_decay_function = False
        patches.let_wrappers_pass_on_tracking()
        if config.offload:
            patches.let_fleet_sync_offloaded_state()
        if dist.get_world_size() > 1:  # whatever the options are, a checkpoint may have int16
            patches.let_checkpoints_carry_int16()
        self.adapt(Adapter, None)

    @property
    def adapter(self) -> Adapter:
        return self.registry.adapter

    @property
    def revision(self) -> int:
        """A number that changes whenever anything here does."""
        return self.layout_revision + self.store.revision

    # Pieces and routes.

    def adapt(self, kind: type[Adapter], wrapper: object) -> None:
        """From now on asks an adapter of that kind which pieces this rank holds."""
        self.registry.adapter = kind(wrapper, [slot.param for slot in self.registry.slots])
        self.is_validated = False
        self.layout_revision += 1
        for slot in self.registry.slots:
            slot.dtype = ""

    def look_again(self) -> None:
        """Forgets what it knew of the pieces, and shows the router any new parameters."""
        self.router.meet([slot.param for slot in self.registry.slots if not slot.state])
        self.adapt(type(self.adapter), self.adapter.wrapper)

    def notice_fully_shard(self) -> None:
        """Paddle's `fully_shard` wraps only the model, so nothing has told the optimizer of it."""
        fsdp.refuse_fused_buffers(self.registry.by_name)
        if not self.is_validated and self.adapter.wrapper is None:
            layers = fsdp.sharded_layers(self.adapter.params)
            if layers:
                self.adapt(fsdp.FullyShard, layers[0])

    def follow_onto_mesh(self, params: Iterable[Tensor]) -> None:
        """Takes the parameters that `dist.parallelize` has made in place of the old ones."""
        if self.registry.follow_onto_mesh(params):
            self.look_again()

    def find(self, tensor: Tensor) -> Slot:
        """Returns the slot of a parameter, or of what a wrapper hands over in its place."""
        slot = self.registry.find(tensor)
        if not slot.dtype:
            self.refresh_slot(slot)
        return slot

    def refresh_slot(self, slot: Slot) -> None:
        """Takes note of the parameter's present dtype and piece."""
        slot.adapter = self.adapter
        piece = self.adapter.piece_of(slot.param)
        is_quantized = slot.name in self.config.quantized
        dtype = "float32" if is_quantized else compat.dtype_name(slot.weight)
        if (dtype, piece) != (slot.dtype, slot.piece):
            slot.dtype, slot.piece, slot.route = dtype, piece, None
            self.layout_revision += 1

    def route(self, slot: Slot) -> Route:
        if not slot.dtype:
            self.refresh_slot(slot)
        if slot.route is None:
            slot.route = self.router.route(slot, slot.piece.shape)
        return slot.route

    def set_kept_layouts(self, kept: Mapping[str, Any]) -> None:
        """Replaces the layouts that the router has taken over from old checkpoints."""
        self.router.kept = dict(kept)
        self.is_validated = False
        self.layout_revision += 1
        for slot in self.registry.all_slots:
            slot.route = None

    def local_slots(self, listed: Sequence[Tensor]) -> list[Slot]:
        """Returns the slots whose state belongs on this rank. `listed` is `_parameter_list`."""
        slots = self._slots_to_step(listed)
        for slot in slots:
            self.refresh_slot(slot)
        with_masters = (slot.param for slot in slots if slot.param.element_size() < 4)
        refuse_if_lent("a save or load of masters", with_masters)
        return [slot for slot in slots if slot.piece.held]

    def _slots_to_step(self, listed: Sequence[Tensor]) -> list[Slot]:
        """Returns those of the parameters, or of the fused buffers that stand for them."""
        if not self.adapter.is_ready:
            raise RuntimeError(
                "with sharding_comm_overlap the slices are not known yet: first call "
                "model.register_sharding_comm_overlap_hook(optimizer)"
            )
        self.notice_fully_shard()
        adapter, registry = self.adapter, self.registry
        if adapter.wrapper is not None and not adapter.fuses_tensors:
            return registry.slots
        handed_over = [*listed, *adapter.unlisted_buffers()]
        in_list = set(map(self.find, handed_over))  # which also registers fused buffers
        stand_ins = list(registry.stand_ins.values())
        if adapter.fuses_tensors:
            return stand_ins
        return stand_ins + [slot for slot in registry.slots if slot in in_list or slot.state]

    def members(self, local: Sequence[Slot]) -> list[Member]:
        """Returns the parameters that are spread over ranks, each with its row in `local`."""
        if self.adapter.fuses_tensors:
            return []
        rows = {slot: row for row, slot in enumerate(local)}
        members = []
        for slot in self.registry.slots:
            if slot not in rows:
                self.refresh_slot(slot)
            if slot.piece.groups:
                blocks = self.route(slot).blocks
                members.append(Member(slot.piece, blocks.number if blocks else 0, rows.get(slot)))
        return members

    # Settings.

    def settings_for(self, key: SettingsKey) -> SettingsColumn:
        """Returns the settings of each of the key's slots."""
        # Not in the constructor, where the user's function may not work yet.
        if not self._has_checked_decay_function and not all(slot.flat for slot in key.slots):
            self._has_checked_decay_function = True
            self._warn_of_idle_decay_function(key.groups)
        return SettingsColumn(self._settings_of_row(key, row) for row in range(len(key.slots)))

    def settings_of(self, slots: list[Slot], groups: Sequence[Group]) -> SettingsColumn:
        """Returns the slots' settings outside a step, where no clip matters."""
        clips = [NO_CLIP] * len(groups)
        key = read_key(self.algorithm, slots, attributes_of(slots), groups, clips)
        return self.settings_for(key)

    def settings(self, slot: Slot, groups: Sequence[Group]) -> Settings:
        return self.settings_of([slot], groups)[0]

    def _settings_of_row(self, key: SettingsKey, row: int) -> Settings:
        slot = key.slots[row]
        try:
            inputs = self._inputs_of_row(key, row)
            if slot.last_settings is None or slot.last_settings[0] != inputs:
                if NAMESAKE in slot.name:  # it is no longer frozen
                    raise shared_name_refusal(slot.name.partition(NAMESAKE)[0])
                if slot.flat:
                    check_fused_buffer(self.algorithm, inputs, slot.adapter.lost_options)
                slot.last_settings = inputs, make_settings(inputs)
        except Unsupported as refusal:
            raise _about(slot, refusal) from None
        return slot.last_settings[1]

    def _inputs_of_row(self, key: SettingsKey, row: int) -> Inputs:
        slot = key.slots[row]
        route = self.route(slot)
        group = key.groups[slot.group]
        clip = key.clips[slot.group] if key.need_clip[row] else None
        return Inputs(
            route,
            group,
            slot.dtype,
            slot.piece,
            terms=key.terms[row] if key.terms else self.algorithm.terms(slot.whole, group),
            noise_key=self._noise_key(slot),
            clip=clip or NO_CLIP,
            own_rate=key.own_rates[row],
            penalty=key.penalties[key.regularizers[row]] or Penalty(),
            held=self.store.gapless_buffers(slot) if self.algorithm.gapless else (),
        )

    def set_noise_keys(self, keys: Mapping[Slot, int]) -> None:
        """Makes those slots go on with the rounding noise of the run that saved them."""
        for slot, key in keys.items():
            slot.noise_key = key
        self.layout_revision += 1

    def _noise_key(self, slot: Slot) -> int:
        if slot.noise_key is not None:
            return slot.noise_key
        number = slot.position
        if hybrid_group("pipe"):
            # The copies of a weight that stages share must round alike, wherever each is listed.
            number = math.prod(slot.piece.shape) % 2**32
        return self.config.rounding_seed << 32 | number

    def _warn_of_idle_decay_function(self, groups: Sequence[Group]) -> None:
        """It is obeyed, as in Paddle, but may look for names that the optimizer was not given."""
        algorithm = self.algorithm
        function = algorithm.decay_function
        if function is None:
            return
        asks = [group[function] and group[algorithm.decay_option] for group in groups]
        slots = [slot for slot in self.registry.slots if asks[slot.group]]
        answers = {algorithm.terms(slot, groups[slot.group]).weight_decay > 0 for slot in slots}
        has_vectors_and_matrices = len({len(slot.param.shape) > 1 for slot in slots}) == 2
        if len(answers) == 1 and has_vectors_and_matrices:
            names = ", ".join(slot.label for slot in slots[:6])
            warnings.warn(
                f"{function} exempts {'no' if True in answers else 'every'} parameter from "
                f"decay. The parameters' names are {names}. "
                "paddle_opt_ext.decay_groups(model) exempts biases and norms.",
                stacklevel=2,
            )

    # State.

    def ensure_state(self, slot: Slot, groups: Sequence[Group]) -> State:
        """Returns the slot's state, after creating it or bringing it in line with the options."""
        self.refresh_slot(slot)
        return self.store.ensure(slot, self.settings(slot, groups))

    def keep_in_master(self, slot: Slot, groups: Sequence[Group]) -> Tensor:
        """Returns the float32 master of a weight whose storage is about to be released."""
        state = self.store.get(slot) if self.is_validated else self.ensure_state(slot, groups)
        master = state.get("master")
        if not formats.is_plain_master(master):
            raise Unsupported(
                f"the storage of parameter {slot.label} is released before each step, so it needs "
                "half precision, multi_precision=True and master_format='float32'"
            )
        weight = slot.weight
        if not self.is_validated and compat.has_storage(weight):  # it may have been set anew
            compat.overwrite(master, convert.master(weight, master, "float32", weight.place))
        return master

    def planned_bytes(self, listed: Sequence[Tensor], groups: Sequence[Group]) -> dict[str, int]:
        """Returns the size of each kind of state to come. It calls no decay or rate function."""
        slots, planned = self._slots_to_step(listed), {}
        if not slots and self.is_fresh:
            raise Unsupported("only the first step will show which tensors are trained: take one")
        for slot in slots:
            if not slot.param.stop_gradient:
                self.refresh_slot(slot)
                inputs = Inputs(self.route(slot), groups[slot.group], slot.dtype, slot.piece)
                # Also for another rank's parameter, so that all ranks refuse the same options.
                settings = make_settings(inputs._replace(held=self.store.gapless_buffers(slot)))
                if slot.piece.held:
                    planned[slot] = settings
        return self.store.bytes_by_kind(self.registry.all_slots, planned)


@contextmanager
def naming(slot: Slot) -> Iterator[None]:
    """Puts the parameter's name before the message of a refusal."""
    try:
        yield
    except Unsupported as refusal:
        raise _about(slot, refusal) from None


def _about(slot: Slot, refusal: Unsupported) -> Unsupported:
    return Unsupported(f"parameter {slot.label}: {refusal}")
