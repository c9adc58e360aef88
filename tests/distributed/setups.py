"""Paddle's real wrappers around the model. Each setup is built as Paddle's docs or Trainers do."""

import contextlib

import model as m
import numpy as np
import paddle
import paddle.distributed as dist
import second_device
from helpers import values
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, SharedLayerDesc
from paddle.distributed.fleet.utils import mix_precision_utils as mix
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients
from paddle.distributed.sharding import group_sharded_parallel


def fully_shard(model, **options):
    from paddle.distributed.fsdp.fully_shard import fully_shard  # which came with Paddle 3.3

    return fully_shard(model, **options)


def start(degrees):
    if not degrees:
        return dist.init_parallel_env()
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 1, "pp_degree": 1, **degrees}
    strategy.pipeline_configs = {"accumulate_steps": 2}
    fleet.init(is_collective=True, strategy=strategy)


def topology():
    return fleet.get_hybrid_communicate_group()


class Setup:
    """With no wrapper, and the whole batch."""

    tied = False
    needs_main_grad = False
    fuses_tensors = False
    stock_variant = "main_grad"  # in which stock AdamW works here

    def __init__(self, rule, variant, weights=None, **options):
        paddle.utils.unique_name.switch()  # stock's checkpoints go by generated names
        self.rule, self.model = rule, self.build()
        self.wrapped = self.model
        for key, param in m.named(self.model).items() if weights else ():
            param.set_value(weights[key].astype("float32"))
        if variant.dtype != "float32":
            self.model.to(dtype=variant.dtype)
        self.optimizer = self.inner = m.optimizer_for(rule, variant, self.model, **options)
        if variant.main_grad:
            self.use_main_grad()
        self.wrap()

    def use_main_grad(self):
        mix.MixPrecisionLayer(self.model, "bfloat16")
        self.optimizer = mix.MixPrecisionOptimizer(self.optimizer)

    def build(self):
        return m.Model(tied=self.tied)

    def wrap(self):
        pass

    def share(self):
        """This rank's place among those that share a batch, and their number."""
        return 0, 1

    def backward(self, step, scale=lambda loss: loss):
        ids, targets = m.batch(step, *self.share())
        scale(m.loss_of(self.wrapped(ids), targets)).backward()

    def step(self, step, watching=contextlib.nullcontext):
        """Takes a step, and returns what the context manager `watching` saw of the update."""
        self.backward(step)
        with watching() as seen:
            self.optimizer.step()
            self.optimizer.clear_grad()
        return seen

    @property
    def can_track(self):
        return self.rule != "stock" and not self.fuses_tensors

    def step_and_track(self, step):
        """Takes a step, and returns the norms of the first and the last.

        A resumed run tracks none, and must end with the same bits.
        """
        is_tracked = self.can_track and step in (0, m.STEPS - 1)
        self.optimizer.track_norms = is_tracked
        self.step(step)
        norms = self.optimizer.last_step.norms if is_tracked else None
        self.optimizer.track_norms = False
        return norms

    def evaluate(self):
        with paddle.no_grad():
            self.wrapped(m.batch(0)[0])

    def weights(self):
        return m.weights(self.model)

    def plan(self):
        """Returns the planned bytes, or the message of a refusal."""
        try:
            return self.optimizer.memory_summary(planned=True)
        except RuntimeError as refusal:
            return str(refusal)

    def float32_weights(self):
        """Returns them under the keys of `weights`, or the message of a refusal."""
        try:
            found = self.optimizer.float32_weights(self.wrapped)
        except ValueError as refusal:
            return str(refusal)
        state = self.wrapped.state_dict()
        assert list(found) == list(state)
        by_id = {id(state[key]): found[key].numpy() for key in state}
        return {key: by_id[id(param)] for key, param in m.named(self.model).items()}

    def own_masters(self):
        """Returns this rank's float32 masters from its checkpoints. Some wrappers' are slices."""
        states = self.inner.export_float32_state() | self.inner.state_dict()
        masters = states.get("master_weights", {})
        keys = {param.name: key for key, param in m.named(self.model).items()}
        found = {keys.get(name.removeprefix("slice@")): each for name, each in masters.items()}
        return {key: master.numpy().reshape(-1) for key, master in found.items()}

    def save(self, path):
        paddle.save(self.optimizer.state_dict(), path)

    def load(self, path):
        self.optimizer.set_state_dict(paddle.load(path))


