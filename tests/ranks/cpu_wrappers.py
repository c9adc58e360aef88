"""Lets Paddle's GPU-only sharding wrappers run on gloo ranks.

Only their checks for a GPU, their copies between devices, two collectives and the place where a
group meets are replaced.
"""

import socket
import types
from unittest import mock

import paddle
import paddle.distributed as dist
from paddle.base.core import TCPStore
from paddle.distributed.fleet.meta_parallel import sharding
from paddle.distributed.fleet.utils import tensor_fusion_helper


class Patched:
    """A module as one importer sees it."""

    def __init__(self, module, **names):
        vars(self).update(names, module=module)

    def __getattr__(self, name):
        return getattr(self.module, name)


def reduce_scatter(part, whole, op=None, group=None, sync_op=True):
    dist.all_reduce(total := whole.clone(), group=group)
    paddle.assign(total.reshape([group.nranks, -1])[group.rank], part)
    return mock.Mock()


def with_own_store(make_group, stores=[]):  # noqa: B006
    """Paddle's gloo groups all meet under the same keys, which fails with more than two ranks."""

    def make(backend, store, rank, size, *arguments, group_id=0, **keywords):
        if group_id:
            # The server goes first, since a client that finds none sleeps for seconds.
            if rank == 0:
                with socket.create_server(("127.0.0.1", 0)) as server:
                    port = server.getsockname()[1]
                stores.append(TCPStore("127.0.0.1", port, True, 1))
                store.set(f"port{group_id}", str(port))
            else:
                stores.append(TCPStore("127.0.0.1", int(store.get(f"port{group_id}")), False, 1))
            store = stores[-1]
        return make_group(backend, store, rank, size, *arguments, group_id=group_id, **keywords)

    return make


def install():
    dist.collective._new_process_group_impl = with_own_store(
        dist.collective._new_process_group_impl
    )
    dist.reduce_scatter, dist.ParallelEnv._device_id = reduce_scatter, 0
    all_reduce = dist.stream.all_reduce
    dist.stream.all_reduce = lambda *a, **k: all_reduce(*a, **{**k, "use_calc_stream": False})
    tensor_fusion_helper.alignment["cpu"] = 256
    vars(tensor_fusion_helper)["__current_device_type__"] = "cpu"
    for stage in (sharding.group_sharded_optimizer_stage2, sharding.group_sharded_stage3):
        stage.core = Patched(stage.core, is_compiled_with_cuda=lambda: True)
        stage.paddle = Patched(paddle, get_device=lambda: "cpu:0")
    sharding.group_sharded_storage.cvt_to_device = lambda tensor, *_, **__: tensor
    paddle.device.cuda.empty_cache = lambda: None
    paddle.Tensor.cuda = lambda self, *_, **__: self
    paddle.Tensor.cpu = lambda self: self._copy_to(paddle.CPUPlace(), True)


def scaler(cls, **options):
    """Without this, a GradScaler turns itself off on the CPU."""
    paddle.amp.grad_scaler.amp_global_state().amp_dtype = "float16"
    gpu = types.SimpleNamespace(is_gpu_place=lambda: True)
    tracer = types.SimpleNamespace(_expected_place=gpu)
    with mock.patch.object(paddle.amp.grad_scaler, "_dygraph_tracer", lambda: tracer):
        return cls(init_loss_scaling=1024.0, decr_every_n_nan_or_inf=1, **options)
