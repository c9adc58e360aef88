"""Which parameters go to Muon, and the matrices that each is made of."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..common.errors import Unsupported
from ..common.request import Matrices
from .base import Named, Route, Router
from .layers import LayerInfo, Role, outputs_first, role_of
from .partition import fused_widths

_LEFT_TO_ADAMW = ("bias", "norm", "embedding", "head", "router")
_CLASSIFIER = r"(^|\.)(head|classifier)\.weight$|^(_layers?\.)*(fc|output|score)\.weight$"


@dataclass
class MuonRouter(Router):
    """Gives hidden matrices to Muon, and all else to AdamW."""

    muon_exclude_patterns: tuple[str, ...] = ()
    in_float32: bool = False
    layers: dict[str, tuple] = field(default_factory=dict)  # by generated name: a LayerInfo
    # By either name, what muon_param_info_map says: use_muon, and split_concat_func.
    orders: dict[str, tuple] = field(default_factory=dict)

    def route(self, named: Named, shape: list[int]) -> Route:
        muon, adamw = self.rules
        _, layout = self.explain(named, shape)
        if layout is None:
            return Route(adamw)
        return Route(muon, matrices=layout._replace(in_float32=self.in_float32))

    def explain(self, named: Named, shape: list[int]) -> tuple[str, Matrices | None]:
        """Returns the reason for the parameter's route, and its matrices if it goes to Muon."""
        layer = LayerInfo(*self.layers.get(named.name, ()))
        role = role_of(named.name, named.structured_name, shape, layer)
        by_row = outputs_first(role, named.name, shape, layer)
        if _is_classifier(named, shape, role, by_row, layer):
            role = "head"

        wanted, split = self._order_for(named)
        if wanted is False or 0 in shape:
            return "excluded", None
        if wanted and len(shape) < 2:
            raise Unsupported(f"use_muon needs a matrix, not the shape {shape}")
        is_unknown_stack = role == "other" and len(shape) > 2
        if not wanted and (role in _LEFT_TO_ADAMW or is_unknown_stack):
            return role, None

        sizes = _as_matrices(shape, role)
        if split:
            return role, Matrices(sizes, split=(split, tuple(shape)))
        fuses_gate = role == "experts" and re.search("gate_up|up_gate", _both_names(named))
        outputs = sizes[1] if by_row else sizes[2]
        widths = fused_widths("gate_up" if fuses_gate else role, outputs, layer)
        return role, Matrices(sizes, by_row, widths)

    def _order_for(self, named: Named) -> tuple[bool | None, Callable[..., Any] | None]:
        """Returns whether the user wants Muon here, if they said, and their splitting function."""
        order = self.orders.get(named.name) or self.orders.get(named.structured_name or "")
        if order:
            return order[0], order[1]
        if any(text.lower() in _both_names(named) for text in self.muon_exclude_patterns):
            return False, None
        return None, None


def _both_names(named: Named) -> str:
    return f"{named.name} {named.structured_name or ''}".lower()


def _is_classifier(
    named: Named, shape: list[int], role: Role, by_row: bool, layer: LayerInfo
) -> bool:
    if role in ("matrix", "conv") and shape[0 if by_row else 1] == layer.n_classes:
        return True
    return len(shape) == 2 and bool(re.search(_CLASSIFIER, named.structured_name or ""))


def _as_matrices(shape: list[int], role: Role) -> tuple[int, int, int]:
    """Returns how many matrices the tensor holds, and their rows and columns."""
    if role in ("conv", "conv_transpose"):
        return 1, shape[0], math.prod(shape[1:])
    return math.prod(shape[:-2]), shape[-2], shape[-1]
