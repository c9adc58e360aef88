"""Random programs give the same weights and checkpoint keys under install() as without it."""

import numpy as np
import pytest
from programs import Program

from paddle_opt_ext import install
from paddle_opt_ext.optimizers.base import core_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def compare(seed):
    """Returns whether any of the program's optimizers was still ours at its end."""
    expected = Program(seed).run()
    program = Program(seed)
    with install():
        found = program.run()
    where = f"seed {seed}: {program.log}"
    assert [label for label, _ in found] == [label for label, _ in expected], where
    for (label, value), (_, wanted) in zip(found, expected):
        if label == "keys":
            assert value == wanted, where
        else:
            np.testing.assert_allclose(value, wanted, rtol=1e-5, atol=1e-5, err_msg=where)
    return any(core_of(optimizer) for optimizer in program.optimizers)


@pytest.mark.parametrize(
    "seeds",
    [
        range(40),
        pytest.param(range(10), marks=pytest.mark.device),
        *(pytest.param(range(n, n + 490), marks=pytest.mark.slow) for n in range(40, 2000, 490)),
    ],
    ids=str,
)
def test_random_programs_end_as_with_stock(seeds):
    stayed_ours = [compare(seed) for seed in seeds]
    assert sum(stayed_ours) > 0.4 * len(seeds)  # or it would compare stock with itself
