"""The three things that make an optimizer: its rules, its router and its options.

A Rule is one set of equations. A Router gives each parameter one of the optimizer's rules. An
Algorithm names them both, with the options that the optimizer takes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol

from paddle import Tensor

from ..common import checks
from ..common.request import Blocks, Buffer, Matrices, State

Group = Mapping[str, Any]  # a group's checked options, with the optimizer's as defaults
Constants = tuple[float, ...]
Spread = Callable[[Tensor], Tensor]  # from a number for each block to one for each element

# For the rules that have a momentum.
CAUTION = {"caution": checks.flag}
# For the rules whose weight decay is decoupled from the gradient.
DECAY_CORRECTION = {
    "corrected_weight_decay": checks.flag,
    "max_learning_rate": checks.positive_or_none,
}


class Named(Protocol):
    """A parameter with its names."""

    param: Tensor
    name: str  # Paddle's generated one, such as linear_0.w_0
    structured_name: str | None  # the model's, such as encoder.fc.weight

    @property
    def label(self) -> str: ...


class Scalars(NamedTuple):
    """The numbers in a rule's equations, for one parameter in one step."""

    constants: Constants
    step: int  # t, counted from 1
    rate: float  # η, with the parameter's own factors


class Rule:
    """Turns a gradient g into a direction r. It has no state of its own.

    Its twin in custom_ops/core/rules/ has the same equations. What all rules share is the step's
    work: u = r + λw, and w ← w − ηu.
    """

    number: ClassVar[int]  # in custom_ops/core/rules.h
    declared: ClassVar[tuple[Buffer, ...]] = ()  # up to three, in the twin's order
    # Stock Paddle keeps βᵗ⁺¹ in place of t. For each such entry, which of the constants β is.
    powers: ClassVar[Mapping[str, int]] = {}
    # The buffers that stock Paddle saves, as zeros, even if its options leave them unused.
    saved_when_unused: ClassVar[tuple[str, ...]] = ()
    # The buffer whose new signs caution compares with g's. Without one, it compares those of r.
    caution_buffer: ClassVar[str | None] = None
    applies_rate: ClassVar[bool] = False  # whether r already has the factor η

    def buffers(self, group: Group) -> tuple[Buffer, ...]:
        """Returns those of the declared buffers that these options need."""
        return self.declared

    def constants(self, group: Group) -> Constants:
        """Returns the options that the equations use, in the twin's order."""
        return ()

    def update(self, g: Tensor, state: State, scalars: Scalars) -> tuple[State, Tensor]:
        """Returns the new values of the buffers that have one for each element, and r."""
        raise NotImplementedError


class WithBlocks:
    """The part of a rule that keeps some buffers for blocks of elements."""

    def advance_blocks(self, mean_g_squared: Tensor, state: State, scalars: Scalars) -> State:
        """Returns the new values of those buffers."""
        raise NotImplementedError

    def factor(self, state: State, scalars: Scalars, spread: Spread) -> Tensor:
        """Returns each element's factor on the direction, from those new values."""
        raise NotImplementedError


class WithTrustRatio:
    """The part of a rule that scales each tensor's update by the norms of w and u."""

    def trust_ratio(self, weight_norm: Tensor, update_norm: Tensor, scalars: Scalars) -> Tensor:
        raise NotImplementedError


class WithMatrices:
    """The part of a rule whose direction is orthogonalized before it is applied."""

    def matrices(self, layout: Matrices, group: Group) -> Matrices:
        """Returns the layout together with the group's options for the iteration."""
        raise NotImplementedError


class Route(NamedTuple):
    """The rule that steps one parameter, and how that rule divides it."""

    rule: Rule
    blocks: Blocks | None = None
    matrices: Matrices | None = None


@dataclass
class Router:
    """Gives each parameter its Route. This one gives all of them the first rule.

    The fields after `rules` are pickled with the optimizer, so they hold plain values.
    """

    rules: tuple[Rule, ...]
    # By generated name, the routes of an earlier release. checkpoint/legacy/routes.py enters them.
    kept: dict[str, Any] = field(default_factory=dict)

    def route(self, named: Named, shape: list[int]) -> Route:
        """Returns the parameter's route. `shape` spans all shards."""
        return Route(self.rules[0])

    def meet(self, params: Sequence[Tensor]) -> None:
        """Learns what it can of parameters that the optimizer has just been given."""

    def as_data(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)[1:]}


class Terms(NamedTuple):
    """The options that a user's function may set for each parameter."""

    weight_decay: float = 0.0  # λ
    rate_ratio: float | Tensor = 1.0
    adapt: bool = False  # whether it gets a trust ratio
    grad_scale: float = 1.0


@dataclass(frozen=True)
class Algorithm:
    """What one optimizer class is made of."""

    name: str  # of the class, and in checkpoints
    rules: tuple[Rule, ...]
    options: Mapping[str, checks.Check]  # which a group may override
    terms: Callable[[Named, Group], Terms] = lambda named, group: Terms()
    check_together: Callable[[Group], object] = lambda group: None
    router_class: type[Router] = Router
    also_loads: tuple[str, ...] = ()  # the other algorithms whose state it can take over
    decay_option: str = "weight_decay"
    decay_function: str | None = None  # the option that exempts parameters from decay
    buffers_depend_on: str = ""  # for the message when a checkpoint has other buffers

    def new_router(self, **values: Any) -> Router:
        return self.router_class(self.rules, **values)

    @cached_property
    def declared(self) -> tuple[Buffer, ...]:
        """The buffers of all its rules. Of two with one name, the first rule's counts."""
        by_name: dict[str, Buffer] = {}
        for rule in self.rules:
            for buffer in rule.declared:
                by_name.setdefault(buffer.name, buffer)
        return tuple(by_name.values())

    @cached_property
    def powers(self) -> tuple[str, ...]:
        """The names of stock Paddle's entries in place of the step count."""
        return tuple({name: None for rule in self.rules for name in rule.powers})

    @cached_property
    def saved_when_unused(self) -> tuple[str, ...]:
        return tuple(name for rule in self.rules for name in rule.saved_when_unused)

    @cached_property
    def gapless(self) -> tuple[str, ...]:
        return tuple(buffer.name for buffer in self.declared if buffer.gapless)

    def has(self, part: type) -> bool:
        """Returns whether any of its rules has that part, such as WithTrustRatio."""
        return any(isinstance(rule, part) for rule in self.rules)
