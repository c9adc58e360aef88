"""Which parameters go to Muon, and the matrices that each is made of."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Optional

from paddle import Tensor
from paddle.nn import Layer

from ..common.errors import Unsupported
from ..common.request import Matrices
from ..paddle_api import discovery
from .base import Named, Route, Router
from .layers import LayerInfo, Role, outputs_first, read_model, role_of
from .partition import fused_widths
from .structure import heads_and_adapters

_LEFT_TO_ADAMW = ("bias", "norm", "embedding", "head", "router", "adapter")
_CLASSIFIER = r"(^|\.)(head|classifier)\.weight$|^(_layers?\.)*(fc|output|score)\.weight$"
_QKV = ("qkv_interleaved", "qkv_concatenated")

Explained = tuple[str, Optional[Matrices]]  # the reason for a route, and its matrices under Muon


@dataclass
class MuonRouter(Router):
    """Gives hidden matrices to Muon, and all else to AdamW."""

    muon_exclude_patterns: tuple[str, ...] = ()
    in_float32: bool = False
    per_matrix: bool = False
    qkv_mode: str | None = None
    splits_ffn: bool = True
    layers: dict[str, tuple] = field(default_factory=dict)  # by generated name: a LayerInfo
    # By either name, what muon_param_info_map says: use_muon, and split_concat_func.
    orders: dict[str, tuple] = field(default_factory=dict)
    # By generated name, what `look_at` has found.
    model_names: dict[str, str] = field(default_factory=dict)
    roles_for_adamw: dict[str, str] = field(default_factory=dict)

    def meet(self, params: Sequence[Tensor]) -> None:
        """Looks for the parameters' models, since a head is known only by its place in one."""
        unseen = [param for param in params if param.name not in self.model_names]
        if any(len(param.shape) > 1 for param in unseen):
            self.look_at(discovery.models_of(unseen), unseen)
        for param in unseen:  # so that one without a model is not looked for again
            self.model_names.setdefault(param.name, param.name)

    def look_at(self, models: Sequence[Layer], params: Sequence[Tensor]) -> None:
        """Notes the models' names for those parameters, and which of them are left to AdamW."""
        wanted = set(map(id, params))
        layers = {name: LayerInfo(*fields) for name, fields in self.layers.items()}
        for model in models:
            if any(param.name not in layers for param in model.parameters()):
                layers |= read_model(model)
        roles = heads_and_adapters(models, layers)
        for path, param in (pair for model in models for pair in model.named_parameters()):
            if id(param) not in wanted:
                continue
            self.model_names[param.name] = path
            role, _ = self.role_and_order(param.name, path, list(param.shape), layers[param.name])
            if role in _LEFT_TO_ADAMW or param.name in roles:
                self.roles_for_adamw[param.name] = roles.get(param.name, role)

    def route(self, named: Named, shape: list[int]) -> Route:
        muon, adamw = self.rules
        _, layout = self.explain(named, shape)
        if layout is None:
            return Route(adamw)
        batch = "alone" if self.per_matrix else layout.batch
        return Route(muon, matrices=layout._replace(in_float32=self.in_float32, batch=batch))

    def explain(self, named: Named, shape: list[int]) -> Explained:
        """Returns the reason for the parameter's route, and its matrices if it goes to Muon."""
        if named.name in self.kept:
            return self.kept[named.name].explain(self, named, shape)
        layer = LayerInfo(*self.layers.get(named.name, ()))
        role, by_row = self.role_and_order(named.name, named.structured_name, shape, layer)
        reason = self.roles_for_adamw.get(named.name, role)

        wanted, split = self.order_for(named)
        if wanted is False or 0 in shape:
            return "excluded", None
        if wanted and len(shape) < 2:
            raise Unsupported(f"use_muon needs a matrix, not the shape {shape}")
        is_unknown_stack = role == "other" and len(shape) > 2
        if not wanted and (reason in _LEFT_TO_ADAMW or role in _LEFT_TO_ADAMW or is_unknown_stack):
            return reason, None

        sizes = _as_matrices(shape, role)
        if split:
            return role, Matrices(sizes, split=(split, tuple(shape)))
        fuses_gate = role == "experts" and re.search("gate_up|up_gate", _both_names(named))
        fused_role: Role = "gate_up" if fuses_gate else role
        outputs = sizes[1] if by_row else sizes[2]
        if fused_role == "gate_up":  # each tensor-parallel rank has its gate, then its up
            outputs //= _output_shards(named, shape, by_row, layer)
        layout = Matrices(sizes, by_row, fused_widths(fused_role, outputs, layer))
        return role, self.split_as_asked(layout, fused_role, _both_names(named), outputs, layer)

    def role_and_order(
        self, name: str, path: str | None, shape: list[int], layer: LayerInfo
    ) -> tuple[Role, bool]:
        """Returns the role, with a classifier as a head, and whether the outputs come first."""
        role = role_of(name, path, shape, layer)
        by_row = outputs_first(role, name, shape, layer)
        gives_classes = role in ("matrix", "conv") and shape[0 if by_row else 1] == layer.n_classes
        is_named_so = len(shape) == 2 and re.search(_CLASSIFIER, path or "")
        if is_named_so or (gives_classes and not layer.is_hidden):
            return "head", by_row
        is_stack = role == "other" and len(shape) == 3 and min(shape) > 1
        if is_stack and layer.layer != "bilinear" and shape[0] == layer.n_experts:
            return "experts", by_row
        return role, by_row

    def order_for(self, named: Named) -> tuple[bool | None, Callable[..., Any] | None]:
        """Returns whether the user wants Muon here, if they said, and their splitting function."""
        order = self.orders.get(named.name) or self.orders.get(named.structured_name or "")
        if order:
            return order[0], order[1]
        names = _both_names(named)
        if not named.structured_name:
            names += self.model_names.get(named.name, "").lower()
        if any(text.lower() in names for text in self.muon_exclude_patterns):
            return False, None
        return None, None

    def split_as_asked(
        self, layout: Matrices, role: Role, names: str, outputs: int, layer: LayerInfo
    ) -> Matrices:
        """Follows `muon_qkv_update_mode` and `muon_ffn_split`, as PaddleFormers' models do."""
        layout = _with_output_gates_apart(layout, role, outputs, layer)
        whole = Matrices(layout.shape, layout.outputs_first)
        if role == "gate_up":
            return layout if self.splits_ffn else whole
        if self.qkv_mode == "split_head":
            widths = _widths_of_a_head(role, names, outputs, layer)
            fits = widths and outputs % sum(widths) == 0
            return whole._replace(widths=widths, by_head=True) if fits else layout
        if self.qkv_mode == "fused_qkv" or (self.qkv_mode and role == "latent_kv"):
            return whole
        return layout


def _both_names(named: Named) -> str:
    return f"{named.name} {named.structured_name or ''}".lower()


def _widths_of_a_head(role: Role, names: str, outputs: int, layer: LayerInfo) -> tuple[int, ...]:
    """Returns the outputs of one attention head, in parts for latent attention, or () if none."""
    if not layer.n_heads:
        return ()
    if layer.latent_dims and layer.head_dim:
        key, value = layer.latent_dims
        rotary = layer.head_dim - key
        if role == "latent_kv":
            return key, value
        if rotary and role == "query":
            return key, rotary
        if rotary and "kv_a_proj" in names:
            return outputs - rotary, rotary
    groups = layer.n_kv_heads or layer.n_heads
    if role in _QKV and fused_widths(role, outputs, layer):
        return (layer.head_dim or outputs // (layer.n_heads + 2 * groups),)
    if role in ("key", "value"):
        heads = groups
    elif role == "query" or re.search(r"att(n|ention)\.gate_proj\.", names):
        heads = layer.n_heads * (2 if role == "query" and layer.gates_by_head else 1)
    else:
        return ()
    return () if outputs % heads else (outputs // heads,)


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
