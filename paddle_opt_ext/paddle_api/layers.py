"""The tensors that a layer keeps in private attributes."""

from __future__ import annotations

from paddle import Tensor
from paddle.nn import Layer


def held_tensors(model: Layer) -> dict[str, Tensor]:
    """Returns the parameters and persistent buffers by path, a shared one under each of its paths.

    `state_dict()` will not do: its hooks hand out copies, as that of `amp.decorate(save_dtype=…)`
    does, and before Paddle 3 it takes quadratic time.
    """
    found: dict[str, Tensor] = {}

    def visit(layer: Layer, prefix: str) -> None:
        for name, param in layer._parameters.items():
            if param is not None:
                found[prefix + name] = param
        for name, buffer in layer._buffers.items():
            if buffer is not None and name not in layer._non_persistable_buffer_names_set:
                found[prefix + name] = buffer
        for name, child in layer._sub_layers.items():
            if child is not None:
                visit(child, f"{prefix}{name}.")

    visit(model, "")
    return found


def paths_by_key(model: Layer) -> dict[str, str]:
    """Returns for each key of `state_dict()` the first path of its tensor in `held_tensors`."""
    held = held_tensors(model)
    by_id = {id(tensor): path for path, tensor in reversed(held.items())}
    by_name = {tensor.name: path for path, tensor in reversed(held.items())}
    paths = {}
    for key, tensor in model.state_dict().items():
        # A hook's copy is found by its key or, where a wrapper shortens the keys, by its name.
        path = by_id.get(id(tensor)) or by_id.get(id(held.get(key))) or by_name.get(tensor.name)
        if path is None:
            raise ValueError(
                f"state_dict() has {key}, which is no parameter or buffer of the model"
            )
        paths[key] = path
    return paths
