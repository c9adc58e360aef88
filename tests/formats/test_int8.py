"""The 8-bit code: every code and header, the ends of its range, and what it costs in training."""

import numpy as np
import paddle
import pytest
import reference
from helpers import every_backend, parameter, run_python, step_with, stored_state, values

from paddle_opt_ext import AdamWCustom, Momentum, _kernels
from paddle_opt_ext.formats import int8

BACKENDS = [("native", name) for name in _kernels.instruction_sets()] + [("composite", None)]
LARGEST = float(np.finfo("float32").max)


@pytest.fixture(params=BACKENDS, ids=str)
def backend_and_set(request):
    if request.param[1]:
        _kernels.instruction_set(request.param[1])
    return request.param[0]


def every_code(signed):
    """Each header that an encoder can write, with each code that stands for a finite value."""
    if signed:
        headers, codes = np.arange(20, 256) << 7, np.append(np.arange(-127, 128), 0).astype("int8")
    else:
        shifts = [(s << 14) + np.arange(255, (0x7F700000 >> 17 + s) + 1) for s in range(4)]
        headers, codes = np.concatenate(shifts), np.arange(256).astype("uint8")
    return np.tile(codes, len(headers)), np.repeat(headers, 8).astype("uint16")


def decoded(stored, role):
    return reference.decode_moment(stored[role], stored[f"{role}_scale"])


@pytest.mark.parametrize("signed", [True, False])
def test_every_code_decodes_and_comes_back_in_paddle_ops(signed):
    codes, headers = every_code(signed)
    wanted = reference.decode_moment(codes, headers)
    found = int8.decode(paddle.to_tensor(codes), paddle.to_tensor(headers))
    np.testing.assert_array_equal(found.numpy(), wanted)
    again = [each.numpy() for each in int8.encode(found, codes.dtype.name, None)]
    np.testing.assert_array_equal(reference.decode_moment(*again), wanted)


@pytest.mark.parametrize("shift", range(4))
def test_a_group_that_uses_both_ends_of_its_codes_comes_back(shift):
    """A Trainer's unified checkpoint carries int8 moments as float32."""
    codes = np.linspace(1, 255, 32).astype("uint8")
    headers = np.array([(shift << 14) + 700], "uint16")
    wanted = reference.decode_moment(codes, headers)
    again = [
        each.numpy() for each in int8.encode(paddle.to_tensor(wanted, "float32"), "uint8", None)
    ]
    np.testing.assert_array_equal(reference.decode_moment(*again), wanted)


@pytest.mark.parametrize("instruction_set", _kernels.instruction_sets())
@pytest.mark.parametrize("role", ["velocity", "moment2_max"])
def test_the_kernels_never_round_a_value_that_does_not_change(role, instruction_set):
    _kernels.instruction_set(instruction_set)
    codes, headers = every_code(signed=role == "velocity")
    param, options = parameter(np.zeros(codes.size)), {"moment_format": "int8"}
    if role == "velocity":
        optimizer = Momentum(0, 1.0, [param], **options)
    else:
        optimizer = AdamWCustom(0, parameters=[param], amsgrad=True, **options)
    state = optimizer.state_dict()
    state[f"{param.name}_{role}_int8_0"].copy_(paddle.to_tensor(codes), True)
    state[f"{param.name}_{role}_scale_0"].copy_(paddle.to_tensor(headers), True)
    step_with(optimizer, [param], [np.zeros(codes.size)])
    wanted, found = (
        reference.decode_moment(codes, headers),
        decoded(stored_state(optimizer, [param])[0], role),
    )
    is_normal = (np.abs(wanted) >= 2.0**-126) | (wanted == 0)  # the CPU flushes the others
    np.testing.assert_array_equal(found[is_normal], wanted[is_normal])


@pytest.mark.parametrize("peak", [LARGEST, 1e30, 1.0, 1e-30, 2.0**-110, 2.0**-126])
def test_the_ends_of_float32s_range(peak, backend_and_set):
    grad = np.append(peak * (-0.6) ** np.arange(31), 0).astype("float32").astype("float64")
    options = {"moment_format": "int8", "backend": backend_and_set}
    optimizer = Momentum(0, parameters=[param := parameter(np.zeros(32))], **options)
    step_with(optimizer, [param], [grad])
    found = decoded(stored_state(optimizer, [param])[0], "velocity")
    assert (np.abs(found - grad) <= reference.code_error(grad, True)).all() and found[-1] == 0

    roots = np.sqrt(np.abs(grad) * (1 - 1e-6))
    optimizer = AdamWCustom(0, beta2=0, parameters=[param], **options)
    step_with(optimizer, [param], [roots])
    found = decoded(stored_state(optimizer, [param])[0], "moment2")
    assert (np.abs(found - roots**2) <= reference.code_error(roots**2, False)).all()
    assert found[-1] == 0


