"""Muon's routing, options and state. The case table has its arithmetic."""

import itertools
import pickle
import re
import signal
import sys
import types
import warnings

import cases
import numpy as np
import paddle
import pytest
import reference
from fixtures.write import sharded
from helpers import (
    Net,
    every_backend,
    needs_paddle,
    parameter,
    scaled_step,
    scaler_on_cpu,
    step_with,
    stored_state,
    train,
    values,
)
from paddle import nn

import paddle_opt_ext
from paddle_opt_ext import AdamWCustom, GradScaler, Muon
from paddle_opt_ext.backends import orthogonal
from paddle_opt_ext.paddle_api import compat
from paddle_opt_ext.rules.muon import COEFFICIENTS
from paddle_opt_ext.step import waves

RANDOM = np.random.default_rng(0)


def direction(grad, name="layer.weight", **options):
    """Of a first step without decay."""
    param = parameter(np.zeros(grad.shape))
    optimizer = Muon(1.0, [(name, param)], weight_decay=0, muon_version=1, **options)
    step_with(optimizer, [param], [grad])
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
        1e21 * np.eye(4, 7),
        -3e38 * np.tri(4),
    ],
    ids=["zero", "rank one", "one row", "one element", "tiny", "huge", "1e21", "the largest"],
)
@pytest.mark.parametrize("method", ["plain", "gram"])
def test_degenerate_gradients(grad, backend, method):
    wanted = reference.orthogonalized(0.0975 * grad.astype("float64"), epsilon=1e-9)
    # Rounding errors outside a rank-one gradient's span grow by 3.4 in each of five steps.
    np.testing.assert_allclose(
        direction(grad, backend=backend, ns_method=method),
        wanted,
        rtol=0,
        atol=1e-4 * np.abs(wanted).max(),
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


def with_singular_values(shape, values):
    random = np.random.default_rng(0)
    left, right = (np.linalg.qr(random.standard_normal((n, len(values))))[0] for n in shape)
    return (left * values) @ right.T


@pytest.mark.parametrize("kind", COEFFICIENTS)
def test_every_table_leads_downhill_at_every_count(kind):
    """In each singular direction, also in one that dominates the gradient."""
    sizes = np.linspace(0.02, 1, 50)
    grads = np.array([np.diag([size, np.sqrt(1.001 - size**2)]) for size in sizes])
    for steps in [*range(1, 13), 25, 100]:
        found = direction(grads, "experts.weight", ns_coeff_type=kind, ns_steps=steps)
        diagonals = found[:, [0, 1], [0, 1]]
        assert (diagonals > 0).all() and (diagonals < 0.2 * 2.1).all(), steps


@pytest.mark.parametrize("shape", [(24, 96), (96, 24)])
@pytest.mark.parametrize(
    ("kind", "steps"), [("simple", 1), ("simple", 5), ("polar_express", 8), ("deepseekv4", 10)]
)
@pytest.mark.parametrize("spectrum", [np.ones(24), np.logspace(0, -6, 24), [1, 0.1]], ids=len)
def test_the_gram_iteration_in_float32(shape, kind, steps, spectrum):
    grad = with_singular_values(shape, spectrum)
    options = {"ns_coeff_type": kind, "ns_steps": steps}
    gram, plain = (direction(grad, ns_method=each, **options) for each in ("gram", "plain"))
    wanted = reference.orthogonalized(grad, 1, (COEFFICIENTS[kind] * steps)[:steps])
    # Ten steps raise the rounding errors outside a low-rank gradient's span 80,000 times.
    allowed = max(1e-3 * reference.norm(wanted), 2 * reference.norm(plain - wanted))
    assert reference.norm(gram - wanted) < allowed


def counting_flops(monkeypatch):
    flops, matmul = [], paddle.matmul

    def counted(x, y, transpose_x=False, transpose_y=False):
        product = matmul(x, y, transpose_x, transpose_y)
        flops.append(2 * int(product.size) * x.shape[1 if transpose_x else 2])
        return product

    monkeypatch.setattr(paddle, "matmul", counted)
    monkeypatch.setattr(
        compat, "add_product", lambda c, a, b, beta, alpha: beta * c + alpha * counted(a, b)
    )
    return flops


@pytest.mark.parametrize(
    ("method", "ratio", "takes_gram"),
    [("plain", 4, False), ("gram", 1, True), ("auto", 1.625, True), ("auto", 1.5, False)],
)
def test_the_flops_of_each_method_are_as_planned(method, ratio, takes_gram, monkeypatch):
    flops, layouts, real = counting_flops(monkeypatch), [], waves.orthogonalized
    monkeypatch.setattr(waves, "orthogonalized", lambda x, y: layouts.append(y) or real(x, y))
    direction(RANDOM.standard_normal((int(8 * ratio), 8)), ns_method=method)
    assert sum(flops) == 8**3 * (8 * ratio + 28 if takes_gram else 20 * ratio + 10)
    assert orthogonal.flops_of(layouts[0]) == sum(flops)


def test_the_defaults_give_a_matrix_a_step_of_adamws_size():
    param, grad = parameter(np.zeros((24, 96))), RANDOM.standard_normal((24, 96))
    step_with(Muon(parameters=[param]), [param], [grad])
    np.testing.assert_allclose(-1000 * values(param), reference.orthogonalized(grad, 3), atol=5e-5)
    assert 0.15 < 1000 * values(param).std() < 0.25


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
    optimizer = Muon.from_model(model, 1.0, weight_decay=0, muon_version=1, backend=backend)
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
    split = reference.orthogonalized(grad.reshape(2, 3, 4), 3).reshape(6, 4)
    for param, wanted in zip(
        params.values(), [reference.orthogonalized(grad, 3), np.sign(grad), split, np.sign(grad)]
    ):
        np.testing.assert_allclose(-values(param), wanted, atol=2e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ns_steps": 0}, "ns_steps"),
        ({"ns_method": "svd"}, "ns_method"),
        ({"ns_coeff_type": "custom", "ns_coeffs": COEFFICIENTS["aol"]}, "not lead downhill"),
        ({"ns_coeff_type": "custom", "ns_coeffs": [(3, 1, 1)]}, "not lead downhill"),
        ({"muon_version": 4}, "muon_version"),
        ({"muon_qkv_update_mode": "by_head"}, "muon_qkv_update_mode"),
        ({"ns_coeff_type": "custom"}, "needs ns_coeffs"),
        ({"ns_coeffs": [(1, 2, 3)]}, "needs ns_coeff_type"),
        ({"ns_coeff_type": "custom", "ns_coeffs": [1, 2, 3]}, r"list of \(a, b, c\)"),
        ({"muon_exclude_patterns": "bias"}, "list of strings"),
        ({"ns_matmul_dtype": "int8"}, "ns_matmul_dtype"),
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


@every_backend
def test_a_step_that_an_error_cut_short_is_not_taken_twice(backend):
    faults = []

    def split(matrix, orthogonalize):
        if faults and matrix.numpy().any():
            raise faults.pop()
        return orthogonalize(matrix)

    params = [parameter(np.ones(shape)) for shape in [(3,), (5, 2), (3, 4)]]
    grads = [RANDOM.standard_normal(param.shape) for param in params]
    infos = {"w": types.SimpleNamespace(use_muon=True, split_concat_func=split)}
    optimizer = Muon(1.0, zip("bvw", params), muon_param_info_map=infos, backend=backend)
    step_with(optimizer, params, grads)
    saved = optimizer.export_float32_state()
    faults.append(MemoryError())
    with pytest.raises(MemoryError):
        optimizer.step()
    before = stored_state(optimizer, params)
    with pytest.raises(ValueError, match="Load the last checkpoint"):
        optimizer.step()
    cases.assert_same_bits(before, stored_state(optimizer, params))
    optimizer.set_state_dict(saved)
    optimizer.step()
    assert stored_state(optimizer, params)[0]["step"] == 2


def left_to_adamw(optimizer):
    rows = optimizer.routing_summary().splitlines()
    return {row.split()[0] for row in rows if "AdamW" in row and not re.search("bias|norm", row)}


@pytest.mark.parametrize(
    ("name", "classes", "heads"),
    [
        ("LeNet", 7, "fc.2"),
        ("LeNet", 16, "fc.2"),  # as many as its second convolution's channels
        ("LeNet", 84, "fc.2"),  # as the outputs of the layer before
        ("squeezenet1_1", 7, "_conv9"),
        ("squeezenet1_1", 64, "_conv9"),
        ("shufflenet_v2_x0_25", 7, "_fc"),
        ("resnet18", 64, "fc"),
        ("googlenet", 128, "_fc_out _out1 _out2"),
    ],
)
def test_a_classifier_is_found_by_the_number_of_classes(name, classes, heads):
    with paddle.LazyGuard():
        model = getattr(paddle.vision.models, name)(num_classes=classes)
    assert left_to_adamw(Muon.from_model(model)) == {f"{head}.weight" for head in heads.split()}


GATED = {
    # Two groups of two heads of width 2: the queries, their gates, the key and the value.
    ("SelfAttention", "qkv_proj"): [np.r_[0:4, 12:16], np.r_[4:8, 16:20], [8, 9, 20, 21]],
    ("Qwen3NextAttention", "qkv_proj"): [
        [0, 1, 4, 5, 12, 13, 16, 17],
        [2, 3, 6, 7, 14, 15, 18, 19],
        [8, 9, 20, 21],
    ],
    ("Qwen3NextAttention", "q_proj"): [[0, 1, 4, 5, 8, 9, 12, 13]],
}


@pytest.mark.parametrize(("layer", "name"), GATED)
def test_an_attentions_output_gate_is_a_matrix_of_its_own(layer, name):
    outputs, parts = 24 if name == "qkv_proj" else 16, GATED[layer, name]
    model = type(layer, (nn.Layer,), {"num_heads": 4, "num_kv_heads": 2, "head_dim": 2})()
    param = model.add_sublayer(name, nn.Linear(10, outputs, bias_attr=False)).weight
    model.k_proj = nn.Linear(10, 4)
    before, grad = values(param), RANDOM.standard_normal((10, outputs))
    step_with(Muon.from_model(model, 1.0, weight_decay=0, muon_version=1), [param], [grad])
    wanted = by_columns(grad, *parts, np.setdiff1d(range(outputs), np.concatenate(parts)))
    np.testing.assert_allclose(before - values(param), wanted, atol=2e-5)


def test_stacks_under_unknown_names_are_experts_if_they_fit_and_else_get_a_warning():
    model = nn.Sequential(("q_proj", nn.Linear(8, 4)), ("k_proj", nn.Linear(8, 4)))
    model.w1 = model.create_parameter([3, 8, 16])
    with pytest.warns(UserWarning, match=r"leaves 84% of the model to AdamW.* such as w1"):
        assert left_to_adamw(Muon.from_model(model)) == {"w1"}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Muon.from_model(model, muon_exclude_patterns=["w1"])
        model.num_experts = 3
        assert "3 of 8x16" in Muon.from_model(model).routing_summary()


def test_frozen_parameters_may_share_a_name_until_one_is_trained():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    for layer in model:
        layer.bias.name, layer.bias.stop_gradient = "moe_statics_0.b_0", True
    optimizer, resumed = Muon.from_model(model), Muon.from_model(model)
    before = values(model[0].weight)
    model(paddle.ones([2, 4])).sum().backward()
    optimizer.step()
    assert (values(model[0].weight) != before).all()
    resumed.set_state_dict(optimizer.state_dict())
    weights = [layer.weight for layer in model]
    cases.assert_same_bits(stored_state(optimizer, weights), stored_state(resumed, weights))

    model[2].bias.stop_gradient = False
    with pytest.raises(ValueError, match="both named 'moe_statics_0"):
        step_with(optimizer, [model[2].bias], [np.ones(4)])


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
    optimizer = Muon.from_model(model, muon_exclude_patterns=iter(["o_proj"]))
    assert "o_proj.weight" in left_to_adamw(optimizer)


def test_gate_and_up_columns_that_take_turns():
    model = type("GptOssExperts", (nn.Layer,), {})()
    model.gate_up_proj = param = parameter(np.zeros((1, 5, 12)))
    grad = RANDOM.standard_normal((1, 5, 12))
    step_with(Muon.from_model(model, 1.0, muon_version=1), [param], [grad])
    wanted = by_columns(grad[0], np.r_[0:12:2], np.r_[1:12:2])
    np.testing.assert_allclose(-values(param)[0], wanted, atol=2e-5)


def test_a_checkpoint_with_other_routing_says_so():
    model = Decoder()
    saved = Muon.from_model(model, muon_exclude_patterns=["o_proj"]).state_dict()
    with pytest.raises(ValueError, match=r"without moment2 \(see routing_summary"):
        Muon.from_model(model).set_state_dict(saved)


@needs_paddle(3, 3)
@pytest.mark.parametrize("stock_keys", [False, True])
@pytest.mark.parametrize(("saver", "loader"), [(["second"], []), ([], ["second"])])
def test_a_sharded_checkpoint_with_other_routing_says_so(saver, loader, stock_keys, tmp_path):
    model = Net()
    optimizer, other = (
        Muon.from_model(model, muon_version=3, muon_exclude_patterns=x) for x in (saver, loader)
    )
    train(model, optimizer, [0])
    entries = optimizer.sharded_state_dict(sharded(model), stock_keys=stock_keys)
    paddle.distributed.save_state_dict(entries, str(tmp_path))
    with pytest.raises(ValueError, match=r"for parameter second\.weight .* routing_summary"):
        other.sharded_state_dict(sharded(model), saved_at=tmp_path)


@every_backend
def test_ctrl_c_leaves_a_step_whole_or_untaken(backend):
    def started():
        params = [parameter(np.ones(shape)) for shape in [(6, 4), (4,), (3, 9)]]
        optimizer = Muon(0.1, params, backend=backend)
        step_with(optimizer, params, [np.eye(6, 4), np.ones(4), np.eye(3, 9)])
        return optimizer, params

    def step_with_ctrl_c_at(line):
        def trace(frame, event, _):
            if not frame.f_code.co_filename.startswith(paddle_opt_ext.__path__[0]):
                return None
            if event == "line" and next(lines) == line:
                signal.raise_signal(signal.SIGINT)
            return trace

        lines = itertools.count()
        sys.settrace(trace)
        try:
            optimizer.step()
        finally:
            sys.settrace(None)
        return next(lines)

    # A shell starts background jobs with SIGINT ignored.
    shells = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        optimizer, params = started()
        expected = {1: stored_state(optimizer, params)}
        lines = step_with_ctrl_c_at(None)
        expected[2], counts = stored_state(optimizer, params), set()
        for line in range(0, lines, lines // 40):
            optimizer, params = started()
            with pytest.raises(KeyboardInterrupt):
                step_with_ctrl_c_at(line)
            found = stored_state(optimizer, params)
            counts.add(count := found[1]["step"].item())
            cases.assert_same_bits(found, expected[count])
        assert counts == {1, 2}
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, shells)


def test_groups_and_the_other_parameters_adamw():
    grad, params = (
        RANDOM.standard_normal((6, 4)),
        [parameter(np.ones((6, 4))), parameter(np.ones(4))],
    )
    groups = [
        {"params": params[0], "learning_rate": 0.5, "muon_version": 2},
        {"params": params[1], "adam_beta1": 0.5},
    ]
    optimizer = Muon(0.1, groups)
    adamw = AdamWCustom(0.1, 0.5, 0.95, 1e-9, [twin := parameter(np.ones(4))])
    step_with(optimizer, params, [grad, grad[0]])
    wanted = 1 - 0.05 * (0.01 + reference.orthogonalized(grad, 2))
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
    monkeypatch.setattr(waves, "WAVE", 50)
    monkeypatch.setattr(
        waves, "orthogonalized", lambda x, layout: sizes.append(x.size) or real(x, layout)
    )
    params = [parameter(np.zeros((6, 4))) for _ in grads]
    step_with(Muon(1.0, params), params, grads)
    assert sizes == [48, 48, 24]
    np.testing.assert_allclose(
        [-values(p) for p in params], reference.orthogonalized(grads, 3), atol=1e-5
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


@pytest.mark.parametrize("size", [1e-9, 1.0, 1e21])
@pytest.mark.parametrize("method", ["plain", "gram"])
@pytest.mark.parametrize("shape", [(40, 6600), (6600, 40)])
def test_a_matrix_that_is_too_large_to_share_a_wave(shape, method, size):
    grad = size * RANDOM.standard_normal(shape)
    wanted = reference.orthogonalized(0.0975 * grad, 1, epsilon=1e-9)
    found = direction(grad, ns_method=method)
    assert reference.norm(found - wanted) < 1e-4 * reference.norm(wanted)
