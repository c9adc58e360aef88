"""The updates as functions over lists of tensors, for callers who keep the state themselves.

Each updates `params`, the buffers, the masters and `steps` in place, and never the gradients. All
tensors must be dense, contiguous and on one device.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Optional

import paddle
from paddle import Tensor

from . import backends, checks, rules
from .arguments import GradClip, Regularizer, documented
from .backends import BackendName
from .distributed.pieces import Piece
from .engine import options
from .engine.gradients import fused_clip, fused_regularizer
from .engine.parameters import Slot
from .engine.settings import Inputs, make_settings
from .paddle_api import compat
from .request import FLOAT_DTYPES, Batch, Blocks, Refused, Table, Update
from .rules.adam import AdamW
from .rules.base import Rule

__all__ = ["adam_", "adamw_", "adamw_mini_", "lamb_", "momentum_"]

Tensors = Sequence[Tensor]
Masters = Optional[Sequence[Optional[Tensor]]]
_ROLES = {  # of the lists of state
    "moments1": "moment1",
    "moments2": "moment2",
    "velocities": "velocity",
    "steps": "step",
    "masters": "master",
    "moments2_max": "moment2_max",
}
_OPTIONAL = ("masters", "moments2_max")


@documented
def adamw_(
    params: Tensors,
    grads: Tensors,
    moments1: Tensors,
    moments2: Tensors,
    steps: Tensors,
    *,
    moments2_max: Tensors | None = None,
    epsilon: float = 1e-8,
    masters: Masters = None,
    learning_rate: float = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    weight_decay: float = 0.01,
    maximize: bool = False,
    caution: bool = False,
    grad_clip: GradClip = None,
    skip_nonfinite: bool = False,
    backend: BackendName = "auto",
) -> None:
    """One AdamW step."""
    _step(AdamW(), locals())


@documented
def adam_(
    params: Tensors,
    grads: Tensors,
    moments1: Tensors,
    moments2: Tensors,
    steps: Tensors,
    *,
    moments2_max: Tensors | None = None,
    epsilon: float = 1e-8,
    masters: Masters = None,
    learning_rate: float = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    weight_decay: Regularizer = None,
    maximize: bool = False,
    caution: bool = False,
    grad_clip: GradClip = None,
    skip_nonfinite: bool = False,
    backend: BackendName = "auto",
) -> None:
    """One Adam step.

    Args:
        weight_decay: A term in the gradient: L1Decay, L2Decay, or a number for L2Decay.
    """
    _step(rules.Adam(), locals())


@documented
def adamw_mini_(
    params: Tensors,
    grads: Tensors,
    moments1: Tensors,
    moments2: Tensors,
    steps: Tensors,
    *,
    moments2_max: Tensors | None = None,
    epsilon: float = 1e-8,
    masters: Masters = None,
    learning_rate: float = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    weight_decay: float = 0.01,
    maximize: bool = False,
    caution: bool = False,
    grad_clip: GradClip = None,
    skip_nonfinite: bool = False,
    backend: BackendName = "auto",
) -> None:
    """One Adam-mini step.

    Args:
        moments2: Their shapes give the blocks. For a parameter of shape [rows, columns], [rows, 1]
            is by row, [1, columns] by column, [1, heads] by runs of adjacent columns, [1] the whole
            tensor, and [rows, columns] by element.
    """
    _step(rules.AdamMini(), locals())


@documented
def lamb_(
    params: Tensors,
    grads: Tensors,
    moments1: Tensors,
    moments2: Tensors,
    steps: Tensors,
    *,
    trust_clip: bool = False,
    weight_norm_bounds: tuple[float, float] | None = None,
    epsilon: float = 1e-6,
    masters: Masters = None,
    learning_rate: float = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    weight_decay: float = 0.01,
    maximize: bool = False,
    caution: bool = False,
    grad_clip: GradClip = None,
    skip_nonfinite: bool = False,
    backend: BackendName = "auto",
) -> None:
    """One Lamb step, with a trust ratio for every tensor."""
    _step(rules.Lamb(), locals())


@documented
def momentum_(
    params: Tensors,
    grads: Tensors,
    velocities: Tensors,
    steps: Tensors,
    *,
    masters: Masters = None,
    learning_rate: float = 0.001,
    momentum: float = 0.9,
    use_nesterov: bool = False,
    rescale_grad: float = 1.0,
    weight_decay: Regularizer = None,
    maximize: bool = False,
    caution: bool = False,
    grad_clip: GradClip = None,
    skip_nonfinite: bool = False,
    backend: BackendName = "auto",
) -> None:
    """One step of SGD with momentum.

    Args:
        velocities: float32, or float64 for float64 parameters.
        weight_decay: A term in the gradient: L1Decay, L2Decay, or a number for L2Decay.
    """
    _step(rules.Momentum(), locals())


def _step(rule: Rule, arguments: dict[str, Any]) -> None:
    config = options.Config(rule, arguments["backend"], arguments["skip_nonfinite"])
    rate = checks.number("learning_rate", arguments["learning_rate"])
    given = {key: arguments[key] for key in options.options_of(rule) if key in arguments}
    given[rule.decay_option] = arguments["weight_decay"]
    group = dict.fromkeys(rule.options) | options.checked(given, rule)
    group |= {"learning_rate": 1.0, "moment_format": "float32", "master_format": "float32"}
    clip, l1_l2 = fused_clip(group["grad_clip"]), fused_regularizer(rule.regularizer(group))
    if clip is None:
        raise TypeError("grad_clip must be ClipGradByGlobalNorm, ClipGradByNorm or ClipGradByValue")
    if l1_l2 is None:
        raise TypeError("weight_decay must be a number, L1Decay or L2Decay")

    updates = []
    for index, row in enumerate(_rows(arguments)):
        param, grad = row.pop("params"), row.pop("grads")
        state = {_ROLES[name]: tensor for name, tensor in row.items() if tensor is not None}
        shape, dtype = list(param.shape), compat.dtype_name(param)
        if dtype not in FLOAT_DTYPES:
            raise TypeError(f"params[{index}] is {dtype}, not floating-point")
        own_rule, blocks = rule, None
        if for_blocks := [b.name for b in rule.declared if b.for_blocks and b.name in state]:
            blocks = _blocks(index, shape, list(state[for_blocks[0]].shape))
            own_rule = rule if blocks else AdamW()
            state |= {role: _flat(index, state[role]) for role in for_blocks if blocks}
        own = {**group, "multi_precision": "master" in state, "amsgrad": "moment2_max" in state}
        terms, piece = rule.terms(Slot(param, "", None, 0, index), own), Piece.whole(shape)
        inputs = Inputs(own, terms, dtype, piece, 0, clip, 1.0, l1_l2)
        updates.append(Update(param, grad, state, make_settings(own_rule, blocks, inputs)))

    batch = Batch(Table.of(updates), rate, [clip], config.skip_nonfinite)
    places = [compat.place_of(update.param) for update in updates] or [compat.default_place()]
    try:
        with paddle.no_grad():
            backends.choose(config.backend, set(map(compat.device_of, places))).run(
                batch, places[0]
            )
    except Refused as refusal:
        raise ValueError(f"params[{refusal.index}]: {refusal.reason}") from None


def _rows(arguments: dict[str, Any]) -> list[dict[str, Tensor]]:
    lists = {name: arguments[name] for name in ("params", "grads", *_ROLES) if name in arguments}
    lists = {
        name: each for name, each in lists.items() if each is not None or name not in _OPTIONAL
    }
    for name, tensors in lists.items():
        if not isinstance(tensors, (list, tuple)):
            raise TypeError(f"{name} must be a list of tensors, not {type(tensors).__name__}")
        if len(tensors) != (count := len(lists["params"])):
            raise ValueError(f"{name} has {len(tensors)} entries, but params has {count}")
        for index, tensor in enumerate(tensors):
            may_be_none = tensor is None and name in _OPTIONAL
            if not may_be_none and not (isinstance(tensor, paddle.Tensor) and tensor.is_dense()):
                raise TypeError(f"{name}[{index}] must be a dense tensor")
    return [dict(zip(lists, row)) for row in zip(*lists.values())]


def _blocks(index: int, shape: list[int], moment_shape: list[int]) -> Blocks | None:
    if moment_shape == shape:
        return None
    if math.prod(moment_shape) == 1:
        return Blocks(by_column=False, lines=1)
    if shape and moment_shape == [shape[0]] + [1] * (len(shape) - 1):
        return Blocks(by_column=False, lines=shape[0])
    if (
        len(shape) == len(moment_shape) == 2
        and moment_shape[0] == 1
        and 0 not in shape + moment_shape
        and shape[1] % moment_shape[1] == 0
    ):
        return Blocks(True, shape[1], head_width=shape[1] // moment_shape[1])
    raise ValueError(
        f"moments2[{index}] has shape {moment_shape}, which is no partition of {shape}"
    )


def _flat(index: int, moment: Tensor) -> Tensor:
    """A view, never a copy, since the step writes to it."""
    usable = moment.is_contiguous() and compat.has_storage(moment)
    if not usable or (flat := moment.reshape([-1])).data_ptr() != moment.data_ptr():
        raise ValueError(f"params[{index}]: a second moment is not contiguous in memory")
    return flat
