"""Each parameter's state tensors.

A float32 master and the buffers that a rule declares as filed are kept where Paddle keeps them,
because wrappers replace those entries. The rest stays in the slot, because wrappers assume that
whatever they find has the parameter's shape.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from ..backends import convert
from ..distributed import dist_tensors
from ..paddle_api import compat
from ..request import FLOAT_DTYPES, STATE_COLUMNS, Column, Settings, Spec, State
from .options import Config
from .parameters import Slot

Filing = dict[str, Tensor]
# Returns Paddle's `_accumulators` and `_master_weights`, both of which wrappers may rebind.
GetFilings = Callable[[], tuple[dict[str, Filing], Filing]]


class ColumnSource(NamedTuple):
    """Where the tensors of one of the kernels' columns are found at each step."""

    role: str | None  # under which Paddle files any of them
    keys: list[Any]
    own: Column


class StateStore:
    def __init__(self, config: Config, get_filings: GetFilings, name: str | None) -> None:
        self.config, self._get_filings = config, get_filings
        self.prefix = f"{name}_" if name else ""
        self.revision = 0  # changes whenever a slot gets other tensors

    def _filings(self) -> dict[str, Filing]:
        accumulators, masters = self._get_filings()
        filed = (buffer.name for buffer in self.config.rule.declared if buffer.filed)
        return {"master": masters, **{role: accumulators[self.prefix + role] for role in filed}}

    def get(self, slot: Slot) -> State:
        """The tensors that exist."""
        places = ((role, filing, slot.key_of(role)) for role, filing in self._filings().items())
        return slot.state | {role: filing[key] for role, filing, key in places if key in filing}

    def drop(self, slot: Slot) -> None:
        for role, filing in self._filings().items():
            filing.pop(slot.key_of(role), None)
        slot.state = {}
        self.revision += 1

    def set(self, slot: Slot, state: State) -> None:
        finish(lambda: self._set(slot, state))

    def _set(self, slot: Slot, state: State) -> None:
        self.drop(slot)
        full_master = "master" in state and compat.dtype_name(state["master"]) == "float32"
        slot.owner = f"{slot.alias}_fp32_master_0" if full_master else slot.alias
        filings, own = self._filings(), {}
        for role, tensor in state.items():
            tensor.stop_gradient = True
            tensor.name = self.key(slot, role, tensor)
            if role in filings and (role != "master" or full_master):
                filings[role][slot.key_of(role)] = tensor
            else:
                own[role] = tensor
        slot.state = own

    def key(self, slot: Slot, role: str, tensor: Tensor) -> str:
        """A tensor's name in a checkpoint: Paddle's own, wherever Paddle could read it."""
        if role == "master" and compat.dtype_name(tensor) == "float32":
            return slot.owner
        return f"{slot.owner}_{self.prefix}{entry_name(role, tensor)}"

    def hold_place(self, slot: Slot) -> None:
        """`dist.shard_optimizer` wants a DistTensor for each parameter, also of other ranks."""
        for role, filing in self._filings().items():
            if role != "master":
                filing[slot.alias] = slot.param

    def sources(self, slots: Sequence[Slot], settings: Sequence[Settings]) -> list[ColumnSource]:
        """They hold until `revision` changes."""
        filings, sources = self._filings(), []
        for index in range(STATE_COLUMNS):
            roles = [each.roles[index] for each in settings]
            keys = [s.key_of(role) if role in filings else None for s, role in zip(slots, roles)]
            own = [slot.state.get(role) for slot, role in zip(slots, roles)]
            filed = next((r for r, key in zip(roles, keys) if key in filings.get(r, ())), None)
            there = filed or any(tensor is not None for tensor in own)
            sources.append(ColumnSource(filed, keys, own if there else None))
        return sources

    def columns(self, sources: list[ColumnSource]) -> list[Column]:
        """The tensors as they are, unchecked."""
        filings = self._filings()
        return [_found(filings[r], keys, own) if r and own else own for r, keys, own in sources]

    def ensure(self, slot: Slot, settings: Settings) -> State:
        """Creates the state, or brings it in line with the parameter and the options."""
        old = self.get(slot)
        new = self.converted(slot, settings, old)
        spec = settings.specs(slot.piece.state_shape).get("master")
        if slot.name in self.config.quantized:
            spec = ("float32", slot.piece.state_shape)
        if spec:
            master = self._master(slot, old.get("master"), spec)
            new["master"] = self.put_in_place(slot, settings, "master", master)
        if new.keys() != old.keys() or any(new[role] is not old[role] for role in new):
            self.set(slot, new)
        return new

    def converted(self, slot: Slot, settings: Settings, old: State) -> State:
        """The buffers and the step count of `old`, in the formats and places now called for."""
        specs, place = settings.specs(slot.piece.state_shape), compat.place_of(slot.weight)
        new: State = {}
        for role, filed in (*((b.name, b.filed) for b in settings.buffers), ("step", False)):
            (dtype, shape), scale_role = specs[role], f"{role}_scale"
            roles = [role, scale_role] if scale_role in specs else [role]
            if role not in old and filed and "step" in old:
                raise ValueError(f"the {role} of parameter {slot.label} has been removed")
            found = _checked(slot, role, old[role], shape) if role in old else None
            if found == dtype:
                new.update((r, old.get(r)) for r in roles)
            elif found is None or 0 in shape:
                new.update((r, compat.zeros(specs[r][1], specs[r][0], place)) for r in roles)
            elif role != "step" and (found in FLOAT_DTYPES or scale_role in old):
                parts = decoded_parts(old, role, place)
                new.update(zip(roles, convert.encoded(parts, shape, dtype, place)))
            else:
                raise TypeError(f"the {role} of parameter {slot.label} is {found}, not {dtype}")
        return {role: self.put_in_place(slot, settings, role, new[role]) for role in new}

    def _master(self, slot: Slot, old: Tensor | None, spec: Spec) -> Tensor:
        (dtype, shape), place = spec, compat.place_of(slot.weight)
        found = None if old is None else _checked(slot, "master weight", old, shape)
        if found == dtype:
            return old
        if found not in (None, "float32", "int16", "int8"):
            raise TypeError(f"the master weight of parameter {slot.label} is {found}, not {dtype}")
        if 0 in shape:
            return compat.zeros(shape, dtype, place)
        if quantized := self.config.quantized.get(slot.name):
            return quantized.dequantized()
        old = None if old is None else dist_tensors.whole(old)
        if not compat.has_storage(weight := slot.weight):
            raise ValueError(f"parameter {slot.label} has no storage to make its master from")
        return convert.master(dist_tensors.whole(weight.detach()), old, dtype, place)

    def put_in_place(self, slot: Slot, settings: Settings, role: str, tensor: Tensor) -> Tensor:
        """The tensor on the parameter's device and mesh."""
        mesh, place = slot.piece.mesh, compat.place_of(slot.weight)
        if mesh is not None and role != "step" and not role.endswith("_scale"):
            tensor = tensor if tensor.is_dist() else compat.moved(tensor, place)
            sharded = settings.is_elementwise(role)
            placements = slot.piece.placements if sharded else dist_tensors.replicated(mesh)
            return dist_tensors.placed(tensor, mesh, placements)
        if self.config.offload and role != "step":
            place = compat.offload_place(place)
        return compat.moved(compat.contiguous(dist_tensors.whole(tensor)), place)

    def bytes_by_kind(self, slots: Sequence[Slot]) -> dict[str, int]:
        buffers = (buffer.name for buffer in self.config.rule.declared)
        kinds = dict.fromkeys(["master", *buffers, "scales", "step"], 0)
        for slot in slots:
            for role, tensor in self.get(slot).items():
                size = math.prod(dist_tensors.local(tensor).shape) * tensor.element_size()
                kinds["scales" if role.endswith("_scale") else role] += size
        return kinds


