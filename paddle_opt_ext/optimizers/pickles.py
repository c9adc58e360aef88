"""Pickling an optimizer as plain data, so that a pickle depends on no inner class of ours."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

from paddle import Tensor

from ..checkpoint import record
from ..checkpoint.legacy import format1
from ..checkpoint.routes import follow_pickled_routes
from ..common.request import is_scale_role
from ..paddle_api.lending import refuse_if_lent
from ..paddle_api.optimizers import PaddleAttributes
from ..rules import ALGORITHMS
from ..state.groups import ParameterGroups
from ..state.options import Config
from ..state.parameters import NAMESAKE, Registry, Slot
from .core import Core, GroupsFactory


def as_data(core: Core) -> dict[str, Any]:
    """Returns the optimizer's own parts. Paddle's attributes hold most of the state's tensors."""
    inventory = core.inventory
    if inventory.adapter.group is not None:
        raise TypeError("under a sharding wrapper, save the optimizer's state_dict(), not itself")
    refuse_if_lent("a copy of the optimizer", core.attributes.parameters)
    core.checkpoints.finish_load_so_far()
    config = inventory.config
    settings = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    return {
        "algorithm": settings.pop("algorithm").name,
        "config": settings,
        "router": inventory.router.as_data(),
        "names": inventory.registry.names,
        "slots": inventory.registry.as_data(),
        "groups": core.groups.as_data(),
        "given_rate": core.checkpoints.given_rate,
        "attributes": [_attributes_of(slot.param) for slot in inventory.registry.slots],
    }


def restored(
    attributes: PaddleAttributes,
    data: dict[str, Any],
    version: int,
    make_groups: GroupsFactory = ParameterGroups,
) -> Core:
    """Returns the parts of an optimizer that has got Paddle's attributes back already."""
    record.check_version(version, "the pickle")
    algorithm = ALGORITHMS[data["algorithm"]]
    registry = Registry(data["names"], data["slots"])
    for slot, kept in zip(registry.slots, data.get("attributes") or itertools.repeat({})):
        _restore_attributes(slot, kept)
    groups = make_groups(algorithm, attributes, registry)
    vars(groups).update(data["groups"])
    core = Core(Config(algorithm, **data["config"]), algorithm.new_router(**data["router"]), groups)
    core.inventory.is_fresh = False
    core.checkpoints.given_rate = data.get("given_rate", core.checkpoints.given_rate)
    store = core.inventory.store
    for slot in registry.all_slots:
        store.note_codes(slot, store.get(slot))

    if version < 3:
        follow_pickled_routes(core.inventory)
    if version == 1:
        for slot in registry.all_slots:
            if any(map(is_scale_role, slot.state)):
                store.set(slot, format1.recoded(store.get(slot)))
    return core


def _attributes_of(param: Tensor) -> dict[str, Any]:
    """Returns a parameter's name, what ParamAttr gave it, and its other plain attributes."""
    kept = {"name": param.name}
    for name, value in vars(param).items():
        if name in ("optimize_attr", "regularizer") or isinstance(value, (int, float, str)):
            kept[name] = value
    return kept


def _restore_attributes(slot: Slot, kept: dict[str, Any]) -> None:
    """Paddle pickles a parameter as a plain tensor. Before format 4, only its name is known."""
    kept = {"name": slot.name.partition(NAMESAKE)[0], **kept}
    if slot.param.name.startswith(f"{kept['name']}_deepcopy"):
        del kept["name"]  # such a copy has a name of its own
    for name, value in kept.items():
        setattr(slot.param, name, value)
