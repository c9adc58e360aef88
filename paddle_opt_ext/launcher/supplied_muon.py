"""`paddle.optimizer.Muon`, for the releases of Paddle that have none."""

from __future__ import annotations

import inspect
from typing import Any

from ..optimizers.from_model import showing, shown_model
from ..optimizers.muon import Muon
from ..trainers.muon_arguments import with_exact_patterns, with_muons_names
from .as_stock import Launched
from .command import Options
from .options import announce, keywords_for, owner_of
from .replacements import call_with

# Paddle's own Muon takes these.
_HINTS = (  # on how to compute the same result
    "use_symmetric_gemm",
    "symmetric_gemm_min_short_edge",
    "symmetric_gemm_min_step_flops",
    "muon_max_group_bytes",
)


def muon_class(options: Options, idle_options: set[str]) -> type:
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
            keywords = {key: value for key, value in keywords.items() if key not in _HINTS}
            keywords = keywords_for(Muon, options) | with_exact_patterns(with_muons_names(keywords))
            arguments = learning_rate, parameters, *more
            if "muon_version" not in list(inspect.signature(Muon).parameters)[: len(arguments)]:
                keywords.setdefault("muon_version", 1)
            with showing(model):
                call_with(options.overrides, super().__init__, *arguments, **keywords)
            announce(self, options, idle_options)

    Supplied.__name__ = Supplied.__qualname__ = "Muon"
    Supplied.__module__ = "paddle.optimizer"
    return Supplied
