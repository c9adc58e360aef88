"""Pickling an optimizer as plain data, so that a pickle depends on no inner class of ours."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from paddle import Tensor

from ..paddle_api.lending import refuse_if_lent
from ..paddle_api.optimizers import PaddleAttributes
from ..rules import ALGORITHMS
from ..rules.base import Algorithm, Router
from ..state.groups import ParameterGroups
from ..state.options import Config
from ..state.parameters import Registry
from .pending import Loads

GroupsFactory = Callable[[Algorithm, PaddleAttributes, Registry], ParameterGroups]


def as_data(loads: Loads) -> dict[str, Any]:
    """Returns the optimizer's own parts. Paddle's attributes hold most of the state's tensors."""
    inventory, groups = loads.inventory, loads.groups
    if inventory.adapter.group is not None:
        raise TypeError("under a sharding wrapper, save the optimizer's state_dict(), not itself")
    refuse_if_lent("a copy of the optimizer", groups.attributes.parameters)
    loads.finish_so_far()
    config = inventory.config
    settings = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    return {
        "algorithm": settings.pop("algorithm").name,
        "config": settings,
        "router": inventory.router.as_data(),
        "names": inventory.registry.names,
        "slots": inventory.registry.as_data(),
        "groups": groups.as_data(),
        "given_rate": loads.given_rate,
        "attributes": [_attributes_of(slot.param) for slot in inventory.registry.slots],
    }


def from_data(
    data: dict[str, Any], attributes: PaddleAttributes, make_groups: GroupsFactory
) -> tuple[Config, Router, ParameterGroups]:
    """Returns what to build the parts from, once the optimizer has Paddle's attributes back."""
    algorithm = ALGORITHMS[data["algorithm"]]
    registry = Registry(data["names"], data["slots"])
    for slot, kept in zip(registry.slots, data["attributes"]):
        for name, value in kept.items():  # Paddle pickles a parameter as a plain tensor
            is_copys_name = name == "name" and slot.param.name.startswith(f"{value}_deepcopy")
            if not is_copys_name:
                setattr(slot.param, name, value)
    groups = make_groups(algorithm, attributes, registry)
    vars(groups).update(data["groups"])
    return Config(algorithm, **data["config"]), algorithm.new_router(**data["router"]), groups


def _attributes_of(param: Tensor) -> dict[str, Any]:
    """Returns a parameter's name, what ParamAttr gave it, and its other plain attributes."""
    kept = {"name": param.name}
    for name, value in vars(param).items():
        if name in ("optimize_attr", "regularizer") or isinstance(value, (int, float, str)):
            kept[name] = value
    return kept
