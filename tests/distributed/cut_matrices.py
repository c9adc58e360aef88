"""Muon on matrices that a wrapper has cut, against NumPy. As in faults.py, every rank asserts."""

import contextlib
import itertools
import math
import os
import types
import zlib
from unittest import mock

import model as m
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
import reference
import second_device
from helpers import parameter, step_with, values
from paddle import nn
from setups import topology

from paddle_opt_ext import Muon
from paddle_opt_ext.backends import orthogonal
from paddle_opt_ext.optimizers.base import own_core
from paddle_opt_ext.step import waves

RANK = dist.get_rank()
# Each weight's whole shape, the axis that tensor parallelism cuts, and the columns of its parts.
WEIGHTS = {
    "qkv_proj": ((10, 24), 1, [np.r_[0:6, 12:18], np.r_[6:9, 18:21], np.r_[9:12, 21:24]]),
    "gate_up_proj": ((10, 28), 1, [np.r_[:14], np.r_[14:28]]),
    "down_proj": ((46, 10), 0, [np.r_[:10]]),
    "experts_by_column": ((3, 21, 14), 2, [np.r_[:14]]),
    "experts_by_row": ((3, 14, 9), 1, [np.r_[:9]]),
    "experts_apart": ((6, 7, 19), 0, [np.r_[:19]]),
    "o_proj": ((64, 16), 0, [np.r_[:16]]),
}


def gradient(key, shape, step):
    random = np.random.default_rng([zlib.crc32(key.encode()), step])
    return random.standard_normal(shape, "float32")


class Weight(nn.Layer):
    """A weight that starts at zero, and whose loss gives it the gradient of `gradient`."""

    def __init__(self, key, shape, axis, shards):
        super().__init__()
        self.key, self.whole_shape, self.axis, self.shards = key, shape, axis, shards
        local_shape = self.shard_of(np.zeros(shape)).shape
        zeros = nn.initializer.Constant(0)
        self.weight = self.create_parameter(local_shape, default_initializer=zeros)
        if shards > 1:
            vars(self.weight).update(is_distributed=True, split_axis=axis)

    def shard_of(self, whole):
        if self.shards == 1:
            return whole
        rank = topology().get_model_parallel_rank()
        fused = np.split(whole, 2, -1) if "gate_up" in self.key else [whole]
        return np.concatenate([np.split(x, self.shards, self.axis)[rank] for x in fused], -1)

    def forward(self, step):
        grad = self.shard_of(gradient(self.key, self.whole_shape, step))
        return (m.computable(self.weight) * paddle.to_tensor(grad)).sum()


class Weights(nn.Layer):
    def __init__(self, blocks, shards, kinds):
        super().__init__()
        self.config = {"num_attention_heads": 4, "num_key_value_heads": 2}
        self.blocks = nn.LayerList(nn.Layer() for _ in range(blocks))
        self.own = []
        for (number, block), name in itertools.product(enumerate(self.blocks), kinds):
            shape, axis, _ = kinds[name]
            self.own.append(
                block.add_sublayer(name, Weight(f"{number}.{name}", shape, axis, shards))
            )

    def forward(self, step):
        return sum(layer(step) for layer in self.own)


def started(setup, blocks=1, kinds=WEIGHTS, dtype="float32", **options):
    """Returns a run of that setup with those weights in place of the usual model."""
    run = object.__new__(setup)
    shards = 2 if "Tensor" in setup.__name__ else 1
    run.model = Weights(blocks, shards, kinds)
    run.model.to(dtype=dtype)
    clip = nn.ClipGradByGlobalNorm(1.0)
    with contextlib.redirect_stdout(None):
        run.inner = Muon.from_model(run.model, 1.0, weight_decay=0, grad_clip=clip, **options)
    run.optimizer, run.backward = run.inner, lambda step: run.wrapped(step).backward()
    run.use_main_grad()
    run.wrap()
    return run


def expected_weight(model, layer, steps):
    momentum = weight = np.zeros(layer.whole_shape)
    for step in steps:
        norm = math.hypot(
            *(reference.norm(gradient(x.key, x.whole_shape, step)) for x in model.own)
        )
        grad = gradient(layer.key, layer.whole_shape, step) / norm
        momentum = 0.95 * momentum + 0.05 * grad
        direction, weight = 0.95 * momentum + 0.05 * grad, weight.copy()
        for columns in WEIGHTS[layer.key.partition(".")[2]][2]:
            weight[..., columns] -= reference.orthogonalized(direction[..., columns], 3)
    return layer.shard_of(weight)


