"""From a group's options and a parameter's own to the Settings that the kernels take.

Every step reads a SettingsKey, which is cheap. Settings are made only when that has changed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple, cast

from paddle.regularizer import L1Decay, L2Decay, WeightDecayRegularizer

from .. import formats
from ..common import checks
from ..common.errors import Unsupported
from ..common.request import NO_CLIP, Blocks, Buffer, Clip, ClipKind, Lines, Matrices, Settings
from ..distributed.pieces import Piece
from ..rules.base import Algorithm, Group, Route, Terms, WithBlocks, WithMatrices, WithTrustRatio
from ..rules.blocks import lines_in
from .parameters import Slot

Attributes = list[dict[str, Any]]
_PLAIN_RATE = {"learning_rate": 1.0}


class Penalty(NamedTuple):
    """The term l1·sign(w) + l2·w in the gradient."""

    l1: float = 0.0
    l2: float = 0.0


def fused_regularizer(regularizer: WeightDecayRegularizer | None) -> Penalty | None:
    """Returns the kernels' form of a regularizer, or None for one that must be called."""
    if regularizer is None:
        return Penalty()
    if type(regularizer) is L1Decay:
        return Penalty(l1=float(regularizer._coeff))
    if type(regularizer) is L2Decay:
        return Penalty(l2=float(regularizer._coeff))
    return None


def shared_regularizer(algorithm: Algorithm, group: Group) -> WeightDecayRegularizer | None:
    """Returns the regularizer for those of the group's parameters that have none of their own."""
    decay = group[algorithm.decay_option]
    if isinstance(decay, WeightDecayRegularizer):
        return decay
    return group["regularization"]


class SettingsKey(NamedTuple):
    """All options that the settings of some slots depend on.

    Settings are made from the key alone, so no option can change without the key showing it.
    """

    slots: list[Slot]
    groups: Sequence[Group]
    clips: Sequence[Clip | None]  # of each group; None if it must be called
    # These four have an entry for each slot.
    own_rates: list[float]
    need_clip: list[bool]
    regularizers: list[Any]
    terms: list[Terms] | None  # None unless the user's functions have a say in them
    penalties: dict[Any, Penalty | None]  # of each regularizer; None if it must be called


def attributes_of(slots: Sequence[Slot]) -> Attributes:
    """Returns the dicts in which the parameters keep what ParamAttr gave them."""
    return [getattr(slot.whole.param, "__dict__", {}) for slot in slots]


def read_key(
    algorithm: Algorithm,
    slots: list[Slot],
    attributes: Attributes,
    groups: Sequence[Group],
    clips: Sequence[Clip | None],
) -> SettingsKey:
    """Returns the options as they are now. `attributes` is from `attributes_of`."""
    rate_dicts = _column(attributes, "optimize_attr", _PLAIN_RATE)
    try:
        own_rates = _column(rate_dicts, "learning_rate", 1.0)
    except TypeError:  # one of them is None
        own_rates = _column([each or _PLAIN_RATE for each in rate_dicts], "learning_rate", 1.0)
    if set(map(type, own_rates)) != {float}:  # a tensor may have been changed in place
        own_rates = [checks.by_value(rate) for rate in own_rates]

    need_clip = [True] * len(slots)
    if any(clip is not NO_CLIP for clip in clips):
        need_clip = _column(attributes, "need_clip", True)

    regularizers = _column(attributes, "regularizer", None)
    shared = [shared_regularizer(algorithm, group) for group in groups]
    if any(shared):
        regularizers = [own or shared[slot.group] for own, slot in zip(regularizers, slots)]
    penalties = {each: fused_regularizer(each) for each in set(regularizers)}

    terms = None
    if any(group["has_functions"] for group in groups):
        terms = [algorithm.terms(slot.whole, groups[slot.group]) for slot in slots]
    return SettingsKey(slots, groups, clips, own_rates, need_clip, regularizers, terms, penalties)


def _column(dicts: Attributes, name: str, default: Any) -> list[Any]:
    """Returns one entry of every dict. `map` loops in C, which halves a step on small tensors."""
    return list(map(dict.get, dicts, repeat(name), repeat(default)))


class Inputs(NamedTuple):
    """All that one parameter's Settings follow from."""

    route: Route
    group: Group
    dtype: str
    piece: Piece
    terms: Terms = Terms()
    noise_key: int = 0
    clip: Clip = NO_CLIP
    own_rate: float = 1.0  # from ParamAttr
    penalty: Penalty = Penalty()
    held: tuple[str, ...] = ()  # of its state's roles, at least those of the gapless buffers


