"""Each parameter's state tensors: where they are kept, and how they are made and converted.

A float32 master and a rule's usual buffers are kept in Paddle's `_master_weights` and
`_accumulators`, because wrappers replace those entries. The rest stays in the slot, because
wrappers assume that whatever they find there has the parameter's shape.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from .. import formats
from ..common.errors import Unsupported
from ..common.interrupts import holding_back_interrupts
from ..common.request import STATE_COLUMNS, Column, Settings, Spec, State, is_scale_role, scale_role
from ..distributed import dist_tensors
from ..distributed.pieces import Piece
from ..formats import convert
from ..paddle_api import compat
from ..paddle_api.optimizers import PaddleAttributes, TensorsByName
from . import offloading
from .options import Config
from .parameters import Slot


class ColumnSource(NamedTuple):
    """Where the tensors of one of the kernels' columns are found at each step."""

    role: str | None  # if any of them is in one of Paddle's dicts: the role of that dict
    keys: list[Any]  # in that dict
    own: Column  # those that the slots hold


class StateStore:
    def __init__(self, config: Config, attributes: PaddleAttributes) -> None:
        self.config = config
        self.prefix = f"{attributes.name}_" if attributes.name else ""
        self.revision = 0  # changes whenever a slot gets other tensors
        self.attributes = attributes
        self._accumulator_roles = [b.name for b in config.algorithm.declared if b.in_accumulators]
        # Of the tensors in Paddle's dicts that hold codes, each one's spec as it was stored.
        self._coded: dict[Slot, dict[str, Spec]] = {}

    # Keeping tensors.

    def get(self, slot: Slot) -> State:
        """Returns the tensors that exist, by role."""
        state = dict(slot.state)
        for role, tensors in self._paddles_dicts().items():
            key = slot.key_of(role)
            if key in tensors and tensors[key] is not slot.param:  # which only holds a place
                state[role] = tensors[key]
        for role, spec in self._coded.get(slot, {}).items():
            _refuse_rewritten_codes(slot, role, state.get(role), spec)
        return state

    def gapless_buffers(self, slot: Slot) -> tuple[str, ...]:
        """Returns the names of those that the slot holds."""
        state = self.get(slot)
        return tuple(name for name in self.config.algorithm.gapless if name in state)

    def set(self, slot: Slot, state: State) -> None:
        with holding_back_interrupts():
            self.replace(slot, state)

    def replace(self, slot: Slot, state: State) -> None:
        """Does the work of `set`, for a caller that holds back interrupts over many slots."""
        self.drop(slot)
        dicts = self._paddles_dicts()
        if formats.is_plain_master(state.get("master")):
            slot.owner = f"{slot.alias}_fp32_master_0"
        else:
            slot.owner = slot.alias
            del dicts["master"]
        own = {}
        for role, tensor in state.items():
            tensor.stop_gradient = True
            tensor.name = self.key(slot, role, tensor)
            if role in dicts:
                dicts[role][slot.key_of(role)] = tensor
            else:
                own[role] = tensor
        slot.state = own
        self.note_codes(slot, state)

    def drop(self, slot: Slot) -> None:
        for role, tensors in self._paddles_dicts().items():
            tensors.pop(slot.key_of(role), None)
        slot.state = {}
        self._coded.pop(slot, None)
        self.revision += 1

    def key(self, slot: Slot, role: str, tensor: Tensor) -> str:
        """Returns a tensor's name in a checkpoint: Paddle's own, wherever Paddle could read it."""
        if role == "master" and formats.is_plain_master(tensor):
            return slot.owner
        return f"{slot.owner}_{self.prefix}{entry_name(role, tensor)}"

    def hold_place(self, slot: Slot) -> None:
        """Gives `dist.shard_optimizer` the DistTensor that it wants for each buffer that is absent.

        Those of another rank's parameter are, and so is the second moment of Muon's matrices.
        """
        for role, tensors in self._paddles_dicts().items():
            if role != "master":
                tensors.setdefault(slot.owner if slot.state else slot.alias, slot.param)

    def bytes_by_kind(
        self, slots: Sequence[Slot], planned: Mapping[Slot, Settings]
    ) -> dict[str, int]:
        """Counts the state that those settings call for, and what the other slots hold now."""
        buffers = [buffer.name for buffer in self.config.algorithm.declared]
        kinds = dict.fromkeys(["master", *buffers, "scales", "step"], 0)
        for slot in slots:
            if slot in planned:
                shape = slot.piece.local_shape if slot.piece.mesh else slot.piece.state_shape
                specs = self._specs(slot, planned[slot], shape)
            else:
                held = {role: dist_tensors.local(each) for role, each in self.get(slot).items()}
                specs = {role: (compat.dtype_name(each), each.shape) for role, each in held.items()}
            for role, spec in specs.items():
                kinds["scales" if is_scale_role(role) else role] += formats.bytes_of(spec)
        return kinds

    def _paddles_dicts(self) -> dict[str, TensorsByName]:
        """Returns Paddle's dict for each role that has one. Wrappers may rebind them."""
        accumulators = self.attributes.accumulators
        dicts = {role: accumulators[self.prefix + role] for role in self._accumulator_roles}
        return {"master": self.attributes.masters, **dicts}

    def note_codes(self, slot: Slot, state: State) -> None:
        """Remembers which of the slot's accumulators are in a compact format."""
        coded = {}
        for role in state.keys() & self._accumulator_roles:
            dtype = compat.dtype_name(state[role])
            if dtype not in ("float32", "float64"):
                coded[role] = (dtype, list(state[role].shape))
        if coded:
            self._coded[slot] = coded

    # The columns of a step.

    def sources(self, slots: Sequence[Slot], settings: Sequence[Settings]) -> list[ColumnSource]:
        """Returns where each column of state is found. That holds until `revision` changes."""
        dicts = self._paddles_dicts()
        return [
            _source_of_column(slots, [each.roles[index] for each in settings], dicts)
            for index in range(STATE_COLUMNS)
        ]

    def columns(self, sources: list[ColumnSource]) -> list[Column]:
        """Returns the tensors as they are now, unchecked."""
        dicts = self._paddles_dicts()
        columns = []
        for role, keys, own in sources:
            if role is None or own is None:
                columns.append(own)
            elif list(dicts[role]) == keys:  # the usual case, which saves a lookup for each
                columns.append(list(dicts[role].values()))
            else:
                columns.append(list(map(dicts[role].get, keys, own)))
        return columns

    # Making and converting state.

    def ensure(self, slot: Slot, settings: Settings) -> State:
        """Returns the state, after creating it or bringing it in line with the settings."""
        old = self.get(slot)
        specs = self._specs(slot, settings, slot.piece.state_shape)
        if self._is_ready(slot, old, specs):
            return old

        new: State = {}
        for buffer in settings.buffers:
            is_missing = buffer.name not in old and "step" in old
            if is_missing and buffer.gapless:
                _refuse_gap(slot, buffer.name, old)
            elif is_missing and buffer.in_accumulators:
                raise Unsupported(f"the {buffer.name} of parameter {slot.label} has been removed")
            new |= _buffer(slot, buffer.name, old, specs)
        new["step"] = _step_count(slot, old.get("step"))
        if "master" in specs:
            new["master"] = self._master(slot, old.get("master"), specs["master"])

        new = self.put_in_place(slot, settings, new)
        if new.keys() != old.keys() or any(new[role] is not old[role] for role in new):
            self.set(slot, new)
        return new

    def put_in_place(self, slot: Slot, settings: Settings, state: State) -> State:
        """Returns the state with each tensor on the device and mesh where it belongs."""
        place = compat.place_of(slot.weight)
        if self.config.algorithm.powers and not (self.config.offload or place.is_cpu_place()):
            offloading.refuse_if_stock_is_patched()
        is_offloaded = self.config.offload and slot.adapter.may_offload(slot.param)
        state_place = compat.offload_place(place) if is_offloaded else place
        placed = {}
        for role, tensor in state.items():
            if role == "step":
                placed[role] = _dense_on(tensor, place)
            elif slot.piece.mesh is None or is_scale_role(role):
                placed[role] = _dense_on(tensor, state_place)
            else:
                placed[role] = _on_mesh(tensor, slot.piece, settings.is_elementwise(role), place)
        return placed

    def _specs(self, slot: Slot, settings: Settings, shape: list[int]) -> dict[str, Spec]:
        specs = settings.specs(shape)
        if slot.name in self.config.quantized:
            specs["master"] = ("float32", shape)
        return specs

    def _is_ready(self, slot: Slot, state: State, specs: dict[str, Spec]) -> bool:
        """Returns whether plain state, on its parameter's device, needs no change at all."""
        if self.config.offload or slot.piece.mesh is not None or state.keys() != specs.keys():
            return False
        place = compat.place_of(slot.weight)
        return all(_is_dense_as(state[role], spec, place) for role, spec in specs.items())

    def _master(self, slot: Slot, old: Tensor | None, spec: Spec) -> Tensor:
        dtype, shape = spec
        if old is not None:
            found = _checked_dtype(slot, "master weight", old, shape)
            if found == dtype:
                return old
            if found not in formats.MASTER_DTYPES:
                raise _wrong_dtype(slot, "master weight", found, dtype)
            old = dist_tensors.whole(old)

        weight = slot.weight
        place = compat.place_of(weight)
        if 0 in shape:
            return compat.zeros(shape, dtype, place)
        if slot.name in self.config.quantized:
            return self.config.quantized[slot.name].dequantized()
        if not compat.has_storage(weight):
            raise Unsupported(f"parameter {slot.label} has no storage to make its master from")
        return convert.master(dist_tensors.whole(weight.detach()), old, dtype, place)


