"""What each parameter does in its model, told from layer types, names and shapes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import paddle
from paddle import Tensor
from paddle.nn import Layer

Role = Literal[
    "bias",
    "norm",  # and every other vector
    "embedding",  # also a head that is tied to one
    "head",
    "router",
    "conv",
    "conv_transpose",
    "experts",  # their matrices, stacked along axis 0
    "query",
    "key",
    "value",
    "qkv_interleaved",  # q1 q2 k1 v1 q3 q4 k2 v2
    "qkv_concatenated",  # q1 q2 q3 q4 k1 k2 v1 v2
    "latent_kv",  # k1 v1 k2 v2, where keys and values may differ in width
    "gate_up",  # fused, in either order
    "matrix",
    "other",
]

# Patterns for class names and generated names, in lower case without "_". The first match wins.
_LAYERS = {
    "conv transpose": r"conv(\dd)?transpose",
    "conv": r"conv",
    "embedding": r"embedding",
    "bilinear": r"\bbilinear(?![a-z])",
    "linear": r"linear|adaptivelogsoftmaxwithloss",
    "lmhead": r"lmhead",
    "norm": r"norm",
    "recurrent": r"\b(lstm|gru|simplernn)(cell)?(?![a-z])",
    "hsigmoid": r"hsigmoidloss",
    "router": r"router|(moe|topk|top2)gate",
    "experts": r"experts|moe(?![a-z])",
}
# Whole parts of a structured name, never substrings.
_NAMES: dict[Role, str] = {
    "query": "q_proj wq q query to_q q_lin query_proj query_fc q_linear q_proj_weight "
    "q_b_proj wq_b q_up_proj",
    "key": "k_proj wk k key to_k k_lin key_proj key_fc k_linear k_proj_weight",
    "value": "v_proj wv v value to_v v_lin value_proj value_fc v_linear v_proj_weight",
    "qkv_interleaved": "qkv_proj query_key_value",
    "qkv_concatenated": "qkv c_attn wqkv w_pack to_qkv in_proj_weight qkv_weight",
    "latent_kv": "kv_b_proj wkv_b kv_up_proj",
    "gate_up": "gate_up_proj up_gate_proj gate_up_fused_proj",
}
_ROLE_OF_NAME = {name: role for role, names in _NAMES.items() for name in names.split()}
# Models whose fused QKV weight is concatenated, under a name that elsewhere means interleaved.
_CONCATENATING = r"phi[34]|chatglm_?v2"
# Attention layers whose output gates alternate with the query heads. Others' follow all of a
# key-value group's queries.
_GATING_BY_HEAD = r"qwen3_?(next|5)"

# Attributes of layers and configs.
_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head")
_LOCAL_HEADS = ("num_local_heads", "num_attention_heads_per_partition", *_HEADS)
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "multi_query_group_num")
_HEAD_DIMS = ("head_dim", "head_size", "attention_head_size", "dim_head", "kv_channels")
_EXPERTS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
_CLASSES = ("num_classes", "class_num", "num_labels")


class LayerInfo(NamedTuple):
    """What the model says of a parameter beside its names.

    Pickles hold these as plain tuples, so a new field goes last and has a default.
    """

    layer: str = ""  # the key in _LAYERS of the layer that owns it
    n_heads: int | None = None
    n_kv_heads: int | None = None
    vocabulary: int | None = None
    head_dim: int | None = None  # of queries and keys
    latent_dims: tuple[int, int] | None = None  # of one head's key and value in a latent_kv weight
    concatenated: bool = False  # a fused QKV weight is, whatever its name
    head_shards: int = 1  # the tensor-parallel ranks among which the layer deals out its heads
    n_experts: int | None = None
    groups: int = 1  # of a convolution
    transposed: bool = False  # its matrices are [out, in]
    n_classes: int | None = None
    alternating: bool = False  # fused gate and up weights take turns column by column
    is_hidden: bool = False  # it has as many outputs as there are classes, and yet is no head
    gathers_output: bool = False  # so that its tensor-parallel shards are parts of one layout
    gates_by_head: bool = False  # each query head has its output gate right beside it


def role_of(name: str, structured_name: str | None, shape: Sequence[int], info: LayerInfo) -> Role:
    """`name` is Paddle's generated one. `shape` may be that of a tensor-parallel shard."""
    path, layer = (structured_name or "").lower(), _layer_of(name, info)
    parts = path.split(".")
    if "bias" in parts[-1] or re.search(r"\.b_\d+(_deepcopy_\d+)*$", name):
        return "bias"
    if len(shape) < 2 or layer == "norm":
        return "norm"
    is_table = layer == "embedding" or (layer != "linear" and re.search("embe?d|wte|wpe", path))
    if len(shape) > 2:
        if layer == "conv transpose":
            return "conv_transpose"
        if layer == "bilinear":
            return "other"
        if layer == "conv" or "conv" in path:
            return "conv"
        if len(shape) == 3 and (layer == "experts" or "expert" in path):
            return "experts"
        return "embedding" if is_table and len(shape) == 3 and shape[0] == 1 else "other"

    if layer in ("recurrent", "hsigmoid"):
        return "matrix"
    if is_table:
        return "embedding"
    if re.search("lora_?a|lora_down", path):
        return "matrix"  # its outputs are the low-rank space, which has no heads
    own = parts[-2] if parts[-1] == "weight" and len(parts) > 1 else parts[-1]
    if layer == "lmhead" or re.search("lm_?head", own if layer == "linear" else path):
        return "head"
    if info.vocabulary in shape and re.search("head|classifier|decoder|output|embed_out", own):
        return "head"
    # Dense layers have gates too.
    routes = info.n_experts in shape if info.n_experts else layer != "linear" or "moe" in path
    if layer == "router" or own == "router" or (own in ("gate", "gate_weight", "wg") and routes):
        return "router"
    if named := [_ROLE_OF_NAME[part] for part in parts if part in _ROLE_OF_NAME]:
        misnamed = named[-1] == "qkv_interleaved" and info.concatenated
        return "qkv_concatenated" if misnamed else named[-1]
    is_matrix = re.search("^weight$|linear|lora_?b|lora_up", parts[-1])
    return "matrix" if layer == "linear" or is_matrix else "other"


