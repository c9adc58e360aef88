"""Making sure that `mini` or `muon`, which replace only AdamW, has replaced one."""

from __future__ import annotations

from ..common.errors import Unsupported
from ..optimizers.adamw_mini import AdamWMini
from ..optimizers.base import FusedOptimizer, own_core
from ..optimizers.core import Core
from ..optimizers.muon import Muon


class RuleOption:
    """Other optimizers may train beside an AdamW, and be built before it. So a step decides."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._rule = {"mini": AdamWMini, "muon": Muon}[name]
        self._is_served = False

    def watch(self, optimizer: FusedOptimizer) -> None:
        self._is_served |= isinstance(optimizer, self._rule)
        other_check, kind = own_core(optimizer).before_first_step, type(optimizer).__name__

        def check(core: Core) -> None:
            if not self._is_served:
                raise Unsupported(
                    f"the option {self._name} replaces only AdamW, but this program trains with "
                    f"{kind} and has built no AdamW. Choose AdamW, or leave the option out."
                )
            if other_check is not None:
                other_check(core)

        own_core(optimizer).before_first_step = check
