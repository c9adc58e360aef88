"""Loads that could go wrong without a word, and saves that could change something."""

import contextlib
import copy
import pickle
import re
import warnings
from pathlib import Path
from unittest import mock

import cases
import numpy as np
import paddle
import pytest
from fixtures import write
from helpers import WEIGHT, Net, assert_same_weights, needs_paddle, parameter, stored_state, train

from paddle_opt_ext import AdamWCustom, AdamWMini, RMSProp

COMPACT = {"moment_format": "int8", "master_format": "split24"}


def three_layers(cls, skipped_names=0):
    with paddle.utils.unique_name.guard():
        layers = [paddle.nn.Linear(6, 6) for _ in range(3 + skipped_names)][skipped_names:]
        for param in layers[0].parameters():
            param.stop_gradient = True
        model = paddle.nn.Sequential(*layers)
        optimizer = cls(parameters=model.parameters())
        train(model, optimizer, [0] * (cls is not AdamWCustom))
    return model, optimizer


def test_stocks_names_that_are_shifted_onto_a_frozen_layer_are_refused():
    state = three_layers(paddle.optimizer.AdamW)[1].state_dict()
    with pytest.raises(ValueError, match="its names may be shifted"):
        three_layers(AdamWCustom, skipped_names=1)[1].set_state_dict(state)
    state = three_layers(paddle.optimizer.AdamW, skipped_names=1)[1].state_dict()
    model, optimizer = three_layers(AdamWCustom)
    optimizer.set_state_dict(state)
    found = stored_state(optimizer, [model[1].weight])[0]["moment1"]
    np.testing.assert_array_equal(found, state["linear_2.w_0_moment1_0"].numpy())


def test_what_a_stock_checkpoint_lacks_is_reported_with_a_warning():
    params = [parameter(WEIGHT) for _ in range(4)]
    stock, params[0].grad = paddle.optimizer.AdamW(parameters=params), paddle.ones([3, 5])
    stock.step()
    with pytest.warns(UserWarning, match="no state for the last 3 of the trainable"):
        report = AdamWCustom(parameters=params).set_state_dict(stock.state_dict())
    assert report.missing == [param.name for param in params[1:]]


def started(steps, dtype="float32", cls=AdamWCustom, rate=0.01, **options):
    model = Net(dtype)
    optimizer = cls(rate, parameters=model.named_parameters(), **options)
    train(model, optimizer, range(steps))
    return model, optimizer


def as_arrays(state):
    return {
        key: value.numpy().copy() if paddle.is_tensor(value) else value
        for key, value in state.items()
    }


def test_a_load_that_runs_out_of_memory_changes_nothing():
    (model, optimizer), state = started(1), as_arrays(started(3)[1].state_dict())
    before, real, calls = stored_state(optimizer, model.parameters()), paddle.to_tensor, []

    def failing(*arguments, **keywords):
        calls.append(None)
        if len(calls) == fails_at:
            raise MemoryError
        return real(*arguments, **keywords)

    _, twin = started(1)
    fails_at = None
    with mock.patch.object(paddle, "to_tensor", failing):
        twin.set_state_dict(state)
    allocations = len(calls)
    assert allocations >= 2 * len(model.parameters())
    for fails_at in range(1, allocations + 1):  # noqa: B007
        calls.clear()
        with mock.patch.object(paddle, "to_tensor", failing), pytest.raises(MemoryError):
            optimizer.set_state_dict(state)
        cases.assert_same_bits(before, stored_state(optimizer, model.parameters()))


def test_big_endian_arrays_load():
    (model, source), (twin, optimizer) = (started(n, "bfloat16", **COMPACT) for n in (2, 0))
    state = {
        k: v.astype(v.dtype.newbyteorder(">")) for k, v in as_arrays(source.state_dict()).items()
    }
    optimizer.set_state_dict(state)
    twin.set_state_dict(model.state_dict())
    cases.assert_same_bits(
        stored_state(source, model.parameters()), stored_state(optimizer, twin.parameters())
    )


