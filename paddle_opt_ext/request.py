"""What the kernels are handed. Mirrors custom_ops/core/request.h, and needs no Paddle."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Optional

if TYPE_CHECKING:
    from paddle import Tensor

GROUP = 32  # elements that share an int8 header
MOST_BUFFERS, MOST_CONSTANTS = 3, 6
STATE_COLUMNS = 2 + 2 * MOST_BUFFERS

FLOAT_DTYPES = ("float32", "float64", "float16", "bfloat16")
_DTYPES = (*FLOAT_DTYPES, "int8", "uint8", "int16", "int64", "bool")
DTYPE_CODES = {name: code for code, name in enumerate(_DTYPES, 1)}

State = dict[str, "Tensor"]  # by role: "master", "step", a buffer's name, or that with "_scale"
Spec = tuple[str, list[int]]  # a dtype and a shape


class Weights(IntEnum):
    """The parameter's dtype together with what adds precision to it."""

    FLOAT32 = 0
    FLOAT64 = 1
    FLOAT16 = 2
    BFLOAT16 = 3
    FLOAT16_MASTER = 4
    BFLOAT16_MASTER = 5
    SPLIT32 = 6
    SPLIT24 = 7
    STOCHASTIC = 8


# The dtypes of a parameter and of its master.
WEIGHT_DTYPES: dict[Weights, tuple[str, str | None]] = {
    Weights.FLOAT32: ("float32", None),
    Weights.FLOAT64: ("float64", None),
    Weights.FLOAT16: ("float16", None),
    Weights.BFLOAT16: ("bfloat16", None),
    Weights.FLOAT16_MASTER: ("float16", "float32"),
    Weights.BFLOAT16_MASTER: ("bfloat16", "float32"),
    Weights.SPLIT32: ("bfloat16", "int16"),
    Weights.SPLIT24: ("bfloat16", "int8"),
    Weights.STOCHASTIC: ("bfloat16", None),
}


class Moments(IntEnum):
    FLOAT32 = 0  # float64 for float64 parameters
    BFLOAT16 = 1
    INT8 = 2


class ClipKind(IntEnum):
    NONE = 0
    GLOBAL_NORM = 1
    NORM = 2
    VALUE = 3


class Clip(NamedTuple):
    kind: ClipKind = ClipKind.NONE
    group: int = 0  # tensors with one number share one global norm; 0 is the rest
    low: float = 0.0
    high: float = 0.0


class Stage(IntEnum):
    """The parts of a step. Run one by one, only the last writes, except for Muon."""

    MEASURE = 0
    COUNT = 1
    NORM = 2
    APPLY = 3


class TensorSum(IntEnum):
    GRAD_SQUARES = 0
    AGREEING = 1
    WEIGHT_SQUARES = 2
    UPDATE_SQUARES = 3
    TRUST_RATIO = 4


class Buffer(NamedTuple):
    """One tensor of a rule's state."""

    name: str
    signed: bool
    for_blocks: bool = False  # one plain number for each block, in place of one for each element
    filed: bool = True  # kept in Paddle's `_accumulators`, where wrappers may replace it


class Blocks(NamedTuple):
    """A tensor seen as a matrix whose rows or columns, the `lines`, are grouped into blocks.

    The blocks repeat in a pattern: `heads` blocks of `head_width` lines, then `singles` blocks of
    one line. That covers rows, columns, heads and both layouts of a fused QKV weight.
    With `pooled`, all the singles together are one block, which comes last.
    A tensor of `stacks` matrices, [stacks, in, out], has the blocks of columns once for each.
    """

    by_column: bool
    lines: int
    head_width: int = 1
    heads: int = 1
    singles: int = 0
    pooled: bool = False
    stacks: int = 1

    @property
    def number(self) -> int:
        periods = self.lines // (self.heads * self.head_width + self.singles)
        return self.stacks * (periods * self.heads + (1 if self.pooled else periods * self.singles))


