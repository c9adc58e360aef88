"""Adam's bias corrections, for which stock Paddle keeps powers of β and we keep a step count.

After t steps a moment is 1 − βᵗ times the mean that it stands for. Stock carries that factor along.
We compute it from t, so a moment that is resumed under another β has to be rescaled.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..common.errors import Unsupported
from ..common.request import Settings
from ..rules import rule_numbered

Betas = dict[str, float]  # by the names beta1 and beta2

_LONG_AGO = 1_000_000  # steps, when the powers have underflowed and so both corrections are 1
_SAME = 1e-3  # by how much a correction that is read from a float32 power may be off


class Power(NamedTuple):
    """The βᵗ⁺¹ in a checkpoint's entry, and this optimizer's β."""

    key: str
    value: np.floating
    beta: float

    def saved_beta(self, steps: int) -> float:
        """Returns the β that gives this power in that many steps."""
        beta = float(self.value) ** (1 / (steps + 1))
        is_another = steps and beta < 1 and abs(rescaling(beta, self.beta, steps) - 1) > _SAME
        return beta if is_another else self.beta

    def check_is_after(self, steps: int) -> None:
        """Raises unless this optimizer would have the same bias correction after those steps."""
        dtype = self.value.dtype.name
        expected = np.frombuffer(power_after(steps, self.beta, dtype), dtype).item()
        # Stock's is a long product in float32. What counts is the correction, 1 − βᵗ.
        if abs(float(self.value) - expected) > 1e-4 * (1 - expected) + 2e-7:
            raise Unsupported(
                f"what was loaded for {self.key!r} is no power of this optimizer's beta"
            )


def betas_of(settings: Settings) -> Betas:
    """Returns the betas of a parameter's bias corrections, if its rule has any."""
    powers = rule_numbered(settings.rule).powers
    return {role.removesuffix("_pow_acc"): settings.constants[at] for role, at in powers.items()}


@functools.lru_cache(maxsize=64)  # most parameters have taken the same number of steps
def power_after(steps: int, beta: float, dtype: str) -> bytes:
    """Returns βᵗ⁺¹ as Paddle would have it, in the bytes of that dtype."""
    rounded = float(np.dtype(dtype).type(beta))
    return np.array(rounded ** (steps + 1), dtype).tobytes()


def count_from(powers: Sequence[Power]) -> int:
    """Returns the step count that one parameter's powers give."""
    candidates = []
    for key, value, beta in powers:
        if not 0 <= value <= 1:
            raise Unsupported(
                f"checkpoint entry {key!r}: expected a power of beta, from 0 to 1, found {value}"
            )
        limits = np.finfo(value.dtype)
        if value >= limits.tiny and beta:
            # Paddle multiplies by β as rounded to the tensor's dtype, which matters in a long run.
            rounded = min(float(value.dtype.type(beta)), 1 - float(limits.epsneg))
            steps = max(0, round(math.log(value, rounded)) - 1)
            candidates.append((abs(math.log(value, beta) - (steps + 1)), steps))
    # Only a β that is unchanged has the saved number as a whole power.
    return min(candidates, default=(0, _LONG_AGO))[1]


def rescaling(saved_beta: float, beta: float, steps: int) -> float:
    """Returns the factor with which a moment stands for the same mean under another β."""
    return (1 - beta**steps) / (1 - saved_beta**steps)