def assert_as_whole(run, steps, share=1e-5):
    found = run.weights()
    for layer in run.model.own:
        expected = expected_weight(run.model, layer, steps)
        error = reference.norm(found[f"{layer.key}.weight"] - expected)
        assert error < share * reference.norm(expected), (layer.key, error)


def from_all_ranks(value):
    gathered = []
    dist.all_gather_object(gathered, value)
    return gathered


def fused_matrices(setup, folder):
    """Also with a wave for each parameter, and on the other backend."""
    for most_elements, backend in [(waves.WAVE, "native"), (1, "native"), (600, "composite")]:
        with mock.patch.object(waves, "WAVE", most_elements):
            run = started(setup, backend=backend)
            for step in range(2):
                run.step(step)
        assert_as_whole(run, range(2))


def matrices_in_each_format(setup, folder):
    moments, masters = ["float32", "bfloat16", "int8"], ["float32", "split32", "split24"]
    pairs = list(itertools.product(moments, [*masters, "stochastic"]))
    for moment, master in pairs if os.environ.get("ALL_FORMATS") else [pairs[5], pairs[11]]:
        run = started(setup, dtype="bfloat16", moment_format=moment, master_format=master)
        for step in range(3):
            run.step(step)
        assert_as_whole(run, range(3), share=0.03 if moment == "int8" else 0.01)


def counted_waves(run):
    """Returns what the device counts in the waves of a step, and the matrices iterated here."""
    seen, run_waves = [], waves.Waves.run

    def counting(*arguments):
        with second_device.counting() as counts:
            run_waves(*arguments)
        seen.append(counts)

    run.step(0)
    with (
        mock.patch.object(waves.Waves, "run", counting),
        mock.patch.object(orthogonal, "_iterated", wraps=orthogonal._iterated) as iterated,
    ):
        run.step(1)
    return seen[0], sum(call.args[0].shape[0] for call in iterated.call_args_list)


def elements_that_may_travel(run):
    """Returns the most that can be away from their matrix's owner, by the ranks' pieces."""
    total = 0
    for layer, slot in zip(run.model.own, own_core(run.inner).inventory.registry.slots):
        piece, size = slot.piece, math.prod(layer.whole_shape)
        own = len(piece.slice.elements) if piece.slice else math.prod(piece.local_shape)
        held = [each for each in from_all_ranks(own) if each]
        if len(layer.whole_shape) == 3 and (layer.shards == 1 or layer.axis == 0):
            cut_experts = len(held) - layer.shards  # the others are whole on some rank
            total += cut_experts * math.prod(layer.whole_shape[1:])
        elif len(layer.whole_shape) == 3 and piece.slice:
            total += size
        else:
            total += size - min(held)
    return total


def matrices_are_iterated_once(setup, folder):
    groups = 3 if dist.get_world_size() == 4 else 1
    for blocks in (1, 5):
        run = started(setup, blocks)
        counts, iterated = counted_waves(run)
        matrices = sum(math.prod(shape[:-2]) * len(parts) for shape, _, parts in WEIGHTS.values())
        assert sum(from_all_ranks(iterated)) == blocks * matrices
        assert counts.waits == 0
        assert counts.collectives <= 2 * groups
        sent = sum(from_all_ranks(counts.bytes_sent))
        assert sent <= 2 * 4 * elements_that_may_travel(run)
        assert sent > 0 or "V2" in setup.__name__
        assert_as_whole(run, range(2))


def scratch_is_bounded_by_a_wave(setup, folder):
    """Only rank 0 can tell how much the device has allocated."""
    size, peaks, run_waves = 128 * 128, [], waves.Waves.run

    def watching(*arguments):
        if RANK == 0:
            paddle.device.reset_max_memory_allocated()
            before = paddle.device.memory_allocated()
        run_waves(*arguments)
        if RANK == 0:
            peaks.append(paddle.device.max_memory_allocated() - before)

    with mock.patch.object(waves, "WAVE", size), mock.patch.object(waves.Waves, "run", watching):
        started(setup, 32, {"o_proj": ((128, 128), 0, None)}).step(0)
    assert RANK or 4 * size < peaks[0] <= 10 * 4 * size, peaks


@contextlib.contextmanager
def editing_gradients(run, edit):
    """On rank 1, replaces the first matrix's gradient as the optimizer is about to read it."""
    inventory = own_core(run.inner).inventory
    to_update = inventory.adapter.to_update

    def edited(params, grads):
        params, grads = to_update(params, grads)
        held = [row for row, param in enumerate(params) if inventory.find(param).piece.held]
        row = max(held, key=lambda row: grads[row].size)
        return params, [edit(g) if RANK == 1 and at == row else g for at, g in enumerate(grads)]

    with mock.patch.object(inventory.adapter, "to_update", edited):
        yield


