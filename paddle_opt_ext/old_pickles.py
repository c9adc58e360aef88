"""Opens the optimizers that version 0.1.0 pickled, which name its inner classes."""

from __future__ import annotations

import sys
import types
from typing import Any

_CLASSES = {
    "batch": ("Clip", "Moments", "Rule", "Settings", "Weights"),
    "distributed.shards": ("Shard",),
    "gradients": ("FusedClip",),
    "parameters": ("Registry", "Slot"),
    "partition": ("Clues",),
    "planner": ("Options", "Planner"),
    "state": ("StateStore",),
}
_GONE_FROM_SLOTS = ("fields", "origin", "dtype", "shard", "settings", "settings_key")


class _AnyMember(type):
    def __getattr__(cls, name: str) -> None:
        """Some versions of Python pickle an enum's members by name."""
        if not name.isupper():
            raise AttributeError(name)


class _Former(metaclass=_AnyMember):
    """Takes the place of any of them, and only keeps what it is given."""

    fields: tuple[Any, ...]

    def __new__(cls, *fields: Any) -> _Former:
        former = super().__new__(cls)
        former.fields = fields
        return former


for _name, _classes in _CLASSES.items():
    _module = sys.modules[f"{__package__}.{_name}"] = types.ModuleType(f"{__package__}.{_name}")
    vars(_module).update(dict.fromkeys(_classes, _Former))


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's pickled attributes, as they are today."""
    state = dict(state)
    if (registry := state.pop("_registry", None)) is None:
        return state
    slots = [*registry.slots, *registry.stand_ins.values()]
    state["_slots"] = [
        {k: v for k, v in vars(s).items() if k not in _GONE_FROM_SLOTS} for s in slots
    ]
    state.pop("_own_parameter_list", None)
    state.pop("_group_sizes", None)
    state["_members"] = [list(group["params"]) for group in state["_groups"]]
    state["_format_version"], state["_grouped"] = 1, state["_param_groups"] is state["_groups"]
    for gone in ("_attributes", "_lent", "_planner", "_stepper", "_store", "_model_names"):
        state.pop(gone, None)
    if "_always_adapt" in state:
        state["always_adapt"] = state.pop("_always_adapt")
    shared = ("backend", "skip_nonfinite", "capturable", "rounding_seed")
    heads, layers = state.pop("_heads", {}), state.pop("_model_clues", {})
    state["_arguments"] = {
        **{key: state.pop(f"_{key}") for key in shared},
        "quantization_config": list(state.pop("_quantized", {}).values()),
        "tensorwise_offload_optimizer": state.pop("_offload", False),
        "n_heads": heads.get("n_heads"),
        "n_kv_heads": heads.get("n_kv_heads"),
        "partition": state.pop("_partition", "auto"),
        "kinds": state.pop("_kinds", {}),
        "guesses": {},
        "kept": {},
        "layers": {name: clues.fields for name, clues in layers.items()},
    }
    return state
