"""Which parameters go to Muon, and the matrices that each is made of."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..common.errors import Unsupported
from ..common.request import Matrices
from .base import Named, Route, Router
from .layers import LayerInfo, Role, outputs_first, role_of, with_hidden_layers_marked
from .partition import fused_widths

_LEFT_TO_ADAMW = ("bias", "norm", "embedding", "head", "router")
_CLASSIFIER = r"(^|\.)(head|classifier)\.weight$|^(_layers?\.)*(fc|output|score)\.weight$"


@dataclass
class MuonRouter(Router):
    """Gives hidden matrices to Muon, and all else to AdamW.

    The parameters that are named in `kept` are routed as version 0.2.0 did.
    """

    muon_exclude_patterns: tuple[str, ...] = ()
    in_float32: bool = False
    per_matrix: bool = False
    layers: dict[str, tuple] = field(default_factory=dict)  # by generated name: a LayerInfo
    # By either name, what muon_param_info_map says: use_muon, and split_concat_func.
    orders: dict[str, tuple] = field(default_factory=dict)

    kept_warning = (
        "keep the routing of the run that saved them, which differs from that of a new run. See "
        "routing_summary()."
    )

    def route(self, named: Named, shape: list[int]) -> Route:
        muon, adamw = self.rules
        _, layout = self.explain(named, shape)
        if layout is None:
            return Route(adamw)
        batch = "alone" if self.per_matrix else layout.batch
        return Route(muon, matrices=layout._replace(in_float32=self.in_float32, batch=batch))

    def explain(self, named: Named, shape: list[int]) -> tuple[str, Matrices | None]:
        """Returns the reason for the parameter's route, and its matrices if it goes to Muon."""
        return self._explain(named, shape, as_released=named.name in self.kept)

    def is_guess(self, named: Named) -> bool:
        return True  # even under use_muon, the parts of a fused weight are

    def keep_saved_layout(self, named: Named, shape: list[int], record: Mapping[str, Any]) -> None:
        """A run goes on with the routing of version 0.2.0, also after its next checkpoint."""
        if record["version"] > 2 and not record.get("kept"):
            return
        _, released = self._explain(named, shape, as_released=True)
        if _are_adamws(record["entries"]) == (released is None):  # or the user chose otherwise
            self._keep_if_changed(named, shape)

    def keep_layout_of_run(self, named: Named, shape: list[int], record: Mapping[str, Any]) -> bool:
        self.kept.pop(named.name, None)
        if record["version"] <= 2 or record.get("kept"):
            self._keep_if_changed(named, shape)
        return named.name in self.kept

    def keep_saved_rule(self, named: Named, shape: list[int], buffers: Collection[str]) -> None:
        _, released = self._explain(named, shape, as_released=True)
        _, present = self._explain(named, shape, as_released=False)
        if (released is None) != (present is None):
            self.kept.pop(named.name, None)
            if _are_adamws(buffers) == (released is None):
                self.kept[named.name] = True

    def keep_pickled_layouts(self, parameters: Sequence[Named]) -> None:
        layers = {name: LayerInfo(*fields) for name, fields in self.layers.items()}
        shapes = {named.name: list(named.param.shape) for named in parameters}
        marked = with_hidden_layers_marked(layers, shapes)
        self.layers = {name: tuple(layer) for name, layer in marked.items()}
        for named in parameters:
            self._keep_if_changed(named, shapes[named.name])

    def _keep_if_changed(self, named: Named, shape: list[int]) -> None:
        _, released = self._explain(named, shape, as_released=True)
        _, present = self._explain(named, shape, as_released=False)
        if released != present:
            self.kept[named.name] = True

    def _explain(
        self, named: Named, shape: list[int], as_released: bool
    ) -> tuple[str, Matrices | None]:
        layer = LayerInfo(*self.layers.get(named.name, ()))
        if as_released:
            layer = layer._replace(is_hidden=False)
        role = role_of(named.name, named.structured_name, shape, layer)
        if role == "other" and _has_a_matrix_for_each_expert(shape, layer) and not as_released:
            role = "experts"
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
        fused_role: Role = "gate_up" if fuses_gate else role
        outputs = sizes[1] if by_row else sizes[2]
        if fused_role == "gate_up":  # each tensor-parallel rank has its gate, then its up
            outputs //= _output_shards(named, shape, by_row, layer)
        layout = Matrices(sizes, by_row, fused_widths(fused_role, outputs, layer))
        if as_released:
            return role, layout
        return role, _with_output_gates_apart(layout, role, outputs, layer)

    def _order_for(self, named: Named) -> tuple[bool | None, Callable[..., Any] | None]:
        """Returns whether the user wants Muon here, if they said, and their splitting function."""
        order = self.orders.get(named.name) or self.orders.get(named.structured_name or "")
        if order:
            return order[0], order[1]
        if any(text.lower() in _both_names(named) for text in self.muon_exclude_patterns):
            return False, None
        return None, None


def _are_adamws(entries: Collection[str]) -> bool:
    return any(name.startswith("moment2") for name in entries)


def _both_names(named: Named) -> str:
    return f"{named.name} {named.structured_name or ''}".lower()


def _is_classifier(
    named: Named, shape: list[int], role: Role, by_row: bool, layer: LayerInfo
) -> bool:
    gives_classes = role in ("matrix", "conv") and shape[0 if by_row else 1] == layer.n_classes
    if gives_classes and not layer.is_hidden:
        return True
    return len(shape) == 2 and bool(re.search(_CLASSIFIER, named.structured_name or ""))


def _has_a_matrix_for_each_expert(shape: list[int], layer: LayerInfo) -> bool:
    is_stack = len(shape) == 3 and min(shape) > 1 and layer.layer != "bilinear"
    return is_stack and shape[0] == layer.n_experts


def _output_shards(named: Named, shape: list[int], by_row: bool, layer: LayerInfo) -> int:
    """Returns the number of tensor-parallel ranks that each use their own outputs."""
    if layer.gathers_output:
        return 1
    axis = -2 if by_row else -1
    return shape[axis] // named.param.shape[axis]


def _with_output_gates_apart(
    layout: Matrices, role: Role, outputs: int, layer: LayerInfo
) -> Matrices:
    """Takes the gates of a gated attention out of the queries, among which they are counted."""
    heads, width = layer.n_heads, layer.head_dim
    if not (heads and width):
        return layout
    if role == "query" and layer.gates_by_head and outputs == 2 * heads * width:
        return layout._replace(widths=(width, width))

    groups = layer.n_kv_heads or heads
    is_gated = role == "qkv_interleaved" and outputs == 2 * (heads + groups) * width
    if not (is_gated and layout.widths):
        return layout
    in_a_group = heads // groups
    if not layer.gates_by_head:
        return layout._replace(widths=(in_a_group * width, in_a_group * width, width, width))
    weights = (*(0, 1) * in_a_group, 2, 3)
    return layout._replace(widths=(width,) * len(weights), weights=weights)


def _as_matrices(shape: list[int], role: Role) -> tuple[int, int, int]:
    """Returns how many matrices the tensor holds, and their rows and columns."""
    if role in ("conv", "conv_transpose"):
        return 1, shape[0], math.prod(shape[1:])
    return math.prod(shape[:-2]), shape[-2], shape[-1]