def one_rank_differs(setup, folder):
    """It overflows, its kernels refuse a strided gradient, and it lacks a gradient."""
    run = started(setup, skip_nonfinite=True)
    run.step(0)
    with editing_gradients(run, lambda grad: paddle.full_like(grad, np.inf)):
        run.step(1)
    assert run.inner.last_step.skipped
    with editing_gradients(run, lambda grad: paddle.stack([grad, grad], -1)[..., 0]):
        run.step(2)
    assert own_core(run.inner).inventory.is_validated == (RANK != 1)
    run.step(3)
    assert_as_whole(run, [0, 2, 3])

    with editing_gradients(run, lambda grad: None):
        run.step(4)
    run.step(5)
    assert all(np.isfinite(weight).all() for weight in run.weights().values())


def frozen_matrices_stay_out(setup, folder):
    """Ranks that hold nothing of a matrix must also notice that it is frozen, and thawed."""
    run = started(setup)
    run.step(0)
    for step, layer in enumerate(run.model.own, 1):
        before = values(layer.weight)
        run.backward(step)
        layer.weight.stop_gradient = True
        run.optimizer.step()
        layer.weight.stop_gradient = False
        run.optimizer.clear_grad()
        np.testing.assert_array_equal(values(layer.weight), before)


def a_split_function_gets_the_whole(setup, folder):
    def halves(matrix, orthogonalize):
        assert matrix.shape == [46, 10]
        return paddle.concat([orthogonalize(half) for half in matrix.split(2, 1)], 1)

    infos = {"blocks.0.down_proj.weight": types.SimpleNamespace(use_muon=True)}
    infos["blocks.0.down_proj.weight"].split_concat_func = halves
    run = started(setup, muon_param_info_map=infos)
    run.step(0)
    with mock.patch.dict(WEIGHTS, down_proj=((46, 10), 0, [np.r_[:5], np.r_[5:10]])):
        assert_as_whole(run, [0])


def each_qkv_update_mode_splits_the_whole(setup, folder):
    modes = {"split_head": np.arange(24).reshape(8, 3), "fused_qkv": [np.r_[:24]]}
    for mode, parts in {**modes, "split_qkv": WEIGHTS["qkv_proj"][2]}.items():
        run = started(setup, muon_qkv_update_mode=mode)
        run.step(0)
        with mock.patch.dict(WEIGHTS, qkv_proj=((10, 24), 1, parts)):
            assert_as_whole(run, [0])


def cut_matrices_are_refused(setup, folder):
    """Where the cut is unknown, or where a subclass steps one parameter at a time."""
    run = started(setup)
    del run.model.own[2].weight.split_axis
    with pytest.raises(ValueError, match=r"down_proj.* needs the attribute split_axis"):
        run.step(0)

    class Hooked(Muon):
        def _append_optimize_op(self, block, pair):
            super()._append_optimize_op(block, pair)

    with mock.patch.dict(m.OPTIMIZERS, muon=Hooked), pytest.raises(ValueError, match="nor join"):
        setup("muon", m.VARIANTS["main_grad"]).step(0)


def rounding_by_the_batch():
    """As cuBLAS does, which picks its algorithm by the number of matrices."""
    matmul = paddle.matmul
    return mock.patch.object(
        paddle, "matmul", lambda x, y, **how: matmul(x, y, **how) * (1 + x.shape[0] * 2**-20)
    )


def assert_replicas_stay_equal(replica, others):
    """Steps a matrix that all ranks have, with some of its shape that only this one has."""
    params = [replica, *others]
    orders = {param.name: types.SimpleNamespace(use_muon=True) for param in params}
    optimizer = Muon(1.0, params, muon_param_info_map=orders)
    replica.set_value(np.zeros(replica.shape, "float32"))
    with rounding_by_the_batch():
        step_with(optimizer, params, [gradient("replica", replica.shape, 0)] * len(params))
    first, second = from_all_ranks(values(replica))
    assert first.any() and (first == second).all()


def replicas_beside_an_idle_expert(setup, folder):
    replica, expert = (parameter(np.zeros((8, 8))) for _ in range(2))
    expert.no_sync = True
    assert_replicas_stay_equal(replica, [expert] * RANK)


def replicas_on_two_stages(setup, folder):
    model = setup.layers()
    replica = model.shared_layers["embed"].weight
    assert_replicas_stay_equal(replica, [nn.Embedding(*replica.shape).weight] * RANK)
