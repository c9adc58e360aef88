"""Steps that go wrong in other optimizers."""

import cases
import numpy as np
import paddle
import pytest
import reference
from helpers import (
    Net,
    assert_same_weights,
    decay,
    every_backend,
    every_optimizer,
    make_clip,
    parameter,
    step_with,
    stored_state,
    train,
    values,
)

from paddle_opt_ext import AdamWCustom, AdamWMini, Lamb

pytestmark = every_backend
GRADS = np.random.default_rng(0).standard_normal((4, 3, 5)).astype("float32")
WEIGHT = np.random.default_rng(1).standard_normal((3, 5))


def after(cls, grads, dtype="float32", **options):
    param = parameter(WEIGHT, dtype)
    optimizer = cls(0.01, parameters=[param], **options)
    for grad in grads:
        step_with(optimizer, [param], [grad])
    return values(param)


@every_optimizer
@pytest.mark.parametrize("master_format", ["float32", "split32", "split24", "stochastic"])
@pytest.mark.parametrize("new", [50.0, 0.0])
def test_a_weight_set_from_outside_stays(cls, backend, master_format, new):
    param = parameter(WEIGHT, "bfloat16")
    optimizer = cls(0.01, parameters=[param], backend=backend, master_format=master_format)
    step_with(optimizer, [param], GRADS)
    param.set_value(paddle.full([3, 5], new).astype("bfloat16"))
    optimizer.set_lr(0)
    optimizer.step()
    assert (values(param) == new).all()


@every_optimizer
def test_each_parameter_counts_its_own_steps(cls, backend):
    a, b = parameter(WEIGHT), parameter(WEIGHT)
    optimizer = cls(0.01, parameters=[a, b], backend=backend)
    for step, grad in enumerate(GRADS):
        step_with(optimizer, [a, b], [grad, grad if step in (0, 3) else None])
    np.testing.assert_array_equal(values(b), after(cls, GRADS[[0, 3]], backend=backend))


@every_optimizer
def test_a_strided_gradient_and_a_strided_parameter(cls, backend):
    base = paddle.to_tensor(WEIGHT.T.astype("float32").copy())
    plain, strided = parameter(WEIGHT), base.t()
    strided.stop_gradient = False
    optimizer = cls(0.01, parameters=[plain, strided], backend=backend)
    for grad in GRADS:
        view = paddle.to_tensor(grad.T.copy()).t()
        assert not view.is_contiguous() and not strided.is_contiguous()
        strided.grad = paddle.to_tensor(grad)
        step_with(optimizer, [plain], [view])
        optimizer.clear_grad(set_to_zero=False)
    np.testing.assert_array_equal(values(plain), after(cls, GRADS, backend=backend))
    np.testing.assert_array_equal(values(base).T, values(plain))


@every_optimizer
def test_a_weight_used_transposed(cls, backend):
    param = parameter(WEIGHT)
    (param.t() * paddle.to_tensor(GRADS[0].T)).sum().backward()
    cls(0.01, parameters=[param], backend=backend).step()
    np.testing.assert_array_equal(values(param), after(cls, GRADS[:1], backend=backend))


@every_optimizer
@pytest.mark.parametrize("order", [1, -1])
def test_mixed_dtypes_are_each_as_if_alone(cls, backend, order):
    params = [parameter(WEIGHT, dtype) for dtype in cases.DTYPES]
    optimizer = cls(0.01, parameters=params[::order], backend=backend)
    for grad in GRADS:
        step_with(optimizer, params, [grad] * 4)
    for param, dtype in zip(params, cases.DTYPES):
        np.testing.assert_array_equal(values(param), after(cls, GRADS, dtype, backend=backend))


