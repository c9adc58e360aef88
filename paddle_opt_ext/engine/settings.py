"""From a group's options and a parameter's own to its Settings."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from .. import checks
from ..distributed.pieces import Piece
from ..distributed.topology import hybrid_group
from ..request import Blocks, Clip, ClipKind, Lines, Moments, Settings, Weights
from ..rules.base import Group, Rule, Terms
from ..rules.blocks import lines_in
from .gradients import fused_regularizer, shared_regularizer
from .options import Config
from .parameters import Slot


class Inputs(NamedTuple):
    """All that a parameter's Settings follow from, and that may change between steps."""

    group: Group
    terms: Terms
    dtype: str
    piece: Piece
    noise_key: int
    clip: Clip
    own_rate: float = 1.0
    l1_l2: tuple[float, float] = (0.0, 0.0)


def settings_of(slot: Slot, group: Group, clip: Clip, config: Config) -> Settings:
    """`clip` is the group's. The slot must have been inspected."""
    named, param = slot.origin or slot, (slot.origin or slot).param
    terms = config.rule.terms(named, group)
    regularizer = getattr(param, "regularizer", None) or shared_regularizer(config.rule, group)
    inputs = Inputs(
        group,
        terms,
        slot.dtype,
        slot.piece,
        _noise_key(slot, config),
        clip if getattr(param, "need_clip", True) else Clip(),
        checks.by_value((getattr(param, "optimize_attr", None) or {}).get("learning_rate", 1.0)),
        fused_regularizer(regularizer) or (0.0, 0.0),
    )
    if slot.settings is None or inputs != slot.inputs:
        slot.inputs = None
        try:
            if slot.flat:
                _refuse_fused(config.rule, inputs, slot.adapter.lost_options)
            slot.settings = make_settings(
                *config.rule.for_parameter(slot, slot.piece.shape), inputs
            )
        except (TypeError, ValueError) as error:
            raise type(error)(f"parameter {slot.label}: {error}") from None
        slot.inputs = inputs
    return slot.settings


def _noise_key(slot: Slot, config: Config) -> int:
    if slot.noise_key is not None:
        return slot.noise_key
    # The copies of a weight that pipeline stages share must round alike, wherever each is listed.
    number = math.prod(slot.piece.shape) % 2**32 if hybrid_group("pipe") else slot.position
    return config.rounding_seed << 32 | number


def make_settings(rule: Rule, blocks: Blocks | None, inputs: Inputs) -> Settings:
    group, terms, dtype, piece, noise_key, clip, own_rate, (l1, l2) = inputs
    if group["moment_format"] == "int8" and piece.groups and piece.mesh is not None:
        raise ValueError(
            "moment_format='int8' does not work on a sharded DistTensor, since its groups "
            "would change with the mesh. Use 'bfloat16'."
        )
    if group["moment_format"] != "float32" and dtype == "float64":
        raise ValueError(f"moment_format={group['moment_format']!r} is not for float64 parameters")
    if blocks and blocks.lines > 1 and not piece.axis_known:
        raise ValueError("it is_distributed, and needs the attribute split_axis for its blocks")
    if (matrices := rule.matrices(group)) and (piece.groups or piece.slice):
        raise ValueError(
            "Muon needs the whole matrix on one rank. Use data parallelism, sharding stage 1 with "
            "split_param=False, or stage 2; or leave it to AdamW with muon_exclude_patterns."
        )
    return Settings(
        rule.number,
        rule.buffers(group),
        rule.constants(group),
        _weight_layout(dtype, group["master_format"], group["multi_precision"]),
        Moments[group["moment_format"].upper()],
        total_size=math.prod(piece.shape),
        noise_key=noise_key,
        first_element=piece.slice.elements.start if piece.slice else 0,
        padding=piece.slice.padding if piece.slice else 0,
        rate_scale=group["learning_rate"]
        * checks.number("ParamAttr's learning_rate", own_rate)
        * checks.number("the result of lr_ratio", terms.rate_ratio),
        weight_decay=terms.weight_decay,
        peak_rate=group["max_learning_rate"] if group.get("corrected_weight_decay") else 0.0,
        grad_factor=-terms.grad_scale if group["maximize"] else terms.grad_scale,
        l1=l1 * terms.grad_scale,  # Paddle adds this term before it rescales, and L2 after
        l2=l2,
        caution=group["caution"],
        adapt=terms.adapt,
        clip=clip,
        blocks=blocks,
        lines=lines_of(blocks, piece) if blocks else Lines(),
        matrices=matrices,
    )


def lines_of(blocks: Blocks, piece: Piece) -> Lines:
    lines = lines_in(blocks, piece.shape, piece.offsets, piece.local_shape)
    size = math.prod(piece.local_shape)
    return lines.sliced(blocks, size, piece.slice.elements) if piece.slice else lines


def _refuse_fused(rule: Rule, inputs: Inputs, lost_options: Sequence[str]) -> None:
    needs = {
        "Adam-mini's blocks": any(buffer.for_blocks for buffer in rule.declared),
        "Lamb's trust ratio": rule.has_trust_ratio,
        rule.name: rule.has_matrices,
        "caution": inputs.group["caution"],
        "ClipGradByNorm": inputs.clip.kind is ClipKind.NORM,
        **{option: inputs.group.get(option) for option in lost_options},
    }
    for feature in filter(needs.get, needs):
        raise ValueError(
            f"{feature} cannot work on a fused buffer, which has lost its layers. Turn off tensor "
            "fusion, or the offloading of group-sharded stage 2."
        )


def _weight_layout(dtype: str, master_format: str, multi_precision: bool) -> Weights:
    if dtype in ("float32", "float64"):
        return Weights[dtype.upper()]
    if dtype not in ("float16", "bfloat16"):
        if dtype in ("int8", "uint8") or dtype.startswith("float8"):
            raise TypeError(f"{dtype} weights need AdamWCustom's quantization_config to be trained")
        raise TypeError(f"{dtype} weights cannot be trained: only real floating-point ones can")
    if master_format == "float32":
        return Weights[dtype.upper() + ("_MASTER" if multi_precision else "")]
    if dtype == "float16":
        raise ValueError(
            f"master_format={master_format!r} needs bfloat16 weights, which are the upper half of "
            "a float32. For float16 weights use master_format='float32'."
        )
    return Weights[master_format.upper()]


def warn_of_idle_decay_function(rule: Rule, slots: Sequence[Slot], groups: Sequence[Group]) -> None:
    """A function that looks for "bias" never finds it in a name such as linear_0.b_0."""
    asks = [g.get(rule.decay_function or "") and g[rule.decay_option] for g in groups]
    slots = [slot for slot in slots if asks[slot.group]]
    decayed = {rule.terms(slot, groups[slot.group]).weight_decay > 0 for slot in slots}
    if len(decayed) == 1 and len({len(slot.param.shape) > 1 for slot in slots}) == 2:
        names = ", ".join(slot.name for slot in slots[:6])
        warnings.warn(
            f"{rule.decay_function} exempts {'no' if True in decayed else 'every'} parameter from "
            f"decay. The names it sees are Paddle's generated ones: {names}. "
            "paddle_opt_ext.decay_groups(model) exempts biases and norms.",
            stacklevel=2,
        )
