"""The owners and waves of Muon's cut matrices, for more ranks than a test can start."""

import math
import runpy
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_opt_ext.backends.orthogonal import flops_of
from paddle_opt_ext.common.request import Matrices
from paddle_opt_ext.distributed.owners import CutMatrix, Span, schedule
from paddle_opt_ext.step.waves import WAVE

WORKLOADS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/workloads.py"))


def flops_by_rank(parameters, plan, chosen):
    flops = Counter()
    for index in chosen:
        for matrix, owner in zip(parameters[index], plan.owners[index]):
            flops[owner] += matrix.flops
    return flops


@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize("method", ["plain", "auto"])
def test_tensor_parallel_ranks_have_equal_work_on_llama_1b(ranks, method):
    parameters = []
    for name, shape in WORKLOADS["llama_1b"]().items():
        if "proj" in name:
            layout = Matrices((1, *shape), coefficients=((1, 1, 1),) * 5, method=method)
            spans = tuple(Span(rank, 0, math.prod(shape) // ranks) for rank in range(ranks))
            parameters.append((CutMatrix(spans, flops_of(layout)),))
    plan = schedule(tuple(parameters), WAVE)
    flops = flops_by_rank(parameters, plan, range(len(parameters)))
    mean = sum(flops.values()) / ranks
    assert max(flops.values()) <= 1.15 * mean
    # Ranks meet in every wave, so each wave takes as long as its busiest rank.
    busiest = [max(flops_by_rank(parameters, plan, wave).values()) for wave in plan.waves]
    assert sum(busiest) <= 1.15 * mean


SIZES = st.dictionaries(st.integers(0, 4), st.integers(1, 50), min_size=1)
MATRIX = st.builds(
    lambda sizes, flops: CutMatrix(tuple(Span(r, 0, size) for r, size in sizes.items()), flops),
    SIZES,
    st.integers(1, 1000),
)


@settings(max_examples=40)
@given(st.lists(st.lists(MATRIX, min_size=1, max_size=3).map(tuple), max_size=12))
def test_each_matrix_has_a_holder_as_its_owner_and_no_wave_is_too_large(parameters):
    plan = schedule(tuple(parameters), 100)
    assert sorted(index for wave in plan.waves for index in wave) == list(range(len(parameters)))
    for wave in plan.waves:
        elements = Counter()
        for index in wave:
            for matrix, owner in zip(parameters[index], plan.owners[index]):
                assert owner in {span.rank for span in matrix.spans}
                elements["owned", owner] += matrix.size
                elements.update({("held", span.rank): span.size for span in matrix.spans})
        largest = max(sum(matrix.size for matrix in parameters[index]) for index in wave)
        assert max(elements.values()) <= max(100, largest)
