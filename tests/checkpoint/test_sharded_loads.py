"""A flex checkpoint is loaded rightly or refused, also if the optimizer is not told its folder."""

import copy
import gc
import pickle
import weakref
from pathlib import Path

import cases
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
import reference
from fixtures import write_0_2_0
from fixtures.write import sharded
from helpers import (
    Net,
    assert_same_weights,
    every_optimizer,
    every_optimizer_with_buffers,
    first_buffer,
    needs_paddle,
    stored_state,
    train,
)

from paddle_opt_ext import Adam, AdamWCustom, AdamWMini, Muon, install

pytestmark = needs_paddle(3, 3)

FIXTURES = Path(__file__).parents[1] / "fixtures"
RESHARDING = {"unique_id": 1}  # under which Paddle goes the way that it takes for other ranks
with_either_keys = pytest.mark.parametrize("stock_keys", [False, True])


def build(cls, steps=0, **options):
    model = Net()
    optimizer = cls(0.01, parameters=model.named_parameters(), **options)
    train(model, optimizer, range(steps))
    return model, optimizer


def entries_of(run, **keywords):
    model, optimizer = run
    return optimizer.sharded_state_dict(sharded(model), **keywords)


def assert_go_on_alike(one, other):
    other[0].set_state_dict(one[0].state_dict())
    train(*one, [5, 6])
    train(*other, [5, 6])
    assert_same_weights(one[0], other[0])


@every_optimizer_with_buffers
@pytest.mark.parametrize(
    "formats", [("bfloat16", "float32"), ("float32", "bfloat16")], ids="-".join
)
def test_moments_of_another_dtype_are_converted(cls, formats, tmp_path):
    saved, resumed = build(cls, 2, moment_format=formats[0]), build(cls, moment_format=formats[1])
    dist.save_state_dict(entries_of(saved), str(tmp_path), **RESHARDING)
    dist.load_state_dict(entries_of(resumed), str(tmp_path), **RESHARDING)
    states = (stored_state(optimizer, model.parameters()) for model, optimizer in (saved, resumed))
    for wanted, found in zip(*states):
        moments = [reference.from_stored(each[first_buffer(cls)]) for each in (found, wanted)]
        np.testing.assert_allclose(*moments, rtol=2**-8)


def test_a_releases_folder_with_bfloat16_moments_is_converted(tmp_path):
    run = "AdamWCustom-compact"
    for file in (FIXTURES / "0.2.0" / run / "flex").iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    model = Net("bfloat16")
    named = model.second.named_parameters("second")
    optimizer = AdamWCustom(0.01, parameters=named, master_format="split32")
    entries = optimizer.sharded_state_dict(sharded(model))
    (tmp_path / "0_0.distcp").rename(tmp_path / "1_0.distcp")  # as if another rank had saved it
    metadata = paddle.load(str(tmp_path / "0.metadata"))
    metadata.storage_metadata = dict.fromkeys(metadata.storage_metadata, "1_0.distcp")
    paddle.save(metadata, str(tmp_path / "0.metadata"))
    dist.load_state_dict(entries, str(tmp_path))

    expected = pickle.loads((FIXTURES / "0.2.0" / run / "expected.pickle").read_bytes())["state"]
    for wanted, found in zip(expected[2:], stored_state(optimizer, model.second.parameters())):
        for role in ("moment1", "moment2"):
            np.testing.assert_array_equal(found[role], reference.from_stored(wanted[role]))


def test_bits_that_paddle_takes_from_other_keys_in_another_dtype_are_refused(tmp_path):
    saved, resumed = build(AdamWCustom, 2, moment_format="bfloat16"), build(AdamWCustom)
    entries = entries_of(saved)
    dist.save_state_dict({f"old.{key}": each for key, each in entries.items()}, str(tmp_path))
    # Paddle takes a parameter's rule for the entries that stock has too.
    keys = [*saved[0].state_dict(), *(k for k in entries if k.endswith(("step_0", "record_0")))]
    renames = {"aoa_statements": [f"old.{key} -> {key}" for key in keys]}
    dist.load_state_dict(entries_of(resumed), str(tmp_path), aoa_config=renames)
    with pytest.raises(ValueError, match="saved as bfloat16, and has been read as float32"):
        train(*resumed, [2])


