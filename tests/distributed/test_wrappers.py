"""Paddle's real wrappers on ranks of the simulated device, against one process on the CPU.

DistTensors do not reshard on that device, so their ranks are on the CPU, over gloo.
"""

import functools
import importlib
import pickle
from pathlib import Path

import numpy as np
import paddle
import pytest
import ranks
import second_device
from helpers import needs_paddle, state_bytes
from suites import TOPOLOGIES, runs_of

HERE = Path(__file__).parent

pytestmark = [pytest.mark.ranks, needs_paddle(3, 3), pytest.mark.timeout(900)]
RUNS = {f"{t}-{'-'.join(run[:3])}": (t, *run) for t in TOPOLOGIES for run in runs_of(t)}
FAULTS = [(name, *fault) for name, topology in TOPOLOGIES.items() for fault in topology.faults]


def runs(wanted=lambda *run: True):
    chosen = {name: run for name, run in RUNS.items() if wanted(*run)}
    names = ("topology", "setup", "rule", "variant", "forms")
    return pytest.mark.parametrize(names, [*map(with_its_topology, chosen.values())], ids=chosen)


def with_its_topology(values):
    """One worker takes all the tests that read one start of the ranks."""
    return pytest.param(*values, marks=pytest.mark.xdist_group(values[0]))


def selected_runs(session):
    """Returns the names of the runs and faults that the tests read, so that `-k` saves time."""
    names = set()
    for item in session.items:
        given = item.callspec.params if item.path == Path(__file__) else {}
        if "rule" in given:
            names.add("{setup}-{rule}-{variant}".format(**given))
        elif "fault" in given:
            names.add("{fault}-{setup}".format(**given))
    return names


@pytest.fixture(scope="module")
def results(tmp_path_factory, request):
    """Returns a run's folder and each rank's result. Starting the ranks takes most of the time."""

    @functools.cache
    def launch(topology, phase):
        root = launch(topology, "first") if phase != "first" else tmp_path_factory.mktemp(topology)
        (root / "selected").write_text("\n".join(selected_runs(request.session)))
        with open(root / phase, "w") as log:
            options = {
                "ranks": TOPOLOGIES[topology].ranks,
                "timeout": 800,
                "stdout": log,
                "stderr": log,
            }
            start = second_device.launch if TOPOLOGIES[topology].on_device else ranks.launch
            start(HERE / "run_setups.py", topology, root, phase, cwd=root, **options)
        return root

    def read(topology, phase, *names):
        root = launch(topology, phase)
        files = [root / "-".join(names) / f"{phase}{n}" for n in range(TOPOLOGIES[topology].ranks)]
        found = [pickle.loads(file.read_bytes()) for file in files if file.exists()]
        errors = [each for each in found if isinstance(each, str)]
        if errors or len(found) < len(files):
            pytest.fail([*errors, (root / phase).read_text()[-3000:]][0], pytrace=False)
        return files[0].parent, found

    return read


def one_process(setup, rule, variant, weights=None):
    setups, model = map(importlib.import_module, ("setups", "model"))
    alone = setups.Tied if getattr(setups, setup).tied else setups.Setup
    return alone(rule, model.VARIANTS[variant], weights), model


def joined(parts):
    """The whole model from each rank's weights. Replicas must be identical."""
    axes = {"embed.weight": 0, "q_proj.weight": 1, "up.weight": 1, "down.weight": 0}
    weights = {}
    for key in {key for part in parts for key in part}:
        copies = list({part[key].tobytes(): part[key] for part in parts if key in part}.values())
        is_cut = len(copies) > 1 and copies[0].size < SIZES[key]
        weights[key] = np.concatenate(copies, axes.get(key, 0)) if is_cut else copies[0]
        assert len(copies) == 1 + is_cut, f"the copies of {key} differ"
    return weights


class Sizes(dict):
    def __missing__(self, key):
        model = importlib.import_module("model")
        self.update({k: int(p.size) for k, p in model.named(model.Model()).items()})
        return self.get(key)


SIZES = Sizes()


def is_half(variant):
    return importlib.import_module("model").VARIANTS[variant].dtype != "float32"


def assert_close(found, expected, variant):
    """A bfloat16 weight may land on the next value, and int8's groups follow the shards."""
    atol = 2**-7 if is_half(variant) else 1e-5
    atol = {"float16": 2**-10, "compact": 0.02}.get(variant, atol)
    assert found.keys() == expected.keys()
    for key in expected:
        np.testing.assert_allclose(found[key], expected[key], rtol=0, atol=atol, err_msg=key)
        assert np.abs(found[key] - expected[key]).mean() <= atol / 10, key


@runs()
def test_matches_one_process(topology, setup, rule, variant, forms, results):
    _, parts = results(topology, "first", setup, rule, variant)
    (alone, model), norms = one_process(setup, rule, variant), []
    for step in range(model.STEPS):
        alone.step(step)
        norms.append(rule != "stock" and alone.inner.last_step.grad_norm)
    assert_close(joined([part["weights"] for part in parts]), alone.weights(), variant)
    rtol = 0.02 if is_half(variant) else 1e-5
    for part in parts:
        assert part["norms"] == pytest.approx(norms, rel=rtol)


def can_track(topology, setup, rule, variant, forms):
    return rule != "stock" and setup not in ("V1Fusion", "Stage2Offload")


