"""Adam-mini."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any, Literal, Optional, TypeVar, Union, cast

from paddle import Tensor
from paddle.nn import Layer

from ..common import checks
from ..common.errors import Unsupported
from ..rules.adam_mini import ADAM_MINI, BlockRouter
from ..rules.partition import KINDS_WITH_HEADS
from ..state.inventory import Inventory, naming
from ..state.parameters import Slot
from . import arguments as args
from .arguments import Arguments, documented
from .base import FusedOptimizer, own_core
from .from_model import as_table, built_from_model, with_shown_model

_LARGE_MATRIX = 256 * 256  # elements
Partition = Union[Literal["auto", "factored", "tensor"], Callable[[str, Tensor], Optional[str]]]
_Self = TypeVar("_Self", bound="AdamWMini")


@documented
class AdamWMini(FusedOptimizer):
    """Adam-mini (Zhang et al., arXiv 2406.16793): AdamW with one second moment for each block.

        m ← β₁m + (1−β₁)g        v ← β₂v + (1−β₂)·mean(g² over the block)
        w ← w·(1 − ηλ) − η · (m / (1−β₁ᵗ)) / (√(v / (1−β₂ᵗ)) + ε)

    A block is an attention head of a query or key weight, a row of an embedding, or an output
    neuron of any other layer: see docs/adam-mini.md. `from_model` finds them itself.

    partition="factored" needs no blocks. It keeps a moment r for each row of a matrix and c for
    each column, and takes v[i, j] = r[i]·c[j] / mean(c), as Adafactor does.

    Args:
        n_heads: The number of query heads. Queries and keys are found by structured name.
        n_kv_heads: The number of key heads, if it differs.
        partition: "auto" for the paper's blocks; "factored"; "tensor" for one block in each tensor,
            as in PaddleNLP; or a function of (name, parameter) that returns a kind of partition,
            or None for the automatic one.
        value_blocks: "column" for a block in each output neuron of a value weight, or "matrix" for
            one in all, which Adam-mini's authors advise for runs under 10,000 to 20,000 steps.

    Example:
        >>> import paddle
        >>> from paddle_opt_ext import AdamWMini
        >>> model = paddle.nn.TransformerEncoderLayer(16, nhead=4, dim_feedforward=32)
        >>> optimizer = AdamWMini.from_model(model, learning_rate=1e-3)
        >>> table = optimizer.partition_summary()
    """

    def __init__(
        self,
        learning_rate: args.Rate = 0.001,
        beta1: args.Number = 0.9,
        beta2: args.Number = 0.999,
        epsilon: args.Number = 1e-8,
        parameters: args.Parameters = None,
        weight_decay: args.Number | None = 0.01,
        use_lowprecision_moment: bool = False,
        lr_ratio: Callable[[Tensor], float] | None = None,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        grad_clip: args.GradClip = None,
        lazy_mode: bool = False,
        multi_precision: bool = True,
        amsgrad: bool = False,
        name: str | None = None,
        *,
        maximize: bool = False,
        caution: bool = False,
        corrected_weight_decay: bool = False,
        max_learning_rate: float | None = None,
        skip_nonfinite: bool = False,
        backend: args.BackendName = "auto",
        capturable: bool = False,
        moment_format: args.MomentFormat = "float32",
        master_format: args.MasterFormat = "float32",
        rounding_seed: int = 0,
        n_heads: int | None = None,
        n_kv_heads: int | None = None,
        partition: Partition = "auto",
        value_blocks: Literal["column", "matrix"] = "column",
    ) -> None:
        if n_heads is not None:
            n_heads = checks.whole_number("n_heads", n_heads, low=1)
        if n_kv_heads is not None:
            n_kv_heads = checks.whole_number("n_kv_heads", n_kv_heads, low=1)
            if not n_heads or n_heads % n_kv_heads:
                raise Unsupported(
                    f"n_heads ({n_heads}) must be a multiple of n_kv_heads ({n_kv_heads})"
                )
        if not callable(partition):
            checks.choice("partition", partition, ("auto", "factored", "tensor"))
        routing = {
            "n_heads": n_heads,
            "n_kv_heads": n_kv_heads,
            "partition": partition,
            "value_blocks": checks.choice("value_blocks", value_blocks, ("column", "matrix")),
        }
        super().__init__(with_shown_model(Arguments.of(ADAM_MINI, locals(), routing=routing)))

        inventory = own_core(self).inventory
        kinds = {_kind_for_now(inventory, slot) for slot in inventory.registry.slots}
        if n_heads and kinds and kinds.isdisjoint(KINDS_WITH_HEADS):
            warnings.warn(
                "n_heads has no effect, since no query or key weight that fits it was found by "
                "name. Pass model.named_parameters() or a partition function; see "
                "partition_summary().",
                stacklevel=2,
            )
        _warn_of_undivided_matrices(inventory)

    @classmethod
    def from_model(cls: type[_Self], model: Layer, *arguments: Any, **keywords: Any) -> _Self:
        """Reads names, layer types and head counts from `model`; the rest is as in the constructor.

        `parameters` defaults to all of the model's, and may be some of them, or groups.
        """
        return built_from_model(cls, AdamWMini, model, arguments, keywords)

    def partition_summary(self) -> str:
        """Returns a table of each parameter's partition and number of blocks."""
        inventory = own_core(self).inventory
        rows = [("parameter", "shape", "partition", "blocks")]
        for slot in inventory.registry.slots:
            kind, count = _partition_of(inventory, slot)
            rows.append(
                (slot.structured_name or slot.name, str(slot.piece.shape), kind, str(count))
            )
        return as_table(rows)


def _router_of(inventory: Inventory) -> BlockRouter:
    return cast(BlockRouter, inventory.router)


def _partition_of(inventory: Inventory, slot: Slot) -> tuple[str, int]:
    """Returns the kind of partition and the number of blocks. It raises if they do not fit."""
    inventory.refresh_slot(slot)
    router, shape = _router_of(inventory), slot.piece.shape
    with naming(slot):
        blocks = inventory.route(slot).blocks
    kind = "as saved" if slot.name in router.kept else router.fitted_kind(slot, shape)
    if blocks is None and kind == "factored":
        kind = "element"
    return kind, blocks.number if blocks else math.prod(shape)


def _kind_for_now(inventory: Inventory, slot: Slot) -> str:
    # Fleet may be set up later, and only then is a split weight's whole shape known.
    if getattr(slot.param, "is_distributed", False):
        return _router_of(inventory).kind_of(slot)
    kind, _ = _partition_of(inventory, slot)
    return kind


def _warn_of_undivided_matrices(inventory: Inventory) -> None:
    found = []
    for slot in inventory.registry.slots:
        if _router_of(inventory).guesses.get(slot.name) == "tensor":
            axes = [length for length in slot.param.shape if length != 1]
            if len(axes) > 1 and math.prod(axes) >= _LARGE_MATRIX:
                found.append(f"{slot.label} {list(slot.param.shape)}")
    if found:
        more = f" and {len(found) - 3} more" if len(found) > 3 else ""
        warnings.warn(
            "Adam-mini does not know the layout of these large weights, and keeps only one "
            f"second moment for each: {', '.join(found[:3])}{more}. Name their kinds in a "
            "partition function; see partition_summary().",
            stacklevel=3,
        )
