"""Adam-mini."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Literal, cast

from paddle import Tensor

from . import checks
from .arguments import GradClip, Number, Parameters, Rate, documented
from .backends import BackendName
from .engine.options import MasterFormat, MomentFormat
from .engine.parameters import Slot
from .engine.step import Engine
from .from_model import ModelAware, as_table
from .optimizer import own_engine
from .rules.adam_mini import AdamMini
from .rules.partition import KINDS_WITH_HEADS

_LARGE_MATRIX = 256 * 256  # elements


@documented
class AdamWMini(ModelAware):
    """Adam-mini (Zhang et al., arXiv 2406.16793): AdamW with one second moment for each block.

        m ← β₁m + (1−β₁)g        v ← β₂v + (1−β₂)·mean(g² over the block)
        w ← w·(1 − ηλ) − η · (m / (1−β₁ᵗ)) / (√(v / (1−β₂ᵗ)) + ε)

    A block is an attention head of a query or key weight, a row of an embedding, or an output
    neuron of any other layer: see docs/adam-mini.md. `from_model` finds them itself.

    Args:
        n_heads: The number of query heads. Queries and keys are found by structured name.
        n_kv_heads: The number of key heads, if it differs.
        partition: "auto"; "tensor" for one block in each tensor, as in PaddleNLP; or a function
            of (name, parameter) that returns a kind of partition, or None for the automatic one.
        value_blocks: "column" for a block in each output neuron of a value weight, or "matrix" for
            one in all, which Adam-mini's authors advise for runs under 10,000 to 20,000 steps.

    Example:
        >>> import paddle
        >>> from paddle_opt_ext import AdamWMini
        >>> model = paddle.nn.TransformerEncoderLayer(16, nhead=4, dim_feedforward=32)
        >>> optimizer = AdamWMini.from_model(model, learning_rate=1e-3)
        >>> table = optimizer.partition_summary()
    """

    _rule_class = AdamMini

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: Number = 0.9,
        beta2: Number = 0.999,
        epsilon: Number = 1e-8,
        parameters: Parameters = None,
        weight_decay: Number | None = 0.01,
        use_lowprecision_moment: bool = False,
        lr_ratio: Callable[[Tensor], float] | None = None,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        grad_clip: GradClip = None,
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
        backend: BackendName = "auto",
        capturable: bool = False,
        moment_format: MomentFormat = "float32",
        master_format: MasterFormat = "float32",
        rounding_seed: int = 0,
        n_heads: int | None = None,
        n_kv_heads: int | None = None,
        partition: Literal["auto", "tensor"] | Callable[[str, Tensor], str | None] = "auto",
        value_blocks: Literal["column", "matrix"] = "column",
    ) -> None:
        arguments = dict(locals())
        for key in ("n_heads", "n_kv_heads"):
            if arguments[key] is not None:
                arguments[key] = checks.whole_number(key, arguments[key], low=1)
        if n_kv_heads and (not n_heads or n_heads % n_kv_heads):
            raise ValueError(f"n_heads ({n_heads}) must be a multiple of n_kv_heads ({n_kv_heads})")
        if not callable(partition):
            checks.choice("partition", partition, ("auto", "tensor"))
        checks.choice("value_blocks", value_blocks, ("column", "matrix"))
        super().__init__({**arguments, "kinds": {}, "guesses": {}, "kept": {}})

        engine, kinds = own_engine(self), set()
        for slot in engine.registry.slots:
            # Fleet may be set up later, and only then is a split weight's whole shape known.
            split = getattr(slot.param, "is_distributed", False)
            kinds.add(_rule_of(engine).kind_of(slot) if split else _describe(engine, slot)[2])
        if n_heads and kinds and kinds.isdisjoint(KINDS_WITH_HEADS):
            warnings.warn(
                "n_heads has no effect, since no query or key weight that fits it was found by "
                "name. Pass model.named_parameters() or a partition function; see "
                "partition_summary().",
                stacklevel=2,
            )
        _warn_of_undivided_matrices(engine)

    def partition_summary(self) -> str:
        """A table of each parameter's partition and number of blocks."""
        header = ("parameter", "shape", "partition", "blocks")
        engine = own_engine(self)
        return as_table([header, *(_describe(engine, slot) for slot in engine.registry.slots)])


def _rule_of(engine: Engine) -> AdamMini:
    return cast(AdamMini, engine.config.rule)


def _describe(engine: Engine, slot: Slot) -> tuple[str, str, str, str]:
    engine.inspect(slot)
    rule, shape = _rule_of(engine), slot.piece.shape
    try:
        _, blocks = rule.for_parameter(slot, shape)
    except ValueError as error:
        raise ValueError(f"parameter {slot.label}: {error}") from None
    number = blocks.number if blocks else math.prod(shape)
    kind = "as saved" if slot.name in rule.kept else rule.fitted_kind(slot, shape)
    return slot.structured_name or slot.name, str(shape), kind, str(number)


def _warn_of_undivided_matrices(engine: Engine) -> None:
    found = []
    for slot in engine.registry.slots:
        if _rule_of(engine).guesses.get(slot.name) == "tensor":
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
