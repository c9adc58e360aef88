"""One small model, its data and its optimizers, for one process and for every wrapper.

No size is a multiple of what the wrappers pad to, and three heads on two ranks cut a head.
"""

import contextlib
import zlib
from dataclasses import dataclass, field

import numpy as np
import paddle
import paddle.distributed as dist
from helpers import RULES, accepted, class_of, takes, values
from paddle import nn
from paddle.distributed import fleet

from paddle_opt_ext.distributed import dist_tensors

VOCABULARY, WIDTH, STEPS, SAVED_AFTER = 38, 22, 4, 2
OPTIMIZERS = {rule: class_of(rule) for rule in RULES} | {"stock": paddle.optimizer.AdamW}


@dataclass(frozen=True)
class Variant:
    options: dict = field(default_factory=dict)
    clip: type = nn.ClipGradByGlobalNorm
    groups: bool = False
    main_grad: bool = False
    dtype: str = "float32"


VARIANTS = {
    "clip": Variant(),
    "groups": Variant(groups=True),
    "main_grad": Variant(main_grad=True),
    "groups-main_grad": Variant(groups=True, main_grad=True),
    "caution-norm": Variant({"caution": True}, nn.ClipGradByNorm),
    "norm": Variant(clip=nn.ClipGradByNorm),
    "composite": Variant({"caution": True, "backend": "composite"}),
    "amsgrad": Variant({"amsgrad": True}, main_grad=True),
    "offload": Variant({"tensorwise_offload_optimizer": True}, main_grad=True, dtype="bfloat16"),
    "bfloat16": Variant(main_grad=True, dtype="bfloat16"),
    "bfloat16_grads": Variant(dtype="bfloat16"),
    "float16": Variant(dtype="float16"),
    "split32": Variant({"master_format": "split32"}, main_grad=True, dtype="bfloat16"),
    "compact": Variant(
        {"moment_format": "int8", "master_format": "split24"}, main_grad=True, dtype="bfloat16"
    ),
}


class Gather(paddle.autograd.PyLayer):
    """Joins the outputs of the tensor-parallel ranks. The device has no kernel for fleet's way."""

    @staticmethod
    def forward(context, part, axis):
        context.axis, parts = axis, []
        context.group = fleet.get_hybrid_communicate_group().get_model_parallel_group()
        dist.all_gather(parts, part, group=context.group)
        return paddle.concat(parts, axis)

    @staticmethod
    def backward(context, grad):
        return paddle.split(grad, context.group.nranks, context.axis)[context.group.rank].clone()


class Shared(paddle.autograd.PyLayer):
    """An input of which each tensor-parallel rank works out a part of the gradient."""

    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, grad):
        group = fleet.get_hybrid_communicate_group().get_model_parallel_group()
        dist.all_reduce(total := grad.clone(), group=group)
        return total


def computable(param):
    """Returns the parameter in float32, since the device computes in nothing smaller."""
    weight = param if param.dtype == paddle.float32 else param.astype("float32")
    if share := getattr(param, "gradient_share", None):
        weight = weight * share + weight.detach() * (1 - share)
    return weight


@contextlib.contextmanager
def computable_weights(layer):
    params = dict(layer._parameters)
    layer._parameters.update({name: computable(p) for name, p in params.items() if p is not None})
    try:
        yield
    finally:
        layer._parameters.update(params)


def own_forward(layer, x):
    """Runs the forward pass that Paddle gave the layer."""
    with computable_weights(layer):
        return type(layer).forward(layer, x)


def own_part(array, param):
    if not hasattr(param, "split_axis"):
        return array
    group = fleet.get_hybrid_communicate_group().get_model_parallel_group()
    return np.split(array, group.nranks, param.split_axis)[group.rank].copy()


def prepared(layer, key, forward, **shapes):
    """The layer with seeded weights, and a forward pass that takes them in any dtype and layout."""
    layer.key, layer.forward = key, lambda x: forward(layer, x)
    for name, shape in shapes.items():
        random = np.random.default_rng(zlib.crc32(f"{key}.{name}".encode()))
        param, array = getattr(layer, name), 0.3 * random.standard_normal(shape, "float32")
        param.set_value(own_part(array + (key == "norm"), param))
    return layer


def embedding(cut):
    def forward(layer, ids):
        """The last column is each row's expert."""
        ids = ids[:, 0]
        if cut:
            rows = own_forward(layer, ids)
        else:
            rows = nn.functional.one_hot(ids, VOCABULARY) @ computable(layer.weight)
        return paddle.concat([rows, (ids % 2).astype("float32").unsqueeze(1)], axis=1)

    cls = fleet.meta_parallel.VocabParallelEmbedding if cut else nn.Embedding
    return prepared(cls(VOCABULARY, WIDTH), "embed", forward, weight=[VOCABULARY, WIDTH])


def head(layer, x):
    return x @ computable(layer.weight).T


