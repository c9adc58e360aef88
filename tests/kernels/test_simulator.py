"""The CUDA kernels and their launch planning on the simulator, under ASan and UBSan."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import averaging
import build
import cases
import driver
import numpy as np
import pytest


@pytest.fixture
def simulator():
    return driver.Simulator(build.library("address"))


both_orders = pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reverse"])


def named(name):
    return next(case for case in cases.CASES if case.name == name)


@pytest.mark.parametrize(("case", "rule"), cases.TABLE, ids=cases.IDS)
@both_orders
def test_matches_the_reference(case, rule, reverse, simulator):
    simulator.controls.simulator_reverse(reverse)
    cases.check(case, rule, driver.Runner(case, rule, simulator), steps=2)


@pytest.mark.parametrize(
    ("case", "rule"), cases.SLICED, ids=lambda each: getattr(each, "name", each)
)
def test_flat_slices_match_the_reference(case, rule, simulator):
    cases.check(case, rule, driver.SlicedRunner(case, rule, simulator), steps=2)


@pytest.mark.parametrize(
    ("case", "rule"),
    [(case, rule) for case, rule in cases.TRACKED if rule == "adamw" or "split24" in case.name],
    ids=lambda each: getattr(each, "name", each),
)
def test_tracked_norms_are_numpys(case, rule, simulator):
    cases.check_norms(case, lambda: driver.Runner(case, rule, simulator))


def test_a_skipped_step_tracks_the_weights_and_no_change(simulator):
    case = named("sizes")
    runner, grads = driver.Runner(case, "adamw", simulator), cases.gradients(case, 0)
    runner.batch.found_inf = simulator.put(np.array([True]))
    pairs = zip(grads, cases.initial_weights(case))
    expected = [(np.linalg.norm(grad), 0, np.linalg.norm(weight)) for grad, weight in pairs]
    np.testing.assert_allclose(runner.tracked_step(grads), expected, rtol=2e-6)


@pytest.mark.parametrize("case", cases.WITHOUT_REDUCTIONS, ids=lambda case: case.name)
def test_agrees_with_the_cpu_bit_for_bit_without_reductions(case, simulator):
    """So rounding noise does not depend on the shape of the launch."""
    host = driver.Host(build.library("address"))
    results = [cases.run(case, driver.Runner(case, "adamw", each)) for each in (simulator, host)]
    cases.assert_same_bits(*results)


@pytest.mark.parametrize("rule", cases.RULES)
def test_a_captured_graph_replays(rule, simulator):
    driver.check_graph_replay(simulator, rule)


@pytest.mark.parametrize("rule", cases.RULES)
@pytest.mark.parametrize("options", [{}, cases.EVERYTHING], ids=["plain", "everything"])
def test_stages_run_apart_give_the_same_bits(options, rule, simulator):
    """Also for weights so large that Lamb's norms take a second round."""
    tensors = cases.model() + cases.model(weight_scale=1e20)
    case = cases.Case("stages", tensors, cases.Options(**options))
    whole, staged = driver.Runner(case, rule, simulator), driver.Runner(case, rule, simulator)
    whole.step(cases.gradients(case, 0))
    staged.set_gradients(cases.gradients(case, 0))
    before = staged.read()
    for stage in range(4):
        cases.assert_same_bits(before, staged.read())  # only the last stage writes
        staged.workspace = None  # only the sums may carry over
        staged.launch(stage, stage)
    cases.assert_same_bits(whole.read(), staged.read())


def counts_of(simulator, work):
    counters = simulator.controls.simulator_launches, simulator.controls.simulator_uploads
    before = [count() for count in counters]
    work()
    return [count() - start for count, start in zip(counters, before)]


@pytest.mark.parametrize("rule", cases.RULES)
def test_launches_grow_with_the_formats_and_not_with_the_tensors(rule, simulator):
    pair = tuple(cases.Tensor((3, 5), "row", dtype) for dtype in ("float32", "bfloat16"))

    def launches(tensors):
        case = cases.Case("launches", tensors, cases.Options(clip=("global", 1.0)))
        return counts_of(simulator, driver.Runner(case, rule, simulator).launch)[0]

    assert launches(pair[:1]) < launches(pair) == launches(pair * 20) < 2 * launches(pair[:1])