def _found(filing: Filing, keys: list[Any], own: list[Tensor | None]) -> Column:
    """A lookup waits for memory three times over, so the usual case does without."""
    return list(filing.values() if list(filing) == keys else map(filing.get, keys, own))


def entry_name(role: str, tensor: Tensor) -> str:
    """Compact tensors have names of their own, so that no reader takes them for plain numbers."""
    dtype = compat.dtype_name(tensor)
    if role == "master":
        return {"float32": "w_0", "int16": "master_split32_0", "int8": "master_split24_0"}[dtype]
    return f"{role}_int8_0" if dtype in ("int8", "uint8") else f"{role}_0"


def decoded_parts(state: State, role: str, place: compat.Place) -> Iterator[Tensor]:
    """A whole buffer, flat and a part at a time, in float32 or float64."""
    is_coded = compat.dtype_name(state[role]) in ("int8", "uint8")
    headers = state[f"{role}_scale"] if is_coded else None
    return convert.decoded_parts(dist_tensors.whole(state[role]), headers, place)


def finish(change: Callable[[], None]) -> None:
    """For a change that may be repeated, and that Ctrl-C must not leave half made."""
    try:
        change()
    except BaseException:
        change()
        raise


def _checked(slot: Slot, role: str, tensor: Tensor, shape: list[int]) -> str:
    """Returns the tensor's dtype."""
    what = f"the {role} of parameter {slot.label}"
    if not isinstance(tensor, paddle.Tensor):
        raise TypeError(f"{what} must be a tensor, not {type(tensor).__name__}")
    if not (tensor.is_dense() or tensor.is_dist()) or not compat.has_storage(tensor):
        raise ValueError(f"{what} has no dense storage")
    if list(tensor.shape) != shape:
        raise ValueError(f"{what} has shape {list(tensor.shape)}, expected {shape}")
    return compat.dtype_name(tensor)
