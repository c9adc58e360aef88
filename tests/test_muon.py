"""Muon's routing, options and state. The case table has its arithmetic."""

import pickle
import re
import types

import cases
import numpy as np
import paddle
import pytest
import reference
from helpers import (
    Net,
    every_backend,
    needs_paddle,
    parameter,
    scaled_step,
    scaler_on_cpu,
    step_with,
    stored_state,
    tensor,
    train,
    values,
)
from paddle import nn

from paddle_opt_ext import AdamWCustom, GradScaler, Muon
from paddle_opt_ext.backends import waves
from paddle_opt_ext.paddle_api import compat

RANDOM = np.random.default_rng(0)


def direction(grad, name="layer.weight", **options):
    """Of a first step without decay."""
    param = parameter(np.zeros(grad.shape))
    step_with(Muon(1.0, [(name, param)], weight_decay=0, **options), [param], [grad])
    return -values(param)


@every_backend
@pytest.mark.parametrize(
    "grad",
    [
        np.zeros((6, 9)),
        np.outer(np.arange(1, 7), np.arange(-4, 5)),
        np.arange(9)[None],
        np.ones((1, 1)),
        1e-25 * np.eye(4),
        1e15 * np.eye(4),
    ],
    ids=["zero", "rank one", "one row", "one element", "tiny", "huge"],
)
def test_degenerate_gradients(grad, backend):
    wanted = reference.orthogonalized(0.0975 * grad.astype("float64"), epsilon=1e-9)
    # Rounding errors outside a rank-one gradient's span grow by 3.4 in each of five steps.
    np.testing.assert_allclose(
        direction(grad, backend=backend), wanted, rtol=0, atol=1e-4 * np.abs(wanted).max()
    )


@pytest.mark.parametrize(
    ("kind", "steps"), [("polar_express", 8), ("deepseekv4", 10), ("quintic", 5), ("aol", 4)]
)
def test_each_table_brings_the_singular_values_near_one(kind, steps):
    found = direction(
        RANDOM.standard_normal((24, 8)),
        ns_coeff_type=kind,
        ns_steps=steps,
        muon_extra_scale_factor=1,
    )
    assert np.linalg.svd(found)[1] == pytest.approx(1, abs=0.002 if steps > 5 else 0.05)


def test_custom_coefficients_repeat():
    grad, pair = RANDOM.standard_normal((5, 7)), [(1.5, -0.5, 0), (2, -1.5, 0.5)]
    found = direction(grad, ns_coeff_type="custom", ns_coeffs=pair, ns_steps=3)
    np.testing.assert_allclose(
        found, reference.orthogonalized(grad, 1, [*pair, pair[0]]), atol=1e-6
    )


class Experts(nn.Layer):
    def __init__(self):
        super().__init__()
        self.down = self.create_parameter([3, 5, 8])


class Decoder(nn.Layer):
    def __init__(self):
        super().__init__()
        self.config = {
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "vocab_size": 11,
            "num_experts": 3,
        }
        self.embed, self.norm, self.experts = nn.Embedding(11, 8), nn.LayerNorm(8), Experts()
        self.qkv_proj, self.c_attn, self.gate_up_proj = (nn.Linear(8, 16) for _ in range(3))
        self.gate, self.lm_head, self.o_proj = nn.Linear(8, 3), nn.Linear(8, 11), nn.Linear(8, 8)
        self.conv, self.head = nn.Conv2D(2, 30, 3), nn.Linear(8, 5)


def by_columns(grad, *parts):
    result = np.zeros_like(grad)
    for columns in parts:
        result[:, columns] = reference.orthogonalized(grad[:, columns])
    return result


MATRICES = {
    "o_proj.weight": reference.orthogonalized,
    "experts.down": reference.orthogonalized,
    "conv.weight": lambda g: reference.orthogonalized(g.reshape(30, 18).T).T.reshape(g.shape),
    "qkv_proj.weight": lambda g: by_columns(
        g, np.r_[0:4, 8:12], np.r_[4:6, 12:14], np.r_[6:8, 14:16]
    ),
    "c_attn.weight": lambda g: by_columns(g, np.r_[:8], np.r_[8:12], np.r_[12:16]),
    "gate_up_proj.weight": lambda g: by_columns(g, np.r_[:8], np.r_[8:16]),
}