def _is_dense_as(tensor: object, spec: Spec, place: compat.Place) -> bool:
    if not (isinstance(tensor, paddle.Tensor) and tensor.is_dense() and tensor._is_initialized()):
        return False
    has_spec = (compat.dtype_name(tensor), list(tensor.shape)) == spec
    return has_spec and tensor.is_contiguous() and tensor.place._equals(place)


def _dense_on(tensor: Tensor, place: compat.Place) -> Tensor:
    return compat.moved(compat.contiguous(dist_tensors.whole(tensor)), place)


def _on_mesh(tensor: Tensor, piece: Piece, is_sharded: bool, place: compat.Place) -> Tensor:
    if not tensor.is_dist():
        tensor = compat.moved(tensor, place)
    placements = piece.placements if is_sharded else dist_tensors.replicated(piece.mesh)
    return dist_tensors.placed(tensor, piece.mesh, placements)


def _source_of_column(
    slots: Sequence[Slot], roles: Sequence[Any], dicts: Mapping[str, Any]
) -> ColumnSource:
    """`roles` has each slot's role in this column, and `dicts` Paddle's dict for some roles."""
    rows = list(zip(slots, roles))
    keys = [slot.key_of(role) if role in dicts else None for slot, role in rows]
    own = [slot.state.get(role) for slot, role in rows]

    roles_in_dicts = (role for role, key in zip(roles, keys) if key in dicts.get(role, ()))
    dict_role = next(roles_in_dicts, None)
    is_used = dict_role is not None or any(tensor is not None for tensor in own)
    return ColumnSource(dict_role, keys, own if is_used else None)


