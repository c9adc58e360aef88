"""Finding a model's heads and adapters by how its weights fit together, whatever their names.

No forward pass is run. The weights are read in the order in which the model defines them.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from paddle import Tensor
from paddle.nn import Layer, LayerList, Sequential

from .layers import LayerInfo, Role, outputs_first, role_of

_ADAPTER = r"(lora_?(a|b|ab|down|up)|lokr_w\w+)(\.|$)"
_FUSED = ("qkv_interleaved", "qkv_concatenated", "latent_kv", "gate_up")
_ATTENTION = ("key", "qkv_interleaved", "qkv_concatenated", "latent_kv")
_CONVOLUTIONS = ("conv", "conv_transpose")


class _Weight(NamedTuple):
    param: Tensor
    path: str
    owners: tuple[Layer, ...]  # from the model down to its own layer
    info: LayerInfo
    role: Role
    inputs: int  # over all tensor-parallel ranks, as are the outputs
    outputs: int

    @property
    def is_matrix(self) -> bool:
        return len(self.param.shape) == 2 and self.info.layer != "recurrent"

    @property
    def parent(self) -> Layer:
        return self.owners[max(len(self.owners) - 2, 0)]


def heads_and_adapters(models: Sequence[Layer], layers: Mapping[str, LayerInfo]) -> dict[str, str]:
    """Returns "head" or "adapter" for those weights, by generated name. In doubt, it names one."""
    by_name = {each.param.name: each for model in models for each in _read(model, layers)}
    everything = list(by_name.values())
    weights = [each for each in everything if each.role not in ("bias", "norm")]
    found = dict.fromkeys(_adapters(weights), "adapter")
    if any(_has_later_stages(layer) for layer, _, _ in _modules(weights)):
        return found

    weights = [each for each in weights if each.param.name not in found]
    blocks = _blocks(weights)
    normalized = {
        before.param.name
        for before, after in _pairs([each for each in everything if each.role != "bias"])
        if after.role == "norm"
    }
    tables = [each for each in weights if each.role == "embedding"]
    chain = [each for each in weights if each.role != "embedding"]
    for at, weight in enumerate(chain):
        is_in_block = any(id(owner) in blocks for owner in weight.owners)
        if is_in_block or _is_projection(weight, chain):
            continue
        later = chain[at + 1 :]
        if weight.role in _CONVOLUTIONS:
            is_head = _is_convolutional_head(weight, later, weight.param.name in normalized)
        else:
            is_head = weight.is_matrix and _is_linear_head(weight, later, tables)
        if is_head:
            found[weight.param.name] = "head"
    return found


def _is_linear_head(weight: _Weight, later: list[_Weight], tables: list[_Weight]) -> bool:
    """No later layer takes its outputs, or it gives one for each token from beside their table."""
    if not _is_taken(weight.outputs, later):
        return True
    if weight.role == "other":  # a bare parameter, which may lie either way round
        return weight.info.vocabulary in weight.param.shape
    is_beside_table = any(table.parent is weight.parent for table in tables)
    leads_on = later[0].parent is weight.parent or isinstance(weight.parent, Sequential)
    return weight.outputs == weight.info.vocabulary and is_beside_table and not leads_on


def _is_convolutional_head(weight: _Weight, later: list[_Weight], is_normalized: bool) -> bool:
    """Hidden channels are often joined or flattened, so that no layer takes just as many."""
    if not later:
        return True
    is_flattened = later[0].is_matrix and later[0].inputs % weight.outputs == 0
    if is_normalized or is_flattened or _is_taken(weight.outputs, later):
        return False
    has_bias = getattr(weight.owners[-1], "bias", None) is not None
    return has_bias and weight.outputs < weight.inputs


def _is_taken(outputs: int, later: list[_Weight]) -> bool:
    return any(each.inputs == outputs for each in later)


def _is_projection(weight: _Weight, chain: list[_Weight]) -> bool:
    """Whether its outputs go into attention or a gate. A head too may be called `value`."""
    if weight.role in ("query", "key", "value"):
        roles = {each.role for each in chain if each.parent is weight.parent}
        return len(roles & {"query", "key", "value", "latent_kv"}) > 1
    return weight.role in _FUSED


def _blocks(weights: list[_Weight]) -> set[int]:
    """Returns the ids of the layers that a model stacks, none of whose weights is a head."""
    blocks = set()
    for layer, parent, own in _modules(weights):
        if parent is None or id(layer) in blocks or len(own) < 2:
            continue
        if any(each.role == "embedding" for each in own):
            continue
        is_repeated = sum(type(child) is type(layer) for child in parent.children()) > 1
        is_listed = isinstance(parent, LayerList) and parent is not own[0].owners[0]
        is_staged = "run_function" in vars(parent)  # by fleet's pipelines
        if any(each.role in _ATTENTION or _counts_heads(each) for each in own):
            is_block = is_listed or is_staged or (is_repeated and type(layer) is not Sequential)
        else:
            keeps_width = own[0].inputs == own[-1].outputs
            is_block = keeps_width and _has_twin(layer, parent)
        if is_block:
            blocks.add(id(layer))
        if is_block and is_repeated and type(layer) is not Sequential:  # some may lack attention
            blocks.update(id(child) for child in parent.children() if type(child) is type(layer))
    return blocks


def _counts_heads(weight: _Weight) -> bool:
    """Whether it lies in an attention layer, and not just in a model whose config has heads."""
    is_inner = len(weight.owners) > 2 and not hasattr(weight.parent, "config")
    return is_inner and any(hasattr(weight.parent, name) for name in ("num_heads", "n_heads"))


def _has_twin(layer: Layer, parent: Layer) -> bool:
    shapes = [param.shape for param in layer.parameters()]
    others = (child for child in parent.children() if child is not layer)
    return any([param.shape for param in other.parameters()] == shapes for other in others)


def _adapters(weights: list[_Weight]) -> Iterator[str]:
    """Yields LoRA's factors, and any two thin ones beside their product or in a frozen model."""
    yield from (each.param.name for each in weights if re.search(_ADAPTER, each.path.lower()))
    sizes = [(each.inputs * each.outputs, each.param.stop_gradient) for each in weights]
    is_mostly_frozen = sum(size if is_frozen else -size for size, is_frozen in sizes) > 0
    for _, _, own in _modules(weights):
        if len(own) > 3 or not all(each.is_matrix and each.role != "embedding" for each in own):
            continue
        trained = [each for each in own if not each.param.stop_gradient]
        for down, up in _pairs(trained):
            (rank, wide), (other_rank, other_wide) = _sides(down), _sides(up)
            ends = sorted([wide, other_wide])
            is_thin = rank == other_rank and 2 * rank <= ends[0]
            if is_thin and (is_mostly_frozen or ends in map(_sides, own)):
                yield from (down.param.name, up.param.name)


