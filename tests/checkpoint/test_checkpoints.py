"""Saving, loading, and moving between optimizers."""

import copy
import json
import pickle

import cases
import numpy as np
import paddle
import pytest
import reference
from helpers import (
    ALL_CLASSES,
    Net,
    accepted,
    assert_same_weights,
    every_backend,
    every_optimizer,
    every_optimizer_with_buffers,
    needs_paddle,
    parameter,
    run_python,
    step_with,
    stored_state,
    takes,
    train,
)

from paddle_opt_ext import SGD, Adam, AdamWCustom, AdamWMini, Lamb, Momentum, RMSProp

STOCK = {AdamWCustom: paddle.optimizer.AdamW, Lamb: paddle.optimizer.Lamb}
ALL_STOCK = {**STOCK, Adam: paddle.optimizer.Adam, Momentum: paddle.optimizer.Momentum}
ALL_STOCK |= {SGD: paddle.optimizer.SGD, RMSProp: paddle.optimizer.RMSProp}
COMPACT = {"moment_format": "int8", "master_format": "split24"}


def build(cls, dtype="float32", named=False, scheduled=False, **options):
    model = Net(dtype)
    rate = paddle.optimizer.lr.LinearWarmup(
        paddle.optimizer.lr.StepDecay(0.02, 1, 0.8), 1, 0.01, 0.02
    )
    parameters = list(model.named_parameters()) if named else model.parameters()
    if not takes(cls, "moment_format"):
        options.pop("moment_format", None)
    return model, cls(rate if scheduled else 0.01, parameters=parameters, **options)


def started(cls, *arguments, steps=2, **options):
    model, optimizer = build(cls, *arguments, **options)
    train(model, optimizer, range(steps))
    return model, optimizer


def state_of(model, optimizer):
    return stored_state(optimizer, model.parameters())


@pytest.fixture
def through_file(tmp_path):
    def save_and_load(state, **options):
        paddle.save(state, str(tmp_path / "state"))
        return paddle.load(str(tmp_path / "state"), **options)

    return save_and_load


def assert_resumes(cls, carry, *arguments, **options):
    """Two steps, a rebuilt model, and two more give the bits of four."""
    model, optimizer = started(cls, *arguments, **options)
    rebuilt, resumed = build(cls, *arguments, **options)
    resumed.set_state_dict(carry(optimizer.state_dict()))
    rebuilt.set_state_dict(model.state_dict())
    train(rebuilt, resumed, [2, 3])
    unbroken = started(cls, *arguments, steps=4, **options)
    cases.assert_same_bits(state_of(*unbroken), state_of(rebuilt, resumed))


@every_optimizer
@pytest.mark.parametrize("dtype", cases.DTYPES)
@pytest.mark.parametrize("return_numpy", [False, True])
def test_resumes_in_a_rebuilt_model(cls, dtype, return_numpy, through_file):
    assert_resumes(cls, lambda s: through_file(s, return_numpy=return_numpy), dtype, scheduled=True)


