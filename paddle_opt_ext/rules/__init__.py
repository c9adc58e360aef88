"""The update rules: what each keeps, what it takes, and its equations in Paddle ops."""

from collections.abc import Mapping

from ..request import Settings
from .adam import Adam
from .adam_mini import AdamMini
from .lamb import Lamb
from .momentum import Momentum
from .muon import Muon

# For each number in custom_ops/core/rules.h, the class with the same equations.
BY_NUMBER = {rule.number: rule for rule in (Adam, AdamMini, Lamb, Momentum, Muon)}


def powers_of(settings: Settings) -> Mapping[str, int]:
    """The Rule.powers of the rule that steps that parameter."""
    return {} if settings.matrices else BY_NUMBER[settings.rule].powers
