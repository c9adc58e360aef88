"""Which ranks hold which elements of a matrix that fleet or a sharding wrapper has cut."""

from __future__ import annotations

import math
from typing import NamedTuple

import paddle.distributed as dist

from ..backends.orthogonal import flops_of
from ..common.errors import Unsupported
from ..common.request import Matrices
from .owners import CutMatrix, Parameter, Span
from .pieces import Piece
from .topology import Ranks, members_of, tensor_parallel_peers, with_tensor_parallel_peers


class Assembly(NamedTuple):
    """How the spans of a matrix, laid end to end, become the matrix."""

    layout: Matrices
    shards: int  # which tensor parallelism has cut it into
    turns: int  # how often the shards take turns in the whole: once by rows, every row by columns


class Holders(NamedTuple):
    """A parameter's matrices with their places, as all ranks of `ranks` see them."""

    ranks: Ranks | None  # that exchange them; None if this rank needs no other
    matrices: Parameter
    assembly: Assembly


def holders_of(piece: Piece, layout: Matrices) -> Holders:
    """Returns where the matrices of a parameter are, given this rank's piece of it."""
    slices = _slices_of(piece)
    if len(slices) == 1 and not (piece.held and dist.get_rank() in slices):
        return Holders(None, (), Assembly(layout, 1, 1))  # this rank has at most its padding

    shape, axis = piece.shape, piece.split_axis
    shards = 1 if axis is None else shape[axis] // piece.local_shape[axis]
    # Each expert of a stack has an owner of its own, unless the user's function needs the stack.
    is_stack = len(shape) == 3 and layout.shape[0] == shape[0] and not layout.split
    count = shape[0] if is_stack else 1
    if is_stack:
        layout = layout._replace(shape=(1, *layout.shape[1:]))
    is_cut_between_matrices = is_stack and axis == 0
    in_a_shard = count // shards if is_cut_between_matrices else count
    size = math.prod(piece.local_shape) // in_a_shard

    matrices = []
    flops = flops_of(layout)
    for number in range(count):
        shard, position = divmod(number, in_a_shard)
        own_shards = [shard] if is_cut_between_matrices else range(shards)
        elements = range(position * size, (position + 1) * size)
        spans = [span for each in own_shards for span in _spans(piece, slices, each, elements)]
        matrices.append(CutMatrix(tuple(spans), flops))

    if axis is None or is_cut_between_matrices:
        assembly = Assembly(layout, 1, 1)
    else:
        assembly = Assembly(layout, shards, math.prod(shape[:axis]) // count)
    return Holders(_exchanging_ranks(piece, len(slices)), tuple(matrices), assembly)


def _slices_of(piece: Piece) -> dict[int, range]:
    """Returns the elements of this rank's shard that each rank has, if it has any."""
    size = math.prod(piece.local_shape)
    if piece.deal is None:
        return {dist.get_rank(): range(size)}
    group, per_rank, start = piece.deal
    members = members_of(group)
    slices = {}
    for index in range(start // per_rank, (start + size - 1) // per_rank + 1):
        begin = index * per_rank - start
        slices[members[index]] = range(max(begin, 0), min(begin + per_rank, size))
    return slices


def _spans(piece: Piece, slices: dict[int, range], shard: int, elements: range) -> list[Span]:
    """Returns where those elements of that shard are. All shards are sliced alike."""
    spans = []
    for rank, held in slices.items():
        begin, end = max(held.start, elements.start), min(held.stop, elements.stop)
        if begin < end:
            holder = rank if piece.split_axis is None else tensor_parallel_peers(rank)[shard]
            spans.append(Span(holder, begin - held.start, end - held.start))
    return spans


def _exchanging_ranks(piece: Piece, slices: int) -> Ranks | None:
    if piece.deal is None or slices == 1:
        return None if piece.split_axis is None else piece.groups[0]
    if piece.split_axis is None:
        return piece.deal.group
    grid = with_tensor_parallel_peers(piece.deal.group)
    if grid is None:
        raise Unsupported(
            "it is cut by tensor parallelism, and again among ranks that are neither fleet's "
            "sharding group nor its data-parallel one. Leave it to AdamW with "
            "muon_exclude_patterns."
        )
    return grid
