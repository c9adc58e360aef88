"""Which blocks Adam-mini finds."""

import pickle
import warnings
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from helpers import every_backend, step_with, stored_state
from paddle import nn

from paddle_opt_ext import AdamWMini
from paddle_opt_ext.common.request import Blocks
from paddle_opt_ext.optimizers.base import own_core
from paddle_opt_ext.rules.adam_mini import ADAM_MINI
from paddle_opt_ext.rules.layers import LayerInfo, read_model, role_of


class Module(nn.Layer):
    def __init__(self, **members):
        super().__init__()
        for name, member in members.items():
            setattr(
                self, name, self.create_parameter(member) if isinstance(member, list) else member
            )


class LMHead(Module):
    pass


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias_attr=False)


def summary(optimizer):
    rows = [line.split() for line in optimizer.partition_summary().splitlines()[1:]]
    return {row[0]: (row[-2], int(row[-1])) for row in rows}


def blocks(optimizer, name, whole_shape=None):
    inventory = own_core(optimizer).inventory
    (slot,) = (s for s in inventory.registry.slots if s.structured_name == name)
    return inventory.router.route(slot, whole_shape or list(slot.param.shape)).blocks


def llama(tied):
    """head_dim is 6, not 16 / 4."""
    projections = {"q_proj": linear(16, 24), "k_proj": linear(16, 12), "v_proj": linear(16, 12)}
    attention = Module(num_heads=4, num_key_value_heads=2, o_proj=nn.Linear(24, 16), **projections)
    embed, head = nn.Embedding(50, 16), linear(16, 50)
    if tied:
        head.weight = embed.weight
    return Module(head=head, embed=embed, attention=attention, norm=nn.LayerNorm(16))


LLAMA = {
    "head.weight": ("column", 50),
    "embed.weight": ("row", 50),
    "attention.o_proj.weight": ("column", 16),
    "attention.o_proj.bias": ("element", 16),
    "attention.q_proj.weight": ("query", 4),
    "attention.k_proj.weight": ("key", 2),
    "attention.v_proj.weight": ("column", 12),
    "norm.weight": ("tensor", 1),
    "norm.bias": ("element", 16),
}


@pytest.mark.parametrize("tied", [False, True])
def test_from_the_model_and_from_names(tied):
    model, expected = llama(tied), dict(LLAMA)
    if tied:
        expected["head.weight"] = expected.pop("embed.weight")
    assert summary(AdamWMini.from_model(model)) == expected
    assert summary(AdamWMini.from_model(model, n_heads=4)) == expected
    assert (
        summary(AdamWMini(parameters=model.named_parameters(), n_heads=4, n_kv_heads=2)) == expected
    )


def test_plain_parameters_give_queries_and_keys_by_column():
    model = llama(tied=False)
    expected = {
        **LLAMA,
        "attention.q_proj.weight": ("column", 24),
        "attention.k_proj.weight": ("column", 12),
    }
    assert list(summary(AdamWMini(parameters=model.parameters())).values()) == list(
        expected.values()
    )
    with pytest.warns(UserWarning, match="n_heads has no effect"):
        AdamWMini(parameters=model.parameters(), n_heads=4)


