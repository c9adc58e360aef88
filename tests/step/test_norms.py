"""`track_norms` and `last_step.norms`, against NumPy. tests/distributed has them across ranks."""

import copy
import pickle

import cases
import numpy as np
import paddle
import pytest
import second_device
from helpers import (
    Net,
    Runner,
    every_backend,
    every_optimizer,
    loss_of,
    make_clip,
    parameter,
    scaler_on_cpu,
    step_with,
    values,
    wrap,
)
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionOptimizer

from paddle_opt_ext import (
    AdamWCustom,
    GradScaler,
    Lamb,
    PerChannelInt8,
    QuantizedWeight,
    install,
    step_in_backward,
)
from paddle_opt_ext.step import buckets

RANDOM = np.random.default_rng(0)
WEIGHTS, GRADS = RANDOM.standard_normal((2, 2, 9, 5)).astype("float32")


def norms_of(grad, before, after):
    return pytest.approx([np.linalg.norm(x) for x in (grad, after - before, before)], rel=2e-6)


def tracking(optimizer):
    optimizer.track_norms = True
    return optimizer


def named(params):
    return list(zip("ab", params))


def assert_norms_of_a_step(optimizer, params, grads=GRADS):
    for name, param, before, grad in zip("ab", params, WEIGHTS, grads):
        assert list(optimizer.last_step.norms[name]) == norms_of(grad, before, values(param))


@pytest.mark.parametrize(
    "backend", ["native", "composite", pytest.param("op", marks=pytest.mark.op)]
)
@pytest.mark.parametrize(("case", "rule"), cases.TRACKED, ids=lambda x: getattr(x, "name", x))
def test_every_rule_and_format(case, rule, backend):
    cases.check_norms(case, lambda: Runner(case, rule, backend=backend))


@every_optimizer
def test_only_tracked_steps_and_parameters_with_a_gradient_are_reported(cls):
    params = [parameter(weight) for weight in WEIGHTS]
    optimizer = cls(0.1, parameters=named(params))
    for is_tracked in (False, True, False):
        optimizer.track_norms = is_tracked
        step_with(optimizer, params, [None, GRADS[1]])
        report = optimizer.last_step
        if is_tracked:
            assert list(report.norms) == ["b"]
            assert report.grad_norm == report.norms["b"].gradient
            assert pickle.loads(pickle.dumps(report)) == report
        else:
            assert report.norms is report.grad_norm is None


def test_a_name_that_two_models_use_hides_no_parameter():
    first, second = params = [parameter(weight) for weight in WEIGHTS]
    optimizer = tracking(Lamb(0.1, parameters=[("weight", first)]))
    optimizer.add_param_group({"params": [("weight", second)]})
    step_with(optimizer, params, GRADS)
    report, name = optimizer.last_step, f"weight ({second.name})"
    assert list(report.norms) == list(report.trust_ratios) == ["weight", name]
    assert list(report.norms[name]) == norms_of(GRADS[1], WEIGHTS[1], values(second))


def test_a_step_without_gradients_has_no_norms():
    optimizer = tracking(AdamWCustom(parameters=[parameter(WEIGHTS[0])]))
    optimizer.step()
    assert optimizer.last_step.norms == {}


def test_an_update_that_rounding_swallows_shows_as_zero():
    param = parameter(np.ones(40), "bfloat16")
    optimizer = tracking(AdamWCustom(1e-5, parameters=[param], multi_precision=False))
    step_with(optimizer, [param], [np.ones(40)])
    assert optimizer.last_step.norms[param.name].update == 0


@every_optimizer
@every_backend
def test_a_skipped_step_shows_which_gradient_overflowed(cls, backend):
    params = [parameter(weight) for weight in WEIGHTS]
    optimizer = tracking(cls(0.1, parameters=named(params), skip_nonfinite=True, backend=backend))
    step_with(optimizer, params, GRADS)
    before = [values(param) for param in params]
    step_with(optimizer, params, [GRADS[0], GRADS[1] * np.inf])
    norms = optimizer.last_step.norms
    assert list(norms["a"]) == norms_of(GRADS[0], before[0], before[0])
    assert list(norms["b"]) == norms_of(np.inf, before[1], before[1])


class OwnClip(paddle.nn.ClipGradByGlobalNorm):
    pass


class OwnDecay(paddle.regularizer.L2Decay):
    pass


class Hooked(AdamWCustom):
    def _append_optimize_op(self, block, pair):
        super()._append_optimize_op(block, pair)


