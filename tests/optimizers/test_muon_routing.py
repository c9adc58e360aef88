"""Which parameters Muon leaves to AdamW, and the matrices that it makes of the others."""

import functools
import types

import numpy as np
import paddle
import pytest
import reference
from helpers import step_with, values
from paddle import nn

from paddle_opt_ext import Muon, install

RANDOM = np.random.default_rng(0)


def launched(model):
    with install(muon=True):
        return paddle.optimizer.AdamW(parameters=model.parameters())


WAYS = {
    "from_model": Muon.from_model,
    "named": lambda model: Muon(parameters=model.named_parameters()),
    "bare": lambda model: Muon(parameters=model.parameters()),
    "launched": launched,
}
every_way = pytest.mark.parametrize("build", WAYS.values(), ids=WAYS)


def matrices_of_adamw(optimizer, model):
    """Returns the trained weights that AdamW steps, other than embeddings."""
    tables = [layer.weight for layer in model.sublayers() if isinstance(layer, nn.Embedding)]
    rows = optimizer.routing_summary().splitlines()[1:]
    return {
        name.removesuffix(".weight")
        for (name, param), row in zip(model.named_parameters(), rows)
        if " AdamW " in row
        and len(param.shape) > 1
        and not (param.stop_gradient or any(param is table for table in tables))
    }


def module(**layers):
    layer = type("Module", (nn.Layer,), {})()
    for name, each in layers.items():
        setattr(layer, name, each)
    return layer


CLASSIFIERS = [name for name in paddle.vision.models.__all__ if name.islower()] + ["LeNet"]


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_every_classifier_of_paddle_gives_adamw_its_heads_and_no_more(name):
    with paddle.LazyGuard():
        model = getattr(paddle.vision.models, name)(num_classes=7)
    params = model.named_parameters()
    heads = {key.removesuffix(".weight") for key, p in params if 7 in p.shape[:2] and p.ndim > 1}
    assert matrices_of_adamw(Muon.from_model(model), model) == heads != set()
    del model.num_classes
    assert matrices_of_adamw(Muon(parameters=model.parameters()), model) == heads


def block(width):
    """No name tells what any of its weights does."""
    sizes = [(width, width), (width, 4), (width, width), (width, 24), (24, width)]
    return module(**{f"w{at}": nn.Linear(*size) for at, size in enumerate(sizes)})


@every_way
@pytest.mark.parametrize("name", ["out", "proj", "fc3", "last_fc", "value", "q"])
@pytest.mark.parametrize("tokens", [16, 50], ids=["as wide as the model", "wider"])
def test_a_language_models_head_has_any_name_and_width(build, name, tokens):
    blocks = nn.LayerList(block(16) for _ in range(2))
    model = module(table=nn.Embedding(tokens, 16), blocks=blocks, **{name: nn.Linear(16, tokens)})
    assert matrices_of_adamw(build(model), model) == {name}


def encoder(depth):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32), depth)


def mlp(*widths):
    return nn.Sequential(*map(nn.Linear, widths, widths[1:]))


def with_bare_head():
    model = module(table=nn.Embedding(50, 16), body=encoder(1))
    model.w = model.create_parameter([50, 16])
    return model


def detector():
    stem = nn.Sequential(nn.Conv2D(3, 32, 3), nn.BatchNorm2D(32), nn.Conv2D(32, 32, 3))
    return module(stem=stem, boxes=nn.Conv2D(32, 4, 1), scores=nn.Conv2D(32, 40, 1))


def first_stage():
    model = mlp(8, 16, 32)
    model._stage_id, model._num_stages = 0, 2
    return model


SHAPES = {
    "tied": (lambda: module(table=nn.Embedding(50, 16), body=encoder(1)), ""),
    "head defined first": (
        lambda: module(table=nn.Embedding(16, 16), out=nn.Linear(16, 16), body=encoder(2)),
        "out",
    ),
    "bare head": (with_bare_head, "w"),
    "recurrent": (
        lambda: module(table=nn.Embedding(9, 4), rnn=nn.GRUCell(4, 6), out=nn.Linear(6, 9)),
        "out",
    ),
    "one width": (lambda: mlp(8, 8, 8, 8), "2"),
    "twin heads": (lambda: module(body=mlp(5, 8), a=mlp(8, 8, 8, 3), b=mlp(8, 8, 8, 3)), "a.2 b.2"),
    "flattened": (lambda: nn.Sequential(nn.Conv2D(8, 4, 3), nn.Linear(36, 10)), "1"),
    "detector": (detector, "boxes scores"),
    "first stage of a pipeline": (first_stage, ""),
}


@pytest.mark.parametrize("way", ["from_model", "bare"])
@pytest.mark.parametrize("shape", SHAPES)
def test_heads_are_found_wherever_they_are(shape, way):
    make, heads = SHAPES[shape]
    model = make()
    assert matrices_of_adamw(WAYS[way](model), model) == set(heads.split())


def test_layers_that_no_model_holds_are_read_in_the_order_of_their_parameters():
    head, hidden = nn.Linear(8, 3), nn.Linear(4, 8)
    optimizer = Muon(parameters=[hidden.weight, head.weight])
    assert [" Muon " in row for row in optimizer.routing_summary().splitlines()[1:]] == [1, 0]


