"""The tensors and hooks that a layer keeps in private attributes."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import paddle
from paddle import Tensor
from paddle.amp.auto_cast import StateDictHook
from paddle.nn import Layer

from ..common.attributes import replace_attribute
from ..common.errors import Unsupported

# The forward hooks in which sharding wrappers await the weights of the last step.
_AWAITS_TASKS = "._forward_pre_hook_function.<locals>.__impl__"
_GATHERS_BUFFERS = ".make_forward_hook.<locals>.pre_forward_hook"


class SpectralNorm(NamedTuple):
    """The tensors of `nn.utils.spectral_norm`, which divides the weight by uᵀ·matrix·v."""

    weight: Tensor
    u: Tensor
    v: Tensor
    as_matrix: Callable[[Tensor], Tensor]


def layers_of(model: Layer) -> list[Layer]:
    """Returns the model and all layers in it. It is several times as fast as `sublayers()`."""
    found = [model]
    for layer in found:
        for child in layer._sub_layers.values():
            if child is not None:
                found.append(child)
    return found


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
        if layer._buffers:  # most are empty, and a loop over an OrderedDict is slow to begin
            for name, buffer in layer._buffers.items():
                if buffer is not None and name not in layer._non_persistable_buffer_names_set:
                    found[prefix + name] = buffer
        if layer._sub_layers:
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
    with ExitStack() as undo:  # the hook of `save_dtype` would copy the model on its device
        for layer in layers_of(model):
            hooks = layer._state_dict_hooks.items()
            others = {key: hook for key, hook in hooks if not isinstance(hook, StateDictHook)}
            replace_attribute(undo, layer, "_state_dict_hooks", others)
        state = model.state_dict()
    paths = {}
    for key, tensor in state.items():
        # A hook's copy is found by its key or, where a wrapper shortens the keys, by its name.
        path = by_id.get(id(tensor)) or by_id.get(id(held.get(key))) or by_name.get(tensor.name)
        if path is None:
            raise ValueError(
                f"state_dict() has {key}, which is no parameter or buffer of the model"
            )
        paths[key] = path
    return paths


def frozen_paths(model: Layer) -> set[str]:
    """Returns the paths in `held_tensors` of the parameters that are frozen weights.

    Layers also keep statistics in parameters with `stop_gradient`, as BatchNorm and the quanters
    do. Those are vectors, and are neither called weight or bias nor the scale of frozen codes.
    """
    frozen_ids = set()
    for layer in layers_of(model):
        params = {name: param for name, param in layer._parameters.items() if param is not None}
        idle = {name: param for name, param in params.items() if not has_been_trained(param)}
        is_quantized = any(map(_holds_codes, idle.values()))
        for name, param in idle.items():
            is_vector = sum(size > 1 for size in param.shape) < 2
            if is_quantized or not is_vector or name in ("weight", "bias"):
                frozen_ids.add(id(param))
    return {path for path, tensor in held_tensors(model).items() if id(tensor) in frozen_ids}


def _holds_codes(param: Tensor) -> bool:
    return param.element_size() == 1 and param.dtype != paddle.bool


def has_been_trained(param: Tensor) -> bool:
    """Returns whether it takes gradients, or has had one: a GAN freezes each half in turn.

    `_grad_value` goes on answering after `clear_gradient(False)` has freed the gradient.
    """
    if not param.stop_gradient or param._grad_value() is not None:
        return True
    return getattr(param, "main_grad", None) is not None


def spectral_norms(model: Layer) -> list[SpectralNorm]:
    """Finds Paddle's hook, and the copies of it that libraries such as PaddleGAN have."""
    found = []
    for layer, hook in _forward_pre_hooks(model):
        if hasattr(hook, "reshape_weight_to_matrix"):
            weight, u, v = (getattr(layer, hook.name + end) for end in ("_orig", "_u", "_v"))
            found.append(SpectralNorm(weight, u, v, hook.reshape_weight_to_matrix))
    return found


def await_weights(model: Layer) -> None:
    """Orders later work after the weights that a sharding wrapper is still sending.

    It raises if the wrapper has not begun to send some. To begin here would mix up the buffers,
    unless every rank did so, and a program may well average on one rank alone.
    """
    if paddle.distributed.get_world_size() < 2:
        return
    wrappers = {}
    for layer, hook in _forward_pre_hooks(model):
        name = getattr(hook, "__qualname__", "")
        if name.endswith(_AWAITS_TASKS):
            hook(layer, ())
        elif name.endswith(_GATHERS_BUFFERS):
            wrapper = hook.__closure__[hook.__code__.co_freevars.index("self")].cell_contents
            wrappers[id(wrapper)] = wrapper
    for wrapper in wrappers.values():
        for buffer in wrapper._comm_buffer_list:
            if buffer.status == buffer.Status.SHARDED:
                raise Unsupported(
                    "sharding V2 overlaps its all-gather with the next forward pass, so this rank "
                    "does not have the new weights yet. Use the EMA after that pass, or turn off "
                    "the overlap (stage1_allgather_overlap)."
                )
            if buffer.status == buffer.Status.SYNCING:
                buffer.sync_param_task.wait()


def _forward_pre_hooks(model: Layer) -> list[tuple[Layer, Any]]:
    hooked = [layer for layer in layers_of(model) if layer._forward_pre_hooks]
    return [(layer, hook) for layer in hooked for hook in layer._forward_pre_hooks.values()]