@pytest.mark.parametrize(
    ("ending", "value"),
    [("moment2_0", -1e-9), ("moment2_0", np.nan), ("moment1_0", np.nan), ("step_0", 2**63 - 1)],
)
def test_an_impossible_value_is_named(ending, value):
    state = as_arrays(started(1)[1].state_dict())
    key = [key for key in state if key.endswith(ending)][-1]
    state[key].flat[-1] = value
    with pytest.raises(ValueError, match=re.escape(key)):
        started(0)[1].set_state_dict(state)


@needs_paddle(3, 3)
def test_an_impossible_value_in_a_sharded_checkpoint_stops_the_next_step(tmp_path):
    model, optimizer = started(1)
    entries = optimizer.sharded_state_dict(write.sharded(model))
    entries["first.bias.moment2_0"].local_tensor[0] = -1
    paddle.distributed.save_state_dict(entries, str(tmp_path))
    model, optimizer = started(0)
    paddle.distributed.load_state_dict(
        optimizer.sharded_state_dict(write.sharded(model)), str(tmp_path)
    )
    with pytest.raises(ValueError, match="first.bias.*moment2.*from 0 up"):
        train(model, optimizer, [1])


def test_a_deeply_nested_record_is_named():
    state = started(1)[1].state_dict()
    key = next(key for key in state if key.endswith("record_0"))
    with pytest.raises(ValueError, match=re.escape(key)):
        started(0)[1].set_state_dict({**state, key: np.frombuffer(b"[" * 10**5, "uint8")})


@pytest.mark.parametrize("master_format", ["float32", "split32"])
def test_saving_while_the_model_is_float32_changes_nothing(master_format):
    (model, optimizer), (twin, unbroken) = (
        started(2, "bfloat16", master_format=master_format) for _ in range(2)
    )
    model.to(dtype="float32")
    optimizer.state_dict()
    masters = [
        each.export_float32_state()["master_weights"].values() for each in (optimizer, unbroken)
    ]
    np.testing.assert_equal(*([master.numpy() for master in each] for each in masters))
    model.to(dtype="bfloat16")
    train(model, optimizer, [2])
    train(twin, unbroken, [2])
    cases.assert_same_bits(
        stored_state(optimizer, model.parameters()), stored_state(unbroken, twin.parameters())
    )


@needs_paddle(3, 3)
@pytest.mark.parametrize("way", ["async_save", "safetensors"])
def test_the_manuals_safe_ways_to_save(way, tmp_path):
    (model, optimizer), (twin, resumed), file = started(2), started(0), str(tmp_path / "state")
    before = stored_state(optimizer, model.parameters())
    twin.set_state_dict(model.state_dict())
    if way == "async_save":
        paddle.async_save(copy.deepcopy(optimizer.state_dict()), file)
        train(model, optimizer, [2])
        paddle.clear_async_save_task_queue()
    else:
        paddle.save(optimizer.state_dict(), file, safetensors=True)
    resumed.set_state_dict(paddle.load(file, safetensors=way == "safetensors"))
    cases.assert_same_bits(before, stored_state(resumed, twin.parameters()))


def test_another_scheduler_is_reported_when_not_strict():
    state = started(2, rate=paddle.optimizer.lr.StepDecay(0.01, 1))[1].state_dict()
    warmup = paddle.optimizer.lr.LinearWarmup(paddle.optimizer.lr.StepDecay(0.01, 1), 2, 0, 0.01)
    model, optimizer = started(0, rate=warmup)
    assert list(optimizer.set_state_dict(state, strict=False).mismatched) == ["LR_Scheduler"]
    assert stored_state(optimizer, model.parameters())[0]["step"] == 2 and warmup.last_epoch == 0


@pytest.mark.parametrize("has_peak", [True, False])
def test_a_lower_rate_in_the_constructor_keeps_the_saved_peak(has_peak):
    options = {"corrected_weight_decay": True, "weight_decay": 0.5}
    (model, source), (twin, optimizer) = started(2, **options), started(0, rate=1e-3, **options)
    twin.set_state_dict(model.state_dict())
    state = {k: v for k, v in source.state_dict().items() if has_peak or k != "peak_learning_rate"}
    optimizer.set_state_dict(state)
    source.set_lr(1e-3)
    train(model, source, [2])
    train(twin, optimizer, [2])
    assert_same_weights(model, twin)