def test_the_head_of_a_group_that_is_added_later_is_found():
    body, top = mlp(4, 8, 8), mlp(8, 8, 3)
    optimizer = Muon(parameters=[{"params": body.parameters()}])
    optimizer._add_param_group({"params": [top[1].weight]})
    assert " AdamW " in optimizer.routing_summary().splitlines()[-1]


def with_factors(layer, down, up):
    setattr(layer, down, layer.create_parameter([16, 4]))
    setattr(layer, up, layer.create_parameter([4, 16]))
    return layer


ADAPTED = {
    "as PaddleFormers has it": lambda base: with_factors(base, "lora_A", "lora_B"),
    "parameters of any name": lambda base: with_factors(base, "u", "v"),
    "layers of any name": lambda base: module(base=base, a=nn.Linear(16, 4), b=nn.Linear(4, 16)),
    "a bottleneck": lambda base: module(base=mlp(16, 16, 16), side=mlp(16, 4, 16)),
}


@every_way
@pytest.mark.parametrize("kind", ADAPTED)
def test_adapters_go_to_adamw(kind, build):
    model = nn.Sequential(*(ADAPTED[kind](nn.Linear(16, 16)) for _ in range(2)), nn.Linear(16, 9))
    for param in model.parameters():
        param.stop_gradient = 4 not in param.shape
    trained = [param for param in model.parameters() if param.ndim == 2 and 4 in param.shape]
    assert len(matrices_of_adamw(build(model), model)) == len(trained) == 4


def test_a_narrow_layer_of_a_model_that_is_trained_whole_is_no_adapter():
    model = module(body=mlp(16, 4, 16), out=nn.Linear(16, 9))
    assert matrices_of_adamw(Muon.from_model(model), model) == {"out"}


def test_patterns_see_the_models_names_with_bare_parameters():
    model = module(stem=nn.Linear(4, 8), mixer=nn.Linear(8, 8), out=nn.Linear(8, 3))
    optimizer = Muon(parameters=model.parameters(), muon_exclude_patterns=["mixer"])
    assert matrices_of_adamw(optimizer, model) == {"mixer", "out"}


def test_an_order_gives_muon_the_head():
    model = mlp(4, 8, 3)
    orders = {"1.weight": types.SimpleNamespace(use_muon=True)}
    assert not matrices_of_adamw(Muon.from_model(model, muon_param_info_map=orders), model)


def runs(*widths):
    return np.split(np.arange(sum(widths)), np.cumsum(widths)[:-1])


# Four query heads of width 3, in two groups. Latent attention has 2 + 1 for a key, 4 for a value.
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2}
LATENT = {"num_attention_heads": 4, "qk_nope_head_dim": 2, "qk_rope_head_dim": 1, "v_head_dim": 4}
QUERIES_KEYS_VALUES = [np.r_[0:6, 12:18], np.r_[6:9, 18:21], np.r_[9:12, 21:24]]
SPLITS = {
    ("qkv_proj", "split_head"): (GROUPED, runs(*[3] * 8)),
    ("qkv_proj", "split_qkv"): (GROUPED, QUERIES_KEYS_VALUES),
    ("qkv_proj", "fused_qkv"): (GROUPED, runs(24)),
    ("q_proj", "split_head"): (GROUPED, runs(3, 3, 3, 3)),
    ("q_proj", "split_qkv"): (GROUPED, runs(12)),
    ("v_proj", "split_head"): (GROUPED, runs(3, 3)),
    ("o_proj", "split_head"): (GROUPED, runs(12)),
    ("q_b_proj", "split_head"): (LATENT, runs(*[2, 1] * 4)),
    ("kv_b_proj", "split_head"): (LATENT, runs(*[2, 4] * 4)),
    ("kv_b_proj", "split_qkv"): (LATENT, runs(24)),
    ("kv_a_proj_with_mqa", "split_head"): (LATENT, runs(5, 1)),
}


def assert_splits(name, config, parts, transposed=False, **options):
    outputs = sum(map(len, parts))
    layer = nn.Linear(*((outputs, 10) if transposed else (10, outputs)), bias_attr=False)
    layer.transpose_weight = transposed
    model = module(config=config, **{name: layer})
    orders = {layer.weight.name: types.SimpleNamespace(use_muon=True)}
    optimizer = Muon.from_model(model, 1.0, weight_decay=0, muon_param_info_map=orders, **options)
    oriented = np.transpose if transposed else np.asarray
    before, grad = values(layer.weight), RANDOM.standard_normal((10, outputs))
    step_with(optimizer, [layer.weight], [oriented(grad).copy()])
    update = oriented(before - values(layer.weight))
    for columns in parts:
        wanted = reference.orthogonalized(grad[:, columns], 3)
        np.testing.assert_allclose(update[:, columns], wanted, atol=5e-5)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("name", "mode"), SPLITS)
def test_each_qkv_update_mode(name, mode, transposed):
    assert_splits(name, *SPLITS[name, mode], transposed, muon_qkv_update_mode=mode)


def test_gate_and_up_stay_one_matrix_without_ffn_split():
    check = functools.partial(assert_splits, "up_gate_proj", GROUPED)
    check(runs(6, 6), muon_ffn_split=True)
    check(runs(12), muon_ffn_split=False)
