"""The parameters that an optimizer knows: their names, their groups and their stand-ins."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, ValuesView
from dataclasses import dataclass, field, fields
from typing import Any

import paddle
from paddle import Tensor

from ..distributed.adapter import Adapter
from ..distributed.pieces import Piece
from ..request import Settings, State

_LASTING = 9  # the first fields of a Slot, which a pickle keeps


@dataclass(eq=False)
class Slot:
    """One parameter, and what the optimizer remembers of it."""

    param: Tensor
    name: str  # Paddle's generated one, such as linear_0.w_0
    structured_name: str | None  # the model's, such as encoder.fc.weight
    group: int
    position: int
    noise_key: int | None = None  # from a checkpoint; otherwise seed and position give it
    flat: bool = False  # a wrapper's fused buffer, or part of one, in place of a parameter
    # Kept by StateStore.
    owner: str = ""  # the name under which Paddle files the buffers
    state: State = field(default_factory=dict)

    origin: Slot | None = None  # the parameter that such a part is of, if it can be told
    # As the engine last saw it.
    adapter: Adapter = Adapter()  # noqa: RUF009
    dtype: str = ""
    piece: Piece = Piece.whole([])  # noqa: RUF009
    settings: Settings | None = None
    inputs: object = None  # of those settings

    @property
    def label(self) -> str:
        return f"{self.structured_name} ({self.name})" if self.structured_name else self.name

    @property
    def alias(self) -> str:
        """The name of its state, which is not its own under some wrappers."""
        return self.adapter.alias_of(self.param) or self.name

    @property
    def weight(self) -> Tensor:
        return self.adapter.weight_of(self.param)

    def key_of(self, role: str) -> str:
        """Its key in the dictionary where Paddle files that role."""
        return self.alias if role == "master" else self.owner


def _is_parameter(item: object) -> bool:
    return isinstance(item, (paddle.Tensor, paddle.static.Variable, paddle.pir.Value))


def named(items: Any) -> Iterator[tuple[str | None, Tensor]]:
    """Yields (structured name or None, parameter) from parameters or from such pairs."""
    if isinstance(items, (set, frozenset, Mapping, str)) or not isinstance(items, Iterable):
        raise TypeError(
            f"parameters must be a list or another ordered iterable, not {type(items).__name__}"
        )
    for item in items:
        is_pair = isinstance(item, (tuple, list)) and len(item) == 2 and isinstance(item[0], str)
        name, param = item if is_pair else (None, item)
        if not _is_parameter(param):
            raise TypeError(
                "parameters must hold only tensors, only (name, tensor) pairs, or only groups; "
                f"found {type(param).__name__}"
            )
        yield name, param


def as_groups(parameters: Any) -> tuple[list[dict[str, Any]], bool]:
    """Copies of the groups, each with its (name, parameter) pairs, and whether any were given."""
    if _is_parameter(parameters):
        raise TypeError("parameters must be an iterable of tensors, not one tensor")
    if isinstance(parameters, (Iterator, ValuesView, list, tuple)):
        parameters = list(parameters)
        if parameters and all(isinstance(item, dict) for item in parameters):
            return [read_group(group) for group in parameters], True
    return [{"params": list(named(parameters))}], False


def read_group(group: dict[str, Any]) -> dict[str, Any]:
    if "params" not in group:
        raise ValueError(f"a parameter group needs the key 'params'; it has {list(group)}")
    params = group["params"]
    return {**group, "params": list(named([params] if _is_parameter(params) else params))}


class Registry:
    """Finds the slot of each tensor that Paddle or a wrapper hands over."""

    def __init__(self, names: Mapping[str, str], data: Iterable[dict[str, Any]] = ()) -> None:
        """`names` has the model's structured names by generated one, for parameters given bare."""
        self._names = names
        slots = [Slot(**each) for each in data]
        self.slots = [slot for slot in slots if not slot.flat]
        self.by_name = {slot.name: slot for slot in self.slots}
        self.by_id = {id(slot.param): slot for slot in self.slots}
        self.stand_ins = {slot.name: slot for slot in slots if slot.flat}
        for name, slot in self.stand_ins.items():
            slot.origin = self.by_name.get(name.removeprefix("slice@"))

    def as_data(self) -> list[dict[str, Any]]:
        slots = (*self.slots, *self.stand_ins.values())
        lasting = [each.name for each in fields(Slot)[:_LASTING]]
        return [{name: getattr(slot, name) for name in lasting} for slot in slots]

    def add(self, pairs: Iterable[tuple[str | None, Tensor]], group: int) -> list[Tensor]:
        """Registers a group's parameters, all or none, and returns them without repeats."""
        new: dict[str, Slot] = {}
        for structured_name, param in pairs:
            known = new.get(param.name) or self.by_name.get(param.name)
            if known is None:
                position = len(self.slots) + len(new)
                structured_name = structured_name or self._names.get(param.name)
                new[param.name] = Slot(param, param.name, structured_name, group, position)
            elif known.param is not param and paddle.in_dynamic_mode():
                raise ValueError(
                    f"two different parameters are both named {param.name!r}, and Paddle files "
                    "optimizer state by name. Rename one of them, or leave out a frozen one."
                )
            elif known.group != group:
                raise ValueError(f"parameter {known.label} is in more than one group")
        self.slots += new.values()
        self.by_name.update(new)
        self.by_id.update((id(slot.param), slot) for slot in new.values())
        return [slot.param for slot in new.values()]

    def follow(self, params: Iterable[Tensor]) -> bool:
        """Whether any is a NAME.dist, which `dist.parallelize` puts in the place of NAME."""
        known = self.by_id
        new = [p for p in params if id(p) not in known and _is_parameter(p) and p.is_dist()]
        pairs = [(self.by_name.get(re.sub(r"(\.dist)+$", "", p.name)), p) for p in new]
        for slot, param in pairs:
            if slot is not None:
                if slot.state:
                    raise ValueError(
                        f"parameter {slot.label} has state already, which does not follow it onto "
                        "a mesh. Parallelize first, and then load the checkpoint."
                    )
                known[id(param)], slot.param = known.pop(id(slot.param)), param
        return any(slot for slot, _ in pairs)

    def find(self, tensor: Tensor, adapter: Adapter) -> Slot:
        if slot := self.by_id.get(id(tensor)):
            return slot
        if not paddle.in_dynamic_mode():
            return self.by_name.get(tensor.name) or self._add_unlisted(tensor)
        if slot := self.by_name.get(adapter.original_name(tensor) or ""):
            return slot
        origin = self.by_name.get(tensor.name.removeprefix("slice@"))
        if origin and not (adapter.fuses_tensors or tensor.name in self.stand_ins):
            raise ValueError(
                f"an unknown wrapper hands over a tensor of shape {list(tensor.shape)} in place of "
                f"parameter {origin.label}, and which part that is cannot be told. "
                "docs/distributed.md lists the wrappers that work."
            )
        if origin or (len(tensor.shape) == 1 and paddle.distributed.get_world_size() > 1):
            return self._find_fused(tensor, origin)
        return self._add_unlisted(tensor)

    def _add_unlisted(self, param: Tensor) -> Slot:
        self.add([(None, param)], group=0)
        return self.by_id[id(param)]

    def _find_fused(self, buffer: Tensor, origin: Slot | None) -> Slot:
        if buffer.name not in self.stand_ins:
            if origin is None and any(map(_has_own_options, self.slots)):
                raise ValueError(
                    f"{buffer.name} is a fused buffer that mixes parameters, so their groups, "
                    "rates and regularizers are lost. Turn tensor fusion off."
                )
            position = origin.position if origin else len(self.slots) + len(self.stand_ins)
            name, group = (origin.structured_name, origin.group) if origin else (None, 0)
            slot = Slot(buffer, buffer.name, name, group, position, flat=True, origin=origin)
            self.stand_ins[buffer.name] = slot
        slot = self.stand_ins[buffer.name]
        slot.param = buffer
        return slot


def _has_own_options(slot: Slot) -> bool:
    rate = (getattr(slot.param, "optimize_attr", None) or {}).get("learning_rate", 1)
    return bool(slot.group or rate != 1 or getattr(slot.param, "regularizer", None))
