"""Muon for hidden matrices, and AdamW for the rest."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

from paddle import Tensor

from .. import checks
from ..paddle_api.compat import scaled
from ..request import Blocks, Buffer, Matrices, State
from .adam import AdamW
from .base import Constants, Group, Named, Rule
from .layers import LayerInfo, Role, outputs_first, role_of
from .partition import fused_widths

_SIMPLE = (3.4445, -4.7750, 2.0315)
# (a, b, c) for each step, under the names and with the figures of Paddle's development branch.
COEFFICIENTS: dict[str, tuple[tuple[float, ...], ...]] = {
    "simple": (_SIMPLE,),
    "quintic": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
    "polar_express": (
        (8.2051, -22.9019, 16.4607),
        (4.0664, -2.8612, 0.5184),
        (3.9096, -2.8234, 0.5250),
        (3.2856, -2.4153, 0.4853),
        (2.2779, -1.6198, 0.3985),
        (1.8726, -1.2307, 0.3585),
        (1.8564, -1.2132, 0.3568),
        (1.8750, -1.2500, 0.3750),
    ),
    "aol": (
        (4.0098, -7.0585, 2.4635),
        (3.4585, -5.5479, 2.5959),
        (2.7573, -3.2939, 1.4254),
        (2.7215, -3.0494, 1.3169),
    ),
    "deepseekv4": (_SIMPLE,) * 8 + ((2.0, -1.5, 0.5),) * 2,
}
_LEFT_TO_ADAMW = ("bias", "norm", "embedding", "head", "router")
_CLASSIFIER = r"(^|\.)(head|classifier)\.weight$|^(_layers?\.)*(fc|output|score)\.weight$"


def _triples(name: str, value: Any) -> tuple[tuple[float, ...], ...] | None:
    if value is None:
        return None
    try:
        triples = tuple((float(a), float(b), float(c)) for a, b, c in value)
    except (TypeError, ValueError):
        triples = ()
    if not triples or not math.isfinite(sum(map(sum, triples))):
        raise ValueError(f"{name} must be a list of (a, b, c), not {value!r}")
    return triples


def _no_caution(name: str, value: Any) -> bool:
    if checks.flag(name, value):
        raise ValueError(f"{name} has no meaning for Muon's matrices")
    return False


class _Rest(AdamW):
    def constants(self, group: Group) -> Constants:
        return group["adam_beta1"], group["adam_beta2"], group["adam_epsilon"]


@dataclass
class Muon(AdamW):
    name, number = "Muon", 4
    also_loads: ClassVar = []
    has_matrices = True
    declared = AdamW.declared[:2]  # a matrix has only the first
    options: ClassVar = {
        "momentum": checks.beta,
        "nesterov": checks.flag,
        "weight_decay": checks.decay,
        "adam_beta1": checks.beta,
        "adam_beta2": checks.beta,
        "adam_epsilon": checks.number,
        "muon_epsilon": checks.peak,
        "ns_steps": partial(checks.whole_number, low=1, high=100),
        "ns_coeff_type": partial(checks.choice, among=[*COEFFICIENTS, "custom"]),
        "ns_coeffs": _triples,
        "muon_version": partial(checks.whole_number, low=1, high=3),
        "muon_extra_scale_factor": checks.number,
        "apply_decay_param_fun": checks.function,
        "lr_ratio": checks.function,
        "caution": _no_caution,
    }

    muon_exclude_patterns: tuple[str, ...] = ()
    in_float32: bool = False
    # By name. Plain values, since they are pickled.
    layers: dict[str, tuple] = field(default_factory=dict)  # the fields of a LayerInfo
    orders: dict[str, tuple] = field(default_factory=dict)  # use_muon, and split_concat_func
    layout: Matrices | None = None  # of the one parameter that this copy of the rule is for

    def for_parameter(self, named: Named, shape: list[int]) -> tuple[Rule, Blocks | None]:
        layout = self.route(named, shape)[1]
        return replace(self, layout=layout) if layout else _Rest(), None

    def route(self, named: Named, shape: list[int]) -> tuple[Role | str, Matrices | None]:
        """The reason, and the matrices, of which a parameter that is left to AdamW has none."""
        info = LayerInfo(*self.layers.get(named.name, ()))
        role = role_of(named.name, named.structured_name, shape, info)
        by_row = outputs_first(role, named.name, shape, info)
        is_conv = role in ("conv", "conv_transpose")
        has_classes = role in ("matrix", "conv") and shape[0 if by_row else 1] == info.n_classes
        if has_classes or (len(shape) == 2 and re.search(_CLASSIFIER, named.structured_name or "")):
            role = "head"
        order = self.orders.get(named.name) or self.orders.get(named.structured_name or "")
        wanted, split = order or (None, None)
        names = f"{named.name} {named.structured_name or ''}".lower()
        if wanted is None and any(text.lower() in names for text in self.muon_exclude_patterns):
            wanted = False
        if wanted is False or 0 in shape:
            return "excluded", None
        if wanted and len(shape) < 2:
            raise ValueError(f"use_muon needs a matrix, not the shape {shape}")
        if not wanted and (role in _LEFT_TO_ADAMW or (role == "other" and len(shape) > 2)):
            return role, None

        if is_conv:
            sizes = 1, shape[0], math.prod(shape[1:])
        else:
            sizes = math.prod(shape[:-2]), shape[-2], shape[-1]
        if split:
            return role, Matrices(sizes, split=(split, tuple(shape)))
        fuses_gate = role == "experts" and re.search("gate_up|up_gate", names)
        widths = fused_widths("gate_up" if fuses_gate else role, sizes[1 if by_row else 2], info)
        return role, Matrices(sizes, by_row, widths)

    def matrices(self, group: Group) -> Matrices | None:
        table = COEFFICIENTS.get(group["ns_coeff_type"], group["ns_coeffs"])
        if not table:
            raise ValueError("ns_coeff_type='custom' needs ns_coeffs")
        if group["ns_coeffs"] and table is not group["ns_coeffs"]:
            raise ValueError("ns_coeffs needs ns_coeff_type='custom'")
        return self.layout and self.layout._replace(
            version=group["muon_version"],
            scale=group["muon_extra_scale_factor"],
            coefficients=tuple(table[step % len(table)] for step in range(group["ns_steps"])),
            epsilon=group["muon_epsilon"] or group["adam_epsilon"],
            in_float32=self.in_float32,
        )

    def buffers(self, group: Group) -> tuple[Buffer, ...]:
        return self.declared[:1]

    def constants(self, group: Group) -> Constants:
        return group["momentum"], float(group["nesterov"])

    @staticmethod
    def advance(g: Tensor, state: State, constants: Constants) -> State:
        return {"moment1": scaled(state["moment1"], constants[0]) + scaled(g, 1 - constants[0])}

    @staticmethod
    def direction(g: Tensor, state: State, constants: Constants, t: int) -> Tensor:
        return (Muon.advance(g, state, constants) if constants[1] else state)["moment1"]
