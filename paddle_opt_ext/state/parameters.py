"""The parameters that an optimizer knows, and the tensors that wrappers hand over for them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle import Tensor

from ..common.errors import Unsupported
from ..common.request import Settings, State
from ..distributed.adapter import Adapter
from ..distributed.pieces import Piece
from ..rules.base import Route

_PICKLED = "param name structured_name group position noise_key flat owner state"
NAMESAKE = "@namesake"  # in the slot's name of a frozen parameter whose own name was taken


@dataclass(eq=False)
class Slot:
    """One parameter, and what the optimizer remembers of it."""

    param: Tensor
    name: str  # Paddle's generated one, such as linear_0.w_0
    structured_name: str | None  # the model's, such as encoder.fc.weight
    group: int
    position: int  # among all parameters
    noise_key: int | None = None  # from a checkpoint; otherwise seed and position give it
    flat: bool = False  # a wrapper's fused buffer, or part of one, in place of a parameter
    origin: Slot | None = None  # the parameter that such a part is of, if it can be told

    # StateStore keeps these two.
    owner: str = ""  # the name under which Paddle's `_accumulators` have its buffers
    state: State = field(default_factory=dict)  # the tensors that Paddle's dicts do not have

    # The parameter as the Inventory last saw it. An empty dtype means that it has not looked.
    adapter: Adapter = Adapter()  # noqa: RUF009
    dtype: str = ""
    piece: Piece = Piece.whole([])  # noqa: RUF009
    route: Route | None = None
    last_settings: tuple[object, Settings] | None = None  # with the inputs that gave them

    @property
    def label(self) -> str:
        """Both names, for messages."""
        return f"{self.structured_name} ({self.name})" if self.structured_name else self.name

    @property
    def alias(self) -> str:
        """The name of its state, which is not its own under some wrappers."""
        return self.adapter.alias_of(self.param) or self.name

    @property
    def weight(self) -> Tensor:
        """This rank's piece of the parameter."""
        return self.adapter.weight_of(self.param)

    @property
    def whole(self) -> Slot:
        """The slot of the user's own parameter, whose names and attributes apply."""
        return self.origin or self

    def key_of(self, role: str) -> str:
        """Returns its key in the dict where Paddle keeps that role."""
        return self.alias if role == "master" else self.owner


def shared_name_refusal(name: str) -> Unsupported:
    return Unsupported(
        f"two different parameters are both named {name!r}, and Paddle keeps optimizer state by "
        "name. Rename one of them, or leave out a frozen one."
    )


def is_parameter(item: object) -> bool:
    return isinstance(item, (paddle.Tensor, paddle.static.Variable, paddle.pir.Value))


