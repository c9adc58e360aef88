"""Where gradients come from, and what is done to them before the rule."""

import numpy as np
import paddle
import pytest
from helpers import (
    GRADS,
    WEIGHT,
    accepted,
    after,
    every_backend,
    every_optimizer,
    every_optimizer_with,
    make_clip,
    parameter,
    step_with,
    stored_state,
    values,
)

pytestmark = every_backend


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


def assert_close_states(found, wanted):
    for one, other in zip(found, wanted):
        for role in other:
            np.testing.assert_allclose(one[role], other[role], rtol=1e-6, atol=1e-8, err_msg=role)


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


@every_optimizer_with("lazy_mode")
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
    optimizer = cls(parameters=groups, grad_clip=kind(1), backend=backend)
    step_with(optimizer, params, [[3], [4], [5], [6]])
    twins = [parameter([1.0], dtype) for dtype in ("float32", "float16", "float32", "float32")]
    unclipped = cls(parameters=twins, backend=backend)
    step_with(unclipped, twins, [[0.6], [0.8], [2], [6]])
    assert_close_states(stored_state(optimizer, params), stored_state(unclipped, twins))


@every_optimizer
@pytest.mark.parametrize("maximize", [False, True])
def test_a_custom_regularizer_is_called_after_the_clip(cls, backend, maximize):
    results = []
    for kind in (paddle.regularizer.L2Decay, type("Called", (paddle.regularizer.L2Decay,), {})):
        param = parameter(WEIGHT, regularizer=kind(0.1))
        options = {"grad_clip": make_clip("global", 1), "maximize": maximize, "backend": backend}
        optimizer = cls(0.01, parameters=[param], **options, **accepted(cls, epsilon=0.01))
        step_with(optimizer, [param], GRADS)
        results.append(stored_state(optimizer, [param]))
    assert_close_states(*results)


@every_optimizer
def test_gradients_are_never_written(cls, backend):
    param = parameter(WEIGHT, regularizer=paddle.regularizer.L2Decay(1.0))
    optimizer = cls(
        parameters=[param], grad_clip=make_clip("global", 0.1), maximize=True, backend=backend
    )
    step_with(optimizer, [param], GRADS)
    np.testing.assert_array_equal(param.main_grad.numpy(), GRADS[0])


@every_optimizer
def test_a_step_without_gradients_changes_nothing(cls, backend):
    param = parameter(WEIGHT)
    optimizer = cls(parameters=[param], grad_clip=make_clip("global", 1), backend=backend)
    optimizer.step()
    assert stored_state(optimizer, [param])[0]["step"] == 0
    assert optimizer.last_step.grad_norm == 0
