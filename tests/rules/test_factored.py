"""AdamWMini(partition="factored"). The table of cases holds its steps to the equations."""

import math
import pickle

import cases
import numpy as np
import paddle
import pytest
from fixtures import write
from helpers import (
    Net,
    assert_same_weights,
    every_backend,
    needs_paddle,
    parameter,
    step_with,
    stored_state,
    to_default_place,
    train,
    values,
)
from paddle import nn

from paddle_opt_ext import AdamWCustom, AdamWMini
from paddle_opt_ext.common.request import Blocks
from paddle_opt_ext.rules.blocks import lines_in, spread_blocks, sum_blocks

RANDOM = np.random.default_rng(0)
COMPACT = {"moment_format": "int8", "master_format": "stochastic"}


def started(steps, dtype="float32", cls=AdamWMini, **options):
    model = Net(dtype)
    if cls is AdamWMini:
        options.setdefault("partition", "factored")
    optimizer = cls(0.01, parameters=model.named_parameters(), **options)
    train(model, optimizer, range(steps))
    return model, optimizer


def test_each_kind_of_parameter_gets_its_matrices_without_any_names():
    moments = {
        nn.Linear(5, 7).weight: 5 + 7,
        nn.Linear(5, 7).bias: 7,
        nn.Linear(5, 1).weight: 5,
        nn.Conv1D(4, 6, 3).weight: 6 + 4 * 3,
        nn.Conv2D(4, 6, 3).weight: 6 + 4 * 3 * 3,
        parameter(np.zeros((3, 5, 7))): 3 * (5 + 7),
    }
    optimizer = AdamWMini(parameters=list(moments), partition="factored")
    rows = [line.split()[-2:] for line in optimizer.partition_summary().splitlines()[1:]]
    assert [int(count) for _, count in rows] == list(moments.values())
    assert [kind for kind, _ in rows].count("element") == 2
    assert [s["moment2"].size for s in stored_state(optimizer, moments)] == list(moments.values())


@every_backend
def test_it_is_adamw_where_the_squared_gradients_have_rank_one(backend):
    rows, columns = RANDOM.uniform(0.1, 3, (6, 1)), RANDOM.uniform(0.1, 3, (1, 40))
    grads = [size * rows * columns * RANDOM.choice([-1, 1], (6, 40)) for size in (1, 0.2, 3)]
    results = []
    for cls, options in [(AdamWMini, {"partition": "factored"}), (AdamWCustom, {})]:
        param = parameter(np.ones((6, 40)))
        optimizer = cls(0.1, parameters=[param], backend=backend, **options)
        for grad in grads:
            step_with(optimizer, [param], [grad])
        results.append(values(param))
    np.testing.assert_allclose(*results, atol=1e-6)


def test_amsgrad_is_refused():
    with pytest.raises(ValueError, match="Turn amsgrad off"):
        started(1, amsgrad=True)