class Registry:
    """Finds the slot of each tensor that Paddle or a wrapper hands over."""

    def __init__(self, names: Mapping[str, str], data: Iterable[dict[str, Any]] = ()) -> None:
        """`names` has the model's structured names by generated one. `data` is from `as_data`."""
        self.names = names
        self.adapter = Adapter()  # the Inventory replaces it when a wrapper shows itself
        slots = [Slot(**each) for each in data]
        self.slots = [slot for slot in slots if not slot.flat]
        self.by_name = {slot.name: slot for slot in self.slots}
        self.by_id = {id(slot.param): slot for slot in self.slots}
        self.stand_ins = {slot.name: slot for slot in slots if slot.flat}  # the flat ones
        for name, slot in self.stand_ins.items():
            slot.origin = self.by_name.get(name.removeprefix("slice@"))

    @property
    def all_slots(self) -> list[Slot]:
        return [*self.slots, *self.stand_ins.values()]

    def distinct_names(self) -> list[str]:
        """Returns a name for each position. Two models may well use the same structured one."""
        names = [slot.structured_name or slot.name for slot in self.slots]
        first_with = dict(zip(reversed(names), reversed(self.slots)))
        return [n if first_with[n] is slot else slot.label for n, slot in zip(names, self.slots)]

    def as_data(self) -> list[dict[str, Any]]:
        """Returns what a pickle keeps of each slot."""
        return [{key: getattr(slot, key) for key in _PICKLED.split()} for slot in self.all_slots]

    def add(self, pairs: Iterable[tuple[str | None, Tensor]], group: int) -> list[Tensor]:
        """Registers a group's parameters, all or none, and returns them without repeats."""
        new: dict[str, Slot] = {}
        for structured_name, param in pairs:
            name = self._name_for(param, new)
            known = new.get(name) or self.by_name.get(name)
            if known is None:
                position = len(self.slots) + len(new)
                structured_name = structured_name or self.names.get(name)
                new[name] = Slot(param, name, structured_name, group, position)
            elif known.param is not param and paddle.in_dynamic_mode():
                raise shared_name_refusal(param.name)
            elif known.group != group:
                raise Unsupported(f"parameter {known.label} is in more than one group")
        self.slots += new.values()
        self.by_name.update(new)
        self.by_id.update((id(slot.param), slot) for slot in new.values())
        return [slot.param for slot in new.values()]

    def _name_for(self, param: Tensor, new: Mapping[str, Slot]) -> str:
        """Returns the parameter's name, with a number if it is frozen and another one has it."""
        name = param.name
        if not (param.stop_gradient and paddle.in_dynamic_mode()):
            return name
        number = 1
        while True:
            known = new.get(name) or self.by_name.get(name)
            if known is None or known.param is param:
                return name
            number += 1
            name = f"{param.name}{NAMESAKE}{number}"

    def follow_onto_mesh(self, params: Iterable[Tensor]) -> bool:
        """Takes each NAME.dist of `dist.parallelize` in place of NAME. Returns whether any was."""
        any_moved = False
        for param in params:
            if id(param) in self.by_id or not (is_parameter(param) and param.is_dist()):
                continue
            slot = self.by_name.get(re.sub(r"(\.dist)+$", "", param.name))
            if slot is None:
                continue
            if slot.state:
                raise Unsupported(
                    f"parameter {slot.label} has state already, which does not follow it onto "
                    "a mesh. Parallelize first, and then load the checkpoint."
                )
            del self.by_id[id(slot.param)]
            self.by_id[id(param)] = slot
            slot.param = param
            any_moved = True
        return any_moved

    def find(self, tensor: Tensor) -> Slot:
        """Returns the slot of a parameter or of a stand-in for one, and adds one if need be."""
        if id(tensor) in self.by_id:
            return self.by_id[id(tensor)]
        if not paddle.in_dynamic_mode():
            return self.by_name.get(tensor.name) or self._add_unlisted(tensor)
        original_name = self.adapter.original_name(tensor)
        if original_name in self.by_name:
            return self.by_name[original_name]

        origin = self.by_name.get(tensor.name.removeprefix("slice@"))
        if origin and not (self.adapter.fuses_tensors or tensor.name in self.stand_ins):
            raise Unsupported(
                f"an unknown wrapper hands over a tensor of shape {list(tensor.shape)} in place of "
                f"parameter {origin.label}, and which part that is cannot be told. "
                "docs/distributed.md lists the wrappers that work."
            )
        may_be_fused = len(tensor.shape) == 1 and paddle.distributed.get_world_size() > 1
        if not (origin or may_be_fused):
            return self._add_unlisted(tensor)
        if tensor.name not in self.stand_ins:
            self.stand_ins[tensor.name] = self._new_stand_in(tensor, origin)
        slot = self.stand_ins[tensor.name]
        slot.param = tensor
        return slot

    def _add_unlisted(self, param: Tensor) -> Slot:
        self.add([(None, param)], group=0)
        return self.by_id[id(param)]

    def _new_stand_in(self, buffer: Tensor, origin: Slot | None) -> Slot:
        if origin is not None:
            place_in_model = origin.structured_name, origin.group, origin.position
            return Slot(buffer, buffer.name, *place_in_model, flat=True, origin=origin)
        if any(map(_has_own_options, self.slots)):
            raise Unsupported(
                f"{buffer.name} is a fused buffer that mixes parameters, so their groups, "
                "rates and regularizers are lost. Turn tensor fusion off."
            )
        return Slot(buffer, buffer.name, None, 0, len(self.all_slots), flat=True)


def _has_own_options(slot: Slot) -> bool:
    rate = (getattr(slot.param, "optimize_attr", None) or {}).get("learning_rate", 1)
    return bool(slot.group or rate != 1 or getattr(slot.param, "regularizer", None))
