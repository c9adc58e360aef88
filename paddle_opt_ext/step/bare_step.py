"""A step on lists of tensors whose state the caller keeps, for the functional interface."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, cast

import paddle
from paddle import Tensor

from .. import backends
from ..common import checks
from ..common.request import FLOAT_DTYPES, Batch, Blocks, Refused, State, Table, Update
from ..distributed.pieces import Piece
from ..paddle_api import compat
from ..paddle_api.lending import refuse_if_lent
from ..rules.adam_mini import BlockRouter
from ..rules.base import Algorithm, Route
from ..state import options
from ..state.parameters import Slot
from ..state.settings import Inputs, fused_regularizer, make_settings, shared_regularizer
from .clips import fused_clip

_ROLE_OF_LIST = {
    "moments1": "moment1",
    "moments2": "moment2",
    "moments2_max": "moment2_max",
    "velocities": "velocity",
    "mean_squares": "mean_square",
    "momentums": "momentum",
    "mean_grads": "mean_grad",
    "steps": "step",
    "masters": "master",
}
_OPTIONAL_LISTS = ("masters", "moments2_max", "momentums", "mean_grads")
_TURNED_ON_BY = {"multi_precision": "master", "amsgrad": "moment2_max", "centered": "mean_grad"}


def step_lists(algorithm: Algorithm, given: Mapping[str, Any]) -> None:
    """Takes one step in place, or raises and changes nothing. `given` is a function's locals()."""
    config = options.Config(algorithm, given["backend"], given["skip_nonfinite"])
    rate = checks.number("learning_rate", given["learning_rate"])
    own_options = {name: given[name] for name in options.options_of(algorithm) if name in given}
    group = {
        **dict.fromkeys(algorithm.options),  # None for those that the function lacks
        "caution": False,
        **options.checked(own_options, algorithm),
        "learning_rate": 1.0,
        "regularization": None,
        "moment_format": "float32",
        "master_format": "float32",
    }
    clip = fused_clip(group["grad_clip"])
    if clip is None:
        raise TypeError("grad_clip must be ClipGradByGlobalNorm, ClipGradByNorm or ClipGradByValue")
    penalty = fused_regularizer(shared_regularizer(algorithm, group))
    if penalty is None:
        raise TypeError("weight_decay must be a number, L1Decay or L2Decay")

    refuse_if_lent("a step", given["params"])
    names = [name for name in ("params", "grads", *_ROLE_OF_LIST) if name in given]
    lists = checked_lists({name: given[name] for name in names})
    updates = []
    for index, tensors in enumerate(zip(*lists.values())):
        row = dict(zip(lists, tensors))
        param, grad = row.pop("params"), row.pop("grads")
        dtype, shape = compat.dtype_name(param), list(param.shape)
        if dtype not in FLOAT_DTYPES:
            raise TypeError(f"params[{index}] is {dtype}, not floating-point")
        state = {_ROLE_OF_LIST[name]: tensor for name, tensor in row.items() if tensor is not None}
        route, state = _route_for(algorithm, index, shape, state)
        own = {**group, **{option: role in state for option, role in _TURNED_ON_BY.items()}}
        terms = algorithm.terms(Slot(param, "", None, 0, index), own)
        piece = Piece.whole(shape)
        inputs = Inputs(route, own, dtype, piece, terms, clip=clip, penalty=penalty, held=(*state,))
        updates.append(Update(param, grad, state, make_settings(inputs)))

    places = [compat.place_of(update.param) for update in updates] or [compat.default_place()]
    backend = backends.choose(config.backend, set(map(compat.device_of, places)))
    try:
        with paddle.no_grad():
            backend.run(Batch(Table.of(updates), rate, [clip], config.skip_nonfinite), places[0])
    except Refused as refusal:
        raise ValueError(f"params[{refusal.index}]: {refusal.reason}") from None


def checked_lists(lists: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the lists that were given. Each must have a dense tensor for each of the first."""
    lists = {k: v for k, v in lists.items() if v is not None or k not in _OPTIONAL_LISTS}
    first = next(iter(lists))
    for name, tensors in lists.items():
        if not isinstance(tensors, (list, tuple)):
            raise TypeError(f"{name} must be a list of tensors, not {type(tensors).__name__}")
        count = len(lists[first])
        if len(tensors) != count:
            raise ValueError(f"{name} has {len(tensors)} entries, but {first} has {count}")
        for index, tensor in enumerate(tensors):
            if tensor is None and name in _OPTIONAL_LISTS:
                continue
            if not (isinstance(tensor, paddle.Tensor) and tensor.is_dense()):
                raise TypeError(f"{name}[{index}] must be a dense tensor")
    return lists


def _route_for(
    algorithm: Algorithm, index: int, shape: list[int], state: State
) -> tuple[Route, State]:
    """Returns the route that the state's shapes call for, and the state with flat blocks."""
    for_blocks = [b.name for b in algorithm.declared if b.for_blocks and b.name in state]
    if not for_blocks:
        return Route(algorithm.rules[0]), state
    blocks = _blocks_of(index, shape, list(state[for_blocks[0]].shape))
    if blocks:
        state = state | {role: _flat(index, state[role]) for role in for_blocks}
    return cast(BlockRouter, algorithm.new_router()).route_by_blocks(blocks), state


def _blocks_of(index: int, shape: list[int], moment_shape: list[int]) -> Blocks | None:
    if moment_shape == shape:
        return None
    if math.prod(moment_shape) == 1:
        return Blocks(by_column=False, lines=1)
    if shape and moment_shape == [shape[0]] + [1] * (len(shape) - 1):
        return Blocks(by_column=False, lines=shape[0])
    if len(shape) == 3 and moment_shape == [shape[0], shape[1] + shape[2]] and 0 not in shape:
        return Blocks(by_column=True, lines=shape[2], stacks=shape[0], rows=shape[1])
    if len(shape) > 1 and moment_shape == [shape[0] + math.prod(shape[1:])] and 0 not in shape:
        return Blocks(by_column=True, lines=math.prod(shape[1:]), rows=shape[0])
    are_matrices = len(shape) == len(moment_shape) == 2 and 0 not in shape + moment_shape
    if are_matrices and moment_shape[0] == 1 and shape[1] % moment_shape[1] == 0:
        return Blocks(by_column=True, lines=shape[1], head_width=shape[1] // moment_shape[1])
    raise ValueError(
        f"moments2[{index}] has shape {moment_shape}, which is no partition of {shape}"
    )


def _flat(index: int, moment: Tensor) -> Tensor:
    """Returns a view, never a copy, since the step writes to it."""
    if not (moment.is_contiguous() and compat.has_storage(moment)):
        raise ValueError(f"params[{index}]: a second moment is not contiguous in memory")
    return compat.flattened(moment)