@pytest.mark.parametrize("shape", [[6, 8], [3, 4, 6], [4, 6, 2, 3]])
def test_the_sums_of_any_shards_and_slices_add_up_and_spread_back(shape):
    stacks, rows = shape[:2] if len(shape) == 3 else (1, shape[0])
    whole = RANDOM.uniform(0.1, 1, shape)
    matrices = whole.reshape(stacks, rows, -1)
    blocks = Blocks(True, matrices.shape[2], stacks=stacks, rows=rows)
    sums = np.concatenate([matrices.sum(2), matrices.sum(1)], axis=1)
    r, c = sums[:, :rows, None], sums[:, None, rows:]
    product = (r * c / c.mean(2, keepdims=True)).reshape(shape)
    for axis in range(3 if len(shape) == 3 else 2):
        total = 0
        for shard in np.array_split(np.arange(shape[axis]), 2):
            own, offsets = whole.take(shard, axis), [0] * len(shape)
            offsets[axis] = int(shard[0])
            lines = lines_in(blocks, shape, offsets, list(own.shape))
            cuts = [0, 1, 2, own.size // 2 + 1, own.size]
            for elements in map(range, cuts, cuts[1:]):
                sliced = lines.sliced(blocks, math.prod(own.shape), elements)
                part = paddle.to_tensor(own.reshape(-1)[elements])
                total += sum_blocks(part, blocks, sliced).numpy()
                spread = spread_blocks(
                    paddle.to_tensor(sums.reshape(-1)), blocks, sliced, part.shape
                )
                np.testing.assert_allclose(spread, product.take(shard, axis).reshape(-1)[elements])
        np.testing.assert_allclose(total, sums.reshape(-1))


def through(form, saver, model, optimizer, folder):
    """Gives the optimizer the saver's state."""
    if "flex" not in form:
        state = saver.state_dict() if form == "file" else saver.export_float32_state()
        paddle.save(state, str(folder / "state"))
        optimizer.set_state_dict(paddle.load(str(folder / "state")))
        return
    entries = saver.sharded_state_dict(write.sharded(model), stock_keys="stock" in form)
    paddle.distributed.save_state_dict(entries, str(folder))
    entries = optimizer.sharded_state_dict(write.sharded(model), saved_at=folder)
    paddle.distributed.load_state_dict(entries, str(folder))


every_form = pytest.mark.parametrize(
    "form",
    [
        "file",
        "export",
        *(pytest.param(form, marks=needs_paddle(3, 3)) for form in ("flex", "stock's flex")),
    ],
)


@every_form
@pytest.mark.parametrize(("dtype", "options"), [("float32", {}), ("bfloat16", COMPACT)])
def test_it_resumes(form, dtype, options, tmp_path):
    model, saver = started(3, dtype, **options)
    optimizer = AdamWMini(
        0.01, parameters=model.named_parameters(), partition="factored", **options
    )
    through(form, saver, model, optimizer, tmp_path)
    wanted, found = (stored_state(each, model.parameters()) for each in (saver, optimizer))
    if form in ("file", "flex"):
        cases.assert_same_bits(wanted, found)
    for one, other in zip(wanted, found):
        assert other["step"] == 3
        if one["param"].ndim == 2:  # under stock's keys it goes through v, and back by its means
            np.testing.assert_allclose(other["moment2"], one["moment2"], rtol=1e-6)


@every_form
def test_adamws_state_converts_by_its_means(form, tmp_path):
    model, saver = started(3, cls=AdamWCustom)
    optimizer = AdamWMini(0.01, parameters=model.named_parameters(), partition="factored")
    through(form, saver, model, optimizer, tmp_path)
    for old, new in zip(*(stored_state(each, model.parameters()) for each in (saver, optimizer))):
        v = old.pop("moment2").astype("float64")
        means = np.concatenate([v.mean(1), v.mean(0)]) if v.ndim == 2 else v
        np.testing.assert_allclose(new.pop("moment2"), means, rtol=1e-6)
        cases.assert_same_bits([old], [new])


@pytest.mark.parametrize(("saved", "loaded"), [("auto", "factored"), ("factored", "auto")])
def test_another_partitions_state_is_refused(saved, loaded):
    state = started(1, partition=saved)[1].state_dict()
    with pytest.raises(ValueError, match="expected the partition"):
        started(0, partition=loaded)[1].set_state_dict(state)


@needs_paddle(3, 3)
def test_a_pickle_goes_on_alike():
    model, optimizer = started(2)
    twin, params = pickle.loads(pickle.dumps((optimizer, model.parameters())))
    to_default_place(params)
    grads = [RANDOM.standard_normal(param.shape) for param in params]
    step_with(optimizer, model.parameters(), grads)
    step_with(twin, params, grads)
    for one, other in zip(model.parameters(), params):
        np.testing.assert_array_equal(values(one), values(other))


def test_a_partition_function_may_choose_it():
    chosen, _ = started(2, partition=lambda name, param: "factored")
    assert_same_weights(chosen, started(2)[0])
