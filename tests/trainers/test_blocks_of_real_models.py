"""Adam-mini's blocks in PaddleFormers' own models, at tiny sizes."""

import importlib
import sys
import types
import warnings

import pytest
from rules.test_partition import blocks, summary

from paddle_opt_ext import AdamWMini, Muon
from paddle_opt_ext.common.request import Blocks

pytestmark = pytest.mark.paddleformers

SIZES = {
    "vocab_size": 40,
    "hidden_size": 32,
    "intermediate_size": 20,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "tie_word_embeddings": False,
}
ROUTING = {"num_experts_per_tok": 2, "moe_intermediate_size": 12}
SHARED_EXPERTS = {
    "n_shared_experts": 1,
    "n_routed_experts": 6,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 0,
}


@pytest.fixture(autouse=True)
def without_paddlefleet(monkeypatch):
    """Stubs for what needs PaddleFleet, which is not on PyPI. The classes here do not use it."""
    provider = types.ModuleType("paddleformers.transformers.gpt_provider")
    provider.GPTModelProvider = type("GPTModelProvider", (), {"transform_rules": {}})
    ops = types.ModuleType("paddlefleet_ops")
    ops.is_deep_ep_available = lambda: False
    importlib.import_module("paddleformers.transformers")
    for stub in (provider, ops):
        monkeypatch.setitem(sys.modules, stub.__name__, stub)


def build(family, class_name, **sizes):
    cls = getattr(
        importlib.import_module(f"paddleformers.transformers.{family}.modeling"), class_name
    )
    return cls(cls.config_class(**{**SIZES, **sizes}))


def assert_blocks(model, expected, **options):
    """`expected` is by the end of the name. No matrix may be left as one block."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer = AdamWMini.from_model(model, **options)
    table = summary(optimizer)
    for ending, (kind, wanted) in expected.items():
        (name,) = (name for name in table if name.endswith(ending))
        assert (table[name][0], blocks(optimizer, name)) == (kind, wanted), name
    matrices = [name for name, param in model.named_parameters() if param.ndim > 1]
    assert [name for name in matrices if table[name][0] == "tensor"] == []
    # Of the same models, Muon finds the heads and nothing more.
    rows = map(str.split, Muon.from_model(model).routing_summary().splitlines())
    assert all("lm_head" in row[0] for row in rows if {"head", "adapter"} & set(row))


def test_gpt_oss():
    sizes = {"head_dim": 6, "num_experts": 6, "num_local_experts": 6, "num_experts_per_tok": 2}
    expected = {
        "experts.gate_up_proj": ("expert_column", Blocks(True, 40, stacks=6)),
        "experts.down_proj": ("expert_column", Blocks(True, 32, stacks=6)),
        "experts.down_proj_bias": ("element", None),
        "router.weight": ("row", Blocks(False, 6)),
        "q_proj.weight": ("query", Blocks(True, 24, 6)),
        "k_proj.weight": ("key", Blocks(True, 12, 6)),
        "lm_head.weight": ("row", Blocks(False, 40)),
    }
    assert_blocks(build("gpt_oss", "GptOssForCausalLM", **sizes), expected)


def test_glm4_moe():
    sizes = {"head_dim": 6, "fd_fallback": True, **ROUTING, **SHARED_EXPERTS}
    expected = {
        ".experts.gate_up_proj": ("expert_column", Blocks(True, 24, stacks=6)),
        ".experts.down_proj": ("expert_column", Blocks(True, 32, stacks=6)),
        "mlp.gate.weight": ("row", Blocks(False, 6)),
        "qkv_proj.weight": ("qkv_interleaved", Blocks(True, 48, 6, heads=3, singles=6)),
    }
    assert_blocks(build("glm4_moe", "Glm4MoeForCausalLMDeprecated", **sizes), expected)


def test_phi3():
    expected = {"qkv_proj.weight": ("qkv_concatenated", Blocks(True, 64, 8, heads=6, singles=16))}
    assert_blocks(build("phi3", "Phi3ForCausalLM"), expected)


def test_qwen3_next():
    sizes = {
        "head_dim": 8,
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "num_experts": 6,
        "shared_expert_intermediate_size": 12,
        "linear_key_head_dim": 4,
        "linear_value_head_dim": 4,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    }
    expected = {
        # For each key head: two queries with a gate each, the key, and the value.
        "qkv_proj.weight": ("qkv_interleaved", Blocks(True, 96, 8, heads=5, singles=8)),
        "conv1d.weight": ("row", Blocks(False, 24)),
        "in_proj_qkvz.weight": ("column", Blocks(True, 32)),
        "1.mlp.gate.weight": ("column", Blocks(True, 6)),
    }
    assert_blocks(build("qwen3_next", "Qwen3NextForCausalLM", **sizes, **ROUTING), expected)


@pytest.mark.parametrize(("rank", "query"), [(10, "q_b_proj"), (None, "q_proj")])
@pytest.mark.parametrize("value_blocks", ["column", "matrix"])
def test_deepseek_v3(rank, query, value_blocks):
    widths = {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 7, "kv_lora_rank": 9}
    sizes = {"q_lora_rank": rank, "num_key_value_heads": 4, "num_nextn_predict_layers": 0}
    sizes["rope_scaling"] = {"type": "yarn", "factor": 1.0, "original_max_position_embeddings": 64}
    model = build(
        "deepseek_v3", "DeepseekV3ForCausalLM", **widths, **sizes, **ROUTING, **SHARED_EXPERTS
    )
    pooled = value_blocks == "matrix"
    expected = {
        f"{query}.weight": ("query", Blocks(True, 40, 10)),
        "kv_b_proj.weight": ("latent_kv", Blocks(True, 52, 6, singles=7, pooled=pooled)),
        "kv_a_proj_with_mqa.weight": ("column", Blocks(True, 13)),
        "mlp.gate.weight": ("column", Blocks(True, 6)),
    }
    assert_blocks(model, expected, value_blocks=value_blocks)
