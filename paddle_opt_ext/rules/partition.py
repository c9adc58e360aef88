"""Which blocks Adam-mini gives each parameter, in Paddle's [in, out] layout."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import paddle
from paddle import Tensor
from paddle.nn import Layer

from ..request import Blocks

KINDS_WITH_HEADS = ("query", "key", "qkv_interleaved", "qkv_concatenated")
KINDS = ("element", "tensor", "row", "column", *KINDS_WITH_HEADS)

# Whole parts of a structured name, never substrings.
_ATTENTION_NAMES = {
    "query": ("q_proj", "wq", "q", "query", "to_q", "q_lin", "query_proj", "query_fc", "q_linear"),
    "key": ("k_proj", "wk", "k", "key", "to_k", "k_lin", "key_proj", "key_fc", "k_linear"),
    "qkv_interleaved": ("qkv_proj", "query_key_value"),
    "qkv_concatenated": ("qkv", "c_attn", "wqkv", "w_pack", "to_qkv"),
}
_KIND_OF_NAME = {name: kind for kind, names in _ATTENTION_NAMES.items() for name in names}
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head")
_KV_HEAD_COUNTS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads")


class LayerInfo(NamedTuple):
    """What the model says of a parameter beside its names."""

    layer: str = ""  # the kind of layer that owns it, in the words of Paddle's generated names
    n_heads: int | None = None
    n_kv_heads: int | None = None
    vocabulary: int | None = None


def choose_kind(name: str, structured_name: str | None, shape: list[int], info: LayerInfo) -> str:
    parts = (structured_name or "").lower().split(".")
    layer = info.layer or name.lower()
    if "bias" in parts[-1] or re.search(r"\.b_\d+(_deepcopy_\d+)*$", name):
        return "element"
    if len(shape) < 2 or "norm" in layer:
        return "tensor"
    if len(shape) > 2:
        if "conv" not in layer and not any("conv" in part for part in parts):
            return "tensor"
        return "column" if "transpose" in layer else "row"

    is_linear = "linear" in layer
    if "embedding" in layer or (not is_linear and re.search("embed|embd|wte|wpe", ".".join(parts))):
        return "row"
    if re.search(r"lora_?a|lora_down", ".".join(parts)):
        return "column"  # its outputs are the low-rank space, which has no heads
    if not is_linear and re.search("lm_?head", f"{layer} {parts}"):
        # Such heads store their weight either way round.
        by_row = shape[0] == info.vocabulary if info.vocabulary else shape[0] > shape[1]
        return "row" if by_row else "column"
    attention = [_KIND_OF_NAME[part] for part in parts if part in _KIND_OF_NAME]
    if attention and info.n_heads:
        return attention[-1]
    is_factor = re.search(r"lora_?b|lora_up", parts[-1])
    return "column" if is_linear or is_factor or attention or parts[-1] == "weight" else "tensor"


def blocks_of(kind: str, shape: list[int], info: LayerInfo) -> Blocks | None:
    """None means that each element is its own block, which is plain Adam."""
    if kind == "element" or 0 in shape:
        return None
    if kind == "tensor":
        return Blocks(by_column=False, lines=1)
    if len(shape) < (1 if kind == "row" else 2):
        raise ValueError(f"partition {kind!r} does not fit the shape {shape}")
    if kind == "row":
        return Blocks(by_column=False, lines=shape[0])
    columns = math.prod(shape[1:])
    if kind == "column":
        return Blocks(True, columns, head_width=math.prod(shape[2:]))

    if not info.n_heads:
        raise ValueError(f"partition {kind!r} needs n_heads")
    queries, keys = info.n_heads, info.n_kv_heads or info.n_heads
    heads = {"query": queries, "key": keys}.get(kind, queries + 2 * keys)
    if len(shape) != 2 or columns % heads or queries % keys:
        raise ValueError(
            f"its shape {shape} does not split into the {heads} heads of partition {kind!r} "
            f"(n_heads={queries}, n_kv_heads={keys})"
        )
    width = columns // heads
    if kind == "qkv_interleaved":  # q1 q2 k1 v1 q3 q4 k2 v2
        return Blocks(True, columns, width, heads=queries // keys + 1, singles=width)
    if kind == "qkv_concatenated":  # q1 q2 q3 q4 k1 k2 v1 v2
        return Blocks(True, columns, width, heads=queries + keys, singles=keys * width)
    return Blocks(True, columns, width)


def read_model(model: Layer) -> dict[str, LayerInfo]:
    """The layer of each of a model's parameters, by generated name."""
    found: dict[str, LayerInfo] = {}
    for param, layer, path in _walk(model, []):
        # Under tensor parallelism a layer counts its own heads, and the config all of them.
        configs = [owner.config for owner in path if getattr(owner, "config", None) is not None]
        split = getattr(param, "is_distributed", False)
        sources = configs + path if split else path + configs
        source = next((s for s in sources if _count([s], _HEAD_COUNTS)), None)
        info = LayerInfo(
            _layer_kind(layer),
            _count([source], _HEAD_COUNTS),
            _count([source, getattr(source, "config", None)], _KV_HEAD_COUNTS),
            _count(configs, ("vocab_size",)),
        )
        # A tied head is the embedding's matrix, so the embedding decides.
        if param.name not in found or info.layer == "embedding":
            found[param.name] = info
    return found


def _walk(layer: Layer, ancestors: list[Layer]) -> Iterator[tuple[Tensor, Layer, list[Layer]]]:
    path = [layer, *ancestors]
    for param in layer.parameters(include_sublayers=False):
        yield param, layer, path
    for child in layer.children():
        if not any(child is owner for owner in path):
            yield from _walk(child, path)


def _count(sources: list[Any], attributes: tuple[str, ...]) -> int | None:
    for source in sources:
        for attribute in attributes:
            is_dict = isinstance(source, dict)
            value = source.get(attribute) if is_dict else getattr(source, attribute, None)
            if type(value) is int and value > 0:
                return value
    return None


def _layer_kind(layer: Layer) -> str:
    if isinstance(layer, paddle.nn.Linear):
        return "linear"
    names = " ".join(cls.__name__ for cls in type(layer).__mro__).lower()
    for kind in ("embedding", "linear", "lmhead", "norm"):
        if re.search(rf"{kind}(\dd)?\b", names):
            return kind
    if "_convnd" in names:
        return "conv transpose" if "transpose" in names else "conv"
    return ""