def test_other_layers():
    model = Module(
        config={"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 9},
        qkv_proj=linear(8, 24),
        c_attn=linear(8, 24),
        q_proj=Module(lora_A=[8, 4], lora_B=[4, 12]),
        k_proj=Module(lora_A=linear(8, 4), lora_B=linear(4, 6)),
        monkey=linear(8, 12),
        patch_embed=linear(8, 5),
        conv=nn.Conv2D(3, 7, 3, bias_attr=False),
        up=nn.Conv2DTranspose(3, 7, 3, bias_attr=False),
        lm_head=LMHead(weight=[9, 20]),
        attention=nn.MultiHeadAttention(12, 3, bias_attr=False),
        table=[4, 5],
    )
    assert summary(AdamWMini.from_model(model)) == {
        "table": ("tensor", 1),
        "qkv_proj.weight": ("qkv_interleaved", 12),
        "c_attn.weight": ("qkv_concatenated", 12),
        "q_proj.lora_A": ("column", 4),
        "q_proj.lora_B": ("query", 4),
        "k_proj.lora_A.weight": ("column", 4),
        "k_proj.lora_B.weight": ("key", 2),
        "monkey.weight": ("column", 12),
        "patch_embed.weight": ("column", 5),
        "conv.weight": ("row", 7),
        "up.weight": ("column", 7),
        "lm_head.weight": ("row", 9),
        "attention.q_proj.weight": ("query", 3),
        "attention.k_proj.weight": ("key", 3),
        "attention.v_proj.weight": ("column", 12),
        "attention.out_proj.weight": ("column", 12),
    }


def test_interleaved_qkv_by_hand():
    """q1 q2 k1 v1 q3 q4 k2 v2, two columns each: heads share a moment, and values do not."""
    model = Module(qkv_proj=linear(1, 16))
    optimizer = AdamWMini(beta2=0, parameters=model.named_parameters(), n_heads=4, n_kv_heads=2)
    step_with(optimizer, model.parameters(), [np.sqrt([np.arange(16)])])
    expected = [0.5, 2.5, 4.5, 6, 7, 8.5, 10.5, 12.5, 14, 15]
    assert stored_state(optimizer, model.parameters())[0]["moment2"] == pytest.approx(expected)


def test_tensor_and_callable_partitions():
    model = llama(tied=False)
    assert set(summary(AdamWMini.from_model(model, partition="tensor")).values()) == {("tensor", 1)}
    chosen = AdamWMini.from_model(
        model, partition=lambda name, _: "row" if "v_proj" in name else None
    )
    assert summary(chosen) == {**LLAMA, "attention.v_proj.weight": ("row", 16)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"n_heads": 5, "partition": lambda name, _: "query" if "q_proj" in name else None},
            r"q_proj.*does not split into the 5 heads",
        ),
        ({"partition": lambda *_: "expert_column"}, "does not fit the shape"),
        ({"n_heads": 4, "partition": lambda *_: "latent_kv"}, "qk_nope_head_dim"),
        ({"value_blocks": "row"}, "value_blocks"),
        ({"n_heads": 4, "n_kv_heads": 3}, "multiple of n_kv_heads"),
        ({"n_heads": 0}, "n_heads"),
        ({"partition": "rows"}, "partition"),
        ({"partition": lambda *_: "diagonal"}, "partition of head.weight"),
        ({"partition": lambda *_: "query"}, "needs n_heads"),
        ({"partition": lambda *_: "column"}, "does not fit the shape"),
    ],
)
def test_a_bad_partition_is_refused_at_construction(options, message):
    with pytest.raises(ValueError, match=message):
        AdamWMini(parameters=llama(tied=False).named_parameters(), **options)


