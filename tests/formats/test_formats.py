"""Compact state: its size and its accuracy."""

import cases
import numpy as np
import paddle
import pytest
import reference
from helpers import (
    Net,
    Runner,
    accepted,
    decay,
    every_backend,
    every_optimizer_with_buffers,
    parameter,
    run_python,
    step_with,
    stored_state,
    train,
    values,
    wrap,
)

from paddle_opt_ext import AdamWCustom, AdamWMini, _kernels, formats
from paddle_opt_ext.common.request import Weights
from paddle_opt_ext.formats.weights import converted_master

SIZES = [
    ("AdamWCustom", "bfloat16", "split32", 6.0),
    ("AdamWCustom", "int8", "split24", 3.25),
    ("AdamWMini", "int8", "split24", 2.13),
    ("AdamWMini", "int8", "stochastic", 1.13),
]
MEASURE = """
    import numpy.random  # after Paddle 2.6, this import can crash
    import re, sys, paddle, paddle_opt_ext
    from helpers import wrap

    def kilobytes(field):
        return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

    def step(rows):
        param = wrap(paddle.full([rows, 4096], 0.5, "bfloat16"))
        param.grad = paddle.full([rows, 4096], 0.5, "bfloat16")
        cls, formats = getattr(paddle_opt_ext, sys.argv[1]), dict(zip(KEYS, sys.argv[2:]))
        before = kilobytes("VmRSS")
        open("/proc/self/clear_refs", "w").write("5")  # resets the peak
        optimizer = cls(parameters=[("linear.weight", param)], **formats)
        optimizer.step()
        optimizer.step()
        peak = 1024 * (kilobytes("VmHWM") - before)
        memory = optimizer.memory_summary()
        return [size / rows / 4096 for size in (memory["total"] - memory["workspace"], peak)]

    KEYS = ("moment_format", "master_format")
    paddle.set_device("cpu")
    step(64)
    print(*step(16384))
"""


@pytest.mark.parametrize(("cls", "moment_format", "master_format", "limit"), SIZES)
def test_bytes_a_parameter_by_tensors_and_by_peak_memory(cls, moment_format, master_format, limit):
    tensors, peak = map(
        float, run_python(MEASURE, cls, moment_format, master_format).stdout.split()
    )
    assert round(tensors, 6) <= limit  # the step count's 8 bytes are 1e-7 of this
    assert int(tensors) <= peak + 0.01 and peak <= tensors + 0.05  # scales may reuse freed memory


def test_memory_summary_by_kind():
    param = parameter(np.ones((5, 8)), "bfloat16")
    optimizer = AdamWCustom(
        parameters=[param], amsgrad=True, moment_format="int8", master_format="split32"
    )
    assert optimizer.memory_summary()["total"] == 0
    step_with(optimizer, [param], [np.ones((5, 8))])
    summary = optimizer.memory_summary()
    assert (summary.pop("weights"), summary.pop("gradients")) == (80, 160)
    assert summary.pop("grand_total") == summary["total"] + 240
    assert summary.pop("total") == sum(summary.values())
    assert summary.pop("workspace") > 0
    assert summary == {
        "master": 80,
        "moment1": 40,
        "moment2": 40,
        "moment2_max": 40,
        "scales": 12,
        "step": 8,
    }


@every_optimizer_with_buffers
def test_compact_moments_follow_float32_over_1500_shrinking_steps(cls):
    scales, names, random = (
        [1, 1e-3, 1e-5, 1e-7],
        ["float32", "bfloat16", "int8"],
        np.random.default_rng(0),
    )
    start, drift = random.standard_normal((2, 32, 33))
    params = [[parameter(start) for _ in scales] for _ in names]
    groups = [{"params": each, "moment_format": name} for each, name in zip(params, names)]
    optimizer = cls(1e-4, parameters=groups, **accepted(cls, epsilon=1e-8), **decay(cls, 0))
    for step in range(1500):
        grad = (random.standard_normal(start.shape) + 0.3 * drift) * 0.1 ** (step / 1500)
        grads = [paddle.to_tensor((grad * scale).astype("float32")) for scale in scales]
        step_with(optimizer, [param for each in params for param in each], grads * len(names))
    for exact, *compact in zip(*params):
        for param in compact:
            assert reference.norm(values(param) - values(exact)) < 0.05 * reference.norm(
                values(exact) - start
            )