def make_settings(inputs: Inputs) -> Settings:
    """Returns the settings, or raises Unsupported for options that do not go together."""
    group, terms, piece = inputs.group, inputs.terms, inputs.piece
    rule, blocks, _ = inputs.route
    weights = formats.choose_weight_format(
        inputs.dtype, group["master_format"], group["multi_precision"]
    )
    own_rate = checks.number("ParamAttr's learning_rate", inputs.own_rate)
    rate_ratio = checks.number("the result of lr_ratio", terms.rate_ratio)
    return Settings(
        rule=rule.number,
        buffers=_buffers(inputs),
        constants=rule.constants(group),
        weights=weights.code,
        moments=_moment_format(inputs).code,
        total_size=math.prod(piece.shape),
        noise_key=inputs.noise_key,
        first_element=piece.slice.elements.start if piece.slice else 0,
        padding=piece.slice.padding if piece.slice else 0,
        rate_scale=group["learning_rate"] * own_rate * rate_ratio,
        weight_decay=terms.weight_decay,
        peak_rate=group["max_learning_rate"] if group.get("corrected_weight_decay") else 0.0,
        grad_factor=-terms.grad_scale if group["maximize"] else terms.grad_scale,
        l1=inputs.penalty.l1 * terms.grad_scale,  # Paddle adds L1 before it rescales, L2 after
        l2=inputs.penalty.l2,
        caution=group["caution"],
        adapt=terms.adapt,
        clip=inputs.clip,
        blocks=blocks,
        lines=lines_of(blocks, piece) if blocks else Lines(),
        matrices=matrices_of(inputs.route, group, piece),
    )


def lines_of(blocks: Blocks, piece: Piece) -> Lines:
    """Returns those lines of the blocks that this rank's piece holds."""
    if blocks.lines > 1 and not piece.axis_known:
        raise Unsupported("it is_distributed, and needs the attribute split_axis for its blocks")
    lines = lines_in(blocks, piece.shape, piece.offsets, piece.local_shape)
    if piece.slice is None:
        return lines
    return lines.sliced(blocks, math.prod(piece.local_shape), piece.slice.elements)


def matrices_of(route: Route, group: Group, piece: Piece) -> Matrices | None:
    """Returns the whole parameter's matrices with the options of their iteration, if it has any."""
    if route.matrices is None:
        return None
    if not piece.axis_known:
        raise Unsupported("it is_distributed, and needs the attribute split_axis for its matrices")
    layout = cast(WithMatrices, route.rule).matrices(route.matrices, group)
    is_alone = layout.batch == "alone" or piece.replicas == "tied"  # stages hold different layers
    return layout._replace(batch="alone" if is_alone else piece.replicas)


def check_fused_buffer(algorithm: Algorithm, inputs: Inputs, lost_options: Sequence[str]) -> None:
    """Raises for whatever needs single parameters, where a wrapper hands over many as one."""
    in_use = {
        "Adam-mini's blocks": algorithm.has(WithBlocks),
        "Lamb's trust ratio": algorithm.has(WithTrustRatio),
        algorithm.name: algorithm.has(WithMatrices),
        "caution": inputs.group["caution"],
        "ClipGradByNorm": inputs.clip.kind is ClipKind.NORM,
        **{option: inputs.group.get(option) for option in lost_options},
    }
    for feature, is_used in in_use.items():
        if is_used:
            raise Unsupported(
                f"{feature} cannot work on a fused buffer, which has lost its layers. Turn off "
                "tensor fusion, or the offloading of group-sharded stage 2."
            )


def _buffers(inputs: Inputs) -> tuple[Buffer, ...]:
    """Returns those that the options need, and the gapless ones that must go on."""
    rule, group = inputs.route.rule, inputs.group
    needed = rule.buffers(group)
    buffers = []
    for buffer in rule.declared:
        goes_on = buffer.gapless and (buffer.name in inputs.held or group.get("keeps_gapless"))
        if buffer in needed or goes_on:
            buffers.append(buffer)
    return tuple(buffers)


def _moment_format(inputs: Inputs) -> formats.MomentFormat:
    moments = formats.MOMENT_FORMATS[inputs.group["moment_format"]]
    is_sharded_on_mesh = inputs.piece.groups and inputs.piece.mesh is not None
    if moments.group_size > 1 and is_sharded_on_mesh:
        raise Unsupported(
            f"moment_format={moments.name!r} does not work on a sharded DistTensor, since its "
            "groups would change with the mesh. Use 'bfloat16'."
        )
    if inputs.dtype == "float64" and not moments.is_full_precision:
        raise Unsupported(f"moment_format={moments.name!r} is not for float64 parameters")
    return moments
