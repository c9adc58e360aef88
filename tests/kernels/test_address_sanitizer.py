"""The CPU kernels under ASan and UBSan."""

import averaging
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


@pytest.mark.parametrize(
    ("case", "rule"), cases.SLICED, ids=lambda each: getattr(each, "name", each)
)
def test_flat_slices_match_the_reference(case, rule):
    cases.check(case, rule, driver.SlicedRunner(case, rule, HOST))


@pytest.mark.parametrize("instruction_set", HOST.kernels.instruction_sets())
def test_averages_of_every_format_have_numpys_bits(instruction_set):
    HOST.kernels.instruction_set(instruction_set)
    HOST.kernels.threads(3)
    averaging.check(HOST)
