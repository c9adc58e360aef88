"""The CPU kernels under ASan and UBSan."""

import build
import cases
import driver
import pytest

HOST = driver.Host(build.library("address"))


@pytest.mark.parametrize(("case", "rule"), cases.TABLE, ids=cases.IDS)
@pytest.mark.parametrize("instruction_set", HOST.kernels.instruction_sets())
def test_matches_the_reference(case, rule, instruction_set):
    HOST.kernels.instruction_set(instruction_set)
    HOST.kernels.threads(3)
    cases.check(case, rule, driver.Runner(case, rule, HOST))