def _buffer(slot: Slot, name: str, old: State, specs: dict[str, Spec]) -> State:
    """Returns one buffer with its scales: the old one, a conversion of it, or zeros."""
    dtype, shape = specs[name]
    roles = [role for role in (name, scale_role(name)) if role in specs]
    place = compat.place_of(slot.weight)
    found = _checked_dtype(slot, name, old[name], shape) if name in old else None
    if found == dtype:
        return {role: old.get(role) for role in roles}
    if found is None or 0 in shape:
        return {role: compat.zeros(specs[role][1], specs[role][0], place) for role in roles}

    if not formats.is_moment_dtype(found):
        raise _wrong_dtype(slot, name, found, dtype)
    if formats.moment_format_storing(found).group_size > 1 and scale_role(name) not in old:
        raise _wrong_dtype(slot, name, found, dtype)
    converted = convert.encoded(decoded_parts(old, name, place), shape, dtype, place)
    return dict(zip(roles, converted))


def _refuse_gap(slot: Slot, name: str, old: State) -> None:
    """Raises if the parameter has been stepped without that buffer."""
    state = [dist_tensors.local(old[role]) for role in old if role != "master"]
    if any(0 not in tensor.shape and tensor.numpy().any() for tensor in state):
        raise Unsupported(
            f"the {name} was turned on after parameter {slot.label} had been stepped without one, "
            f"so the last update, from which it would start, was not kept. Begin the run with a "
            f"{name} above 0, however small."
        )


