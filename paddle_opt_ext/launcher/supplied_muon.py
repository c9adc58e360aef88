"""`paddle.optimizer.Muon`, for the releases of Paddle that have none."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..optimizers.from_model import showing, shown_model
from ..optimizers.muon import Muon
from .as_stock import Launched
from .command import Options
from .stock_groups import ADAM_OPTIONS
from .take_over import announce, format_keywords, owner_of

# Paddle's own Muon takes these, and PaddleFormers passes them.
_READ_BY_THE_MODEL = ("muon_qkv_update_mode", "muon_ffn_split")
_HINTS = (  # on how to compute the same result
    "use_symmetric_gemm",
    "symmetric_gemm_min_short_edge",
    "symmetric_gemm_min_step_flops",
    "muon_max_group_bytes",
)


@functools.cache
def muon_class(options: Options, count: Callable[[Muon], None]) -> type:
    """Returns our Muon with those options, and with the keywords of Paddle's."""

    class Supplied(Launched, Muon):
        def __init__(
            self, learning_rate: Any = 0.02, parameters: Any = None, *more: Any, **keywords: Any
        ) -> None:
            parameters = list(parameters or ())
            model = shown_model()
            if model is None:
                model = owner_of(_flattened(parameters))
            keywords = format_keywords(options) | _translated(keywords)
            with showing(model):
                super().__init__(learning_rate, parameters, *more, **keywords)
            announce(self, options)
            count(self)

    Supplied.__name__ = Supplied.__qualname__ = "Muon"
    Supplied.__module__ = "paddle.optimizer"
    return Supplied


def _translated(keywords: dict[str, Any]) -> dict[str, Any]:
    """Returns the keywords that PaddleFormers gives Paddle's Muon, as ours takes them."""
    ours = {}
    for key, value in keywords.items():
        if key in ADAM_OPTIONS:
            ours[f"adam_{key}"] = value
        elif key not in _READ_BY_THE_MODEL + _HINTS:
            ours[key] = value
    patterns = ours.get("muon_exclude_patterns")
    if isinstance(patterns, list):
        # PaddleFormers' pattern for routers must not take in mlp.gate_proj.
        ours["muon_exclude_patterns"] = [
            "mlp.gate." if text == "mlp.gate" else text for text in patterns
        ]
    return ours


def _flattened(parameters: list[Any]) -> list[Any]:
    groups = [each["params"] if isinstance(each, dict) else [each] for each in parameters]
    return [param for group in groups for param in group]
