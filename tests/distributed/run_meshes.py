"""What each rank runs: python run_meshes.py FOLDER. Each scenario's verdict goes to a file.

A scenario trains on DistTensors and also alone, on the whole batch, and compares the two.
"""

import gc
import json
import sys
import traceback
import types
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import helpers
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from helpers import CLASSES, Net, make_clip, parameter, step_with
from mesh_suites import FOR_MUON, SCENARIOS

from paddle_opt_ext import AdamWMini, GradScaler, Muon, patch_grads_for_step
from paddle_opt_ext.distributed import dist_tensors as shards

RANK = dist.get_rank()
MESH = dist.ProcessMesh([0, 1], dim_names=["x"])
R, P, S = dist.Replicate(), dist.Partial(), dist.Shard

# name: (shape, the axis that tensor parallelism cuts). Three heads on two ranks cut a head.
TENSORS = {
    "embed.weight": ([7, 6], 0),
    "wte.weight": ([5, 8], 1),
    "q_proj.weight": ([5, 12], 1),
    "k_proj.weight": ([7, 12], 0),
    "qkv_proj.weight": ([4, 18], 1),
    "up.weight": ([6, 9], 1),
    "down.weight": ([9, 6], 0),
    "thin.weight": ([1, 6], 0),
    "up.bias": ([9], 0),
    "norm.weight": ([7], 0),
    "other.weight": ([4, 4], None),
}


def values(tensor):
    """Not a DistTensor's numpy(), which crashes if a shard is empty."""
    return helpers.values(shards.whole(tensor.detach()))


def draw(seed, tensors=TENSORS):
    random = np.random.default_rng(seed)
    uneven = [np.linspace(0.2, 2, np.prod(shape)).reshape(shape) for shape, _ in tensors.values()]
    return [(random.standard_normal(each.shape) * each).astype("float32") for each in uneven]


def optimizer_for(cls, params, names=TENSORS, grouped=False, **options):
    named = list(zip(names, params))
    if grouped:
        named = [{"params": named[:3], "learning_rate": 0.5}, {"params": named[3:], "beta1": 0.8}]
    heads = {"n_heads": 3} if cls is AdamWMini and names is TENSORS else {}
    options = {"grad_clip": make_clip("global", 1.0), "epsilon": 1e-3, **heads, **options}
    return cls(0.05, parameters=named, **options)


def alone(cls, steps=range(3), tensors=TENSORS, dtype="float32", **options):
    params = [parameter(weight, dtype) for weight in draw(99, tensors)]
    optimizer = optimizer_for(cls, params, **options)
    for step in steps:
        step_with(optimizer, params, draw(step, tensors))
    return params, optimizer


def assert_close(found, expected, atol=1e-5):
    for a, b in zip(found, expected):
        np.testing.assert_allclose(
            values(a) if paddle.is_tensor(a) else a, values(b), rtol=0, atol=atol
        )


def on_mesh(split, dtype="float32"):
    placements = [[S(axis) if split and axis is not None else R] for _, axis in TENSORS.values()]
    params = [dist.shard_tensor(parameter(w), MESH, at) for w, at in zip(draw(99), placements)]
    for param in params if dtype != "float32" else ():  # Paddle cannot cut these on the CPU
        rounded = shards.copy_as(param, dtype)
        param.get_tensor()._share_data_with(rounded.get_tensor())
    return params


def set_gradients(params, step, partial_sums=False):
    for param, grad in zip(params, draw(step)):
        if RANK not in param.process_mesh.process_ids:
            continue
        if partial_sums:
            share = paddle.to_tensor(grad * (0.25, 0.75)[RANK])
            param.grad = dist.auto_parallel.api.dtensor_from_local(share, MESH, [P])
        else:
            param.grad = dist.shard_tensor(
                paddle.to_tensor(grad), param.process_mesh, param.placements
            )


def run_on_mesh(optimizer, params, steps=range(3), partial_sums=False):
    for step in steps:
        set_gradients(params, step, partial_sums)
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)


def dist_tensors(
    cls, split=True, stage=None, partial_sums=False, dtype="float32", most_collectives=3, **options
):
    params = on_mesh(split, dtype)
    optimizer = inner = optimizer_for(cls, params, **options)
    if stage is not None:
        shard_fn = getattr(dist, f"ShardingStage{stage}")("x", MESH) if stage else None
        optimizer = dist.shard_optimizer(inner, shard_fn)
    plan = optimizer.memory_summary(planned=True)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        run_on_mesh(optimizer, params, partial_sums=partial_sums)
    assert all_reduce.call_count <= 3 * most_collectives, "in three steps"
    expected, twin = alone(cls, dtype=dtype, **options)
    masters = [
        [o.export_float32_state().get("master_weights", {}).get(p.name, p) for p in ps]
        for o, ps in ((inner, params), (twin, expected))
    ]
    assert_close(*masters)
    assert plan == helpers.state_bytes(optimizer.memory_summary())
    assert_close(optimizer.float32_weights(paddle.nn.ParameterList(params)).values(), masters[1])
    assert inner.last_step.grad_norm == pytest.approx(twin.last_step.grad_norm, rel=1e-6)
    if split or stage:
        assert inner.memory_summary()["moment1"] < 0.65 * twin.memory_summary()["moment1"]


