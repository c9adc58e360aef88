"""The update rules: what each keeps, which options it takes, and its equations in Paddle ops."""

from .adam import ADAM, ADAMW
from .adam_mini import ADAM_MINI
from .base import Rule
from .lamb import LAMB
from .lion import LION
from .momentum import MOMENTUM
from .muon import MUON
from .rmsprop import RMSPROP
from .sgd import PLAIN_SGD

_ALL = (ADAM, ADAMW, ADAM_MINI, LAMB, LION, MOMENTUM, MUON, PLAIN_SGD, RMSPROP)
ALGORITHMS = {each.name: each for each in _ALL}


def rule_numbered(number: int) -> Rule:
    """Returns a rule with the equations that have this number in custom_ops/core/rules.h."""
    return _BY_NUMBER[number]


# Of several rules with one number, which differ only in their options, the first is taken.
_BY_NUMBER = {rule.number: rule for each in reversed(_ALL) for rule in each.rules}