class Lines(NamedTuple):
    """Those lines of the Blocks that one shard holds."""

    first: int = 0
    number: int = 0
    # For a flat slice: the matrix's width, and the column at which the slice begins.
    width: int = 0
    first_column: int = 0
    # For stacked matrices: the first that is here, and the elements that the shard has of each.
    first_stack: int = 0
    stack_size: int = 0

    def sliced(self, blocks: Blocks, shard_size: int, elements: range) -> Lines:
        """Those that a flat slice of the shard touches."""
        if (blocks.lines == 1 and not self.stack_size) or not elements:
            return self
        if self.stack_size:
            stack, begin = divmod(elements.start, self.stack_size)
            return Lines(*self[:2], self.number, begin, self.first_stack + stack, self.stack_size)
        width = self.number if blocks.by_column else shard_size // self.number
        row, column = divmod(elements.start, width)
        if blocks.by_column:
            return Lines(self.first, self.number, width, column)
        return Lines(self.first + row, -(-elements.stop // width) - row, width, column)


class Matrices(NamedTuple):
    """A tensor as the matrices that Muon orthogonalizes, one by one. The kernels never see this."""

    shape: tuple[int, int, int]  # how many, and their rows and columns
    outputs_first: bool = False
    # Fused weights take turns along the outputs, each with so many, again and again.
    widths: tuple[int, ...] = ()
    # In their place, Paddle's split_concat_func, and the shape that it expects.
    split: tuple[Callable[..., Tensor], tuple[int, ...]] | None = None
    version: int = 1
    scale: float = 1.0
    coefficients: tuple[tuple[float, ...], ...] = ()  # of each Newton-Schulz step
    epsilon: float = 0.0
    in_float32: bool = False  # also on a GPU that has bfloat16


@dataclass(frozen=True)
class Settings:
    """One parameter's options; request.h explains them."""

    rule: int
    buffers: tuple[Buffer, ...]
    constants: tuple[float, ...]
    weights: Weights
    moments: Moments
    total_size: int
    noise_key: int = 0
    first_element: int = 0
    padding: int = 0
    rate_scale: float = 1.0
    weight_decay: float = 0.0
    peak_rate: float = 0.0
    grad_factor: float = 1.0
    l1: float = 0.0
    l2: float = 0.0
    caution: bool = False
    adapt: bool = False
    clip: Clip = Clip()  # noqa: RUF009
    blocks: Blocks | None = None
    lines: Lines = Lines()  # noqa: RUF009
    matrices: Matrices | None = None

    @cached_property
    def packed(self) -> bytes:
        return struct.pack(
            "2q6d 6q6d2q 2q2d 13q",
            *(self.rule, len(self.buffers), *(*self.constants, *[0] * 6)[:MOST_CONSTANTS]),
            *(self.weights, self.moments, self.total_size, self.noise_key),
            *(self.first_element, self.padding, self.rate_scale),
            *(self.weight_decay, self.peak_rate, self.grad_factor, self.l1, self.l2),
            *(self.caution, self.adapt, *self.clip, *(self.blocks or [0] * 7), *self.lines),
        )

    @cached_property
    def roles(self) -> tuple[str, ...]:
        """The role in each of the kernels' columns of state; "" where there is none."""
        pairs = [role for b in self.buffers for role in (b.name, f"{b.name}_scale")]
        pairs += ["direction"] if self.matrices else []
        return ("master", "step", *pairs, *[""] * STATE_COLUMNS)[:STATE_COLUMNS]

    @cached_property
    def block_count(self) -> int:
        """Over all shards."""
        return self.blocks.number if self.blocks else 0

    @property
    def real(self) -> str:
        """The dtype of the arithmetic."""
        return "float64" if self.weights is Weights.FLOAT64 else "float32"

    def is_elementwise(self, role: str) -> bool:
        """Whether that tensor has the parameter's shape, and so is sharded like it."""
        return role == "master" or any(b.name == role and not b.for_blocks for b in self.buffers)

    def specs(self, shape: list[int]) -> dict[str, Spec]:
        """Each state tensor of a parameter of this shape."""
        specs = {"step": ("int64", [1])}
        if master_dtype := WEIGHT_DTYPES[self.weights][1]:
            specs["master"] = (master_dtype, shape)
        for name, signed, for_blocks, _ in self.buffers:
            if for_blocks:
                specs[name] = (self.real, [self.block_count])
            elif self.moments is Moments.INT8:
                specs[name] = ("int8" if signed else "uint8", shape)
                specs[f"{name}_scale"] = ("bfloat16", [-(-math.prod(shape) // GROUP)])
            else:
                specs[name] = ("bfloat16" if self.moments else self.real, shape)
        return specs


class Update(NamedTuple):
    """One parameter's tensors, as dense local ones."""

    param: Tensor
    grad: Tensor
    state: State
    settings: Settings


class SettingsColumn(tuple[Settings, ...]):
    """The settings of a batch, which usually serve the next one too."""

    @cached_property
    def packed(self) -> bytes:
        return b"".join(settings.packed for settings in self)

    @cached_property
    def block_count(self) -> int:
        return sum(settings.block_count for settings in self)


Column = Optional[list[Optional["Tensor"]]]  # None if no update has that role


class Table(NamedTuple):
    """Updates as a list for each role, so that a step makes no object for each parameter."""

    columns: list[Column]  # the parameters, the gradients, and then as in Settings.roles
    settings: SettingsColumn

    @classmethod
    def of(cls, updates: Sequence[Update]) -> Table:
        rows = [(u.param, u.grad, *map(u.state.get, u.settings.roles)) for u in updates]
        columns = [[row[index] for row in rows] for index in range(2 + STATE_COLUMNS)]
        return cls([*columns], SettingsColumn(update.settings for update in updates))


@dataclass
class Batch:
    """One step. Its reductions meet in a float64 buffer, the sums, whose layout is given here."""

    table: Table
    rate: float
    clips: Sequence[Clip]  # of all parameters, also those of other ranks
    skip_nonfinite: bool = False
    device_rate: Tensor | None = None
    found_inf: Tensor | None = None
    loss_scale: Tensor | None = None
    # Adds up the sums of all ranks after a stage.
    exchange: Callable[[Batch, Stage, Tensor], None] | None = None

    SKIPPED = 0
    GRAD_NORM = 1
    CLIP_TOTALS = 2

    @cached_property
    def updates(self) -> list[Update]:
        columns = (column or [None] * len(self.table.settings) for column in self.table.columns)
        return [
            Update(param, grad, {r: t for r, t in zip(s.roles, state) if t is not None}, s)
            for s, param, grad, *state in zip(self.table.settings, *columns)
        ]

    @cached_property
    def clip_groups(self) -> int:
        return 1 + max((clip.group for clip in self.clips), default=0)

    @property
    def measure(self) -> bool:
        """Whether the step takes the gradients' norms."""
        by_norm = (ClipKind.GLOBAL_NORM, ClipKind.NORM)
        return self.skip_nonfinite or any(clip.kind in by_norm for clip in self.clips)

    def index_of(self, kind: int, tensor: int = 0) -> int:
        return self.CLIP_TOTALS + self.clip_groups + kind * len(self.table.settings) + tensor

    @property
    def block_sums(self) -> int:
        """Where the first block sum is. They follow in the order of the updates."""
        return self.index_of(len(TensorSum))

    @property
    def sums_size(self) -> int:
        return self.block_sums + self.table.settings.block_count


class Refused(ValueError):
    """A backend found a tensor that is not what its settings call for, and changed nothing."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(index, reason)
        self.index, self.reason = index, reason
