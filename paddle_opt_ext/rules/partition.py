"""Which blocks Adam-mini gives each parameter, in Paddle's [in, out] layout."""

from __future__ import annotations

import math

from ..common.errors import Unsupported
from ..common.request import Blocks
from .layers import LayerInfo, Role, outputs_first

KINDS_WITH_HEADS = ("query", "key", "qkv_interleaved", "qkv_concatenated", "latent_kv")
KINDS = (
    "element",
    "tensor",
    "row",
    "column",
    "expert_column",
    "group_column",
    "factored",
    *KINDS_WITH_HEADS,
)


def choose_kind(role: Role, name: str, shape: list[int], info: LayerInfo) -> str:
    """Guesses the kind of partition. `shape` may be a shard's, so `fit_guess` checks the heads."""
    if role in ("bias", "norm"):
        return "element" if role == "bias" else "tensor"
    by_row = outputs_first(role, name, shape, info)
    if role in KINDS_WITH_HEADS and by_row == info.transposed:
        return role
    if by_row:  # for stacked experts that is each expert, since their rows span two axes
        return "row"
    if role == "conv_transpose" and info.groups > 1:
        return "row" if list(shape[:2]) == [info.groups, 1] else "group_column"
    return {"experts": "expert_column", "other": "tensor"}.get(role, "column")


def fit_guess(kind: str, shape: list[int], info: LayerInfo) -> str:
    """Returns the guess, or output neurons if its heads do not fit. `shape` spans all shards."""
    if kind not in KINDS_WITH_HEADS or _heads_of(kind, shape, info):
        return kind
    return "row" if info.transposed else "column"


def blocks_of(
    kind: str, shape: list[int], info: LayerInfo, pool_values: bool = False
) -> Blocks | None:
    """Returns the blocks of that kind, or None if each element is its own, as in plain Adam."""
    if kind == "element" or 0 in shape:
        return None
    if kind == "tensor":
        return Blocks(by_column=False, lines=1)
    if len(shape) < (1 if kind == "row" else 2) or (kind == "expert_column" and len(shape) != 3):
        raise Unsupported(f"partition {kind!r} does not fit the shape {shape}")
    if kind == "row":
        return Blocks(by_column=False, lines=shape[0])
    if kind == "expert_column":
        return Blocks(True, shape[2], stacks=shape[0])
    if kind in ("column", "group_column"):
        # A transposed convolution is [in, out / groups, ...], and its groups divide axis 0.
        stacks = info.groups if kind == "group_column" else 1
        if shape[0] % stacks:
            raise Unsupported(f"its shape {shape} does not split into {stacks} groups")
        return Blocks(True, math.prod(shape[1:]), math.prod(shape[2:]), stacks=stacks)

    # The user may know better than the layer's head_dim.
    blocks = _heads_of(kind, shape, info) or _heads_of(kind, shape, info._replace(head_dim=None))
    if blocks:
        return blocks._replace(pooled=pool_values and blocks.singles > 0)
    if kind == "latent_kv":
        raise Unsupported(
            f"partition {kind!r} needs from_model, and a qk_nope_head_dim and v_head_dim that fit "
            f"the shape {shape}; found {info.latent_dims}"
        )
    if not info.n_heads:
        raise Unsupported(f"partition {kind!r} needs n_heads")
    raise Unsupported(
        f"its shape {shape} does not split into the {_head_count(kind, info)} heads of partition "
        f"{kind!r} (n_heads={info.n_heads}, n_kv_heads={info.n_kv_heads or info.n_heads})"
    )


def factored_blocks(role: Role, shape: list[int]) -> Blocks | None:
    """Returns the rows and columns of each matrix, or None for a vector, which is not factored."""
    if len(shape) == 3 and role not in ("conv", "conv_transpose"):
        stacks, rows, columns = shape
    else:
        stacks, rows, columns = 1, math.prod(shape[:1]), math.prod(shape[1:])
    if 0 in shape or 1 in (rows, columns):
        return None
    return Blocks(True, columns, stacks=stacks, rows=rows)


def fused_widths(role: Role, outputs: int, info: LayerInfo) -> tuple[int, ...]:
    """Returns how many outputs each weight in a fused one has in a turn, or () if unknown."""
    if role == "gate_up":
        if outputs % 2:
            return ()
        width = 1 if info.alternating else outputs // 2
        return width, width
    if role not in ("qkv_interleaved", "qkv_concatenated", "latent_kv"):
        return ()
    blocks = _heads_of(role, [outputs, outputs], info)
    if blocks is None:
        return ()
    in_heads = blocks.heads * blocks.head_width
    values = blocks.singles
    if role == "latent_kv":
        return in_heads, values
    return in_heads - values, values, values


def _head_count(kind: str, info: LayerInfo) -> int:
    queries = info.n_heads or 0
    keys = info.n_kv_heads or queries
    return {"query": queries, "key": keys}.get(kind, queries + 2 * keys)


def _heads_of(kind: str, shape: list[int], info: LayerInfo) -> Blocks | None:
    """Returns a block for each attention head, or None if the heads do not fit the shape."""
    if len(shape) != 2 or 0 in shape or not info.n_heads:
        return None
    by_column, lines = not info.transposed, shape[0 if info.transposed else 1]
    if kind == "latent_kv":
        key, value = info.latent_dims or (0, 0)
        fits = key and lines % (key + value) == 0
        return Blocks(by_column, lines, key, singles=value) if fits else None

    queries, keys, heads = info.n_heads, info.n_kv_heads or info.n_heads, _head_count(kind, info)
    width = info.head_dim or (0 if lines % heads else lines // heads)
    if not width or lines % width or queries % keys:
        return None
    if kind in ("query", "key"):  # a gate beside each query head is one more block of that width
        fits = kind == "key" or lines // width % queries == 0
        return Blocks(by_column, lines, width) if fits else None
    if kind == "qkv_interleaved":
        found = lines // width - 2 * keys  # the queries, with their gates if they have any
        fits = found in (queries, 2 * queries)
        return Blocks(by_column, lines, width, found // keys + 1, width) if fits else None
    # Each tensor-parallel rank holds its own queries, then its keys, then its values.
    shards = info.head_shards
    if lines != heads * width or keys % shards:
        return None
    return Blocks(by_column, lines, width, (queries + keys) // shards, keys // shards * width)
