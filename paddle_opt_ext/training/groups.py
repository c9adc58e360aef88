"""Parameter groups that most training scripts need."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from paddle.nn import Layer

from ..common import checks


def decay_groups(model: Layer, exempt: Sequence[str] = ()) -> list[dict[str, Any]]:
    """Returns two groups: the matrices, with the optimizer's decay, and the rest, with none.

    A parameter is exempt if it has fewer than two axes, belongs to a norm layer, or has one of the
    strings in `exempt` in its structured name.
    """
    if isinstance(exempt, str):
        exempt = [exempt]
    named = list(model.named_parameters())
    for text in exempt:
        if not any(text in name for name, _ in named):
            raise ValueError(f"no parameter has {text!r} in its name")
    norms = [m for m in model.sublayers(include_self=True) if "Norm" in type(m).__name__]
    in_norms = {id(p) for norm in norms for p in norm.parameters(include_sublayers=False)}
    decayed: list[Any] = []
    spared: list[Any] = []
    for name, param in named:
        is_vector = len(param.shape) < 2 or name.endswith("bias") or id(param) in in_norms
        is_exempt = is_vector or any(text in name for text in exempt)
        (spared if is_exempt else decayed).append((name, param))
    groups: list[dict[str, Any]] = [
        {"name": "decay", "params": decayed},
        {"name": "no_decay", "params": spared, "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def layerwise_groups(
    model: Layer, layers: Sequence[Layer], rate_decay: float, exempt: Sequence[str] = ()
) -> list[dict[str, Any]]:
    """Returns `decay_groups`, with a rate that shrinks by `rate_decay` for each lower layer.

    `layers` runs from the input to the output. Parameters in none of them, such as a new head,
    get the full rate, the last layer gets `rate_decay` times that, and so on down. A parameter
    that two layers share counts as the lower one's.
    """
    rate_decay = checks.number("rate_decay", rate_decay)
    layers, in_model = list(layers), {id(param) for param in model.parameters()}
    depths: dict[int, int] = {}  # by a parameter's id: 1 for the last layer, and so on
    for index, layer in enumerate(layers):
        for param in layer.parameters():
            if id(param) not in in_model:
                raise ValueError(f"layers[{index}] is not part of the model")
            depths.setdefault(id(param), len(layers) - index)

    groups: dict[tuple[int, str], dict[str, Any]] = {}
    for group in decay_groups(model, exempt):
        for name, param in group["params"]:
            depth = depths.get(id(param), 0)
            key = depth, group["name"]
            if key not in groups:
                own = {"name": f"{group['name']}_{depth}", "learning_rate": rate_decay**depth}
                groups[key] = {**group, **own, "params": []}
            groups[key]["params"].append((name, param))
    return list(groups.values())