def _refuse_rewritten_codes(slot: Slot, role: str, tensor: Tensor | None, stored: Spec) -> None:
    """Raises if other code, such as a pruner, has taken a compact buffer for plain numbers."""
    if not isinstance(tensor, paddle.Tensor) or not compat.has_storage(tensor):
        return  # which `ensure` reports
    dtype, shape = stored
    found = compat.dtype_name(tensor)
    has_scales = formats.moment_format_storing(dtype).group_size > 1
    if found == dtype and (list(tensor.shape) == shape or not has_scales):
        return
    if found in ("float32", "float64") and not tensor.astype("bool").any():
        return  # zeros mean the same in every format
    raise Unsupported(
        f"the {role} of parameter {slot.label} was stored as {dtype} {shape}, and other code has "
        f"rewritten it as {found} {list(tensor.shape)}. A compact format holds codes, not numbers: "
        "use moment_format='float32' with a pruner, or whatever else edits the accumulators."
    )


def _step_count(slot: Slot, old: Tensor | None) -> Tensor:
    if old is None:
        return compat.zeros([1], "int64", compat.place_of(slot.weight))
    found = _checked_dtype(slot, "step", old, [1])
    if found != "int64":
        raise _wrong_dtype(slot, "step", found, "int64")
    return old


def _checked_dtype(slot: Slot, role: str, tensor: Tensor, shape: list[int]) -> str:
    """Returns the dtype of a state tensor, after checking that it is dense and has that shape."""
    if not isinstance(tensor, paddle.Tensor):
        fault = f"must be a tensor, not {type(tensor).__name__}"
    elif not (tensor.is_dense() or tensor.is_dist()) or not compat.has_storage(tensor):
        fault = "has no dense storage"
    elif list(tensor.shape) != shape:
        fault = f"has shape {list(tensor.shape)}, expected {shape}"
    else:
        return compat.dtype_name(tensor)
    raise Unsupported(f"the {role} of parameter {slot.label} {fault}")


def _wrong_dtype(slot: Slot, role: str, found: str, expected: str) -> Unsupported:
    return Unsupported(f"the {role} of parameter {slot.label} is {found}, not {expected}")


def entry_name(role: str, tensor: Tensor) -> str:
    """Returns how the tensor's key ends in a checkpoint, which also tells its format."""
    return _entry_name(role, compat.dtype_name(tensor))


@functools.cache  # a save asks for each tensor
def _entry_name(role: str, dtype: str) -> str:
    if role == "master":
        return formats.weight_format_storing(dtype).master_key
    if role == "step" or is_scale_role(role):
        return f"{role}_0"
    return f"{role}{formats.moment_format_storing(dtype).key_suffix}_0"


def decoded_parts(state: State, name: str, place: compat.Place) -> Iterator[Tensor]:
    """Yields a whole buffer as flat parts on `place`, in float32 or float64."""
    stored = dist_tensors.whole(state[name])
    return convert.decoded_parts(stored, state.get(scale_role(name)), place)