@every_backend
def test_from_model_routes_splits_and_says_so(backend, capsys):
    named = dict((model := Decoder()).named_parameters())
    optimizer = Muon.from_model(model, 1.0, weight_decay=0, backend=backend)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert {row[0] for row in rows if "Muon" in row} == set(MATRICES) and len(rows) == len(named)
    before = {name: values(param) for name, param in named.items()}
    grads = {name: RANDOM.standard_normal(param.shape) for name, param in named.items()}
    step_with(optimizer, named.values(), grads.values())
    for name, param in named.items():
        wanted = MATRICES.get(name, np.sign)(grads[name])  # AdamW's first step is the sign
        np.testing.assert_allclose(before[name] - values(param), wanted, atol=2e-5, err_msg=name)


def test_paddles_patterns_and_map():
    def halves(matrix, orthogonalize):
        return paddle.concat([orthogonalize(half) for half in matrix.split(2, 0)])

    params = {
        name: parameter(np.zeros((6, 4)))
        for name in ("a.weight", "mlp.Gate.weight", "embed.weight", "b.weight")
    }
    infos = {
        params["embed.weight"].name: types.SimpleNamespace(use_muon=True, split_concat_func=halves),
        params["b.weight"].name: types.SimpleNamespace(use_muon=False),
    }
    optimizer = Muon(
        1.0, params.items(), muon_exclude_patterns=["mlp.gate"], muon_param_info_map=infos
    )
    step_with(optimizer, params.values(), [grad := RANDOM.standard_normal((6, 4))] * 4)
    split = reference.orthogonalized(grad.reshape(2, 3, 4)).reshape(6, 4)
    for param, wanted in zip(
        params.values(), [reference.orthogonalized(grad), np.sign(grad), split, np.sign(grad)]
    ):
        np.testing.assert_allclose(-values(param), wanted, atol=2e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ns_steps": 0}, "ns_steps"),
        ({"muon_version": 4}, "muon_version"),
        ({"ns_coeff_type": "custom"}, "needs ns_coeffs"),
        ({"ns_coeffs": [(1, 2, 3)]}, "needs ns_coeff_type"),
        ({"ns_coeff_type": "custom", "ns_coeffs": [1, 2, 3]}, r"list of \(a, b, c\)"),
        ({"muon_exclude_patterns": "bias"}, "list of strings"),
        ({"ns_matmul_dtype": "float16"}, "ns_matmul_dtype"),
        ({"muon_param_info_map": {"w": types.SimpleNamespace(use_hyperball=True)}}, "hyperball"),
        ({"parameters": [{"params": [parameter([1.0])], "caution": True}]}, "caution"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Muon(**{"parameters": Net().parameters(), **options})


@every_backend
@pytest.mark.parametrize(
    "split",
    [
        lambda matrix, orthogonalize: orthogonalize(matrix.T),
        lambda matrix, orthogonalize: paddle.stack([orthogonalize(row) for row in matrix]),
    ],
    ids=["another shape", "vectors"],
)
def test_a_function_that_splits_wrongly_is_refused_and_nothing_moves(split, backend):
    params = [parameter(np.ones(3)), parameter(np.ones((3, 4)))]
    infos = {"w": types.SimpleNamespace(use_muon=True, split_concat_func=split)}
    optimizer = Muon(1.0, zip("bw", params), muon_param_info_map=infos, backend=backend)
    step_with(optimizer, params, [np.ones(3), None])
    before = values(params[0])
    with pytest.raises(ValueError, match=r"parameter w .* must keep its shape"):
        step_with(optimizer, params, [np.ones(3), np.ones((3, 4))])
    assert (values(params[0]) == before).all() and (values(params[1]) == 1).all()


def left_to_adamw(optimizer):
    rows = optimizer.routing_summary().splitlines()
    return {row.split()[0] for row in rows if "AdamW" in row and not re.search("bias|norm", row)}


@pytest.mark.parametrize(
    ("name", "head"),
    [("LeNet", "fc.2"), ("squeezenet1_1", "_conv9"), ("shufflenet_v2_x0_25", "_fc")],
)
def test_a_classifier_is_found_by_the_number_of_classes(name, head):
    model = getattr(paddle.vision.models, name)(num_classes=7)
    assert left_to_adamw(Muon.from_model(model)) == {f"{head}.weight"}


def test_a_wrapper_layer_does_not_change_the_routing():
    model = nn.Sequential(("hidden", nn.Linear(4, 4)), ("fc", nn.Linear(4, 2)))
    assert left_to_adamw(Muon.from_model(paddle.DataParallel(model))) == {"_layers.fc.weight"}


@needs_paddle(3, 3)  # for the pickle
def test_a_group_that_is_added_later_is_routed_alike():
    model, options = Decoder(), {"muon_exclude_patterns": ["o_proj"]}
    first, *rest = model.parameters()
    optimizer = Muon.from_model(model, parameters=[{"params": [first]}], **options)
    for each in (pickle.loads(pickle.dumps(optimizer)), optimizer):
        each._add_param_group({"params": rest})
        assert each.routing_summary() == Muon.from_model(model, **options).routing_summary()


def test_orders_that_match_nothing_are_not_passed_over():
    params = (model := Decoder()).parameters()
    with pytest.raises(ValueError, match="no key of muon_param_info_map, such as 'typo'"):
        Muon(1.0, params, muon_param_info_map={"typo": types.SimpleNamespace(use_muon=False)})
    with pytest.warns(UserWarning, match=r"\['o_proj'\] match none"):
        Muon(1.0, params, muon_exclude_patterns=["o_proj", "embedding"])
    optimizer = Muon.from_model(model, muon_exclude_patterns=iter(["o_proj"]))
    assert "o_proj.weight" in left_to_adamw(optimizer)


def test_gate_and_up_columns_that_take_turns():
    model = type("GptOssExperts", (nn.Layer,), {})()
    model.gate_up_proj = param = parameter(np.zeros((1, 5, 12)))
    grad = RANDOM.standard_normal((1, 5, 12))
    step_with(Muon.from_model(model, 1.0), [param], [grad])
    wanted = by_columns(grad[0], np.r_[0:12:2], np.r_[1:12:2])
    np.testing.assert_allclose(-values(param)[0], wanted, atol=2e-5)


def test_a_checkpoint_with_other_routing_says_so():
    model = Decoder()
    saved = Muon.from_model(model, muon_exclude_patterns=["o_proj"]).state_dict()
    with pytest.raises(ValueError, match=r"without moment2 \(see routing_summary"):
        Muon.from_model(model).set_state_dict(saved)


def test_groups_and_the_other_parameters_adamw():
    grad, params = (
        RANDOM.standard_normal((6, 4)),
        [parameter(np.ones((6, 4))), parameter(np.ones(4))],
    )
    groups = [
        {"params": params[0], "learning_rate": 0.5, "muon_version": 3},
        {"params": params[1], "adam_beta1": 0.5},
    ]
    optimizer = Muon(0.1, groups)
    adamw = AdamWCustom(0.1, 0.5, 0.95, 1e-9, [twin := parameter(np.ones(4))])
    step_with(optimizer, params, [grad, grad[0]])
    wanted = 1 - 0.05 * (0.01 + reference.orthogonalized(grad, 3))
    np.testing.assert_allclose(values(params[0]), wanted, atol=1e-6)
    step_with(optimizer, params, [None, grad[1]])
    for row in grad[:2]:
        step_with(adamw, [twin], [row])
    np.testing.assert_array_equal(values(params[1]), values(twin))


@every_backend
def test_the_scaler_unscales_and_an_overflow_skips_both_rules(backend):
    grad, params = (
        RANDOM.standard_normal((6, 4)),
        [parameter(np.zeros((6, 4))), parameter(np.ones(4))],
    )
    optimizer, scaler = (
        Muon(1.0, params, weight_decay=0, backend=backend),
        scaler_on_cpu(GradScaler, 8.0),
    )
    before = stored_state(optimizer, params)
    for bias in (np.full(4, np.inf), np.zeros(4)):
        cases.assert_same_bits(before, stored_state(optimizer, params))
        scaled_step(scaler, optimizer, params, [8 * grad, bias])
    assert optimizer.last_step.grad_norm == pytest.approx(reference.norm(grad))
    np.testing.assert_allclose(
        stored_state(optimizer, params)[0]["moment1"], 0.05 * grad, rtol=1e-6
    )


def test_no_wave_is_larger_than_its_bound_and_the_waves_change_nothing(monkeypatch):
    grads, sizes, real = RANDOM.standard_normal((5, 6, 4)), [], waves.orthogonalized
    monkeypatch.setattr(waves, "WAVE_ON_CPU", 50)
    monkeypatch.setattr(
        waves, "orthogonalized", lambda x, layout: sizes.append(x.size) or real(x, layout)
    )
    params = [parameter(np.zeros((6, 4))) for _ in grads]
    step_with(Muon(1.0, params), params, grads)
    assert sizes == [48, 48, 24]
    np.testing.assert_allclose(
        [-values(p) for p in params], reference.orthogonalized(grads), atol=1e-5
    )


@every_backend
def test_each_wave_clips_by_its_own_tensors_norms(backend, monkeypatch):
    monkeypatch.setattr(waves, "WAVE_ON_CPU", 50)
    shapes = [(6, 4), (4,), (3, 5), (6, 4), (6, 4), (3, 5)]
    params = [parameter(np.zeros(shape)) for shape in shapes]
    grads = [size * RANDOM.standard_normal(shape) for size, shape in enumerate(shapes, 1)]
    optimizer = Muon(1.0, params, 0.9, grad_clip=nn.ClipGradByNorm(0.5), backend=backend)
    step_with(optimizer, params, grads)
    for state, grad in zip(stored_state(optimizer, params), grads):
        np.testing.assert_allclose(state["moment1"], 0.05 * grad / reference.norm(grad), rtol=1e-5)


@every_backend
@pytest.mark.parametrize("shape", [(96, 32), (32, 96), (1, 40)])
def test_the_iteration_as_a_gpu_takes_it(shape, backend, monkeypatch):
    """The CPU has no bfloat16 products or sums, so those are rounded from float32 ones."""
    dtypes = set()

    def rounded(function):
        def run(*arguments, **keywords):
            dtypes.update(compat.dtype_name(x) for x in arguments if paddle.is_tensor(x))
            wide = [x.astype("float32") if paddle.is_tensor(x) else x for x in arguments]
            # Not by astype, which truncates on the CPU of Paddle 2.6.
            return tensor(reference.to_stored(function(*wide, **keywords).numpy(), "bfloat16"))

        return run

    matmul, add = paddle.matmul, rounded(paddle.add)
    monkeypatch.setattr(compat, "has_bfloat16_matmul", lambda place: True)
    monkeypatch.setattr(paddle, "matmul", rounded(matmul))
    monkeypatch.setattr(
        compat, "add_product", rounded(lambda c, a, b, beta, alpha: beta * c + alpha * matmul(a, b))
    )
    monkeypatch.setattr(paddle.Tensor, "add_", lambda x, y: x.copy_(add(x, y), True))
    random = np.random.default_rng(0)
    grads = [size * random.standard_normal(shape) for size in (1e-6, 1, 1e6)]
    params = [parameter(np.zeros(shape)) for _ in grads]
    step_with(Muon(1.0, params, weight_decay=0, backend=backend), params, grads)
    assert dtypes == {"bfloat16"}
    for param, grad in zip(params, grads):
        wanted = reference.orthogonalized(grad)
        assert reference.norm(values(param) + wanted) < 0.03 * reference.norm(wanted)


@pytest.mark.parametrize(
    "way", ["file", "export", pytest.param("pickle", marks=needs_paddle(3, 3))]
)
@pytest.mark.parametrize("formats", [{}, {"moment_format": "int8", "master_format": "split24"}])
def test_a_resume_is_bit_identical(way, formats, tmp_path):
    model, twin = Net("bfloat16"), Net("bfloat16", seed=1)
    optimizer, resumed = (Muon(0.02, each.named_parameters(), **formats) for each in (model, twin))
    train(model, optimizer, range(3))
    twin.set_state_dict(model.state_dict())
    params = twin.parameters()
    if way == "pickle":
        resumed, params = pickle.loads(pickle.dumps((optimizer, model.parameters())))
    else:
        paddle.save(
            optimizer.state_dict() if way == "file" else optimizer.export_float32_state(),
            str(tmp_path / "state"),
        )
        resumed.set_state_dict(paddle.load(str(tmp_path / "state")))
    grads = [RANDOM.standard_normal(param.shape) for param in params]
    step_with(optimizer, model.parameters(), grads)
    step_with(resumed, params, grads)
    # Stock's keys have no step count for a matrix, so its rounding noise starts anew.
    rtol = 2**-7 if way == "export" and formats else 0
    for one, other in zip(model.parameters(), params):
        np.testing.assert_allclose(values(one), values(other), rtol=rtol, atol=0)
    if way == "file":
        cases.assert_same_bits(
            stored_state(optimizer, model.parameters()), stored_state(resumed, params)
        )


def test_a_compact_matrix_has_two_bytes_of_state():
    param = parameter(np.ones((256, 128)), "bfloat16")
    optimizer = Muon(parameters=[param], moment_format="int8", master_format="split24")
    step_with(optimizer, [param], [np.ones((256, 128))])
    memory = optimizer.memory_summary()
    assert 2 < (memory["total"] - memory["workspace"]) / (256 * 128) <= 2.1