def test_a_bfloat16_second_moment_decays():
    param = parameter(np.ones(1024))
    optimizer = AdamWCustom(parameters=[param], use_lowprecision_moment=True)
    step_with(optimizer, [param], [np.ones(1024)])
    optimizer.clear_grad()
    for _ in range(1000):
        optimizer.step()
    moment = stored_state(optimizer, [param])[0]["moment2"]
    assert moment.dtype == np.uint16
    assert reference.from_stored(moment).mean() == pytest.approx(0.001 * 0.999**1000, rel=0.02)


@every_backend
def test_a_small_second_moment_beside_a_large_one_is_never_zero(backend):
    param, grad = parameter(np.zeros(32)), np.append(1.0, np.logspace(-2, -12, 31))
    optimizer = AdamWCustom(
        1.0, parameters=[param], moment_format="int8", epsilon=0, backend=backend
    )
    step_with(optimizer, [param], [grad])
    stored = stored_state(optimizer, [param])[0]
    assert (reference.decode_moment(stored["moment2"], stored["moment2_scale"]) > 0).all()
    step_with(optimizer, [param], [np.zeros(32)])
    assert np.abs(values(param)).max() < 3


@pytest.mark.parametrize("master_format", ["split24", "stochastic"])
def test_steps_below_the_last_bit_add_up(master_format):
    param, rate = (
        parameter(np.ones(4096), "bfloat16"),
        {"split24": 1e-6, "stochastic": 1e-4}[master_format],
    )
    optimizer = AdamWCustom(rate, parameters=[param], weight_decay=0, master_format=master_format)
    step_with(optimizer, [param], [np.ones(4096)])
    for _ in range(999):
        optimizer.step()
    stored = stored_state(optimizer, [param])[0]
    moved = 1 - reference.decode_weight(stored["param"], stored.get("master")).mean()
    assert moved == pytest.approx(1000 * rate, rel=0.05)


def every_upper_half():
    """Every finite sign, exponent and upper fraction, with the lower halves that matter."""
    upper = np.arange(65536, dtype="uint32")
    lower = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "uint32")
    weights = ((upper[:, None] << np.uint32(16)) | lower).view("float32").reshape(-1)
    return weights[np.isfinite(weights)]


def test_split32_round_trips_in_paddle_ops():
    weights = every_upper_half()
    param, rest = formats.weight_format(Weights.SPLIT32).encode(paddle.to_tensor(weights))
    assert (
        formats.weight_format(Weights.SPLIT32).decode(param, rest).numpy().tobytes()
        == weights.tobytes()
    )
    np.testing.assert_array_equal(reference.decode_weight(param.numpy(), rest.numpy()), weights)


@pytest.mark.parametrize("instruction_set", _kernels.instruction_sets())
def test_split32_round_trips_in_the_kernels(instruction_set):
    """Through a step at rate 0, whose arithmetic flushes subnormals and so cannot carry those."""
    _kernels.instruction_set(instruction_set)
    weights = every_upper_half()
    weights = weights[np.abs(weights) >= np.finfo("float32").tiny]
    coarse, rest = formats.weight_format(Weights.SPLIT32).encode(paddle.to_tensor(weights))
    optimizer = AdamWCustom(0, parameters=[param := wrap(coarse)], master_format="split32")
    optimizer.state_dict()[f"{param.name}_master_split32_0"].copy_(rest, True)
    step_with(optimizer, [param], [np.zeros_like(weights)])
    stored = stored_state(optimizer, [param])[0]
    np.testing.assert_array_equal(
        reference.decode_weight(stored["param"], stored["master"]), weights
    )


