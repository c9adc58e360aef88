"""What a rule declares."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Protocol

from paddle import Tensor
from paddle.regularizer import WeightDecayRegularizer

from .. import checks
from ..request import Blocks, Buffer, Matrices, State

Group = Mapping[str, Any]  # a group's checked options, with the optimizer's as defaults
Constants = tuple[float, ...]

# Of the rules whose weight decay is decoupled from the gradient.
DECAY_CORRECTION = {"corrected_weight_decay": checks.flag, "max_learning_rate": checks.peak}


class Named(Protocol):
    param: Tensor
    name: str  # Paddle's generated one, such as linear_0.w_0
    structured_name: str | None  # the model's, such as encoder.fc.weight

    @property
    def label(self) -> str: ...


class Terms(NamedTuple):
    """The terms of one parameter's update that all rules share. See custom_ops/core/rules.h."""

    weight_decay: float = 0.0
    rate_ratio: float | Tensor = 1.0
    adapt: bool = False
    grad_scale: float = 1.0


class Rule:
    """The equations are static, since the composite backend finds them by number."""

    name: ClassVar[str]  # in checkpoints
    also_loads: ClassVar[list[str]] = []  # the other rules whose state it can take over
    number: ClassVar[int]  # in custom_ops/core/rules.h
    declared: ClassVar[tuple[Buffer, ...]]  # in that header's order; the first is the momentum
    options: ClassVar[Mapping[str, checks.Check]]  # which a group may override
    decay_option: ClassVar[str] = "weight_decay"
    decay_function: ClassVar[str | None] = None  # the option that exempts parameters from decay
    has_trust_ratio: ClassVar[bool] = False
    has_matrices: ClassVar[bool] = False  # which are orthogonalized between two passes
    # Stock Paddle keeps βᵗ⁺¹ in place of t. For each such entry, which of the constants β is.
    powers: ClassVar[Mapping[str, int]] = {}

    # By generated name, the fields of the Blocks that were taken from an old checkpoint.
    # It stays empty unless the rule guesses.
    kept: dict[str, tuple | None] = {}  # noqa: RUF012

    def for_parameter(self, named: Named, shape: list[int]) -> tuple[Rule, Blocks | None]:
        """The rule that steps this parameter, and its blocks. `shape` spans all shards."""
        return self, None

    def is_guess(self, named: Named) -> bool:
        """Whether its blocks are the rule's choice, which gives way to an old checkpoint's."""
        return False

    def matrices(self, group: Group) -> Matrices | None:
        return None

    def buffers(self, group: Group) -> tuple[Buffer, ...]:
        return self.declared

    def constants(self, group: Group) -> Constants:
        raise NotImplementedError

    def terms(self, named: Named, group: Group) -> Terms:
        return Terms()

    def regularizer(self, group: Group) -> WeightDecayRegularizer | None:
        """For the parameters that have none of their own."""
        decay = group[self.decay_option]
        return decay if isinstance(decay, WeightDecayRegularizer) else None

    @staticmethod
    def advance(g: Tensor, state: State, constants: Constants) -> State:
        """The new values of the buffers that have one for each element."""
        raise NotImplementedError

    @staticmethod
    def direction(g: Tensor, state: State, constants: Constants, t: int) -> Tensor:
        """From the new state."""
        raise NotImplementedError

    @staticmethod
    def advance_blocks(
        mean_g_squared: Tensor, state: State, constants: Constants, t: int
    ) -> tuple[State, Tensor]:
        """For a rule with blocks: their new buffers, and each one's factor on the direction."""
        raise NotImplementedError

    @staticmethod
    def trust_ratio(weight_norm: float, update_norm: float, constants: Constants) -> float:
        raise NotImplementedError