@pytest.mark.parametrize("saver", [paddle.optimizer.AdamW, AdamWCustom])
@pytest.mark.parametrize(
    ("cls", "options"), [(AdamWCustom, {}), (AdamWMini, {}), (AdamWCustom, COMPACT)]
)
def test_a_file_that_is_filled_up_from_state_dict_as_in_paddledetection(saver, cls, options):
    model = Net()
    train(model, source := saver(0.001, parameters=model.parameters()), range(2))
    state, (optimizer, plain) = (
        source.state_dict(),
        (cls(parameters=model.parameters(), **options) for _ in range(2)),
    )
    plain.set_state_dict(state)
    for key, entry in optimizer.state_dict().items():
        if key not in state:
            state[key] = optimizer.state_dict()[key]
            assert state[key] is entry  # or asking once for each would take quadratic time
    optimizer.set_state_dict(state)
    cases.assert_same_bits(*(stored_state(each, model.parameters()) for each in (optimizer, plain)))


@pytest.mark.parametrize("form", ["file", pytest.param("sharded", marks=needs_paddle(3, 3))])
def test_blocks_that_a_release_guessed_are_kept_also_by_the_next_checkpoint(form, tmp_path):
    folder = Path(__file__).parents[1] / "fixtures/0.1.0"
    saved = paddle.load(str(folder / "old-guess.pdopt"), return_numpy=True)

    def resumed(state, path):
        model, optimizer = write.stacked_experts()
        model.set_state_dict(saved["weights"])
        with pytest.warns(UserWarning, match="keep the Adam-mini blocks of their checkpoint"):
            if form == "file":
                optimizer.set_state_dict(state)
            else:
                entries = optimizer.sharded_state_dict(write.sharded(model), saved_at=path)
                paddle.distributed.load_state_dict(entries, str(path))
        return model, optimizer

    assert re.search(
        r"experts.w .* expert_column +12", write.stacked_experts()[1].partition_summary()
    )
    model, optimizer = resumed(saved["optimizer"], folder / "old-guess-sharded")
    if form == "sharded":
        paddle.distributed.save_state_dict(
            optimizer.sharded_state_dict(write.sharded(model)), str(tmp_path)
        )
    model, optimizer = resumed(optimizer.state_dict(), tmp_path)
    assert re.search(r"experts.w .* as saved +1\n", optimizer.partition_summary() + "\n")
    cases.assert_same_bits(saved["next"], write.one_more(optimizer, model.parameters()))


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_checkpoint_with_steps_and_only_zero_moments_gets_a_warning(is_damaged):
    """As version 0.2.0 saved them for a Trainer's unified checkpoint, on a device."""
    model, optimizer = started(3)
    state = optimizer.export_float32_state()
    spared = "" if is_damaged else model.first.weight.name  # the others may just be unused
    for key, tensor in state.items():
        if "_moment" in key and not (spared and key.startswith(spared)):
            tensor.zero_()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        started(0)[1].set_state_dict(state)
        started(0)[1].set_state_dict(started(0)[1].state_dict())
    said = [str(each.message) for each in caught if "zero everywhere" in str(each.message)]
    assert len(said) == is_damaged


@needs_paddle(3, 3)
@pytest.mark.parametrize(
    "call", ["set_lr_first", "save_first", "pickle_first", "partial_load_after", "with_a_scheduler"]
)
@pytest.mark.parametrize("stock_keys", [False, True])
def test_a_sharded_load_survives_other_calls(call, stock_keys, tmp_path):
    saved_model, saver = started(3)
    entries = saver.sharded_state_dict(write.sharded(saved_model), stock_keys=stock_keys)
    paddle.distributed.save_state_dict(entries, str(tmp_path))

    model, optimizer = started(0, moment_format="bfloat16")
    if call == "with_a_scheduler":
        optimizer.set_lr_scheduler(paddle.optimizer.lr.StepDecay(0.5, 10))
    entries = optimizer.sharded_state_dict(write.sharded(model), saved_at=tmp_path)
    if call == "set_lr_first":
        optimizer.set_lr(saver.get_lr())
    if call == "save_first":
        optimizer.state_dict()
    if call == "pickle_first":
        pickle.dumps(optimizer)
    paddle.distributed.load_state_dict(entries, str(tmp_path))
    if call == "partial_load_after":
        optimizer.set_state_dict({}, strict=False)

    def first_moment(optimizer, model):
        state = optimizer.export_float32_state()
        return next(v for k, v in state.items() if k.startswith(model.first.weight.name)).numpy()

    expected = first_moment(saver, saved_model)
    assert expected.any()
    np.testing.assert_allclose(first_moment(optimizer, model), expected, rtol=2**-7)
    assert stored_state(optimizer, model.parameters())[0]["step"] == 3


