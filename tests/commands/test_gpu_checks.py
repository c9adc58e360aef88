"""The checks that need a GPU, as far as they run without one. Only a card can show the races."""

import types

import paddle
import pytest
from helpers import every_optimizer_with, parameter, step_with, values
from paddle.device.cuda import graphs

from paddle_opt_ext import AdamWCustom
from paddle_opt_ext.backends.native import Native
from paddle_opt_ext.commands import gpu_checks


@pytest.fixture(autouse=True)
def briefly_busy(monkeypatch):
    monkeypatch.setattr(gpu_checks, "_BUSY_SIDE", 8)


@pytest.fixture
def recording_graphs(monkeypatch):
    """Gives Paddle's CUDAGraph a core that records the calls of the kernels, and repeats them."""
    calls, capturing = [], pytest.MonkeyPatch()

    def begin_capture(*_):
        capturing.setattr(Native, "run_stages", lambda *call: calls.append(call))
        capturing.setattr(Native, "is_capturing", lambda *_: True)

    def end_capture():
        capturing.undo()
        return types.SimpleNamespace(replay=lambda: Native.run_stages(*calls[0]), reset=calls.clear)

    def start(graph):
        vars(graph).update(_place=None, _mode=None, _pool_id=None)

    core = types.SimpleNamespace(begin_capture=begin_capture, end_capture=end_capture)
    core.begin_capture_with_pool_id = begin_capture
    monkeypatch.setattr(graphs, "CoreCUDAGraph", core)
    monkeypatch.setattr(graphs.CUDAGraph, "__init__", start)


def test_the_graphs_check_passes_and_notices_a_stale_rate(recording_graphs, monkeypatch):
    gpu_checks.check_graph()
    monkeypatch.setattr(AdamWCustom, "refresh_lr", lambda _: None)
    with pytest.raises(ValueError, match="a replayed step differs"):
        gpu_checks.check_graph()


def lower_on_a_plateau(optimizer):
    for loss in (1.0, 2.0):
        optimizer._learning_rate.step(loss)


CHANGES = {
    "a scheduler's step": lower_on_a_plateau,
    "a scheduler's state": lambda x: x._learning_rate.set_state_dict(
        x._learning_rate.state_dict() | {"last_lr": 0.03}
    ),
    "another scheduler": lambda x: x.set_lr_scheduler(paddle.optimizer.lr.StepDecay(0.03, 1)),
    "an assignment": lambda x: setattr(x, "_learning_rate", 0.03),
}


@every_optimizer_with("capturable")
@pytest.mark.parametrize("change", CHANGES)
def test_a_new_rate_reaches_a_replay(cls, change, recording_graphs):
    def started(**options):
        param = parameter([1.0, 2.0])
        rate = paddle.optimizer.lr.ReduceOnPlateau(0.1, patience=0)
        optimizer = cls(rate, parameters=[param], **options)
        step_with(optimizer, [param], [[0.5, -1]])
        return optimizer, param

    (eager, wanted), (captured, found) = started(), started(capturable=True)
    graph = graphs.CUDAGraph()
    graph.capture_begin()
    captured.step()
    graph.capture_end()
    for optimizer in (eager, captured):
        CHANGES[change](optimizer)
    assert eager.get_lr() < 0.1
    eager.step()
    graph.replay()
    assert (values(found) == values(wanted)).all()


@pytest.mark.device
def test_the_streams_check_passes_and_notices_a_lost_load(monkeypatch):
    gpu_checks.check_resume_on_a_stream()
    monkeypatch.setattr(AdamWCustom, "set_state_dict", lambda *_: None)
    with pytest.raises(ValueError, match="has raced with a step"):
        gpu_checks.check_resume_on_a_stream()


@pytest.mark.device
@pytest.mark.filterwarnings("ignore:paddle_opt_ext uses its slower")
def test_the_offloading_check_passes_and_notices_a_late_step(monkeypatch):
    gpu_checks.check_offloaded_state()
    step = AdamWCustom.step

    def late_if_offloaded(optimizer):
        moments = optimizer._accumulators["moment1"].values()
        if not any(each.place.is_cpu_place() for each in moments):
            step(optimizer)

    monkeypatch.setattr(AdamWCustom, "step", late_if_offloaded)
    with pytest.raises(ValueError, match="a copy of offloaded state has raced"):
        gpu_checks.check_offloaded_state()


@pytest.mark.device
def test_a_synchronous_device_fails_the_check_for_waits():
    with pytest.raises(ValueError, match="has made the host wait"):
        gpu_checks.check_no_wait()


def test_muons_check_passes_and_notices_a_spoilt_product(monkeypatch):
    monkeypatch.setattr(gpu_checks, "_HALF_SUMS", "FLAGS_benchmark")  # one that the CPU has
    gpu_checks.check_muon_in_half_precision()
    matmul = paddle.matmul
    monkeypatch.setattr(paddle, "matmul", lambda *x, **how: 1.05 * matmul(*x, **how))
    with pytest.raises(ValueError, match="the update is off"):
        gpu_checks.check_muon_in_half_precision()