@every_optimizer
@every_backend
@pytest.mark.parametrize("moment_format", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("master_format", ["float32", "split32", "split24", "stochastic"])
def test_every_format_resumes(cls, backend, moment_format, master_format, through_file):
    formats = {"moment_format": moment_format, "master_format": master_format, "backend": backend}
    assert_resumes(cls, lambda state: through_file(state, return_numpy=True), "bfloat16", **formats)


@pytest.mark.parametrize("cls", [AdamWCustom, AdamWMini])
def test_amsgrad_resumes_and_must_agree(cls, through_file):
    assert_resumes(cls, through_file, amsgrad=True, beta2=0.1)
    for saved in (True, False):
        with pytest.raises(ValueError, match="amsgrad"):
            build(cls, amsgrad=not saved)[1].set_state_dict(
                started(cls, amsgrad=saved)[1].state_dict()
            )


def test_resumes_in_a_new_process(tmp_path):
    code = """
        import sys, zlib  # Paddle 2.6 crashes if zlib comes after it
        import paddle
        from checkpoint import test_checkpoints as t
        for rule, cls in t.ALL_CLASSES.items():
            model, optimizer = t.build(cls, "bfloat16", scheduled=True, **t.COMPACT)
            weights, state = paddle.load(f"{sys.argv[1]}/{rule}")
            model.set_state_dict(weights)
            optimizer.set_state_dict(state)
            t.train(model, optimizer, [2, 3])
            with open(f"{sys.argv[1]}/{rule}.out", "wb") as file:
                t.pickle.dump(t.state_of(model, optimizer), file)
    """
    runs = {
        rule: started(cls, "bfloat16", scheduled=True, **COMPACT)
        for rule, cls in ALL_CLASSES.items()
    }
    for rule, (model, optimizer) in runs.items():
        paddle.save([model.state_dict(), optimizer.state_dict()], str(tmp_path / rule))
        train(model, optimizer, [2, 3])
    run_python(code, tmp_path)
    for rule, run in runs.items():
        cases.assert_same_bits(
            state_of(*run), pickle.loads((tmp_path / f"{rule}.out").read_bytes())
        )


@every_optimizer
@pytest.mark.parametrize("named", [False, True])
def test_another_order_finds_each_its_own(cls, named):
    """By structured name in a rebuilt model, by generated name in the same one."""
    model, optimizer = started(cls, "bfloat16", named, **COMPACT)
    other = copy.deepcopy(model) if named else model
    listed = list(other.named_parameters()) if named else other.parameters()
    reordered = cls(0.01, parameters=listed[::-1], **accepted(cls, **COMPACT))
    reordered.set_state_dict(optimizer.state_dict())
    train(other, reordered, [2])
    cases.assert_same_bits(
        state_of(*started(cls, "bfloat16", named, steps=3, **COMPACT)), state_of(other, reordered)
    )


@every_optimizer
def test_a_rebuilt_unnamed_model_is_matched_in_the_order_of_creation(cls):
    (model, optimizer), rebuilt = started(cls), Net()
    rebuilt.set_state_dict(model.state_dict())
    reordered = cls(parameters=rebuilt.parameters()[::-1])
    reordered.set_state_dict(optimizer.state_dict())
    cases.assert_same_bits(state_of(model, optimizer), state_of(rebuilt, reordered))
    rebuilt.first = paddle.nn.Linear(6, 41)
    with pytest.raises(ValueError, match=r"by position fails too: expected shape \[6, 41\]"):
        cls(parameters=rebuilt.parameters()).set_state_dict(optimizer.state_dict())


def test_not_strict_does_not_trust_generated_names_that_have_shifted():
    a, b, c = (parameter([1.0], name=name) for name in "abc")
    step_with(optimizer := AdamWCustom(parameters=[a, b]), [a, b], [[1], [2]])
    shifted = AdamWCustom(parameters=[b, parameter([1.0, 2.0]), c])
    assert len(shifted.set_state_dict(optimizer.state_dict(), strict=False).missing) == 3


def test_a_parameter_without_storage_loses_no_state():
    model, optimizer = started(AdamWCustom)
    keys = optimizer.state_dict().keys()
    model.third.bias._clear_data()
    state = optimizer.state_dict()
    assert state.keys() == keys
    with pytest.raises(ValueError, match=f"{model.third.bias.name} has no storage"):
        optimizer.set_state_dict(state)


def test_parameters_given_only_to_minimize_are_saved():
    a, b = parameter([1.0]), parameter([1.0])
    (loss := (a + b).sum()).backward()
    (optimizer := AdamWCustom(parameters=[a])).minimize(loss, parameters=[a, b])
    assert stored_state(optimizer, [b])[0]["step"] == 1


def test_a_stock_checkpoint_of_another_beta2_keeps_its_count():
    model, stock = started(paddle.optimizer.AdamW, steps=20)
    optimizer = AdamWCustom(beta2=0.95, parameters=model.parameters())
    optimizer.set_state_dict(stock.state_dict())
    assert state_of(model, optimizer)[0]["step"] == 20


@every_optimizer
def test_state_that_is_not_stepped_is_kept(cls):
    model, optimizer = started(cls)
    rebuilt, resumed = build(cls)
    resumed.set_state_dict(optimizer.state_dict())
    rebuilt.second.weight.stop_gradient = True
    step_with(resumed, rebuilt.parameters()[:1], [np.ones((6, 40))])
    for before, after in list(zip(state_of(model, optimizer), state_of(rebuilt, resumed)))[1:]:
        cases.assert_same_bits([{**before, "param": after["param"]}], [after])


@pytest.mark.parametrize(
    ("saver", "cls"), [*((c, c) for c in ALL_CLASSES.values()), (STOCK[Lamb], Lamb)]
)
@pytest.mark.parametrize("frozen", [False, True])
def test_a_first_gradient_after_loading_starts_at_step_one(saver, cls, frozen):
    a, b = parameter([1.0]), parameter([1.0])
    optimizer, b.stop_gradient, a.grad = saver(0.1, parameters=[a, b]), frozen, paddle.ones([1])
    optimizer.step()
    state, after_one_step, b.stop_gradient = optimizer.state_dict(), a.item(), False
    resumed = cls(0.1, parameters=[a, b])
    resumed.set_state_dict(state)
    step_with(resumed, [a, b], [[1], [1]])
    assert [each["step"].item() for each in stored_state(resumed, [a, b])] == [2, 1]
    assert b.item() == pytest.approx(after_one_step)


def last_key(state, ending):
    return [key for key in state if key.endswith(ending)][-1]


def edit_record(state, **changes):
    key = last_key(state, "_record_0")
    record = {**json.loads(state[key].numpy().tobytes()), **changes}
    state[key] = np.frombuffer(json.dumps(record).encode(), "uint8")


def replace(ending, value):
    return lambda state: state.update({last_key(state, ending): value})


def buffer_key(state):
    """Returns the key of a buffer of the last parameter."""
    entries = json.loads(state[last_key(state, "_record_0")].numpy().tobytes())["entries"]
    return [key for role, key in entries.items() if role not in ("master", "step")][-1]


def replace_buffer(value):
    return lambda state: state.update({buffer_key(state): value})


DAMAGE_TO_BUFFERS = {
    "shape": (replace_buffer(paddle.zeros([3])), r"_0': expected shape \[40\], found \[3\]"),
    "dtype": (replace_buffer(paddle.zeros([40], "int32")), "_0': expected float32.*found int32"),
    "type": (replace_buffer("text"), "_0': expected a tensor, found str"),
    "no moment": (lambda state: state.pop(buffer_key(state)), "_0' is missing"),
}
DAMAGE = {
    "step": (replace("step_0", np.array([-1])), "step_0': expected a count from 0 up, found -1"),
    "record": (replace("record_0", np.zeros(4, "uint8")), "record_0' is damaged"),
    "empty": (dict.clear, "an empty dict|no entry for LR_Scheduler"),  # SGD needs only the second
    "no master": (lambda s: s["master_weights"].popitem(), r"master_weights\[.*\]' is missing"),
    "no masters": (lambda s: s.pop("master_weights"), r"master_weights\[.*\]' is missing"),
    "no record": (lambda s: s.pop(last_key(s, "record_0")), "belongs to no parameter"),
    "stranger": (lambda s: s.update(velocity=paddle.ones([1])), "'velocity' belongs to no"),
    "no scheduler": (lambda s: s.pop("LR_Scheduler"), "no entry for LR_Scheduler"),
    "half a scheduler": (
        lambda s: s["LR_Scheduler"].pop("LinearWarmup_LR"),
        "state of LinearWarmup",
    ),
    "newer": (replace("format_version", np.array([5])), "format version 5"),
    "newer record": (lambda s: edit_record(s, version=5), "format version 5"),
    "record without fields": (
        replace("record_0", np.frombuffer(b'{"version":1}', "uint8")),
        "damaged",
    ),
}


@every_optimizer
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_changes_nothing(cls, damage):
    assert_is_refused(cls, *DAMAGE[damage])


@every_optimizer_with_buffers
@pytest.mark.parametrize("damage", DAMAGE_TO_BUFFERS)
def test_a_damaged_buffer_is_named_and_changes_nothing(cls, damage):
    assert_is_refused(cls, *DAMAGE_TO_BUFFERS[damage])


def assert_is_refused(cls, spoil, message):
    state = started(cls, "float16", scheduled=True, steps=3)[1].state_dict()
    model, optimizer = started(cls, "float16", scheduled=True, steps=1)
    before, rate = state_of(model, optimizer), optimizer.get_lr()
    spoil(state)
    with pytest.raises(ValueError, match=message):
        optimizer.set_state_dict(state)
    cases.assert_same_bits(before, state_of(model, optimizer))
    assert optimizer.get_lr() == rate


@pytest.mark.parametrize(
    ("saver", "loader"),
    [(Lamb, AdamWCustom), (Lamb, AdamWMini), (AdamWCustom, Lamb), (AdamWMini, AdamWCustom)],
)
def test_another_rule_is_refused_by_name(saver, loader):
    with pytest.raises(
        ValueError, match=f"expected state of {loader.__name__}, found state of {saver.__name__}"
    ):
        build(loader)[1].set_state_dict(started(saver)[1].state_dict())


def test_another_partition_is_refused_even_with_as_many_blocks():
    param = parameter(np.ones((4, 4)))
    by_row, by_column = (
        AdamWMini(parameters=[param], partition=lambda *_, k=k: k) for k in ("row", "column")
    )
    with pytest.raises(ValueError, match="partition.*by_column=True.*found.*by_column=False"):
        by_column.set_state_dict(by_row.state_dict())


@every_optimizer
def test_not_strict_loads_what_matches_and_reports_the_rest(cls):
    model, optimizer = started(cls, named=True)
    other = Net()
    other.second, other.head = paddle.nn.Linear(40, 7), paddle.nn.Linear(2, 2, bias_attr=False)
    del other.third
    resumed = cls(parameters=other.named_parameters())
    report = resumed.set_state_dict(optimizer.state_dict(), strict=False)
    assert [label.split()[0] for label in report.missing] == ["head.weight"]
    assert [label.split()[0] for label in report.mismatched] == ["second.weight", "second.bias"]
    assert len(report.unexpected) == 2
    assert all(map(str.startswith, report.unexpected, (p.name for p in model.third.parameters())))
    assert [each["step"].item() for each in state_of(other, resumed)] == [2, 2, 0, 0, 0]


@every_optimizer_with_buffers
def test_a_state_dict_is_a_view_and_loading_copies(cls):
    model, optimizer = started(cls)
    state, (rebuilt, resumed) = optimizer.state_dict(), build(cls)
    resumed.set_state_dict(state)
    before, kept = state_of(rebuilt, resumed), state[buffer_key(state)].numpy().copy()
    train(model, optimizer, [2])
    assert (state[buffer_key(state)].numpy() != kept).all()
    cases.assert_same_bits(before, state_of(rebuilt, resumed))


@every_optimizer
def test_a_set_rate_is_saved_and_can_be_overridden(cls, through_file):
    optimizer, resumed = started(cls)[1], build(cls)[1]
    optimizer.set_lr(0.001)
    state = through_file(optimizer.state_dict())
    resumed.set_state_dict(state)
    assert resumed.get_lr() == 0.001
    resumed.set_lr(0.5)
    assert resumed.get_lr() == 0.5


def pickled(pair):
    """Paddle 2.6 and 3.0 cannot pickle a parameter at all."""
    return pickle.loads(pickle.dumps(pair))


@every_optimizer
@pytest.mark.parametrize("clone", [copy.deepcopy, pytest.param(pickled, marks=needs_paddle(3, 3))])
def test_deepcopy_and_pickle(cls, clone):
    model, optimizer = started(cls, "bfloat16", scheduled=True, **COMPACT)
    params, twin = clone((model.parameters(), optimizer))
    grads = [np.ones(param.shape) for param in params]
    step_with(twin, params, grads)
    step_with(optimizer, model.parameters(), grads)
    for a, b in zip(params, model.parameters()):
        np.testing.assert_array_equal(a.numpy(), b.numpy())
    assert twin.state_dict().keys() == optimizer.state_dict().keys()


def hapi(network, optimizer):
    model = paddle.Model(network)
    model.prepare(optimizer, paddle.nn.MSELoss())
    return model


@every_optimizer
@pytest.mark.parametrize("name", [None, "my_opt"])
@pytest.mark.parametrize("rebuild", [False, True])
def test_model_save_and_load(cls, name, rebuild, tmp_path):
    network, optimizer = started(cls, "float16", scheduled=True, name=name)
    hapi(network, optimizer).save(str(tmp_path / "run"))
    saved = state_of(network, optimizer)
    train(network, optimizer, [2])
    if rebuild:
        network, optimizer = build(cls, "float16", scheduled=True, name=name)
    hapi(network, optimizer).load(str(tmp_path / "run"))
    cases.assert_same_bits(saved, state_of(network, optimizer))


@needs_paddle(3, 3)  # before, Paddle's loader needs a GPU
@every_optimizer
@pytest.mark.parametrize("formats", [{}, COMPACT])
def test_dist_save_and_load_state_dict(cls, formats, tmp_path):
    model, optimizer = started(cls, "bfloat16", **formats)
    optimizer.set_lr(0.5)
    paddle.distributed.save_state_dict(optimizer.state_dict(), str(tmp_path))
    resumed = cls(0.01, parameters=model.parameters(), **accepted(cls, **formats))
    state = resumed.state_dict()
    flat = {key: value for key, value in state.items() if key != "master_weights"}
    flat |= {f"master_weights.{k}": v for k, v in state.get("master_weights", {}).items()}
    paddle.distributed.load_state_dict(flat, str(tmp_path))  # which takes no nested dict
    resumed.set_state_dict(state)
    cases.assert_same_bits(state_of(model, optimizer), state_of(model, resumed))
    assert resumed.get_lr() == 0.5


@pytest.mark.parametrize("cls", ALL_STOCK)
@pytest.mark.parametrize("direction", ["from stock", "to stock"])
@pytest.mark.parametrize("name", [None, "my_opt"])
def test_runs_move_to_and_from_stock_paddle(cls, direction, name, tmp_path):
    first, second = (ALL_STOCK[cls], cls) if direction == "from stock" else (cls, ALL_STOCK[cls])
    options = {"scheduled": True, "name": name} | accepted(cls, epsilon=1e-6)
    with paddle.utils.unique_name.guard():  # as in a new process, which is what stock needs
        hapi(*started(first, **options)).save(str(tmp_path / "run"))
    with paddle.utils.unique_name.guard():
        model, optimizer = build(second, **options)
        hapi(model, optimizer).load(str(tmp_path / "run"))
        train(model, optimizer, [2, 3])
    assert_same_weights(model, started(cls, steps=4, **options)[0], atol=5e-6)


@pytest.mark.parametrize("cls", STOCK)
@pytest.mark.parametrize(("steps", "beta2"), [(1500, 0.999), (700, 0.5)])
def test_the_step_count_comes_from_the_power_that_has_not_underflowed(cls, steps, beta2):
    param = parameter([1.0])
    stock, param.grad = STOCK[cls](beta2=beta2, parameters=[param]), paddle.ones([1])
    for _ in range(steps):
        stock.step()
    optimizer = cls(beta2=beta2, parameters=[rebuilt := parameter([1.0])])
    optimizer.set_state_dict(stock.state_dict())
    assert stored_state(optimizer, [rebuilt])[0]["step"] == steps


def test_stock_masters_are_found_and_a_missing_one_is_named():
    """Stock AdamW has no half kernels on the CPU, but does create its state there."""
    model = Net("float16")
    stock = paddle.optimizer.AdamW(parameters=model.parameters(), multi_precision=True)
    stock.helper = paddle.base.layer_helper.LayerHelper("AdamW")
    stock._create_accumulators(
        paddle.base.framework.default_main_program().global_block(), model.parameters()
    )
    state, ours = stock.state_dict(), AdamWCustom(parameters=model.parameters())
    assert state.keys() <= ours.state_dict().keys()
    state["master_weights"][model.third.bias.name] += 1e-6
    ours.set_state_dict(state)
    assert ours._master_weights[model.third.bias.name].equal_all(
        state["master_weights"].pop(model.third.bias.name)
    )
    with pytest.raises(ValueError, match=rf"master_weights\[{model.third.bias.name}\]' is missing"):
        ours.set_state_dict(state)


@pytest.mark.parametrize("saver", [AdamWCustom, paddle.optimizer.AdamW])
def test_adamw_state_loads_into_adam_mini_as_block_means(saver):
    """From equal gradients the two agree exactly, since a mean commutes with a moving average."""
    models = [Net() for _ in range(3)]
    adamw, mini, loader = (
        c(0.0, parameters=m.parameters()) for c, m in zip((saver, AdamWMini, AdamWMini), models)
    )
    train(models[0], adamw, range(3))
    train(models[1], mini, range(3))
    loader.set_state_dict(adamw.state_dict())
    for expected, found in zip(state_of(models[1], mini), state_of(models[2], loader)):
        for role in expected:
            np.testing.assert_allclose(
                found[role], expected[role], rtol=2e-5, atol=1e-9 * (role == "moment1")
            )


FORMATS = [
    ("float32", "float32"),
    ("bfloat16", "split32"),
    ("int8", "split24"),
    ("int8", "stochastic"),
]


@every_optimizer_with_buffers
@pytest.mark.parametrize("source", FORMATS, ids="-".join)
@pytest.mark.parametrize("target", FORMATS, ids="-".join)
def test_loading_converts_between_formats(cls, source, target):
    model, optimizer = started(cls, "bfloat16", moment_format=source[0], master_format=source[1])
    rebuilt, resumed = build(cls, "bfloat16", moment_format=target[0], master_format=target[1])
    resumed.set_state_dict(optimizer.state_dict())
    rebuilt.set_state_dict(model.state_dict())  # after the optimizer, which must not matter
    weight_error = {"float32": 2**-23, "split32": 2**-23, "split24": 2**-15, "stochastic": 2**-8}
    moment_error = {"float32": 1e-6, "bfloat16": 2**-8}
    before, master = state_of(model, optimizer), {"int16": "split32", "int8": "split24"}
    # The master is converted by the next step, and this one is skipped.
    resumed._set_auxiliary_var("found_inf", True)
    step_with(resumed, rebuilt.parameters(), [np.ones(p.shape) for p in rebuilt.parameters()])
    for old, new in zip(before, state_of(rebuilt, resumed)):
        kept = new["master"].dtype.name if "master" in new else "stochastic"
        assert master.get(kept, kept) == target[1]
        weights = [reference.decode_weight(s["param"], s.get("master")) for s in (new, old)]
        np.testing.assert_allclose(*weights, rtol=weight_error[target[1]])
        for role in old.keys() & cases.IS_SIGNED.keys():
            found, wanted = (
                reference.decode_moment(s[role], s.get(f"{role}_scale")) for s in (new, old)
            )
            allowed = moment_error.get(target[0], 1e-6) * np.abs(wanted)
            if f"{role}_scale" in new:
                allowed += reference.code_error(wanted, cases.IS_SIGNED[role]) / 2
            assert (np.abs(found - wanted) <= allowed).all(), role


@pytest.mark.parametrize("cls", [*ALL_STOCK, AdamWMini])
def test_export_gives_plain_float32_state_under_stock_keys(cls):
    with paddle.utils.unique_name.guard():
        model, optimizer = started(cls, "bfloat16", **COMPACT)
        exported, stored = optimizer.export_float32_state(), state_of(model, optimizer)[0]
        stock = ALL_STOCK.get(cls, STOCK[AdamWCustom])(0.01, parameters=model.parameters())
        stock._multi_precision = True
        stock.set_state_dict(exported)
        stock.helper = paddle.base.layer_helper.LayerHelper("stock")
        stock._create_accumulators(
            paddle.base.framework.default_main_program().global_block(), model.parameters()
        )
    assert not stock._accumulators_holder, "stock should have taken every entry"
    weight = model.first.weight
    master = reference.decode_weight(stored["param"], stored["master"])
    np.testing.assert_allclose(stock._master_weights[weight.name], master, rtol=2**-23)
    for role in stored.keys() & cases.IS_SIGNED.keys():
        expected = np.broadcast_to(
            reference.decode_moment(stored[role], stored.get(f"{role}_scale")), weight.shape
        )
        np.testing.assert_allclose(stock._get_accumulator_master(role, weight), expected, rtol=1e-6)