class HalvesTheFirst(paddle.nn.clip.GradientClipBase):
    """Paddle's own clips fail on the empty shard that a later gradient has."""

    def _dygraph_clip(self, pairs):
        (param, grad), *others = pairs
        return [(param, grad * 0.5), *others]


def tracked(cls, split=True, stage=None, own_clip=False):
    clip = HalvesTheFirst() if own_clip else None
    params = on_mesh(split)
    optimizer = optimizer_for(cls, params, grad_clip=clip)
    if stage:
        optimizer = dist.shard_optimizer(optimizer, dist.ShardingStage1("x", MESH))
    optimizer.track_norms = True
    if stage and own_clip:
        with pytest.raises(ValueError, match="track_norms needs the raw gradients"):
            run_on_mesh(optimizer, params, [0])
        assert_close(draw(99), params, atol=0)
        return
    run_on_mesh(optimizer, params, [0], partial_sums=not (stage or own_clip))
    for name, param, grad, old in zip(TENSORS, params, draw(0), draw(99)):
        expected = [np.linalg.norm(each) for each in (grad, values(param) - old, old)]
        np.testing.assert_allclose(optimizer.last_step.norms[name], expected, 2e-6, err_msg=name)


def muon(rate, epsilon, **options):
    return Muon(rate, adam_epsilon=epsilon, **options)


def cut_matrices(cls, **options):
    """Each of the model's seven matrices has a shape of its own, and so a wave."""
    dist_tensors(cls, most_collectives=1 + 7, **options)


def fused_backward(cls, tensor_parallel):
    """A real forward and backward pass, on a sharded batch or sharded weights."""
    model, twin = Net(), Net()
    for layer, axis in ((model.first, 1), (model.second, 0), (model.third, 1)):
        layer.weight = dist.shard_tensor(layer.weight, MESH, [S(axis) if tensor_parallel else R])
        layer.bias = dist.shard_tensor(layer.bias, MESH, [R])
    optimizers = [net_optimizer(cls, each) for each in (model, twin)]
    for step in range(3):
        x = batch(step)
        net_step(model, optimizers[0], dist.shard_tensor(x, MESH, [R if tensor_parallel else S(0)]))
        net_step(twin, optimizers[1], x)
    assert_close(model.parameters(), twin.parameters())


def pipeline_meshes(cls):
    meshes = [dist.ProcessMesh([index % 2], dim_names=["x"]) for index in range(len(TENSORS))]
    params = [dist.shard_tensor(parameter(w), mesh, [R]) for w, mesh in zip(draw(99), meshes)]
    optimizer = optimizer_for(cls, params)
    plan = optimizer.memory_summary(planned=True)
    run_on_mesh(patch_grads_for_step()(optimizer), params)
    assert plan == helpers.state_bytes(optimizer.memory_summary())
    own = optimizer.float32_weights(paddle.nn.ParameterList(params))
    assert list(own) == [str(index) for index in range(RANK, len(params), 2)]
    assert_close([p._local_value() for p in params[RANK::2]], alone(cls)[0][RANK::2])
    assert len([key for key in optimizer.state_dict() if "moment1" in key]) == len(params[RANK::2])


def overflow_on_one_rank(cls, stage=None, scaler=False):
    params = on_mesh(split=stage is None)
    optimizer = optimizer_for(cls, params, skip_nonfinite=not scaler)
    if stage:
        optimizer = dist.shard_optimizer(optimizer, dist.ShardingStage1("x", MESH))
    with mock.patch.object(paddle.amp.grad_scaler, "_dygraph_tracer"):
        scaler = GradScaler(enable=scaler, init_loss_scaling=4.0)
    for step in range(3):
        set_gradients(params, step)
        for param in params if scaler.is_enable() else ():
            param.grad._local_value().scale_(scaler._scale.item())
        if step == 1 and RANK == 1:
            params[0].grad._local_value()[-1, -1] = np.inf
        scaler.step(optimizer)
        scaler.update()
        assert optimizer.last_step.skipped == (step == 1)
        optimizer.clear_grad(set_to_zero=False)
    assert_close(params, alone(cls, [0, 2])[0])


def patched_gradients(cls, form):
    params = on_mesh(split=True)
    optimizer = dist.shard_optimizer(optimizer_for(cls, params))
    if form == "object":
        optimizer = patch_grads_for_step()(optimizer)
    else:
        optimizer.step = types.MethodType(
            patch_grads_for_step()(optimizer.step.__func__), optimizer
        )
    set_gradients(params[:-3], 0)
    optimizer.step()
    assert all(param.grad.placements == param.placements for param in params)
    expected = [parameter(weight) for weight in draw(99)]
    twin = optimizer_for(cls, expected)
    step_with(twin, expected, draw(0)[:-3] + [0 * g for g in draw(0)[-3:]])
    assert_close(params, expected)
    optimizer.clear_grad(set_to_zero=False)  # which leaves gradients without storage
    optimizer.step()
    step_with(twin, expected, [0 * grad for grad in draw(0)])
    assert_close(params, expected)