@pytest.mark.parametrize(("version", "uploads"), [(12040, 2), (12000, 13)])
def test_the_table_goes_up_once_in_parcels_as_large_as_the_driver_takes(
    version, uploads, simulator
):
    simulator.controls.simulator_driver(version)
    case = named("many-tensors")
    whole, staged = (driver.Runner(case, "lamb", simulator) for _ in range(2))
    for runner in (whole, staged):
        runner.set_gradients(cases.gradients(case, 0))

    def in_stages():
        for stage in range(4):
            staged.launch(stage, stage, has_table=stage > 0)

    assert counts_of(simulator, whole.launch)[1] == counts_of(simulator, in_stages)[1] == uploads
    cases.assert_same_bits(whole.read(), staged.read())


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32"])
@pytest.mark.parametrize("offsets", [(0, 0), (1, 0), (0, 1), (2, 2), (8, 8)])
def test_a_misaligned_wide_access_fails_as_on_a_gpu(dtype, offsets, simulator):
    arrays = np.arange(1, 9, dtype=dtype), np.zeros(8, dtype)
    source, target = map(simulator.put, arrays, offsets)
    move = simulator.controls.simulator_move_pack
    move.restype = ctypes.c_char_p
    verdict = move(source.itemsize, source.ctypes, target.ctypes)
    aligned = offsets in ((0, 0), (8, 8))
    assert verdict == (b"no error" if aligned else b"misaligned address")
    assert target.tolist() == arrays[not aligned].tolist()


def test_a_kernel_that_does_not_load_stops_the_step_before_it_writes(simulator):
    case = named("dtype-pairs")
    runner = driver.Runner(case, "lamb", simulator)
    before = runner.read()
    simulator.controls.simulator_fail_loads(driver.OUT_OF_MEMORY, 12)
    # Loaded kernels are remembered for each thread.
    with ThreadPoolExecutor(1) as fresh, pytest.raises(RuntimeError, match="load a kernel: out of"):
        fresh.submit(runner.step, cases.gradients(case, 0)).result()
    cases.assert_same_bits(before, runner.read())


@pytest.mark.parametrize("rule", cases.RULES)
@pytest.mark.parametrize("poison", [np.inf, np.nan])
def test_a_nonfinite_gradient_skips_on_the_device(rule, poison, simulator):
    case = named("caution")
    runner = driver.Runner(case, rule, simulator)
    runner.batch.skip_nonfinite = True
    before, grads = runner.read(), cases.gradients(case, 0)
    grads[-1][-1] = poison
    runner.step(grads)
    cases.assert_same_bits(before, runner.read())
    assert runner.sums[0] == 1


def test_a_launch_error_is_raised(simulator):
    simulator.controls.simulator_fail(True)
    with pytest.raises(RuntimeError, match="failed to launch a kernel"):
        driver.Runner(named("betas"), "adamw", simulator).launch()


@pytest.mark.parametrize(
    ("where", "accepted"),
    [((driver.PINNED, 0), True), ((driver.CPU, 0), False), ((driver.CUDA, 1), False)],
)
def test_state_must_be_on_the_device_or_pinned(where, accepted, simulator):
    case = named("betas")
    runner, describe = driver.Runner(case, "adamw", simulator), simulator.describe
    moved = runner.batch.updates[-1].state["moment2"]
    simulator.describe = lambda b: (*describe(b)[:4], *where) if b is moved else describe(b)
    if accepted:
        cases.check(case, "adamw", runner)
    else:
        with pytest.raises(ValueError, match="moment2 is on another device"):
            runner.launch()


@both_orders
def test_averages_of_every_format_have_numpys_bits(reverse, simulator):
    simulator.controls.simulator_reverse(reverse)
    averaging.check(simulator)


def test_one_launch_averages_72_tensors_of_any_formats(simulator):
    rows = [row for row in averaging.rows() if row.tensor.shape == (5, 9)]
    buffers = averaging.put(simulator, (rows * 72)[:144])
    assert sum(counts_of(simulator, lambda: averaging.run(simulator, *buffers))) == 2


def test_an_average_on_the_host_is_refused_beside_the_devices(simulator):
    rows = averaging.rows()[:3]
    buffers, describe = averaging.put(simulator, rows), simulator.describe
    moved = buffers[0][-1]
    simulator.describe = lambda b: (*describe(b)[:4], driver.CPU, 0) if b is moved else describe(b)
    with pytest.raises(ValueError, match="average is on another device"):
        averaging.run(simulator, *buffers)
    for row, average in zip(rows, buffers[0]):
        np.testing.assert_array_equal(average, row.average)