@with_either_keys
@pytest.mark.parametrize(
    ("cls", "saved_with", "resumed_with"),
    [
        (Muon, {"muon_exclude_patterns": ["second"]}, {}),
        (Muon, {}, {"muon_exclude_patterns": ["second"]}),
        (AdamWCustom, {"amsgrad": True}, {}),
    ],
)
def test_the_buffers_of_another_rule_are_refused(
    cls, saved_with, resumed_with, stock_keys, tmp_path
):
    saved = build(cls, 2, **saved_with)
    resumed, unbroken = (build(cls, 1, **resumed_with) for _ in range(2))
    dist.save_state_dict(entries_of(saved, stock_keys=stock_keys), str(tmp_path))
    with pytest.raises(ValueError, match="whose rule here has"):
        dist.load_state_dict(entries_of(resumed, stock_keys=stock_keys), str(tmp_path))
    assert_go_on_alike(unbroken, resumed)


def test_muon_refuses_the_adamw_moments_that_a_release_saved_under_stocks_keys():
    model, _ = write_0_2_0.build_launched()
    optimizer = Muon(0.01, parameters=model.named_parameters())
    entries = optimizer.sharded_state_dict(sharded(model), stock_keys=True)
    with pytest.raises(ValueError, match="has moment1 and moment2 for parameter first.weight"):
        dist.load_state_dict(entries, str(FIXTURES / "0.2.0/launcher-plain/flex"))


@with_either_keys
def test_a_layer_of_another_shape_is_refused(stock_keys, tmp_path):
    dist.save_state_dict(entries_of(build(AdamWCustom, 2), stock_keys=stock_keys), str(tmp_path))
    model = Net()
    model.third = paddle.nn.Linear(6, 41)
    resumed = model, AdamWCustom(parameters=model.named_parameters())
    with pytest.raises(ValueError, match=r"'third\..*expected shape .*41.* found .*40"):
        dist.load_state_dict(entries_of(resumed, stock_keys=stock_keys), str(tmp_path))


def test_a_missing_entry_names_the_remedy(tmp_path):
    dist.save_state_dict(entries_of(build(AdamWCustom, 2, moment_format="int8")), str(tmp_path))
    resumed = build(AdamWCustom)
    with pytest.raises(ValueError, match="no entry 'first.weight.moment1_0'.*saved_at"):
        dist.load_state_dict(entries_of(resumed), str(tmp_path))


def set_frozen(run, is_frozen):
    for param in run[0].first.parameters():
        param.stop_gradient = is_frozen


@every_optimizer_with_buffers
@with_either_keys
def test_a_frozen_layer_keeps_its_state_or_the_load_is_refused(cls, stock_keys, tmp_path):
    version = {"muon_version": 3} if cls is Muon else {}  # which stock's keys cannot tell
    saved, resumed = build(cls, 2), build(cls, **version)
    set_frozen(saved, True)
    set_frozen(resumed, True)
    dist.save_state_dict(entries_of(saved, stock_keys=stock_keys), str(tmp_path))
    with pytest.raises(ValueError, match="frozen parameter first.weight.*saved_at"):
        dist.load_state_dict(entries_of(resumed, stock_keys=stock_keys), str(tmp_path))
    dist.load_state_dict(entries_of(resumed, saved_at=tmp_path), str(tmp_path))
    set_frozen(saved, False)
    set_frozen(resumed, False)
    resumed[0].set_state_dict(saved[0].state_dict())
    train(*saved, [2])
    train(*resumed, [2])
    assert_same_weights(saved[0], resumed[0], atol=1e-7)  # Adam-mini's means are taken anew


@every_optimizer
def test_a_layer_that_was_always_frozen_needs_no_folder(cls, tmp_path):
    saved, resumed = build(cls), build(cls)
    set_frozen(saved, True)
    set_frozen(resumed, True)
    train(*saved, range(2))
    dist.save_state_dict(entries_of(saved), str(tmp_path))
    dist.load_state_dict(entries_of(resumed), str(tmp_path))
    assert_go_on_alike(saved, resumed)


def test_the_launcher_without_options_leaves_a_frozen_layer_out_as_stock_does(tmp_path):
    saved = build(AdamWCustom, 2)
    dist.save_state_dict(entries_of(saved, stock_keys=True), str(tmp_path))
    with install():
        model = Net()
        resumed = model, paddle.optimizer.AdamW(0.01, parameters=model.parameters())
    set_frozen(saved, True)
    set_frozen(resumed, True)
    dist.load_state_dict(entries_of(resumed), str(tmp_path))
    assert_go_on_alike(saved, resumed)


