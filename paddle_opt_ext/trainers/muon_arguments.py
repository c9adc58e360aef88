"""AdamW's options and the `muon_*` arguments of a Trainer, as keywords of our Muon."""

from __future__ import annotations

from typing import Any

ADAM_OPTIONS = ("beta1", "beta2", "epsilon")
# By the Trainer's name for it, Muon's keyword.
_KEYWORDS = {
    "muon_momentum": "momentum",
    "muon_version": "muon_version",
    "muon_exclude_patterns": "muon_exclude_patterns",
    "muon_qkv_update_mode": "muon_qkv_update_mode",
    "muon_ffn_split": "muon_ffn_split",
    "muon_extra_scale_factor": "muon_extra_scale_factor",
    "muon_ns_steps": "ns_steps",
    "muon_ns_coeff_type": "ns_coeff_type",
    "muon_ns_coeffs": "ns_coeffs",
}


def with_muons_names(options: dict[str, Any]) -> dict[str, Any]:
    """Returns AdamW's options as Muon calls them."""
    return {f"adam_{key}" if key in ADAM_OPTIONS else key: options[key] for key in options}


def muon_keywords(args: object) -> dict[str, Any]:
    """Returns Muon's keywords in the place of AdamW, for any Trainer's arguments or for None."""
    given = {ours: getattr(args, name) for name, ours in _KEYWORDS.items() if hasattr(args, name)}
    # Version 3 suits a rate that is meant for AdamW. It is named, so no checkpoint replaces it.
    return with_exact_patterns({"muon_version": 3, **given})


def with_exact_patterns(keywords: dict[str, Any]) -> dict[str, Any]:
    """Keeps PaddleFormers' pattern for routers from taking in mlp.gate_proj."""
    patterns = keywords.get("muon_exclude_patterns")
    if not isinstance(patterns, list):
        return keywords
    exact = ["mlp.gate." if text == "mlp.gate" else text for text in patterns]
    return keywords | {"muon_exclude_patterns": exact}