class Tied(Setup):
    tied = True


class DataParallel(Setup):
    def share(self):
        return dist.get_rank(), dist.get_world_size()

    def wrap(self):
        self.wrapped = paddle.DataParallel(self.model)

    def backward(self, step, scale=lambda loss: loss):
        backward_on_replicas(self, super().backward, step, scale)


def backward_on_replicas(run, backward, *arguments):
    """DataParallel does not add up `main_grad`, so the Trainers do."""
    params = run.model.parameters()
    if not (isinstance(run.wrapped, paddle.DataParallel) and hasattr(params[0], "main_grad")):
        return backward(*arguments)
    with run.wrapped.no_sync():
        backward(*arguments)
    fused_allreduce_gradients([p for p in params if not getattr(p, "no_sync", False)], None)


def mark_experts(model, share, **attributes):
    """An expert's gradient is averaged over fewer ranks, which Trainers make up for."""
    for param in model.experts.parameters():
        vars(param).update(attributes, is_moe_param=True, is_distributed=True, gradient_share=share)


class DataParallelExperts(DataParallel):
    def build(self):
        mark_experts(model := m.Model(experts=[dist.get_rank()]), 0.5, no_sync=True)
        return model


class Fleet(Setup):
    sharding = {}  # noqa: RUF012

    def share(self):
        hcg = topology()
        ranks = hcg.get_data_parallel_world_size() * hcg.get_sharding_parallel_world_size()
        return hcg.get_data_parallel_rank() + hcg.get_sharding_parallel_rank(), ranks

    def wrap(self):
        configs = fleet.fleet._user_defined_strategy.hybrid_configs["sharding_configs"]
        configs.Clear()  # back to Paddle's defaults
        for name, value in {"accumulate_steps": 1, **self.sharding}.items():
            setattr(configs, name, value)
        self.wrapped = fleet.distributed_model(self.model)
        self.optimizer = fleet.distributed_optimizer(self.optimizer)

    def backward(self, step, scale=lambda loss: loss):
        backward_on_replicas(self, super().backward, step, scale)


class V1Fusion(Fleet):
    sharding = {"tensor_fusion": True}  # noqa: RUF012
    fuses_tensors = True


class V1Overlap(Fleet):
    sharding = {"comm_overlap": True}  # noqa: RUF012


class V2(Fleet):
    sharding = {"split_param": True}  # noqa: RUF012


class V2Overlap(V2):
    sharding = {"split_param": True, "comm_overlap": True}  # noqa: RUF012


class V2Releasing(V2):
    sharding = {"split_param": True, "release_gradients": True}  # noqa: RUF012