def _sides(weight: _Weight) -> list[int]:
    return sorted([weight.inputs, weight.outputs])


def _modules(weights: list[_Weight]) -> list[tuple[Layer, Layer | None, list[_Weight]]]:
    """Returns each layer that has any of the weights, with its parent and those weights."""
    modules: dict[int, tuple[Layer, Layer | None, list[_Weight]]] = {}
    for weight in weights:
        for layer, parent in zip(weight.owners, (None, *weight.owners)):
            modules.setdefault(id(layer), (layer, parent, []))[2].append(weight)
    return list(modules.values())


def _pairs(weights: list[_Weight]) -> Iterator[tuple[_Weight, _Weight]]:
    return zip(weights, weights[1:])


def _has_later_stages(layer: Layer) -> bool:
    return vars(layer).get("_stage_id", 0) + 1 < vars(layer).get("_num_stages", 1)


def _read(model: Layer, layers: Mapping[str, LayerInfo]) -> Iterator[_Weight]:
    by_path = dict(model.named_sublayers(include_self=True))
    for path, param in model.named_parameters():
        parts = path.split(".")
        prefixes = (".".join(parts[:depth]) for depth in range(len(parts)))
        owners = tuple(by_path[prefix] for prefix in prefixes if prefix in by_path)
        info, shape = layers.get(param.name, LayerInfo()), list(param.shape)
        role = role_of(param.name, path, shape, info)
        if getattr(param, "is_distributed", False) and hasattr(param, "split_axis"):
            shape[param.split_axis] *= getattr(owners[-1], "world_size", 1)

        if role == "conv":
            inputs, outputs = shape[1] * info.groups, shape[0]
        elif role == "conv_transpose":
            inputs, outputs = shape[0], shape[1] * info.groups
        else:
            inputs, outputs = [1, 1, *shape][-2:]
            if len(shape) > 1 and outputs_first(role, param.name, shape, info):
                inputs, outputs = outputs, inputs
        if 0 not in shape:
            yield _Weight(param, path, owners, info, role, inputs, outputs)
