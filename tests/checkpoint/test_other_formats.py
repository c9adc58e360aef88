"""State that arrives in another format than the optimizer's: converted, or refused."""

import contextlib
import itertools

import cases
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from fixtures.write import sharded
from helpers import Net, assert_same_weights, needs_paddle, stored_state, train

from paddle_opt_ext import AdamWCustom, AdamWMini, Momentum, Muon, install

MOMENTS = ("float32", "bfloat16", "int8")
MASTERS = ("float32", "split32", "split24", "stochastic")
USUAL = [
    (AdamWCustom, ("int8", "split24"), ("float32", "float32")),
    (AdamWCustom, ("float32", "float32"), ("int8", "stochastic")),
    (AdamWMini, ("bfloat16", "stochastic"), ("int8", "split32")),
    (Momentum, ("int8", "split32"), ("int8", "split24")),
    (Muon, ("int8", "float32"), ("bfloat16", "float32")),
]
ON_DEVICE = [pytest.param(*USUAL[0], marks=pytest.mark.device, id="device")]
PAIRS = itertools.permutations(itertools.product(MOMENTS, MASTERS), 2)
ALL = [pytest.param(AdamWCustom, *pair, marks=pytest.mark.slow) for pair in PAIRS]


def build(cls, formats, weights=None):
    model = Net("bfloat16")
    if weights:
        model.set_state_dict(weights.state_dict())
    options = dict(zip(("moment_format", "master_format"), formats))
    return model, cls(0.01, parameters=model.named_parameters(), **options)


def load(model, optimizer, folder):
    dist.load_state_dict(optimizer.sharded_state_dict(sharded(model), saved_at=folder), str(folder))


@needs_paddle(3, 3)
@pytest.mark.parametrize(("cls", "saved", "wanted"), USUAL + ON_DEVICE + ALL)
def test_a_sharded_checkpoint_converts_as_set_state_dict_does(cls, saved, wanted, tmp_path):
    source, saver = build(cls, saved)
    train(source, saver, range(2))
    dist.save_state_dict(saver.sharded_state_dict(sharded(source)), str(tmp_path))
    (model, optimizer), (twin, plain) = build(cls, wanted, source), build(cls, wanted, source)
    load(model, optimizer, tmp_path)
    plain.set_state_dict(saver.state_dict())
    train(model, optimizer, [2])
    train(twin, plain, [2])
    found = stored_state(optimizer, model.parameters())
    assert found[0]["step"] == 3
    cases.assert_same_bits(found, stored_state(plain, twin.parameters()))


@needs_paddle(3, 3)
def test_entries_in_other_formats_that_are_never_loaded_change_nothing(tmp_path):
    source, saver = build(AdamWCustom, ("int8", "split24"))
    dist.save_state_dict(saver.sharded_state_dict(sharded(source)), str(tmp_path))
    (model, optimizer), (twin, unbroken) = (build(AdamWCustom, ()) for _ in range(2))
    train(model, optimizer, [0])
    optimizer.sharded_state_dict(sharded(model), saved_at=tmp_path)
    train(model, optimizer, [1])
    train(twin, unbroken, range(2))
    assert_same_weights(model, twin)


@needs_paddle(3, 3)
def test_the_launcher_resumes_a_compact_sharded_checkpoint_without_options(tmp_path):
    source, model, twin = Net(), Net(), Net()
    with install(moment_format="int8"):
        saver = paddle.optimizer.AdamW(0.01, parameters=source.parameters())
    train(source, saver, range(2))
    dist.save_state_dict(saver.sharded_state_dict(sharded(source)), str(tmp_path))
    with install():
        optimizer = paddle.optimizer.AdamW(0.01, parameters=model.parameters())
    plain = AdamWCustom(0.01, parameters=twin.parameters())
    load(model, optimizer, tmp_path)
    plain.set_state_dict(saver.state_dict())
    train(model, optimizer, [2])
    train(twin, plain, [2])
    assert_same_weights(model, twin)


def prune(layer, optimizer, dtype):
    """Cuts the last input off the weight and its accumulators, in place, as PaddleSlim does."""
    weight = layer.weight
    moments = [optimizer._accumulators[role][weight.name] for role in ("moment1", "moment2")]
    for tensor in (weight, *moments):
        values = tensor.numpy()[:-1]
        if tensor is not weight:
            values = values.astype(dtype or values.dtype)
        tensor.get_tensor().set(
            np.ascontiguousarray(values), paddle.framework._current_expected_place()
        )
    weight.clear_gradient(False)


def pruned(context, dtype):
    def step(layer, optimizer):
        (layer.weight * layer.weight).sum().backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)

    layer = Net().first
    with context:
        optimizer = paddle.optimizer.AdamW(0.01, parameters=[layer.weight])
    step(layer, optimizer)
    prune(layer, optimizer, dtype)
    return layer, optimizer, step


@pytest.mark.parametrize(
    ("moments", "dtype"), [("bfloat16", "float32"), ("int8", "float32"), ("int8", None)]
)
def test_a_pruner_that_takes_codes_for_numbers_is_refused(moments, dtype):
    layer, optimizer, step = pruned(install(moment_format=moments), dtype)
    before = layer.weight.numpy()
    for use in (optimizer.state_dict, lambda: step(layer, optimizer)):
        with pytest.raises(ValueError, match="moment_format='float32' with a pruner"):
            use()
    np.testing.assert_array_equal(layer.weight.numpy(), before)


def test_a_pruner_works_on_float32_moments():
    """With an option, since without any the launcher hands such a program back to stock."""
    contexts = (lambda: install(skip_nonfinite=True), contextlib.nullcontext)
    runs = [pruned(context(), "float32") for context in contexts]
    for layer, optimizer, step in runs:
        step(layer, optimizer)
    assert runs[0][1].last_step is not None
    assert_same_weights(runs[0][0], runs[1][0], atol=1e-6)
