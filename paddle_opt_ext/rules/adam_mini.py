"""Adam-mini: AdamW with one second moment for each block, or a factored one."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

from paddle import Tensor

from ..common import checks
from ..common.errors import Unsupported
from ..common.request import Blocks, Buffer, State
from .adam import ADAMW, AdamRule, advance_first, advance_second, preconditioner
from .base import Group, Named, Route, Router, Scalars, Spread, WithBlocks
from .layers import LayerInfo, role_of
from .partition import KINDS, blocks_of, choose_kind, factored_blocks, fit_guess


class AdamMiniRule(AdamRule, WithBlocks):
    number = 1
    declared: ClassVar[tuple[Buffer, ...]] = (
        Buffer("moment1", signed=True),
        Buffer("moment2", signed=False, for_blocks=True),
        Buffer("moment2_max", signed=False, for_blocks=True, in_accumulators=False),
    )

    def update(self, g: Tensor, state: State, scalars: Scalars) -> tuple[State, Tensor]:
        new = advance_first(g, state, scalars)
        return new, new["moment1"]

    def advance_blocks(self, mean_g_squared: Tensor, state: State, scalars: Scalars) -> State:
        return advance_second(mean_g_squared, state, scalars)

    def factor(self, state: State, scalars: Scalars, spread: Spread) -> Tensor:
        return spread(preconditioner(state, scalars))


class FactoredRule(AdamMiniRule):
    """Its blocks are a matrix's rows and its columns: v[i, j] = r[i]·c[j] / mean(c)."""

    number = 7
    declared = AdamMiniRule.declared[:2]

    def buffers(self, group: Group) -> tuple[Buffer, ...]:
        if group.get("amsgrad"):
            raise Unsupported(
                "amsgrad needs each element's largest second moment, and partition='factored' "
                "stores none. Turn amsgrad off, or use another partition."
            )
        return self.declared

    def factor(self, state: State, scalars: Scalars, spread: Spread) -> Tensor:
        return preconditioner({"moment2": spread(state["moment2"])}, scalars)


@dataclass
class BlockRouter(Router):
    """Gives each parameter its blocks, or plain AdamW if each element is its own block."""

    partition: str | Callable[[str, Tensor], str | None] = "auto"
    n_heads: int | None = None
    n_kv_heads: int | None = None
    value_blocks: str = "column"
    # These three are by generated name.
    layers: dict[str, tuple] = field(default_factory=dict)  # the fields of a LayerInfo
    kinds: dict[str, str] = field(default_factory=dict)  # of partition, as the user chose them
    guesses: dict[str, str] = field(default_factory=dict)  # our own, dropped if they do not fit

    def route(self, named: Named, shape: list[int]) -> Route:
        if named.name in self.kept:
            saved = self.kept[named.name]
            return self.route_by_blocks(Blocks(*saved) if saved else None)
        kind = self.fitted_kind(named, shape)
        layer = self._layer_of(named)
        if kind == "factored":
            role = role_of(named.name, named.structured_name, shape, layer)
            return self.route_by_blocks(factored_blocks(role, shape))
        return self.route_by_blocks(blocks_of(kind, shape, layer, self.value_blocks == "matrix"))

    def route_by_blocks(self, blocks: Blocks | None) -> Route:
        by_block, by_element, factored = self.rules
        if blocks is None:
            return Route(by_element)
        return Route(factored if blocks.rows else by_block, blocks)

    def kind_of(self, named: Named) -> str:
        """Returns the user's kind of partition, or else a guess that may not fit the shape."""
        if named.name not in self.kinds and named.name not in self.guesses:
            self._choose_kind(named)
        return self.kinds.get(named.name) or self.guesses[named.name]

    def fitted_kind(self, named: Named, shape: list[int]) -> str:
        """Returns the kind of partition that is used for that shape.

        It is never stored, since a split weight's whole shape is known only once fleet is set up.
        """
        kind = self.kind_of(named)
        if named.name in self.kinds:
            return kind
        return fit_guess(kind, shape, self._layer_of(named))

    def _choose_kind(self, named: Named) -> None:
        chosen: str | None
        if callable(self.partition):
            chosen = self.partition(named.structured_name or named.name, named.param)
        else:
            chosen = self.partition
        if chosen not in (None, "auto"):
            self.kinds[named.name] = checks.choice(f"the partition of {named.label}", chosen, KINDS)
            return
        shape = list(named.param.shape)
        layer = self._layer_of(named)
        role = role_of(named.name, named.structured_name, shape, layer)
        if role == "value" and self.value_blocks == "matrix":
            self.kinds[named.name] = "tensor"
        else:
            self.guesses[named.name] = choose_kind(role, named.name, shape, layer)

    def _layer_of(self, named: Named) -> LayerInfo:
        """Returns what the model says of the parameter, with the user's head counts in place."""
        layer = LayerInfo(*self.layers.get(named.name, ()))
        if self.n_heads not in (None, layer.n_heads):  # the model's other figures go with its count
            layer = layer._replace(
                n_heads=self.n_heads, n_kv_heads=None, head_dim=None, head_shards=1
            )
        return layer._replace(n_kv_heads=self.n_kv_heads or layer.n_kv_heads)


ADAM_MINI = dataclasses.replace(
    ADAMW,
    name="AdamWMini",
    rules=(AdamMiniRule(), AdamRule(), FactoredRule()),
    router_class=BlockRouter,
    also_loads=("AdamWCustom", "Adam"),
)
