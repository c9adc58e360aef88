"""The host's time for a step on 300 small DistTensors, beside dense ones and stock AdamW."""

import statistics

import timing  # isort: skip
import paddle
import paddle.distributed as dist

from paddle_opt_ext import AdamWCustom

MESH = dist.ProcessMesh([0], dim_names=["x"])


def parameters(on_mesh):
    def placed(tensor):
        return dist.shard_tensor(tensor, MESH, [dist.Shard(0)]) if on_mesh else tensor

    params = [placed(paddle.create_parameter([32, 32], "float32")) for _ in range(300)]
    for param in params:
        param.grad = placed(paddle.ones([32, 32]))
    return params


steps = {
    "dense": AdamWCustom(parameters=parameters(False)).step,
    "DistTensors": AdamWCustom(parameters=parameters(True)).step,
    "stock, DistTensors": paddle.optimizer.AdamW(parameters=parameters(True)).step,
}
ms = {name: statistics.median(times) for name, times in timing.take_turns(steps, 4).items()}
for name in ms:
    print(f"{name}: {ms[name]:.2f} ms ({ms[name] / ms['dense']:.1f})")