def linear(key, inputs, outputs, cut=None):
    def forward(layer, x):
        if cut:
            return paddle.tanh(own_forward(layer, x))
        return paddle.tanh(x @ computable(layer.weight) + computable(layer.bias))

    parallel = fleet.meta_parallel
    if cut == "Column":
        layer = parallel.ColumnParallelLinear(inputs, outputs, has_bias=True, gather_output=False)
    elif cut == "Row":
        layer = parallel.RowParallelLinear(inputs, outputs, has_bias=True, input_is_parallel=True)
    else:
        layer = nn.Linear(inputs, outputs)
    return prepared(layer, key, forward, weight=[inputs, outputs], bias=[outputs])


def norm():
    def forward(layer, x):
        return x * computable(layer.weight)

    return prepared(nn.LayerNorm(36, bias_attr=False), "norm", forward, weight=[36])


class Experts(nn.Layer):
    def __init__(self, numbers=(0, 1)):
        super().__init__()
        self.numbers, self.gathers = numbers, False
        self.own = nn.LayerList([linear(f"expert{n}", WIDTH, WIDTH) for n in numbers])

    def forward(self, x):
        x, route = x[:, :-1], x[:, -1:]
        outputs = [expert(Shared.apply(x) if self.gathers else x) for expert in self.own]
        if self.gathers:  # each tensor-parallel rank has one
            outputs = Gather.apply(outputs[0], 1).split(2, axis=1)
        return x + outputs[0] * (1 - route) + outputs[-1] * route


class Model(nn.Layer):
    def __init__(self, cut=False, experts=(0, 1), tied=False):
        super().__init__()
        self.cut = cut
        self.embed, self.experts = embedding(cut), Experts(experts)
        self.q_proj, self.norm = linear("q_proj", WIDTH, 36, cut and "Column"), norm()
        self.up = linear("up", 36, 54, cut and "Column")
        self.down = linear("down", 54, WIDTH, cut and "Row")
        self.out = None if tied else linear("out", WIDTH, VOCABULARY)

    def forward(self, ids):
        x = self.q_proj(self.experts(self.embed(ids)))
        if self.cut:
            x = Gather.apply(x, 1)
        x = self.down(self.up(self.norm(x)))
        return self.out(x) if self.out else head(self.embed, x)


def named(model):
    layers = [layer for layer in model.sublayers() if hasattr(layer, "key")]
    return {
        f"{layer.key}.{name}": param
        for layer in layers
        for name, param in layer.named_parameters(include_sublayers=False)
    }


def weights(model):
    return {key: values(dist_tensors.whole(p.detach())) for key, p in named(model).items()}


def batch(step, rank=0, ranks=1):
    """Even rows go to expert 0, and odd rows to expert 1."""
    random = np.random.default_rng(step)
    ids = 2 * random.integers(0, VOCABULARY // 2, (16, 1)) + np.arange(16)[:, None] % 2
    targets = random.standard_normal((16, VOCABULARY), "float32")
    return [paddle.to_tensor(each[rank::ranks].copy()) for each in (ids, targets)]


def loss_of(output, target):
    return (output - target).square().mean()


def optimizer_for(rule, variant, model, **options):
    params = named(model)
    listed = list(params.values() if rule == "stock" else params.items())
    if variant.groups:
        slow = [key.endswith("bias") or key.startswith("up") for key in params]
        groups = [[p for p, s in zip(listed, slow) if s is which] for which in (False, True)]
        listed = [{"params": groups[0]}, {"params": groups[1], "learning_rate": 0.5}]
    biases = {param.name for key, param in params.items() if key.endswith("bias")}
    options = {"grad_clip": variant.clip(0.05), **variant.options, **options}
    options |= accepted(OPTIMIZERS[rule], epsilon=1e-4, adam_epsilon=1e-4)
    if rule == "rmsprop":
        options |= {"momentum": 0.5, "centered": variant.groups}
    if rule in RULES:
        options |= RULES[rule].chosen_by
    if takes(OPTIMIZERS[rule], "apply_decay_param_fun") and rule != "muon":
        options["weight_decay"] = 0.5
        options["apply_decay_param_fun"] = lambda name: name.removesuffix(".dist") not in biases
    if rule == "mini" and "q_proj.weight" in params:
        options["n_heads"] = 3
    return OPTIMIZERS[rule](
        0.5 if rule in ("momentum", "sgd") else 0.01, parameters=listed, **options
    )


def sharded(model):
    """What a model's sharded_state_dict() gives, under the names of `named`."""
    entries = {}
    for key, param in named(model).items():
        shape, offsets = list(param.shape), [0] * param.ndim
        if hasattr(param, "split_axis"):
            group = fleet.get_hybrid_communicate_group().get_model_parallel_group()
            offsets[param.split_axis] = shape[param.split_axis] * group.rank
            shape[param.split_axis] *= group.nranks
        entries[key] = dist.ShardedWeight(key, param, *map(tuple, (param.shape, shape, offsets)))
    return entries
