"""Regularizers, which add a term to the gradient: which ones the kernels apply themselves."""

from __future__ import annotations

from typing import NamedTuple

from paddle.regularizer import L1Decay, L2Decay, WeightDecayRegularizer

from ..rules.base import Algorithm, Group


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