def test_copied_layers_keep_their_partition():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), 2)
    kinds = list(summary(AdamWMini(parameters=paddle.nn.Layer.parameters(encoder))).values())
    assert kinds[: len(kinds) // 2] == kinds[len(kinds) // 2 :]
    assert {kind for kind, _ in kinds} == {"column", "element", "tensor"}


class Phi3Attention(Module):
    pass


def latent_attention():
    """Three heads, with 4 + 2 columns for a query, 4 for a key and 5 for a value."""
    config = {"head_dim": 2, "qk_nope_head_dim": 4, "qk_rope_head_dim": 2, "v_head_dim": 5}
    projections = {"q_a_proj": linear(8, 6), "q_b_proj": linear(6, 18), "kv_b_proj": linear(7, 27)}
    return Module(config=config, num_heads=3, kv_a_proj_with_mqa=linear(8, 9), **projections)


def levit(ratio):
    """Six heads of 4 key columns, and values that are `ratio` times as wide."""
    width = 6 * 4 * (2 + ratio)
    qkv = nn.Sequential(("c", linear(8, width)), ("bn", nn.BatchNorm1D(width)))
    return Module(num_heads=6, key_dim=4, d=4 * ratio, attn_ratio=ratio, qkv=qkv)


GROUPED = {"num_heads": 4, "num_key_value_heads": 2, "head_dim": 3}
CHATGLM = {"num_attention_heads": 4, "multi_query_group_num": 2, "kv_channels": 3}
# A model, and for one parameter: name, kind, blocks and their number.
LAYOUTS = {
    "stacked experts": (
        lambda: Module(experts=Module(gate_up_proj=[3, 8, 10])),
        ("experts.gate_up_proj", "expert_column", Blocks(True, 10, stacks=3), 30),
    ),
    "experts as [experts, out, in], where only the other matrix shows it": (
        lambda: Module(hidden_size=8, experts=Module(gate_up_proj=[3, 8, 8], down_proj=[3, 8, 4])),
        ("experts.gate_up_proj", "row", Blocks(False, 3), 3),
    ),
    "router as [experts, hidden]": (
        lambda: Module(num_experts=12, router=Module(weight=[12, 8])),
        ("router.weight", "row", Blocks(False, 12), 12),
    ),
    "router as [hidden, experts]": (
        lambda: Module(n_routed_experts=12, gate=Module(weight=[8, 12])),
        ("gate.weight", "column", Blocks(True, 12), 12),
    ),
    "router without a count": (
        lambda: Module(gate=Module(weight=[3, 8])),
        ("gate.weight", "row", Blocks(False, 3), 3),
    ),
    "router as a Linear": (
        lambda: Module(router=linear(3, 8)),
        ("router.weight", "column", Blocks(True, 8), 8),
    ),
    "Phi-3": (
        lambda: Phi3Attention(qkv_proj=linear(8, 24), **GROUPED),
        ("qkv_proj.weight", "qkv_concatenated", Blocks(True, 24, 3, 6, 6), 12),
    ),
    "RT-DETR": (
        lambda: Module(num_heads=4, head_dim=2, in_proj_weight=[8, 24], in_proj_bias=[24]),
        ("in_proj_weight", "qkv_concatenated", Blocks(True, 24, 2, 8, 8), 16),
    ),
    "ChatGLM2": (
        lambda: Module(config=CHATGLM, query_key_value=linear(12, 24)),
        ("query_key_value.weight", "qkv_concatenated", Blocks(True, 24, 3, 6, 6), 12),
    ),
    "gated query": (
        lambda: Module(q_proj=linear(8, 24), **GROUPED),
        ("q_proj.weight", "query", Blocks(True, 24, 3), 8),
    ),
    "gated query, fused": (
        lambda: Module(qkv_proj=linear(8, 36), **GROUPED),
        ("qkv_proj.weight", "qkv_interleaved", Blocks(True, 36, 3, 5, 3), 16),
    ),
    "key heads that the layer does not count": (
        lambda: Module(num_heads=4, head_dim=4, k_proj=linear(8, 8)),
        ("k_proj.weight", "key", Blocks(True, 8, 4), 2),
    ),
    "latent query": (latent_attention, ("q_b_proj.weight", "query", Blocks(True, 18, 6), 3)),
    "latent keys and values": (
        latent_attention,
        ("kv_b_proj.weight", "latent_kv", Blocks(True, 27, 4, 1, 5), 18),
    ),
    "into the latent space": (latent_attention, ("q_a_proj.weight", "column", Blocks(True, 6), 6)),
    "LeViT": (lambda: levit(2), ("qkv.c.weight", "column", Blocks(True, 96), 96)),
    "LeViT, where the heads would divide the width": (
        lambda: levit(4),
        ("qkv.c.weight", "column", Blocks(True, 144), 144),
    ),
    "a query that does not fit head_dim": (
        lambda: Module(q_proj=linear(8, 16), **GROUPED),
        ("q_proj.weight", "column", Blocks(True, 16), 16),
    ),
    "a vision tower under a text model's config": (
        lambda: Module(config=GROUPED, tower=Module(num_heads=2, qkv=linear(8, 24))),
        ("tower.qkv.weight", "qkv_concatenated", Blocks(True, 24, 4, 4, 8), 12),
    ),
    "positions as [1, tokens, hidden]": (
        lambda: Module(pos_embed=[1, 5, 8]),
        ("pos_embed", "column", Blocks(True, 40, 8), 5),
    ),
    "grouped transposed convolution": (
        lambda: nn.Conv2DTranspose(4, 6, 3, groups=2),
        ("weight", "group_column", Blocks(True, 27, 9, stacks=2), 6),
    ),
    "depthwise transposed convolution with two outputs for each input": (
        lambda: nn.Conv1DTranspose(4, 8, 3, groups=4),
        ("weight", "group_column", Blocks(True, 6, 3, stacks=4), 8),
    ),
}


@pytest.mark.parametrize("case", LAYOUTS)
def test_layouts(case):
    make, (name, kind, expected, number) = LAYOUTS[case]
    optimizer = AdamWMini.from_model(make())
    assert blocks(optimizer, name) == expected
    assert summary(optimizer)[name] == (kind, number)


# With the axis of each weight's outputs.
PADDLE_LAYERS = {
    "Linear": (lambda: nn.Linear(3, 5), [1]),
    "Bilinear": (lambda: nn.Bilinear(3, 4, 5), [0]),
    "Embedding": (lambda: nn.Embedding(7, 3, padding_idx=0), [0]),
    "Conv1D": (lambda: nn.Conv1D(4, 6, 3, groups=2), [0]),
    "Conv2D": (lambda: nn.Conv2D(4, 6, 3, data_format="NHWC"), [0]),
    "Conv3D": (lambda: nn.Conv3D(4, 4, 2, groups=4), [0]),
    "Conv1DTranspose": (lambda: nn.Conv1DTranspose(4, 6, 3), [1]),
    "Conv2DTranspose": (lambda: nn.Conv2DTranspose(4, 6, 3, data_format="NHWC"), [1]),
    "Conv3DTranspose": (lambda: nn.Conv3DTranspose(4, 6, 2), [1]),
    "depthwise Conv2DTranspose": (lambda: nn.Conv2DTranspose(4, 4, 3, groups=4), [0]),
    "SimpleRNNCell": (lambda: nn.SimpleRNNCell(3, 5), [0, 0]),
    "GRUCell": (lambda: nn.GRUCell(3, 5), [0, 0]),
    "LSTMCell": (lambda: nn.LSTMCell(3, 5), [0, 0]),
    "SimpleRNN": (lambda: nn.SimpleRNN(3, 5), [0, 0]),
    "GRU": (lambda: nn.GRU(3, 5, num_layers=2), [0] * 4),
    "LSTM": (lambda: nn.LSTM(3, 5, direction="bidirect"), [0] * 4),
    "HSigmoidLoss": (lambda: nn.HSigmoidLoss(3, 6), [0]),
    "weight_norm": (lambda: nn.utils.weight_norm(nn.Linear(3, 5), dim=1), [1]),
    "spectral_norm": (lambda: nn.utils.spectral_norm(nn.Conv2D(3, 5, 2)), [0]),
    "FusedLinear": (lambda: paddle.incubate.nn.FusedLinear(3, 5), [1]),
    "transposed": (lambda: paddle.incubate.nn.FusedLinear(3, 5, transpose_weight=True), [0]),
}
if hasattr(nn, "AdaptiveLogSoftmaxWithLoss"):
    PADDLE_LAYERS["projecting LSTM"] = (lambda: nn.LSTM(3, 5, proj_size=2), [0, 0, 1])
    PADDLE_LAYERS["adaptive softmax"] = (lambda: nn.AdaptiveLogSoftmaxWithLoss(16, 9, [5]), [1])
HAS_COMPAT = hasattr(getattr(getattr(paddle, "compat", None), "nn", None), "MultiheadAttention")
if HAS_COMPAT:
    PADDLE_LAYERS["compat Linear"] = (lambda: paddle.compat.nn.Linear(3, 5), [0])
ONLY_FROM_MODEL = ("depthwise Conv2DTranspose", "transposed", "compat Linear")


def second_moments(optimizer, params):
    """After one step with beta2=0, each beside the squares of its gradient."""
    random = np.random.default_rng(0)
    squares = [random.uniform(1, 9, param.shape) for param in params]
    step_with(optimizer, params, [np.sqrt(each) for each in squares])
    return [(s["moment2"], each) for s, each in zip(stored_state(optimizer, params), squares)]


@pytest.mark.parametrize(
    ("case", "from_model"),
    [(case, True) for case in PADDLE_LAYERS]
    + [(case, False) for case in PADDLE_LAYERS if case not in ONLY_FROM_MODEL],
)
def test_paddles_layers_have_a_block_for_each_output(case, from_model):
    make, axes = PADDLE_LAYERS[case]
    layer = make()
    weights = [p for name, p in layer.named_parameters() if p.ndim > 1 and "bias" not in name]
    options = {"beta2": 0, "parameters": weights}
    optimizer = AdamWMini.from_model(layer, **options) if from_model else AdamWMini(**options)
    assert len(weights) == len(axes)
    for (moment, squares), axis in zip(second_moments(optimizer, weights), axes):
        others = tuple(each for each in range(squares.ndim) if each != axis)
        assert moment == pytest.approx(squares.mean(others), rel=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        *("PReLU", "LayerNorm", "BatchNorm", "BatchNorm1D", "BatchNorm2D", "BatchNorm3D"),
        *("SyncBatchNorm", "InstanceNorm1D", "InstanceNorm2D", "InstanceNorm3D", "GroupNorm"),
    ],
)
def test_paddles_scales_are_one_block(name):
    layer = nn.GroupNorm(2, 4) if name == "GroupNorm" else getattr(nn, name)(4)
    found = summary(AdamWMini.from_model(layer))
    assert found.pop("bias", None) == (None if name == "PReLU" else ("element", 4))
    assert set(found.values()) == {("tensor", 1)}


