"""What the kernels are handed. It mirrors custom_ops/core/request.h, and needs no Paddle."""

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

GROUP = 32  # elements that share one scale in the int8 format
MOST_BUFFERS = 3
MOST_CONSTANTS = 6
STATE_COLUMNS = 2 + 2 * MOST_BUFFERS  # the master, the step count, and each buffer with its scales

FLOAT_DTYPES = ("float32", "float64", "float16", "bfloat16")
_DTYPES = (*FLOAT_DTYPES, "int8", "uint8", "int16", "int64", "bool", "int32")
DTYPE_CODES = {name: code for code, name in enumerate(_DTYPES, 1)}

# One parameter's state by role: "master", "step", a buffer's name, or that name with "_scale".
State = dict[str, "Tensor"]
Spec = tuple[str, list[int]]  # a dtype and a shape


def scale_role(name: str) -> str:
    """Returns the role of the scales that go with an int8 buffer."""
    return f"{name}_scale"


def is_scale_role(role: str) -> bool:
    return role.endswith("_scale")


class Buffer(NamedTuple):
    """One tensor of a rule's state, such as Adam's first moment."""

    name: str
    signed: bool
    for_blocks: bool = False  # one plain number for each block, in place of one for each element
    # Whether it is kept in Paddle's `_accumulators`, where wrappers may replace it. A buffer that
    # only some options need is not.
    in_accumulators: bool = True
    # Whether stock Paddle writes it at every step, even while no option reads it. We hold it only
    # once an option has needed it, so it cannot begin during a run. A load may drop it.
    gapless: bool = False


class Weights(IntEnum):
    """The kernels' number for a parameter's dtype together with what adds precision to it."""

    FLOAT32 = 0
    FLOAT64 = 1
    FLOAT16 = 2
    BFLOAT16 = 3
    FLOAT16_MASTER = 4
    BFLOAT16_MASTER = 5
    SPLIT32 = 6
    SPLIT24 = 7
    STOCHASTIC = 8


# The dtypes that the kernels expect of a parameter and of its master.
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
    """The kernels' number for the format of a rule's buffers."""

    FLOAT32 = 0  # float64 for float64 parameters
    BFLOAT16 = 1
    INT8 = 2

    def specs(self, buffer: Buffer, shape: list[int], real: str) -> dict[str, Spec]:
        """Returns the tensors that the kernels expect for a buffer in this format, by role."""
        if self is Moments.FLOAT32:
            return {buffer.name: (real, shape)}
        if self is Moments.BFLOAT16:
            return {buffer.name: ("bfloat16", shape)}
        codes = "int8" if buffer.signed else "uint8"
        return {buffer.name: (codes, shape), scale_role(buffer.name): scales_spec(shape)}