def resume_on_mesh(cls, stage):
    def build():
        params = on_mesh(split=not stage)
        shard_fn = dist.ShardingStage1("x", MESH) if stage else None
        return params, dist.shard_optimizer(optimizer_for(cls, params), shard_fn)

    (params, optimizer), (rebuilt, resumed) = build(), build()
    before = [values(param) for param in params]
    optimizer.state_dict()
    assert_close(before, params, atol=0)  # stock's state_dict takes a step here
    run_on_mesh(optimizer, params, [0, 1])
    resumed.set_state_dict(optimizer.state_dict())
    for new, old in zip(rebuilt, params):
        new._local_value().copy_(old._local_value(), True)
    run_on_mesh(resumed, rebuilt, [2])
    assert_close(rebuilt, alone(cls)[0])


def save_shards(cls, name, params, optimizer, layouts):
    model = {}
    for key, param, (shape, offsets) in zip(TENSORS, params, layouts):
        model[key] = dist.ShardedWeight(
            key, param, tuple(param.shape), tuple(shape), tuple(offsets)
        )
    dist.save_state_dict(
        optimizer.sharded_state_dict(model), str(FOLDER / f"{name}-{cls.__name__}")
    )


def save_from_mesh(cls):
    params = on_mesh(split=False)
    optimizer = dist.shard_optimizer(optimizer_for(cls, params), dist.ShardingStage1("x", MESH))
    run_on_mesh(optimizer, params, [0, 1])
    save_shards(cls, "mesh", params, optimizer, [(p.shape, [0] * p.ndim) for p in params])


def int8_on_shards(cls):
    params = on_mesh(split=True)
    with pytest.raises(ValueError, match="moment_format='int8' does not work on a sharded"):
        run_on_mesh(optimizer_for(cls, params, moment_format="int8"), params)


def compact_on_shards(cls, **options):
    """The noise follows the local index, so this agrees only to the formats' precision."""
    params = on_mesh(split=True, dtype="bfloat16")
    optimizer = optimizer_for(cls, params, **options)
    run_on_mesh(dist.shard_optimizer(optimizer), params)
    for found, wanted in zip(params, alone(cls, dtype="bfloat16", **options)[0]):
        np.testing.assert_allclose(values(found), values(wanted), rtol=3 * 2**-7, atol=2e-3)
    masters = optimizer.export_float32_state().get("master_weights", {})
    weights = optimizer.float32_weights(paddle.nn.ParameterList(params)).values()
    assert_close(weights, [masters.get(param.name, param) for param in params], atol=1e-6)


def added_group(cls):
    params = on_mesh(split=False)
    named = list(zip(TENSORS, params))
    inner = optimizer_for(cls, params[:3], list(TENSORS)[:3], grad_clip=None)
    optimizer = dist.shard_optimizer(inner, dist.ShardingStage1("x", MESH))
    optimizer.add_param_group({"params": named[3:], "beta1": 0.8})
    run_on_mesh(optimizer, params)
    expected = [parameter(weight) for weight in draw(99)]
    twin = optimizer_for(cls, expected[:3], list(TENSORS)[:3], grad_clip=None)
    twin.add_param_group({"params": list(zip(TENSORS, expected))[3:], "beta1": 0.8})
    for step in range(3):
        step_with(twin, expected, draw(step))
    assert_close(params, expected)


def batch(step):
    return paddle.to_tensor(np.random.default_rng(step).standard_normal((8, 6)).astype("float32"))


def net_optimizer(cls, model, **options):
    names = dict(model.named_parameters())
    options = {"grad_clip": make_clip("global", 0.1), **options}
    return optimizer_for(cls, model.parameters(), names, grouped=True, **options)


def net_step(model, optimizer, x):
    (model(x) - 0.5).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()


def replicas_stay_identical(cls):
    paddle.seed(RANK)
    params, _ = alone(cls, dtype="bfloat16", moment_format="int8", master_format="stochastic")
    gathered = []
    dist.all_gather(gathered, paddle.concat([p.astype("float32").flatten() for p in params]))
    assert gathered[0].equal_all(gathered[1])


if __name__ == "__main__":
    gc.freeze()
    FOLDER = Path(sys.argv[1])
    paddle.set_device("cpu")
    dist.init_parallel_env()
    verdicts = {}
    runs = [(name, *each, *rule) for name, each in SCENARIOS.items() for rule in CLASSES.items()]
    runs += [(name, *each, "muon", muon) for name, each in FOR_MUON.items()]
    for name, function, options, rule, cls in runs:
        try:
            globals()[function](cls, **options)
            verdicts[f"{name}-{rule}"] = "passed"
        except (Exception, pytest.fail.Exception):
            verdicts[f"{name}-{rule}"] = traceback.format_exc()
        (FOLDER / f"rank{RANK}.json").write_text(json.dumps(verdicts))
    dist.barrier()