def outputs_first(role: Role, name: str, shape: Sequence[int], info: LayerInfo) -> bool:
    """Whether the output channels come before the inputs, unlike in Paddle's Linear."""
    layer = _layer_of(name, info)
    if role == "embedding":
        return len(shape) == 2
    if role == "conv" or info.transposed or layer in ("bilinear", "hsigmoid"):
        return True
    if layer == "recurrent":  # but for the third weight, an LSTM's projection
        return not re.search(r"\.w_2(_deepcopy_\d+)*$", name)
    if layer == "linear":
        return False
    # Layers of a model's own store these either way round.
    if role == "head":
        return shape[0] == info.vocabulary if info.vocabulary in shape else shape[0] > shape[1]
    if role == "router":
        return shape[1] != info.n_experts if info.n_experts in shape else shape[0] < shape[1]
    return role == "qkv_concatenated" and shape[0] == 3 * shape[1]


def read_model(model: Layer) -> dict[str, LayerInfo]:
    """The layer of each of a model's parameters, by generated name."""
    found: dict[str, LayerInfo] = {}
    paths = list(_walk(model, []))
    tables = [path[0].weight for path in paths if isinstance(path[0], paddle.nn.Embedding)]
    tokens = max((table.shape[0] for table in tables), default=None)
    for path in paths:
        for param in path[0].parameters(include_sublayers=False):
            info = _read(param, path, tokens)
            # A tied head is the embedding's matrix, so the embedding decides.
            if param.name not in found or info.layer == "embedding":
                found[param.name] = info
    shapes = {param.name: list(param.shape) for param in model.parameters()}
    return with_hidden_layers_marked(found, shapes)


def with_hidden_layers_marked(
    layers: Mapping[str, LayerInfo], shapes: Mapping[str, list[int]]
) -> dict[str, LayerInfo]:
    """Marks the layers that have as many outputs as there are classes only by chance.

    Of those, a later layer takes that many inputs, or it is a convolution before a linear head.
    A model may have several heads. `layers` are in the model's order.
    """
    marked = dict(layers)
    later_inputs: set[int] = set()
    has_linear_head = False
    for name, info in reversed(list(layers.items())):
        shape = shapes.get(name, [])
        if len(shape) < 2 or info.layer in ("embedding", "norm"):
            continue
        is_conv = len(shape) > 2
        outputs, inputs = shape[:2] if is_conv or info.transposed else shape[1::-1]
        if outputs == info.n_classes:
            if outputs in later_inputs or (is_conv and has_linear_head):
                marked[name] = info._replace(is_hidden=True)
            has_linear_head |= not is_conv
        later_inputs.add(inputs * info.groups)
    return marked


def _walk(layer: Layer, ancestors: list[Layer]) -> Iterator[list[Layer]]:
    path = [layer, *ancestors]
    yield path
    for child in layer.children():
        if not any(child is owner for owner in path):
            yield from _walk(child, path)


