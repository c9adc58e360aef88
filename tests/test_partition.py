"""Which blocks Adam-mini finds."""

import numpy as np
import paddle
import pytest
from helpers import step_with, stored_state
from paddle import nn

from paddle_opt_ext import AdamWMini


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
        ({"n_heads": 5}, r"q_proj.*does not split into the 5 heads"),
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