class V2Experts(V2):
    groups = ()

    def build(self):
        V2Experts.groups = self.groups or [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
        number = dist.get_rank() % 2
        color = {"color": "moe_expert", "group": self.groups[number]}
        mark_experts(model := m.Model(experts=[number]), 0.5, no_sync=True, color=color)
        return model


class TensorParallel(Fleet):
    def build(self):
        model = m.Model(cut=True, experts=[topology().get_model_parallel_rank()])
        model.experts.gathers = True
        mark_experts(model, 1.0)
        return model


class V2TensorParallel(TensorParallel, V2):
    pass


def described(build, *arguments):
    return LayerDesc(type("Built", (paddle.nn.Layer,), {"__new__": lambda _: build(*arguments)}))


class Pipeline(Fleet):
    tied = True

    def build(self):
        configs = fleet.fleet._user_defined_strategy.pipeline_configs
        configs["micro_batch_size"] = 8 // self.share()[1]
        fleet.fleet._user_defined_strategy.pipeline_configs = configs
        return self.layers()

    @staticmethod
    def layers():
        embedding = described(m.embedding, False).layer_func
        layers = [
            SharedLayerDesc("embed", embedding),
            described(m.Experts),
            described(m.linear, "q_proj", m.WIDTH, 36),
            described(m.norm),
            described(m.linear, "up", 36, 54),
            described(m.linear, "down", 54, m.WIDTH),
            SharedLayerDesc("embed", embedding, forward_func=m.head),
        ]
        return PipelineLayer(layers, topology=topology().topology(), loss_fn=m.loss_of)

    def wrap(self):
        super().wrap()
        if self.rule == "stock" and topology().get_stage_id():  # Paddle 3.3 would count it twice
            tied = self.model.shared_layers["embed"].weight
            slices = getattr(self.optimizer._inner_opt, "_slice_params", {})
            slices.get(tied.name, tied).is_firstly_shared = False

    def step(self, step, watching=contextlib.nullcontext):
        with watching() as seen:
            self.wrapped.train_batch(m.batch(step, *self.share()), self.optimizer)
        return seen

    def evaluate(self):
        self.wrapped.eval_batch(m.batch(0, *self.share()))


class V2Pipeline(Pipeline, V2):
    def wrap(self, overlap=False):
        configs = fleet.fleet._user_defined_strategy.hybrid_configs["pp_configs"]
        configs.sharding_comm_overlap = overlap
        super().wrap()


class V2PipelineOverlap(V2Pipeline):
    def wrap(self):
        super().wrap(overlap=True)


class Stage2(DataParallel):
    level, offload, stock_variant = "os_g", False, "clip"

    def wrap(self):
        self.wrapped, self.optimizer, _ = group_sharded_parallel(
            self.model, self.optimizer, self.level, offload=self.offload, segment_size=100
        )


class Stage2Offload(Stage2):
    offload, stock_variant = True, "float16"
    fuses_tensors = True


class Stage3(Stage2):
    level = "p_g_os"

    def weights(self):
        self.wrapped.get_all_parameters()
        return super().weights()


class Stage3Offload(Stage3):
    offload = True


class FullyShard(Fleet):
    """Paddle's own `fully_shard`, which has no arguments for the device or for what it slices."""

    needs_main_grad = True

    def wrap(self):
        module = fleet.meta_parallel.sharding.group_sharded_fully_shard
        module.alignment[second_device.NAME] = module.alignment["gpu"]
        for cls in (module.FullyShard, module.FullyShardOptimizer):
            group, sync_buffers, _, _, *rest = cls.__init__.__defaults__
            cls.__init__.__defaults__ = (group, sync_buffers, second_device.NAME, 100, *rest)
        self.wrapped = fully_shard(self.model)

    def weights(self):
        weights = {}
        for key, param in m.named(self.model).items():
            if param._is_initialized():
                weights[key] = values(param)
            else:
                dist.all_gather(slices := [], param.fw_storage.detach())
                flat = np.concatenate([*map(values, slices)])
                weights[key] = flat[: np.prod(param.shape)].reshape(param.shape)
        return weights


class Parallelize(Setup):
    """It builds `dist.shard_optimizer`."""

    moves_gradients = False

    def use_main_grad(self):
        """MixPrecisionLayer does not know DistTensors."""
        self.moves_gradients = True

    def backward(self, step, scale=lambda loss: loss):
        super().backward(step, scale)
        for param in self.model.parameters() if self.moves_gradients else ():
            param.main_grad = param.grad * 1
            param.grad._local_value().zero_()

    def wrap(self):
        dist.auto_parallel.set_mesh(dist.ProcessMesh([0, 1], dim_names=[self.axis]))
        self.wrapped, self.optimizer = dist.parallelize(
            self.model, self.inner, config=self.config()
        )

    axis = "mp"

    def config(self):
        plan = {"q_proj": dist.ColWiseParallel(), "down": dist.RowWiseParallel()}
        return {"mp_config": {"parallelize_plan": plan}}


class FullyShardOnMesh(Setup):
    """Without tensor fusion, `fully_shard` cuts DistTensors.

    Gloo cannot run their forward pass, so a whole copy of the model works out the gradients.
    """

    def backward(self, step):
        with paddle.utils.unique_name.guard():
            whole = Setup("sgd", m.VARIANTS["clip"], self.weights())
        whole.backward(step)
        for param, twin in zip(m.named(self.model).values(), m.named(whole.model).values()):
            param.grad = dist.shard_tensor(twin.grad, param.process_mesh, param.placements)

    def evaluate(self):
        pass

    def wrap(self):
        mesh = dist.ProcessMesh([0, 1], dim_names=["dp"])
        dist.auto_parallel.set_mesh(mesh)
        dist.shard_layer(self.model, mesh)
        fully_shard(self.model, mesh=mesh, enable_tensor_fusion_and_overlap=False)
        self.inner = m.optimizer_for(self.rule, m.VARIANTS["clip"], self.model)
        self.optimizer = dist.shard_optimizer(self.inner)


class ParallelizeStage1(Parallelize):
    axis = "dp"

    def config(self):
        return {"dp_config": {"sharding_level": 1}}