def _read(param: Tensor, path: list[Layer], tokens: int | None) -> LayerInfo:
    """`path` leads from the parameter's own layer to the model."""
    layer, split = path[0], getattr(param, "is_distributed", False)
    configs = [getattr(owner, "config", None) for owner in path]
    nearest = [source for pair in zip(path, configs) for source in pair]
    classes = " ".join(cls.__name__ for cls in type(layer).__mro__)
    kind = "linear" if isinstance(layer, paddle.nn.Linear) else _match(classes, r"(\dd)?\b")
    transposed = (
        getattr(layer, "transpose_weight", None) is True
        or any(cls.__module__.startswith("paddle.compat.") for cls in type(layer).__mro__)
        or (kind == "lmhead" and split and getattr(param, "split_axis", None) == 0)
        or (len(param.shape) == 3 and _stacks_transposed(layer, _count(nearest, ["hidden_size"])))
    )
    return _read_attention(path, configs, split)._replace(
        layer=kind,
        vocabulary=_count(configs, ["vocab_size"]) or tokens,
        n_experts=_count(nearest, _EXPERTS),
        groups=_count([layer], ["_groups"]) or 1,
        transposed=bool(transposed),
        n_classes=_count(nearest, _CLASSES),
        alternating="gptoss" in classes.lower(),
        gathers_output=getattr(layer, "gather_output", None) is True,
    )


def _read_attention(path: list[Layer], configs: list[object], split: bool) -> LayerInfo:
    # Only the nearest layer that knows of heads, lest a vision tower get the text model's widths.
    depth = next((i for i, pair in enumerate(zip(path, configs)) if _count(pair, _HEADS)), None)
    if depth is None:
        return LayerInfo()
    owner, sources = path[depth], [path[depth], configs[depth]]
    if split:  # then a layer counts its own heads, and a config all of them
        sources.insert(0, next((c for c in configs[depth:] if _count([c], _HEADS)), None))
    n_heads = _count(sources, _HEADS) or 1
    sources = [source for source in sources if _count([source], _HEADS) in (None, n_heads)]
    widths = [*path[: depth + 1], *sources]
    head_dim, latent_dims = _count(widths, _HEAD_DIMS), None
    if hasattr(owner, "qkv"):  # LeViT's name for it, which other layers use for all heads together
        head_dim = head_dim or _count([owner], ["key_dim"])
    key, value = _count(widths, ["qk_nope_head_dim"]), _count(widths, ["v_head_dim"])
    if key and value:  # such a config's head_dim may be the rotary part alone
        head_dim, latent_dims = key + (_count(widths, ["qk_rope_head_dim"]) or 0), (key, value)
    family = " ".join(f"{type(s).__name__} {_get(s, 'model_type')}" for s in (owner, *sources))
    is_chatglm = _count(sources, ["multi_query_group_num"])
    local_heads = _count([owner], _LOCAL_HEADS) if split else None
    return LayerInfo(
        n_heads=n_heads,
        n_kv_heads=_count(sources, _KV_HEADS),
        head_dim=head_dim,
        latent_dims=latent_dims,
        concatenated=bool(is_chatglm or re.search(_CONCATENATING, family.lower())),
        head_shards=max(n_heads // (local_heads or n_heads), 1),
        gates_by_head=bool(re.search(_GATING_BY_HEAD, type(owner).__name__.lower())),
    )


def _stacks_transposed(layer: Layer, hidden: int | None) -> bool:
    """Whether its experts are [experts, out, in]. One matrix may be square, so all are asked."""
    for name, param in layer.named_parameters(include_sublayers=False):
        if len(param.shape) == 3 and "bias" not in name and param.shape[1] != param.shape[2]:
            if re.search("down|(w|fc|weight)2", name):
                return bool(param.shape[1] == hidden)
            if re.search("gate|up|(w|fc|weight)[13]", name):
                return bool(param.shape[2] == hidden)
    return False


def _layer_of(name: str, info: LayerInfo) -> str:
    return info.layer or _match(name)


def _match(names: str, ending: str = "") -> str:
    names = names.lower().replace("_", "")
    return next(
        (kind for kind, stem in _LAYERS.items() if re.search(f"({stem}){ending}", names)), ""
    )


def _get(source: object, attribute: str) -> object:
    return source.get(attribute) if isinstance(source, dict) else getattr(source, attribute, None)


def _count(sources: Sequence[object], attributes: Sequence[str]) -> int | None:
    values = (_get(source, attribute) for source in sources for attribute in attributes)
    return next((value for value in values if type(value) is int and value > 0), None)
