"""patch_grads_for_step."""

import types

import paddle
import pytest
from helpers import ALL_CLASSES, decay, parameter, values

from paddle_opt_ext import AdamWCustom, _patch_grads_for_step, patch_grads_for_step


class Recorder(paddle.optimizer.SGD):
    def step(self, *arguments, **keywords):
        return arguments, keywords


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("amp_master_grad", [False, True])
def test_fills_only_what_is_missing(grouped, amp_master_grad):
    params = bare, has_grad, empty_main, has_main, frozen = [
        parameter([1.0], "float16") for _ in range(5)
    ]
    has_grad.grad = paddle.full([1], 2.0).astype("float16")
    empty_main.main_grad, has_main.main_grad, frozen.stop_gradient = (
        None,
        paddle.full([1], 3.0),
        True,
    )
    optimizer = Recorder(parameters=[{"params": [p]} for p in params] if grouped else params)
    decorator = _patch_grads_for_step(amp_master_grad=amp_master_grad)
    optimizer.step = types.MethodType(decorator(optimizer.step.__func__), optimizer)

    assert optimizer.step(1, flag=2) == ((1,), {"flag": 2})
    assert values(bare.grad) == 0
    assert bare.grad.dtype == (paddle.float32 if amp_master_grad else paddle.float16)
    assert values(has_grad.grad) == 2 and has_main.main_grad.item() == 3
    assert empty_main.main_grad.dtype == paddle.float32 and empty_main.main_grad.item() == 0
    assert empty_main.grad is has_main.grad is frozen.grad is None


@pytest.mark.parametrize("cls", [*ALL_CLASSES.values(), paddle.optimizer.AdamW])
@pytest.mark.parametrize("form", ["method", "object"])
def test_an_unused_parameter_then_decays(cls, form):
    param = parameter([1.0])
    if form == "method":
        patched = type("Patched", (cls,), {"step": patch_grads_for_step()(cls.step)})
        optimizer = patched(0.1, parameters=[param], **decay(cls, 0.1))
    else:
        optimizer = patch_grads_for_step()(cls(0.1, parameters=[param], **decay(cls, 0.1)))
    optimizer.step()
    assert param.item() < 1


def test_gradients_that_a_closure_clears_are_filled_after_it():
    param = parameter([1.0])
    optimizer = patch_grads_for_step()(AdamWCustom(0.1, parameters=[param]))
    assert optimizer.step(lambda: optimizer.clear_grad(set_to_zero=False) or "loss") == "loss"
    assert param.item() == pytest.approx(0.999)


def test_forgotten_parentheses_are_explained():
    with pytest.raises(TypeError, match=r"patch_grads_for_step\(\)"):
        patch_grads_for_step(Recorder.step)