@pytest.mark.parametrize("moment_format", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("amsgrad", [False, True])
def test_adamws_moments_become_adam_minis_block_means(moment_format, amsgrad, tmp_path):
    saved = build(AdamWCustom, 2, moment_format=moment_format, amsgrad=amsgrad)
    resumed = build(AdamWMini, amsgrad=amsgrad, partition="tensor")
    dist.save_state_dict(entries_of(saved), str(tmp_path))
    dist.load_state_dict(entries_of(resumed, saved_at=tmp_path), str(tmp_path))
    states = (stored_state(optimizer, model.parameters()) for model, optimizer in (saved, resumed))
    for old, new in zip(*states):
        assert new["step"] == 2
        for role in old.keys() & cases.IS_SIGNED.keys():
            wanted = reference.decode_moment(old[role], old.get(f"{role}_scale"))
            wanted = wanted if role == "moment1" else [wanted.mean()]
            np.testing.assert_allclose(new[role], wanted, rtol=1e-6)


def test_adam_takes_the_state_of_adamw(tmp_path):
    saved, resumed = build(AdamWCustom, 2, weight_decay=0.0), build(Adam)
    dist.save_state_dict(entries_of(saved), str(tmp_path))
    dist.load_state_dict(entries_of(resumed), str(tmp_path))
    assert_go_on_alike(saved, resumed)


@with_either_keys
@pytest.mark.parametrize("moment_format", ["float32", "bfloat16"])
def test_entries_that_are_kept_over_steps_save_and_load(stock_keys, moment_format, tmp_path):
    saved, resumed = (build(AdamWCustom, 1, moment_format=moment_format) for _ in range(2))
    to_save, to_fill = (entries_of(run, stock_keys=stock_keys) for run in (saved, resumed))
    train(*saved, range(1, 4))
    train(*resumed, [1])
    dist.save_state_dict(to_save, str(tmp_path))
    dist.load_state_dict(to_fill, str(tmp_path))
    assert_go_on_alike(saved, resumed)


def test_entries_that_were_made_for_a_load_do_not_save_blanks(tmp_path):
    dist.save_state_dict(entries_of(build(AdamWCustom, moment_format="int8")), str(tmp_path / "a"))
    run = build(AdamWCustom, 2)
    entries = entries_of(run, saved_at=tmp_path / "a")
    with pytest.raises(ValueError, match="call sharded_state_dict again"):
        dist.save_state_dict(entries, str(tmp_path / "b"))


def test_entries_load_under_keys_of_the_programs_own(tmp_path):
    saved, resumed = build(AdamWCustom, 2), build(AdamWCustom)
    for run, call in ((saved, dist.save_state_dict), (resumed, dist.load_state_dict)):
        call({f"optimizer.{key}": each for key, each in entries_of(run).items()}, str(tmp_path))
    assert_go_on_alike(saved, resumed)


def test_a_copy_of_the_entries_is_a_snapshot(tmp_path):
    saved, unbroken, resumed = build(AdamWCustom, 2), build(AdamWCustom, 2), build(AdamWCustom)
    snapshot = copy.deepcopy(entries_of(saved))
    train(*saved, [2])
    dist.save_state_dict(snapshot, str(tmp_path))
    dist.load_state_dict(entries_of(resumed), str(tmp_path))
    assert_go_on_alike(unbroken, resumed)


def test_the_copies_of_a_save_go_without_the_garbage_collector():
    run = build(AdamWCustom, 1, moment_format="int8")
    gc.disable()
    try:
        entries = entries_of(run, stock_keys=True)
        copied = weakref.ref(entries["first.weight.moment1_0"].local_tensor)
        del entries
        train(*run, [1])
        assert copied() is None
    finally:
        gc.enable()


@every_optimizer_with_buffers
def test_a_save_over_a_checkpoint_in_another_format_replaces_it(cls, tmp_path):
    for moment_format in ("float32", "int8"):
        model = Net()
        optimizer = cls(parameters=model.named_parameters(), moment_format=moment_format)
        train(model, optimizer, range(2))
        dist.save_state_dict(optimizer.sharded_state_dict(sharded(model)), str(tmp_path))

    resumed = cls(parameters=model.named_parameters(), moment_format="int8")
    dist.load_state_dict(resumed.sharded_state_dict(sharded(model)), str(tmp_path))
    params = model.parameters()
    cases.assert_same_bits(stored_state(resumed, params), stored_state(optimizer, params))