@every_backend
@pytest.mark.parametrize("scale", [None, 1024.0])
@pytest.mark.parametrize(
    ("cls", "clip", "regularizer"),
    [
        (AdamWCustom, make_clip("global", 0.1), paddle.regularizer.L2Decay(0.5)),
        (AdamWCustom, OwnClip(0.1), None),
        (AdamWCustom, make_clip("norm", 0.1), OwnDecay(0.5)),
        (Hooked, make_clip("global", 0.1), None),
    ],
    ids=["fused", "own clip", "own regularizer", "own hooks"],
)
def test_the_gradient_is_the_raw_one_without_its_scale(cls, clip, regularizer, scale, backend):
    params = [parameter(weight, regularizer=regularizer) for weight in WEIGHTS]
    optimizer = tracking(cls(0.1, parameters=named(params), grad_clip=clip, backend=backend))
    if scale:
        scaler_on_cpu(GradScaler, scale)._unscale(optimizer)
    step_with(optimizer, params, GRADS * (scale or 1))
    assert_norms_of_a_step(optimizer, params)


@every_backend
@pytest.mark.parametrize("lazy_mode", [False, True])
def test_a_sparse_gradient_is_held_against_the_whole_weight(lazy_mode, backend):
    with paddle.base.dygraph.guard(paddle.CPUPlace()):  # the second device has no sparse kernels
        layer = paddle.nn.Embedding(9, 5, sparse=True)
        before = values(layer.weight)
        options = {"lazy_mode": lazy_mode, "backend": backend}
        optimizer = tracking(AdamWCustom(0.1, parameters=layer.named_parameters(), **options))
        layer(paddle.to_tensor([1, 4, 1])).sum().backward()
        optimizer.step()
        grad = np.array([[2.0] * 5, [1.0] * 5])
        found = optimizer.last_step.norms["weight"]
        assert list(found) == norms_of(grad, before, values(layer.weight))


def test_a_quantized_weight_goes_by_its_master():
    codes, scale = map(wrap, PerChannelInt8().quantize(paddle.to_tensor(WEIGHTS[0])))
    quantized = QuantizedWeight(codes, scale)
    before = values(quantized.dequantized())
    optimizer = tracking(AdamWCustom(0.1, parameters=[codes], quantization_config=[quantized]))
    step_with(optimizer, [codes], GRADS)
    after = values(optimizer.state_dict()["master_weights"][codes.name])
    assert list(optimizer.last_step.norms[codes.name]) == norms_of(GRADS[0], before, after)


@every_optimizer
def test_the_buckets_of_a_step_in_backward_make_one_report(cls, monkeypatch):
    monkeypatch.setattr(buckets, "FEWEST_ELEMENTS", 1)
    model, twin = Net(), Net()
    loss_of(twin, 0).backward()
    optimizer = tracking(cls(0.1, parameters=model.named_parameters()))
    with step_in_backward(optimizer):
        loss_of(model, 0).backward()
    for (name, param), old in zip(model.named_parameters(), twin.parameters()):
        expected = norms_of(values(old.grad), values(old), values(param))
        assert list(optimizer.last_step.norms[name]) == expected


def test_a_wrapper_passes_the_attribute_on_and_a_copy_keeps_it():
    params = [parameter(weight) for weight in WEIGHTS]
    wrapper = tracking(MixPrecisionOptimizer(AdamWCustom(0.1, parameters=named(params))))
    step_with(wrapper, params, GRADS)
    assert_norms_of_a_step(wrapper, params)
    assert copy.deepcopy(wrapper._inner_opt).track_norms is True


def test_an_optimizer_that_the_launcher_took_over_tracks_too():
    param = parameter(WEIGHTS[0])
    with install():
        optimizer = tracking(paddle.optimizer.Momentum(0.1, parameters=[param]))
    param.grad = paddle.to_tensor(GRADS[0])
    optimizer.step()
    found = optimizer.last_step.norms[param.name]
    assert list(found) == norms_of(GRADS[0], WEIGHTS[0], values(param))


@pytest.mark.device
@every_optimizer
def test_the_host_waits_only_for_the_report_and_no_weight_is_copied(cls):
    params = [parameter(np.ones((300, 300)), "bfloat16") for _ in range(2)]
    optimizer = cls(parameters=named(params))
    step_with(optimizer, params, np.ones((2, 300, 300)))
    in_use = paddle.device.memory_allocated()
    for is_tracked in (True, False, True):
        optimizer.track_norms = is_tracked
        with second_device.counting() as counts:
            optimizer.step()
        assert counts.waits == 0
    assert paddle.device.memory_allocated() - in_use < 4096
    assert optimizer.last_step.norms["a"].gradient == 300
