"""`paddle.optimizer.Muon`, for the releases of Paddle that have none."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from ..optimizers.from_model import showing, shown_model
from ..optimizers.muon import Muon
from ..trainers.muon_arguments import with_exact_patterns
from . import overrides
from .as_stock import Launched
from .command import Options
from .stock_groups import ADAM_OPTIONS
from .take_over import announce, format_keywords, owner_of

# Paddle's own Muon takes these.
_HINTS = (  # on how to compute the same result
    "use_symmetric_gemm",
    "symmetric_gemm_min_short_edge",
    "symmetric_gemm_min_step_flops",
    "muon_max_group_bytes",
)


def muon_class(options: Options, count: Callable[[Muon], None]) -> type:
    """Returns our Muon with those options, and with the keywords and defaults of Paddle's."""

    class Supplied(Launched, Muon):
        def __init__(
            self, learning_rate: Any = 0.02, parameters: Any = None, *more: Any, **keywords: Any
        ) -> None:
            parameters = list(parameters or ())
            model = shown_model()
            if model is None:
                lists = [one["params"] if isinstance(one, dict) else [one] for one in parameters]
                model = owner_of([param for params in lists for param in params])
            keywords = format_keywords(options) | _translated(keywords)
            arguments = learning_rate, parameters, *more
            if "muon_version" not in list(inspect.signature(Muon).parameters)[: len(arguments)]:
                keywords.setdefault("muon_version", 1)
            overrides.check_names(options.overrides, Muon)
            with showing(model):
                overrides.call_with(options.overrides, super().__init__, *arguments, **keywords)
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
        elif key not in _HINTS:
            ours[key] = value
    return with_exact_patterns(ours)