@pytest.mark.parametrize("rule", cases.RULES)
def test_split32_is_a_float32_master_except_for_the_weight_on_a_tie(rule):
    tensors, results = (cases.Tensor((1000, 1000), "column", "bfloat16"),), []
    for master_format in ("float32", "split32"):
        case = cases.Case("ties", tensors, reference.Options(master_format=master_format))
        results += cases.run(case, Runner(case, rule))
    full, split = results
    np.testing.assert_array_equal(
        reference.decode_weight(split["param"], split["master"]), full["master"]
    )
    differing = full["param"] != split["param"]
    assert differing.any() or reference.RULES[rule].jumps  # whose few steps may miss every tie
    assert (full["master"].view("uint32")[differing] & 0xFFFF == 0x8000).all()


def test_ties_survive_conversion_between_masters():
    ties = np.array([0x3F808000, 0x3F818000, 0xBF808000], "uint32").view("float32")
    for layout, dtype in ((Weights.SPLIT32, "float32"), (Weights.BFLOAT16_MASTER, "int16")):
        param, master = formats.weight_format(layout).encode(paddle.to_tensor(ties))
        converted = formats.weight_format_storing(dtype).decode(
            param, converted_master(param, master, dtype)
        )
        np.testing.assert_allclose(converted.numpy(), ties, rtol=2**-23)


@pytest.mark.parametrize("name", ["int8-split24", "bfloat16-stochastic"])
def test_the_composite_backend_draws_the_kernels_noise(name):
    """Paddle's square root is not exact, so only Momentum's weights can be held to the bit."""
    case = next(case for case in cases.CASES if case.name == name)
    for rule, left_out in [("momentum", ()), ("adamw", ("param", "master"))]:
        results = (cases.run(case, Runner(case, rule, backend=b)) for b in ("native", "composite"))
        cases.assert_same_bits(
            *([{r: s[r] for r in s if r not in left_out} for s in each] for each in results)
        )


def test_noise_depends_on_seed_and_parameter_and_not_on_paddles_generator():
    def weights(seed, paddles_seed=0):
        paddle.seed(paddles_seed)
        params = [parameter(np.ones(256), "bfloat16") for _ in range(2)]
        optimizer = AdamWCustom(
            0.002, parameters=params, master_format="stochastic", rounding_seed=seed
        )
        step_with(optimizer, params, [np.ones(256)] * 2)
        return [values(param).tolist() for param in params]

    assert weights(0) == weights(0, paddles_seed=1) != weights(1)
    assert weights(0)[0] != weights(0)[1]


@pytest.mark.parametrize(
    ("dtype", "option"),
    [("float16", {"master_format": f}) for f in ("split32", "split24", "stochastic")]
    + [("float64", {"moment_format": "int8"})],
)
def test_a_format_that_does_not_suit_the_dtype_is_refused(dtype, option):
    model = Net(dtype)
    with pytest.raises(ValueError, match=f"{next(iter(option))}=.*{dtype}"):
        train(model, AdamWMini(parameters=model.parameters(), **option), [0])


def test_offloading_keeps_the_state_in_host_memory_and_changes_no_bit(device):
    results = []
    backend = "auto" if device in ("cpu", "gpu") else "composite"  # which alone offloads there
    for offload in (False, True):
        model = Net("float16")
        optimizer = AdamWCustom(
            parameters=model.parameters(), tensorwise_offload_optimizer=offload, backend=backend
        )
        train(model, optimizer, range(3))
        results.append(stored_state(optimizer, model.parameters()))
    cases.assert_same_bits(*results)
    for tensor in [
        *optimizer._master_weights.values(),
        *optimizer._accumulators["moment2"].values(),
    ]:
        assert (
            tensor.place.is_cuda_pinned_place() if device == "gpu" else tensor.place.is_cpu_place()
        )
