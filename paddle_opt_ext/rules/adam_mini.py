"""Adam-mini: AdamW with one second moment for each block."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

from paddle import Tensor

from .. import checks
from ..request import Blocks, Buffer, State
from .adam import AdamW, advance_first, advance_second, preconditioner
from .base import Constants, Named, Rule
from .partition import KINDS, LayerInfo, blocks_of, choose_kind


@dataclass
class AdamMini(AdamW):
    name, number = "AdamWMini", 1
    also_loads: ClassVar = ["AdamWCustom", "Adam"]
    declared = (
        Buffer("moment1", signed=True),
        Buffer("moment2", signed=False, for_blocks=True),
        Buffer("moment2_max", signed=False, for_blocks=True, filed=False),
    )

    partition: str | Callable[[str, Tensor], str | None] = "auto"
    n_heads: int | None = None
    n_kv_heads: int | None = None
    # By generated name. Plain values, since they are pickled.
    layers: dict[str, tuple] = field(default_factory=dict)  # the fields of a LayerInfo
    kinds: dict[str, str] = field(default_factory=dict)  # as first chosen

    def for_parameter(self, named: Named, shape: list[int]) -> tuple[Rule, Blocks | None]:
        blocks = blocks_of(self.kind_of(named), shape, self._layer_of(named))
        return self if blocks else AdamW(), blocks

    def kind_of(self, named: Named) -> str:
        if named.name not in self.kinds:
            kind: str | None = "tensor" if self.partition == "tensor" else None
            if callable(self.partition):
                kind = self.partition(named.structured_name or named.name, named.param)
            if kind in (None, "auto"):
                shape = list(named.param.shape)
                kind = choose_kind(named.name, named.structured_name, shape, self._layer_of(named))
            self.kinds[named.name] = checks.choice(f"the partition of {named.label}", kind, KINDS)
        return self.kinds[named.name]

    def _layer_of(self, named: Named) -> LayerInfo:
        layer = LayerInfo(*self.layers.get(named.name, ()))
        n_heads = self.n_heads or layer.n_heads
        of_model = layer.n_kv_heads if n_heads == layer.n_heads else None
        return layer._replace(n_heads=n_heads, n_kv_heads=self.n_kv_heads or of_model)

    advance = staticmethod(advance_first)

    @staticmethod
    def direction(g: Tensor, state: State, constants: Constants, t: int) -> Tensor:
        return state["moment1"]

    @staticmethod
    def advance_blocks(
        mean_g_squared: Tensor, state: State, constants: Constants, t: int
    ) -> tuple[State, Tensor]:
        new = advance_second(mean_g_squared, state, constants)
        return new, preconditioner(new, constants, t)
