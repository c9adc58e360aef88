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
from .layers import LayerInfo, role_of
from .partition import KINDS, blocks_of, choose_kind, fit_guess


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
    kinds: dict[str, str] = field(default_factory=dict)  # as first chosen, and binding
    guesses: dict[str, str] = field(default_factory=dict)  # likewise, but dropped if they misfit
    value_blocks: str = "column"
    kept: dict[str, tuple | None] = field(default_factory=dict)

    def for_parameter(self, named: Named, shape: list[int]) -> tuple[Rule, Blocks | None]:
        kind, info = self.fitted_kind(named, shape), self._layer_of(named)
        blocks = blocks_of(kind, shape, info, pool_values=self.value_blocks == "matrix")
        if named.name in self.kept:
            fields = self.kept[named.name]
            blocks = Blocks(*fields) if fields else None
        return self if blocks else AdamW(), blocks

    def is_guess(self, named: Named) -> bool:
        self.kind_of(named)
        return named.name in self.guesses

    def kind_of(self, named: Named) -> str:
        """The user's choice, or else a guess that is still to be checked against the shape."""
        name = named.name
        if name not in self.kinds and name not in self.guesses:
            kind: str | None = "tensor" if self.partition == "tensor" else None
            if callable(self.partition):
                kind = self.partition(named.structured_name or name, named.param)
            if kind in (None, "auto"):
                self._guess(named)
            else:
                self.kinds[name] = checks.choice(f"the partition of {named.label}", kind, KINDS)
        return self.kinds.get(name) or self.guesses[name]

    def fitted_kind(self, named: Named, shape: list[int]) -> str:
        """Never stored, since a split weight's whole `shape` is known only once fleet is set up."""
        kind = self.kind_of(named)
        return kind if named.name in self.kinds else fit_guess(kind, shape, self._layer_of(named))

    def _guess(self, named: Named) -> None:
        shape, info = list(named.param.shape), self._layer_of(named)
        role = role_of(named.name, named.structured_name, shape, info)
        if role == "value" and self.value_blocks == "matrix":
            self.kinds[named.name] = "tensor"
        else:
            self.guesses[named.name] = choose_kind(role, named.name, shape, info)

    def _layer_of(self, named: Named) -> LayerInfo:
        layer = LayerInfo(*self.layers.get(named.name, ()))
        if self.n_heads not in (None, layer.n_heads):  # the model's other figures go with its count
            layer = layer._replace(
                n_heads=self.n_heads, n_kv_heads=None, head_dim=None, head_shards=1
            )
        return layer._replace(n_kv_heads=self.n_kv_heads or layer.n_kv_heads)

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