@needs_paddle(3, 3)
def test_unused_sharded_entries_do_not_undo_a_later_load_in_place():
    model, optimizer = started(1, moment_format="bfloat16")
    twin, saver = started(3, moment_format="bfloat16")
    optimizer.sharded_state_dict(write.sharded(model), stock_keys=True)  # which are copies
    for own, saved in zip(optimizer.state_dict().values(), saver.state_dict().values()):
        if own.dtype != paddle.uint8:  # the records have the names of their own keys
            own.copy_(saved, True)
    model.set_state_dict(twin.state_dict())
    train(model, optimizer, [3])
    train(twin, saver, [3])
    assert_same_weights(model, twin)


@pytest.mark.parametrize(("cls", "option"), [(RMSProp, "centered"), (AdamWCustom, "amsgrad")])
def test_a_checkpoint_opens_after_an_option_with_a_buffer_was_turned_off(cls, option):
    model, optimizer = started(2, cls=cls, **{option: True})
    setattr(optimizer, f"_{option}", False)
    train(model, optimizer, [2])
    resumed_model, resumed = started(0, cls=cls)
    resumed_model.set_state_dict(model.state_dict())
    resumed.set_state_dict(optimizer.state_dict())
    train(model, optimizer, [3])
    train(resumed_model, resumed, [3])
    assert_same_weights(model, resumed_model)


@contextlib.contextmanager
def refusing_reads_on_the_device():
    """On a GPU, these three would not wait for the stream that `stream_guard` has set."""

    def on_the_host_only(read):
        def guarded(tensor, *arguments):
            assert tensor.place.is_cpu_place(), f"{read.__name__} of a tensor on the device"
            return read(tensor, *arguments)

        return guarded

    with pytest.MonkeyPatch.context() as patch:
        for name in ("item", "numpy", "__bool__"):
            patch.setattr(paddle.Tensor, name, on_the_host_only(getattr(paddle.Tensor, name)))
        yield


@pytest.mark.device
@pytest.mark.parametrize("form", ["file", "export", "flex", "stock's flex"])
@pytest.mark.parametrize("options", [{}, COMPACT])
def test_saves_and_loads_read_the_device_only_through_copies_in_stream_order(
    form, options, tmp_path
):
    saved_model, saver = started(2, "bfloat16", **options)
    model, optimizer = started(0, "bfloat16", beta2=0.9, **options)  # so it rescales too
    if "flex" in form:
        keywords = {"stock_keys": form != "flex"}
        with refusing_reads_on_the_device():
            to_save = saver.sharded_state_dict(write.sharded(saved_model), **keywords)
            to_fill = optimizer.sharded_state_dict(write.sharded(model), **keywords)
        paddle.distributed.save_state_dict(to_save, str(tmp_path))
        paddle.distributed.load_state_dict(to_fill, str(tmp_path))
    else:
        with refusing_reads_on_the_device():
            state = saver.state_dict() if form == "file" else saver.export_float32_state()
        paddle.save(state, str(tmp_path / "state"))
        state = paddle.load(str(tmp_path / "state"))  # which puts all of it on the device
        with refusing_reads_on_the_device():
            optimizer.set_state_dict(state)
    with refusing_reads_on_the_device():
        optimizer.state_dict()  # which finishes the load
    assert stored_state(optimizer, model.parameters())[0]["step"] == 2