def scales_spec(shape: list[int]) -> Spec:
    """Returns the dtype and shape of the scales of an int8 buffer."""
    return "bfloat16", [(math.prod(shape) + GROUP - 1) // GROUP]


class ClipKind(IntEnum):
    NONE = 0
    GLOBAL_NORM = 1
    NORM = 2
    VALUE = 3


class Clip(NamedTuple):
    """A gradient clip. A clip by norm has its limit in `high`."""

    kind: ClipKind = ClipKind.NONE
    group: int = 0  # the number of its global norm, which is not that of a parameter group
    low: float = 0.0
    high: float = 0.0


NO_CLIP = Clip()


class Stage(IntEnum):
    """The parts of a step.

    Run one by one, only the last writes, except for Muon. Run all at once, Lamb also stores its
    moments while it takes the norms.
    """

    MEASURE = 0  # the gradients' norms
    COUNT = 1  # whether to skip the step, caution's counts, and Adam-mini's block sums
    NORM = 2  # Lamb's norms
    APPLY = 3


class TensorSum(IntEnum):
    """The numbers that a step finds for each tensor."""

    GRAD_SQUARES = 0
    AGREEING = 1
    WEIGHT_SQUARES = 2
    UPDATE_SQUARES = 3
    TRUST_RATIO = 4
    # Sums of squares for `track_norms`, which no stage reads.
    TRACKED_GRADIENT = 5
    TRACKED_WEIGHT = 6
    TRACKED_CHANGE = 7


class Blocks(NamedTuple):
    """A tensor seen as a matrix whose rows or columns, the `lines`, are grouped into blocks.

    The blocks repeat in a pattern: `heads` blocks of `head_width` lines, then `singles` blocks of
    one line. That covers rows, columns, heads and both layouts of a fused QKV weight.
    With `pooled`, all the singles together are one block, which comes last.
    A tensor of `stacks` matrices, [stacks, in, out], has the blocks of columns once for each.
    For a factored second moment, a matrix's `rows` are blocks too, and come before its columns.
    """

    by_column: bool
    lines: int
    head_width: int = 1
    heads: int = 1
    singles: int = 0
    pooled: bool = False
    stacks: int = 1
    rows: int = 0

    @property
    def repeats(self) -> int:
        """How often the pattern occurs in one matrix."""
        return self.lines // (self.heads * self.head_width + self.singles)

    @property
    def number(self) -> int:
        """How many blocks the whole tensor has."""
        singles = 1 if self.pooled else self.repeats * self.singles
        return self.stacks * (self.rows + self.repeats * self.heads + singles)


class Lines(NamedTuple):
    """Those lines of the Blocks that one shard holds."""

    first: int = 0
    number: int = 0
    # For a flat slice: the matrix's width, and the column at which the slice begins.
    width: int = 0
    first_column: int = 0
    # For stacked or factored matrices: the first that is here, and the shard's elements of each.
    first_stack: int = 0
    stack_size: int = 0
    first_row: int = 0  # of the shard, in a factored matrix

    def sliced(self, blocks: Blocks, shard_size: int, elements: range) -> Lines:
        """Returns the lines that a flat slice of the shard touches."""
        is_one_block = blocks.lines == 1 and not self.stack_size
        if is_one_block or not elements:
            return self
        if self.stack_size:
            stack, begin = divmod(elements.start, self.stack_size)
            first_stack = self.first_stack + stack
            return self._replace(width=self.number, first_column=begin, first_stack=first_stack)
        width = self.number if blocks.by_column else shard_size // self.number
        row, column = divmod(elements.start, width)
        if blocks.by_column:
            return Lines(self.first, self.number, width, column)
        end_row = (elements.stop + width - 1) // width
        return Lines(self.first + row, end_row - row, width, column)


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
    in_float32: bool = False  # also on a GPU that has float16
    method: str = "plain"  # or "gram" or "auto"
    # For each of the widths, the number of its weight, if any weight comes twice in a turn.
    weights: tuple[int, ...] = ()
    # cuBLAS rounds differently in another batch, so replicas stay equal only in equal batches.
    # Matrices share one only with those of the same word here, and "alone" ones with none.
    batch: str = "model"
    by_head: bool = False  # each turn of the widths is split on its own, as an attention head

    @property
    def turns_of_weights(self) -> list[list[int]]:
        """For each of the fused weights, which of the widths are its own."""
        numbers = self.weights or range(len(self.widths))
        weights = sorted(set(numbers))
        return [[at for at, number in enumerate(numbers) if number == each] for each in weights]


@dataclass(frozen=True)
class Settings:
    """One parameter's options in a step. request.h explains each field."""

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
    clip: Clip = NO_CLIP
    blocks: Blocks | None = None
    lines: Lines = Lines()  # noqa: RUF009
    matrices: Matrices | None = None

    @cached_property
    def packed(self) -> bytes:
        """The bytes of request.h's struct."""
        unused = [0.0] * (MOST_CONSTANTS - len(self.constants))
        rule = (self.rule, len(self.buffers), *self.constants, *unused)
        storage = (self.weights, self.moments, self.total_size, self.noise_key)
        piece = (self.first_element, self.padding)
        rates = (self.rate_scale, self.weight_decay, self.peak_rate)
        gradient = (self.grad_factor, self.l1, self.l2, self.caution, self.adapt, *self.clip)
        blocks = self.blocks or [0] * len(Blocks._fields)
        fields = (*rule, *storage, *piece, *rates, *gradient, *blocks, *self.lines)
        return struct.pack("2q6d 4q 2q 3d 3d4q2d 8q 7q", *fields)

    @cached_property
    def roles(self) -> tuple[str, ...]:
        """The role in each of the kernels' columns of state, and "" where there is none."""
        roles = ["master", "step"]
        for buffer in self.buffers:
            roles += [buffer.name, scale_role(buffer.name)]
        if self.matrices:
            roles.append("direction")
        return (*roles, *[""] * (STATE_COLUMNS - len(roles)))

    @cached_property
    def block_count(self) -> int:
        """The number of blocks over all shards."""
        return self.blocks.number if self.blocks else 0

    @property
    def real(self) -> str:
        """The dtype of the arithmetic."""
        return "float64" if self.weights is Weights.FLOAT64 else "float32"

    def is_elementwise(self, role: str) -> bool:
        """Returns whether that tensor has the parameter's shape, and so is sharded like it."""
        return role == "master" or any(b.name == role and not b.for_blocks for b in self.buffers)

    def specs(self, shape: list[int]) -> dict[str, Spec]:
        """Returns the state tensors that the kernels expect for a parameter of this shape."""
        specs = {"step": ("int64", [1])}
        _, master_dtype = WEIGHT_DTYPES[self.weights]
        if master_dtype:
            specs["master"] = (master_dtype, shape)
        for buffer in self.buffers:
            if buffer.for_blocks:
                specs[buffer.name] = (self.real, [self.block_count])
            else:
                specs |= self.moments.specs(buffer, shape, self.real)
        return specs


class Update(NamedTuple):
    """One parameter's tensors, as dense local ones."""

    param: Tensor
    grad: Tensor
    state: State
    settings: Settings


class SettingsColumn(tuple[Settings, ...]):
    """The settings of all parameters of a step, packed once for as long as they hold."""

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
    """One step over all tensors.

    What the step adds up meets in one float64 buffer, the sums. It holds whether the step was
    skipped, the gradients' norm, a total for each global clip, each TensorSum for every tensor,
    and the sums of Adam-mini's blocks.
    """

    table: Table
    rate: float
    clips: Sequence[Clip]  # of all parameters, also those of other ranks
    skip_nonfinite: bool = False
    tracks: bool = False  # whether it finds the tracked sums
    device_rate: Tensor | None = None
    found_inf: Tensor | None = None
    loss_scale: Tensor | None = None
    # Adds up the sums of all ranks after a stage.
    exchange: Callable[[Batch, Stage, Tensor], None] | None = None

    SKIPPED = 0
    GRAD_NORM = 1
    CLIP_TOTALS = 2

    def __post_init__(self) -> None:
        # How many global norms there are. The number 0 stands for none.
        self.clip_groups = 1 + max([clip.group for clip in self.clips], default=0)

    @property
    def measure(self) -> bool:
        """Whether the step takes the gradients' norms."""
        by_norm = (ClipKind.GLOBAL_NORM, ClipKind.NORM)
        has_clip_by_norm = any(clip.kind in by_norm for clip in self.clips)
        return has_clip_by_norm or self.skip_nonfinite or self.tracks

    @cached_property
    def updates(self) -> list[Update]:
        """The table, row by row."""
        empty = [None] * len(self.table.settings)
        columns = [column or empty for column in self.table.columns]
        updates = []
        for settings, param, grad, *tensors in zip(self.table.settings, *columns):
            state = {role: t for role, t in zip(settings.roles, tensors) if t is not None}
            updates.append(Update(param, grad, state, settings))
        return updates

    def index_of(self, kind: int, tensor: int = 0) -> int:
        """Returns where the sums hold that TensorSum of that tensor."""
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
        self.index = index  # of the update, or -1
        self.reason = reason