@every_backend
def test_heads_of_a_transposed_weight_are_rows(backend):
    if HAS_COMPAT:
        model = paddle.compat.nn.MultiheadAttention(6, 2)
        weight = model.in_proj_weight
    else:
        model = Module(
            num_heads=2, qkv=paddle.incubate.nn.FusedLinear(6, 18, transpose_weight=True)
        )
        weight = model.qkv.weight
    optimizer = AdamWMini.from_model(model, beta2=0, parameters=[weight], backend=backend)
    ((moment, squares),) = second_moments(optimizer, [weight])
    expected = [*squares[:12].reshape(4, -1).mean(1), *squares[12:].mean(1)]
    assert moment == pytest.approx(expected, rel=1e-5)


def test_value_blocks():
    model = Module(
        v_proj=nn.Linear(300, 300),
        value=Module(lora_A=[8, 2], lora_B=[2, 6]),
        q_proj=linear(8, 12),
        qkv_proj=linear(8, 24),
        c_attn=linear(8, 24),
        latent=latent_attention(),
        **GROUPED,
    )
    by_column = summary(AdamWMini.from_model(model))
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # these single blocks were asked for
        optimizer = AdamWMini.from_model(model, value_blocks="matrix")
    assert by_column["v_proj.weight"] == ("column", 300)
    assert summary(optimizer) == {
        **by_column,
        "v_proj.weight": ("tensor", 1),
        "value.lora_B": ("tensor", 1),
        "qkv_proj.weight": ("qkv_interleaved", 7),
        "c_attn.weight": ("qkv_concatenated", 7),
        "latent.kv_b_proj.weight": ("latent_kv", 4),
    }
    assert blocks(optimizer, "qkv_proj.weight") == Blocks(True, 24, 3, 3, 3, pooled=True)
    assert blocks(optimizer, "q_proj.weight") == Blocks(True, 12, 3)
    named = AdamWMini.from_model(model.v_proj, value_blocks="matrix", partition=lambda *_: "row")
    assert summary(named)["weight"] == ("row", 300)


