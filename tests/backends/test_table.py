"""The table of cases on every backend and instruction set."""

import cases
import pytest
from helpers import Runner

import paddle_opt_ext
from paddle_opt_ext import _kernels

table = pytest.mark.parametrize(("case", "rule"), cases.TABLE, ids=cases.IDS)


@table
@pytest.mark.parametrize(
    "backend", ["native", "composite", pytest.param("op", marks=pytest.mark.op)]
)
def test_matches_the_reference(case, rule, backend, device):
    cases.check(case, rule, Runner(case, rule, backend=backend))


@table
@pytest.mark.parametrize("instruction_set", _kernels.instruction_sets()[:-1])
def test_other_instruction_sets_match_the_reference(case, rule, instruction_set):
    _kernels.instruction_set(instruction_set)
    cases.check(case, rule, Runner(case, rule, backend="native"))


@pytest.mark.parametrize("rule", cases.RULES)
@pytest.mark.parametrize("moment_format", ["float32", "int8"])
@pytest.mark.parametrize("caution", [False, True])
def test_thread_count_changes_no_bit(rule, moment_format, caution):
    tensors = (*cases.PARTITIONS, cases.Tensor((300, 700), "row", "bfloat16"), *cases.edges())
    options = cases.Options(
        clip=("global", 1.0), caution=caution, moment_format=moment_format, master_format="split24"
    )
    case, results = cases.Case("threads", tensors, options), []
    for threads in (1, 2, 7):
        paddle_opt_ext.set_num_threads(threads)
        results.append(cases.run(case, Runner(case, rule)))
    cases.assert_same_bits(results[0], results[1])
    cases.assert_same_bits(results[0], results[2])


@pytest.mark.parametrize("case", cases.WITHOUT_REDUCTIONS, ids=lambda case: case.name)
def test_instruction_sets_agree_bit_for_bit_without_reductions(case):
    results = []
    for instruction_set in _kernels.instruction_sets():
        _kernels.instruction_set(instruction_set)
        results.append(cases.run(case, Runner(case, "adamw")))
    for result in results:
        cases.assert_same_bits(results[0], result)


@pytest.mark.parametrize("rule", cases.RULES)
def test_the_table_catches_a_slightly_wrong_rate(rule):
    case = cases.CASES[0]
    runner = Runner(case, rule)
    runner.optimizer.set_lr(case.options.learning_rate * 1.0001)
    with pytest.raises(AssertionError, match="weight change"):
        cases.check(case, rule, runner)
