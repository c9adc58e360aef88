"""Opens the optimizers and weight averages that earlier releases pickled.

Version 0.1.0 pickled its inner classes, and 0.2.0 kept everything in attributes of the optimizer.
"""

from __future__ import annotations

import dataclasses
import sys
from typing import Any

from ...common.request import scale_role
from ...distributed import dist_tensors
from ...formats import convert
from ...paddle_api import compat
from ...rules import ALGORITHMS
from ...state.inventory import Inventory
from ...state.parameters import NAMESAKE
from ...state.quantization import read_config
from .checkpoints import decode_moment
from .routes import follow_pickled_routes

ATTRIBUTE = "_paddle_opt_ext"  # on which an optimizer's own parts hang today
_GONE_FROM_SLOTS = ("fields", "origin", "dtype", "shard", "settings", "settings_key")
_GONE_SINCE_0_1_0 = (
    *("_own_parameter_list", "_group_sizes", "_attributes", "_lent"),
    *("_planner", "_stepper", "_store", "_model_names"),
)
_CONFIG = ("backend", "skip_nonfinite", "capturable", "rounding_seed")


def upgraded(state: dict[str, Any], cls: type) -> dict[str, Any]:
    """Returns the pickled attributes of an optimizer of that class, laid out as they are today."""
    state = dict(state)
    if "_registry" in state:
        _from_0_1_0_to_0_2_0(state)
    if "_arguments" in state and ATTRIBUTE not in state:
        _from_0_2_0(state, cls)
    own = state[ATTRIBUTE]
    if "attributes" not in own:  # up to version 0.3.0, which kept only a parameter's name
        own["attributes"] = []
        for slot in own["slots"]:
            own_rate = getattr(slot["param"], "optimize_attr", {"learning_rate": 1.0})
            name = slot["name"].partition(NAMESAKE)[0]
            own["attributes"].append({"name": name, "optimize_attr": own_rate})
    return state


def upgrade_state(inventory: Inventory, version: int) -> None:
    """Keeps the routes of the release that pickled it, and recodes format 1's 8-bit buffers."""
    follow_pickled_routes(inventory, version)
    for slot in inventory.registry.all_slots if version == 1 else ():
        state = inventory.store.get(slot)
        coded = [role for role in state if scale_role(role) in state]
        for role in coded:
            place = compat.place_of(state["step"])
            old = dist_tensors.local(state[role])  # an 8-bit DistTensor is always a replica
            parts = convert.decoded_parts(old, state[scale_role(role)], place, decode_moment)
            dtype = compat.dtype_name(old)
            state[role], state[scale_role(role)] = convert.encoded(parts, old.shape, dtype, place)
        if coded:
            inventory.store.set(slot, state)


def _from_0_1_0_to_0_2_0(state: dict[str, Any]) -> None:
    registry = state.pop("_registry")
    state["_slots"] = [
        {key: value for key, value in vars(slot).items() if key not in _GONE_FROM_SLOTS}
        for slot in (*registry.slots, *registry.stand_ins.values())
    ]
    state["_members"] = [list(group["params"]) for group in state["_groups"]]
    state["_grouped"] = state["_param_groups"] is state["_groups"]
    state["_format_version"] = 1
    if "_always_adapt" in state:
        state["always_adapt"] = state.pop("_always_adapt")
    for gone in _GONE_SINCE_0_1_0:
        state.pop(gone, None)

    heads = state.pop("_heads", {})
    state["_arguments"] = {
        **{key: state.pop(f"_{key}") for key in _CONFIG},
        "quantization_config": list(state.pop("_quantized", {}).values()),
        "tensorwise_offload_optimizer": state.pop("_offload", False),
        "n_heads": heads.get("n_heads"),
        "n_kv_heads": heads.get("n_kv_heads"),
        "partition": state.pop("_partition", "auto"),
        "kinds": state.pop("_kinds", {}),
        "layers": {name: clues.fields for name, clues in state.pop("_model_clues", {}).items()},
    }


def _from_0_2_0(state: dict[str, Any], cls: type) -> None:
    ours = sys.modules["paddle_opt_ext"]
    name = next(name for name in ALGORITHMS if issubclass(cls, getattr(ours, name)))
    algorithm = ALGORITHMS[name]
    arguments, slots = state.pop("_arguments"), state.pop("_slots")
    params = {slot["name"]: slot["param"] for slot in slots}
    router_fields = [field.name for field in dataclasses.fields(algorithm.router_class)]
    state[ATTRIBUTE] = {
        "algorithm": algorithm.name,
        "config": {
            **{key: arguments[key] for key in _CONFIG},
            "offload": arguments.get("tensorwise_offload_optimizer", False),
            "quantized": read_config(arguments.get("quantization_config"), params),
        },
        "router": {key: arguments[key] for key in router_fields if key in arguments},
        "names": arguments.get("names", {}),
        "slots": slots,
        "groups": {
            "dicts": state.pop("_groups"),
            "members": state.pop("_members"),
            "were_given": state.pop("_grouped"),
            "first_rate": state.pop("_first_rate"),
        },
    }
    if "_is_plain" in state:  # the launcher's
        state[ATTRIBUTE]["groups"] |= {
            "is_plain": state.pop("_is_plain"),
            "stock_defaults": state.pop("_stock_defaults"),
            "first_clip": state.pop("_first_clip"),
            "last_resolved": state.pop("_last_groups"),
        }
    if "ns_method" in algorithm.options:
        state["_ns_method"] = "plain"  # the only one that there was
    state["_grad_clip"] = state.pop("_clip")
    state["_shard_fn"] = state.pop("_sharding_stage", None)
    for gone in ("_queue", "_waiting_load"):
        state.pop(gone, None)


def upgraded_ema(state: dict[str, Any]) -> dict[str, Any]:
    """Returns the pickled attributes of an EMA, laid out as they are today."""
    if "_home" not in state:  # one of version 0.3.0 began when it was made
        state = state | {"_has_started": True, "_checksum": None, "_dequantized": {}}
        state["_home"] = state["_averager"]._home
    if "_paths" in state:  # it has a list, with an average for every tensor
        state = state | {"_maybe_copies": set(), "_is_captured": False}
        state["_averages"] = dict(zip(state.pop("_paths"), state["_averages"]))
        state.pop("_rows_of_bytes", None)
    return state