def test_a_head_count_that_fits_nothing_warns_and_gives_columns():
    with pytest.warns(UserWarning, match="n_heads has no effect"):
        optimizer = AdamWMini(parameters=llama(tied=False).named_parameters(), n_heads=5)
    assert summary(optimizer)["attention.q_proj.weight"] == ("column", 24)


def test_the_user_overrules_head_dim():
    model = Module(q_proj=linear(8, 16), **GROUPED)
    assert summary(AdamWMini.from_model(model, n_heads=2)) == {"q_proj.weight": ("query", 2)}
    named = AdamWMini.from_model(model, partition=lambda *_: "query")
    assert summary(named) == {"q_proj.weight": ("query", 4)}
    with pytest.raises(ValueError, match="qkv.c.weight.*18 heads"):
        AdamWMini.from_model(levit(2), partition=lambda *_: "qkv_concatenated")


def test_one_warning_names_the_large_undivided_weights():
    large = {f"table{i}": [256, 256] for i in range(5)}
    model = Module(small=[16, 16], vector=[70000], token=[1, 1, 70000], **large)
    with pytest.warns(UserWarning) as caught:
        AdamWMini.from_model(model)
    (message,) = (str(each.message) for each in caught)
    assert "table0" in message and "and 2 more" in message
    assert not any(name in message for name in ("small", "vector", "token"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        AdamWMini.from_model(model, partition="tensor")
        AdamWMini.from_model(model, partition=lambda *_: "tensor")


def split(layer, axis=1):
    layer.weight.is_distributed, layer.weight.split_axis = True, axis
    return layer


@pytest.mark.parametrize(
    ("cls", "name", "columns", "expected"),
    [
        (Module, "q_proj", 12, Blocks(True, 12, 3)),
        (Module, "qkv_proj", 24, Blocks(True, 24, 3, 3, 3)),
        (Phi3Attention, "qkv_proj", 24, Blocks(True, 24, 3, 3, 3)),  # each rank's q1 q2 k1 v1
        (Module, "qkv_proj", 48, Blocks(True, 48)),  # though a shard alone would fit
    ],
)
def test_a_split_weight_is_checked_by_its_whole_shape(cls, name, columns, expected):
    config = SimpleNamespace(num_attention_heads=4, num_key_value_heads=2)
    local = {"num_heads": 2, "num_key_value_heads": 1, name: split(linear(8, columns // 2))}
    optimizer = AdamWMini.from_model(cls(config=config, head_dim=3, **local))
    optimizer.partition_summary()  # a look before fleet is set up settles nothing
    assert blocks(optimizer, f"{name}.weight", [8, columns]) == expected


def test_a_head_that_is_split_by_token():
    model = Module(config={"vocab_size": 10}, lm_head=split(LMHead(weight=[5, 8]), axis=0))
    assert blocks(AdamWMini.from_model(model), "lm_head.weight", [10, 8]) == Blocks(False, 10)


def test_a_pickle_keeps_guesses_apart_from_choices():
    model = Module(vision=levit(2), latent=latent_attention(), v_proj=linear(8, 6))
    optimizer = AdamWMini.from_model(model, value_blocks="matrix")
    own = own_core(optimizer).inventory.router
    router = ADAM_MINI.new_router(**pickle.loads(pickle.dumps(own.as_data())))
    assert router == own
    assert router.kinds == {model.v_proj.weight.name: "tensor"}
    assert {type(layer) for layer in router.layers.values()} == {tuple}


@pytest.mark.parametrize(
    ("kind", "layer", "shape", "expected"),
    [
        ("query", ("linear", 4, 2, None), [8, 24], Blocks(True, 24, 6)),
        ("qkv_interleaved", ("linear", 4, 2, 9), [8, 24], Blocks(True, 24, 3, 3, 3)),
        ("qkv_concatenated", ("linear", 4, None, 9), [8, 24], Blocks(True, 24, 2, 8, 8)),
        ("column", ("conv transpose", None, None, None), [4, 3, 2, 2], Blocks(True, 12, 4)),
        ("tensor", ("", 4, 2, 9), [3, 8, 10], Blocks(False, 1)),
    ],
)
def test_the_arguments_of_an_old_pickle_give_its_blocks(kind, layer, shape, expected):
    old = {"partition": "auto", "n_heads": None, "n_kv_heads": None}
    router = ADAM_MINI.new_router(**old, layers={"w": layer}, kinds={"w": kind})
    assert router.route(SimpleNamespace(name="w"), shape).blocks == expected


def test_roles():
    model = Module(
        tokens=nn.Embedding(50, 8),
        lm_head=linear(8, 20),
        classifier=linear(8, 50),
        wide=linear(8, 50),
        roberta=Module(lm_head=Module(dense=linear(8, 8), decoder=linear(8, 50))),
        dense=Module(gate=linear(8, 16), up_gate_proj=linear(8, 32)),
        sparse=Module(num_experts=3, gate=linear(8, 3), experts=Module(w=[3, 8, 4], bias=[3, 4])),
        attention=nn.MultiHeadAttention(8, 2, bias_attr=False),
        conv=nn.Conv1D(2, 2, 3, bias_attr=False),
        up=nn.Conv1DTranspose(2, 2, 3, bias_attr=False),
        scale=[8],
        table=[4, 5],
    )
    layers = read_model(model)
    roles = {n: role_of(p.name, n, p.shape, layers[p.name]) for n, p in model.named_parameters()}
    assert {name.removesuffix(".weight"): role for name, role in roles.items()} == {
        "tokens": "embedding",
        "lm_head": "head",
        "classifier": "head",
        "wide": "matrix",
        "roberta.lm_head.dense": "matrix",
        "roberta.lm_head.decoder": "head",
        "dense.gate": "matrix",
        "dense.up_gate_proj": "gate_up",
        "sparse.gate": "router",
        "sparse.experts.w": "experts",
        "sparse.experts.bias": "bias",
        "attention.q_proj": "query",
        "attention.k_proj": "key",
        "attention.v_proj": "value",
        "attention.out_proj": "matrix",
        "conv": "conv",
        "up": "conv_transpose",
        "scale": "norm",
        "table": "other",
    }
    assert role_of("linear_0.w_0", None, [8, 8], LayerInfo()) == "matrix"
