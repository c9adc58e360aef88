"""Muon for hidden matrices, and AdamW for the rest."""

from __future__ import annotations

import math
from functools import lru_cache, partial
from typing import Any

import numpy as np
from paddle import Tensor

from ..common import checks
from ..common.errors import Unsupported
from ..common.request import Buffer, Matrices, State
from ..paddle_api.compat import scaled
from .adam import AdamRule, adamw_terms
from .base import Algorithm, Constants, Group, Rule, Scalars, WithMatrices
from .muon_router import MuonRouter

Triples = tuple[tuple[float, ...], ...]

_SIMPLE = (3.4445, -4.7750, 2.0315)
# (a, b, c) for each step, under the names and with the figures of Paddle's development branch.
COEFFICIENTS: dict[str, Triples] = {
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
# The first row of "aol" turns singular values above 0.88 negative, and those of X reach 1.
_AOL_SHRINK = 0.8
_MOST_STEPS_IN_FLOAT16 = 10  # more would raise its rounding to the size of the update
_FLOAT16_MARGIN = 1.005  # ten of its roundings
_LARGEST_IN_FLOAT16 = 3.0  # singular value; the products hold its fourth power


class MuonRule(Rule, WithMatrices):
    """Its direction is U, which backends/orthogonal.py then orthogonalizes."""

    number = 4
    declared = (Buffer("moment1", signed=True),)

    def constants(self, group: Group) -> Constants:
        return group["momentum"], float(group["nesterov"])

    def update(self, g: Tensor, state: State, scalars: Scalars) -> tuple[State, Tensor]:
        momentum, looks_ahead = scalars.constants
        gain = scaled(g, 1 - momentum)
        m = scaled(state["moment1"], momentum) + gain
        direction = scaled(m, momentum) + gain if looks_ahead else m
        return {"moment1": m}, direction

    def matrices(self, layout: Matrices, group: Group) -> Matrices:
        coefficients = _coefficients(group)
        return layout._replace(
            version=group["muon_version"],
            scale=group["muon_extra_scale_factor"],
            coefficients=coefficients,
            in_float32=layout.in_float32 or not _suit_float16(coefficients),
            epsilon=group["muon_epsilon"] or group["adam_epsilon"],
            method=group["ns_method"],
        )


class AdamWPart(AdamRule):
    """AdamW under the names that Muon's constructor has for its options."""

    declared = AdamRule.declared[:2]

    def constants(self, group: Group) -> Constants:
        return group["adam_beta1"], group["adam_beta2"], group["adam_epsilon"]


def _coefficients(group: Group) -> Triples:
    """Returns (a, b, c) for each Newton-Schulz step."""
    if group["ns_coeff_type"] == "custom":
        table = group["ns_coeffs"]
        if not table:
            raise Unsupported("ns_coeff_type='custom' needs ns_coeffs")
    else:
        table = COEFFICIENTS[group["ns_coeff_type"]]
        if group["ns_coeffs"]:
            raise Unsupported("ns_coeffs needs ns_coeff_type='custom'")
    if group["ns_coeff_type"] == "aol":
        return _steps_of_aol(group["ns_steps"])
    steps = tuple(table[step % len(table)] for step in range(group["ns_steps"]))
    _check_downhill(steps)
    return steps


def _steps_of_aol(count: int) -> Triples:
    """Returns its rows, the first for a smaller X. Further steps repeat the last row."""
    (a, b, c), *later = COEFFICIENTS["aol"]
    rows = [(a * _AOL_SHRINK, b * _AOL_SHRINK**3, c * _AOL_SHRINK**5), *later]
    return tuple(rows[min(step, len(rows) - 1)] for step in range(count))


@lru_cache(maxsize=64)
def _check_downhill(steps: Triples) -> None:
    """Raises if those steps turn any singular value of X negative, or let it overflow."""
    start = np.linspace(0, 1, 4097)
    values = start
    with np.errstate(all="ignore"):
        for a, b, c in steps:
            values = a * values + b * values**3 + c * values**5
    is_bad = ~((values > -1e-9) & (values < np.finfo("float32").max))
    if is_bad.any():
        raise Unsupported(
            f"{len(steps)} steps with these coefficients take the singular value "
            f"{start[is_bad][-1]:.3g} to {values[is_bad][-1]:.3g}, so the update would not lead "
            "downhill. Change ns_coeffs or ns_steps."
        )


@lru_cache(maxsize=64)
def _suit_float16(steps: Triples) -> bool:
    """Returns whether the steps are few, and keep the singular values small despite rounding."""
    largest = 1.0
    for a, b, c in steps:
        values = np.linspace(0, largest * _FLOAT16_MARGIN, 4097)
        largest = np.abs(a * values + b * values**3 + c * values**5).max()
        if largest > _LARGEST_IN_FLOAT16:
            return False
    return len(steps) <= _MOST_STEPS_IN_FLOAT16


def _check_triples(name: str, value: Any) -> Triples | None:
    if value is None:
        return None
    try:
        triples = tuple((float(a), float(b), float(c)) for a, b, c in value)
    except (TypeError, ValueError):
        triples = ()
    if not triples or not math.isfinite(sum(map(sum, triples))):
        raise Unsupported(f"{name} must be a list of (a, b, c), not {value!r}")
    return triples


def _check_no_caution(name: str, value: Any) -> bool:
    if checks.flag(name, value):
        raise Unsupported(f"{name} has no meaning for Muon's matrices")
    return False


MUON = Algorithm(
    "Muon",
    rules=(MuonRule(), AdamWPart()),
    options={
        "momentum": checks.beta,
        "nesterov": checks.flag,
        "weight_decay": checks.decay,
        "adam_beta1": checks.beta,
        "adam_beta2": checks.beta,
        "adam_epsilon": checks.number,
        "muon_epsilon": checks.positive_or_none,
        "ns_steps": partial(checks.whole_number, low=1, high=100),
        "ns_coeff_type": partial(checks.choice, among=[*COEFFICIENTS, "custom"]),
        "ns_method": partial(checks.choice, among=["auto", "plain", "gram"]),
        "ns_coeffs": _check_triples,
        "muon_version": partial(checks.whole_number, low=1, high=3),
        "muon_extra_scale_factor": checks.number,
        "apply_decay_param_fun": checks.function,
        "lr_ratio": checks.function,
        "caution": _check_no_caution,
    },
    terms=adamw_terms,
    check_together=_coefficients,
    router_class=MuonRouter,
    decay_function="apply_decay_param_fun",
    buffers_depend_on="routing_summary()",
)