@every_backend
def test_zeros_stay_exact_zeros(backend):
    param, grad = parameter(np.ones(96)), np.random.default_rng(0).standard_normal(96)
    grad[::3], grad[32:64] = 0, 0
    optimizer = AdamWCustom(
        parameters=[param], weight_decay=0, moment_format="int8", backend=backend
    )
    for _ in range(20):
        step_with(optimizer, [param], [grad])
    stored = stored_state(optimizer, [param])[0]
    for role in ("moment1", "moment2"):
        np.testing.assert_array_equal(decoded(stored, role) == 0, grad == 0)
    assert (values(param)[grad == 0] == 1).all()


SIZES = {
    "even": (lambda random: np.ones((64, 32)), 0.03),
    "sigma 1": (lambda random: random.lognormal(0, 1, (64, 32)), 0.07),
    "sigma 2": (lambda random: random.lognormal(0, 2, (64, 32)), 0.11),
    "one outlier": (lambda random: np.tile(np.append(1e4, np.ones(31)), (64, 1)), 0.11),
}


@pytest.mark.parametrize("name", SIZES)
def test_1500_steps_stay_near_float32(name):
    (draw, limit), random = SIZES[name], np.random.default_rng(0)
    sizes, drift = draw(random), random.standard_normal((64, 32))
    params = [parameter(np.zeros(sizes.shape)) for _ in range(2)]
    groups = [{"params": params[0]}, {"params": params[1], "moment_format": "int8"}]
    optimizer = AdamWCustom(1e-3, parameters=groups, weight_decay=0)
    for _ in range(1500):
        step_with(
            optimizer, params, [sizes * (random.standard_normal(sizes.shape) + 0.3 * drift)] * 2
        )
    exact, coded = map(values, params)
    assert reference.norm(coded - exact) < limit * reference.norm(exact)


def test_small_gradients_reach_their_goal_beside_a_large_one():
    param, sizes = parameter(np.zeros((8, 32))), np.append(1e4, np.ones(31))
    optimizer = AdamWCustom(2e-3, parameters=[param], weight_decay=0, moment_format="int8")
    random = np.random.default_rng(0)
    for _ in range(3000):
        step_with(
            optimizer,
            [param],
            [sizes * (values(param) - 1 + 0.1 * random.standard_normal((8, 32)))],
        )
    np.testing.assert_allclose(values(param), 1, atol=0.05)


CONVERT = """
    import re, numpy as np, paddle
    from helpers import wrap
    from paddle_opt_ext import AdamWCustom, AdamWMini

    def peak_of(work):
        def kilobytes(field):
            return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

        before = kilobytes("VmRSS")
        open("/proc/self/clear_refs", "w").write("5")  # resets the peak
        work()
        return 1024 * (kilobytes("VmHWM") - before) / 2**25

    paddle.set_device("cpu")
    param = wrap(paddle.full([2**13, 2**12], 0.5, "bfloat16"))
    param.grad, named = param.detach().clone(), [("linear.weight", param)]
    (plain := AdamWCustom(parameters=named)).step()
    for cls in (AdamWMini, AdamWCustom):
        compact = cls(parameters=named, moment_format="int8", master_format="split24")
        print(peak_of(lambda: (compact.set_state_dict(plain.state_dict()), compact.step())))
    print(peak_of(compact.export_float32_state))
"""


def test_conversions_take_their_result_and_a_bounded_buffer():
    """In bytes an element. A loaded master stays float32 until the next step."""
    into_mini, into_adamw, export = map(float, run_python(CONVERT).stdout.split())
    assert 4 < into_mini < 8 and 4 < into_adamw < 8 and 11 < export < 13


@pytest.mark.parametrize("signed", [True, False])
def test_the_headers_that_a_load_trusts_allow_no_unsound_value(signed):
    """For every header, by the codes at both ends, between which the values are in order."""
    headers = np.arange(65536, dtype="uint16")
    ends = np.array([-128, 127] if signed else [1, 255], "int8" if signed else "uint8")
    decoded = int8.decode(paddle.to_tensor(np.tile(ends, 16 * 65536)), paddle.to_tensor(headers))
    found = decoded.numpy().reshape(65536, 32)
    is_sound = (np.isfinite(found) if signed else found >= 0).all(axis=1)

    def trusts(some):
        return bool(int8.allow_only_sound_values(paddle.to_tensor(some), signed))

    edges = np.flatnonzero(is_sound[1:] != is_sound[:-1])
    near_edges = np.unique(np.concatenate([edges, edges + 1, np.arange(0, 65536, 997)]))
    assert not any(trusts(headers[[at]]) for at in near_edges if not is_sound[at])
    usual = int8.encode(paddle.randn([3200]).abs() * 1e-3, ends.dtype.name, None)[1]
    assert trusts(usual.numpy())
