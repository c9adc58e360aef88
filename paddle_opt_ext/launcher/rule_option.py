"""Making sure at the first step that the launcher's options have an effect."""

from __future__ import annotations

import warnings
import weakref

from ..common.errors import Unsupported
from ..optimizers.adamw_mini import AdamWMini
from ..optimizers.base import FusedOptimizer, own_core
from ..optimizers.muon import Muon
from ..paddle_api import compat

_rule_options: weakref.WeakKeyDictionary[FusedOptimizer, RuleOption] = weakref.WeakKeyDictionary()


class RuleOption:
    """`mini` or `muon`. Other optimizers may train beside its AdamW, and be built before it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._rule = {"mini": AdamWMini, "muon": Muon}[name]
        self._is_served = False

    def watch(self, optimizer: FusedOptimizer) -> None:
        self._is_served |= isinstance(optimizer, self._rule)
        _rule_options[optimizer] = self

    def refuse_if_idle(self, optimizer: FusedOptimizer) -> None:
        if not self._is_served:
            raise Unsupported(
                f"the option {self._name} replaces only AdamW, but this program trains with "
                f"{type(optimizer).__name__} and has built no AdamW. Choose AdamW, or leave the "
                "option out."
            )


def check_options(optimizer: FusedOptimizer) -> None:
    """Raises for a rule that has replaced nothing, and warns of a format that saves nothing."""
    if optimizer in _rule_options:
        _rule_options[optimizer].refuse_if_idle(optimizer)
    core = own_core(optimizer)
    dtypes = {compat.dtype_name(slot.param) for slot in core.inventory.registry.slots}
    if core.groups.defaults()["master_format"] != "float32" and "bfloat16" not in dtypes:
        warnings.warn(
            "paddle_opt_ext: the master format saves nothing, since no weight is bfloat16. "
            "Level O1 keeps float32 weights: use O2, as in fp16_opt_level: O2.",
            stacklevel=2,
        )
