"""The problem that patch_grads_for_step solves, on two ranks: python examples/align_mode.py

Each rank's batch reaches only one of two experts. A rank leaves the expert that it has no gradient
for out of its step, so one rank's gradient is added to the other's for a different expert, the
clip sees a wrong norm, and the copies of the weights drift apart. With zeros filled in, they agree.
"""

import os
import sys

import paddle
import paddle.distributed as dist
import ranks

from paddle_opt_ext import AdamWCustom, patch_grads_for_step


def one_step(patched):
    mesh, rank = dist.ProcessMesh([0, 1], dim_names=["dp"]), dist.get_rank()
    dist.auto_parallel.set_mesh(mesh)
    ones = paddle.nn.initializer.Constant(1.0)
    experts = [paddle.create_parameter([2], "float32", default_initializer=ones) for _ in range(2)]
    experts = [dist.shard_tensor(expert, mesh, [dist.Replicate()]) for expert in experts]
    optimizer = AdamWCustom(0.1, parameters=experts, grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0))
    optimizer = dist.shard_optimizer(optimizer)
    if patched:
        optimizer = patch_grads_for_step()(optimizer)

    # This rank's share of the gradient: 3 for expert 0 on rank 0, and 4 for expert 1 on rank 1.
    share = paddle.to_tensor([3.0 + rank, 0.0])
    experts[rank].grad = dist.auto_parallel.api.dtensor_from_local(share, mesh, [dist.Partial()])
    optimizer.step()
    weights = " ".join(f"{expert._local_value()[0].item():.3f}" for expert in experts)
    line = f"norm {optimizer.last_step.grad_norm:.1f}, weights {weights}"
    print(f"{'patched' if patched else 'unpatched':9} rank {rank}: {line}\n", end="", flush=True)
    dist.barrier()


if __name__ == "__main__":
    if "PADDLE_TRAINER_ID" not in os.environ:
        sys.exit(any(ranks.launch(__file__)))
    paddle.set_flags({"FLAGS_enable_auto_parallel_align_mode": True})
    dist.init_parallel_env()
    one_step(patched=False)
    one_step(patched=True)