@runs(can_track)
def test_each_rank_has_the_norms_of_one_process(topology, setup, rule, variant, forms, results):
    """Of the whole parameters, and of all that its model has, whichever parts it updates."""
    _, parts = results(topology, "first", setup, rule, variant)
    alone, model = one_process(setup, rule, variant)
    expected = [alone.step_and_track(step) for step in range(model.STEPS)]
    rtol = 0.02 if is_half(variant) else 1e-4
    for part in parts:
        for step in (0, -1):
            assert part["tracked"][step].keys() == part["weights"].keys()
            for key, norms in part["tracked"][step].items():
                np.testing.assert_allclose(norms, expected[step][key], rtol, err_msg=key)


def is_ours(topology, setup, rule, variant, forms):
    return rule != "stock"


@runs(is_ours)
def test_each_rank_plans_its_state_to_the_byte(topology, setup, rule, variant, forms, results):
    for part in results(topology, "first", setup, rule, variant)[1]:
        first, last = part["plans"]
        assert last == state_bytes(part["held"])
        if setup == "V2PipelineOverlap":  # whose first step deals out the slices
            assert "the slices are not known yet" in first
        else:
            assert first == last


@runs(is_ours)
def test_each_rank_gets_all_the_masters(topology, setup, rule, variant, forms, results):
    _, parts = results(topology, "first", setup, rule, variant)
    if setup in ("V1Fusion", "Stage2Offload") and is_half(variant):
        assert all("is in a fused buffer" in part["float32"] for part in parts)
        return
    if not is_half(variant):
        for part in parts:
            np.testing.assert_equal(part["float32"], part["last"])
        return
    joined([part["float32"] for part in parts])
    for part in parts:
        for key, found in part["float32"].items():
            assert (found.dtype, found.shape) == ("float32", part["weights"][key].shape)
            # Tensor parallelism gives each rank its own part. Else the masters lie end to end.
            holders = [part] if "Tensor" in setup else parts
            masters = np.concatenate([each["masters"].get(key, []) for each in holders])
            # Stock's form moves a split master that is on a tie by its last bit.
            is_split = variant in ("split32", "compact")
            expected = masters[: found.size].astype("float32")
            np.testing.assert_array_max_ulp(found.reshape(-1), expected, int(is_split))


def has_waits_to_compare(topology, setup, rule, variant, forms):
    """Only a GPU's kernels reach offloaded state without copies."""
    return TOPOLOGIES[topology].on_device and rule != "stock" and variant != "offload"


@runs(has_waits_to_compare)
def test_a_step_waits_no_more_often_than_stock(topology, setup, rule, variant, forms, results):
    allowed = 2 if variant == "composite" else 0
    for part in results(topology, "first", setup, rule, variant)[1]:
        assert part["waits"] <= part["stock_waits"] + allowed


@runs(lambda *run: has_waits_to_compare(*run) and can_track(*run) and "Offload" not in run[1])
def test_tracking_adds_no_wait(topology, setup, rule, variant, forms, results):
    """Under a wrapper's offloading the step runs on the host, and each of its sums is a wait."""
    for part in results(topology, "first", setup, rule, variant)[1]:
        assert part["tracked_waits"] <= part["waits"]


@runs(lambda topology, setup, rule, variant, forms: forms)
def test_resumes_in_new_processes(topology, setup, rule, variant, forms, results):
    _, unbroken = results(topology, "first", setup, rule, variant)
    for resumed, expected in zip(results(topology, "resume", setup, rule, variant)[1], unbroken):
        for form in forms:
            np.testing.assert_equal(resumed[form], expected["weights"], err_msg=form)


@runs(lambda topology, setup, rule, variant, forms: "flex" in forms)
def test_a_flex_checkpoint_resumes_on_one_rank(topology, setup, rule, variant, forms, results):
    folder, parts = results(topology, "first", setup, rule, variant)
    alone, model = one_process(setup, rule, variant, joined([part["saved"] for part in parts]))
    if variant == "compact" and "Tensor" in setup:  # int8's groups follow the shards
        with pytest.raises(ValueError, match="only at the degree of tensor"):
            alone.optimizer.sharded_state_dict(model.sharded(alone.model), saved_at=folder / "flex")
        return
    state = alone.optimizer.sharded_state_dict(model.sharded(alone.model))
    paddle.distributed.load_state_dict(state, str(folder / "flex"))
    for step in range(model.SAVED_AFTER, model.STEPS):
        alone.step(step)
    assert_close(alone.weights(), joined([part["weights"] for part in parts]), variant)


@pytest.mark.xdist_group("sharding")
@pytest.mark.parametrize(("saver", "loader"), [("stock", "adamw"), ("adamw", "stock")])
@pytest.mark.parametrize(("fault", "setup"), [("flex_to_and_from_stock", "V2")])
def test_stocks_keys_change_hands_on_one_rank(saver, loader, fault, setup, results):
    folder, _ = results("sharding", "first", fault, setup)
    faults, setups = map(importlib.import_module, ("faults", "setups"))
    unbroken = faults.trained(setups.Setup, range(2), saver)
    run = faults.trained(setups.Setup, [0], loader)
    options = {"saved_at": folder / saver} if loader == "adamw" else {}
    faults.load_flex(run, folder / saver, unbroken.weights(), **options)
    run.step(2)
    unbroken.step(2)
    assert_close(run.weights(), unbroken.weights(), "clip")


@pytest.mark.parametrize(("topology", "fault", "setup"), [*map(with_its_topology, FAULTS)])
def test_fault(topology, fault, setup, results):
    assert results(topology, "first", fault, setup)[1] == [None] * TOPOLOGIES[topology].ranks