@every_optimizer
@pytest.mark.parametrize("grouped", [False, True])
def test_main_grad_is_used_and_cleared(cls, backend, grouped):
    param = parameter(WEIGHT)
    optimizer = cls(0.01, parameters=[{"params": [param]}] if grouped else [param], backend=backend)
    param.main_grad = paddle.to_tensor(GRADS[0])
    optimizer.minimize(paddle.zeros([]))
    np.testing.assert_array_equal(values(param), after(cls, GRADS[:1], backend=backend))
    optimizer.clear_grad()
    assert not param.main_grad.numpy().any()
    optimizer.clear_gradients(set_to_zero=False)
    assert param.main_grad is None


def train_embedding(cls, sparse, batches, rows=range(6), **options):
    table = paddle.nn.Embedding(len(rows), 4, sparse=sparse)
    table.weight.set_value(np.arange(24, dtype="float32").reshape(6, 4)[list(rows)] / 10)
    optimizer = cls(0.1, parameters=table.parameters(), grad_clip=make_clip("global", 1), **options)
    for ids in batches:
        table(paddle.to_tensor(ids)).square().sum().backward()
        assert table.weight._grad_ivar().is_selected_rows() == sparse
        optimizer.step()
        optimizer.clear_grad()
    return table.weight.numpy()


@every_optimizer
def test_a_sparse_gradient_with_repeated_ids_equals_a_dense_one(cls, backend):
    results = [train_embedding(cls, s, [[1, 4, 1], [0, 4]], backend=backend) for s in (True, False)]
    np.testing.assert_allclose(*results, rtol=1e-6)


@pytest.mark.parametrize("cls", [AdamWCustom, AdamWMini])
def test_lazy_mode_touches_only_the_rows_seen(cls, backend):
    lazy = train_embedding(cls, True, [[4, 1, 4], [1, 4]], lazy_mode=True, backend=backend)
    alone = train_embedding(cls, False, [[1, 0, 1], [0, 1]], rows=[1, 4], backend=backend)
    np.testing.assert_allclose(lazy[[1, 4]], alone, rtol=1e-6)
    np.testing.assert_array_equal(lazy[[0, 2, 3, 5]], train_embedding(cls, False, [])[[0, 2, 3, 5]])
    with pytest.raises(ValueError, match="lazy_mode needs"):
        train_embedding(cls, True, [[1]], lazy_mode=True, moment_format="int8")


@every_optimizer
@pytest.mark.parametrize("called", [False, True])
def test_one_global_norm_spans_the_groups_that_share_a_clip(cls, backend, called):
    kind = (
        type("Called", (paddle.nn.ClipGradByGlobalNorm,), {})
        if called
        else paddle.nn.ClipGradByGlobalNorm
    )
    params = [parameter([1.0], dtype) for dtype in ("float32", "float16", "float32", "float32")]
    groups = [{"params": [param]} for param in params]
    groups[2]["grad_clip"], groups[3]["grad_clip"] = kind(2), None
    optimizer = cls(beta1=0, parameters=groups, grad_clip=kind(1), backend=backend)
    step_with(optimizer, params, [[3], [4], [5], [6]])
    clipped = [each["moment1"].item() for each in stored_state(optimizer, params)]
    assert clipped == pytest.approx([0.6, 0.8, 2, 6])


@every_optimizer
@pytest.mark.parametrize("maximize", [False, True])
def test_a_custom_regularizer_is_called_after_the_clip(cls, backend, maximize):
    results = []
    for kind in (paddle.regularizer.L2Decay, type("Called", (paddle.regularizer.L2Decay,), {})):
        param = parameter(WEIGHT, regularizer=kind(0.1))
        options = {"grad_clip": make_clip("global", 1), "maximize": maximize, "backend": backend}
        optimizer = cls(0.01, parameters=[param], **options)
        step_with(optimizer, [param], GRADS)
        results.append(stored_state(optimizer, [param])[0]["moment1"])
    np.testing.assert_allclose(*results, atol=1e-8)


@pytest.mark.parametrize("cls", [AdamWCustom, AdamWMini])
def test_decay_follows_the_schedule(cls, backend):
    param = parameter([1.0])
    optimizer = cls(0.1, parameters=[param], weight_decay=0.1, backend=backend)
    step_with(optimizer, [param], [[0]])
    assert param.item() == pytest.approx(0.99)
    optimizer._learning_rate = 0.01  # as callbacks do
    optimizer.step()
    assert param.item() == pytest.approx(0.98901)


