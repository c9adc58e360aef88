"""step_in_backward, against ordinary steps."""

import gc
import weakref
from unittest import mock

import numpy as np
import paddle
import pytest
import second_device
from helpers import (
    BACKENDS,
    Net,
    accepted,
    assert_same_weights,
    every_optimizer,
    loss_of,
    stored_state,
    values,
)
from paddle import nn
from paddle.distributed.fleet.utils import mix_precision_utils as mix
from paddle.distributed.fleet.utils import recompute

from paddle_opt_ext import AdamWCustom, AdamWMini, Lamb, step_in_backward
from paddle_opt_ext.step import buckets, plan


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    """Or these small models would fit into one."""
    monkeypatch.setattr(buckets, "FEWEST_ELEMENTS", 1)


def adamw(model, **options):
    return AdamWCustom(0.01, parameters=model.named_parameters(), **options)


def ordinary_step(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.clear_grad(set_to_zero=False)


def assert_same_as_ordinary(build_model, build_optimizer=adamw, loss=loss_of, keep=lambda _: ()):
    """Trains one model each way, and returns the two optimizers: the ordinary one first."""
    models = []
    for _ in range(2):
        paddle.seed(0)
        models.append(build_model())
    ordinary, early = map(build_optimizer, models)
    before = [values(param) for param in models[1].parameters()]
    for step in range(4):
        ordinary_step(ordinary, loss(models[0], step))
        with step_in_backward(early, keep=keep(models[1])):
            loss(models[1], step).backward()
        assert early.memory_summary()["gradients"] == 0
        for optimizer in (ordinary, early):
            if isinstance(optimizer._learning_rate, paddle.optimizer.lr.LRScheduler):
                optimizer._learning_rate.step()
    assert_same_weights(*models)
    assert any((old != values(new)).any() for old, new in zip(before, models[1].parameters()))
    states = [stored_state(o, m.parameters()) for o, m in zip((ordinary, early), models)]
    np.testing.assert_equal(*states)
    return ordinary, early


@every_optimizer
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_gives_the_bits_of_ordinary_steps(cls, backend, dtype):
    def build(model):
        rate = paddle.optimizer.lr.ExponentialDecay(0.02, 0.7)
        options = {"backend": backend, "grad_clip": nn.ClipGradByNorm(0.01)}
        if dtype == "bfloat16":
            options |= accepted(cls, moment_format="int8", master_format="stochastic")
        return cls(rate, parameters=model.named_parameters(), **options)

    ordinary, early = assert_same_as_ordinary(lambda: Net(dtype), build)
    assert early.last_step.grad_norm == pytest.approx(ordinary.last_step.grad_norm, rel=1e-6)
    assert early.last_step.trust_ratios == ordinary.last_step.trust_ratios
    assert early.last_step.skipped is False
    assert cls is not Lamb or len(early.last_step.trust_ratios) == 6


def test_groups_keep_their_own_clips_and_rates():
    def build(model):
        slow = {"params": model.first.parameters(), "learning_rate": 0.1}
        clipped = {"params": model.parameters()[2:], "grad_clip": nn.ClipGradByValue(1e-3)}
        return AdamWCustom(0.01, parameters=[slow, clipped])

    _, early = assert_same_as_ordinary(Net, build)
    assert early.last_step.grad_norm is None


def test_later_layers_are_stepped_and_freed_while_the_pass_runs():
    model, seen = Net(), []
    optimizer, before = adamw(model), values(model.third.weight)
    view = model.third.weight.detach().reshape([-1])

    def look(grad):
        seen.append((model.third.weight._grad_ivar(), (values(view) != before.ravel()).any()))

    model.first.weight.register_hook(look)
    with step_in_backward(optimizer):
        loss_of(model, 0).backward()
    assert seen == [(None, True)]


class Tied(nn.Layer):
    """Its embedding is also its head. It has a layer that it never uses, and a frozen one."""

    def __init__(self, sparse=False, segments=None):
        super().__init__()
        self.embed = nn.Embedding(12, 8, sparse=sparse)
        self.blocks = nn.LayerList([nn.Linear(8, 8) for _ in range(4)])
        self.unused = nn.Linear(8, 8)
        self.blocks[1].weight.stop_gradient = True
        self.segments, self.ties = segments, not sparse

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            is_plain = self.segments is None
            x = paddle.tanh(block(x) if is_plain else recompute(block, x, **self.segments))
        return x @ self.embed.weight.T if self.ties else x


def tied_loss(model, step):
    ids = paddle.to_tensor(np.random.default_rng(step).integers(0, 12, 5))
    return (model(ids) - 0.5).square().mean()


# Paddle's recompute cannot save the state of the CPU's generator.
REENTRANT = {"preserve_rng_state": False, "use_reentrant": True}


@pytest.mark.parametrize(
    "segments", [None, REENTRANT, {**REENTRANT, "use_reentrant": False}], ids=str
)
def test_tied_unused_and_frozen_parameters_with_and_without_recompute(segments):
    assert_same_as_ordinary(lambda: Tied(segments=segments), loss=tied_loss)


@pytest.mark.skipif(second_device.IS_WANTED, reason="it has no kernel for a sparse gradient")
@pytest.mark.parametrize("lazy_mode", [False, True])
def test_sparse_gradients(lazy_mode):
    assert_same_as_ordinary(
        lambda: Tied(sparse=True), lambda model: adamw(model, lazy_mode=lazy_mode), tied_loss
    )


def test_a_parameter_may_be_frozen_and_thawed_between_steps():
    def loss(model, step):
        model.second.weight.stop_gradient = step % 2 == 0
        return loss_of(model, step)

    assert_same_as_ordinary(Net, loss=loss)


def test_backward_passes_before_the_block_accumulate():
    models = Tied(), Tied()
    models[1].set_state_dict(models[0].state_dict())
    ordinary, early = map(adamw, models)
    for step in range(3):
        for model in models:
            tied_loss(model, 10 + step).backward()
            model.unused.bias.sum().backward()  # which the last pass does not reach
        ordinary_step(ordinary, tied_loss(models[0], step))
        with step_in_backward(early):
            tied_loss(models[1], step).backward()
    assert_same_weights(*models)


def test_main_grad_is_used_and_freed():
    def build(model):
        mix.MixPrecisionLayer(model, "bfloat16")
        return mix.MixPrecisionOptimizer(adamw(model))

    assert_same_as_ordinary(lambda: Net("bfloat16"), build)


def test_ordinary_steps_and_a_load_may_come_between_blocks():
    models = Net("bfloat16"), Net("bfloat16")
    ordinary, mixed = map(adamw, models)
    for step in range(7):
        ordinary_step(ordinary, loss_of(models[0], step))
        if step == 3:
            ordinary_step(mixed, loss_of(models[1], step))
            continue
        if step == 5:
            mixed.set_state_dict(mixed.export_float32_state())
        with step_in_backward(mixed):
            loss_of(models[1], step).backward()
    assert_same_weights(*models)


class SameGradient(paddle.autograd.PyLayer):
    """A sum whose backward pass hands one tensor to both inputs."""

    @staticmethod
    def forward(context, x, y):
        return x + y

    @staticmethod
    def backward(context, grad):
        return grad, grad


@pytest.mark.parametrize("add", [paddle.add, SameGradient.apply], ids=["add", "PyLayer"])
def test_freeing_a_gradient_spares_others_in_the_same_memory(add):
    def loss(model, step):
        x = add(model.first.weight, paddle.tanh(model.second.weight.T))
        return (add(x, model.third.weight) - step).square().mean()

    assert_same_as_ordinary(Net, loss=loss)


def shared_by_segments():
    model = Tied(segments=REENTRANT)
    model.blocks[0] = model.blocks[3]
    return model


def test_a_weight_that_segments_share_raises_and_names_keep():
    model = shared_by_segments()
    optimizer = adamw(model)
    with (
        pytest.warns(UserWarning, match="failed after stepping"),
        pytest.raises(ValueError, match=r"after it was stepped.*`keep`"),
        step_in_backward(optimizer),
    ):
        tied_loss(model, 0).backward()
    assert model.blocks[0].weight.grad is None


def test_a_second_gradient_raises_and_names_its_parameter():
    model = Net()
    losses = loss_of(model, 0), model.first.weight.sum()
    with (
        pytest.warns(UserWarning, match="failed after stepping"),
        pytest.raises(ValueError, match=r"first\.weight .* after it was stepped.*accumulate"),
        step_in_backward(adamw(model)),
    ):
        for loss in losses:
            loss.backward()
    assert model.first.weight.grad is None


def test_keep_serves_a_weight_that_segments_share():
    assert_same_as_ordinary(
        shared_by_segments, loss=tied_loss, keep=lambda model: model.blocks[0].parameters()
    )


def test_a_weight_that_the_pass_still_needs_raises_unless_it_is_kept():
    def loss(model, step):
        x = paddle.tanh(model.first.weight @ model.second.weight.detach())
        return (x @ model.third.weight @ model.second.weight).square().mean()

    model = Net()
    with (
        pytest.warns(UserWarning, match="second.weight"),
        pytest.raises((RuntimeError, ValueError), match="inplace|`keep`"),
        step_in_backward(adamw(model)),
    ):
        loss(model, 0).backward()
    assert_same_as_ordinary(Net, loss=loss, keep=lambda model: [model.second.weight])


def step_counts(optimizer, model):
    states = stored_state(optimizer, model.parameters())
    names = [name for name, _ in model.named_parameters()]
    return {name: int(state["step"][0]) for name, state in zip(names, states)}


def test_after_an_error_it_names_the_stepped_and_none_is_stepped_twice():
    model = Net()
    optimizer = adamw(model)
    with (
        pytest.warns(UserWarning, match=r"after stepping 4 of 6 parameters: .*third\.weight"),
        pytest.raises(MemoryError),
        step_in_backward(optimizer, keep=model.first.parameters()) as stepped,
    ):
        loss_of(model, 0).backward()
        raise MemoryError
    counts = step_counts(optimizer, model)
    assert {name for name in counts if counts[name]} == set(stepped) and len(stepped) == 4

    optimizer.step()
    expected = Net()
    ordinary_step(adamw(expected), loss_of(expected, 0))
    assert_same_weights(model, expected)


class OwnClip(nn.ClipGradByNorm):
    pass


class OwnStep(AdamWCustom):
    def step(self):
        super().step()


REFUSED = {
    "ClipGradByGlobalNorm": lambda model: adamw(model, grad_clip=nn.ClipGradByGlobalNorm(1.0)),
    "OwnClip": lambda model: adamw(model, grad_clip=OwnClip(1.0)),
    "skip_nonfinite": lambda model: adamw(model, skip_nonfinite=True),
    "OwnStep overrides": lambda model: OwnStep(parameters=model.parameters()),
    "not AdamW": lambda model: paddle.optimizer.AdamW(parameters=model.parameters()),
}


def assert_refused(optimizer, message, **keywords):
    refusal = pytest.raises((ValueError, TypeError), match=message)
    with refusal, step_in_backward(optimizer, **keywords):
        pytest.fail("the block was entered")


@pytest.mark.parametrize("message", REFUSED)
def test_what_needs_all_gradients_is_refused_on_entering(message):
    assert_refused(REFUSED[message](Net()), message)


def test_keep_takes_only_the_optimizers_parameters():
    model = Net()
    assert_refused(adamw(model), "a list of parameters", keep=model.first.weight)
    assert_refused(adamw(model), "not a parameter of this optimizer", keep=Net().parameters())


@pytest.mark.parametrize("method", ["step", "clear_grad"])
def test_the_calls_that_it_replaces_are_refused_inside(method):
    optimizer = adamw(Net())
    with pytest.raises(ValueError, match="inside step_in_backward"), step_in_backward(optimizer):
        getattr(optimizer, method)()
    getattr(optimizer, method)()


def test_a_steady_iteration_builds_no_plan_and_never_waits():
    model = Net()
    optimizer = adamw(model)

    def iterate(loss):
        with step_in_backward(optimizer):
            loss.backward()

    for step in range(2):
        iterate(loss_of(model, step))
    with mock.patch.object(plan, "StepPlan", side_effect=AssertionError):
        iterate(loss_of(model, 2))
    if second_device.IS_WANTED:
        losses = loss_of(model, 3), loss_of(Net(), 3)
        with second_device.counting() as ours:
            iterate(losses[0])
        with second_device.counting() as backward_alone:
            losses[1].backward()
        assert ours.waits == backward_alone.waits


def test_the_hooks_keep_nothing_alive_and_do_nothing_outside_a_block():
    model = Net()
    optimizer = adamw(model)
    with step_in_backward(optimizer):
        loss_of(model, 0).backward()
    before = values(model.third.weight)
    loss_of(model, 1).backward()
    assert (values(model.third.weight) == before).all() and model.third.weight.grad is not None

    state, weight = weakref.ref(optimizer._paddle_opt_ext.inventory), weakref.ref(model.third)
    del optimizer
    gc.collect()
    assert state() is None
    loss_of(model, 2).backward()
    del model
    assert weight() is None


class Product(paddle.autograd.PyLayer):
    """x @ weight for a bfloat16 weight, which keeps no float32 copy, as a GPU's would not."""

    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x @ weight.astype("float32")

    @staticmethod
    def backward(context, grad):
        x, weight = context.saved_tensor()
        return grad @ weight.astype("float32").T, (x.T @ grad).astype("bfloat16")


def peak_bytes_a_parameter(cls, early):
    """Returns the device's peak over three steps, the first included, and the last weights."""
    gc.collect()
    before = paddle.device.memory_allocated()
    paddle.seed(0)
    layers = nn.LayerList([nn.Linear(256, 256, bias_attr=False) for _ in range(64)])
    layers.to(dtype="bfloat16")
    paddle.device.reset_max_memory_allocated()
    optimizer = cls(
        parameters=layers.named_parameters(), moment_format="int8", master_format="stochastic"
    )
    for _ in range(3):
        x = paddle.randn([2, 256])
        x.stop_gradient = False
        for layer in layers:
            x = x + 0.1 * Product.apply(x, layer.weight)
        if early:
            with step_in_backward(optimizer):
                x.square().mean().backward()
        else:
            ordinary_step(optimizer, x.square().mean())
    peak = paddle.device.max_memory_allocated() - before
    return peak / (64 * 256 * 256), [layer.weight.numpy() for layer in layers]


@pytest.mark.device
@pytest.mark.parametrize(("cls", "limit"), [(AdamWCustom, 4.5), (AdamWMini, 3.5)])
def test_the_peak_by_paddles_own_count(cls, limit, monkeypatch):
    monkeypatch.undo()  # to the true size of a bucket
    ordinary, expected = peak_bytes_a_parameter(cls, early=False)
    peak, weights = peak_bytes_a_parameter(cls, early=True)
    print(f"{cls.__name__}: {peak:.2f} bytes a parameter, against {ordinary:.2f}")
    assert limit - 0.5 < peak <= limit < ordinary - 1.5
    np.testing.assert_equal(weights, expected)
