"""The update rules: what each keeps, what it takes, and its equations in Paddle ops."""

from .adam import Adam
from .adam_mini import AdamMini
from .lamb import Lamb
from .momentum import Momentum

# For each number in custom_ops/core/rules.h, the class with the same equations.
BY_NUMBER = {rule.number: rule for rule in (Adam, AdamMini, Lamb, Momentum)}