SCHEDULES = {
    "LinearWarmup": lambda lr: lr.LinearWarmup(0.2, 10, start_lr=0.1, end_lr=0.2),
    "PiecewiseDecay": lambda lr: lr.PiecewiseDecay([5], [0.1, 0.2]),
    "OneCycleLR": lambda lr: lr.OneCycleLR(0.2, 100, divide_factor=2.0),
    "CyclicLR": lambda lr: lr.CyclicLR(0.1, 0.2, 5),
    "NoamDecay": lambda lr: lr.NoamDecay(1, 4, learning_rate=0.4, last_epoch=1),
    "ExponentialDecay": lambda lr: lr.ExponentialDecay(0.2, 0.5, last_epoch=0),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_corrected_decay_finds_the_peak_and_ignores_multipliers(backend, schedule):
    param, rate = parameter([1.0]), SCHEDULES[schedule](paddle.optimizer.lr)
    groups = [{"params": [param], "learning_rate": 3, "corrected_weight_decay": True}]
    step_with(AdamWCustom(rate, parameters=groups, weight_decay=1, backend=backend), [param], [[0]])
    assert param.item() == pytest.approx(1 - 3 * 0.1 * (0.1 / 0.2))


def test_lamb_decays_inside_the_trust_ratio(backend):
    param = parameter([3.0, 4.0])
    optimizer = Lamb(0.1, 0.1, parameters=[("w", param)], backend=backend)
    step_with(optimizer, [param], [[0, 0]])
    assert values(param) == pytest.approx([2.7, 3.6])
    assert optimizer.last_step.trust_ratios == {"w": pytest.approx(10)}


def test_lamb_adaptation_has_its_own_exclusions(backend):
    a, b = parameter([3.0, 4.0]), parameter([3.0, 4.0])
    optimizer = Lamb(
        parameters=[("a", a), ("b", b)],
        exclude_from_weight_decay_fn=lambda p: p is a,
        exclude_from_layer_adaptation_fn=lambda p: p is b,
        backend=backend,
    )
    step_with(optimizer, [a, b], [[1, 1], [1, 1]])
    assert optimizer.last_step.trust_ratios == pytest.approx({"a": 5 / 2**0.5, "b": 1}, rel=1e-5)


@every_optimizer
@pytest.mark.parametrize("poison", [np.inf, -np.inf, np.nan])
def test_skip_nonfinite_skips_all_groups_and_counts(cls, backend, poison):
    params = [parameter(WEIGHT, "float16"), parameter(WEIGHT, need_clip=False)]
    optimizer = cls(
        0.01, parameters=[{"params": p} for p in params], skip_nonfinite=True, backend=backend
    )
    assert optimizer.last_step is None
    step_with(optimizer, params, GRADS)
    first, before, bad = optimizer.last_step, stored_state(optimizer, params), GRADS[1].copy()
    bad[-1, -1] = poison
    step_with(optimizer, params, [GRADS[0], bad])
    cases.assert_same_bits(before, stored_state(optimizer, params))
    assert optimizer.last_step.skipped and not first.skipped
    assert first.grad_norm == pytest.approx(reference.norm(GRADS[:2]))
    step_with(optimizer, params, [GRADS[0], GRADS[1] * 1e30])
    assert not optimizer.last_step.skipped


@every_optimizer
@pytest.mark.parametrize("moment_format", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("master_format", ["float32", "split32", "split24", "stochastic"])
def test_a_nan_is_never_hidden(cls, backend, moment_format, master_format):
    param, grad = parameter(WEIGHT, "bfloat16"), GRADS[0].copy()
    grad.view("uint32")[0, 0] = 0x7FFFFFFF  # the NaN that CUDA makes, which rounding could carry
    formats = {"moment_format": moment_format, "master_format": master_format}
    optimizer = cls(parameters=[param], backend=backend, **formats)
    step_with(optimizer, [param], [grad])
    stored = stored_state(optimizer, [param])[0]
    assert np.isnan(values(param)[0, 0])
    assert np.isnan(reference.decode_moment(stored["moment1"], stored.get("moment1_scale"))[0, 0])


@every_optimizer
def test_gradients_are_never_written(cls, backend):
    param = parameter(WEIGHT, regularizer=paddle.regularizer.L2Decay(1.0))
    optimizer = cls(
        parameters=[param], grad_clip=make_clip("global", 0.1), maximize=True, backend=backend
    )
    step_with(optimizer, [param], GRADS)
    np.testing.assert_array_equal(param.main_grad.numpy(), GRADS[0])


def cleared(tensor):
    tensor._clear_data()
    return tensor


BAD_GRADIENTS = {
    "shorter": (lambda: paddle.ones([3, 4]), "shape"),
    "transposed": (lambda: paddle.ones([5, 3]), "shape"),
    "integer": (lambda: paddle.ones([3, 5], "int32"), "floating-point"),
    "array": (lambda: np.ones([3, 5], "float32"), "not a tensor"),
}


@every_optimizer
@pytest.mark.parametrize("fault", BAD_GRADIENTS)
@pytest.mark.parametrize("warm_steps", [0, 2])
def test_a_bad_last_gradient_raises_before_anything_changes(cls, backend, fault, warm_steps):
    params = [parameter(WEIGHT), parameter(WEIGHT, "float16")]
    optimizer = cls(parameters=params, backend=backend)
    for _ in range(warm_steps):
        step_with(optimizer, params, GRADS)
    before, (make, message) = stored_state(optimizer, params), BAD_GRADIENTS[fault]
    params[0].main_grad, params[1].main_grad = paddle.ones([3, 5]), make()
    with pytest.raises((ValueError, TypeError), match=f"{params[1].name}.*{message}"):
        optimizer.step()
    cases.assert_same_bits(before, stored_state(optimizer, params))


@pytest.mark.parametrize("fault", BAD_GRADIENTS)
def test_a_bad_gradient_among_many_is_named(backend, fault):
    """The kernels read tensors in blocks of 64."""
    params, (make, message) = [parameter(WEIGHT) for _ in range(130)], BAD_GRADIENTS[fault]
    optimizer = AdamWCustom(parameters=params, backend=backend)
    step_with(optimizer, params, [GRADS[0]] * len(params))
    before, params[70].main_grad = stored_state(optimizer, params), make()
    with pytest.raises((ValueError, TypeError), match=f"{params[70].name}.*{message}"):
        optimizer.step()
    cases.assert_same_bits(before, stored_state(optimizer, params))


BAD_STATE = {
    "shorter": lambda: paddle.zeros([2]),
    "integer": lambda: paddle.zeros([3, 5], "int8"),
    "freed": lambda: cleared(paddle.zeros([3, 5])),
    "array": lambda: np.zeros([3, 5], "float32"),
    "none": lambda: None,
}


@every_optimizer
@pytest.mark.parametrize("fault", BAD_STATE)
def test_state_replaced_by_something_wrong_is_refused(cls, backend, fault):
    params = [parameter(WEIGHT), parameter(WEIGHT)]
    optimizer = cls(parameters=params, backend=backend)
    step_with(optimizer, params, GRADS)
    before = values(params[0])
    optimizer._accumulators["moment1"][params[1].name] = BAD_STATE[fault]()
    with pytest.raises((ValueError, TypeError), match=f"moment1 of parameter {params[1].name}"):
        optimizer.step()
    np.testing.assert_array_equal(values(params[0]), before)


@every_optimizer
def test_storage_and_state_may_be_swapped_between_steps(cls, backend):
    param = parameter(WEIGHT, "float16")
    optimizer = cls(0.01, parameters=[param], backend=backend)
    for grad in GRADS:
        step_with(optimizer, [param], [grad])
        fresh = paddle.to_tensor(param.numpy())
        param.get_tensor()._share_data_with(fresh.get_tensor())
        optimizer._master_weights = {k: v.clone() for k, v in optimizer._master_weights.items()}
        for moments in optimizer._accumulators.values():
            for name, old in moments.items():
                moments[name] = old.clone()
                old.fill_(1e9)
    np.testing.assert_array_equal(values(param), after(cls, GRADS, "float16", backend=backend))


@every_optimizer
def test_a_parameter_whose_storage_shrank_is_refused(cls, backend):
    param, small = parameter(WEIGHT), paddle.ones([2])
    optimizer = cls(parameters=[param], backend=backend)
    step_with(optimizer, [param], GRADS)
    param.get_tensor()._share_data_with(small.get_tensor())
    with pytest.raises(ValueError, match=r"shape \[3, 5\], expected \[2\]"):
        step_with(optimizer, [param], [[1, 1]])


@every_optimizer
@pytest.mark.parametrize(
    "dtypes", ["float32 bfloat16", "float16 float32", "bfloat16 float16", "float32 float64"]
)
def test_the_model_may_change_dtype_and_keeps_its_moments(cls, backend, dtypes):
    old, new = dtypes.split()
    model, twin = Net(old), Net(new)
    optimizer = cls(0.01, parameters=model.parameters(), backend=backend)
    train(model, optimizer, range(2))
    checkpoint, resumed = (
        optimizer.state_dict(),
        cls(0.01, parameters=twin.parameters(), backend=backend),
    )
    resumed.set_state_dict(checkpoint)
    model.to(dtype=new)
    twin.set_state_dict(model.state_dict())
    train(model, optimizer, [2])
    train(twin, resumed, [2])
    assert_same_weights(model, twin)
    stored = stored_state(optimizer, model.parameters())[0]
    assert stored["step"] == 3 and ("master" in stored) == new.endswith("16")


@every_optimizer
def test_options_changed_between_steps_take_effect(cls, backend):
    params = [parameter([1.0], regularizer=paddle.regularizer.L2Decay(0.0)) for _ in range(3)]
    clip, groups = make_clip("global", 100), [{"params": [param]} for param in params]
    optimizer = cls(
        0.1, beta1=0, parameters=groups, grad_clip=clip, backend=backend, **decay(cls, 0)
    )
    step_with(optimizer, params, [[1]] * 3)
    step_with(optimizer, params, [[1]] * 3)
    before = values(params[0])
    params[0].optimize_attr["learning_rate"] = 0.0
    optimizer._param_groups[1]["beta1"] = 0.5
    params[2].need_clip, params[2].regularizer._coeff, clip.clip_norm = False, 1.0, 0.0
    step_with(optimizer, params, [[1]] * 3)
    moments = [each["moment1"].item() for each in stored_state(optimizer, params)]
    assert values(params[0]) == before
    assert moments == pytest.approx([0, 0.5, 1 + before.item()])


@every_optimizer
def test_a_step_without_gradients_changes_nothing(cls, backend):
    param = parameter(WEIGHT)
    optimizer = cls(parameters=[param], grad_clip=make_clip("global", 1), backend=backend)
    optimizer.step()
    assert stored_state(optimizer, [param])[0]["step"] == 0
    assert optimizer.last_step.grad_norm == 0


def test_a_gradient_of_another_dtype_at_the_same_address_is_read_as_that(backend):
    """Before Paddle 3.3 the kernels remember what they found at an address."""
    param, grad = parameter([1.0]), paddle.to_tensor(np.ones(1, "float16"))
    optimizer = AdamWCustom(beta1=0, parameters=[param], backend=backend)
    for view in (grad, grad, grad.view("bfloat16")):
        step_with(optimizer, [param], [view])
    assert stored_state(optimizer, [param])[0]["moment1"] == 2**-7
    with pytest.raises(ValueError, match="floating-point"):
        step_with(optimizer, [param], [grad.view("int16")])
